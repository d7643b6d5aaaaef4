#include "model/layers/layers.h"

/* ---- The KV cache ---- */

/* Of [k | v]. */
static int64_t kv_width(const Config *c, int layer) { return 2 * config_key_width(c, config_kind(c, layer)); }

/* Shifted so that a row of a page is this layer's. */
static Tensor cache_of(const Tape *t, int layer) {
    int64_t first = (int64_t)config_cache_place(t->model->config, layer) * TILE;
    return tensor_cols(tensor_rows(t->cache, first, t->cache.rows - first), 0, kv_width(t->model->config, layer));
}

Var *kv_cache_write(Tape *t, Var *qkv, int layer) {
    const int32_t *rows = t->scope == SCOPE_IMAGES ? t->inputs.lists[LIST_PLACES]
                                                   : t->inputs.cache_rows[config_kind(t->model->config, layer)];
    if (is_deferred(qkv)) {
        t->fusion.op.cache = cache_of(t, layer);
        t->fusion.op.cache_rows = rows;
        return fusion_launch(t, qkv);
    }
    Tensor cache = cache_of(t, layer);
    scatter_rows(t, cache, rows, tensor_cols(qkv->value, qkv->value.cols - cache.cols, cache.cols));
    return qkv;
}

/* ---- Shared prompts. A fork's keys are its stem's and then its own, so a pass that may have forks gathers each
 * sequence's keys and values. The copy lasts for one op, and the backward pass gathers it again. ---- */

/* Absent if the layer reads its keys where they are. */
static Tensor gathered_tensor(Tape *t, const Node *n) {
    const Config *c = t->model->config;
    if (!t->capacity.keys || config_kind(c, n->layer) == LAYER_CROSS) return (Tensor){0};
    Tensor kv = arena_tensor(t->arena, compute_type(t), t->capacity.keys, kv_width(c, n->layer));
    return tensor_rows(kv, 0, t->inputs.key_count);
}

static Tensor gather_keys(Tape *t, const Node *n) {
    Tensor kv = gathered_tensor(t, n), qkv = (n->in[1] ? n->in[1] : n->in[0])->value;
    if (kv.data) gather_rows(t, kv, tensor_cols(qkv, qkv.cols - kv.cols, kv.cols), t->inputs.key_rows);
    return kv;
}

/* A stem's row gets the sum over its forks, which only F32 can take. It releases dkv. */
static void add_back_keys(Tape *t, Tensor dqkv, Tensor dkv) {
    Tensor sums = tape_zeros(t, F32, dkv.cols);
    RUN(t->backend, copy_rows,
        &(CopyRows){.to = sums, .from = dkv, .to_rows = t->inputs.key_rows, .count = dkv.rows, .add = true});
    gather_rows(t, tensor_cols(dqkv, dqkv.cols - dkv.cols, dkv.cols), sums, NULL);
    tape_release(t, sums);
    tape_release(t, dkv);
}

/* ---- Attention ---- */

/* The keys and values are the last columns of `kv`, which in self-attention is the tensor that has the queries too. */
static void split_qkv(const Config *c, int layer, Tensor queries, Tensor kv, Tensor *q, Tensor *k, Tensor *v) {
    int64_t keys = config_key_width(c, config_kind(c, layer));
    *q = tensor_cols(queries, 0, config_query_width(c, config_kind(c, layer)));
    *k = tensor_cols(kv, kv.cols - 2 * keys, keys);
    *v = tensor_cols(kv, kv.cols - keys, keys);
}

/* The call that a node stands for: the same in both directions. */
static Attention describe(const Tape *t, const Node *n, Tensor gathered) {
    const Config *c = t->model->config;
    const Var *qkv = n->saved[0], *out = n->saved[1], *lse = n->saved[2], *kv = n->in[1] ? n->in[1] : qkv;
    const Weight *sinks = t->model->blocks[n->layer].sinks.weight;
    Attention op = {.out = out->value,
                    .lse = lse ? lse->value.data : NULL,
                    .head_size = config_heads(c, config_kind(c, n->layer)).size,
                    .scale = config_score_scale(c, n->layer),
                    .cap = c->score_cap,
                    .slopes = t->model->alibi_slopes,
                    .sinks = sinks ? sinks->parts[0].data : NULL,
                    .plan = t->inputs.plans[config_kind(c, n->layer)],
                    .dropout = tape_dropout(t, DROP_ATTENTION, n->layer),
                    .decodes = t->mode == TAPE_DECODE};
    Tensor keys = gathered.data ? gathered : tape_has_cache(t) ? cache_of(t, n->layer) : kv->value;
    split_qkv(c, n->layer, qkv->value, keys, &op.q, &op.k, &op.v);
    return op;
}

static void attention_backward(Tape *t, const Node *n) {
    const Config *c = t->model->config;
    Tensor gathered = gather_keys(t, n);
    Attention op = describe(t, n, gathered);
    Tensor dqkv = tape_tensor(t, compute_type(t), n->in[0]->value.cols), delta = tape_tensor(t, F32, c->heads);
    AttentionGrads grads = {.dout = tape_take_gradient(n->out[0]), .delta = delta.data};
    grads.dsinks = gradient_of(t->model->blocks[n->layer].sinks.weight).data;
    bool borrows = config_borrows_keys(c, n->layer);
    Tensor of_rows = borrows ? tape_tensor(t, compute_type(t), kv_width(c, n->layer)) : dqkv;
    Tensor dkv = gathered.data ? gathered_tensor(t, n) : of_rows;
    if (config_kind(c, n->layer) == LAYER_CROSS) {
        tape_enter(t, SCOPE_IMAGES);
        dkv = tape_tensor(t, compute_type(t), n->in[1]->value.cols);
        tape_enter(t, SCOPE_TEXT);
        tape_give_gradient(t, n->in[1], dkv);
    }
    split_qkv(c, n->layer, dqkv, dkv, &grads.dq, &grads.dk, &grads.dv);
    AttentionRequest request = tape_attention_request(t);
    int64_t scratch = attention_scratch(t->backend, &request, t->capacity.rows, t->capacity.segments);
    if (scratch) grads.scratch = arena_tensor(t->arena, F32, 1, scratch);
    if (attention_can_rotate(&op)) SWAP(Tensor, grads.cos_sin, n->in[0]->cos_sin);
    RUN(t->backend, attention_backward, &grads, &op);
    tape_release(t, gathered);
    if (gathered.data) add_back_keys(t, of_rows, dkv);
    if (borrows) {
        tape_add_gradient_columns(t, n->in[1], n->in[1]->value.cols - of_rows.cols, of_rows);
        tape_release(t, of_rows);
    }
    tape_release(t, grads.scratch);
    tape_release(t, delta);
    tape_release(t, grads.dout);
    tape_give_gradient(t, n->in[0], dqkv);
}

Var *attention(Tape *t, Var *qkv, Var *kv, int layer) {
    const Config *c = t->model->config;
    Var *out = tape_var(t, tape_tensor(t, compute_type(t), config_query_width(c, config_kind(c, layer))));
    Var *lse = t->recording ? tape_var(t, tape_tensor(t, F32, c->heads)) : NULL;
    Node node = {
        .backward = attention_backward, .in = {qkv, kv}, .out = {out}, .saved = {qkv, out, lse, kv}, .layer = layer};
    Tensor gathered = gather_keys(t, &node);
    Attention op = describe(t, &node, gathered);
    RUN(t->backend, attention, &op);
    tape_release(t, gathered);
    tape_record(t, node);
    tape_drop(t, lse);
    return out;
}
