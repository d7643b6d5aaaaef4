/* add_norm and its backward pass. */
#include "tests/kernels/checks.h"

static const float EPS = 0.01f; /* large, so that leaving it out shows */

typedef struct {
    const char *name;
    NormKind kind;
    bool no_y, branch, bias, in_place, add, frozen, wide_y, adds_to_y;
    float rate, offset;
} Case;

static const Case cases[] = {
    {"LayerNorm alone", NORM_LAYER, .bias = true},
    {"RMSNorm alone", NORM_RMS, .add = true},
    {"LayerNorm with dropout", NORM_LAYER, .branch = true, .bias = true, .add = true, .rate = 0.2f},
    {"LayerNorm in place, no bias", NORM_LAYER, .branch = true, .in_place = true, .add = true},
    {"RMSNorm in place, with a bias", NORM_RMS, .branch = true, .bias = true, .in_place = true, .rate = 0.4f},
    {"RMSNorm with an offset", NORM_RMS, .branch = true, .offset = 1},
    {"LayerNorm into F32", NORM_LAYER, .bias = true, .wide_y = true},
    {"RMSNorm added to F32", NORM_RMS, .wide_y = true, .adds_to_y = true, .offset = 1},
    {"frozen RMSNorm", NORM_RMS, .branch = true, .frozen = true},
    {"the sum alone", .no_y = true, .branch = true, .add = true, .rate = 0.3f},
};

typedef struct {
    Case c;
    Shape shape;
    TestDropout dropout;
    double *x, *branch, *weight, *bias, *dy, *earlier_y; /* inputs */
    double *sum, *normalised, *rstd, *y;                 /* what the forward pass makes */
} Reference;

static void forward_row(const Reference *r, int64_t row) {
    int64_t C = r->shape.cols, first = row * C;
    double mean = 0, variance = 0;
    for (int64_t i = first; i < first + C; i++) {
        r->sum[i] = r->x[i] + (r->branch ? r->branch[i] * dropout_factor(r->dropout.host, row, i - first) : 0);
        if (r->c.kind == NORM_LAYER) mean += r->sum[i] / (double)C;
    }
    for (int64_t i = first; i < first + C; i++) variance += pow(r->sum[i] - mean, 2) / (double)C;
    r->rstd[row] = 1 / sqrt(variance + EPS);
    for (int64_t i = first; r->weight && i < first + C; i++) {
        r->normalised[i] = (r->sum[i] - mean) * r->rstd[row];
        r->y[i] = (r->c.offset + r->weight[i - first]) * r->normalised[i] + (r->bias ? r->bias[i - first] : 0);
        if (r->earlier_y) r->y[i] += r->earlier_y[i];
    }
}

static void forward(const Reference *r) {
    for (int64_t row = 0; row < r->shape.rows; row++) forward_row(r, row);
}

typedef struct {
    double *dsum, *dbranch, *dweight, *dbias;
} Gradients;

static void backward_row(Gradients g, const Reference *r, int64_t row) {
    int64_t C = r->shape.cols, first = row * C;
    double mean = 0, along = 0;
    for (int64_t i = first; r->dy && i < first + C; i++) {
        if (r->c.kind == NORM_LAYER) mean += r->dy[i] * (r->c.offset + r->weight[i - first]) / (double)C;
        along += r->dy[i] * (r->c.offset + r->weight[i - first]) * r->normalised[i] / (double)C;
        if (g.dweight) g.dweight[i - first] += r->dy[i] * r->normalised[i];
        if (g.dbias) g.dbias[i - first] += r->dy[i];
    }
    for (int64_t i = first; i < first + C; i++) {
        if (r->dy)
            g.dsum[i] +=
                r->rstd[row] * (r->dy[i] * (r->c.offset + r->weight[i - first]) - mean - along * r->normalised[i]);
        g.dbranch[i] = g.dsum[i] * dropout_factor(r->dropout.host, row, i - first);
    }
}

/* Runs the op and the reference, on a stream whose numbers lie around `centre`. */
static AddNorm run_forward(const Target *target, Reference *r, float centre) {
    Shape shape = r->shape, vector = {1, shape.cols};
    int64_t count = shape.rows * shape.cols;
    float *x = host_random(F32, count, 1, 1);
    for (int64_t i = 0; i < count; i++) x[i] += centre;
    r->dropout = test_dropout(target, r->c.rate, shape.rows);
    AddNorm op = {.x = gapped_tensor(target, F32, shape, 0, x),
                  .norm = {.kind = r->c.kind, .eps = EPS, .offset = r->c.offset},
                  .dropout = r->dropout.device};
    if (r->c.branch) op.branch = random_tensor(target, target->type, shape, 0, 2);
    if (r->c.branch) op.sum = r->c.in_place ? op.x : gapped_tensor(target, F32, shape, 0, NULL);
    if (!r->c.no_y) op.y = gapped_tensor(target, r->c.wide_y ? F32 : target->type, shape, 0, NULL);
    if (!r->c.no_y) op.norm.weight = random_tensor(target, F32, vector, 0, 3);
    if (r->c.bias) op.norm.bias = random_tensor(target, F32, vector, 0, 4);
    op.adds = r->c.adds_to_y;
    if (op.adds) op.y = random_tensor(target, F32, shape, 0, 9);
    if (op.adds) r->earlier_y = values_of(target, op.y);
    r->x = values_of(target, op.x);
    r->branch = values_of(target, op.branch);
    r->weight = values_of(target, op.norm.weight);
    r->bias = values_of(target, op.norm.bias);
    r->sum = doubles(count);
    r->normalised = doubles(count);
    r->y = doubles(count);
    r->rstd = doubles(shape.rows);
    forward(r);
    if (op.y.data) op.amax = unmeasured(target);
    RUN(target->backend, add_norm, &op);
    return op;
}

/* The weights' gradients start as `scale` times something. */
static AddNormBackward backward_op(const Target *target, Reference *r, const AddNorm *f, float scale) {
    Shape shape = r->shape, vector = {1, shape.cols};
    AddNormBackward op = {.add = r->c.add, .norm = f->norm, .dropout = f->dropout};
    op.dsum = r->c.add ? random_tensor(target, F32, shape, 0, 5) : gapped_tensor(target, F32, shape, 0, NULL);
    if (!r->c.no_y) op.dy = random_tensor(target, target->type, shape, 0, 6);
    if (!r->c.no_y) op.sum = r->c.branch ? f->sum : f->x;
    if (r->c.branch) op.dbranch = r->c.in_place ? op.dy : gapped_tensor(target, target->type, shape, 0, NULL);
    if (!r->c.no_y && !r->c.frozen)
        op.dweight = gapped_tensor(target, F32, vector, 0, host_random(F32, shape.cols, scale, 7));
    if (r->c.bias) op.dbias = gapped_tensor(target, F32, vector, 0, host_random(F32, shape.cols, scale, 8));
    r->dy = values_of(target, op.dy);
    return op;
}

static void check_backward(const Target *target, Reference *r, const AddNorm *f) {
    AddNormBackward op = backward_op(target, r, f, 1);
    int64_t count = r->shape.rows * r->shape.cols;
    Gradients want = {op.add ? values_of(target, op.dsum) : doubles(count), doubles(count),
                      values_of(target, op.dweight), values_of(target, op.dbias)};
    for (int64_t row = 0; row < r->shape.rows; row++) backward_row(want, r, row);
    if (op.dy.data && !r->c.frozen && !f->adds) op.y = gapped_tensor(target, target->type, r->shape, 0, NULL);
    if (op.dbranch.data && !r->c.in_place) op.dbranch_sum = random_tensor(target, F32, (Shape){1, r->shape.cols}, 0, 9);
    if (op.dbranch.data && op.dy.data) op.amax = unmeasured(target);
    double *sum = values_of(target, op.dbranch_sum);
    RUN(target->backend, add_norm_backward, &op);
    if (op.y.data) expect(target, op.y, r->y, "y again");
    if (sum) expect(target, op.dbranch_sum, plus_rows(sum, values_of(target, op.dbranch), r->shape), "dbranch's sum");
    expect_amax(target, op.amax, want.dbranch, count);
    expect(target, op.dsum, want.dsum, "dsum");
    if (op.dbranch.data) expect(target, op.dbranch, want.dbranch, "dbranch");
    if (want.dweight) expect(target, op.dweight, want.dweight, "dweight");
    if (want.dbias) expect(target, op.dbias, want.dbias, "dbias");
}

static void check(const Target *target, Case c, Shape shape) {
    SCRATCH_SCOPE;
    /* One column's LayerNorm has no gradient at all, and rounding cannot be measured against nothing. */
    if (shape.cols == 1) c.add = true;
    describe(target, "%s, %ld x %ld", c.name, shape.rows, shape.cols);
    Reference r = {.c = c, .shape = shape};
    AddNorm op = run_forward(target, &r, 0.25f);
    if (op.sum.data) expect(target, op.sum, r.sum, "sum");
    if (op.y.data) expect(target, op.y, r.y, "y");
    expect_amax(target, op.amax, r.y, shape.rows * shape.cols);
    check_backward(target, &r, &op);
}

static double loss(const void *context) {
    const Reference *r = context;
    forward(r);
    double total = 0;
    for (int64_t i = 0; i < r->shape.rows * r->shape.cols; i++) total += r->y[i] * r->dy[i];
    return total;
}

static void check_slopes(const Target *target, NormKind kind) {
    describe(target, "finite differences of %s", kind == NORM_RMS ? "RMSNorm" : "LayerNorm");
    Reference r = {.c = {.kind = kind, .branch = true, .bias = true, .rate = 0.25f, .offset = 0.5f}, .shape = {3, 19}};
    AddNorm f = run_forward(target, &r, 0.25f);
    AddNormBackward op = backward_op(target, &r, &f, 0);
    RUN(target->backend, add_norm_backward, &op);
    expect_slopes(target, op.dsum, r.x, loss, &r, "x");
    expect_slopes(target, op.dbranch, r.branch, loss, &r, "branch");
    expect_slopes(target, op.dweight, r.weight, loss, &r, "weight");
    expect_slopes(target, op.dbias, r.bias, loss, &r, "bias");
}

/* Rounding the mean to F32 costs about 1e-4 here. A variance taken as E[x^2] - E[x]^2 would have no digit right. */
static void check_large_mean(const Target *target) {
    describe(target, "LayerNorm of numbers near 1000");
    Reference r = {.c = cases[0], .shape = {4, 768}};
    AddNorm op = run_forward(target, &r, 1000);
    expect_within(target, op.y, r.y, tolerance_of(target->type) + 5e-4, "y");
}

static void check_not_finite(const Target *target, NormKind kind) {
    describe(target, "NaN in a row of %s", kind == NORM_RMS ? "RMSNorm" : "LayerNorm");
    const float x[] = {1, NAN, 3, 4, 5, 6};
    AddNorm op = {.y = device_unset(target, target->type, 2, 3),
                  .x = device_tensor(target, F32, 2, 3, x),
                  .norm = {.weight = device_tensor(target, F32, 1, 3, x + 3), .kind = kind, .eps = EPS}};
    RUN(target->backend, add_norm, &op);
    const float *y = host_copy(target, op.y);
    expect_true(isnan(y[0]) && isnan(y[2]) && isfinite(y[3] + y[4] + y[5]), "fills that row and no other");
}

static void test(const Target *target) {
    for (size_t i = 0; i < COUNT(cases); i++)
        for (const Shape *shape = awkward_shapes; shape < awkward_shapes + COUNT(awkward_shapes); shape++)
            if (!too_large(target, shape->rows * shape->cols)) check(target, cases[i], *shape);
    check(target, cases[2], (Shape){1, 16392});
    for (NormKind kind = NORM_LAYER; kind <= NORM_RMS; kind++) {
        check_slopes(target, kind);
        check_not_finite(target, kind);
    }
    check_large_mean(target);
}

int main(void) { return run_op_test(test); }
