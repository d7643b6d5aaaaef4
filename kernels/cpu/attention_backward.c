/* FlashAttention, backward. Each pair of a query tile and a key tile is visited once, for five matmuls.
 *
 * A visit adds to dq at its queries and to dk and dv at its keys, and no two threads may add to the same place. So a
 * sequence's tiles are dealt into classes by their number modulo R, and there are R rounds: in round r, a task takes
 * one key head, the query tiles of one class c, and the key tiles of class c + r. That leaves the order of every sum
 * fixed, and gives even one long sequence with few key heads enough tasks. Bound: arithmetic. */
#include "kernels/cpu/attention.h"

enum { MOST_ROUNDS = 16 };

typedef struct {
    int index, count;
} Round;

typedef struct {
    const Attention *attention;
    const AttentionGrads *grads;
    TileKernel *multiply;
    Round round;
} Job;

typedef struct {
    Queries queries;
    float weights[TILE * TILE], dscores[TILE * TILE];           /* (keys, width) */
    float dout[MAX_HEAD_SIZE * TILE], dq[MAX_HEAD_SIZE * TILE]; /* (D, width) */
} Backward;

_Static_assert(sizeof(Backward) <= SCRATCH_FLOATS * sizeof(float), "a task must fit in the scratch");

/* ---- Before the rounds ---- */

static void clear_share(Worker w, Tensor t) {
    Range rows = share_of_rows(w, t.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) memset(float_row(t, row), 0, t.cols * sizeof(float));
}

/* delta = dout . out, which is also the sum over the keys of p * dp. */
static void find_deltas(const Attention *a, const AttentionGrads *g, Range rows) {
    for (int64_t row = rows.begin, D = a->head_size; row < rows.end; row++) {
        for (int head = 0; head < query_heads(a); head++) {
            const float *out = float_row(a->out, row) + head * D, *dout = float_row(g->dout, row) + head * D;
            Vec sum = {0};
            for (int64_t i = 0; i < D; i += LANES) sum += vec_load(out + i, D - i) * vec_load(dout + i, D - i);
            g->delta[head * a->q.rows + row] = vec_sum(sum);
        }
    }
}

static void sink_gradients_task(const void *job, Worker w) {
    const Attention *a = ((const Job *)job)->attention;
    const AttentionGrads *g = ((const Job *)job)->grads;
    Range heads = share_of_rows(w, query_heads(a));
    for (int64_t head = heads.begin, N = a->q.rows; head < heads.end; head++) {
        const float *lse = a->lse + head * N, *delta = g->delta + head * N;
        Vec sum = {0};
        for (int64_t i = 0; i < N; i += LANES)
            sum += vec_exp(a->sinks[head] - vec_pad(vec_load(lse + i, N - i), N - i, INFINITY)) *
                   vec_load(delta + i, N - i);
        g->dsinks[head] -= vec_sum(sum);
    }
}

static void prepare_task(const void *opaque, Worker w) {
    const Job *job = opaque;
    clear_share(w, job->grads->dq);
    clear_share(w, job->grads->dk);
    clear_share(w, job->grads->dv);
    find_deltas(job->attention, job->grads, share_of_rows(w, job->attention->q.rows));
}

/* ---- One pair of tiles ---- */

/* For the queries from `lane` on, turns the scores into the weights that the values had, and the weights' gradients
 * into the scores', times the scale and the slope of any cap. */
static void through_softmax(Backward *b, const AttentionGrads *g, Keys keys, int lane) {
    const Queries *q = &b->queries;
    const Attention *a = q->attention;
    int64_t first = q->head * a->q.rows + q->tile->row + lane, left = q->tile->rows - lane;
    Vec lse = vec_pad(vec_load(a->lse + first, left), left, INFINITY), delta = vec_load(g->delta + first, left);
    float scale = a->scale, over_cap = a->cap ? 1 / a->cap : 0;
    bool drops = a->dropout.rate > 0;
    for (int j = 0, at = lane, width = q->width; j < keys.count; j++, at += width) {
        Vec score = vec_load(b->weights + at, LANES), p = vec_exp(score - lse), t = score * over_cap;
        Vec slope = over_cap ? scale * vec_keep(score != -INFINITY, 1 - t * t) : vec_all(scale);
        Vec weight = drops ? p * queries_dropout(q, lane, keys.slot + j) : p;
        vec_store(b->weights + at, weight, LANES);
        vec_store(b->dscores + at, slope * (weight * vec_load(b->dscores + at, LANES) - p * delta), LANES);
    }
}

static void visit_keys(Backward *b, const AttentionGrads *g, Keys keys) {
    const Queries *q = &b->queries;
    const Attention *a = q->attention;
    Tensor weights = by_query(q, b->weights, keys.count), dscores = by_query(q, b->dscores, keys.count);
    Tensor k = head_of(a, a->k, q->key_head, keys.row, keys.count),
           dk = head_of(a, g->dk, q->key_head, keys.row, keys.count);
    Tensor v = head_of(a, a->v, q->key_head, keys.row, keys.count),
           dv = head_of(a, g->dv, q->key_head, keys.row, keys.count);
    queries_score(q, b->weights, keys, k, v);
    q->multiply(dscores, v, false, by_query(q, b->dout, a->head_size), false, (Tensor){0});
    for (int lane = 0; lane < q->width; lane += LANES) through_softmax(b, g, keys, lane);
    q->multiply(by_query(q, b->dq, a->head_size), k, true, dscores, true, (Tensor){0});
    q->multiply(dk, dscores, false, head_of(a, a->q, q->head, q->tile->row, q->tile->rows), true, (Tensor){0});
    q->multiply(dv, weights, false, head_of(a, g->dout, q->head, q->tile->row, q->tile->rows), true, (Tensor){0});
}

/* ---- Rounds ---- */

/* The first slot that the tile sees among this round's key tiles; at or past its hi if there is none. */
static int32_t first_slot(const QueryTile *tile, Round round) {
    int32_t slot = tile->lo;
    while (slot / TILE % round.count != (tile->slot / TILE + round.index) % round.count) slot = next_tile(slot);
    return slot;
}

static void visit_queries(Backward *b, const Job *job, const QueryTile *tile, int head) {
    const Attention *a = job->attention;
    const AttentionGrads *g = job->grads;
    int32_t slot = first_slot(tile, job->round);
    if (slot >= tile->hi) return;
    queries_load(&b->queries, a, job->multiply, tile, head);
    Tensor dout = by_query(&b->queries, b->dout, a->head_size), dq = by_query(&b->queries, b->dq, a->head_size);
    transpose_tile(dout, head_of(a, g->dout, head, tile->row, tile->rows), 1, false);
    memset(dq.data, 0, tensor_bytes(dq));
    for (; slot < tile->hi; slot = (slot / TILE + job->round.count) * TILE)
        visit_keys(b, g, keys_from(a, tile, slot, tile->hi));
    transpose_tile(head_of(a, g->dq, head, tile->row, tile->rows), dq, 1, true);
}

/* Whether tile t continues the class of the tile that is `step` before it. */
static bool follows(const TilePlan *plan, int t, int step) {
    return t >= step && t < plan->query_tile_count &&
           plan->query_tiles[t].key_base == plan->query_tiles[t - step].key_base;
}

static void visit_class(Backward *b, const Job *job, int t, int key_head) {
    const TilePlan *plan = &job->attention->plan;
    int group = group_size(job->attention);
    do {
        for (int head = key_head * group; head < (key_head + 1) * group; head++)
            visit_queries(b, job, &plan->query_tiles[t], head);
        t += job->round.count;
    } while (follows(plan, t, job->round.count));
}

static void round_task(const void *opaque, Worker w) {
    const Job *job = opaque;
    const TilePlan *plan = &job->attention->plan;
    for (int64_t tiles = plan->query_tile_count, i; (i = next_item(w)) < tiles * key_heads(job->attention);) {
        int t = (int)(i % tiles);
        if (!follows(plan, t, job->round.count)) visit_class((Backward *)w.scratch, job, t, (int)(i / tiles));
    }
}

/* The count of threads sets the order of the sums, which must not depend on the rest of the batch. */
void cpu_attention_backward(Backend *backend, const AttentionGrads *g, const Attention *a) {
    REQUIRE(a->head_size <= MAX_HEAD_SIZE && !a->plan.pages);
    int rounds = (int)MIN(MOST_ROUNDS, ceil_div(2 * (int64_t)backend->device.processors, key_heads(a)));
    Job job = {.attention = a, .grads = g, .multiply = tile_kernel_of(backend), .round = {0, rounds}};
    run_task(backend, prepare_task, &job, a->q.rows * a->q.cols);
    if (g->dsinks && a->sinks) run_task(backend, sink_gradients_task, &job, a->q.rows * query_heads(a));
    for (; job.round.index < job.round.count; job.round.index++) run_task(backend, round_task, &job, attention_work(a));
}
