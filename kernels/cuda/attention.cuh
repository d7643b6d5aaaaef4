/* What all the attention kernels share: their argument, the way to a key, and a softmax in base 2. */
#pragma once

#include "kernels/cuda/common.cuh"

/* Every kernel's one argument. */
struct Job {
    Attention a;
    AttentionGrads g; /* zeroed in the forward pass */
    int heads, group; /* query heads, and how many of them share a key head (GQA) */
};

/* Each does all the plan's query tiles, except that the first leaves out `decoded` of them, which the second does. */
void attention_forward_mma(Cuda *cuda, const Job *job, int decoded);
void attention_decode(Cuda *cuda, const Job *job);
void attention_forward_hopper(Cuda *cuda, const Job *job);            /* in place of the first */
void attention_forward_wide(Cuda *cuda, const Job *job, int decoded); /* likewise */
void attention_forward_fp32(Cuda *cuda, const Job *job);
/* Each stores dq, dk and dv and, if there are sinks, delta, which is out . dout. */
void attention_backward_mma(Cuda *cuda, const Job *job);
void attention_backward_hopper(Cuda *cuda, const Job *job);
void attention_backward_wide(Cuda *cuda, const Job *job);
void attention_backward_fp32(Cuda *cuda, const Job *job);

/* A larger head is wide: no warp has the registers for it, so WIDE_PARTS warps each take some of its columns. */
enum { MAX_WARP_HEAD = 256, WIDE_PARTS = 4, PART_WIDTH = MAX_HEAD_SIZE / WIDE_PARTS };
static inline bool is_wide(const Job *job) { return job->a.head_size > MAX_WARP_HEAD; }

/* Runs the statement with the constant `D`. */
#define WITH_HEAD_SIZE(size, ...) \
    {                             \
        constexpr int D = size;   \
        __VA_ARGS__;              \
    }

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

/* ---- Places ---- */

template <typename Elem> DEVICE Elem *head_at(const Job *job, Tensor t, int64_t row, int head) {
    return (Elem *)t.data + row * t.stride + head * job->a.head_size;
}

/* Into lse and delta. */
DEVICE int64_t statistic_index(const Job *job, int row, int head) { return head * job->a.q.rows + row; }

/* The row of k and v. Slots follow one another there up to the next multiple of TILE. */
DEVICE int key_row(const Job *job, int key_base, unsigned slot) {
    const int32_t *pages = job->a.plan.pages;
    return pages ? pages[key_base + slot / TILE] * TILE + slot % TILE : key_base + slot;
}

DEVICE bool sees(Span span, int slot) { return span.lo <= slot && slot < span.hi; }
/* Whether any query of the tile may see one of `count` slots, and whether every query sees them all. */
DEVICE bool touches(QueryTile tile, int slot, int count) { return slot < tile.hi && tile.lo < slot + count; }
DEVICE bool covers(QueryTile tile, int slot, int count) { return tile.full_lo <= slot && slot + count <= tile.full_hi; }

/* A tile's queries from its `first` on. With too few, `rows` is 0 or less. */
DEVICE QueryTile queries_from(QueryTile tile, int first) {
    tile.row += first;
    tile.slot += first;
    tile.rows -= first;
    return tile;
}

/* ---- ALiBi, the soft cap and dropout ---- */

/* Of an unscaled q . k, in its own units. tanh(x) = 1 - 2 / (1 + exp(2 x)). */
DEVICE float soft_capped(const Job *job, float product) {
    const float cap = job->a.cap * fast_reciprocal(job->a.scale);
    return cap - 2 * cap * fast_reciprocal(1 + fast_exp2(product * (2 * LOG2_E * fast_reciprocal(cap))));
}

/* The cap's derivative, from the capped score in base 2. It is 0 for a pair that is hidden. */
DEVICE float cap_slope(const Job *job, float score_base2) {
    const float t = score_base2 * (LN_2 * fast_reciprocal(job->a.cap));
    return fmaxf(1 - t * t, 0);
}

/* A head's slope, in the units of an unscaled q . k. */
DEVICE float unscaled_slope(const Job *job, int head) { return job->a.slopes[head] * fast_reciprocal(job->a.scale); }

DEVICE bool has_dropout(const Job *job) { return job->a.dropout.rate > 0; }
DEVICE float dropout_gain(const Job *job) { return fast_reciprocal(1 - job->a.dropout.rate); }
DEVICE bool keeps(const Job *job, int row, int head, int slot) {
    return dropout_keeps(dropout_key(job->a.dropout, row, head), slot, dropout_threshold(job->a.dropout));
}

/* ---- Online softmax: a row's, taken a few keys at a time ---- */

/* The weights so far are 2^(score - top). `top` starts finite, so that a row with no keys makes no NaN. */
struct OnlineSoftmax {
    float top = -3e38f, sum = 0;
};

/* Makes room for a score, and gives the factor that the earlier weights now need. */
DEVICE float raise_top(OnlineSoftmax *softmax, float score) {
    float top = fmaxf(softmax->top, score), factor = fast_exp2(softmax->top - top);
    softmax->top = top;
    softmax->sum *= factor;
    return factor;
}

/* Takes in the head's sink, stores lse if `stores_lse`, and gives the factor from weighted values to the output. */
DEVICE float finish_softmax(const Job *job, OnlineSoftmax softmax, int row, int head, bool stores_lse) {
    float factor = dropout_gain(job);
    if (job->a.sinks) {
        float sink = job->a.sinks[head] * LOG2_E;
        factor *= raise_top(&softmax, sink);
        softmax.sum += fast_exp2(sink - softmax.top);
    }
    float lse = softmax.sum == 0 ? INFINITY : (softmax.top + fast_log2(softmax.sum)) * LN_2;
    if (stores_lse && job->a.lse) job->a.lse[statistic_index(job, row, head)] = lse;
    return softmax.sum == 0 ? 0 : factor * fast_reciprocal(softmax.sum);
}
