/* Next-token cross-entropy, for pretraining and SFT: the mean over a step's targets of -log p(target). Validation also
 * counts the targets that were the likeliest token. */
#pragma once

#include "model/forward.h"
#include "model/training/objective.h"

/* A trainer's, until it is given another. It needs no closing. */
Objective *objective_cross_entropy(void);

/* Adds the loss of the micro-batch's targets to the device's sum, and consumes `hidden` (N, C). The LM head is a part
 * of it, so that the logits never exist whole. Of `loss` it needs only what is not the plain cross-entropy's. */
void loss_sum_on_device(Trainer *trainer, Var *hidden, HeadLoss loss);
