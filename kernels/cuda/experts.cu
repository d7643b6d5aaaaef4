/* The MoE ops around the experts' matmuls. Each is bound by memory, and moves each tensor once. */
#include "kernels/cuda/elementwise.cuh"

#include "kernels/experts.h"

/* ---- Sums of rows ---- */

enum { STRIP_THREADS = 8, STRIP_ROWS = BLOCK / STRIP_THREADS };

/* Shapes: x (visits, C); totals (E, C), F32.
 * Layout: any strides. A block for each expert and strip of columns; threads go across W at a time, and down the rows.
 * Sums:   F32, in a fixed order. */
template <typename Elem, int W>
static __global__ void expert_sum_rows_kernel(Tensor totals, Tensor x, const int32_t *starts) {
    constexpr int ACROSS = STRIP_THREADS * W;
    __shared__ float of_threads[BLOCK * W];
    int expert = blockIdx.y, thread = threadIdx.x, end = starts[expert + 1];
    int64_t first = (int64_t)blockIdx.x * ACROSS, col = first + thread % STRIP_THREADS * W;
    Floats<W> sums = {};
#pragma unroll 4
    for (int64_t row = starts[expert] + thread / STRIP_THREADS; row < (col < x.cols ? end : 0); row += STRIP_ROWS)
        sums = sums + load<W>(element<Elem>(x, {row, col}));
    EACH(i, W) of_threads[thread * W + i] = sums.at[i];
    __syncthreads();
    if (thread >= ACROSS || first + thread >= x.cols) return;
    float sum = 0;
    EACH(row, STRIP_ROWS) sum += of_threads[row * ACROSS + thread];
    *element<float>(totals, {expert, first + thread}) += sum;
}

void cuda_expert_sum_rows(Backend *backend, Tensor totals, Tensor x, const Routing *r) {
    if (!x.rows) return;
    WITH_TYPE(x.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, x),
                                 LAUNCH(cuda_of(backend), (expert_sum_rows_kernel<Elem, W>),
                                        dim3(ceil_div(x.cols, STRIP_THREADS * W), r->experts), BLOCK, 0, totals, x,
                                        r->starts)));
}

/* ---- The activation ---- */

/* The value, and its slopes along the gate and along up. NaN passes through the clamps. */
struct Gated {
    float value, slopes[2];
};

DEVICE Gated gated(float gate, float up) {
    bool gate_is_clamped = gate > EXPERT_LIMIT, up_is_clamped = fabsf(up) > EXPERT_LIMIT;
    float g = gate_is_clamped ? EXPERT_LIMIT : gate, u = (up_is_clamped ? copysignf(EXPERT_LIMIT, up) : up) + 1;
    float s = fast_reciprocal(1 + fast_exp(-EXPERT_SHARPNESS * g));
    return {u * (g * s),
            {gate_is_clamped ? 0 : u * s * (1 + EXPERT_SHARPNESS * g * (1 - s)), up_is_clamped ? 0 : g * s}};
}

template <int W, typename Elem> DEVICE void load_gated(Gated points[W], const Elem *x) {
    Floats<W> halves[2] = {load<W>(x), load<W>(x + W)};
    EACH(i, W) points[i] = gated(halves[2 * i / W].at[2 * i % W], halves[(2 * i + 1) / W].at[(2 * i + 1) % W]);
}

/* Shapes: y (count); x (count, 2).
 * Layout: a thread for every W numbers of y. */
template <typename Elem, int W>
static __global__ void expert_activation_kernel(Elem *y, const Elem *x, int64_t count, bool chained) {
    join_chain(chained);
    int64_t at = ((int64_t)blockIdx.x * BLOCK + threadIdx.x) * W;
    if (at >= count) return;
    Gated points[W];
    load_gated<W>(points, x + 2 * at);
    Floats<W> values;
    EACH(i, W) values.at[i] = points[i].value;
    store(y + at, values);
}

/* Its gradient, with the same layout. A thread reads its part of x before it writes that part of dx. */
template <typename Elem, int W>
static __global__ void expert_activation_backward_kernel(Elem *dx, const Elem *dy, const Elem *x, int64_t count) {
    int64_t at = ((int64_t)blockIdx.x * BLOCK + threadIdx.x) * W;
    if (at >= count) return;
    Floats<W> from_above = load<W>(dy + at), halves[2];
    Gated points[W];
    load_gated<W>(points, x + 2 * at);
    EACH(i, 2 * W) halves[i / W].at[i % W] = from_above.at[i / 2] * points[i / 2].slopes[i % 2];
    EACH(half, 2) store(dx + 2 * at + half * W, halves[half]);
}

void cuda_expert_activation(Backend *backend, Tensor y, Tensor x) {
    WITH_TYPE(y.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, y, x),
                                 LAUNCH_CHAINED(cuda_of(backend), true, (expert_activation_kernel<Elem, W>),
                                                blocks_over(y.rows, y.cols, W), BLOCK, 0, (Elem *)y.data,
                                                (const Elem *)x.data, y.rows * y.cols)));
}

void cuda_expert_activation_backward(Backend *backend, Tensor dx, Tensor dy, Tensor x) {
    WITH_TYPE(dy.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, dx, dy, x),
                                  LAUNCH(cuda_of(backend), (expert_activation_backward_kernel<Elem, W>),
                                         blocks_over(dy.rows, dy.cols, W), BLOCK, 0, (Elem *)dx.data,
                                         (const Elem *)dy.data, (const Elem *)x.data, dy.rows * dy.cols)));
}

/* ---- Combining ---- */

/* Shapes: y (N, C); x (visits, C).
 * Layout: any strides. A thread for every W columns of y.
 * Sums:   F32, from the best expert on. */
template <typename Elem, int W>
static __global__ void combine_kernel(Tensor y, Tensor x, Routing r, bool weighted, bool chained) {
    join_chain(chained);
    Place at = thread_place(y.cols, W);
    if (at.row >= y.rows) return;
    Floats<W> sum = {};
#pragma unroll 4
    for (int k = 0; k < r.chosen; k++) {
        int64_t choice = at.row * r.chosen + k;
        sum = sum + (weighted ? routing_weight(&r, choice) : 1) * load<W>(element<Elem>(x, {r.visits[choice], at.col}));
    }
    store(element<Elem>(y, at), sum);
}

void cuda_combine(Backend *backend, Tensor y, Tensor x, const Routing *r, bool weighted) {
    WITH_TYPE(y.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, y, x),
                                 LAUNCH_CHAINED(cuda_of(backend), true, (combine_kernel<Elem, W>),
                                                blocks_over(y.rows, y.cols, W), BLOCK, 0, y, x, *r, weighted)));
}

/* A warp stores the gradient of one visit's row, and returns that of its weight. */
template <int W, typename Elem>
DEVICE float visit_backward(Elem *dx, const Elem *dy, const Elem *x, float weight, int C) {
    float dweight = 0;
    for (int c = lane_index() * W; c < C; c += WARP * W) {
        Floats<W> d = load<W>(dy + c);
        dweight += total_of(d * load<W>(x + c));
        store(dx + c, weight * d);
    }
    return warp_sum(dweight);
}

/* The part of dlogits that every expert has, chosen or not. `mean` is the sum of the shares times their gradients. */
DEVICE void start_dlogits(float *dlogits, const CombineBackward &c, int64_t token, float mean) {
    const Routing &r = c.routing;
    const float *p = r.probabilities ? r.probabilities + token * r.experts : NULL;
    const float *slopes = p && c.slopes.data ? element<float>(c.slopes, {token, 0}) : NULL;
    float mean_slope = 0;
    if (slopes) ALONG_ROW(e, r.experts, 1) mean_slope += p[e] * slopes[e];
    if (slopes) mean_slope = block_sum(mean_slope);
    ALONG_ROW(e, r.experts, 1) {
        const float slope = (slopes ? *c.slope_scale * (slopes[e] - mean_slope) : 0) - (r.over_all ? mean : 0);
        dlogits[e] = p ? p[e] * slope : 0;
    }
}

/* Shapes: dy (N, C); x, dx (visits, C); dlogits, dscales, slopes (N, E).
 * Layout: any strides. A block for each token, with a warp for each of its visits.
 * Sums:   F32, in a fixed order. */
template <typename Elem, int W>
static __global__ void __launch_bounds__(MAX_CHOSEN *WARP) combine_backward_kernel(CombineBackward c) {
    __shared__ float dlogits[MAX_EXPERTS];
    const Routing &r = c.routing;
    int64_t token = blockIdx.x, choice = token * r.chosen + warp_index(), visit = r.visits[choice];
    Elem *dscales = c.dscales.data ? element<Elem>(c.dscales, {token, 0}) : NULL;
    if (dscales) ALONG_ROW(e, r.experts, 1) dscales[e] = from_float<Elem>(0);
    float dweight = visit_backward<W>(element<Elem>(c.dx, {visit, 0}), element<Elem>(c.dy, {token, 0}),
                                      element<Elem>(c.x, {visit, 0}), routing_weight(&r, choice), c.dy.cols);
    float share = r.shares[choice], dshare = routing_gain(&r, choice) * dweight;
    float mean = block_sum(lane_index() == 0 ? share * dshare : 0);
    start_dlogits(dlogits, c, token, mean);
    __syncthreads();
    if (lane_index() == 0) {
        const int expert = expert_of_visit(&r, visit);
        dlogits[expert] += share * (dshare - (r.over_all ? 0 : mean));
        if (dscales) dscales[expert] = from_float<Elem>(share * dweight);
    }
    __syncthreads();
    ALONG_ROW(e, r.experts, 1) * element<Elem>(c.dlogits, {token, e}) = from_float<Elem>(dlogits[e]);
}

void cuda_combine_backward(Backend *backend, const CombineBackward *c) {
    WITH_TYPE(c->dy.type, WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, c->dx, c->dy, c->x),
                                     LAUNCH(cuda_of(backend), (combine_backward_kernel<Elem, W>), c->dy.rows,
                                            c->routing.chosen * WARP, 0, *c)));
}
