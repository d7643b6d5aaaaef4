#include "model/inference/scheduler.h"

#include "data/spans.h"

int64_t scheduler_pages_for(const SchedulerLimits *limits, int64_t tokens) {
    int64_t in_view = (int64_t)limits->window + MAX(limits->prefill_chunk, limits->speculate + 1) + TILE;
    return ceil_div(limits->window ? MIN(tokens, in_view) : tokens, TILE);
}

static int32_t cross_tiles_in_page(const Config *c) { return layers_in_page(c) / c->layers_of_kind[LAYER_CROSS]; }

int64_t scheduler_cross_pages(const Config *c, int64_t canvases) {
    if (!config_has_kind(c, LAYER_CROSS)) return 0;
    return ceil_div(ceil_div(canvases * tower_unit_rows(c->vision), TILE), cross_tiles_in_page(c));
}

static void release_pages(Scheduler *scheduler, Sequence *s) {
    for (LayerKind kind = 0; kind < LAYER_KINDS; kind++) pages_release(&scheduler->pool, &s->tables[kind]);
    s->cached = s->rows = s->drafts = s->units = s->encoded = 0;
    s->cross_pages.count = 0;
    s->awaits_fork = false;
}

static bool extend(Scheduler *scheduler, Sequence *s, int32_t tokens) {
    const Config *c = scheduler->config;
    PageTable *cross = &s->tables[LAYER_CROSS];
    int64_t cross_pages = scheduler_cross_pages(c, sequence_image_count(s)),
            more = cross_pages - (int64_t)cross->pages.count;
    EACH_KIND (kind, c) more += ceil_div(tokens, TILE) - (int64_t)s->tables[kind].pages.count;
    if (more > scheduler->pool.total - scheduler->pool.held) return false;
    EACH_KIND (kind, c) pages_extend(&scheduler->pool, &s->tables[kind], (int32_t)ceil_div(tokens, TILE));
    pages_extend(&scheduler->pool, cross, (int32_t)cross_pages);
    for (int32_t i = (int32_t)s->cross_pages.count; cross_pages && i < cross_pages * cross_tiles_in_page(c); i++)
        PUSH(&s->cross_pages,
             cross->pages.at[i / cross_tiles_in_page(c)] + i % cross_tiles_in_page(c) * c->layers_of_kind[LAYER_CROSS]);
    return true;
}

static void publish(Scheduler *scheduler, Sequence *s, int32_t tokens) {
    page_hashes_extend(&s->hashes, s->tokens.at, s->positions.at, tokens / TILE);
    EACH_KIND (kind, scheduler->config)
        pages_publish(&scheduler->pool, &s->tables[kind], kind, s->hashes.pages.at, tokens / TILE);
}

static int32_t first_page_in_view(const Scheduler *scheduler, LayerKind kind, int32_t slot) {
    return text_span(slot, config_window(scheduler->config, kind), 0).lo / TILE;
}

/* Prefix caching: skips the longest start for which the cache still has every page that the next token attends to. */
static void reuse_cached_prefix(Scheduler *scheduler, Sequence *s) {
    int32_t unscored = sequence_unscored(s);
    int32_t most_tokens = unscored < s->prompt_count ? unscored - 1 : sequence_inputs(s) - 1;
    int32_t shared = 0, missing[LAYER_KINDS] = {NONE, NONE};
    page_hashes_extend(&s->hashes, s->tokens.at, s->positions.at, most_tokens / TILE);
    for (int32_t page = 0; page < most_tokens / TILE; page++) {
        bool whole = true;
        EACH_KIND (kind, scheduler->config) {
            if (!page_pool_has(&scheduler->pool, kind, &s->hashes.pages.at[page])) missing[kind] = page;
            whole &= missing[kind] < first_page_in_view(scheduler, kind, (page + 1) * TILE);
        }
        if (whole) shared = page + 1;
    }
    s->cached = shared * TILE;
    if (!s->logprobs.count) s->reused = s->cached;
    EACH_KIND (kind, scheduler->config)
        pages_share(&scheduler->pool, &s->tables[kind], kind, s->hashes.pages.at,
                    first_page_in_view(scheduler, kind, s->cached), shared);
}

/* ---- RoPE that follows a sequence's length. Under dynamic scaling, as in transformers, a prompt's keys are made for
 * its length and each later one for its own. LongRoPE's two kinds of key do not mix, so a sequence that outgrows the
 * original context is computed again. ---- */

static int32_t stretch_of(const Scheduler *scheduler, const Sequence *s) {
    Rope rope = scheduler->config->rope[LAYER_FULL];
    size_t count = rope.kind == ROPE_LONG ? s->positions.count : (size_t)s->prompt_count;
    return rope_stretch(rope, s->positions.at[count - 1] + 1);
}

static void restretch(Scheduler *scheduler, Sequence *s) {
    if (s->hashes.stretch == stretch_of(scheduler, s)) return;
    release_pages(scheduler, s);
    s->hashes.stretch = stretch_of(scheduler, s);
    s->hashes.pages.count = 0;
}

/* How many tokens after its last one can be computed with the keys that it has. */
static int32_t tokens_before_restretch(const Scheduler *scheduler, const Sequence *s) {
    Rope rope = scheduler->config->rope[LAYER_FULL];
    if (rope.kind != ROPE_LONG || s->hashes.stretch) return INT32_MAX - 1;
    return (int32_t)rope.original_context - 1 - s->positions.at[s->positions.count - 1];
}

/* ---- Forking: the samples or choices of one prompt take its keys from each other, and not only its whole pages. ----
 */

/* The stem's last token is left to each sequence, which needs the logits after it. */
static int32_t forked_tokens(const Sequence *s) { return (int32_t)s->stem->count - 1; }

/* The sequence before this one, if this one has yet to start, and that one has or will have the keys of their stem. */
static const Sequence *fork_source(const Scheduler *scheduler, size_t place) {
    const Sequence *s = scheduler->queue.at[place], *source = place ? scheduler->queue.at[place - 1] : NULL;
    if (!source || !s->stem || source->stem != s->stem || source->finish == FINISH_FAILED) return NULL;
    if (source->hashes.stretch != s->hashes.stretch) return NULL;
    if (!forked_tokens(s) || s->logprobs.count || s->scores.count || s->score_from <= forked_tokens(s)) return NULL;
    EACH_KIND (kind, scheduler->config)
        if (source->tables[kind].dropped > first_page_in_view(scheduler, kind, forked_tokens(s))) return NULL;
    return source;
}

/* For a sequence that awaits a fork. With no source left, or no page for a copy, it starts as any other would. */
static void try_fork(Scheduler *scheduler, size_t place) {
    Sequence *s = scheduler->queue.at[place];
    const Sequence *source = fork_source(scheduler, place);
    if (source && source->cached < forked_tokens(s)) return;
    s->awaits_fork = false;
    int32_t room = scheduler->pool.total - scheduler->pool.held;
    EACH_KIND (kind, scheduler->config) room--;
    if (!source || room < 0) {
        reuse_cached_prefix(scheduler, s);
        return;
    }
    s->cached = forked_tokens(s);
    EACH_KIND (kind, scheduler->config)
        pages_fork(&scheduler->pool, &s->tables[kind], &source->tables[kind],
                   first_page_in_view(scheduler, kind, s->cached), s->cached);
    if (source->encoded < sequence_image_count(s)) return;
    const PageTable *cross = &source->tables[LAYER_CROSS];
    pages_fork(&scheduler->pool, &s->tables[LAYER_CROSS], cross, 0, (int32_t)cross->pages.count * TILE);
    s->encoded = source->encoded;
}

/* ---- Scheduling ---- */

/* A sequence joins only if its whole prompt fits beside a page's growth for each one that runs. That keeps it from
 * being started only to be preempted. */
static bool admit(Scheduler *scheduler, size_t place) {
    Sequence *s = scheduler->queue.at[place];
    if (scheduler->overlaps_images && scheduler->running && s->pixels && !pixels_ready(s->pixels, s->images))
        return false;
    if (!sequence_hash_images(s, scheduler->config)) return false;
    s->awaits_fork = fork_source(scheduler, place) != NULL;
    if (!s->awaits_fork) reuse_cached_prefix(scheduler, s);
    int32_t shared = s->awaits_fork ? forked_tokens(s) / TILE * TILE : s->cached;
    SchedulerLimits limits = scheduler->limits;
    int64_t needed = scheduler_cross_pages(scheduler->config, sequence_image_count(s));
    EACH_KIND (kind, scheduler->config) {
        limits.window = config_window(scheduler->config, kind);
        needed += scheduler_pages_for(&limits, sequence_inputs(s) - shared) + (int64_t)scheduler->running;
    }
    if (scheduler->running && needed > scheduler->pool.total - scheduler->pool.held) {
        release_pages(scheduler, s);
        return false;
    }
    scheduler->running++;
    return true;
}

static void fail_for_room(const Scheduler *scheduler, Sequence *s) {
    const PageTable *table = &s->tables[config_has_kind(scheduler->config, LAYER_FULL) ? LAYER_FULL : LAYER_WINDOW];
    int32_t pages = scheduler->pool.total - scheduler->pool.held + (int32_t)table->pages.count - table->dropped;
    int32_t needed = (scheduler->limits.window ? s->cached + 1 : sequence_inputs(s)) - table->dropped * TILE;
    if (scheduler_cross_pages(scheduler->config, sequence_image_count(s)) > (int64_t)s->tables[LAYER_CROSS].pages.count)
        sequence_fail(s, formatted("the memory limit leaves the KV cache no room for its %d images and %d tokens",
                                   sequence_image_count(s), needed));
    else
        sequence_fail(s, formatted("it needs a KV cache of at least %d tokens, but the memory limit leaves room for %d",
                                   needed, MIN(pages * TILE, (needed - 1) / TILE * TILE)));
    s->rows = s->units = 0;
}

/* For want of pages it drops its drafts, and then preempts the newest sequences, down to itself. One that runs alone
 * and has a sliding window takes a smaller chunk. */
static bool allocate_or_preempt(Scheduler *scheduler, size_t place) {
    Sequence *s = scheduler->queue.at[place];
    while (!extend(scheduler, s, s->cached + s->rows + s->drafts)) {
        if (s->drafts) {
            s->drafts = 0;
        } else if (scheduler->running > 1) {
            release_pages(scheduler, scheduler->queue.at[--scheduler->running]);
            if (scheduler->running == place) return false;
        } else if (s->rows > 1 && config_has_kind(scheduler->config, LAYER_WINDOW)) {
            s->rows /= 2;
        } else {
            fail_for_room(scheduler, s);
            return false;
        }
    }
    return true;
}

/* The token budget: what is left of a step. */
typedef struct {
    int32_t tokens, units;
} Budget;

/* Cuts the sequence's rows short where their tiles would be too many. Canvases must all be encoded before any row. */
static void choose_units(const Config *c, Sequence *s, int32_t most) {
    if (config_has_kind(c, LAYER_CROSS)) {
        s->first_unit = s->encoded;
        s->units = MIN(sequence_image_count(s) - s->encoded, most);
        if (s->encoded + s->units < sequence_image_count(s)) s->rows = 0;
        return;
    }
    const Ids *slots = &s->images->slots;
    size_t tile = 0;
    while (tile < slots->count && slots->at[tile] + c->processor.tile_tokens <= s->cached) tile++;
    for (s->first_unit = (int32_t)tile; s->rows && tile < slots->count && slots->at[tile] < s->cached + s->rows;
         tile++) {
        if (s->units == most)
            s->rows = MAX(slots->at[tile] - s->cached, 0);
        else
            s->units++;
    }
}

/* Chunked prefill. A prefix LM's prefix is never cut: if what is left is too little, it waits for its own step. */
static void choose_prefill(const Scheduler *scheduler, Sequence *s, Budget *budget) {
    int32_t prefix_left = sequence_prefix(s) - s->cached;
    s->rows = MIN(sequence_inputs(s) - s->cached, budget->tokens);
    if (budget->tokens == scheduler->limits.prefill_chunk) s->rows = MAX(s->rows, prefix_left);
    if (sequence_image_count(s)) choose_units(scheduler->config, s, budget->units);
    if (s->rows < prefix_left) s->rows = s->units = 0;
    if (!s->rows) *budget = (Budget){0};
}

void scheduler_schedule(Scheduler *scheduler) {
    Budget budget = {scheduler->limits.prefill_chunk, scheduler->limits.units};
    size_t most = MIN(scheduler->queue.count, (size_t)scheduler->limits.max_batch);
    for (size_t place = 0; place < most; place++) {
        Sequence *s = scheduler->queue.at[place];
        restretch(scheduler, s);
        if (place == scheduler->running && (!budget.tokens || !admit(scheduler, place))) return;
        if (s->awaits_fork) try_fork(scheduler, place);
        if (s->awaits_fork) continue;
        bool decoding = sequence_is_decoding(s) &&
                        (!config_has_kind(scheduler->config, LAYER_CROSS) || s->encoded == sequence_image_count(s));
        if (decoding) {
            s->rows = 1;
            s->drafts = sequence_draft(s, MIN(scheduler->limits.speculate, tokens_before_restretch(scheduler, s)));
        } else {
            choose_prefill(scheduler, s, &budget);
        }
        if (!allocate_or_preempt(scheduler, place)) return;
        if (!decoding) budget = (Budget){MAX(budget.tokens - s->rows, 0), MAX(budget.units - s->units, 0)};
        /* A layer writes all keys before it reads any, so even a later sequence of this same step may share these. */
        publish(scheduler, s, s->cached + s->rows);
    }
}

bool scheduler_only_decodes(const Scheduler *scheduler) {
    for (size_t place = 0; place < scheduler->running; place++) {
        const Sequence *s = scheduler->queue.at[place];
        if (s->rows != 1 || s->drafts || s->units || !sequence_is_decoding(s)) return false;
    }
    return scheduler->running > 0;
}

int32_t scheduler_add_passes(Scheduler *scheduler, int32_t most) {
    Sequence **running = scheduler->queue.at;
    for (size_t i = 0; i < scheduler->running; i++)
        most = sequence_is_stepwise(running[i])
                   ? 1
                   : MIN(most, running[i]->new_limit - (int32_t)running[i]->logprobs.count);
    for (size_t i = 0; i < scheduler->running; i++)
        most = MIN(most, 1 + tokens_before_restretch(scheduler, running[i]));
    for (size_t i = 0; i < scheduler->running; i++)
        while (!extend(scheduler, running[i], running[i]->cached + most)) most--;
    return most;
}

void scheduler_update(Scheduler *scheduler) {
    size_t kept = 0, running = scheduler->running;
    for (size_t place = 0; place < running; place++) {
        Sequence *s = scheduler->queue.at[place];
        s->encoded += s->units;
        if (s->awaits_fork && !s->finish) try_fork(scheduler, place); /* now, since its source may have finished */
    }
    for (size_t place = 0; place < scheduler->queue.count; place++) {
        Sequence *s = scheduler->queue.at[place];
        s->rows = s->drafts = s->units = 0;
        if (s->finish) {
            release_pages(scheduler, s);
            scheduler->running -= place < running;
            continue;
        }
        publish(scheduler, s, s->cached); /* drafts and later passes may have filled a page */
        EACH_KIND (kind, scheduler->config)
            pages_drop_before(&scheduler->pool, &s->tables[kind], first_page_in_view(scheduler, kind, s->cached));
        scheduler->queue.at[kept++] = s;
    }
    scheduler->queue.count = kept;
}
