/* Training data as numbered sequences, from any mix of row files, text files, llm.c token shards and folders. */
#pragma once

#include "data/dataset/sequences.h"

typedef struct Dataset Dataset;

enum { DEFAULT_DOCUMENT_LENGTH = 2048 };

/* No sequence is longer than `seq_len`: documents and streams are split, and other rows are cut, counted and reported.
 * With seq_len = 0 the limit is `context`, and for documents and streams at most DEFAULT_DOCUMENT_LENGTH.
 * A document with images is cut too. No cut falls within an image: it comes before it, and the image is dropped.
 * A sequence with no target is left out, and it is an error if that leaves none. Notes what each file held.
 * Large files are tokenized once, into the cache that cache.h describes. */
Dataset *dataset_open(Strings paths, const EncodeContext *encoder, int32_t seq_len, int32_t context, Error *err);
/* Moves some sequences to a new dataset, for validation: a share of them (one at least) if `amount` is below 1, else
 * that many examples. The choice is fixed for given data; the parts of one row or document stay on one side, which may
 * change the number a little, and a stream gives its end. It is an error if either side would be empty. Either dataset
 * may be freed first. */
Dataset *dataset_split(Dataset *dataset, double amount, Error *err);
void dataset_free(Dataset *dataset);

int64_t dataset_count(const Dataset *dataset);
/* An example is what a step's batch counts: a sequence or, if all are in pairs, a chosen one and the one after it. */
int32_t dataset_example_size(const Dataset *dataset);
static inline int64_t dataset_examples(const Dataset *dataset) {
    return dataset_count(dataset) / dataset_example_size(dataset);
}
/* Just past the last sequence that this one of dataset_open's paths gave. */
int64_t dataset_path_end(const Dataset *dataset, size_t path);
int32_t dataset_longest(const Dataset *dataset);
int64_t dataset_tokens(const Dataset *dataset);
/* Whether any input was text, which took the tokenizer. */
bool dataset_has_text(const Dataset *dataset);
/* Whether any row was a conversation. */
bool dataset_has_chats(const Dataset *dataset);

/* What the files held, as far as it decides whether a flag did anything. */
typedef struct {
    bool text, chats;
    bool encoded;       /* any file but a shard */
    bool plain_prompts; /* that went through no template */
    bool took_columns, took_system;
    int64_t sequences, paired, desirable, undesirable, prompts; /* before any split: all, and some kinds among them */
} DataKinds;

DataKinds dataset_kinds(const Dataset *dataset);

/* Equal for equal sequences in equal order, wherever the files lie; a resumed run checks it. It reads every token, on
 * all cores. An image counts by its grid, slots and file name, and not by its folder or pixels. */
uint64_t dataset_fingerprint(const Dataset *dataset);
/* Of every byte of the images, in their places; 0 with none. */
uint64_t dataset_image_fingerprint(const Dataset *dataset);
/* Whether image_is_as_in_format_1 holds for all of them. */
bool dataset_images_are_as_in_format_1(const Dataset *dataset, bool blended);

int32_t dataset_length(const Dataset *dataset, int64_t index);
/* Fills dataset_length entries of each array. A target is the id to predict after that token, or NONE. */
void dataset_read(const Dataset *dataset, int64_t index, int32_t *tokens, int32_t *positions, int32_t *targets);
/* Empties `images` and fills it with those of the sequence. */
void dataset_images(const Dataset *dataset, int64_t index, Images *images);
/* Whether its row's label is false. */
bool dataset_is_undesirable(const Dataset *dataset, int64_t index);
/* Of a prompt, whose number counts the rows of all the files. Both it and `path` last as long as the dataset. */
PromptRow dataset_row(const Dataset *dataset, int64_t index, const char **path);
/* The most tiles, and the most images, that any one sequence has. */
int32_t dataset_most_tiles(const Dataset *dataset);
int32_t dataset_most_images(const Dataset *dataset);
