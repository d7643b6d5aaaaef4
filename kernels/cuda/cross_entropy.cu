#include "kernels/cuda/softmax.cuh"

enum {
    IN_FLIGHT = 4,          /* loads that a thread starts before it uses the first */
    KEPT_BYTES = 160 << 10, /* leaves an H100 enough L1 cache for those loads */
};

/* A row of logits, whose first columns are kept in shared memory between the two passes. */
template <typename Elem> struct Logits {
    Elem *global, *kept;
    int count, kept_count;
};

/* Calls visit(column, packed) for this thread's share of the row. */
template <int W, typename Elem, typename Visit> DEVICE void along_logits(Logits<Elem> row, bool again, Visit visit) {
    int step = blockDim.x * W;
    for (int first = threadIdx.x * W; first < row.count; first += IN_FLIGHT * step) {
        Packed<Elem, W> packed[IN_FLIGHT] = {};
        EACH(i, IN_FLIGHT) {
            int col = first + i * step;
            if (col < row.count)
                packed[i] = load_packed<W>((again && col < row.kept_count ? row.kept : row.global) + col);
        }
        EACH(i, IN_FLIGHT) if (first + i * step < row.count) visit(first + i * step, packed[i]);
    }
}

/* The last access may reach into the padding, which can hold anything. */
template <typename Elem, int W> DEVICE Floats<W> without_padding(Packed<Elem, W> packed, int col, int V) {
    Floats<W> x = widen(packed);
    if (col + W > V) EACH(i, W) x.at[i] = col + i < V ? x.at[i] : -INFINITY;
    return x;
}

template <int W, typename Elem> DEVICE Softmax softmax_of(Logits<Elem> row) {
    Softmax ours;
    along_logits<W>(row, false, [&](int col, Packed<Elem, W> packed) {
        if (col < row.kept_count) store_packed(row.kept + col, packed);
        absorb(&ours, without_padding(packed, col, row.count));
    });
    return block_softmax(ours);
}

template <int W, typename Elem> DEVICE void store_gradient(Logits<Elem> row, Softmax softmax, int target, float scale) {
    float gain = scale / softmax.sum;
    along_logits<W>(row, true, [&](int col, Packed<Elem, W> packed) {
        Floats<W> x = without_padding(packed, col, row.count);
        EACH(i, W) x.at[i] = gain * fast_exp(x.at[i] - softmax.top) - (col + i == target ? scale : 0);
        store(row.global + col, x);
    });
}

/* The loss of each row, and its gradient in place of the logits.
 * Shapes: logits (N, V); losses, targets, weights (N).
 * Layout: a block a row; W divides the stride, but need not divide V. Shared memory holds `kept_count` logits.
 * Bound:  memory. Reads and writes the logits once; those that were not kept are read again, from the L2 cache.
 * Sums:   F32, in a fixed order. */
template <typename Elem, int W>
static __global__ void __launch_bounds__(LARGEST_BLOCK)
    cross_entropy_kernel(float *losses, Tensor logits, const int32_t *targets, const float *weights, const float *scale,
                         int kept_count) {
    Logits<Elem> row = {.global = element<Elem>(logits, {blockIdx.x, 0}),
                        .kept = (Elem *)dynamic_shared(),
                        .count = (int)logits.cols,
                        .kept_count = kept_count};
    int target = targets[blockIdx.x];
    if (target != NONE) {
        Softmax softmax = softmax_of<W>(row);
        /* Only the thread that will overwrite the target's logit may read it. */
        if (threadIdx.x == target / W % blockDim.x)
            losses[blockIdx.x] = -log_probability(softmax, to_float(row.global[target]));
        if (scale) store_gradient<W>(row, softmax, target, *scale * (weights ? weights[blockIdx.x] : 1));
    } else if (threadIdx.x == 0) {
        losses[blockIdx.x] = 0;
    }
    if (!scale) return;
    int written = target == NONE ? 0 : round_up(row.count, W);
    ALONG_ROW(col, logits.stride - written, W) store(row.global + written + col, Floats<W>{});
}

template <typename Elem, int W>
static void launch_cross_entropy(Cuda *cuda, float *losses, Tensor logits, const int32_t *targets, const float *weights,
                                 const float *scale) {
    int64_t accesses = ceil_div(logits.cols, W);
    int64_t room = MIN(cuda->shared_limit - STATIC_SHARED, (size_t)KEPT_BYTES) / (W * sizeof(Elem));
    int kept_count = scale ? MIN(accesses, room) * W : 0;
    LAUNCH(cuda, (cross_entropy_kernel<Elem, W>), logits.rows, threads_sharing(accesses, IN_FLIGHT),
           kept_count * sizeof(Elem), losses, logits, targets, weights, scale, kept_count);
}

void cuda_cross_entropy(Backend *backend, float *losses, Tensor logits, const int32_t *targets, const float *weights,
                        const float *scale) {
    Tensor padded = tensor_cols(logits, 0, logits.stride);
    WITH_TYPE(logits.type,
              WITH_WIDTH(WIDEST<Elem>, fits_width(WIDEST<Elem>, padded),
                         launch_cross_entropy<Elem, W>(cuda_of(backend), losses, logits, targets, weights, scale)));
}
