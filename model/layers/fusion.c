#include "model/layers/layers.h"
#include "model/layers/lora.h"

/* A fused op has no backward and no dropout, so only generation uses it. */
static bool fuses(const Tape *t, const Module *module) {
    return tape_has_cache(t) && t->inputs.rows && lora_fuses(module) &&
           device_fuses(&t->backend->device, compute_type(t), t->inputs.rows, module->weight->cols);
}

static Var *defer(Tape *t, Var *x, const Module *module, FusedLinear op) {
    op.compute = compute_type(t);
    op.x = x->value;
    op.weight = module->weight->parts[0];
    op.bias = bias_of(module);
    op.activation = t->model->config->activation;
    t->fusion = (Fusion){op, x, module};
    return tape_var(t, (Tensor){0});
}

Var *norm_linear(Tape *t, Residual *stream, const Module *norm, const Module *module) {
    if (!norm->weight || !fuses(t, module)) return linear_out(t, residual_norm(t, stream, norm), module);
    return defer(t, tape_hold(residual_total(t, stream)), module, (FusedLinear){.norm = norm_of(t, norm)});
}

Var *linear_out(Tape *t, Var *x, const Module *module) {
    return fuses(t, module) ? defer(t, x, module, (FusedLinear){0}) : linear(t, x, module);
}

Var *head_norm(Tape *t, Residual *stream) {
    const Model *m = t->model;
    bool only_samples = t->mode == TAPE_DECODE && !t->inputs.scored_count;
    bool takes_scale = !m->config->logit_scale || fusion_takes_scale(&m->head);
    if (!only_samples || !takes_scale || !m->final_norm.weight || m->head.token_rows || !fuses(t, &m->head))
        return residual_final_norm(t, stream, &m->final_norm);
    return defer(t, residual_total(t, stream), &m->head, (FusedLinear){.norm = norm_of(t, &m->final_norm)});
}

void fusion_launch_into(Tape *t, Tensor out) {
    t->fusion.op.out = out;
    t->fusion.op.low_rank = lora_fused(t, &t->fusion.op, t->fusion.module);
    RUN(t->backend, fused_linear, &t->fusion.op);
    tape_release(t, t->fusion.op.low_rank.h);
    tape_drop(t, t->fusion.input);
}

static Var *launch_matmul(Tape *t, Var *y) {
    FusedLinear *op = &t->fusion.op;
    if (!op->norm.weight.data && !op->adds && !op->scale && !op->activates && !op->cos_sin.data &&
        !op->cache.data) { /* a matmul with no neighbour */
        tape_drop(t, y);
        return linear(t, t->fusion.input, t->fusion.module);
    }
    int64_t cols = t->fusion.module->weight->rows / (op->activates && t->model->config->gated ? 2 : 1);
    if (!op->adds) y->value = tape_tensor(t, compute_type(t), cols);
    fusion_launch_into(t, op->adds ? op->out : y->value);
    return y;
}

/* A norm of heads needs the matmul's whole result, so it takes a second launch, and the RoPE and cache write with it.
 */
Var *fusion_launch(Tape *t, Var *y) {
    if (!is_deferred(y)) return y;
    QkNorm heads = t->fusion.heads;
    if (!heads.q_weight.data) return launch_matmul(t, y);
    SWAP(Tensor, heads.cos_sin, t->fusion.op.cos_sin);
    SWAP(Tensor, heads.cache, t->fusion.op.cache);
    heads.cache_rows = t->fusion.op.cache_rows;
    t->fusion.op.rotated = 0;
    Var *result = launch_matmul(t, y);
    heads.x = result->value;
    RUN(t->backend, qk_norm, heads.x, &heads);
    return result;
}
