/* The loss that DPO, KTO and GRPO have in common: each is a function of its targets' log-probabilities, so its gradient
 * is that of a cross-entropy with a weight for each target, -d loss / d logprob. */
#pragma once

#include "model/training/trainer.h"

#include <math.h>

/* Fills the `weights` of one of the trainer's made sequences. */
typedef void Weigh(Trainer *trainer, TrainSequence *s);

/* An Objective's loss. It gives the micro-batch's sequences their `logprobs`, and their `frozen_logprobs` if there is a
 * frozen model. In training it also weighs them: if `by_scores` once they all have those, which costs the LM head up to
 * one more forward pass, and else before. */
void weighted_loss(Trainer *trainer, Weigh *weigh, bool by_scores);

void weigh_evenly(TrainSequence *s, double weight);
/* The sum over its targets; 0 on a rank that lacks it. */
double sequence_logprob(const TrainSequence *s);
/* The same for each made sequence, whichever rank has it. Release with free. */
double *gather_logprobs(Trainer *trainer);

static inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
