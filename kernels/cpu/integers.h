/* Vectors of narrow numbers, for dot products. A lane is a word of two 16-bit numbers or of four bytes. */
#pragma once

#include "kernels/cpu/vector.h"

typedef uint16_t ShortVec __attribute__((vector_size(4 * LANES)));

/* ---- Dot products: each lane of `sums` gains that of its words. They are exact, and none saturates. ---- */

/* In assembly, since gcc copies and spills the sums of these instructions' intrinsics. */
#ifndef DOT
#define DOT(name, sums, a, b)                                                      \
    ({                                                                             \
        __asm__(DOT_PREFIX "v" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); \
        sums;                                                                      \
    })
#endif

#if LANES == 16
#define DOT_PREFIX ""
#else
#define DOT_PREFIX "%{vex%} "
#endif

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define VNNI
#endif

INLINE BitVec vec_dot_shorts(BitVec sums, BitVec a, BitVec b) {
#if defined(VNNI)
    return DOT(pdpwssd, sums, a, b);
#elif defined(X86)
    return sums + (BitVec)X86(madd_epi16)((X86Ints)a, (X86Ints)b);
#elif defined(NEON)
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sums + (BitVec)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
    IntVec low = ((IntVec)(a << 16) >> 16) * ((IntVec)(b << 16) >> 16);
    return sums + (BitVec)low + (BitVec)(((IntVec)a >> 16) * ((IntVec)b >> 16));
#endif
}

/* The bytes of `biased` are BYTE_BIAS more than their numbers, since x86 multiplies unsigned bytes by signed ones.
 * AVX2's own product of bytes saturates, and with the steps that avoid that it is no faster than that of shorts. */
#if defined(VNNI)
enum { HAS_BYTE_DOT = true, BYTE_BIAS = 128 };
INLINE BitVec vec_dot_bytes(BitVec sums, BitVec biased, BitVec b) { return DOT(pdpbusd, sums, biased, b); }
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
enum { HAS_BYTE_DOT = true, BYTE_BIAS = 0 };
INLINE BitVec vec_dot_bytes(BitVec sums, BitVec biased, BitVec b) {
    return (BitVec)vdotq_s32((int32x4_t)sums, (int8x16_t)biased, (int8x16_t)b);
}
#else
enum { HAS_BYTE_DOT = false, BYTE_BIAS = 0 };
INLINE BitVec vec_dot_bytes(BitVec sums UNUSED, BitVec biased UNUSED, BitVec b UNUSED) { __builtin_unreachable(); }
#endif

/* ---- Words of two BF16 numbers ---- */

#if LANES == 16 && defined(__AVX512BF16__) && defined(LEVEL)
#define HAS_BF16_DOT

/* It is not exact, and takes subnormals as zeros. */
INLINE Vec vec_dot_bf16(Vec sums, BitVec a, BitVec b) { return DOT(dpbf16ps, sums, a, b); }

/* Rounded to nearest even: a0 a1 ... b0 b1 ..., and a0 b0 a1 b1 ... */
INLINE BitVec vec_join_bf16(Vec a, Vec b) { return (BitVec)_mm512_cvtne2ps_pbh(b, a); }
INLINE BitVec vec_pair_bf16(Vec a, Vec b) {
    IntVec places = vec_lanes() * 0x10001 + (LANES << 16);
    return (BitVec)_mm512_permutexvar_epi16((__m512i)places, (__m512i)vec_join_bf16(a, b));
}
#else
INLINE Vec vec_dot_bf16(Vec sums UNUSED, BitVec a UNUSED, BitVec b UNUSED) { __builtin_unreachable(); }
#endif

/* The operands are floats, or with `pairs` words of two BF16 numbers. */
INLINE Vec vec_add_products(Vec sums, Vec a, Vec b, bool pairs) {
    return pairs ? vec_dot_bf16(sums, (BitVec)a, (BitVec)b) : sums + a * b;
}

/* ---- Bytes ---- */

/* A word's bytes 0 and 2, or 1 and 3, as shorts that are 256 times as large. */
INLINE BitVec vec_even_bytes(BitVec x) { return (BitVec)((ShortVec)x << 8); }
INLINE BitVec vec_odd_bytes(BitVec x) { return x & 0xff00ff00; }

/* table[i] for each byte i, which is below 16. Every 16 bytes of `table` are the same. */
INLINE BitVec vec_lookup_bytes(BitVec table, BitVec indices) {
#if defined(X86)
    return (BitVec)X86(shuffle_epi8)((X86Ints)table, (X86Ints)indices);
#elif defined(NEON)
    return (BitVec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes found = {0};
    UNROLL for (int i = 0; i < 16; i++) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
    return (BitVec)found;
#endif
}

/* ---- Rounding ---- */

/* The bits of |x|. They are in the magnitudes' order, with infinity and then NaN last, so a maximum keeps those. */
INLINE IntVec vec_magnitude_bits(Vec x) { return (IntVec)vec_abs(x); }

INLINE IntVec vec_max_ints(IntVec a, IntVec b) {
#ifdef X86
    return (IntVec)X86(max_epi32)((X86Ints)a, (X86Ints)b);
#else
    return (IntVec)vec_select(a > b, (Vec)a, (Vec)b);
#endif
}

/* The largest, in every lane. */
INLINE IntVec vec_spread_max(IntVec x) {
    UNROLL for (int n = LANES; n > 1; n /= 2) {
        x = vec_max_ints((IntVec)vec_zip_low((Vec)x, (Vec)x), (IntVec)vec_zip_high((Vec)x, (Vec)x));
    }
    return x;
}

/* The nearest integers to x * factor, for magnitudes up to 2^22: the sum has them in its last bits. */
INLINE BitVec vec_nearest_ints(Vec x, Vec factor) {
    return (BitVec)vec_fma(x, factor, vec_all(0x1.8p23f)) - (BitVec)vec_all(0x1.8p23f);
}

/* Each stores LANES signed numbers, which must fit. */
INLINE void vec_store_shorts(void *to, BitVec x) {
#if LANES == 8
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
#else
    HalfVec shorts = __builtin_convertvector(x, HalfVec);
#endif
    memcpy(to, &shorts, sizeof shorts);
}

INLINE void vec_store_int8(void *to, BitVec x) {
#if LANES == 16
    __m128i bytes = _mm512_cvtepi32_epi8((__m512i)x);
#elif LANES == 8
    __m128i bytes;
    vec_store_shorts(&bytes, x);
    bytes = _mm_packs_epi16(bytes, bytes);
#else
    ByteVec bytes = __builtin_convertvector((IntVec)x, ByteVec);
#endif
    memcpy(to, &bytes, LANES);
}

/* ---- A row to a lane ---- */

/* The 16 bytes at `offset` in rows 0, 4, 8 and so on. */
INLINE Vec vec_load_quads(const char *const *rows, int64_t offset) {
#if LANES == 16
    __m512 x = _mm512_castps128_ps512(_mm_loadu_ps((const float *)(rows[0] + offset)));
    x = _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[4] + offset)), 1);
    x = _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[8] + offset)), 2);
    return _mm512_insertf32x4(x, _mm_loadu_ps((const float *)(rows[12] + offset)), 3);
#elif LANES == 8
    return _mm256_loadu2_m128((const float *)(rows[4] + offset), (const float *)(rows[0] + offset));
#else
    return vec_load(rows[0] + offset, LANES);
#endif
}

/* Within each quad: a0 b0 a1 b1, a2 b2 a3 b3, a0 a1 b0 b1, and a2 a3 b2 b3. */
#define QUAD_ZIP_LOW(i) (i) / 2 * 4 + (i) % 2, (i) / 2 * 4 + (i) % 2 + LANES
#define QUAD_ZIP_HIGH(i) (i) / 2 * 4 + (i) % 2 + 2, (i) / 2 * 4 + (i) % 2 + 2 + LANES
#define QUAD_LOWS(i) (i) / 2 * 4 + (i) % 2 * LANES, (i) / 2 * 4 + (i) % 2 * LANES + 1
#define QUAD_HIGHS(i) (i) / 2 * 4 + (i) % 2 * LANES + 2, (i) / 2 * 4 + (i) % 2 * LANES + 3

/* Lane i of words[j] is word j of the 16 bytes at `offset` in rows[i]. */
INLINE void vec_load_transposed(BitVec words[4], const char *const rows[LANES], int64_t offset) {
    BitVec quads[4];
    UNROLL for (int i = 0; i < 4; i++) quads[i] = (BitVec)vec_load_quads(rows + i, offset);
    BitVec low01 = SHUFFLE(quads[0], quads[1], EACH_PAIR(QUAD_ZIP_LOW));
    BitVec low23 = SHUFFLE(quads[2], quads[3], EACH_PAIR(QUAD_ZIP_LOW));
    BitVec high01 = SHUFFLE(quads[0], quads[1], EACH_PAIR(QUAD_ZIP_HIGH));
    BitVec high23 = SHUFFLE(quads[2], quads[3], EACH_PAIR(QUAD_ZIP_HIGH));
    words[0] = SHUFFLE(low01, low23, EACH_PAIR(QUAD_LOWS));
    words[1] = SHUFFLE(low01, low23, EACH_PAIR(QUAD_HIGHS));
    words[2] = SHUFFLE(high01, high23, EACH_PAIR(QUAD_LOWS));
    words[3] = SHUFFLE(high01, high23, EACH_PAIR(QUAD_HIGHS));
}
