/* Training sequences, kept in about 4 bytes a token. Positions and targets take room only where they cannot be worked
 * out. They are two flat arrays with no pointers or padding inside, so they can be written to a file and mapped. */
#pragma once

#include "data/dataset/stored_images.h"

enum {
    SEQUENCE_STORES_POSITIONS = 1,
    SEQUENCE_STORES_TARGETS = 2,
    SEQUENCE_CONTINUES = 4,     /* the row of the sequence before it */
    SEQUENCE_STORES_IMAGES = 8, /* or only a prefix */
    SEQUENCE_STORES_ROW = 16,   /* it is a prompt, and has no target */
    SEQUENCE_UNDESIRABLE = 32,  /* its row's label is false */
};

typedef struct {
    int64_t start; /* in `words`: its tokens, then its positions, targets, row and images if they are stored */
    int32_t length;
    int32_t unlearned;   /* unless targets are stored: this many tokens have none, and the rest predict the next */
    int32_t last_target; /* except the last, which predicts this */
    uint32_t flags;
} StoredSequence;

/* Sequences being gathered. It starts zeroed. */
typedef struct {
    Array(StoredSequence) index;
    Ids words;
} NewSequences;

/* Adds a sequence, unless it has no target. NULL positions count from 0. */
void sequences_add(NewSequences *sequences, const int32_t *tokens, const int32_t *positions, const int32_t *targets,
                   int32_t length);

/* The row of a prompt that a run samples answers to. */
typedef struct {
    int64_t number, line; /* in its file; rows count from 0 */
    Bytes json;
    Bytes reference; /* its data is NULL if it has none */
} PromptRow;

void sequences_add_prompt(NewSequences *sequences, const Example *example, PromptRow row);

/* Gives the sequence that was just added the example's images and prefix, if it has any. */
void sequences_add_images(NewSequences *sequences, const Example *example, int64_t line);

/* The same arrays, borrowed. */
typedef struct {
    const StoredSequence *index;
    const int32_t *words;
    int64_t count, word_count;
} Sequences;

/* Whether reading stays within the arrays, and gives only lengths, ids and positions that the model takes. */
bool sequences_are_sound(const Sequences *sequences, const EncodeContext *encoder, int32_t longest);
void sequences_read(const Sequences *sequences, int64_t number, int32_t *tokens, int32_t *positions, int32_t *targets);
/* Zeroed if it stores none. */
PromptRow sequences_row(const Sequences *sequences, int64_t number);
/* Where its stored images start; zeroed if it has none. */
Bytes sequences_images(const Sequences *sequences, int64_t number);
