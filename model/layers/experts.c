/* A mixture of experts (MoE). A token visits K experts and has a row for each visit, so a tensor of visits is taken
 * from the tape K times as wide. */
#include "model/gradients.h"
#include "model/layers/layers.h"

static Tensor as_visits(const Tape *t, Tensor wide) {
    int64_t K = t->model->config->moe.chosen;
    return tensor_at(wide.data, wide.type, wide.rows * K, wide.cols / K);
}

static Tensor wide_tensor(Tape *t, int64_t cols) {
    return tape_tensor(t, compute_type(t), cols * t->model->config->moe.chosen);
}

/* For each token. */
static int64_t probability_count(const Tape *t) {
    const Moe *moe = &t->model->config->moe;
    return moe->shares_over_all || t->expert_load.data ? moe->experts : 0;
}

/* The routing's arrays share one block, which a Var holds so that the tape keeps it for the backward pass. */
static Var *routing_memory(Tape *t) {
    const Moe *moe = &t->model->config->moe;
    int64_t words_a_token = (int64_t)(3 + moe->has_scales) * moe->chosen + probability_count(t) +
                            ceil_div(moe->experts + 1, t->capacity.rows);
    return tape_var(t, tape_tensor(t, F32, words_a_token));
}

/* A block that is recomputed must not add to the load again. */
static Routing routing_in(const Tape *t, const Var *memory, const Block *b) {
    const Moe *moe = &t->model->config->moe;
    int32_t *words = memory->value.data;
    int64_t visits = t->inputs.rows * moe->chosen;
    float *shares = (float *)(words + 2 * visits), *probabilities = shares + (1 + moe->has_scales) * visits;
    return (Routing){.experts = moe->experts,
                     .chosen = moe->chosen,
                     .tokens = words,
                     .visits = words + visits,
                     .shares = shares,
                     .starts = (int32_t *)(probabilities + t->inputs.rows * probability_count(t)),
                     .probabilities = probability_count(t) ? probabilities : NULL,
                     .over_all = moe->shares_over_all,
                     .load = t->balance_scale ? NULL : t->expert_load.data,
                     .scales = moe->has_scales ? b->expert_scales.weight->parts[0].data : NULL,
                     .gains = moe->has_scales ? shares + visits : NULL};
}

/* Each layer has its own, so that the backward pass finds what the forward pass waited for. */
static int32_t *host_starts(Tape *t, int layer) {
    const Config *c = t->model->config;
    size_t each = (size_t)c->moe.experts + 1;
    if (!t->expert_starts) t->expert_starts = NEW(int32_t, c->layers * each);
    return t->expert_starts + layer * each;
}

/* One layer's routing, as its matmuls need it. */
typedef struct {
    Tape *t;
    Routing routing;
    int32_t *starts; /* NULL in decoding */
} Routed;

static Routed routed_by(Tape *t, const Var *memory, int layer) {
    return (Routed){t, routing_in(t, memory, &t->model->blocks[layer]),
                    t->mode == TAPE_DECODE ? NULL : host_starts(t, layer)};
}

static void run(const Routed *r, Matmul op) { RUN(r->t->backend, expert_matmul, &op, &r->routing, r->starts); }

static Tensor by_expert(const Routed *r, Tensor vector) {
    return tensor_at(vector.data, vector.type, r->routing.experts, vector.cols / r->routing.experts);
}

static Tensor visits_tensor(Tape *t, int64_t cols) { return as_visits(t, wide_tensor(t, cols)); }

static Tensor visits_of(const Routed *r, Tensor x) {
    Tensor visits = visits_tensor(r->t, x.cols);
    gather_rows(r->t, visits, x, r->routing.tokens);
    return visits;
}

/* ---- The activation ---- */

static Tensor activated(Tape *t, Tensor up) {
    const Config *c = t->model->config;
    Tensor hidden = visits_tensor(t, up.cols / 2);
    if (c->moe.clamps)
        RUN(t->backend, expert_activation, hidden, up);
    else
        RUN(t->backend, activation, hidden, up, c->activation, NULL);
    return hidden;
}

static void activation_backward(Tape *t, Tensor dup, Tensor dhidden, Tensor up) {
    const Config *c = t->model->config;
    if (c->moe.clamps)
        RUN(t->backend, expert_activation_backward, dup, dhidden, up);
    else
        RUN(t->backend, activation_backward,
            &(ActivationBackward){.dx = dup, .dy = dhidden, .x = up, .f = c->activation});
}

/* ---- LoRA: y += scale * x A^T B^T, with each expert's own pair. The grouped matmul neither scales nor adds. ---- */

static bool is_adapted(const Tape *t, const Module *module) { return module->lora_a && !t->adapter_off; }

static void scale_or_add(Tape *t, Tensor to, Tensor from, float scale) {
    RUN(t->backend, copy_rows,
        &(CopyRows){.to = to, .from = from, .count = to.rows, .scale = scale, .add = to.data != from.data});
}

/* scale * x A^T. It is so narrow that the backward pass recomputes it. */
static Tensor narrow(const Routed *r, Tensor x, const Module *module) {
    Tensor h = visits_tensor(r->t, module->lora_b->cols);
    run(r, forward_matmul(h, x, module->lora_a->parts[0], (Tensor){0}));
    scale_or_add(r->t, h, h, module->lora_scale);
    return h;
}

static void adapter_forward(const Routed *r, Tensor y, Tensor x, const Module *module) {
    Tensor h = narrow(r, x, module), change = visits_tensor(r->t, y.cols);
    run(r, forward_matmul(change, h, module->lora_b->parts[0], (Tensor){0}));
    scale_or_add(r->t, y, change, 0);
    tape_release(r->t, change);
    tape_release(r->t, h);
}

/* Gives the adapter's part of dx. */
static Tensor adapter_backward(const Routed *r, Tensor dy, Tensor x, const Module *module) {
    const Weight *a = module->lora_a, *b = module->lora_b;
    Tensor h = narrow(r, x, module), dx = visits_tensor(r->t, x.cols);
    if (b->trains) run(r, dw_matmul(b->gradient, dy, h));
    run(r, dx_matmul(h, dy, b->parts[0])); /* h becomes dh */
    scale_or_add(r->t, h, h, module->lora_scale);
    if (a->trains) run(r, dw_matmul(a->gradient, h, x));
    run(r, dx_matmul(dx, h, a->parts[0]));
    tape_release(r->t, h);
    return dx;
}

/* ---- Backward ---- */

static bool needs_input(const Module *module) { return module->weight->trains || module->lora_a; }

/* `input` is absent unless the module needs it. Takes over dy and it, and gives the input's gradient. */
static Tensor matmul_backward(const Routed *r, Tensor dy, Tensor input, const Module *module) {
    Tape *t = r->t;
    const Weight *w = module->weight;
    if (w->trains) run(r, dw_matmul(gradient_to_add_to(t, w), dy, input));
    if (gradient_of(module->bias).data)
        RUN(t->backend, expert_sum_rows, by_expert(r, module->bias->gradient), dy, &r->routing);
    Tensor of_adapter = module->lora_a ? adapter_backward(r, dy, input, module) : (Tensor){0};
    Tensor dx = input.data ? input : visits_tensor(t, w->cols);
    run(r, dx_matmul(dx, dy, w->parts[0]));
    if (of_adapter.data) scale_or_add(t, dx, of_adapter, 0);
    tape_release(t, of_adapter);
    tape_release(t, dy);
    return dx;
}

/* Gives the router's logits and the experts' scales their gradients, and returns that of the experts' outputs. */
static Tensor mixture_backward(const Routed *r, const Node *n, Tensor dy) {
    Tape *t = r->t;
    Var *down = n->saved[2];
    Tensor scales_gradient = gradient_of(t->model->blocks[n->layer].expert_scales.weight);
    CombineBackward op = {.dlogits = tape_tensor(t, compute_type(t), r->routing.experts),
                          .dy = dy,
                          .x = as_visits(t, down->value),
                          .routing = r->routing,
                          .slope_scale = t->balance_scale};
    op.dx = as_visits(t, tape_overwrite(t, down));
    if (scales_gradient.data) op.dscales = tape_tensor(t, compute_type(t), r->routing.experts);
    if (t->balance_scale) op.slopes = tensor_cols(t->expert_load, 0, r->routing.experts);
    RUN(t->backend, combine_backward, &op);
    if (scales_gradient.data) RUN(t->backend, sum_rows, scales_gradient, op.dscales);
    tape_release(t, op.dscales);
    tape_give_gradient(t, n->in[1], op.dlogits);
    return op.dx;
}

static void experts_backward(Tape *t, const Node *n) {
    const Block *b = &t->model->blocks[n->layer];
    Var *x = n->in[0], *up = n->saved[1];
    Routed r = routed_by(t, n->saved[0], n->layer);
    Tensor dy = tape_take_gradient(n->out[0]), up_visits = as_visits(t, up->value);
    Tensor ddown = mixture_backward(&r, n, dy);

    Tensor hidden = needs_input(&b->experts_down) ? activated(t, up_visits) : (Tensor){0};
    Tensor dhidden = matmul_backward(&r, ddown, hidden, &b->experts_down);
    Tensor dup = as_visits(t, tape_overwrite(t, up));
    activation_backward(t, dup, dhidden, up_visits);
    tape_release(t, dhidden);

    Tensor visits = needs_input(&b->experts_up) ? visits_of(&r, x->value) : (Tensor){0};
    Tensor dvisits = matmul_backward(&r, dup, visits, &b->experts_up);
    RUN(t->backend, combine, dy, dvisits, &r.routing, false);
    tape_release(t, dvisits);
    tape_give_gradient(t, x, dy);
}

/* ---- Forward ---- */

/* Takes over the input. */
static Var *multiply(const Routed *r, Tensor input, const Module *module) {
    Tape *t = r->t;
    const Weight *w = module->weight;
    Var *y = tape_var(t, wide_tensor(t, w->rows / r->routing.experts));
    run(r, forward_matmul(as_visits(t, y->value), input, w->parts[0], by_expert(r, bias_of(module))));
    if (is_adapted(t, module)) adapter_forward(r, as_visits(t, y->value), input, module);
    tape_release(t, input);
    return y;
}

Var *experts(Tape *t, Var *x, Var *logits, int layer) {
    const Block *b = &t->model->blocks[layer];
    Var *memory = routing_memory(t);
    Routed r = routed_by(t, memory, layer);
    RUN(t->backend, route, &r.routing, logits->value);
    if (r.starts) memset(r.starts, 0, (r.routing.experts + 1) * sizeof *r.starts);
    Var *up = multiply(&r, visits_of(&r, x->value), &b->experts_up);
    Var *down = multiply(&r, activated(t, as_visits(t, up->value)), &b->experts_down);
    Var *y = tape_var(t, tape_tensor(t, compute_type(t), x->value.cols));
    RUN(t->backend, combine, y->value, as_visits(t, down->value), &r.routing, true);
    tape_record(t, (Node){.backward = experts_backward,
                          .in = {x, logits},
                          .out = {y},
                          .saved = {memory, up, down, needs_input(&b->experts_up) ? x : NULL},
                          .layer = layer});
    tape_drop(t, memory);
    tape_drop(t, up);
    tape_drop(t, down);
    return y;
}
