/* A model's weights: what they are called, what shape they have and where they live. One list drives allocation,
 * loading, initialising, the optimizer and saving. */
#pragma once

#include "model/arena.h"
#include "model/families/family.h"
#include "model/formats/store.h"
#include "model/formats/transfer.h"

/* What can be frozen, or given a rate of its own. In the order of --freeze's words. */
typedef enum { PART_VISION, PART_PROJECTOR, PART_TEXT, PART_EMBEDDINGS, PART_COUNT } Part;

/* Weights that are stored and updated alike. */
typedef enum {
    GROUP_BLOCK_MATRICES,
    GROUP_HEAD,   /* and so the embedding, when they are tied */
    GROUP_TABLES, /* only looked up */
    GROUP_BIASES, /* of matmuls */
    GROUP_NORMS,  /* and sinks */
    GROUP_KINDS,
} GroupKind;

typedef struct {
    char *name;
    const StoredTensor *stored;
} SplitTensor;

/* The rows of a weight that are one tensor in a file, or one parameter in transformers. */
typedef struct {
    char *name;
    Array(SplitTensor)
        split; /* if the model's files have a tensor for each expert instead: they share its rows evenly */
    int64_t first, rows;
    const StoredTensor *stored[MAX_STORED_TENSORS]; /* one, unless the file is quantized; NULL from scratch */
    const struct Module *adapted;                   /* the module whose adapter changes these rows, or NULL */
    int adapter_piece;                              /* and which of its pieces does */
    const StoredTensor *in_model; /* in the model's own files: stored[0], unless an adapter has replaced that */
    char *adapter_names[2];       /* if one has: its name there, and a tied matrix's other name */
} Piece;

typedef enum { START_NORMAL, START_UNIFORM, START_ZERO, START_ONE, START_AS_TABLE } Start;

typedef struct {
    Role role;
    GroupKind group;
    Start start;
    Layout layout;
    Part part;
    int depth;          /* of its block, counting a tower's first; or NONE */
    Shape stored_shape; /* if a file shapes these numbers in another way */
    bool is_vector, is_adapter, trains;
    /* (out, in), with experts stacked. A vector has cols = 1 here, and is one row in its tensors. */
    int64_t rows, cols;
    Piece pieces[MAX_PIECES];
    int piece_count;

    /* What the forward pass reads: one tensor, unless it is `mapped`, when each piece is read where it lies in the
     * file. Rows of zeros pad the LM head to the device's vocab_multiple. */
    Tensor parts[MAX_PIECES];
    int part_count;
    bool mapped;
    Tensor master, gradient; /* F32, if it trains. With several ranks, none has a whole master, and it is absent */
    struct Bucket *bucket;
    int64_t offset; /* in the bucket */
} Weight;

/* A matmul, a norm or a table. `bias` may be NULL, and so may the adapter.
 * Piece i of an adapter's pair adds lora_scale * x A_i^T B_i^T to the outputs from lora_outputs[i] on. */
typedef struct Module {
    Weight *weight, *bias;
    Weight *lora_a, *lora_b;
    int64_t lora_outputs[MAX_PIECES];
    double lora_alpha;
    float lora_scale;
    uint32_t lora_site;       /* of its dropout */
    struct Module *next_pair; /* for the pieces whose rank or alpha is another */
    Weight *token_rows;       /* of the embedding or the head: an adapter's own rows, for these tokens */
    const Ids *tokens;
} Module;

/* What may surround a block's mixer or its MLP: see block.c. What the config does not ask for has no weight. */
typedef struct {
    Module pre_norm, post_norm, tanh_gate, sum_norm;
} Branch;

typedef struct {
    Branch mixer, mlp;
    Module qkv, cross_kv, query_norm, key_norm, sinks, attention_out; /* in a cross layer, qkv makes only the queries */
    Module mlp_up, mlp_down;                                          /* beside experts, they are the shared one */
    Module router, experts_up, experts_down, expert_scales, shared_gate;
    Module shared_post_norm, router_norm, experts_norm, experts_post_norm;
    Branch layer_input;
    Module layer_input_gate, layer_input_out, stream_scale;
} Block;

/* Data parallelism. Several ranks always shard the master weights and the optimizer's moments (ZeRO stage 1). */
typedef struct {
    int rank, ranks; /* 0 ranks is 1 */
    bool fsdp;       /* they also shard the weights and gradients of the blocks that train (ZeRO stage 3) */
} Sharding;

typedef struct {
    DType compute; /* of activations and matmuls. Training in a 16-bit type is mixed precision */
    bool trains;   /* the adapter if there is one, else every weight */
    /* A matrix that does not train is `quantized` if it can be, else keeps its file's type or takes `frozen_type`. */
    DType frozen_type;
    bool keeps_stored_types;
    bool dithers; /* frozen matrices are rounded stochastically: see Transfer */
    bool unties;  /* model_open sets it: a tied head is a copy of the embedding, so that an adapter can part them */
    const WeightFormat *quantized;
    bool keeps_head;    /* from being quantized. Otherwise it takes int8, whatever the others take */
    bool narrows_cache; /* the KV cache has 16 bits, though the compute type has more */
    bool fp8;           /* for the blocks' matmuls in training */
    bool frozen[PART_COUNT];
    Sharding sharding;
} ModelOptions;

static inline const char *precision_name(ModelOptions options) {
    return options.fp8 ? "fp8" : dtype_name(options.trains ? options.frozen_type : options.compute);
}
static inline bool quantizes_head(ModelOptions options) { return options.quantized && !options.keeps_head; }
/* To follow a message that some value is not finite. */
static inline const char *overflow_hint(ModelOptions options) {
    return options.compute == F16 ? "; fp16 may have overflowed, so try another --dtype" : "";
}

/* A language model, or the tower in front of one. The tower's weights and memory are in the language model's lists. */
typedef struct Model {
    const Config *config;
    Backend *backend;
    ModelOptions options;

    Module embedding, project_in, positions, embedding_norm, final_norm, project_out, head;
    Module layer_embedding, layer_projection, layer_projection_norm;
    Block *blocks;
    struct Model *vision;
    Module patches, projector; /* these and the next are a tower's */
    Module class_row, positions_gate, tile_positions, tiles_before, tiles_before_gate, tiles_after, tiles_after_gate;
    float *rope_frequencies[LAYER_KINDS], *alibi_slopes; /* on the device, for the model that has them */
    const struct Lora *lora;                             /* NULL without an adapter */
    Array(Module *) further_pairs;
    Ids embedding_tokens, head_tokens;
    Tensor token_slots; /* (V, SLOT_COLUMNS) of int32_t, on the device: each token's row in embedding.token_rows, or
                           NONE */

    Weight *weights;
    int weight_count;
    struct Bucket *buckets;
    int bucket_count;
    struct Zero *zero; /* the link to the other ranks, or NULL */
    Arena weight_memory, gradient_memory;
    bool loaded;
    Store store, vision_store;     /* the second, while a model is being put together */
    Array(StoredTensor *) carried; /* the store's tensors that we do not run, and save as they are */
} Model;

enum { SLOT_READ, SLOT_LEARNED, SLOT_COLUMNS };

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EACH_WEIGHT(w, model) \
    for (const Weight *w = (model)->weights; w < (model)->weights + (model)->weight_count; w++)
#define EACH_PIECE(p, w) for (const Piece *p = (w)->pieces; p < (w)->pieces + (w)->piece_count; p++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline bool is_sharded(const Model *model) { return model->options.sharding.ranks > 1; }

static inline DType model_cache_type(const Model *model) {
    return !model->options.narrows_cache ? model->options.compute : model->config->overflows_fp16 ? BF16 : F16;
}

/* Lists the weights, with no memory behind them. */
void weights_describe(Model *model, const Config *config, Backend *backend, ModelOptions options);
/* The tensors that a layer which borrows its keys would have made them with. Release each, and the list, with free. */
Strings weights_unused_names(const Model *model);
/* From now on it is one tensor, under its own name. */
void piece_join(Piece *piece);
/* Room for one more, which the caller fills in. */
static inline Weight *weights_append(Model *model) { return &model->weights[model->weight_count++]; }
/* Gives every weight its place in the arenas: once to measure them, and again when they are reserved. */
void weights_place(Model *model);
/* The tensor, with any padding, that the weight makes of this memory. */
Tensor weight_at(const Model *model, const Weight *weight, void *data, DType type);
void model_close(Model *model);

/* Of the model itself, or of its adapter. */
int64_t model_parameter_count(const Model *model, bool of_adapter);
/* Whether any weight of this part, or of its adapter, trains. */
bool model_trains_part(const Model *model, Part part);
/* Whether it is the model's embedding or its head. */
static inline bool is_vocabulary(const Weight *w) {
    return !w->is_adapter && (w->role == ROLE_EMBEDDING || w->role == ROLE_HEAD);
}
/* Whether it is stored with the weights, and yet never trains. */
static inline bool is_constant(const Weight *w) { return w->role == ROLE_STREAM_SCALE; }
/* Whether this is a head that copies a tied embedding, to be quantized or adapted apart from it. */
static inline bool is_tied_copy(const Model *model, const Weight *weight) {
    return weight->role == ROLE_HEAD && !weight->is_adapter && model->config->tied;
}
/* In an adapter's file, and in those of the optimizer's states. */
static inline const char *piece_trained_name(const Piece *piece) {
    return piece->adapter_names[0] ? piece->adapter_names[0] : piece->name;
}
/* As it is in a file. */
Shape piece_shape(const Weight *weight, const Piece *piece);
/* Of each of its split tensors. */
static inline Shape split_shape(const Weight *weight, const Piece *piece) {
    return (Shape){2, {piece->rows / (int64_t)piece->split.count, weight->cols}};
}
/* As it is in one of the tensors that a format stores it as. */
Shape piece_shape_in(const WeightFormat *format, int tensor, const Weight *weight, const Piece *piece);
/* The quantized format that the model's files hold this weight in, or NULL. */
const WeightFormat *weight_stored_format(const Model *model, const Weight *weight);
/* With several ranks, where a whole master or moment lies as it is loaded or saved: in the gradient's memory, which is
 * idle between steps. */
static inline Tensor weight_gather_buffer(const Weight *weight) { return weight->gradient; }
/* Where loading writes a weight and saving reads it: the most exact copy that there is. */
static inline Tensor weight_home(const Weight *weight) {
    return weight->master.data ? weight->master : weight->trains ? weight_gather_buffer(weight) : weight->parts[0];
}
/* A piece's share of one of its weight's tensors, as (rows, cols). */
static inline Tensor piece_of(Tensor whole, const Weight *weight, const Piece *piece) {
    return tensor_rows(tensor_at(whole.data, whole.type, weight->rows, weight->cols), piece->first, piece->rows);
}
/* A piece's share of its weight's home, mapped or not. */
static inline Tensor piece_home(const Weight *weight, const Piece *piece) {
    return weight->mapped ? weight->parts[piece - weight->pieces] : piece_of(weight_home(weight), weight, piece);
}
