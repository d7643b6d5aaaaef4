#include "model/inference/logits_processors.h"

#include "base/thread_pool.h"
#include "model/inference/model_runner.h"

enum { BIASES_AT_ONCE = 1024 };

/* A scatter-add into one row of logits, seen as a column. */
static void add_to_row(Tape *t, Tensor column, const Biases *biases, int32_t *tokens, float *values) {
    for (size_t first = 0; first < biases->tokens.count; first += BIASES_AT_ONCE) {
        int64_t count = (int64_t)MIN(BIASES_AT_ONCE, biases->tokens.count - first);
        RUN(t->backend, upload, tokens, biases->tokens.at + first, count * sizeof *tokens);
        RUN(t->backend, upload, values, biases->values.at + first, count * sizeof *values);
        RUN(t->backend, copy_rows,
            &(CopyRows){.to = column,
                        .from = tensor_at(values, F32, count, 1),
                        .to_rows = tokens,
                        .count = count,
                        .add = true});
    }
}

void add_biases(Engine *e, Tensor logits) {
    Tape *t = &e->tape;
    int32_t *tokens = arena_take(t->arena, BIASES_AT_ONCE * sizeof *tokens);
    float *values = arena_take(t->arena, BIASES_AT_ONCE * sizeof *values);
    for (int64_t row = 0; row < (int64_t)e->work.pickers.count; row++) {
        const Sequence *s = e->work.pickers.at[row];
        Tensor column = tensor_at(tensor_row(logits, row), F32, logits.cols, 1);
        add_to_row(t, column, &s->sampling->logit_bias, tokens, values);
        add_to_row(t, column, &s->penalties, tokens, values);
    }
    arena_give(t->arena, tokens);
    arena_give(t->arena, values);
}

static void fill_sets(void *job, int64_t begin, int64_t end) {
    Engine *e = job;
    for (int64_t row = begin; row < end; row++) {
        Constraint *constraint = e->work.pickers.at[row]->constraint;
        memcpy(e->work.allowed.at + row * set_words(e), constraint ? constraint_allowed(constraint) : e->known,
               set_words(e) * sizeof(uint32_t));
    }
}

void gather_allowed_sets(Engine *e) {
    StepData *w = &e->work;
    bool any = false;
    for (size_t row = 0; row < w->pickers.count; row++) any |= w->pickers.at[row]->constraint != NULL;
    w->allowed.count = 0;
    if (!any) return;
    RESERVE(&w->allowed, w->pickers.count * set_words(e));
    w->allowed.count = w->pickers.count * set_words(e);
    parallel_for(fill_sets, e, (int64_t)w->pickers.count, 1);
}
