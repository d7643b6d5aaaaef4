/* Gemma 2, and Gemma 3's text model. */
#include "model/families/family.h"

#include <math.h>

const Config gemma2_defaults = {.vocab = 256000,
                                .context = 8192,
                                .layers = 26,
                                .width = 2304,
                                .heads = 8,
                                .kv_heads = 4,
                                .head_size = 256,
                                .mlp_width = 9216,
                                .tied = true,
                                .norm_eps = 1e-6f,
                                .rope[LAYER_FULL].theta = 1e4f,
                                .padding_token = 0,
                                .logit_cap = 30};

void read_gemma2_keys(Config *c, Json json, const Config *defaults) {
    read_llama_keys(c, json, defaults, 1);
    c->activation = read_activation(json, "hidden_activation", ACT_GELU_TANH);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->embedding_scale = sqrtf((float)c->width);
    c->norm_places = PRE_AND_POST_NORM;
    c->logit_cap = read_cap(json, "final_logit_softcapping", defaults->logit_cap);
    c->overflows_fp16 = true;
}

static void read_gemma2_or_3(Config *c, Json json, const Config *defaults, int period) {
    read_gemma2_keys(c, json, defaults);
    c->norm_offset = 1;
    c->score_scale = (float)(1 / sqrt(json_real(json, "query_pre_attn_scalar", 256, 1e-9, 1e9)));
    read_window_pattern(c, json, read_window(json, 4096), period);
    require_flag(json, "use_bidirectional_attention", false);
}

static void read_gemma2(Config *c, Json json) {
    read_gemma2_or_3(c, json, &gemma2_defaults, 2);
    c->score_cap = read_cap(json, "attn_logit_softcapping", 50);
}

static void read_gemma3_text(Config *c, Json json) {
    Config defaults = gemma2_defaults;
    defaults.vocab = 262208;
    defaults.context = 131072;
    defaults.rope[LAYER_FULL].theta = 1e6f;
    defaults.rope[LAYER_WINDOW].theta = 1e4f;
    defaults.logit_cap = 0;
    read_gemma2_or_3(c, json, &defaults, read_size(json, "sliding_window_pattern", 6, MAX_LAYERS));
    c->qk_norms = QK_NORM_BY_HEAD;
    refuse_key(json, "attn_logit_softcapping"); /* transformers reads it, and then applies no cap */
}

const TensorNames gemma2_names = {LIKE_LLAMA, .modules[ROLE_MLP_NORM] = {"pre_feedforward_layernorm"}};

const Family family_gemma2 = {.model_type = "gemma2", .read = read_gemma2, .names = &gemma2_names};
const Family family_gemma3_text = {.model_type = "gemma3_text", .read = read_gemma3_text, .names = &gemma2_names};
