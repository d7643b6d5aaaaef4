/* The operands of integer_matmul.c: groups of integers along K, each with a scale.
 *
 *   form          b                                  a                          group
 *   FORM_Q8       as it is stored                    rounded to int8            32
 *   FORM_NF4      its 16 numbers, rounded to int8    rounded to int8            64
 *   FORM_SHORTS   any type, rounded as a is          rounded to +-SHORT_LIMIT   64
 *
 * A stored word of b unpacks into a few words, its planes: of P planes, plane p has the columns that are p modulo P.
 * Both operands keep a group plane by plane. */
#pragma once

#include "kernels/cpu/integers.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/weights.h"

/* A form should be a constant. */
typedef enum { FORM_Q8, FORM_NF4, FORM_SHORTS } Form;

enum { MOST_GROUP = 64, SHORT_LIMIT = 5792 };
_Static_assert(SHORT_LIMIT <= INT32_MAX / SHORT_LIMIT / MOST_GROUP, "a group's sum must not overflow");

INLINE bool in_bytes(Form f) { return HAS_BYTE_DOT && f != FORM_SHORTS; }
INLINE int group_of(Form f) { return f == FORM_Q8 ? Q8_GROUP : MOST_GROUP; }
INLINE int group_words(Form f) { return group_of(f) / (in_bytes(f) ? 4 : 2); }
INLINE int planes_of(Form f) { return f == FORM_SHORTS ? 1 : (f == FORM_NF4 ? 2 : 1) * (in_bytes(f) ? 1 : 2); }

/* K is cut into chunks, so that a panel of b stays in the first-level cache. */
enum { CHUNK_WORDS = 256, MOST_GROUPS = 32, WIDE = 2, PANEL_COLUMNS = WIDE * LANES };
INLINE int chunk_depth(Form f) { return CHUNK_WORDS / group_words(f) * group_of(f); }

/* A chunk of a row of a. */
typedef struct {
    uint32_t words[CHUNK_WORDS];
    float scales[MOST_GROUPS];
    uint32_t starts[MOST_GROUPS]; /* of a group's sum: what takes b's BYTE_BIAS out again */
} RoundedRow;

/* A chunk of some columns of b, one to a lane. */
typedef struct {
    BitVec words[CHUNK_WORDS][WIDE];
    Vec scales[WIDE][MOST_GROUPS];
} Panel;

/* A largest magnitude that is safe to divide by. If it is not finite, no sum that it scales will be. */
INLINE Vec usable_amax(IntVec bits) { return (Vec)vec_max_ints(bits, (IntVec)vec_all(0x1p-100f)); }

/* ---- a ---- */

INLINE void load_group(Vec *x, const float *from, int64_t left, Form f) {
    const int count = group_of(f) / LANES;
    if (__builtin_expect(left >= group_of(f), 1)) {
        UNROLL for (int i = 0; i < count; i++) x[i] = vec_load(from + i * LANES, LANES);
    } else {
        UNROLL for (int i = 0; i < count; i++) x[i] = vec_load(from + i * LANES, MAX(left - i * LANES, 0));
    }
}

/* Lane i is the largest, or the sum, of the lanes of x[i]. */
INLINE IntVec reduce_each(IntVec x[LANES], bool largest) {
    UNROLL for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLL for (int i = 0; i < count; i++) {
            IntVec evens = (IntVec)vec_evens((Vec)x[2 * i], (Vec)x[2 * i + 1]);
            IntVec odds = (IntVec)vec_odds((Vec)x[2 * i], (Vec)x[2 * i + 1]);
            x[i] = largest ? vec_max_ints(evens, odds) : (IntVec)((BitVec)evens + (BitVec)odds);
        }
    }
    return x[0];
}

/* Gives the sums of its integers, lane by lane. */
INLINE IntVec round_group(uint32_t *words, Vec *x, float factor, Form f) {
    const int count = group_of(f) / LANES;
    if (planes_of(f) > 1) deinterleave(x, count);
    if (planes_of(f) > 2) deinterleave(x, count);
    BitVec sum = {0};
    UNROLL for (int i = 0; i < count; i++) {
        BitVec whole = vec_nearest_ints(x[i], vec_all(factor));
        if (in_bytes(f))
            vec_store_int8((char *)words + i * sizeof(ByteVec), whole);
        else
            vec_store_shorts((char *)words + i * sizeof(HalfVec), whole);
        sum += whole;
    }
    return (IntVec)sum;
}

/* Up to LANES groups from `first` on, whose scales then fill a vector. */
INLINE void round_groups(RoundedRow *to, int64_t first, const float *from, int64_t depth, float alpha, Form f) {
    const float limit = f == FORM_SHORTS ? SHORT_LIMIT : 127;
    const int64_t size = group_of(f), groups = MIN(LANES, ceil_div(depth, size));
    Vec x[MOST_GROUP / LANES];
    IntVec each[LANES];
    for (int64_t group = groups; group < LANES; group++) each[group] = (IntVec){0};
    for (int64_t group = 0; group < groups; group++) {
        load_group(x, from + group * size, depth - group * size, f);
        IntVec largest = vec_magnitude_bits(x[0]);
        UNROLL for (int i = 1; i < size / LANES; i++) largest = vec_max_ints(largest, vec_magnitude_bits(x[i]));
        each[group] = largest;
    }
    Vec amax = usable_amax(reduce_each(each, true)), factors = limit / amax;
    vec_store(to->scales + first, amax * (alpha / limit), LANES);
    for (int64_t group = 0; group < groups; group++) {
        load_group(x, from + group * size, depth - group * size, f);
        each[group] = round_group(to->words + (first + group) * group_words(f), x, factors[group], f);
    }
    if (in_bytes(f))
        vec_store(to->starts + first, (Vec)(-(uint32_t)BYTE_BIAS * (BitVec)reduce_each(each, false)), LANES);
}

/* Times alpha. Each row is rounded by itself, so that its result owes nothing to the rest of its batch. */
INLINE void round_row(RoundedRow *to, const float *from, int64_t depth, float alpha, Form f) {
    for (int64_t first = 0, k = 0; k < depth; first += LANES, k = first * group_of(f))
        round_groups(to, first, from + k, depth - k, alpha, f);
}

/* ---- A quantized b ---- */

/* LANES of its stored rows. Past its last row, that one is repeated. */
typedef struct {
    const char *rows[LANES];
    int64_t cols;
    BitVec nf4_bytes;
} Stored;

enum { STORED_GROUP_BYTES = 32 }; /* in both forms */

INLINE BitVec nf4_bytes(void) {
    uint8_t bytes[sizeof(BitVec)];
    UNROLL for (int i = 0; i < 16; i++) {
        int number = (int)(NF4_NUMBERS[i] * 127 + 128.5f) - 128;
        UNROLL for (int at = i; at < (int)sizeof bytes; at += 16) bytes[at] = (uint8_t)(number + BYTE_BIAS);
    }
    return (BitVec)vec_load(bytes, LANES);
}

INLINE void point_at_rows(Stored *stored, Tensor b, int64_t first) {
    UNROLL for (int i = 0; i < LANES; i++) stored->rows[i] = (char *)b.data + MIN(first + i, b.rows - 1) * b.stride;
}

/* Of the groups from `first` on. It may give a few more than `count`. */
INLINE void unpack_scales(Vec scales[MOST_GROUPS], const Stored *b, int64_t first, int count, Form f) {
    const int per_word = f == FORM_Q8 ? 2 : 1;
    const float unit = (f == FORM_NF4 ? 1 / 127.0f : 1) / (in_bytes(f) ? 1 : 256);
    int64_t offset = f == FORM_Q8 ? q8_scales_offset(b->cols) : nf4_scales_offset(b->cols);
    for (int group = 0; group < count; group += 4 * per_word) {
        BitVec words[4];
        vec_load_transposed(words, b->rows, offset + (first + group) * (4 / per_word));
        UNROLL for (int i = 0; i < 4 * per_word; i++) {
            BitVec word = words[i / per_word];
            scales[group + i] = unit * (Vec)(per_word == 1 ? word : i % 2 ? word & 0xffff0000 : word << 16);
        }
    }
}

INLINE void unpack_word(BitVec planes[4], BitVec word, const Stored *b, Form f) {
    const int byte_planes = f == FORM_NF4 ? 2 : 1;
    UNROLL for (int p = 0; p < byte_planes; p++) {
        BitVec bytes =
            f == FORM_NF4 ? vec_lookup_bytes(b->nf4_bytes, word >> 4 * p & 0x0f0f0f0f) : word ^ BYTE_BIAS * 0x01010101u;
        planes[p] = in_bytes(f) ? bytes : vec_even_bytes(bytes);
        planes[byte_planes + p] = vec_odd_bytes(bytes);
    }
}

/* Where in its group a plane of a stored word lies. */
INLINE int place_of(int plane, int word) { return plane * (STORED_GROUP_BYTES / 4) + word; }

INLINE void unpack_chunk(Panel *panel, int vector, const Stored *b, int64_t first, int groups, Form f) {
    unpack_scales(panel->scales[vector], b, first, groups, f);
    for (int64_t group = 0; group < groups; group++) {
        BitVec(*to)[WIDE] = panel->words + group * group_words(f);
        UNROLL for (int half = 0; half < 2; half++) {
            BitVec words[4], planes[4];
            vec_load_transposed(words, b->rows, (first + group) * STORED_GROUP_BYTES + 16 * half);
            UNROLL for (int i = 0; i < 4; i++) {
                unpack_word(planes, words[i], b, f);
                UNROLL for (int p = 0; p < planes_of(f); p++) to[place_of(p, 4 * half + i)][vector] = planes[p];
            }
        }
    }
}

/* ---- Any other b ---- */

/* From one group of b in F32, (MOST_GROUP, columns). */
INLINE void round_columns(Panel *panel, int vector, int group, Tensor b) {
    const float *from = float_row(b, 0) + vector * LANES;
    IntVec largest = {0};
    UNROLL for (int k = 0; k < MOST_GROUP; k++) {
        largest = vec_max_ints(largest, vec_magnitude_bits(vec_load(from + k * b.stride, LANES)));
    }
    Vec amax = usable_amax(largest), factor = (float)SHORT_LIMIT / amax;
    panel->scales[vector][group] = amax * (1.0f / SHORT_LIMIT);
    for (int word = 0; word < MOST_GROUP / 2; word++, from += 2 * b.stride) {
        BitVec low = vec_nearest_ints(vec_load(from, LANES), factor);
        BitVec high = vec_nearest_ints(vec_load(from + b.stride, LANES), factor);
        panel->words[group * (MOST_GROUP / 2) + word][vector] = (low & 0xffff) | high << 16;
    }
}
