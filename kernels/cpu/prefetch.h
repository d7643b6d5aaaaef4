/* Software prefetching of a matrix, spread evenly over the steps of other work. */
#pragma once

#include "kernels/cpu/vector.h"

enum { CACHE_LINE = 64 };

typedef struct {
    const char *row;
    int64_t offset, row_bytes, stride;
    int64_t lines, pace; /* left in all, and for each step */
} Prefetch;

static inline Prefetch prefetch_of(Tensor source, int64_t steps) {
    int64_t size = (int64_t)dtype_size(source.type);
    if (source.cols == source.stride) {
        source.cols *= source.rows;
        source.rows = 1;
    }
    Prefetch p = {.row = source.data, .row_bytes = source.cols * size, .stride = source.stride * size};
    p.lines = source.rows * ceil_div(p.row_bytes, CACHE_LINE);
    p.pace = ceil_div(p.lines, steps);
    return p;
}

INLINE void prefetch_step(Prefetch *p) {
    for (int64_t count = MIN(p->pace, p->lines); count > 0; count--, p->lines--) {
        if (p->offset >= p->row_bytes) {
            p->offset = 0;
            p->row += p->stride;
        }
        __builtin_prefetch(p->row + p->offset);
        p->offset += CACHE_LINE;
    }
}
