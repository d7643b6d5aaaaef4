/* Group relative policy optimization (Shao et al., 2024). Each prompt gets a group of answers, and an answer's
 * advantage is how far its reward lies above the group's mean, in standard deviations. A token's loss is ratio *
 * (-advantage + beta * (exp(d) - d - 1)),    d = the reference's logprob - its own, and the step's is the mean over all
 * sampled tokens, as in DAPO. The ratio is of the token's probability to what that was in sampling. Each sampling has
 * one update, so it is 1 and is never clipped, and only its gradient counts.
 *
 * Validation takes each prompt's greedy answer, and its loss is minus their mean reward. */
#include "model/objectives/objectives.h"
#include "model/objectives/weighted.h"

static const double SPREAD_EPSILON = 1e-4;

enum { SUM_SAMPLES, SUM_REWARDS, SUM_ANSWER_TOKENS, SUM_KL };

typedef struct {
    Objective objective;
    Sampler *sampler;
    double beta;
    Ids sample_of; /* these are of the step. For each made sequence */
    double silent_groups, gap;
} Grpo;

static double number_at_key(json_object *sample, const char *key) {
    return json_object_get_double(json_object_object_get(sample, key));
}

typedef struct {
    double mean, deviation; /* the sample standard deviation */
    bool all_equal;
} Spread;

static Spread spread_of_rewards(json_object *const *samples, size_t count) {
    Spread spread = {.all_equal = true};
    for (size_t i = 0; i < count; i++) {
        spread.mean += number_at_key(samples[i], "reward") / (double)count;
        spread.all_equal &= number_at_key(samples[i], "reward") == number_at_key(samples[0], "reward");
    }
    for (size_t i = 0; !spread.all_equal && i < count; i++)
        spread.deviation += pow(number_at_key(samples[i], "reward") - spread.mean, 2) / (double)(count - 1);
    spread.deviation = sqrt(spread.deviation);
    return spread;
}

/* Gives whether the group has a signal. */
static bool give_advantages(json_object *const *group, size_t size) {
    Spread spread = spread_of_rewards(group, size);
    for (size_t i = 0; i < size; i++) {
        double lead = spread.all_equal ? 0 : number_at_key(group[i], "reward") - spread.mean;
        json_put_float(group[i], "advantage", lead / (spread.deviation + SPREAD_EPSILON));
    }
    return !spread.all_equal;
}

static void expect_answers(Trainer *trainer, const Dataset *data) {
    sampler_expect(((Grpo *)trainer->objective)->sampler, trainer, data);
}

/* With no KL term, a group whose rewards are equal has no gradient, and so gets no pass. */
static bool read_prompts(Trainer *trainer, StepSequences step, TapeMode mode, Error *err) {
    Grpo *grpo = (Grpo *)trainer->objective;
    Sampler *sampler = grpo->sampler;
    if (!sampler_run(sampler, trainer, step, mode == TAPE_TRAIN ? DRAW_GROUP : DRAW_GREEDY, err)) return false;
    size_t size = sampler->settings.group_size, count = sampler->samples.count;
    grpo->sample_of.count = 0;
    grpo->silent_groups = 0;
    for (size_t first = 0; mode == TAPE_TRAIN && first < count; first += size) {
        bool has_signal = give_advantages(sampler->samples.at + first, size);
        grpo->silent_groups += !has_signal / (double)step.count;
        for (size_t i = first; (has_signal || grpo->beta) && i < first + size; i++) {
            sampler_add_sequence(sampler, trainer, step, i);
            PUSH(&grpo->sample_of, (int32_t)i);
        }
    }
    trainer->terms = mode == TAPE_TRAIN ? sampler_tokens(sampler) : (int64_t)count;
    return trainer_pack_made(trainer, step.data, err);
}

static json_object *sample_of(const Trainer *trainer, const TrainSequence *s) {
    const Grpo *grpo = (const Grpo *)trainer->objective;
    return grpo->sampler->samples.at[grpo->sample_of.at[s - trainer->made.at]];
}

/* With the ratio's share, the KL term's slope comes to -d. */
static void weigh_answer(Trainer *trainer, TrainSequence *s) {
    double beta = ((const Grpo *)trainer->objective)->beta,
           advantage = number_at_key(sample_of(trainer, s), "advantage");
    for (int32_t i = 0; i < s->scored; i++)
        PUSH(&s->weights, (float)(advantage + (beta ? beta * (s->frozen_logprobs.at[i] - s->logprobs.at[i]) : 0)));
}

static void loss(Trainer *trainer) {
    weighted_loss(trainer, weigh_answer, ((const Grpo *)trainer->objective)->beta != 0);
}

/* The sum over all ranks' tokens. */
static double kl_of_step(Trainer *trainer) {
    double sum = 0;
    for (const TrainSequence *s = trainer->made.at; s < trainer->made.at + trainer->made.count; s++) {
        for (size_t i = 0; i < s->frozen_logprobs.count; i++) {
            double d = (double)s->frozen_logprobs.at[i] - s->logprobs.at[i];
            sum += expm1(d) - d;
        }
    }
    ranks_sum(trainer->zero.ranks, &sum, 1);
    return sum;
}

static double sampling_gap(Trainer *trainer) {
    double gap = 0;
    for (const TrainSequence *s = trainer->made.at; s < trainer->made.at + trainer->made.count; s++) {
        json_object *sampled = json_object_object_get(sample_of(trainer, s), "logprobs");
        for (size_t i = 0; i < s->logprobs.count; i++)
            gap = fmax(gap,
                       fabsf((float)json_object_get_double(json_object_array_get_idx(sampled, i)) - s->logprobs.at[i]));
    }
    return ranks_max(trainer->zero.ranks, gap);
}

static void tally(Trainer *trainer, TapeMode mode, Evaluation *scores) {
    Grpo *grpo = (Grpo *)trainer->objective;
    for (size_t i = 0; i < grpo->sampler->samples.count; i++) {
        json_object *sample = grpo->sampler->samples.at[i];
        double reward = number_at_key(sample, "reward"), tokens = (double)sample_tokens(sample);
        scores->loss_sum -= mode == TAPE_TRAIN ? tokens * number_at_key(sample, "advantage") : reward;
        scores->sums[SUM_SAMPLES]++;
        scores->sums[SUM_REWARDS] += reward;
        scores->sums[SUM_ANSWER_TOKENS] += tokens;
    }
    if (mode != TAPE_TRAIN) return;
    scores->sums[SUM_KL] = kl_of_step(trainer);
    scores->loss_sum += grpo->beta * scores->sums[SUM_KL];
    grpo->gap = sampling_gap(trainer);
}

/* Each name's mean is over all the samples, so that the means add up to the reward's. */
static void report_named_rewards(const Sampler *sampler, json_object *metrics) {
    json_object *means = json_object_new_object();
    for (size_t i = 0; i < sampler->samples.count; i++) {
        json_object *named = json_object_object_get(sampler->samples.at[i], "rewards");
        if (!named) continue;
        json_object_object_foreach (named, name, value) {
            double mean = number_at_key(means, name) + json_object_get_double(value) / (double)sampler->samples.count;
            json_object_object_add(means, name, json_object_new_double(mean));
        }
    }
    json_object_object_foreach (means, name, mean) {
        SCOPED char *key = formatted("reward/%s", name);
        json_put_float(metrics, key, json_object_get_double(mean));
    }
    json_object_put(means);
}

static void report(const Trainer *trainer, TapeMode mode, Evaluation scores, json_object *metrics) {
    const Grpo *grpo = (const Grpo *)trainer->objective;
    const Sampler *sampler = grpo->sampler;
    json_put_float(metrics, "reward", scores.sums[SUM_REWARDS] / scores.sums[SUM_SAMPLES]);
    json_put_float(metrics, "answer_tokens", scores.sums[SUM_ANSWER_TOKENS] / scores.sums[SUM_SAMPLES]);
    if (mode != TAPE_TRAIN) return;
    json_put_float(metrics, "reward_std", spread_of_rewards(sampler->samples.at, sampler->samples.count).deviation);
    json_put_float(metrics, "groups_without_signal", grpo->silent_groups);
    json_put_float(metrics, "sampling_gap", grpo->gap);
    json_put_float(metrics, "sampling_ms", 1e3 * sampler->seconds);
    if (grpo->beta) json_put_float(metrics, "kl", scores.sums[SUM_KL] / (double)scores.terms);
    report_named_rewards(sampler, metrics);
}

static void close_grpo(Objective *objective) {
    free(((Grpo *)objective)->sample_of.at);
    free(objective);
}

Objective *objective_grpo(Sampler *sampler, Model *reference, double beta) {
    Grpo *grpo = NEW(Grpo, 1);
    *grpo = (Grpo){.sampler = sampler, .beta = beta};
    grpo->objective = (Objective){.expect = expect_answers,
                                  .read = read_prompts,
                                  .loss = loss,
                                  .tally = tally,
                                  .report = report,
                                  .close = close_grpo,
                                  .fan_out = sampler->settings.group_size,
                                  .temperature = sampler->settings.temperature,
                                  .borrowed_bytes = engine_borrowed_bytes(&sampler->engine),
                                  .frozen = reference};
    return &grpo->objective;
}
