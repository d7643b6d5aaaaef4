/* Lists the weights that a config asks for, with their names and shapes. */
#include "model/weights.h"

enum { WEIGHTS_IN_A_MODULE = 4 }; /* an adapter's two included */

/* The output sizes of a module, as they would be if the file stored each apart, and its input size (0 for a vector). */
typedef struct {
    int64_t out[MAX_PIECES], in;
    bool has_bias;
} ModuleSize;

/* Where the next weights go. */
typedef struct {
    Model *model;
    const Config *c; /* the model's, or its tower's */
    int layer;       /* NONE outside the blocks */
} Place;

static bool is_experts(Role role) { return role == ROLE_EXPERTS_UP || role == ROLE_EXPERTS_DOWN; }
static bool is_table(Role role) {
    return role == ROLE_EMBEDDING || role == ROLE_LAYER_EMBEDDING || role == ROLE_POSITIONS ||
           role == ROLE_TILE_POSITIONS || role == ROLE_TILES_BEFORE || role == ROLE_TILES_AFTER;
}
static bool is_gate(Role role) {
    return role == ROLE_POSITIONS_GATE || role == ROLE_TILES_BEFORE_GATE || role == ROLE_TILES_AFTER_GATE ||
           role == ROLE_ATTENTION_TANH_GATE || role == ROLE_MLP_TANH_GATE;
}
static bool shares_head(const Model *model) {
    return model->config->tied && !quantizes_head(model->options) && !model->options.unties;
}
static bool in_gated_stack(Place at) { return at.c->canvas.slots && at.layer >= at.c->canvas.gated_from; }

static char *tensor_name(Place at, Role role, int piece, bool is_bias) {
    const Config *c = at.c;
    if (role == ROLE_HEAD || role == ROLE_PROJECTOR || (role == ROLE_EMBEDDING && c->tied && c->names->tied_as_head))
        return formatted("%s.%s", c->head_name, is_bias ? "bias" : "weight");
    const char *module = module_names(c->names, role)[piece], *ending = is_bias ? ".bias" : ".weight";
    if (*module == '=') {
        module++;
        ending = is_bias ? "_bias" : "";
    }
    if (at.layer == NONE) return formatted("%s%s%s", c->prefix, module, ending);
    if (!in_gated_stack(at)) return formatted("%s%s%d.%s%s", c->prefix, c->names->blocks, at.layer, module, ending);
    return formatted("%s%s%d.%s%s", c->prefix, c->names->gated_blocks, at.layer - c->canvas.gated_from, module, ending);
}

static GroupKind group_of(Place at, Role role, ModuleSize size, bool is_bias) {
    if (!size.in) return GROUP_NORMS;
    if (is_bias) return GROUP_BIASES;
    if (role == ROLE_HEAD || (role == ROLE_EMBEDDING && shares_head(at.model))) return GROUP_HEAD;
    return is_table(role) ? GROUP_TABLES : GROUP_BLOCK_MATRICES;
}

static Part part_of(Place at, Role role) {
    if (at.c->patch_size) return role == ROLE_PROJECTOR ? PART_PROJECTOR : PART_VISION;
    return is_table(role) || role == ROLE_HEAD ? PART_EMBEDDINGS : PART_TEXT;
}

static int depth_of(Place at) {
    bool in_tower = at.c != at.model->config;
    return at.layer == NONE || in_tower ? at.layer : config_all_layers(at.c) - at.c->layers + at.layer;
}

static Start start_of(Place at, Role role, GroupKind group, bool is_bias) {
    if (role == ROLE_SINKS || role == ROLE_ROUTER || role == ROLE_CLASS || (is_gate(role) && in_gated_stack(at)))
        return START_NORMAL;
    if (is_bias || is_gate(role)) return START_ZERO;
    return group != GROUP_NORMS ? START_NORMAL : at.c->norm_offset ? START_ZERO : START_ONE;
}

static Layout layout_of(const Config *c, Role role, GroupKind group) {
    bool is_matrix = group == GROUP_BLOCK_MATRICES;
    Layout layout = {.transposed =
                         is_matrix && (is_experts(role) ? c->names->experts_transposed : c->names->transposed),
                     .stacked = is_experts(role) ? c->moe.experts : 0,
                     .heads = c->names->qkv_by_head && role == ROLE_QKV ? c->heads : 0,
                     .taps = is_matrix && role == ROLE_PROJECTOR ? c->canvas.tap_count : 0};
    Rope rope = c->rope[LAYER_FULL];
    if (role != ROLE_QKV || rope.kind == ROPE_PROPORTIONAL || 2 * rope_pairs(rope, c->head_size) == c->head_size)
        return layout;
    REQUIRE(!module_names(c->names, role)[1] && !c->qk_norms); /* those would need the same order */
    layout.rotary.heads = c->heads + c->kv_heads;
    layout.rotary.size = c->head_size;
    layout.rotary.pairs = rope_pairs(rope, c->head_size);
    return layout;
}

static Weight *add_weight(Place at, Role role, ModuleSize size, bool is_bias) {
    ModelOptions options = at.model->options;
    GroupKind group = group_of(at, role, size, is_bias);
    Weight *w = weights_append(at.model);
    *w = (Weight){.role = role,
                  .group = group,
                  .start = start_of(at, role, group, is_bias),
                  .layout = layout_of(at.c, role, group),
                  .part = part_of(at, role),
                  .depth = depth_of(at),
                  .is_vector = is_bias || !size.in};
    w->trains = options.trains && !options.frozen[w->part] && !is_constant(w);
    w->cols = w->is_vector ? 1 : size.in;
    for (int i = 0; i < MAX_PIECES && size.out[i]; i++) {
        if (!i || module_names(at.c->names, role)[i])
            w->pieces[w->piece_count++] = (Piece){.name = tensor_name(at, role, i, is_bias), .first = w->rows};
        w->pieces[w->piece_count - 1].rows += size.out[i];
        w->rows += size.out[i];
    }
    return w;
}

static Module add_module(Place at, Role role, ModuleSize size) {
    Weight *weight = add_weight(at, role, size, false);
    return (Module){.weight = weight, .bias = size.has_bias ? add_weight(at, role, size, true) : NULL};
}

static Module add_linear(Place at, Role role, int64_t out, int64_t in, bool has_bias) {
    return add_module(at, role, (ModuleSize){{out}, in, has_bias});
}
static Module add_vector(Place at, Role role, int64_t size) { return add_linear(at, role, size, 0, false); }
static Module add_norm(Place at, Role role) { return add_linear(at, role, at.c->width, 0, at.c->norm == NORM_LAYER); }

/* ---- Blocks ---- */

static void add_branch_norms(Place at, Branch *branch, Role role, Role post_role) {
    NormPlaces places = at.c->norm_places;
    if (places == PRE_NORM || places == PRE_AND_POST_NORM) branch->pre_norm = add_norm(at, role);
    if (places == POST_NORM || places == PRE_AND_POST_NORM) branch->post_norm = add_norm(at, post_role);
    if (places == SUM_NORM) branch->sum_norm = add_norm(at, role);
}

static void add_attention(Place at, Block *b) {
    const Config *c = at.c;
    LayerKind kind = config_kind(c, at.layer);
    int64_t C = c->width, D = config_heads(c, kind).size, Q = config_query_width(c, kind),
            K = config_key_width(c, kind);
    bool crosses = kind == LAYER_CROSS, borrows = config_borrows_keys(c, at.layer),
         by_head = c->qk_norms != QK_NORM_WHOLE;
    ModuleSize qkv = {{Q, borrows ? 0 : K, config_repeats_keys(c, at.layer) ? 0 : K}, C, c->qkv_bias};
    add_branch_norms(at, &b->mixer, ROLE_ATTENTION_NORM, ROLE_ATTENTION_POST_NORM);
    b->qkv = crosses ? add_linear(at, ROLE_CROSS_QUERY, Q, C, false) : add_module(at, ROLE_QKV, qkv);
    if (crosses) b->cross_kv = add_module(at, ROLE_CROSS_KV, (ModuleSize){{K, K}, C});
    if (crosses || c->qk_norms) {
        b->query_norm = add_vector(at, crosses ? ROLE_CROSS_QUERY_NORM : ROLE_QUERY_NORM, by_head ? D : Q);
        if (!borrows) b->key_norm = add_vector(at, crosses ? ROLE_CROSS_KEY_NORM : ROLE_KEY_NORM, by_head ? D : K);
    }
    if (c->sinks) b->sinks = add_vector(at, ROLE_SINKS, c->heads);
    b->attention_out = add_linear(at, crosses ? ROLE_CROSS_OUT : ROLE_ATTENTION_OUT, C, Q, c->out_bias);
    if (crosses || in_gated_stack(at)) {
        b->mixer.tanh_gate = add_vector(at, ROLE_ATTENTION_TANH_GATE, 1);
        b->mlp.tanh_gate = add_vector(at, ROLE_MLP_TANH_GATE, 1);
    }
}

static void add_dense_mlp(Place at, Block *b, Role up, Role down, int64_t F) {
    const Config *c = at.c;
    b->mlp_up = add_module(at, up, (ModuleSize){{F, c->gated ? F : 0}, c->width, c->mlp_bias});
    b->mlp_down = add_linear(at, down, c->width, F, c->mlp_bias);
}

static void add_split_tensor(Weight *w, char *name) { PUSH(&w->pieces[0].split, (SplitTensor){name}); }

/* Until the files show that they keep the experts stacked. */
static void split_experts(Place at, Block *b) {
    const TensorNames *names = at.c->names;
    SCOPED char *moe = formatted("%s%s%d.%s", at.c->prefix, names->blocks, at.layer, names->split.moe);
    add_split_tensor(b->router.weight, formatted("%s.gate.weight", moe));
    for (int e = 0; e < at.c->moe.experts; e++) {
        for (size_t i = 0; i < COUNT(names->split.up); i++)
            add_split_tensor(b->experts_up.weight, formatted("%s.experts.%d.%s.weight", moe, e, names->split.up[i]));
        add_split_tensor(b->experts_down.weight, formatted("%s.experts.%d.%s.weight", moe, e, names->split.down));
    }
}

static void add_experts(Place at, Block *b) {
    const Config *c = at.c;
    int64_t C = c->width, F = c->moe.width, E = c->moe.experts;
    b->router = add_linear(at, ROLE_ROUTER, E, C, c->mlp_bias);
    b->experts_up = add_linear(at, ROLE_EXPERTS_UP, E * 2 * F, C, c->mlp_bias);
    b->experts_down = add_linear(at, ROLE_EXPERTS_DOWN, E * C, F, c->mlp_bias);
    if (c->names->split.moe) split_experts(at, b);
    if (c->moe.has_scales) b->expert_scales = add_vector(at, ROLE_EXPERT_SCALES, E);
    if (c->moe.shared == SHARED_GATED) {
        add_dense_mlp(at, b, ROLE_SHARED_UP, ROLE_SHARED_DOWN, c->moe.shared_width);
        b->shared_gate = add_linear(at, ROLE_SHARED_GATE, 1, C, false);
    } else if (c->moe.shared == SHARED_NORMED) {
        b->shared_post_norm = add_norm(at, ROLE_SHARED_POST_NORM);
        b->router_norm = add_norm(at, ROLE_ROUTER_NORM);
        b->experts_norm = add_norm(at, ROLE_EXPERTS_NORM);
        b->experts_post_norm = add_norm(at, ROLE_EXPERTS_POST_NORM);
    }
}

static void add_mlp(Place at, Block *b) {
    const Config *c = at.c;
    bool routes = config_routes(c, at.layer), is_double = c->borrowers_double_mlp && config_borrows_keys(c, at.layer);
    add_branch_norms(at, &b->mlp, ROLE_MLP_NORM, ROLE_MLP_POST_NORM);
    if (!routes || c->moe.shared == SHARED_NORMED)
        add_dense_mlp(at, b, ROLE_MLP_UP, ROLE_MLP_DOWN, (int64_t)c->mlp_width * (1 + is_double));
    if (routes) add_experts(at, b);
}

static void add_block(Place at, Block *b) {
    const Config *c = at.c;
    add_attention(at, b);
    add_mlp(at, b);
    if (c->layer_input_width) {
        b->layer_input_gate = add_linear(at, ROLE_LAYER_INPUT_GATE, c->layer_input_width, c->width, false);
        b->layer_input_out = add_linear(at, ROLE_LAYER_INPUT_OUT, c->width, c->layer_input_width, false);
        b->layer_input.post_norm = add_norm(at, ROLE_LAYER_INPUT_NORM);
    }
    if (c->stream_scales) b->stream_scale = add_vector(at, ROLE_STREAM_SCALE, 1);
}

/* From the positions to the last norm: what a tower and a language model have alike. */
static void add_stack(Place at, Model *m) {
    const Config *c = at.c;
    int64_t positions = c->patch_size ? tower_slot_rows(c) : c->context + c->position_offset;
    if (c->positions == POSITIONS_LEARNED) {
        m->positions = add_linear(at, ROLE_POSITIONS, positions, c->width, false);
        if (c->names->batched_positions) m->positions.weight->stored_shape = (Shape){3, {1, positions, c->width}};
    }
    if (c->embedding_norm) m->embedding_norm = add_norm(at, ROLE_EMBEDDING_NORM);
    m->blocks = NEW(Block, c->layers);
    for (at.layer = 0; at.layer < c->layers; at.layer++) add_block(at, &m->blocks[at.layer]);
    at.layer = NONE;
    if (!c->no_final_norm) m->final_norm = add_norm(at, ROLE_FINAL_NORM);
}

/* ---- Towers ---- */

/* A file has one row for each canvas shape and for none; we have one for each `rows` of those. */
static Module add_canvas_table(Place at, Role role, int64_t rows) {
    int64_t shapes = at.c->canvas.shape_count + 1;
    Module table = add_linear(at, role, shapes * rows, at.c->width, false);
    table.weight->stored_shape = (Shape){2, {shapes, rows * at.c->width}};
    return table;
}

static void add_canvas_tables(Place at, Model *tower) {
    int64_t slots = at.c->canvas.slots;
    tower->class_row = add_vector(at, ROLE_CLASS, at.c->width);
    tower->positions_gate = add_vector(at, ROLE_POSITIONS_GATE, 1);
    tower->tile_positions = add_canvas_table(at, ROLE_TILE_POSITIONS, slots * tower_slot_rows(at.c));
    tower->tiles_before = add_canvas_table(at, ROLE_TILES_BEFORE, slots);
    tower->tiles_before_gate = add_vector(at, ROLE_TILES_BEFORE_GATE, 1);
    tower->tiles_after = add_canvas_table(at, ROLE_TILES_AFTER, slots);
    tower->tiles_after_gate = add_vector(at, ROLE_TILES_AFTER_GATE, 1);
}

static void add_tower_weights(Model *model) {
    const Config *c = model->config->vision;
    Place at = {model, c, NONE};
    Model *tower = model->vision = NEW(Model, 1);
    *tower = (Model){.config = c, .backend = model->backend, .options = model->options};
    tower->patches = add_linear(at, ROLE_PATCHES, c->width, tower_patch_width(c), c->patch_bias);
    tower->patches.weight->stored_shape = (Shape){4, {c->width, 3, c->patch_size, c->patch_size}};
    if (c->canvas.slots) add_canvas_tables(at, tower);
    add_stack(at, tower);
    int64_t features = (int64_t)c->width * c->shuffle * c->shuffle * (1 + c->canvas.tap_count);
    tower->projector = add_linear(at, ROLE_PROJECTOR, model->config->width, features, c->projector_bias);
}

/* ---- The whole model ---- */

static void add_layer_embeddings(Place at, Model *m) {
    const Config *c = at.c;
    int64_t all = (int64_t)c->layers * c->layer_input_width;
    m->layer_embedding = add_linear(at, ROLE_LAYER_EMBEDDING, c->vocab, all, false);
    m->layer_projection = add_linear(at, ROLE_LAYER_PROJECTION, all, c->width, false);
    m->layer_projection_norm = add_vector(at, ROLE_LAYER_PROJECTION_NORM, c->layer_input_width);
}

void weights_describe(Model *model, const Config *c, Backend *backend, ModelOptions options) {
    options.sharding.ranks = MAX(options.sharding.ranks, 1);
    *model = (Model){.config = c, .backend = backend, .options = options};
    model->weights = NEW(Weight, (size_t)WEIGHTS_IN_A_MODULE * ROLE_COUNT * config_all_layers(c));
    Place at = {model, c, NONE};
    int64_t C = c->width, W = c->embedding_width;
    model->embedding = add_linear(at, ROLE_EMBEDDING, c->vocab + c->unpredicted, W, false);
    if (W != C) model->project_in = add_linear(at, ROLE_PROJECT_IN, C, W, false);
    if (c->layer_input_width) add_layer_embeddings(at, model);
    add_stack(at, model);
    if (W != C) model->project_out = add_linear(at, ROLE_PROJECT_OUT, W, C, false);
    model->head = shares_head(model) ? model->embedding : add_linear(at, ROLE_HEAD, c->vocab, W, false);
    if (c->vision) add_tower_weights(model);
}

Strings weights_unused_names(const Model *model) {
    const Config *c = model->config;
    Strings names = {0};
    for (Place at = {.c = c, .layer = c->layers - c->borrowers}; at.layer < c->layers; at.layer++) {
        for (int piece = 1; piece < MAX_PIECES; piece++) PUSH(&names, tensor_name(at, ROLE_QKV, piece, false));
        PUSH(&names, tensor_name(at, ROLE_KEY_NORM, 0, false));
    }
    return names;
}
