/* Reverse-mode autodiff over one pass of a batch through a model. Layers run eagerly; in training each also records a
 * node, whose hand-written backward the tape calls later.
 *
 * Values are reference-counted: a layer takes over its caller's hold on each input, and the caller holds each output. A
 * value goes back to the arena with its last hold, so nothing outlives its last use. To reuse one, hold it first. */
#pragma once

#include "model/batch.h"
#include "model/weights.h"

typedef struct Tape Tape;

/* All modes run the same layers. These are all the ways in which they differ. */
typedef enum {
    TAPE_TRAIN,    /* with dropout, and fp8 if the model asks for it; nodes are recorded */
    TAPE_EVALUATE, /* the same pass with none of those */
    TAPE_PREFILL,  /* attention goes through the KV cache, matmuls may be fused, and the logits are F32 */
    TAPE_DECODE,   /* as prefill, with one row a sequence; no op waits for the device, so a CUDA graph can hold it */
} TapeMode;

/* A tensor in fp8, in either layout or in both: see ToFp8. */
typedef struct {
    Tensor plain, transposed;
    Fp8Scale *scale;
} Fp8Copy;

/* An activation, with a row for each token, and its gradient while there is one. */
typedef struct {
    Tensor value, gradient;
    int holds;
    bool taken_over;                  /* an op has worked in place, so the memory now belongs to its output */
    bool is_constant;                 /* nothing before it learns, so it takes no gradient */
    size_t producer;                  /* if a node can recompute it, 1 + that node's index; else 0 */
    Fp8Scale *scale, *gradient_scale; /* optional: they have the amax of the two tensors */
    Tensor bias_gradient;             /* of the layer that made it; a backward op that also sums the rows takes this */
    Tensor cos_sin; /* of the RoPE that made it; a backward op that also rotates the queries' gradient takes this */
    Fp8Copy rounded_gradient; /* in place of `gradient`, where only fp8 matmuls will read that */
} Var;

/* The delayed weight gradient. A linear layer's dW += dy^T x needs its input x. Where x comes straight from a norm or
 * an activation, it need not be kept: that layer's backward runs next, reads its own input anyway, and can write x
 * again on the way. So dW waits for it, in t->delayed. In an MLP:
 *
 *     forward    hidden = activate(up)     keeps up
 *                y = linear(hidden)        keeps nothing, so hidden is freed
 *     backward   linear                    dhidden = dy W, and t->delayed = {dW, dy}
 *                activate                  one kernel gives dup and hidden
 *                linear_finish_delayed     dW += dy^T hidden
 *
 * The rule: the backward of a node that has `recompute` must finish a delayed gradient if it finds one. */
typedef struct {
    Tensor dw; /* absent if there is none */
    Tensor dy;
    bool adds;    /* or else dw is stale, and is overwritten */
    Tensor dbias; /* optional: receives the sum of dy's rows */
} WeightGradient;

/* A matmul that has not been launched, since its neighbours may still join it: see layers/fusion.h. */
typedef struct {
    FusedLinear op;
    Var *input;
    const Module *module;
    QkNorm heads; /* a norm between the matmul and RoPE, if it has weights */
} Fusion;

/* Called around each block, so that its weights can arrive and its gradients leave, as in FSDP. `depth` is the block's
 * place among all, the tower's first. A block that is recomputed runs again between the last two events. */
typedef enum { BEFORE_FORWARD, BEFORE_BACKWARD, AFTER_BACKWARD } BlockEvent;
typedef struct {
    void (*call)(void *context, BlockEvent event, int depth);
    void *context;
} BlockHook;

/* A pass has up to three sets of rows. Layers work on whichever the tape has entered. */
typedef enum {
    SCOPE_TEXT,
    SCOPE_PATCHES, /* the tower's */
    SCOPE_IMAGES,  /* what the projector makes of those, for the language model */
    SCOPE_COUNT
} ScopeId;

/* The fields of Tape that belong to a scope. */
typedef struct {
    const Model *model;
    Capacity capacity;
    Inputs inputs;
} Scope;

typedef struct Node {
    void (*backward)(Tape *, const struct Node *);
    Var *in[2], *out[2];
    Var *saved[4]; /* held until the backward has run */
    /* Optional, for a cheap op: writes out[0]'s value again, so that no backward has to keep it. */
    void (*recompute)(Tape *, const struct Node *, Tensor value);
    const Module *module;
    const int32_t *rows;
    union { /* the layer's other argument */
        int layer, depth, first_column;
        bool complement;
        float scale;
        Dropout dropout;
        Fp8Scale *weight_scale;
    };
    ScopeId scope; /* the tape fills this in */
} Node;

struct Tape {
    /* The caller's to set. */
    const Model *model;
    Backend *backend; /* the model's, or one that only counts */
    Arena *arena;
    Capacity capacity;
    int recomputed_blocks; /* activation checkpointing: so many at the start keep only their input */
    float *scale_guesses;  /* for fp8: tape_scale_count of them, which last from pass to pass */
    BlockHook hook;        /* optional */
    bool adapter_off;      /* the model runs as it is under its LoRA adapter; not in training */
    float temperature;     /* if not 0, the LM head divides the logits by it */
    Tensor cache; /* for generation, (rows, 2 KV D) = [k | v]; a page has TILE rows for each layer of its kind */
    const int32_t *wanted_rows; /* optional, in prefill: the decoder gives only these, and skips work on the rest */
    int64_t wanted_count;

    /* The tape's own, which start zeroed. */
    TapeMode mode;
    bool recording; /* in training, except within a checkpointed block or a frozen tower */
    Inputs inputs;
    Tensor cos_sin[LAYER_KINDS];      /* (N, D), for each kind that has a RoPE of its own */
    Tensor frequencies, query_scales; /* (N, pairs) and (N, 1), for a RoPE that differs so from row to row */
    ScopeId scope;
    Scope scopes[SCOPE_COUNT];
    Var *images;                 /* what cross layers look at, in SCOPE_IMAGES; NULL if this pass encodes none */
    Var *layer_inputs;           /* (N, layers * P): the per-layer embeddings */
    Var *lent_keys[LAYER_KINDS]; /* with no cache: the [q | k | v] of the layer that later ones borrow from */
    WeightGradient delayed;
    Array(const Weight *) stale; /* for these two, see gradients.h */
    float *staged_biases[PART_COUNT];
    Fusion fusion;
    Fp8Scale *scales; /* for this pass, if it has fp8 matmuls */
    int scales_used, scale_capacity;
    int32_t *expert_starts;     /* (layers, E + 1), in host memory: see ExpertMatmulOp */
    Tensor expert_load;         /* (N, 2 E), in training with a balancing loss: see Routing and Balance */
    const float *balance_scale; /* of that loss's gradient, once it has been taken */
    Array(Node) nodes;
    Array(Var *) vars;
    size_t vars_used;
};

void tape_begin(Tape *t, const Batch *batch, TapeMode mode);
/* Whether the rows at hand go through the KV cache. A tower's never do. */
static inline bool tape_has_cache(const Tape *t) { return t->mode >= TAPE_PREFILL && t->scope != SCOPE_PATCHES; }
/* Whether the tower runs in this pass. Without a cache it always does, so that memory is used alike in each. */
static inline bool tape_has_images(const Tape *t) { return t->scopes[SCOPE_PATCHES].model != NULL; }
void tape_enter(Tape *t, ScopeId scope);
/* Runs the backward of every node that was recorded after the first `keep`, newest first. */
void tape_backward(Tape *t, size_t keep);
void tape_end(Tape *t);
void tape_free(Tape *t);

static inline DType compute_type(const Tape *t) { return t->model->options.compute; }
/* What this pass asks of attention, in the scope at hand. */
AttentionRequest tape_attention_request(const Tape *t);
/* Memory for a row a token. Release it, or pass it on as a value or a gradient. */
Tensor tape_tensor(Tape *t, DType type, int64_t cols);
Tensor tape_zeros(Tape *t, DType type, int64_t cols);
void tape_release(Tape *t, Tensor tensor);
/* Memory shaped like x's value: that very memory if this is the last hold, so that an op can work in place. */
Tensor tape_overwrite(Tape *t, Var *x);

/* One that has measured nothing yet; NULL in a pass with no fp8 matmuls. */
Fp8Scale *tape_scale(Tape *t);
/* The most that a pass takes: enough for a block that runs twice, and for what lies outside the blocks. */
static inline int tape_scale_count(const Config *config) { return 80 * (config_all_layers(config) + 1); }
/* What the scale in this place was the last time. */
static inline float *tape_scale_guess(const Tape *t, const Fp8Scale *scale) {
    return t->scale_guesses + (scale - t->scales);
}
static inline float *amax_in(Fp8Scale *scale) { return scale ? &scale->amax : NULL; }

Var *tape_var(Tape *t, Tensor value);
/* The output of an op that can only work in place. The caller must have the last hold on x. */
Var *tape_in_place(Tape *t, Var *x);
Var *tape_hold(Var *x);
void tape_drop(Tape *t, Var *x);
/* Ends a layer's forward: holds what it saves, if recording, and drops its inputs. */
void tape_record(Tape *t, Node node);

/* The caller then owns it. It is absent if nothing gave one. */
Tensor tape_take_gradient(Var *x);
/* The caller then adds the rows of x's gradient to it. It is absent if no bias waits for those. */
Tensor tape_take_bias_gradient(Var *x);
/* The first gradient given becomes x's own, and later ones are added to it. */
void tape_give_gradient(Tape *t, Var *x, Tensor gradient);
/* The same for some of x's columns, from `first` on. It only borrows the gradient. */
void tape_add_gradient_columns(Tape *t, Var *x, int64_t first, Tensor gradient);

typedef enum { DROP_EMBEDDING, DROP_ATTENTION, DROP_AFTER_ATTENTION, DROP_AFTER_MLP, DROP_PLACES } DropPlace;
Dropout tape_dropout(const Tape *t, DropPlace place, int layer);
