/* Sampling parameters. Each value comes from its row, else from a flag, else from generation_config.json, else
 * from transformers' defaults. */
#pragma once

#include "model/config.h"

enum { MAX_TEMPERATURE = 1000000, MAX_PENALTY = 1000 };

typedef Array(float) Floats;

/* What is added to some tokens' logits. A token may be listed twice. */
typedef struct {
    Ids tokens;
    Floats values;
} Biases;

void biases_add(Biases *biases, int32_t token, float value);
void biases_free(Biases *biases);

typedef struct {
    bool draws; /* else greedy */
    double temperature, top_p, min_p, repetition_penalty;
    double presence_penalty, frequency_penalty; /* subtracted from a new token's logit: once, and for each time */
    int64_t top_k, max_new_tokens;
    uint64_t key; /* of this prompt's draws */
    Strings stops;
    Biases logit_bias;
} Sampling;

/* `flags` has NAN or UNSET for what was not given. Also gives the ids that end a text. */
bool sampling_defaults(Sampling *defaults, Ids *eos, const Sampling *flags, const Config *config, const char *folder,
                       Error *err);

/* Only those ids. */
bool sampling_read_eos(Ids *eos, const Config *config, const char *folder, Error *err);

/* End with sampling_free, whatever happens. The stop strings belong to the row or to the defaults. */
bool sampling_for_row(Sampling *sampling, const Sampling *defaults, Json row, uint64_t seed, int64_t index);
/* Every id must be below `vocab`. */
bool sampling_read_bias(Sampling *sampling, Json row, int32_t vocab);
void sampling_free(Sampling *sampling);

/* For one of a prompt's several answers: the same, with draws of its own. Sample 0 has the prompt's. It owns nothing.
 */
Sampling sampling_for_sample(const Sampling *sampling, int32_t sample);

/* For the new token with this number. */
SampleRule sampling_rule(const Sampling *sampling, int32_t number);
