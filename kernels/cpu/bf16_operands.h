/* Rounding a matrix of floats to words of two BF16 numbers that are neighbours along K. An odd K ends with a zero. The
 * result is an F32 tensor in `to`, whose rows go on to whole vectors. `type` should be a constant. */
#pragma once

#include "kernels/cpu/integers.h"
#include "kernels/cpu/threads.h"

/* K runs along the rows. A row is an odd number of vectors, so that rows do not fall in the same sets of the cache. */
INLINE Tensor pair_columns(float *to, Tensor from, DType type) {
    int64_t K = from.cols, words = ceil_div(K, 2);
    Tensor pairs = tensor_cols(tensor_at(to, F32, from.rows, round_up(words, LANES) | LANES), 0, words);
    from.type = type;
    for (int64_t row = 0; row < from.rows; row++) {
        const void *x = tensor_row(from, row);
        for (int64_t k = 0; k < K; k += 2 * (int64_t)LANES) {
            Vec high = K - k > LANES ? vec_read(x, type, k + LANES, K - k - LANES) : (Vec){0};
            vec_store(float_row(pairs, row) + k / 2, (Vec)vec_join_bf16(vec_read(x, type, k, K - k), high), LANES);
        }
    }
    return pairs;
}

/* K runs down the columns. */
INLINE Tensor pair_rows(float *to, Tensor from, DType type) {
    int64_t N = from.cols;
    Tensor pairs = tensor_cols(tensor_at(to, F32, ceil_div(from.rows, 2), round_up(N, LANES)), 0, N);
    from.type = type;
    for (int64_t k = 0; k < from.rows; k += 2) {
        for (int64_t n = 0; n < N; n += LANES) {
            Vec even = vec_read(tensor_row(from, k), type, n, N - n);
            Vec odd = k + 1 < from.rows ? vec_read(tensor_row(from, k + 1), type, n, N - n) : (Vec){0};
            vec_store(float_row(pairs, k / 2) + n, (Vec)vec_pair_bf16(even, odd), LANES);
        }
    }
    return pairs;
}
