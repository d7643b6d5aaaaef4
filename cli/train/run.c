#include "cli/train/run.h"

#include "base/interrupt.h"
#include "base/progress.h"
#include "cli/train/data.h"
#include "cli/train/disk.h"
#include "cli/train/objective.h"
#include "cli/train/reference_file.h"
#include "cli/train/show_data.h"
#include "cli/train/tokens.h"
#include "cli/train/validation.h"
#include "model/training/plan.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/time.h>

bool run_open(TrainRun *run, const Command *command) {
    struct timeval time;
    gettimeofday(&time, NULL);
    run->train_state.started = time.tv_sec * MICROSECONDS + time.tv_usec;
    run->began = now();
    return settings_resolve_for_model(&run->settings, command, run->args, run->setup, run->err);
}

void run_close(TrainRun *run) {
    output_close(&run->output);
    export_close(&run->export);
    preview_close(&run->preview);
    trainer_close(&run->trainer);
    objective_close(run);
    model_close(&run->model);
    free(run->order.mixture.at);
    dataset_free(run->data);
    dataset_free(run->validation);
}

/* The teacher comes first, as the model that is opened last decides how the CPU rounds. */
static bool open_models(TrainRun *run, ModelUse use) {
    return (!run->args->teacher || teacher_open(&run->teacher, run->setup, run->args, run->err)) &&
           setup_open_model(&run->model, run->setup, use, run->err);
}

static bool open_model_to_run(TrainRun *run) {
    return setup_open_device(run->setup, run->err) && open_models(run, USE_TO_RUN);
}

static bool open_text(TrainRun *run) {
    return setup_open_text(run->setup, run->train_state.started / MICROSECONDS, run->err);
}

static bool open_data(TrainRun *run) { return open_text(run) && data_open(run); }

/* A resumed run keeps its micro-batch if that fits and no other is asked for. */
static bool plan_memory(TrainRun *run, const Dataset *data, const Checkpoint *from) {
    const TrainArgs *a = run->args;
    Trainer *trainer = &run->trainer;
    int64_t examples = MIN(run->settings.batch_size, dataset_examples(data));
    int64_t own_examples = ceil_div(examples, ranks_count(run->ranks));
    size_t limit = run->setup->memory_limit - MIN(run->setup->memory_limit, preview_bytes(&run->preview));
    trainer_open(trainer, &run->model, run->settings.optimizer);
    trainer_join(trainer, run->ranks);
    if (!objective_open(run, own_examples, limit)) return false;
    if (run->data) trainer_expect(trainer, run->data);
    if (run->validation) trainer_expect(trainer, run->validation);

    int64_t sequences = examples * trainer->objective->fan_out, longest = trainer->longest;
    int64_t step_tokens = trainer->objective->expect ? own_examples * MAX(longest, trainer->longest_group)
                                                     : MIN(own_examples * dataset_longest(data), dataset_tokens(data));
    PlanRequest request = {.batch_size = sequences,
                           .longest = longest,
                           .step_tokens = MAX(step_tokens, longest),
                           .group_tokens = trainer->longest_group,
                           .tokens = a->micro_batch_tokens == UNSET ? 0 : a->micro_batch_tokens,
                           .recompute = a->recompute,
                           .memory_limit = limit};
    MicroBatch earlier = from->micro_batch;
    earlier.sequences = sequences;
    if (a->recompute != RECOMPUTE_AUTO)
        earlier.recomputed_blocks = a->recompute == RECOMPUTE_BLOCK ? config_all_layers(run->model.config) : 0;
    bool keeps = earlier.tokens >= longest && (!request.tokens || request.tokens == earlier.tokens) &&
                 trainer_plan(trainer, earlier).total <= request.memory_limit;
    return keeps || plan_micro_batch(trainer, &request, run->err);
}

/* Saving must not destroy what the run, or the adapter that it saves, still needs. */
static bool check_source(TrainRun *run, const char *folder) {
    const char *out = run->args->out;
    SCOPED char *parent = path_join(folder, "..");
    bool is_ours = checkpoint_exists_in(folder) && path_is_same(parent, out);
    if (is_ours)
        return fail(run->err, folder, 0, "a run in %s would remove this checkpoint; choose another --out", out);
    if (!path_is_same(folder, out)) return true;
    run->record.in_place = true;
    if (run->export.as_adapter && folder == run->setup->folder)
        return fail(run->err, out, 0, "an adapter cannot replace the model that it adapts; choose another --out");
    return !keeps_best(run->args) ||
           fail(run->err, out, 0, "--keep-best would replace the model before the run has ended; choose another --out");
}

static bool check_learns(const TrainRun *run) {
    for (Part part = 0; part < PART_COUNT; part++)
        if (model_trains_part(&run->model, part)) return true;
    return fail(run->err, NULL, 0, "--freeze %s leaves nothing to train", run->args->freeze);
}

/* Fills in the export and the record, and checks now what would make saving fail at the end. */
static bool prepare_to_save(TrainRun *run) {
    const Setup *setup = run->setup;
    const Model *model = &run->model;
    run->record = (Record){.settings = &run->settings,
                           .dtype = precision_name(model->options),
                           .started = run->train_state.started,
                           .model_fingerprint = model_fingerprint(model),
                           .teacher_fingerprint = run->args->teacher ? model_fingerprint(&run->teacher.model) : 0,
                           .sample_fingerprint = run->output.earlier ? model_sample_fingerprint(model) : 0,
                           .trains_untrained_tokens = run->trains_untrained_tokens,
                           .data_fingerprint = run->data ? dataset_fingerprint(run->data) : 0,
                           .image_fingerprint = data_image_fingerprint(run),
                           .val_fingerprint = run->validation ? dataset_fingerprint(run->validation) : 0};
    run->export = (Export){.setup = setup,
                           .model = model,
                           .as_adapter = model->lora && !run->args->merge,
                           .gguf = run->args->gguf,
                           .learned_chats = run->data && dataset_has_chats(run->data)};
    return export_open(&run->export, run->err) && check_source(run, setup->folder) &&
           (!setup->vision_folder || check_source(run, setup->vision_folder)) &&
           (!setup->adapter_folder || check_source(run, setup->adapter_folder));
}

static void announce(const TrainRun *run, const Checkpoint *from) {
    int recomputed = run->trainer.micro_batch.recomputed_blocks;
    SCOPED char *settings = record_describe(&run->record, "\n          ");
    setup_note(run->setup, &run->model);
    if (run->args->teacher) teacher_note(&run->teacher);
    note("settings: %s", settings);
    note("memory: %s planned, of %s, with %d of %d blocks recomputed",
         size_label(trainer_memory(&run->trainer).total + preview_bytes(&run->preview)).text,
         size_label(run->setup->memory_limit).text, recomputed, config_all_layers(run->model.config));
    if (run->export.as_adapter && run->setup->args->from_scratch)
        note("the random weights under this adapter are not saved; --merge would save them");
    size_t needed = disk_checkpoint_bytes(&run->model) + disk_model_bytes(&run->export),
           room = disk_free_bytes(run->args->out);
    if (needed > room)
        note("disk: %s is free, and a checkpoint beside the model needs %s; until there is room, only the model is "
             "saved",
             size_label(room).text, size_label(needed).text);
    if (from->folder) note("resuming from %s", from->folder);
    if (!from->folder && run->output.earlier) note("there is no checkpoint to resume from, so the run starts again");
}

/* Finds where the run that began in --out has got to, if this is the same run. */
static bool find_start(TrainRun *run, Checkpoint *from) {
    if (!record_check_same_run(&run->record, run->output.earlier, run->err)) return false;
    if (record_is_finished(&run->record, run->output.earlier))
        return !run->args->gguf || file_exists_in(run->args->out, GGUF_NAME) ||
               fail(run->err, run->args->out, 0,
                    "this run has finished; to convert its model, give it as --model, with --gguf, --steps 0 and no "
                    "data");
    if (!data_check_older_images(run)) return false;
    if (!checkpoint_find(from, run->args->out, run->train_state.started, run->err)) return false;
    int64_t reached = MAX(from->train_state.step, run->output.saved.step), steps = run->settings.schedule.steps;
    return reached <= steps ||
           fail(run->err, run->args->out, 0,
                "cannot resume: the run has reached step %" PRId64 ", which is past --steps %" PRId64, reached, steps);
}

static bool leads(const TrainRun *run) { return !ranks_rank(run->ranks); }

/* GPU ranks have their rendezvous in --out, so rank 0 first makes that folder and checks that it may use it. */
static bool join_ranks(TrainRun *run) {
    const TrainArgs *a = run->args;
    if (!setup_open_device(run->setup, run->err)) return false;
    bool uses_nccl = ranks_count(run->ranks) > 1 && is_gpu(&run->setup->backend->device);
    if (uses_nccl && leads(run) && !folder_make(a->out, run->err)) return false;
    if (leads(run) && !output_inspect(&run->output, a->out, a->resume, a->overwrite, run->err)) return false;
    if (run->output.earlier) run->train_state.started = record_started(run->output.earlier);
    if (!ranks_join(run->ranks, run->setup->backend, a->out, run->err)) return false;
    if (uses_nccl) setup_measure_memory(run->setup, 0); /* it has now taken its buffers */
    ranks_broadcast(run->ranks, &run->train_state, sizeof run->train_state);
    run->trains_untrained_tokens =
        run->output.earlier ? record_trains_untrained_tokens(run->output.earlier) : run->setup->lora.rank > 0;
    ranks_broadcast(run->ranks, &run->trains_untrained_tokens, sizeof run->trains_untrained_tokens);
    return true;
}

static bool train_untrained_tokens(TrainRun *run) {
    if (!run->trains_untrained_tokens || !tokens_train_untrained(run->setup, &run->model, run->data)) return true;
    model_close(&run->model);
    return setup_open_model(&run->model, run->setup, USE_TO_TRAIN, run->err);
}

/* Everything that can be wrong with the input is found before --out is changed. */
static bool prepare(TrainRun *run, Checkpoint *from) {
    if (!open_models(run, USE_TO_TRAIN)) return false;
    if (!check_learns(run) || !open_data(run) || !train_untrained_tokens(run) || !prepare_to_save(run)) return false;
    settings_resolve_for_data(&run->settings, dataset_examples(run->data));
    if (!data_order(run)) return false;
    return !run->output.earlier || find_start(run, from);
}

/* The others learn from rank 0 where to start, and check that theirs is the same run. */
static bool agree_on_start(TrainRun *run, Checkpoint *from, bool *finished) {
    if (!ranks_sync_error(run->ranks, run->err)) return false;
    uint64_t own = record_fingerprint(&run->record);
    struct {
        uint64_t fingerprint;
        bool finished;
        Checkpoint from;
        char name[NAME_MAX + 1];
    } start = {.fingerprint = own, .finished = record_is_finished(&run->record, run->output.earlier), .from = *from};
    if (from->folder) snprintf(start.name, sizeof start.name, "%s", basename(from->folder));
    ranks_broadcast(run->ranks, &start, sizeof start);
    *finished = start.finished;
    if (!leads(run)) *from = start.from;
    if (!leads(run) && *start.name) from->folder = path_join(run->args->out, start.name);
    if (start.fingerprint != own)
        fail(run->err, NULL, 0, "its options, model, data or GPU's precision are not those of rank 0");
    return ranks_sync_error(run->ranks, run->err);
}

/* A better model is written beside the one that it replaces. */
static bool check_disk(TrainRun *run) {
    int copies = keeps_best(run->args) && !run->output.saved.files.count ? 2 : 1;
    return disk_check(run->args->out, &run->export, copies, run->err);
}

/* Ranks pack a step alike, so all take the smallest micro-batch that any has planned. */
static bool plan_training(TrainRun *run, const Checkpoint *from) {
    const Dataset *prompts = run->validation ? run->validation : run->data;
    if (run->args->sample_every && leads(run)) preview_open(&run->preview, run->setup, &run->model, prompts, run->err);
    if (!failed(run->err) && plan_memory(run, run->data, from) && leads(run)) check_disk(run);
    if (!ranks_sync_error(run->ranks, run->err)) return false;
    MicroBatch plan = run->trainer.micro_batch;
    plan.tokens = ranks_min(run->ranks, plan.tokens);
    plan.few_images = !ranks_min(run->ranks, !plan.few_images);
    if (ranks_count(run->ranks) > 1) trainer_plan(&run->trainer, plan);
    run->settings.micro_batch = plan;
    return true;
}

static void train(TrainRun *run, const Checkpoint *from) {
    if (!plan_training(run, from)) return;
    announce(run, from);
    trainer_reserve(&run->trainer, run->setup->args->seed, run->err);
    if (!ranks_sync_error(run->ranks, run->err) || !reference_prepare(run)) return;
    if (from->folder) checkpoint_load(from, &run->trainer, run->err);
    if (!ranks_sync_error(run->ranks, run->err)) return;
    if (run->model.zero) zero_publish(run->model.zero);
    if (from->folder) run->train_state = from->train_state;
    run_loop(run, from->folder);
}

void run_training(TrainRun *run) {
    Checkpoint from = {0};
    bool finished;
    if (!join_ranks(run)) return;
    prepare(run, &from);
    bool agreed = agree_on_start(run, &from, &finished);
    TrainState end = {run->train_state.started, run->settings.schedule.steps};
    if (agreed && !finished) train(run, &from);
    if (agreed && finished && leads(run) && checkpoints_prune(run->args->out, end, run->args->keep, run->err))
        note("the run in %s has finished already", run->args->out);
    free(from.folder);
}

void run_merge(TrainRun *run) {
    if (!leads(run) || !output_inspect(&run->output, run->args->out, false, run->args->overwrite, run->err) ||
        !open_model_to_run(run) || !open_text(run) || !prepare_to_save(run) || !check_disk(run))
        return;
    run->model.options.dithers = true; /* under any --dtype, since what is rounded now is saved */
    if (!model_load(&run->model, 0, run->err)) return;
    setup_note(run->setup, &run->model);
    interrupt_defer();
    if (output_open(&run->output, &run->record, NULL, 0, run->err) &&
        output_save(&run->output, &run->record, &run->export, 0, INFINITY, run->err))
        note("saved the merged model in %s", run->args->out);
}

void run_evaluation(TrainRun *run) {
    const SetupArgs *args = run->setup->args;
    if (!open_model_to_run(run) || !open_data(run)) return;
    const Dataset *data = run->validation ? run->validation : run->data;
    settings_resolve_for_data(&run->settings, dataset_examples(data));
    if (!plan_memory(run, data, &(Checkpoint){0}) || !trainer_reserve(&run->trainer, args->seed, run->err)) return;
    setup_note(run->setup, &run->model);
    Validation validation = validation_run(&run->trainer, data, run->args, run->err);
    if (!isfinite(evaluation_loss(validation.all)))
        fail(run->err, args->model, 0, "the validation loss is not finite%s", overflow_hint(run->model.options));
    if (!failed(run->err)) validation_print(&validation, args->json);
    validation_free(&validation);
}

void run_show_data(TrainRun *run) {
    if (open_data(run)) show_data(run->setup, run->data, run->args->show_data);
}
