/* OUT/samples.jsonl: a line for each answer that a step has sampled. Like the metrics it is only appended to, and a
 * resumed run cuts it back to its step. */
#pragma once

#include "base/json.h"

#include <stdio.h>

#define SAMPLES_NAME "samples.jsonl"

/* Zeroed, it is a run's that samples nothing, and the calls below do nothing. */
typedef struct {
    const char *folder;
    FILE *lines;
} SampleLog;

/* Goes on after this step, or starts afresh at 0. End with sample_log_close, whatever happens. */
bool sample_log_open(SampleLog *log, const char *folder, int64_t step, Error *err);
bool sample_log_add(SampleLog *log, int64_t step, json_object *const *samples, size_t count, Error *err);
/* Puts the lines on disk. */
bool sample_log_sync(SampleLog *log, Error *err);
void sample_log_close(SampleLog *log);
