/* The memory plan, and from it the micro-batch for gradient accumulation and the need for activation checkpointing. */
#pragma once

#include "model/training/trainer.h"

/* In the order of --recompute's words. */
typedef enum { RECOMPUTE_AUTO, RECOMPUTE_NONE, RECOMPUTE_BLOCK } RecomputeChoice;

typedef struct {
    int64_t batch_size, longest; /* sequences in a step, and tokens in a sequence */
    int64_t step_tokens;         /* the most that a step can hold */
    int64_t group_tokens;        /* a micro-batch holds so many if memory allows, lest it compute a prompt again */
    int64_t tokens;              /* in a micro-batch; 0 to have it chosen */
    RecomputeChoice recompute;
    size_t memory_limit;
} PlanRequest;

/* Leaves the trainer planned for the smallest micro-batch that saturates the device, or the nearest that fits.
 * It recomputes no more blocks than it must. If none fits, the error says how much memory the least of them needs. */
bool plan_micro_batch(Trainer *trainer, const PlanRequest *request, Error *err);
