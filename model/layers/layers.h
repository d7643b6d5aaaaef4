/* The layers that models are made of. Each file holds one, forward beside backward. See tape.h for who holds what, and
 * block.c for the letters. Values have the compute type unless F32 is named. */
#pragma once

#include "model/layers/fusion.h"

/* ---- Embeddings ---- */

/* F32: each token's embedding. */
Var *embed_tokens(Tape *t);
/* F32: the listed rows of a table, or zeros where the list has NONE. */
Var *look_up(Tape *t, const Module *table, const int32_t *rows);
/* Per-layer embeddings (N, layers * P): each token's row of their table, and a projection of its embedding x, F32. */
Var *embed_layer_inputs(Tape *t, Var *x);
/* Adds each position's embedding, if there is a table, and applies the embeddings' dropout. F32. */
Var *embed_positions(Tape *t, Var *x);

/* ---- The residual stream, and norms ---- */

/* (N, C) in F32. A branch is not added until the next norm, which does both in one pass over memory. */
typedef struct {
    Var *sum, *branch;
    Dropout dropout; /* of the branch */
} Residual;

/* stream += dropout(branch). */
void residual_add(Tape *t, Residual *stream, Var *branch, Dropout dropout);
/* stream += norm(branch), for a branch that is deferred. */
void residual_add_normed(Tape *t, Residual *stream, Var *branch, const Module *norm);
/* stream *= the module's one number, which never trains. */
void residual_scale(Tape *t, Residual *stream, const Module *module);
/* norm(stream), or the stream as it is if the module has no weight. The stream goes on. */
Var *residual_norm(Tape *t, Residual *stream, const Module *norm);
/* The same, but the stream ends. */
Var *residual_final_norm(Tape *t, Residual *stream, const Module *norm);
/* The same with the model's final norm, for the LM head alone: in decoding it may be deferred, and join that. */
Var *head_norm(Tape *t, Residual *stream);
/* stream = norm(stream). */
void residual_renorm(Tape *t, Residual *stream, const Module *norm);
/* Adds the last branch, and gives the stream's value with the stream's hold. */
Var *residual_total(Tape *t, Residual *stream);
/* norm(x), for a branch's output (N, C). */
Var *branch_norm(Tape *t, Var *x, const Module *module);

/* ---- Linear layers and MLPs ---- */

/* x W^T + b, and its LoRA adapter's share. */
Var *linear(Tape *t, Var *x, const Module *module);
/* A branch's first matmul, linear(residual_norm(stream)), and its last. Their results may be deferred: see fusion.h. */
Var *norm_linear(Tape *t, Residual *stream, const Module *norm, const Module *module);
Var *linear_out(Tape *t, Var *x, const Module *module);
/* Finishes t->delayed, given its input, which it releases. */
void linear_finish_delayed(Tape *t, Tensor x);
/* The layer's two halves, on any rows of memory that the caller owns, and never in fp8. The backward stores dx, and
 * adds to the gradients of the weights that train. */
void linear_rows(Tape *t, Tensor y, Tensor x, const Module *module);
void linear_rows_backward(Tape *t, Tensor dx, Tensor dy, Tensor x, const Module *module);

/* The config's activation, which halves the width if it is gated (SwiGLU, GeGLU). */
Var *activate(Tape *t, Var *x);
/* The same numbers in another type. */
Var *cast(Tape *t, Var *x, DType type);
/* factor * x, where a factor of 0 is none. */
Var *scaled(Tape *t, Var *x, float factor);
/* [x | `count` columns of y from `first` on]. */
Var *append_columns(Tape *t, Var *x, Var *y, int64_t first, int64_t count);

/* ---- Mixture of experts (MoE) ---- */

/* A block's routed experts, which the router's logits (N, E) choose. */
Var *experts(Tape *t, Var *x, Var *logits, int layer);
/* sigmoid(gate) * x, for gate (N, 1). */
Var *sigmoid_gate(Tape *t, Var *x, Var *gate);
/* Between a training pass's forward and its backward: adds the load-balancing loss, if the model has one, to
 * step->loss_sum, and has the routers follow its gradient too. Each sequence has its own, which counts once for each of
 * its targets, so that packing changes nothing. */
void balancing_loss(Tape *t, StepState *step);

/* ---- Attention. These take (N, (H + 2 KV) D) = [q | k | v], or in some layers q and [k | v] apart. ---- */

Var *qk_norm(Tape *t, Var *qkv, int layer);
/* The same norm of each run of columns that is as wide as the module's weight. */
Var *grouped_norm(Tape *t, Var *x, const Module *module);
/* Fills the tape's cos_sin, once a pass and before its embeddings: see FusedLinear. */
void rope_prepare(Tape *t);
Var *rope(Tape *t, Var *qkv, int layer);
/* Multiplies each query by its row of the tape's query_scales. */
Var *scale_queries(Tape *t, Var *qkv);
/* Gives qkv back, of which only the queries are then defined. */
Var *kv_cache_write(Tape *t, Var *qkv, int layer);
/* (N, H D). Keys and values come from the KV cache if there is one, else from the last columns of the optional `kv`,
 * else from qkv. */
Var *attention(Tape *t, Var *qkv, Var *kv, int layer);

/* ---- For images. A list has an entry a row, or NONE. ---- */

/* The listed rows of x, or zeros. None may be listed twice. */
Var *select_rows(Tape *t, Var *x, const int32_t *rows);
/* In x's type. */
Var *add(Tape *t, Var *x, Var *y);
/* x times tanh of the module's one number, or 1 minus that; zero in the rows that the optional list leaves out. */
Var *tanh_gate(Tape *t, Var *x, const Module *module, bool complement, const int32_t *rows);
/* `wide` with `part` in its columns from `first` on. */
Var *set_columns(Tape *t, Var *wide, Var *part, int first);
/* x with the rows of SCOPE_IMAGES in place of its image tokens. */
Var *place_images(Tape *t, Var *x, Var *images);

/* ---- The LM head. It takes `capacity.head_rows` rows at a time, so logits never exist whole. It borrows x. ---- */

/* The lists are on the device, with an entry for each scored row. All but `losses` is optional. */
typedef struct {
    float *losses;               /* the cross-entropy of its target */
    float *hits;                 /* 1 if that is the likeliest token, and else 0 */
    const float *gradient_scale; /* given this, the head's backward runs too, and gives x its gradient */
    const float *weights;        /* the gradient is then that of the sum of weight * loss */
    /* For weights that depend on the losses: is called once those are all written, and before a weight is read. */
    void (*weigh)(void *context);
    void *context;
    /* Another model's pass over the same tokens, and its x. The loss is then a KL divergence: see KlDivergence. */
    Tape *teacher;
    Var *teacher_x;
    bool reverse;
} HeadLoss;

void lm_head_loss(Tape *t, Var *x, HeadLoss loss);
/* (count, V), F32, for at most head_rows of x's rows; with no list, its first ones. Release it to the tape. */
Tensor lm_head_logits(Tape *t, Var *x, const int32_t *rows, int64_t count);

/* ---- What the layers share ---- */

/* to[i] = from[rows[i]], and to[rows[i]] = from[i], as CopyRowsOp does. */
void gather_rows(Tape *t, Tensor to, Tensor from, const int32_t *rows);
void scatter_rows(Tape *t, Tensor to, const int32_t *rows, Tensor from);
/* A linear layer's three matmuls: y = x W^T + bias, dx = dy W, and dW += dy^T x. */
Matmul forward_matmul(Tensor y, Tensor x, Tensor w, Tensor bias);
Matmul dx_matmul(Tensor dx, Tensor dy, Tensor w);
Matmul dw_matmul(Tensor dw, Tensor dy, Tensor x);
/* Runs it, times `scale`. With `add`, the result is added to its output. */
void run_matmul(Tape *t, Matmul op, float scale, bool add);

Norm norm_of(const Tape *t, const Module *module);
static inline Tensor bias_of(const Module *module) { return module->bias ? module->bias->parts[0] : (Tensor){0}; }
static inline Tensor gradient_of(const Weight *weight) { return weight ? weight->gradient : (Tensor){0}; }
