#include "cli/train/objective.h"

#include "base/progress.h"

/* ---- Flags ---- */

static ObjectiveKind kind_by_flags(const TrainArgs *a) {
    return has_reward(a) ? OBJECTIVE_GRPO : a->teacher ? OBJECTIVE_DISTILLATION : OBJECTIVE_AUTO;
}

void objective_check_usage(const TrainArgs *a) {
    ObjectiveKind kind = kind_by_flags(a), given = a->objective;
    if (a->reward && a->reward_command) usage_error("give --reward or --reward-command, not both");
    if (has_reward(a) && a->teacher) usage_error("give a reward or a --teacher, not both");
    if (a->teacher_quantize && !a->teacher) usage_error("--teacher-quantize needs --teacher");
    if (!isnan(a->reward_timeout_s) && !a->reward_command) usage_error("--reward-timeout needs --reward-command");
    if (given == OBJECTIVE_GRPO && !kind) usage_error("GRPO needs --reward or --reward-command");
    if (given == OBJECTIVE_DISTILLATION && !kind) usage_error("distillation needs --teacher");
    if (given && kind && given != kind)
        usage_error("%s is for %s, and this run's --objective is %s", a->teacher ? "--teacher" : "a reward",
                    objective_title(kind), objective_word(given));
    if (kind == OBJECTIVE_GRPO && a->group_size == 1)
        usage_error("GRPO compares a prompt's answers, so --group-size must be at least 2");
    if (a->measure_vram && (kind || given > OBJECTIVE_SFT))
        usage_error("--measure-vram measures SFT; a run of another objective prints its own plan as it starts");
}

/* ---- Rows ---- */

static bool may_be(const TrainArgs *a, ObjectiveKind kind) {
    return !kind_by_flags(a) && (a->objective == OBJECTIVE_AUTO || a->objective == (int)kind);
}

RowUses objective_row_uses(const TrainArgs *a) {
    return (RowUses){.pairs = may_be(a, OBJECTIVE_DPO),
                     .labels = may_be(a, OBJECTIVE_KTO) && (a->objective || !a->eval_only),
                     .prompts = has_reward(a) ? PROMPTS_ALWAYS
                                : a->teacher  ? PROMPTS_IF_UNANSWERED
                                              : PROMPTS_NEVER,
                     .all_fields = a->reward_command != NULL};
}

static bool all_have_labels(DataKinds kinds) { return kinds.desirable + kinds.undesirable == kinds.sequences; }

bool objective_drops_labels(const TrainArgs *a, DataKinds kinds) {
    return a->objective == OBJECTIVE_AUTO && kinds.undesirable && !all_have_labels(kinds);
}

bool objective_choose(TrainRun *run, const Dataset *data, RowUses *uses) {
    const TrainArgs *a = run->args;
    DataKinds kinds = dataset_kinds(data);
    ObjectiveKind kind = a->objective ? (ObjectiveKind)a->objective : kind_by_flags(a);
    if (!kind) kind = kinds.paired ? OBJECTIVE_DPO : kinds.undesirable ? OBJECTIVE_KTO : OBJECTIVE_SFT;
    uses->pairs = kind == OBJECTIVE_DPO;
    uses->labels = kind == OBJECTIVE_KTO;
    if (a->eval_only && (uses->pairs || uses->labels))
        return fail(run->err, NULL, 0,
                    "%s scores a model against the one that its run began with, which --eval-only lacks; give these "
                    "rows to that run as --val-data",
                    objective_title(kind));
    if (kind == OBJECTIVE_KTO && !a->objective)
        note("every row has a \"label\", so this is KTO, which makes the false rows' answers less likely; if the label "
             "is a class, give --ignore label to learn them all");
    if (kind != OBJECTIVE_SFT && run->setup->config.moe.balance)
        note("the config's load-balancing loss is for SFT, and is left out of %s", objective_title(kind));
    bool samples = kind == OBJECTIVE_GRPO || kinds.prompts;
    return settings_resolve_objective(&run->settings, run->setup, kind, samples, run->err);
}

static bool check_references(const TrainRun *run, const Dataset *data) {
    bool by_number = run->args->reward == REWARD_NUMBER;
    if (!run->setup->tokenizer) return fail(run->err, NULL, 0, "--reward compares texts, so it needs a tokenizer");
    for (int64_t i = 0; i < dataset_count(data); i++) {
        const char *path;
        PromptRow row = dataset_row(data, i, &path);
        if (!row.reference.data)
            return fail(run->err, path, row.line,
                        "--reward needs the right answer, as a \"completion\" or a last turn of the assistant's; give "
                        "--column completion=NAME");
        SCOPED char *number = by_number ? last_number(row.reference) : NULL;
        if (by_number && !number)
            return fail(run->err, path, row.line, "--reward number needs a number in the right answer");
    }
    return true;
}

static bool has_equal_sides(const Dataset *data, int64_t pair) {
    int32_t length = dataset_length(data, 2 * pair);
    if (length != dataset_length(data, 2 * pair + 1)) return false;
    size_t words = 3 * (size_t)length;
    int32_t *one = NEW(int32_t, 2 * words), *other = one + words;
    dataset_read(data, 2 * pair, one, one + length, one + 2 * (size_t)length);
    dataset_read(data, 2 * pair + 1, other, other + length, other + 2 * (size_t)length);
    bool equal = !memcmp(one, other, words * sizeof *one);
    free(one);
    return equal;
}

/* They stay, as in TRL. */
static void note_equal_sides(const Dataset *data, const char *flag) {
    long long count = 0, pairs = dataset_examples(data);
    for (int64_t pair = 0; pair < pairs; pair++) count += has_equal_sides(data, pair);
    if (count)
        note("%s: in %lld of %lld pairs the sides are the same, or differ only past --seq-len, so they teach nothing",
             flag, count, pairs);
}

bool objective_check_rows(const TrainRun *run, const Dataset *data, const char *flag) {
    ObjectiveSettings o = run->settings.objective;
    DataKinds kinds = dataset_kinds(data);
    const char *what = o.kind == OBJECTIVE_DPO   ? "pairs of \"chosen\" and \"rejected\""
                       : o.kind == OBJECTIVE_KTO ? "rows with a \"label\" of true or false"
                       : o.samples               ? "prompts with no answer"
                                                 : "rows with an answer";
    int64_t fitting = o.kind == OBJECTIVE_DPO   ? kinds.paired
                      : o.kind == OBJECTIVE_KTO ? kinds.desirable + kinds.undesirable
                      : o.samples               ? kinds.prompts
                                                : kinds.sequences - kinds.prompts;
    if (fitting < kinds.sequences && o.kind == OBJECTIVE_GRPO)
        return fail(run->err, flag, 0,
                    "GRPO needs rows, such as {\"prompt\": \"...\"}, and a text or a token shard has none");
    if (fitting < kinds.sequences)
        return fail(run->err, flag, 0, "this run of %s takes only %s, but %lld of the sequences are of other rows",
                    objective_title(o.kind), what, (long long)(kinds.sequences - fitting));
    if (o.kind == OBJECTIVE_DPO) note_equal_sides(data, flag);
    if (run->teacher.args.model && !teacher_check_data(&run->teacher, run->setup, data, run->err)) return false;
    return !run->args->reward || check_references(run, data);
}

/* ---- Opening ---- */

enum { REWARD_TIMEOUT_S = 300 };

static bool open_reward(TrainRun *run) {
    const TrainArgs *a = run->args;
    run->reward = (Reward){.kind = a->reward_command ? REWARD_COMMAND : a->reward,
                           .timeout_s = isnan(a->reward_timeout_s) ? REWARD_TIMEOUT_S : a->reward_timeout_s};
    return !a->reward_command || reward_start(&run->reward, a->reward_command, run->err);
}

/* An answer ends as it would in generate. The engine shares its memory with the activations alone. */
static bool open_sampler(TrainRun *run, const Model *frozen, int64_t prompts, size_t memory_limit) {
    const Setup *setup = run->setup;
    ObjectiveSettings o = run->settings.objective;
    MemoryUse use = trainer_memory(&run->trainer);
    size_t others = use.gradients + use.optimizer + (frozen && frozen != &run->model ? model_weight_bytes(frozen) : 0);
    SamplerSettings s = {.group_size = (int32_t)o.group_size,
                         .max_new_tokens = (int32_t)o.max_new_tokens,
                         .temperature = (float)o.temperature,
                         .longest = run->row_limit,
                         .rules = {.encoder = run->encoder,
                                   .end_of_turn = setup->chat ? chat_end_of_turn(setup->chat) : NONE,
                                   .chats = run->args->chat},
                         .reward = has_reward(run->args) ? &run->reward : NULL,
                         .prompts = prompts,
                         .longest_prompt = (int32_t)run->settings.longest,
                         .memory_limit = memory_limit - MIN(memory_limit, others)};
    if (run->data) s.most_images = dataset_most_images(run->data);
    if (run->validation) s.most_images = MAX(s.most_images, dataset_most_images(run->validation));
    sampling_read_eos(&s.rules.eos, &setup->config, setup_generation_folder(setup), run->err);
    return sampler_open(&run->sampler, &run->model, s, run->err) && !failed(run->err) && open_reward(run);
}

/* For GRPO's KL term. Under a new adapter that is the model itself, and else it is a frozen copy. NULL on failure. */
static Model *open_first_model(TrainRun *run) {
    Setup *setup = run->setup;
    if (setup->lora.rank && !setup->adapter_folder) return &run->model;
    ModelOptions options = run->model.options;
    options.trains = options.dithers = false;
    options.sharding = (Sharding){.ranks = 1};
    bool opened =
        model_open(&run->first_model, &setup->config, setup->backend, options,
                   setup->reads_weights ? setup->folder : NULL, setup->lora.rank ? &setup->lora : NULL, run->err);
    return opened ? &run->first_model : NULL;
}

static Objective *new_objective(TrainRun *run, Model *frozen) {
    ObjectiveSettings o = run->settings.objective;
    if (o.kind == OBJECTIVE_GRPO) return objective_grpo(&run->sampler, frozen, o.beta);
    if (o.kind == OBJECTIVE_DISTILLATION)
        return objective_distillation(frozen, o.samples ? &run->sampler : NULL, (float)o.temperature);
    reference_open(&run->reference, run->data, run->validation);
    if (o.kind == OBJECTIVE_DPO) return objective_dpo(&run->reference, o.beta);
    return objective_kto(&run->reference, (KtoSettings){o.beta, o.undesirable_weight, run->row_limit});
}

bool objective_open(TrainRun *run, int64_t examples, size_t memory_limit) {
    ObjectiveSettings o = run->settings.objective;
    if (o.kind == OBJECTIVE_SFT) return true;
    bool has_kl_term = o.kind == OBJECTIVE_GRPO && o.beta > 0 && !run->args->eval_only;
    Model *frozen = run->args->teacher ? &run->teacher.model : has_kl_term ? open_first_model(run) : NULL;
    if (failed(run->err) || (o.samples && !open_sampler(run, frozen, examples, memory_limit))) return false;
    trainer_set_objective(&run->trainer, new_objective(run, frozen));
    return true;
}

void objective_close(TrainRun *run) {
    sampler_close(&run->sampler);
    reward_close(&run->reward);
    reference_close(&run->reference);
    model_close(&run->first_model);
    teacher_close(&run->teacher);
}
