#include "model/families/family.h"

static void read_olmo(Config *c, Json json, float theta, float window_theta) {
    Config defaults = llama_defaults;
    defaults.vocab = 50304;
    defaults.norm_eps = 1e-5f;
    defaults.rope[LAYER_FULL].theta = theta;
    defaults.rope[LAYER_WINDOW].theta = window_theta;
    defaults.padding_token = 1;
    read_llama_keys(c, json, &defaults, 50279);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->norm_places = POST_NORM;
    c->qk_norms = QK_NORM_WHOLE;
}

static void read_olmo2(Config *c, Json json) { read_olmo(c, json, 1e4f, 0); }

static void read_olmo3(Config *c, Json json) {
    read_olmo(c, json, 5e5f, 5e5f);
    read_window_pattern(c, json, read_window(json, 4096), 4);
}

const Family family_olmo2 = {.model_type = "olmo2", .read = read_olmo2, .names = &llama_names};
const Family family_olmo3 = {.model_type = "olmo3", .read = read_olmo3, .names = &llama_names};
