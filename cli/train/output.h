/* The --out folder: who may write to it, its metrics, and the model with its card. What an earlier run left there stays
 * whole until its replacement is.
 *
 * A model is several files, which cannot change at one stroke. The record that lists them is staged last and renamed
 * last, as a write-ahead log: while a staged record is there, a save is under way, and --resume completes it. */
#pragma once

#include "cli/train/export.h"
#include "cli/train/metrics.h"
#include "cli/train/record.h"
#include "cli/train/samples.h"

#include <dirent.h>

typedef struct {
    const char *folder;
    json_object *earlier; /* with --resume: the record of the run that began here, if one did */
    SavedModel saved;     /* by this run */
    DIR *listing;         /* which holds the lock */
    bool resume, overwrite, logs_samples;
    Metrics metrics;
    SampleLog samples;
} TrainOutput;

/* Refuses a folder that holds other work, or that another run is using. It changes nothing, except that with `resume`
 * it completes a save that was cut short. End with output_close, whatever happens. */
bool output_inspect(TrainOutput *output, const char *folder, bool resume, bool overwrite, Error *err);
/* Makes the folder, saves the record and starts the metrics: afresh, or after the step of the folder `checkpoint`. */
bool output_open(TrainOutput *output, const Record *record, const char *checkpoint, int64_t step, Error *err);

/* Puts the metrics and the samples on disk. */
bool output_sync(TrainOutput *output, Error *err);
/* The run has saved something, so the record and metrics of the one before it can go. */
bool output_commit(TrainOutput *output, Error *err);
/* Whether there is a model here that this run did not save. */
bool output_holds_other_model(const TrainOutput *output);
/* All of the model's files, its card and the record, or none. With no export, only the last two. */
bool output_save(TrainOutput *output, const Record *record, const Export *export, int64_t step, double val_loss,
                 Error *err);
void output_close(TrainOutput *output);
