/* A routing's optional parts: shares of the softmax over all experts, the experts' scales, and the balancing loss. The
 * gradients are compared with finite differences of the whole mixture. */
#include "tests/kernels/experts_routing.h"

enum { C = 8, SEQUENCES = 2 };
static const float SLOPE_SCALE = 0.75f;

typedef struct {
    TestRouting t;
    bool over_all;
    BalancedRows sequences[SEQUENCES];
    double *logits, *scales, *x, *dy; /* inputs */
    double *y, *losses;
} Mixture;

static double probability(const Mixture *m, int64_t n, int32_t e) {
    const double *logits = m->logits + n * m->t.host.experts;
    double total = 0;
    for (int32_t other = 0; other < m->t.host.experts; other++) total += exp(logits[other]);
    return exp(logits[e]) / total;
}

static double balancing(const Mixture *m, BalancedRows rows) {
    int64_t K = m->t.host.chosen, end = rows.first + rows.count;
    double loss = 0;
    for (int64_t choice = rows.first * K; choice < end * K; choice++)
        for (int64_t n = rows.first; n < end; n++) loss += rows.weight * probability(m, n, m->t.choices[choice]);
    return loss;
}

static double loss(const void *context) {
    const Mixture *m = context;
    const Routing *r = &m->t.host;
    double total = 0;
    memset(m->y, 0, sizeof(double) * m->t.tokens * C);
    for (int64_t n = 0, K = r->chosen; n < m->t.tokens; n++) {
        const int32_t *choices = m->t.choices + n * K;
        double shares[MAX_CHOSEN];
        softmax_of_chosen(shares, m->logits + n * r->experts, choices, r->chosen);
        for (int64_t k = 0; k < K; k++) {
            double weight = m->scales[choices[k]] * (m->over_all ? probability(m, n, choices[k]) : shares[k]);
            for (int64_t j = 0; j < C; j++) m->y[n * C + j] += weight * m->x[(int64_t)r->visits[n * K + k] * C + j];
        }
        for (int64_t j = 0; j < C; j++) total += m->y[n * C + j] * m->dy[n * C + j];
    }
    for (int i = 0; i < SEQUENCES; i++) total += SLOPE_SCALE * (m->losses[i] = balancing(m, m->sequences[i]));
    return total;
}

static Tensor zeros(const Target *target, int64_t rows, int64_t cols) {
    return device_tensor(target, F32, rows, cols, host_scratch(rows * cols, sizeof(float)));
}

static void check(const Target *target, Crowd c, bool over_all) {
    SCRATCH_SCOPE;
    describe_crowd(target, c, over_all ? "shares over all" : "shares over the chosen");
    DType type = target->type;
    Mixture m = {test_routing(target, c),
                 over_all,
                 {{0, 1, 0.5f}, {1, c.tokens - 1, 0.25f}},
                 .y = doubles((int64_t)c.tokens * C),
                 .losses = doubles(SEQUENCES)};
    Tensor scales = random_tensor(target, F32, (Shape){1, c.experts}, 0, 3),
           load = zeros(target, c.tokens, 2L * c.experts);
    CombineBackward op = {.dx = device_unset(target, type, m.t.visits, C),
                          .dlogits = device_unset(target, type, c.tokens, c.experts),
                          .dy = random_tensor(target, type, (Shape){c.tokens, C}, 0, 2),
                          .x = random_tensor(target, type, (Shape){m.t.visits, C}, 0, 1),
                          .routing = m.t.device,
                          .dscales = device_unset(target, type, c.tokens, c.experts),
                          .slopes = tensor_cols(load, 0, c.experts),
                          .slope_scale = device_copy(target, &SLOPE_SCALE, sizeof SLOPE_SCALE)};
    Routing *r = &op.routing;
    r->probabilities = device_unset(target, F32, c.tokens, c.experts).data;
    r->gains = device_unset(target, F32, c.tokens, c.chosen).data;
    r->over_all = over_all;
    r->load = load.data;
    r->scales = scales.data;
    m.logits = values_of(target, m.t.logits);
    m.scales = values_of(target, scales);
    m.x = values_of(target, op.x);
    m.dy = values_of(target, op.dy);
    loss(&m);

    Tensor y = device_unset(target, type, c.tokens, C), losses = device_unset(target, F32, 1, SEQUENCES);
    RUN(target->backend, route, r, m.t.logits);
    RUN(target->backend, combine, y, op.x, r, true);
    expect(target, y, m.y, "y");
    RUN(target->backend, balance,
        &(Balance){.losses = losses.data,
                   .load = load,
                   .sequences = device_copy(target, m.sequences, sizeof m.sequences),
                   .count = SEQUENCES});
    expect(target, losses, m.losses, "the balancing losses");

    RUN(target->backend, combine_backward, &op);
    expect_slopes(target, op.dx, m.x, loss, &m, "dx");
    expect_slopes(target, op.dlogits, m.logits, loss, &m, "dlogits");
    Tensor dscales = device_unset(target, type, 1, c.experts), total = zeros(target, 1, c.experts);
    RUN(target->backend, sum_rows, total, op.dscales);
    RUN(target->backend, copy_rows, &(CopyRows){.to = dscales, .from = total, .count = 1});
    expect_slopes(target, dscales, m.scales, loss, &m, "the scales' gradient");
}

static void test(const Target *target) {
    const Crowd crowds[] = {{2, 3, 1}, {7, 5, 2}, {3, 70, 3}};
    for (size_t i = 0; i < 2 * COUNT(crowds); i++) check(target, crowds[i / 2], i % 2);
}

int main(void) { return run_op_test(test); }
