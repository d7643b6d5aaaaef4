/* Turns a whole file of rows into training sequences, through the cache. */
#pragma once

#include "data/dataset/read_context.h"
#include "data/dataset/sequences.h"
#include "data/readers/rows.h"

/* Counts of rows, and of images. */
typedef struct {
    int64_t of_form[FORM_COUNT];
    int64_t cut;
    int64_t targetless;                             /* which gave no sequence */
    int64_t named_images, images;                   /* those of the rows, and those of them that are in the sequences */
    int64_t marked_bad;                             /* which also gave none */
    int64_t roomless;                               /* prompts that leave no room for an answer, and so gave none */
    int64_t pairs, desirable, undesirable, prompts; /* among the sequences; a pair is two */
    int64_t took_columns, took_system;
    Skipped skipped;
    NameList passed_over;
} RowTally;

typedef struct {
    Sequences sequences;
    RowTally tally;
} RowFile;

void tally_add(RowTally *tally, const RowTally *more);

/* `owner` is as for cache_get. */
bool row_file_load(RowFile *file, SpillBuffer *owner, const char *path, ReadContext *context, Error *err);
/* Takes into use what the cache held for the file, on the terms of a Recipe's `adopt`. */
bool row_file_adopt(RowFile *file, Mapping result, const char *path, const ReadContext *context);
