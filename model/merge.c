#include "model/merge.h"

#include "base/guard.h"
#include "base/thread_pool.h"

enum { NUMBERS_AT_ONCE = 1 << 20 };

void weight_reader_free(WeightReader *reader) {
    transfer_free(&reader->transfer);
    backend_close(reader->cpu);
}

/* It lasts until the next call. */
static Tensor on_host(WeightReader *reader, Tensor tensor) {
    const void *numbers = transfer_out(&reader->transfer, reader->model->backend, tensor, F32, (Layout){0});
    return tensor_at(numbers, F32, tensor.rows, tensor.cols);
}

/* Release its data with free. */
static Tensor copy_of(Tensor tensor) {
    return tensor_at(memcpy(NEW(char, tensor_bytes(tensor)), tensor.data, tensor_bytes(tensor)), F32, tensor.rows,
                     tensor.cols);
}

/* Absent if there is no such weight. */
static Tensor adapter_copy(WeightReader *reader, const Weight *w, int piece) {
    if (!w) return (Tensor){0};
    state_gather(reader->model, STATE_MASTERS, w);
    Tensor copy = copy_of(on_host(reader, piece_home(w, &w->pieces[piece])));
    gather_buffer_clear(reader->model, w);
    return copy;
}

/* What an adapter does to one piece, on the host. */
typedef struct {
    const Module *module;
    Tensor a, b, token_rows;
} Change;

/* Each expert has an A of its own, and `rows` are those of whole experts. */
static void apply_to_experts(WeightReader *reader, Change change, Tensor rows, int64_t first) {
    const Weight *w = change.module->weight;
    for (int64_t row = 0, each = w->rows / w->layout.stacked, rank = change.b.cols; row < rows.rows; row += each) {
        Tensor out = tensor_rows(rows, row, each);
        RUN(reader->cpu, matmul,
            &(Matmul){.out = out,
                      .a = tensor_rows(change.b, first + row, each),
                      .b = tensor_rows(change.a, (first + row) / each * rank, rank),
                      .addend = out,
                      .alpha = change.module->lora_scale,
                      .beta = 1});
    }
}

/* `rows` are the piece's from `first` on. An embedding's A has a row for each of its own, and so gives A B^T. */
static void apply(WeightReader *reader, Change change, Tensor rows, int64_t first) {
    const Module *module = change.module;
    for (int64_t i = 0; i < change.token_rows.rows; i++) {
        int64_t row = module->tokens->at[i] - first;
        if (row >= 0 && row < rows.rows)
            memcpy(tensor_row(rows, row), tensor_row(change.token_rows, i), rows.cols * sizeof(float));
    }
    if (!change.a.data) return;
    if (!reader->cpu) reader->cpu = backend_cpu(thread_pool_size());
    if (module->weight->layout.stacked) {
        apply_to_experts(reader, change, rows, first);
        return;
    }
    bool of_embedding = module == &reader->model->embedding;
    RUN(reader->cpu, matmul,
        &(Matmul){.out = rows,
                  .a = tensor_rows(of_embedding ? change.a : change.b, first, rows.rows),
                  .b = of_embedding ? change.b : change.a,
                  .transpose_b = of_embedding,
                  .addend = rows,
                  .alpha = module->lora_scale,
                  .beta = 1});
}

bool piece_visit(WeightReader *reader, const Weight *w, const Piece *piece, Tensor source, bool merges,
                 RowsVisitor *visit, void *job) {
    Change change = {.module = merges ? piece->adapted : NULL};
    if (change.module) {
        change.a = adapter_copy(reader, change.module->lora_a, piece->adapter_piece);
        change.b = adapter_copy(reader, change.module->lora_b, piece->adapter_piece);
        change.token_rows = adapter_copy(reader, change.module->token_rows, 0);
    }
    bool by_token = (w->group == GROUP_TABLES || w->group == GROUP_HEAD) && !w->layout.transposed, goes_on = true;
    int64_t step = by_token ? ceil_div(NUMBERS_AT_ONCE, source.cols) : source.rows;
    if (w->layout.stacked && layout_is_ours(w->layout) && !w->is_vector) step = source.rows / w->layout.stacked;
    for (int64_t first = 0; goes_on && first < source.rows; first += step) {
        Tensor rows = on_host(reader, tensor_rows(source, first, MIN(step, source.rows - first)));
        if (change.module) rows = copy_of(rows);
        if (change.module) apply(reader, change, rows, first);
        goes_on = visit(job, piece, rows);
        if (change.module) free(rows.data);
    }
    free(change.a.data);
    free(change.b.data);
    free(change.token_rows.data);
    return goes_on;
}

bool weight_visit_merged(WeightReader *reader, const Weight *w, RowsVisitor *visit, void *job, Error *err) {
    bool goes_on = true;
    state_gather(reader->model, STATE_MASTERS, w);
    EACH_PIECE (piece, w) goes_on = goes_on && piece_visit(reader, w, piece, piece_home(w, piece), true, visit, job);
    gather_buffer_clear(reader->model, w);
    return (!w->mapped || guard_check(err)) && goes_on;
}
