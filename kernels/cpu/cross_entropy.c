/* The cross-entropy loss and its gradient. Bound: memory. A row takes three passes, but comes from memory once. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"

typedef struct {
    float *losses;
    Tensor logits;
    const int32_t *targets;
    const float *weights, *gradient_scale;
} CrossEntropy;

static float row_loss(const CrossEntropy *c, int64_t row) {
    float *logits = float_row(c->logits, row);
    int32_t target = c->targets[row];
    int64_t V = c->logits.cols;
    if (target == NONE) {
        if (c->gradient_scale) memset(logits, 0, c->logits.stride * sizeof(float));
        return 0;
    }
    float max = row_max(logits, V), margin = max - logits[target];
    float total = row_sum_exp(c->gradient_scale ? logits : NULL, logits, V, max);
    if (c->gradient_scale) {
        float scale = *c->gradient_scale * (c->weights ? c->weights[row] : 1);
        float at_target = (logits[target] / total - 1) * scale;
        row_scale(logits, V, scale / total);
        logits[target] = at_target;
        memset(logits + V, 0, (c->logits.stride - V) * sizeof(float));
    }
    return margin + logf(total);
}

static void cross_entropy_task(const void *job, Worker w) {
    const CrossEntropy *c = job;
    Range rows = share_of_rows(w, c->logits.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) c->losses[row] = row_loss(c, row);
}

void cpu_cross_entropy(Backend *backend, float *losses, Tensor logits, const int32_t *targets, const float *weights,
                       const float *gradient_scale) {
    CrossEntropy job = {
        .losses = losses, .logits = logits, .targets = targets, .weights = weights, .gradient_scale = gradient_scale};
    run_task(backend, cross_entropy_task, &job, 2 * logits.rows * logits.cols);
}
