/* Sequences that an objective makes, where it does not take the dataset's as they are. Every rank makes all of a
 * step's. Those of one group, such as a pair or the answers to a prompt, compute the start that they share once. */
#pragma once

#include "model/training/objective.h"

typedef Array(float) TargetValues;

typedef struct {
    int64_t source; /* the dataset's sequence that it began as, and whose images it has */
    int64_t group;  /* a group's sequences follow one another */
    Ids tokens, positions, targets;

    /* Set by packing. */
    int32_t shared; /* so many first tokens are those of its stem: the latest sequence that shares none */
    bool follows;   /* it is in the micro-batch of the sequence before it */
    int32_t batch;  /* which of this rank's that is, or NONE */
    int32_t scored; /* how many targets it has */

    /* An entry for each target, on the rank that has it: see model/objectives/weighted.h. */
    TargetValues logprobs, frozen_logprobs, weights;
} TrainSequence;

typedef Array(TrainSequence) TrainSequences;

/* Appends a copy of the dataset's sequence. The result lasts until the next. */
TrainSequence *train_sequences_add(TrainSequences *list, const Dataset *data, int64_t source, int64_t group);
/* Leaves the list empty. */
void train_sequences_clear(TrainSequences *list);

/* Keeps the first `count` tokens, the last of which then has no target. */
void train_sequence_cut(TrainSequence *s, int32_t count);
/* Appends a token at the next position, with no target. */
void train_sequence_append(TrainSequence *s, int32_t token);
/* The slot of its first target from `from` on, or else of its last token. */
int32_t train_sequence_next_target(const TrainSequence *s, int32_t from);
/* How many of its first tokens it can take from the stem. A token with a target is its own, and so are its images
 * unless the stem has them all within that. */
int32_t train_sequence_shareable(const TrainSequence *s, const TrainSequence *stem, const Dataset *data,
                                 const Config *config);
