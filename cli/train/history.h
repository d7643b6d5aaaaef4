/* The curves of a run so far, for its chart, its model card and the note at its end. */
#pragma once

#include "base/memory.h"

typedef struct {
    float step, value;
} Point;
typedef Array(Point) Curve;

typedef enum {
    CURVE_LOSS,
    CURVE_VAL_LOSS,
    CURVE_VAL_ACCURACY,
    CURVE_RATE,
    CURVE_GRAD_NORM,
    CURVE_REWARD,
    CURVE_VAL_REWARD,
    CURVE_VAL_REWARD_ACCURACY,
    CURVE_COUNT
} CurveKind;

/* Starts zeroed. */
typedef struct {
    Curve curves[CURVE_COUNT];
} History;

/* Passes over a metric that has no curve. */
void history_add(History *history, const char *metric, Point point);
/* NAN if that step has none. */
double history_at(const History *history, CurveKind kind, int64_t step);
/* Says so if the validation loss ends while it is still falling fast, or after it has turned up; and if no reward has
 * given a gradient. */
void history_note_trend(const History *history, bool keeps_best);
void history_free(History *history);
