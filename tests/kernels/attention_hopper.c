/* What Hopper's attention kernels can get wrong that the portable ones cannot: tiles that hang over a sequence's start,
 * rings that wrap, a maximum that trails, and queues. Each case runs at both head sizes. */
#include "tests/kernels/attention_calls.h"

#include <stdlib.h>

/* Heads and key heads come first. */
static const Case cases[] = {
    {"causal", 1, 1, 0, {{.rows = 650}}, .sight = CAUSAL},
    {"whole tiles", 2, 2, 0, {{.rows = 256}, {.rows = 128}}, .sight = CAUSAL},
    {"short sequences",
     3,
     1,
     0,
     {{.rows = 1}, {.rows = 15}, {.rows = 16}, {.rows = 17}, {.rows = 129}},
     .framed = true},
    {"window", 1, 1, 0, {{.rows = 600}}, WINDOW, .reach = 270},
    {"prefix", 1, 1, 0, {{.rows = 300}, {.rows = 16}}, PREFIX, .reach = 200},
    {"scattered spans", 1, 1, 0, {{.rows = 330}}, .sight = SCATTERED},
    {"cross", 2, 1, 0, {{.rows = 5, .keys = 400}, {.rows = 270, .keys = 9}}, ALL_KEYS, .framed = true},
    {"sharp weights", 1, 1, 0, {{.rows = 400}}, .sharpness = 8},
    {"huge scores", 1, 1, 0, {{.rows = 400}}, .sharpness = 50},
    {"ALiBi", 2, 1, 0, {{.rows = 5}, {.rows = 270}}, .alibi = true},
    {"sinks", 4, 2, 0, {{.rows = 140}, {.rows = 5}}, .sinks = true},
    {"dropout", 2, 1, 0, {{.rows = 5}, {.rows = 270}}, .dropout = 0.25f},
    {"many items", 16, 4, 0, {{.rows = 2000}, {.rows = 77}, {.rows = 1031}}, .large = true},
};

static const Case cases_with_empty_spans[] = {
    {"empty spans", 2, 1, 0, {{.rows = 270}, {.rows = 5}}, .sight = MOSTLY_EMPTY},
    {"empty spans, all extras", 2, 1, 0, {{.rows = 140}}, MOSTLY_EMPTY, 0, 1, 0.1f, true, true, .framed = true},
    {"only empty spans", 2, 1, 0, {{.rows = 140}}, .sight = NO_KEYS},
};

static void check_cases(const Target *t, int head_size) {
    for (size_t i = 0; i < COUNT(cases) + COUNT(cases_with_empty_spans); i++) {
        SCRATCH_SCOPE;
        Case c = i < COUNT(cases) ? cases[i] : cases_with_empty_spans[i - COUNT(cases)];
        c.head_size = head_size;
        if (skips(t, &c)) continue;
        Problem p = make_problem(&c, t->type);
        if (i < COUNT(cases))
            check_case(t, &c, &p);
        else
            check_empty_spans(t, &c, &p);
    }
}

/* The last tile's scores are all about 16 above the first's: under the old top, their weights overflow fp16. */
static void check_late_maximum(const Target *t, int head_size) {
    Case c = {"a late maximum", 1, 1, head_size, {{.rows = 20, .keys = 256}}, .sight = ALL_KEYS};
    Problem p = make_problem(&c, t->type);
    for (int64_t row = 0; row < p.rows; row++) p.q[row * head_size] = 16;
    for (int64_t key = 0; key < p.key_rows; key++) p.k[key * head_size] = key < 128 ? 0 : roundf(1 / p.scale);
    Reference want = solve(&p);
    Call call = run(t, &p, false);
    check_forward(t, &c, &call.forward, &want);
}

static void spoil_rows(float *x, int64_t cols, Segment s) {
    for (int64_t i = s.row * cols; i < (s.row + s.rows) * cols; i++) x[i] = NAN;
}

static void check_among_nan(const Target *t, int head_size, float dropout) {
    Case c = {"between sequences of NaN", 2, 1, head_size, {{.rows = 13}, {.rows = 150}, {.rows = 30}},
              .dropout = dropout};
    Problem all = make_problem(&c, t->type), one = only_sequence(&all, 1);
    for (int i = 0; i <= 2; i += 2) {
        spoil_rows(all.q, width(&all), all.segments[i]);
        spoil_rows(all.dout, width(&all), all.segments[i]);
        spoil_rows(all.k, kv_width(&all), all.segments[i]);
        spoil_rows(all.v, kv_width(&all), all.segments[i]);
    }
    Call packed = run(t, &all, false);
    Segment s = all.segments[1];
    Reference want = solve(&one);
    check_tensor(t, &c, "dq", tensor_rows(packed.grads.dq, s.row, s.rows), want.dq, tolerance(t->type));
    check_tensor(t, &c, "dk", tensor_rows(packed.grads.dk, s.row, s.rows), want.dk, tolerance(t->type));
    check_tensor(t, &c, "dv", tensor_rows(packed.grads.dv, s.row, s.rows), want.dv, tolerance(t->type));
    tap_ok(same_bits(t, run(t, &one, false).forward.out, packed.forward.out, s.row),
           "%s: %s, head size %d: out has the same bits as alone", t->name, c.name, head_size);
}

static void clear(const Target *t, Tensor x) { RUN(t->backend, zero, x.data, tensor_bytes(x)); }

/* There are more items than multiprocessors. The three rounds run plainly, are captured, and are replayed. */
static void check_replays(const Target *t, int head_size) {
    Case c = {"replayed", 1, 1, head_size, {{.rows = 3}, {.rows = 20}, {.rows = 9}}, .sight = CAUSAL};
    c.heads = c.kv_heads = t->backend->device.processors / 2;
    Problem p = make_problem(&c, t->type);
    Reference want = solve(&p);
    Call call = run(t, &p, false);
    for (int round = 0; round < 3; round++) {
        clear(t, call.forward.out);
        clear(t, call.grads.dq);
        clear(t, call.grads.dk);
        clear(t, call.grads.dv);
        if (t->backend->ops->replay(t->backend, head_size)) continue;
        RUN(t->backend, attention, &call.forward);
        RUN(t->backend, attention_backward, &call.grads, &call.forward);
        t->backend->ops->replay_end(t->backend);
    }
    check_forward(t, &c, &call.forward, &want);
    check_backward(t, &c, &p, &call, &want);
}

static void check_deterministic(const Target *t, int head_size) {
    Case c = {"deterministic", 2, 1, head_size, {{.rows = 140}}, .dropout = 0.1f, .alibi = true, .sinks = true};
    Problem p = make_problem(&c, t->type);
    t->backend->deterministic = true;
    Call call = check_case(t, &c, &p);
    tap_ok(isnan(*host_copy(t, call.grads.scratch)), "%s: a deterministic pass leaves the sums of dq alone", t->name);
    t->backend->deterministic = false;
    tap_ok(!isnan(*host_copy(t, run(t, &p, false).grads.scratch)),
           "%s: a pass that is not deterministic uses the sums of dq", t->name);
}

/* The table is of random numbers, which serve as well as angles. */
static void check_rotation(const Target *t, int head_size) {
    Case c = {"RoPE's gradient", 2, 1, head_size, {{.rows = 5}, {.rows = 140}, {.rows = 16}}, .sight = CAUSAL};
    Problem p = make_problem(&c, t->type);
    Reference want = solve(&p);
    const float *table = host_random(F32, p.rows * head_size, 1, 9);
    for (int64_t i = 0, half = head_size / 2; i < p.rows * width(&p); i++) {
        if (i % head_size >= half) continue;
        const float *cosine = table + i / width(&p) * head_size + i % head_size, *sine = cosine + half;
        double first = want.dq[i], second = want.dq[i + half];
        want.dq[i] = first * *cosine + second * *sine;
        want.dq[i + half] = second * *cosine - first * *sine;
    }
    Call call = run(t, &p, false);
    call.grads.cos_sin = device_tensor(t, F32, p.rows, head_size, table);
    RUN(t->backend, attention_backward, &call.grads, &call.forward);
    check_backward(t, &c, &p, &call, &want);
}

/* As in a cross layer, when no row of the batch has an image. */
static void check_no_keys(const Target *t, int head_size) {
    Case c = {"no keys", 2, 1, head_size, {{.rows = 5}}, .sight = NO_KEYS};
    Problem p = make_problem(&c, t->type);
    p.key_rows = p.segments[0].keys = 0;
    Attention a = begin_call(t, &p, false);
    a.plan = device_plan(t, &p, p.segments, false);
    blank_qkv(t, &p, false, &a.q, &a.k, &a.v);
    RUN(t->backend, attention, &a);
    Reference want = solve(&p);
    check_forward(t, &c, &a, &want);
}

/* The last sequence's keys start where k ends, which is outside its tensor map. */
static void check_one_sided(const Target *t, int head_size) {
    Case c = {"only keys, or only queries", 2, 1, head_size, {{.rows = 20}, {.rows = 140}, {.rows = 9}}, .sinks = true};
    Problem p = make_problem(&c, t->type);
    p.segments[1] = (Segment){.row = 20, .keys = 149, .key_base = 20};
    p.segments[2] = (Segment){.row = 20, .rows = 149, .key_base = p.key_rows};
    for (int row = 20; row < p.rows; row++) p.spans[row] = (Span){0};
    check_empty_spans(t, &c, &p);
}

static void test(const Target *t) {
    if (t->backend->device.capability == 90 && t->type != F32 && !getenv("CAUSAL_HOPPER_ATTENTION"))
        tap_ok(for_hopper(t, 64, 0), "%s: its own kernels are in use, which needs 90a in CUDA_ARCHS", t->name);
    for (int head_size = 64; head_size <= 128; head_size *= 2) {
        SCRATCH_SCOPE;
        if (skip_if(!for_hopper(t, head_size, 0), "Hopper's kernels need an sm_90 and a 16-bit type")) continue;
        check_cases(t, head_size);
        check_late_maximum(t, head_size);
        check_among_nan(t, head_size, 0);
        check_among_nan(t, head_size, 0.1f);
        check_replays(t, head_size);
        check_deterministic(t, head_size);
        check_rotation(t, head_size);
        check_no_keys(t, head_size);
        check_one_sided(t, head_size);
    }
}

static void test_turned_off(const Target *t) {
    tap_ok(!for_hopper(t, 64, 0) && t->backend->device.capability == 90,
           "%s: CAUSAL_HOPPER_ATTENTION=0 turns it off, and it is still an sm_90", t->name);
}

int main(void) {
    for_each_target(test);
    for_emulated_hopper(test);
    setenv("CAUSAL_HOPPER_ATTENTION", "0", true);
    for_emulated_hopper(test_turned_off);
    return tap_done();
}
