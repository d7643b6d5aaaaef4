/* The CPU's matmuls with rounding allowed, at every level that this processor has; and NF4. */
#include "kernels/cpu/level.h"
#include "tests/kernels/checks.h"

#include <stdlib.h>

/* ---- NF4, one number at a time ---- */

static const float NF4_TABLE[] = {-1,
                                  -0.6961928009986877f,
                                  -0.5250730514526367f,
                                  -0.39491748809814453f,
                                  -0.28444138169288635f,
                                  -0.18477343022823334f,
                                  -0.09105003625154495f,
                                  0,
                                  0.07958029955625534f,
                                  0.16093020141124725f,
                                  0.24611230194568634f,
                                  0.33791524171829224f,
                                  0.44070982933044434f,
                                  0.5626170039176941f,
                                  0.7229568362236023f,
                                  1};

static double *nf4_values(const float *x, int64_t count) {
    double *values = doubles(count);
    for (int64_t first = 0; first < count; first += NF4_GROUP) {
        float amax = 1e-38f;
        for (int64_t i = first; i < MIN(count, first + NF4_GROUP); i++) amax = fmaxf(amax, fabsf(x[i]));
        for (int64_t i = first; i < MIN(count, first + NF4_GROUP); i++) {
            int code = 0;
            while (code < 15 && x[i] * (1 / amax) > (NF4_TABLE[code] + NF4_TABLE[code + 1]) / 2) code++;
            values[i] = NF4_TABLE[code] * amax;
        }
    }
    return values;
}

static Tensor weights_of(const Target *target, DType type, Shape shape, const float *values) {
    if (type != Q8 && type != NF4) return device_tensor(target, type, shape.rows, shape.cols, values);
    Tensor b = tensor_at(host_scratch(shape.rows, dtype_stride(type, shape.cols)), type, shape.rows, shape.cols);
    (type == Q8 ? quantize_rows : quantize_nf4)(b, values, F32);
    return b;
}

static Tensor multiply(const Target *target, Matmul m, Rounding rounding) {
    Shape shape = {m.transpose_a ? m.a.cols : m.a.rows, m.transpose_b ? m.b.rows : m.b.cols};
    m.out = gapped_tensor(target, F32, shape, m.addend.data ? m.addend.stride - shape.cols : 1, NULL);
    cpu_allow_rounding(target->backend, rounding);
    RUN(target->backend, matmul, &m);
    return m.out;
}

/* The identity gives back the weights themselves, through each of the exact kernels. */
static void check_nf4(const Target *target, Shape shape) {
    SCRATCH_SCOPE;
    describe(target, "NF4, %ld x %ld", shape.rows, shape.cols);
    float *x = host_random(BF16, shape.rows * shape.cols, 3, 1);
    memset(x, 0, MIN(NF4_GROUP, shape.rows * shape.cols / 2) * sizeof *x);
    const double *want = nf4_values(x, shape.rows * shape.cols);
    Tensor b = weights_of(target, NF4, shape, x);
    for (int transposed = 0; transposed < 2; transposed++) {
        int64_t n = transposed ? shape.cols : shape.rows;
        Tensor identity = tensor_at(host_scratch(n * n, sizeof(float)), F32, n, n);
        for (int64_t i = 0; i < n; i++) float_row(identity, i)[i] = 1;
        Tensor got =
            multiply(target, (Matmul){.a = identity, .b = b, .transpose_b = transposed, .alpha = 1}, ROUND_NEVER);
        bool same = true;
        for (int64_t row = 0; row < shape.rows; row++)
            for (int64_t col = 0; col < shape.cols; col++)
                same &= float_row(got, transposed ? col : row)[transposed ? row : col] == want[row * shape.cols + col];
        expect_true(same, "the weights are bitsandbytes', bit for bit");
    }
}

/* ---- Rounded products ---- */

typedef struct {
    int64_t M, N, K;
} Size;

static Shape oriented(int64_t rows, int64_t cols, bool transposed) {
    return transposed ? (Shape){cols, rows} : (Shape){rows, cols};
}

/* Bit 0 of the layout transposes a, and bit 1 transposes b. */
static Matmul random_matmul(const Target *target, Size s, int layout, DType type) {
    Matmul m = {.transpose_a = layout & 1, .transpose_b = layout & 2, .alpha = -0.75f};
    describe(target, "%ld x %ld x %ld, layout %d, b in %s", s.M, s.N, s.K, layout, dtype_name(type));
    m.a = random_tensor(target, F32, oriented(s.M, s.K, m.transpose_a), 3, 1);
    m.b = weights_of(target, type, oriented(s.K, s.N, m.transpose_b), host_random(BF16, s.K * s.N, 1, 2));
    return m;
}

static bool same_bits(const Target *target, Tensor a, Tensor b) {
    return !memcmp(host_copy(target, a), host_copy(target, b), a.rows * a.cols * sizeof(float));
}

/* Rounding uniform numbers to +-L is off by 1 / (2 L) of them, and to BF16 by under 2^-9: twice that allows for b's
 * rounding, and for chance. */
static void check_error(const Target *target, Size s, int layout, DType type, bool adds) {
    SCRATCH_SCOPE;
    Matmul m = random_matmul(target, s, layout, type);
    if (adds) {
        m.addend = random_tensor(target, F32, (Shape){s.M, s.N}, 2, 3);
        m.bias = random_tensor(target, F32, (Shape){1, s.N}, 0, 4);
        m.beta = 1.5f;
    }
    Tensor exact = multiply(target, m, ROUND_NEVER), rounded = multiply(target, m, ROUND_ALWAYS);
    bool in_int8 = m.transpose_b && (type == Q8 || type == NF4);
    bool in_bf16 = cpu_level(target->backend)->bf16_matmul && type != F16;
    double limit = in_int8 ? 1 / 127.0 : in_bf16 ? 0x1p-8 : 1 / 5792.0;
    expect_within(target, rounded, values_of(target, exact), limit, "close to fp32");
    if (in_int8 || cpu_level(target->backend)->vectors->lanes > 4)
        expect_true(!same_bits(target, exact, rounded), "and rounded");
    if (type == F32)
        expect_true(same_bits(target, exact, multiply(target, m, ROUND_WITH_NARROW_WEIGHTS)), "only if asked");
}

static void check_bf16(const Target *target, Size s, int layout, DType type) {
    SCRATCH_SCOPE;
    Matmul m = random_matmul(target, s, layout, type);
    m.a = device_tensor(target, F32, m.a.rows, m.a.cols, host_random(BF16, s.M * s.K, 1, 1));
    m.alpha = -2;
    const double *want = values_of(target, multiply(target, m, ROUND_NEVER));
    expect(target, multiply(target, m, ROUND_ALWAYS), want, "numbers that BF16 holds lose nothing");
}

static void check_bf16_tile(const Target *target, Size s, bool transposed, DType type) {
    SCRATCH_SCOPE;
    int64_t rows = transposed ? s.K : s.M, cols = transposed ? s.M : s.K;
    describe(target, "a tile of %ld x %ld x %ld, a in %s%s", s.M, s.N, s.K, dtype_name(type),
             transposed ? ", transposed" : "");
    const float *numbers = host_random(BF16, s.M * s.K, 1, 1);
    Matmul m = {.a = device_tensor(target, F32, rows, cols, numbers), .transpose_a = transposed, .alpha = 1};
    m.b = device_tensor(target, F32, s.K, s.N, host_random(BF16, s.K * s.N, 1, 2));
    m.out = device_unset(target, F32, s.M, s.N);
    const double *want = values_of(target, multiply(target, m, ROUND_NEVER));
    Tensor a = device_tensor(target, type, rows, cols, numbers);
    cpu_level(target->backend)->bf16_tile_matmul(m.out, a, transposed, m.b, false, (Tensor){0});
    expect(target, m.out, want, "numbers that BF16 holds lose nothing");
}

/* Where a saturating product or too narrow a sum would show. */
static void check_extremes(const Target *target, DType type, int64_t M) {
    SCRATCH_SCOPE;
    enum { N = 128, K = 128 };
    describe(target, "%ld rows, b in %s", M, dtype_name(type));
    float *signs = host_scratch((size_t)N * K, sizeof(float));
    for (int i = 0; i < N * K; i++) signs[i] = i / K % 2 ? -127 : 127;
    Matmul m = {.a = tensor_at(signs, F32, M, K), .transpose_b = true, .alpha = 1};
    m.b = weights_of(target, type, (Shape){N, K}, signs);
    const double *want = values_of(target, multiply(target, m, ROUND_NEVER));
    expect(target, multiply(target, m, ROUND_ALWAYS), want, "the largest numbers do not saturate");

    memset(signs, 0, M * K * sizeof(float));
    signs[K - 1] = M % 2 ? NAN : INFINITY;
    const float *got = host_copy(target, multiply(target, m, ROUND_ALWAYS));
    bool right = true;
    for (int64_t i = 0; i < M * N; i++) right &= i < N ? !isfinite(got[i]) : got[i] == 0;
    expect_true(right, "what is not finite spoils its own row, and zeros give zeros");
}

static Target baseline;

static void check_batches(const Target *target, DType type) {
    SCRATCH_SCOPE;
    Matmul m = random_matmul(target, type == BF16 ? (Size){63, 133, 1088} : (Size){71, 37, 1088}, 2, type), few = m;
    Tensor whole = multiply(target, m, ROUND_ALWAYS);
    bool same = true;
    for (int64_t count = 1; count <= 9; count += 2) {
        few.a = tensor_rows(m.a, 5 * count, count);
        same &= same_bits(target, multiply(target, few, ROUND_ALWAYS), tensor_rows(whole, 5 * count, count));
    }
    expect_true(same, "a row has the same bits in any batch");
    if (type == BF16) return; /* which the baseline rounds otherwise */
    expect_true(same_bits(target, multiply(&baseline, m, ROUND_ALWAYS), whole), "and on one thread of the baseline");
}

static void test_level(const Target *target) {
    const Shape shapes[] = {{1, 1}, {3, 64}, {9, 40}, {70, 192}, {67, 75}};
    for (size_t i = 0; i < COUNT(shapes); i++) check_nf4(target, shapes[i]);
    for (DType type = Q8; type <= NF4; type += NF4 - Q8) {
        const Size sizes[] = {{1, 75, 64}, {1, 33, 8256}, {2, 17, 1088}, {11, 47, 8256}, {200, 3, 4096}};
        for (size_t i = 0; i < COUNT(sizes); i++) check_error(target, sizes[i], 2, type, i % 2);
        check_error(target, (Size){19, 40, 192}, 3, type, false);
        check_error(target, (Size){67, 131, 130}, 0, type, true);
        check_batches(target, type);
        check_extremes(target, type, 1);
        check_extremes(target, type, 8);
    }
    check_error(target, (Size){1, 90, 77}, 2, Q8, false);
    check_error(target, (Size){7, 33, 1061}, 2, Q8, true);
    for (int layout = 0; layout < 4; layout++)
        check_error(target, (Size){67, 131, 130 + 150 * layout}, layout, layout % 3, layout % 2);
    check_extremes(target, BF16, 66);
    if (!cpu_level(target->backend)->bf16_matmul) return;
    for (int layout = 0; layout < 4; layout++) check_bf16(target, (Size){65 + 4 * layout, 129, 257}, layout, BF16);
    check_bf16(target, (Size){1801, 128, 129}, 1, F32);
    check_bf16(target, (Size){450, 129, 2051}, 2, BF16);
    check_bf16(target, (Size){3, 129, 16402}, 2, BF16);
    check_error(target, (Size){13, 131, 130}, 2, BF16, true);
    for (int64_t rows = 1; rows < 64; rows += 31) check_error(target, (Size){rows, 131, 130}, 0, BF16, rows % 2);
    check_batches(target, BF16);
    const Size tiles[] = {{1, 16, 1}, {63, 41, 35}, {MAX_HEAD_SIZE, TILE, TILE}, {TILE, TILE, MAX_HEAD_SIZE}};
    for (size_t i = 0; i < 6 * COUNT(tiles); i++) check_bf16_tile(target, tiles[i / 6], i % 2, i % 3);
}

static void test(const Target *target) {
    if (skips_gpu(target)) return;
    const Level *levels[MAX_LEVELS];
    int count = levels_available(levels);
    baseline = (Target){.backend = backend_cpu_at(levels[0], 1), .type = F32};
    for (int i = 0; i < count; i++) {
        Target at_level = {.backend = backend_cpu_at(levels[i], 2), .type = F32};
        snprintf(at_level.name, sizeof at_level.name, "%s", levels[i]->name);
        test_level(&at_level);
        backend_close(at_level.backend);
        if (i == count - 1 && !getenv(LEVEL_VARIABLE))
            tap_ok(cpu_level(target->backend) == levels[i], "%s passes its self-check, and is chosen", levels[i]->name);
    }
    backend_close(baseline.backend);
}

int main(void) {
    for_each_target(test);
    return tap_done();
}
