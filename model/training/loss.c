#include "model/training/loss.h"

#include "model/training/trainer.h"

void loss_sum_on_device(Trainer *trainer, Var *hidden, HeadLoss loss) {
    Tape *t = &trainer->tape;
    StepState *step = trainer->optimizer.step;
    Tensor losses = tape_tensor(t, F32, 1), hits = t->mode == TAPE_TRAIN ? (Tensor){0} : tape_tensor(t, F32, 1);
    loss.losses = losses.data;
    loss.hits = hits.data;
    if (t->mode == TAPE_TRAIN) loss.gradient_scale = &step->gradient_scale;
    lm_head_loss(t, hidden, loss);
    if (hits.data) RUN(t->backend, sum, &step->hit_sum, hits.data, t->inputs.scored_count, false);
    RUN(t->backend, sum, &step->loss_sum, losses.data, t->inputs.scored_count, false);
    tape_release(t, hits);
    tape_release(t, losses);
    tape_drop(t, hidden);
}

static bool read_sequences(Trainer *trainer, StepSequences step, TapeMode mode UNUSED, Error *err) {
    return trainer_pack(trainer, step, err);
}

static void cross_entropy(Trainer *trainer) {
    loss_sum_on_device(trainer, decoder_forward(&trainer->tape), (HeadLoss){0});
    if (trainer->tape.mode == TAPE_TRAIN) balancing_loss(&trainer->tape, trainer->optimizer.step);
}

static void report(const Trainer *trainer UNUSED, TapeMode mode, Evaluation scores, json_object *metrics) {
    if (mode != TAPE_TRAIN) json_put_float(metrics, "accuracy", evaluation_accuracy(scores));
}

Objective *objective_cross_entropy(void) {
    static Objective objective = {
        .read = read_sequences, .loss = cross_entropy, .report = report, .fan_out = 1, .is_plain = true};
    return &objective;
}
