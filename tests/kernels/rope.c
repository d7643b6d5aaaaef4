/* rope_cos_sin and rope. */
#include "tests/kernels/checks.h"

/* Positions run past 100,000, where a sine with a careless range reduction is far off. With a gap, each row has its own
 * frequencies and a gain, and only half of the pairs turn. */
static Tensor check_cos_sin(const Target *target, int64_t N, int64_t D, int64_t gap) {
    int64_t pairs = gap ? D / 4 : D / 2, stride = gap ? pairs : 0;
    int32_t *positions = host_scratch(N, sizeof *positions);
    float *frequencies = host_scratch((N + 1) * pairs, sizeof *frequencies), gain = gap ? 1.25f : 1;
    double *want = doubles(N * D);
    for (int32_t n = 0; n < N; n++) {
        positions[n] = n % 2 ? 131071 - 7 * n : n + 1;
        for (int64_t i = 0; i < D / 2; i++) {
            if (i < pairs) frequencies[n * stride + i] = powf((float)(10000 + n * stride), -2 * (float)i / (float)D);
            float angle = i < pairs ? (float)positions[n] * frequencies[n * stride + i] : 0;
            want[n * D + i] = (i < pairs ? gain : 1) * cos((double)angle);
            want[n * D + D / 2 + i] = gain * sin((double)angle);
        }
    }
    RopeCosSin op = {.cos_sin = gapped_tensor(target, F32, (Shape){N, D}, gap, NULL),
                     .frequencies = device_tensor(target, F32, N + 1, pairs, frequencies),
                     .positions = device_copy(target, positions, N * sizeof *positions),
                     .gain = gain};
    op.frequencies.stride = stride;
    RUN(target->backend, rope_cos_sin, &op);
    expect(target, op.cos_sin, want, "turns");
    return op.cos_sin;
}

typedef struct {
    int64_t count, width, D;
    double *x, *cos_sin, *dy;
} Reference;

static double rotated(const Reference *r, int64_t i, double direction) {
    int64_t half = r->D / 2;
    const double *cosine = r->cos_sin + i / r->width * r->D + i % half;
    double partner = i % r->D < half ? -r->x[i + half] : r->x[i - half];
    return r->x[i] * cosine[0] + direction * partner * cosine[half];
}

static double loss(const void *context) {
    const Reference *r = context;
    double total = 0;
    for (int64_t i = 0; i < r->count; i++) total += rotated(r, i, 1) * r->dy[i];
    return total;
}

static void check(const Target *target, int64_t N, int64_t heads, int64_t D, int64_t gap) {
    SCRATCH_SCOPE;
    describe(target, "%ld rows of %ld heads of %ld, gap %ld", N, heads, D, gap);
    Tensor cos_sin = check_cos_sin(target, N, D, gap);
    for (int back = 0; back <= 1; back++) {
        Tensor x = random_tensor(target, target->type, (Shape){N, heads * D}, gap, 1);
        Reference r = {N * x.cols, x.cols, D, values_of(target, x), values_of(target, cos_sin), values_of(target, x)};
        double *want = doubles(r.count);
        for (int64_t i = 0; i < r.count; i++) want[i] = rotated(&r, i, back ? -1 : 1);
        RUN(target->backend, rope, x, cos_sin, back);
        expect(target, x, want, back ? "turned back" : "turned");
        if (back && r.count < 200) expect_slopes(target, x, r.x, loss, &r, "turning back is the gradient");
    }
}

static void test(const Target *target) {
    check(target, 0, 2, 8, 0);
    check(target, 1, 1, 2, 0);
    check(target, 3, 3, 6, 1);
    check(target, 5, 2, 66, 3);
    check(target, 33, 4, 64, 64);
    check(target, 2, 17, 256, 0);
    if (!too_slow(target)) check(target, 301, 12, 80, 160);
}

int main(void) { return run_op_test(test); }
