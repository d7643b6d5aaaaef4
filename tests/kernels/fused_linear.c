/* fused_linear, against the plain ops composed on the CPU in F32. */
#include "tests/kernels/checks.h"

typedef struct {
    int64_t rows, inputs, outputs;
    int64_t head_size; /* of three heads in the first outputs */
    int64_t gap;
} Size;

typedef struct {
    const char *name;
    bool normalises, norm_bias, bias, cos_sin, caches, gated, activates, adds, logits, adapted;
    NormKind norm;
    float norm_offset, scale;
    Activation activation;
} Parts;

static const Parts all_parts[] = {
    {"the matmul alone"},
    {"added", .adds = true},
    {"scaled, added", .scale = 0.25f, .adds = true},
    {"bias, added", .bias = true, .adds = true},
    {"RMS norm, turns, cache", .normalises = true, .norm = NORM_RMS, .cos_sin = true, .caches = true},
    {"layer norm, bias, cache", .normalises = true, .norm_bias = true, .bias = true, .caches = true},
    {"bias, turns", .bias = true, .cos_sin = true},
    {"RMS norm, gated SiLU", .normalises = true, .norm = NORM_RMS, .gated = true, .activates = true,
     .activation = ACT_SILU},
    {"offset norm, bias, gated GELU", .normalises = true, .norm = NORM_RMS, .norm_offset = 1, .bias = true,
     .gated = true, .activates = true, .activation = ACT_GELU},
    {"layer norm, tanh GELU", .normalises = true, .activates = true, .activation = ACT_GELU_TANH},
    {"RMS norm, logits", .normalises = true, .norm = NORM_RMS, .logits = true},
    {"bias, ReLU", .bias = true, .activates = true, .activation = ACT_RELU},
    {"LoRA, added", .adapted = true, .adds = true},
    {"RMS norm, LoRA, turns, cache", .normalises = true, .norm = NORM_RMS, .adapted = true, .cos_sin = true,
     .caches = true},
    {"RMS norm, LoRA, gated SiLU", .normalises = true, .norm = NORM_RMS, .adapted = true, .gated = true,
     .activates = true, .activation = ACT_SILU},
};

/* The same numbers on the GPU and, as F32 unless they are Q8, on the host. */
typedef struct {
    FusedLinear device, host;
} Case;

static Tensor host_tensor(const float *values, Shape shape) { return tensor_at(values, F32, shape.rows, shape.cols); }

static void set_both(const Target *target, Tensor *device, Tensor *host, DType type, Shape shape, int64_t gap,
                     const float *values) {
    *device = gapped_tensor(target, type, shape, gap, values);
    *host = host_tensor(values, shape);
}
#define SET_RANDOM(field, type, gap, scale, ...)                                        \
    set_both(target, &c->device.field, &c->host.field, type, (Shape){__VA_ARGS__}, gap, \
             host_random(type, count_of((Shape){__VA_ARGS__}), scale, __LINE__))

static int64_t count_of(Shape shape) { return shape.rows * shape.cols; }

static void quantize_weight(const Target *target, Case *c) {
    Tensor plain = c->host.weight;
    Tensor q8 = tensor_at(host_scratch(plain.rows, q8_stride(plain.cols)), Q8, plain.rows, plain.cols);
    quantize_rows(q8, plain.data, F32);
    c->host.weight = c->device.weight = q8;
    c->device.weight.data = device_copy(target, q8.data, tensor_bytes(q8));
}

/* The stream is far beyond the range of F16, and its mean is not 0. */
static void add_norm(const Target *target, Case *c, Size s, Parts parts) {
    float *stream = host_random(F32, s.rows * s.inputs, 1e5f, 1);
    for (int64_t i = 0; i < s.rows * s.inputs; i++) stream[i] += 5e4f;
    set_both(target, &c->device.x, &c->host.x, F32, (Shape){s.rows, s.inputs}, 0, stream);
    SET_RANDOM(norm.weight, F32, s.gap, 1, 1, s.inputs);
    if (parts.norm_bias) SET_RANDOM(norm.bias, F32, s.gap, 0.5f, 1, s.inputs);
}

/* It starts inside the turned columns, as keys do. Rows go to it backwards, and every third goes nowhere. */
static void add_cache(const Target *target, Case *c, Size s) {
    int32_t *rows = host_scratch(s.rows, sizeof *rows);
    for (int64_t n = 0; n < s.rows; n++) rows[n] = n % 3 == 1 ? NONE : (int32_t)(s.rows - n);
    c->host.cache_rows = rows;
    c->device.cache_rows = device_copy(target, rows, s.rows * sizeof *rows);
    SET_RANDOM(cache, target->type, s.gap, 0.1f, s.rows + 2, s.outputs - 2 * s.head_size);
}

/* Two pieces, with outputs before, between and after them that have none. */
static void add_low_rank(const Target *target, Case *c, int64_t rows, int32_t outputs) {
    enum { RANK = 5 };
    int32_t each = outputs / 3;
    c->device.low_rank = c->host.low_rank =
        (LowRank){.scale = 0.5f, .pieces = {{1, each, 0, 0}, {each + 2, each, RANK, each}}};
    SET_RANDOM(low_rank.h, target->type, 0, 1, rows, 2L * RANK);
    SET_RANDOM(low_rank.b, target->type, 0, 1, 2L * each, RANK);
}

static void make_case(const Target *target, Case *c, Size s, Parts parts) {
    c->device = c->host = (FusedLinear){.compute = target->type,
                                        .scale = parts.scale,
                                        .norm = {.kind = parts.norm, .eps = 1e9f, .offset = parts.norm_offset},
                                        .rotated = parts.cos_sin * 3 * s.head_size,
                                        .activates = parts.activates,
                                        .adds = parts.adds,
                                        .activation = parts.activation};
    int64_t products = parts.gated ? 2 * s.outputs : s.outputs;
    SET_RANDOM(out, parts.adds || parts.logits ? F32 : target->type, s.gap, 1, s.rows, s.outputs);
    SET_RANDOM(weight, target->type, 8 * s.gap, 3 / sqrtf((float)s.inputs), products, s.inputs);
    if (parts.normalises) add_norm(target, c, s, parts);
    if (!parts.normalises) SET_RANDOM(x, target->type, 8 * s.gap, 1, s.rows, s.inputs);
    if (parts.bias) SET_RANDOM(bias, target->type, s.gap, 1, 1, products);
    if (parts.cos_sin) SET_RANDOM(cos_sin, F32, s.gap, 1, s.rows, s.head_size);
    if (parts.caches) add_cache(target, c, s);
    if (parts.adapted) add_low_rank(target, c, s.rows, (int32_t)products);
}

static Tensor host_zeros(int64_t rows, int64_t cols) {
    return host_tensor(host_scratch(rows * cols, sizeof(float)), (Shape){rows, cols});
}

static void compose_low_rank(Backend *cpu, Tensor y, const LowRank *l) {
    for (int i = 0; i < MAX_LOW_RANK_PIECES && l->pieces[i].outputs; i++) {
        Tensor part = tensor_cols(y, l->pieces[i].output, l->pieces[i].outputs);
        RUN(cpu, matmul,
            &(Matmul){.out = part,
                      .addend = part,
                      .a = tensor_cols(l->h, l->pieces[i].h_col, l->b.cols),
                      .b = tensor_rows(l->b, l->pieces[i].b_row, part.cols),
                      .transpose_b = true,
                      .alpha = l->scale,
                      .beta = 1});
    }
}

static void compose(Backend *cpu, const FusedLinear *op) {
    Tensor x = op->x, y = host_zeros(x.rows, op->weight.rows);
    if (op->norm.weight.data) {
        x = host_zeros(x.rows, x.cols);
        RUN(cpu, add_norm, &(AddNorm){.y = x, .x = op->x, .norm = op->norm});
    }
    RUN(cpu, matmul,
        &(Matmul){.out = y,
                  .a = x,
                  .b = op->weight,
                  .bias = op->bias,
                  .transpose_b = true,
                  .alpha = op->scale ? op->scale : 1});
    compose_low_rank(cpu, y, &op->low_rank);
    if (op->cos_sin.data) RUN(cpu, rope, tensor_cols(y, 0, op->rotated), op->cos_sin, false);
    if (op->cache.data) {
        Tensor fresh = tensor_cols(y, y.cols - op->cache.cols, op->cache.cols);
        RUN(cpu, copy_rows, &(CopyRows){.to = op->cache, .from = fresh, .to_rows = op->cache_rows, .count = y.rows});
    }
    if (op->activates) RUN(cpu, activation, op->out, y, op->activation, NULL);
    if (!op->activates) RUN(cpu, copy_rows, &(CopyRows){.to = op->out, .from = y, .count = y.rows, .add = op->adds});
}

static void expect_columns(const Target *target, Tensor got, Tensor want, int64_t cols, double tolerance,
                           const char *what) {
    REQUIRE(want.data);
    float *values = host_copy(target, got);
    for (int64_t i = 0; i < got.rows * got.cols; i++)
        if (i % got.cols >= cols) values[i] = ((const float *)want.data)[i];
    tap_close(values, want.data, got.rows * got.cols, tolerance, "%s: %s", case_name, what);
    if (got.stride > got.cols) expect_true(gaps_are_intact(target, got), "nothing is written between rows");
}

static void check(const Target *target, Backend *cpu, Size s, Parts parts, bool quantized) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld x %ld%s, %s", s.rows, s.outputs, s.inputs, quantized ? " in int8" : "", parts.name);
    Case c;
    make_case(target, &c, s, parts);
    if (quantized) quantize_weight(target, &c);
    REQUIRE(device_fuses(&target->backend->device, target->type, s.rows, s.inputs));
    RUN(target->backend, fused_linear, &c.device);
    compose(cpu, &c.host);
    /* The result is rounded, and so are the normalised rows and Q8 weights. Tensor cores cut their sums short. */
    double tolerance = tolerance_of(c.device.out.type) + (parts.normalises + quantized) * tolerance_of(target->type) +
                       0x1p-26 * (double)s.inputs;
    expect_columns(target, c.device.out, c.host.out, s.outputs - c.host.cache.cols, tolerance, "out");
    if (parts.caches) expect_columns(target, c.device.cache, c.host.cache, c.host.cache.cols, tolerance, "cache");
}

static float *product_of_rows(const Target *target, FusedLinear op, int64_t first, int64_t count) {
    op.x = tensor_rows(op.x, first, count);
    op.out = device_unset(target, target->type, count, op.out.cols);
    RUN(target->backend, fused_linear, &op);
    return host_copy(target, op.out);
}

/* The last `few` rows by themselves, and then after rows of NaN. */
static void check_rows_apart(const Target *target, Size s, Parts parts, int64_t few) {
    SCRATCH_SCOPE;
    describe(target, "%ld x %ld x %ld, %s", s.rows, s.outputs, s.inputs, parts.name);
    Case c;
    make_case(target, &c, s, parts);
    const int64_t first = s.rows - few;
    const float *alone = product_of_rows(target, c.device, first, few);
    float *x = c.host.x.data;
    REQUIRE(x);
    for (int64_t i = 0; i < first * s.inputs; i++) x[i] = NAN;
    c.device.x = device_tensor(target, c.device.x.type, s.rows, s.inputs, x);
    tap_close(product_of_rows(target, c.device, 0, s.rows) + first * s.outputs, alone, few * s.outputs, 0,
              "%s: beside rows of NaN, %ld give the bits that they give alone", case_name, few);
}

static void check_sizes(const Target *target, const Size *sizes, size_t count) {
    Backend *cpu = backend_cpu(1);
    for (const Size *s = sizes; s < sizes + count; s++)
        for (size_t i = 0; i < 2 * COUNT(all_parts); i++)
            if (!too_large(target, s->outputs * s->inputs / 10)) check(target, cpu, *s, all_parts[i / 2], i % 2);
    backend_close(cpu);
}

static void test_gemv(const Target *target) {
    /* Every way to normalise, short kernels of both lengths, one and several sweeps, whole and half tiles, more tiles
     * than blocks, and several groups of rows. */
    const Size sizes[] = {{0, 8, 7, 2, 0},          {1, 8, 19, 6, 0},        {1, 576, 22, 6, 4},
                          {1, 1032, 13, 4, 0},      {1, 4096, 25, 8, 0},     {1, 4104, 13, 4, 4},
                          {2, 576, 301, 64, 4},     {3, 40, 31, 10, 1},      {4, 2056, 20, 6, 0},
                          {5, 520, 33, 2, 0},       {8, 72, 150, 24, 3},     {9, 2120, 75, 16, 0},
                          {16, 136, 270, 80, 1},    {43, 72, 20, 6, 0},      {1, 2048, 1536, 64, 0},
                          {1, 14336, 4096, 128, 0}, {16, 2048, 6144, 128, 0}};
    check_sizes(target, sizes, COUNT(sizes));
    const Parts layer_norm = {"layer norm, bias", .normalises = true, .norm_bias = true, .bias = true};
    const Parts gated = {"RMS norm, gated SiLU", .normalises = true, .norm = NORM_RMS,
                         .gated = true,          .activates = true,  .activation = ACT_SILU};
    check_rows_apart(target, (Size){FEW_ROWS, 200, 70}, all_parts[0], 1);
    check_rows_apart(target, (Size){MAX_FUSED_ROWS, 576, 24}, layer_norm, 1);
    check_rows_apart(target, (Size){4, 1096, 12}, gated, 1);
}

/* With no matrix taken for a small one. */
static void test_wide(const Target *target) {
    Device *device = &target->backend->device;
    const int small_matrix_bytes = device->small_matrix_bytes;
    device->small_matrix_bytes = 0;
    /* Less than a stage, several tiles, uneven splits, and as many blocks as a GPU holds. */
    const Size sizes[] = {{17, 8, 19, 6, 1}, {64, 136, 130, 24, 0}, {33, 648, 30, 8, 4}, {64, 2056, 2000, 128, 0}};
    check_sizes(target, sizes, COUNT(sizes));
    check_rows_apart(target, (Size){MAX_FUSED_ROWS, 520, 24}, (Parts){"RMS norm", .normalises = true, .norm = NORM_RMS},
                     FEW_ROWS + 1);
    device->small_matrix_bytes = small_matrix_bytes;
}

static void test(const Target *target) {
    const Device *device = &target->backend->device;
    if (skip_if(!is_gpu(device) || target->type == F32, "only GPUs fuse, in 16 bits")) return;
    if (!tap_ok(device_fuses(device, target->type, MAX_FUSED_ROWS, 8), "%s: the fused kernels are in use",
                target->name))
        return;
    test_gemv(target);
    test_wide(target);
}

int main(void) { return run_op_test(test); }
