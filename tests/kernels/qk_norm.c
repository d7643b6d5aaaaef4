/* qk_norm and its backward pass. */
#include "tests/kernels/checks.h"

static const float EPS = 0.01f; /* large, so that leaving it out shows */

typedef struct {
    int64_t rows, D;
    int query_heads, key_heads, copied_heads;
    int64_t gap;
    int value_heads;
    float offset;
    int64_t query_size; /* 0 for D */
} Case;

typedef struct {
    Case c;
    Shape shape;
    double *x, *weights[2], *dy, *y;
} Reference;

static int64_t query_size(Case c) { return c.query_size ? c.query_size : c.D; }

/* 0 for a query's head, 1 for a key's, 2 for a value's, and 3 for one that is copied. */
static int kind_at(const Reference *r, int64_t at) {
    int64_t col = at % r->shape.cols - r->c.query_heads * query_size(r->c);
    return (col >= 0) + (col >= r->c.key_heads * r->c.D) + (col >= (r->c.key_heads + r->c.value_heads) * r->c.D);
}

static int64_t size_at(const Reference *r, int64_t at) { return kind_at(r, at) ? r->c.D : query_size(r->c); }
static double gain_of(const Reference *r, int64_t kind, int64_t i) {
    return kind < 2 ? r->c.offset + r->weights[kind][i] : 1;
}

static double rstd_of(const double *x, int64_t D) {
    double squares = 0;
    for (int64_t i = 0; i < D; i++) squares += x[i] * x[i];
    return 1 / sqrt(squares / (double)D + EPS);
}

static double loss(const void *context) {
    const Reference *r = context;
    double total = 0;
    for (int64_t at = 0, D; at < r->shape.rows * r->shape.cols; at += D) {
        D = size_at(r, at);
        double rstd = rstd_of(r->x + at, D);
        for (int64_t i = 0, kind = kind_at(r, at); i < D; i++) {
            r->y[at + i] = r->x[at + i] * (kind < 3 ? rstd * gain_of(r, kind, i) : 1);
            total += r->y[at + i] * r->dy[at + i];
        }
    }
    return total;
}

static void backward(double *dx, double *dweights[2], const Reference *r) {
    memcpy(dx, r->dy, r->shape.rows * r->shape.cols * sizeof *dx);
    for (int64_t at = 0, D; at < r->shape.rows * r->shape.cols; at += D) {
        D = size_at(r, at);
        int kind = kind_at(r, at);
        if (kind == 3) continue;
        const double *x = r->x + at, *dy = r->dy + at;
        double rstd = rstd_of(x, D), along = 0;
        for (int64_t i = 0; i < D; i++) along += dy[i] * r->y[at + i] / (double)D;
        for (int64_t i = 0; i < D; i++) dx[at + i] = rstd * (dy[i] * gain_of(r, kind, i) - along * rstd * x[i]);
        for (int64_t i = 0; kind < 2 && dweights[kind] && i < D; i++) dweights[kind][i] += dy[i] * x[i] * rstd;
    }
}

static QkNorm prepare(const Target *target, Reference *r, Tensor *dy) {
    Case c = r->c;
    r->shape = (Shape){c.rows, query_size(c) * c.query_heads + c.D * (c.key_heads + c.value_heads + c.copied_heads)};
    QkNorm op = {.x = random_tensor(target, target->type, r->shape, c.gap, 1),
                 .q_weight = random_tensor(target, F32, (Shape){1, query_size(c)}, 0, 2),
                 .k_weight = random_tensor(target, F32, (Shape){1, c.D}, 0, 3),
                 .query_heads = c.query_heads,
                 .key_heads = c.key_heads,
                 .value_heads = c.value_heads,
                 .eps = EPS,
                 .offset = c.offset};
    *dy = random_tensor(target, target->type, r->shape, 2 * c.gap, 4);
    r->x = values_of(target, op.x);
    r->dy = values_of(target, *dy);
    r->y = doubles(r->shape.rows * r->shape.cols);
    r->weights[0] = values_of(target, op.q_weight);
    r->weights[1] = values_of(target, op.k_weight);
    loss(r);
    return op;
}

/* Bit 0 of `trained` asks for the gradient of the queries' weight, and bit 1 for the keys'. */
static void check(const Target *target, Case c, int trained, bool in_place) {
    SCRATCH_SCOPE;
    describe(target, "%ld rows of %d + %d + %d heads of %ld, gradients %d", c.rows, c.query_heads, c.key_heads,
             c.copied_heads, c.D, trained);
    Reference r = {c};
    Tensor dy, dweights[2] = {0};
    QkNorm op = prepare(target, &r, &dy);
    for (int i = 0; i < 2; i++)
        if (trained >> i & 1) dweights[i] = random_tensor(target, F32, (Shape){1, i ? c.D : query_size(c)}, 0, 5 + i);
    double *want_dx = doubles(dy.rows * dy.cols),
           *want[] = {values_of(target, dweights[0]), values_of(target, dweights[1])};
    backward(want_dx, want, &r);
    RUN(target->backend, qk_norm_backward, dy, dweights[0], dweights[1], &op);
    expect(target, dy, want_dx, "dx");
    for (int i = 0; i < 2; i++)
        if (want[i]) expect(target, dweights[i], want[i], i ? "dk_weight" : "dq_weight");
    Tensor y = in_place ? op.x : gapped_tensor(target, target->type, r.shape, 3 * c.gap, NULL);
    RUN(target->backend, qk_norm, y, &op);
    expect(target, y, r.y, in_place ? "y, in place" : "y");
}

/* Heads of D are rotated, whatever the norm spans. Rows go to the cache backwards, and every third goes nowhere. */
static void check_decoding(const Target *target, Case c, int64_t D, bool rotates, bool caches) {
    SCRATCH_SCOPE;
    describe(target, "decoding with heads of %ld, normed over %ld, RoPE %d, cache %d", D, c.D, rotates, caches);
    Reference r = {c};
    Tensor dy;
    QkNorm op = prepare(target, &r, &dy);
    int64_t cols = r.shape.cols, queries = query_size(c) * c.query_heads, kept = caches ? queries : cols, half = D / 2;
    if (rotates) op.cos_sin = random_tensor(target, F32, (Shape){c.rows, D}, c.gap, 5);
    const double *angles = values_of(target, op.cos_sin);
    for (int64_t n = 0; rotates && n < c.rows; n++) {
        for (int64_t col = 0; col < queries + c.key_heads * c.D; col++) {
            if (col % D >= half) continue;
            double *y = r.y + n * cols + col, a = y[0], b = y[half];
            const double *angle = angles + n * D + col % D;
            y[0] = a * angle[0] - b * angle[half];
            y[half] = b * angle[0] + a * angle[half];
        }
    }
    int32_t *rows = host_scratch(c.rows, sizeof *rows);
    if (caches) op.cache = random_tensor(target, target->type, (Shape){c.rows + 2, cols - kept}, c.gap, 6);
    double *want = doubles(c.rows * kept), *want_cache = values_of(target, op.cache);
    for (int64_t n = 0; n < c.rows; n++) {
        rows[n] = n % 3 == 1 ? NONE : (int32_t)(c.rows - n);
        memcpy(want + n * kept, r.y + n * cols, kept * sizeof *want);
        if (caches && rows[n] != NONE)
            memcpy(want_cache + rows[n] * op.cache.cols, r.y + n * cols + kept, op.cache.cols * sizeof *want);
    }
    op.cache_rows = device_copy(target, rows, c.rows * sizeof *rows);
    RUN(target->backend, qk_norm, op.x, &op);
    Tensor y = device_unset(target, target->type, c.rows, kept);
    RUN(target->backend, copy_rows, &(CopyRows){.to = y, .from = tensor_cols(op.x, 0, kept), .count = c.rows});
    expect(target, y, want, "y");
    if (caches) expect(target, op.cache, want_cache, "the cache");
}

static void check_slopes(const Target *target) {
    describe(target, "finite differences");
    Reference r = {{2, 8, 2, 1, 1, .value_heads = 1, .offset = 1}};
    const float zeros[8] = {0};
    Tensor dy, dq_weight = device_tensor(target, F32, 1, 8, zeros), dk_weight = device_tensor(target, F32, 1, 8, zeros);
    QkNorm op = prepare(target, &r, &dy);
    RUN(target->backend, qk_norm_backward, dy, dq_weight, dk_weight, &op);
    expect_slopes(target, dy, r.x, loss, &r, "x");
    expect_slopes(target, dq_weight, r.weights[0], loss, &r, "q_weight");
    expect_slopes(target, dk_weight, r.weights[1], loss, &r, "k_weight");
}

static void test(const Target *target) {
    const Case cases[] = {{0, 64, 2, 1, 1},
                          {1, 8, 1, 1, 0},
                          {3, 128, 4, 2, 2},
                          {5, 72, 3, 1, 1, 8},
                          {37, 24, 7, 0, 2},
                          {7, 256, 2, 1, 1, 8},
                          {4, 136, 0, 2, 0},
                          {150, 64, 3, 1, 1},
                          {5, 40, 2, 1, 0, 8, .value_heads = 1, .offset = 1},
                          {19, 512, 2, 1, 0, 8, .value_heads = 1, .offset = 1},
                          {3, 24, 1, 1, 1, .query_size = 1096}};
    for (size_t i = 0; i < COUNT(cases); i++)
        for (int trained = 0; trained < 4; trained++) check(target, cases[i], trained, trained == 1);
    if (!too_slow(target)) check(target, (Case){301, 128, 16, 8, 8}, 3, false);
    if (!is_gpu(&target->backend->device)) check(target, (Case){9, 19, 2, 2, 1, 1}, 3, false);
    check_decoding(target, (Case){4, 128, 4, 2, 2, 8}, 128, true, true);
    check_decoding(target, (Case){4, 24, 3, 1, 1}, 24, false, true);
    check_decoding(target, (Case){2, 40, 3, 0, 0}, 40, true, false);
    check_decoding(target, (Case){5, 512, 2, 1, 0, .value_heads = 1, .offset = 1}, 512, true, true);
    check_decoding(target, (Case){3, 48, 1, 1, 1, .query_size = 1104}, 24, true, true);
    check_slopes(target);
}

int main(void) { return run_op_test(test); }
