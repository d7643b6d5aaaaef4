/* adapter_config.json. */
#include "model/lora.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <unistd.h>

/* The second bounds the work that an expression may do on a layer's name. */
enum { PATTERN_LIMIT = 4096, MATCH_LIMIT = 4096 };

/* ---- Reading ---- */

bool lora_exists_in(const char *folder) { return file_exists_in(folder, ADAPTER_CONFIG_NAME); }

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(word, *words) != 0) words++;
    return *words;
}

static void refuse_other_methods(Json json) {
    static const char *const unsupported[] = {"bias",        "lora_bias",         "use_dora",
                                              "use_qalora",  "use_bdlora",        "arrow_config",
                                              "kasa_config", "layer_replication", "alora_invocation_tokens"};
    if (strcmp(json_string(json, "peft_type", "LORA"), "LORA") != 0) refuse_key(json, "peft_type");
    /* PEFT writes every setting, and marks those that are off with one of these. */
    static const char *const off[] = {"null", "false", "\"none\"", "[]", "{}", NULL};
    for (size_t i = 0; i < COUNT(unsupported); i++)
        if (!is_among(json_one_line(json_get(json, unsupported[i])), off)) refuse_key(json, unsupported[i]);
    /* Some ways to start an adapter also change the model under it. */
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", NULL};
    json_object *start = json_get(json, "init_lora_weights");
    if (json_is_string(start) && !is_among(json_object_get_string(start), harmless))
        refuse_key(json, "init_lora_weights");
}

static void read_patterns(LoraPatterns *patterns, Json json, const char *key, bool of_ranks) {
    Json values = json_child(json, key);
    if (!values.object) return;
    if (json_object_object_length(values.object) > PATTERN_LIMIT)
        json_fail(json, "\"%s\" is limited to %d entries", key, PATTERN_LIMIT);
    json_object_iter entry;
    json_object_object_foreachC(values.object, entry) {
        if (failed(json.err)) return;
        SCOPED char *source = formatted("(*LIMIT_MATCH=%d)(?:^|\\.)(%s)$", MATCH_LIMIT, entry.key);
        LoraPattern pattern = {
            .expression = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, 0, &(int){0}, &(size_t){0}, NULL),
            .key = entry.key,
            .value = of_ranks ? read_size(values, entry.key, 0, MAX_WIDTH) : json_real(values, entry.key, 0, 0, 1e9)};
        PUSH(patterns, pattern);
        if (!pattern.expression) json_fail(json, "\"%s\": \"%s\" is not a regular expression", key, entry.key);
        if (!entry.val) json_fail(json, "\"%s\": \"%s\" has no value", key, entry.key);
    }
}

bool lora_open(Lora *lora, const char *folder, Error *err) {
    *lora = (Lora){.path = path_join(folder, ADAPTER_CONFIG_NAME)};
    lora->json = json_load(lora->path, err);
    Json json = {.object = lora->json, .path = lora->path, .err = err};
    if (!lora->json) return false;
    refuse_other_methods(json);
    json_string(json, "base_model_name_or_path", NULL);
    json_string(json, "revision", NULL);
    json_flag(json, "use_rslora", false);
    json_typed(json, "modules_to_save", json_type_array);
    json_typed(json, "target_parameters", json_type_array);
    lora->dropout = json_real(json, "lora_dropout", 0, 0, 1);
    lora->rank = read_size(json, "r", 8, MAX_WIDTH);
    lora->alpha = json_real(json, "lora_alpha", 8, 0, 1e9);
    read_patterns(&lora->ranks, json, "rank_pattern", true);
    read_patterns(&lora->alphas, json, "alpha_pattern", false);
    if (failed(err) || !store_open_folder(&lora->store, folder, ADAPTER_WEIGHTS, err)) return false;
    return lora->store.tensors.count ||
           fail(err, lora->store.path, 0, "the adapter holds no tensors, so its training was not saved");
}

static void free_patterns(LoraPatterns *patterns) {
    for (size_t i = 0; i < patterns->count; i++) pcre2_code_free(patterns->at[i].expression);
    free(patterns->at);
}

void lora_close(Lora *lora) {
    free_patterns(&lora->ranks);
    free_patterns(&lora->alphas);
    json_object_put(lora->json);
    free(lora->path);
    free(lora->tokens.at);
    store_close(&lora->store);
    *lora = (Lora){0};
}

/* ---- What it says ---- */

static json_object *setting(const Lora *lora, const char *key) { return json_object_object_get(lora->json, key); }

const char *lora_base_path(const Lora *lora) {
    const char *name = json_object_get_string(setting(lora, "base_model_name_or_path"));
    return name && *name ? name : NULL;
}

/* A folder has no revisions. */
char *lora_base_model(const Lora *lora) {
    const char *name = lora_base_path(lora), *revision = json_object_get_string(setting(lora, "revision"));
    if (!name) return NULL;
    return revision && access(name, F_OK) ? formatted("%s@%s", name, revision) : formatted("%s", name);
}

static double value_for(const LoraPatterns *patterns, const char *layer, double value) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    for (size_t i = 0; i < patterns->count; i++) {
        if (pcre2_match(patterns->at[i].expression, (PCRE2_SPTR)layer, strlen(layer), 0, 0, match, NULL) < 0) continue;
        value = patterns->at[i].value;
        break;
    }
    pcre2_match_data_free(match);
    return value;
}

LoraSize lora_size_of(const Lora *lora, const char *layer) {
    double rank = value_for(&lora->ranks, layer, lora->rank), alpha = value_for(&lora->alphas, layer, lora->alpha);
    bool stabilised = json_object_get_boolean(setting(lora, "use_rslora"));
    return (LoraSize){(int32_t)rank, alpha, (float)(alpha / (stabilised ? sqrt(rank) : rank))};
}

static bool ends_with(const char *name, size_t length, const char *ending) {
    return length >= strlen(ending) && !memcmp(name + length - strlen(ending), ending, strlen(ending));
}

bool lora_name_matches(const char *name, const char *target, size_t length) {
    size_t size = strlen(name);
    return size >= length && !memcmp(name + size - length, target, length) &&
           (size == length || name[size - length - 1] == '.');
}

bool lora_trains_whole(const Lora *lora, const char *tensor) {
    json_object *modules = setting(lora, "modules_to_save");
    for (size_t i = 0; i < json_length(modules); i++) {
        const char *module = json_object_get_string(json_object_array_get_idx(modules, i));
        for (const char *dot = tensor; module && (dot = strchr(dot, '.')); dot++)
            if (ends_with(tensor, dot - tensor, module)) return true;
    }
    return false;
}

/* A list is the embedding's, and an object has one for each table that it names. */
bool lora_tokens_of(const Lora *lora, const char *layer, bool is_embedding, Ids *tokens, Error *err) {
    static const char key[] = "trainable_token_indices";
    Json json = {.object = lora->json, .path = lora->path, .err = err};
    APPEND(tokens, lora->tokens.at, lora->tokens.count);
    if (!json_has(json, key)) return true;
    if (!json_is_object(json_get(json, key)))
        return !is_embedding || json_integers(json, key, 0, MAX_VOCAB - 1, tokens);
    Json tables = json_child(json, key);
    json_object_iter table;
    json_object_object_foreachC(tables.object, table) {
        if (ends_with(layer, strlen(layer), table.key))
            return json_integers(tables, table.key, 0, MAX_VOCAB - 1, tokens);
    }
    return true;
}

/* ---- Writing ---- */

static const char *last_name(const char *layer) { return strrchr(layer, '.') ? strrchr(layer, '.') + 1 : layer; }

static const char *target_of(json_object *layer) {
    return json_object_get_string(json_object_array_get_idx(layer, LAYER_TARGET));
}

static void add_once(json_object *names, json_object *seen, const char *name) {
    if (json_object_object_get_ex(seen, name, NULL)) return;
    json_object_object_add(seen, name, NULL);
    json_object_array_add(names, json_object_new_string(name));
}

static bool is_module(json_object *layers, const char *target) {
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        if (target_of(layer.val) && lora_name_matches(layer.key, target, strlen(target))) return true;
    }
    return false;
}

/* Short names, unless those would match layers that are not adapted. */
static json_object *target_modules(const Model *model, json_object *layers) {
    const char *targets = model->lora->targets;
    bool in_full = model->vision || model->config->wrapped || model->options.frozen[PART_EMBEDDINGS];
    json_object *names = json_object_new_array(), *seen = json_object_new_object();
    for (const char *rest = in_full ? NULL : targets; rest; rest = strchr(rest, ',') ? strchr(rest, ',') + 1 : NULL) {
        SCOPED char *name = formatted("%.*s", (int)strcspn(rest, ","), rest);
        if (is_module(layers, name)) add_once(names, seen, name);
    }
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        if (target_of(layer.val) && (in_full || !targets))
            add_once(names, seen, in_full ? target_of(layer.val) : last_name(layer.key));
    }
    json_object_put(seen);
    return names;
}

/* The stacks of experts, in full. */
static void put_target_parameters(json_object *config, json_object *layers) {
    json_object *names = json_object_new_array();
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        if (!target_of(layer.val)) json_object_array_add(names, json_object_new_string(layer.key));
    }
    if (json_length(names)) json_object_object_add(config, "target_parameters", json_object_get(names));
    json_object_put(names);
}

static json_object *token_indices(const Model *model) {
    json_object *ids = json_new_ids(model->lora->tokens.at, model->lora->tokens.count);
    if (model->config->tied) return ids;
    json_object *tables = json_object_new_object();
    SCOPED char *embedding = lora_table_name(model->config, ROLE_EMBEDDING);
    SCOPED char *head = lora_table_name(model->config, ROLE_HEAD);
    json_object_object_add(tables, last_name(embedding), ids);
    json_object_object_add(tables, last_name(head), json_object_get(ids));
    return tables;
}

static json_object *new_config(const Model *model, json_object *layers) {
    const Lora *lora = model->lora;
    json_object *config = json_object_new_object();
    json_put_string(config, "peft_type", "LORA");
    /* PEFT's wrapper for a task calls methods that only transformers' own classes have. */
    bool has_task = config_is_of_transformers(model->config);
    json_object_object_add(config, "task_type", has_task ? json_object_new_string("CAUSAL_LM") : NULL);
    json_put_integer(config, "r", lora->rank);
    json_put_float(config, "lora_alpha", lora->alpha);
    json_put_float(config, "lora_dropout", lora->dropout);
    json_put_string(config, "bias", "none");
    json_put_flag(config, "fan_in_fan_out", model->config->names->transposed);
    json_object_object_add(config, "target_modules", target_modules(model, layers));
    put_target_parameters(config, layers);
    if (lora->tokens.count) json_object_object_add(config, "trainable_token_indices", token_indices(model));
    return config;
}

/* What picked layers by their old names would now miss them, so each is named in full. */
static void name_layers_anew(json_object *config, const Model *model, json_object *layers) {
    json_object *ranks = json_object_new_object(), *alphas = json_object_new_object();
    json_object_iter layer;
    json_object_object_foreachC(layers, layer) {
        json_object *rank = json_object_array_get_idx(layer.val, LAYER_RANK);
        json_object *alpha = json_object_array_get_idx(layer.val, LAYER_ALPHA);
        const char *name = target_of(layer.val) ? target_of(layer.val) : layer.key;
        if (json_object_get_int(rank) != model->lora->rank) json_object_object_add(ranks, name, json_object_get(rank));
        if (json_object_get_double(alpha) != model->lora->alpha)
            json_object_object_add(alphas, name, json_object_get(alpha));
    }
    json_object_object_add(config, "rank_pattern", ranks);
    json_object_object_add(config, "alpha_pattern", alphas);
    json_object_object_add(config, "target_modules", target_modules(model, layers));
    static const char *const filters[] = {"exclude_modules", "layers_to_transform", "layers_pattern"};
    for (size_t i = 0; i < COUNT(filters); i++) json_object_object_del(config, filters[i]);
}

static json_object *stored_config(const Model *model, json_object *layers) {
    const Lora *lora = model->lora;
    json_object *config = NULL;
    json_object_deep_copy(lora->json, &config, NULL);
    if (lora->dropout != json_object_get_double(setting(lora, "lora_dropout")))
        json_put_float(config, "lora_dropout", lora->dropout);
    if (lora->renamed) name_layers_anew(config, model, layers);
    return config;
}

static void name_base(json_object *config, const char *base) {
    const char *revision = access(base, F_OK) ? strchr(base, '@') : NULL;
    int length = (int)(revision ? (size_t)(revision - base) : strlen(base));
    json_object_object_add(config, "base_model_name_or_path", json_object_new_string_len(base, length));
    json_object_object_del(config, "revision");
    if (revision) json_put_string(config, "revision", revision + 1);
}

json_object *lora_config(const Model *model, const char *base) {
    json_object *layers = lora_adapted_layers(model);
    json_object *config = model->lora->json ? stored_config(model, layers) : new_config(model, layers);
    SCOPED char *named = lora_base_model(model->lora);
    if (!named || strcmp(named, base) != 0) name_base(config, base);
    json_object_put(layers);
    return config;
}
