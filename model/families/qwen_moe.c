#include "model/families/family.h"

/* Gives the window, if it is in use. */
static int32_t read_qwen_moe(Config *c, Json json, const Config *sizes) {
    Config defaults = llama_defaults;
    defaults.vocab = 151936;
    defaults.context = 32768;
    defaults.layers = 24;
    defaults.width = 2048;
    defaults.heads = sizes->heads;
    defaults.kv_heads = sizes->kv_heads;
    defaults.mlp_width = sizes->mlp_width;
    read_llama_keys(c, json, &defaults, NONE);
    read_experts(c, json, sizes->moe.experts, sizes->moe.chosen);
    c->moe.width = read_size(json, "moe_intermediate_size", sizes->moe.width, MAX_WIDTH);
    c->moe.shares_over_all = !json_flag(json, "norm_topk_prob", false);

    int step = read_size(json, "decoder_sparse_step", 1, INT32_MAX);
    for (int layer = 0; layer < c->layers; layer++) c->moe.dense[layer] = (layer + 1) % step;
    Ids dense = {0};
    json_integers(json, "mlp_only_layers", 0, MAX_LAYERS - 1, &dense);
    for (size_t i = 0; i < dense.count; i++) c->moe.dense[dense.at[i]] = true;
    free(dense.at);
    return json_flag(json, "use_sliding_window", false) ? read_window(json, 4096) : 0;
}

static void read_qwen2_moe(Config *c, Json json) {
    static const Config sizes = {
        .heads = 16, .kv_heads = 16, .mlp_width = 5632, .moe = {.experts = 60, .chosen = 4, .width = 1408}};
    config_set_windows(c, read_qwen_moe(c, json, &sizes), 0, 2);
    for (int64_t layer = json_integer(json, "max_window_layers", 28, 0, INT32_MAX); layer < c->layers; layer++)
        c->kinds[layer] = LAYER_FULL;
    read_layer_types(c, json);
    c->qkv_bias = json_flag(json, "qkv_bias", true);
    c->moe.shared = SHARED_GATED;
    c->moe.shared_width = read_size(json, "shared_expert_intermediate_size", 5632, MAX_WIDTH);
}

static void read_qwen3_moe(Config *c, Json json) {
    static const Config sizes = {
        .heads = 32, .kv_heads = 4, .mlp_width = 6144, .moe = {.experts = 128, .chosen = 8, .width = 768}};
    config_set_windows(c, read_qwen_moe(c, json, &sizes), 0, 1);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->qk_norms = QK_NORM_BY_HEAD;
}

static const TensorNames names = {
    LIKE_LLAMA,
    .modules[ROLE_SHARED_UP] = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"},
    .modules[ROLE_SHARED_DOWN] = {"mlp.shared_expert.down_proj"},
    .modules[ROLE_SHARED_GATE] = {"mlp.shared_expert_gate"},
    .split = {"mlp", {"gate_proj", "up_proj"}, "down_proj"},
};

const Family family_qwen2_moe = {.model_type = "qwen2_moe", .read = read_qwen2_moe, .names = &names};
const Family family_qwen3_moe = {.model_type = "qwen3_moe", .read = read_qwen3_moe, .names = &names};
