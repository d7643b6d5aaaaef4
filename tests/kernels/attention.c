/* Attention with no cache, forward and backward. */
#include "kernels/cpu/level.h"
#include "tests/kernels/attention_calls.h"

/* Heads, key heads and head size come first. */
static const Case cases[] = {
    {"one token", 1, 1, 64, {{.rows = 1}}, .sinks = true},
    {"causal", 1, 1, 64, {{.rows = 200}}, .sight = CAUSAL},
    {"causal", 1, 1, 128, {{.rows = 150}}, .sight = CAUSAL},
    {"causal", 1, 1, 256, {{.rows = 100}}, .sight = CAUSAL},
    {"packed", 1, 1, 64, {{.rows = 1}, {.rows = 63}, {.rows = 65}, {.rows = 2}, {.rows = 64}}, .sight = CAUSAL},
    {"packed", 1, 1, 128, {{.rows = 129}, {.rows = 17}, {.rows = 128}, {.rows = 191}}, .sight = CAUSAL},
    {"window of 4", 2, 1, 16, {{.rows = 16}}, WINDOW, .reach = 4},
    {"window of 100", 1, 1, 32, {{.rows = 270}}, WINDOW, .reach = 100},
    {"prefix", 1, 1, 32, {{.rows = 150}, {.rows = 16}}, PREFIX, .reach = 70},
    {"both ways", 1, 1, 72, {{.rows = 81}, {.rows = 64}}, .sight = ALL_KEYS},
    {"scattered spans", 1, 1, 64, {{.rows = 200}}, .sight = SCATTERED},
    {"cross", 2, 1, 32, {{.rows = 5, .keys = 130}, {.rows = 70, .keys = 9}}, .sight = ALL_KEYS},
    {"cross, scattered", 1, 1, 128, {{.rows = 70, .keys = 140}, {.rows = 3, .keys = 300}}, .sight = SCATTERED},
    {"huge scores", 1, 1, 64, {{.rows = 140}}, .sharpness = 50},
    {"groups of 1", 11, 11, 8, {{.rows = 20}}, .sight = CAUSAL},
    {"groups of 2", 4, 2, 16, {{.rows = 70}}, .sight = CAUSAL},
    {"groups of 3", 9, 3, 16, {{.rows = 20}}, .sight = CAUSAL},
    {"groups of 7", 14, 2, 8, {{.rows = 20}}, .sight = CAUSAL},
    {"groups of 8", 8, 1, 8, {{.rows = 35}}, .sight = CAUSAL},
    {"joined, among NaN", 2, 1, 40, {{.rows = 3}, {.rows = 70}}, .framed = true},
    {"cross, among NaN", 2, 2, 136, {{.rows = 9, .keys = 37}}, ALL_KEYS, .framed = true},
    {"ALiBi", 2, 2, 32, {{.rows = 5}, {.rows = 135}}, .alibi = true},
    {"ALiBi far ahead", 1, 1, 32, {{.rows = 5, .keys = 256}}, ALL_KEYS, .alibi = true, .sharpness = 4},
    {"sinks", 4, 2, 32, {{.rows = 66}, {.rows = 5}}, .sinks = true},
    {"dropout", 2, 1, 32, {{.rows = 5}, {.rows = 135}}, .dropout = 0.25f},
    {"all extras", 2, 1, 64, {{.rows = 7}, {.rows = 135}}, WINDOW, 130, 1, 0.1f, true, true, .framed = true},
    {"all extras", 2, 1, 128, {{.rows = 7}, {.rows = 70}}, WINDOW, 40, 1, 0.1f, true, true, .framed = true},
    {"all extras", 2, 1, 256, {{.rows = 7}, {.rows = 70}}, WINDOW, 40, 1, 0.1f, true, true, .framed = true},
    {"all extras", 2, 1, 512, {{.rows = 7}, {.rows = 70}}, WINDOW, 40, 1, 0.1f, true, true, .framed = true},
    {"wide groups", 4, 2, 320, {{.rows = 1}, {.rows = 18}}, .sight = SCATTERED},
    {"soft cap", 2, 1, 64, {{.rows = 70}}, .sight = CAUSAL, .cap = 1.5f},
    {"soft cap, dropout and sinks", 2, 1, 128, {{.rows = 70}}, WINDOW, 40, .dropout = 0.1f, .sinks = true, .cap = 2},
    {"Gemma 2's soft cap", 1, 1, 256, {{.rows = 40}}, .sharpness = 20, .cap = 50},
    {"soft cap", 1, 1, 512, {{.rows = 20}}, .sight = CAUSAL, .cap = 1.5f},
    {"long", 8, 1, 512, {{.rows = 600}, {.rows = 33}}, .large = true},
    {"long", 12, 4, 64, {{.rows = 1024}, {.rows = 333}}, .large = true},
    {"long", 4, 2, 128, {{.rows = 700}, {.rows = 1100}}, WINDOW, .reach = 600, .large = true},
};

static const Case cases_with_empty_spans[] = {
    {"empty spans", 2, 1, 32, {{.rows = 140}, {.rows = 5}}, .sight = MOSTLY_EMPTY},
    {"empty spans, all extras", 2, 1, 80, {{.rows = 140}}, MOSTLY_EMPTY, 0, 1, 0.1f, true, true, .framed = true},
    {"empty spans", 1, 1, 264, {{.rows = 70}}, .sight = MOSTLY_EMPTY},
    {"only empty spans", 2, 1, 32, {{.rows = 70}}, .sight = NO_KEYS},
};

static void test_cases(const Target *t) {
    for (const Case *c = cases; c < cases + COUNT(cases); c++) {
        SCRATCH_SCOPE;
        if (skips(t, c)) continue;
        Problem p = make_problem(c, t->type);
        check_case(t, c, &p);
    }
}

static void test_head_sizes(const Target *t) {
    for (int size = 8; size <= MAX_HEAD_SIZE; size = next_head_size(size)) {
        SCRATCH_SCOPE;
        Case c = {"every size", 2, 1, size, {{.rows = too_slow(t) ? 37 : 150}}, .sight = CAUSAL};
        Problem p = make_problem(&c, t->type);
        check_case(t, &c, &p);
    }
}

static void test_empty_spans(const Target *t) {
    for (const Case *c = cases_with_empty_spans; c < cases_with_empty_spans + COUNT(cases_with_empty_spans); c++) {
        Problem p = make_problem(c, t->type);
        check_empty_spans(t, c, &p);
    }
}

static void test_packing_changes_no_bit(const Target *t) {
    Case c = {"", 2, 1, 32, {{.rows = 13}, {.rows = 135}, {.rows = 30}}, .dropout = 0.1f, .alibi = true, .sinks = true};
    Problem all = make_problem(&c, t->type), one = only_sequence(&all, 1);
    Call packed = run(t, &all, false), alone = run(t, &one, false);
    int row = all.segments[1].row;
    tap_ok(same_bits(t, alone.forward.out, packed.forward.out, row) &&
               same_bits(t, alone.grads.dq, packed.grads.dq, row) &&
               same_bits(t, alone.grads.dk, packed.grads.dk, row) && same_bits(t, alone.grads.dv, packed.grads.dv, row),
           "%s: a sequence gives the same bits alone and packed", t->name);
}

/* With the limit of a GPU in bf16. Sharp scores are left out, since these inputs are rounded too. */
static void test_bf16_tiles(const Target *t) {
    if (skip_if(is_gpu(&t->backend->device) || !cpu_level(t->backend)->bf16_tile_matmul, "it is no CPU with fast bf16"))
        return;
    cpu_allow_bf16_attention(t->backend, true);
    for (const Case *c = cases; c < cases + COUNT(cases); c++) {
        SCRATCH_SCOPE;
        if (c->large || c->sharpness > 1 || c->sinks) continue;
        Problem p = make_problem(c, F32);
        Reference want = solve(&p);
        Call call = run(t, &p, c->framed);
        check_tensor(t, c, "out in bf16", call.forward.out, want.out, tolerance(BF16));
        check_tensor(t, c, "dq in bf16", call.grads.dq, want.dq, tolerance(BF16));
        check_tensor(t, c, "dk in bf16", call.grads.dk, want.dk, tolerance(BF16));
        check_tensor(t, c, "dv in bf16", call.grads.dv, want.dv, tolerance(BF16));
    }
    test_packing_changes_no_bit(t);
    cpu_allow_bf16_attention(t->backend, false);
}

static bool is_finite(const Target *t, Tensor tensor) {
    const float *x = host_copy(t, tensor);
    for (int64_t i = 0; i < tensor.rows * tensor.cols; i++)
        if (!isfinite(x[i])) return false;
    return true;
}

/* Loss scaling counts on it. */
static void test_overflow_shows(const Target *t) {
    Case c = {"", 1, 1, 64, {{.rows = 40}}, .sight = CAUSAL};
    Problem p = make_problem(&c, t->type);
    p.dout[20 * 64 + 5] = INFINITY;
    AttentionGrads g = run(t, &p, false).grads;
    tap_ok(!is_finite(t, g.dq) && !is_finite(t, g.dk) && !is_finite(t, g.dv), "%s: an infinite dout shows", t->name);
    if (t->type != F16) return;
    p.dout = host_random(F16, (int64_t)p.rows * width(&p), 60000, 8);
    p.v = host_random(F16, (int64_t)p.rows * width(&p), 100, 9);
    g = run(t, &p, false).grads;
    tap_ok(!is_finite(t, g.dq) && !is_finite(t, g.dk), "%s: gradients too large for the type are not clamped", t->name);
}

static void test_no_rows(const Target *t) {
    Case c = {"no rows", 2, 1, 64, .sinks = true};
    Problem p = make_problem(&c, t->type);
    const float *dsinks = host_copy(t, tensor_at(run(t, &p, false).grads.dsinks, F32, 1, p.heads));
    tap_close(dsinks, p.sinks, p.heads, 0, "%s: a call with no rows adds nothing to dsinks", t->name);
}

static double loss(const Problem *p) {
    const double *out = solve(p).out;
    double sum = 0;
    for (int i = 0; i < p->rows * width(p); i++) sum += out[i] * p->dout[i];
    return sum;
}

static void check_differences(const Target *t, const Case *c, const Problem *p, const char *what, float *x,
                              const double *want, int count) {
    float *slopes = host_scratch(count, sizeof(float));
    for (int i = 0; i < count; i++) {
        float middle = x[i], above = middle + 0x1p-11f, below = middle - 0x1p-11f;
        x[i] = above;
        double rise = loss(p);
        x[i] = below;
        slopes[i] = (float)((rise - loss(p)) / ((double)above - below));
        x[i] = middle;
    }
    check_close(t, c, what, slopes, want, count, 1e-6);
}

/* Of the reference itself, which is the same for every target. */
static void test_reference(const Target *t) {
    static bool done;
    if (done) return;
    done = true;
    Case c = {"finite differences", 4, 2, 8, {{.rows = 6}, {.rows = 3}}, WINDOW, 4, 1, 0.25f, true, .sinks = true};
    Problem p = make_problem(&c, F32);
    Reference want = solve(&p);
    check_differences(t, &c, &p, "dq", p.q, want.dq, p.rows * width(&p));
    check_differences(t, &c, &p, "dk", p.k, want.dk, p.rows * kv_width(&p));
    check_differences(t, &c, &p, "dv", p.v, want.dv, p.rows * kv_width(&p));
    check_differences(t, &c, &p, "dsinks", p.sinks, want.dsinks, p.heads);
    p.slopes = NULL;
    p.cap = 1.5f;
    check_differences(t, &c, &p, "dq under a cap", p.q, solve(&p).dq, p.rows * width(&p));
}

int main(void) {
    for_each_target(test_reference);
    for_each_target(test_cases);
    for_each_target(test_head_sizes);
    for_each_target(test_empty_spans);
    for_each_target(test_packing_changes_no_bit);
    for_each_target(test_bf16_tiles);
    for_each_target(test_overflow_shows);
    for_each_target(test_no_rows);
    for_emulated_hopper(test_cases);
    for_emulated_hopper(test_overflow_shows);
    for_emulated_hopper(test_no_rows);
    return tap_done();
}
