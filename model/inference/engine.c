/* Opening an engine: sharing the memory between a step's activations and the KV cache. */
#include "base/progress.h"
#include "model/inference/model_runner.h"
#include "model/load.h"

/* Rows of logits at once when prompts are scored: enough for efficient matmuls if that is the job, else a few. */
enum { SCORING_ROWS = 512, INCIDENTAL_SCORING_ROWS = 32 };
/* What aligning the cache's two allocations may add. */
enum { ALIGNMENT_SLACK = 512 };

static int64_t wanted_pages(const Engine *e) {
    const Config *c = e->model->config;
    return e->settings.pages * (config_has_kind(c, LAYER_FULL) + config_has_kind(c, LAYER_WINDOW)) +
           e->settings.images * scheduler_cross_pages(c, 1);
}

static size_t page_bytes(const Engine *e) {
    const Config *c = e->model->config;
    return (size_t)layers_in_page(c) * TILE * config_cache_width(c) * dtype_size(model_cache_type(e->model));
}

static uint32_t *place_cache(Engine *e, int64_t pages) {
    const Config *c = e->model->config;
    e->tape.cache = tensor_at(arena_take(&e->cache_memory, pages * page_bytes(e)), model_cache_type(e->model),
                              pages * layers_in_page(c) * TILE, config_cache_width(c));
    return arena_take(&e->cache_memory, set_words(e) * sizeof(uint32_t));
}

/* About as many of the tower's rows as a chunk has tokens, and every tile of a prefix. */
static int32_t units_in_step(const Engine *e) {
    const Config *c = e->model->config;
    const SchedulerLimits *limits = &e->settings.limits;
    if (!c->vision) return 0;
    int32_t in_prefix = c->processor.tile_tokens ? limits->longest_prefix / c->processor.tile_tokens : 0;
    return MAX((int32_t)ceil_div(limits->prefill_chunk, tower_unit_rows(c->vision)), in_prefix);
}

static Capacity capacity_for(const Engine *e) {
    const Config *c = e->model->config;
    const SchedulerLimits *limits = &e->settings.limits;
    int64_t picks = (int64_t)limits->max_batch * (1 + limits->speculate),
            rows = picks + MAX(limits->prefill_chunk, limits->longest_prefix);
    int64_t table = ceil_div(c->context, TILE), cross = config_has_kind(c, LAYER_CROSS) * wanted_pages(e);
    int64_t scored = MIN(limits->prefill_chunk, e->settings.scores_prompts ? SCORING_ROWS : INCIDENTAL_SCORING_ROWS);
    if (!limits->window) table = MIN(table, wanted_pages(e));
    return (Capacity){.rows = rows,
                      .segments = limits->max_batch,
                      .pages = MAX(limits->max_batch * table, cross * layers_in_page(c)),
                      .units = limits->units,
                      .head_rows = MAX(picks, scored)};
}

/* Dry runs, over a back end that only counts: a step that it would fuse, and one too large for that. */
static size_t measure_activations(Engine *e) {
    Backend counter = backend_counting(e->model->backend);
    arena_destroy(&e->activations);
    e->settings.limits.units = units_in_step(e);
    e->tape.capacity = capacity_for(e);
    e->tape.backend = &counter;
    int64_t most_rows = MIN(e->tape.capacity.rows, e->tape.capacity.pages * TILE);
    for (int images = 0; images <= (e->model->vision != NULL); images++) {
        if (images) runner_dry_run(e, 0, true);
        runner_dry_run(e, 1, images);
        runner_dry_run(e, (int32_t)MIN(MAX_FUSED_ROWS + 1, most_rows), images);
    }
    e->tape.backend = e->model->backend;
    return arena_footprint(&e->activations, &counter.device);
}

static size_t fixed_bytes(const Engine *e) {
    return model_weight_bytes(e->model) + e->model->backend->device.workspace_bytes;
}

/* Steps shrink until they leave the cache what it can use, or at least as much as they take. Returns its pages. */
static int64_t plan_memory(Engine *e, Error *err) {
    SchedulerLimits *limits = &e->settings.limits;
    const Device *device = &e->model->backend->device;
    size_t beside_pages = set_words(e) * sizeof(uint32_t) + MAX(device->granularity, ALIGNMENT_SLACK);
    size_t limit = e->settings.memory_limit, fixed = fixed_bytes(e) + beside_pages, activations;
    for (;;) {
        activations = measure_activations(e);
        size_t cache = MIN(wanted_pages(e) * page_bytes(e), MAX(activations, page_bytes(e)));
        if (fixed + activations + cache <= limit || (limits->max_batch == 1 && limits->prefill_chunk == 1)) break;
        limits->max_batch = (int32_t)ceil_div(limits->max_batch, 2);
        limits->prefill_chunk = (int32_t)ceil_div(limits->prefill_chunk, 2);
    }
    size_t least = fixed + activations + page_bytes(e);
    if (least > limit)
        return fail(err, NULL, 0, "this model needs at least %s (%zu bytes), but the memory limit is %s",
                    size_label(least).text, least, size_label(limit).text);
    int64_t addressable = INT32_MAX / TILE / e->model->config->layers;
    return MIN(MIN(wanted_pages(e), addressable), (int64_t)((limit - fixed - activations) / page_bytes(e)));
}

static void list_known_tokens(Engine *e) {
    e->known = NEW(uint32_t, set_words(e));
    for (int32_t token = 0; token < e->model->config->vocab; token++) {
        if (!e->settings.tokenizer || tokenizer_has(e->settings.tokenizer, token))
            set_add(e->known, token);
        else
            e->lacks_tokens = true;
    }
}

/* Once the arenas have their memory. */
static void settle(Engine *e) {
    uint32_t *device_set = place_cache(e, e->scheduler.pool.total);
    if (!e->lacks_tokens) return;
    RUN(e->model->backend, upload, device_set, e->known, set_words(e) * sizeof *e->known);
    e->allowed = device_set;
}

bool engine_open(Engine *e, Model *model, EngineSettings settings, Error *err) {
    *e = (Engine){.model = model, .settings = settings};
    e->settings.limits.window = config_reach(model->config);
    e->tape = (Tape){.model = model, .arena = &e->activations, .temperature = settings.temperature};
    e->settings.burst = settings.limits.speculate ? 1 : MAX(settings.burst, 1); /* a draft needs the token before it */
    place_cache(e, 1);                                                          /* the dry runs need its width */
    int64_t pages = plan_memory(e, err);
    if (!pages) return false;
    arena_destroy(&e->cache_memory);
    place_cache(e, pages);
    e->activation_bytes = e->activations.peak;
    e->cache_bytes = e->cache_memory.peak;
    list_known_tokens(e);
    /* A device that is not asynchronous shares its cores with the image decoders, and loses nothing by waiting. */
    e->scheduler = (Scheduler){
        .limits = e->settings.limits, .config = model->config, .overlaps_images = model->backend->device.asynchronous};
    page_pool_open(&e->scheduler.pool, (int32_t)pages, layers_in_page(model->config));
    if (settings.borrows) return true;
    if (!arena_reserve(&e->activations, model->backend, "activations", err) ||
        !arena_reserve(&e->cache_memory, model->backend, "KV cache", err))
        return false;
    settle(e);
    return true;
}

static void forget_pages(PagePool *pool) {
    int32_t total = pool->total, stride = pool->stride;
    page_pool_close(pool);
    page_pool_open(pool, total, stride);
}

void engine_move_in(Engine *e, void *memory) {
    arena_borrow(&e->activations, memory, e->activation_bytes);
    arena_borrow(&e->cache_memory, (char *)memory + e->activation_bytes, e->cache_bytes);
    forget_pages(&e->scheduler.pool);
    e->scheduler.pool.starts_dirty = true;
    settle(e);
}

void engine_add(Engine *e, Sequence *sequence) {
    REQUIRE(sequence->top_count <= e->settings.top_count && sequence->scored_top_count <= e->settings.scored_top_count);
    if (sequence->images)
        sequence->pixels = pixels_request(e->model->config, e->model->options.compute, sequence->images);
    scheduler_add(&e->scheduler, sequence);
}

void engine_reset_prefix_cache(Engine *e) {
    PagePool *pool = &e->scheduler.pool;
    RUN(e->model->backend, zero, e->tape.cache.data, pool->pages.count * page_bytes(e)); /* the rest are untouched */
    forget_pages(pool);
    char first; /* a download waits for the device, so the next step's time does not include the clearing */
    RUN(e->model->backend, download, &first, e->tape.cache.data, sizeof first);
}

size_t engine_reserved_bytes(const Engine *e) {
    const Device *device = &e->model->backend->device;
    return round_up((int64_t)e->activations.reserved, MAX(device->granularity, 1)) +
           arena_footprint(&e->cache_memory, device);
}

/* On the CPU, a page that was never touched takes no memory. */
size_t engine_peak_bytes(const Engine *e) {
    const Device *device = &e->model->backend->device;
    size_t cache =
        device->granularity ? arena_footprint(&e->cache_memory, device) : e->scheduler.pool.pages.count * page_bytes(e);
    return fixed_bytes(e) + arena_footprint(&e->activations, device) + cache;
}

void engine_close(Engine *e) {
    StepData *w = &e->work;
    void *lists[] = {w->targets.at, w->picked_rows.at, w->rules.at,   w->seen.at,       w->losses.at, w->picks.at,
                     w->top.at,     w->pickers.at,     w->allowed.at, w->scored_top.at, e->known};
    for (size_t i = 0; i < COUNT(lists); i++) free(lists[i]);
    batch_free(&w->batch);
    tape_free(&e->tape);
    for (size_t i = 0; i < e->scheduler.queue.count; i++) sequence_finish(e->scheduler.queue.at[i], FINISH_FAILED);
    free(e->scheduler.queue.at);
    page_pool_close(&e->scheduler.pool);
    arena_destroy(&e->activations);
    arena_destroy(&e->cache_memory);
    *e = (Engine){0};
}
