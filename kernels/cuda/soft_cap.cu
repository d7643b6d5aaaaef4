#include "kernels/cuda/elementwise.cuh"

/* to = cap * tanh(x / cap) or, going `back`, to *= 1 - tanh(x / cap)^2.
 * Layout: any strides. A thread for every W columns.
 * Bound:  memory. */
template <int W> static __global__ void soft_cap_kernel(Tensor to, Tensor x, float cap, bool back, bool chained) {
    join_chain(chained);
    Place at = thread_place(x.cols, W);
    if (at.row >= x.rows) return;
    Floats<W> t = (1 / cap) * load_any<W>(x, at), dy = back ? load_any<W>(to, at) : Floats<W>{};
    EACH(i, W) t.at[i] = tanhf(t.at[i]);
    store_any(to, at, back ? dy - dy * t * t : cap * t);
}

static void launch_cap(Backend *backend, Tensor to, Tensor x, float cap, bool back) {
    WITH_WIDTH(4, fits_width(4, to, x),
               LAUNCH_CHAINED(cuda_of(backend), true, soft_cap_kernel<W>, blocks_over(x.rows, x.cols, W), BLOCK, 0, to,
                              x, cap, back));
}

void cuda_soft_cap(Backend *backend, Tensor y, Tensor x, float cap) { launch_cap(backend, y, x, cap, false); }
void cuda_soft_cap_backward(Backend *backend, Tensor dy, Tensor x, float cap) { launch_cap(backend, dy, x, cap, true); }
