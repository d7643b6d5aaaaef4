/* cross_entropy: the losses, the gradient, and the padding of the vocabulary. */
#include "tests/kernels/checks.h"

static const float SCALE = 48;

typedef struct {
    Shape shape;
    int64_t stride;
    double *logits; /* with the stride */
    int32_t *targets;
} Reference;

static double log_total(const Reference *r, int64_t row) {
    const double *x = r->logits + row * r->stride;
    double top = -INFINITY, total = 0;
    for (int64_t i = 0; i < r->shape.cols; i++) top = fmax(top, x[i]);
    for (int64_t i = 0; i < r->shape.cols; i++) total += exp(x[i] - top);
    return top + log(total);
}

static double row_loss(const Reference *r, int64_t row) {
    return log_total(r, row) - r->logits[row * r->stride + r->targets[row]];
}

static double scaled_loss(const void *context) {
    const Reference *r = context;
    double total = 0;
    for (int64_t row = 0; row < r->shape.rows; row++) total += SCALE * row_loss(r, row);
    return total;
}

static double *gradient(const Reference *r) {
    double *want = doubles(r->shape.rows * r->stride);
    for (int64_t row = 0; row < r->shape.rows; row++) {
        double shift = log_total(r, row);
        for (int64_t i = 0, at = row * r->stride; i < r->shape.cols; i++, at++)
            want[at] = SCALE * (exp(r->logits[at] - shift) - (i == r->targets[row]));
    }
    return want;
}

/* The padding holds NaN, which must not reach any result. Every third row lies far from 0, and has a -inf. */
static Tensor padded_logits(const Target *target, DType type, Reference *r) {
    int64_t N = r->shape.rows, V = r->shape.cols;
    float *values = host_random(type, N * r->stride, 6, 1);
    r->targets = host_scratch(N, sizeof(int32_t));
    for (int64_t row = 0; row < N; row++) {
        float *x = values + row * r->stride;
        r->targets[row] = (int32_t)(row == 0 ? V - 1 : (row - 1) * 31 % V);
        for (int64_t i = 0; i < r->stride; i++)
            x[i] = i >= V ? NAN : row % 3 == 2 ? x[i] + (row % 2 ? -120.0f : 120.0f) : x[i];
        if (row % 3 == 2 && V > 1) x[(r->targets[row] + 1) % V] = -INFINITY;
    }
    Tensor logits = device_tensor(target, type, N, r->stride, values);
    r->logits = values_of(target, logits);
    return logits;
}

static Tensor run(const Target *target, Tensor logits, const int32_t *targets, const float *weights,
                  bool with_gradient) {
    Tensor losses = device_unset(target, F32, 1, logits.rows);
    RUN(target->backend, cross_entropy, losses.data, logits,
        device_copy(target, targets, logits.rows * sizeof *targets),
        weights ? device_copy(target, weights, logits.rows * sizeof *weights) : NULL,
        with_gradient ? device_copy(target, &SCALE, sizeof SCALE) : NULL);
    return losses;
}

static void check(const Target *target, DType type, Shape shape, int64_t stride) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld in %s, stride %ld", shape.rows, shape.cols, dtype_name(type), stride);
    Reference r = {.shape = shape, .stride = stride};
    Tensor padded = padded_logits(target, type, &r), logits = tensor_cols(padded, 0, shape.cols);
    double *want = doubles(shape.rows);
    for (int64_t row = 0; row < shape.rows; row++) want[row] = row_loss(&r, row);
    const void *before = fetch(target, padded.data, tensor_bytes(padded));
    expect(target, run(target, logits, r.targets, NULL, false), want, "losses alone");
    expect_true(!memcmp(before, fetch(target, padded.data, tensor_bytes(padded)), tensor_bytes(padded)),
                "the logits stay");
    expect(target, run(target, logits, r.targets, NULL, true), want, "losses");
    expect(target, padded, gradient(&r), "gradient, and zeros in the padding");
    if (shape.rows * stride < 200) expect_slopes(target, padded, r.logits, scaled_loss, &r, "finite differences");
}

static void check_weights(const Target *target, DType type) {
    static const float weights[] = {-2.5f, 0, 1, 0.25f};
    describe(target, "weights in %s", dtype_name(type));
    Reference r = {.shape = {COUNT(weights), 33}, .stride = 64};
    Tensor padded = padded_logits(target, type, &r);
    double losses[COUNT(weights)], *slopes = gradient(&r);
    for (int64_t row = 0; row < r.shape.rows; row++) losses[row] = row_loss(&r, row);
    for (int64_t i = 0; i < r.shape.rows * r.stride; i++) slopes[i] *= weights[i / r.stride];
    expect(target, run(target, tensor_cols(padded, 0, r.shape.cols), r.targets, weights, true), losses,
           "leave the losses");
    expect(target, padded, slopes, "multiply each row's gradient");
}

static void check_not_finite(const Target *target, DType type) {
    describe(target, "logits in %s that are not finite", dtype_name(type));
    Tensor logits = device_tensor(target, type, 3, 3, (float[]){1, 2, NAN, 1, INFINITY, 3, 1, 2, 3});
    const float *losses = host_copy(target, run(target, logits, (int32_t[]){0, 0, 0}, NULL, true)),
                *got = host_copy(target, logits);
    expect_true(isnan(losses[0]) && !isfinite(losses[1]) && isfinite(losses[2]), "spoil their own row's loss");
    expect_true(isnan(got[0] + got[1] + got[2]) && isnan(got[3] + got[4] + got[5]) && isfinite(got[6]),
                "spoil their own row's gradient");
}

static void check_type(const Target *target, DType type) {
    for (const Shape *shape = awkward_shapes; shape < awkward_shapes + COUNT(awkward_shapes); shape++) {
        if (too_large(target, shape->rows * shape->cols)) continue;
        check(target, type, *shape, shape->cols);
        check(target, type, *shape, round_up(shape->cols + 1, 64));
    }
    check(target, type, (Shape){too_slow(target) ? 1 : 7, 50257}, 50304);
    if (!too_slow(target)) check(target, type, (Shape){3, 262145}, 262272);
    check_weights(target, type);
    check_not_finite(target, type);
}

static void test(const Target *target) {
    check_type(target, target->type);
    if (target->type == BF16) check_type(target, F32);
}

int main(void) { return run_op_test(test); }
