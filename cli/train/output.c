#include "cli/train/output.h"

#include "cli/train/card.h"
#include "cli/train/chart.h"
#include "cli/train/leftovers.h"
#include "cli/train/tensorboard.h"
#include "model/distributed/rendezvous.h"

#include <errno.h>
#include <limits.h>
#include <sys/file.h>
#include <unistd.h>

/* ---- An earlier run's files ---- */

/* These are written from the start, so an earlier run's are set aside until the new one has saved something. */
#define ASIDE ".superseded"
static const struct {
    const char *live, *aside;
} live_files[] = {
    {RECORD_NAME, RECORD_NAME ASIDE},   {METRICS_NAME, METRICS_NAME ASIDE},
    {CHART_NAME, CHART_NAME ASIDE},     {EVENTS_NAME, "events" ASIDE}, /* where TensorBoard does not read it */
    {SAMPLES_NAME, SAMPLES_NAME ASIDE},
};

/* In a run that writes no samples, a file of that name may be the user's. */
static size_t live_count(const TrainOutput *output) { return COUNT(live_files) - !output->logs_samples; }

typedef enum { SET_ASIDE, BRING_BACK, FORGET } Move;

/* If one is aside already, it was put there by a run that was killed before it saved anything.
 * It allocates nothing, since it also runs when memory has run out. */
static bool move_live_files(const TrainOutput *output, Move move, Error *err) {
    for (size_t turn = 0; turn < live_count(output) && !failed(err); turn++) {
        size_t i = move == FORGET ? live_count(output) - 1 - turn : turn; /* the record says whose they are */
        char live[PATH_MAX], aside[PATH_MAX];
        snprintf(live, sizeof live, "%s/%s", output->folder, live_files[i].live);
        snprintf(aside, sizeof aside, "%s/%s", output->folder, live_files[i].aside);
        int result = move == FORGET        ? unlink(aside)
                     : move == BRING_BACK  ? rename(aside, live)
                     : access(aside, F_OK) ? rename(live, aside)
                                           : 0;
        if (result && errno != ENOENT) fail_system(err, live, "move");
    }
    return !failed(err);
}

/* The output of a run that has saved nothing yet. If that run fails, the earlier run's files come back. */
static const TrainOutput *tentative;

static void bring_back(void) {
    if (tentative) move_live_files(tentative, BRING_BACK, &(Error){0}); /* what stays aside is not lost */
    tentative = NULL;
}

/* The list of record_files_written, from one of the folder's records; NULL if that is not ours. */
static json_object *files_written(const TrainOutput *output, const char *name) {
    Error err = {0};
    Json record = record_open(output->folder, name, &err);
    json_object *files = failed(&err) ? NULL : record_files_written(record.object);
    json_close(record);
    return files;
}

/* With no record of ours among them, they were someone else's. */
bool output_commit(TrainOutput *output, Error *err) {
    tentative = NULL;
    json_object *ours = files_written(output, RECORD_NAME ASIDE);
    for (size_t i = 0; !ours && i < live_count(output) && !failed(err); i++)
        leftover_keep(output->folder, live_files[i].aside, live_files[i].live, err);
    json_object_put(ours);
    return move_live_files(output, FORGET, err);
}

bool output_sync(TrainOutput *output, Error *err) {
    return metrics_sync(&output->metrics, err) && sample_log_sync(&output->samples, err);
}

bool output_holds_other_model(const TrainOutput *output) {
    bool has_model = file_exists_in(output->folder, CONFIG_NAME) || lora_exists_in(output->folder);
    return has_model && !output->saved.files.count;
}

/* ---- Saving ---- */

/* Renames the staged `files`, all or none, then clears up, and only then renames the staged record. */
static bool complete_save(TrainOutput *output, Staging *files, Error *err) {
    char *record = path_join(output->folder, RECORD_NAME), *staged = formatted("%s" STAGING_SUFFIX, record);
    json_object *ours = files_written(output, RECORD_NAME);
    if (!staging_finish(files, err))
        unlink(staged);
    else if (output_commit(output, err) && leftovers_clear(output->folder, &output->saved, ours, err) &&
             rename(staged, record))
        fail_system(err, record, "replace");
    if (!failed(err)) folder_sync(output->folder);
    json_object_put(ours);
    free(record);
    free(staged);
    return !failed(err);
}

bool output_save(TrainOutput *output, const Record *record, const Export *export, int64_t step, double val_loss,
                 Error *err) {
    Staging staging = {.folder = output->folder};
    if (!output_sync(output, err)) return false;
    if (export && export_stage(export, &staging, err)) {
        saved_model_clear(&output->saved);
        output->saved = (SavedModel){.step = step, .val_loss = val_loss};
        for (size_t i = 0; i < staging.names.count; i++)
            PUSH(&output->saved.files, formatted("%s", staging.names.at[i]));
    }
    if (!failed(err) && card_stage(record, &output->metrics.history, output->saved.step, &staging, err) &&
        record_stage(record, &output->saved, &staging, err))
        free(staging.names.at[--staging.names.count]); /* complete_save renames the record */
    return complete_save(output, &staging, err);
}

/* Also reads what it says is saved. NULL on failure. */
static json_object *load_record(TrainOutput *output, const char *name, Error *err) {
    Json file = record_open(output->folder, name, err);
    json_object *record = failed(err) ? NULL : json_object_get(file.object);
    record_read_saved(&output->saved, record);
    json_close(file);
    return record;
}

/* A staged record that can be read was written after all the files that it lists. */
static bool complete_interrupted_save(TrainOutput *output, Error *err) {
    json_object_put(load_record(output, RECORD_NAME STAGING_SUFFIX, &(Error){0}));
    Staging staging = {.folder = output->folder};
    for (size_t i = 0; i < output->saved.files.count; i++) staging_adopt(&staging, output->saved.files.at[i]);
    if (output->saved.files.count) staging_adopt(&staging, CARD_NAME);
    return !output->saved.files.count || complete_save(output, &staging, err);
}

/* A model of which the user has since removed a part counts as not saved. */
static bool find_earlier_run(TrainOutput *output, Error *err) {
    if (!complete_interrupted_save(output, err) || !(output->earlier = load_record(output, RECORD_NAME, err)))
        return false;
    for (size_t i = 0; i < output->saved.files.count; i++)
        if (!file_exists_in(output->folder, output->saved.files.at[i])) saved_model_clear(&output->saved);
    if (!output->saved.files.count) json_object_object_del(output->earlier, "finished");
    return true;
}

/* ---- Opening ---- */

/* A run that was killed while it wrote its first file leaves only that, or what its ranks met in. */
static bool refuse_other_work(const TrainOutput *output, Error *err) {
    static const char *const harmless[] = {
        ".", "..", "lost+found", (RECORD_NAME STAGING_SUFFIX), RENDEZVOUS_NAME, (RENDEZVOUS_NAME STAGING_SUFFIX)};
    for (const struct dirent *entry; (entry = readdir(output->listing));) {
        size_t i = 0;
        while (i < COUNT(harmless) && strcmp(entry->d_name, harmless[i]) != 0) i++;
        if (i < COUNT(harmless)) continue;
        bool has_run = file_exists_in(output->folder, RECORD_NAME);
        return fail(err, output->folder, 0,
                    "this folder already holds %s%s; choose another --out, or pass %s--overwrite",
                    has_run ? "a run" : entry->d_name, output->resume ? ", and no run to resume" : "",
                    has_run ? "--resume or " : "");
    }
    return true;
}

/* Where the file system has no locks, there is no guard. */
static bool lock_folder(TrainOutput *output, Error *err) {
    output->listing = opendir(output->folder);
    if (!output->listing) return fail_system(err, output->folder, "use this as the --out folder");
    return !flock(dirfd(output->listing), LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK ||
           fail(err, output->folder, 0, "another run is writing to this folder");
}

bool output_inspect(TrainOutput *output, const char *folder, bool resume, bool overwrite, Error *err) {
    *output = (TrainOutput){.folder = folder, .saved.val_loss = INFINITY, .resume = resume, .overwrite = overwrite};
    if (access(folder, F_OK) && errno == ENOENT) return true;
    if (!lock_folder(output, err)) return false;
    if (resume && file_exists_in(folder, RECORD_NAME)) return find_earlier_run(output, err);
    return overwrite || refuse_other_work(output, err);
}

/* Another run may have come and gone since there was no folder here. */
static bool make_folder(TrainOutput *output, Error *err) {
    output->resume = false;
    return folder_make(output->folder, err) && lock_folder(output, err) &&
           (output->overwrite || refuse_other_work(output, err));
}

/* What a killed save left of a file would pass for whole once a record that lists it is staged again. */
static bool remove_unfinished_files(const TrainOutput *output, Error *err) {
    const Strings *files = &output->saved.files;
    for (size_t i = 0; i <= files->count; i++) {
        SCOPED char *staged =
            formatted("%s/%s" STAGING_SUFFIX, output->folder, i < files->count ? files->at[i] : CARD_NAME);
        path_remove(staged, err);
    }
    return !failed(err);
}

bool output_open(TrainOutput *output, const Record *record, const char *checkpoint, int64_t step, Error *err) {
    if (!output->listing && !make_folder(output, err)) return false;
    output->logs_samples = record->settings->objective.samples;
    tentative = output->earlier ? NULL : output;
    at_quick_exit(bring_back); /* see exit_for_lack_of */
    if (tentative && !move_live_files(output, SET_ASIDE, err)) return false;
    if (!remove_unfinished_files(output, err)) return false;
    Staging staging = {.folder = output->folder};
    Record opening = *record;
    if (!output->saved.files.count)
        opening.replaces = files_written(output, tentative ? RECORD_NAME ASIDE : RECORD_NAME);
    record_stage(&opening, &output->saved, &staging, err);
    json_object_put(opening.replaces);
    return staging_finish(&staging, err) &&
           metrics_open(&output->metrics, output->folder, (double)record->started / MICROSECONDS, checkpoint, step,
                        err) &&
           (!output->logs_samples || sample_log_open(&output->samples, output->folder, step, err));
}

void output_close(TrainOutput *output) {
    metrics_close(&output->metrics);
    sample_log_close(&output->samples);
    bring_back();
    if (output->listing) closedir(output->listing);
    json_object_put(output->earlier);
    saved_model_clear(&output->saved);
    *output = (TrainOutput){0};
}
