/* All that a run of ./train holds, and what it can be asked to do. run.c prepares it, and loop.c takes its steps. */
#pragma once

#include "cli/train/checkpoint.h"
#include "cli/train/output.h"
#include "cli/train/preview.h"
#include "cli/train/teacher.h"
#include "data/dataset/order.h"
#include "model/objectives/objectives.h"

typedef struct {
    Setup *setup;
    const TrainArgs *args;
    ResolvedSettings settings;
    Ranks *ranks; /* only rank 0 has the output and the preview */
    Error *err;

    Dataset *data, *validation;
    EncodeContext encoder; /* what they were read with */
    int32_t row_limit;     /* in tokens */
    Order order;
    Model model;
    Trainer trainer;
    Teacher teacher; /* these five are what some objectives need, and else stay zeroed */
    Model first_model;
    Reference reference;
    Reward reward;
    Sampler sampler;
    Preview preview;
    TrainOutput output;
    Export export;
    Record record;
    TrainState train_state;
    bool has_checkpoint, trains_untrained_tokens;
    double began; /* this process, on the clock of now() */
} TrainRun;

/* Set its setup, args, ranks and err first. End with run_close, whatever happens. */
bool run_open(TrainRun *run, const Command *command);
void run_close(TrainRun *run);

/* Trains and saves. It returns early, after a checkpoint, if a signal is pending or the time is up. */
void run_training(TrainRun *run);
/* Saves a stored adapter's model with the adapter merged in. */
void run_merge(TrainRun *run);
/* Saves only a GGUF file: see convert.c. */
void run_convert(TrainRun *run);
/* Prints the loss on the validation data, or failing that on the training data. */
void run_evaluation(TrainRun *run);
void run_show_data(TrainRun *run);
/* Prints a row for each batch size: see vram.c. */
void run_measure_vram(TrainRun *run);

/* The training loop, on every rank: from the step after train_state.step to the end. `checkpoint` is optional. */
void run_loop(TrainRun *run, const char *checkpoint);
