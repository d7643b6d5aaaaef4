/* Rotary position embeddings (RoPE). */
#include "model/layers/layers.h"

static Tensor cos_sin_of(const Tape *t, int layer) { return t->cos_sin[config_rope_kind(t->model->config, layer)]; }

void rope_prepare(Tape *t) {
    const Model *m = t->model;
    EACH_ROPE (kind, m->config) {
        Rope rope = m->config->rope[kind];
        Tensor shared = {
            .data = m->rope_frequencies[kind], .type = F32, .cols = rope_pairs(rope, (int)t->cos_sin[kind].cols)};
        RUN(t->backend, rope_cos_sin,
            &(RopeCosSin){.cos_sin = t->cos_sin[kind],
                          .frequencies = rope_follows_length(rope) ? t->frequencies : shared,
                          .positions = t->inputs.positions,
                          .gain = rope_table_gain(rope)});
    }
}

/* The columns of the queries and keys. */
static int64_t rotated_width(const Config *c, int layer) {
    LayerKind kind = config_kind(c, layer);
    return config_query_width(c, kind) + (config_borrows_keys(c, layer) ? 0 : config_key_width(c, kind));
}

/* Attention's backward op may have seen to the queries. */
static void rope_backward(Tape *t, const Node *n) {
    const Config *c = t->model->config;
    Tensor gradient = tape_take_gradient(n->out[0]);
    int64_t first = n->out[0]->cos_sin.data ? 0 : config_query_width(c, config_kind(c, n->layer));
    RUN(t->backend, rope, tensor_cols(gradient, first, rotated_width(c, n->layer) - first), cos_sin_of(t, n->layer),
        true);
    tape_give_gradient(t, n->in[0], gradient);
}

Var *rope(Tape *t, Var *qkv, int layer) {
    if (is_deferred(qkv)) {
        t->fusion.op.cos_sin = cos_sin_of(t, layer);
        t->fusion.op.rotated = rotated_width(t->model->config, layer);
        return qkv;
    }
    Var *rotated = tape_in_place(t, qkv);
    rotated->cos_sin = cos_sin_of(t, layer);
    RUN(t->backend, rope, tensor_cols(rotated->value, 0, rotated_width(t->model->config, layer)), rotated->cos_sin,
        false);
    tape_record(t, (Node){.backward = rope_backward, .in = {qkv}, .out = {rotated}, .layer = layer});
    return rotated;
}
