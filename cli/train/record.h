/* A run's record, saved as train_settings.json: its resolved settings, what it read, when it began and what it has
 * saved. From it, a resumed run is told apart from a changed one. It may be published with the model, so it has no
 * path and no prompt: fingerprints stand for those. */
#pragma once

#include "cli/train/settings.h"

#define RECORD_NAME "train_settings.json"
#define RECORD_IMAGES_KEY "image_fingerprint"

/* Of the record and of checkpoints. A change that older releases cannot read takes a new number. */
enum { STATE_FORMAT = 2 };

enum { MICROSECONDS = 1000000 };

typedef struct {
    const ResolvedSettings *settings;
    const char *dtype;
    int64_t started;                                               /* the run's identity: microseconds since 1970 */
    uint64_t model_fingerprint, data_fingerprint, val_fingerprint; /* 0 where there is no such dataset */
    uint64_t teacher_fingerprint;                                  /* 0 with none */
    uint64_t sample_fingerprint;                                   /* what format 1 had for the model's */
    bool trains_untrained_tokens;                                  /* which a run that began in format 1 did not */
    json_object *replaces;      /* optional, until the first save: the files that earlier runs wrote here */
    uint64_t image_fingerprint; /* 0 with no images */
    bool in_place; /* --out is where the model is read from, so it is another model once the run has finished */
    bool finished;
} Record;

/* The model that a run has put in --out. */
typedef struct {
    int64_t step;
    double val_loss; /* INFINITY unless it was saved for being the best */
    Strings files;   /* none if nothing is saved. It owns the names */
} SavedModel;

void saved_model_clear(SavedModel *saved);

bool record_stage(const Record *record, const SavedModel *saved, Staging *staging, Error *err);
/* Once a broken image has stopped the run in this folder: the user is to replace it, and then resume. */
bool record_let_images_change(const char *folder, Error *err);
/* Of all that the ranks of one job must have alike. */
uint64_t record_fingerprint(const Record *record);
/* The settings that matter most, in a few lines. Release with free. */
char *record_describe(const Record *record, const char *between_lines);
/* Whether this names something on the hub, or built in, and nothing on this machine. */
bool is_public_name(const char *name);

/* Options that are not given take the values that the run in this folder began with, whatever their defaults are now.
 */
void record_inherit_defaults(const Command *command, const char *folder);
/* Reads a record or a checkpoint's state, and refuses a format that this release does not know.
 * End with json_close, whatever happens. */
Json record_open(const char *folder, const char *name, Error *err);
int64_t record_started(json_object *stored);
bool record_trains_untrained_tokens(json_object *stored);
/* A new list of the names of the model files that the stored run, or one that it was replacing, has written. */
json_object *record_files_written(json_object *stored);
void record_read_saved(SavedModel *saved, json_object *stored);
/* Whether the stored run reached the end that this one asks for. */
bool record_is_finished(const Record *record, json_object *stored);
/* Fails, naming the option, if this is not the run that the stored one began. */
bool record_check_same_run(const Record *record, json_object *stored, Error *err);
