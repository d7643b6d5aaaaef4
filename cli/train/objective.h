/* Which objective a run has, by its flags and its rows, and the setting up of all that it needs. */
#pragma once

#include "cli/train/run.h"

/* Exits if the flags of post-training do not go together. */
void objective_check_usage(const TrainArgs *args);

/* What the training data is first read with. */
RowUses objective_row_uses(const TrainArgs *args);
/* Whether the rows must be read again with no labels, as they are not all KTO's. */
bool objective_drops_labels(const TrainArgs *args, DataKinds kinds);
/* Resolves it from what the rows were, and leaves only the uses that it has for them. */
bool objective_choose(TrainRun *run, const Dataset *data, RowUses *uses);
/* Fails unless every row of this data suits it. `flag` names the data. */
bool objective_check_rows(const TrainRun *run, const Dataset *data, const char *flag);

/* Gives it to the trainer, which has just been opened. `examples` is the most that a rank takes in a step. */
bool objective_open(TrainRun *run, int64_t examples, size_t memory_limit);
/* After the trainer. */
void objective_close(TrainRun *run);
