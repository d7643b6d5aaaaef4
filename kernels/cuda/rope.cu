#include "kernels/cuda/elementwise.cuh"

/* RoPE's table: the cosine and sine of every angle.
 * Shapes: cos_sin (N, D), F32; positions (N); frequencies (N, at most D / 2).
 * Layout: a thread for each angle.
 * Bound:  sincosf, once for all layers. The hardware's own sine loses its digits at far positions. */
static __global__ void rope_cos_sin_kernel(RopeCosSin op) {
    int64_t half = op.cos_sin.cols / 2;
    Place at = thread_place(half, 1);
    if (at.row >= op.cos_sin.rows) return;
    bool turns = at.col < op.frequencies.cols;
    float cosine = 1, sine = 0, gain = turns ? op.gain : 1, *to = element<float>(op.cos_sin, at);
    if (turns) sincosf((float)op.positions[at.row] * *element<float>(op.frequencies, at), &sine, &cosine);
    to[0] = gain * cosine;
    to[half] = gain * sine;
}

void cuda_rope_cos_sin(Backend *backend, const RopeCosSin *op) {
    LAUNCH(cuda_of(backend), rope_cos_sin_kernel, blocks_over(op->cos_sin.rows, op->cos_sin.cols / 2, 1), BLOCK, 0,
           *op);
}

/* Rotates every head in place, forwards for a direction of 1 and back for -1.
 * Shapes: x (N, heads * D); cos_sin (N, D), F32.
 * Layout: any strides. A thread for every W pairs.
 * Bound:  memory. Reads and writes x once; a row's heads share its cos_sin in the cache. */
template <typename Elem, int W> static __global__ void rope_kernel(Tensor x, Tensor cos_sin, float direction) {
    Place pair = thread_place(x.cols / 2, W);
    if (pair.row >= x.rows) return;
    int half = cos_sin.cols / 2, head = (int)pair.col / half, i = (int)pair.col % half;
    Elem *first = element<Elem>(x, {pair.row, head * 2 * half + i});
    const float *angles = element<float>(cos_sin, {pair.row, i});
    Floats<W> a = load<W>(first), b = load<W>(first + half);
    Floats<W> cosine = load<W>(angles), sine = direction * load<W>(angles + half);
    store(first, a * cosine - b * sine);
    store(first + half, b * cosine + a * sine);
}

void cuda_rope(Backend *backend, Tensor x, Tensor cos_sin, bool back) {
    WITH_TYPE(x.type, WITH_WIDTH(4, fits_width(4, x, tensor_cols(cos_sin, 0, cos_sin.cols / 2)),
                                 LAUNCH(cuda_of(backend), (rope_kernel<Elem, W>), blocks_over(x.rows, x.cols / 2, W),
                                        BLOCK, 0, x, cos_sin, back ? -1.0f : 1.0f)));
}
