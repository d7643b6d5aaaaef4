/* RoPE. The cosines and sines are made once for all layers; applying them is bound by memory. */
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

static void cos_sin_task(const void *job, Worker w) {
    const RopeCosSin *op = job;
    Range rows = share_of_rows(w, op->cos_sin.rows);
    for (int64_t row = rows.begin, half = op->cos_sin.cols / 2; row < rows.end; row++) {
        float *cosines = float_row(op->cos_sin, row), *sines = cosines + half;
        for (int64_t i = 0; i < half; i++) {
            float cosine = 1, sine = 0, gain = i < op->frequencies.cols ? op->gain : 1;
            if (i < op->frequencies.cols)
                sincosf((float)op->positions[row] * float_row(op->frequencies, row)[i], &sine, &cosine);
            cosines[i] = gain * cosine;
            sines[i] = gain * sine;
        }
    }
}

void cpu_rope_cos_sin(Backend *backend, const RopeCosSin *op) {
    run_task(backend, cos_sin_task, op, 16 * op->cos_sin.rows * op->cos_sin.cols);
}

typedef struct {
    Tensor x, cos_sin;
    float direction;
} Rope;

static void rotate_head(float *x, const float *cos_sin, int64_t half, float direction) {
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t left = half - i;
        Vec cosine = vec_load(cos_sin + i, left), sine = direction * vec_load(cos_sin + half + i, left);
        Vec first = vec_load(x + i, left), second = vec_load(x + half + i, left);
        vec_store(x + i, first * cosine - second * sine, left);
        vec_store(x + half + i, second * cosine + first * sine, left);
    }
}

static void rope_task(const void *job, Worker w) {
    const Rope *r = job;
    Range rows = share_of_rows(w, r->x.rows);
    for (int64_t row = rows.begin, D = r->cos_sin.cols; row < rows.end; row++)
        for (int64_t head = 0; head < r->x.cols; head += D)
            rotate_head(float_row(r->x, row) + head, float_row(r->cos_sin, row), D / 2, r->direction);
}

void cpu_rope(Backend *backend, Tensor x, Tensor cos_sin, bool back) {
    run_task(backend, rope_task, &(Rope){x, cos_sin, back ? -1 : 1}, x.rows * x.cols);
}
