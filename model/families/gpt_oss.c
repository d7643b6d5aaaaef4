#include "model/families/family.h"

static void read_quantization(Config *c, Json json) {
    const char *method = json_string(json_child(json, "quantization_config"), "quant_method", "");
    const WeightFormat *format = c->stored_format = weight_format_of_method(method);
    if (format && (c->width % format->group || c->mlp_width % format->group))
        json_fail(json, "%s needs \"hidden_size\" and \"intermediate_size\" to be multiples of %d", format->title,
                  format->group);
}

static void read_gpt_oss(Config *c, Json json) {
    static const Config defaults = {.vocab = 201088,
                                    .context = 131072,
                                    .layers = 36,
                                    .width = 2880,
                                    .heads = 64,
                                    .kv_heads = 8,
                                    .head_size = 64,
                                    .mlp_width = 2880,
                                    .norm_eps = 1e-5f,
                                    .padding_token = NONE,
                                    .rope[LAYER_FULL] = {.kind = ROPE_YARN,
                                                         .theta = 150000,
                                                         .factor = 32,
                                                         .slow = 1,
                                                         .fast = 32,
                                                         .original_context = 4096,
                                                         .gain = 1.3465736f}};
    read_llama_keys(c, json, &defaults, NONE);
    c->overflows_fp16 = true;
    read_windows(c, json, read_window(json, 128), 0, 2);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", true);
    c->sinks = c->mlp_bias = true;
    read_experts(c, json, 128, 4);
    c->moe.clamps = true;
    if (json_real(json, "swiglu_limit", 7, 0, 1e9) != 7) refuse_key(json, "swiglu_limit");
    read_quantization(c, json);
}

static const TensorNames names = {LIKE_LLAMA, .modules[ROLE_ROUTER] = {"mlp.router"}, .experts_transposed = true};

const Family family_gpt_oss = {.model_type = "gpt_oss", .read = read_gpt_oss, .names = &names};
