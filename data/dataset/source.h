/* One file of a dataset, of any format, as numbered sequences. */
#pragma once

#include "data/dataset/row_file.h"
#include "data/dataset/stream.h"
#include "data/readers/formats.h"

typedef struct {
    char *name;
    Format format;
    TargetRule target_rule;
    LengthLimits limits;
    TokenStream stream; /* the file fills either this or `rows` */
    RowFile rows;
    SpillBuffer owner; /* of the bytes that they point into */
    int64_t count, tokens;
    size_t path;         /* which of the dataset's paths led to it */
    int64_t rows_before; /* in the dataset's earlier files */
} Source;

/* Needs source_close even after a failure. */
bool source_open(Source *source, const char *path, ReadContext *context, Error *err);
void source_close(Source *source);

bool source_is_stream(const Source *source);
/* What the files held together, in words. Release with free. */
char *sources_describe(const Source *sources, size_t count);

int32_t source_length(const Source *source, int64_t number);
void source_read(const Source *source, int64_t number, int32_t *tokens, int32_t *positions, int32_t *targets);
/* For stored_images_read and stored_images_count. */
Bytes source_images(const Source *source, int64_t number);
/* Zeroed unless the sequence is a prompt. */
PromptRow source_row(const Source *source, int64_t number);
bool source_is_undesirable(const Source *source, int64_t number);
/* In a file of rows: whether this sequence comes from the same row as the one before it. */
bool source_continues(const Source *source, int64_t number);
