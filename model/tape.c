#include "model/tape.h"

void tape_enter(Tape *t, ScopeId id) {
    t->scopes[t->scope] = (Scope){t->model, t->capacity, t->inputs};
    t->scope = id;
    t->model = t->scopes[id].model;
    t->capacity = t->scopes[id].capacity;
    t->inputs = t->scopes[id].inputs;
}

AttentionRequest tape_attention_request(const Tape *t) {
    const Config *c = t->model->config;
    return (AttentionRequest){.type = compute_type(t),
                              .heads = c->heads,
                              .kv_heads = c->kv_heads,
                              .head_size = c->head_size,
                              .portable = c->score_cap || c->full_heads.size || c->borrowers,
                              .paged = tape_has_cache(t),
                              .forward_only = t->mode != TAPE_TRAIN};
}

static void upload(Tape *t, const Batch *batch) {
    t->inputs = batch_upload(batch, t->model->config, &t->capacity, tape_attention_request(t), t->backend, t->arena);
}

static void begin_images(Tape *t, const Batch *batch) {
    static const Batch none;
    const Model *model = t->model;
    const Config *tower = model->vision->config;
    Capacity capacity = {.rows = t->capacity.units * tower_unit_rows(tower), .segments = t->capacity.units};
    t->scopes[SCOPE_PATCHES] = (Scope){model->vision, capacity};
    tape_enter(t, SCOPE_PATCHES);
    upload(t, batch->tower ? batch->tower : &none);
    Scope *images = &t->scopes[SCOPE_IMAGES];
    *images = (Scope){model, capacity, t->inputs};
    images->capacity.rows /= (int64_t)tower->shuffle * tower->shuffle;
    images->inputs.rows /= (int64_t)tower->shuffle * tower->shuffle;
    tape_enter(t, SCOPE_TEXT);
}

static void begin_scales(Tape *t) {
    t->scale_capacity = tape_scale_count(t->model->config);
    t->scales_used = 0;
    t->scales = arena_take(t->arena, t->scale_capacity * sizeof(Fp8Scale));
    RUN(t->backend, zero, t->scales, t->scale_capacity * sizeof(Fp8Scale));
}

Fp8Scale *tape_scale(Tape *t) {
    if (!t->scales) return NULL;
    REQUIRE(t->scales_used < t->scale_capacity);
    return &t->scales[t->scales_used++];
}

static Tensor uploaded(Tape *t, const float *values, int64_t cols) {
    Tensor tensor = tape_tensor(t, F32, cols);
    if (tensor.rows) RUN(t->backend, upload, tensor.data, values, tensor_bytes(tensor));
    return tensor;
}

/* What RoPE needs for each row, beyond its position. A CUDA graph cannot hold these uploads. */
static void upload_rope_lists(Tape *t, const Batch *batch) {
    const Config *c = t->model->config;
    Rope rope = c->rope[LAYER_FULL];
    if (!rope_follows_length(rope) && !rope.query_growth) return;
    int64_t pairs = rope_pairs(rope, c->head_size), rows = t->inputs.rows;
    float *values = NEW(float, rows *pairs);
    for (int64_t row = 0; rope.query_growth && row < rows; row++)
        values[row] = rope_query_scale(rope, batch->positions.at[row]);
    if (rope.query_growth) t->query_scales = uploaded(t, values, 1);
    const int32_t *stretches = batch->stretches.at;
    for (int64_t row = 0; rope_follows_length(rope) && row < rows; row++)
        if (row && stretches[row] == stretches[row - 1])
            memcpy(values + row * pairs, values + (row - 1) * pairs, pairs * sizeof *values);
        else
            rope_frequencies(values + row * pairs, rope, c->head_size, stretches[row]);
    if (rope_follows_length(rope)) t->frequencies = uploaded(t, values, pairs);
    free(values);
}

void tape_begin(Tape *t, const Batch *batch, TapeMode mode) {
    const Model *model = t->model;
    t->mode = mode;
    t->recording = mode == TAPE_TRAIN;
    upload(t, batch);
    if (mode == TAPE_TRAIN && model->options.fp8) begin_scales(t);
    if (model->vision && t->capacity.units && (!tape_has_cache(t) || batch_has_images(batch))) begin_images(t, batch);
    EACH_ROPE (kind, model->config) t->cos_sin[kind] = tape_tensor(t, F32, config_heads(model->config, kind).size);
    upload_rope_lists(t, batch);
    const Moe *moe = &model->config->moe;
    if (mode == TAPE_TRAIN && moe->balance) t->expert_load = tape_zeros(t, F32, 2 * (int64_t)moe->experts);
}

/* Takes the hold that tape_record did not, on a value that is recomputed rather than kept. */
static void restore(Tape *t, Var *x) {
    if (!x || !x->producer) return;
    if (tape_hold(x)->holds > 1) return; /* it is still there */
    const Node *producer = &t->nodes.at[x->producer - 1];
    x->value = tape_tensor(t, x->value.type, x->value.cols);
    x->taken_over = false;
    producer->recompute(t, producer, x->value);
}

void tape_backward(Tape *t, size_t keep) {
    ScopeId outer = t->scope;
    while (t->nodes.count > keep) {
        Node node = t->nodes.at[--t->nodes.count]; /* a copy, since a backward may record */
        if (node.scope != t->scope) tape_enter(t, node.scope);
        for (size_t i = 0; i < COUNT(node.saved); i++) restore(t, node.saved[i]);
        node.backward(t, &node);
        for (size_t i = 0; i < COUNT(node.saved); i++) tape_drop(t, node.saved[i]);
    }
    tape_enter(t, outer);
}

static Tensor take(Tensor *place) {
    Tensor taken = *place;
    *place = (Tensor){0};
    return taken;
}

void tape_end(Tape *t) {
    REQUIRE(!t->delayed.dw.data);
    for (size_t i = 0; i < t->vars_used; i++) REQUIRE(!t->vars.at[i]->holds && !t->vars.at[i]->gradient.data);
    t->vars_used = 0;
    if (t->scales) arena_give(t->arena, t->scales);
    t->scales = NULL;
    EACH_ROPE (kind, t->model->config) tape_release(t, t->cos_sin[kind]);
    tape_release(t, take(&t->frequencies));
    tape_release(t, take(&t->query_scales));
    tape_release(t, take(&t->expert_load));
    t->balance_scale = NULL;
    arena_give(t->arena, t->inputs.memory);
    if (tape_has_images(t)) arena_give(t->arena, t->scopes[SCOPE_PATCHES].inputs.memory);
    t->scopes[SCOPE_PATCHES] = (Scope){0};
    t->images = t->layer_inputs = NULL;
    memset(t->lent_keys, 0, sizeof t->lent_keys);
}

void tape_free(Tape *t) {
    for (size_t i = 0; i < t->vars.count; i++) free(t->vars.at[i]);
    free(t->vars.at);
    free(t->nodes.at);
    free(t->stale.at);
    free(t->expert_starts);
    *t = (Tape){0};
}

Tensor tape_tensor(Tape *t, DType type, int64_t cols) {
    return tensor_at(arena_take(t->arena, t->capacity.rows * cols * dtype_size(type)), type, t->inputs.rows, cols);
}

Tensor tape_zeros(Tape *t, DType type, int64_t cols) {
    Tensor tensor = tape_tensor(t, type, cols);
    RUN(t->backend, zero, tensor.data, tensor_bytes(tensor));
    return tensor;
}

void tape_release(Tape *t, Tensor tensor) {
    if (tensor.data) arena_give(t->arena, tensor.data);
}

Tensor tape_overwrite(Tape *t, Var *x) {
    if (x->holds > 1) return tape_tensor(t, x->value.type, x->value.cols);
    x->taken_over = true;
    return x->value;
}

Var *tape_var(Tape *t, Tensor value) {
    if (t->vars_used == t->vars.count) PUSH(&t->vars, NEW(Var, 1));
    Var *x = t->vars.at[t->vars_used++];
    *x = (Var){.value = value, .holds = 1};
    return x;
}

Var *tape_in_place(Tape *t, Var *x) {
    REQUIRE(x->holds == 1);
    return tape_var(t, tape_overwrite(t, x));
}

Var *tape_hold(Var *x) {
    if (x) x->holds++;
    return x;
}

void tape_drop(Tape *t, Var *x) {
    if (x && !--x->holds && !x->taken_over) tape_release(t, x->value);
}

void tape_record(Tape *t, Node node) {
    if (t->recording) {
        for (size_t i = 0; i < COUNT(node.saved); i++)
            if (node.saved[i] && !node.saved[i]->producer) tape_hold(node.saved[i]);
        node.scope = t->scope;
        PUSH(&t->nodes, node);
        if (node.recompute) node.out[0]->producer = t->nodes.count;
    }
    for (size_t i = 0; i < COUNT(node.in); i++) tape_drop(t, node.in[i]);
}

Tensor tape_take_gradient(Var *x) { return x ? take(&x->gradient) : (Tensor){0}; }
Tensor tape_take_bias_gradient(Var *x) { return x ? take(&x->bias_gradient) : (Tensor){0}; }

void tape_give_gradient(Tape *t, Var *x, Tensor gradient) {
    if (x->is_constant) {
        tape_release(t, gradient);
        return;
    }
    if (!x->gradient.data) {
        x->gradient = gradient;
        return;
    }
    x->gradient_scale = NULL;
    RUN(t->backend, copy_rows, &(CopyRows){.to = x->gradient, .from = gradient, .count = gradient.rows, .add = true});
    tape_release(t, gradient);
}

void tape_add_gradient_columns(Tape *t, Var *x, int64_t first, Tensor gradient) {
    if (!x->gradient.data) x->gradient = tape_zeros(t, x->value.type, x->value.cols);
    x->gradient_scale = NULL;
    Tensor to = tensor_cols(x->gradient, first, gradient.cols);
    RUN(t->backend, copy_rows, &(CopyRows){.to = to, .from = gradient, .count = gradient.rows, .add = true});
}

Dropout tape_dropout(const Tape *t, DropPlace place, int layer) {
    DropoutRates rates = t->model->config->dropout;
    float rate = place == DROP_EMBEDDING ? rates.embedding : place == DROP_ATTENTION ? rates.attention : rates.residual;
    if (t->mode != TAPE_TRAIN || rate <= 0) return (Dropout){0};
    return (Dropout){rate, layer * DROP_PLACES + place, t->inputs.dropout_keys};
}
