#include "model/objectives/weighted.h"

#include "model/forward.h"

#define EACH_AT_HAND(s, trainer) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                    \
    for (TrainSequence *s = (trainer)->made.at; s < (trainer)->made.at + (trainer)->made.count; s++) \
        if ((s)->batch == (trainer)->batch_at_hand)

typedef struct {
    Trainer *trainer;
    Weigh *weigh;
    Tensor losses, weights;
} Pass;

/* The scored rows are the sequences' targets, in order. */
static void download_logprobs(const Pass *pass, bool of_frozen) {
    Tape *t = &pass->trainer->tape;
    float *losses = NEW(float, t->inputs.scored_count), *next = losses;
    if (t->inputs.scored_count)
        RUN(t->backend, download, losses, pass->losses.data, t->inputs.scored_count * sizeof *losses);
    EACH_AT_HAND (s, pass->trainer) {
        TargetValues *logprobs = of_frozen ? &s->frozen_logprobs : &s->logprobs;
        while (logprobs->count < (size_t)s->scored) PUSH(logprobs, -*next++);
    }
    free(losses);
}

static void upload_weights(const Pass *pass) {
    TargetValues all = {0};
    EACH_AT_HAND (s, pass->trainer) {
        pass->weigh(pass->trainer, s);
        REQUIRE(s->weights.count == (size_t)s->scored);
        APPEND(&all, s->weights.at, s->weights.count);
    }
    if (all.count) RUN(pass->trainer->tape.backend, upload, pass->weights.data, all.at, all.count * sizeof *all.at);
    free(all.at);
}

static void weigh_by_scores(void *pass) {
    download_logprobs(pass, false);
    upload_weights(pass);
}

static void score_frozen(const Pass *pass) {
    Tape *t = &pass->trainer->frozen.tape;
    Var *hidden = trainer_frozen_forward(pass->trainer);
    lm_head_loss(t, hidden, (HeadLoss){.losses = pass->losses.data});
    tape_drop(t, hidden);
    tape_end(t);
    download_logprobs(pass, true);
}

void weighted_loss(Trainer *trainer, Weigh *weigh, bool by_scores) {
    Tape *t = &trainer->tape;
    Pass pass = {.trainer = trainer, .weigh = weigh, .losses = tape_tensor(t, F32, 1)};
    pass.weights = tape_tensor(t, F32, 1);
    if (trainer->objective->frozen) score_frozen(&pass);
    HeadLoss loss = {.losses = pass.losses.data, .context = &pass};
    if (t->mode == TAPE_TRAIN) {
        loss.gradient_scale = &trainer->optimizer.step->gradient_scale;
        loss.weights = pass.weights.data;
        if (by_scores) loss.weigh = weigh_by_scores;
        if (!by_scores) upload_weights(&pass);
    }
    Var *hidden = decoder_forward(t); /* (N, C) */
    lm_head_loss(t, hidden, loss);
    tape_drop(t, hidden);
    if (!loss.weigh) download_logprobs(&pass, false);
    tape_release(t, pass.weights);
    tape_release(t, pass.losses);
}

void weigh_evenly(TrainSequence *s, double weight) {
    while (s->weights.count < (size_t)s->scored) PUSH(&s->weights, (float)weight);
}

double sequence_logprob(const TrainSequence *s) {
    double sum = 0;
    for (size_t i = 0; i < s->logprobs.count; i++) sum += s->logprobs.at[i];
    return sum;
}

double *gather_logprobs(Trainer *trainer) {
    double *sums = NEW(double, trainer->made.count);
    for (size_t i = 0; i < trainer->made.count; i++) sums[i] = sequence_logprob(&trainer->made.at[i]);
    ranks_sum(trainer->zero.ranks, sums, (int64_t)trainer->made.count);
    return sums;
}
