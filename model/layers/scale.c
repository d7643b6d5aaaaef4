/* Layers that multiply whole rows by a factor. */
#include "model/layers/layers.h"

/* ---- A constant ---- */

static void multiply(Tape *t, Tensor y, Tensor x, float factor) {
    RUN(t->backend, copy_rows, &(CopyRows){.to = y, .from = x, .count = x.rows, .scale = factor});
}

static void scaled_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]);
    multiply(t, dy, dy, n->scale);
    tape_give_gradient(t, n->in[0], dy);
}

Var *scaled(Tape *t, Var *x, float factor) {
    if (!factor || factor == 1) return x;
    if (is_deferred(x) && fusion_takes_scale(t->fusion.module)) {
        t->fusion.op.scale = factor;
        return x;
    }
    x = fusion_launch(t, x);
    Var *y = tape_var(t, tape_overwrite(t, x));
    multiply(t, y->value, x->value, factor);
    tape_record(t, (Node){.backward = scaled_backward, .in = {x}, .out = {y}, .scale = factor});
    return y;
}

/* ---- Factors on the device that do not train: a module's one number, or with no module the queries' scales ---- */

static void apply_factors(Tape *t, Tensor y, Tensor x, const Module *module) {
    int64_t cols = module ? x.cols : config_query_width(t->model->config, LAYER_FULL);
    RowFactors f = {.factors = module ? module->weight->parts[0] : t->query_scales};
    if (module) f.factors.stride = 0;
    RUN(t->backend, scale_rows, tensor_cols(y, 0, cols), tensor_cols(x, 0, cols), f);
}

static void factors_backward(Tape *t, const Node *n) {
    Tensor dy = tape_take_gradient(n->out[0]);
    apply_factors(t, dy, dy, n->module);
    tape_give_gradient(t, n->in[0], dy);
}

static Var *record_factors(Tape *t, Var *y, Var *x, const Module *module) {
    apply_factors(t, y->value, x->value, module);
    tape_record(t, (Node){.backward = factors_backward, .in = {x}, .out = {y}, .module = module});
    return y;
}

Var *scale_queries(Tape *t, Var *qkv) { return record_factors(t, tape_in_place(t, qkv), qkv, NULL); }

void residual_scale(Tape *t, Residual *stream, const Module *module) {
    Var *x = residual_total(t, stream);
    stream->sum = record_factors(t, tape_var(t, tape_overwrite(t, x)), x, module);
}

/* ---- A sigmoid gate ---- */

static void sigmoid_gate_backward(Tape *t, const Node *n) {
    Var *x = n->in[0], *gate = n->in[1];
    Tensor dy = tape_take_gradient(n->out[0]), dgate = tape_tensor(t, gate->value.type, 1);
    RUN(t->backend, sigmoid_gate_gradient, dgate, dy, x->value, gate->value);
    RUN(t->backend, scale_rows, dy, dy, (RowFactors){.factors = gate->value, .sigmoid = true});
    tape_give_gradient(t, gate, dgate);
    tape_give_gradient(t, x, dy);
}

Var *sigmoid_gate(Tape *t, Var *x, Var *gate) {
    Var *y = tape_var(t, t->recording ? tape_tensor(t, x->value.type, x->value.cols) : tape_overwrite(t, x));
    RUN(t->backend, scale_rows, y->value, x->value, (RowFactors){.factors = gate->value, .sigmoid = true});
    tape_record(t, (Node){.backward = sigmoid_gate_backward, .in = {x, gate}, .out = {y}, .saved = {x, gate}});
    return y;
}
