#include "cli/train/validation.h"

#include "base/progress.h"
#include "base/utf8.h"
#include "model/training/loss.h"

#include <inttypes.h>

/* No folder is a part of it, since the metrics may be published. */
static char *name_of(Strings paths, size_t place) {
    const char *name = basename(paths.at[place]);
    bool will_do = *name && utf8_check(name, strlen(name), NULL, 0, &(Error){0});
    for (size_t i = 0; i < paths.count; i++) will_do &= i == place || strcmp(name, basename(paths.at[i])) != 0;
    return will_do ? formatted("%s", name) : formatted("%zu", place + 1);
}

Validation validation_run(Trainer *trainer, const Dataset *data, const TrainArgs *args, Error *err) {
    Validation v = {.trainer = trainer};
    size_t files = MAX(args->val_data.count, 1);
    int64_t max_tokens = args->eval_tokens == UNSET ? INT64_MAX : ceil_div(args->eval_tokens, (int64_t)files);
    for (size_t i = 0; i < files && !failed(err); i++) {
        int64_t begin = i ? dataset_path_end(data, i - 1) : 0;
        int64_t end = i + 1 < files ? dataset_path_end(data, i) : dataset_count(data);
        Evaluation scores = trainer_evaluate(trainer, data, begin, end, max_tokens, err);
        evaluation_add(&v.all, scores);
        if (files > 1 && scores.terms) PUSH(&v.files, (FileScores){name_of(args->val_data, i), scores});
    }
    return v;
}

/* Only its loss is the log of a perplexity. */
static bool is_cross_entropy(const Validation *v) { return v->trainer->objective == objective_cross_entropy(); }

/* The loss, and the objective's metrics. Release with json_object_put. */
static json_object *new_metrics(const Validation *v, Evaluation scores) {
    json_object *metrics = json_object_new_object();
    json_put_float(metrics, "loss", evaluation_loss(scores));
    v->trainer->objective->report(v->trainer, TAPE_EVALUATE, scores, metrics);
    return metrics;
}

static void put_scores(json_object *line, const char *prefix, const char *suffix, const Validation *v,
                       Evaluation scores) {
    json_object *metrics = new_metrics(v, scores);
    json_object_object_foreach (metrics, name, value) {
        SCOPED char *key = formatted("%sval_%s%s", prefix, name, suffix);
        json_object_object_add(line, key, json_object_get(value));
    }
    json_object_put(metrics);
}

void validation_put(json_object *metrics, const char *prefix, const Validation *v) {
    put_scores(metrics, prefix, "", v, v->all);
    for (size_t i = 0; i < v->files.count; i++) {
        SCOPED char *suffix = formatted("/%s", v->files.at[i].name);
        put_scores(metrics, prefix, suffix, v, v->files.at[i].scores);
    }
}

/* As in "loss 0.5123, reward_margin 0.8000", with the prefix before each name. Release with free. */
static char *list_scores(const Validation *v, Evaluation scores, const char *prefix) {
    json_object *metrics = new_metrics(v, scores);
    Text text = {0};
    json_object_object_foreach (metrics, name, value) {
        text_printf(&text, "%s%s%s %.4f", text.count ? ", " : "", prefix, name, json_object_get_double(value));
    }
    json_object_put(metrics);
    return text.at;
}

static void note_scores(const char *label, const Validation *v, Evaluation scores) {
    SCOPED char *list = list_scores(v, scores, "");
    if (is_cross_entropy(v))
        note("%s: validation loss %.4f, perplexity %.4g, token accuracy %.1f%%", label, evaluation_loss(scores),
             exp(evaluation_loss(scores)), 100 * evaluation_accuracy(scores));
    else
        note("%s: validation %s", label, list);
}

void validation_note(const Validation *v, int64_t step) {
    SCOPED char *when = formatted("step %" PRId64, step);
    note_scores(when, v, v->all);
    for (size_t i = 0; i < v->files.count; i++) {
        SCOPED char *label = formatted("  %s", v->files.at[i].name);
        note_scores(label, v, v->files.at[i].scores);
    }
}

static void print_scores(const Validation *v, Evaluation scores) {
    SCOPED char *list = list_scores(v, scores, "val_");
    if (is_cross_entropy(v))
        printf("val_loss %.6f, perplexity %.6g, over %" PRId64 " targets, with val_accuracy %.4f\n",
               evaluation_loss(scores), exp(evaluation_loss(scores)), scores.targets, evaluation_accuracy(scores));
    else
        puts(list);
}

static void print_json(const Validation *v) {
    json_object *result = json_object_new_object();
    validation_put(result, "", v);
    if (is_cross_entropy(v)) json_put_float(result, "perplexity", exp(evaluation_loss(v->all)));
    json_put_integer(result, "targets", v->all.targets);
    puts(json_one_line(result));
    json_object_put(result);
}

void validation_print(const Validation *v, bool as_json) {
    if (as_json) {
        print_json(v);
        return;
    }
    print_scores(v, v->all);
    for (size_t i = 0; i < v->files.count; i++) {
        printf("  %s: ", v->files.at[i].name);
        print_scores(v, v->files.at[i].scores);
    }
}

void validation_free(Validation *v) {
    for (size_t i = 0; i < v->files.count; i++) free(v->files.at[i].name);
    free(v->files.at);
}
