/* The defaults that follow the size of the data and of the model. docs/train.md gives their sources and the evidence.
 */
#pragma once

#include "base/common.h"

typedef struct {
    int64_t examples;   /* in the training data */
    int64_t group_size; /* 0 unless answers are sampled */
    int32_t width;      /* the model's hidden size */
    double lora_alpha;  /* 0 without an adapter */
    bool from_scratch, new_projector, muon;
    bool compares; /* answers with one another: DPO, KTO and GRPO */
} Job;

typedef struct {
    int64_t batch_size;
    double epochs, lr, warmup_share;
} Defaults;

Defaults defaults_for(Job job);
