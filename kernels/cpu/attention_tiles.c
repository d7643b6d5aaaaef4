/* The steps that attention's forward and backward passes have in common. */
#include "kernels/cpu/attention.h"

void queries_load(Queries *q, const Attention *a, TileKernel *multiply, const QueryTile *tile, int head) {
    q->attention = a;
    q->multiply = multiply;
    q->tile = tile;
    q->head = head;
    q->key_head = head / group_size(a);
    q->width = (int)round_up(tile->rows, LANES);
    for (int i = 0; i < q->width; i++) {
        Span span = i < tile->rows ? a->plan.spans[tile->row + i] : (Span){0};
        q->lo[i] = span.lo;
        q->hi[i] = span.hi;
        q->dropout_keys[i] = i < tile->rows && a->dropout.rate > 0 ? dropout_key(a->dropout, tile->row + i, head) : 0;
    }
    transpose_tile(by_query(q, q->transposed, a->head_size), head_of(a, a->q, head, tile->row, tile->rows), a->scale,
                   false);
}

static void add_alibi(const Queries *q, Tensor scores, Keys keys, float slope) {
    for (int j = 0; j < keys.count; j++) {
        for (int lane = 0; lane < q->width; lane += LANES) {
            IntVec distance = keys.slot + j - q->tile->slot - lane - vec_lanes();
            vec_add_to(float_row(scores, j) + lane, slope * vec_of_ints(distance), LANES);
        }
    }
}

static void hide_outside_spans(const Queries *q, Tensor scores, Keys keys) {
    for (int lane = 0; lane < q->width; lane += LANES) {
        IntVec lo = (IntVec)vec_load(q->lo + lane, LANES), hi = (IntVec)vec_load(q->hi + lane, LANES);
        for (int j = 0, slot = keys.slot; j < keys.count; j++, slot++) {
            float *at = float_row(scores, j) + lane;
            vec_store(at, vec_select((lo <= slot) & (slot < hi), vec_load(at, LANES), vec_all(-INFINITY)), LANES);
        }
    }
}

void queries_score(const Queries *q, float *scores, Keys keys, Tensor k, Tensor ahead) {
    const Attention *a = q->attention;
    Tensor tile = by_query(q, scores, keys.count);
    q->multiply(tile, k, false, by_query(q, q->transposed, a->head_size), false, ahead);
    if (a->cap) cap_scores(scores, tile.rows * tile.cols, a->cap);
    if (a->slopes) add_alibi(q, tile, keys, a->slopes[q->head]);
    if (keys.slot < q->tile->full_lo || keys.slot + keys.count > q->tile->full_hi) hide_outside_spans(q, tile, keys);
}
