/* Matmuls. Each worker takes one block of the output, and gives it to the kernel that suits its shape and type. */
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

#include <cblas.h>
#include <dlfcn.h>
#include <limits.h>

enum { BLOCK_UNIT = 16, LEAST_ROUNDED = 128 };

static bool suits_gemv(const Matmul *m) { return m->out.rows <= GEMV_ROWS && !m->transpose_a && m->transpose_b; }

/* OpenBLAS packs a too, which pays when it is transposed, and has kernels for the processors that vector.h lacks. */
static bool suits_blas(const Level *level, const Matmul *m) {
    return m->b.type == F32 && (m->transpose_a || level->vectors->lanes == 4);
}

/* NULL for an exact matmul. Rounding b as well pays only if it is large every way, and only x86 gains by it. */
static GemmKernel *rounding_kernel(const Cpu *cpu, const Matmul *m) {
    const Level *level = cpu->level;
    if (!rounding_covers(cpu->rounding, m->b.type)) return NULL;
    if (has_integer_weights(m)) return level->integer_matmul;
    if (m->out.cols < LEAST_ROUNDED || depth_of(m) < LEAST_ROUNDED || level->vectors->lanes == 4) return NULL;
    if (suits_gemv(m) && m->b.type == BF16 && m->b.cols % 2 == 0 && m->b.stride % 2 == 0) return level->bf16_gemv;
    if (!m->transpose_b && m->b.type == BF16 && level->bf16_matmul) return level->bf16_matmul; /* for experts */
    if (m->out.rows <= GEMV_ROWS) return NULL;
    return level->bf16_matmul && m->b.type != F16 ? level->bf16_matmul : level->integer_matmul;
}

bool cpu_rounds_with(const Backend *cpu, Tensor weights) {
    Matmul m = {.out = tensor_at(NULL, F32, GEMV_ROWS + 1, weights.rows),
                .a = tensor_at(NULL, F32, GEMV_ROWS + 1, weights.cols),
                .b = weights,
                .transpose_b = true};
    return rounding_kernel((const Cpu *)cpu, &m) != NULL;
}

/* Where the output's columns may be cut. */
static int64_t column_unit(const Matmul *m) { return m->b.type == MXFP4 ? MXFP4_GROUP : BLOCK_UNIT; }

/* The matmul that gives these rows and columns of the output. */
static Matmul block_of(Matmul m, Range rows, Range cols) {
    Range depth = {0, depth_of(&m)};
    m.out = cut(m.out, false, rows, cols);
    m.addend = cut(m.addend, false, rows, cols);
    m.bias = cut(m.bias, false, (Range){0, 1}, cols);
    m.a = cut(m.a, m.transpose_a, rows, depth);
    m.b = cut(m.b, m.transpose_b, depth, cols);
    return m;
}

/* Puts the addend and the bias in the output, and returns whether the matmul must be added to what is there. */
static bool start_output(const Matmul *m) {
    bool has_addend = m->addend.data && m->beta != 0;
    if (!has_addend && !m->bias.data && depth_of(m) > 0) return false;
    if (m->addend.data == m->out.data && m->beta == 1 && !m->bias.data) return true;
    int64_t N = m->out.cols;
    for (int64_t row = 0; row < m->out.rows; row++) {
        float *out = float_row(m->out, row);
        for (int64_t i = 0; i < N; i += LANES) {
            Vec start = m->bias.data ? vec_read(m->bias.data, F32, i, N - i) : (Vec){0};
            if (has_addend) start += m->beta * vec_load(float_row(m->addend, row) + i, N - i);
            vec_store(out + i, start, N - i);
        }
    }
    return true;
}

/* NULL unless OpenBLAS is its OpenMP build, which takes its thread count from a setting of each calling thread. */
static void (*set_openmp_threads)(int);

void blas_use_one_thread(void) {
    openblas_set_num_threads(1);
    set_openmp_threads = (void (*)(int))dlsym(RTLD_DEFAULT, "omp_set_num_threads");
}

static void multiply_with_blas(const Matmul *m, bool add) {
    if (set_openmp_threads) set_openmp_threads(1);
    cblas_sgemm(CblasRowMajor, m->transpose_a ? CblasTrans : CblasNoTrans, m->transpose_b ? CblasTrans : CblasNoTrans,
                (int)m->out.rows, (int)m->out.cols, (int)depth_of(m), m->alpha, m->a.data, (int)m->a.stride, m->b.data,
                (int)m->b.stride, add ? 1 : 0, m->out.data, (int)m->out.stride);
}

/* Each worker packs its rows of a and its columns of b, so the best grid has the squarest blocks. */
static int grid_rows(const Matmul *m, int workers) {
    int best = 1;
    int64_t M = m->out.rows, N = m->out.cols;
    for (int rows = 2; rows <= workers && !suits_gemv(m); rows++)
        if (workers % rows == 0 && M / rows + N * rows / workers < M / best + N * best / workers) best = rows;
    return best;
}

void matmul_share(const Cpu *cpu, const Matmul *whole, Worker w) {
    const Level *level = cpu->level;
    int down = grid_rows(whole, w.count), across = w.count / down;
    Range rows = part_of(whole->out.rows, BLOCK_UNIT, w.index / across, down);
    Range cols = part_of(whole->out.cols, column_unit(whole), w.index % across, across);
    Matmul m = block_of(*whole, rows, cols);
    if (m.out.rows == 0 || m.out.cols == 0) return;
    bool add = start_output(&m);
    if (depth_of(&m) == 0) return;
    Matmul all_columns = block_of(*whole, rows, (Range){0, whole->out.cols});
    GemmKernel *rounded = rounding_kernel(cpu, whole);
    if (rounded)
        rounded(&all_columns, cols, add, w.scratch);
    else if (suits_gemv(whole))
        level->vectors->gemv(m.out, m.a, m.b, m.alpha, add);
    else if (suits_blas(level, &m))
        multiply_with_blas(&m, add);
    else
        level->vectors->packed_matmul(&all_columns, cols, add, w.scratch);
}

void require_matmul(const Matmul *m) {
    REQUIRE(m->out.type == F32 && m->a.type == F32);
    REQUIRE(m->out.rows <= INT_MAX && m->out.stride <= INT_MAX && depth_of(m) <= INT_MAX);
    REQUIRE(m->a.stride <= INT_MAX && m->b.stride <= INT_MAX);
}

typedef struct {
    const Cpu *cpu;
    const Matmul *m;
} Job;

static void matmul_task(const void *opaque, Worker w) {
    const Job *job = opaque;
    matmul_share(job->cpu, job->m, w);
}

void cpu_matmul(Backend *backend, const Matmul *m) {
    require_matmul(m);
    run_task(backend, matmul_task, &(Job){(const Cpu *)backend, m},
             ceil_div(m->out.rows, 8) * m->out.cols * depth_of(m));
}
