/* Twins of the AVX-512, VNNI and BF16 intrinsics that kernels/cpu uses, so that their levels run on any AVX2.
 * `make TWINS=1` includes this first, with the TWINS_ macros in place of each level's flags. The kernels keep
 * their source and their width. A twin is AVX2's instruction on both halves, or Intel's definition lane by lane. */
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TWINS
#define __builtin_cpu_supports(feature) 1
#define __builtin_cpu_is(vendor) 1
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) (*(ebx) = *(eax) = ~0u)

#ifdef TWINS_AVX512
#define __AVX512F__ 1
#define __AVX512BW__ 1
#endif
#ifdef TWINS_VNNI
#define __AVX512VNNI__ 1
#define __AVXVNNI__ 1
#endif
#ifdef TWINS_BF16
#define __AVX512BF16__ 1
#endif

typedef union {
    __m512 ps;
    __m512i si;
    __m256 ps256[2];
    __m256i si256[2];
    __m128 ps128[4];
    __m128i si128[4];
    float f32[16];
    uint64_t u64[8];
    uint32_t u32[16];
    uint16_t u16[32];
    int16_t i16[32];
    uint8_t u8[64];
    int8_t i8[64];
} Twin;

/* Does `step` for each i below `count`, on the operands a, b and c, and gives that field of r. */
#define TWIN(field, count, step, ...)                                                     \
    ({                                                                                    \
        const Twin twins[3] = {__VA_ARGS__};                                              \
        __attribute__((unused)) const Twin *ta = twins, *tb = twins + 1, *tc = twins + 2; \
        Twin tr = *ta;                                                                    \
        for (int ti = 0; ti < (count); ti++) step;                                        \
        tr.field;                                                                         \
    })

#define PS_HALVES(op, a, b) TWIN(ps, 2, tr.ps256[ti] = op(ta->ps256[ti], tb->ps256[ti]), {.ps = (a)}, {.ps = (b)})
#define SI_HALVES(op, a, b) TWIN(si, 2, tr.si256[ti] = op(ta->si256[ti], tb->si256[ti]), {.si = (a)}, {.si = (b)})

#undef _mm512_insertf32x4
#undef _mm512_maskz_cvtps_ph

#define _mm512_max_ps(a, b) PS_HALVES(_mm256_max_ps, a, b)
#define _mm512_min_ps(a, b) PS_HALVES(_mm256_min_ps, a, b)
#define _mm512_madd_epi16(a, b) SI_HALVES(_mm256_madd_epi16, a, b)
#define _mm512_max_epi32(a, b) SI_HALVES(_mm256_max_epi32, a, b)
#define _mm512_mul_epu32(a, b) SI_HALVES(_mm256_mul_epu32, a, b)
#define _mm512_shuffle_epi8(a, b) SI_HALVES(_mm256_shuffle_epi8, a, b)
#define _mm512_sqrt_ps(a) TWIN(ps, 2, tr.ps256[ti] = _mm256_sqrt_ps(ta->ps256[ti]), {.ps = (a)})
#define _mm512_fmadd_ps(a, b, c)                                                                                       \
    TWIN(ps, 2, tr.ps256[ti] = _mm256_fmadd_ps(ta->ps256[ti], tb->ps256[ti], tc->ps256[ti]), {.ps = (a)}, {.ps = (b)}, \
         {.ps = (c)})
#define _mm512_scalef_ps(a, b) \
    TWIN(ps, 16, tr.f32[ti] = (float)(ta->f32[ti] * exp2((double)floorf(tb->f32[ti]))), {.ps = (a)}, {.ps = (b)})
#define _mm512_permutexvar_ps(a, b) TWIN(ps, 16, tr.f32[ti] = tb->f32[ta->u32[ti] % 16], {.si = (a)}, {.ps = (b)})
#define _mm512_test_epi32_mask(a, b) \
    TWIN(u32[0], 16, tr.u32[0] |= (tb->u32[ti] & tc->u32[ti] ? 1u : 0) << ti, {.u32 = {0}}, {.si = (a)}, {.si = (b)})

#define _mm512_set1_epi64(a) ((__m512i){0} + (a))
#define _mm512_castps128_ps512(a) ((Twin){.ps128 = {a}}.ps)
#define _mm512_insertf32x4(a, b, at) TWIN(ps, 1, tr.ps128[at] = tb->ps128[0], {.ps = (a)}, {.ps128 = {b}})
#define _mm512_cvtepu16_epi32(a) TWIN(si, 16, tr.u32[ti] = ta->u16[ti], {.si256 = {a}})
#define _mm512_cvtepi8_epi32(a) TWIN(si, 16, tr.u32[ti] = ta->i8[ti], {.si128 = {a}})
#define _mm512_cvtepu8_epi64(a) TWIN(si, 8, tr.u64[ti] = ta->u8[ti], {.si128 = {a}})
#define _mm512_cvtph_ps(a) TWIN(ps, 2, tr.ps256[ti] = _mm256_cvtph_ps(ta->si128[ti]), {.si256 = {a}})
#define _mm512_maskz_cvtps_ph(all, a, how) \
    TWIN(si256[0], 2, tr.si128[ti] = _mm256_cvtps_ph(ta->ps256[ti], how), {.ps = (a)})
#define _mm512_maskz_loadu_ps(mask, from) \
    TWIN(ps, 16, if ((mask) >> ti & 1) memcpy(tr.f32 + ti, (const char *)(from) + 4 * ti, 4), {.u32 = {0}})
#define _mm512_mask_storeu_ps(to, mask, a) \
    (void)TWIN(u32[0], 16, if ((mask) >> ti & 1) memcpy((char *)(to) + 4 * ti, ta->f32 + ti, 4), {.ps = (a)})

#define _mm512_cvtepi32_epi8(a) TWIN(si128[0], 16, tr.u8[ti] = (uint8_t)ta->u32[ti], {.si = (a)})
#define _mm512_permutexvar_epi16(a, b) TWIN(si, 32, tr.u16[ti] = tb->u16[ta->u16[ti] % 32], {.si = (a)}, {.si = (b)})

#define BF16_OF(bits) (((bits) << 1 > 0xff000000 ? (bits) | 0x400000 : (bits) + 0x7fff + ((bits) >> 16 & 1)) >> 16)
#define FLOAT_OF(half) ((Twin){.u32 = {(uint32_t)(half) << 16}}.f32[0])
#define _mm512_cvtne2ps_pbh(a, b) \
    TWIN(si, 32, tr.u16[ti] = BF16_OF((ti < 16 ? tb : ta)->u32[ti % 16]), {.ps = (a)}, {.ps = (b)})

/* The dot products, at either width: how many terms a lane has, and one of them. */
#define TERMS_pdpbusd 4
#define TERM_pdpbusd tr.u32[ti / 4] += tb.u8[ti] * tc.i8[ti]
#define TERMS_pdpwssd 2
#define TERM_pdpwssd tr.u32[ti / 2] += tb.i16[ti] * tc.i16[ti]
#define TERMS_dpbf16ps 2
#define TERM_dpbf16ps tr.f32[ti / 2] += FLOAT_OF(tb.u16[ti ^ 1]) * FLOAT_OF(tc.u16[ti ^ 1])
#define DOT(name, sums, a, b)                                          \
    ({                                                                 \
        Twin tr, tb, tc;                                               \
        memcpy(&tr, &(sums), sizeof(sums));                            \
        memcpy(&tb, &(a), sizeof(a));                                  \
        memcpy(&tc, &(b), sizeof(b));                                  \
        for (int ti = 0; ti < LANES * TERMS_##name; ti++) TERM_##name; \
        memcpy(&(sums), &tr, sizeof(sums));                            \
        sums;                                                          \
    })
