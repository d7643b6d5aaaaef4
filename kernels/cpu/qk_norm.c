/* QK norm: the RMSNorm of each query and key head, forward and backward. Bound: memory. */
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

typedef struct {
    const QkNorm *n;
    Tensor y, dweights[2]; /* going backward, y is the gradient dy; the queries' weight comes first */
} Heads;

/* The weight plus its offset, or ones for a head that has none. */
INLINE Vec gain_at(const QkNorm *n, NormedHead head, int64_t i) {
    return head.weight ? n->offset + vec_load(head.weight + i, head.size - i) : vec_all(1);
}

static float head_rstd(const float *x, int64_t D, float eps) {
    return 1 / sqrtf((float)sum_run(x, D, true) / (float)D + eps);
}

static void forward_head(float *y, const float *x, const QkNorm *n, NormedHead head) {
    float rstd = head_rstd(x, head.size, n->eps);
    for (int64_t i = 0, D = head.size; i < D; i += LANES)
        vec_store(y + i, gain_at(n, head, i) * (vec_load(x + i, D - i) * rstd), D - i);
}

static void forward_task(const void *job, Worker w) {
    const Heads *h = job;
    const QkNorm *n = h->n;
    Range rows = share_of_rows(w, n->x.rows);
    for (int64_t row = rows.begin, rest = normed_head(n, normed_heads(n)).first; row < rows.end; row++) {
        float *y = float_row(h->y, row);
        const float *x = float_row(n->x, row);
        for (int i = 0; i < normed_heads(n); i++) {
            NormedHead head = normed_head(n, i);
            forward_head(y + head.first, x + head.first, n, head);
        }
        if (y != x) memcpy(y + rest, x + rest, (n->x.cols - rest) * sizeof(float));
    }
}

void cpu_qk_norm(Backend *backend, Tensor y, const QkNorm *n) {
    run_task(backend, forward_task, &(Heads){n, y}, 2 * y.rows * y.cols);
    int64_t rotated = normed_head(n, n->query_heads + n->key_heads).first;
    if (n->cos_sin.data) cpu_rope(backend, tensor_cols(y, 0, rotated), n->cos_sin, false);
    if (!n->cache.data) return;
    Tensor fresh = tensor_cols(y, y.cols - n->cache.cols, n->cache.cols);
    cpu_copy_rows(backend, &(CopyRows){.to = n->cache, .from = fresh, .to_rows = n->cache_rows, .count = y.rows});
}

/* With g = dy * weight and z = x * rstd: dx = rstd * (g - z * mean(g z)). */
static void backward_head(float *dy, float *dweight, const float *x, const QkNorm *n, NormedHead head) {
    int64_t D = head.size;
    float rstd = head_rstd(x, D, n->eps);
    Vec sum_gz = {0};
    for (int64_t i = 0; i < D; i += LANES) {
        Vec term = vec_load(dy + i, D - i) * (vec_load(x + i, D - i) * rstd);
        if (head.weight) vec_add_to(dweight + i, term, D - i);
        sum_gz += term * gain_at(n, head, i);
    }
    float mean_gz = vec_sum(sum_gz) / (float)D;
    for (int64_t i = 0; i < D; i += LANES) {
        Vec g = vec_load(dy + i, D - i) * gain_at(n, head, i);
        vec_store(dy + i, rstd * (g - vec_load(x + i, D - i) * rstd * mean_gz), D - i);
    }
}

/* Each worker sums both weights' gradients in its scratch, and the first gathers them. */
static void backward_task(const void *job, Worker w) {
    const Heads *h = job;
    const QkNorm *n = h->n;
    float *partials = memset(w.scratch, 0, (n->q_weight.cols + n->k_weight.cols) * sizeof(float));
    Range rows = share_of_rows(w, n->x.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        for (int i = 0; i < normed_heads(n); i++) {
            NormedHead head = normed_head(n, i);
            backward_head(float_row(h->y, row) + head.first, partials + (i < n->query_heads ? 0 : n->q_weight.cols),
                          float_row(n->x, row) + head.first, n, head);
        }
    }
}

static void gather_task(const void *job, Worker w) {
    const Heads *h = job;
    for (int which = 0; which < 2 && w.index == 0; which++)
        for (int other = 0; other < w.count && h->dweights[which].data; other++)
            for (int64_t i = 0; i < h->dweights[which].cols; i++)
                float_row(h->dweights[which], 0)[i] += scratch_of(w, other)[which * h->n->q_weight.cols + i];
}

void cpu_qk_norm_backward(Backend *backend, Tensor dy, Tensor dq_weight, Tensor dk_weight, const QkNorm *n) {
    REQUIRE(n->q_weight.cols + n->k_weight.cols <= SCRATCH_FLOATS);
    Heads heads = {n, dy, {dq_weight, dk_weight}};
    run_task(backend, backward_task, &heads, 4 * dy.rows * dy.cols);
    run_task(backend, gather_task, &heads, 4 * dy.rows * dy.cols);
}
