/* --show-data: a dataset's sequences as the model sees them, in a form that people can read. */
#pragma once

#include "cli/setup.h"
#include "data/dataset/dataset.h"

/* Prints the first ones with their learned tokens marked and each tile as its file's name, or with --json as rows. */
void show_data(const Setup *setup, const Dataset *data, int64_t count);

/* Unshifted labels, as in transformers. A last token that has a target adds that target as a token. */
typedef struct {
    int32_t *tokens, *labels, count;
    Images images;
} Labelled;

/* Release its tokens and images. */
Labelled read_labelled(const Dataset *data, int64_t index);
/* As text for that stream, or as ids if there is no tokenizer. */
void append_tokens(Text *out, const Tokenizer *tokenizer, const int32_t *tokens, int64_t count, bool marked, FILE *to);
