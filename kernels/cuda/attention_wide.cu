/* Attention on tensor cores for heads that are too wide for one warp, such as Gemma 4's of 512.
 *
 * Layout: a block takes ROWS rows of one head, and walks over the other side's STEP at a time. Each warp has PART_WIDTH
 *         of the head's columns, which it fetches for itself. The warps add up their products, all work out the same
 *         weights, and each goes on with its own columns.
 * Bound:  the L2 cache, since a load of the other side serves only ROWS rows.
 * Sums:   float32, in an order that depends on nothing outside the sequence. */
#include "kernels/cuda/attention_gradients.cuh"

enum { STEP = 16, THREADS = WIDE_PARTS * WARP, PIECES = TILE / ROWS };

typedef Rows<STEP, PART_WIDTH> Buffer;
typedef Sums<ROWS, STEP> Scores;

DEVICE int part_column() { return warp_index() * PART_WIDTH; }

/* A warp has `count`. */
DEVICE Buffer *own_buffers(int count) { return (Buffer *)dynamic_shared() + warp_index() * count; }

/* Starts to fill a buffer, once every lane is done with it. */
template <typename Elem> DEVICE void refill(Buffer &to, const Job *job, Tensor from, int row, int count, int head) {
    __syncwarp();
    if (count > 0) fetch_part<Elem>(to, job, from, row, count, head, part_column());
    copy_commit();
}

/* For all refills but the last LATER. */
template <int LATER> DEVICE void await_refills() {
    copy_wait<LATER>();
    __syncwarp();
}

template <typename Elem>
DEVICE Operand<ROWS, PART_WIDTH, true> read_through(Buffer &buffer, const Job *job, Tensor from, int row, int count,
                                                    int head) {
    refill<Elem>(buffer, job, from, row, count, head);
    await_refills<0>();
    return operand<ROWS, true>(buffer);
}

/* The block's, counted from the plan's end. */
DEVICE QueryTile queries_of(const Job *job, Work work) {
    const TilePlan *plan = &job->a.plan;
    return queries_from(plan->query_tiles[plan->query_tile_count - 1 - work.piece / PIECES],
                        work.piece % PIECES * ROWS);
}

/* v arrives during the first matmul, and the next k during the second. */
template <typename Elem> static __global__ void __launch_bounds__(THREADS, 2) attention_wide_kernel(const Job job) {
    const Work work = block_work(job.heads);
    if (work.head >= job.heads) return;
    const QueryTile ours = queries_of(&job, work);
    if (ours.rows <= 0) return;
    Buffer &k = own_buffers(2)[0], &v = own_buffers(2)[1];
    const auto fetch_keys = [&](Buffer &to, Tensor from, int key) {
        const int row = key < ours.hi ? key_row(&job, ours.key_base, key) : 0;
        refill<Elem>(to, &job, from, row, ours.hi - key, work.head / job.group);
    };
    const auto q = read_through<Elem>(k, &job, job.a.q, ours.row, ours.rows, work.head);
    OutputRows<ROWS, PART_WIDTH> out = {};
    int key = ours.lo / STEP * STEP;
    for (fetch_keys(k, job.a.k, key); key < ours.hi; key += STEP) {
        const Pairs pairs = {ours, work.head, key};
        fetch_keys(v, job.a.v, key);
        await_refills<1>();
        Scores scores =
            scores_of<BY_QUERY, MAX_HEAD_SIZE>(&job, pairs, sum_over_parts(dot_rows<Elem>(&q, k), key / STEP % 2));
        fetch_keys(k, job.a.k, key + STEP);
        if (has_dropout(&job)) drop_keys(&out, &scores, &job, cells_of<BY_QUERY>(pairs));
        const auto weights = weigh_keys<Elem>(&out, scores, exponent_scale(&job));
        await_refills<1>();
        add_weighted_rows<Elem>(&out.values, weights, v);
    }
    store_output<Elem>(&job, &out, ours, work.head, part_column());
}

void attention_forward_wide(Cuda *cuda, const Job *job, int decoded) {
    dim3 grid = grid_for((job->a.plan.query_tile_count - decoded) * PIECES, job->heads);
    WITH_HALF_TYPE(job->a.q.type,
                   LAUNCH(cuda, attention_wide_kernel<Elem>, grid, THREADS, sizeof(Buffer[WIDE_PARTS][2]), *job));
}

template <typename Elem> static __global__ void __launch_bounds__(THREADS, 2) attention_wide_dq_kernel(const Job job) {
    const Work work = block_work(job.heads);
    if (work.head >= job.heads) return;
    const QueryTile ours = queries_of(&job, work);
    if (ours.rows <= 0) return;
    float lse_base2[ROWS / 8], delta[ROWS / 8];
    EACH(r, ROWS / 8) {
        const bool real = cell_row(r) < ours.rows;
        lse_base2[r] = LOG2_E * read_lse(&job, ours.row + cell_row(r), work.head, real);
        delta[r] = row_delta<Elem, MAX_HEAD_SIZE>(&job, ours.row + MIN(cell_row(r), ours.rows - 1), work.head);
        if (real && !warp_index() && leads_quad())
            job.g.delta[statistic_index(&job, ours.row + cell_row(r), work.head)] = delta[r];
    }
    Buffer &k = own_buffers(2)[0], &v = own_buffers(2)[1];
    const auto q = read_through<Elem>(k, &job, job.a.q, ours.row, ours.rows, work.head);
    const auto dout = read_through<Elem>(v, &job, job.g.dout, ours.row, ours.rows, work.head);
    Sums<ROWS, PART_WIDTH> dq = {};
    for (int key = ours.lo / STEP * STEP; key < ours.hi; key += STEP) {
        const Pairs pairs = {ours, work.head, key};
        refill<Elem>(k, &job, job.a.k, ours.key_base + key, ours.hi - key, work.head / job.group);
        refill<Elem>(v, &job, job.a.v, ours.key_base + key, ours.hi - key, work.head / job.group);
        await_refills<0>();
        Scores p = scores_of<BY_QUERY, MAX_HEAD_SIZE>(&job, pairs, sum_over_parts(dot_rows<Elem>(&q, k), 0));
        scores_to_weights<BY_QUERY>(&p, &job, lse_base2);
        Scores ds = sum_over_parts(dot_rows<Elem>(&dout, v), 1);
        back_through_softmax<BY_QUERY>(&ds, &p, &job, pairs, delta);
        if (job.a.cap) back_through_cap<BY_QUERY>(&ds, &p, &job, lse_base2);
        add_weighted_rows<Elem>(&dq, rounded<Elem>(&ds), k);
    }
    store_gradient<Elem>(&job, job.g.dq, &dq, job.a.scale, ours.row, ours.rows, work.head, part_column());
}

/* Beside the two sums there are registers for k alone, so v stays in a third buffer. */
template <typename Elem> static __global__ void __launch_bounds__(THREADS, 2) attention_wide_dkv_kernel(const Job job) {
    const Work work = block_work(job.heads / job.group);
    if (work.head * job.group >= job.heads) return;
    const KeyTile keys = keys_within(job.a.plan.key_tiles[work.piece / PIECES], work.piece % PIECES * ROWS, ROWS);
    if (keys.rows <= 0) return;
    Buffer &q = own_buffers(3)[0], &dout = own_buffers(3)[1], &values = own_buffers(3)[2];
    refill<Elem>(values, &job, job.a.v, keys.row, keys.rows, work.head);
    const auto k = read_through<Elem>(q, &job, job.a.k, keys.row, keys.rows, work.head);
    const auto v = operand<ROWS, false>(values);
    Sums<ROWS, PART_WIDTH> dk = {}, dv = {};
    for (Visit at = first_visit(&job, keys, keys.begin); at.tile < keys.end; at = next_visit(&job, keys, at, STEP)) {
        const Pairs pairs = pairs_of(&job, at, work.head, keys.slot);
        refill<Elem>(q, &job, job.a.q, pairs.queries.row, pairs.queries.rows, pairs.head);
        refill<Elem>(dout, &job, job.g.dout, pairs.queries.row, pairs.queries.rows, pairs.head);
        const Statistics statistics = read_statistics(&job, pairs);
        await_refills<0>();
        Scores p = scores_of<BY_KEY, MAX_HEAD_SIZE>(&job, pairs, sum_over_parts(dot_rows<Elem>(&k, q), 0));
        scores_to_weights<BY_KEY>(&p, &job, by_column<STEP>(statistics.lse * LOG2_E).at);
        Scores ds = sum_over_parts(dot_rows<Elem>(&v, dout), 1);
        const uint32_t kept = back_through_softmax<BY_KEY>(&ds, &p, &job, pairs, by_column<STEP>(statistics.delta).at);
        if (job.a.cap) back_through_cap<BY_KEY>(&ds, &p, &job, by_column<STEP>(statistics.lse * LOG2_E).at);
        add_weighted_rows<Elem>(&dk, rounded<Elem>(&ds), q);
        if (has_dropout(&job)) drop_cells(&p, kept, 1);
        add_weighted_rows<Elem>(&dv, rounded<Elem>(&p), dout);
    }
    store_gradient<Elem>(&job, job.g.dk, &dk, job.a.scale, keys.row, keys.rows, work.head, part_column());
    store_gradient<Elem>(&job, job.g.dv, &dv, dropout_gain(&job), keys.row, keys.rows, work.head, part_column());
}

void attention_backward_wide(Cuda *cuda, const Job *job) {
    dim3 queries = grid_for(job->a.plan.query_tile_count * PIECES, job->heads);
    dim3 keys = grid_for(job->a.plan.key_tile_count * PIECES, job->heads / job->group);
    WITH_HALF_TYPE(job->a.q.type, {
        LAUNCH(cuda, attention_wide_dq_kernel<Elem>, queries, THREADS, sizeof(Buffer[WIDE_PARTS][2]), *job);
        LAUNCH(cuda, attention_wide_dkv_kernel<Elem>, keys, THREADS, sizeof(Buffer[WIDE_PARTS][3]), *job);
    });
}
