/* Attention in float32, for checking: plain, and slow.
 *
 * Layout: the grid is (tiles, heads, TILE), and a block is one warp with one row of one head. It goes over the rows
 *         that its own meets, WARP at a time. First each lane works out the weight of one of them; then each adds up
 *         its own columns of all of them.
 * Sums:   float32 in a fixed order. */
#include "kernels/cuda/attention.cuh"

/* A row of a head: lane i has the columns i, i + WARP, ... */
typedef Floats<MAX_HEAD_SIZE / WARP> Row;

/* One head of one row of q. */
struct Query {
    int row, slot, head, key_base;
};

DEVICE Query query_at(QueryTile tile, int index, int head) {
    return {.row = tile.row + index, .slot = tile.slot + index, .head = head, .key_base = tile.key_base};
}

DEVICE const float *of_query(const Job *job, Tensor t, Query query) {
    return head_at<float>(job, t, query.row, query.head);
}
DEVICE const float *of_key(const Job *job, Tensor t, Query query, int slot) {
    return head_at<float>(job, t, key_row(job, query.key_base, slot), query.head / job->group);
}

DEVICE float dot(const Job *job, const float *x, const float *y) {
    float sum = 0;
    for (int col = 0; col < job->a.head_size; col += 4) {
        const Floats<4> a = load<4>(x + col), b = load<4>(y + col);
        EACH(i, 4) sum += a.at[i] * b.at[i];
    }
    return sum;
}

/* sums += the first `count` lanes' weights times the rows from `first`, which lie `stride` apart. */
DEVICE void add_weighted_rows(Row *sums, const Job *job, float weight, const float *first, int64_t stride, int count) {
    __shared__ float weights[WARP];
    __syncwarp();
    weights[lane_index()] = weight;
    __syncwarp();
    EACH(i, MAX_HEAD_SIZE / WARP) {
        const int col = i * WARP + lane_index();
        if (col >= job->a.head_size) break;
        for (int row = 0; row < MIN(count, (int)WARP); row++) sums->at[i] += weights[row] * first[row * stride + col];
    }
}

DEVICE void store_row(const Job *job, Tensor to, int row, int head, const Row *sums, float factor) {
    EACH(i, MAX_HEAD_SIZE / WARP) {
        const int col = i * WARP + lane_index();
        if (col < job->a.head_size) head_at<float>(job, to, row, head)[col] = sums->at[i] * factor;
    }
}

DEVICE float score_base2(const Job *job, Query query, int slot) {
    const float product = dot(job, of_query(job, job->a.q, query), of_key(job, job->a.k, query, slot));
    if (job->a.cap) return job->a.cap * tanhf(job->a.scale * product / job->a.cap) * LOG2_E;
    const float bias = job->a.slopes ? job->a.slopes[query.head] * (float)(slot - query.slot) : 0;
    return (job->a.scale * product + bias) * LOG2_E;
}

DEVICE bool is_kept(const Job *job, Query query, int slot) {
    return !has_dropout(job) || keeps(job, query.row, query.head, slot);
}

/* Steps start on a multiple of WARP, so that none crosses a page. */
DEVICE int first_step(Span span) { return span.lo < span.hi ? span.lo / WARP * WARP : span.hi; }

static __global__ void __launch_bounds__(WARP) attention_fp32_kernel(const Job job) {
    const QueryTile tile = job.a.plan.query_tiles[blockIdx.x];
    if ((int)blockIdx.z >= tile.rows) return;
    const Query query = query_at(tile, blockIdx.z, blockIdx.y);
    const Span span = job.a.plan.spans[query.row];
    OnlineSoftmax softmax;
    Row out = {};
    for (int key = first_step(span); key < span.hi; key += WARP) {
        const int slot = key + lane_index();
        const float score = sees(span, slot) ? score_base2(&job, query, slot) : -INFINITY;
        const float factor = raise_top(&softmax, warp_max(score)), weight = fast_exp2(score - softmax.top);
        softmax.sum += weight;
        EACH(i, MAX_HEAD_SIZE / WARP) out.at[i] *= factor;
        add_weighted_rows(&out, &job, is_kept(&job, query, slot) ? weight : 0, of_key(&job, job.a.v, query, key),
                          job.a.v.stride, span.hi - key);
    }
    softmax.sum = warp_sum(softmax.sum);
    store_row(&job, job.a.out, query.row, query.head, &out,
              finish_softmax(&job, softmax, query.row, query.head, lane_index() == 0));
}

/* A pair's weight after dropout, and the gradient of its score. */
struct Pair {
    float weight, dscore;
};

DEVICE Pair pair_at(const Job *job, Query query, int slot, float delta) {
    if (!sees(job->a.plan.spans[query.row], slot)) return {0, 0};
    const float lse = job->a.lse[statistic_index(job, query.row, query.head)];
    const float score = score_base2(job, query, slot), weight = fast_exp2(score - lse * LOG2_E);
    const float gain = is_kept(job, query, slot) ? dropout_gain(job) : 0;
    const float dweight = gain * dot(job, of_query(job, job->g.dout, query), of_key(job, job->a.v, query, slot));
    return {weight * gain, weight * (dweight - delta) * (job->a.cap ? cap_slope(job, score) : 1)};
}

static __global__ void __launch_bounds__(WARP) attention_fp32_dq_kernel(const Job job) {
    const QueryTile tile = job.a.plan.query_tiles[blockIdx.x];
    if ((int)blockIdx.z >= tile.rows) return;
    const Query query = query_at(tile, blockIdx.z, blockIdx.y);
    const Span span = job.a.plan.spans[query.row];
    const float delta = dot(&job, of_query(&job, job.a.out, query), of_query(&job, job.g.dout, query));
    if (lane_index() == 0) job.g.delta[statistic_index(&job, query.row, query.head)] = delta;
    Row dq = {};
    for (int key = first_step(span); key < span.hi; key += WARP) {
        const Pair pair = pair_at(&job, query, key + lane_index(), delta);
        add_weighted_rows(&dq, &job, pair.dscore, of_key(&job, job.a.k, query, key), job.a.k.stride, span.hi - key);
    }
    store_row(&job, job.g.dq, query.row, query.head, &dq, job.a.scale);
}

/* What the first WARP queries of one head give to a key. */
DEVICE void add_queries(Row *dk, Row *dv, const Job *job, QueryTile queries, int head, int slot) {
    const Query first = query_at(queries, 0, head), mine = query_at(queries, lane_index(), head);
    Pair pair = {0, 0};
    if (lane_index() < queries.rows)
        pair = pair_at(job, mine, slot, job->g.delta[statistic_index(job, mine.row, head)]);
    add_weighted_rows(dk, job, pair.dscore, of_query(job, job->a.q, first), job->a.q.stride, queries.rows);
    add_weighted_rows(dv, job, pair.weight, of_query(job, job->g.dout, first), job->g.dout.stride, queries.rows);
}

static __global__ void __launch_bounds__(WARP) attention_fp32_dkv_kernel(const Job job) {
    const KeyTile keys = job.a.plan.key_tiles[blockIdx.x];
    if ((int)blockIdx.z >= keys.rows) return;
    const int slot = keys.slot + blockIdx.z, kv_head = blockIdx.y;
    Row dk = {}, dv = {};
    for (int i = keys.begin; i < keys.end; i++) {
        const QueryTile tile = job.a.plan.query_tiles[i];
        if (!touches(tile, slot, 1)) continue;
        for (int head = kv_head * job.group; head < (kv_head + 1) * job.group; head++)
            for (int first = 0; first < tile.rows; first += WARP)
                add_queries(&dk, &dv, &job, queries_from(tile, first), head, slot);
    }
    store_row(&job, job.g.dk, keys.row + blockIdx.z, kv_head, &dk, job.a.scale);
    store_row(&job, job.g.dv, keys.row + blockIdx.z, kv_head, &dv, 1);
}

static dim3 query_grid(const Job *job) { return dim3(job->a.plan.query_tile_count, job->heads, TILE); }

void attention_forward_fp32(Cuda *cuda, const Job *job) {
    LAUNCH(cuda, attention_fp32_kernel, query_grid(job), WARP, 0, *job);
}

void attention_backward_fp32(Cuda *cuda, const Job *job) {
    dim3 key_grid(job->a.plan.key_tile_count, job->heads / job->group, TILE);
    LAUNCH(cuda, attention_fp32_dq_kernel, query_grid(job), WARP, 0, *job);
    LAUNCH(cuda, attention_fp32_dkv_kernel, key_grid, WARP, 0, *job);
}
