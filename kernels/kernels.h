/* The whole device interface. A back end is a table of these ops; models are written once, above it.
 *
 * Letters: N rows (tokens), C channels, V vocabulary, H query heads, KV key heads, D head size.
 * Types:   a run has one compute type: F32 on the CPU; F32, BF16 or F16 on a GPU. Sums are F32 inside every op.
 * Memory:  tensors and arrays are in the device's memory, descriptors in the host's. Any tensor may have any size, zero
 *          rows included, and a stride, unless its op says otherwise. Ops never allocate: their scratch space is the
 *          back end's one workspace. They run in order, and may return before they have run.
 * Weights: the gradient of a weight is F32, and is added to unless the op says otherwise. */
#pragma once

#include "base/error.h"
#include "kernels/attention.h"
#include "kernels/dropout.h"
#include "kernels/tensor.h"

/* ---- Rows ---- */

/* For i < count: to[to_rows[i]] = dropout(from[from_rows[i]]), or += with `add`, between any two types.
 * A NULL list stands for i itself, and NONE in either list skips that i. Dropout takes i as the row.
 * to_rows may repeat a row only when adding to an F32 tensor, and a GPU then adds in any order unless the back end is
 * deterministic. With no lists, `to` may be `from`. */
typedef struct {
    Tensor to, from;
    const int32_t *to_rows, *from_rows;
    int64_t count;
    bool add;
    Dropout dropout;
    float scale; /* multiplies what is copied */
} CopyRows;
typedef void CopyRowsOp(Backend *, const CopyRows *);

/* total (1, C), F32 += the sum of the rows of x (N, C), compute type. This is a bias's gradient. */
typedef void SumRowsOp(Backend *, Tensor total, Tensor x);

/* *total += the sum of `count` numbers, or of their squares. */
typedef void SumOp(Backend *, double *total, const float *x, int64_t count, bool squares);

/* ---- Matmuls ---- */

typedef enum { ACT_RELU, ACT_GELU, ACT_GELU_TANH, ACT_SILU } Activation;

/* An op of training that joins a matmul, and so needs no pass over memory. Only where device_has_epilogues. */
typedef enum {
    EPILOGUE_NONE,
    EPILOGUE_ACTIVATION, /* out = f(the matmul), and aux receives what f's gradient needs */
    EPILOGUE_SLOPE,      /* out = the matmul times f's slope, from that aux */
    EPILOGUE_SUM_ROWS,   /* for a transposed a and an F32 out: aux (1, M), F32 = the sum of a's rows; it is not added */
} EpilogueKind;

/* With an activation there is no addend, nothing has a stride, and aux is (M, epilogue_aux_cols) of out's type. */
typedef struct {
    EpilogueKind kind;
    Activation f;
    Tensor aux;
} Epilogue;

enum { EPILOGUE_MULTIPLE = 8 };
static inline bool epilogue_takes(Activation f, int64_t cols) {
    return (f == ACT_RELU || f == ACT_GELU_TANH) && cols % EPILOGUE_MULTIPLE == 0;
}
/* GELU's aux is its input. ReLU's has a bit for each column, in rows of whole 16 bytes. */
static inline int64_t epilogue_aux_cols(Activation f, int64_t cols) {
    return f == ACT_RELU ? round_up(cols, 128) / 16 : cols;
}

/* out = alpha * a b + beta * addend + bias.
 * a is (M, K), or (K, M) when transposed; b is (K, N), or (N, K) when transposed, as a layer's weights are.
 * a and b have the compute type, and out has that or F32. On the CPU b may also be 16-bit, and anywhere a
 * transposed b may be Q8.
 * addend is optional, has out's type and stride, and may be out itself. bias is optional: (1, N), of out's type.
 * Where device_has_fp8, a and b may instead be fp8, with their scales. Then b alone is transposed, N is a multiple of
 * FP8_MULTIPLE, at most one is E5M2, and only a BF16 out has a bias. */
typedef struct {
    Tensor out, a, b, addend, bias;
    bool transpose_a, transpose_b;
    float alpha, beta;
    const Fp8Scale *a_scale, *b_scale;
    Epilogue epilogue;
} Matmul;
typedef void MatmulOp(Backend *, const Matmul *);

typedef enum {
    FP8_OF_TENSOR,     /* `from` itself */
    FP8_OF_ACTIVATION, /* ActivationOp's y for x = from; into E4M3 */
    FP8_OF_GRADIENT,   /* ActivationBackwardOp's dx for x = from; into E5M2 */
} Fp8Source;

/* Per-tensor fp8 quantization with current scaling. Rounds the source (N, C), which is BF16 or as if stored in that, to
 * the nearest fp8 numbers: into plain (N, C), into transposed (C, N rounded up to FP8_MULTIPLE, the rest zeros), or
 * into both, which then have one type. What is not finite spoils any matmul.
 *
 * The scale is the least that holds the amax: a power of 2 for E4M3, and of 16 for E5M2. The amax is known, unless
 * there is a `guess`. The op then rounds by the guess as it finds the amax, rounds again if that gives another scale,
 * and leaves the scale as the next guess. So it has the speed of delayed scaling, but no result depends on the guess.
 */
typedef struct {
    Tensor plain, transposed, from;
    Fp8Source source;
    Activation f;
    Tensor dy;
    Fp8Scale *scale;
    float *guess;
    const float *bound; /* optional, in place of the amax: the scale is then this times a power of 2 */
    Tensor sums;        /* optional, and not for a gated source: (1, C), F32 += the sum of the source's rows */
} ToFp8;
typedef void ToFp8Op(Backend *, const ToFp8 *);

/* ---- Residual stream and norms ---- */

typedef enum { NORM_LAYER, NORM_RMS } NormKind;

/* LayerNorm or RMSNorm of a row: (offset + weight) * normalised(x) + bias. weight and the optional bias are (C), F32.
 */
typedef struct {
    Tensor weight, bias;
    NormKind kind;
    float eps, offset;
} Norm;

/* A residual add fused with a norm: sum = x + dropout(branch), then y = norm(sum).
 * All are (N, C), with no stride. x and sum are F32; branch and y have the compute type. sum may be x. With no y, only
 * the sum is made. With no branch there is no sum: x is normalised, and y may be F32 too. */
typedef struct {
    Tensor y, sum, x, branch;
    Norm norm;
    Dropout dropout;
    bool adds;   /* with no branch and an F32 y: y += norm(x), which adds a post-normed branch to the stream */
    float *amax; /* optional, of y: see Fp8Scale */
} AddNorm;
typedef void AddNormOp(Backend *, const AddNorm *);

/* dsum = (dsum, if `add`) + what dy gives through the norm of `sum`; then dbranch = dropout(dsum).
 * dsum is F32 and is also x's gradient. The row statistics are recomputed from `sum`.
 * dy is absent if y was, and then so are sum and the norm. dbranch is optional and may be dy.
 * dweight and dbias are optional. So are these, which save passes of their own:
 *   y             with dy: is recomputed, and overlaps nothing
 *   dbranch_sum   (1, C), F32 += the sum of dbranch's rows
 *   amax          with dy: of dbranch */
typedef struct {
    Tensor dsum, dbranch, dweight, dbias, dy, sum;
    bool add;
    Norm norm;
    Dropout dropout;
    Tensor y, dbranch_sum;
    float *amax;
} AddNormBackward;
typedef void AddNormBackwardOp(Backend *, const AddNormBackward *);

/* QK norm: an RMSNorm of each head by itself. x and y are (N, any), in the compute type; y may be x. The first
 * `query_heads` take offset + q_weight, the next `key_heads` offset + k_weight, and the next `value_heads` no weight.
 * The rest is copied. The weights are F32, and a head is as wide as its weight, or a value's as k_weight.
 * On a GPU, all widths are multiples of 8 and rows start on 16 bytes.
 * In decoding, y is x and the op may go on as a FusedLinear does: it rotates the queries and keys, and writes the last
 * cache.cols columns, which start with a head, to the KV cache. Those columns of y are then left undefined. */
typedef struct {
    Tensor x, q_weight, k_weight;
    int query_heads, key_heads, value_heads;
    float eps, offset;
    Tensor cos_sin, cache;
    const int32_t *cache_rows;
} QkNorm;

typedef struct {
    int first, size; /* its columns */
    const float *weight;
} NormedHead;
PORTABLE int normed_heads(const QkNorm *n) { return n->query_heads + n->key_heads + n->value_heads; }
PORTABLE NormedHead normed_head(const QkNorm *n, int i) {
    int later = i - n->query_heads, Dq = (int)n->q_weight.cols, Dk = (int)n->k_weight.cols;
    const void *weight = later < 0 ? n->q_weight.data : later < n->key_heads ? n->k_weight.data : NULL;
    NormedHead head = {later < 0 ? i * Dq : n->query_heads * Dq + later * Dk, later < 0 ? Dq : Dk,
                       (const float *)weight};
    return head;
}

typedef void QkNormOp(Backend *, Tensor y, const QkNorm *);
/* Replaces dy by dx. The weights' gradients are optional. */
typedef void QkNormBackwardOp(Backend *, Tensor dy, Tensor dq_weight, Tensor dk_weight, const QkNorm *);

/* ---- Activations ---- */

/* y (N, F) = f(x) for x (N, F), or f(gate) * up for x (N, 2F) = [gate | up]. Compute type, no stride.
 * `amax` is optional, and of y: see Fp8Scale. */
typedef void ActivationOp(Backend *, Tensor y, Tensor x, Activation f, float *amax);

/* dx has x's shape, and may be x, or dy if that has the shape too. The rest is optional, and saves passes of its own:
 * y is recomputed, and may be dy; dx_sum (1, x.cols), F32 += the sum of dx's rows; `amax` is of dx. */
typedef struct {
    Tensor dx, dy, x;
    Activation f;
    Tensor y, dx_sum;
    float *amax;
} ActivationBackward;
typedef void ActivationBackwardOp(Backend *, const ActivationBackward *);

/* A learned factor on every number: tanh(*gate), or 1 minus that. Where the optional list has NONE, a row's is 0. */
typedef struct {
    const float *gate;
    bool complement;
    const int32_t *rows;
} TanhGate;
/* y = factor * x. Both have the compute type or F32, and y may be x. */
typedef void TanhGateOp(Backend *, Tensor y, Tensor x, TanhGate);
/* Adds the gate's gradient to *dgate. x's is TanhGateOp of dy. */
typedef void TanhGateGradientOp(Backend *, float *dgate, Tensor dy, Tensor x, TanhGate);

/* A factor for each row: the one number in its row of `factors`. A stride of 0
 * gives all rows the same. The factors have the compute type or F32. */
typedef struct {
    Tensor factors;
    bool sigmoid; /* of the number */
} RowFactors;
/* y = factor * x. Both have the compute type or F32, and y may be x. */
typedef void ScaleRowsOp(Backend *, Tensor y, Tensor x, RowFactors);
/* Stores dgate (N, 1) for y = sigmoid(gate) * x. x's gradient is ScaleRowsOp of dy. */
typedef void SigmoidGateGradientOp(Backend *, Tensor dgate, Tensor dy, Tensor x, Tensor gate);

/* Logit soft-capping: y = cap * tanh(x / cap). Both have the compute type or F32, and y may be x. */
typedef void SoftCapOp(Backend *, Tensor y, Tensor x, float cap);
/* Replaces dy by dx. */
typedef void SoftCapBackwardOp(Backend *, Tensor dy, Tensor x, float cap);

/* ---- Rotary position embedding (RoPE) ---- */

/* cos_sin (N, D), F32 = gain * [cos | sin] of the F32 products positions[n] * frequencies[n][i]. `frequencies` is F32,
 * and a stride of 0 gives all rows the same. If it has fewer than D / 2 columns, the other pairs get 1 and 0. */
typedef struct {
    Tensor cos_sin, frequencies;
    const int32_t *positions;
    float gain;
} RopeCosSin;
typedef void RopeCosSinOp(Backend *, const RopeCosSin *);
/* Rotates each head of x (N, heads * D) in place, pairing element i with i + D / 2. `back` undoes it: the gradient. */
typedef void RopeOp(Backend *, Tensor x, Tensor cos_sin, bool back);

/* ---- A linear layer, fused with the ops around it ---- */

/* A LoRA adapter's share of a matmul, given h = x A^T. Each piece adds scale * h_i B_i^T to some of the outputs. Both
 * tensors have the compute type. */
enum { MAX_LOW_RANK_PIECES = 3 };
typedef struct {
    Tensor h, b; /* (N, the ranks of all pieces), and (the outputs of all pieces, rank) */
    float scale;
    struct {
        int32_t output, outputs; /* the first, and how many: 0 for a piece that is absent */
        int32_t h_col, b_row;
    } pieces[MAX_LOW_RANK_PIECES];
} LowRank;

/* For decoding, where launches and passes over memory cost more than arithmetic. It gives what the plain ops give, to
 * rounding, in this order; each part is optional.
 *   norm        x is the F32 residual stream, and is normalised first; else x has the compute type
 *   matmul      scale * x weight^T + bias, where a scale of 0 is none; weight (outputs, inputs) has the compute type or
 *               is Q8, and bias the compute type
 *   low_rank    is added
 *   cos_sin     the first `rotated` columns are rotated, as RopeOp does
 *   cache       the last cache.cols columns go to row cache_rows[n] of the KV cache, unless that is NONE; those
 *               columns of `out` are then left undefined
 *   activates   as ActivationOp, which halves the columns if out has half of weight's rows; never with RoPE or a cache
 *   adds        out is the F32 residual stream, and is added to; never with any part but the matmul and low_rank
 * With no part but the first three, out may be F32 too, as logits are. All but x, h and out may be read while
 * earlier ops still run: between an op that writes them and this one there must be a copy_rows or an upload. */
typedef struct {
    DType compute;
    float scale;
    Tensor out, x, weight, bias;
    Norm norm;
    Tensor cos_sin, cache;
    int64_t rotated;
    const int32_t *cache_rows;
    bool activates, adds;
    Activation activation;
    LowRank low_rank;
} FusedLinear;
typedef void FusedLinearOp(Backend *, const FusedLinear *);

/* ---- Mixture of experts (MoE) ---- */

/* Top-k routing: each of N tokens goes to K of E experts. A visit is one such pair of token and expert. The N * K
 * visits are sorted by expert and then by token, and a tensor of visits has a row for each in that order. */
enum { MAX_EXPERTS = 512, MAX_CHOSEN = 16 };
typedef struct {
    int32_t experts, chosen; /* E and K */
    int32_t *starts;         /* (E + 1): expert e has the visits from starts[e] to starts[e + 1] */
    int32_t *tokens;         /* (N * K): the token of each visit */
    int32_t *visits;         /* (N, K): each token's visits, its best expert first */
    float *shares;           /* (N, K): its routing weights, the softmax of its chosen logits */

    /* The rest is optional. */
    float *probabilities; /* (N, E): the softmax of all its logits. The next two need it */
    bool over_all;        /* the shares are those probabilities, and so sum to less than 1 */
    float *load;          /* (N, 2 E) += [1 for each chosen expert | the probabilities] */
    const float *scales;  /* (E): a share is multiplied by its expert's */
    float *gains;         /* (N, K), with scales: each choice's */
} Routing;

/* Fills the arrays from logits (N, E), compute type. Among equals the lowest expert wins. Logits that are not finite
 * still give a valid routing, with NaN shares. */
typedef void RouteOp(Backend *, const Routing *, Tensor logits);

/* A grouped matmul: a Matmul for each expert, with alpha = 1. The experts' matrices are stacked, (E * outputs, inputs),
 * in the compute type or MXFP4, and on the CPU also 16-bit. There are three forms:
 *   transpose_b   out (visits, outputs) = a b^T + bias, with bias (E, outputs) optional; b may also be Q8
 *   neither       out (visits, inputs) = a b
 *   transpose_a   out (E * outputs, inputs), F32, += a^T b, where a and b are tensors of visits; the addend is out
 * host_starts (E + 1) is host memory, zeroed with each new routing. The op may wait for the device to fill it, which
 * serves the routing's later matmuls too. A decoding step must never wait, and passes NULL. */
typedef void ExpertMatmulOp(Backend *, const Matmul *, const Routing *, int32_t *host_starts);
/* totals (E, C), F32 += the sum of each expert's rows of x (visits, C). */
typedef void ExpertSumRowsOp(Backend *, Tensor totals, Tensor x, const Routing *);

/* gpt-oss's clamped SwiGLU. x (visits, 2F) alternates gate and up. With g = min(gate, 7) and u = clamp(up, -7, 7):
 * y (visits, F) = (u + 1) * g * sigmoid(1.702 g). What is clamped has no gradient. Compute type, no stride.
 * dx may be x. */
typedef void ExpertActivationOp(Backend *, Tensor y, Tensor x);
typedef void ExpertActivationBackwardOp(Backend *, Tensor dx, Tensor dy, Tensor x);

/* y (N, C) = the sum of each token's rows of x (visits, C), each times its share and gain if `weighted`. Compute
 * type. */
typedef void CombineOp(Backend *, Tensor y, Tensor x, const Routing *, bool weighted);
/* For the weighted sum: stores dx, which may be x, and dlogits (N, E). These are optional:
 *   dscales   (N, E), compute type: receives each token's part of the scales' gradient
 *   slopes    (N, E), F32: times *slope_scale, a further gradient of the routing's probabilities */
typedef struct {
    Tensor dx, dlogits, dy, x;
    Routing routing;
    Tensor dscales, slopes;
    const float *slope_scale;
} CombineBackward;
typedef void CombineBackwardOp(Backend *, const CombineBackward *);

/* The load-balancing loss of the Switch Transformer, for each sequence. With c and p the sums of the two halves of the
 * routings' load (N, 2 E) over its rows, losses[i] = weight * c . p. The first half of each row then becomes
 * weight * c, which is the loss's gradient for each of that token's probabilities. */
typedef struct {
    int32_t first, count;
    float weight;
} BalancedRows;
typedef struct {
    float *losses;
    Tensor load;
    const BalancedRows *sequences;
    int32_t count;
} Balance;
typedef void BalanceOp(Backend *, const Balance *);

/* ---- Loss ---- */

/* losses[n] = -log softmax(logits[n])[targets[n]]. logits is (N, V), F32 or the compute type.
 * Given `gradient_scale`, the logits are replaced by *gradient_scale times their gradient, and the columns from V to
 * the stride by zeros: the vocabulary is padded for the matmuls' sake. `weights` (N) is optional, and multiplies each
 * row's gradient but not its loss. */
typedef void CrossEntropyOp(Backend *, float *losses, Tensor logits, const int32_t *targets, const float *weights,
                            const float *gradient_scale);

/* With p = softmax(teacher[n]) and q = softmax(logits[n]): losses[n] = KL(p, q) = the sum of p log(p / q), or KL(q, p)
 * if `reverse`. Both are (N, V), and on a GPU their types may differ. The gradient is as for the cross-entropy. */
typedef struct {
    float *losses;
    Tensor logits, teacher;
    bool reverse;
    const float *gradient_scale;
} KlDivergence;
typedef void KlDivergenceOp(Backend *, const KlDivergence *);

/* hits[n] = 1 if targets[n] is the likeliest token of logits[n], the lowest id among equals, and else 0. The logits are
 * as for the cross-entropy, and every row has a target. */
typedef void TopHitsOp(Backend *, float *hits, Tensor logits, const int32_t *targets);

/* ---- Optimizers ---- */

/* What changes from step to step. It lives on the device, so that no op waits for the host. */
typedef struct {
    double loss_sum, gradient_squares; /* summed during the step, by SumOp */
    double hit_sum;                    /* and during validation */
    float gradient_scale;              /* loss_scale / the step's targets */
    float loss_scale, clip, rate;      /* fp16's loss scaling, the gradient norm's limit, and the learning rate */
    float correction1, correction2;    /* Adam's bias corrections, 1 - beta^t */
} StepState;

/* What every gradient is multiplied by, to undo the loss scale and to clip. 0 means that the step is skipped. */
PORTABLE float gradient_factor(const StepState *s) {
    float norm = (float)__builtin_sqrt(s->gradient_squares) / s->loss_scale;
    if (!(norm <= 3e38f)) return 0;
    return (s->clip > 0 ? MIN(1.0f, s->clip / (norm + 1e-6f)) : 1.0f) / s->loss_scale;
}

/* A run of `count` weights. An update uses their gradients up, and in a skipped step changes nothing else. */
typedef struct {
    float *weights, *gradients, *mean, *variance;
    void *rounded; /* optional: receives the new weights in `rounded_type` */
    DType rounded_type;
    int64_t count;
    float beta1, beta2, eps, decay;
    const StepState *step;
    float rate_scale;      /* multiplies the step's rate */
    bool leaves_gradients; /* undefined, where it would otherwise clear them */
} Update;

PORTABLE float update_rate(const Update *u) { return u->rate_scale * u->step->rate; }

/* As torch.optim.AdamW. */
typedef void AdamWOp(Backend *, const Update *);

/* Muon for one matrix, before and after the Newton-Schulz matmuls orthogonalise `direction` (compute type, no stride).
 * First: mean += (1 - beta1) * (g - mean), u = g + beta1 * (mean - g), direction = u / max(|u|, eps).
 * A skipped step gives zeros. Last: weights = weights * (1 - rate * decay) - rate * gain * direction. */
typedef void MuonDirectionOp(Backend *, Tensor direction, const Update *);
typedef void MuonApplyOp(Backend *, Tensor direction, const Update *, float gain);

/* ---- Sampling ---- */

/* Applied in this order, as transformers does. Tokens that tie with the last one kept are kept too. */
typedef struct {
    float repetition_penalty; /* divides a seen token's logit if that is positive, else multiplies it; 1: off */
    float temperature;        /* 0: take the likeliest token, the lowest id among equals, and ignore the rest */
    int32_t top_k;            /* 0: off */
    float top_p, min_p;       /* 1 and 0: off */
    uint32_t key;             /* of this draw */
} SampleRule;

typedef struct {
    int32_t token;
    float logprob; /* under the raw logits, over all V; not finite if they are not */
} Scored;

/* Picks a token for each row of logits (N, V), F32, which it may overwrite. The pick is the kept token with the largest
 * logit / temperature - log(-log(random_unit(random_bits(key, token)))): the Gumbel-max trick, an exact draw that
 * needs no sort and that rounding seldom changes. A set of tokens is a bitmask of ceil(V / 32) words, with token t at
 * bit t % 32 of word t / 32. */
typedef struct {
    Scored *picks; /* (N) */
    Tensor logits;
    const SampleRule *rules; /* (N) */
    uint32_t *seen;          /* a set for each row, used only where the penalty is not 1; the pick joins it */
    const uint32_t *allowed; /* optional: no other token is picked */
    int64_t allowed_stride;  /* the words from one row's allowed set to the next; 0 for one set that all share */
    int32_t *tokens;         /* (N), optional: the picked ids again, as the next pass takes them; always below V */
} Sample;
typedef void SampleOp(Backend *, const Sample *);

/* top (N, k): each row's k likeliest tokens, in order, the lowest id first among equals. logits is F32; k <= V. */
typedef void TopTokensOp(Backend *, Scored *top, int k, Tensor logits);

/* ---- Back ends ---- */

/* The ops that every back end has. The CPU's matmul is cpu_matmul, a GPU's is cuda_matmul, and so on. */
#define COMMON_OPS(X)                                         \
    X(CopyRowsOp, copy_rows)                                  \
    X(SumRowsOp, sum_rows)                                    \
    X(SumOp, sum)                                             \
    X(MatmulOp, matmul)                                       \
    X(AddNormOp, add_norm)                                    \
    X(AddNormBackwardOp, add_norm_backward)                   \
    X(ActivationOp, activation)                               \
    X(ActivationBackwardOp, activation_backward)              \
    X(TanhGateOp, tanh_gate)                                  \
    X(TanhGateGradientOp, tanh_gate_gradient)                 \
    X(ScaleRowsOp, scale_rows)                                \
    X(SigmoidGateGradientOp, sigmoid_gate_gradient)           \
    X(SoftCapOp, soft_cap)                                    \
    X(SoftCapBackwardOp, soft_cap_backward)                   \
    X(RopeCosSinOp, rope_cos_sin)                             \
    X(RopeOp, rope)                                           \
    X(AttentionOp, attention)                                 \
    X(AttentionBackwardOp, attention_backward)                \
    X(QkNormOp, qk_norm)                                      \
    X(QkNormBackwardOp, qk_norm_backward)                     \
    X(RouteOp, route)                                         \
    X(ExpertMatmulOp, expert_matmul)                          \
    X(ExpertSumRowsOp, expert_sum_rows)                       \
    X(ExpertActivationOp, expert_activation)                  \
    X(ExpertActivationBackwardOp, expert_activation_backward) \
    X(CombineOp, combine)                                     \
    X(CombineBackwardOp, combine_backward)                    \
    X(BalanceOp, balance)                                     \
    X(CrossEntropyOp, cross_entropy)                          \
    X(KlDivergenceOp, kl_divergence)                          \
    X(TopHitsOp, top_hits)                                    \
    X(AdamWOp, adamw)                                         \
    X(MuonDirectionOp, muon_direction)                        \
    X(MuonApplyOp, muon_apply)                                \
    X(SampleOp, sample)                                       \
    X(TopTokensOp, top_tokens)
#define OP_FIELD(Op, name) Op *name; /* NOLINT(bugprone-macro-parentheses) */

typedef struct {
    void *(*reserve)(Backend *, size_t bytes); /* zeroed, aligned to 256 bytes; NULL when there is no room */
    void (*release)(Backend *, void *memory, size_t bytes);
    void (*zero)(Backend *, void *memory, size_t bytes);
    void (*upload)(Backend *, void *to, const void *from, size_t bytes);   /* `from` is free again on return */
    void (*download)(Backend *, void *to, const void *from, size_t bytes); /* waits for all earlier ops */
    size_t (*bytes_free)(Backend *);                                       /* as the system reports it now */
    void (*close)(Backend *);
    /* Optional: readies the libraries for a model of this width on another thread, while its weights load. */
    void (*warm_up)(Backend *, DType compute, int64_t width);

    /* CUDA graphs, optional; see graph_replay. If replay returns true it has run the key's ops as one graph. If not,
     * the caller runs them, and then calls replay_end. Releasing any memory forgets every key. */
    bool (*replay)(Backend *, uint64_t key);
    void (*replay_end)(Backend *);

    /* Only on a GPU, before it trains: the self-check of the epilogues that a model with this activation takes. It is
     * not part of opening, since generation should not wait for the library to load their kernels. */
    void (*check_epilogues)(Backend *, Activation f);

    ToFp8Op *to_fp8;             /* only where device_has_fp8 */
    FusedLinearOp *fused_linear; /* only for what device_fuses accepts */
    COMMON_OPS(OP_FIELD)
} Ops;

/* The rows of a FusedLinear: those that a GPU's GEMV takes at once, and the most on any device. */
enum { FEW_ROWS = 16, MAX_FUSED_ROWS = 64 };

enum { GPU_WORKSPACE_BYTES = 32 << 20, GPU_PAGE_BYTES = 2 << 20 };

/* All that the memory plan needs to know, so that it can be made for a device that is not there. */
typedef struct {
    char name[128];
    int capability;          /* a GPU's, such as 75 or 90; 0 for the CPU */
    int processors;          /* a GPU's multiprocessors, or the CPU's threads */
    size_t memory_bytes;     /* in all */
    size_t workspace_bytes;  /* what the back end reserves for itself when it opens */
    size_t granularity;      /* a reservation takes a multiple of this at once; 0: only what is touched takes memory */
    bool asynchronous;       /* ops are queued, so it idles whenever the host waits for a result */
    int vocab_multiple;      /* the LM head is padded to a multiple of this many rows, for aligned matmuls */
    int head_size_multiple;  /* attention takes only such head sizes */
    bool host_memory;        /* its memory is the host's, so it can read a mapped file in place and needs no copies */
    int efficient_rows;      /* enough to keep a large matmul efficient */
    int saturating_numbers;  /* activations that keep one processor busy; 0 if only the count of rows matters */
    int fused_rows;          /* the most in a FusedLinear */
    int small_matrix_bytes;  /* for each processor: weights that are cheap to read from the cache once for every GEMV */
    bool old_library;        /* its cuBLAS has no fp8 for it */
    bool portable_decoding;  /* the kernels for a few rows are off, and the general ones serve */
    bool portable_attention; /* likewise, the attention kernels of its own architecture */
    bool portable_epilogues; /* a matmul's epilogue is always a pass of its own */
    int failed_checks;       /* fast paths that failed their self-check, and are off */
} Device;

/* The fields that are the same for every GPU, present or absent. */
#define GPU_TRAITS                                                                                          \
    .workspace_bytes = GPU_WORKSPACE_BYTES, .granularity = GPU_PAGE_BYTES, .asynchronous = true,            \
    .vocab_multiple = 128, .head_size_multiple = 8, .efficient_rows = 4096, .saturating_numbers = 96 << 10, \
    .fused_rows = MAX_FUSED_ROWS, .small_matrix_bytes = 48 << 10

/* With no ops it only counts: see backend_counting. A real back end keeps its own state behind this. */
struct Backend {
    const Ops *ops;
    Device device;
    bool deterministic; /* the caller's to set: no atomics, and no algorithm chosen by timing */
    int64_t steps;      /* counted by the caller, once it has waited for each. A matmul that recurs is autotuned */
};

#define RUN(backend, op, ...) ((backend)->ops ? (backend)->ops->op(backend, __VA_ARGS__) : (void)0)

static inline bool is_gpu(const Device *device) { return device->capability != 0; }

static inline bool device_has_fp8(const Device *device) { return device->capability >= 89 && !device->old_library; }

/* Not in F32, for which the library's GELU is not exact enough. */
static inline bool device_has_epilogues(const Device *device, DType compute) {
    return is_gpu(device) && compute != F32;
}

static inline bool backend_has_graphs(const Backend *backend) { return backend->ops && backend->ops->replay; }

/* Replays the key's CUDA graph and returns true. Or else the caller runs the ops, which may be captured as that graph,
 * and then calls graph_end. It promises that they are the same, to the last argument, whenever the key is, and that
 * none uploads or downloads. With NO_GRAPH, or a back end that has no graphs, they simply run. */
enum { NO_GRAPH = 0 };
static inline bool graph_replay(Backend *backend, uint64_t key) {
    return key != NO_GRAPH && backend_has_graphs(backend) && backend->ops->replay(backend, key);
}
static inline void graph_end(Backend *backend, uint64_t key) {
    if (key != NO_GRAPH && backend_has_graphs(backend)) backend->ops->replay_end(backend);
}

/* Whether the back end takes a FusedLinear of this shape. What it declines, the layers compose from plain ops. */
static inline bool device_fuses(const Device *device, DType compute, int64_t rows, int64_t inputs) {
    return is_gpu(device) && !device->portable_decoding && compute != F32 && rows <= device->fused_rows &&
           inputs % 8 == 0;
}

/* threads = 0 takes every core that the process may use. */
Backend *backend_cpu(int threads);
/* 0 with no GPU, no driver or a build without CUDA; `why` then says which. It never loads cuBLASLt. */
int cuda_device_count(Error *why);
/* Whether a driver is there but is too old or cannot start, so that a GPU may be going unused. */
bool cuda_driver_fails(void);
Backend *backend_cuda(int ordinal, Error *err);

/* For a dry run: a copy that runs no op, so that a real step over it measures that step's memory. Needs no closing. */
static inline Backend backend_counting(const Backend *like) {
    Backend backend = *like;
    backend.ops = NULL;
    return backend;
}
static inline void backend_warm_up(Backend *backend, DType compute, int64_t width) {
    if (backend->ops && backend->ops->warm_up) backend->ops->warm_up(backend, compute, width);
}
static inline void backend_close(Backend *backend) {
    if (backend && backend->ops) backend->ops->close(backend);
}
