#include "model/layers/layers.h"

Norm norm_of(const Tape *t, const Module *module) {
    const Config *c = t->model->config;
    Tensor weight = module->weight->parts[0], bias = bias_of(module);
    return (Norm){.weight = weight, .bias = bias, .kind = c->norm, .eps = c->norm_eps, .offset = c->norm_offset};
}

static void add_norm_backward(Tape *t, const Node *n) {
    int64_t width = t->model->config->width;
    Var *x = n->in[0], *branch = n->in[1], *y = n->out[0], *sum = n->out[1];
    AddNormBackward op = {.dsum = tape_take_gradient(sum),
                          .dy = tape_take_gradient(y),
                          .dropout = n->dropout,
                          .dbranch_sum = tape_take_bias_gradient(branch)};
    op.add = op.dsum.data != NULL;
    if (!op.add) op.dsum = tape_tensor(t, F32, width);
    if (branch) op.dbranch = y ? op.dy : tape_tensor(t, compute_type(t), width);
    if (y) {
        op.sum = sum->value;
        op.norm = norm_of(t, n->module);
        op.dweight = gradient_of(n->module->weight);
        op.dbias = gradient_of(n->module->bias);
        if (t->delayed.dw.data) op.y = tape_tensor(t, compute_type(t), width);
        if (branch) branch->gradient_scale = tape_scale(t);
        if (branch) op.amax = amax_in(branch->gradient_scale);
    }
    RUN(t->backend, add_norm_backward, &op);
    if (op.y.data) linear_finish_delayed(t, op.y);
    tape_give_gradient(t, x, op.dsum);
    if (branch) tape_give_gradient(t, branch, op.dbranch);
    if (!branch) tape_release(t, op.dy);
}

static void norm_recompute(Tape *t, const Node *n, Tensor y) {
    RUN(t->backend, add_norm, &(AddNorm){.y = y, .x = n->out[1]->value, .norm = norm_of(t, n->module)});
}

/* Writing y again is a ninth of the backward op's bytes, so a GPU does that only when memory is short. */
static bool keeps_output(const Tape *t) { return is_gpu(&t->backend->device) && !t->recomputed_blocks; }

/* Adds the last branch, if any, and normalises if there is a norm. A y that is to be the stream is F32, and is kept. */
static Var *add_norm(Tape *t, Residual *stream, const Module *norm, bool is_stream) {
    Var *x = stream->sum, *branch = stream->branch;
    Var *sum = branch ? tape_var(t, tape_overwrite(t, x)) : tape_hold(x);
    Var *y = norm ? tape_var(t, tape_tensor(t, is_stream ? F32 : compute_type(t), x->value.cols)) : NULL;
    AddNorm op = norm ? (AddNorm){.y = y->value, .x = x->value, .norm = norm_of(t, norm)} : (AddNorm){.x = x->value};
    if (branch) {
        op.sum = sum->value;
        op.branch = branch->value;
        op.dropout = stream->dropout;
    }
    if (norm && !is_stream) {
        y->scale = tape_scale(t);
        op.amax = amax_in(y->scale);
    }
    RUN(t->backend, add_norm, &op);
    Node node = {
        .backward = add_norm_backward, .in = {x, branch}, .out = {y, sum}, .module = norm, .dropout = stream->dropout};
    if (norm) node.saved[0] = sum;
    if (norm && !is_stream && !keeps_output(t)) node.recompute = norm_recompute;
    tape_record(t, node);
    *stream = (Residual){.sum = sum};
    return y;
}

void residual_add(Tape *t, Residual *stream, Var *branch, Dropout dropout) {
    residual_total(t, stream); /* parallel branches have no norm between them */
    if (is_deferred(branch)) {
        t->fusion.op.adds = true;
        t->fusion.op.out = stream->sum->value;
        tape_drop(t, fusion_launch(t, branch));
        return;
    }
    stream->branch = branch;
    stream->dropout = dropout;
}

void residual_add_normed(Tape *t, Residual *stream, Var *branch, const Module *norm) {
    Tensor sum = residual_total(t, stream)->value, wide = tape_tensor(t, F32, sum.cols);
    fusion_launch_into(t, wide);
    RUN(t->backend, add_norm, &(AddNorm){.y = sum, .x = wide, .norm = norm_of(t, norm), .adds = true});
    tape_release(t, wide);
    tape_drop(t, branch);
}

Var *residual_total(Tape *t, Residual *stream) {
    if (stream->branch) add_norm(t, stream, NULL, false);
    return stream->sum;
}

Var *residual_norm(Tape *t, Residual *stream, const Module *norm) {
    return norm->weight ? add_norm(t, stream, norm, false)
                        : cast(t, tape_hold(residual_total(t, stream)), compute_type(t));
}

Var *residual_final_norm(Tape *t, Residual *stream, const Module *norm) {
    Var *y = residual_norm(t, stream, norm);
    tape_drop(t, stream->sum);
    return y;
}

/* The op reads F32, so x is a stream with no branches. */
Var *branch_norm(Tape *t, Var *x, const Module *module) {
    return residual_final_norm(t, &(Residual){.sum = cast(t, fusion_launch(t, x), F32)}, module);
}

void residual_renorm(Tape *t, Residual *stream, const Module *norm) {
    residual_total(t, stream);
    Var *y = add_norm(t, stream, norm, true);
    tape_drop(t, stream->sum);
    stream->sum = y;
}
