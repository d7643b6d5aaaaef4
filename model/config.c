#include "model/config.h"

#include <math.h>

void config_free(Config *config) {
    json_object_put(config->json);
    free(config->path);
    free(config->eos.at);
    free(config->rope[LAYER_FULL].divisors);
    for (size_t i = 0; i < config->new_tokens.count; i++) free(config->new_tokens.at[i].spelling.at);
    free(config->new_tokens.at);
    free(config->vision);
    *config = (Config){0};
}

void config_set_only_special_token(Config *config, int32_t token) {
    config->eos.count = 0;
    PUSH(&config->eos, token);
    config->padding_token = NONE;
    json_object *places[] = {config->json, json_object_object_get(config->json, "text_config")};
    for (size_t i = 0; i < COUNT(places) && places[i]; i++) {
        json_put_integer(places[i], "bos_token_id", token);
        json_put_integer(places[i], "eos_token_id", token);
        json_object_object_add(places[i], "pad_token_id", NULL);
    }
}

bool config_is_of_transformers(const Config *config) { return json_object_object_get(config->json, "model_type"); }

bool config_set_vocab(Config *config, int64_t vocab, Error *err) {
    if (vocab == config->vocab) return true;
    if (config->unpredicted || !config_is_of_transformers(config))
        return fail(err, NULL, 0, "this family's vocabulary cannot be resized, as its tokens for images end it");
    if (config->layer_input_width)
        return fail(err, NULL, 0, "the vocabulary of a model with per-layer embeddings cannot be resized");
    if (vocab < 1 || vocab > MAX_VOCAB)
        return fail(err, NULL, 0, "a vocabulary must have from 1 to %d tokens", MAX_VOCAB);
    if (!config->stored_vocab) config->stored_vocab = config->vocab;
    config->vocab = (int32_t)vocab;
    if (config->padding_token >= vocab) config->padding_token = NONE;
    json_object *text = json_object_object_get(config->json, "text_config");
    if (text) json_put_integer(text, "vocab_size", vocab);
    if (!text || json_object_object_get(config->json, "vocab_size"))
        json_put_integer(config->json, "vocab_size", vocab);
    return true;
}

void config_set_dropout(Config *config, float rate) {
    float *rates[] = {&config->dropout.embedding, &config->dropout.attention, &config->dropout.residual};
    for (size_t i = 0; i < COUNT(rates); i++)
        if (*rates[i] != NO_DROPOUT) *rates[i] = rate;
    if (config->vision) config_set_dropout(config->vision, rate);
}

float config_score_scale(const Config *config, int layer) {
    double scale = config->score_scale;
    if (!scale) scale = 1 / sqrt(config_heads(config, config_kind(config, layer)).size);
    double gain = config_rotates(config, layer) ? rope_score_gain(config->rope[config_rope_kind(config, layer)]) : 1;
    scale *= gain * gain;
    return (float)(config->scores_over_depth ? scale / (layer + 1) : scale);
}

static int count_of_kind(const Config *c, LayerKind kind, int end) {
    int count = 0;
    for (int layer = 0; layer < end; layer++) count += config_kind(c, layer) == kind;
    return count;
}

int config_cached_layers(const Config *c, LayerKind kind) { return count_of_kind(c, kind, c->layers - c->borrowers); }

int config_cache_place(const Config *c, int layer) {
    LayerKind kind = config_kind(c, layer);
    return config_borrows_keys(c, layer) ? config_cached_layers(c, kind) - 1 : count_of_kind(c, kind, layer);
}

bool config_lends_keys(const Config *c, int layer) {
    if (!c->borrowers || config_borrows_keys(c, layer)) return false;
    LayerKind kind = config_kind(c, layer);
    int cached = config_cached_layers(c, kind);
    return config_cache_place(c, layer) == cached - 1 && cached < c->layers_of_kind[kind];
}
