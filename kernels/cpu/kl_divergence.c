/* The KL divergence between two softmaxes, and its gradient. Bound: arithmetic, at four exponentials a column. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"

/* The terms of so many columns are summed in F32, so that small ones are not lost beside a large one. */
enum { SHORT_SUM = 64 * LANES };

/* The largest logit is subtracted first, so that logits far from 0 lose no digits. */
typedef struct {
    const float *logits;
    float top, log_total;
} LogSoftmax;

static LogSoftmax log_softmax(const float *logits, int64_t V) {
    float top = row_max(logits, V);
    return (LogSoftmax){logits, top, logf(row_sum_exp(NULL, logits, V, top))};
}

INLINE Vec logprobs_at(LogSoftmax s, int64_t i, int64_t V) {
    return vec_pad(vec_load(s.logits + i, V - i) - s.top - s.log_total, V - i, -INFINITY);
}

/* a * (log a - log b - shift), which is 0 where a is. */
INLINE Vec kl_terms(Vec log_a, Vec log_b, float shift) {
    return vec_keep(log_a != -INFINITY, vec_exp(log_a) * (log_a - log_b - shift));
}

static float divergence(LogSoftmax a, LogSoftmax b, int64_t V) {
    double total = 0;
    for (int64_t first = 0; first < V; first += SHORT_SUM) {
        Vec sum = {0};
        for (int64_t i = first; i < MIN(V, first + SHORT_SUM); i += LANES)
            sum += kl_terms(logprobs_at(a, i, V), logprobs_at(b, i, V), 0);
        total += vec_sum(sum);
    }
    return (float)total;
}

/* The gradient of KL(p, q) is q - p, and that of KL(q, p) is q (log q - log p - KL). */
static float row_loss(const KlDivergence *k, int64_t row) {
    int64_t V = k->logits.cols;
    float *logits = float_row(k->logits, row);
    LogSoftmax p = log_softmax(float_row(k->teacher, row), V), q = log_softmax(logits, V);
    float loss = k->reverse ? divergence(q, p, V) : divergence(p, q, V);
    if (!k->gradient_scale) return loss;
    for (int64_t i = 0; i < V; i += LANES) {
        Vec log_p = logprobs_at(p, i, V), log_q = logprobs_at(q, i, V);
        Vec slope = k->reverse ? kl_terms(log_q, log_p, loss) : vec_exp(log_q) - vec_exp(log_p);
        vec_store(logits + i, slope * *k->gradient_scale, V - i);
    }
    memset(logits + V, 0, (k->logits.stride - V) * sizeof(float));
    return loss;
}

static void kl_divergence_task(const void *job, Worker w) {
    const KlDivergence *k = job;
    Range rows = share_of_rows(w, k->logits.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) k->losses[row] = row_loss(k, row);
}

void cpu_kl_divergence(Backend *backend, const KlDivergence *k) {
    run_task(backend, kl_divergence_task, k, 4 * k->logits.rows * k->logits.cols);
}
