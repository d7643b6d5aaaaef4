#include "model/training/trainer.h"

#include "model/training/loss.h"

void trainer_open(Trainer *trainer, Model *model, OptimizerSettings settings) {
    *trainer = (Trainer){.model = model, .objective = objective_cross_entropy()};
    trainer->tape = (Tape){.model = model, .backend = model->backend, .arena = &trainer->activations};
    trainer->prefetch = (ImagePrefetch){.config = model->config, .type = model->options.compute};
    optimizer_open(&trainer->optimizer, model, settings);
}

void trainer_set_objective(Trainer *trainer, Objective *objective) {
    const Model *frozen = objective->frozen;
    trainer->objective = objective;
    trainer->tape.temperature = objective->temperature;
    if (!frozen) return;
    trainer->frozen.tape = (Tape){.model = frozen,
                                  .arena = &trainer->activations,
                                  .adapter_off = frozen == trainer->model,
                                  .temperature = objective->temperature};
    trainer->frozen.prefetch = (ImagePrefetch){.config = frozen->config, .type = frozen->options.compute};
}

void trainer_join(Trainer *trainer, Ranks *ranks) {
    if (ranks_count(ranks) > 1) zero_open(&trainer->zero, trainer->model, ranks);
}

static void expect_images(Trainer *trainer, const Dataset *data) {
    enum { SAMPLES = 1024 };
    const Config *tower = trainer->model->config->vision;
    trainer->most_units =
        MAX(trainer->most_units, tower->canvas.slots ? dataset_most_images(data) : dataset_most_tiles(data));
    for (int64_t i = 0; i < dataset_count(data); i += ceil_div(dataset_count(data), SAMPLES)) {
        trainer->usual.units += prefetch_units(&trainer->prefetch, data, i);
        trainer->usual.tokens += dataset_length(data, i);
    }
}

void trainer_expect(Trainer *trainer, const Dataset *data) {
    trainer->longest = MAX(trainer->longest, dataset_longest(data));
    if (trainer->model->config->vision) expect_images(trainer, data);
    if (trainer->objective->expect) trainer->objective->expect(trainer, data);
}

/* By the longest sequence alone, one long text among short captions would leave room for very few of those. */
Mix trainer_mix(const Trainer *trainer, bool few_images) {
    Mix least = {trainer->most_units, MAX(trainer->longest, 1)}, usual = trainer->usual;
    return !few_images && usual.units * least.tokens > least.units * usual.tokens ? usual : least;
}

static void batches_free(Batches *batches) {
    for (size_t i = 0; i < batches->all.count; i++) batch_free(&batches->all.at[i]);
    free(batches->all.at);
}

void trainer_close(Trainer *trainer) {
    if (trainer->objective && trainer->objective->close) trainer->objective->close(trainer->objective);
    train_sequences_clear(&trainer->made);
    free(trainer->made.at);
    batches_free(&trainer->frozen.batches);
    prefetch_close(&trainer->frozen.prefetch);
    tape_free(&trainer->frozen.tape);
    batches_free(&trainer->batches);
    batches_free(&trainer->ahead);
    batch_free(&trainer->padded);
    free(trainer->shapes.at);
    prefetch_close(&trainer->prefetch);
    tape_free(&trainer->tape);
    arena_destroy(&trainer->activations);
    optimizer_close(&trainer->optimizer);
    zero_close(&trainer->zero);
    *trainer = (Trainer){0};
}

MemoryUse trainer_memory(const Trainer *trainer) {
    const Device *device = &trainer->model->backend->device;
    MemoryUse use = {.weights = model_weight_bytes(trainer->model),
                     .gradients = arena_footprint(&trainer->model->gradient_memory, device),
                     .optimizer = arena_footprint(&trainer->optimizer.memory, device),
                     .activations = arena_footprint(&trainer->activations, device),
                     .workspace = device->workspace_bytes};
    const Model *frozen = trainer->objective->frozen;
    if (frozen && frozen != trainer->model) use.weights += model_weight_bytes(frozen);
    use.total = use.weights + use.gradients + use.optimizer + use.activations + use.workspace;
    return use;
}

bool trainer_reserve(Trainer *trainer, uint64_t seed, Error *err) {
    return arena_reserve(&trainer->activations, trainer->model->backend, "activations", err) &&
           optimizer_reserve(&trainer->optimizer, err) && model_load(trainer->model, seed, err) &&
           (!trainer->objective->frozen || model_load(trainer->objective->frozen, seed, err));
}
