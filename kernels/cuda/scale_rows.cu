#include "kernels/cuda/elementwise.cuh"

DEVICE float factor_of(RowFactors f, int64_t row) {
    const float factor = load_any<1>(f.factors, {row, 0}).at[0];
    return f.sigmoid ? fast_reciprocal(1 + fast_exp(-factor)) : factor;
}

/* y = each row's factor * x.
 * Layout: any strides. A thread for every W columns.
 * Bound:  memory. */
template <int W> static __global__ void scale_rows_kernel(Tensor y, Tensor x, RowFactors f, bool chained) {
    join_chain(chained);
    Place at = thread_place(x.cols, W);
    if (at.row < x.rows) store_any(y, at, factor_of(f, at.row) * load_any<W>(x, at));
}

void cuda_scale_rows(Backend *backend, Tensor y, Tensor x, RowFactors f) {
    WITH_WIDTH(4, fits_width(4, y, x),
               LAUNCH_CHAINED(cuda_of(backend), true, scale_rows_kernel<W>, blocks_over(x.rows, x.cols, W), BLOCK, 0, y,
                              x, f));
}

/* dgate = the sigmoid's slope times dy . x, row by row.
 * Layout: any strides. A block a row.
 * Bound:  memory.
 * Sums:   F32, in a fixed order. */
template <int W> static __global__ void sigmoid_gate_gradient_kernel(Tensor dgate, Tensor dy, Tensor x, RowFactors f) {
    const int64_t row = blockIdx.x;
    float sum = 0;
    ALONG_ROW(c, x.cols, W) sum += total_of(load_any<W>(dy, {row, c}) * load_any<W>(x, {row, c}));
    sum = block_sum(sum);
    const float factor = factor_of(f, row);
    if (threadIdx.x == 0) store_any<1>(dgate, {row, 0}, {{factor * (1 - factor) * sum}});
}

void cuda_sigmoid_gate_gradient(Backend *backend, Tensor dgate, Tensor dy, Tensor x, Tensor gate) {
    const RowFactors f = {.factors = gate, .sigmoid = true};
    WITH_WIDTH(4, fits_width(4, dy, x),
               LAUNCH(cuda_of(backend), sigmoid_gate_gradient_kernel<W>, x.rows, BLOCK, 0, dgate, dy, x, f));
}
