/* Layers that only move numbers. */
#include "model/layers/layers.h"

void gather_rows(Tape *t, Tensor to, Tensor from, const int32_t *rows) {
    RUN(t->backend, copy_rows, &(CopyRows){.to = to, .from = from, .from_rows = rows, .count = to.rows});
}

void scatter_rows(Tape *t, Tensor to, const int32_t *rows, Tensor from) {
    RUN(t->backend, copy_rows, &(CopyRows){.to = to, .from = from, .to_rows = rows, .count = from.rows});
}

/* A copy through a list leaves some rows out, and those must be zero. */
static Tensor copy_target(Tape *t, DType type, int64_t cols, const int32_t *rows) {
    return rows ? tape_zeros(t, type, cols) : tape_tensor(t, type, cols);
}

static void copy_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]), dx = copy_target(t, n->in[0]->value.type, dy.cols, n->rows);
    scatter_rows(t, dx, n->rows, dy);
    tape_release(t, dy);
    tape_give_gradient(t, n->in[0], dx);
}

static Var *copy(Tape *t, Var *x, DType type, const int32_t *rows) {
    Var *y = tape_var(t, copy_target(t, type, x->value.cols, rows));
    gather_rows(t, y->value, x->value, rows);
    tape_record(t, (Node){.backward = copy_backward, .in = {x}, .out = {y}, .rows = rows});
    return y;
}

Var *cast(Tape *t, Var *x, DType type) { return x->value.type == type ? x : copy(t, x, type, NULL); }
Var *select_rows(Tape *t, Var *x, const int32_t *rows) { return copy(t, x, x->value.type, rows); }

/* For the nodes that write in[1] into the columns of in[0] from `first_column` on, or add it there. */
static void columns_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]), dpart = tape_tensor(t, n->in[1]->value.type, n->in[1]->value.cols);
    gather_rows(t, dpart, tensor_cols(dy, n->first_column, dpart.cols), NULL);
    tape_give_gradient(t, n->in[1], dpart);
    tape_give_gradient(t, n->in[0], dy);
}

static Var *into_columns(Tape *t, Var *wide, Var *part, int first, bool adds) {
    Var *y = tape_in_place(t, wide);
    Tensor to = tensor_cols(y->value, first, part->value.cols);
    RUN(t->backend, copy_rows, &(CopyRows){.to = to, .from = part->value, .count = to.rows, .add = adds});
    tape_record(t, (Node){.backward = columns_backward, .in = {wide, part}, .out = {y}, .first_column = first});
    return y;
}

Var *add(Tape *t, Var *x, Var *y) { return into_columns(t, x, y, 0, true); }
Var *set_columns(Tape *t, Var *wide, Var *part, int first) { return into_columns(t, wide, part, first, false); }

static void append_backward(Tape *t, const Node *n) {
    Var *x = n->in[0];
    Tensor dy = tape_take_gradient(n->out[0]), dx = tape_tensor(t, dy.type, x->value.cols);
    gather_rows(t, dx, tensor_cols(dy, 0, dx.cols), NULL);
    tape_give_gradient(t, x, dx);
    tape_add_gradient_columns(t, n->in[1], n->first_column, tensor_cols(dy, dx.cols, dy.cols - dx.cols));
    tape_release(t, dy);
}

Var *append_columns(Tape *t, Var *x, Var *y, int64_t first, int64_t count) {
    Var *both = tape_var(t, tape_tensor(t, x->value.type, x->value.cols + count));
    gather_rows(t, tensor_cols(both->value, 0, x->value.cols), x->value, NULL);
    gather_rows(t, tensor_cols(both->value, x->value.cols, count), tensor_cols(y->value, first, count), NULL);
    tape_record(t, (Node){.backward = append_backward, .in = {x, y}, .out = {both}, .first_column = (int)first});
    return both;
}

/* The batch has already told the embedding to learn nothing from the image tokens. */
static void place_images_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]);
    tape_enter(t, SCOPE_IMAGES);
    Tensor dimages = tape_tensor(t, compute_type(t), dy.cols);
    gather_rows(t, dimages, dy, n->rows);
    tape_give_gradient(t, n->in[1], dimages);
    tape_enter(t, SCOPE_TEXT);
    tape_give_gradient(t, n->in[0], dy);
}

Var *place_images(Tape *t, Var *x, Var *images) {
    const int32_t *rows = t->scopes[SCOPE_IMAGES].inputs.lists[LIST_PLACES];
    Var *y = tape_in_place(t, x);
    scatter_rows(t, y->value, rows, images->value);
    tape_record(t, (Node){.backward = place_images_backward, .in = {x, images}, .out = {y}, .rows = rows});
    return y;
}
