/* SIMD vectors, as wide as this file's flags allow. Only this file and integers.h know the instructions.
 *
 * A loop over n numbers steps by LANES and passes `left` = n - i, so that one body serves the last, partial vector
 * too: loads give zeros in the lanes from `left` on, and stores leave them alone. */
#pragma once

#include "kernels/tensor.h"

#include <math.h>
#include <string.h>

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON
#endif

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define LANES 16
#define EACH_PAIR(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define X86(name) _mm512_##name
typedef __m512i X86Ints;
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define LANES 8
#define EACH_PAIR(f) f(0), f(1), f(2), f(3)
#define X86(name) _mm256_##name
typedef __m256i X86Ints;
#else
#define LANES 4
#define EACH_PAIR(f) f(0), f(1)
#endif

#if LANES == 16
#define BASELINE_NAME "native"
#elif LANES == 8
#define BASELINE_NAME "avx2"
#elif defined(NEON)
#define BASELINE_NAME "neon"
#else
#define BASELINE_NAME "portable"
#endif

/* For code whose loops must unroll into registers, or whose arguments must fold to constants. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES))); /* comparisons give masks of this type: 0 or -1 */
typedef uint32_t BitVec __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

/* ---- Lanes ---- */

#define LANE_PAIR(i) 2 * (i), 2 * (i) + 1
#define EVEN_PAIR(i) 4 * (i), 4 * (i) + 2
#define ODD_PAIR(i) 4 * (i) + 1, 4 * (i) + 3
#define LOW_PAIR(i) (i), (i) + LANES
#define HIGH_PAIR(i) (i) + LANES / 2, (i) + LANES / 2 + LANES
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (IntVec){__VA_ARGS__})
#endif

INLINE Vec vec_all(float x) { return x - (Vec){0}; }
/* The same with no arithmetic, so that any bits come through. */
INLINE Vec vec_broadcast(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (Vec)((BitVec){0} + bits);
}
INLINE IntVec vec_lanes(void) { return (IntVec){EACH_PAIR(LANE_PAIR)}; }
INLINE Vec vec_select(IntVec mask, Vec yes, Vec no) { return (Vec)((mask & (IntVec)yes) | (~mask & (IntVec)no)); }
INLINE Vec vec_keep(IntVec mask, Vec x) { return (Vec)(mask & (IntVec)x); }
INLINE Vec vec_abs(Vec x) { return (Vec)((IntVec)x & INT32_MAX); }
INLINE Vec vec_of_ints(IntVec x) { return __builtin_convertvector(x, Vec); }
/* To the nearest whole number, for magnitudes up to 2^22: the sum has no bits left for a fraction. */
INLINE Vec vec_round(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

/* x, with `filler` in the lanes from `left` on. */
INLINE Vec vec_pad(Vec x, int64_t left, float filler) {
    return left >= LANES ? x : vec_select(vec_lanes() < (int32_t)left, x, vec_all(filler));
}

/* vec_max and vec_min give b if either is NaN. */
#ifdef X86
INLINE Vec vec_max(Vec a, Vec b) { return X86(max_ps)(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return X86(min_ps)(a, b); }
#else
INLINE Vec vec_max(Vec a, Vec b) { return vec_select(a > b, a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return vec_select(a < b, a, b); }
#endif

/* vec_fma is a * b + c, rounded alike wherever it is used, which is not so when the compiler is left to fuse them. */
#if defined(X86)
INLINE Vec vec_sqrt(Vec x) { return X86(sqrt_ps)(x); }
INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return X86(fmadd_ps)(a, b, c); }
#elif defined(NEON)
INLINE Vec vec_sqrt(Vec x) { return vsqrtq_f32(x); }
INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
INLINE Vec vec_sqrt(Vec x) { return (Vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE Vec vec_fma(Vec a, Vec b, Vec c) {
    UNROLL for (int i = 0; i < LANES; i++) c[i] = (float)((double)a[i] * b[i] + c[i]);
    return c;
}
#endif

INLINE bool vec_any(IntVec mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif LANES == 8
    return _mm256_movemask_ps((Vec)mask);
#elif defined(NEON)
    return vmaxvq_u32((uint32x4_t)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

/* Keeps a value that is used several times in a register: gcc would otherwise load it again for each use. */
INLINE Vec vec_held(Vec x) {
#if defined(X86) && !defined(TWINS)
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* x * 2^n for whole numbers n of magnitude up to 250, rounded once. */
INLINE Vec vec_times_power_of_two(Vec x, Vec n) {
#if LANES == 16
    return _mm512_scalef_ps(x, n);
#else
    IntVec whole = __builtin_convertvector(n, IntVec), half = whole >> 1;
    return x * (Vec)((BitVec)(half + 127) << 23) * (Vec)(((BitVec)whole - (BitVec)half + 127) << 23);
#endif
}

/* ---- Across lanes ---- */

/* a0 b0 a1 b1 ..., from the low or the high halves. */
INLINE Vec vec_zip_low(Vec a, Vec b) { return SHUFFLE(a, b, EACH_PAIR(LOW_PAIR)); }
INLINE Vec vec_zip_high(Vec a, Vec b) { return SHUFFLE(a, b, EACH_PAIR(HIGH_PAIR)); }
/* a0 a2 ... b0 b2 ..., and a1 a3 ... b1 b3 ... */
INLINE Vec vec_evens(Vec a, Vec b) { return SHUFFLE(a, b, EACH_PAIR(EVEN_PAIR)); }
INLINE Vec vec_odds(Vec a, Vec b) { return SHUFFLE(a, b, EACH_PAIR(ODD_PAIR)); }
INLINE Vec vec_fold(Vec a, Vec b) { return vec_zip_low(a, b) + vec_zip_high(a, b); }

/* Puts the even elements of up to 16 vectors first. Done twice, it sorts the elements by their index modulo 4. */
INLINE void deinterleave(Vec *x, int count) {
    Vec apart[16];
    UNROLL for (int i = 0; i < count / 2; i++) {
        apart[i] = vec_evens(x[2 * i], x[2 * i + 1]);
        apart[count / 2 + i] = vec_odds(x[2 * i], x[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < count; i++) x[i] = apart[i];
}

/* table[index % LANES], in each lane. */
#if LANES == 16
INLINE Vec vec_lookup(Vec table, BitVec index) { return _mm512_permutexvar_ps((__m512i)index, table); }
#elif LANES == 8
INLINE Vec vec_lookup(Vec table, BitVec index) { return _mm256_permutevar8x32_ps(table, (__m256i)index); }
#endif

INLINE Quad vec_add_quads(Vec x) {
    union {
        Vec whole;
        Quad quads[LANES / 4];
    } parts = {x};
    UNROLL for (int i = 1; i < LANES / 4; i++) parts.quads[0] += parts.quads[i];
    return parts.quads[0];
}

INLINE float vec_sum(Vec x) {
    Quad quad = vec_add_quads(x);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

/* The sums of four vectors, for little more than the price of one. */
INLINE Quad vec_sum_four(Vec a, Vec b, Vec c, Vec d) { return vec_add_quads(vec_fold(vec_fold(a, c), vec_fold(b, d))); }

INLINE float vec_reduce_max(Vec x) {
    UNROLL for (int n = LANES; n > 1; n /= 2) x = vec_max(vec_zip_low(x, x), vec_zip_high(x, x));
    return x[0];
}

INLINE void vec_transpose(Vec rows[LANES]) {
    UNROLL for (int n = LANES; n > 1; n /= 2) {
        Vec zipped[LANES];
        UNROLL for (int64_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = vec_zip_low(rows[i], rows[i + LANES / 2]);
            zipped[2 * i + 1] = vec_zip_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

/* ---- 16-bit numbers ---- */

INLINE BitVec vec_widen(HalfVec x) {
#if LANES == 16
    return (BitVec)_mm512_cvtepu16_epi32((__m256i)x);
#elif LANES == 8
    return (BitVec)_mm256_cvtepu16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, BitVec);
#endif
}

INLINE Vec vec_from_bf16(HalfVec x) { return (Vec)(vec_widen(x) << 16); }

INLINE HalfVec vec_to_bf16(Vec x) {
    BitVec bits = (BitVec)x, rounded = bits + 0x7fff + (bits >> 16 & 1), quiet = bits | 0x400000;
    IntVec is_nan = (IntVec)vec_abs(x) > 0x7f800000;
    return __builtin_convertvector((BitVec)vec_select(is_nan, (Vec)quiet, (Vec)rounded) >> 16, HalfVec);
}

#if LANES == 16
INLINE Vec vec_from_f16(HalfVec x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE HalfVec vec_to_f16(Vec x) { return (HalfVec)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
INLINE Vec vec_from_f16(HalfVec x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE HalfVec vec_to_f16(Vec x) { return (HalfVec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(NEON)
INLINE Vec vec_from_f16(HalfVec x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE HalfVec vec_to_f16(Vec x) { return (HalfVec)vcvt_f16_f32(x); }
#else
/* The exponent's bias is 15 in F16 and 127 in F32, 112 more. No step makes an F32 subnormal, which may be flushed. */
INLINE Vec vec_from_f16(HalfVec x) {
    BitVec bits = vec_widen(x);
    IntVec size = (IntVec)(bits & 0x7fff);
    IntVec normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
    return (Vec)((BitVec)vec_select(size < 0x400, vec_of_ints(size) * 0x1p-24f, (Vec)normal) | bits >> 15 << 31);
}

INLINE HalfVec vec_to_f16(Vec x) {
    Vec size = vec_abs(x);
    BitVec bits = (BitVec)size;
    BitVec normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    BitVec subnormal = (BitVec)(size + 0.5f) & 0x7ff; /* the sum's last place is worth 2^-24 */
    BitVec beyond = 0x7c00 | ((BitVec)(bits > 0x7f800000) & 0x200);
    Vec half = vec_select(size < 0x1p-14f, (Vec)subnormal, vec_select(size < 0x1p16f, (Vec)normal, (Vec)beyond));
    return __builtin_convertvector((BitVec)half | (BitVec)x >> 31 << 15, HalfVec);
}
#endif

/* ---- Memory, at any alignment ---- */

#define IS_WHOLE(left) __builtin_expect((left) >= LANES, 1)

typedef Vec LooseVec __attribute__((aligned(1), may_alias));
typedef HalfVec LooseHalfVec __attribute__((aligned(1), may_alias));

/* For partial vectors that no instruction moves. These stay out of line, so that their callers keep to registers. */
#define OUT_OF_LINE static __attribute__((noinline, unused))

OUT_OF_LINE Vec vec_load_bytes(const void *from, size_t bytes) {
    Vec x = {0};
    memcpy(&x, from, bytes);
    return x;
}

OUT_OF_LINE void vec_store_bytes(void *to, Vec x, size_t bytes) { memcpy(to, &x, bytes); }

typedef union {
    Vec whole;
    HalfVec low;
} Halves;

INLINE Vec vec_load(const void *from, int64_t left) {
    if (IS_WHOLE(left)) return *(const LooseVec *)from;
#if LANES == 16
    return _mm512_maskz_loadu_ps((1u << left) - 1, from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(vec_lanes() < (int32_t)left));
#else
    return vec_load_bytes(from, left * sizeof(float));
#endif
}

INLINE void vec_store(void *to, Vec x, int64_t left) {
    if (IS_WHOLE(left)) {
        *(LooseVec *)to = x;
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1u << left) - 1, x);
#elif LANES == 8
    _mm256_maskstore_ps(to, (__m256i)(vec_lanes() < (int32_t)left), x);
#else
    vec_store_bytes(to, x, left * sizeof(float));
#endif
}

/* a0 b0 a1 b1 ..., of which `left` counts numbers and not pairs. */
INLINE void vec_store_zipped(float *to, Vec a, Vec b, int64_t left) {
    vec_store(to, vec_zip_low(a, b), left);
    if (left > LANES) vec_store(to + LANES, vec_zip_high(a, b), left - LANES);
}

INLINE void vec_add_to(float *to, Vec x, int64_t left) { vec_store(to, vec_load(to, left) + x, left); }

/* The elements from i on of an array of any type. */
INLINE Vec vec_read(const void *array, DType type, int64_t i, int64_t left) {
    const char *from = (const char *)array + i * dtype_size(type);
    if (type == F32) return vec_load(from, left);
    HalfVec x = {0};
    if (IS_WHOLE(left)) x = *(const LooseHalfVec *)from;
    if (!IS_WHOLE(left)) x = (Halves){vec_load_bytes(from, left * sizeof(uint16_t))}.low;
    return type == BF16 ? vec_from_bf16(x) : vec_from_f16(x);
}

INLINE void vec_write(void *array, DType type, int64_t i, Vec x, int64_t left) {
    char *to = (char *)array + i * dtype_size(type);
    if (type == F32) {
        vec_store(to, x, left);
        return;
    }
    HalfVec half = type == BF16 ? vec_to_bf16(x) : vec_to_f16(x);
    if (IS_WHOLE(left)) *(LooseHalfVec *)to = half;
    if (!IS_WHOLE(left)) vec_store_bytes(to, (Halves){.low = half}.whole, left * sizeof(uint16_t));
}

/* ---- Q8 rows, which are padded to whole groups and so need no `left` ---- */

typedef int8_t ByteVec __attribute__((vector_size(LANES)));

/* A scale is loaded with the two bytes before it, which puts it where a float has its high half. */
INLINE Vec vec_q8_scale(const char *row, int64_t cols, int64_t group) {
    uint32_t bits;
    memcpy(&bits, row + q8_scales_offset(cols) + 2 * group - 2, sizeof bits);
    return (Vec)((BitVec)vec_held((Vec)((BitVec){0} + bits)) & 0xffff0000);
}

INLINE Vec vec_q8_numbers(const char *from) {
#if LANES == 16
    return vec_of_ints((IntVec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i_u *)from)));
#elif LANES == 8
    return vec_of_ints((IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)from)));
#else
    ByteVec bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Vec);
#endif
}

/* ---- Half bytes ---- */

/* One to a lane, the low half of a byte first. Only the low four bits of a lane mean anything. */
INLINE BitVec vec_nibbles(const char *from) {
#if LANES == 16
    __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((const __m128i_u *)from));
    return (BitVec)_mm512_mul_epu32(bytes, _mm512_set1_epi64(1 + (1 << 28)));
#else
    uint32_t word = 0;
    memcpy(&word, from, LANES / 2);
    return ((BitVec){0} + word) >> (BitVec)(4 * vec_lanes());
#endif
}

/* ---- Subnormals, which take x86 processors up to a hundred times as long as other numbers ---- */

/* subnormals_off makes this thread take them as zeros, and returns the state to restore. */
#ifdef __SSE2__
INLINE unsigned subnormals_off(void) {
    unsigned state = _mm_getcsr();
    _mm_setcsr(state | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return state;
}
INLINE void subnormals_restore(unsigned state) { _mm_setcsr(state); }
#else
INLINE unsigned subnormals_off(void) { return 0; }
INLINE void subnormals_restore(unsigned state) { (void)state; }
#endif
