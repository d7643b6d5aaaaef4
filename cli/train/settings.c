#include "cli/train/settings.h"

#include "cli/train/defaults.h"
#include "cli/train/tokens.h"

#include <inttypes.h>

enum { VALIDATIONS = 10, GROUP_SIZE = 8, MAX_NEW_TOKENS = 512 };
static const double PREFERENCE_BETA = 0.1;
static const float NEW_PROJECTOR_RATE_SCALE = 100;

static double or_else(double given, double fallback) { return isnan(given) ? fallback : given; }

static bool check_stored_adapter(const TrainArgs *a, Lora *lora, Error *err) {
    if ((a->lora_rank != UNSET && a->lora_rank != lora->rank) ||
        (!isnan(a->lora_alpha) && a->lora_alpha != lora->alpha) || a->lora_targets)
        return fail(err, lora->path, 0,
                    "this adapter fixes its rank, alpha and targets; for a new one, --merge it first");
    if (!isnan(a->lora_dropout) || a->dropout == 0) lora->dropout = or_else(a->lora_dropout, 0);
    return lora->dropout < 1 || !a->steps || a->eval_only ||
           fail(err, lora->path, 0, "a \"lora_dropout\" of 1 leaves nothing to learn from; pass --lora-dropout");
}

static bool resolve_adapter(const TrainArgs *a, Setup *setup, Error *err) {
    if (setup->args->quantize != QUANTIZE_NONE && (a->merge || a->gguf))
        return fail(err, NULL, 0, "--quantize saves only an adapter: merge or convert it afterwards, with --steps 0");
    if (setup->adapter_folder) return check_stored_adapter(a, &setup->lora, err);
    const char *stray = a->merge               ? "merge"
                        : a->lora_targets      ? "lora-targets"
                        : isnan(a->lora_alpha) ? "lora-dropout"
                                               : "lora-alpha";
    if (a->lora_rank <= 0 && (a->merge || a->lora_targets || !isnan(a->lora_alpha) || a->lora_dropout > 0))
        usage_error("--%s needs --lora-rank, or an adapter as --model", stray);
    if (a->lora_rank <= 0) return true;
    setup->lora = (Lora){.rank = (int32_t)a->lora_rank,
                         .alpha = or_else(a->lora_alpha, 2 * (double)a->lora_rank),
                         .dropout = or_else(a->lora_dropout, 0)};
    if (a->lora_targets && strcmp(a->lora_targets, "all-linear") != 0) setup->lora.targets = a->lora_targets;
    return true;
}

/* Takes the name at the start of `*list`. */
static Part next_part(const char **list, const char *option, const Config *config) {
    static const char *const names[PART_COUNT] = {"vision", "projector", "text", "embeddings"};
    int length = (int)strcspn(*list, ",=");
    for (Part part = config->vision ? 0 : PART_TEXT; part < PART_COUNT; part++) {
        if (strncmp(*list, names[part], length) != 0 || names[part][length]) continue;
        *list += length;
        return part;
    }
    usage_error("--%s: this model's parts are %stext and embeddings, and not \"%.*s\"", option,
                config->vision ? "vision, projector, " : "", length, *list);
}

/* The embeddings are a part of the text model, and follow it unless they are named. */
static void resolve_parts(float rate_scales[PART_COUNT], const TrainArgs *a, Setup *setup) {
    for (const char *list = a->freeze; list; list = *list ? list + 1 : NULL)
        setup->frozen[next_part(&list, "freeze", &setup->config)] = true;
    setup->frozen[PART_EMBEDDINGS] |= setup->frozen[PART_TEXT];
    bool names_embeddings = false;
    for (Part part = 0; part < PART_COUNT; part++) rate_scales[part] = 1;
    if (setup->vision_folder && !setup->args->from_scratch) rate_scales[PART_PROJECTOR] = NEW_PROJECTOR_RATE_SCALE;
    for (const char *list = a->lr_scale; list; list = *list ? list + 1 : NULL) {
        Part part = next_part(&list, "lr-scale", &setup->config);
        char *end = (char *)list;
        rate_scales[part] = *list == '=' ? strtof(list + 1, &end) : 0;
        if (!(rate_scales[part] > 0 && rate_scales[part] <= 1e9f) || (*end && *end != ','))
            usage_error("--lr-scale takes factors above 0, such as vision=0.1,projector=10, not \"%s\"", a->lr_scale);
        names_embeddings |= part == PART_EMBEDDINGS;
        list = end;
    }
    if (!names_embeddings) rate_scales[PART_EMBEDDINGS] = rate_scales[PART_TEXT];
}

bool settings_resolve_for_model(ResolvedSettings *s, const Command *command, const TrainArgs *a, Setup *setup,
                                Error *err) {
    Config *config = &setup->config;
    if (a->seq_len > config->context)
        return fail(err, config->path, 0, "--seq-len %" PRId64 " is more than the model's context of %d", a->seq_len,
                    config->context);
    if (!resolve_adapter(a, setup, err)) return false;
    if (setup->vision_folder && setup->lora.rank)
        usage_error("a new projector must train whole, so --vision-model takes --freeze and not --lora-rank");
    bool from_scratch = setup->args->from_scratch, pretrains = from_scratch && !setup->lora.rank;
    *s = (ResolvedSettings){.command = command, .args = a, .setup = setup, .epochs = a->epochs, .longest = a->seq_len};
    s->objective = (ObjectiveSettings){
        .group_size = UNSET, .max_new_tokens = UNSET, .beta = NAN, .undesirable_weight = NAN, .temperature = NAN};
    s->schedule = (Schedule){.kind = a->lr_schedule, .peak = a->lr, .warmup_steps = a->warmup_steps, .steps = a->steps};
    s->optimizer = (OptimizerSettings){.kind = a->optimizer,
                                       .beta1 = (float)a->beta1,
                                       .beta2 = (float)or_else(a->beta2, pretrains ? 0.95 : 0.999),
                                       .eps = (float)a->eps,
                                       .weight_decay = (float)or_else(a->weight_decay, pretrains ? 0.1 : 0),
                                       .clip = (float)a->grad_clip,
                                       .loss_scale = (float)a->loss_scale};
    resolve_parts(s->optimizer.rate_scales, a, setup);
    s->dropout = or_else(a->dropout, from_scratch ? 0 : NAN);
    if (!isnan(s->dropout)) config_set_dropout(config, (float)s->dropout);
    return !a->add_tokens || tokens_add(setup, a->add_tokens, err);
}

const char *objective_word(ObjectiveKind kind) {
    return (const char *[]){"auto", "sft", "dpo", "kto", "grpo", "distillation"}[kind];
}

const char *objective_title(ObjectiveKind kind) {
    return (const char *[]){"", "SFT", "DPO", "KTO", "GRPO", "distillation"}[kind];
}

static bool check_objective_flags(const TrainArgs *a, ObjectiveSettings o, Error *err) {
    const char *idle = !isnan(a->beta) && isnan(o.beta)                               ? "beta"
                       : !isnan(a->undesirable_weight) && isnan(o.undesirable_weight) ? "undesirable-weight"
                       : !isnan(a->temperature) && isnan(o.temperature)               ? "temperature"
                       : a->group_size != UNSET && !o.samples                         ? "group-size"
                       : a->max_new_tokens != UNSET && !o.samples                     ? "max-new-tokens"
                                                                                      : NULL;
    if (idle)
        return fail(err, NULL, 0,
                    "--%s does nothing here, since the rows and flags make this a run of %s%s; leave it out", idle,
                    objective_title(o.kind), o.kind == OBJECTIVE_DISTILLATION && !o.samples ? " on given answers" : "");
    if (o.beta == 0 && o.kind != OBJECTIVE_GRPO)
        return fail(err, NULL, 0, "with --beta 0, %s has no gradient", objective_title(o.kind));
    return o.kind != OBJECTIVE_KTO || a->batch_size != 1 ||
           fail(err, NULL, 0, "KTO pairs each prompt with another row's answer, so --batch-size must be at least 2");
}

/* Each of these compares two passes, which must be of the same function. */
static bool turn_noise_off(ResolvedSettings *s, Setup *setup, Error *err) {
    const TrainArgs *a = s->args;
    const char *title = objective_title(s->objective.kind);
    if (a->dropout > 0 || a->lora_dropout > 0)
        return fail(err, NULL, 0, "dropout is off in %s; leave out --%sdropout", title, a->dropout > 0 ? "" : "lora-");
    if (setup->args->dtype == DTYPE_FP8)
        return fail(err, NULL, 0, "--dtype fp8 is too coarse for the probabilities that %s compares; use bf16", title);
    s->dropout = setup->lora.dropout = 0;
    config_set_dropout(&setup->config, 0);
    return true;
}

bool settings_resolve_objective(ResolvedSettings *s, Setup *setup, ObjectiveKind kind, bool samples, Error *err) {
    const TrainArgs *a = s->args;
    ObjectiveSettings *o = &s->objective;
    o->kind = kind;
    o->samples = samples;
    if (kind == OBJECTIVE_DPO || kind == OBJECTIVE_KTO) o->beta = or_else(a->beta, PREFERENCE_BETA);
    if (kind == OBJECTIVE_KTO) o->undesirable_weight = or_else(a->undesirable_weight, 1);
    if (kind == OBJECTIVE_GRPO) o->beta = or_else(a->beta, 0);
    if (kind == OBJECTIVE_GRPO || kind == OBJECTIVE_DISTILLATION) o->temperature = or_else(a->temperature, 1);
    if (samples) o->group_size = a->group_size != UNSET ? a->group_size : kind == OBJECTIVE_GRPO ? GROUP_SIZE : 1;
    if (samples) o->max_new_tokens = a->max_new_tokens != UNSET ? a->max_new_tokens : MAX_NEW_TOKENS;
    if (samples && setup->args->shard_weights)
        return fail(err, NULL, 0, "sampling needs the whole model on each rank, so it cannot go with --shard-weights");
    return check_objective_flags(a, *o, err) && (kind == OBJECTIVE_SFT || turn_noise_off(s, setup, err));
}

/* Rounds up, but not for a rounding error in a whole number. */
static int64_t rounded_up(double x) { return (int64_t)ceil(x * (1 - 1e-12)); }

void settings_resolve_for_data(ResolvedSettings *s, int64_t examples) {
    const TrainArgs *a = s->args;
    const Setup *setup = s->setup;
    Defaults defaults = defaults_for((Job){.examples = examples,
                                           .compares = !isnan(s->objective.beta),
                                           .group_size = MAX(s->objective.group_size, 0),
                                           .width = setup->config.width,
                                           .lora_alpha = setup->lora.rank ? setup->lora.alpha : 0,
                                           .from_scratch = setup->args->from_scratch,
                                           .new_projector = setup->vision_folder != NULL,
                                           .muon = a->optimizer == OPTIMIZER_MUON});
    s->batch_size = a->batch_size == UNSET ? defaults.batch_size : a->batch_size;
    double steps_per_epoch = (double)ceil_div(examples, s->batch_size);
    Schedule *schedule = &s->schedule;
    if (a->steps == UNSET) schedule->steps = rounded_up(or_else(a->epochs, defaults.epochs) * steps_per_epoch);
    if (a->warmup_steps == UNSET) schedule->warmup_steps = rounded_up(defaults.warmup_share * (double)schedule->steps);
    schedule->peak = or_else(a->lr, defaults.lr);
    s->epochs = (double)schedule->steps / steps_per_epoch;
    s->eval_every = a->eval_every == UNSET ? MAX((schedule->steps + VALIDATIONS / 2) / VALIDATIONS, 1) : a->eval_every;
}

static void put_objective(json_object *json, ObjectiveSettings o) {
    json_put_string(json, "objective", objective_word(o.kind));
    if (!isnan(o.beta)) json_put_float(json, "beta", o.beta);
    if (!isnan(o.undesirable_weight)) json_put_float(json, "undesirable-weight", o.undesirable_weight);
    if (!isnan(o.temperature)) json_put_float(json, "temperature", o.temperature);
    if (o.samples) json_put_integer(json, "group-size", o.group_size);
    if (o.samples) json_put_integer(json, "max-new-tokens", o.max_new_tokens);
}

json_object *settings_to_json(const ResolvedSettings *s) {
    const Setup *setup = s->setup;
    json_object *json = options_to_json(s->command);
    json_object_object_del(json, "resume"); /* how this process came to the folder is no part of the run */
    json_object_object_del(json, "overwrite");
    if (!setup->lora.targets) json_object_object_del(json, "lora-targets");
    if (setup->lora.rank) json_put_integer(json, "lora-rank", setup->lora.rank);
    if (setup->lora.rank) json_put_float(json, "lora-alpha", setup->lora.alpha);
    json_object_object_del(json, "lora-dropout");
    if (setup->lora.dropout > 0) json_put_float(json, "lora-dropout", setup->lora.dropout);
    if (s->args->seq_len == UNSET && s->longest != UNSET && !s->objective.samples)
        json_put_integer(json, "seq-len", s->longest);
    if (s->batch_size) json_put_integer(json, "batch-size", s->batch_size);
    if (s->batch_size) json_put_integer(json, "eval-every", s->eval_every);
    if (s->schedule.warmup_steps != UNSET) json_put_integer(json, "warmup-steps", s->schedule.warmup_steps);
    if (!isnan(s->epochs)) json_put_float(json, "epochs", s->epochs);
    if (!isnan(s->dropout)) json_put_float(json, "dropout", s->dropout);
    if (s->micro_batch.tokens) json_put_integer(json, "micro-batch-tokens", s->micro_batch.tokens);
    if (s->micro_batch.tokens) json_put_string(json, "recompute", s->micro_batch.recomputed_blocks ? "block" : "none");
    put_objective(json, s->objective);
    json_put_string(json, "device", setup->request.device);
    json_put_integer(json, "steps", s->schedule.steps);
    if (!isnan(s->schedule.peak)) json_put_float(json, "lr", s->schedule.peak);
    json_put_float(json, "beta2", s->optimizer.beta2);
    json_put_float(json, "weight-decay", s->optimizer.weight_decay);
    return json;
}
