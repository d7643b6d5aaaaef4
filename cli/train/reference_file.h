/* The reference scores of DPO and KTO, which are worked out before a run's first step and kept in --out. The file only
 * saves time: a resumed run works out again whatever it lacks, before it loads its checkpoint. */
#pragma once

#include "cli/train/run.h"

#define REFERENCE_NAME "reference_scores.bin"

/* On every rank, while the model has the weights that the run began with. It scores the examples that the steps and
 * validation will take. It does nothing for another objective, and nor does the next. */
bool reference_prepare(TrainRun *run);
/* On rank 0, once --out is open. */
bool reference_save(TrainRun *run);
