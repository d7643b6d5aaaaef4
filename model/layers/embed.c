#include "model/gradients.h"
#include "model/layers/layers.h"

#include <math.h>

/* The most exact copy that is whole on this rank. */
static Tensor table_of(const Weight *table) { return table->master.data ? table->master : table->parts[0]; }

static void add_to_rows(Tape *t, Tensor table, const int32_t *rows, Tensor dx, float scale) {
    RUN(t->backend, copy_rows,
        &(CopyRows){.to = table, .to_rows = rows, .from = dx, .count = dx.rows, .add = true, .scale = scale});
}

static void look_up_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]);
    if (n->module->weight->trains) add_to_rows(t, gradient_to_add_to(t, n->module->weight), n->rows, dy, n->scale);
    tape_release(t, dy);
}

static Var *embed_with(Tape *t, const Module *module, float scale) {
    const int32_t *learns = t->inputs.embedding_rows;
    Tensor table = table_of(module->weight), x = tape_tensor(t, F32, table.cols);
    RUN(t->backend, copy_rows,
        &(CopyRows){.to = x, .from = table, .from_rows = t->inputs.tokens, .count = x.rows, .scale = scale});
    Var *y = tape_var(t, x);
    tape_record(t, (Node){.backward = look_up_backward, .out = {y}, .module = module, .rows = learns, .scale = scale});
    return y;
}

Var *embed_tokens(Tape *t) { return embed_with(t, &t->model->embedding, t->model->config->embedding_scale); }

Var *embed_layer_inputs(Tape *t, Var *x) {
    const Model *m = t->model;
    Var *projected = linear(t, cast(t, x, compute_type(t)), &m->layer_projection);
    projected = grouped_norm(t, scaled(t, projected, 1 / sqrtf((float)m->config->width)), &m->layer_projection_norm);
    Var *own = embed_with(t, &m->layer_embedding, sqrtf((float)m->config->layer_input_width));
    return scaled(t, add(t, projected, own), (float)M_SQRT1_2);
}

Var *look_up(Tape *t, const Module *table, const int32_t *rows) {
    Var *y = tape_var(t, tape_zeros(t, F32, table_of(table->weight).cols));
    gather_rows(t, y->value, table_of(table->weight), rows);
    tape_record(t, (Node){.backward = look_up_backward, .out = {y}, .module = table, .rows = rows});
    return y;
}

static Tensor from_position_zero(const Tape *t, Tensor table) {
    return tensor_rows(table, t->model->config->position_offset, t->model->config->context);
}

static void drop_in_place(Tape *t, Tensor x, Dropout dropout) {
    if (dropout.rate) RUN(t->backend, copy_rows, &(CopyRows){.to = x, .from = x, .count = x.rows, .dropout = dropout});
}

static void positions_backward(Tape *t, const Node *n) {
    const Weight *table = t->model->positions.weight;
    Tensor dx = tape_take_gradient(n->out[0]);
    drop_in_place(t, dx, n->dropout);
    if (table && table->trains) add_to_rows(t, from_position_zero(t, table->gradient), t->inputs.positions, dx, 0);
    tape_give_gradient(t, n->in[0], dx);
}

Var *embed_positions(Tape *t, Var *x) {
    const Weight *table = t->model->positions.weight;
    Var *y = tape_in_place(t, x);
    if (table)
        RUN(t->backend, copy_rows,
            &(CopyRows){.to = y->value,
                        .from = from_position_zero(t, table_of(table)),
                        .from_rows = t->inputs.positions,
                        .count = y->value.rows,
                        .add = true});
    Dropout dropout = tape_dropout(t, DROP_EMBEDDING, 0);
    drop_in_place(t, y->value, dropout);
    tape_record(t, (Node){.backward = positions_backward, .in = {x}, .out = {y}, .dropout = dropout});
    return y;
}
