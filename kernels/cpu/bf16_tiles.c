/* The matmul of two of attention's tiles, with both rounded to BF16. */
#include "kernels/cpu/tile_matmul.h"

#ifdef HAS_BF16_DOT
#include "kernels/cpu/bf16_operands.h"

/* One side of an operand is at most a tile, and the other at most a head. */
enum { OPERAND_WORDS = MAX_HEAD_SIZE * (TILE / 2 + LANES) };

INLINE Tensor paired(float *to, Tensor a, bool transposed, DType type) {
    return transposed ? pair_rows(to, a, type) : pair_columns(to, a, type);
}

void bf16_tile_matmul(Tensor out, Tensor a, bool transpose_a, Tensor b, bool add, Tensor ahead) {
    _Alignas(Vec) float a_words[OPERAND_WORDS], b_words[OPERAND_WORDS];
    Tensor a_pairs = a.type == F32   ? paired(a_words, a, transpose_a, F32)
                     : a.type == F16 ? paired(a_words, a, transpose_a, F16)
                                     : paired(a_words, a, transpose_a, BF16);
    multiply_tiles(out, a_pairs, transpose_a, pair_rows(b_words, b, F32), add, ahead, true);
}

#endif
