#include "model/training/loss.h"

void loss_cross_entropy(Tape *t, Var *hidden, StepState *step) {
    Tensor losses = tape_tensor(t, F32, 1);
    if (t->mode == TAPE_TRAIN) {
        lm_head_loss(t, hidden, (HeadLoss){.losses = losses.data, .gradient_scale = &step->gradient_scale});
        balancing_loss(t, step);
    } else {
        Tensor hits = tape_tensor(t, F32, 1);
        lm_head_loss(t, hidden, (HeadLoss){.losses = losses.data, .hits = hits.data});
        RUN(t->backend, sum, &step->hit_sum, hits.data, t->inputs.scored_count, false);
        tape_release(t, hits);
    }
    RUN(t->backend, sum, &step->loss_sum, losses.data, t->inputs.scored_count, false);
    tape_release(t, losses);
    tape_drop(t, hidden);
}
