/* The inference engine: runs sequences through a model, a step at a time, with continuous batching over a paged KV
 * cache. Each gets what it would get alone, to rounding. engine_step, in step.c, is the place to start reading. */
#pragma once

#include "model/inference/request.h"
#include "model/inference/scheduler.h"
#include "model/tape.h"

typedef struct {
    SchedulerLimits limits; /* lowered if the memory limit demands it */
    int64_t pages;          /* for each kind of layer, the most that could be of use; there may be room for fewer */
    int64_t images;         /* likewise, the most that the cache could have use for */
    int32_t top_count, scored_top_count; /* the most that a sequence may ask for */
    int32_t burst; /* multi-step decoding: passes to run before the host waits for tokens; 0 is 1 */
    bool scores_prompts;
    float temperature;          /* if not 0, it divides all logits, so logprobs are those at this temperature */
    bool borrows;               /* it reserves no memory: see engine_move_in */
    const Tokenizer *tokenizer; /* optional: no id that it lacks is ever picked */
    size_t memory_limit;
} EngineSettings;

typedef struct {
    int64_t prompt_tokens, new_tokens; /* that went through the model, and that came out of it */
    int64_t attention_pairs;           /* one head's, in all layers */
    int64_t decode_tokens;             /* the new tokens of steps that held no prompt */
    double prefill_seconds, decode_seconds;
} EngineTotals;

/* One step's inputs and outputs on the host. It is kept from step to step only for its memory. */
typedef struct {
    Batch batch;
    Ids targets, picked_rows;
    Array(SampleRule) rules;   /* pass after pass, as are the picks */
    Array(Sequence *) pickers; /* for each picked row, whose it is */
    Array(uint32_t) seen, allowed;
    Floats losses;
    Array(Scored) picks, top, scored_top;
    int32_t top_count, scored_top_count; /* the most that any of its sequences wants */
    int32_t passes;
    bool only_decodes;
} StepData;

typedef struct {
    Model *model;
    EngineSettings settings;
    Scheduler scheduler;
    Arena cache_memory, activations;
    const uint32_t *allowed; /* the set of ids that the tokenizer has, on the device; NULL if it has them all */
    uint32_t *known;         /* that set on the host, in either case */
    bool lacks_tokens;
    size_t activation_bytes, cache_bytes; /* as planned */
    Tape tape;
    EngineTotals totals;
    StepData work;
} Engine;

/* Settings for any requests that may come. Of `asked` it reads max_batch and prefill_chunk, each below 1 for the
 * device's default, and speculate. The caller adds the memory limit, the tokenizer and what is to be scored. */
EngineSettings engine_size_for_any(const Model *model, SchedulerLimits asked);
/* When these started requests are all that will come, makes the engine no larger than they need. */
void engine_size_down(EngineSettings *settings, Request *const *requests, size_t count);

/* Plans memory beside the model's, which need not be loaded yet, and reserves it. End with engine_close. */
bool engine_open(Engine *engine, Model *model, EngineSettings settings, Error *err);
/* Any sequence that has not finished must still be there. */
void engine_close(Engine *engine);

/* The sequence must not be finished, and must stay where it is until it is. */
void engine_add(Engine *engine, Sequence *sequence);
static inline size_t engine_unfinished(const Engine *engine) { return engine->scheduler.queue.count; }
void engine_step(Engine *engine);
/* Between steps: lets go of the sequences that the caller has finished early, and takes back their pages. */
static inline void engine_drop_finished(Engine *engine) { scheduler_update(&engine->scheduler); }

/* Needed when the weights have changed. No sequence may be running. */
void engine_reset_prefix_cache(Engine *engine);

/* For an engine that borrows: how much, and the memory for it, which may hold anything. The engine forgets its prefix
 * cache, and the memory is the caller's again whenever no sequence is unfinished. */
static inline size_t engine_borrowed_bytes(const Engine *engine) {
    return engine->activation_bytes + engine->cache_bytes;
}
void engine_move_in(Engine *engine, void *memory);

/* The device memory that it took for itself. */
size_t engine_reserved_bytes(const Engine *engine);
/* The most device memory that was held, the model's included. */
size_t engine_peak_bytes(const Engine *engine);
