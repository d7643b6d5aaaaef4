/* Our GEMV and GEMM. They do not pack a, and so serve shapes too small to repay OpenBLAS's packing.
 * They run on the calling thread, store into out or with `add` add to it, and take any sizes and strides. */
#pragma once

#include "kernels/cpu/level.h"

/* out (M, N) = alpha * a (M, K) times the transpose of b (N, K), for M up to GEMV_ROWS. b has any type, and is read
 * from memory once. A row's result does not depend on the other rows, and that holds for a whole batch of the usual
 * size. */
enum { GEMV_ROWS = 64 };
GemvKernel gemv PER_WIDTH(gemv);

/* These columns of m's alpha * a b, where b has any type. It uses the scratch. */
GemmKernel packed_matmul PER_WIDTH(packed_matmul);

/* Its packing: some of alpha * b as (depth, cols) in F32, for up to 32 columns at any width of vector. */
Tensor widen_panel(float *scratch, const Matmul *m, Range depth, Range cols, float alpha) PER_WIDTH(widen_panel);

/* The same product with rounded operands, for any number of rows. */
GemmKernel integer_matmul PER_LEVEL(integer_matmul);
/* And with both in BF16, at one level. b is not F16. The GEMV's limits are as above, and its b is BF16, with an even K
 * and stride. */
GemmKernel bf16_matmul, bf16_gemv;

/* Whether b's own groups and scales can serve it: they must run along K, and stay in step with a's. */
static inline bool has_integer_weights(const Matmul *m) {
    return m->transpose_b && (m->b.type == Q8 || (m->b.type == NF4 && m->b.cols % NF4_GROUP == 0));
}

/* out (M, N) = a b, for a (M, K), or (K, M) when transposed, and b (K, N). All are F32, and b should fit in the cache.
 * Meanwhile `ahead`, which is optional and of any type, is prefetched into the cache. */
TileKernel tile_matmul PER_WIDTH(tile_matmul);
/* The same in BF16, at one level, for sizes up to a tile by a head. a may also be in 16 bits. */
TileKernel bf16_tile_matmul;

/* to[i][j] = scale * from[j][i], or += with `add`, for all of `to`. Past its own size `from` counts as zeros. */
void transpose_tile(Tensor to, Tensor from, float scale, bool add) PER_WIDTH(transpose_tile);

static inline int64_t depth_of(const Matmul *m) { return m->transpose_a ? m->a.rows : m->a.cols; }

/* Some rows and columns of a matrix that is optional, and may be stored transposed. */
static inline Tensor cut(Tensor t, bool transposed, Range rows, Range cols) {
    if (!t.data) return t;
    Range down = transposed ? cols : rows, across = transposed ? rows : cols;
    return tensor_cols(tensor_rows(t, down.begin, down.end - down.begin), across.begin, across.end - across.begin);
}

/* For a kernel, which takes no notice of the addend. */
static inline Matmul rows_of_matmul(Matmul m, Range rows) {
    m.a = cut(m.a, m.transpose_a, rows, (Range){0, depth_of(&m)});
    m.out = tensor_rows(m.out, rows.begin, rows.end - rows.begin);
    return m;
}

/* What to prefetch for this part of b. A quantized row's scales go with its last part. */
static inline Tensor bytes_of_b(const Matmul *m, Range depth, Range cols) {
    int64_t per_byte = m->b.type == MXFP4 || m->b.type == NF4 ? 2 : 1;
    Range *across = m->transpose_b ? &depth : &cols;
    bool has_scales = dtype_size(m->b.type) == 1 && across->end == m->b.cols;
    *across = (Range){across->begin / per_byte, has_scales ? m->b.stride : across->end / per_byte};
    return cut(m->b, m->transpose_b, depth, cols);
}

/* Up to `step` of `all`, from `first` on. */
static inline Range step_from(int64_t first, int64_t step, Range all) {
    return (Range){MIN(first, all.end), MIN(first + step, all.end)};
}

#define EACH_STEP(part, step, all)                                                 \
    for (Range part = step_from((all).begin, step, all); (part).begin < (all).end; \
         (part) = step_from((part).end, step, all))
