#include "cli/train/record.h"

#include "base/options_file.h"
#include "cli/train/export.h"
#include "model/hub/hub.h"
#include "model/save.h"

#include <inttypes.h>
#include <unistd.h>

static const char *value_of(json_object *record, const char *key) {
    json_object *value = json_object_object_get(record, key);
    return value ? json_object_get_string(value) : "unset";
}

static bool same(json_object *a, json_object *b, const char *key) {
    return !strcmp(value_of(a, key), value_of(b, key));
}

void saved_model_clear(SavedModel *saved) {
    while (saved->files.count) free((char *)saved->files.at[--saved->files.count]);
    free(saved->files.at);
    memset(saved, 0, sizeof *saved);
    saved->val_loss = INFINITY;
}

/* ---- Writing ---- */

static void put_fingerprint(json_object *record, const char *key, uint64_t fingerprint) {
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, fingerprint);
    if (fingerprint) json_put_string(record, key, digits);
}

/* Options keep their tables' order, whether their values were given or resolved. */
static json_object *record_to_json(const Record *record) {
    json_object *json = json_object_new_object(), *settings = settings_to_json(record->settings);
    EACH_OPTION (option, record->settings->command) {
        json_object *value = option->name ? json_object_object_get(settings, option->name) : NULL;
        if (value) json_object_object_add(json, option->name, json_object_get(value));
    }
    json_object_put(settings);
    json_put_string(json, "dtype", record->dtype);
    json_put_integer(json, RECORD_FORMAT_KEY, STATE_FORMAT);
    json_put_integer(json, "started", record->started);
    put_fingerprint(json, "model_fingerprint", record->model_fingerprint);
    put_fingerprint(json, "teacher_fingerprint", record->teacher_fingerprint);
    put_fingerprint(json, "data_fingerprint", record->data_fingerprint);
    put_fingerprint(json, "val_fingerprint", record->val_fingerprint);
    put_fingerprint(json, RECORD_IMAGES_KEY, record->image_fingerprint);
    return json;
}

bool is_public_name(const char *name) { return is_hub_name(name) && access(name, F_OK) != 0; }

/* A template's variables may be switches, or a system prompt by another name. */
static bool has_only_switches(const char *variables) {
    json_object *object = json_parse(variables, strlen(variables), NULL, 0, &(Error){0});
    if (!object) return false;
    bool only = true;
    json_object_object_foreach (object, key, value) {
        (void)key;
        only &= json_object_is_type(value, json_type_boolean) || json_object_is_type(value, json_type_int);
    }
    json_object_put(object);
    return only;
}

/* By the kind of value that its row names, so that a new option is covered too. */
static bool is_private(const Option *option, const char *value) {
    if (!option->value) return false;
    if (!strcmp(option->value, "JSON")) return !has_only_switches(value);
    if (!strcmp(option->value, "FIELD=NAME")) return strstr(value, "\"system=") && strchr(value, '{');
    bool is_path = strstr(option->value, "FILE") || strstr(option->value, "DIR");
    return is_path ? !(strchr(option->value, '|') && is_public_name(value))
                   : !strcmp(option->value, "TEXT") || !strcmp(option->value, "CMD");
}

static bool is_planned(const Option *option) {
    static const char *const names[] = {"dtype", "seq-len", "micro-batch-tokens", "recompute"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (!strcmp(option->name, names[i])) return !option_was_given(option);
    return false;
}

/* What is stored. Its two lists are for --config. */
static json_object *record_to_public_json(const Record *record) {
    json_object *json = record_to_json(record), *withheld = json_object_new_array(), *planned = json_object_new_array();
    EACH_OPTION (option, record->settings->command) {
        if (!option->name || !json_object_object_get(json, option->name)) continue;
        if (is_planned(option)) json_object_array_add(planned, json_object_new_string(option->name));
        if (!is_private(option, value_of(json, option->name))) continue;
        json_object_array_add(withheld, json_object_new_string(option->name));
        json_object_object_del(json, option->name);
    }
    json_object_object_add(json, RECORD_WITHHELD_KEY, withheld);
    json_object_object_add(json, RECORD_PLANNED_KEY, planned);
    return json;
}

static json_object *saved_to_json(const SavedModel *saved) {
    json_object *json = json_object_new_object(), *names = json_object_new_array();
    for (size_t i = 0; i < saved->files.count; i++)
        json_object_array_add(names, json_object_new_string(saved->files.at[i]));
    json_put_integer(json, "step", saved->step);
    if (isfinite(saved->val_loss)) json_put_float(json, "val_loss", saved->val_loss);
    json_object_object_add(json, "files", names);
    return json;
}

bool record_stage(const Record *record, const SavedModel *saved, Staging *staging, Error *err) {
    json_object *json = record_to_public_json(record);
    if (record->in_place) json_put_flag(json, "in_place", true);
    if (record->trains_untrained_tokens) json_put_flag(json, "trains_untrained_tokens", true);
    if (json_length(record->replaces)) json_object_object_add(json, "replaces", json_object_get(record->replaces));
    if (record->finished) json_put_flag(json, "finished", true);
    if (saved->files.count) json_object_object_add(json, "saved", saved_to_json(saved));
    staging_write_json(staging, RECORD_NAME, json, err);
    json_object_put(json);
    return !failed(err);
}

bool record_let_images_change(const char *folder, Error *err) {
    Json stored = record_open(folder, RECORD_NAME, err);
    Staging staging = {.folder = folder};
    if (!failed(err)) json_put_flag(stored.object, RECORD_IMAGES_KEY, false);
    if (!failed(err)) staging_write_json(&staging, RECORD_NAME, stored.object, err);
    json_close(stored);
    return staging_finish(&staging, err);
}

uint64_t record_fingerprint(const Record *record) {
    json_object *json = record_to_json(record);
    EACH_OPTION (option, record->settings->command)
        if (option->may_change == PER_MACHINE) json_object_object_del(json, option->name);
    const char *text = json_one_line(json);
    uint64_t hash = random_key_of_bytes(0, text, strlen(text));
    json_object_put(json);
    return hash;
}

char *record_describe(const Record *record, const char *between_lines) {
    static const char *const lines[][6] = {
        {"beta", "undesirable-weight", "group-size", "max-new-tokens", "temperature"},
        {"steps", "epochs", "batch-size", "seq-len", "dropout", "seed"},
        {"lr", "lr-schedule", "warmup-steps"},
        {"optimizer", "beta1", "beta2", "eps", "weight-decay", "grad-clip"},
        {"lora-rank", "lora-alpha", "lora-dropout"},
        {"micro-batch-tokens", "recompute"},
    };
    json_object *json = record_to_json(record);
    Text text = {0};
    ObjectiveKind objective = record->settings->objective.kind;
    if (objective > OBJECTIVE_SFT) text_printf(&text, "objective %s", objective_word(objective));
    for (size_t line = 0; line < COUNT(lines); line++) {
        const char *separator = !text.count ? "" : line ? between_lines : ", ";
        for (size_t i = 0; i < COUNT(*lines) && lines[line][i]; i++) {
            const char *name = lines[line][i];
            if (!json_object_object_get(json, name)) continue;
            if (!strcmp(name, "epochs"))
                text_printf(&text, "%s%s %.4g", separator, name, record->settings->epochs);
            else
                text_printf(&text, "%s%s %s", separator, name, value_of(json, name));
            separator = ", ";
        }
    }
    json_object_put(json);
    return text.at;
}

/* ---- Resuming ---- */

Json record_open(const char *folder, const char *name, Error *err) {
    Json json = json_open(folder, name, err);
    int64_t format = json_integer(json, RECORD_FORMAT_KEY, 0, 1, INT64_MAX);
    if (!format || !json_integer(json, "started", 0, 1, INT64_MAX))
        json_fail(json, "this is not the state of a training run");
    if (format > STATE_FORMAT)
        json_fail(json, "its format is %" PRId64 ", and this release reads up to %d: use a newer one", format,
                  STATE_FORMAT);
    return json;
}

/* Whatever is wrong with the record is reported later, once the folder is ours. */
void record_inherit_defaults(const Command *command, const char *folder) {
    static const char *const names[] = {
        "steps",      "batch-size",     "eval-every", "optimizer",    "lr",        "lr-schedule", "warmup-steps",
        "beta1",      "beta2",          "eps",        "weight-decay", "grad-clip", "beta",        "undesirable-weight",
        "group-size", "max-new-tokens", "temperature"};
    Error err = {0};
    Json stored = record_open(folder, RECORD_NAME, &err), inherited = stored;
    inherited.object = json_object_new_object();
    for (size_t i = 0; i < COUNT(names); i++)
        json_object_object_add(inherited.object, names[i], json_object_get(json_get(stored, names[i])));
    json_put_string(inherited.object, "objective", json_string(stored, "objective", "sft")); /* once the only one */
    if (!failed(&err)) options_fill_in(command, inherited);
    json_object_put(inherited.object);
    json_close(stored);
}

int64_t record_started(json_object *stored) { return json_object_get_int64(json_object_object_get(stored, "started")); }

/* A list that names any file but a model's is not believed. */
void record_read_saved(SavedModel *saved, json_object *stored) {
    Error ignored = {0};
    Json json = json_child((Json){.object = stored, .err = &ignored}, "saved");
    json_object *files = json_get(json, "files");
    saved_model_clear(saved);
    saved->step = json_integer(json, "step", 0, 0, INT64_MAX);
    saved->val_loss = (float)json_real(json, "val_loss", INFINITY, -INFINITY, INFINITY);
    for (size_t i = 0; i < json_length(files); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(files, i));
        if (name && export_owns_file(name)) PUSH(&saved->files, formatted("%s", name));
    }
    if (!saved->files.count || saved->files.count < json_length(files)) saved_model_clear(saved);
}

static bool is_set(json_object *stored, const char *key) {
    return json_object_get_boolean(json_object_object_get(stored, key));
}

bool record_trains_untrained_tokens(json_object *stored) { return is_set(stored, "trains_untrained_tokens"); }

json_object *record_files_written(json_object *stored) {
    json_object *files = json_object_new_array();
    json_object *lists[] = {json_object_object_get(json_object_object_get(stored, "saved"), "files"),
                            json_object_object_get(stored, "replaces")};
    for (size_t list = 0; list < COUNT(lists); list++) {
        for (size_t i = 0; i < json_length(lists[list]); i++) {
            json_object *name = json_object_array_get_idx(lists[list], i);
            if (json_is_string(name)) json_object_array_add(files, json_object_get(name));
        }
    }
    return files;
}

bool record_is_finished(const Record *record, json_object *stored) {
    return is_set(stored, "finished") && is_set(stored, "merge") == record->settings->args->merge &&
           json_object_get_int64(json_object_object_get(stored, "steps")) == record->settings->schedule.steps;
}

/* Checks either the options whose values were taken as given, or those that were resolved. */
static void check_options(const Command *command, json_object *stored, json_object *now, bool resolved, Error *err) {
    json_object *given = options_to_json(command);
    EACH_OPTION (option, command) {
        const char *key = option->name;
        if (!key || same(stored, now, key) || same(given, now, key) == resolved) continue;
        bool may_change = option->may_change != NEVER && !(option->unless && option->unless());
        bool is_new_default = !resolved && !json_object_object_get(stored, key) && !option_was_given(option);
        if (may_change || is_new_default) continue; /* the release that stored the run did not have that option */
        fail(err, NULL, 0, "cannot resume: --%s%s was %s and is now %s", key,
             strcmp(key, "steps") ? "" : " (which --epochs also sets)", value_of(stored, key), value_of(now, key));
    }
    json_object_put(given);
}

#define WAY_ON ". If a new release reads them differently, finish with the old one, or give the checkpoint as --model"

/* The first difference is the one that is named, so causes come before their effects. */
bool record_check_same_run(const Record *record, json_object *stored, Error *err) {
    json_object *now = record_to_public_json(record);
    bool replaced_its_model = is_set(stored, "in_place") && record_is_finished(record, stored);
    if (json_object_get_int(json_object_object_get(stored, RECORD_FORMAT_KEY)) == 1)
        put_fingerprint(now, "model_fingerprint", record->sample_fingerprint);
    check_options(record->settings->command, stored, now, false, err);
    if (!replaced_its_model && !same(stored, now, "model_fingerprint"))
        fail(err, NULL, 0, "cannot resume: --model is not the model that the run here began with");
    if (!same(stored, now, "teacher_fingerprint"))
        fail(err, NULL, 0, "cannot resume: --teacher is not the model that the run here began with");
    if (!same(stored, now, "data_fingerprint"))
        fail(err, NULL, 0,
             "cannot resume: --data gives other sequences than before: its files, --seq-len, the tokenizer, "
             "--column, --ignore, --chat, --train-on, the template, its variables or --system have changed" WAY_ON);
    if (!same(stored, now, "val_fingerprint"))
        fail(err, NULL, 0, "cannot resume: --val-data gives other sequences than before" WAY_ON);
    bool vouches = json_is_string(json_object_object_get(stored, RECORD_IMAGES_KEY));
    if (vouches && !same(stored, now, RECORD_IMAGES_KEY))
        fail(err, NULL, 0, "cannot resume: an image file has changed; put it back, or give the checkpoint as --model");
    check_options(record->settings->command, stored, now, true, err);
    json_object_put(now);
    return !failed(err) || fail_within(err, record->settings->args->out, 0);
}
