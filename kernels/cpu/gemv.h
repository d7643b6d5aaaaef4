/* GEMV, batched: the matmul of a few rows with a layer's weights, for decoding. Nothing is packed.
 * Layout: the micro-kernel sums ROWS rows of a by STREAMS rows of b in registers, with the lanes along K.
 * Bound:  memory up to a handful of rows, then arithmetic.
 * `type` and `pairs` should be constants. With `pairs`, each F32 of both operands is really two BF16 numbers. */
#pragma once

#include "kernels/cpu/integers.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/weights.h"

enum { ROWS = LANES == 16 ? 4 : 3, STREAMS = 4, PREFETCH_BYTES = 1024 };

typedef struct {
    Tensor out, a, b;
    float alpha;
    bool add;
    int64_t spacing; /* between the rows of b that go together, so that each is part of one long run through memory */
    int64_t lead;    /* bytes by which the prefetch starts ahead */
    int64_t pace;    /* bytes that the prefetch moves on in a step: over all blocks of a, it covers one row of b */
} Gemv;

typedef struct {
    const char *rows[STREAMS];
    int64_t ahead; /* where to prefetch, from each row's start */
} Streams;

/* Of a row of a, with LANES neighbouring rows of each stream. */
typedef union {
    Quad quads[LANES];
    Vec vectors[STREAMS];
} Totals;

/* Elements of a row in one step. */
INLINE int64_t step_of(DType type) { return type == Q8 ? Q8_GROUP : type == MXFP4 ? MXFP4_GROUP : LANES; }
INLINE int64_t step_bytes(DType type) {
    if (type == NF4) return LANES / 2 + 1;
    return type == Q8 ? Q8_GROUP + 2 : type == MXFP4 ? MXFP4_GROUP / 2 + 1 : LANES * (int64_t)dtype_size(type);
}

INLINE void dot_step(Vec sums[ROWS][STREAMS], Tensor a, const Streams *b, int64_t k, int64_t left, DType type,
                     bool pairs) {
    Vec scales[STREAMS];
    UNROLL for (int j = 0; j < STREAMS; j++) {
        __builtin_prefetch(b->rows[j] + b->ahead);
        scales[j] = vec_weights_scale(b->rows[j], type, a.cols, k);
    }
    UNROLL for (int64_t part = 0; part < step_of(type); part += LANES) {
        if (part >= left) break;
        Vec x[ROWS];
        UNROLL for (int i = 0; i < a.rows; i++) x[i] = vec_held(vec_load(float_row(a, i) + k + part, left - part));
        UNROLL for (int j = 0; j < STREAMS; j++) {
            Vec weights = vec_held(vec_weights(b->rows[j], type, scales[j], k + part, left - part));
            UNROLL for (int i = 0; i < a.rows; i++) sums[i][j] = vec_add_products(sums[i][j], x[i], weights, pairs);
        }
    }
}

INLINE void micro_kernel(const Gemv *g, Streams *b, int64_t row, int rows, Totals *totals, int place, DType type,
                         bool pairs) {
    Tensor a = tensor_rows(g->a, row, rows);
    Vec sums[ROWS][STREAMS];
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < STREAMS; j++) sums[i][j] = (Vec){0};
    int64_t k = 0, step = step_of(type);
    for (; k + step <= a.cols; k += step, b->ahead += g->pace) dot_step(sums, a, b, k, step, type, pairs);
    if (type != MXFP4 && k < a.cols) dot_step(sums, a, b, k, a.cols - k, type, pairs);
    UNROLL for (int i = 0; i < rows; i++) totals[row + i].quads[place] =
        vec_sum_four(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
}

/* Gives a total for each row of a and each stream. */
INLINE void dot_column(const Gemv *g, int64_t column, Totals *totals, int place, DType type, bool pairs) {
    Streams b = {.ahead = g->lead};
    UNROLL for (int j = 0; j < STREAMS; j++) b.rows[j] = tensor_row(g->b, MIN(column + j * g->spacing, g->b.rows - 1));
    int64_t row = 0;
    for (; row + ROWS <= g->a.rows; row += ROWS) micro_kernel(g, &b, row, ROWS, totals, place, type, pairs);
    UNROLL for (int rows = 1; rows < ROWS; rows++) {
        if (g->a.rows - row == rows) micro_kernel(g, &b, row, rows, totals, place, type, pairs);
    }
}

/* A vector at a time: the rows of out may all fall in one set of the cache, and would then evict each other. */
static inline void store_totals(const Gemv *g, Totals *totals, int64_t first, int64_t count) {
    for (int64_t row = 0; row < g->a.rows; row++) {
        Vec *by_stream = totals[row].vectors;
        deinterleave(by_stream, STREAMS);
        deinterleave(by_stream, STREAMS);
        for (int64_t j = 0, n = first; j < STREAMS && n < g->b.rows; j++, n += g->spacing) {
            float *out = float_row(g->out, row) + n;
            int64_t left = MIN(count, g->b.rows - n);
            vec_store(out, vec_fma(vec_all(g->alpha), by_stream[j], g->add ? vec_load(out, left) : (Vec){0}), left);
        }
    }
}

INLINE void gemv_of_type(Gemv g, DType type, bool pairs) {
    int64_t size = (int64_t)dtype_size(type);
    g.spacing = ceil_div(g.b.rows, STREAMS);
    g.lead = ceil_div(PREFETCH_BYTES, g.b.cols * size) * g.b.stride * size;
    g.pace = ceil_div(step_bytes(type), ceil_div(g.a.rows, ROWS));
    Totals totals[GEMV_ROWS];
    memset(totals, 0, g.a.rows * sizeof *totals);
    for (int64_t first = 0; first < g.spacing; first += LANES) {
        int64_t count = MIN(LANES, g.spacing - first);
        for (int i = 0; i < count; i++) dot_column(&g, first + i, totals, i, type, pairs);
        store_totals(&g, totals, first, count);
    }
}
