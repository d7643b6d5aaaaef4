/* A call with no cache, forward and backward, and its checks. */
#pragma once

#include "tests/kernels/attention_cases.h"

typedef struct {
    Attention forward;
    AttentionGrads grads;
    Tensor joined_grads;
} Call;

/* Framed, and with as many keys as queries, the three are columns of one tensor, which is returned. */
static inline Tensor blank_qkv(const Target *t, const Problem *p, bool framed, Tensor *q, Tensor *k, Tensor *v) {
    if (!framed || p->rows != p->key_rows) {
        *k = blank(t, p->key_rows, kv_width(p), framed);
        *v = blank(t, p->key_rows, kv_width(p), false);
        *q = blank(t, p->rows, width(p), framed);
        return *k;
    }
    Tensor joined = blank(t, p->rows, width(p) + 2 * kv_width(p), true);
    *q = tensor_cols(joined, 0, width(p));
    *k = tensor_cols(joined, width(p), kv_width(p));
    *v = tensor_cols(joined, width(p) + kv_width(p), kv_width(p));
    return joined;
}

/* dsinks starts as the sinks themselves, to show that it is added to. */
static inline Call run(const Target *t, const Problem *p, bool framed) {
    Attention a = begin_call(t, p, framed);
    a.plan = device_plan(t, p, p->segments, false);
    blank_qkv(t, p, framed, &a.q, &a.k, &a.v);
    filled(t, a.q, p->q);
    filled(t, a.k, p->k);
    filled(t, a.v, p->v);
    run_forward(t, &a);

    AttentionGrads g = {.dout = filled(t, blank(t, p->rows, width(p), framed), p->dout),
                        .dsinks = copy_if_any(t, p->sinks, p->heads, sizeof(float)),
                        .delta = device_unset(t, F32, p->heads, p->rows).data};
    Tensor joined = blank_qkv(t, p, framed, &g.dq, &g.dk, &g.dv);
    const HopperPlan *hopper = &a.plan.hopper;
    int64_t floats = hopper_scratch(hopper->step_tile_count, hopper->piece_count, p->heads, p->head_size);
    if (floats) g.scratch = device_unset(t, F32, 1, floats);
    int64_t before = wgmma_count();
    RUN(t->backend, attention_backward, &g, &a);
    check_kernels(t, "backward", before, for_hopper(t, p->head_size, p->cap) && p->rows && !t->backend->deterministic);
    return (Call){a, g, joined};
}

/* The rows' terms have either sign and may cancel, so the error is measured against them, and not against their sum. */
static inline void check_dsinks(const Target *t, const Case *c, const Problem *p, const float *dsinks,
                                const Reference *want, double limit) {
    const float *got = host_copy(t, tensor_at(dsinks, F32, 1, p->heads));
    double squares = 0;
    for (int h = 0; h < p->heads; h++) squares += pow((double)got[h] - p->sinks[h] - want->dsinks[h], 2);
    if (!tap_ok(squares <= limit * limit * *want->dsinks_squares, "%s: %s, head size %d: dsinks", t->name, c->name,
                c->head_size))
        tap_note("relative error %.3g, limit %.3g", sqrt(squares / *want->dsinks_squares), limit);
}

/* A score's gradient is a difference, of which one term comes from the rounded output. Sharp weights make the two
 * cancel, so the error grows as the root of the sharpness. */
static inline void check_backward(const Target *t, const Case *c, const Problem *p, const Call *call,
                                  const Reference *want) {
    double limit = tolerance(t->type) * sqrtf(MAX(c->sharpness, 1));
    check_tensor(t, c, "dq", call->grads.dq, want->dq, limit);
    check_tensor(t, c, "dk", call->grads.dk, want->dk, limit);
    check_tensor(t, c, "dv", call->grads.dv, want->dv, limit);
    if (p->sinks) check_dsinks(t, c, p, call->grads.dsinks, want, limit);
}

static inline Call check_case(const Target *t, const Case *c, const Problem *p) {
    Reference want = solve(p);
    Call call = run(t, p, c->framed);
    check_forward(t, c, &call.forward, &want);
    check_backward(t, c, p, &call, &want);
    if (c->framed)
        tap_ok(frame_is_intact(t, call.forward.out) && frame_is_intact(t, call.joined_grads),
               "%s: %s: nothing is written outside the results", t->name, c->name);
    return call;
}

/* One sequence of a problem in self-attention, as a problem of its own. */
static inline Problem only_sequence(const Problem *p, int index) {
    Segment s = p->segments[index];
    Problem one = *p;
    one.segments = host_scratch(1, sizeof(Segment));
    one.segments[0] = (Segment){.rows = s.rows, .keys = s.keys};
    one.segment_count = 1;
    one.rows = one.key_rows = s.rows;
    one.spans += s.row;
    if (one.dropout.row_keys) one.dropout.row_keys += s.row;
    one.q += (int64_t)s.row * width(p);
    one.dout += (int64_t)s.row * width(p);
    one.k += (int64_t)s.row * kv_width(p);
    one.v += (int64_t)s.row * kv_width(p);
    return one;
}

static inline bool same_bits(const Target *t, Tensor alone, Tensor packed, int row) {
    return !memcmp(host_copy(t, alone), host_copy(t, tensor_rows(packed, row, alone.rows)),
                   alone.rows * alone.cols * sizeof(float));
}

/* How many numbers are not 0 in the rows that are not `used`. */
static inline int count_strays(const Target *t, Tensor tensor, const bool *used) {
    const float *x = host_copy(t, tensor);
    int strays = 0;
    for (int64_t i = 0; i < tensor.rows * tensor.cols; i++) strays += !used[i / tensor.cols] && x[i] != 0;
    return strays;
}

static inline void check_empty_spans(const Target *t, const Case *c, const Problem *p) {
    Call call = check_case(t, c, p);
    bool *sees = host_scratch(p->rows, sizeof(bool)), *seen = host_scratch(p->key_rows, sizeof(bool));
    for (const Segment *s = p->segments; s < p->segments + p->segment_count; s++)
        for (int row = s->row; row < s->row + s->rows; row++)
            for (int j = p->spans[row].lo; j < p->spans[row].hi; j++) sees[row] = seen[s->key_base + j] = true;
    int strays = count_strays(t, call.forward.out, sees) + count_strays(t, call.grads.dq, sees) +
                 count_strays(t, call.grads.dk, seen) + count_strays(t, call.grads.dv, seen);
    tap_equal(strays, 0, "%s: %s: rows that are in no pair get exactly 0", t->name, c->name);
}
