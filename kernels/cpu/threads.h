/* How an op is split into workers for the thread pool. Who computes what depends only on the sizes and the thread
 * count, or else does not change any sum, so reruns agree bit for bit. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/kernels.h"

enum { SCRATCH_FLOATS = 1 << 19 };

/* Which matmuls may round their operands to BF16 or integers: none, as a back end opens; those whose weights are in
 * 16 bits or fewer; or all. */
typedef enum { ROUND_NEVER, ROUND_WITH_NARROW_WEIGHTS, ROUND_ALWAYS } Rounding;

static inline bool rounding_covers(Rounding rounding, DType weights) {
    return rounding >= (weights == F32 ? ROUND_ALWAYS : ROUND_WITH_NARROW_WEIGHTS);
}

typedef struct {
    Backend backend;
    Ops ops;
    const struct Level *level;
    Rounding rounding;
    bool bf16_attention; /* its tiles may be rounded, except in decoding */
    float *workspace;    /* SCRATCH_FLOATS for each thread */
} Cpu;

typedef struct {
    int index, count;
    float *scratch;         /* this worker's own */
    _Atomic int64_t *items; /* how many the workers have taken */
} Worker;

typedef struct {
    int64_t begin, end;
} Range;

/* Work is counted in elements that a simple loop passes over. Less than this is not worth waking threads for. */
enum { PARALLEL_WORK = 1 << 15 };

/* Calls `task` for as many workers as there are threads, or for one if the work is little, with subnormals taken as
 * zeros. Workers may run one after another, so none may wait for another.
 * Tasks of equal work have the same workers, and one finds in the scratch what the last left there. */
typedef void Task(const void *job, Worker worker);
void run_task(Backend *backend, Task *task, const void *job, int64_t work);

/* For work of uneven size: the workers of a task get 0, 1, 2 and so on between them, each number once. */
static inline int64_t next_item(Worker w) { return (*w.items)++; }

/* The grain of a parallel_for over rows of this width, for work that belongs to no back end, such as loading. */
static inline int64_t grain_of_rows(int64_t cols) { return ceil_div(PARALLEL_WORK, MAX(cols, 1)); }

/* Part `index` of [0, total) cut into `count` nearly equal parts, at multiples of `unit`. */
static inline Range part_of(int64_t total, int64_t unit, int index, int count) {
    int64_t units = ceil_div(total, unit);
    return (Range){MIN(total, units * index / count * unit), MIN(total, units * (index + 1) / count * unit)};
}

static inline Range share_of_rows(Worker w, int64_t rows) { return part_of(rows, 1, w.index, w.count); }
/* In whole cache lines of floats. */
static inline Range share_of_numbers(Worker w, int64_t count) { return part_of(count, 16, w.index, w.count); }

static inline float *scratch_of(Worker w, int index) { return w.scratch + (int64_t)(index - w.index) * SCRATCH_FLOATS; }

static inline float *float_row(Tensor t, int64_t row) { return (float *)t.data + row * t.stride; }

/* A reduction: runs a task whose workers each call give_sum, which uses the start of the scratch, and adds in order. */
double sum_over_workers(Backend *backend, Task *task, const void *job, int64_t work);
static inline void give_sum(Worker w, double sum) { __builtin_memcpy(w.scratch, &sum, sizeof sum); }
