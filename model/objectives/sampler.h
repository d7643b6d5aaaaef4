/* Rollouts: answers to a step's prompts from the very weights that train, through the inference engine. Its KV cache
 * and activations lie in the trainer's activation memory, which is idle meanwhile. Ranks take the prompts in turn, and
 * then all get every sample. A sample depends on the step's key and its place, and not on who drew it. */
#pragma once

#include "model/inference/engine.h"
#include "model/objectives/reward.h"
#include "model/training/trainer.h"

typedef struct {
    int32_t group_size, max_new_tokens;
    float temperature;
    int32_t longest;    /* of a prompt with its answer */
    RequestRules rules; /* the encoder, and what ends an answer: `end_of_turn`, and `eos`, which it takes over */
    Reward *reward;     /* optional */

    int64_t prompts;                     /* the most that a rank takes in a step */
    int32_t longest_prompt, most_images; /* of one */
    size_t memory_limit;                 /* for the model's weights and the engine */
} SamplerSettings;

typedef struct {
    SamplerSettings settings;
    Engine engine;
    /* Of the latest run, a prompt's after one another. Each is a result of generate's, with its row's `index`, and what
     * the reward has put in it. */
    Array(json_object *) samples;
    double seconds;
    bool reward_failed; /* on any rank */
} Sampler;

/* Plans the engine. End with sampler_close, whatever happens. */
bool sampler_open(Sampler *sampler, Model *model, SamplerSettings settings, Error *err);
void sampler_close(Sampler *sampler);
/* An Objective's `expect`. */
void sampler_expect(const Sampler *sampler, Trainer *trainer, const Dataset *data);

/* A group of answers for each prompt; or for validation one, which is greedy or has the same noise every time. */
typedef enum { DRAW_GROUP, DRAW_GREEDY, DRAW_FIXED } Draw;

/* Samples and rewards. If any rank fails they all do, and the trainer has met bad input. */
bool sampler_run(Sampler *sampler, Trainer *trainer, StepSequences prompts, Draw draw, Error *err);
/* Makes a sequence of one of that run's samples: its prompt, and its tokens as the targets. */
void sampler_add_sequence(const Sampler *sampler, Trainer *trainer, StepSequences prompts, size_t sample);

static inline size_t sample_tokens(json_object *sample) {
    return json_length(json_object_object_get(sample, "token_ids"));
}
/* In all of that run's samples. */
int64_t sampler_tokens(const Sampler *sampler);
