/* With the residual stream x, a block is
 *     x = sum_norm(x + post_norm(mixer(pre_norm(x))))
 *     x = sum_norm(x + post_norm(mlp(pre_norm(x))))
 * where a model has only some of the norms, and most have only the first. With parallel branches, both read the same x.
 * Per-layer embeddings bring a third branch. N tokens, C channels, H query heads and KV key heads of size D, F hidden
 * units. In decoding, neighbouring lines become one kernel: see layers/fusion.h. */
#include "model/forward.h"
#include "model/layers/mlp.h"

#include <math.h>

/* ---- Mixers ---- */

/* Each gives its heads (N, H D). */

static Var *self_attention(Tape *t, Residual *x, const Block *b, int layer) {
    const Config *c = t->model->config;
    LayerKind kind = config_kind(c, layer);
    Var *qkv = norm_linear(t, x, &b->mixer.pre_norm, &b->qkv); /* (N, (H + 2 KV) D) = [q | k | v] */
    if (config_repeats_keys(c, layer)) {
        qkv = fusion_launch(t, qkv);
        qkv = append_columns(t, qkv, tape_hold(qkv), config_query_width(c, kind), config_key_width(c, kind));
    }
    if (c->qk_norms) qkv = qk_norm(t, qkv, layer);
    if (config_rotates(c, layer)) qkv = rope(t, qkv, layer);
    if (config_borrows_keys(c, layer)) return attention(t, fusion_launch(t, qkv), tape_hold(t->lent_keys[kind]), layer);
    if (tape_has_cache(t)) qkv = kv_cache_write(t, qkv, layer);
    if (c->rope[LAYER_FULL].query_growth) qkv = scale_queries(t, qkv);
    if (config_lends_keys(c, layer) && !tape_has_cache(t)) t->lent_keys[kind] = tape_hold(qkv);
    return attention(t, qkv, NULL, layer);
}

/* NULL if they are in the KV cache, where the pass that encodes an image puts them. */
static Var *image_keys_and_values(Tape *t, const Block *b, int layer) {
    if (!t->images) return NULL;
    tape_enter(t, SCOPE_IMAGES);
    Var *kv = linear(t, tape_hold(t->images), &b->cross_kv); /* (image rows, 2 KV D) = [k | v] */
    kv = qk_norm(t, kv, layer);
    if (tape_has_cache(t)) {
        tape_drop(t, kv_cache_write(t, kv, layer));
        kv = NULL;
    }
    tape_enter(t, SCOPE_TEXT);
    return kv;
}

static Var *cross_attention(Tape *t, Residual *x, const Block *b, int layer) {
    Var *q = norm_linear(t, x, &b->mixer.pre_norm, &b->qkv); /* (N, H D) */
    q = fusion_launch(t, qk_norm(t, q, layer));
    return attention(t, q, image_keys_and_values(t, b, layer), layer);
}

/* ---- MLPs ---- */

static Var *dense_mlp(Tape *t, Residual *x, const Block *b) {
    if (mlp_fuses(t, b)) return fused_mlp(t, residual_norm(t, x, &b->mlp.pre_norm), b);
    Var *up = norm_linear(t, x, &b->mlp.pre_norm, &b->mlp_up); /* (N, F), or (N, 2 F) = [gate | up] */
    Var *hidden = activate(t, up);                             /* (N, F) */
    return linear_out(t, hidden, &b->mlp_down);                /* (N, C) */
}

static Var *routed_mlp(Tape *t, Residual *x, const Block *b, int layer) {
    Var *input = residual_norm(t, x, &b->mlp.pre_norm);    /* (N, C) */
    Var *logits = linear(t, tape_hold(input), &b->router); /* (N, E) */
    if (!b->shared_gate.weight) return experts(t, input, logits, layer);
    Var *gate = linear(t, tape_hold(input), &b->shared_gate);                                    /* (N, 1) */
    Var *shared = linear(t, activate(t, linear(t, tape_hold(input), &b->mlp_up)), &b->mlp_down); /* (N, C) */
    shared = sigmoid_gate(t, shared, gate);
    return add(t, shared, experts(t, input, logits, layer));
}

/* The dense MLP, the router and the experts each read the stream through a norm of their own. */
static Var *dense_and_routed_mlps(Tape *t, Residual *x, const Block *b, int layer) {
    Var *shared = branch_norm(t, dense_mlp(t, x, b), &b->shared_post_norm); /* (N, C) */
    Var *logits = fusion_launch(t, scaled(t, norm_linear(t, x, &b->router_norm, &b->router),
                                          1 / sqrtf((float)t->model->config->width))); /* (N, E) */
    Var *routed = experts(t, residual_norm(t, x, &b->experts_norm), logits, layer);    /* (N, C) */
    return add(t, shared, branch_norm(t, routed, &b->experts_post_norm));
}

static Var *mlp(Tape *t, Residual *x, const Block *b, int layer) {
    if (!b->router.weight) return dense_mlp(t, x, b);
    return b->router_norm.weight ? dense_and_routed_mlps(t, x, b, layer) : routed_mlp(t, x, b, layer);
}

/* A gated MLP, with the layer's own embedding of the token in the place of `up`. P is that embedding's width. */
static Var *layer_input_mlp(Tape *t, Residual *x, const Block *b, int layer) {
    int64_t P = t->model->config->layer_input_width;
    Var *gate = linear(t, residual_norm(t, x, &b->layer_input.pre_norm), &b->layer_input_gate);   /* (N, P) */
    Var *hidden = activate(t, append_columns(t, gate, tape_hold(t->layer_inputs), layer * P, P)); /* (N, P) */
    return linear_out(t, hidden, &b->layer_input_out);                                            /* (N, C) */
}

/* ---- The block ---- */

/* x = sum_norm(x + dropout(tanh(gate) * post_norm(scale * y))). The gate is shut in the rows that `open_rows` leaves
 * out. */
static void add_branch(Tape *t, Residual *x, Var *y, const Branch *branch, const int32_t *open_rows, Dropout dropout) {
    y = scaled(t, y, t->model->config->branch_scale);
    if (branch->post_norm.weight && !branch->tanh_gate.weight && is_deferred(y)) {
        residual_add_normed(t, x, y, &branch->post_norm);
        return;
    }
    if (branch->post_norm.weight) y = branch_norm(t, y, &branch->post_norm);
    if (branch->tanh_gate.weight) y = tanh_gate(t, y, &branch->tanh_gate, false, open_rows);
    residual_add(t, x, y, dropout);
    if (branch->sum_norm.weight) residual_renorm(t, x, &branch->sum_norm);
}

static void add_mlp(Tape *t, Residual *x, const Block *b, int layer) {
    add_branch(t, x, mlp(t, x, b, layer), &b->mlp, t->inputs.lists[LIST_SEES_IMAGES],
               tape_dropout(t, DROP_AFTER_MLP, layer));
}

/* Past the last attention, no row reads another. */
static Var *keep_wanted_rows(Tape *t, Residual *x, Var *heads) {
    residual_total(t, x);
    t->inputs.rows = t->wanted_count;
    x->sum = select_rows(t, x->sum, t->wanted_rows);
    if (t->layer_inputs) t->layer_inputs = select_rows(t, t->layer_inputs, t->wanted_rows);
    return select_rows(t, heads, t->wanted_rows);
}

static void block(Tape *t, Residual *x, int layer) {
    const Config *c = t->model->config;
    const Block *b = &t->model->blocks[layer];
    bool crosses = config_kind(c, layer) == LAYER_CROSS;

    Var *heads = crosses ? cross_attention(t, x, b, layer) : self_attention(t, x, b, layer); /* (N, H D) */
    if (t->wanted_rows && t->scope == SCOPE_TEXT && layer == c->layers - 1) heads = keep_wanted_rows(t, x, heads);
    if (c->parallel_branches) add_mlp(t, x, b, layer);
    Var *y = linear_out(t, heads, &b->attention_out); /* (N, C) */
    add_branch(t, x, y, &b->mixer, NULL, tape_dropout(t, DROP_AFTER_ATTENTION, layer));
    if (!c->parallel_branches) add_mlp(t, x, b, layer);

    if (c->layer_input_width) add_branch(t, x, layer_input_mlp(t, x, b, layer), &b->layer_input, NULL, (Dropout){0});
    if (c->stream_scales) residual_scale(t, x, &b->stream_scale);
}

/* ---- Activation checkpointing ---- */

/* The block as a function of one tensor, which it only borrows. */
static Var *whole_block(Tape *t, Var *input, int layer) {
    Residual x = {.sum = tape_hold(input)};
    block(t, &x, layer);
    return residual_total(t, &x);
}

/* Runs the block again, recording, and then its backward. Dropout is counter-based, so it drops the same numbers. */
static void checkpointed_backward(Tape *t, const Node *n) {
    size_t earlier = t->nodes.count;
    Var *y = whole_block(t, n->in[0], n->layer);
    tape_give_gradient(t, y, tape_take_gradient(n->out[0]));
    tape_drop(t, y);
    if (n->out[1]) { /* the keys that it lends have been made again too */
        Var *lent = t->lent_keys[config_kind(t->model->config, n->layer)];
        tape_give_gradient(t, lent, tape_take_gradient(n->out[1]));
        tape_drop(t, lent);
    }
    tape_backward(t, earlier);
}

static void checkpointed_block(Tape *t, Residual *x, int layer) {
    Var *input = residual_total(t, x);
    t->recording = false;
    x->sum = whole_block(t, input, layer);
    t->recording = true;
    const Config *c = t->model->config;
    Var *keys = t->lent_keys[config_kind(c, layer)];
    tape_record(t, (Node){.backward = checkpointed_backward,
                          .in = {input},
                          .out = {x->sum, config_lends_keys(c, layer) ? keys : NULL},
                          .saved = {input, t->images, t->layer_inputs, config_borrows_keys(c, layer) ? keys : NULL},
                          .layer = layer});
}

/* ---- Entry and exit ---- */

static void before_backward(Tape *t, const Node *n) { t->hook.call(t->hook.context, BEFORE_BACKWARD, n->depth); }
static void after_backward(Tape *t, const Node *n) { t->hook.call(t->hook.context, AFTER_BACKWARD, n->depth); }

void block_forward(Tape *t, Residual *x, int layer, int depth) {
    if (t->hook.call) {
        t->hook.call(t->hook.context, BEFORE_FORWARD, depth);
        tape_record(t, (Node){.backward = after_backward, .depth = depth}); /* the tape runs in reverse */
    }
    if (t->recording && depth < t->recomputed_blocks)
        checkpointed_block(t, x, layer);
    else
        block(t, x, layer);
    if (t->hook.call) tape_record(t, (Node){.backward = before_backward, .depth = depth});
}
