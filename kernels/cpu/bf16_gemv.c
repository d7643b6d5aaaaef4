/* The GEMV for BF16 weights, with a rounded to BF16 too. */
#include "kernels/cpu/gemv.h"

#ifdef HAS_BF16_DOT
#include "kernels/cpu/bf16_operands.h"

enum { MOST_DEPTH = 2 * (SCRATCH_FLOATS / GEMV_ROWS - LANES) };

static Tensor as_pairs(Tensor t) {
    return (Tensor){.data = t.data, .type = F32, .rows = t.rows, .cols = t.cols / 2, .stride = t.stride / 2};
}

void bf16_gemv(const Matmul *m, Range cols, bool add, float *scratch) {
    Range rows = {0, m->out.rows}, all_depth = {0, depth_of(m)};
    EACH_STEP (depth, MOST_DEPTH, all_depth) {
        Gemv g = {.out = cut(m->out, false, rows, cols), .alpha = m->alpha, .add = add || depth.begin > 0};
        g.a = pair_columns(scratch, cut(m->a, false, rows, depth), F32);
        g.b = as_pairs(cut(m->b, true, depth, cols));
        gemv_of_type(g, F32, true);
    }
}

#endif
