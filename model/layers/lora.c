#include "model/layers/lora.h"

#include "model/layers/layers.h"
#include "model/lora.h"

/* Memory for as many rows as x has, which may be fewer than the pass. */
static Tensor rows_like(Tape *t, Tensor x, DType type, int64_t cols) {
    return tensor_rows(tape_tensor(t, type, cols), 0, x.rows);
}

/* Gathers the first of each row of 32-bit words. A plain copy from F32 to F32 keeps every bit, so it moves those too.
 */
static Tensor gather_words(Tape *t, Tensor words, const int32_t *rows, int64_t count) {
    Tensor list = tensor_rows(tape_tensor(t, F32, 1), 0, count);
    gather_rows(t, list, tensor_cols(words, 0, 1), rows);
    return list;
}

/* ---- Dropout. It is counter-based, so the backward draws the same mask again. ---- */

static bool drops(const Tape *t) { return t->mode == TAPE_TRAIN && t->model->lora && t->model->lora->dropout > 0; }

/* to = dropout(from), or +=. A row that a pixel shuffle has made of several has the key of the first. */
static void drop(Tape *t, Tensor to, Tensor from, const Module *pair, bool add) {
    int64_t shuffle = t->scope == SCOPE_IMAGES ? t->model->config->vision->shuffle : 1;
    Tensor all_keys = tensor_at(t->inputs.dropout_keys, F32, to.rows, shuffle * shuffle);
    Tensor keys = shuffle > 1 ? gather_words(t, all_keys, NULL, to.rows) : all_keys;
    Dropout dropout = {(float)t->model->lora->dropout, pair->lora_site, keys.data};
    RUN(t->backend, copy_rows, &(CopyRows){.to = to, .from = from, .count = to.rows, .add = add, .dropout = dropout});
    if (shuffle > 1) tape_release(t, keys);
}

/* x itself, unless drops(t). */
static Tensor dropped(Tape *t, Tensor x, const Module *pair) {
    if (!drops(t)) return x;
    Tensor copy = rows_like(t, x, x.type, x.cols);
    drop(t, copy, x, pair, false);
    return copy;
}

/* ---- Linear layers ---- */

/* h = x A^T, for all pieces at once. It is so narrow that the backward pass recomputes it. */
static Tensor narrow(Tape *t, Tensor x, const Module *pair) {
    Tensor h = rows_like(t, x, compute_type(t), pair->lora_a->rows);
    run_matmul(t, forward_matmul(h, x, pair->lora_a->parts[0], (Tensor){0}), 1, false);
    return h;
}

static Tensor narrow_piece(Tensor h, const Module *pair, int i) {
    return tensor_cols(h, pair->lora_a->pieces[i].first, pair->lora_a->pieces[i].rows);
}

static Tensor output_piece(Tensor y, const Module *pair, int i) {
    return tensor_cols(y, pair->lora_outputs[i], pair->lora_b->pieces[i].rows);
}

static void pair_forward(Tape *t, Tensor y, Tensor x, const Module *pair) {
    const Weight *b = pair->lora_b;
    Tensor kept = dropped(t, x, pair), h = narrow(t, kept, pair);
    for (int i = 0; i < b->piece_count; i++) {
        Tensor y_part = output_piece(y, pair, i), b_part = piece_of(b->parts[0], b, &b->pieces[i]);
        run_matmul(t, forward_matmul(y_part, narrow_piece(h, pair, i), b_part, (Tensor){0}), pair->lora_scale, true);
    }
    tape_release(t, h);
    if (drops(t)) tape_release(t, kept);
}

static void pair_backward(Tape *t, Tensor dx, Tensor dy, Tensor x, const Module *pair) {
    const Weight *a = pair->lora_a, *b = pair->lora_b;
    Tensor kept = dropped(t, x, pair), h = narrow(t, kept, pair);
    for (int i = 0; i < b->piece_count; i++) { /* h becomes dh */
        Tensor part = narrow_piece(h, pair, i), dy_part = output_piece(dy, pair, i);
        if (b->trains)
            run_matmul(t, dw_matmul(piece_of(b->gradient, b, &b->pieces[i]), dy_part, part), pair->lora_scale, true);
        run_matmul(t, dx_matmul(part, dy_part, piece_of(b->parts[0], b, &b->pieces[i])), pair->lora_scale, false);
    }
    if (a->trains) run_matmul(t, dw_matmul(a->gradient, h, kept), 1, true);
    if (dx.data) run_matmul(t, dx_matmul(drops(t) ? kept : dx, h, a->parts[0]), 1, !drops(t));
    if (dx.data && drops(t)) drop(t, dx, kept, pair, true);
    tape_release(t, h);
    if (drops(t)) tape_release(t, kept);
}

void lora_forward(Tape *t, Tensor y, Tensor x, const Module *module) {
    if (t->adapter_off) return;
    for (const Module *pair = module; pair && pair->lora_a; pair = pair->next_pair) pair_forward(t, y, x, pair);
}

void lora_backward(Tape *t, Tensor dx, Tensor dy, Tensor x, const Module *module) {
    for (const Module *pair = module; pair && pair->lora_a; pair = pair->next_pair) pair_backward(t, dx, dy, x, pair);
}

bool lora_fuses(const Module *module) {
    const Weight *b = module->lora_b;
    return !b || (!module->next_pair && b->piece_count <= MAX_LOW_RANK_PIECES);
}

LowRank lora_fused(Tape *t, const FusedLinear *op, const Module *module) {
    const Weight *a = module->lora_a, *b = module->lora_b;
    if (!a || t->adapter_off) return (LowRank){0};
    LowRank share = {.h = tape_tensor(t, op->compute, a->rows), .b = b->parts[0], .scale = module->lora_scale};
    for (int i = 0; i < b->piece_count; i++) {
        share.pieces[i].output = (int32_t)module->lora_outputs[i];
        share.pieces[i].outputs = (int32_t)b->pieces[i].rows;
        share.pieces[i].h_col = (int32_t)a->pieces[i].first;
        share.pieces[i].b_row = (int32_t)b->pieces[i].first;
    }
    RUN(t->backend, fused_linear,
        &(FusedLinear){.compute = op->compute, .out = share.h, .x = op->x, .weight = a->parts[0], .norm = op->norm});
    return share;
}

/* ---- The embedding ---- */

static float embedding_scale(const Tape *t) {
    return t->model->config->embedding_scale ? t->model->config->embedding_scale : 1;
}

/* h = A[token], or zeros where the list has NONE. */
static Tensor narrow_embedding(Tape *t, const Module *pair, const int32_t *tokens) {
    Tensor h = tape_zeros(t, compute_type(t), pair->lora_a->cols);
    gather_rows(t, h, pair->lora_a->parts[0], tokens);
    return h;
}

/* Each token's place among the token rows, or NONE. It is looked up on the device: in decoding only that knows them. */
static Tensor slots_of_tokens(Tape *t, int column) {
    return gather_words(t, tensor_cols(t->model->token_slots, column, 1), t->inputs.tokens, t->inputs.rows);
}

static void add_to_rows(Tape *t, const Weight *table, const int32_t *rows, Tensor from, float scale) {
    RUN(t->backend, copy_rows,
        &(CopyRows){
            .to = table->gradient, .to_rows = rows, .from = from, .count = from.rows, .add = true, .scale = scale});
}

static void embedding_pair_backward(Tape *t, Tensor dy, const Module *pair) {
    float scale = pair->lora_scale * embedding_scale(t);
    const int32_t *read = t->model->vision ? t->inputs.embedding_rows : t->inputs.tokens; /* images replace some */
    Tensor h = narrow_embedding(t, pair, read), rounded = tape_tensor(t, h.type, dy.cols);
    gather_rows(t, rounded, dy, NULL);
    run_matmul(t, dw_matmul(pair->lora_b->gradient, rounded, h), scale, true);
    run_matmul(t, dx_matmul(h, rounded, pair->lora_b->parts[0]), scale, false);
    add_to_rows(t, pair->lora_a, t->inputs.embedding_rows, h, 0);
    tape_release(t, rounded);
    tape_release(t, h);
}

static void embedding_backward(Tape *t, const Node *n) {
    const Module *module = n->module;
    Tensor dy = tape_take_gradient(n->out[0]);
    if (module->lora_a && module->lora_a->trains) embedding_pair_backward(t, dy, module);
    if (module->token_rows && module->token_rows->trains) {
        Tensor slots = slots_of_tokens(t, SLOT_LEARNED);
        add_to_rows(t, module->token_rows, slots.data, dy, t->model->config->embedding_scale);
        tape_release(t, slots);
    }
    tape_give_gradient(t, n->in[0], dy);
}

Var *adapt_embedding(Tape *t, Var *x) {
    const Module *module = &t->model->embedding;
    if (t->adapter_off || (!module->lora_a && !module->token_rows)) return x;
    Var *y = tape_in_place(t, x);
    if (module->lora_a) {
        Tensor h = narrow_embedding(t, module, t->inputs.tokens);
        run_matmul(t, forward_matmul(y->value, h, module->lora_b->parts[0], (Tensor){0}),
                   module->lora_scale * embedding_scale(t), true);
        tape_release(t, h);
    } else {
        Tensor slots = slots_of_tokens(t, SLOT_READ);
        RUN(t->backend, copy_rows,
            &(CopyRows){.to = y->value,
                        .from = module->token_rows->parts[0],
                        .from_rows = slots.data,
                        .count = y->value.rows,
                        .scale = t->model->config->embedding_scale});
        tape_release(t, slots);
    }
    tape_record(t, (Node){.backward = embedding_backward, .in = {x}, .out = {y}, .module = module});
    return y;
}

/* ---- The LM head ---- */

typedef enum { PUT_IN, TAKE_OUT } Move;

/* Moves the columns of the tokens that have rows of their own, a run of consecutive ids at a time. `own` has only
 * those. Taking them out leaves zeros. */
static void move_columns(Tape *t, Tensor logits, Tensor own, Move move) {
    const int32_t *ids = t->model->head.tokens->at;
    for (int64_t first = 0, count; first < own.cols; first += count) {
        for (count = 1; first + count < own.cols && ids[first + count] == ids[first] + count;) count++;
        Tensor in_logits = tensor_cols(logits, ids[first], count), in_own = tensor_cols(own, first, count);
        if (move == TAKE_OUT) gather_rows(t, in_own, in_logits, NULL);
        RUN(t->backend, copy_rows,
            &(CopyRows){.to = in_logits,
                        .from = in_own,
                        .count = own.rows,
                        .add = move == TAKE_OUT,
                        .scale = move == TAKE_OUT ? -1 : 0});
    }
}

/* Less the rows that pad them. */
static Tensor token_rows_in(Tensor padded, const Module *head) {
    return tensor_rows(padded, 0, head->token_rows->rows);
}

/* Until they are given back, the pass's dropout keys are those of the listed rows. */
static const uint32_t *pick_keys(Tape *t, const int32_t *rows, int64_t count) {
    const uint32_t *all = t->inputs.dropout_keys;
    if (drops(t) && t->model->head.lora_a)
        t->inputs.dropout_keys = gather_words(t, tensor_at(all, F32, t->inputs.rows, 1), rows, count).data;
    return all;
}

static void give_back_keys(Tape *t, const uint32_t *all) {
    if (t->inputs.dropout_keys != all) arena_give(t->arena, t->inputs.dropout_keys);
    t->inputs.dropout_keys = all;
}

void adapted_head(Tape *t, Tensor logits, Tensor x, const int32_t *rows) {
    const Module *head = &t->model->head;
    const uint32_t *all_keys = pick_keys(t, rows, x.rows);
    linear_rows(t, logits, x, head);
    give_back_keys(t, all_keys);
    if (t->adapter_off || !head->token_rows) return;
    Tensor own = rows_like(t, x, logits.type, head->token_rows->rows);
    run_matmul(t, forward_matmul(own, x, token_rows_in(head->token_rows->parts[0], head), (Tensor){0}), 1, false);
    move_columns(t, logits, own, PUT_IN);
    tape_release(t, own);
}

void adapted_head_backward(Tape *t, Tensor dx, Tensor dlogits, Tensor x, const int32_t *rows) {
    const Module *head = &t->model->head;
    const Weight *w = head->token_rows;
    Tensor down = w ? rows_like(t, x, dlogits.type, w->rows) : (Tensor){0};
    if (w) move_columns(t, dlogits, down, TAKE_OUT);
    const uint32_t *all_keys = pick_keys(t, rows, x.rows);
    linear_rows_backward(t, dx, dlogits, x, head);
    give_back_keys(t, all_keys);
    if (!w) return;
    run_matmul(t, dx_matmul(dx, down, token_rows_in(w->parts[0], head)), 1, true);
    if (w->trains) run_matmul(t, dw_matmul(token_rows_in(w->gradient, head), down, x), 1, true);
    tape_release(t, down);
}
