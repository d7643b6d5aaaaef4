/* Rewards for samples, which are results of generate's. Each gets a "reward", and "rewards" if that is a sum of named
 * ones. A command works on the samples that have ended while the engine goes on with the rest. */
#pragma once

#include "base/coprocess.h"
#include "base/json.h"

/* The first three are in the order of --reward's words. */
typedef enum { REWARD_NONE, REWARD_EXACT, REWARD_NUMBER, REWARD_COMMAND } RewardKind;

/* The caller sets the first two, and zeroes the rest. */
typedef struct {
    RewardKind kind;
    double timeout_s; /* for each of a command's answers */
    Coprocess process;
    Array(json_object *) asked; /* borrowed */
    size_t answered;
} Reward;

/* Only REWARD_COMMAND needs it. */
bool reward_start(Reward *reward, const char *command, Error *err);
void reward_close(Reward *reward);

/* The sample must last until it has its reward, or until that has failed. */
void reward_ask(Reward *reward, json_object *sample, json_object *row);
/* Takes the answers that have come or, if it `waits`, all that are due. After a failure the command is gone. */
bool reward_collect(Reward *reward, bool waits, Error *err);

/* Puts a command's line in the sample. It must be a finite number, or an object of them. */
bool reward_read_answer(json_object *sample, Bytes line, Error *err);
/* The last number in a text, spelt so that equal numbers have equal spellings; NULL if there is none. It may have a
 * minus sign, commas between its thousands, and a decimal point. Release with free. */
char *last_number(Bytes text);
