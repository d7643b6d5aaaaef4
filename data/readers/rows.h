/* Reads a file of rows one at a time, in bounded memory: JSON Lines or one JSON array, compact or pretty-printed, or
 * a table. In a folder, each text file is a row. */
#pragma once

#include "data/readers/columns.h"
#include "data/readers/input.h"

typedef struct RowReader RowReader;
typedef struct Table Table;

typedef enum {
    ROW_READ,
    ROW_BAD,    /* this row is broken, and the next one can still be read */
    ROW_FAILED, /* nothing more can be read */
    ROW_END,
} RowStatus;

/* "-" is standard input. The rows come as examples are made of them: out of OpenAI's batch form, and with the columns.
 */
RowReader *rows_open_with(const char *path, RowOptions options, Error *err);
static inline RowReader *rows_open(const char *path, Error *err) { return rows_open_with(path, (RowOptions){0}, err); }
/* On ROW_READ the caller owns row->object; row->path lasts until rows_close, and row->err is `err`. */
RowStatus rows_next(RowReader *reader, Json *row, Error *err);
/* Whether rows_next would return without waiting for a pipe's writer. */
bool rows_ready(RowReader *reader);
InputExtent rows_extent(const RowReader *reader);
/* Whether a regular file has a header with the columns asked for. Spreadsheets name a table with tabs .txt. */
bool rows_file_is_table(const char *path, RowOptions options);

/* What is in no row, among all that has been read so far. */
typedef struct {
    int64_t title_lines; /* above a table's header */
    int64_t files;       /* in a folder, that are not text */
} Skipped;

Skipped rows_skipped(const RowReader *reader);
/* Appends `before` and "passed over ...", unless there is nothing to tell. */
void rows_describe_unused(Text *text, const char *before, const NameList *fields, Skipped skipped);

void rows_close(RowReader *reader);

/* A longer row ends the reading. */
enum { ROW_SIZE_LIMIT = 64 << 20 };

/* rows_next in two halves, so that other threads can do the parsing. */
typedef struct {
    const char *text; /* lasts until the next call on the reader */
    size_t size;
    const char *path;
    int64_t line;
    const Table *table; /* if the text is its cells */
    const char *doubt;  /* why those cannot be trusted, if so */
    bool is_document;   /* the text is a whole file's, and not JSON */
    RowOptions options;
} RawRow;

/* Never ROW_BAD. */
RowStatus rows_next_raw(RowReader *reader, RawRow *raw, Error *err);
static inline size_t without_trailing_blanks(const char *text, size_t size) {
    while (size && is_json_blank(text[size - 1])) size--;
    return size;
}
/* After a failure the row has no object. */
bool row_parse(Json *row, RawRow raw, Error *err);
/* Whether row_parse made it of a table's record, so that a null is an empty cell. */
bool row_is_record(Json row);
