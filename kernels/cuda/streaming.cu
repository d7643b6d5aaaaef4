/* Gives each FusedLinear, and each Matmul of a few rows, to one of the kernels that stream weights. */
#include "kernels/cuda/streaming.cuh"

#include "kernels/cuda/matmul.cuh"

static bool can_stream(Tensor x, Tensor weight) { return x.cols && fits_wide_loads(x, weight); }

/* Small weights go to the GEMV at any count of rows: their launch is bound by latency, and split-K adds to that. */
static bool is_wide(const Device *device, const FusedLinear *op) {
    return op->x.rows > FEW_ROWS && op->weight.rows * op->weight.cols * dtype_size(op->weight.type) >
                                        (size_t)device->small_matrix_bytes * device->processors;
}

/* Makes x the normalised rows, in the first half of the workspace, and drops the norm. */
static void normalise_first(Cuda *cuda, FusedLinear *op) {
    Tensor y = tensor_at(cuda->workspace, op->compute, op->x.rows, op->x.cols);
    REQUIRE(tensor_bytes(y) <= GPU_WORKSPACE_BYTES / 2);
    AddNorm norm = {.y = y, .x = op->x, .norm = op->norm};
    cuda_add_norm(&cuda->backend, &norm);
    op->x = y;
    op->norm = {};
}

static Partners partners_of(const FusedLinear *op) {
    if (op->out.cols != op->weight.rows) return {(int)op->weight.rows, (int)op->out.cols};
    return op->cos_sin.data ? Partners{(int)op->rotated, (int)op->cos_sin.cols / 2} : Partners{0, 1};
}

void cuda_fused_linear(Backend *backend, const FusedLinear *op) {
    Cuda *cuda = cuda_of(backend);
    if (!op->out.rows || !op->out.cols) return;
    Streamed s = {.op = *op,
                  .addend = op->adds ? op->out : Tensor{},
                  .alpha = op->scale ? op->scale : 1,
                  .beta = 1,
                  .partners = partners_of(op)};
    if (!op->cache.data) s.op.cache.cols = 0;
    if (!op->norm.weight.data) s.op.norm = {};
    Tensor input = op->norm.weight.data ? tensor_at(NULL, op->compute, op->x.rows, op->x.cols) : op->x;
    REQUIRE(input.type == op->compute && input.rows <= MAX_FUSED_ROWS && can_stream(input, op->weight));
    const bool wide = is_wide(&backend->device, op);
    if (op->norm.weight.data) {
        const bool fits = wide ? wide_normalises(cuda, op) : gemv_normalises(cuda, op);
        if (!fits || !fits_width(4, op->x, op->norm.weight, op->norm.bias)) normalise_first(cuda, &s.op);
    }
    if (wide)
        stream_wide(cuda, s);
    else
        stream_gemv(cuda, s, true);
}

/* For each Q8 weight, every FEW_ROWS rows take 3 bytes through the L2 cache, x included. Dequantizing takes 5 by
 * memory, which is two or three times as slow, and more launches. They should come out even near four such groups. */
enum { MOST_Q8_ROWS = 4 * FEW_ROWS };

/* It takes no dependent launch, since the kernel before it may have written b. */
bool stream_matmul(Cuda *cuda, const Matmul *m) {
    int64_t most_rows = m->b.type == Q8 ? (int64_t)MOST_Q8_ROWS : (int64_t)FEW_ROWS;
    if (cuda->backend.device.portable_decoding) return false;
    if (m->transpose_a || !m->transpose_b || m->a.rows > most_rows || !can_stream(m->a, m->b)) return false;
    Streamed s = {.op = {.compute = m->a.type, .out = m->out, .x = m->a, .weight = m->b, .bias = m->bias},
                  .addend = m->beta != 0 ? m->addend : Tensor{},
                  .alpha = m->alpha,
                  .beta = m->beta,
                  .partners = {0, 1}};
    stream_gemv(cuda, s, false);
    return true;
}
