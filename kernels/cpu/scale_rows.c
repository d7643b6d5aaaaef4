/* A factor for each row, and the gradient of a sigmoid gate. Bound: memory. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"

typedef struct {
    Tensor y, x, dfactors; /* for the gradient, y is dy */
    RowFactors f;
} Scaling;

static float factor_of(RowFactors f, int64_t row) {
    float factor = *float_row(f.factors, row);
    return f.sigmoid ? 1 / (1 + expf(-factor)) : factor;
}

static void scale_task(const void *job, Worker w) {
    const Scaling *s = job;
    Range rows = share_of_rows(w, s->x.rows);
    for (int64_t row = rows.begin, C = s->x.cols; row < rows.end; row++) {
        float factor = factor_of(s->f, row);
        for (int64_t i = 0; i < C; i += LANES)
            vec_store(float_row(s->y, row) + i, factor * vec_load(float_row(s->x, row) + i, C - i), C - i);
    }
}

void cpu_scale_rows(Backend *backend, Tensor y, Tensor x, RowFactors f) {
    run_task(backend, scale_task, &(Scaling){.y = y, .x = x, .f = f}, x.rows * x.cols);
}

static void gradient_task(const void *job, Worker w) {
    const Scaling *s = job;
    Range rows = share_of_rows(w, s->x.rows);
    for (int64_t row = rows.begin, C = s->x.cols; row < rows.end; row++) {
        Vec products = {0};
        for (int64_t i = 0; i < C; i += LANES)
            products += vec_load(float_row(s->y, row) + i, C - i) * vec_load(float_row(s->x, row) + i, C - i);
        float factor = factor_of(s->f, row);
        *float_row(s->dfactors, row) = factor * (1 - factor) * vec_sum(products);
    }
}

void cpu_sigmoid_gate_gradient(Backend *backend, Tensor dgate, Tensor dy, Tensor x, Tensor gate) {
    Scaling job = {.y = dy, .x = x, .dfactors = dgate, .f = {.factors = gate, .sigmoid = true}};
    run_task(backend, gradient_task, &job, x.rows * x.cols);
}
