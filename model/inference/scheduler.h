/* Continuous batching with chunked prefill: decides which tokens of which sequences make the next step, first come,
 * first served. When pages run out the newest sequence is preempted, and is recomputed later. */
#pragma once

#include "model/inference/sequence.h"

typedef struct {
    int32_t max_batch;      /* sequences in a step */
    int32_t prefill_chunk;  /* tokens in a step besides those of sequences that are decoding */
    int32_t speculate;      /* speculative decoding: draft tokens that a decoding sequence may add */
    int32_t window;         /* the model's config_reach */
    int32_t longest_prefix; /* of a prefix LM: a step must hold it whole, even if it is more than a chunk */
    int32_t units;          /* tiles or canvases in a step; the engine sets this */
} SchedulerLimits;

typedef struct {
    SchedulerLimits limits;
    const Config *config;
    PagePool pool;
    Array(Sequence *) queue; /* oldest first; the first `running` have pages */
    size_t running;
    bool overlaps_images; /* steps go on while images are decoded, so their batches depend on timing */
} Scheduler;

static inline void scheduler_add(Scheduler *scheduler, Sequence *sequence) { PUSH(&scheduler->queue, sequence); }
/* Sets `rows` and `drafts` of each running sequence, and gives it the pages for them. */
void scheduler_schedule(Scheduler *scheduler);
/* Whether the scheduled step only takes each sequence from one token to the next. */
bool scheduler_only_decodes(const Scheduler *scheduler);
/* Multi-step decoding: how many passes like that can follow one another, up to `most`. Gives the pages for them. */
int32_t scheduler_add_passes(Scheduler *scheduler, int32_t most);
/* After a step: frees finished sequences' pages, and those behind the sliding window. */
void scheduler_update(Scheduler *scheduler);

/* The pages for the keys of so many canvases. Cross-attention layers are few, so a page holds several tiles of keys. */
int64_t scheduler_cross_pages(const Config *config, int64_t canvases);
static inline int32_t layers_in_page(const Config *c) {
    return MAX(MAX(config_cached_layers(c, LAYER_FULL), config_cached_layers(c, LAYER_WINDOW)),
               c->layers_of_kind[LAYER_CROSS]);
}
/* The most pages of one kind that a sequence holds on its way to this many tokens. */
int64_t scheduler_pages_for(const SchedulerLimits *limits, int64_t tokens);
