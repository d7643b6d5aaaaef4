/* Reads config.json through its family, and checks the result. */
#include "model/families/family.h"

static void check_heads(const Config *c, Json json, LayerKind kind) {
    HeadShape heads = config_heads(c, kind);
    if (c->heads % heads.kv_heads)
        json_fail(json, "%d attention heads cannot share %d key-value heads evenly", c->heads, heads.kv_heads);
    if (heads.size < 2 || heads.size > MAX_HEAD_SIZE || heads.size % 2)
        json_fail(json, "the head size is %d, but must be even and from 2 to %d", heads.size, MAX_HEAD_SIZE);
    Rope rope = c->rope[kind];
    int rotated = (int)(heads.size * rope.share);
    if (rope.share && (rotated < 2 || (rotated % 2 && rope.kind != ROPE_PROPORTIONAL)))
        json_fail(json, "RoPE would rotate %d of a head's %d channels, but it takes them in pairs", rotated,
                  heads.size);
    if (c->layers_of_kind[kind] && !config_cached_layers(c, kind))
        json_fail(json, "the last %d layers share keys and values, but no earlier layer of their kind makes any",
                  c->borrowers);
}

/* Of its largest matrices. */
static double rough_parameters(const Config *c) {
    double attention =
        2.0 * (c->heads + c->kv_heads) * MAX(c->head_size, c->full_heads.size) + 3.0 * c->layer_input_width;
    double mlp = (2.0 + c->gated) * (c->mlp_width + c->moe.shared_width + (double)c->moe.width * c->moe.experts);
    double tables = c->vocab * (c->embedding_width + (double)c->layers * c->layer_input_width) +
                    (c->positions == POSITIONS_LEARNED) * (double)c->context * c->width;
    double own = tables + (double)c->layers * c->width * (attention + mlp);
    const Config *tower = c->vision;
    if (!tower) return own;
    double projector = (double)c->width * tower->shuffle * tower->shuffle;
    return own + rough_parameters(tower) + tower->width * (projector + tower_patch_width(tower));
}

static void count_kinds(Config *c) {
    memset(c->layers_of_kind, 0, sizeof c->layers_of_kind);
    for (int layer = 0; layer < c->layers; layer++) c->layers_of_kind[config_kind(c, layer)]++;
}

void config_set_windows(Config *c, int32_t window, int first, int step) {
    c->window = window;
    for (int layer = 0; layer < c->layers; layer++)
        c->kinds[layer] = window && layer >= first && (layer - first) % step == 0 ? LAYER_WINDOW : LAYER_FULL;
    count_kinds(c);
}

static void complete(Config *c, Json json) {
    if (!c->prefix) c->prefix = c->names->prefix;
    if (!c->head_name) c->head_name = "lm_head";
    if (!c->embedding_width) c->embedding_width = c->width;
    count_kinds(c);
    for (LayerKind kind = 0; kind < LAYER_CROSS && !failed(json.err); kind++) check_heads(c, json, kind);
    if (c->moe.chosen > c->moe.experts)
        json_fail(json, "a token cannot go to %d of %d experts", c->moe.chosen, c->moe.experts);
}

bool config_read(Config *config, json_object *object, const char *path, Error *err) {
    *config = (Config){.json = object, .path = formatted("%s", path), .padding_token = NONE};
    Json json = {.object = config->json, .path = config->path, .err = err};
    if (config->json) config->family = family_of_config(json);
    if (!config->family) return false;
    require_flag(json, "is_causal", true);
    json_child(json, "text_config"); /* whatever the family, saving writes into these two */
    json_child(json, "vision_config");
    config->names = config->family->names;
    config->family->read(config, json);
    if (!config->stored_format) refuse_key(json, "quantization_config");
    complete(config, json);
    if (config->vision) complete(config->vision, json);
    if (failed(err)) return false;
    double count = rough_parameters(config); /* limited, so that no count of bytes overflows */
    if (count <= MAX_PARAMETERS) return true;
    return json_fail(json, "it describes about %.2g parameters, and the limit is %.2g", count, MAX_PARAMETERS);
}

bool config_load(Config *config, const char *folder, Error *err) {
    SCOPED char *path = path_join(folder, CONFIG_NAME);
    if (config_read(config, json_load(path, err), path, err) && config->vision)
        processor_load(&config->processor, folder, err);
    return !failed(err);
}
