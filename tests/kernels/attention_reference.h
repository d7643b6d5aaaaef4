/* Attention and its gradients as kernels.h defines them, one pair at a time and in double precision. */
#pragma once

#include "tests/support/targets.h"

#include <math.h>

/* A call's inputs on the host. No tensor has a stride, and no cache is paged. */
typedef struct {
    int heads, kv_heads, head_size;
    int rows, key_rows, segment_count;
    Segment *segments;
    Span *spans;
    float *q, *k, *v, *dout, *slopes, *sinks;
    float scale, cap;
    Dropout dropout;
} Problem;

typedef struct {
    double *out, *lse, *dq, *dk, *dv, *dsinks;
    double *dsinks_squares; /* one number: the sum of the squares of every row's term in dsinks */
} Reference;

/* One head of one row. */
typedef struct {
    const Problem *problem;
    const Segment *segment;
    int row, head;
} Query;

static inline int width(const Problem *p) { return p->heads * p->head_size; }
static inline int kv_width(const Problem *p) { return p->kv_heads * p->head_size; }

static inline int64_t query_at(Query x) { return ((int64_t)x.row * x.problem->heads + x.head) * x.problem->head_size; }
static inline int64_t key_at(Query x, int slot) {
    const Problem *p = x.problem;
    return ((int64_t)(x.segment->key_base + slot) * p->kv_heads + x.head / (p->heads / p->kv_heads)) * p->head_size;
}

static inline double dot(const float *x, const float *y, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++) sum += (double)x[i] * y[i];
    return sum;
}

static inline void add_scaled(double *to, double factor, const float *x, int count) {
    for (int i = 0; i < count; i++) to[i] += factor * x[i];
}

static inline double score(Query x, int slot) {
    const Problem *p = x.problem;
    int distance = slot - (x.segment->slot + x.row - x.segment->row);
    double product = p->scale * dot(p->q + query_at(x), p->k + key_at(x, slot), p->head_size);
    return (p->cap ? p->cap * tanh(product / p->cap) : product) +
           (p->slopes ? (double)p->slopes[x.head] * distance : 0);
}

static inline double dropout_factor(Query x, int slot) {
    Dropout d = x.problem->dropout;
    if (d.rate == 0) return 1;
    return dropout_keeps(dropout_key(d, x.row, x.head), slot, dropout_threshold(d)) / (1.0 - d.rate);
}

/* Fills weights[slot] over the span, and gives the log of their denominator. */
static inline double softmax(double *weights, Query x) {
    Span span = x.problem->spans[x.row];
    double sink = x.problem->sinks ? x.problem->sinks[x.head] : -INFINITY, top = sink;
    for (int j = span.lo; j < span.hi; j++) top = fmax(top, weights[j] = score(x, j));
    if (isinf(top)) return INFINITY;
    double sum = exp(sink - top);
    for (int j = span.lo; j < span.hi; j++) sum += weights[j] = exp(weights[j] - top);
    for (int j = span.lo; j < span.hi; j++) weights[j] /= sum;
    return top + log(sum);
}

static inline void solve_query(const Reference *r, double *weights, Query x) {
    const Problem *p = x.problem;
    const float *dout = p->dout + query_at(x);
    int D = p->head_size;
    Span span = p->spans[x.row];
    double *out = r->out + query_at(x), lse = softmax(weights, x), delta = 0;
    r->lse[x.head * p->rows + x.row] = lse;
    for (int j = span.lo; j < span.hi; j++) add_scaled(out, weights[j] * dropout_factor(x, j), p->v + key_at(x, j), D);

    for (int i = 0; i < D; i++) delta += out[i] * dout[i];
    double dsink = p->sinks ? -exp(p->sinks[x.head] - lse) * delta : 0;
    r->dsinks[x.head] += dsink;
    *r->dsinks_squares += dsink * dsink;
    for (int j = span.lo; j < span.hi; j++) {
        double kept = dropout_factor(x, j), dscore = weights[j] * (kept * dot(dout, p->v + key_at(x, j), D) - delta);
        if (p->cap) dscore *= 1 - pow(score(x, j) / p->cap, 2);
        add_scaled(r->dq + query_at(x), p->scale * dscore, p->k + key_at(x, j), D);
        add_scaled(r->dk + key_at(x, j), p->scale * dscore, p->q + query_at(x), D);
        add_scaled(r->dv + key_at(x, j), weights[j] * kept, dout, D);
    }
}

static inline double *doubles(int rows, int cols) { return host_scratch((size_t)rows * cols, sizeof(double)); }

static inline Reference solve(const Problem *p) {
    Reference r = {.out = doubles(p->rows, width(p)),
                   .lse = doubles(p->heads, p->rows),
                   .dq = doubles(p->rows, width(p)),
                   .dk = doubles(p->key_rows, kv_width(p)),
                   .dv = doubles(p->key_rows, kv_width(p)),
                   .dsinks = doubles(1, p->heads),
                   .dsinks_squares = doubles(1, 1)};
    double *weights = doubles(1, p->key_rows);
    for (const Segment *s = p->segments; s < p->segments + p->segment_count; s++)
        for (int row = s->row; row < s->row + s->rows; row++)
            for (int head = 0; head < p->heads; head++) solve_query(&r, weights, (Query){p, s, row, head});
    return r;
}
