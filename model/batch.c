#include "model/batch.h"

#include "data/spans.h"

enum { SHARED_LISTS = 6 }; /* those of Inputs from `tokens` to `dropout_keys` */

static void add_spans(Batch *batch, const Config *config, const Chunk *s, LayerKind kind) {
    KindLists *lists = &batch->of_kind[kind];
    const int32_t *pages = s->pages[kind];
    int32_t row = (int32_t)batch->tokens.count, keys = s->cached + s->count;
    int32_t base = pages ? (int32_t)lists->pages.count : (int32_t)batch->key_rows.count;
    PUSH(&lists->segments, (Segment){.row = row, .rows = s->count, .slot = s->cached, .keys = keys, .key_base = base});
    for (int32_t slot = s->cached; slot < keys; slot++) {
        Span span = text_span(slot, config_window(config, kind), s->images ? s->images->prefix : 0);
        PUSH(&lists->spans, span);
        batch->pairs += (int64_t)(span.hi - span.lo) * config->layers_of_kind[kind];
        if (pages) PUSH(&lists->cache_rows, pages[slot / TILE] * TILE + slot % TILE);
    }
    if (pages) APPEND(&lists->pages, pages, ceil_div(keys, TILE));
}

static void add_key_rows(Batch *batch, const Chunk *s, int32_t row) {
    if (!s->cached) batch->stem_row = row;
    for (int32_t i = 0; i < s->cached; i++) PUSH(&batch->key_rows, batch->stem_row + i);
    for (int32_t i = 0; i < s->count; i++) PUSH(&batch->key_rows, row + i);
}

static void add_stretches(Batch *batch, Rope rope, const Chunk *s) {
    int32_t length = s->rope_length;
    for (int32_t i = 0; !batch->paged && i < s->count; i++) length = MAX(length, s->positions[i] + 1);
    for (int32_t i = 0; i < s->count; i++)
        PUSH(&batch->stretches, rope_stretch(rope, MAX(length, s->positions[i] + 1)));
}

static void add_tokens(Batch *batch, const Config *config, const Chunk *s) {
    int32_t row = (int32_t)batch->tokens.count;
    EACH_KIND (kind, config) add_spans(batch, config, s, kind);
    if (!batch->paged) add_key_rows(batch, s, row);
    if (rope_follows_length(config->rope[LAYER_FULL])) add_stretches(batch, config->rope[LAYER_FULL], s);
    APPEND(&batch->tokens, s->tokens, s->count);
    APPEND(&batch->positions, s->positions, s->count);
    for (int32_t i = 0; s->targets && i < s->count; i++) {
        if (s->targets[i] == NONE) continue;
        PUSH(&batch->scored_rows, row + i);
        PUSH(&batch->targets, s->targets[i]);
    }
    for (int32_t i = 0; !batch->paged && i < s->count; i++) {
        PUSH(&batch->embedding_rows, s->tokens[i] == config->padding_token ? NONE : s->tokens[i]);
        PUSH(&batch->dropout_keys, (uint32_t)random_key(s->dropout_key, i));
    }
}

void batch_add(Batch *batch, const Config *config, const Chunk *s) {
    batch->paged |= s->pages[LAYER_FULL] || s->pages[LAYER_WINDOW] || s->pages[LAYER_CROSS];
    if (s->count) add_tokens(batch, config, s);
    if (config->vision) batch_add_images(batch, config, s);
}

void batch_add_filler(Batch *batch, const Config *config) {
    for (LayerKind kind = 0; kind < LAYER_KINDS; kind++) {
        if (!config_has_kind(config, kind)) continue;
        PUSH(&batch->of_kind[kind].segments, (Segment){.row = (int32_t)batch->tokens.count, .rows = 1});
        PUSH(&batch->of_kind[kind].spans, (Span){0});
        if (kind != LAYER_CROSS) PUSH(&batch->of_kind[kind].cache_rows, NONE);
    }
    if (config_has_kind(config, LAYER_CROSS)) PUSH(&batch->lists[LIST_SEES_IMAGES], NONE);
    if (rope_follows_length(config->rope[LAYER_FULL])) PUSH(&batch->stretches, 0);
    PUSH(&batch->tokens, 0);
    PUSH(&batch->positions, 0);
}

int64_t batch_tile_count(const Batch *batch, const Config *config) {
    const KindLists *lists = &batch->of_kind[config_kind(config, 0)];
    int64_t count = 0;
    for (size_t i = 0; i < lists->segments.count; i++) count += ceil_div(lists->segments.at[i].rows, TILE);
    return count;
}

#define COPY(list) APPEND(&to->list, from->list.at, from->list.count)

void batch_pad(Batch *to, const Batch *from, const Config *config, int64_t rows, int64_t fillers) {
    static const int32_t zeros[TILE];
    batch_clear(to);
    to->padded = true;
    COPY(tokens);
    COPY(positions);
    COPY(stretches);
    COPY(embedding_rows);
    COPY(dropout_keys);
    COPY(key_rows);
    EACH_KIND (kind, config) {
        COPY(of_kind[kind].spans);
        COPY(of_kind[kind].segments);
    }
    for (; fillers; fillers--) {
        int32_t count = (int32_t)ceil_div(rows - (int64_t)to->tokens.count, fillers);
        batch_add(to, config, &(Chunk){.tokens = zeros, .positions = zeros, .count = count});
    }
    for (int32_t row = 0; row < rows; row++) {
        PUSH(&to->scored_rows, row);
        PUSH(&to->targets, NONE);
    }
    for (size_t i = 0; i < from->targets.count; i++) to->targets.at[from->scored_rows.at[i]] = from->targets.at[i];
}

#define EACH_LIST(b, action)                                                     \
    do {                                                                         \
        action((b)->tokens);                                                     \
        action((b)->positions);                                                  \
        action((b)->stretches);                                                  \
        action((b)->embedding_rows);                                             \
        action((b)->dropout_keys);                                               \
        action((b)->scored_rows);                                                \
        action((b)->targets);                                                    \
        action((b)->key_rows);                                                   \
        action((b)->patches);                                                    \
        for (KindLists *k = (b)->of_kind; k < (b)->of_kind + LAYER_KINDS; k++) { \
            action(k->spans);                                                    \
            action(k->segments);                                                 \
            action(k->pages);                                                    \
            action(k->cache_rows);                                               \
        }                                                                        \
        for (int i = 0; i < LIST_COUNT; i++) action((b)->lists[i]);              \
    } while (0)
#define CLEAR(list) (list).count = 0
#define RELEASE(list) free((list).at)

void batch_clear(Batch *batch) {
    EACH_LIST(batch, CLEAR);
    batch->pairs = 0;
    batch->paged = batch->padded = false;
    if (batch->tower) batch_clear(batch->tower);
}

void batch_free(Batch *batch) {
    EACH_LIST(batch, RELEASE);
    if (batch->tower) batch_free(batch->tower);
    free(batch->tower);
    *batch = (Batch){0};
}

/* ---- Uploading ---- */

/* A staging buffer: lists that are gathered on the host, to go to `device` in one copy. */
typedef struct {
    Text bytes;
    char *device;
} Parcel;

/* Gives the list's address on the device, or NULL if it is empty. */
static const void *pack(void *into, const void *items, size_t bytes) {
    static const char padding[LIST_ALIGNMENT];
    Parcel *parcel = into;
    const char *address = parcel->device + parcel->bytes.count;
    text_append(&parcel->bytes, items, bytes);
    text_append(&parcel->bytes, padding, -bytes % LIST_ALIGNMENT);
    return bytes ? address : NULL;
}
#define PACK(parcel, list) pack(parcel, (list).at, (list).count * sizeof *(list).at)

static size_t parcel_capacity(const Config *config, const Capacity *c, const Backend *backend,
                              const AttentionRequest *request) {
    size_t by_row = list_bytes(c->rows, sizeof(int32_t));
    size_t bytes = by_row * (SHARED_LISTS + (config->patch_size ? LIST_COUNT : config->vision != NULL));
    bytes += list_bytes(c->keys, sizeof(int32_t));
    for (LayerKind kind = 0; kind < LAYER_KINDS; kind++) {
        if (!config_has_kind(config, kind)) continue;
        REQUIRE(kind != LAYER_CROSS || config->vision);
        int64_t keys = kind == LAYER_CROSS ? c->units * tower_unit_rows(config->vision) : MAX(c->rows, c->keys);
        bytes += by_row + list_bytes(c->pages, sizeof(int32_t)); /* cache_rows and pages */
        bytes += attention_plan_bytes(backend, request, c->rows, keys, c->segments);
    }
    return bytes;
}

static void send(Parcel *parcel, Backend *backend) {
    if (parcel->bytes.count) RUN(backend, upload, parcel->device, parcel->bytes.at, parcel->bytes.count);
    parcel->bytes.count = 0;
}

/* Page lists grow as sequences do. Each has a place of its own, so that in decoding no address moves between steps. */
Inputs batch_upload(const Batch *batch, const Config *config, const Capacity *capacity, AttentionRequest request,
                    Backend *backend, Arena *arena) {
    size_t bytes = parcel_capacity(config, capacity, backend, &request);
    Parcel parcel = {.device = arena_take(arena, bytes)};
    request.place = pack;
    request.context = &parcel;
    request.same_shape = batch->padded;
    Inputs in = {.rows = (int64_t)batch->positions.count,
                 .batch = batch,
                 .scored_count = (int64_t)batch->targets.count,
                 .memory = parcel.device};
    REQUIRE(in.rows <= capacity->rows && (int64_t)batch->key_rows.count <= MAX(capacity->keys, in.rows));
    in.tokens = PACK(&parcel, batch->tokens);
    in.positions = PACK(&parcel, batch->positions);
    in.embedding_rows = PACK(&parcel, batch->embedding_rows);
    in.scored_rows = PACK(&parcel, batch->scored_rows);
    in.targets = PACK(&parcel, batch->targets);
    in.dropout_keys = PACK(&parcel, batch->dropout_keys);
    if (capacity->keys) {
        in.key_rows = PACK(&parcel, batch->key_rows);
        in.key_count = (int64_t)batch->key_rows.count;
    }
    for (int i = 0; i < LIST_COUNT; i++) in.lists[i] = PACK(&parcel, batch->lists[i]);
    for (LayerKind kind = 0; kind < LAYER_KINDS; kind++) {
        const KindLists *lists = &batch->of_kind[kind];
        in.cache_rows[kind] = PACK(&parcel, lists->cache_rows);
        in.plans[kind] =
            attention_plan(backend, &request, lists->segments.at, (int)lists->segments.count, lists->spans.at);
    }
    for (LayerKind kind = 0; kind < LAYER_KINDS; kind++) {
        if (!config_has_kind(config, kind)) continue;
        char *pages = parcel.device + parcel.bytes.count, *next = pages + list_bytes(capacity->pages, sizeof(int32_t));
        REQUIRE((int64_t)batch->of_kind[kind].pages.count <= capacity->pages && next <= (char *)in.memory + bytes);
        PACK(&parcel, batch->of_kind[kind].pages);
        if (batch->paged) in.plans[kind].pages = (const int32_t *)pages;
        send(&parcel, backend);
        parcel.device = next;
    }
    free(parcel.bytes.at);
    return in;
}
