/* Weight initialisation as in transformers and PEFT. It depends on the seed alone, not on threads or devices. */
#include "model/load.h"

#include <math.h>

enum { CHUNK = 1 << 20 };

/* GPT-2 scales down the matrices that write to the residual stream. */
static float deviation_of(const Model *model, const Weight *w) {
    if (w->is_adapter) return 1;
    const Config *c = w->part == PART_VISION ? model->config->vision : model->config;
    bool writes_stream = w->role == ROLE_ATTENTION_OUT || w->role == ROLE_MLP_DOWN;
    return c->init_over_depth && writes_stream ? c->init_std / sqrtf(2 * (float)c->layers) : c->init_std;
}

static void fill(const Model *model, const Weight *w, float *values, int64_t first, int64_t count, uint64_t key) {
    float bound = 1 / sqrtf((float)w->cols);
    for (int64_t i = 0; w->start == START_ONE && i < count; i++) values[i] = 1;
    for (int64_t i = 0; w->start == START_UNIFORM && i < count; i++)
        values[i] = bound * (2 * random_unit((uint32_t)random_key(key, first + i)) - 1);
    if (w->start == START_NORMAL) normal_numbers(values, first, count, key, deviation_of(model, w));
}

void initialize_weight(Model *model, Transfer *transfer, const Weight *w, uint64_t seed) {
    if (w->start == START_ZERO || w->start == START_AS_TABLE) return;
    uint64_t key = random_key(random_key(seed, RANDOM_WEIGHTS), is_tied_copy(model, w) ? 0 : w - model->weights);
    Tensor home = tensor_at(weight_home(w).data, weight_home(w).type, w->rows, w->cols);
    const WeightFormat *format = weight_format(home.type);
    int64_t step = MIN(round_up(ceil_div(CHUNK, w->cols), 2), w->rows);
    float *values = NEW(float, step * w->cols);
    for (int64_t row = 0; row < w->rows; row += step) {
        Tensor part = tensor_rows(home, row, MIN(step, w->rows - row));
        if (format->randomize) {
            format->randomize(tensor_at(values, home.type, part.rows, part.cols), row, key, deviation_of(model, w));
            RUN(model->backend, upload, part.data, values, tensor_bytes(part));
        } else {
            fill(model, w, values, row * w->cols, part.rows * part.cols, key);
            transfer_in(transfer, model->backend, part, values, F32, (Layout){0});
        }
    }
    free(values);
    int32_t padding = model->config->padding_token;
    if ((w == model->embedding.weight || w == model->layer_embedding.weight || is_tied_copy(model, w)) &&
        padding != NONE)
        RUN(model->backend, zero, tensor_row(home, padding), tensor_bytes(tensor_rows(home, padding, 1)));
}
