/* Flash-Decoding: attention for one query behind a paged KV cache. The rows of its matmuls are the heads of a GQA
 * group, which so share each load of k and v. A long span is split among blocks, and a block's share among its warps.
 * The warps of a wide head instead take the same keys, and each a part of the columns.
 */
#include "kernels/cuda/attention_scores.cuh"

enum { HEADS = 16, KEYS = 16 }; /* a block's heads at most; keys in a warp's step */

/* Up to UNSPLIT keys, splits gain less than the merge costs. One of more than LONGEST_SPLIT would outlast the rest of a
 * mixed batch. */
enum { UNSPLIT = 256, LONGEST_SPLIT = 4096, MOST_SPLITS = 128 };

/* What some of the keys give to one head. */
template <int D> struct Partial {
    OnlineSoftmax softmax;
    float values[D];
};

template <int D> struct Decode {
    static constexpr int PARTS = D > MAX_WARP_HEAD ? WIDE_PARTS : 1, WIDTH = D / PARTS; /* a warp's columns */
    static constexpr int WARPS = 512 / WIDTH, THREADS = WARPS * WARP;
    static constexpr int STRIDE = WARPS / PARTS * KEYS; /* from one step of a warp to its next */
    static constexpr int SHORTEST_SPLIT = 2 * STRIDE;   /* what a block with two buffers fetches before it joins */

    struct Buffer {
        Rows<KEYS, WIDTH> k, v;
    };
};

template <int D> using WarpOutput = OutputRows<HEADS, Decode<D>::WIDTH>;
template <int D> using WarpPartial = Partial<Decode<D>::WIDTH>;
template <int D> DEVICE int warp_column() { return warp_index() % Decode<D>::PARTS * Decode<D>::WIDTH; }

/* How the blocks are made. It changes no result. */
struct BlockShape {
    int heads; /* of a block, at most */
    /* A warp's. One is enough where blocks share a multiprocessor: with two, a chain's carveout would hold only one. */
    int buffers;
    int warp_bytes; /* for its buffers and then its partials, so that no warp waits for another until the end */
};

/* Split i of a tile has `size` slots from first + i * size. It comes from the tile as the device has it, so that a
 * launch stays right when its graph is replayed for longer spans. */
struct Splits {
    int first, size, count;
};

template <int D> DEVICE Splits split_span(QueryTile tile, int at_most) {
    const int first = tile.lo / KEYS * KEYS, length = tile.hi - first;
    const int size = MAX(Decode<D>::SHORTEST_SPLIT, ((length + at_most - 1) / at_most + TILE - 1) / TILE * TILE);
    return {first, size, MAX(1, (length + size - 1) / size)};
}

/* One column of `count` partials that lie `stride` bytes apart, merged in their order. */
template <int D> DEVICE Partial<1> merge(const Partial<D> *partials, int count, size_t stride, int col) {
    Partial<1> all = {};
#pragma unroll 8
    for (int i = 0; i < count; i++) {
        const Partial<D> *part = (const Partial<D> *)((const char *)partials + i * stride);
        const float earlier = raise_top(&all.softmax, part->softmax.top);
        const float weight = fast_exp2(part->softmax.top - all.softmax.top);
        all.softmax.sum += weight * part->softmax.sum;
        all.values[0] = earlier * all.values[0] + weight * part->values[col];
    }
    return all;
}

template <typename Elem> DEVICE void store_column(const Job *job, Partial<1> all, int row, int head, int col) {
    const float factor = finish_softmax(job, all.softmax, row, head, col == 0);
    head_at<Elem>(job, job->a.out, row, head)[col] = from_float<Elem>(all.values[0] * factor);
}

/* A block's query heads. */
struct Heads {
    int first, count, kv_head;
};

DEVICE void bias_and_hide(Sums<HEADS, KEYS> *scores, const Job *job, QueryTile tile, Heads heads, int key) {
    EACH(r, HEADS / 8) {
        const float slope =
            job->a.slopes && cell_row(r) < heads.count ? unscaled_slope(job, heads.first + cell_row(r)) : 0;
        EACH(c, KEYS / 4) {
            const int slot = key + cell_col(c);
            scores->at[r][c] =
                touches(tile, slot, 1) ? scores->at[r][c] + slope * (float)(slot - tile.slot) : -INFINITY;
        }
    }
}

/* A warp's keys on their way to its buffers, which its steps take in turn. */
template <int D> struct Feed {
    typename Decode<D>::Buffer *buffers;
    int key_base, kv_head;
    int slot, end; /* of the next step to fetch, and of the block's keys */
    int row;       /* that step's, looked up a step ahead since it comes from a page table */
};

template <int D> DEVICE void look_up_row(Feed<D> *feed, const Job *job) {
    feed->row = feed->slot < feed->end ? key_row(job, feed->key_base, feed->slot) : 0;
}

/* Ends a group of copies, even if no key is left. */
template <typename Elem, int D> DEVICE void fetch_step(Feed<D> *feed, const Job *job, int buffer) {
    if (const int left = feed->end - feed->slot; left > 0) {
        fetch_part<Elem>(feed->buffers[buffer].k, job, job->a.k, feed->row, left, feed->kv_head, warp_column<D>());
        fetch_part<Elem>(feed->buffers[buffer].v, job, job->a.v, feed->row, left, feed->kv_head, warp_column<D>());
    }
    copy_commit();
    feed->slot += Decode<D>::STRIDE;
    look_up_row(feed, job);
}

/* Fills the buffers and joins the chain, as late as it may: before the first step that has a key from `fresh` on. */
template <typename Elem, int D>
DEVICE void start_feed(Feed<D> *feed, const Job *job, int buffers, int fresh, bool chained) {
    look_up_row(feed, job);
    bool joined = false;
#pragma unroll 1
    for (int buffer = 0; buffer <= buffers; buffer++) {
        const bool is_old = buffer < buffers && MIN(feed->slot + KEYS, feed->end) <= MAX(fresh, feed->slot);
        if (!is_old && !joined) join_chain(chained);
        joined |= !is_old;
        if (buffer < buffers) fetch_step<Elem>(feed, job, buffer);
    }
}

/* Straight from global memory into registers, which saves a barrier. */
template <typename Elem, int D>
DEVICE Operand<HEADS, D, true> read_queries(const Job *job, int row, Heads heads, int from) {
    const int size = job->a.head_size;
    const Elem *first = head_at<Elem>(job, job->a.q, row, heads.first + cell_row(0)) + cell_col(0);
    Operand<HEADS, D, true> q = {};
    EACH(i, D / 16) EACH(word, 4) {
        const int down = word % 2 * 8, col = from + 16 * i + word / 2 * 8;
        if (cell_row(0) + down < heads.count && col < size)
            q.held[i].words[0][word] = *aligned<uint32_t>(first + down * size + col);
    }
    return q;
}

/* The warp's steps start at `key`. */
template <typename Elem, int D>
DEVICE WarpOutput<D> attend(const Job *job, Feed<D> *feed, int buffers, QueryTile tile, Heads heads, int key) {
    WarpOutput<D> out = {};
    const auto q = read_queries<Elem, Decode<D>::WIDTH>(job, tile.row, heads, warp_column<D>());
    for (int now = 0; key < feed->end; key += Decode<D>::STRIDE, now ^= buffers - 1) {
        if (buffers == 1) copy_wait<0>();
        copy_wait<1>();
        __syncwarp();
        Sums<HEADS, KEYS> scores = dot_rows<Elem>(&q, feed->buffers[now].k);
        if constexpr (Decode<D>::PARTS > 1) scores = sum_over_parts(scores, key / KEYS % 2);
        cap_scores<D>(&scores, job);
        bias_and_hide(&scores, job, tile, heads, key);
        add_weighted_rows<Elem>(&out.values, weigh_keys<Elem>(&out, scores, exponent_scale(job)), feed->buffers[now].v);
        __syncwarp(); /* every lane is done with the buffer */
        fetch_step<Elem>(feed, job, now);
    }
    return out;
}

template <int D> DEVICE void store_partials(Partial<D> *partials, const OutputRows<HEADS, D> *out, int count) {
    EACH(r, HEADS / 8) {
        const OnlineSoftmax softmax = whole_row(out->softmax[r]);
        if (cell_row(r) >= count) continue;
        if (leads_quad()) partials[cell_row(r)].softmax = softmax;
        EACH(c, D / 4) partials[cell_row(r)].values[cell_col(c)] = out->values.at[r][c];
    }
}

/* Shapes: partials (tiles, heads, splits). A span that needs one split goes straight to out.
 * Layout: the grid is (tiles, blocks for all heads, splits). Warps interleave along the keys, KEYS at a time.
 * Bound:  memory. Reads each key and value once for every block of its group. With few blocks it is latency, so in a
 *         decoding step they fetch the old keys while the kernel before them makes the new one.
 * Sums:   float32 in a fixed order, which depends on the count of splits. */
template <typename Elem, int D>
static __global__ void __launch_bounds__(Decode<D>::THREADS, 2)
    attention_decode_kernel(const Job job, BlockShape shape, Partial<D> *partials, bool chained) {
    extend_chain(chained);
    if (!job.a.decodes) join_chain(chained);
    const QueryTile tile = job.a.plan.query_tiles[blockIdx.x];
    const Splits splits = split_span<D>(tile, gridDim.z);
    if ((int)blockIdx.z >= splits.count) return; /* split 0 joins the chain for it */
    const int blocks_a_group = (job.group + shape.heads - 1) / shape.heads;
    const int kv_head = blockIdx.y / blocks_a_group, member = blockIdx.y % blocks_a_group * shape.heads;
    const Heads heads = {kv_head * job.group + member, MIN(shape.heads, job.group - member), kv_head};
    const int begin = splits.first + blockIdx.z * splits.size, key = begin + warp_index() / Decode<D>::PARTS * KEYS;

    char *ours = (char *)dynamic_shared() + warp_index() * shape.warp_bytes;
    Feed<D> feed = {.buffers = (typename Decode<D>::Buffer *)ours,
                    .key_base = tile.key_base,
                    .kv_head = kv_head,
                    .slot = key,
                    .end = MIN(tile.hi, begin + splits.size)};
    start_feed<Elem>(&feed, &job, shape.buffers, tile.slot, chained);
    const WarpOutput<D> out = attend<Elem>(&job, &feed, shape.buffers, tile, heads, key);
    store_partials((WarpPartial<D> *)ours, &out, heads.count);
    __syncthreads();

    for (int i = threadIdx.x; i < heads.count * D; i += Decode<D>::THREADS) {
        const int head = heads.first + i / D, col = i % D;
        if (col >= job.a.head_size) continue;
        constexpr int WIDTH = Decode<D>::WIDTH, SHARES = Decode<D>::WARPS / Decode<D>::PARTS;
        const char *first = (char *)dynamic_shared() + (WIDTH < D ? col / WIDTH : 0) * shape.warp_bytes;
        const Partial<1> all = merge((WarpPartial<D> *)first + i / D, SHARES, shape.warp_bytes, col % WIDTH);
        if (splits.count == 1) {
            store_column<Elem>(&job, all, tile.row, head, col);
        } else {
            Partial<D> *partial = partials + ((int64_t)blockIdx.x * job.heads + head) * gridDim.z + blockIdx.z;
            partial->values[col] = all.values[0];
            if (col == 0) partial->softmax = all.softmax;
        }
    }
}

/* Layout: the grid is (tiles, heads), with a thread for each column. */
template <typename Elem, int D>
static __global__ void attention_merge_kernel(const Job job, const Partial<D> *partials, int splits, bool chained) {
    join_chain(chained);
    const QueryTile tile = job.a.plan.query_tiles[blockIdx.x];
    const int count = split_span<D>(tile, splits).count;
    if (count == 1) return;
    partials += ((int64_t)blockIdx.x * job.heads + blockIdx.y) * splits;
    store_column<Elem>(&job, merge(partials, count, sizeof *partials, threadIdx.x), tile.row, blockIdx.y, threadIdx.x);
}

/* Enough for two blocks on each multiprocessor, as far as the spans and the workspace allow. */
template <int D> static int count_splits(const Cuda *cuda, const Job *job, int64_t blocks) {
    const TilePlan *plan = &job->a.plan;
    if (plan->longest <= UNSPLIT) return 1;
    int64_t wanted = MAX(2 * (int64_t)cuda->backend.device.processors / blocks, ceil_div(plan->longest, LONGEST_SPLIT));
    int64_t useful = MIN(ceil_div(plan->longest, Decode<D>::SHORTEST_SPLIT), (int64_t)MOST_SPLITS);
    int64_t room = GPU_WORKSPACE_BYTES / ((int64_t)plan->single_count * job->heads * sizeof(Partial<D>));
    return MAX(1, MIN(wanted, MIN(useful, room)));
}

/* While multiprocessors would idle, a group's heads are shared out among them, which shortens each block's end. */
template <int D> static BlockShape choose_shape(const Cuda *cuda, const Job *job, int64_t groups) {
    const int64_t processors = cuda->backend.device.processors;
    const int64_t blocks_a_group = MAX(processors / groups, ceil_div(job->group, HEADS));
    BlockShape shape = {.heads = (int)ceil_div(job->group, blocks_a_group)};
    shape.buffers = groups * blocks_a_group <= processors && Decode<D>::PARTS == 1 ? 2 : 1; /* parts need room to add */
    shape.warp_bytes =
        round_up(MAX(shape.buffers * sizeof(typename Decode<D>::Buffer), shape.heads * sizeof(WarpPartial<D>)),
                 sizeof(RowChunk));
    return shape;
}

template <typename Elem, int D> static void launch_decode(Cuda *cuda, const Job *job) {
    static_assert(Decode<D>::WARPS * 2 * sizeof(typename Decode<D>::Buffer) <= SHARED_BYTES_AT_MOST, "too large");
    const int64_t tiles = job->a.plan.single_count, kv_heads = job->heads / job->group;
    const int splits = count_splits<D>(cuda, job, tiles * kv_heads * ceil_div(job->group, HEADS));
    const BlockShape shape = choose_shape<D>(cuda, job, tiles * kv_heads * splits);
    Partial<D> *partials = (Partial<D> *)cuda->workspace;
    LAUNCH_CHAINED(cuda, true, (attention_decode_kernel<Elem, D>),
                   dim3(tiles, kv_heads * ceil_div(job->group, shape.heads), splits), Decode<D>::THREADS,
                   (size_t)Decode<D>::WARPS * shape.warp_bytes, *job, shape, partials);
    if (splits > 1)
        LAUNCH_CHAINED(cuda, true, (attention_merge_kernel<Elem, D>), dim3(tiles, job->heads), job->a.head_size, 0,
                       *job, partials, splits);
}

void attention_decode(Cuda *cuda, const Job *job) {
    if (is_wide(job))
        WITH_HALF_TYPE(job->a.q.type, (launch_decode<Elem, MAX_HEAD_SIZE>(cuda, job)));
    else
        WITH_HEAD(job, (launch_decode<Elem, D>(cuda, job)));
}
