/* The GEMM micro-kernel, and the loops that run it over two tiles that are in the cache.
 * Layout: register blocking, of ROWS rows by WIDE vectors of out. a is broadcast one number at a time, so transposing
 *         it costs nothing.
 * Bound:  arithmetic.
 * `pairs` should be a constant. With it, each F32 of both operands is really two BF16 numbers. */
#pragma once

#include "kernels/cpu/integers.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/prefetch.h"

enum { ROWS = 6, WIDE = LANES == 16 ? 4 : 2 };

typedef struct {
    Tensor out, b;
    const float *a;
    int64_t row_step, depth_step; /* through a */
    bool add;
    Tensor ahead; /* the rows that are still to be prefetched */
    int64_t pace; /* so many before each block */
} TileMatmul;

INLINE void prefetch_rows(TileMatmul *t) {
    int64_t rows = MIN(t->pace, t->ahead.rows), bytes = t->ahead.cols * (int64_t)dtype_size(t->ahead.type);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((char *)tensor_row(t->ahead, row) + i, 0, 2);
    if (rows) t->ahead = tensor_rows(t->ahead, rows, t->ahead.rows - rows);
}

/* `left` applies to each of the vectors, so it is below LANES only when there is one. */
INLINE void micro_kernel(const TileMatmul *t, int64_t row, int rows, int64_t column, int vectors, int64_t left,
                         bool pairs) {
    Vec sums[ROWS][WIDE];
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = (Vec){0};
    for (int64_t k = 0; k < t->b.rows; k++) {
        const float *a = t->a + row * t->row_step + k * t->depth_step, *b = float_row(t->b, k) + column;
        Vec across[WIDE];
        UNROLL for (int64_t j = 0; j < vectors; j++) across[j] = vec_held(vec_load(b + j * LANES, left));
        UNROLL for (int i = 0; i < rows; i++) {
            Vec x = vec_broadcast(a + i * t->row_step);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = vec_add_products(sums[i][j], x, across[j], pairs);
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int64_t j = 0; j < vectors; j++) {
            float *out = float_row(t->out, row + i) + column + j * LANES;
            vec_store(out, t->add ? sums[i][j] + vec_load(out, left) : sums[i][j], left);
        }
    }
}

INLINE void matmul_columns(TileMatmul *t, int64_t column, int vectors, int64_t left, bool pairs) {
    int64_t row = 0, rows = t->out.rows;
    for (; row + ROWS <= rows; row += ROWS) {
        prefetch_rows(t);
        micro_kernel(t, row, ROWS, column, vectors, left, pairs);
    }
    UNROLL for (int count = 4; count > 0; count--) {
        if (row + count > rows) continue;
        micro_kernel(t, row, count, column, vectors, left, pairs);
        row += count;
    }
}

INLINE void multiply_tiles(Tensor out, Tensor a, bool transpose_a, Tensor b, bool add, Tensor ahead, bool pairs) {
    TileMatmul t = {.out = out,
                    .b = b,
                    .a = a.data,
                    .row_step = transpose_a ? 1 : a.stride,
                    .depth_step = transpose_a ? a.stride : 1,
                    .add = add,
                    .ahead = ahead};
    if (ahead.rows) t.pace = ceil_div(ahead.rows, MAX(out.rows / ROWS * (out.cols / WIDE / LANES), 1));
    int64_t column = 0;
    UNROLL for (int vectors = WIDE; vectors > 0; vectors /= 2) {
        int width = vectors * LANES;
        for (; column + width <= out.cols; column += width) matmul_columns(&t, column, vectors, LANES, pairs);
    }
    if (column < out.cols) matmul_columns(&t, column, 1, out.cols - column, pairs);
}
