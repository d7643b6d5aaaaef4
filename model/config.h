/* A model's properties, read from config.json by its family. Shared code tests these, never a family's name. */
#pragma once

#include "base/hf_names.h"
#include "base/json.h"
#include "data/image/processor.h"
#include "kernels/kernels.h"
#include "model/formats/weight_format.h"
#include "model/positions.h"

typedef struct Family Family;
typedef struct TensorNames TensorNames;

enum { MAX_LAYERS = 1024, MAX_TAPS = 8, MAX_VOCAB = 1 << 24 };

typedef enum { POSITIONS_LEARNED, POSITIONS_ROTARY, POSITIONS_ALIBI } PositionKind;

/* Which norms each of a block's two branches has. */
typedef enum {
    PRE_NORM,          /* on its input */
    POST_NORM,         /* on its output, as in OLMo 2 */
    PRE_AND_POST_NORM, /* on both, as in Gemma 2 */
    SUM_NORM,          /* on the stream once it is added: the first transformer's post-LN, as in OPT-350m */
} NormPlaces;

/* Each kind of layer has its own spans and its own pages in the KV cache, and may have its own RoPE. */
typedef enum {
    LAYER_FULL,
    LAYER_WINDOW, /* sliding-window attention */
    LAYER_CROSS,  /* cross-attention: it sees the rows of images, and not the text */
    LAYER_KINDS
} LayerKind;

/* An RMSNorm of queries and keys: of each head with one weight for all, or of all heads together, as in OLMo 2. */
typedef enum { NO_QK_NORM, QK_NORM_BY_HEAD, QK_NORM_WHOLE } QkNorms;

typedef struct {
    int32_t kv_heads, size;
} HeadShape;

/* A dense MLP that every token passes through, beside the routed experts. */
typedef enum {
    NO_SHARED_EXPERT,
    SHARED_GATED,  /* on the same input, times a sigmoid gate, as in Qwen2-MoE */
    SHARED_NORMED, /* it, the router and the experts each have norms of their own, as in Gemma 4 */
} SharedExpert;

/* A mixture of experts (MoE). */
typedef struct {
    int32_t experts, chosen, width; /* 0 experts for a dense model */
    bool dense[MAX_LAYERS];         /* the layers that have a dense MLP all the same */
    bool clamps;                    /* gpt-oss's activation, in place of the model's */
    bool shares_over_all;           /* the chosen experts' weights are not scaled to sum to 1 */
    bool has_scales;                /* a learned factor for each expert */
    SharedExpert shared;
    int32_t shared_width;
    float balance; /* the weight of the load-balancing loss; 0 for none */
} Moe;

/* NO_DROPOUT marks a place where the family has none, so that overriding its rates adds none there. */
enum { NO_DROPOUT = -1 };
typedef struct {
    float embedding, attention, residual;
} DropoutRates;

/* A tower over canvases sees all of an image's tile slots at once, used or not. Each has a class row before its
 * patches, and filler rows up to a multiple of 8. */
typedef struct {
    int32_t slots;                     /* 0 for a tower that sees one tile at a time */
    int32_t shape_count;               /* the grids of at most so many tiles */
    int32_t taps[MAX_TAPS], tap_count; /* layers whose output goes to the projector too */
    int32_t gated_from;                /* the first layer of the second stack, whose branches are gated */
} Canvas;

/* A token that is being added, and those that spelt it until now. */
typedef struct {
    int32_t id;
    Ids spelling;
} SpeltToken;

/* Of a language model, or of the vision tower in front of one. */
typedef struct Config {
    const Family *family;
    json_object *json; /* the file, to be saved again */
    char *path;

    const TensorNames *names;
    const char *prefix;    /* of its tensors' names */
    const char *head_name; /* the whole name of its head or, for a tower, of its projector */

    int32_t vocab, context, layers, width, heads, kv_heads, head_size, mlp_width;
    int32_t embedding_width; /* if it is not the width, a matmul leads into the blocks and another out of them */
    bool tied;               /* the head is the embedding matrix */
    int32_t unpredicted;     /* the embedding has so many more rows than `vocab` */
    float embedding_scale;   /* 0 for none */
    int32_t stored_vocab;    /* that of the model's files, once `vocab` has been changed; else 0 */
    Array(SpeltToken) new_tokens;
    bool overflows_fp16; /* the published models' activations do */
    bool wrapped;        /* its files also hold towers or encoders that we do not run, and save as they are */

    NormKind norm;
    float norm_eps, norm_offset; /* the offset is added to each norm's weight */
    NormPlaces norm_places;
    QkNorms qk_norms;
    bool embedding_norm, no_final_norm;
    bool value_norm; /* by head, with no weight */
    bool qkv_bias, out_bias, mlp_bias, sinks;
    bool gated;
    Activation activation;
    Moe moe;
    const WeightFormat *stored_format; /* if the files hold quantized matrices, else NULL */

    bool parallel_branches;          /* the MLP reads the stream before attention is added, as in GPT-NeoX */
    bool stream_scales;              /* each block ends by multiplying the stream by a stored constant */
    float branch_scale, logit_scale; /* multiply each branch's output, and the logits; 0 for none */
    float score_cap, logit_cap;      /* soft caps: x becomes cap * tanh(x / cap); 0 for none */
    int32_t layer_input_width;       /* per-layer embeddings: a third branch in each block reads so many numbers */

    PositionKind positions;
    int32_t position_offset;  /* the row of the learned table that position 0 reads */
    Rope rope[LAYER_KINDS];   /* a kind whose theta is 0 shares LAYER_FULL's */
    bool no_rope[MAX_LAYERS]; /* NoPE layers */

    int32_t window; /* a query of a windowed layer sees this many keys, itself included */
    uint8_t kinds[MAX_LAYERS];
    int32_t layers_of_kind[LAYER_KINDS];
    HeadShape full_heads; /* those of full layers, if they differ; else zeros */
    /* KV sharing: so many layers at the end borrow the keys and values of the last earlier layer of their kind. */
    int32_t borrowers;
    bool borrowers_double_mlp;
    bool keys_are_values;   /* in full layers, one matmul makes both */
    bool scores_over_depth; /* scores are scaled by a further 1 / (layer + 1) */
    float score_scale;      /* 0 for 1 / sqrt(D) */

    DropoutRates dropout;
    float init_std;
    bool init_over_depth;  /* what writes to the residual stream starts 1 / sqrt(2 * layers) as large */
    int32_t padding_token; /* its embedding starts at zero and learns nothing from being looked up; or NONE */
    Ids eos;

    struct Config *vision; /* NULL for a model that takes no images */
    Processor processor;
    /* Where a config, and not the folder, says what the tokenizer is. These point into `json`. */
    const char *tokenizer_name, *chat_template;
    json_object *extra_tokens; /* an object, whose values are added in order */
    const char *vision_folder; /* of a model being put together: where the tower's weights are */

    /* A tower's alone. Its context is the patches in a tile. */
    int32_t patch_size, side; /* a patch's side in pixels, and a tile's in patches */
    int32_t shuffle;          /* a square of patches with this side makes one row for the language model */
    bool patch_bias, projector_bias;
    Canvas canvas;
} Config;

void config_free(Config *config);

/* Makes `token` the model's BOS and EOS and drops its padding token, here and in what is saved. */
void config_set_only_special_token(Config *config, int32_t token);

/* Whether transformers has a class for it. */
bool config_is_of_transformers(const Config *config);
/* Here and in what is saved. The error names no place. */
bool config_set_vocab(Config *config, int64_t vocab, Error *err);

/* Replaces every dropout rate that the family has, for this run only. */
void config_set_dropout(Config *config, float rate);

float config_score_scale(const Config *config, int layer);

static inline LayerKind config_kind(const Config *c, int layer) { return c->kinds[layer]; }
static inline LayerKind config_rope_kind(const Config *c, int layer) {
    return c->rope[config_kind(c, layer)].theta ? config_kind(c, layer) : LAYER_FULL;
}
static inline int32_t config_window(const Config *c, LayerKind kind) { return kind == LAYER_WINDOW ? c->window : 0; }
static inline bool config_rotates(const Config *c, int layer) {
    return c->positions == POSITIONS_ROTARY && !c->no_rope[layer];
}
static inline bool config_routes(const Config *c, int layer) { return c->moe.experts && !c->moe.dense[layer]; }

static inline HeadShape config_heads(const Config *c, LayerKind kind) {
    return kind == LAYER_FULL && c->full_heads.size ? c->full_heads : (HeadShape){c->kv_heads, c->head_size};
}
/* H D and KV D. */
static inline int64_t config_query_width(const Config *c, LayerKind kind) {
    return (int64_t)c->heads * config_heads(c, kind).size;
}
static inline int64_t config_key_width(const Config *c, LayerKind kind) {
    return (int64_t)config_heads(c, kind).kv_heads * config_heads(c, kind).size;
}
static inline bool config_borrows_keys(const Config *c, int layer) { return layer >= c->layers - c->borrowers; }
static inline bool config_repeats_keys(const Config *c, int layer) {
    return c->keys_are_values && config_kind(c, layer) == LAYER_FULL && !config_borrows_keys(c, layer);
}
/* Whether later layers borrow this one's keys and values. */
bool config_lends_keys(const Config *config, int layer);

/* In the KV cache, a page has a place for each layer of its kind that makes keys, and rows as wide as any kind needs.
 */
int config_cached_layers(const Config *config, LayerKind kind);
int config_cache_place(const Config *config, int layer);
static inline int64_t config_cache_width(const Config *c) {
    return 2 * MAX(config_key_width(c, LAYER_FULL), config_key_width(c, LAYER_WINDOW));
}
static inline bool config_has_kind(const Config *c, LayerKind kind) { return c->layers_of_kind[kind] > 0; }
/* The most keys that any layer sees, or 0 if one sees all. */
static inline int32_t config_reach(const Config *c) { return config_has_kind(c, LAYER_FULL) ? 0 : c->window; }

/* Those of the tower come first, where blocks are counted for recomputation. */
static inline int config_all_layers(const Config *c) { return c->layers + (c->vision ? c->vision->layers : 0); }

/* The tower works on units: one tile, or one canvas. */
static inline int32_t tower_slot_rows(const Config *tower) { return tower->context + (tower->canvas.slots > 0); }
static inline int32_t tower_unit_rows(const Config *tower) {
    return tower->canvas.slots ? tower->canvas.slots * (int32_t)round_up(tower_slot_rows(tower), 8) : tower->context;
}
static inline int32_t tower_patch_width(const Config *tower) { return 3 * tower->patch_size * tower->patch_size; }

/* In the body, `kind` is each kind of self-attention layer that the model has. */
#define EACH_KIND(kind, config)                              \
    for (LayerKind kind = 0; (kind) < LAYER_CROSS; (kind)++) \
        if (config_has_kind(config, kind))
/* Likewise, each kind that has a RoPE of its own. */
#define EACH_ROPE(kind, config)                              \
    for (LayerKind kind = 0; (kind) < LAYER_KINDS; (kind)++) \
        if ((config)->rope[kind].theta)
