/* A model family (an architecture) is a function from config keys to properties, and a table from roles to tensor
 * names. registry.c lists them. */
#pragma once

#include "model/config.h"

typedef enum {
    ROLE_EMBEDDING,
    ROLE_PROJECT_IN,
    ROLE_POSITIONS,
    ROLE_EMBEDDING_NORM,
    ROLE_FINAL_NORM,
    ROLE_PROJECT_OUT,
    ROLE_HEAD,
    ROLE_LAYER_EMBEDDING, /* per-layer embeddings: their table, and what adds the token's own embedding to it */
    ROLE_LAYER_PROJECTION,
    ROLE_LAYER_PROJECTION_NORM,
    ROLE_PATCHES,
    ROLE_PROJECTOR,
    ROLE_CLASS, /* the tables of a tower over canvases, and their gates */
    ROLE_POSITIONS_GATE,
    ROLE_TILE_POSITIONS,
    ROLE_TILES_BEFORE,
    ROLE_TILES_BEFORE_GATE,
    ROLE_TILES_AFTER,
    ROLE_TILES_AFTER_GATE,
    ROLE_ATTENTION_NORM, /* this and the rest belong to blocks; it is the pre-norm, or the norm of the sum */
    ROLE_ATTENTION_POST_NORM,
    ROLE_QKV,
    ROLE_QUERY_NORM,
    ROLE_KEY_NORM,
    ROLE_SINKS,
    ROLE_ATTENTION_OUT,
    ROLE_CROSS_QUERY,
    ROLE_CROSS_KV,
    ROLE_CROSS_QUERY_NORM,
    ROLE_CROSS_KEY_NORM,
    ROLE_CROSS_OUT,
    ROLE_ATTENTION_TANH_GATE,
    ROLE_MLP_TANH_GATE,
    ROLE_MLP_NORM,
    ROLE_MLP_POST_NORM,
    ROLE_MLP_UP,
    ROLE_MLP_DOWN,
    ROLE_ROUTER,
    ROLE_EXPERTS_UP,
    ROLE_EXPERTS_DOWN,
    ROLE_SHARED_UP, /* a gated shared expert */
    ROLE_SHARED_DOWN,
    ROLE_SHARED_GATE,
    ROLE_SHARED_POST_NORM, /* the norms that a normed one brings */
    ROLE_ROUTER_NORM,
    ROLE_EXPERTS_NORM,
    ROLE_EXPERTS_POST_NORM,
    ROLE_EXPERT_SCALES,
    ROLE_LAYER_INPUT_GATE, /* the branch that reads a per-layer embedding */
    ROLE_LAYER_INPUT_OUT,
    ROLE_LAYER_INPUT_NORM,
    ROLE_STREAM_SCALE,
    ROLE_COUNT,
} Role;

enum { MAX_PIECES = 3 };

/* A tensor is named prefix + (blocks + layer + ".") + module + ".weight" or ".bias"; the config names the head.
 * A module that starts with "=" is bare: its endings are "" and "_bias". */
struct TensorNames {
    const char *prefix, *blocks;
    const char *gated_blocks;                    /* of a canvas tower's second stack, which counts its layers anew */
    const char *modules[ROLE_COUNT][MAX_PIECES]; /* several are joined: q, k, v; or gate, up */
    const TensorNames *like;                     /* optional: has the modules that are missing here */
    bool transposed, experts_transposed;         /* the blocks' matrices, or the experts', are stored (in, out) */
    bool qkv_by_head;                            /* qkv is stored [head][q, k, v][D] */
    const char *buffers[3];                      /* endings of stored tensors that are not weights */
    const char *frequencies;                     /* a buffer of rotary frequencies that a saved file must have */
    bool tied_as_head;                           /* a tied matrix is saved under the head's name */
    bool batched_positions;                      /* the table is stored (1, rows, C) */
    /* If files may also have a tensor for each expert: MOE.experts.N.MATRIX.weight, beside the router MOE.gate.weight.
     */
    struct {
        const char *moe, *up[2], *down;
    } split;
};

static inline const char *const *module_names(const TensorNames *names, Role role) {
    return names->modules[role][0] || !names->like ? names->modules[role] : module_names(names->like, role);
}

/* Another way for a name to start. A file may also leave out a text model's prefix. */
typedef struct {
    const char *ours, *other;
    bool in_memory;        /* as transformers calls it once loaded, which is how an adapter names it */
    bool in_memory_before; /* as transformers 4 did. PEFT passes over names that it does not know, so we write both */
} Alias;

/* The name with its other start, or NULL if it does not start with ours. Release with free. */
char *alias_apply(Alias alias, const char *name);

/* In GGUF a tensor is named ("blk." + layer + ".") + module + ".weight" or ".bias". */
typedef const char *const GgufModules[ROLE_COUNT][MAX_PIECES];
extern GgufModules llama_gguf_modules;

/* The architecture in llama.cpp that runs a family. There it fixes some things that a config here may choose. */
typedef struct {
    const char *name;
    GgufModules *modules;
    Activation activation;
    bool interleaves_rope; /* it turns neighbouring channels */
    bool has_rope_factors, has_biases /* on any matmul */;
    bool heads_fill_width, is_always_tied;
} GgufArchitecture;

struct Family {
    const char *model_type;
    /* An absent key takes the default of the family's class in transformers. Failures go to json.err. */
    void (*read)(Config *config, Json json);
    const TensorNames *names;
    Alias aliases[8];
    const char *known_by;         /* if its configs have no "model_type": a key that only they have */
    const char *wraps;            /* for a wrapper of a text model: the family that "text_config" has by default */
    bool is_backbone;             /* it can be the language model behind a vision tower, with Llama's tensor names */
    const GgufArchitecture *gguf; /* optional */
};

/* ---- Reading a config ---- */

bool config_load(Config *config, const char *folder, Error *err);
/* Takes over the object. `path` is for messages. */
bool config_read(Config *config, json_object *object, const char *path, Error *err);

/* NULL if there is none. The second then records the failure. */
const Family *family_named(const char *model_type);
const Family *family_of_config(Json json);
/* "a, b or c", for a message. Release with free. */
typedef enum { ALL_FAMILIES, BACKBONE_FAMILIES, FAMILIES_WITH_GGUF } FamilySet;
char *family_names(FamilySet set);

/* ---- What families build on ---- */

/* For Llama's relatives. `defaults` holds those of the family's class: the sizes (0 for kv_heads or head_size: as the
 * heads make them), the norm's eps, the activation, tying, RoPE and the padding token. `eos` may be NONE. */
extern const TensorNames llama_names;
#define LLAMA_PLACES .prefix = "model.", .blocks = "layers.", .buffers = {"rotary_emb.inv_freq"}
#define LIKE_LLAMA LLAMA_PLACES, .like = &llama_names
extern const Config llama_defaults;
extern const GgufArchitecture llama_gguf;
void read_llama_keys(Config *c, Json json, const Config *defaults, int32_t eos);

/* A Gemma's, from the second on: the sizes' keys, norms on both sides of a branch, and the cap on logits. */
extern const Config gemma2_defaults;
extern const TensorNames gemma2_names;
void read_gemma2_keys(Config *c, Json json, const Config *defaults);

/* For models with images. The first reads "text_config" as the family that it names, which must be `usual` if that is
 * the `only` one. The second makes the tower, SigLIP's as far as `json` says, with the class defaults of `defaults`. */
void read_text_config(Config *c, Json json, const char *usual, bool only);
extern const Config siglip_defaults;
Config *read_siglip(Config *c, Json json, const Config *defaults);
/* What all towers share: LayerNorm, learned positions, and tiles of `image_size` pixels, which sets the context. */
Config *add_tower(Config *c, Json json, int32_t image_size, int32_t patch_size);
/* Checks it against the tower, and works out how many tokens a tile takes. */
void set_shuffle(Config *c, Json json, int32_t shuffle);
/* Under its older name or its newer, once the tower is made. */
void read_image_token(Config *c, Json json, int32_t fallback);

/* ---- Keys that several families share ---- */

enum { MAX_WIDTH = 1 << 20, MAX_CONTEXT = 1 << 30 };
#define MAX_PARAMETERS 2e12

static inline int32_t read_size(Json json, const char *key, int32_t fallback, int32_t max) {
    return (int32_t)json_integer(json, key, fallback, 1, max);
}
/* For a key with two names. The second wins. */
static inline int32_t read_either(Json json, const char *first, const char *second, int32_t fallback, int32_t max) {
    return read_size(json, second, read_size(json, first, fallback, max), max);
}
/* Whether the key is there with the value null, which often means something else than its absence. */
bool is_null(Json json, const char *key);
float read_rate(Json json, const char *key, float fallback);
Activation read_activation(Json json, const char *key, Activation fallback);
/* Once the context is read, which dynamic scaling lengthens. `defaults` gives theta, and the scaling too if the file
 * has neither spelling of it. Partial rotary is refused unless it has a share. If it has a theta for windowed layers,
 * the file's RoPE is by kind of layer. */
void read_rope(Config *c, Json json, const Config *defaults);
/* The object that holds the scaling of a RoPE that is not by kind, in either spelling. */
Json rope_parameters(Json json);
/* What YaRN multiplies queries and keys by. The usual strength is 1. */
double yarn_gain(double factor, double strength);
/* Makes the layers first, first + step, ... windowed, and no others. */
void config_set_windows(Config *config, int32_t window, int first, int step);
/* "layer_types" if it is there, and else windows on the layers first, first + step, ... */
void read_windows(Config *c, Json json, int32_t window, int first, int step);
/* The same, or else windows on all but the last of each `period` layers. */
void read_window_pattern(Config *c, Json json, int32_t window, int period);
/* The same, or else the kinds that the layers have already. */
void read_layer_types(Config *c, Json json);
/* A soft cap. An absent key gives the fallback, and null gives 0. */
float read_cap(Json json, const char *key, float fallback);
/* The count of experts, under either of its names, how many of them a token visits, and the balancing loss. */
void read_experts(Config *c, Json json, int32_t experts, int32_t chosen);
/* An absent key gives the fallback, and null gives 0. */
int32_t read_window(Json json, int32_t fallback);
/* width / heads, which must be whole. */
int32_t read_head_size(const Config *c, Json json);
void read_eos(Config *c, Json json, int32_t fallback);
void read_padding_token(Config *c, Json json, int32_t fallback);

/* For what would change the result and is not implemented. */
void refuse_key(Json json, const char *key);
void require_flag(Json json, const char *key, bool value);
