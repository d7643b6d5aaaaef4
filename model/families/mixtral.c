#include "model/families/family.h"

static void read_mixtral(Config *c, Json json) {
    Config defaults = llama_defaults;
    defaults.context = 131072;
    defaults.kv_heads = 8;
    defaults.mlp_width = 14336;
    defaults.norm_eps = 1e-5f;
    defaults.rope[LAYER_FULL].theta = 1e6f;
    read_llama_keys(c, json, &defaults, 2);
    config_set_windows(c, read_window(json, 0), 0, 1);
    read_experts(c, json, 8, 2);
    if (json_real(json, "router_jitter_noise", 0, 0, 1e9)) refuse_key(json, "router_jitter_noise");
}

static const TensorNames names = {LIKE_LLAMA, .split = {"block_sparse_moe", {"w1", "w3"}, "w2"}};

const Family family_mixtral = {.model_type = "mixtral", .read = read_mixtral, .names = &names};
