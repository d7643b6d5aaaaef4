/* kl_divergence: the losses and the gradient in both directions, and the padding of the vocabulary. */
#include "tests/kernels/checks.h"

static const float SCALE = 48;

typedef struct {
    Shape shape;
    int64_t stride;
    double *logits, *teacher; /* with the stride */
    bool reverse;
} Reference;

static double log_total(const double *x, int64_t count) {
    double top = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++) top = fmax(top, x[i]);
    for (int64_t i = 0; i < count; i++) total += exp(x[i] - top);
    return top + log(total);
}

/* `slopes` is optional. */
static double row_loss(const Reference *r, int64_t row, double *slopes) {
    const double *x = r->logits + row * r->stride, *y = r->teacher + row * r->stride;
    double x_shift = log_total(x, r->shape.cols), y_shift = log_total(y, r->shape.cols), loss = 0;
    for (int64_t i = 0; i < r->shape.cols; i++) {
        double q = exp(x[i] - x_shift), p = exp(y[i] - y_shift);
        if (q) loss += r->reverse ? q * log(q / p) : p * log(p / q);
    }
    for (int64_t i = 0; slopes && i < r->shape.cols; i++) {
        double q = exp(x[i] - x_shift), p = exp(y[i] - y_shift);
        if (q) slopes[i] = SCALE * (r->reverse ? q * (log(q / p) - loss) : q - p);
    }
    return loss;
}

static double scaled_loss(const void *context) {
    const Reference *r = context;
    double total = 0;
    for (int64_t row = 0; row < r->shape.rows; row++) total += SCALE * row_loss(r, row, NULL);
    return total;
}

/* The padding holds NaN, which must not reach any result. Every third row lies far from 0, and has a -inf. */
static Tensor padded_logits(const Target *target, DType type, const Reference *r, uint32_t seed) {
    float *values = host_random(type, r->shape.rows * r->stride, 6, seed);
    for (int64_t row = 0; row < r->shape.rows; row++) {
        float *x = values + row * r->stride;
        for (int64_t i = 0; i < r->stride; i++) x[i] = i >= r->shape.cols ? NAN : row % 3 == 2 ? x[i] + 120 : x[i];
        if (row % 3 == 2) x[1] = -INFINITY;
    }
    return device_tensor(target, type, r->shape.rows, r->stride, values);
}

static void check(const Target *target, DType teacher_type, Shape shape, int64_t stride, bool reverse) {
    SCRATCH_SCOPE;
    describe(target, "%s, %ld x %ld, stride %ld, a teacher in %s", reverse ? "reverse" : "forward", shape.rows,
             shape.cols, stride, dtype_name(teacher_type));
    Reference r = {.shape = shape, .stride = stride, .reverse = reverse};
    Tensor padded = padded_logits(target, target->type, &r, 1), teacher = padded_logits(target, teacher_type, &r, 2);
    r.logits = values_of(target, padded);
    r.teacher = values_of(target, teacher);
    double *want = doubles(shape.rows), *slopes = doubles(shape.rows * stride);
    for (int64_t row = 0; row < shape.rows; row++) want[row] = row_loss(&r, row, slopes + row * stride);
    const void *before = fetch(target, padded.data, tensor_bytes(padded));
    KlDivergence op = {.logits = tensor_cols(padded, 0, shape.cols),
                       .teacher = tensor_cols(teacher, 0, shape.cols),
                       .reverse = reverse};
    for (int with_gradient = 0; with_gradient < 2; with_gradient++) {
        expect_true(!memcmp(before, fetch(target, padded.data, tensor_bytes(padded)), tensor_bytes(padded)),
                    "the logits stay until a gradient is asked for");
        Tensor losses = device_unset(target, F32, 1, shape.rows);
        op.losses = losses.data;
        if (with_gradient) op.gradient_scale = device_copy(target, &SCALE, sizeof SCALE);
        RUN(target->backend, kl_divergence, &op);
        expect(target, losses, want, with_gradient ? "losses" : "losses alone");
    }
    expect(target, padded, slopes, "gradient, and zeros in the padding");
    if (shape.rows * stride < 200) expect_slopes(target, padded, r.logits, scaled_loss, &r, "finite differences");
}

static void check_not_finite(const Target *target, bool reverse) {
    describe(target, "%s, logits that are not finite", reverse ? "reverse" : "forward");
    Tensor losses = device_unset(target, F32, 1, 3);
    RUN(target->backend, kl_divergence,
        &(KlDivergence){.losses = losses.data,
                        .logits = device_tensor(target, target->type, 3, 2, (float[]){1, NAN, 1, 2, 1, 2}),
                        .teacher = device_tensor(target, target->type, 3, 2, (float[]){1, 2, INFINITY, 2, 2, 1}),
                        .reverse = reverse});
    const float *got = host_copy(target, losses);
    expect_true(!isfinite(got[0]) && !isfinite(got[1]) && isfinite(got[2]), "spoil their own row's loss");
}

static void test(const Target *target) {
    for (int reverse = 0; reverse < 2; reverse++) {
        for (const Shape *shape = awkward_shapes; shape < awkward_shapes + COUNT(awkward_shapes); shape++) {
            if (too_large(target, shape->rows * shape->cols)) continue;
            check(target, target->type, *shape, shape->cols, reverse);
            check(target, target->type == BF16 ? F16 : target->type, *shape, round_up(shape->cols + 1, 64), reverse);
        }
        if (!too_slow(target)) check(target, target->type, (Shape){3, 50257}, 50304, reverse);
        check_not_finite(target, reverse);
    }
}

int main(void) { return run_op_test(test); }
