/* Logit soft-capping, and its gradient. */
#include "tests/kernels/checks.h"

static const float CAP = 30;

static double capped(double x) { return CAP * tanh(x / CAP); }

static void check(const Target *target, Shape shape, float size) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld, up to %g", shape.rows, shape.cols, size);
    int64_t count = shape.rows * shape.cols, gap = shape.cols % 2 ? 1 : 4;
    float *values = host_random(target->type, count, size, 1);
    Tensor x = gapped_tensor(target, target->type, shape, gap, values),
           dy = random_tensor(target, x.type, shape, gap, 2);
    double *want = doubles(count), *want_dx = values_of(target, dy);
    for (int64_t i = 0; i < count; i++) {
        want[i] = capped(values[i]);
        want_dx[i] *= (capped(values[i] + 1e-5) - capped(values[i] - 1e-5)) / 2e-5;
    }
    RUN(target->backend, soft_cap_backward, dy, x, CAP);
    RUN(target->backend, soft_cap, x, x, CAP);
    expect(target, x, want, "y in place");
    expect(target, dy, want_dx, "dx");
}

static void check_extremes(const Target *target) {
    describe(target, "extremes");
    Tensor x = device_tensor(target, target->type, 1, 4, (const float[]){INFINITY, -60000, 0, NAN});
    RUN(target->backend, soft_cap, x, x, CAP);
    const float *got = host_copy(target, x);
    expect_true(got[0] == CAP && got[1] == -CAP && got[2] == 0 && isnan(got[3]), "the cap holds, and NaN passes");
}

static void test(const Target *target) {
    for (const Shape *shape = awkward_shapes; shape < awkward_shapes + COUNT(awkward_shapes); shape++)
        if (!too_large(target, shape->rows * shape->cols)) check(target, *shape, 60);
    check(target, (Shape){3, 40}, 0.01f); /* where tanh by an exponential would cancel */
    check_extremes(target);
}

int main(void) { return run_op_test(test); }
