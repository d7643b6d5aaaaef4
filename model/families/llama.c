#include "model/families/family.h"

void read_llama_keys(Config *c, Json json, const Config *defaults, int32_t eos) {
    c->vocab = read_size(json, "vocab_size", defaults->vocab, MAX_VOCAB);
    c->context = read_size(json, "max_position_embeddings", defaults->context, MAX_CONTEXT);
    c->layers = read_size(json, "num_hidden_layers", defaults->layers, MAX_LAYERS);
    c->width = read_size(json, "hidden_size", defaults->width, MAX_WIDTH);
    c->mlp_width = read_size(json, "intermediate_size", defaults->mlp_width, MAX_WIDTH);
    c->heads = read_size(json, "num_attention_heads", defaults->heads, MAX_WIDTH / MAX_HEAD_SIZE);
    bool as_heads = !defaults->kv_heads || is_null(json, "num_key_value_heads");
    c->kv_heads = read_size(json, "num_key_value_heads", as_heads ? c->heads : defaults->kv_heads, c->heads);
    c->head_size = read_size(json, "head_dim", is_null(json, "head_dim") ? 0 : defaults->head_size, MAX_HEAD_SIZE);
    if (!c->head_size) c->head_size = read_head_size(c, json);
    c->tied = json_flag(json, "tie_word_embeddings", defaults->tied);

    c->norm = NORM_RMS;
    c->norm_eps = (float)json_real(json, "rms_norm_eps", defaults->norm_eps, 0, 1);
    c->activation = read_activation(json, "hidden_act", defaults->activation);
    c->gated = true;
    c->positions = POSITIONS_ROTARY;
    read_rope(c, json, defaults);

    c->dropout = (DropoutRates){
        .embedding = NO_DROPOUT, .attention = read_rate(json, "attention_dropout", 0), .residual = NO_DROPOUT};
    c->init_std = (float)json_real(json, "initializer_range", 0.02, 0, 100);
    read_eos(c, json, eos);
    read_padding_token(c, json, defaults->padding_token);
}

const Config llama_defaults = {.vocab = 32000,
                               .context = 2048,
                               .layers = 32,
                               .width = 4096,
                               .heads = 32,
                               .mlp_width = 11008,
                               .norm_eps = 1e-6f,
                               .activation = ACT_SILU,
                               .rope[LAYER_FULL].theta = 1e4f,
                               .padding_token = NONE};

static void read_llama(Config *c, Json json) {
    read_llama_keys(c, json, &llama_defaults, 2);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->mlp_bias = json_flag(json, "mlp_bias", false);
}

const TensorNames llama_names = {
    LLAMA_PLACES,
    .modules[ROLE_EMBEDDING] = {"embed_tokens"},
    .modules[ROLE_FINAL_NORM] = {"norm"},
    .modules[ROLE_ATTENTION_NORM] = {"input_layernorm"},
    .modules[ROLE_ATTENTION_POST_NORM] = {"post_attention_layernorm"},
    .modules[ROLE_QKV] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
    .modules[ROLE_QUERY_NORM] = {"self_attn.q_norm"},
    .modules[ROLE_KEY_NORM] = {"self_attn.k_norm"},
    .modules[ROLE_SINKS] = {"=self_attn.sinks"},
    .modules[ROLE_ATTENTION_OUT] = {"self_attn.o_proj"},
    .modules[ROLE_CROSS_QUERY] = {"cross_attn.q_proj"},
    .modules[ROLE_CROSS_KV] = {"cross_attn.k_proj", "cross_attn.v_proj"},
    .modules[ROLE_CROSS_QUERY_NORM] = {"cross_attn.q_norm"},
    .modules[ROLE_CROSS_KEY_NORM] = {"cross_attn.k_norm"},
    .modules[ROLE_CROSS_OUT] = {"cross_attn.o_proj"},
    .modules[ROLE_ATTENTION_TANH_GATE] = {"=cross_attn_attn_gate"},
    .modules[ROLE_MLP_TANH_GATE] = {"=cross_attn_mlp_gate"},
    .modules[ROLE_MLP_NORM] = {"post_attention_layernorm"},
    .modules[ROLE_MLP_POST_NORM] = {"post_feedforward_layernorm"},
    .modules[ROLE_MLP_UP] = {"mlp.gate_proj", "mlp.up_proj"},
    .modules[ROLE_MLP_DOWN] = {"mlp.down_proj"},
    .modules[ROLE_ROUTER] = {"mlp.gate"},
    .modules[ROLE_EXPERTS_UP] = {"=mlp.experts.gate_up_proj"},
    .modules[ROLE_EXPERTS_DOWN] = {"=mlp.experts.down_proj"},
};

GgufModules llama_gguf_modules = {
    [ROLE_EMBEDDING] = {"token_embd"},
    [ROLE_FINAL_NORM] = {"output_norm"},
    [ROLE_HEAD] = {"output"},
    [ROLE_ATTENTION_NORM] = {"attn_norm"},
    [ROLE_QKV] = {"attn_q", "attn_k", "attn_v"},
    [ROLE_QUERY_NORM] = {"attn_q_norm"},
    [ROLE_KEY_NORM] = {"attn_k_norm"},
    [ROLE_ATTENTION_OUT] = {"attn_output"},
    [ROLE_MLP_NORM] = {"ffn_norm"},
    [ROLE_MLP_UP] = {"ffn_gate", "ffn_up"},
    [ROLE_MLP_DOWN] = {"ffn_down"},
};

const GgufArchitecture llama_gguf = {.name = "llama",
                                     .modules = &llama_gguf_modules,
                                     .activation = ACT_SILU,
                                     .interleaves_rope = true,
                                     .has_rope_factors = true,
                                     .has_biases = true};

const Family family_llama = {
    .model_type = "llama", .read = read_llama, .names = &llama_names, .is_backbone = true, .gguf = &llama_gguf};
