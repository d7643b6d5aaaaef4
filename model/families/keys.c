#include "model/families/family.h"

bool is_null(Json json, const char *key) {
    return json_object_object_get_ex(json.object, key, NULL) && !json_has(json, key);
}

void refuse_key(Json json, const char *key) {
    if (json_has(json, key)) json_fail(json, "\"%s\": %.60s is not supported", key, json_one_line(json_get(json, key)));
}

void require_flag(Json json, const char *key, bool value) {
    if (json_flag(json, key, value) != value) refuse_key(json, key);
}

float read_rate(Json json, const char *key, float fallback) { return (float)json_real(json, key, fallback, 0, 0.99); }

Activation read_activation(Json json, const char *key, Activation fallback) {
    static const struct {
        const char *name;
        Activation activation;
    } known[] = {
        {"relu", ACT_RELU},
        {"gelu", ACT_GELU},
        {"gelu_new", ACT_GELU_TANH},
        {"gelu_fast", ACT_GELU_TANH},
        {"gelu_pytorch_tanh", ACT_GELU_TANH},
        {"silu", ACT_SILU},
        {"swish", ACT_SILU},
    };
    const char *name = json_string(json, key, NULL);
    if (!name) return fallback;
    for (size_t i = 0; i < COUNT(known); i++)
        if (!strcmp(name, known[i].name)) return known[i].activation;
    refuse_key(json, key);
    return fallback;
}

int32_t read_window(Json json, int32_t fallback) {
    return is_null(json, "sliding_window") ? 0 : read_size(json, "sliding_window", fallback, MAX_CONTEXT);
}

void read_layer_types(Config *c, Json json) {
    json_object *types = json_typed(json, "layer_types", json_type_array);
    if (types && json_object_array_length(types) != (size_t)c->layers)
        json_fail(json, "\"layer_types\" must name each of the %d layers", c->layers);
    for (int layer = 0; types && layer < c->layers && !failed(json.err); layer++) {
        const char *type = json_one_line(json_object_array_get_idx(types, layer));
        bool windowed = !strcmp(type, "\"sliding_attention\"");
        c->kinds[layer] = windowed ? LAYER_WINDOW : LAYER_FULL;
        if (windowed && !c->window) json_fail(json, "\"layer_types\" asks for a window, but none is set");
        if (!windowed && strcmp(type, "\"full_attention\"") != 0)
            json_fail(json, "\"layer_types\": %.40s is not supported", type);
    }
}

void read_windows(Config *c, Json json, int32_t window, int first, int step) {
    config_set_windows(c, window, first, step);
    read_layer_types(c, json);
}

void read_window_pattern(Config *c, Json json, int32_t window, int period) {
    config_set_windows(c, window, 0, 1);
    for (int layer = period - 1; layer < c->layers; layer += period) c->kinds[layer] = LAYER_FULL;
    read_layer_types(c, json);
}

float read_cap(Json json, const char *key, float fallback) {
    return is_null(json, key) ? 0 : (float)json_real(json, key, fallback, 1e-3, 1e6);
}

void read_experts(Config *c, Json json, int32_t experts, int32_t chosen) {
    c->moe.experts = read_either(json, "num_local_experts", "num_experts", experts, MAX_EXPERTS);
    c->moe.chosen = read_size(json, "num_experts_per_tok", chosen, MAX_CHOSEN);
    c->moe.width = c->mlp_width;
    if (json_flag(json, "output_router_logits", false))
        c->moe.balance = (float)json_real(json, "router_aux_loss_coef", 0.001, 0, 1e3);
}

int32_t read_head_size(const Config *c, Json json) {
    if (c->width % c->heads) json_fail(json, "a width of %d cannot be split among %d heads", c->width, c->heads);
    return c->width / c->heads;
}

/* A class's default may lie outside a small vocabulary. It is then never made, which is harmless. */
void read_eos(Config *c, Json json, int32_t fallback) {
    json_integers(json, "eos_token_id", 0, INT32_MAX, &c->eos);
    if (fallback != NONE && !json_has(json, "eos_token_id") && !is_null(json, "eos_token_id")) PUSH(&c->eos, fallback);
}

void read_padding_token(Config *c, Json json, int32_t fallback) {
    if (!json_has(json, "pad_token_id")) {
        c->padding_token = is_null(json, "pad_token_id") || fallback >= c->vocab ? NONE : fallback;
        return;
    }
    int64_t token = json_integer(json, "pad_token_id", 0, -c->vocab, c->vocab - 1);
    c->padding_token = (int32_t)(token < 0 ? token + c->vocab : token); /* as PyTorch counts from the end */
}

char *alias_apply(Alias alias, const char *name) {
    if (!alias.ours || strncmp(name, alias.ours, strlen(alias.ours)) != 0) return NULL;
    return formatted("%s%s", alias.other, name + strlen(alias.ours));
}
