/* The objectives of post-training. Each formula is in its own file, and is TRL's. What one is given must outlast it,
 * and the trainer that it is set on closes it. */
#pragma once

#include "model/objectives/reference.h"
#include "model/objectives/sampler.h"

/* For a dataset of pairs. */
Objective *objective_dpo(Reference *reference, double beta);

typedef struct {
    double beta, undesirable_weight;
    int32_t longest; /* a row's prompt with another's answer is cut to so many tokens */
} KtoSettings;

/* For a dataset whose rows all have a label. */
Objective *objective_kto(Reference *reference, KtoSettings settings);

/* For a dataset of prompts, and a sampler with a reward. `reference` is the Objective's frozen model, and NULL if beta
 * is 0. */
Objective *objective_grpo(Sampler *sampler, Model *reference, double beta);

/* The sampler is for a dataset of prompts, and NULL for one with targets. */
Objective *objective_distillation(Model *teacher, Sampler *sampler, float temperature);
