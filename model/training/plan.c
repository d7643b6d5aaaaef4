#include "model/training/plan.h"

#include "base/progress.h"

#include <inttypes.h>

enum { TOKENS_PER_THREAD = 128 };
/* Recomputing costs about a third more work, and a micro-batch does not lose that much until it is this many times
 * smaller than the best. */
enum { SHRINK_BEFORE_RECOMPUTING = 8 };

/* Memory follows the capacity and not the batch, so one token is enough for the dry run. */
MemoryUse trainer_plan(Trainer *trainer, MicroBatch micro_batch) {
    Backend *backend = trainer->model->backend, counter = backend_counting(backend);
    int64_t head_rows = MIN(micro_batch.tokens, backend->device.efficient_rows);
    trainer->micro_batch = micro_batch;
    trainer->tape.capacity =
        (Capacity){.rows = micro_batch.tokens, .segments = micro_batch.sequences, .head_rows = head_rows};
    if (trainer->longest_shared)
        trainer->tape.capacity.keys = MIN(micro_batch.tokens * trainer->objective->fan_out,
                                          micro_batch.tokens + micro_batch.sequences * trainer->longest_shared);
    Mix mix = trainer_mix(trainer, micro_batch.few_images);
    trainer->tape.capacity.units =
        MIN(micro_batch.tokens * mix.units / mix.tokens, micro_batch.sequences * trainer->most_units);
    trainer->tape.recomputed_blocks = micro_batch.recomputed_blocks;
    trainer->ahead.data = NULL;
    arena_destroy(&trainer->activations);

    const int32_t zero = 0;
    const Chunk token = {.tokens = &zero, .positions = &zero, .targets = &zero, .count = 1};
    const Model *frozen = trainer->objective->frozen;
    batch_add(trainer_only_batch(trainer), trainer->model->config, &token);
    if (frozen) batch_add(trainer->frozen.batches.all.at, frozen->config, &token);
    trainer->tape.backend = &counter;
    if (trainer->model->options.trains) trainer_step(trainer, (TrainStep){0}, NULL);
    trainer_score(trainer);
    trainer->tape.backend = backend;
    REQUIRE(!trainer->activations.taken.count);
    arena_give(&trainer->activations, arena_take(&trainer->activations, trainer->objective->borrowed_bytes));
    return trainer_memory(trainer);
}

/* In the residual streams of the text and of the vision tower. */
static int64_t numbers_per_token(const Trainer *trainer) {
    const Config *c = trainer->model->config;
    if (!trainer->most_units) return c->width;
    Mix mix = trainer_mix(trainer, false);
    return c->width + mix.units * tower_unit_rows(c->vision) * c->vision->width / mix.tokens;
}

/* Some costs come with each micro-batch, whatever its size: fp8 adds rounding the weights, and frozen weights save
 * adding to their gradients. */
static int64_t saturating_tokens(const Trainer *trainer) {
    const Model *model = trainer->model;
    const Device *device = &model->backend->device;
    if (!device->saturating_numbers) return MAX(device->efficient_rows, device->processors * TOKENS_PER_THREAD);
    int64_t numbers = (int64_t)device->processors * device->saturating_numbers;
    if (model->options.fp8) numbers *= 2;
    if (model->lora) numbers /= 2;
    return MAX(numbers / numbers_per_token(trainer), 1);
}

/* The size that makes equal micro-batches out of a step, if none may hold more than `sequences` of the longest. */
static int64_t even_tokens(const PlanRequest *r, int64_t sequences) {
    int64_t in_step = ceil_div(r->step_tokens, r->longest), parts = ceil_div(in_step, MAX(sequences, 1));
    return MIN(ceil_div(in_step, parts) * r->longest, r->step_tokens);
}

/* Tries sizes from `tokens` down to `fewest`, and keeps the least memory that any of them needed. */
static bool shrink_to_fit(Trainer *trainer, const PlanRequest *r, int64_t tokens, int64_t fewest, bool recompute,
                          size_t *least) {
    int blocks = recompute ? config_all_layers(trainer->model->config) : 0;
    while (tokens >= fewest) {
        MicroBatch trial = {.tokens = tokens, .sequences = r->batch_size, .recomputed_blocks = blocks};
        size_t bytes = trainer_plan(trainer, trial).total;
        trial.few_images = bytes > r->memory_limit && (tokens == r->longest || r->tokens) && trainer->most_units;
        if (trial.few_images) bytes = trainer_plan(trainer, trial).total;
        *least = MIN(*least, bytes);
        if (bytes <= r->memory_limit) return true;
        if (tokens == r->longest) break;
        tokens = even_tokens(r, (tokens - 1) / r->longest);
    }
    return false;
}

/* The trainer fits as it is planned. */
static void recompute_fewest_blocks(Trainer *trainer, size_t memory_limit) {
    MicroBatch trial = trainer->micro_batch;
    for (trial.recomputed_blocks = 0; trainer_plan(trainer, trial).total > memory_limit;) trial.recomputed_blocks++;
}

bool plan_micro_batch(Trainer *trainer, const PlanRequest *r, Error *err) {
    if (r->tokens && r->tokens < r->longest)
        return fail(err, NULL, 0, "--micro-batch-tokens %" PRId64 " cannot hold the longest %s, of %" PRId64 " tokens",
                    r->tokens, trainer->objective->joins_groups ? "pair" : "sequence", r->longest);
    int64_t saturating = saturating_tokens(trainer);
    int64_t best = r->tokens ? MIN(r->tokens, r->step_tokens) : even_tokens(r, ceil_div(saturating, r->longest));
    if (!r->tokens) best = MAX(best, r->group_tokens);
    int64_t smallest = r->tokens ? best : r->longest;
    int64_t efficient = MIN(best, MAX(smallest, saturating / SHRINK_BEFORE_RECOMPUTING));
    size_t least = SIZE_MAX;
    if (r->recompute == RECOMPUTE_AUTO && shrink_to_fit(trainer, r, best, efficient, false, &least)) return true;
    int64_t start = r->recompute == RECOMPUTE_AUTO ? MIN(best, trainer->micro_batch.tokens) : best;
    if (r->recompute != RECOMPUTE_NONE && shrink_to_fit(trainer, r, start, smallest, true, &least)) {
        if (r->recompute == RECOMPUTE_AUTO) recompute_fewest_blocks(trainer, r->memory_limit);
        return true;
    }
    if (r->recompute != RECOMPUTE_BLOCK && shrink_to_fit(trainer, r, best, smallest, false, &least)) return true;
    return fail(err, NULL, 0,
                "this run needs %s (%zu bytes) with micro-batches of %" PRId64 " tokens, but the memory limit is %s",
                size_label(least).text, least, smallest, size_label(r->memory_limit).text);
}
