/* Preference pairs: rows with "chosen" and "rejected". Those are strings or lists of messages, which either answer the
 * row's prompt or begin with it. Each side is read as a row of a prompt and its completion is. */
#pragma once

#include "data/examples/example.h"

typedef enum { SIDE_CHOSEN, SIDE_REJECTED, SIDE_COUNT } Side;

bool row_is_pair(Json row, const EncodeContext *encoder);
/* It has one sequence at most. */
bool example_for_side(Example *example, Json row, Side side, const EncodeContext *encoder);
