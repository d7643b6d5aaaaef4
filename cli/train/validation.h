/* The scores on held-out data: over all of it, and for each file if there are several. */
#pragma once

#include "cli/train/settings.h"

typedef struct {
    char *name; /* the file's own, or its number where that would not tell it apart */
    Evaluation scores;
} FileScores;

typedef struct {
    const Trainer *trainer; /* whose objective names the scores */
    Evaluation all;
    Array(FileScores) files;
} Validation;

/* Every rank calls it. --eval-tokens is shared among the files. Release with validation_free. */
Validation validation_run(Trainer *trainer, const Dataset *data, const TrainArgs *args, Error *err);
/* Adds val_loss and the objective's metrics, such as val_accuracy, and val_loss/NAME and so on, each after the prefix.
 */
void validation_put(json_object *metrics, const char *prefix, const Validation *validation);
void validation_note(const Validation *validation, int64_t step);
/* The result of --eval-only. */
void validation_print(const Validation *validation, bool as_json);
void validation_free(Validation *validation);
