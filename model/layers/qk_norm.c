#include "model/layers/layers.h"

/* A node with a module normalises all its columns with that. A layer that borrows its keys has only queries. */
static const Module *query_module(const Tape *t, const Node *n) {
    return n->module ? n->module : &t->model->blocks[n->layer].query_norm;
}
static const Weight *key_weight(const Tape *t, const Node *n) {
    return n->module ? NULL : t->model->blocks[n->layer].key_norm.weight;
}

static QkNorm describe(const Tape *t, const Node *n, Tensor x) {
    const Config *c = t->model->config;
    QkNorm op = {
        .x = x, .q_weight = query_module(t, n)->weight->parts[0], .eps = c->norm_eps, .offset = c->norm_offset};
    op.k_weight = key_weight(t, n) ? key_weight(t, n)->parts[0] : op.q_weight;
    LayerKind kind = config_kind(c, n->layer);
    int64_t queries = n->module ? op.x.cols : t->scope == SCOPE_TEXT ? config_query_width(c, kind) : 0;
    op.query_heads = (int)(queries / op.q_weight.cols);
    op.key_heads = queries < op.x.cols ? (int)(config_key_width(c, kind) / op.k_weight.cols) : 0;
    op.value_heads = c->value_norm ? op.key_heads : 0;
    return op;
}

static void qk_norm_backward(Tape *t, const Node *n) {
    QkNorm op = describe(t, n, n->in[0]->value);
    Tensor gradient = tape_take_gradient(n->out[0]);
    RUN(t->backend, qk_norm_backward, gradient, gradient_of(query_module(t, n)->weight), gradient_of(key_weight(t, n)),
        &op);
    tape_give_gradient(t, n->in[0], gradient);
}

static Var *normalise_heads(Tape *t, Var *x, const Module *module, int layer) {
    Var *y = t->recording ? tape_var(t, tape_tensor(t, x->value.type, x->value.cols)) : tape_in_place(t, x);
    Node node = {.backward = qk_norm_backward, .in = {x}, .out = {y}, .saved = {x}, .module = module, .layer = layer};
    QkNorm op = describe(t, &node, x->value);
    RUN(t->backend, qk_norm, y->value, &op);
    tape_record(t, node);
    return y;
}

Var *qk_norm(Tape *t, Var *qkv, int layer) {
    if (!is_deferred(qkv)) return normalise_heads(t, qkv, NULL, layer);
    t->fusion.heads = describe(t, &(Node){.layer = layer}, (Tensor){.cols = t->fusion.module->weight->rows});
    return qkv;
}

Var *grouped_norm(Tape *t, Var *x, const Module *module) { return normalise_heads(t, x, module, 0); }
