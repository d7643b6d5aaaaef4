/* The GEMV for BF16 weights, with a rounded to BF16 too. */
#include "kernels/cpu/gemv.h"

#ifdef HAS_BF16_DOT

enum { MOST_DEPTH = 2 * (SCRATCH_FLOATS / GEMV_ROWS - LANES) };

static Tensor as_pairs(Tensor t) {
    return (Tensor){.data = t.data, .type = F32, .rows = t.rows, .cols = t.cols / 2, .stride = t.stride / 2};
}

/* A row is an odd number of vectors, so that the rows do not fall in the same sets of the cache. */
static Tensor rounded(Tensor a, float *scratch) {
    Tensor pairs = tensor_cols(tensor_at(scratch, F32, a.rows, round_up(a.cols / 2, LANES) | LANES), 0, a.cols / 2);
    for (int64_t row = 0; row < a.rows; row++) {
        const float *from = float_row(a, row);
        for (int64_t k = 0; k < a.cols; k += 2 * LANES) {
            Vec low = vec_load(from + k, a.cols - k), high = vec_load(from + k + LANES, MAX(a.cols - k - LANES, 0));
            vec_store(float_row(pairs, row) + k / 2, (Vec)vec_join_bf16(low, high), LANES);
        }
    }
    return pairs;
}

void bf16_gemv(const Matmul *m, Range cols, bool add, float *scratch) {
    Range rows = {0, m->out.rows}, all_depth = {0, depth_of(m)};
    EACH_STEP (depth, MOST_DEPTH, all_depth) {
        Gemv g = {.out = cut(m->out, false, rows, cols), .alpha = m->alpha, .add = add || depth.begin > 0};
        g.a = rounded(cut(m->a, false, rows, depth), scratch);
        g.b = as_pairs(cut(m->b, true, depth, cols));
        gemv_of_type(g, F32, true);
    }
}

#endif
