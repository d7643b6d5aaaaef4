/* The exact matmul of two tiles, and a tile's transpose. */
#include "kernels/cpu/tile_matmul.h"

void tile_matmul(Tensor out, Tensor a, bool transpose_a, Tensor b, bool add, Tensor ahead) {
    multiply_tiles(out, a, transpose_a, b, add, ahead, false);
}

void transpose_tile(Tensor to, Tensor from, float scale, bool add) {
    for (int64_t row = 0; row < to.rows; row += LANES) {
        for (int64_t column = 0; column < to.cols; column += LANES) {
            Vec block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                block[i] =
                    column + i < from.rows ? vec_load(float_row(from, column + i) + row, from.cols - row) : (Vec){0};
            }
            vec_transpose(block);
            UNROLL for (int i = 0; i < LANES; i++) {
                if (row + i >= to.rows) continue;
                float *at = float_row(to, row + i) + column;
                vec_store(at, scale * block[i] + (add ? vec_load(at, to.cols - column) : (Vec){0}), to.cols - column);
            }
        }
    }
}
