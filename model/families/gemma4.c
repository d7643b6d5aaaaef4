/* Gemma 4's text models. The unified one is the same model, with no per-layer embeddings or experts. */
#include "model/families/family.h"

static HeadShape read_head_shape(const Config *c, Json json, const char *kv_heads, const char *size, int32_t fallback) {
    return (HeadShape){read_size(json, kv_heads, c->kv_heads, c->heads),
                       read_size(json, size, fallback, MAX_HEAD_SIZE)};
}

/* transformers saves the full layers' heads as overrides for each of those layers, by its number. */
static void read_layer_overrides(Config *c, Json json) {
    Json layers = json_child(json, "per_layer_config");
    int overridden = 0, full = 0;
    bool is_by_kind = true;
    for (int layer = 0; layer < c->layers; layer++) full += config_kind(c, layer) == LAYER_FULL;
    json_object_iter entry;
    if (layers.object) json_object_object_foreachC(layers.object, entry) {
            Json keys = json_child(layers, entry.key);
            HeadShape shape = read_head_shape(c, keys, "num_key_value_heads", "head_dim", c->head_size);
            long layer = strtol(entry.key, NULL, 10);
            int known = json_has(keys, "num_key_value_heads") + json_has(keys, "head_dim");
            if (!overridden++) c->full_heads = shape;
            is_by_kind &= layer >= 0 && layer < c->layers && config_kind(c, (int)layer) == LAYER_FULL && keys.object &&
                          json_object_object_length(keys.object) == known && shape.size == c->full_heads.size &&
                          shape.kv_heads == c->full_heads.kv_heads;
        }
    if (!is_by_kind || (overridden && overridden != full))
        json_fail(json,
                  "\"per_layer_config\" may only give all full layers one \"head_dim\" and \"num_key_value_heads\"");
}

static void read_attention(Config *c, Json json, int32_t window) {
    read_window_pattern(c, json, read_window(json, window), 6);
    c->kinds[c->layers - 1] = LAYER_FULL;
    c->qk_norms = QK_NORM_BY_HEAD;
    c->value_norm = true;
    c->score_scale = 1;
    c->keys_are_values = json_flag(json, "attention_k_eq_v", false);
    c->borrowers = (int32_t)json_integer(json, "num_kv_shared_layers", 0, 0, c->layers - 1);
    c->borrowers_double_mlp = json_flag(json, "use_double_wide_mlp", false);
    if (json_has(json, "per_layer_config") || is_null(json, "per_layer_config")) {
        read_layer_overrides(c, json);
    } else {
        c->full_heads = read_head_shape(c, json, "num_global_key_value_heads", "global_head_dim", 512);
        if (!c->keys_are_values) c->full_heads.kv_heads = c->kv_heads;
    }
    if (strcmp(json_string(json, "use_bidirectional_attention", "vision"), "vision") != 0)
        refuse_key(json, "use_bidirectional_attention");
    if (rope_follows_length(c->rope[LAYER_FULL])) refuse_key(json, "rope_parameters");
}

static void read_gemma4_keys(Config *c, Json json, int32_t context, int32_t window) {
    Config defaults = gemma2_defaults;
    defaults.vocab = 262144;
    defaults.context = context;
    defaults.layers = 30;
    defaults.rope[LAYER_FULL] = (Rope){.kind = ROPE_PROPORTIONAL, .theta = 1e6f, .factor = 1, .share = 0.25};
    defaults.rope[LAYER_WINDOW].theta = 1e4f;
    defaults.logit_cap = 0;
    read_gemma2_keys(c, json, &defaults);
    read_attention(c, json, window);
    c->stream_scales = true;
}

static int32_t read_needed_size(Json json, const char *key, int32_t max) {
    if (!json_has(json, key)) json_fail(json, "\"enable_moe_block\" needs \"%s\"", key);
    return read_size(json, key, 1, max);
}

static void read_gemma4_text(Config *c, Json json) {
    read_gemma4_keys(c, json, 131072, 512);
    if (!is_null(json, "hidden_size_per_layer_input"))
        c->layer_input_width =
            (int32_t)json_integer(json, "hidden_size_per_layer_input", 256, 0, MAX_WIDTH / MAX_LAYERS);
    if (c->layer_input_width && read_size(json, "vocab_size_per_layer_input", 262144, MAX_VOCAB) != c->vocab)
        json_fail(json, "\"vocab_size_per_layer_input\" must be the same as \"vocab_size\"");
    if (!json_flag(json, "enable_moe_block", false)) return;
    c->moe.experts = read_needed_size(json, "num_experts", MAX_EXPERTS);
    c->moe.chosen = read_needed_size(json, "top_k_experts", MAX_CHOSEN);
    c->moe.width = read_needed_size(json, "moe_intermediate_size", MAX_WIDTH);
    c->moe.shared = SHARED_NORMED;
    c->moe.has_scales = true;
}

static void read_gemma4_unified_text(Config *c, Json json) { read_gemma4_keys(c, json, 262144, 1024); }

static const TensorNames names = {
    LLAMA_PLACES,
    .like = &gemma2_names,
    .modules[ROLE_LAYER_EMBEDDING] = {"embed_tokens_per_layer"},
    .modules[ROLE_LAYER_PROJECTION] = {"per_layer_model_projection"},
    .modules[ROLE_LAYER_PROJECTION_NORM] = {"per_layer_projection_norm"},
    .modules[ROLE_ROUTER] = {"router.proj"},
    .modules[ROLE_EXPERTS_UP] = {"=experts.gate_up_proj"},
    .modules[ROLE_EXPERTS_DOWN] = {"=experts.down_proj"},
    .modules[ROLE_SHARED_POST_NORM] = {"post_feedforward_layernorm_1"},
    .modules[ROLE_ROUTER_NORM] = {"=router.scale"},
    .modules[ROLE_EXPERTS_NORM] = {"pre_feedforward_layernorm_2"},
    .modules[ROLE_EXPERTS_POST_NORM] = {"post_feedforward_layernorm_2"},
    .modules[ROLE_EXPERT_SCALES] = {"=router.per_expert_scale"},
    .modules[ROLE_LAYER_INPUT_GATE] = {"per_layer_input_gate"},
    .modules[ROLE_LAYER_INPUT_OUT] = {"per_layer_projection"},
    .modules[ROLE_LAYER_INPUT_NORM] = {"post_per_layer_input_norm"},
    .modules[ROLE_STREAM_SCALE] = {"=layer_scalar"},
};

const Family family_gemma4_text = {.model_type = "gemma4_text", .read = read_gemma4_text, .names = &names};
const Family family_gemma4_unified_text = {
    .model_type = "gemma4_unified_text", .read = read_gemma4_unified_text, .names = &names};
