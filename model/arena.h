/* A best-fit allocator for the device memory of one lifetime. An arena first measures, in a dry run: it hands out
 * addresses that point nowhere and keeps its peak. Reserving it takes that much real memory, and the same calls then
 * get the same offsets. So running out happens at start-up or never. */
#pragma once

#include "base/memory.h"
#include "kernels/kernels.h"

typedef struct {
    size_t offset, bytes;
} Allocation;

/* Starts zeroed. */
typedef struct {
    Array(Allocation) taken; /* by offset */
    size_t peak;
    Backend *backend; /* this and the rest are set once it is reserved; it is NULL if they are borrowed */
    char *base;
    size_t reserved;
} Arena;

void *arena_take(Arena *arena, size_t bytes);
static inline Tensor arena_tensor(Arena *arena, DType type, int64_t rows, int64_t cols) {
    return tensor_at(arena_take(arena, rows * cols * dtype_size(type)), type, rows, cols);
}
void arena_give(Arena *arena, const void *memory);

/* What the device gives up for an arena that has peaked as this one has. */
size_t arena_footprint(const Arena *arena, const Device *device);
/* Forgets what was taken and backs the peak with zeroed memory. `what` names it in the error. */
bool arena_reserve(Arena *arena, Backend *backend, const char *what, Error *err);
/* Forgets what was taken and backs `bytes` with memory that stays the caller's, and may hold anything. */
void arena_borrow(Arena *arena, void *memory, size_t bytes);
/* Leaves it zeroed, and so measuring again. */
void arena_destroy(Arena *arena);
