/* Nothing that a step leaves in a gradient reaches the next step, and recomputing blocks changes no gradient. */
#include "tests/support/dump.h"
#include "tests/support/tap.h"

enum { SEQUENCES = 3 };

static void spoil_stale_gradients(const Dump *dump) {
    for (const Weight *w = dump->model.weights; w < dump->model.weights + dump->model.weight_count; w++) {
        if (!w->trains || !w->bucket->left_stale) continue;
        size_t bytes = tensor_bytes(w->gradient);
        RUN(dump->target->backend, upload, w->gradient.data, memset(host_scratch(bytes, 1), 0xff, bytes), bytes);
    }
}

/* At a rate of 0 the weights stay as they are. */
static const float *gradients_of_step(const Dump *dump, Trainer *trainer) {
    trainer_accumulate(trainer, 0);
    const float *gradients = dump_flatten(dump, true);
    trainer_update(trainer);
    return gradients;
}

static void check(const Target *target, const char *name, DumpUse use) {
    SCRATCH_SCOPE;
    Dump dump;
    Trainer trainer;
    dump_open(&dump, target, name, use);
    Dataset *rows = dump_rows(&dump);
    dump_trainer(&trainer, &dump, (OptimizerSettings){.eps = 1, .loss_scale = 1},
                 (MicroBatch){.tokens = dataset_longest(rows), .sequences = SEQUENCES});
    size_t bytes = dump_count(&dump) * sizeof(float);
    trainer_read(&trainer, (StepSequences){.data = rows, .sequences = (int64_t[]){0, 1, 2}, .count = SEQUENCES},
                 &(Error){0});
    const float *first = gradients_of_step(&dump, &trainer);
    spoil_stale_gradients(&dump);
    tap_ok(trainer.batches.count > 1 && !memcmp(gradients_of_step(&dump, &trainer), first, bytes),
           "%s: a second step of several micro-batches has the first's gradients", dump.name);

    const int32_t zero = 0;
    batch_add(trainer_only_batch(&trainer), &dump.config, &(Chunk){.tokens = &zero, .positions = &zero, .count = 1});
    spoil_stale_gradients(&dump);
    const float *gradients = gradients_of_step(&dump, &trainer);
    int64_t nonzero = 0;
    for (int64_t i = 0; i < dump_count(&dump); i++) nonzero += gradients[i] != 0;
    tap_equal(nonzero, 0, "%s: a step with no target or image, and few experts, has no gradient", dump.name);
    dataset_free(rows);
    trainer_close(&trainer);
    dump_close(&dump);
}

static const float *gradients_with(Dump *dump, int recomputed_blocks) {
    Trainer trainer;
    Dataset *rows = dump_rows(dump);
    dump_trainer(
        &trainer, dump, (OptimizerSettings){.eps = 1, .loss_scale = 1},
        (MicroBatch){.tokens = dataset_longest(rows), .sequences = SEQUENCES, .recomputed_blocks = recomputed_blocks});
    trainer_read(&trainer, (StepSequences){.data = rows, .sequences = (int64_t[]){0, 1, 2}, .count = SEQUENCES},
                 &(Error){0});
    const float *gradients = gradients_of_step(dump, &trainer);
    dataset_free(rows);
    trainer_close(&trainer);
    return gradients;
}

/* Blocks may hand on more than the stream: keys, a part of the per-layer embeddings, or their experts' load. */
static void check_recomputing(const Target *target, const char *name) {
    for (int blocks = 1, all = 1; blocks <= all; blocks++) {
        SCRATCH_SCOPE;
        Dump dump;
        dump_open(&dump, target, name, DUMP_TO_TRAIN);
        all = config_all_layers(&dump.config);
        tap_close(gradients_with(&dump, blocks), dump_flatten_expected(&dump, "grad"), dump_count(&dump), 1e-4,
                  "%s: several micro-batches with %d blocks recomputed give PyTorch's gradients", dump.name, blocks);
        dump_close(&dump);
    }
}

static void check_dump(const Target *target, const char *name) {
    bool stands_for_all = target->type == BF16 && !strcmp(name, "gpt2");
    if (!stands_for_all && too_slow(target)) return;
    check(target, name, DUMP_TO_TRAIN);
    check(target, name, DUMP_WITH_LORA);
    if (!is_gpu(&target->backend->device)) check_recomputing(target, name);
}

static void test(const Target *target) {
    target->backend->deterministic = true;
    for_each_dump(target, check_dump);
    target->backend->deterministic = false;
}

int main(void) {
    for_each_target(test);
    return tap_done();
}
