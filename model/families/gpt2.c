#include "model/families/family.h"

static void read_gpt2(Config *c, Json json) {
    c->vocab = read_size(json, "vocab_size", 50257, MAX_VOCAB);
    c->context = read_either(json, "n_positions", "max_position_embeddings", 1024, MAX_VOCAB);
    c->layers = read_either(json, "n_layer", "num_hidden_layers", 12, MAX_LAYERS);
    c->width = read_either(json, "n_embd", "hidden_size", 768, MAX_WIDTH);
    c->heads = c->kv_heads = read_either(json, "n_head", "num_attention_heads", 12, MAX_WIDTH);
    c->head_size = read_head_size(c, json);
    c->mlp_width = read_size(json, "n_inner", 4 * c->width, MAX_WIDTH);
    c->tied = json_flag(json, "tie_word_embeddings", true);

    c->norm = NORM_LAYER;
    c->norm_eps = (float)json_real(json, "layer_norm_epsilon", 1e-5, 0, 1);
    c->activation = read_activation(json, "activation_function", ACT_GELU_TANH);
    c->qkv_bias = c->out_bias = c->mlp_bias = true;
    c->positions = POSITIONS_LEARNED;
    if (!json_flag(json, "scale_attn_weights", true)) c->score_scale = 1;
    c->scores_over_depth = json_flag(json, "scale_attn_by_inverse_layer_idx", false);
    require_flag(json, "add_cross_attention", false);

    c->dropout = (DropoutRates){.embedding = read_rate(json, "embd_pdrop", 0.1f),
                                .attention = read_rate(json, "attn_pdrop", 0.1f),
                                .residual = read_rate(json, "resid_pdrop", 0.1f)};
    c->init_std = (float)json_real(json, "initializer_range", 0.02, 0, 100);
    c->init_over_depth = true;
    read_eos(c, json, 50256);
}

static const TensorNames names = {
    .prefix = "transformer.",
    .blocks = "h.",
    .modules[ROLE_EMBEDDING] = {"wte"},
    .modules[ROLE_POSITIONS] = {"wpe"},
    .modules[ROLE_FINAL_NORM] = {"ln_f"},
    .modules[ROLE_ATTENTION_NORM] = {"ln_1"},
    .modules[ROLE_QKV] = {"attn.c_attn"},
    .modules[ROLE_ATTENTION_OUT] = {"attn.c_proj"},
    .modules[ROLE_MLP_NORM] = {"ln_2"},
    .modules[ROLE_MLP_UP] = {"mlp.c_fc"},
    .modules[ROLE_MLP_DOWN] = {"mlp.c_proj"},
    .transposed = true,
    .buffers = {".attn.bias", ".attn.masked_bias"},
};

const Family family_gpt2 = {.model_type = "gpt2", .read = read_gpt2, .names = &names};
