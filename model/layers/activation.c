#include "model/layers/layers.h"

static void activate_backward(Tape *t, const Node *n) {
    Var *x = n->in[0], *y = n->out[0];
    x->gradient_scale = tape_scale(t);
    ActivationBackward op = {.dx = tape_overwrite(t, x),
                             .dy = tape_take_gradient(y),
                             .x = x->value,
                             .f = t->model->config->activation,
                             .dx_sum = tape_take_bias_gradient(x),
                             .amax = amax_in(x->gradient_scale)};
    if (t->delayed.dw.data) op.y = op.dy; /* recomputed, in dy's place */
    RUN(t->backend, activation_backward, &op);
    if (op.y.data)
        linear_finish_delayed(t, op.y);
    else
        tape_release(t, op.dy);
    tape_give_gradient(t, x, op.dx);
}

static void activate_recompute(Tape *t, const Node *n, Tensor y) {
    RUN(t->backend, activation, y, n->in[0]->value, t->model->config->activation, NULL);
}

Var *activate(Tape *t, Var *x) {
    if (is_deferred(x)) {
        t->fusion.op.activates = true;
        return fusion_launch(t, x);
    }
    Var *y = tape_var(t, tape_tensor(t, compute_type(t), x->value.cols / (t->model->config->gated ? 2 : 1)));
    y->scale = tape_scale(t);
    RUN(t->backend, activation, y->value, x->value, t->model->config->activation, amax_in(y->scale));
    tape_record(
        t, (Node){.backward = activate_backward, .in = {x}, .out = {y}, .saved = {x}, .recompute = activate_recompute});
    return y;
}
