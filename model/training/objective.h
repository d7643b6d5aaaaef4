/* What a run learns from. An objective makes a step's sequences of its examples, and turns their scores into a loss and
 * its gradient. Next-token cross-entropy, in loss.c, is the first. The others are in model/objectives. */
#pragma once

#include "data/dataset/dataset.h"
#include "model/tape.h"

typedef struct Trainer Trainer;

/* The examples of a step, by index: see dataset_example_size. Dropout and sampling follow `key` and each one's place in
 * the list. */
typedef struct {
    const Dataset *data;
    const int64_t *sequences;
    int64_t count;
    uint64_t key;
} StepSequences;

enum { OBJECTIVE_SUMS = 4 };

/* Sums over all ranks. A hit is a target that was the likeliest token. */
typedef struct {
    double loss_sum, hits;
    int64_t targets;
    int64_t terms;               /* the loss is a mean over so many: targets, or what the objective counts instead */
    double sums[OBJECTIVE_SUMS]; /* the objective's own */
} Evaluation;

static inline double evaluation_loss(Evaluation e) { return e.loss_sum / (double)e.terms; }
static inline double evaluation_accuracy(Evaluation e) { return e.hits / (double)e.targets; }

static inline void evaluation_add(Evaluation *total, Evaluation more) {
    total->loss_sum += more.loss_sum;
    total->hits += more.hits;
    total->targets += more.targets;
    total->terms += more.terms;
    for (int i = 0; i < OBJECTIVE_SUMS; i++) total->sums[i] += more.sums[i];
}

/* The first member of an objective's own state. Every rank makes the same calls. A mode is TAPE_TRAIN in a step, and
 * TAPE_EVALUATE in validation. `expect`, `tally` and `close` are optional. */
typedef struct Objective {
    /* Before planning: raises the trainer's bounds, if its sequences or their groups are longer than the dataset's. */
    void (*expect)(Trainer *, const Dataset *);
    /* Packs the sequences that it makes of the examples. It sets the trainer's `terms`, unless those are the targets.
     */
    bool (*read)(Trainer *, StepSequences examples, TapeMode, Error *);
    /* The forward pass of the micro-batch on the tape, and its loss. In training it also starts the backward pass, with
     * the gradient of gradient_scale * loss. The dry run calls it with no sequences. */
    void (*loss)(Trainer *);
    /* After the last pass: adds what `loss` has not summed on the device. */
    void (*tally)(Trainer *, TapeMode, Evaluation *);
    /* Puts its metrics, other than the loss. */
    void (*report)(const Trainer *, TapeMode, Evaluation, json_object *metrics);
    void (*close)(struct Objective *);

    int32_t fan_out;       /* the most sequences that it makes of an example */
    bool is_plain;         /* they are the dataset's own and no pass waits for the host, so it takes CUDA graphs */
    bool joins_groups;     /* an example's sequences must all be in one micro-batch */
    float temperature;     /* of the logits, if not 0 */
    size_t borrowed_bytes; /* of the activations' memory, which `read` may use for itself */
    Model *frozen;         /* optional: is given each micro-batch too. If it is the trainer's, its adapter is off */
} Objective;
