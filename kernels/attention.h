/* Flash attention over packed sequences or a paged KV cache. kernels.h has the letters and the rules that all ops
 * follow. */
#pragma once

#include "kernels/dropout.h"
#include "kernels/tensor.h"
#include "kernels/tiles.h"

typedef struct Backend Backend;

/* ---- Plans. These depend on the back end's description alone, so one that only counts gives the same. ---- */

enum { LIST_ALIGNMENT = 16 };
static inline size_t list_bytes(int64_t count, size_t size) { return round_up(count * (int64_t)size, LIST_ALIGNMENT); }

/* The calls that a plan is to serve. */
typedef struct AttentionRequest {
    DType type;
    int heads, kv_heads, head_size;
    bool paged;        /* k and v are a paged KV cache: the caller sets the plan's `pages` */
    bool forward_only; /* no backward pass will follow */
    bool portable;     /* some calls have a cap or heads of another shape, which a back end's own lists cannot serve */
    bool same_shape;   /* plans with equal counts of rows and of tiles must differ only within their lists */
    /* Copies a list to the device, on LIST_ALIGNMENT bytes, and gives its address there. No list is empty. */
    const void *(*place)(void *context, const void *list, size_t bytes);
    void *context;
} AttentionRequest;

/* `spans` has one for each row of the segments. */
TilePlan attention_plan(const Backend *, const AttentionRequest *, const Segment *segments, int count,
                        const Span *spans);
/* The most that it places, for so many queries and keys in at most `segments` sequences. */
size_t attention_plan_bytes(const Backend *, const AttentionRequest *, int64_t rows, int64_t keys, int64_t segments);
/* The floats of scratch space that the backward pass of any such plan needs; often none. */
int64_t attention_scratch(const Backend *, const AttentionRequest *, int64_t rows, int64_t segments);

/* ---- Ops ---- */

/* For the query in slot i and head h, with the keys j of its span and the key head h / (H / KV):
 *     score_j = scale * q . k_j + slopes[h] * (j - i), or with a soft cap, cap * tanh(scale * q . k_j / cap)
 *     p_j     = exp(score_j) / (sum of exp(score) + exp(sinks[h]))
 *     out     = sum of dropout(p_j) * v_j
 * An empty span gives zeros. q and out are (N, H * D); k and v are (keys, KV * D). All have the compute type.
 * On the CPU, a cache may instead have a 16-bit type.
 * On a GPU, D is a multiple of 8 up to MAX_HEAD_SIZE, and rows start on 16 bytes. In a cache every number is finite. */
enum { MAX_HEAD_SIZE = 512 };
typedef struct {
    Tensor out, q, k, v;
    float *lse; /* (H, N), optional: log of each denominator, for the backward pass; +inf where it is 0 */
    int head_size;
    float scale;                 /* above 0 */
    float cap;                   /* 0 for none; never with slopes */
    const float *slopes, *sinks; /* (H), each optional */
    TilePlan plan;
    Dropout dropout;
    /* A decoding step: the plan and all keys before a query's own slot are from before the last upload, so a GPU may
     * read them while earlier ops still run. */
    bool decodes;
} Attention;
typedef void AttentionOp(Backend *, const Attention *);

/* Stores dq, dk and dv, which are shaped like q, k and v and overlap no input. Never behind a cache. */
typedef struct {
    Tensor dq, dk, dv, dout;
    float *dsinks;  /* (H), optional; added to */
    float *delta;   /* (H, N), scratch */
    Tensor scratch; /* one F32 row of attention_scratch floats, on 16 bytes */
    Tensor cos_sin; /* optional, where attention_can_rotate: dq is then rotated back, as RopeOp does */
} AttentionGrads;
/* Hopper's backward pass ends with a pass over dq, which RoPE's gradient can join. */
static inline bool attention_can_rotate(const Attention *a) { return a->plan.hopper.backward.count && a->k.rows; }
typedef void AttentionBackwardOp(Backend *, const AttentionGrads *, const Attention *);
