/* Kahneman-Tversky optimization (Ethayarajh et al., 2024), for answers that are labelled good or bad one by one. With
 * r = log(p / reference's p) of a row's answer, its loss is 1 - sigmoid(beta * (r - z)) if it is desirable, and
 * 1 - sigmoid(beta * (z - r)) times a weight if not.
 *
 * The baseline z estimates the KL divergence from the reference, and has no gradient. It is the step's mean of r for
 * mismatched answers, and at least 0. A row takes its mismatched answer from a partner: the row before it in the first
 * step that has it. So the reference scores each row once. */
#include "model/objectives/objectives.h"
#include "model/objectives/weighted.h"

enum { SUM_DESIRABLE, SUM_DESIRABLE_REWARDS, SUM_UNDESIRABLE_REWARDS, SUM_WINS };

typedef struct {
    Objective objective;
    Reference *reference;
    KtoSettings settings;
    const Dataset *data;   /* these three are of the step */
    ReferenceScore *fresh; /* for each row: its partner, and that one's answer under today's weights */
    double baseline;
} Kto;

static void expect_rows(Trainer *trainer, const Dataset *data) {
    const Kto *kto = (const Kto *)trainer->objective;
    trainer->longest = MAX(trainer->longest, MIN(2 * (int64_t)dataset_longest(data), kto->settings.longest));
}

/* The slot of the prompt's last token. A prompt has all of the row's images. */
static int32_t end_of_prompt(const TrainSequence *s, const Dataset *data, const Config *config) {
    Images images = {0};
    dataset_images(data, s->source, &images);
    int32_t slot = train_sequence_next_target(s, MAX(images_end(&images, &config->processor) - 1, 0));
    images_free(&images);
    return slot;
}

static void add_mismatched(Trainer *trainer, int64_t row, int64_t partner, int64_t group) {
    const Kto *kto = (const Kto *)trainer->objective;
    const Config *config = trainer->model->config;
    TrainSequences others = {0};
    const TrainSequence *other = train_sequences_add(&others, kto->data, partner, 0);
    TrainSequence *s = train_sequences_add(&trainer->made, kto->data, row, group);
    int32_t last = end_of_prompt(s, kto->data, config), from = end_of_prompt(other, kto->data, config);
    train_sequence_cut(s, last + 1);
    for (int32_t slot = 0; slot < last; slot++) s->targets.at[slot] = NONE;
    int32_t room = MIN(kto->settings.longest - 1 - last, config->context - 1 - s->positions.at[last]);
    for (int32_t i = 0; i < MIN(room, (int32_t)other->tokens.count - 1 - from); i++) {
        s->targets.at[last + i] = other->targets.at[from + i];
        train_sequence_append(s, other->tokens.at[from + i + 1]);
    }
    train_sequences_clear(&others);
    free(others.at);
}

/* A pass with no gradient, which all of the step's weights wait for. */
static bool estimate_baseline(Trainer *trainer, StepSequences step, Error *err) {
    Kto *kto = (Kto *)trainer->objective;
    free(kto->fresh);
    kto->fresh = NEW(ReferenceScore, step.count);
    for (int64_t i = 0; i < step.count; i++) {
        int64_t partner = reference_score(kto->reference, step.data, step.sequences[i]).partner;
        kto->fresh[i].partner = partner != NONE ? partner : step.sequences[(i ? i : step.count) - 1];
        add_mismatched(trainer, step.sequences[i], kto->fresh[i].partner, i);
    }
    if (!trainer_pack_made(trainer, step.data, err)) return false;
    trainer_score(trainer);
    double *logprobs = gather_logprobs(trainer), sum = 0;
    for (int64_t i = 0; i < step.count; i++) {
        kto->fresh[i].other = logprobs[i];
        sum += logprobs[i] - reference_score(kto->reference, step.data, step.sequences[i]).other;
    }
    kto->baseline = sum < 0 ? 0 : sum / (double)step.count; /* a NaN stays */
    free(logprobs);
    train_sequences_clear(&trainer->made);
    return true;
}

static bool read_rows(Trainer *trainer, StepSequences step, TapeMode mode UNUSED, Error *err) {
    Kto *kto = (Kto *)trainer->objective;
    kto->data = step.data;
    if (reference_skips(kto->reference, step)) step.count = 0;
    if (step.count && !estimate_baseline(trainer, step, err)) return false;
    for (int64_t i = 0; i < step.count; i++) train_sequences_add(&trainer->made, step.data, step.sequences[i], i);
    trainer->terms = step.count;
    return trainer_pack_made(trainer, step.data, err);
}

typedef struct {
    bool desirable;
    double reward; /* beta * r */
    double gain;   /* what the sigmoid is taken of */
    double weight;
} Outcome;

static Outcome outcome_of(const Kto *kto, int64_t row, double logprob) {
    Outcome o = {.desirable = !dataset_is_undesirable(kto->data, row)};
    o.reward = kto->settings.beta * (logprob - reference_score(kto->reference, kto->data, row).own);
    o.gain = (o.desirable ? 1 : -1) * (o.reward - kto->settings.beta * kto->baseline);
    o.weight = o.desirable ? 1 : kto->settings.undesirable_weight;
    return o;
}

static void weigh_row(Trainer *trainer, TrainSequence *s) {
    const Kto *kto = (const Kto *)trainer->objective;
    Outcome o = outcome_of(kto, s->source, sequence_logprob(s));
    weigh_evenly(s, (o.desirable ? 1 : -1) * o.weight * kto->settings.beta * sigmoid(o.gain) * sigmoid(-o.gain));
}

static void loss(Trainer *trainer) { weighted_loss(trainer, weigh_row, true); }

static void tally(Trainer *trainer, TapeMode mode UNUSED, Evaluation *scores) {
    Kto *kto = (Kto *)trainer->objective;
    double *logprobs = gather_logprobs(trainer);
    for (size_t i = 0; i < trainer->made.count; i++) {
        int64_t row = trainer->made.at[i].source;
        kto->fresh[i].own = logprobs[i];
        reference_record(kto->reference, kto->data, row, kto->fresh[i]);
        Outcome o = outcome_of(kto, row, logprobs[i]);
        scores->loss_sum += o.weight * sigmoid(-o.gain);
        scores->sums[SUM_DESIRABLE] += o.desirable;
        scores->sums[o.desirable ? SUM_DESIRABLE_REWARDS : SUM_UNDESIRABLE_REWARDS] += o.reward;
        scores->sums[SUM_WINS] += o.gain > 0;
    }
    free(logprobs);
}

static void report(const Trainer *trainer, TapeMode mode, Evaluation scores, json_object *metrics) {
    double good = scores.sums[SUM_DESIRABLE], bad = (double)scores.terms - good;
    if (good && bad)
        json_put_float(metrics, "reward_margin",
                       scores.sums[SUM_DESIRABLE_REWARDS] / good - scores.sums[SUM_UNDESIRABLE_REWARDS] / bad);
    json_put_float(metrics, "reward_accuracy", scores.sums[SUM_WINS] / (double)scores.terms);
    if (mode == TAPE_TRAIN) json_put_float(metrics, "kl", ((const Kto *)trainer->objective)->baseline);
}

static void close_kto(Objective *objective) {
    free(((Kto *)objective)->fresh);
    free(objective);
}

Objective *objective_kto(Reference *reference, KtoSettings settings) {
    Kto *kto = NEW(Kto, 1);
    *kto = (Kto){.reference = reference, .settings = settings};
    kto->objective = (Objective){.expect = expect_rows,
                                 .read = read_rows,
                                 .loss = loss,
                                 .tally = tally,
                                 .report = report,
                                 .close = close_kto,
                                 .fan_out = 1};
    return &kto->objective;
}
