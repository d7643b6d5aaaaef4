#include "model/families/family.h"

#include <float.h>
#include <math.h>

static float read_needed(Json scaling, const char *type, const char *key) {
    if (!json_has(scaling, key)) json_fail(scaling, "\"%s\" RoPE scaling needs \"%s\"", type, key);
    return (float)json_real(scaling, key, 1, 1e-6, FLT_MAX);
}

static void read_linear(Rope *rope, Json scaling) {
    rope->kind = ROPE_LINEAR;
    rope->factor = read_needed(scaling, "linear", "factor");
}

static void read_llama3(Rope *rope, Json scaling) {
    rope->kind = ROPE_LLAMA3;
    rope->factor = read_needed(scaling, "llama3", "factor");
    rope->slow = read_needed(scaling, "llama3", "low_freq_factor");
    rope->fast = read_needed(scaling, "llama3", "high_freq_factor");
    if (rope->fast <= rope->slow) json_fail(scaling, "\"high_freq_factor\" must be larger than \"low_freq_factor\"");
}

double yarn_gain(double factor, double strength) { return factor <= 1 ? 1 : 1 + 0.1 * strength * log(factor); }

static void read_yarn(Rope *rope, Json scaling, int32_t context) {
    rope->kind = ROPE_YARN;
    rope->factor =
        is_null(scaling, "factor") ? (float)context / rope->original_context : read_needed(scaling, "yarn", "factor");
    rope->slow = (float)json_real(scaling, "beta_slow", 1, 1e-6, FLT_MAX);
    rope->fast = (float)json_real(scaling, "beta_fast", 32, 1e-6, FLT_MAX);
    rope->truncates = json_flag(scaling, "truncate", !is_null(scaling, "truncate"));
    double above = json_real(scaling, "mscale", 0, 0, 1e3), below = json_real(scaling, "mscale_all_dim", 0, 0, 1e3);
    double gain =
        above && below ? yarn_gain(rope->factor, above) / yarn_gain(rope->factor, below) : yarn_gain(rope->factor, 1);
    rope->gain = (float)json_real(scaling, "attention_factor", gain, 1e-6, 1e3);
}

static void read_divisors(float *to, int pairs, Json scaling, const char *key) {
    json_object *list = json_typed(scaling, key, json_type_array);
    bool is_valid = json_length(list) == (size_t)pairs;
    for (int i = 0; is_valid && i < pairs; i++) {
        json_object *number = json_object_array_get_idx(list, i);
        double divisor = json_is_string(number) ? 0 : json_object_get_double(number);
        is_valid = divisor >= 1e-6 && divisor <= 1e9;
        to[i] = is_valid ? (float)divisor : 1;
    }
    if (!is_valid) json_fail(scaling, "\"%s\" must list %d positive numbers, one for each frequency", key, pairs);
}

static void read_longrope(Rope *rope, Json scaling, const Config *c) {
    int pairs = rope_pairs(*rope, config_heads(c, LAYER_FULL).size);
    rope->kind = ROPE_LONG;
    rope->divisors = NEW(float, 2 * (size_t)pairs);
    read_divisors(rope->divisors, pairs, scaling, "short_factor");
    read_divisors(rope->divisors + pairs, pairs, scaling, "long_factor");
    double factor = json_real(scaling, "factor", (double)c->context / rope->original_context, 1e-6, FLT_MAX);
    double gain = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(MAX(rope->original_context, 2.0)));
    rope->gain = (float)json_real(scaling, "attention_factor", gain, 1e-6, 1e3);
}

/* Such a config names the context that the model was trained on, and the factor says how far past it to go. */
static void read_dynamic(Rope *rope, Json scaling, Config *c) {
    rope->kind = ROPE_DYNAMIC;
    rope->factor = read_needed(scaling, "dynamic", "factor");
    rope->original_context = (float)c->context;
    c->context = (int32_t)MIN(MAX(rope->factor, 1.0) * c->context, MAX_CONTEXT);
}

static void read_proportional(Rope *rope, Json scaling) {
    rope->kind = ROPE_PROPORTIONAL;
    rope->factor = (float)json_real(scaling, "factor", 1, 1e-6, FLT_MAX);
}

static float read_theta(Json json, const char *key, float fallback) {
    return (float)json_real(json, key, fallback, 1.001, FLT_MAX);
}

static double read_share(Json json, double fallback, bool is_implemented) {
    double share = json_real(json, "partial_rotary_factor", fallback ? fallback : 1, 1e-3, 1);
    if (share != 1 && !is_implemented) refuse_key(json, "partial_rotary_factor");
    return share;
}

/* `inner` holds the scaling. Phi-3's first configs call LongRoPE "su", and the next ones "yarn". */
static Rope read_one_rope(Config *c, Json json, Json inner, Rope fallback, LayerKind kind) {
    const char *original = "original_max_position_embeddings",
               *type_key = json_has(inner, "rope_type") ? "rope_type" : "type";
    const char *type = json_string(inner, type_key, "default");
    bool is_proportional = inner.object ? !strcmp(type, "proportional") : fallback.kind == ROPE_PROPORTIONAL;
    bool is_partial = fallback.share && fallback.kind != ROPE_PROPORTIONAL, takes_share = is_partial || is_proportional;
    double share = is_partial || !inner.object ? fallback.share : 1;
    fallback.share = read_share(inner, read_share(json, share, takes_share), takes_share);
    fallback.theta = read_theta(inner, "rope_theta", fallback.theta);
    if (!inner.object) return fallback;

    Rope rope = {.theta = fallback.theta,
                 .share = fallback.share,
                 .original_context = (float)read_size(
                     json, original, read_size(inner, original, c->context, MAX_CONTEXT), MAX_CONTEXT)};
    bool is_long =
        !strcmp(type, "longrope") || !strcmp(type, "su") || (!strcmp(type, "yarn") && json_has(inner, "long_factor"));
    if (is_long && kind == LAYER_FULL)
        read_longrope(&rope, inner, c);
    else if (!strcmp(type, "dynamic") && kind == LAYER_FULL)
        read_dynamic(&rope, inner, c);
    else if (is_proportional)
        read_proportional(&rope, inner);
    else if (!strcmp(type, "linear"))
        read_linear(&rope, inner);
    else if (!strcmp(type, "llama3"))
        read_llama3(&rope, inner);
    else if (!strcmp(type, "yarn"))
        read_yarn(&rope, inner, c->context);
    else if (strcmp(type, "default") != 0)
        refuse_key(inner, type_key);
    return rope;
}

static Json older_or(Json json, Json newer) {
    Json older = json_child(json, "rope_scaling");
    return older.object && json_object_object_length(older.object) ? older : newer;
}

Json rope_parameters(Json json) { return older_or(json, json_child(json, "rope_parameters")); }

/* The older keys belong to the full layers, but for the windowed ones' theta. */
static void read_rope_by_kind(Config *c, Json json, Rope full, Rope window) {
    Json kinds = json_child(json, "rope_parameters"), of_full = json_child(kinds, "full_attention");
    if (json_has(kinds, "rope_type") || json_has(kinds, "rope_theta"))
        json_fail(json, "\"rope_parameters\" must be by kind of layer: \"full_attention\" and \"sliding_attention\"");
    full.theta = read_theta(of_full, "rope_theta", full.theta);
    window.theta = read_theta(json, "rope_local_base_freq", window.theta);
    c->rope[LAYER_FULL] = read_one_rope(c, json, older_or(json, of_full), full, LAYER_FULL);
    c->rope[LAYER_WINDOW] = read_one_rope(c, json, json_child(kinds, "sliding_attention"), window, LAYER_WINDOW);
}

/* Older files keep theta outside, and the rest in rope_scaling; newer ones keep all in rope_parameters. */
void read_rope(Config *c, Json json, const Config *defaults) {
    Rope full = defaults->rope[LAYER_FULL];
    full.theta = read_theta(json, "rope_theta", full.theta);
    if (defaults->rope[LAYER_WINDOW].theta) {
        read_rope_by_kind(c, json, full, defaults->rope[LAYER_WINDOW]);
        return;
    }
    refuse_key(rope_parameters(json), "full_attention");
    refuse_key(rope_parameters(json), "sliding_attention");
    c->rope[LAYER_FULL] = read_one_rope(c, json, rope_parameters(json), full, LAYER_FULL);
}
