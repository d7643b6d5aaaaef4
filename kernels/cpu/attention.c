/* FlashAttention, forward. One head of a query tile keeps an online softmax over the key tiles that it sees. A few
 * neighbouring tiles go through their keys side by side, so that a long sequence's come from memory once for them all.
 * Bound: arithmetic. */
#include "kernels/cpu/attention.h"

enum { MOST_NEIGHBOURS = 4, ITEMS_FOR_A_WORKER = 8 };

typedef struct {
    Attention attention;
    TileKernel *multiply;
} Job;

typedef struct {
    Queries queries;
    float sums[MAX_HEAD_SIZE * TILE]; /* (D, width): the weighted sums of values */
    float max[TILE], total[TILE];
    int32_t slot; /* the first key that it has not seen */
} Forward;

typedef struct {
    Forward tiles[MOST_NEIGHBOURS];
    float scores[TILE * TILE];           /* (keys, width) */
    float widened[TILE * MAX_HEAD_SIZE]; /* keys or values, from a 16-bit cache */
} Neighbours;

_Static_assert(sizeof(Neighbours) <= SCRATCH_FLOATS * sizeof(float), "a task must fit in the scratch");

static void scale_sums(Forward *f, int lane, Vec factor) {
    Tensor sums = by_query(&f->queries, f->sums + lane, f->queries.attention->head_size);
    for (int d = 0; d < sums.rows; d++)
        vec_store(float_row(sums, d), factor * vec_load(float_row(sums, d), LANES), LANES);
}

/* Turns the scores of the queries from `lane` on into weights, and brings what is summed so far to the same scale. */
static void weigh_keys(Forward *f, float *all_scores, Keys keys, int lane) {
    const Queries *q = &f->queries;
    Tensor scores = by_query(q, all_scores + lane, keys.count);
    Vec old_max = vec_load(f->max + lane, LANES), max = old_max, total = {0};
    for (int j = 0; j < keys.count; j++) max = vec_max(vec_load(float_row(scores, j), LANES), max);
    Vec shift = softmax_shift(max), shrink = vec_exp(old_max - shift);
    bool drops = q->attention->dropout.rate > 0;
    for (int j = 0; j < keys.count; j++) {
        Vec weight = vec_exp(vec_load(float_row(scores, j), LANES) - shift);
        total += weight;
        vec_store(float_row(scores, j), drops ? weight * queries_dropout(q, lane, keys.slot + j) : weight, LANES);
    }
    vec_store(f->max + lane, max, LANES);
    vec_store(f->total + lane, shrink * vec_load(f->total + lane, LANES) + total, LANES);
    if (vec_any(max != old_max)) scale_sums(f, lane, shrink);
}

static void start_tile(Forward *f, const Job *job, const QueryTile *tile, int head) {
    const Attention *a = &job->attention;
    const Queries *q = &f->queries;
    queries_load(&f->queries, a, job->multiply, tile, head);
    f->slot = tile->lo;
    memset(f->sums, 0, tensor_bytes(by_query(q, f->sums, a->head_size)));
    for (int i = 0; i < q->width; i++) {
        f->max[i] = sink_of(a, head);
        f->total[i] = a->sinks ? 1 : 0;
    }
}

static void finish_tile(Forward *f) {
    const Queries *q = &f->queries;
    const Attention *a = q->attention;
    float factors[TILE] = {0};
    for (int i = 0; i < q->tile->rows; i++)
        factors[i] = softmax_finish(a, q->head, q->tile->row + i, f->max[i], f->total[i]);
    for (int lane = 0; lane < q->width; lane += LANES) scale_sums(f, lane, vec_load(factors + lane, LANES));
    transpose_tile(head_of(a, a->out, q->head, q->tile->row, q->tile->rows), by_query(q, f->sums, a->head_size), 1,
                   false);
}

/* The exact kernel takes only F32. */
static Tensor as_operand(Neighbours *n, const Queries *q, Tensor t) {
    if (t.type == F32 || q->multiply != tile_matmul) return t;
    Tensor wide = tensor_at(n->widened, F32, t.rows, t.cols);
    for (int64_t row = 0; row < t.rows; row++)
        convert_run(float_row(wide, row), F32, tensor_row(t, row), t.type, t.cols);
    return wide;
}

/* The tile that leads prefetches the values while it reads the keys, and the next keys while it reads the values. */
static void attend_keys(Neighbours *n, Forward *f, bool leads) {
    float *scores = n->scores;
    const Queries *q = &f->queries;
    const Attention *a = q->attention;
    Keys keys = keys_from(a, q->tile, f->slot, q->tile->hi);
    f->slot = next_tile(f->slot);
    Keys next = leads && f->slot < q->tile->hi ? keys_from(a, q->tile, f->slot, q->tile->hi) : (Keys){0};
    Tensor v = head_of(a, a->v, q->key_head, keys.row, keys.count);
    queries_score(q, scores, keys, as_operand(n, q, head_of(a, a->k, q->key_head, keys.row, keys.count)),
                  leads ? v : (Tensor){0});
    for (int lane = 0; lane < q->width; lane += LANES) weigh_keys(f, scores, keys, lane);
    q->multiply(by_query(q, f->sums, a->head_size), as_operand(n, q, v), true, by_query(q, scores, keys.count), true,
                head_of(a, a->k, q->key_head, next.row, next.count));
}

/* For `count` tiles, from `last` backwards. */
static void attend_tiles(Neighbours *n, const Job *job, const QueryTile *last, int count, int head) {
    for (int i = 0; i < count; i++) start_tile(&n->tiles[i], job, last - i, head);
    for (int busy = count; busy;) {
        busy = 0;
        for (Forward *f = n->tiles; f < n->tiles + count; f++)
            if (f->slot < f->queries.tile->hi) attend_keys(n, f, !busy++);
    }
    for (int i = 0; i < count; i++) finish_tile(&n->tiles[i]);
}

/* A head's tiles follow one another, so that its keys stay in the cache. The last go first, as they see the most. */
static void forward_task(const void *opaque, Worker w) {
    const Job *job = opaque;
    const Attention *a = &job->attention;
    int64_t tiles = a->plan.query_tile_count, heads = query_heads(a);
    int64_t together = MAX(1, MIN(MOST_NEIGHBOURS, tiles * heads / ITEMS_FOR_A_WORKER / w.count));
    for (int64_t runs = ceil_div(tiles, together), i; (i = next_item(w)) < runs * heads;) {
        int64_t end = tiles - i % runs * together;
        attend_tiles((Neighbours *)w.scratch, job, &a->plan.query_tiles[end - 1], (int)MIN(together, end),
                     (int)(i / runs));
    }
}

void cpu_attention(Backend *backend, const Attention *a) {
    REQUIRE(a->head_size <= MAX_HEAD_SIZE);
    Job rest = {*a, tile_kernel_of(backend)};
    int decoded = attention_decode(backend, a);
    if (decoded == a->plan.query_tile_count) return;
    rest.attention.plan.query_tiles += decoded;
    rest.attention.plan.query_tile_count -= decoded;
    run_task(backend, forward_task, &rest, attention_work(a));
}
