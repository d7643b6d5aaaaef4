/* The two attention ops: which kernels serve a call, and the gradient of the sinks. */
#include "kernels/cuda/attention.cuh"

template <typename... Tensors> static bool rows_start_on_16_bytes(Tensors... t) {
    return (... && rows_aligned(16 / dtype_size(t.type), t));
}

static Job job_of(const Cuda *cuda, const Attention *a) {
    REQUIRE(a->head_size > 0 && a->head_size % 8 == 0 && a->head_size <= MAX_HEAD_SIZE && a->scale > 0);
    REQUIRE(!a->cap || !a->slopes);
    REQUIRE(a->q.type != BF16 || cuda->backend.device.capability >= 80);
    REQUIRE(rows_start_on_16_bytes(a->out, a->q, a->k, a->v));
    return {.a = *a, .heads = (int)(a->q.cols / a->head_size), .group = (int)(a->q.cols / a->k.cols)};
}

/* A tensor map cannot be empty. */
static bool goes_to_hopper(const Cuda *cuda, const Attention *a, WorkQueue queue) {
    REQUIRE(!queue.count || (hopper_serves(&cuda->backend, a->q.type, a->head_size) && !a->cap));
    return queue.count && a->k.rows;
}

void cuda_attention(Backend *backend, const Attention *a) {
    Cuda *cuda = cuda_of(backend);
    const Job job = job_of(cuda, a);
    if (a->q.type == F32) return attention_forward_fp32(cuda, &job);
    /* The decoding kernel has no dropout. */
    int decoded = a->dropout.rate > 0 || backend->device.portable_decoding ? 0 : a->plan.single_count;
    if (decoded == a->plan.single_count && goes_to_hopper(cuda, a, a->plan.hopper.forward))
        attention_forward_hopper(cuda, &job);
    else if (is_wide(&job))
        attention_forward_wide(cuda, &job, decoded);
    else
        attention_forward_mma(cuda, &job, decoded);
    if (decoded) attention_decode(cuda, &job);
}

enum { SINK_THREADS = 16 * TILE };

/* dsinks[h] -= the sum over rows of the sink's weight times delta.
 * Layout: one block a head, in which each TILE threads take a query tile at a time.
 * Sums:   float32 in a fixed order. */
static __global__ void __launch_bounds__(SINK_THREADS) attention_dsinks_kernel(const Job job) {
    const int head = blockIdx.x, index = threadIdx.x % TILE;
    float sum = 0;
    for (int i = threadIdx.x / TILE; i < job.a.plan.query_tile_count; i += SINK_THREADS / TILE) {
        const QueryTile tile = job.a.plan.query_tiles[i];
        const int64_t at = statistic_index(&job, tile.row + index, head);
        if (index < tile.rows) sum += expf(job.a.sinks[head] - job.a.lse[at]) * job.g.delta[at];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) job.g.dsinks[head] -= sum;
}

void cuda_attention_backward(Backend *backend, const AttentionGrads *g, const Attention *a) {
    Cuda *cuda = cuda_of(backend);
    Job job = job_of(cuda, a);
    job.g = *g;
    REQUIRE(!a->plan.pages && rows_start_on_16_bytes(g->dq, g->dk, g->dv, g->dout));
    REQUIRE(!g->cos_sin.data || (attention_can_rotate(a) && !backend->deterministic));
    if (a->q.type == F32)
        attention_backward_fp32(cuda, &job);
    else if (!backend->deterministic && goes_to_hopper(cuda, a, a->plan.hopper.backward))
        attention_backward_hopper(cuda, &job);
    else if (is_wide(&job))
        attention_backward_wide(cuda, &job);
    else
        attention_backward_mma(cuda, &job);
    if (a->sinks && g->dsinks) LAUNCH(cuda, attention_dsinks_kernel, job.heads, SINK_THREADS, 0, job);
}
