/* LoRA: low-rank adapters, as PEFT defines and stores them. Besides its pairs of matrices, an adapter may hold
 *   whole tensors   in place of the model's: saved embeddings, and "modules_to_save", which train
 *   token rows      in place of some rows of the embedding or the head: "trainable_token_indices"
 * lora.c reads and writes its config, and lora_attach.c finds its place in a model. */
#pragma once

#include "model/weights.h"

/* "rank_pattern" or "alpha_pattern": the first expression that matches the end of a layer's name gives its value. */
typedef struct {
    void *expression;
    const char *key;
    double value;
} LoraPattern;
typedef Array(LoraPattern) LoraPatterns;

/* For a new adapter, set `rank`, `alpha` and any of the next three, and zero the rest. */
typedef struct Lora {
    int32_t rank;
    double alpha;
    const char *targets; /* names of layers, such as "q_proj,v_proj"; NULL for every linear layer of the blocks */
    double dropout;      /* of each layer's input, in training */
    Ids tokens;          /* whose rows train, in the embedding and in the head. It owns the list */

    uint64_t base_fingerprint; /* of the weights under it, or 0 if that is not known */
    json_object *json;         /* a stored adapter's config, and its weights, which say what it targets */
    char *path;
    Store store;
    LoraPatterns ranks, alphas;
    bool renamed; /* some of its tensors have the names that an older transformers gave the layers */
} Lora;

#define PEFT_PREFIX "base_model.model."
/* In the metadata of its weights, which PEFT does not look at. */
#define BASE_FINGERPRINT_KEY "base_fingerprint"

bool lora_exists_in(const char *folder);
/* Refuses by name any other kind of adapter. */
bool lora_open(Lora *lora, const char *folder, Error *err);
void lora_close(Lora *lora);

/* The folder or hub name of a stored adapter's model, or NULL if it names none. */
const char *lora_base_path(const Lora *lora);
/* The same with any revision, as --model would take it; release with free. */
char *lora_base_model(const Lora *lora);

/* A layer's own rank and alpha, and the scale that they make. */
typedef struct {
    int32_t rank;
    double alpha;
    float scale;
} LoraSize;
LoraSize lora_size_of(const Lora *lora, const char *layer);
/* Whether the name ends, in whole parts, with the first `length` bytes of the target. */
bool lora_name_matches(const char *name, const char *target, size_t length);
/* Whether the tensor is in one of "modules_to_save". */
bool lora_trains_whole(const Lora *lora, const char *tensor);
/* Appends the tokens that have rows of their own in this table. */
bool lora_tokens_of(const Lora *lora, const char *layer, bool is_embedding, Ids *tokens, Error *err);

/* Gives the config the vocabulary that a stored adapter was trained with. */
bool lora_fit_config(const Lora *lora, Config *config, Error *err);
/* Whether it changes a tied embedding and head in different ways, so that each needs a matrix of its own. */
bool lora_unties(const Lora *lora, const Config *config);
/* Adds the adapter's weights to the model's list, gives pieces the tensors that replace theirs, and freezes the rest.
 */
bool lora_attach(Model *model, Lora *lora, Error *err);
/* Whether --lora-targets names the embedding or the head. */
bool lora_targets_tables(const Lora *lora, const Config *config);

/* What transformers calls the embedding or the head; release with free. */
char *lora_table_name(const Config *config, Role role);
/* An object from the name of each adapted layer, in order, to a list of these. The last is the longest name for it
 * that all releases of transformers have, or null for a stack of experts. */
enum { LAYER_RANK, LAYER_ALPHA, LAYER_SCALE, LAYER_TARGET };
json_object *lora_adapted_layers(const Model *model);
/* adapter_config.json for the model's adapter; `base` is the folder or hub name that it adapts. */
json_object *lora_config(const Model *model, const char *base);
