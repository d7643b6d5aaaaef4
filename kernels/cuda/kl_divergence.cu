#include "kernels/cuda/softmax.cuh"

enum { ACCESSES_A_THREAD = 8 };

/* Of this block's row. The last access may reach into the padding, which can hold anything. */
template <int W> DEVICE Floats<W> logits_at(Tensor logits, int col) {
    Floats<W> x = load_any<W>(logits, {blockIdx.x, col});
    EACH(i, W) x.at[i] = col + i < logits.cols ? x.at[i] : -INFINITY;
    return x;
}

template <int W> DEVICE Softmax softmax_of(Tensor logits) {
    Softmax ours;
    ALONG_ROW(col, logits.cols, W) absorb(&ours, logits_at<W>(logits, col));
    return block_softmax(ours);
}

template <int W> DEVICE Floats<W> logprobs_at(Tensor logits, Softmax softmax, int col) {
    Floats<W> x = logits_at<W>(logits, col);
    EACH(i, W) x.at[i] = log_probability(softmax, x.at[i]);
    return x;
}

/* a * (log a - log b - shift), which is 0 where a is. */
DEVICE float kl_term(float log_a, float log_b, float shift) {
    return log_a == -INFINITY ? 0 : fast_exp(log_a) * (log_a - log_b - shift);
}

/* The divergence of each row, and its gradient in place of the logits: q - p for KL(p, q), and
 * q (log q - log p - KL) for KL(q, p).
 * Shapes: logits, teacher (N, V); losses (N).
 * Layout: a block a row; W divides both strides, but need not divide V.
 * Bound:  memory. Reads both rows three times, the later two from the L2 cache, and writes the logits once.
 * Sums:   F32, in a fixed order. */
template <int W> static __global__ void __launch_bounds__(LARGEST_BLOCK) kl_divergence_kernel(KlDivergence k) {
    const Softmax p = softmax_of<W>(k.teacher), q = softmax_of<W>(k.logits);
    float ours = 0;
    ALONG_ROW(col, k.logits.cols, W) {
        const Floats<W> log_p = logprobs_at<W>(k.teacher, p, col), log_q = logprobs_at<W>(k.logits, q, col);
        EACH(i, W) ours += k.reverse ? kl_term(log_q.at[i], log_p.at[i], 0) : kl_term(log_p.at[i], log_q.at[i], 0);
    }
    const float loss = block_sum(ours);
    if (threadIdx.x == 0) k.losses[blockIdx.x] = loss;
    if (!k.gradient_scale) return;
    ALONG_ROW(col, k.logits.stride, W) {
        Floats<W> slope = {};
        if (col < k.logits.cols) {
            const Floats<W> log_p = logprobs_at<W>(k.teacher, p, col), log_q = logprobs_at<W>(k.logits, q, col);
            EACH(i, W) {
                slope.at[i] =
                    k.reverse ? kl_term(log_q.at[i], log_p.at[i], loss) : fast_exp(log_q.at[i]) - fast_exp(log_p.at[i]);
            }
        }
        store_any(k.logits, {blockIdx.x, col}, *k.gradient_scale * slope);
    }
}

void cuda_kl_divergence(Backend *backend, const KlDivergence *k) {
    Tensor logits = tensor_cols(k->logits, 0, k->logits.stride),
           teacher = tensor_cols(k->teacher, 0, k->teacher.stride);
    WITH_WIDTH(4, fits_width(4, logits, teacher),
               LAUNCH(cuda_of(backend), kl_divergence_kernel<W>, logits.rows,
                      threads_sharing(ceil_div(k->logits.cols, W), ACCESSES_A_THREAD), 0, *k));
}
