#include "model/arena.h"

#include "base/progress.h"

enum { ALIGNMENT = 256 };

/* While measuring, addresses count from here: not NULL, which would mean an absent tensor, and never read. */
static char *const NOWHERE = (char *)0x0100000000000000;

static char *origin(const Arena *arena) { return arena->base ? arena->base : NOWHERE; }

/* The tightest gap that fits, else the end. */
void *arena_take(Arena *arena, size_t bytes) {
    bytes = round_up((int64_t)MAX(bytes, 1), ALIGNMENT);
    size_t count = arena->taken.count, place = count, tightest = SIZE_MAX, end = 0;
    for (size_t i = 0; i < count; i++) {
        size_t gap = arena->taken.at[i].offset - end;
        if (gap >= bytes && gap < tightest) {
            tightest = gap;
            place = i;
        }
        end = arena->taken.at[i].offset + arena->taken.at[i].bytes;
    }
    size_t offset = place ? arena->taken.at[place - 1].offset + arena->taken.at[place - 1].bytes : 0;
    RESERVE(&arena->taken, 1);
    memmove(arena->taken.at + place + 1, arena->taken.at + place, (count - place) * sizeof(Allocation));
    arena->taken.at[place] = (Allocation){offset, bytes};
    arena->taken.count++;
    arena->peak = MAX(arena->peak, offset + bytes);
    REQUIRE(!arena->base || arena->peak <= arena->reserved);
    return origin(arena) + offset;
}

void arena_give(Arena *arena, const void *memory) {
    size_t place = arena->taken.count;
    while (place && origin(arena) + arena->taken.at[place - 1].offset != memory) place--;
    REQUIRE(place);
    memmove(arena->taken.at + place - 1, arena->taken.at + place, (arena->taken.count - place) * sizeof(Allocation));
    arena->taken.count--;
}

size_t arena_footprint(const Arena *arena, const Device *device) {
    return round_up((int64_t)arena->peak, MAX(device->granularity, 1));
}

bool arena_reserve(Arena *arena, Backend *backend, const char *what, Error *err) {
    size_t bytes = MAX(arena->peak, 1);
    char *base = backend->ops->reserve(backend, bytes);
    if (!base)
        return fail(err, NULL, 0, "%s has no room for the %s: %s more is needed", backend->device.name, what,
                    size_label(bytes).text);
    arena_destroy(arena);
    *arena = (Arena){.backend = backend, .base = base, .reserved = bytes};
    return true;
}

void arena_borrow(Arena *arena, void *memory, size_t bytes) {
    arena_destroy(arena);
    *arena = (Arena){.base = memory, .reserved = bytes};
}

void arena_destroy(Arena *arena) {
    if (arena->backend) RUN(arena->backend, release, arena->base, arena->reserved);
    free(arena->taken.at);
    *arena = (Arena){0};
}
