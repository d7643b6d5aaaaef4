/* Phi-3, Phi-3.5 and Phi-4. */
#include "model/families/family.h"

static void read_phi3(Config *c, Json json) {
    Config defaults = llama_defaults;
    defaults.vocab = 32064;
    defaults.context = 4096;
    defaults.width = 3072;
    defaults.mlp_width = 8192;
    defaults.norm_eps = 1e-5f;
    defaults.rope[LAYER_FULL].share = 1;
    defaults.padding_token = 32000;
    read_llama_keys(c, json, &defaults, 32000);
    int32_t window = read_window(json, 0);
    config_set_windows(c, window < c->context ? window : 0, 0, 1); /* the long-context configs name one of 262144 */
    c->dropout.residual = read_rate(json, "resid_pdrop", 0);
}

static const TensorNames names = {
    LIKE_LLAMA,
    .modules[ROLE_QKV] = {"self_attn.qkv_proj"},
    .modules[ROLE_MLP_UP] = {"mlp.gate_up_proj"},
};

const Family family_phi3 = {.model_type = "phi3", .read = read_phi3, .names = &names};
