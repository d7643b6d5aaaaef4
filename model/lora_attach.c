/* Finds an adapter's place in a model. Its tensors are named after the layers as transformers has them in memory, which
 * is not always as the model's files do, and has changed between releases. */
#include "model/lora.h"

#define TOKEN_ROWS ".token_adapter.trainable_tokens_delta"

/* ---- Names. One that is `stored` is the model's files'; release all with free. ---- */

static char *stored_table_name(const Config *c, Role role) {
    return role == ROLE_HEAD ? formatted("%s", c->head_name)
                             : formatted("%s%s", c->prefix, module_names(c->names, ROLE_EMBEDDING)[0]);
}

static char *name_in_memory(const Config *c, const char *stored) {
    for (const Alias *alias = c->family->aliases; alias < c->family->aliases + COUNT(c->family->aliases); alias++) {
        char *name = alias->in_memory ? alias_apply(*alias, stored) : NULL;
        if (name) return name;
    }
    return formatted("%s", stored);
}

/* NULL unless transformers 4 had another. */
static char *name_before(const Config *c, const char *stored) {
    for (const Alias *alias = c->family->aliases; alias < c->family->aliases + COUNT(c->family->aliases); alias++)
        if (alias->in_memory_before) return alias_apply(*alias, stored);
    return NULL;
}

char *lora_table_name(const Config *c, Role role) {
    SCOPED char *stored = stored_table_name(c, role);
    return name_in_memory(c, stored);
}

/* The tensor that is called after this layer, by any of its names, and has this ending; or NULL. It claims every
 * copy, since each that it is asked for has a use. */
static StoredTensor *find(const Lora *lora, const Config *c, const char *stored, const char *ending) {
    StoredTensor *tensor = NULL;
    for (size_t i = 0; lora->store.path && i <= COUNT(c->family->aliases); i++) {
        SCOPED char *layer =
            alias_apply(i < COUNT(c->family->aliases) ? c->family->aliases[i] : (Alias){"", ""}, stored);
        SCOPED char *name = layer ? formatted(PEFT_PREFIX "%s%s", layer, ending) : NULL;
        StoredTensor *copy = name ? store_find(&lora->store, name) : NULL;
        if (copy) copy->claimed = true;
        if (!tensor) tensor = copy;
    }
    return tensor;
}

/* ---- Whole tensors ---- */

/* PEFT puts a layer that it changes into a wrapper, whose name comes before the tensor's last. The first two hold what
 * was trained, and the last what that began as. */
static const char *const wrappers[] = {"", ".modules_to_save", ".base_layer", ".token_adapter.base_layer",
                                       ".original_module"};
enum { TRAINED_WRAPPERS = 2 };

typedef struct {
    StoredTensor *tensor; /* NULL if the adapter has none */
    size_t wrapper;
    bool trains;
} Whole;

/* The adapter's own tensor in place of the model's `layer` + `ending`. */
static Whole find_whole(const Lora *lora, const Config *c, const char *layer, const char *ending) {
    Whole whole = {0};
    for (size_t i = COUNT(wrappers); i--;) {
        SCOPED char *wrapped = formatted("%s%s", wrappers[i], ending);
        StoredTensor *tensor = find(lora, c, layer, wrapped);
        if (tensor) whole = (Whole){tensor, i, i < TRAINED_WRAPPERS && lora_trains_whole(lora, tensor->name)};
    }
    return whole;
}

static Whole find_table(const Lora *lora, const Config *c, Role role) {
    SCOPED char *layer = stored_table_name(c, role);
    return find_whole(lora, c, layer, ".weight");
}

static void replace(Model *model, Piece *piece, Whole whole, const char *layer, const char *ending) {
    if (!whole.tensor) return;
    SCOPED char *name = name_in_memory(model->config, layer);
    const char *wrapper = whole.wrapper < TRAINED_WRAPPERS ? "" : wrappers[whole.wrapper];
    piece->adapter_names[piece->adapter_names[0] != NULL] = formatted(PEFT_PREFIX "%s%s%s", name, wrapper, ending);
    if (!piece->stored[0]) piece->stored[0] = whole.tensor;
}

static bool may_train(const Model *model, const Weight *w) {
    return model->options.trains && !model->options.frozen[w->part];
}

/* A tied matrix may be saved under either name. What trains by itself is no longer the other's. */
static void replace_table(Model *model, Weight *w) {
    const Config *c = model->config;
    Role other_role = w->role == ROLE_HEAD ? ROLE_EMBEDDING : ROLE_HEAD;
    SCOPED char *layer = stored_table_name(c, w->role), *other_layer = stored_table_name(c, other_role);
    Whole own = find_table(model->lora, c, w->role),
          other = c->tied ? find_table(model->lora, c, other_role) : (Whole){0};
    bool shared = model->head.weight == model->embedding.weight;
    replace(model, w->pieces, own, layer, ".weight");
    if (shared) replace(model, w->pieces, other, other_layer, ".weight");
    if (!own.tensor && !(other.trains && model->options.unties)) w->pieces[0].stored[0] = other.tensor;
    w->trains = (own.trains || (shared && other.trains)) && may_train(model, w);
}

static bool replace_weight(Model *model, Weight *w, Error *err) {
    int training = 0;
    for (Piece *piece = w->pieces; piece < w->pieces + w->piece_count; piece++) {
        const char *ending = strrchr(piece->name, '.');
        SCOPED char *layer = formatted("%.*s", (int)(ending - piece->name), piece->name);
        Whole whole = find_whole(model->lora, model->config, layer, ending);
        replace(model, piece, whole, layer, ending);
        training += whole.trains && may_train(model, w) && !is_constant(w);
    }
    w->trains = training > 0;
    return !training || training == w->piece_count ||
           fail(err, model->lora->path, 0,
                "\"modules_to_save\" has only some of the matrices that are joined with %s here, so it cannot train "
                "further; --merge it first",
                w->pieces[0].name);
}

/* ---- Pairs of matrices ---- */

enum { BLOCK_MODULES = 11, OUTER_MODULES = 6 };

/* Every place in a model or its tower that a pair may adapt, then NULL. */
static Module *adaptable(const Model *m, int index) {
    int outer = index - BLOCK_MODULES * m->config->layers;
    if (outer >= OUTER_MODULES) return m->vision ? adaptable(m->vision, outer - OUTER_MODULES) : NULL;
    if (outer >= 0)
        return (Module *)(const Module *[]){&m->project_in, &m->project_out, &m->head,
                                            &m->embedding,  &m->projector,   &m->layer_projection}[outer];
    Block *b = &m->blocks[index / BLOCK_MODULES];
    return (Module *[]){&b->qkv,          &b->cross_kv,         &b->attention_out,  &b->mlp_up,
                        &b->mlp_down,     &b->router,           &b->shared_gate,    &b->experts_up,
                        &b->experts_down, &b->layer_input_gate, &b->layer_input_out}[index % BLOCK_MODULES];
}

static char *stored_layer_name(const Model *model, const Module *module, const Piece *piece) {
    if (module == &model->head) return stored_table_name(model->config, ROLE_HEAD);
    if (module == &model->embedding) return stored_table_name(model->config, ROLE_EMBEDDING);
    return formatted("%.*s", (int)(strrchr(piece->name, '.') - piece->name), piece->name);
}

static const char *pair_ending(bool of_embedding, char side) {
    if (of_embedding) return side == 'A' ? ".lora_embedding_A" : ".lora_embedding_B";
    return side == 'A' ? ".lora_A.weight" : ".lora_B.weight";
}

static const char *next_target(const char *target) { return strchr(target, ',') ? strchr(target, ',') + 1 : NULL; }

static bool is_named(const Lora *lora, const char *layer) {
    for (const char *target = lora->targets; target; target = next_target(target))
        if (lora_name_matches(layer, target, strcspn(target, ","))) return true;
    return false;
}

static bool adapts_table(const Lora *lora, const Config *c, Role role) {
    SCOPED char *stored = stored_table_name(c, role), *layer = name_in_memory(c, stored);
    return is_named(lora, layer) || find(lora, c, stored, pair_ending(role == ROLE_EMBEDDING, 'A'));
}

bool lora_targets_tables(const Lora *lora, const Config *c) {
    return adapts_table(lora, c, ROLE_EMBEDDING) || adapts_table(lora, c, ROLE_HEAD);
}

static Weight *add_matrix(Model *model, const Module *module, int64_t cols, Start start) {
    Weight *w = weights_append(model);
    *w = (Weight){.role = module == &model->head ? ROLE_HEAD : module->weight->role,
                  .group = GROUP_BLOCK_MATRICES,
                  .cols = cols,
                  .start = start,
                  .part = module->weight->part,
                  .depth = module->weight->depth,
                  .is_adapter = true,
                  .trains = may_train(model, module->weight)};
    return w;
}

static void add_piece(Weight *w, const char *layer, const char *ending, int64_t rows, StoredTensor *stored) {
    w->pieces[w->piece_count++] = (Piece){
        .name = formatted(PEFT_PREFIX "%s%s", layer, ending), .first = w->rows, .rows = rows, .stored = {stored}};
    w->rows += rows;
}

static void name_last_piece_twice(Weight *w, const char *other_layer, const char *ending) {
    Piece *piece = &w->pieces[w->piece_count - 1];
    piece->adapter_names[0] = formatted("%s", piece->name);
    piece->adapter_names[1] = formatted(PEFT_PREFIX "%s%s", other_layer, ending);
}

/* An embedding's A is a table too, which is looked up. PEFT stores it transposed, and starts it, not B, at zero. */
static void add_pair(Model *model, Module *module, LoraSize size, const char *layer) {
    const Weight *w = module->weight;
    bool of_embedding = module == &model->embedding;
    module->lora_a = add_matrix(model, module, of_embedding ? size.rank : w->cols, START_UNIFORM);
    module->lora_b = add_matrix(model, module, size.rank, START_ZERO);
    module->lora_a->layout = (Layout){.transposed = of_embedding, .taps = w->layout.taps};
    module->lora_b->layout = (Layout){.heads = w->layout.heads, .rotary = w->layout.rotary};
    module->lora_alpha = size.alpha;
    module->lora_scale = size.scale;
    module->lora_site = (uint32_t)random_key_of_bytes(0, layer, strlen(layer));
    if (!of_embedding) return;
    module->lora_a->group = GROUP_TABLES;
    module->lora_a->start = START_ZERO;
    module->lora_b->start = START_NORMAL;
}

/* Joined pieces share a pair if they have the same rank and alpha. */
static Module *pair_for(Model *model, Module *module, LoraSize size, const char *layer) {
    while (module->lora_a && (module->lora_b->cols != size.rank || module->lora_alpha != size.alpha)) {
        if (!module->next_pair) {
            module->next_pair = NEW(Module, 1);
            module->next_pair->weight = module->weight;
            PUSH(&model->further_pairs, module->next_pair);
        }
        module = module->next_pair;
    }
    if (!module->lora_a) add_pair(model, module, size, layer);
    return module;
}

/* Only a stored adapter changes a router: in most families it is no linear layer to PEFT. Experts must be named. */
static bool is_new_target(const Model *model, const Module *module, const char *layer) {
    const Weight *w = module->weight;
    if (model->lora->json || model->options.frozen[w->part] || w->role == ROLE_ROUTER) return false;
    return model->lora->targets ? is_named(model->lora, layer) : w->role >= ROLE_ATTENTION_NORM && !w->layout.stacked;
}

static void adapt_if_target(Model *model, Lora *lora, Module *module, Piece *piece) {
    const Config *c = model->config;
    bool of_embedding = module == &model->embedding;
    const char *a_ending = pair_ending(of_embedding, 'A'), *b_ending = pair_ending(of_embedding, 'B');
    SCOPED char *stored = stored_layer_name(model, module, piece), *layer = name_in_memory(c, stored);
    StoredTensor *a = find(lora, c, stored, a_ending), *b = find(lora, c, stored, b_ending);
    if (!a && !is_new_target(model, module, layer)) return;

    const char *own = a ? a->name + strlen(PEFT_PREFIX) : layer;
    SCOPED char *own_layer = formatted("%.*s", (int)(strlen(own) - (a ? strlen(a_ending) : 0)), own);
    lora->renamed |= strcmp(own_layer, layer) != 0;
    LoraSize size = lora_size_of(lora, own_layer);
    Module *pair = pair_for(model, module, size, layer);
    piece->adapted = pair;
    piece->adapter_piece = pair->lora_a->piece_count;
    pair->lora_outputs[piece->adapter_piece] = piece->first;
    add_piece(pair->lora_a, layer, a_ending, of_embedding ? piece->rows : size.rank, a);
    add_piece(pair->lora_b, layer, b_ending, of_embedding ? module->weight->cols : piece->rows, b);
    SCOPED char *old_layer = name_before(c, stored);
    if (old_layer) name_last_piece_twice(pair->lora_a, old_layer, a_ending);
    if (old_layer) name_last_piece_twice(pair->lora_b, old_layer, b_ending);
}

/* ---- Pairs for experts: PEFT's "target_parameters". Each expert has a pair, and the pairs are stacked. ---- */

static bool targets_experts(const Model *model, const Module *module) {
    SCOPED char *name = name_in_memory(model->config, module->weight->pieces[0].name);
    json_object *targets = json_object_object_get(model->lora->json, "target_parameters");
    for (size_t i = 0; i < json_length(targets); i++) {
        const char *target = json_object_get_string(json_object_array_get_idx(targets, i));
        if (target && lora_name_matches(name, target, strlen(target))) return true;
    }
    return is_new_target(model, module, name);
}

/* Before 0.19, PEFT took the first side of every stack of matrices for its inputs. Where it is the outputs, that
 * release's A is our B. The shapes show it, unless the matrices are square. */
static bool has_sides_swapped(const Lora *lora, const Weight *w, const StoredTensor *a) {
    int64_t outputs = w->rows / w->layout.stacked;
    if (w->layout.transposed || !a || a->shape.rank != 2) return false;
    if (outputs != w->cols) return a->shape.dim[1] == outputs;
    const char *version = json_object_get_string(json_object_object_get(lora->json, "peft_version"));
    return version && strverscmp(version, "0.19") < 0;
}

/* PEFT's A is [expert][rank][side], and its B is [side][rank][expert]. */
static void store_stack_as(Weight *w, char letter, bool is_swapped, int32_t experts, int64_t rank) {
    int64_t side = w->rows * w->cols / (experts * rank);
    w->layout = (Layout){.stacked = experts, .transposed = is_swapped, .stack_last = letter == 'B'};
    w->stored_shape = letter == 'A' ? (Shape){2, {experts * rank, side}} : (Shape){2, {side, experts * rank}};
}

/* A pair is named after the module that holds both stacks. If both have one, the second's wrapper holds the first's. */
static bool adapt_experts(Model *model, const Block *b, Module *module, Error *err) {
    const Config *c = model->config;
    const Lora *lora = model->lora;
    Weight *w = module->weight;
    if (!targets_experts(model, module)) return true;
    bool is_inner = module == &b->experts_up && targets_experts(model, &b->experts_down);
    SCOPED char *holder = stored_layer_name(model, module, w->pieces);
    SCOPED char *stored = formatted("%s%s", holder, is_inner ? ".base_layer" : ""), *layer = name_in_memory(c, stored);
    SCOPED char *parameter = name_in_memory(c, w->pieces[0].name);
    bool swapped = has_sides_swapped(lora, w, find(lora, c, stored, pair_ending(false, 'A')));
    char a_letter = swapped ? 'B' : 'A', b_letter = swapped ? 'A' : 'B';
    const char *a_ending = pair_ending(false, a_letter), *b_ending = pair_ending(false, b_letter);
    LoraSize size = lora_size_of(lora, parameter);
    add_pair(model, module, size, layer);
    add_piece(module->lora_a, layer, a_ending, (int64_t)c->moe.experts * size.rank, find(lora, c, stored, a_ending));
    add_piece(module->lora_b, layer, b_ending, w->rows, find(lora, c, stored, b_ending));
    store_stack_as(module->lora_a, a_letter, swapped, c->moe.experts, size.rank);
    store_stack_as(module->lora_b, b_letter, swapped, c->moe.experts, size.rank);
    w->pieces[0].adapted = module;
    return !lora->dropout || fail(err, lora->path, 0, "LoRA on experts takes no dropout, here or in peft");
}

/* ---- The list of pairs ---- */

/* How much of the end of its name, in whole parts, the piece's other name has too. */
static size_t shared_ending(const Piece *piece) {
    const char *rest = piece->name + strlen(PEFT_PREFIX), *other = piece->adapter_names[1];
    while (other && !lora_name_matches(other, rest, strlen(rest))) rest = strchr(rest, '.') + 1;
    return strlen(rest);
}

static void list_pair(json_object *layers, const Config *c, const Module *pair, const char *ending) {
    for (int i = 0; i < pair->lora_a->piece_count; i++) {
        bool of_experts = pair->weight->layout.stacked;
        const char *name = pair->lora_a->pieces[i].name + strlen(PEFT_PREFIX);
        SCOPED char *layer = of_experts ? name_in_memory(c, pair->weight->pieces[0].name)
                                        : formatted("%.*s", (int)(strlen(name) - strlen(ending)), name);
        json_object *size = json_object_new_array();
        json_object_array_add(size, json_object_new_int64(pair->lora_b->cols));
        json_object_array_add(size, json_object_new_double(pair->lora_alpha));
        json_object_array_add(size, json_new_float(pair->lora_scale));
        json_object_array_add(
            size,
            of_experts ? NULL : json_object_new_string(layer + strlen(name) - shared_ending(&pair->lora_a->pieces[i])));
        json_object_object_add(layers, layer, size);
    }
}

json_object *lora_adapted_layers(const Model *model) {
    json_object *layers = json_object_new_object();
    const Module *module;
    for (int index = 0; (module = adaptable(model, index)); index++)
        for (const Module *pair = module; pair && pair->lora_a; pair = pair->next_pair)
            list_pair(layers, model->config, pair, pair_ending(module == &model->embedding, 'A'));
    return layers;
}

static bool check_targets(const Model *model, Error *err) {
    json_object *layers = lora_adapted_layers(model);
    for (const char *target = model->lora->targets; target; target = next_target(target)) {
        size_t length = strcspn(target, ","), matches = 0;
        json_object_iter layer;
        json_object_object_foreachC(layers, layer) matches += lora_name_matches(layer.key, target, length);
        if (!matches)
            fail(err, NULL, 0, "--lora-targets: this model has no linear layer called \"%.*s\"; one that it has is %s",
                 (int)length, target, module_names(model->config->names, ROLE_QKV)[0]);
    }
    json_object_put(layers);
    return !failed(err);
}

/* ---- Token rows ---- */

static bool check_tokens(const Model *model, const Module *module, const char *layer, Error *err) {
    SCOPED char *seen = NEW(char, module->weight->rows);
    for (const int32_t *id = module->tokens->at; id < module->tokens->at + module->tokens->count; id++)
        if (*id >= module->weight->rows || seen[*id]++)
            return fail(err, model->lora->path, 0, "token %d cannot train in %s: it is listed twice, or has no row",
                        *id, layer);
    return !module->lora_a ||
           fail(err, model->lora->path, 0, "%s cannot both have tokens that train and be a target of LoRA", layer);
}

static bool add_token_rows(Model *model, Module *module, Ids *tokens, Error *err) {
    const Config *c = model->config;
    bool of_embedding = module == &model->embedding;
    SCOPED char *stored = stored_layer_name(model, module, NULL), *layer = name_in_memory(c, stored);
    StoredTensor *rows = find(model->lora, c, stored, TOKEN_ROWS);
    if (!of_embedding && c->tied && model->embedding.token_rows) {
        module->token_rows = model->embedding.token_rows;
        module->tokens = model->embedding.tokens;
    } else if (lora_tokens_of(model->lora, layer, of_embedding, tokens, err) && tokens->count) {
        module->token_rows = add_matrix(model, module, module->weight->cols, START_AS_TABLE);
        module->token_rows->group = GROUP_HEAD;
        module->tokens = tokens;
        add_piece(module->token_rows, layer, TOKEN_ROWS, (int64_t)tokens->count, rows);
    }
    if (!module->token_rows) return !failed(err);
    module->weight->pieces[0].adapted = module;
    return check_tokens(model, module, layer, err);
}

/* ---- The whole adapter ---- */

bool lora_fit_config(const Lora *lora, Config *c, Error *err) {
    int64_t vocab = c->vocab;
    Ids tokens = {0};
    for (const Role *role = (Role[]){ROLE_HEAD, ROLE_EMBEDDING}, *end = role + 2; role < end; role++) {
        const StoredTensor *table = find_table(lora, c, *role).tensor;
        if (table && table->shape.rank == 2) vocab = table->shape.dim[0] - (*role == ROLE_HEAD ? 0 : c->unpredicted);
        SCOPED char *layer = lora_table_name(c, *role);
        lora_tokens_of(lora, layer, *role == ROLE_EMBEDDING, &tokens, err);
    }
    for (size_t i = 0; i < tokens.count; i++) vocab = MAX(vocab, tokens.at[i] + 1 - c->unpredicted);
    free(tokens.at);
    return !failed(err) && (config_set_vocab(c, vocab, err) || fail_within(err, lora->path, 0));
}

static bool trains_tables_as_one(const Lora *lora) {
    return json_object_get_boolean(json_object_object_get(lora->json, "ensure_weight_tying"));
}

bool lora_unties(const Lora *lora, const Config *c) {
    if (!c->tied) return false;
    Whole embedding = find_table(lora, c, ROLE_EMBEDDING), head = find_table(lora, c, ROLE_HEAD);
    return lora_targets_tables(lora, c) || ((embedding.trains || head.trains) && !trains_tables_as_one(lora)) ||
           (embedding.tensor && head.tensor && !stored_equal(embedding.tensor, head.tensor));
}

bool lora_attach(Model *model, Lora *lora, Error *err) {
    const Config *c = model->config;
    if (model->options.trains && !c->tied && trains_tables_as_one(lora) && find_table(lora, c, ROLE_EMBEDDING).trains)
        return fail(err, lora->path, 0,
                    "\"ensure_weight_tying\" would have peft tie a head that this model keeps apart; --merge the "
                    "adapter, and train that");
    model->lora = lora;
    if (model->vision) model->vision->lora = lora;
    for (Weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        w->trains = false;
        if (is_vocabulary(w))
            replace_table(model, w);
        else if (lora->json && !weight_stored_format(model, w) && !replace_weight(model, w, err))
            return false;
    }
    Module *module;
    for (int index = 0; (module = adaptable(model, index)); index++) {
        Weight *w = module->weight;
        if (w && w->layout.stacked && !adapt_experts(model, &model->blocks[index / BLOCK_MODULES], module, err))
            return false;
        for (int i = 0; w && !w->layout.stacked && i < w->piece_count; i++)
            adapt_if_target(model, lora, module, &w->pieces[i]);
    }
    return add_token_rows(model, &model->embedding, &model->embedding_tokens, err) &&
           add_token_rows(model, &model->head, &model->head_tokens, err) && check_targets(model, err);
}
