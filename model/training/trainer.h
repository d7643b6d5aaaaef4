/* Training with gradient accumulation: read trainer_step, in step.c, first. The loss is summed over all micro-batches
 * and ranks and divided by the step's count of terms, so their number, packing and activation checkpointing change
 * speed and memory, never the mathematics. */
#pragma once

#include "model/distributed/zero.h"
#include "model/training/optimizer.h"
#include "model/training/prefetch.h"
#include "model/training/sequences.h"

typedef struct {
    int64_t tokens, sequences; /* the most that one holds */
    int recomputed_blocks;     /* activation checkpointing */
    bool few_images; /* it saves memory by having room only for as many as the longest sequences could bring */
} MicroBatch;

/* So many of the tower's units come with so many tokens. */
typedef struct {
    int64_t units, tokens;
} Mix;

/* A rank's micro-batches in one step. */
typedef struct {
    Array(Batch) all; /* the first `count` are in use */
    int32_t count;
    const Dataset *data; /* these two name a step that was packed ahead */
    uint64_t key;
} Batches;

/* The objective's frozen model has micro-batches of its own, since spans and pixels follow a model's config. */
typedef struct {
    Tape tape;
    Batches batches;
    ImagePrefetch prefetch;
} FrozenPass;

struct Trainer {
    Model *model;
    Objective *objective;
    Optimizer optimizer;
    Zero zero; /* zeroed on a lone rank */
    MicroBatch micro_batch;
    ImagePrefetch prefetch;
    bool met_bad_input; /* a broken image or reward, or a file that has changed; the weights are as they were before it
                         */
    int64_t most_units, longest; /* of the tower's units and of tokens, that a micro-batch must hold at once */
    int64_t longest_group, longest_shared; /* in tokens, if sequences share their starts; else 0 */
    Mix usual;                             /* in a sample of the data */
    Arena activations;
    Tape tape;
    FrozenPass frozen;
    TrainSequences made; /* the step's, unless the objective is plain */
    Batches batches, ahead;
    int32_t batch_at_hand;
    Batch padded;                             /* the micro-batch at hand, if it is: see padding.h */
    Array(uint64_t) shapes;                   /* a key for each micro-batch of the step before */
    int64_t tokens, targets, attention_pairs; /* of this step on all ranks; one head's pairs, in all layers */
    int64_t terms;                            /* see Objective */
    Evaluation scores;                        /* of the latest step */
};

typedef struct {
    size_t weights, gradients, optimizer, activations, workspace, total;
} MemoryUse;

/* The model must be open and not yet loaded. Call trainer_plan as often as needed, then trainer_reserve. */
void trainer_open(Trainer *trainer, Model *model, OptimizerSettings settings);
/* Optional, and before planning. The trainer closes it. */
void trainer_set_objective(Trainer *trainer, Objective *objective);
/* Optional. From then on all ranks make the same calls, with the same sequences, and each takes its share. */
void trainer_join(Trainer *trainer, Ranks *ranks);
/* Before planning, for each dataset that will be read. */
void trainer_expect(Trainer *trainer, const Dataset *data);
/* The proportion in which a micro-batch has room for them. */
Mix trainer_mix(const Trainer *trainer, bool few_images);
/* Adopts a micro-batch, and finds the memory for it by running a real step over a back end that only counts. */
MemoryUse trainer_plan(Trainer *trainer, MicroBatch micro_batch);
/* Takes the planned memory and loads the model, and the objective's frozen one. */
bool trainer_reserve(Trainer *trainer, uint64_t seed, Error *err);
/* The most that has been in use: the plan's figures until it is reserved, and those of real steps after. */
MemoryUse trainer_memory(const Trainer *trainer);
void trainer_close(Trainer *trainer);

typedef struct {
    StepSequences now;  /* if empty, the step runs on the micro-batches that were packed last */
    StepSequences next; /* optional: is prepared while the device works */
    float rate;
    enum { STEP_WHOLE, STEP_GRADIENTS, STEP_UPDATE } part; /* a half, to look at the gradients in between */
} TrainStep;

/* Only bad input makes it fail, and then nothing has changed. */
StepOutcome trainer_step(Trainer *trainer, TrainStep step, Error *err);

/* Has the objective make and pack a step's sequences. */
bool trainer_read(Trainer *trainer, StepSequences step, Error *err);
/* train_sequence_shareable, for all the models that run. */
int32_t trainer_shareable(const Trainer *trainer, const TrainSequence *s, const TrainSequence *stem,
                          const Dataset *data);
/* Packs the trainer's `made` sequences into micro-batches. */
bool trainer_pack_made(Trainer *trainer, const Dataset *data, Error *err);
/* The same for a dataset's own. The next two do a part of that early: on other threads, and on this one. */
bool trainer_pack(Trainer *trainer, StepSequences step, Error *err);
void trainer_prefetch_images(Trainer *trainer, StepSequences step);
void trainer_pack_ahead(Trainer *trainer, StepSequences step);
/* Empties the step and gives it one empty micro-batch, for tokens that come from no dataset. */
Batch *trainer_only_batch(Trainer *trainer);

/* For the objective: the frozen model's last hidden state of the micro-batch at hand. Drop it, and end its tape. */
Var *trainer_frozen_forward(Trainer *trainer);

/* Adds the packed micro-batches' loss to the device's sum, with no gradient. */
void trainer_score(Trainer *trainer);

/* Reads the examples, scores them with no gradient, and adds to `scores` all but what is summed on the device. */
bool trainer_score_examples(Trainer *trainer, StepSequences examples, Evaluation *scores, Error *err);
/* Of the sequences from `begin` on, until `end` or until `max_tokens` are read. */
Evaluation trainer_evaluate(Trainer *trainer, const Dataset *data, int64_t begin, int64_t end, int64_t max_tokens,
                            Error *err);
