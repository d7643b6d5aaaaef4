/* The constants through which positions reach attention: RoPE's frequencies, scaled or not, and ALiBi's slopes. */
#pragma once

#include "base/common.h"

typedef enum {
    ROPE_PLAIN,
    ROPE_LINEAR,
    ROPE_LLAMA3,
    ROPE_YARN,
    ROPE_PROPORTIONAL, /* as linear, but only the first `share` of a whole head's frequencies turn */
    ROPE_DYNAMIC,      /* dynamic NTK: theta grows with a sequence that is longer than the original context */
    ROPE_LONG,         /* LongRoPE: each frequency has one divisor for such a sequence, and one for a shorter */
} RopeKind;

/* Linear scaling divides all frequencies by `factor`. Llama 3's and YaRN keep a wave that turns more than `fast` times
 * in the original context, divide one that turns fewer than `slow` times, and blend between. */
typedef struct {
    RopeKind kind;
    float theta, factor, slow, fast, original_context;
    bool truncates;     /* YaRN: the blend starts and ends on whole frequencies */
    float gain;         /* multiplies what is rotated, in queries and keys alike; 0 for none */
    double share;       /* partial rotary: so much of a head is rotated; 0 for all */
    float *divisors;    /* LongRoPE: (2, pairs), the short sequences' first. The config owns them */
    float query_growth; /* Llama 4's attention temperature: see rope_query_scale */
} Rope;

/* How many pairs of a head's channels turn. */
static inline int rope_pairs(Rope rope, int head_size) { return (int)(head_size * (rope.share ? rope.share : 1)) / 2; }
static inline bool rope_is_partial(Rope rope) { return rope.share && rope.share < 1; }
/* If the whole head turns, the scores take the gain, squared, and 16-bit keys keep their range. */
static inline float rope_score_gain(Rope rope) { return rope.gain && !rope_is_partial(rope) ? rope.gain : 1; }
static inline float rope_table_gain(Rope rope) { return rope.gain && rope_is_partial(rope) ? rope.gain : 1; }
static inline bool rope_follows_length(Rope rope) { return rope.kind == ROPE_DYNAMIC || rope.kind == ROPE_LONG; }
/* Sequences of two lengths have the same frequencies if this is the same. It is 0 within the original context. */
int32_t rope_stretch(Rope rope, int32_t length);
/* rope_pairs of them, for a sequence of this length, rounded step by step as transformers rounds them. */
void rope_frequencies(float *frequencies, Rope rope, int head_size, int32_t length);
/* 1 + query_growth * log(1 + floor(position / original_context)). */
float rope_query_scale(Rope rope, int32_t position);
void alibi_slopes(float *slopes, int heads);
