/* FlashAttention's backward on tensor cores. With p the weights and delta = out . dout for each query:
 *     dv = dropout(p)' dout      ds = p * (dropout(dout v') - delta)      dq = scale ds k      dk = scale ds' q
 * One kernel makes dq and another dk and dv, and each recomputes p and ds itself. That takes seven matmuls and not
 * five, but every sum stays in one warp's registers: there are no atomics, and reruns agree bit for bit. */
#include "kernels/cuda/attention_gradients.cuh"

/* A block keeps OURS rows of two tensors, and the other two pass through STEP rows at a time, in two buffers. */
template <int D, int STEP_ROWS> struct Backward {
    static constexpr int OURS = D <= 128 ? TILE : TILE / 2, STEP = STEP_ROWS, PIECES = TILE / OURS;
    Rows<OURS, D> kept[2];
    Rows<STEP, D> passing[2][2];
};

/* ---- dq and delta ---- */

template <int D> struct QuerySide : Backward<D, 4096 / D> {
    static constexpr int THREADS = QuerySide::OURS / ROWS * WARP;
};

/* Layout: a block takes one head of OURS queries, from the plan's end, and walks over their keys. The wait for a step's
 *         buffer also shows that every warp is done with the other, which is then filled.
 * Bound:  tensor cores and shared memory. */
template <typename Elem, int D>
static __global__ void __launch_bounds__(QuerySide<D>::THREADS, BLOCKS_AT_ONCE(D)) attention_dq_kernel(const Job job) {
    typedef QuerySide<D> Shared;
    constexpr int THREADS = Shared::THREADS, STEP = Shared::STEP;
    Shared *shared = (Shared *)dynamic_shared();
    const Work work = block_work(job.heads);
    if (work.head >= job.heads) return;
    const QueryTile tile = job.a.plan.query_tiles[job.a.plan.query_tile_count - 1 - work.piece / Shared::PIECES];
    const QueryTile all = queries_from(tile, work.piece % Shared::PIECES * Shared::OURS);
    const int first = uniform_warp_index() * ROWS;
    const QueryTile ours = queries_from(all, first);
    if (all.rows <= 0) return;
    const int kv_head = work.head / job.group;
    const auto fetch_keys = [&](auto *to, int key) {
        if (key >= all.hi) return;
        fetch_head<THREADS, Elem>(to[0], &job, job.a.k, all.key_base + key, all.hi - key, kv_head);
        fetch_head<THREADS, Elem>(to[1], &job, job.a.v, all.key_base + key, all.hi - key, kv_head);
    };
    int key = all.lo / STEP * STEP;
    fetch_head<THREADS, Elem>(shared->kept[0], &job, job.a.q, all.row, all.rows, work.head);
    fetch_head<THREADS, Elem>(shared->kept[1], &job, job.g.dout, all.row, all.rows, work.head);
    fetch_keys(shared->passing[0], key);

    float lse_base2[ROWS / 8], delta[ROWS / 8];
    EACH(r, ROWS / 8) {
        lse_base2[r] = LOG2_E * read_lse(&job, ours.row + cell_row(r), work.head, cell_row(r) < ours.rows);
        delta[r] = row_delta<Elem, D>(&job, ours.row + MIN(cell_row(r), ours.rows - 1), work.head);
    }
    EACH(r, ROWS / 8) {
        if (cell_row(r) < ours.rows && leads_quad())
            job.g.delta[statistic_index(&job, ours.row + cell_row(r), work.head)] = delta[r];
    }
    await_rows();
    const auto q = operand<ROWS, D <= 128>(shared->kept[0] + first);
    const auto dout = operand<ROWS, D <= 128>(shared->kept[1] + first);

    Sums<ROWS, D> dq = {};
    for (int now = 0; key < all.hi; key += STEP, now ^= 1) {
        await_rows();
        fetch_keys(shared->passing[now ^ 1], key + STEP);
        if (ours.rows <= 0) continue;
        const auto &k = shared->passing[now][0], &v = shared->passing[now][1];
        const Pairs pairs = {ours, work.head, key};
        Sums<ROWS, STEP> p = scores_of<BY_QUERY, D>(&job, pairs, dot_rows<Elem>(&q, k));
        scores_to_weights<BY_QUERY>(&p, &job, lse_base2);
        Sums<ROWS, STEP> ds = dot_rows<Elem>(&dout, v);
        back_through_softmax<BY_QUERY>(&ds, &p, &job, pairs, delta);
        if (has_cap<D>(&job)) back_through_cap<BY_QUERY>(&ds, &p, &job, lse_base2);
        add_weighted_rows<Elem>(&dq, rounded<Elem>(&ds), k);
    }
    store_gradient<Elem>(&job, job.g.dq, &dq, job.a.scale, ours.row, ours.rows, work.head, 0);
}

/* ---- dk and dv ---- */

/* A warp has registers for 128 columns of each, so at the largest head size two warps share the same keys. */
template <int D> struct KeySide : Backward<D, MIN(WARP, 4096 / D)> {
    static constexpr int THREADS = 4 * WARP, PARTS = (D + 127) / 128, WIDTH = D / PARTS;
};

template <int THREADS, typename Elem, int STEP, int CHUNKS>
DEVICE Statistics fetch_queries(RowChunk (*to)[STEP][CHUNKS], const Job *job, Pairs pairs) {
    const int row = pairs.queries.row, count = pairs.queries.rows;
    fetch_head<THREADS, Elem>(to[0], job, job->a.q, row, count, pairs.head);
    fetch_head<THREADS, Elem>(to[1], job, job->g.dout, row, count, pairs.head);
    return read_statistics(job, pairs);
}

/* Layout: a block takes one key head of OURS keys, from the plan's start, where a causal sequence has its longest
 *         walks. Buffers are used as above. A step's lse and delta are asked for with its rows, a step ahead.
 * Bound:  tensor cores and shared memory. */
template <typename Elem, int D>
static __global__ void __launch_bounds__(KeySide<D>::THREADS, BLOCKS_AT_ONCE(D)) attention_dkv_kernel(const Job job) {
    typedef KeySide<D> Shared;
    constexpr int THREADS = Shared::THREADS, STEP = Shared::STEP, OURS = Shared::OURS;
    Shared *shared = (Shared *)dynamic_shared();
    const Work work = block_work(job.heads / job.group);
    if (work.head * job.group >= job.heads) return;
    const KeyTile keys =
        keys_within(job.a.plan.key_tiles[work.piece / Shared::PIECES], work.piece % Shared::PIECES * OURS, OURS);
    if (keys.rows <= 0) return;
    const int warp = uniform_warp_index();
    const int first = warp / Shared::PARTS * ROWS, col = warp % Shared::PARTS * Shared::WIDTH;
    Visit visit = first_visit(&job, keys, keys.begin);
    Statistics ahead = {};
    const auto fetch_visit = [&](auto *to) {
        if (visit.tile < keys.end) ahead = fetch_queries<THREADS, Elem>(to, &job, pairs_of(&job, visit, work.head, 0));
    };
    fetch_head<THREADS, Elem>(shared->kept[0], &job, job.a.k, keys.row, keys.rows, work.head);
    fetch_head<THREADS, Elem>(shared->kept[1], &job, job.a.v, keys.row, keys.rows, work.head);
    fetch_visit(shared->passing[0]);
    await_rows();
    const auto k = operand<ROWS, D <= 128>(shared->kept[0] + first);
    const auto v = operand<ROWS, D <= 64>(shared->kept[1] + first);

    Sums<ROWS, Shared::WIDTH> dk = {}, dv = {};
    for (int now = 0; visit.tile < keys.end; now ^= 1) {
        const Pairs pairs = pairs_of(&job, visit, work.head, keys.slot + first);
        const Statistics statistics = ahead;
        visit = next_visit(&job, keys, visit, STEP);
        await_rows();
        fetch_visit(shared->passing[now ^ 1]);
        if (first >= keys.rows) continue;
        const auto &q = shared->passing[now][0], &dout = shared->passing[now][1];
        Sums<ROWS, STEP> p = scores_of<BY_KEY, D>(&job, pairs, dot_rows<Elem>(&k, q));
        scores_to_weights<BY_KEY>(&p, &job, by_column<STEP>(statistics.lse * LOG2_E).at);
        Sums<ROWS, STEP> ds = dot_rows<Elem>(&v, dout);
        const uint32_t kept = back_through_softmax<BY_KEY>(&ds, &p, &job, pairs, by_column<STEP>(statistics.delta).at);
        if (has_cap<D>(&job)) back_through_cap<BY_KEY>(&ds, &p, &job, by_column<STEP>(statistics.lse * LOG2_E).at);
        add_weighted_rows<Elem>(&dk, rounded<Elem>(&ds), q, col);
        if (has_dropout(&job)) drop_cells(&p, kept, 1);
        add_weighted_rows<Elem>(&dv, rounded<Elem>(&p), dout, col);
    }
    store_gradient<Elem>(&job, job.g.dk, &dk, job.a.scale, keys.row + first, keys.rows - first, work.head, col);
    store_gradient<Elem>(&job, job.g.dv, &dv, dropout_gain(&job), keys.row + first, keys.rows - first, work.head, col);
}

void attention_backward_mma(Cuda *cuda, const Job *job) {
    WITH_HEAD(job, {
        dim3 queries = grid_for(job->a.plan.query_tile_count * QuerySide<D>::PIECES, job->heads);
        dim3 keys = grid_for(job->a.plan.key_tile_count * KeySide<D>::PIECES, job->heads / job->group);
        LAUNCH(cuda, (attention_dq_kernel<Elem, D>), queries, QuerySide<D>::THREADS, shared_bytes<QuerySide<D>>(),
               *job);
        LAUNCH(cuda, (attention_dkv_kernel<Elem, D>), keys, KeySide<D>::THREADS, shared_bytes<KeySide<D>>(), *job);
    });
}
