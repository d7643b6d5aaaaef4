#include "model/families/family.h"

static void read_smollm3(Config *c, Json json) {
    Config defaults = llama_defaults;
    defaults.vocab = 128256;
    defaults.context = 32768;
    defaults.layers = 36;
    defaults.width = 2048;
    defaults.heads = 16;
    defaults.kv_heads = 4;
    defaults.tied = true;
    defaults.rope[LAYER_FULL].theta = 2e6f;
    defaults.padding_token = 128004;
    read_llama_keys(c, json, &defaults, 128001);
    c->qkv_bias = c->out_bias = json_flag(json, "attention_bias", false);
    c->mlp_bias = json_flag(json, "mlp_bias", false);

    Ids rotates = {0}; /* despite its name, the list has 1 for a layer with RoPE */
    json_integers(json, "no_rope_layers", 0, 1, &rotates);
    if (json_has(json, "no_rope_layers") && rotates.count < (size_t)c->layers)
        json_fail(json, "\"no_rope_layers\" must list each of the %d layers", c->layers);
    int interval = read_size(json, "no_rope_layer_interval", 4, INT32_MAX);
    c->window = read_window(json, 0);
    bool slides = json_flag(json, "use_sliding_window", false) && c->window;
    for (int layer = 0; layer < c->layers; layer++) {
        c->no_rope[layer] = (size_t)layer < rotates.count ? !rotates.at[layer] : (layer + 1) % interval == 0;
        c->kinds[layer] = slides && c->no_rope[layer] ? LAYER_WINDOW : LAYER_FULL;
    }
    free(rotates.at);
    read_layer_types(c, json);
}

const Family family_smollm3 = {.model_type = "smollm3", .read = read_smollm3, .names = &llama_names};
