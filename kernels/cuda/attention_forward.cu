/* Attention forward on tensor cores, as in FlashAttention-2, for training and for prefill. */
#include "kernels/cuda/attention_scores.cuh"

enum { WARPS = 4, THREADS = WARPS * WARP };

/* With 32 queries a warp, each word of k and v that it reads from shared memory serves two matmuls. */
template <int D> struct Forward {
    static constexpr int ROWS = D <= 128 ? 32 : 16, KEYS = D <= 128 ? 64 : 32; /* a warp's queries; keys in a step */
    static constexpr int TILES = WARPS * ROWS / TILE;                          /* a block's query tiles */
    Rows<WARPS * ROWS, D> q;
    Rows<KEYS, D> k, v;
};

/* `all` is the block's queries, which start with those of `tile`. A warp reads its own anew for each use, as it has no
 * registers to keep them in, and its lanes vote only to show the compiler that they agree.
 * v arrives during the first matmul, and the next k during the second. Each wait also shows that every warp is done
 * with the buffer that is filled next; after the last, nothing reads q or k, so a second call may start at once. */
template <typename Elem, int D> DEVICE void attend(const Job *job, QueryTile all, int tile, int head) {
    constexpr int ROWS = Forward<D>::ROWS, KEYS = Forward<D>::KEYS;
    Forward<D> *shared = (Forward<D> *)dynamic_shared();
    const int kv_head = head / job->group;
    const auto fetch_keys = [&](auto &to, Tensor from, int key) {
        if (key >= all.hi) return;
        fetch_head<THREADS, Elem>(to, job, from, key_row(job, all.key_base, key), all.hi - key, kv_head);
    };
    const int first = opaque(warp_index()) * ROWS;
    const auto ours = [&] { return queries_from(job->a.plan.query_tiles[tile + opaque(first) / TILE], first % TILE); };
    const auto q = operand<ROWS, false>(shared->q + first);
    OutputRows<ROWS, D> out = {};
    int key = all.lo / KEYS * KEYS;
    if (key < all.hi) fetch_head<THREADS, Elem>(shared->q, job, job->a.q, all.row, all.rows, head);
    fetch_keys(shared->k, job->a.k, key);
    for (; key < all.hi; key += KEYS) {
        const bool busy = warp_any(first < all.rows && touches(ours(), key, KEYS));
        Rounded<ROWS, KEYS> weights = {};
        await_rows();
        fetch_keys(shared->v, job->a.v, key);
        if (busy) {
            Sums<ROWS, KEYS> scores = scores_of<BY_QUERY, D>(job, {ours(), head, key}, dot_rows<Elem>(&q, shared->k));
            if (has_dropout(job)) drop_keys(&out, &scores, job, cells_of<BY_QUERY>({ours(), head, key}));
            weights = weigh_keys<Elem>(&out, scores, exponent_scale(job));
        }
        await_rows();
        fetch_keys(shared->k, job->a.k, key + KEYS);
        if (busy) add_weighted_rows<Elem>(&out.values, weights, shared->v);
    }
    if (warp_any(first < all.rows)) store_output<Elem>(job, &out, ours(), head, 0);
}

/* Whether two tiles are neighbours in one sequence, with no gap between their keys: a gap's pages may be gone. */
DEVICE bool go_together(QueryTile first, QueryTile second) {
    return first.key_base == second.key_base && first.rows == TILE && second.row == first.row + TILE &&
           first.lo <= second.hi && second.lo <= first.hi;
}

DEVICE QueryTile joined(QueryTile first, QueryTile second) {
    first.rows += second.rows;
    first.lo = MIN(first.lo, second.lo);
    first.hi = MAX(first.hi, second.hi);
    return first;
}

/* Layout: a block takes one head of TILES query tiles, counted from the plan's end, where a causal sequence has its
 *         longest. Two tiles share their loads of k and v if they can, and else go one after the other.
 * Bound:  tensor cores.
 * Sums:   float32, in an order that depends on nothing outside the sequence. */
template <typename Elem, int D>
static __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE(D))
    attention_forward_kernel(const Job job, int decoded) {
    constexpr int TILES = Forward<D>::TILES;
    const Work work = block_work(job.heads);
    if (work.head >= job.heads) return;
    const QueryTile *tiles = job.a.plan.query_tiles;
    const int end = job.a.plan.query_tile_count - work.piece * TILES;
    for (int i = MAX(end - TILES, decoded); i < end; i++) {
        QueryTile all = tiles[i];
        const bool paired = TILES == 2 && i + 1 < end && go_together(all, tiles[i + 1]);
        if (paired) all = joined(all, tiles[i + 1]);
        attend<Elem, D>(&job, all, i, work.head);
        if (paired) break;
    }
}

void attention_forward_mma(Cuda *cuda, const Job *job, int decoded) {
    WITH_HEAD(job, {
        dim3 grid = grid_for(ceil_div(job->a.plan.query_tile_count - decoded, Forward<D>::TILES), job->heads);
        LAUNCH(cuda, (attention_forward_kernel<Elem, D>), grid, THREADS, shared_bytes<Forward<D>>(), *job, decoded);
    });
}
