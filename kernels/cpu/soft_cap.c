/* Logit soft-capping, forward and backward. Bound: the exponential, and memory. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"

typedef struct {
    Tensor to, x; /* y, or going backward dy */
    float cap;
    bool back;
} Capping;

/* Workers share the columns, since decoding has one long row. */
static void cap_task(const void *job, Worker w) {
    const Capping c = *(const Capping *)job;
    Range cols = share_of_numbers(w, c.to.cols);
    for (int64_t row = 0; row < c.to.rows; row++) {
        float *to = float_row(c.to, row);
        for (int64_t i = cols.begin; i < cols.end; i += LANES) {
            Vec t = vec_tanh(vec_load(float_row(c.x, row) + i, cols.end - i) * (1 / c.cap));
            vec_store(to + i, c.back ? vec_load(to + i, cols.end - i) * (1 - t * t) : c.cap * t, cols.end - i);
        }
    }
}

void cpu_soft_cap(Backend *backend, Tensor y, Tensor x, float cap) {
    run_task(backend, cap_task, &(Capping){.to = y, .x = x, .cap = cap}, 2 * x.rows * x.cols);
}

void cpu_soft_cap_backward(Backend *backend, Tensor dy, Tensor x, float cap) {
    run_task(backend, cap_task, &(Capping){.to = dy, .x = x, .cap = cap, .back = true}, 2 * x.rows * x.cols);
}
