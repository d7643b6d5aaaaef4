/* The share of batch_add that concerns images: the tower's rows, and how its results reach the text. */
#include "model/batch.h"

#include "data/spans.h"

/* What every unit has. `real_rows` matters only in a canvas. */
static void add_unit(Batch *tower, const Config *c, const Chunk *s, int32_t unit, const void *patches,
                     int32_t real_rows) {
    KindLists *lists = &tower->of_kind[LAYER_FULL];
    int32_t first = (int32_t)lists->spans.count, rows = tower_unit_rows(c);
    PUSH(&tower->patches, (PatchRun){patches, rows});
    PUSH(&lists->segments, (Segment){.row = first, .rows = rows, .keys = rows, .key_base = first});
    uint64_t key = random_key(~s->dropout_key, unit);
    for (int32_t row = 0; row < rows; row++) {
        PUSH(&lists->spans, canvas_span(row, real_rows, rows));
        PUSH(&tower->dropout_keys, (uint32_t)random_key(key, row));
    }
}

/* ---- Tiles, whose rows take the place of tokens ---- */

static const void *tile_patches(const Chunk *s, int32_t tile) {
    size_t image = 0;
    while (s->pixels && tile >= s->images->list.at[image].grid.count) tile -= s->images->list.at[image++].grid.count;
    return s->pixels ? pixels_unit(s->pixels[image], tile) : NULL;
}

/* A tile may reach outside the chunk, when a prompt is cut into chunks. */
static void add_tile(Batch *batch, const Config *config, const Chunk *s, int32_t tile) {
    const Config *c = config->vision;
    add_unit(batch->tower, c, s, tile, tile_patches(s, tile), c->context);
    for (int32_t row = 0; row < c->context; row++) PUSH(&batch->tower->positions, patch_of_row(c, row));
    int32_t first_row = (int32_t)batch->tokens.count - s->count;
    for (int32_t i = s->images->slots.at[tile] - s->cached, end = i + config->processor.tile_tokens; i < end; i++) {
        bool inside = i >= 0 && i < s->count;
        PUSH(&batch->tower->lists[LIST_PLACES], inside ? first_row + i : NONE);
        if (inside && !batch->paged) batch->embedding_rows.at[first_row + i] = NONE;
    }
}

/* ---- Canvases, which cross layers look at ---- */

/* Shapes count from 1, by rows and then by columns. */
static int32_t shape_id(const Canvas *canvas, TileGrid grid) {
    int32_t id = grid.cols;
    for (int32_t rows = 1; rows < grid.rows; rows++) id += canvas->slots / rows;
    return id;
}

/* Its rows are each slot's class row and patches, so that the real ones come first, and then each slot's filler. */
static void add_canvas(Batch *tower, const Config *c, const Chunk *s, int32_t image) {
    TileGrid grid = s->images->list.at[image].grid;
    int32_t slots = c->canvas.slots, slot_rows = tower_slot_rows(c), rows = tower_unit_rows(c),
            filler = rows / slots - slot_rows;
    int32_t first_tile = shape_id(&c->canvas, grid) * slots, first = (int32_t)tower->positions.count;
    add_unit(tower, c, s, image, s->pixels ? pixels_unit(s->pixels[image], 0) : NULL, grid.count * slot_rows);
    for (int32_t row = 0; row < rows; row++) {
        bool fills = row >= slots * slot_rows;
        int32_t tile = first_tile + (fills ? (row - slots * slot_rows) / filler : row / slot_rows),
                place = row % slot_rows;
        PUSH(&tower->positions, fills ? NONE : place);
        PUSH(&tower->lists[LIST_CLASS], fills || place ? NONE : 0);
        PUSH(&tower->lists[LIST_TILE_POSITIONS], fills ? NONE : tile * slot_rows + place);
        PUSH(&tower->lists[LIST_TILES_BEFORE], fills || !place ? NONE : tile);
        PUSH(&tower->lists[LIST_TILES_AFTER], tile);
        PUSH(&tower->lists[LIST_NOT_FILLER], fills ? NONE : first + row);
    }
}

/* Which of its sequence's keys a canvas's row is, in image_span's order. Filler comes last, where no span reaches. */
static int32_t key_of_row(const Config *c, const Images *images, int32_t image, int32_t row) {
    int32_t slot_rows = tower_slot_rows(c), keys = c->canvas.slots * slot_rows, count = (int32_t)images->list.count;
    if (row >= keys) return count * keys + image * (tower_unit_rows(c) - keys) + row - keys;
    int32_t real_before = 0, real = 0, own = images->list.at[image].grid.count * slot_rows;
    for (int32_t i = 0; i < count; i++) {
        if (i == image) real_before = real;
        real += images->list.at[i].grid.count * slot_rows;
    }
    return row < own ? real_before + row : real + image * keys - real_before + row - own;
}

/* With a cache, each row is told where it goes there. Without, the rows are put in their keys' order. */
static void place_keys(Batch *batch, const Config *c, const Chunk *s, int32_t first) {
    Batch *tower = batch->tower;
    int32_t rows = tower_unit_rows(c);
    Ids *list = &tower->lists[batch->paged ? LIST_PLACES : LIST_KEY_ORDER];
    RESERVE(list, (size_t)s->units * rows);
    list->count += (size_t)s->units * rows;
    for (int32_t i = 0; i < s->units * rows; i++) {
        int32_t key = key_of_row(c, s->images, s->first_unit + i / rows, i % rows);
        if (batch->paged)
            list->at[first + i] = s->pages[LAYER_CROSS][key / TILE] * TILE + key % TILE;
        else
            list->at[first + key] = first + i;
    }
}

static void add_cross_spans(Batch *batch, const Config *config, const Chunk *s, int32_t first_key) {
    static const Images none;
    const Config *c = config->vision;
    const Images *images = s->images ? s->images : &none;
    KindLists *lists = &batch->of_kind[LAYER_CROSS];
    int32_t row = (int32_t)lists->spans.count, keys = (int32_t)images->list.count * tower_unit_rows(c);
    int32_t base = batch->paged ? (int32_t)lists->pages.count : first_key;
    if (s->cached && !batch->paged) /* a fork's rows follow its stem's, and have the same keys */
        lists->segments.at[lists->segments.count - 1].rows += s->count;
    else
        PUSH(&lists->segments,
             (Segment){.row = row, .rows = s->count, .slot = s->cached, .keys = keys, .key_base = base});
    if (batch->paged) APPEND(&lists->pages, s->pages[LAYER_CROSS], ceil_div(keys, TILE));
    for (int32_t slot = s->cached; slot < s->cached + s->count; slot++) {
        Span span = image_span(images, slot, tower_slot_rows(c), c->canvas.slots);
        PUSH(&lists->spans, span);
        PUSH(&batch->lists[LIST_SEES_IMAGES], keys && slot >= images->slots.at[0] ? 0 : NONE);
        batch->pairs += (int64_t)(span.hi - span.lo) * config->layers_of_kind[LAYER_CROSS];
    }
}

void batch_add_images(Batch *batch, const Config *config, const Chunk *s) {
    const Config *c = config->vision;
    if (!batch->tower) batch->tower = NEW(Batch, 1);
    int32_t first = (int32_t)batch->tower->positions.count, end = s->first_unit + s->units;
    if (!c->canvas.slots) {
        for (int32_t tile = s->first_unit; tile < end; tile++) add_tile(batch, config, s, tile);
        return;
    }
    for (int32_t image = s->first_unit; image < end; image++) add_canvas(batch->tower, c, s, image);
    if (s->units) place_keys(batch, c, s, first);
    if (s->count) add_cross_spans(batch, config, s, first);
}
