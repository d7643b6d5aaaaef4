/* Which lists an attention call needs on a device: the tiles that every back end follows, and any of its own. */
#include "base/memory.h"
#include "kernels/kernels.h"

static bool goes_to_hopper(const Backend *backend, const AttentionRequest *r) {
    return !r->portable && hopper_serves(backend, r->type, r->head_size);
}

/* Hopper's backward pass sums dq with atomics, so a deterministic run takes the portable one. */
static AttentionRequest for_hopper(const Backend *backend, AttentionRequest request) {
    request.forward_only |= backend->deterministic;
    return request;
}

static const void *place(const AttentionRequest *r, const void *list, int64_t count, size_t size) {
    return count ? r->place(r->context, list, count * size) : NULL;
}

TilePlan attention_plan(const Backend *backend, const AttentionRequest *r, const Segment *segments, int count,
                        const Span *spans) {
    int64_t rows = 0, keys = 0;
    for (const Segment *segment = segments; segment < segments + count; segment++) {
        rows = MAX(rows, segment->row + segment->rows);
        keys += segment->keys;
    }
    QueryTile *query_tiles = NEW(QueryTile, tiles_at_most(rows, count));
    KeyTile *key_tiles = r->paged ? NULL : NEW(KeyTile, tiles_at_most(keys, count));
    TilePlan plan = tiles_plan(query_tiles, key_tiles, segments, count, spans);
    plan.spans = place(r, spans, rows, sizeof *spans);
    plan.query_tiles = place(r, query_tiles, plan.query_tile_count, sizeof *query_tiles);
    plan.key_tiles = place(r, key_tiles, plan.key_tile_count, sizeof *key_tiles);
    free(query_tiles);
    free(key_tiles);
    AttentionRequest hopper = for_hopper(backend, *r);
    if (r->same_shape) plan.longest = (int32_t)rows;
    if (goes_to_hopper(backend, r) && !r->same_shape)
        plan.hopper = hopper_plan(&hopper, backend->device.processors, segments, count, spans);
    return plan;
}

size_t attention_plan_bytes(const Backend *backend, const AttentionRequest *r, int64_t rows, int64_t keys,
                            int64_t segments) {
    size_t bytes = list_bytes(rows, sizeof(Span)) + list_bytes(tiles_at_most(rows, segments), sizeof(QueryTile));
    if (!r->paged) bytes += list_bytes(tiles_at_most(keys, segments), sizeof(KeyTile));
    AttentionRequest hopper = for_hopper(backend, *r);
    if (goes_to_hopper(backend, r)) bytes += hopper_plan_bytes_at_most(&hopper, rows, keys, segments);
    return bytes;
}

int64_t attention_scratch(const Backend *backend, const AttentionRequest *r, int64_t rows, int64_t segments) {
    if (!goes_to_hopper(backend, r) || for_hopper(backend, *r).forward_only) return 0;
    return hopper_scratch_at_most(rows, segments, r->heads, r->head_size);
}
