#include "model/inference/model_runner.h"

#include "model/forward.h"
#include "model/inference/logits_processors.h"

/* A CUDA graph serves decoding passes of one row count and of lengths up to one bound, so both are rounded up. */
enum { EXACT_ROWS = 8, FINE_ROWS = 64, COARSE_ROW_STEP = 32, SHORTEST_BOUND = 256 };

/* ---- Gathering ---- */

static void add_seen_set(Engine *e, const Sequence *s, int32_t count) {
    StepData *w = &e->work;
    size_t more = w->picked_rows.count * set_words(e) - w->seen.count;
    RESERVE(&w->seen, more);
    memset(w->seen.at + w->seen.count, 0, more * sizeof(uint32_t));
    w->seen.count += more;
    for (int32_t i = 0; i < count; i++)
        if (is_predicted(e, s->tokens.at[i])) set_add(w->seen.at + w->seen.count - set_words(e), s->tokens.at[i]);
}

/* Every pick of the step is known before its first pass. Later passes add to the seen sets on the device. */
static void gather_sampling(Engine *e) {
    StepData *w = &e->work;
    w->picked_rows.count = w->pickers.count = w->rules.count = w->seen.count = 0;
    w->top_count = w->scored_top_count = 0;
    for (int32_t pass = 0; pass < w->passes; pass++) {
        for (int32_t place = 0, row = 0; place < (int32_t)e->scheduler.running; place++) {
            Sequence *s = e->scheduler.queue.at[place];
            w->top_count = MAX(w->top_count, s->top_count);
            w->scored_top_count = MAX(w->scored_top_count, s->scored_top_count);
            for (int32_t i = 0; s->rows && picks_now(s) && i <= s->drafts; i++) {
                PUSH(&w->rules, sampling_rule(s->sampling, (int32_t)s->logprobs.count + pass + i));
                if (!pass) PUSH(&w->picked_rows, row + s->rows - 1 + i);
                if (!pass) PUSH(&w->pickers, s);
                if (!pass && s->sampling->repetition_penalty != 1) add_seen_set(e, s, (int32_t)s->tokens.count + i);
            }
            row += s->rows + s->drafts;
        }
    }
}

static void gather_sequence(Engine *e, Sequence *s, int32_t pass) {
    StepData *w = &e->work;
    int32_t first = s->cached + pass, count = s->rows + s->drafts;
    if (pass) sequence_write_ahead(s, pass - 1, 0); /* only the device knows this token yet */
    w->targets.count = 0;
    for (int32_t slot = first; slot < first + count; slot++)
        PUSH(&w->targets, !scores_after(s, slot)                    ? NONE
                          : is_predicted(e, s->tokens.at[slot + 1]) ? s->tokens.at[slot + 1]
                                                                    : 0);
    batch_add(&w->batch, e->model->config,
              &(Chunk){.tokens = s->tokens.at + first,
                       .positions = s->positions.at + first,
                       .targets = w->targets.at,
                       .count = count,
                       .cached = first,
                       .rope_length = s->hashes.stretch,
                       .pages = {s->tables[LAYER_FULL].pages.at, s->tables[LAYER_WINDOW].pages.at, s->cross_pages.at},
                       .images = s->images,
                       .pixels = s->pixels,
                       .first_unit = s->first_unit,
                       .units = s->units});
}

static bool uses_graph(const Engine *e) { return e->work.only_decodes && backend_has_graphs(e->model->backend); }

bool runner_gather(Engine *e, int32_t pass) {
    Batch *batch = &e->work.batch;
    if (!pass) gather_sampling(e);
    batch_clear(batch);
    for (size_t place = 0; place < e->scheduler.running; place++)
        if (e->scheduler.queue.at[place]->rows || e->scheduler.queue.at[place]->units)
            gather_sequence(e, e->scheduler.queue.at[place], pass);
    e->totals.attention_pairs += batch->pairs;
    int64_t rows = (int64_t)batch->tokens.count;
    int64_t rounded = round_up(rows, rows <= EXACT_ROWS ? 1 : rows <= FINE_ROWS ? EXACT_ROWS : COARSE_ROW_STEP);
    for (; uses_graph(e) && rows < MIN(rounded, e->tape.capacity.segments); rows++)
        batch_add_filler(batch, e->model->config);
    return rows || batch_has_images(batch);
}

/* ---- Running ---- */

static void *take_filled(Tape *t, size_t capacity, const void *values, size_t bytes) {
    void *memory = arena_take(t->arena, capacity);
    if (bytes) RUN(t->backend, upload, memory, values, bytes);
    return memory;
}
#define TAKE_LIST(t, capacity, list) \
    take_filled(t, (capacity) * sizeof *(list).at, (list).at, (list).count * sizeof *(list).at)

SamplerBuffers runner_begin(Engine *e) {
    Tape *t = &e->tape;
    const StepData *w = &e->work;
    size_t in_pass = t->capacity.segments * (1 + (size_t)e->settings.limits.speculate),
           in_step = in_pass * e->settings.burst;
    SamplerBuffers p = {.rows = TAKE_LIST(t, in_pass, w->picked_rows)};
    p.tokens = take_filled(t, in_pass * sizeof(int32_t), w->batch.tokens.at,
                           w->only_decodes * w->batch.tokens.count * sizeof(int32_t));
    p.seen = TAKE_LIST(t, in_pass * set_words(e), w->seen);
    p.allowed = arena_take(t->arena, in_pass * set_words(e) * sizeof(uint32_t));
    p.rules = TAKE_LIST(t, in_step, w->rules);
    p.picks = arena_take(t->arena, in_step * sizeof(Scored));
    p.top = arena_take(t->arena, in_step * e->settings.top_count * sizeof(Scored));
    return p;
}

/* The scored rows pass the head in chunks, so their logits never exist whole. */
static void score(Engine *e, Var *x) {
    Tape *t = &e->tape;
    StepData *w = &e->work;
    int64_t total = t->inputs.scored_count, chunk = t->capacity.head_rows, k = w->scored_top_count;
    Tensor losses = tape_tensor(t, F32, 1);
    Scored *top = arena_take(t->arena, t->capacity.rows * e->settings.scored_top_count * sizeof *top);
    for (int64_t first = 0; first < total; first += chunk) {
        Tensor logits = lm_head_logits(t, x, t->inputs.scored_rows + first, MIN(chunk, total - first));
        if (k) RUN(t->backend, top_tokens, top + first * k, (int)k, logits);
        RUN(t->backend, cross_entropy, (float *)losses.data + first, logits, t->inputs.targets + first, NULL, NULL);
        tape_release(t, logits);
    }
    RESERVE(&w->losses, total);
    RESERVE(&w->scored_top, total * k);
    RUN(t->backend, download, w->losses.at, losses.data, total * sizeof(float));
    if (k) RUN(t->backend, download, w->scored_top.at, top, total * k * sizeof *top);
    arena_give(t->arena, top);
    tape_release(t, losses);
}

/* A few rows cost no more than one, and a cross layer's gate has a list of all the rows. */
static bool skips_unpicked_rows(const Tape *t) {
    const Config *c = t->model->config;
    return t->mode == TAPE_PREFILL && !t->inputs.scored_count && t->inputs.rows > MAX_FUSED_ROWS &&
           config_kind(c, c->layers - 1) != LAYER_CROSS;
}

static Tensor forward(Engine *e, const int32_t *rows, int64_t count) {
    Tape *t = &e->tape;
    t->wanted_rows = skips_unpicked_rows(t) ? rows : NULL;
    t->wanted_count = count;
    Var *x = decoder_forward(t);
    if (t->inputs.scored_count) score(e, x);
    Tensor logits = lm_head_logits(t, x, t->wanted_rows ? NULL : rows, count);
    tape_drop(t, x);
    return logits;
}

/* Once the back end has replayed the ops, the layers run over one that only counts, to say where the logits are. */
static Tensor forward_as_graph(Engine *e) {
    Tape *t = &e->tape;
    Backend *backend = t->backend, counter = backend_counting(backend);
    uint64_t key = random_key((uintptr_t)t->cache.data, t->inputs.rows);
    for (TilePlan *plan = t->inputs.plans; plan < t->inputs.plans + LAYER_KINDS; plan++) {
        int64_t bound = SHORTEST_BOUND;
        while (bound < plan->longest) bound *= 2;
        plan->longest = (int32_t)bound;
        key = random_key(key, bound);
    }
    bool replayed = graph_replay(backend, key);
    if (replayed) t->backend = &counter;
    Tensor logits = forward(e, NULL, t->inputs.rows);
    t->backend = backend;
    if (!replayed) graph_end(backend, key);
    return logits;
}

Tensor runner_forward(Engine *e, const SamplerBuffers *sampler) {
    Tape *t = &e->tape;
    int64_t count = (int64_t)e->work.picked_rows.count;
    tape_begin(t, &e->work.batch, e->work.only_decodes ? TAPE_DECODE : TAPE_PREFILL);
    if (t->mode == TAPE_DECODE) t->inputs.tokens = sampler->tokens;
    return tensor_rows(uses_graph(e) ? forward_as_graph(e) : forward(e, sampler->rows, count), 0, count);
}

void runner_sample(Engine *e, const SamplerBuffers *sampler, Tensor logits, int32_t pass) {
    Tape *t = &e->tape;
    int64_t first = pass * logits.rows, k = e->work.top_count;
    gather_allowed_sets(e); /* while a GPU is still busy with the forward pass */
    size_t own_sets = e->work.allowed.count * sizeof(uint32_t);
    if (own_sets) RUN(t->backend, upload, sampler->allowed, e->work.allowed.at, own_sets);
    add_biases(e, logits);
    if (k) RUN(t->backend, top_tokens, sampler->top + first * k, (int)k, logits);
    RUN(t->backend, sample,
        &(Sample){.picks = sampler->picks + first,
                  .logits = logits,
                  .rules = sampler->rules + first,
                  .seen = sampler->seen,
                  .allowed = own_sets ? sampler->allowed : e->allowed,
                  .allowed_stride = own_sets ? set_words(e) : 0,
                  .tokens = sampler->tokens});
    tape_release(t, logits);
    tape_end(t);
}

void runner_end(Engine *e, const SamplerBuffers *sampler) {
    StepData *w = &e->work;
    size_t count = w->rules.count, top_count = count * w->top_count;
    RESERVE(&w->picks, count);
    RESERVE(&w->top, top_count);
    if (count) RUN(e->tape.backend, download, w->picks.at, sampler->picks, count * sizeof(Scored));
    if (top_count) RUN(e->tape.backend, download, w->top.at, sampler->top, top_count * sizeof(Scored));
    const void *taken[] = {sampler->rows,  sampler->tokens, sampler->seen, sampler->allowed,
                           sampler->rules, sampler->picks,  sampler->top};
    for (size_t i = 0; i < COUNT(taken); i++) arena_give(e->tape.arena, taken[i]);
}

typedef enum { DECODES, SCORES, PICKS_NONE, PICKS_ONE } DryPass;

static void dry_pass(Engine *e, int32_t rows, bool with_images, DryPass kind) {
    static const int32_t zeros[MAX_FUSED_ROWS + 1];
    Chunk chunk = {.tokens = zeros, .positions = zeros, .count = rows, .pages = {zeros, zeros}};
    if (kind == SCORES) chunk.targets = zeros;
    e->work.only_decodes = kind == DECODES;
    e->work.picked_rows.count = e->work.pickers.count = 0;
    if (kind == PICKS_ONE) PUSH(&e->work.picked_rows, 0);
    batch_clear(&e->work.batch);
    batch_add(&e->work.batch, e->model->config, &chunk);
    if (with_images) PUSH(&e->work.batch.tower->patches, (PatchRun){0});
    SamplerBuffers sampler = runner_begin(e);
    runner_sample(e, &sampler, runner_forward(e, &sampler), 0);
    runner_end(e, &sampler);
}

void runner_dry_run(Engine *e, int32_t rows, bool with_images) {
    if (rows == 1 && !with_images) dry_pass(e, rows, false, DECODES);
    if (rows > MAX_FUSED_ROWS) dry_pass(e, rows, with_images, PICKS_ONE);
    if (rows > MAX_FUSED_ROWS) dry_pass(e, rows, with_images, PICKS_NONE);
    dry_pass(e, rows, with_images, SCORES);
}
