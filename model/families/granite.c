#include "model/families/family.h"

static float read_multiplier(Json json, const char *key) { return (float)json_real(json, key, 1, 1e-9, 1e9); }

static void read_granite(Config *c, Json json) {
    read_llama_keys(c, json, &llama_defaults, 2);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->mlp_bias = json_flag(json, "mlp_bias", false);
    c->embedding_scale = read_multiplier(json, "embedding_multiplier");
    c->score_scale = read_multiplier(json, "attention_multiplier");
    c->branch_scale = read_multiplier(json, "residual_multiplier");
    c->logit_scale = 1 / read_multiplier(json, "logits_scaling");
}

const Family family_granite = {.model_type = "granite", .read = read_granite, .names = &llama_names};
