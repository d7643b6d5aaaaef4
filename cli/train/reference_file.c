#include "cli/train/reference_file.h"

#include "base/guard.h"
#include "base/progress.h"
#include "base/untrusted.h"
#include "cli/train/validation.h"

static uint64_t key_of_run(const Record *record) {
    uint64_t parts[] = {record->started, record->model_fingerprint, record->data_fingerprint, record->val_fingerprint};
    return random_key_of_words(0, parts, sizeof parts);
}

/* Only rank 0 looks, so that all skip the same examples. */
static void load_scores(TrainRun *run) {
    SCOPED char *path = path_join(run->args->out, REFERENCE_NAME);
    Mapping file = {0};
    Text bytes = {0};
    if (run->output.earlier && untrusted_map(&file, path, &(Error){0})) {
        text_append(&bytes, file.data, file.size);
        file_unmap(&file);
    }
    ranks_all_gather(run->ranks, &bytes);
    if (!reference_read(&run->reference, key_of_run(&run->record), (Bytes){bytes.at, bytes.count}) &&
        run->output.earlier)
        note("%s is missing or damaged, so its scores are worked out again", path);
    free(bytes.at);
}

/* In the steps' own batches, so that a score does not depend on when it was worked out. */
static void score_steps(TrainRun *run) {
    Reference *reference = &run->reference;
    int64_t steps = run->settings.schedule.steps, examples = dataset_examples(run->data);
    int64_t *list = NEW(int64_t, run->trainer.micro_batch.sequences),
            total = MIN(examples, steps * run->settings.batch_size);
    Progress progress = progress_start("example", total);
    for (int64_t step = 0; step < steps && reference->known < examples; step++) {
        StepSequences batch = {.data = run->data, .sequences = list, .count = order_step(&run->order, step, list)};
        if (reference_skips(reference, batch)) continue;
        if (!trainer_score_examples(&run->trainer, batch, &(Evaluation){0}, run->err)) break;
        progress_update(&progress, reference->known, "of the reference's scores");
    }
    progress_finish();
    free(list);
}

bool reference_prepare(TrainRun *run) {
    if (!run->reference.scores) return true;
    if (run->model.zero) zero_publish(run->model.zero);
    load_scores(run);
    double started = now();
    run->reference.records = true;
    score_steps(run);
    if (run->validation && !failed(run->err)) {
        Validation validation = validation_run(&run->trainer, run->validation, run->args, run->err);
        validation_free(&validation);
    }
    run->reference.records = false;
    if (!failed(run->err) && guard_check(run->err) && run->reference.changed)
        note("reference: scored in %.2f s", now() - started);
    return ranks_sync_error(run->ranks, run->err);
}

bool reference_save(TrainRun *run) {
    if (!run->reference.changed) return true;
    Text bytes = {0};
    reference_write(&run->reference, key_of_run(&run->record), &bytes);
    Staging staging = {.folder = run->args->out};
    staging_write(&staging, REFERENCE_NAME, bytes.at, bytes.count, run->err);
    free(bytes.at);
    return staging_finish(&staging, run->err);
}
