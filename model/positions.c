#include "model/positions.h"

#include <math.h>

static float llama3_frequency(Rope rope, float frequency) {
    float waves = rope.original_context / (2 * (float)M_PI / frequency);
    if (waves > rope.fast) return frequency;
    if (waves < rope.slow) return frequency / rope.factor;
    float kept = (waves - rope.slow) / (rope.fast - rope.slow);
    return (1 - kept) * frequency / rope.factor + kept * frequency;
}

/* Which frequency turns this many times in the original context. */
static double yarn_index(Rope rope, int head_size, double turns) {
    return head_size * log(rope.original_context / (2 * M_PI * turns)) / (2 * log((double)rope.theta));
}

static float yarn_frequency(Rope rope, int head_size, int i, float wavelength) {
    double lo = yarn_index(rope, head_size, rope.fast), hi = yarn_index(rope, head_size, rope.slow);
    lo = MAX(rope.truncates ? floor(lo) : lo, 0);
    hi = MIN(rope.truncates ? ceil(hi) : hi, head_size - 1);
    float ramp = ((float)i - (float)lo) / (float)(hi == lo ? 0.001 : hi - lo), kept = 1 - MIN(MAX(ramp, 0), 1);
    return 1 / (rope.factor * wavelength) * (1 - kept) + 1 / wavelength * kept;
}

int32_t rope_stretch(Rope rope, int32_t length) {
    int32_t original = (int32_t)rope.original_context;
    return !rope_follows_length(rope) || length <= original ? 0 : rope.kind == ROPE_LONG ? original + 1 : length;
}

static float dynamic_theta(Rope rope, int size, int32_t length) {
    float growth = rope.factor * (float)length / rope.original_context - (rope.factor - 1);
    return rope.theta * (float)pow((double)growth, size / (size - 2.0));
}

void rope_frequencies(float *frequencies, Rope rope, int head_size, int32_t length) {
    int pairs = rope_pairs(rope, head_size), size = rope.kind == ROPE_PROPORTIONAL ? head_size : 2 * pairs;
    bool is_long = rope_stretch(rope, length);
    float theta = is_long && rope.kind == ROPE_DYNAMIC ? dynamic_theta(rope, size, length) : rope.theta;
    for (int i = 0; i < pairs; i++) {
        float wavelength = (float)pow((double)theta, (double)((float)(2 * i) / (float)size)); /* over 2 pi */
        switch (rope.kind) {
        case ROPE_LINEAR:
        case ROPE_PROPORTIONAL: frequencies[i] = 1 / wavelength / rope.factor; break;
        case ROPE_LLAMA3: frequencies[i] = llama3_frequency(rope, 1 / wavelength); break;
        case ROPE_YARN: frequencies[i] = yarn_frequency(rope, size, i, wavelength); break;
        case ROPE_LONG: frequencies[i] = 1 / (rope.divisors[is_long * pairs + i] * wavelength); break;
        default: frequencies[i] = 1 / wavelength;
        }
    }
}

float rope_query_scale(Rope rope, int32_t position) {
    return 1 + rope.query_growth * logf(1 + floorf((float)position / rope.original_context));
}

/* The heads past the largest power of two take the slopes that lie between those of the first. */
void alibi_slopes(float *slopes, int heads) {
    int power = 1;
    while (2 * power <= heads) power *= 2;
    for (int h = 0; h < heads; h++)
        slopes[h] = (float)exp2(h < power ? -8.0 * (h + 1) / power : -4.0 * (2 * (h - power) + 1) / power);
}
