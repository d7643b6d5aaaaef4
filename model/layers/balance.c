/* The load-balancing loss of a mixture of experts. As in transformers, it pools all layers: with f the share of their
 * routings that chose each of the E experts, and P its mean probability, the loss is E f . P. */
#include "model/layers/layers.h"

/* A sequence's rows, and what turns the product of its sums into its part of the step's loss. */
static BalancedRows rows_of(const Config *c, const Batch *batch, Segment s, size_t *next_scored) {
    int64_t routings = 0, targets = 0;
    for (int layer = 0; layer < c->layers; layer++) routings += config_routes(c, layer) ? s.rows : 0;
    for (; *next_scored < batch->scored_rows.count && batch->scored_rows.at[*next_scored] < s.row + s.rows;
         ++*next_scored)
        targets++;
    double weight =
        routings ? (double)c->moe.balance * c->moe.experts * (double)targets / (double)(routings * routings) : 0;
    return (BalancedRows){.first = s.row, .count = s.rows, .weight = (float)weight};
}

void balancing_loss(Tape *t, StepState *step) {
    if (!t->expert_load.data || !t->inputs.scored_count) return; /* a step with no targets has no finite scale */
    const Config *c = t->model->config;
    const Batch *batch = t->inputs.batch;
    const KindLists *lists = &batch->of_kind[config_kind(c, 0)];
    size_t count = lists->segments.count, next_scored = 0;
    BalancedRows *sequences = NEW(BalancedRows, count);
    for (size_t i = 0; i < count; i++) sequences[i] = rows_of(c, batch, lists->segments.at[i], &next_scored);

    Tensor losses = tape_tensor(t, F32, 1), listed = tape_tensor(t, F32, sizeof *sequences / sizeof(float));
    if (count) RUN(t->backend, upload, listed.data, sequences, count * sizeof *sequences);
    RUN(t->backend, balance,
        &(Balance){.losses = losses.data, .load = t->expert_load, .sequences = listed.data, .count = (int32_t)count});
    RUN(t->backend, sum, &step->loss_sum, losses.data, (int64_t)count, false);
    free(sequences);
    tape_release(t, listed);
    tape_release(t, losses);
    t->balance_scale = &step->gradient_scale;
}
