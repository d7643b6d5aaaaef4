#include "base/progress.h"
#include "model/gguf/metadata.h"

#include <math.h>

enum { QUANTIZATION_VERSION = 2, YARN_FAST = 32, YARN_SLOW = 1 };

/* The key of the config whose value the architecture cannot follow, or NULL. */
static const char *unsupported_setting(const Model *model) {
    const Config *c = model->config;
    const GgufArchitecture *architecture = c->family->gguf;
    Rope rope = c->rope[LAYER_FULL];
    if (c->activation != architecture->activation) return "activation";
    if (c->out_bias && !architecture->has_biases) return "attention_bias";
    if (architecture->heads_fill_width && c->heads * c->head_size != c->width) return "head_dim";
    if (architecture->is_always_tied && gguf_has_head(model)) return "untied head";
    if (rope.kind > ROPE_YARN || (rope.kind == ROPE_LLAMA3 && !architecture->has_rope_factors))
        return "kind of RoPE scaling";
    if (rope.kind == ROPE_YARN && (rope.fast != YARN_FAST || rope.slow != YARN_SLOW || !rope.truncates))
        return "beta_fast, beta_slow or truncate";
    return NULL;
}

bool gguf_check_settings(const Model *model, Error *err) {
    const Config *c = model->config;
    if (!c->family->gguf || c->vision) {
        SCOPED char *families = family_names(FAMILIES_WITH_GGUF);
        return fail(err, c->path, 0, "--gguf writes a model of type %s, and this is %s", families,
                    c->family->model_type);
    }
    const char *setting = unsupported_setting(model);
    return !setting || fail(err, c->path, 0, "--gguf: llama.cpp cannot run a %s with this model's %s",
                            c->family->model_type, setting);
}

/* None of these architectures has a sliding window there. */
int32_t gguf_context(const Config *c) {
    return config_has_kind(c, LAYER_WINDOW) ? MIN(c->window, c->context) : c->context;
}

static void put_size(GgufHeader *header, const Config *c, const char *name, int32_t value) {
    SCOPED char *key = formatted("%s.%s", c->family->gguf->name, name);
    gguf_put_integer(header, key, value);
}

static void put_real(GgufHeader *header, const Config *c, const char *name, float value) {
    SCOPED char *key = formatted("%s.%s", c->family->gguf->name, name);
    gguf_put_float(header, key, value);
}

/* Llama 3's scaling is a tensor. llama.cpp works out YaRN's usual gain itself, and multiplies it by attn_factor. */
static void put_rope(GgufHeader *header, const Config *c) {
    Rope rope = c->rope[LAYER_FULL];
    put_size(header, c, "rope.dimension_count", c->head_size);
    put_real(header, c, "rope.freq_base", rope.theta);
    if (rope.kind != ROPE_LINEAR && rope.kind != ROPE_YARN) return;
    SCOPED char *key = formatted("%s.rope.scaling.type", c->family->gguf->name);
    gguf_put_string(header, key, bytes_of(rope.kind == ROPE_YARN ? "yarn" : "linear"));
    put_real(header, c, "rope.scaling.factor", rope.factor);
    if (rope.kind != ROPE_YARN) return;
    put_size(header, c, "rope.scaling.original_context_length", (int32_t)rope.original_context);
    float usual_gain = (float)yarn_gain(rope.factor, 1);
    if (rope.gain != usual_gain) put_real(header, c, "rope.scaling.attn_factor", rope.gain / usual_gain);
}

/* llama.cpp takes these for its defaults. */
static void put_sampling(GgufHeader *header, Json config) {
    static const char *const keys[][2] = {{"temperature", "general.sampling.temp"},
                                          {"top_p", "general.sampling.top_p"},
                                          {"min_p", "general.sampling.min_p"}};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (json_has(config, keys[i][0]))
            gguf_put_float(header, keys[i][1], (float)json_object_get_double(json_get(config, keys[i][0])));
    if (json_has(config, "top_k"))
        gguf_put_integer(header, "general.sampling.top_k", MAX(json_object_get_int(json_get(config, "top_k")), 0));
}

/* llama.cpp's number for a file whose matrices mostly have this type. */
static uint32_t file_type(GgmlType type) { return type == GGML_F16 ? 1 : type == GGML_Q8_0 ? 7 : 32; }

void gguf_put_settings(GgufHeader *header, const GgufSource *source) {
    const Config *c = source->model->config;
    gguf_put_string(header, "general.architecture", bytes_of(c->family->gguf->name));
    gguf_put_string(header, "general.type", bytes_of("model"));
    gguf_put_string(header, "general.size_label",
                    bytes_of(count_label((double)model_parameter_count(source->model, false)).text));
    gguf_put_integer(header, "general.file_type", file_type(source->type));
    gguf_put_integer(header, "general.quantization_version", QUANTIZATION_VERSION);
    put_sampling(header, source->generation_config);
    put_size(header, c, "vocab_size", c->vocab);
    put_size(header, c, "context_length", gguf_context(c));
    put_size(header, c, "block_count", c->layers);
    put_size(header, c, "embedding_length", c->width);
    put_size(header, c, "feed_forward_length", c->mlp_width);
    put_size(header, c, "attention.head_count", c->heads);
    put_size(header, c, "attention.head_count_kv", c->kv_heads);
    put_size(header, c, "attention.key_length", c->head_size);
    put_size(header, c, "attention.value_length", c->head_size);
    put_real(header, c, "attention.layer_norm_rms_epsilon", c->norm_eps);
    put_rope(header, c);
}
