/* A factor for each row, and the gradient of a sigmoid gate. */
#include "tests/kernels/checks.h"

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static void check_factors(const Target *target, Shape shape, int64_t gap, bool shared) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld, %s", shape.rows, shape.cols, shared ? "one factor" : "a factor a row");
    Tensor x = random_tensor(target, shared ? F32 : target->type, shape, gap, 1);
    RowFactors f = {.factors = random_tensor(target, F32, (Shape){shape.rows + 1, 1}, 0, 2)};
    double *want = values_of(target, x), *factors = values_of(target, f.factors);
    if (shared) f.factors.stride = 0;
    for (int64_t i = 0; i < shape.rows * shape.cols; i++) want[i] *= factors[shared ? 0 : i / shape.cols];
    RUN(target->backend, scale_rows, x, x, f);
    expect(target, x, want, "y in place");
}

/* dy is x, so that the sum of their products is more than its rounding. */
static void check_gate(const Target *target, Shape shape, int64_t gap) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld, a sigmoid gate", shape.rows, shape.cols);
    Tensor x = random_tensor(target, target->type, shape, gap, 1), y = gapped_tensor(target, x.type, shape, gap, NULL);
    Tensor gate = random_tensor(target, x.type, (Shape){shape.rows, 1}, gap, 2);
    Tensor dgate = gapped_tensor(target, x.type, (Shape){shape.rows, 1}, gap, NULL);
    double *want = values_of(target, x), *gates = values_of(target, gate), *want_dgate = doubles(shape.rows);
    for (int64_t i = 0; i < shape.rows * shape.cols; i++) {
        double g = gates[i / shape.cols];
        want_dgate[i / shape.cols] += want[i] * want[i] * (sigmoid(g + 1e-6) - sigmoid(g - 1e-6)) / 2e-6;
        want[i] *= sigmoid(g);
    }
    RUN(target->backend, scale_rows, y, x, (RowFactors){.factors = gate, .sigmoid = true});
    RUN(target->backend, sigmoid_gate_gradient, dgate, x, x, gate);
    expect(target, y, want, "y");
    expect(target, dgate, want_dgate, "the gate's gradient");
}

static void test(const Target *target) {
    for (const Shape *shape = awkward_shapes; shape < awkward_shapes + COUNT(awkward_shapes); shape++) {
        if (too_large(target, shape->rows * shape->cols)) continue;
        int64_t gap = shape->cols % 2 ? 1 : 4;
        check_factors(target, *shape, gap, false);
        check_factors(target, *shape, gap, true);
        check_gate(target, *shape, gap);
    }
}

int main(void) { return run_op_test(test); }
