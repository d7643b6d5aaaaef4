#include "model/families/family.h"

static void read_qwen(Config *c, Json json, int32_t head_size) {
    Config defaults = llama_defaults;
    defaults.vocab = 151936;
    defaults.context = 32768;
    defaults.kv_heads = 32;
    defaults.head_size = head_size;
    defaults.mlp_width = 22016;
    read_llama_keys(c, json, &defaults, NONE);
    int32_t window = json_flag(json, "use_sliding_window", false) ? read_window(json, 4096) : 0;
    read_windows(c, json, window, (int)json_integer(json, "max_window_layers", 28, 0, INT32_MAX), 1);
}

static void read_qwen2(Config *c, Json json) {
    read_qwen(c, json, 0);
    c->qkv_bias = true;
}

static void read_qwen3(Config *c, Json json) {
    read_qwen(c, json, 128);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->qk_norms = QK_NORM_BY_HEAD;
}

static const GgufArchitecture qwen2_gguf = {
    .name = "qwen2", .modules = &llama_gguf_modules, .activation = ACT_SILU, .heads_fill_width = true};
static const GgufArchitecture qwen3_gguf = {.name = "qwen3", .modules = &llama_gguf_modules, .activation = ACT_SILU};

const Family family_qwen2 = {
    .model_type = "qwen2", .read = read_qwen2, .names = &llama_names, .is_backbone = true, .gguf = &qwen2_gguf};
const Family family_qwen3 = {
    .model_type = "qwen3", .read = read_qwen3, .names = &llama_names, .is_backbone = true, .gguf = &qwen3_gguf};
