/* The token cache: keeps what was made from a large data file, to be mapped now and by later runs.
 *
 * The folder is $CAUSAL_CACHE/tokens, or else causal.c/tokens under $XDG_CACHE_HOME or ~/.cache. It has at most one
 * entry for each data file, named after the file's real path. An entry is used only if it was made from the same bytes
 * (by their hash: no time stamp is trusted) and settings, and is itself unchanged. What is small, or came from a pipe,
 * is not kept. */
#pragma once

#include "data/dataset/spill_buffer.h"

/* Changes with the layout of an entry, and with any rule for turning rows or texts into tokens. */
enum { CACHE_FORMAT = 5 };

/* In bytes of results: a dataset holds this much in memory, and beyond that any result of up to CACHE_SMALL_RESULT. */
enum { CACHE_ALLOWANCE = 4 << 20, CACHE_SMALL_RESULT = 64 << 10 };

/* For the files of one dataset. It can be closed while their results are in use. */
typedef struct {
    char *folder; /* NULL if no variable gives one */
    size_t allowance;
    bool tidied;
} Cache;

Cache cache_open(void);
void cache_close(Cache *cache);

typedef struct {
    const char *path;
    const char *settings; /* all that shapes the result, other than the file's bytes */
    void *job;
    /* Reads the file and writes the result. It may stop early once the spill buffer has a failure. */
    void (*make)(void *job, SpillBuffer *result, Error *err);
    /* Takes these bytes into use, if they are safe to read, whoever wrote them, and still true of any other files that
     * they came from. They start on a multiple of 8. */
    bool (*adopt)(void *job, Mapping result);
} Recipe;

/* Ends with a successful `adopt`, or fails. `owner` then holds the bytes; it needs spill_free in either case. */
bool cache_get(Cache *cache, SpillBuffer *owner, Recipe recipe, Error *err);
