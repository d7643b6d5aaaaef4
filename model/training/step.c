/* The training step, and validation. */
#include "model/training/trainer.h"

#include "base/guard.h"
#include "model/forward.h"
#include "model/gradients.h"
#include "model/training/padding.h"

#include <math.h>

/* NULL on a lone rank, and in the dry run, which must not communicate. */
static Zero *active_zero(const Trainer *trainer) { return trainer->tape.backend->ops ? trainer->model->zero : NULL; }

/* False if a file has changed on any rank, so that the tokens may be anything. */
static bool count_step(Trainer *trainer) {
    bool changed = trainer->tape.backend->ops && !guard_check(&(Error){0});
    double counts[4] = {[3] = changed};
    for (int32_t i = 0; i < trainer->batches.count; i++) {
        const Batch *batch = &trainer->batches.all.at[i];
        counts[0] += (double)batch->tokens.count;
        counts[1] += (double)batch->targets.count;
        counts[2] += (double)batch->pairs;
    }
    if (active_zero(trainer)) ranks_sum(trainer->zero.ranks, counts, COUNT(counts));
    trainer->tokens = (int64_t)counts[0];
    trainer->targets = (int64_t)counts[1];
    trainer->attention_pairs = (int64_t)counts[2];
    return !counts[3];
}

/* All ranks fail if a file has changed on one. */
static bool check_files(Trainer *trainer, Error *err) {
    guard_check(err);
    trainer->met_bad_input = !ranks_sync_error(trainer->zero.ranks, err);
    return !trainer->met_bad_input;
}

/* The CPU reads frozen weights in their files. If those have changed, a NaN norm makes every rank skip the update. */
static void void_step_if_files_changed(Trainer *trainer) {
    Backend *backend = trainer->tape.backend;
    if (backend->device.host_memory && !guard_check(&(Error){0}))
        RUN(backend, upload, &trainer->optimizer.step->gradient_squares, &(double){NAN}, sizeof(double));
}

/* Puts a micro-batch on the tape, and gives the key of its CUDA graph: all that its ops' arguments depend on, which is
 * the counts and addresses of its lists. A capture costs more than a pass takes to launch, so only a shape that recurs
 * from step to step gets one, or one that has been padded so that it will. A graph cannot hold collectives, uploads of
 * pixels, or MoE layers' waits. */
static uint64_t begin_micro_batch(Trainer *trainer, int32_t i, TapeMode mode) {
    Tape *t = &trainer->tape;
    trainer->batch_at_hand = i;
    trainer->zero.last_pass = i == trainer->batches.count - 1;
    t->scale_guesses = trainer->optimizer.scale_guesses;
    t->hook = zero_block_hook(active_zero(trainer));
    const Batch *batch = &trainer->batches.all.at[i];
    bool fits_graph =
        trainer->objective->is_plain && !t->hook.call && !t->model->vision && !t->model->config->moe.experts;
    bool padded =
        fits_graph && mode == TAPE_TRAIN && backend_has_graphs(t->backend) && pad_for_graph(&trainer->padded, batch, t);
    tape_begin(t, padded ? &trainer->padded : batch, mode);
    bool overwrites = mode == TAPE_TRAIN && i == 0; /* stale gradients */
    Inputs inputs = t->inputs;
    inputs.batch = NULL;
    if ((size_t)i == trainer->shapes.count) PUSH(&trainer->shapes, 0);
    uint64_t earlier = trainer->shapes.at[i], key = random_key_of_words(2 * mode + overwrites, &inputs, sizeof inputs);
    trainer->shapes.at[i] = key;
    return fits_graph && (padded || key == earlier) ? key : NO_GRAPH;
}

Var *trainer_frozen_forward(Trainer *trainer) {
    Tape *t = &trainer->frozen.tape;
    t->backend = trainer->tape.backend;
    t->capacity = trainer->tape.capacity;
    tape_begin(t, &trainer->frozen.batches.all.at[trainer->batch_at_hand], TAPE_EVALUATE);
    return decoder_forward(t);
}

static bool read_examples(Trainer *trainer, StepSequences examples, TapeMode mode, Error *err) {
    train_sequences_clear(&trainer->made);
    trainer->terms = 0;
    return trainer->objective->read(trainer, examples, mode, err);
}

bool trainer_read(Trainer *trainer, StepSequences step, Error *err) {
    return read_examples(trainer, step, TAPE_TRAIN, err);
}

static int64_t step_terms(const Trainer *trainer) { return trainer->terms ? trainer->terms : trainer->targets; }

/* All but what the device has summed. */
static Evaluation tally(Trainer *trainer, TapeMode mode) {
    Evaluation scores = {.targets = trainer->targets, .terms = step_terms(trainer)};
    if (trainer->objective->tally && trainer->tape.backend->ops) trainer->objective->tally(trainer, mode, &scores);
    return scores;
}

/* A GPU's ops are only queued, and the host first waits in the last line, so all its own work overlaps with theirs. */
StepOutcome trainer_step(Trainer *trainer, TrainStep step, Error *err) {
    Tape *t = &trainer->tape;
    Optimizer *optimizer = &trainer->optimizer;

    /* Make the sequences, pack them into micro-batches, and start to decode the next step's images. */
    if (step.now.count && !trainer_read(trainer, step.now, err)) return (StepOutcome){0};
    trainer_prefetch_images(trainer, step.next);

    /* Gradient accumulation. The loss is a mean over the terms of all micro-batches and ranks. */
    if (step.part != STEP_UPDATE) {
        if (!count_step(trainer) && !check_files(trainer, err)) return (StepOutcome){0};
        optimizer_begin_step(optimizer, t->backend, step.rate, step_terms(trainer));
        for (int32_t i = 0; i < trainer->batches.count; i++) {
            uint64_t graph = begin_micro_batch(trainer, i, TAPE_TRAIN);
            if (!graph_replay(t->backend, graph)) {
                if (i == 0) gradients_mark_stale(t);
                trainer->objective->loss(trainer); /* with the forward pass */
                tape_backward(t, 0); /* the last one starts to reduce each block's gradients as it completes them */
                gradients_end_pass(t);
                graph_end(t->backend, graph);
            }
            tape_end(t);
        }
    }
    if (step.part == STEP_GRADIENTS) return (StepOutcome){0};
    void_step_if_files_changed(trainer);
    trainer_pack_ahead(trainer, step.next);

    /* Reduce, clip and update. With several ranks, each owns a shard of the optimizer (ZeRO). */
    Zero *zero = active_zero(trainer);
    uint64_t graph = zero ? NO_GRAPH : (uintptr_t)optimizer->step;
    if (!graph_replay(t->backend, graph)) {
        if (zero) zero_finish_gradients(zero); /* reduce-scatter */
        optimizer_measure_gradients(optimizer, t->backend);
        if (zero) zero_all_reduce(zero, &optimizer->step->loss_sum, 2); /* and gradient_squares, after it */
        optimizer_clip_and_update(optimizer, t->backend, &trainer->activations);
        if (zero) zero_publish(zero); /* all-gather */
        graph_end(t->backend, graph);
    }
    StepOutcome outcome = optimizer_end_step(optimizer, t->backend);
    trainer->scores = tally(trainer, TAPE_TRAIN);
    trainer->scores.loss_sum += outcome.loss_sum;
    if (isnan(outcome.gradient_norm) && t->backend->device.host_memory) check_files(trainer, err);
    return outcome;
}

void trainer_score(Trainer *trainer) {
    Tape *t = &trainer->tape;
    if (!count_step(trainer)) return;
    for (int32_t i = 0; i < trainer->batches.count; i++) {
        uint64_t graph = begin_micro_batch(trainer, i, TAPE_EVALUATE);
        if (!graph_replay(t->backend, graph)) {
            trainer->objective->loss(trainer);
            graph_end(t->backend, graph);
        }
        tape_end(t);
    }
}

bool trainer_score_examples(Trainer *trainer, StepSequences examples, Evaluation *scores, Error *err) {
    if (!read_examples(trainer, examples, TAPE_EVALUATE, err)) return false;
    trainer_score(trainer);
    evaluation_add(scores, tally(trainer, TAPE_EVALUATE));
    return true;
}

Evaluation trainer_evaluate(Trainer *trainer, const Dataset *data, int64_t begin, int64_t end, int64_t max_tokens,
                            Error *err) {
    Backend *backend = trainer->model->backend;
    StepState state = {0};
    Evaluation scores = {0};
    int64_t size = dataset_example_size(data), most = trainer->micro_batch.sequences / size;
    int64_t *examples = NEW(int64_t, most), tokens = 0;
    RUN(backend, zero, trainer->optimizer.step, sizeof state);
    for (int64_t next = begin; next < end && tokens < max_tokens;) {
        StepSequences step = {.data = data, .sequences = examples};
        while (step.count < most && next < end && tokens < max_tokens) {
            examples[step.count++] = next / size;
            for (int64_t i = 0; i < size; i++) tokens += dataset_length(data, next++);
        }
        if (!trainer_score_examples(trainer, step, &scores, err)) break;
    }
    free(examples);
    RUN(backend, download, &state, trainer->optimizer.step, sizeof state);
    double sums[] = {state.loss_sum, state.hit_sum};
    ranks_sum(trainer->zero.ranks, sums, COUNT(sums));
    if (!failed(err)) check_files(trainer, err);
    evaluation_add(&scores, (Evaluation){.loss_sum = sums[0], .hits = sums[1]});
    return scores;
}
