/* The training loop: each step, and what is due after it. Rank 0 runs it, and tells the others what to do. */
#include "cli/train/run.h"

#include "base/guard.h"
#include "base/interrupt.h"
#include "base/progress.h"
#include "cli/train/disk.h"
#include "cli/train/reference_file.h"
#include "cli/train/validation.h"

#include <inttypes.h>
#include <signal.h>

static const double CHECKPOINT_INTERVAL_S = 15 * 60, CHART_INTERVAL_S = 5;

static int64_t last_step(const TrainRun *run) { return run->settings.schedule.steps; }
static bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

static bool stop_for(TrainRun *run, int64_t step, const char *quantity) {
    return fail(run->err, NULL, 0,
                "step %" PRId64 ": the %s is not finite, so the run stops without saving it; try a lower --lr%s", step,
                quantity, overflow_hint(run->model.options));
}

static void ask_others(TrainRun *run, RankCommand request) { ranks_broadcast(run->ranks, &request, sizeof request); }

/* A signal to any rank stops the job, and rank 0 is the one that stops it. */
static void pass_on_signal(TrainRun *run) {
    double signalled = interrupt_pending();
    ranks_sum(run->ranks, &signalled, 1);
    if (signalled && !interrupt_pending() && !ranks_rank(run->ranks)) raise(SIGTERM);
}

/* Steps count from 1. There is none past the last. */
static StepSequences data_of_step(TrainRun *run, int64_t step, int64_t *sequences) {
    return (StepSequences){.data = run->data,
                           .sequences = sequences,
                           .count = step <= last_step(run) ? order_step(&run->order, step - 1, sequences) : 0,
                           .key = random_key(random_key(run->setup->args->seed, RANDOM_DROPOUT), step)};
}

/* Gives the step's line of metrics.jsonl, or NULL if the step has failed. */
static json_object *take_step(TrainRun *run, int64_t number) {
    Trainer *trainer = &run->trainer;
    double started = now(), rate = schedule_rate(&run->settings.schedule, number - 1);
    float loss_scale = trainer->optimizer.loss_scale;
    int64_t *sequences = NEW(int64_t, 2 * trainer->micro_batch.sequences);
    TrainStep step = {.now = data_of_step(run, number, sequences), .rate = (float)rate};
    step.next = data_of_step(run, number + 1, sequences + step.now.count);
    StepOutcome outcome = trainer_step(trainer, step, run->err);
    free(sequences);
    if (failed(run->err)) return NULL;
    pass_on_signal(run);

    double seconds = now() - started, loss = evaluation_loss(trainer->scores);
    if (!isfinite(loss)) stop_for(run, number, "loss");
    if (!isfinite(outcome.gradient_norm) && !outcome.skipped) stop_for(run, number, "gradient norm");
    if (failed(run->err) ||
        !sample_log_add(&run->output.samples, number, run->sampler.samples.at, run->sampler.samples.count, run->err))
        return NULL;
    if (outcome.skipped)
        note("step %" PRId64 ": skipped, as the gradients overflowed at a loss scale of %g", number, loss_scale);

    json_object *line = json_object_new_object();
    json_put_integer(line, "step", number);
    json_put_float(line, "loss", loss);
    trainer->objective->report(trainer, TAPE_TRAIN, trainer->scores, line);
    json_put_float(line, "grad_norm", outcome.gradient_norm);
    json_put_float(line, "lr", rate);
    json_put_integer(line, "tokens", trainer->tokens);
    json_put_integer(line, "targets", trainer->targets);
    json_put_integer(line, "attention_pairs", trainer->attention_pairs);
    json_put_float(line, "step_ms", 1e3 * seconds);
    json_put_float(line, "tokens_per_s", (double)trainer->tokens / seconds);
    json_put_integer(line, "peak_bytes", (int64_t)(trainer_memory(trainer).total + preview_bytes(&run->preview)));
    if (run->model.options.compute == F16) json_put_float(line, "loss_scale", loss_scale);
    if (outcome.skipped) json_put_flag(line, "skipped", true);
    return line;
}

/* Adds the scores of the weights as they are now to a line of metrics. */
static bool validate(TrainRun *run, json_object *metrics) {
    int64_t step = run->train_state.step;
    ask_others(run, (RankCommand){ASK_VALIDATION});
    Validation validation = validation_run(&run->trainer, run->validation, run->args, run->err);
    bool is_finite = isfinite((float)evaluation_loss(validation.all));
    if (!is_finite && step) stop_for(run, step, "validation loss");
    if (!is_finite && !step)
        fail(run->err, NULL, 0, "the validation loss is not finite before any step%s",
             overflow_hint(run->model.options));
    if (!failed(run->err)) {
        validation_put(metrics, step ? "" : INITIAL_PREFIX, &validation);
        validation_note(&validation, step);
    }
    validation_free(&validation);
    return !failed(run->err);
}

static bool validate_if_due(TrainRun *run, json_object *metrics) {
    int64_t step = run->train_state.step;
    bool due = step == last_step(run) || is_due(step, run->settings.eval_every);
    return !run->validation || !due || validate(run, metrics);
}

static bool save_if_best(TrainRun *run) {
    if (!keeps_best(run->args)) return true;
    int64_t step = run->train_state.step;
    double loss = history_at(&run->output.metrics.history, CURVE_VAL_LOSS, step);
    if (isnan(loss) || loss >= run->output.saved.val_loss) return true;
    return output_save(&run->output, &run->record, &run->export, step, loss, run->err);
}

static bool is_out_of_patience(const TrainRun *run) {
    int64_t every = run->settings.eval_every, patience = run->args->patience;
    if (patience == UNSET || isinf(run->output.saved.val_loss)) return false;
    return run->train_state.step / every - run->output.saved.step / every >= patience;
}

static bool is_finished(const TrainRun *run) {
    return run->train_state.step == last_step(run) || is_out_of_patience(run);
}

static double metric(json_object *line, const char *key) {
    return json_object_get_double(json_object_object_get(line, key));
}

/* GRPO's loss is near 0 whatever the model has learned. */
static const char *headline_of(json_object *metrics) {
    return json_object_object_get(metrics, "reward") ? "reward" : "loss";
}

static bool report(TrainRun *run, Progress *progress, json_object *metrics) {
    int64_t step = run->train_state.step;
    if (is_due(step, run->args->sample_every)) preview_show(&run->preview, step);
    progress_update(progress, step, "%s %.4f  lr %.2e  %s tokens/s", headline_of(metrics),
                    metric(metrics, headline_of(metrics)), metric(metrics, "lr"),
                    count_label(metric(metrics, "tokens_per_s")).text);
    if (run->setup->args->json) puts(json_one_line(metrics));
    fflush(stdout);
    return metrics_add(&run->output.metrics, metrics, run->err);
}

static bool prune(TrainRun *run) {
    return checkpoints_prune(run->args->out, run->train_state, run->args->keep, run->err);
}

/* Gives whether the disk has so much free, if need be once all but the newest checkpoint have gone. Those of a run that
 * is being overwritten stay until this one has saved something. */
static bool make_room(TrainRun *run, size_t bytes) {
    const char *out = run->args->out;
    if (disk_free_bytes(out) < bytes && run->has_checkpoint) checkpoints_prune(out, run->train_state, 1, run->err);
    return disk_free_bytes(out) >= bytes;
}

/* Gives whether there is one now. Lack of room is no failure: the model matters more, and may still fit. */
static bool save_checkpoint(TrainRun *run) {
    int64_t step = run->train_state.step;
    Error cause = {0};
    bool fits = make_room(run, disk_checkpoint_bytes(&run->model) + disk_model_bytes(&run->export));
    if (failed(run->err)) return false;
    if (fits && output_sync(&run->output, run->err) &&
        checkpoint_save(run->args->out, &run->trainer, run->export, run->train_state, &cause)) {
        run->has_checkpoint = true;
        note("step %" PRId64 ": saved a checkpoint", step);
        return output_commit(&run->output, run->err) && prune(run);
    }
    if (!fits || disk_was_full(&cause))
        note("step %" PRId64 " gets no checkpoint: %s", step,
             fits ? cause.message : "the disk has no room for one beside the model");
    else if (failed(&cause))
        fail(run->err, NULL, 0, "%s", cause.message);
    return false;
}

static bool save_model(TrainRun *run) {
    bool has_best = isfinite(run->output.saved.val_loss);
    if (!has_best) make_room(run, disk_model_bytes(&run->export));
    if (!output_save(&run->output, &run->record, has_best ? NULL : &run->export, run->train_state.step, INFINITY,
                     run->err))
        return false;
    note("saved the %s of step %" PRId64 "%s in %s", run->export.as_adapter ? "adapter" : "model",
         run->output.saved.step, has_best ? ", which had the best validation loss," : "", run->args->out);
    return true;
}

/* A signal must not cost an earlier run its model. */
static void stop_early(TrainRun *run, bool can_resume) {
    int64_t step = run->train_state.step;
    bool spares = run->record.in_place || (interrupt_pending() && output_holds_other_model(&run->output));
    if (spares) note("the model that was in %s is unchanged", run->args->out);
    if (!spares && !save_model(run)) return;
    if (can_resume)
        note("stopped after step %" PRId64 " of %" PRId64 "; to go on, run this again with --resume%s", step,
             last_step(run), run->args->overwrite ? " in place of --overwrite" : "");
    else
        fail(run->err, run->args->out, 0,
             "cannot save a checkpoint of step %" PRId64 " for lack of room, so --resume will go back to %s", step,
             run->has_checkpoint ? "the one before" : "the start");
}

/* Bad input must not cost the run its steps. If validation met it, this step was taken and has metrics. */
static void keep_steps_taken(TrainRun *run, Progress *progress, int64_t first, json_object *metrics) {
    Error *cause = run->err, saving = {0};
    bool is_image = !guard_tripped() && !run->sampler.reward_failed;
    run->train_state.step -= !metrics;
    run->err = &saving;
    if (run->train_state.step > first && (!metrics || report(run, progress, metrics)) && save_checkpoint(run))
        note("to go on, %s and run this again with --resume", guard_tripped() ? "put the file back"
                                                              : is_image      ? "mend the image"
                                                                              : "mend the reward command");
    if (is_image && !failed(&saving)) record_let_images_change(run->args->out, &saving);
    if (failed(&saving)) note("%s", saving.message);
    run->err = cause;
}

/* The model under the adapter changed while they were being merged. */
static void keep_unmerged(TrainRun *run) {
    Error *cause = run->err, saving = {0};
    run->err = &saving;
    if (!save_checkpoint(run) && failed(&saving)) note("%s", saving.message);
    run->err = cause;
}

static void finish(TrainRun *run) {
    run->record.finished = true;
    if (run->train_state.step < last_step(run))
        note("step %" PRId64 ": stopping, as --patience %" PRId64 " has run out with no new best",
             run->train_state.step, run->args->patience);
    history_note_trend(&run->output.metrics.history, keeps_best(run->args));
    if (save_model(run)) prune(run);
    if (failed(run->err) && guard_tripped()) keep_unmerged(run);
}

/* Takes the next step, validates and logs it. `first` is the step that this process began after. */
static bool advance(TrainRun *run, Progress *progress, int64_t first) {
    json_object *initial = json_object_new_object(), *metrics = NULL;
    if (run->train_state.step || !run->validation || validate(run, initial)) {
        int64_t step = ++run->train_state.step;
        ask_others(run, (RankCommand){ASK_STEP, .number = step});
        metrics = take_step(run, step);
        json_object_object_foreach (initial, key, value)
            if (metrics) json_object_object_add(metrics, key, json_object_get(value));
        if (step == first + 1) progress_end_warm_up(progress, step);
        if (metrics && validate_if_due(run, metrics) && report(run, progress, metrics)) save_if_best(run);
        if (run->trainer.met_bad_input) keep_steps_taken(run, progress, first, metrics);
    }
    json_object_put(initial);
    json_object_put(metrics);
    return !failed(run->err);
}

/* A run at a constant rate may be lengthened later, from its last step. */
static bool checkpoint_is_due(const TrainRun *run, double last_saved) {
    int64_t step = run->train_state.step, every = run->args->save_every;
    if (every && is_finished(run) && run->settings.schedule.kind == SCHEDULE_CONSTANT) return true;
    return every == UNSET ? !is_finished(run) && now() - last_saved >= CHECKPOINT_INTERVAL_S : is_due(step, every);
}

static void take_steps(TrainRun *run) {
    Progress progress = progress_start("step", last_step(run));
    int64_t first = run->train_state.step;
    double saved = now(), drawn = 0;
    bool stops = false, due = false, can_resume = false;
    while (!stops && !failed(run->err) && !is_finished(run) && advance(run, &progress, first)) {
        stops = !is_finished(run) && (interrupt_pending() || now() - run->began >= 3600 * run->args->max_hours);
        due |= stops || checkpoint_is_due(run, saved);
        if (due && checkpoint_name_is_free(run->args->out, run->train_state.step)) {
            can_resume = save_checkpoint(run);
            saved = now();
            due = false;
        }
        stops &= !due; /* the next step gets the checkpoint */
        if (!failed(run->err) && now() - drawn >= CHART_INTERVAL_S && metrics_draw(&run->output.metrics, run->err))
            drawn = now();
    }
    progress_finish();
    /* A failed run's chart shows what went wrong. */
    metrics_draw(&run->output.metrics, failed(run->err) ? &(Error){0} : run->err);
    if (!failed(run->err) && stops) stop_early(run, can_resume);
    if (!failed(run->err) && !stops) finish(run);
}

void run_loop(TrainRun *run, const char *checkpoint) {
    interrupt_defer();
    run->ranks->stepping = true;
    if (!ranks_rank(run->ranks)) {
        run->has_checkpoint = checkpoint != NULL;
        if (output_open(&run->output, &run->record, checkpoint, run->train_state.step, run->err) && reference_save(run))
            take_steps(run);
        ask_others(run, (RankCommand){ASK_END});
        return;
    }
    /* Whatever fails here fails on rank 0 too, which decides what follows. */
    for (RankCommand request; (request = zero_serve(&run->trainer.zero)).kind != ASK_END;) {
        if (request.kind == ASK_STEP) json_object_put(take_step(run, request.number));
        if (request.kind != ASK_VALIDATION) continue;
        Validation validation = validation_run(&run->trainer, run->validation, run->args, run->err);
        validation_free(&validation);
    }
}
