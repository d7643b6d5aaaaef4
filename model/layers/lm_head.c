#include "model/layers/fp8.h"
#include "model/layers/layers.h"
#include "model/layers/lora.h"

static Tensor chunk_tensor(Tape *t, DType type, int64_t cols) {
    return arena_tensor(t->arena, type, t->capacity.head_rows, cols);
}

/* It is as wide as the head's padded matrix. */
static Tensor chunk_logits(Tape *t, DType type) { return chunk_tensor(t, type, t->model->head.weight->parts[0].rows); }

static Tensor real_vocabulary(const Tape *t, Tensor logits) { return tensor_cols(logits, 0, t->model->config->vocab); }

/* Divides the logits by the temperature, and on the way back their gradient. */
static void temper(Tape *t, Tensor logits) {
    if (!t->temperature || t->temperature == 1) return;
    RUN(t->backend, copy_rows,
        &(CopyRows){.to = logits, .from = logits, .count = logits.rows, .scale = 1 / t->temperature});
}

static Tensor logits_of_rows(Tape *t, DType type, Var *x, const int32_t *rows, int64_t count) {
    REQUIRE(count <= t->capacity.head_rows);
    Tensor logits = tensor_rows(chunk_logits(t, type), 0, count);
    if (is_deferred(x)) { /* in decoding, which wants every row, in its order */
        REQUIRE(count == t->inputs.rows);
        fusion_launch_into(t, logits);
    } else {
        Tensor picked = tensor_rows(chunk_tensor(t, compute_type(t), x->value.cols), 0, count);
        if (rows) gather_rows(t, picked, x->value, rows);
        adapted_head(t, logits, rows ? picked : tensor_rows(x->value, 0, count), rows);
        tape_release(t, picked);
    }
    if (t->model->config->logit_cap) RUN(t->backend, soft_cap, logits, logits, t->model->config->logit_cap);
    temper(t, logits);
    return real_vocabulary(t, logits);
}

Tensor lm_head_logits(Tape *t, Var *x, const int32_t *rows, int64_t count) {
    return logits_of_rows(t, F32, x, rows, count);
}

/* ---- Losses ---- */

/* Two models with the same tokens may pad their vocabularies differently. */
static void diverge(Tape *t, const HeadLoss *loss, Tensor logits, int64_t first) {
    Tape *other = loss->teacher;
    Tensor teacher =
        logits_of_rows(other, compute_type(other), loss->teacher_x, other->inputs.scored_rows + first, logits.rows);
    int64_t shared = MIN(logits.cols, teacher.cols);
    RUN(t->backend, kl_divergence,
        &(KlDivergence){.losses = loss->losses + first,
                        .logits = tensor_cols(logits, 0, shared),
                        .teacher = tensor_cols(teacher, 0, shared),
                        .reverse = loss->reverse,
                        .gradient_scale = loss->gradient_scale});
    tape_release(other, teacher);
}

/* For the scored rows from `first` on. */
static void score_logits(Tape *t, const HeadLoss *loss, Tensor logits, int64_t first) {
    const int32_t *targets = t->inputs.targets + first;
    if (loss->hits) RUN(t->backend, top_hits, loss->hits + first, logits, targets);
    if (loss->teacher)
        diverge(t, loss, logits, first);
    else
        RUN(t->backend, cross_entropy, loss->losses + first, logits, targets,
            loss->weights ? loss->weights + first : NULL, loss->gradient_scale);
}

/* The scored rows, gathered, and their gradient, which may overwrite earlier chunks. */
typedef struct {
    Tensor x, dx;
    Tensor logits, uncapped; /* of one chunk. They are the same memory unless a soft cap's gradient needs the second */
    Fp8Head fp8;
} Gathered;

static void score_chunks(Tape *t, const HeadLoss *loss, Gathered *all, bool has_logits) {
    float cap = t->model->config->logit_cap;
    for (int64_t first = 0; first < all->x.rows; first += all->logits.rows) {
        int64_t count = MIN(all->logits.rows, all->x.rows - first);
        const int32_t *rows = t->inputs.scored_rows + first;
        Tensor logits = tensor_rows(all->logits, 0, count), uncapped = tensor_rows(all->uncapped, 0, count);
        Tensor x = tensor_rows(all->x, first, count), dx = tensor_rows(all->dx, first, count);
        if (!has_logits) {
            if (all->fp8.weight.scale)
                fp8_head_forward(t, &all->fp8, uncapped, x);
            else
                adapted_head(t, uncapped, x, rows);
            if (cap) RUN(t->backend, soft_cap, logits, uncapped, cap);
            temper(t, logits);
        }
        score_logits(t, loss, real_vocabulary(t, logits), first);
        if (!loss->gradient_scale) continue;
        temper(t, logits);
        if (cap) RUN(t->backend, soft_cap_backward, logits, uncapped, cap);
        if (all->fp8.weight.scale)
            fp8_head_backward(t, &all->fp8, dx, logits, loss->gradient_scale);
        else
            adapted_head_backward(t, dx, logits, x, rows);
    }
}

/* Weights that follow from the losses take a first sweep with no gradient. If that is one chunk, its logits serve the
 * second too. */
static void score_gathered(Tape *t, const HeadLoss *loss, Tensor dx, Tensor x) {
    Gathered all = {.x = x, .dx = dx, .logits = chunk_logits(t, tape_has_cache(t) ? F32 : compute_type(t))};
    bool keeps_both = t->model->config->logit_cap && loss->gradient_scale;
    all.uncapped = keeps_both ? chunk_logits(t, all.logits.type) : all.logits;
    all.fp8 = fp8_head_begin(t);
    REQUIRE(!all.fp8.weight.scale || (!loss->weights && !loss->teacher)); /* those gradients have no bound */
    if (loss->weigh) {
        score_chunks(t, &(HeadLoss){.losses = loss->losses}, &all, false);
        loss->weigh(loss->context);
    }
    score_chunks(t, loss, &all, loss->weigh && x.rows <= all.logits.rows);
    fp8_head_end(t, &all.fp8);
    if (keeps_both) tape_release(t, all.uncapped);
    tape_release(t, all.logits);
}

/* The scored rows are gathered once, and their gradient is scattered once. It lies in the same memory, a chunk earlier.
 */
void lm_head_loss(Tape *t, Var *x, HeadLoss loss) {
    int64_t count = t->inputs.scored_count, shift = loss.gradient_scale ? t->capacity.head_rows : 0;
    Tensor both = arena_tensor(t->arena, compute_type(t), shift + t->capacity.rows, x->value.cols);
    Tensor dpicked = tensor_rows(both, 0, count), picked = tensor_rows(both, shift, count);
    gather_rows(t, picked, x->value, t->inputs.scored_rows);
    score_gathered(t, &loss, dpicked, picked);
    if (loss.gradient_scale) {
        Tensor dx = tape_tensor(t, compute_type(t), x->value.cols);
        if (count < dx.rows) RUN(t->backend, zero, dx.data, tensor_bytes(dx));
        scatter_rows(t, dx, t->inputs.scored_rows, dpicked);
        tape_give_gradient(t, x, dx);
    }
    tape_release(t, both);
}
