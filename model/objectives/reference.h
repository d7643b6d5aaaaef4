/* The reference model of DPO and KTO, which is no model: it is the scores that the run's first weights give its
 * examples. They are recorded before the first step, by scoring the examples as validation does. */
#pragma once

#include "model/training/objective.h"

typedef struct {
    double own, other; /* log-probabilities: of a pair's two sides, or of a row's answer and of its partner's */
    int64_t partner;   /* NONE until it is recorded */
} ReferenceScore;

typedef struct {
    const Dataset *data, *validation;
    ReferenceScore *scores; /* for the examples of the one, and then of the other */
    int64_t count, known;   /* the second: how many of the training examples are recorded */
    bool records;           /* the caller's to set, while the weights are the first ones */
    bool changed;           /* some score has been recorded */
} Reference;

/* `validation` is optional. End with reference_close. */
void reference_open(Reference *reference, const Dataset *data, const Dataset *validation);
void reference_close(Reference *reference);

ReferenceScore reference_score(const Reference *reference, const Dataset *data, int64_t example);
/* Whether it is recording, and has nothing to learn from these examples. */
bool reference_skips(const Reference *reference, StepSequences examples);
/* An example keeps the first score that it is given. */
void reference_record(Reference *reference, const Dataset *data, int64_t example, ReferenceScore score);

/* As a file holds them. `key` stands for the run. */
void reference_write(const Reference *reference, uint64_t key, Text *bytes);
/* False, with nothing changed, unless the bytes are whole and were written with this key. */
bool reference_read(Reference *reference, uint64_t key, Bytes bytes);
