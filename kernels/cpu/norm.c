/* The residual add fused with LayerNorm or RMSNorm, forward and backward.
 * Bound: memory. A row is passed over several times, but comes from memory once. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"

/* normalised(x) = (x - mean) * rstd. RMSNorm takes the mean as 0. */
typedef struct {
    float mean, rstd;
} Moments;

/* The variance takes a second pass, since a stream's mean can dwarf its spread. */
static Moments row_moments(const float *x, int64_t C, const Norm *norm) {
    float mean = norm->kind == NORM_LAYER ? (float)(sum_run(x, C, false) / (double)C) : 0;
    Vec squares = {0};
    for (int64_t i = 0; i < C; i += LANES) {
        Vec centred = vec_pad(vec_load(x + i, C - i) - mean, C - i, 0);
        squares += centred * centred;
    }
    return (Moments){mean, 1 / sqrtf(vec_sum(squares) / (float)C + norm->eps)};
}

INLINE Vec normalised(Moments m, const float *x, int64_t left) { return (vec_load(x, left) - m.mean) * m.rstd; }

/* ---- Forward ---- */

static const float *add_branch(const AddNorm *n, int64_t row) {
    const float *x = float_row(n->x, row), *branch = float_row(n->branch, row);
    float *sum = float_row(n->sum, row);
    RowDropout dropout = row_dropout(n->dropout, row);
    for (int64_t i = 0, C = n->x.cols; i < C; i += LANES)
        vec_store(sum + i, vec_load(x + i, C - i) + vec_drop(dropout, vec_load(branch + i, C - i), i), C - i);
    return sum;
}

static void normalise_row(float *y, const float *x, Moments m, const Norm *norm, bool adds) {
    const float *weight = norm->weight.data, *bias = norm->bias.data, offset = norm->offset;
    for (int64_t i = 0, C = norm->weight.cols; i < C; i += LANES) {
        Vec scaled = (offset + vec_load(weight + i, C - i)) * normalised(m, x + i, C - i);
        if (adds) scaled += vec_load(y + i, C - i);
        vec_store(y + i, bias ? scaled + vec_load(bias + i, C - i) : scaled, C - i);
    }
}

static void forward_task(const void *job, Worker w) {
    const AddNorm *n = job;
    Range rows = share_of_rows(w, n->x.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *sum = n->branch.data ? add_branch(n, row) : float_row(n->x, row);
        if (!n->y.data) continue;
        Moments m = row_moments(sum, n->x.cols, &n->norm);
        normalise_row(float_row(n->y, row), sum, m, &n->norm, n->adds);
    }
}

void cpu_add_norm(Backend *backend, const AddNorm *n) { run_task(backend, forward_task, n, 2 * n->x.rows * n->x.cols); }

/* ---- Backward ---- */

/* With g = dy * weight and z = normalised(x): dx = rstd * (g - mean(g) - z * mean(g z)). RMSNorm has no mean(g). */
static void backward_row(const AddNormBackward *n, int64_t row, float *dweight, float *dbias) {
    const float *x = float_row(n->sum, row), *dy = float_row(n->dy, row), *weight = n->norm.weight.data;
    int64_t C = n->dsum.cols;
    Moments m = row_moments(x, C, &n->norm);
    if (n->y.data) normalise_row(float_row(n->y, row), x, m, &n->norm, false);
    Vec sum_g = {0}, sum_gz = {0};
    for (int64_t i = 0; i < C; i += LANES) {
        Vec z = normalised(m, x + i, C - i), d = vec_load(dy + i, C - i),
            g = d * (n->norm.offset + vec_load(weight + i, C - i));
        sum_g += g;
        sum_gz += g * z;
        if (dweight) vec_add_to(dweight + i, d * z, C - i);
        if (dbias) vec_add_to(dbias + i, d, C - i);
    }
    float mean_g = n->norm.kind == NORM_LAYER ? vec_sum(sum_g) / (float)C : 0, mean_gz = vec_sum(sum_gz) / (float)C;
    float *dsum = float_row(n->dsum, row);
    for (int64_t i = 0; i < C; i += LANES) {
        Vec g = vec_load(dy + i, C - i) * (n->norm.offset + vec_load(weight + i, C - i));
        Vec dx = m.rstd * (g - mean_g - normalised(m, x + i, C - i) * mean_gz);
        vec_store(dsum + i, n->add ? dx + vec_load(dsum + i, C - i) : dx, C - i);
    }
}

static void branch_row(const AddNormBackward *n, int64_t row) {
    const float *dsum = float_row(n->dsum, row);
    float *dbranch = float_row(n->dbranch, row);
    RowDropout dropout = row_dropout(n->dropout, row);
    for (int64_t i = 0, C = n->dsum.cols; i < C; i += LANES)
        vec_store(dbranch + i, vec_drop(dropout, vec_load(dsum + i, C - i), i), C - i);
}

/* Worker 0 adds straight to a weight's gradient. The others sum theirs in the scratch, from `offset` on. */
static float *start_partial(Worker w, Tensor gradient, int64_t offset) {
    if (!gradient.data || w.index == 0) return gradient.data;
    return memset(w.scratch + offset, 0, gradient.cols * sizeof(float));
}

static void gather_partials(Worker w, Tensor gradient, int64_t offset) {
    Range r = share_of_numbers(w, gradient.data ? gradient.cols : 0);
    for (int other = 1; other < w.count; other++)
        for (int64_t i = r.begin; i < r.end; i += LANES)
            vec_add_to(float_row(gradient, 0) + i, vec_load(scratch_of(w, other) + offset + i, r.end - i), r.end - i);
}

static void backward_task(const void *job, Worker w) {
    const AddNormBackward *n = job;
    int64_t C = n->dsum.cols;
    float *dweight = start_partial(w, n->dweight, 0), *dbias = start_partial(w, n->dbias, C);
    Range rows = share_of_rows(w, n->dsum.rows);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        if (n->dy.data) backward_row(n, row, dweight, dbias);
        if (!n->dy.data && !n->add) memset(float_row(n->dsum, row), 0, C * sizeof(float));
        if (n->dbranch.data) branch_row(n, row);
    }
}

static void gather_task(const void *job, Worker w) {
    const AddNormBackward *n = job;
    gather_partials(w, n->dweight, 0);
    gather_partials(w, n->dbias, n->dsum.cols);
}

void cpu_add_norm_backward(Backend *backend, const AddNormBackward *n) {
    bool partials_fit = 2 * n->dsum.cols <= SCRATCH_FLOATS;
    int64_t work = partials_fit ? 4 * n->dsum.rows * n->dsum.cols : 0;
    run_task(backend, backward_task, n, work);
    run_task(backend, gather_task, n, work);
    if (n->dbranch_sum.data) cpu_sum_rows(backend, n->dbranch_sum, n->dbranch);
}
