/* The ops around the experts' matmuls: routing, sums of rows, the activation and combining. */
#include "tests/kernels/experts_routing.h"

/* ---- Routing ---- */

static bool holds(const Target *target, const int32_t *device, const int32_t *want, int64_t count) {
    return !memcmp(fetch(target, device, count * sizeof *want), want, count * sizeof *want);
}

static void check_route(const Target *target, Crowd c) {
    describe_crowd(target, c, "route");
    TestRouting t = test_routing(target, c);
    Routing junk = zeroed_routing(c);
    memset(junk.starts, 0x55, (c.experts + 1) * sizeof(int32_t));
    Routing got = routing_on_device(target, junk, t.visits);
    RUN(target->backend, route, &got, t.logits);
    expect_true(holds(target, got.starts, t.host.starts, c.experts + 1), "starts");
    expect_true(holds(target, got.tokens, t.host.tokens, t.visits), "tokens");
    expect_true(holds(target, got.visits, t.host.visits, t.visits), "visits");
    expect(target, tensor_at(got.shares, F32, 1, t.visits),
           values_of(target, tensor_at(t.device.shares, F32, 1, t.visits)), "shares");
}

static void check_not_finite(const Target *target) {
    describe(target, "logits that are not finite");
    const float logits[][4] = {{1, 2, -NAN, 0},
                               {NAN, NAN, NAN, NAN},
                               {0, 1, 2, INFINITY},
                               {-INFINITY, -INFINITY, -INFINITY, -INFINITY},
                               {1, -INFINITY, 0, 1}};
    const int32_t starts[] = {0, 3, 6, 8, 10}, tokens[] = {1, 3, 4, 0, 1, 3, 0, 2, 2, 4};
    const int32_t visits[] = {6, 3, 0, 4, 8, 7, 1, 5, 2, 9};
    Routing got = routing_on_device(target, zeroed_routing((Crowd){5, 4, 2}), 10);
    RUN(target->backend, route, &got, device_tensor(target, target->type, 5, 4, (const float *)logits));
    expect_true(holds(target, got.starts, starts, 5) && holds(target, got.tokens, tokens, 10) &&
                    holds(target, got.visits, visits, 10),
                "the routing is valid");
    const float *shares = fetch(target, got.shares, 10 * sizeof(float));
    bool right = true;
    for (int i = 0; i < 10; i++) right &= i < 8 ? isnan(shares[i]) : fabsf(shares[i] - 0.5f) < 1e-6f;
    expect_true(right, "the shares are NaN where such a logit is chosen");
}

static void check_sum_rows(const Target *target, Crowd c, int64_t C, int64_t gap) {
    describe_crowd(target, c, "sums of rows");
    TestRouting t = test_routing(target, c);
    Tensor x = random_tensor(target, target->type, (Shape){t.visits, C}, gap, 1);
    Tensor totals = random_tensor(target, F32, (Shape){c.experts, C}, gap, 2);
    double *want = values_of(target, totals), *rows = values_of(target, x);
    for (int32_t i = 0; i < t.visits; i++)
        for (int64_t j = 0; j < C; j++) want[t.choices[i] * C + j] += rows[t.host.visits[i] * C + j];
    RUN(target->backend, expert_sum_rows, totals, x, &t.device);
    expect(target, totals, want, "totals");
}

/* ---- The activation ---- */

static double activated(double gate, double up) {
    double g = fmin(gate, 7), u = fmax(-7, fmin(up, 7));
    return (u + 1) * g / (1 + exp(-1.702 * g));
}

/* A difference towards zero, so that a number at its limit has the slope that torch.clamp gives it. */
static double slope_of(double gate, double up, bool of_gate) {
    double step = copysign(1e-8, of_gate ? gate : up);
    return (activated(gate, up) - (of_gate ? activated(gate - step, up) : activated(gate, up - step))) / step;
}

static void check_activation(const Target *target, Shape shape, bool in_place) {
    SCRATCH_SCOPE;
    describe(target, "activation of %ld x %ld%s", shape.rows, shape.cols, in_place ? ", in place" : "");
    int64_t count = shape.rows * shape.cols;
    float *values = host_random(target->type, 2 * count, 10, 1);
    for (int64_t i = 4; i < 2 * count; i += 37) values[i] = copysignf(7, values[i]);
    Tensor x = device_tensor(target, target->type, shape.rows, 2 * shape.cols, values);
    Tensor y = device_unset(target, target->type, shape.rows, shape.cols),
           dy = random_tensor(target, x.type, shape, 0, 2);
    Tensor dx = in_place ? x : device_unset(target, x.type, x.rows, x.cols);
    double *want = doubles(count), *want_dx = doubles(2 * count), *from_above = values_of(target, dy);
    for (int64_t i = 0; i < count; i++) want[i] = activated(values[2 * i], values[2 * i + 1]);
    for (int64_t i = 0; i < 2 * count; i++)
        want_dx[i] = from_above[i / 2] * slope_of(values[i & ~1], values[i | 1], i % 2 == 0);
    RUN(target->backend, expert_activation, y, x);
    RUN(target->backend, expert_activation_backward, dx, dy, x);
    expect(target, y, want, "y");
    expect(target, dx, want_dx, "dx");
}

static void check_activation_of_extremes(const Target *target) {
    describe(target, "activation of extremes");
    const float values[] = {NAN, 1, 1, NAN, -60000, 1, INFINITY, -INFINITY};
    Tensor y = device_unset(target, target->type, 1, 4);
    RUN(target->backend, expert_activation, y, device_tensor(target, target->type, 1, 8, values));
    const float *got = host_copy(target, y);
    expect_true(isnan(got[0]) && isnan(got[1]), "NaN passes the clamps");
    expect_true(got[2] == 0 && fabs(got[3] - activated(7, -7)) < 0.01, "large numbers stay finite");
}

/* ---- Combining ---- */

typedef struct {
    TestRouting t;
    int64_t C;
    double *logits, *x, *dy, *y;
} Mixture;

static void mix(const Mixture *m, bool weighted) {
    const Routing *r = &m->t.host;
    memset(m->y, 0, m->t.tokens * m->C * sizeof(double));
    for (int64_t n = 0, K = r->chosen; n < m->t.tokens; n++) {
        double shares[MAX_CHOSEN];
        softmax_of_chosen(shares, m->logits + n * r->experts, m->t.choices + n * K, r->chosen);
        for (int64_t k = 0; k < K; k++)
            for (int64_t j = 0; j < m->C; j++)
                m->y[n * m->C + j] += (weighted ? shares[k] : 1) * m->x[r->visits[n * K + k] * m->C + j];
    }
}

static double loss(const void *context) {
    const Mixture *m = context;
    mix(m, true);
    double total = 0;
    for (int64_t i = 0; i < m->t.tokens * m->C; i++) total += m->y[i] * m->dy[i];
    return total;
}

/* A token's loss is the sum of share_k * gain_k, where gain_k is dy . x at its k-th visit. */
static void mix_backward(double *dx, double *dlogits, const Mixture *m) {
    const Routing *r = &m->t.host;
    for (int64_t i = 0; i < m->t.visits; i++) {
        int64_t n = i / r->chosen, at = r->visits[i] * m->C;
        double gain = 0;
        for (int64_t j = 0; j < m->C; j++) gain += m->dy[n * m->C + j] * m->x[at + j];
        for (int64_t j = 0; j < m->C; j++) dx[at + j] = r->shares[i] * m->dy[n * m->C + j];
        for (int64_t k = n * r->chosen; k < (n + 1) * r->chosen; k++)
            dlogits[n * r->experts + m->t.choices[k]] += gain * r->shares[i] * ((k == i) - (double)r->shares[k]);
    }
}

static void check_combine(const Target *target, Crowd c, int64_t C, int64_t gap, bool by_differences) {
    describe_crowd(target, c, by_differences ? "finite differences of combine" : "combine");
    Mixture m = {test_routing(target, c), C, .y = doubles(c.tokens * C)};
    Shape of_tokens = {c.tokens, C}, of_visits = {m.t.visits, C};
    Tensor x = random_tensor(target, target->type, of_visits, gap, 1),
           dy = random_tensor(target, x.type, of_tokens, gap, 2);
    m.logits = values_of(target, m.t.logits);
    m.x = values_of(target, x);
    m.dy = values_of(target, dy);
    for (int weighted = 0; weighted < 2; weighted++) {
        Tensor y = gapped_tensor(target, x.type, of_tokens, gap, NULL);
        RUN(target->backend, combine, y, x, &m.t.device, weighted);
        mix(&m, weighted);
        expect(target, y, m.y, weighted ? "weighted sum" : "plain sum");
    }
    Tensor dx = gap ? gapped_tensor(target, x.type, of_visits, gap, NULL) : x;
    Tensor dlogits = gapped_tensor(target, x.type, (Shape){c.tokens, c.experts}, gap, NULL);
    RUN(target->backend, combine_backward,
        &(CombineBackward){.dx = dx, .dlogits = dlogits, .dy = dy, .x = x, .routing = m.t.device});
    double *want_dx = doubles(m.t.visits * C), *want_dlogits = doubles((int64_t)c.tokens * c.experts);
    mix_backward(want_dx, want_dlogits, &m);
    expect(target, dx, want_dx, "dx");
    expect(target, dlogits, want_dlogits, "dlogits");
    if (by_differences) expect_slopes(target, dx, m.x, loss, &m, "x");
    if (by_differences) expect_slopes(target, dlogits, m.logits, loss, &m, "logits");
}

static void test(const Target *target) {
    const Crowd crowds[] = {{0, 4, 2},  {1, 1, 1},    {1, 32, 4},
                            {5, 7, 7},  {33, 33, 3},  {3, MAX_EXPERTS, MAX_CHOSEN},
                            {70, 6, 1}, {301, 40, 4}, {2500, 128, 4}};
    for (size_t i = 0; i < COUNT(crowds); i++) {
        for (Crowd c = crowds[i]; c.spread <= SPARSE; c.spread++) {
            SCRATCH_SCOPE;
            if (too_large(target, (int64_t)c.tokens * c.experts)) continue;
            check_route(target, c);
            bool odd = c.spread % 2;
            if (c.experts > 33 && too_slow(target)) continue;
            check_sum_rows(target, c, odd ? 33 : 136, odd ? 1 : 8);
            check_combine(target, c, odd ? 33 : 136, odd ? 1 : 8 * (c.spread == LOPSIDED), false);
        }
    }
    check_combine(target, (Crowd){2, 8, 4}, 2880, 0, false);
    check_combine(target, (Crowd){3, 5, 3}, 19, 0, true);
    check_not_finite(target);
    for (size_t i = 0; i < COUNT(awkward_shapes); i++)
        for (int in_place = 0; in_place < 2; in_place++)
            if (!too_large(target, awkward_shapes[i].rows * awkward_shapes[i].cols))
                check_activation(target, awkward_shapes[i], in_place);
    check_activation_of_extremes(target);
}

int main(void) { return run_op_test(test); }
