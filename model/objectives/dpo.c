/* Direct preference optimization (Rafailov et al., 2023). A side's reward is beta * log(p / reference's p), summed over
 * its targets, and a pair's loss is -log sigmoid(margin), where the margin is the chosen side's reward less the
 * other's. A pair is never parted, so one pass gives both its scores and its gradient. */
#include "data/examples/pairs.h"
#include "model/objectives/objectives.h"
#include "model/objectives/weighted.h"

enum { SUM_MARGINS, SUM_WINS };

typedef struct {
    Objective objective;
    Reference *reference;
    double beta;
    const Dataset *data; /* of the step */
} Dpo;

static void add_pair(TrainSequences *list, const Dataset *data, int64_t example, int64_t group) {
    for (Side side = 0; side < SIDE_COUNT; side++) train_sequences_add(list, data, SIDE_COUNT * example + side, group);
}

static int64_t example_of(const TrainSequence *s) { return s->source / SIDE_COUNT; }

static void expect_pairs(Trainer *trainer, const Dataset *data) {
    TrainSequences pair = {0};
    for (int64_t example = 0; example < dataset_examples(data); example++) {
        add_pair(&pair, data, example, 0);
        const TrainSequence *chosen = &pair.at[SIDE_CHOSEN], *rejected = &pair.at[SIDE_REJECTED];
        int32_t shared = trainer_shareable(trainer, rejected, chosen, data);
        trainer->longest = MAX(trainer->longest, (int64_t)(chosen->tokens.count + rejected->tokens.count) - shared);
        trainer->longest_shared = MAX(trainer->longest_shared, shared);
        if (trainer->most_units && !shared) {
            int64_t units = prefetch_units(&trainer->prefetch, data, chosen->source) +
                            prefetch_units(&trainer->prefetch, data, rejected->source);
            trainer->most_units = MAX(trainer->most_units, units);
        }
        train_sequences_clear(&pair);
    }
    free(pair.at);
}

static bool read_pairs(Trainer *trainer, StepSequences step, TapeMode mode UNUSED, Error *err) {
    Dpo *dpo = (Dpo *)trainer->objective;
    dpo->data = step.data;
    if (reference_skips(dpo->reference, step)) step.count = 0;
    for (int64_t i = 0; i < step.count; i++) add_pair(&trainer->made, step.data, step.sequences[i], i);
    trainer->terms = step.count;
    return trainer_pack_made(trainer, step.data, err);
}

static double margin_of(const Dpo *dpo, int64_t example, double chosen, double rejected) {
    ReferenceScore reference = reference_score(dpo->reference, dpo->data, example);
    return dpo->beta * ((chosen - reference.own) - (rejected - reference.other));
}

static void weigh_side(Trainer *trainer, TrainSequence *s) {
    const Dpo *dpo = (const Dpo *)trainer->objective;
    const TrainSequence *pair = &trainer->made.at[SIDE_COUNT * s->group];
    double margin =
        margin_of(dpo, example_of(s), sequence_logprob(&pair[SIDE_CHOSEN]), sequence_logprob(&pair[SIDE_REJECTED]));
    weigh_evenly(s, (s == &pair[SIDE_CHOSEN] ? 1 : -1) * dpo->beta * sigmoid(-margin));
}

static void loss(Trainer *trainer) { weighted_loss(trainer, weigh_side, true); }

static void tally(Trainer *trainer, TapeMode mode UNUSED, Evaluation *scores) {
    Dpo *dpo = (Dpo *)trainer->objective;
    double *logprobs = gather_logprobs(trainer);
    for (size_t i = 0; i < trainer->made.count; i += SIDE_COUNT) {
        int64_t example = example_of(&trainer->made.at[i]);
        double chosen = logprobs[i + SIDE_CHOSEN], rejected = logprobs[i + SIDE_REJECTED];
        reference_record(dpo->reference, dpo->data, example, (ReferenceScore){chosen, rejected, example});
        double margin = margin_of(dpo, example, chosen, rejected);
        scores->loss_sum += fmax(-margin, 0) + log1p(exp(-fabs(margin)));
        scores->sums[SUM_MARGINS] += margin;
        scores->sums[SUM_WINS] += margin > 0;
    }
    free(logprobs);
}

static void report(const Trainer *trainer UNUSED, TapeMode mode UNUSED, Evaluation scores, json_object *metrics) {
    json_put_float(metrics, "reward_margin", scores.sums[SUM_MARGINS] / (double)scores.terms);
    json_put_float(metrics, "reward_accuracy", scores.sums[SUM_WINS] / (double)scores.terms);
}

static void close_dpo(Objective *objective) { free(objective); }

Objective *objective_dpo(Reference *reference, double beta) {
    Dpo *dpo = NEW(Dpo, 1);
    *dpo = (Dpo){.reference = reference, .beta = beta};
    dpo->objective = (Objective){.expect = expect_pairs,
                                 .read = read_pairs,
                                 .loss = loss,
                                 .tally = tally,
                                 .report = report,
                                 .close = close_dpo,
                                 .fan_out = SIDE_COUNT,
                                 .joins_groups = true};
    return &dpo->objective;
}
