#include "model/probe.h"

#include "model/forward.h"

#include <math.h>

enum { TEXTS = 4, LENGTH = 2, ROWS = TEXTS * LENGTH };

static void score(Tape *t, const Batch *batch, float *losses) {
    tape_begin(t, batch, TAPE_EVALUATE);
    Var *hidden = decoder_forward(t);
    Tensor on_device = tape_tensor(t, F32, 1);
    lm_head_loss(t, hidden, (HeadLoss){.losses = on_device.data});
    RUN(t->backend, download, losses, on_device.data, tensor_bytes(on_device));
    tape_release(t, on_device);
    tape_drop(t, hidden);
    tape_end(t);
}

bool model_probe(const Model *model, bool *finite, Error *err) {
    const Config *c = model->config;
    Batch batch = {0};
    for (int32_t i = 0; i < TEXTS; i++) {
        int32_t tokens[LENGTH] = {c->vocab / TEXTS * i, c->vocab / 2}, positions[LENGTH] = {0, c->context > 1};
        batch_add(&batch, c, &(Chunk){.tokens = tokens, .positions = positions, .targets = tokens, .count = LENGTH});
    }
    Arena arena = {0};
    Backend counter = backend_counting(model->backend);
    Tape tape = {.model = model,
                 .backend = &counter,
                 .arena = &arena,
                 .capacity = {.rows = ROWS, .segments = TEXTS, .head_rows = ROWS}};
    float losses[ROWS] = {0};
    score(&tape, &batch, losses);
    tape.backend = model->backend;
    if (arena_reserve(&arena, model->backend, "activations", err)) score(&tape, &batch, losses);
    *finite = true;
    for (int i = 0; i < ROWS; i++) *finite &= isfinite(losses[i]) != 0;
    tape_free(&tape);
    arena_destroy(&arena);
    batch_free(&batch);
    return !failed(err);
}
