/* Elementary functions of vectors, good to an ulp or two. NaN gives NaN unless a comment says otherwise. */
#pragma once

#include "kernels/cpu/vector.h"
#include "kernels/kernels.h"

/* log 2 in two parts; the first has few enough bits that its product with an exponent is exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW (-2.12194440e-4f)

/* The coefficients start with the highest power's. */
INLINE Vec vec_polynomial(Vec x, const float *coefficients, int count) {
    Vec sum = vec_all(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}

/* e^x = 2^n e^r with |r| <= log(2) / 2, where Taylor's series needs eight terms. */
INLINE Vec vec_exp(Vec x) {
    static const float series[] = {1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    x = vec_min(vec_all(89), vec_max(vec_all(-105), x));
    Vec n = vec_round(x * (float)M_LOG2E), r = x - n * LN2_HIGH - n * LN2_LOW;
    return vec_times_power_of_two(vec_polynomial(r, series, COUNT(series)), n);
}

/* For positive normal numbers only. With x = 2^n (1 + f), log(1 + f) = 2 atanh(s) for s = f / (2 + f). */
INLINE Vec vec_log(Vec x) {
    static const float series[] = {2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f};
    IntVec exponent = ((IntVec)x - (IntVec)vec_all((float)M_SQRT1_2)) >> 23;
    Vec n = vec_of_ints(exponent), f = (Vec)((BitVec)x - ((BitVec)exponent << 23)) - 1, s = f / (2 + f);
    return n * LN2_HIGH + (n * LN2_LOW + (f - s * (f - s * s * vec_polynomial(s * s, series, COUNT(series)))));
}

/* sin(2 pi x), for |x| below 2^21. x is folded to within a quarter turn, where Taylor's series needs seven terms. */
INLINE Vec vec_sine_of_turns(Vec x) {
    static const float series[] = {1 / 6227020800.0f, -1 / 39916800.0f, 1 / 362880.0f,
                                   -1 / 5040.0f,      1 / 120.0f,       -1 / 6.0f};
    x -= vec_round(x);
    Vec angle = 2 * (float)M_PI * vec_max(vec_min(x, 0.5f - x), -0.5f - x), square = angle * angle;
    return angle + angle * square * vec_polynomial(square, series, COUNT(series));
}

/* Also (1 + tanh(x / 2)) / 2, with no cancellation for negative x. */
INLINE Vec vec_sigmoid(Vec x) { return 1 / (1 + vec_exp(-x)); }

/* Near 0 the exponential would cancel, and Taylor's series takes over. */
INLINE Vec vec_tanh(Vec x) {
    static const float series[] = {62 / 2835.0f, -17 / 315.0f, 2 / 15.0f, -1 / 3.0f, 1};
    return vec_select(vec_abs(x) < 0.3f, x * vec_polynomial(x * x, series, COUNT(series)),
                      1 - 2 / (1 + vec_exp(2 * x)));
}

/* The normal distribution function, (1 + erf(x / sqrt 2)) / 2, given bell = exp(-x^2 / 2). Its tail is
 * bell * t * P(1 - t) for t = 1 / (1 + |x| / 4). P is a least-squares fit at Chebyshev nodes for |x| <= 14. */
INLINE Vec vec_normal_cdf(Vec x, Vec bell) {
    static const float fit[] = {-0.0165635794f, 0.0862877741f, -0.145827979f, 0.0240675937f, 0.159611374f,
                                0.0780420154f,  -0.798593402f, 1.30849361f,   -1.09576976f,  0.5f};
    Vec quarter = 0.25f * vec_min(vec_all(16), vec_abs(x)), t = 1 / (1 + quarter);
    Vec tail = bell * t * vec_polynomial(quarter * t, fit, COUNT(fit));
    return vec_select(x < 0, tail, 1 - tail);
}

/* ---- Softmax of a row ---- */

/* Passes over NaN; -inf for no numbers. */
INLINE float row_max(const float *x, int64_t count) {
    Vec max = vec_all(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        max = vec_max(vec_pad(vec_load(x + i, count - i), count - i, -INFINITY), max);
    return vec_reduce_max(max);
}

/* The sum of exp(x - shift). `terms` is optional, and may be x. */
INLINE float row_sum_exp(float *terms, const float *x, int64_t count, float shift) {
    const int64_t block = 64 * (int64_t)LANES; /* short sums, so that small terms are not lost beside a large one */
    double total = 0;
    for (int64_t first = 0; first < count; first += block) {
        Vec sum = {0};
        for (int64_t i = first; i < MIN(count, first + block); i += LANES) {
            Vec term = vec_pad(vec_exp(vec_load(x + i, count - i) - shift), count - i, 0);
            if (terms) vec_store(terms + i, term, count - i);
            sum += term;
        }
        total += vec_sum(sum);
    }
    return (float)total;
}

INLINE void row_scale(float *x, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES) vec_store(x + i, vec_load(x + i, count - i) * factor, count - i);
}

/* ---- Randomness. Compilers turn these loops over lanes into vector code. ---- */

INLINE BitVec vec_random_bits(BitVec keys, BitVec counters) {
    uint32_t key[LANES], counter[LANES], bits[LANES];
    memcpy(key, &keys, sizeof key);
    memcpy(counter, &counters, sizeof counter);
#pragma omp simd simdlen(LANES)
    for (int i = 0; i < LANES; i++) bits[i] = random_bits(key[i], counter[i]);
    return (BitVec)vec_load(bits, LANES);
}

/* What dropout multiplies by: 0, or 1 / (1 - rate). */
INLINE Vec vec_dropout(Dropout d, BitVec keys, BitVec columns) {
    return vec_keep(vec_random_bits(keys, columns) >= dropout_threshold(d), vec_all(1 / (1 - d.rate)));
}

/* Dropout along one row, outside attention. */
typedef struct {
    Dropout dropout;
    uint32_t key;
} RowDropout;

INLINE RowDropout row_dropout(Dropout d, int64_t row) {
    return (RowDropout){d, d.rate > 0 ? dropout_key(d, row, 0) : 0};
}

INLINE Vec vec_drop(RowDropout row, Vec x, int64_t column) {
    if (!(row.dropout.rate > 0)) return x;
    return x * vec_dropout(row.dropout, (BitVec){0} + row.key, (BitVec)vec_lanes() + (uint32_t)column);
}
