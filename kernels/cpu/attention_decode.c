/* Decode attention: one query behind a paged KV cache. Keys and values are read in the order of memory, four rows at a
 * time, each once for all the heads of its group. With fewer queries than threads, each query's keys are split among
 * the threads instead (flash-decoding). Bound: memory. */
#include "kernels/cpu/attention.h"
#include "kernels/cpu/prefetch.h"

enum { MOST_HEADS = LANES == 16 ? 4 : 2 };

/* The online softmax of every head, over some of the keys. */
typedef struct {
    Tensor scores, sums; /* (H, TILE) and (H, D) */
    float *max, *total;  /* (H) */
} Partial;

static int64_t partial_floats(const Attention *a) { return (int64_t)query_heads(a) * (TILE + a->head_size + 2); }

static Partial partial_in(float *scratch, const Attention *a) {
    int64_t H = query_heads(a), D = a->head_size;
    float *sums = scratch + H * TILE, *max = sums + H * D;
    Tensor scores = tensor_at(scratch, F32, H, TILE);
    return (Partial){.scores = scores, .sums = tensor_at(sums, F32, H, D), .max = max, .total = max + H};
}

/* Brings a head to the scale of a largest score of at least `max`, and returns what to subtract from scores. */
static float raise_max(const Partial *p, int head, float max) {
    if (max > p->max[head]) {
        float shrink = expf(p->max[head] - max);
        row_scale(float_row(p->sums, head), p->sums.cols, shrink);
        p->total[head] *= shrink;
        p->max[head] = max;
    }
    return p->max[head] == -INFINITY ? 0 : p->max[head];
}

static void weigh_keys(const Partial *p, const Attention *a, const QueryTile *tile, Keys keys, int head) {
    float *scores = float_row(p->scores, head);
    if (a->cap) cap_scores(scores, keys.count, a->cap);
    for (int j = 0; a->slopes && j < keys.count; j++)
        scores[j] += a->slopes[head] * (float)(keys.slot + j - tile->slot);
    float shift = raise_max(p, head, row_max(scores, keys.count));
    p->total[head] += row_sum_exp(scores, scores, keys.count, shift);
    for (int j = keys.count; j % 4; j++) scores[j] = 0;
}

/* Four rows of k or v, and the rows to prefetch while they are read. Past the run's end its last row is repeated. */
typedef struct {
    const char *rows[4], *later[4];
    DType type;
} Four;

INLINE Four four_rows(Tensor t, Keys keys, int first, Tensor later, Keys later_keys) {
    Four four = {.type = t.type};
    UNROLL for (int j = 0; j < 4; j++) {
        four.rows[j] = tensor_row(t, keys.row + MIN(first + j, keys.count - 1));
        four.later[j] = tensor_row(later, later_keys.row + MIN(first + j, later_keys.count - 1));
    }
    return four;
}

INLINE void prefetch_four(const Four *four, int64_t column, int64_t D) {
    int64_t size = (int64_t)dtype_size(four->type);
    for (int64_t at = column * size; at < (column + D) * size; at += CACHE_LINE) {
        UNROLL for (int j = 0; j < 4; j++) __builtin_prefetch(four->later[j] + at);
    }
}

/* Some heads of one group, which share each vector of keys or values. Their count should be a constant. */
typedef struct {
    const float *q;
    float *scores, *sums;
    int count;
    int64_t column, size; /* of their key head */
    float scale;
} Heads;

INLINE void score_four(Heads h, const Four *k) {
    Vec sums[MOST_HEADS][4] = {0};
    for (int64_t d = 0, D = h.size; d < D; d += LANES) {
        Vec queries[MOST_HEADS];
        UNROLL for (int64_t i = 0; i < h.count; i++) queries[i] = vec_held(vec_load(h.q + i * D + d, D - d));
        UNROLL for (int j = 0; j < 4; j++) {
            Vec key = vec_read(k->rows[j], k->type, h.column + d, D - d);
            UNROLL for (int i = 0; i < h.count; i++) sums[i][j] += queries[i] * key;
        }
    }
    UNROLL for (int64_t i = 0; i < h.count; i++) {
        *(Quad *)(h.scores + i * TILE) = h.scale * vec_sum_four(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    }
}

INLINE void add_four(Heads h, const Four *v) {
    Vec weights[MOST_HEADS][4];
    UNROLL for (int i = 0; i < h.count; i++) {
        UNROLL for (int j = 0; j < 4; j++) weights[i][j] = vec_all(h.scores[i * TILE + j]);
    }
    for (int64_t d = 0, D = h.size; d < D; d += LANES) {
        Vec values[4];
        UNROLL for (int j = 0; j < 4; j++) values[j] = vec_read(v->rows[j], v->type, h.column + d, D - d);
        UNROLL for (int64_t i = 0; i < h.count; i++) {
            Vec sum = vec_load(h.sums + i * D + d, D - d);
            UNROLL for (int j = 0; j < 4; j++) sum += weights[i][j] * values[j];
            vec_store(h.sums + i * D + d, sum, D - d);
        }
    }
}

/* Every head meets the four keys from `first` on, or their values. */
INLINE void visit_four(const Partial *p, const Attention *a, const float *q, const Four *four, int first, bool scores) {
    const int64_t D = a->head_size, group = group_size(a), width = a->k.cols;
    Heads h = {.q = q, .scores = float_row(p->scores, 0) + first, .sums = p->sums.data, .size = D, .scale = a->scale};
    for (; h.column < width; h.column += D) {
        prefetch_four(four, h.column, D);
        int64_t left = group;
        UNROLL for (h.count = MOST_HEADS; h.count > 0; h.count--) {
            for (; left >= h.count; left -= h.count) {
                if (scores) score_four(h, four);
                if (!scores) add_four(h, four);
                h.q += h.count * D;
                h.sums += h.count * D;
                h.scores += (int64_t)h.count * TILE;
            }
        }
    }
}

/* The page's values are prefetched while its keys are read, and the next page's keys while the values are. */
INLINE void attend_page_in(const Partial *p, const Attention *a, const QueryTile *tile, Keys keys, Keys next,
                           DType type) {
    Tensor all_k = a->k, all_v = a->v;
    all_k.type = all_v.type = type; /* a constant */
    const float *q = float_row(a->q, tile->row);
    for (int j = 0; j < keys.count; j += 4) {
        Four k = four_rows(all_k, keys, j, all_v, keys);
        visit_four(p, a, q, &k, j, true);
    }
    for (int head = 0; head < p->sums.rows; head++) weigh_keys(p, a, tile, keys, head);
    for (int j = 0; j < keys.count; j += 4) {
        Four v = four_rows(all_v, keys, j, all_k, next);
        visit_four(p, a, q, &v, j, false);
    }
}

static void attend_page(const Partial *p, const Attention *a, const QueryTile *tile, Keys keys, Keys next) {
    if (a->k.type == F32)
        attend_page_in(p, a, tile, keys, next, F32);
    else if (a->k.type == F16)
        attend_page_in(p, a, tile, keys, next, F16);
    else
        attend_page_in(p, a, tile, keys, next, BF16);
}

/* Over this worker's share of the keys. Worker 0 also takes the sinks. */
static void attend_share(const Attention *a, const QueryTile *tile, Worker w) {
    Partial p = partial_in(w.scratch, a);
    memset(p.sums.data, 0, tensor_bytes(p.sums));
    for (int head = 0; head < p.sums.rows; head++) {
        p.max[head] = w.index == 0 ? sink_of(a, head) : -INFINITY;
        p.total[head] = w.index == 0 && a->sinks ? 1 : 0;
    }
    Range share = share_of_numbers(w, tile->hi - tile->lo);
    int32_t end = tile->lo + (int32_t)share.end;
    for (int32_t slot = tile->lo + (int32_t)share.begin; slot < end; slot = next_tile(slot))
        attend_page(&p, a, tile, keys_from(a, tile, slot, end), keys_from(a, tile, MIN(next_tile(slot), end - 1), end));
}

/* Adds the other workers' partials for one head to worker 0's, and stores the result. */
static void finish_head(const Attention *a, const QueryTile *tile, int head, Worker w) {
    Partial p = partial_in(scratch_of(w, 0), a);
    float *sums = float_row(p.sums, head), *out = head_of(a, a->out, head, tile->row, 1).data;
    for (int index = 1; index < w.count; index++) {
        Partial other = partial_in(scratch_of(w, index), a);
        float weight = expf(other.max[head] - raise_max(&p, head, other.max[head]));
        p.total[head] += weight * other.total[head];
        for (int d = 0; d < a->head_size; d++) sums[d] += weight * float_row(other.sums, head)[d];
    }
    float factor = softmax_finish(a, head, tile->row, p.max[head], p.total[head]);
    for (int d = 0; d < a->head_size; d++) out[d] = factor * sums[d];
}

typedef struct {
    const Attention *attention;
    const QueryTile *tile;
} Query;

static void share_keys_task(const void *job, Worker w) {
    const Query *q = job;
    attend_share(q->attention, q->tile, w);
}

static void finish_heads_task(const void *job, Worker w) {
    const Query *q = job;
    Range heads = share_of_rows(w, query_heads(q->attention));
    for (int64_t head = heads.begin; head < heads.end; head++) finish_head(q->attention, q->tile, (int)head, w);
}

static void whole_queries_task(const void *job, Worker w) {
    const Attention *a = job;
    Worker alone = {.count = 1, .scratch = w.scratch};
    for (int64_t t; (t = next_item(w)) < a->plan.single_count;) {
        Query query = {a, &a->plan.query_tiles[t]};
        share_keys_task(&query, alone);
        finish_heads_task(&query, alone);
    }
}

int attention_decode(Backend *backend, const Attention *a) {
    int count = a->plan.single_count;
    if (count == 0 || a->dropout.rate > 0 || partial_floats(a) > SCRATCH_FLOATS) return 0;
    if (count >= backend->device.processors) {
        run_task(backend, whole_queries_task, a, attention_work(a));
        return count;
    }
    for (Query query = {a, a->plan.query_tiles}; query.tile < a->plan.query_tiles + count; query.tile++) {
        run_task(backend, share_keys_task, &query, attention_work(a));
        run_task(backend, finish_heads_task, &query, attention_work(a));
    }
    return count;
}
