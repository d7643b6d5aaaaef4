#include "model/families/family.h"

static void read_ministral3(Config *c, Json json) {
    Config defaults = llama_defaults;
    defaults.vocab = 131072;
    defaults.context = 262144;
    defaults.layers = 34;
    defaults.kv_heads = 8;
    defaults.head_size = 128;
    defaults.mlp_width = 14336;
    defaults.norm_eps = 1e-5f;
    defaults.padding_token = 11;
    Json scaling = rope_parameters(json);
    if (!scaling.object)
        defaults.rope[LAYER_FULL] = (Rope){.kind = ROPE_YARN,
                                           .theta = 1e6f,
                                           .factor = 16,
                                           .slow = 1,
                                           .fast = 32,
                                           .original_context = 16384,
                                           .truncates = true};
    read_llama_keys(c, json, &defaults, 2);
    c->rope[LAYER_FULL].query_growth =
        (float)json_real(scaling, "llama_4_scaling_beta", scaling.object ? 0 : 0.1, 0, 1e3);
    config_set_windows(c, read_window(json, 0), 0, 1);
    refuse_key(json, "layer_types");
}

const Family family_ministral3 = {
    .model_type = "ministral3", .read = read_ministral3, .names = &llama_names, .is_backbone = true};
