/* The options of ./train as they were given, and the settings that are resolved from them, the model and the data. */
#pragma once

#include "cli/setup.h"
#include "model/training/schedule.h"
#include "model/training/trainer.h"

/* In the order of --objective's words. */
typedef enum {
    OBJECTIVE_AUTO,
    OBJECTIVE_SFT,
    OBJECTIVE_DPO,
    OBJECTIVE_KTO,
    OBJECTIVE_GRPO,
    OBJECTIVE_DISTILLATION
} ObjectiveKind;

/* As --objective spells it, and as a sentence does. */
const char *objective_word(ObjectiveKind kind);
const char *objective_title(ObjectiveKind kind);

/* UNSET or NAN where an option that has no fixed default was not given. */
typedef struct {
    Strings data, val_data;
    const char *data_weights, *out, *lora_targets, *add_tokens, *freeze, *lr_scale, *measure_vram, *plan_for;
    bool chat, overwrite, resume, no_shuffle, keep_best, eval_only, merge, deterministic;
    int64_t steps, batch_size, seq_len, micro_batch_tokens, warmup_steps, lora_rank;
    int64_t patience, eval_every, eval_tokens, sample_every, save_every, keep, show_data, gpus, rank_timeout_s,
        images_per_row;
    int recompute, optimizer, lr_schedule, gguf;
    double epochs, max_hours, val_split, lora_alpha, lora_dropout;
    double lr, beta1, beta2, eps, weight_decay, grad_clip, dropout, loss_scale;
    const char *reward_command, *teacher;
    int objective, reward, teacher_quantize;
    int64_t group_size, max_new_tokens;
    double beta, undesirable_weight, temperature, reward_timeout_s;
} TrainArgs;

static inline bool keeps_best(const TrainArgs *args) { return args->keep_best || args->patience > 0; }

static inline bool has_reward(const TrainArgs *args) { return args->reward || args->reward_command; }

/* NAN or UNSET where the objective has no use for one. */
typedef struct {
    ObjectiveKind kind; /* OBJECTIVE_AUTO until the data has been read */
    bool samples;
    int64_t group_size, max_new_tokens;
    double beta, undesirable_weight, temperature;
} ObjectiveSettings;

/* The adapter and the frozen parts are resolved into the Setup. */
typedef struct {
    const Command *command; /* whose tables fill `args` */
    const TrainArgs *args;
    const Setup *setup;
    ObjectiveSettings objective;
    OptimizerSettings optimizer;
    Schedule schedule;
    int64_t batch_size, eval_every;
    double epochs, dropout; /* dropout is NAN where the config's rates hold */
    int64_t longest;        /* sequence, in tokens: --seq-len until the data has been read */
    MicroBatch micro_batch; /* zeroed until it has been planned */
} ResolvedSettings;

/* Resolves what depends only on the model: the adapter, the dropout and the optimizer's defaults but the rate. */
bool settings_resolve_for_model(ResolvedSettings *settings, const Command *command, const TrainArgs *args, Setup *setup,
                                Error *err);
/* Once the data has shown which it is. Fails if a flag has no use under it. All but SFT turn dropout off. */
bool settings_resolve_objective(ResolvedSettings *settings, Setup *setup, ObjectiveKind kind, bool samples, Error *err);
/* Resolves the batch size, the steps, the rate with its warm-up, and how often to validate. */
void settings_resolve_for_data(ResolvedSettings *settings, int64_t examples);
/* Every option by name, with its resolved value. Release with json_object_put. */
json_object *settings_to_json(const ResolvedSettings *settings);
