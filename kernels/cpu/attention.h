/* What the attention kernels share.
 *
 * A tile of scores is held transposed, a row for each key and a lane for each query. A softmax then needs no sum across
 * lanes, only the queries have to be transposed, and k and v are read where they lie, for exactly the keys in view. */
#pragma once

#include "kernels/cpu/functions.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/ops.h"

static inline int query_heads(const Attention *a) { return (int)(a->q.cols / a->head_size); }
static inline int key_heads(const Attention *a) { return (int)(a->k.cols / a->head_size); }
static inline int group_size(const Attention *a) { return query_heads(a) / key_heads(a); }
static inline int64_t attention_work(const Attention *a) { return a->q.rows * a->q.cols * (a->plan.longest + 8) / 4; }

/* One head's columns in some rows. */
static inline Tensor head_of(const Attention *a, Tensor t, int head, int64_t row, int64_t rows) {
    return tensor_cols(tensor_rows(t, row, rows), (int64_t)head * a->head_size, a->head_size);
}

/* A run of keys within one tile. */
typedef struct {
    int32_t slot, count;
    int64_t row; /* of k and v */
} Keys;

static inline int32_t next_tile(int32_t slot) { return (slot / TILE + 1) * TILE; }

/* The slots from `slot` to the end of its tile, or to `end` if that comes first. */
static inline Keys keys_from(const Attention *a, const QueryTile *tile, int32_t slot, int32_t end) {
    const int32_t *pages = a->plan.pages;
    int64_t row = pages ? (int64_t)pages[tile->key_base + slot / TILE] * TILE + slot % TILE : tile->key_base + slot;
    return (Keys){slot, MIN(end, next_tile(slot)) - slot, row};
}

static inline TileKernel *tile_kernel_of(const Backend *cpu) {
    TileKernel *rounded = cpu_level(cpu)->bf16_tile_matmul;
    return rounded && ((const Cpu *)cpu)->bf16_attention ? rounded : tile_matmul;
}

/* One head's queries in one tile. The lanes past the last query hold zeros and have empty spans. */
typedef struct {
    const Attention *attention;
    TileKernel *multiply;
    const QueryTile *tile;
    int head, key_head;
    int width; /* the tile's rows, rounded up to whole vectors */
    _Alignas(64) int32_t lo[TILE], hi[TILE];
    uint32_t dropout_keys[TILE];
    float transposed[MAX_HEAD_SIZE * TILE]; /* (D, width), times the scale */
} Queries;

/* A matrix with a lane for each query. */
static inline Tensor by_query(const Queries *q, const float *data, int64_t rows) {
    return tensor_at(data, F32, rows, q->width);
}

void queries_load(Queries *q, const Attention *a, TileKernel *multiply, const QueryTile *tile, int head)
    PER_WIDTH(queries_load);
/* scores (keys, width), with -inf outside each query's span. k is their rows; it and `ahead` are for `multiply`. */
void queries_score(const Queries *q, float *scores, Keys keys, Tensor k, Tensor ahead) PER_WIDTH(queries_score);

/* For `count` scores that lie together. */
INLINE void cap_scores(float *scores, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(scores + i, cap * vec_tanh(vec_load(scores + i, count - i) * (1 / cap)), count - i);
}

/* Dropout's factors for one key and the queries from `lane` on. */
INLINE Vec queries_dropout(const Queries *q, int lane, int32_t slot) {
    BitVec keys = (BitVec)vec_load(q->dropout_keys + lane, LANES);
    return vec_dropout(q->attention->dropout, keys, (BitVec){0} + (uint32_t)slot);
}

/* An online softmax holds the largest score so far and the sum of exp(score - largest). It starts from the sink. */
static inline float sink_of(const Attention *a, int head) { return a->sinks ? a->sinks[head] : -INFINITY; }
/* What to subtract from the scores: the largest, unless there is none yet. */
INLINE Vec softmax_shift(Vec max) { return vec_keep(max != -INFINITY, max); }
/* Stores the row's lse, if that is wanted, and returns what its weighted sum of values must be multiplied by. */
static inline float softmax_finish(const Attention *a, int head, int64_t row, float max, float total) {
    if (a->lse) a->lse[head * a->q.rows + row] = total == 0 ? INFINITY : max + logf(total);
    return total == 0 ? 0 : 1 / total;
}

/* Computes the plan's leading one-row tiles if it can, and returns how many it took. */
int attention_decode(Backend *backend, const Attention *a) PER_WIDTH(attention_decode);
