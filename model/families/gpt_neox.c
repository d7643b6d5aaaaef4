/* GPT-NeoX and Pythia. */
#include "model/families/family.h"

static void read_gpt_neox(Config *c, Json json) {
    c->vocab = read_size(json, "vocab_size", 50432, MAX_VOCAB);
    c->context = read_size(json, "max_position_embeddings", 2048, MAX_CONTEXT);
    c->layers = read_size(json, "num_hidden_layers", 44, MAX_LAYERS);
    c->width = read_size(json, "hidden_size", 6144, MAX_WIDTH);
    c->mlp_width = read_size(json, "intermediate_size", 24576, MAX_WIDTH);
    c->heads = c->kv_heads = read_size(json, "num_attention_heads", 64, MAX_WIDTH);
    c->head_size = read_head_size(c, json);
    c->tied = json_flag(json, "tie_word_embeddings", false);
    c->head_name = "embed_out";

    c->norm = NORM_LAYER;
    c->norm_eps = (float)json_real(json, "layer_norm_eps", 1e-5, 0, 1);
    c->activation = read_activation(json, "hidden_act", ACT_GELU);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", true);
    c->mlp_bias = true;
    c->parallel_branches = json_flag(json, "use_parallel_residual", true);
    c->positions = POSITIONS_ROTARY;
    Rope rope = {.theta = (float)json_real(json, "rotary_emb_base", 1e4, 1.001, 1e30),
                 .share = json_real(json, "rotary_pct", 0.25, 1e-3, 1)};
    read_rope(c, json, &(Config){.rope[LAYER_FULL] = rope});

    float dropout = read_rate(json, "hidden_dropout", 0);
    c->dropout =
        (DropoutRates){.embedding = dropout, .attention = read_rate(json, "attention_dropout", 0), .residual = dropout};
    c->init_std = (float)json_real(json, "initializer_range", 0.02, 0, 100);
    read_eos(c, json, 2);
}

static const TensorNames names = {
    .prefix = "gpt_neox.",
    .blocks = "layers.",
    .modules[ROLE_EMBEDDING] = {"embed_in"},
    .modules[ROLE_FINAL_NORM] = {"final_layer_norm"},
    .modules[ROLE_ATTENTION_NORM] = {"input_layernorm"},
    .modules[ROLE_QKV] = {"attention.query_key_value"},
    .modules[ROLE_ATTENTION_OUT] = {"attention.dense"},
    .modules[ROLE_MLP_NORM] = {"post_attention_layernorm"},
    .modules[ROLE_MLP_UP] = {"mlp.dense_h_to_4h"},
    .modules[ROLE_MLP_DOWN] = {"mlp.dense_4h_to_h"},
    .qkv_by_head = true,
    .buffers = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"},
};

const Family family_gpt_neox = {
    .model_type = "gpt_neox", .read = read_gpt_neox, .names = &names, .aliases = {{"embed_out", "lm_head", true}}};
