#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/sum.cuh"

/* y = f(x), or f(gate) * up.
 * Shapes: y (N, F); x (N, F), or (N, 2F) = [gate | up].
 * Layout: a thread for every W columns of y.
 * Bound:  memory. Moves each tensor once. */
template <typename Elem, int W>
static __global__ void activation_kernel(Tensor y, Tensor x, Activation f, float *amax, bool chained) {
    join_chain(chained);
    Place at = thread_place(y.cols, W);
    Floats<W> value = {};
    if (at.row < y.rows) {
        bool gated = x.cols != y.cols;
        Packed<Elem, W> gate = load_packed<W>(element<Elem>(x, at)), up = {};
        if (gated) up = load_packed<W>(element<Elem>(x, at) + y.cols);
        value = activated(f, gated, gate, up);
        store(element<Elem>(y, at), value);
    }
    raise_amax(amax, larger(0, value));
}

void cuda_activation(Backend *backend, Tensor y, Tensor x, Activation f, float *amax) {
    WITH_TYPE(y.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, y, x),
                                 LAUNCH_CHAINED(cuda_of(backend), true, (activation_kernel<Elem, W>),
                                                blocks_over(y.rows, y.cols, W), BLOCK, 0, y, x, f, amax)));
}

/* Gives the gradient of the gate, or of the only input. It reads all its inputs before it writes. */
template <typename Elem, int W> DEVICE Floats<W> backward_at(const ActivationBackward &op, Place at, float *amax) {
    bool gated = op.x.cols != op.dy.cols;
    Packed<Elem, W> gate = load_packed<W>(element<Elem>(op.x, at)), dy = load_packed<W>(element<Elem>(op.dy, at));
    Packed<Elem, W> up = {};
    if (gated) up = load_packed<W>(element<Elem>(op.x, at) + op.dy.cols);
    Backward<W> back = activated_backward(op.f, gated, gate, up, dy);
    if (gated) store(element<Elem>(op.dx, at) + op.dy.cols, back.dup);
    store(element<Elem>(op.dx, at), back.dgate);
    if (op.y.data) store(element<Elem>(op.y, at), back.y);
    *amax = larger(larger(*amax, back.dgate), back.dup);
    return as_stored<Elem>(back.dgate);
}

/* Its gradient.
 * Shapes: dy, y (N, F); dx is like x; the optional partials (gridDim.y, F) receive sums of dx's first F columns.
 * Layout: strips a warp wide.
 * Bound:  memory. Moves each tensor once.
 * Sums:   F32, in a fixed order. */
template <typename Elem, int W>
static __global__ void __launch_bounds__(STRIP_BLOCK, 2)
    activation_backward_kernel(ActivationBackward op, float *partials) {
    Strip strip = strip_of(WARP, W);
    Floats<W> sums = {};
    float amax = 0;
    for (int64_t row = strip.first_row; row < op.dy.rows && strip.col < op.dy.cols; row += strip.row_step)
        sums = sums + backward_at<Elem, W>(op, {row, strip.col}, &amax);
    raise_amax(op.amax, amax);
    if (partials) store_strip_sums(partials, false, op.dy.cols, strip, sums);
}

/* A wider tensor gets fewer slabs of rows, so the partial sums always take a small part of the workspace. */
template <typename Elem, int W> static void launch_backward(Cuda *cuda, const ActivationBackward *op) {
    enum { BLOCKS_EACH = 8 };
    int64_t F = op->dy.cols, strips = ceil_div(F, WARP * W);
    int64_t slabs =
        MIN(MAX(cuda->backend.device.processors * BLOCKS_EACH / strips, 1), ceil_div(op->dy.rows, STRIP_BLOCK / WARP));
    bool sums = op->dx_sum.data && op->x.cols == F;
    LAUNCH(cuda, (activation_backward_kernel<Elem, W>), dim3(strips, slabs), STRIP_BLOCK, 0, *op,
           sums ? (float *)cuda->workspace : NULL);
    if (sums) add_partial_rows(cuda, op->dx_sum, tensor_at(cuda->workspace, F32, slabs, F));
    /* Few gated layers have a bias, and their sums would cost all the others registers. */
    if (op->dx_sum.data && !sums) cuda_sum_rows(&cuda->backend, op->dx_sum, op->dx);
}

void cuda_activation_backward(Backend *backend, const ActivationBackward *op) {
    if (!op->dy.rows || !op->dy.cols) return;
    WITH_TYPE(op->dy.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, op->dx, op->dy, op->x, op->y),
                                      launch_backward<Elem, W>(cuda_of(backend), op)));
}
