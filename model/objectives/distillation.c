/* Knowledge distillation. On a dataset's own targets the loss is KL(teacher, student), which has the student cover all
 * that the teacher might say. On answers that the student samples it is KL(student, teacher), which has it say only
 * what the teacher would: on-policy distillation (Agarwal et al., 2024). Either is the mean over the targets, with both
 * models' logits divided by the temperature.
 *
 * The teacher's pass comes first and keeps only its last hidden state. Both heads then run a chunk of rows at a time.
 */
#include "model/objectives/objectives.h"
#include "model/training/loss.h"

enum { SUM_SAMPLES };

typedef struct {
    Objective objective;
    Sampler *sampler;
} Distillation;

static Sampler *sampler_of(const Trainer *trainer) { return ((const Distillation *)trainer->objective)->sampler; }

static void expect_answers(Trainer *trainer, const Dataset *data) {
    sampler_expect(sampler_of(trainer), trainer, data);
}

static bool read_rows(Trainer *trainer, StepSequences step, TapeMode mode, Error *err) {
    Sampler *sampler = sampler_of(trainer);
    if (!sampler) return trainer_pack(trainer, step, err);
    if (!sampler_run(sampler, trainer, step, mode == TAPE_TRAIN ? DRAW_GROUP : DRAW_FIXED, err)) return false;
    for (size_t i = 0; i < sampler->samples.count; i++) sampler_add_sequence(sampler, trainer, step, i);
    return trainer_pack_made(trainer, step.data, err);
}

static void loss(Trainer *trainer) {
    HeadLoss kl = {.teacher = &trainer->frozen.tape, .reverse = sampler_of(trainer) != NULL};
    kl.teacher_x = trainer_frozen_forward(trainer);
    loss_sum_on_device(trainer, decoder_forward(&trainer->tape), kl);
    tape_drop(kl.teacher, kl.teacher_x);
    tape_end(kl.teacher);
}

static void tally(Trainer *trainer, TapeMode mode UNUSED, Evaluation *scores) {
    scores->sums[SUM_SAMPLES] = (double)trainer->made.count;
}

static void report(const Trainer *trainer, TapeMode mode, Evaluation scores, json_object *metrics) {
    const Sampler *sampler = sampler_of(trainer);
    if (sampler) json_put_float(metrics, "answer_tokens", (double)scores.targets / scores.sums[SUM_SAMPLES]);
    if (sampler && mode == TAPE_TRAIN) json_put_float(metrics, "sampling_ms", 1e3 * sampler->seconds);
    if (!sampler && mode != TAPE_TRAIN) json_put_float(metrics, "accuracy", evaluation_accuracy(scores));
}

static void close_distillation(Objective *objective) { free(objective); }

Objective *objective_distillation(Model *teacher, Sampler *sampler, float temperature) {
    Distillation *d = NEW(Distillation, 1);
    d->sampler = sampler;
    d->objective = (Objective){.expect = sampler ? expect_answers : NULL,
                               .read = read_rows,
                               .loss = loss,
                               .tally = tally,
                               .report = report,
                               .close = close_distillation,
                               .fan_out = sampler ? sampler->settings.group_size : 1,
                               .temperature = temperature,
                               .borrowed_bytes = sampler ? engine_borrowed_bytes(&sampler->engine) : 0,
                               .frozen = teacher};
    return &d->objective;
}
