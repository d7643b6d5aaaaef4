/* From a one-line description of an attention call to its inputs, on the host and on a target, and its checks. */
#pragma once

#include "tests/kernels/attention_reference.h"
#include "tests/support/tap.h"

#include <string.h>

typedef enum { CAUSAL, WINDOW, PREFIX, ALL_KEYS, SCATTERED, MOSTLY_EMPTY, NO_KEYS } Sight;

typedef struct {
    int rows;   /* 0 ends a list */
    int cached; /* tokens before the first query */
    int keys;   /* 0: cached + rows */
} Sequence;

typedef struct {
    const char *name;
    int heads, kv_heads, head_size;
    Sequence sequences[10];
    Sight sight;
    int reach;       /* of a window or a prefix */
    float sharpness; /* multiplies the scores; 0 stands for 1 */
    float dropout;
    bool alibi, sinks;
    bool framed; /* tensors have strides, and NaN all around them */
    bool large;  /* too slow for the emulator */
    float cap;
} Case;

/* ---- On the host ---- */

static inline Span span_of(const Case *c, int slot, int keys) {
    int a = (int)(random_bits(1, slot) % (keys + 1)), b = (int)(random_bits(2, slot) % (keys + 1));
    switch (c->sight) {
    case CAUSAL: return (Span){0, slot + 1};
    case WINDOW: return (Span){MAX(0, slot + 1 - c->reach), slot + 1};
    case PREFIX: return (Span){0, MIN(keys, MAX(slot + 1, c->reach))};
    case ALL_KEYS: return (Span){0, keys};
    case SCATTERED: return slot / TILE % 2 ? (Span){MIN(a, b) / 4, MAX(a, b) / 4} : (Span){MIN(a, b), MAX(a, b)};
    case MOSTLY_EMPTY: return slot % 3 || slot / TILE == 1 ? (Span){a, a} : (Span){slot / 2, slot + 1};
    default: return (Span){0, 0};
    }
}

static inline void lay_out_sequences(Problem *p, const Case *c) {
    p->segments = host_scratch(COUNT(c->sequences), sizeof(Segment));
    for (const Sequence *s = c->sequences; s->rows; s++) {
        int keys = s->keys ? s->keys : s->cached + s->rows;
        p->segments[p->segment_count++] =
            (Segment){.row = p->rows, .rows = s->rows, .slot = s->cached, .keys = keys, .key_base = p->key_rows};
        p->rows += s->rows;
        p->key_rows += keys;
    }
    p->spans = host_scratch(p->rows, sizeof(Span));
    for (const Segment *s = p->segments; s < p->segments + p->segment_count; s++)
        for (int i = 0; i < s->rows; i++) p->spans[s->row + i] = span_of(c, s->slot + i, s->keys);
}

static inline void add_extras(Problem *p, const Case *c) {
    if (c->sinks) p->sinks = host_random(F32, p->heads, 3, 5);
    if (c->alibi) p->slopes = host_scratch(p->heads, sizeof(float));
    for (int h = 0; p->slopes && h < p->heads; h++) p->slopes[h] = exp2f(-1 - 7.0f * (float)h / (float)p->heads);
    if (c->dropout == 0) return;
    uint32_t *row_keys = host_scratch(p->rows, sizeof(uint32_t));
    for (int row = 0; row < p->rows; row++) row_keys[row] = random_bits(6, row);
    p->dropout = (Dropout){c->dropout, 7, row_keys};
}

/* Scores deviate by about 1.2 times the sharpness. The scale is not the usual one, so that none can assume it. */
static inline Problem make_problem(const Case *c, DType type) {
    Problem p = {.heads = c->heads, .kv_heads = c->kv_heads, .head_size = c->head_size, .cap = c->cap};
    lay_out_sequences(&p, c);
    p.scale = 0.9f / sqrtf((float)c->head_size);
    p.q = host_random(type, (int64_t)p.rows * width(&p), 2 * MAX(c->sharpness, 1), 1);
    p.k = host_random(type, (int64_t)p.key_rows * kv_width(&p), 2, 2);
    p.v = host_random(type, (int64_t)p.key_rows * kv_width(&p), 1, 3);
    p.dout = host_random(type, (int64_t)p.rows * width(&p), 1, 4);
    add_extras(&p, c);
    return p;
}

/* ---- On a target ---- */

enum { FRAME_COLS = 8 };

/* A tensor of NaN. A frame is TILE rows above and below it, and FRAME_COLS columns on either side. */
static inline Tensor blank(const Target *t, int64_t rows, int64_t cols, bool framed) {
    if (!framed) return device_unset(t, t->type, rows, cols);
    Tensor whole = device_unset(t, t->type, TILE + rows + TILE, FRAME_COLS + cols + FRAME_COLS);
    return tensor_cols(tensor_rows(whole, TILE, rows), FRAME_COLS, cols);
}

static inline Tensor filled(const Target *t, Tensor to, const float *values) {
    void *row = host_scratch(to.cols, dtype_size(to.type));
    for (int64_t r = 0; r < to.rows; r++) {
        convert_numbers(row, to.type, values + r * to.cols, F32, to.cols);
        RUN(t->backend, upload, tensor_row(to, r), row, to.cols * dtype_size(to.type));
    }
    return to;
}

static inline void *copy_if_any(const Target *t, const void *host, int count, size_t size) {
    return host && count ? device_copy(t, host, count * size) : NULL;
}

static inline bool for_hopper(const Target *t, int head_size, float cap) {
    return !cap && hopper_serves(t->backend, t->type, head_size);
}

/* Every size that one warp takes, and then a few wide ones. */
static inline int next_head_size(int size) { return size + (size <= 256 ? 8 : 120); }

static inline bool is_emulated_hopper(const Target *t) { return t->emulated && t->backend->device.capability == 90; }

/* The emulator has no time for large cases, nor for those that its small sm_90 would run just as its sm_80 does. */
static inline bool skips(const Target *t, const Case *c) {
    bool as_on_sm80 = t->abridged && is_emulated_hopper(t) && !for_hopper(t, c->head_size, c->cap);
    return skip_if(as_on_sm80, "the emulated sm_80 runs the same kernels") || (c->large && too_slow(t));
}

static inline const void *place_on_target(void *target, const void *list, size_t bytes) {
    return device_copy(target, list, bytes);
}

static inline TilePlan device_plan(const Target *t, const Problem *p, const Segment *segments, bool paged) {
    AttentionRequest request = {.type = t->type,
                                .heads = p->heads,
                                .kv_heads = p->kv_heads,
                                .head_size = p->head_size,
                                .paged = paged,
                                .portable = p->cap,
                                .place = place_on_target,
                                .context = (void *)t};
    Backend planner = backend_counting(t->backend);
    planner.deterministic = false; /* so that the ops themselves must keep off the atomics */
    return attention_plan(&planner, &request, segments, p->segment_count, p->spans);
}

/* All of a call but q, k, v and the plan. */
static inline Attention begin_call(const Target *t, const Problem *p, bool framed) {
    return (Attention){
        .out = blank(t, p->rows, width(p), framed),
        .lse = device_unset(t, F32, p->heads, p->rows).data,
        .head_size = p->head_size,
        .scale = p->scale,
        .cap = p->cap,
        .slopes = copy_if_any(t, p->slopes, p->heads, sizeof(float)),
        .sinks = copy_if_any(t, p->sinks, p->heads, sizeof(float)),
        .dropout = {p->dropout.rate, p->dropout.site, copy_if_any(t, p->dropout.row_keys, p->rows, sizeof(uint32_t))},
    };
}

/* ---- Checks ---- */

/* Defined only by the emulator. */
extern int64_t emu_wgmma_count __attribute__((weak));
static inline int64_t wgmma_count(void) { return &emu_wgmma_count ? emu_wgmma_count : 0; }

/* Of a pass that began at this count. */
static inline void check_kernels(const Target *t, const char *pass, int64_t before, bool hoppers) {
    if (!is_emulated_hopper(t)) return;
    tap_equal(wgmma_count() > before, hoppers, "%s: %s kernels do the %s pass", t->name,
              hoppers ? "Hopper's" : "the portable", pass);
}

/* Rows that decode have a kernel of their own, unless there is dropout: then the portable one takes the whole call. */
static inline void run_forward(const Target *t, const Attention *a) {
    int64_t before = wgmma_count(), singles = a->plan.single_count;
    RUN(t->backend, attention, a);
    check_kernels(t, "forward", before,
                  for_hopper(t, a->head_size, a->cap) && a->q.rows > singles && !(singles && a->dropout.rate > 0));
}

/* In 16 bits, twice the unit roundoff: the weights are rounded once, and so is the result. */
static inline double tolerance(DType type) { return type == F32 ? 1e-5 : type == BF16 ? 0x1p-7 : 0x1p-10; }

static inline void check_close(const Target *t, const Case *c, const char *what, const float *got, const double *want,
                               int64_t count, double limit) {
    float *rounded = host_scratch(count, sizeof(float));
    for (int64_t i = 0; i < count; i++) rounded[i] = (float)want[i];
    tap_close(got, rounded, count, limit, "%s: %s, head size %d: %s", t->name, c->name, c->head_size, what);
}

static inline void check_tensor(const Target *t, const Case *c, const char *what, Tensor got, const double *want,
                                double limit) {
    check_close(t, c, what, host_copy(t, got), want, got.rows * got.cols, limit);
}

static inline void check_forward(const Target *t, const Case *c, const Attention *a, const Reference *want) {
    check_tensor(t, c, "out", a->out, want->out, tolerance(t->type));
    int64_t count = c->heads * a->q.rows;
    float *lse = host_copy(t, tensor_at(a->lse, F32, 1, count));
    for (int64_t i = 0; i < count; i++)
        if (lse[i] == INFINITY && want->lse[i] == INFINITY) {
            lse[i] = 0;
            want->lse[i] = 0;
        }
    check_close(t, c, "lse", lse, want->lse, count, tolerance(F32));
}

/* Of a tensor from blank(): whether its frame is still NaN. */
static inline bool frame_is_intact(const Target *t, Tensor inner) {
    Tensor whole = inner;
    whole.data = (char *)inner.data - (TILE * inner.stride + FRAME_COLS) * dtype_size(inner.type);
    whole.rows += TILE + TILE;
    whole.cols = whole.stride;
    const float *all = host_copy(t, whole);
    for (int64_t i = 0; i < whole.rows * whole.cols; i++) {
        int64_t row = i / whole.cols - TILE, col = i % whole.cols - FRAME_COLS;
        if ((row < 0 || row >= inner.rows || col < 0 || col >= inner.cols) && !isnan(all[i])) return false;
    }
    return true;
}
