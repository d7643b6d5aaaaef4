#include "model/formats/transfer.h"

#include "base/random.h"
#include "kernels/cpu/threads.h"

enum { BLOCK = 32, CHUNK = 4 << 20 };

static void *buffer(Text *text, size_t bytes) {
    RESERVE(text, bytes);
    return text->at;
}

/* With `size` a constant, the copies are plain loads and stores. */
static inline void transpose_band(char *to, const char *from, int64_t rows, int64_t cols, int64_t col, size_t size) {
    for (int64_t row = 0; row < rows; row += BLOCK)
        for (int64_t c = col; c < MIN(col + BLOCK, cols); c++)
            for (int64_t r = row; r < MIN(row + BLOCK, rows); r++)
                memcpy(to + (c * rows + r) * size, from + (r * cols + c) * size, size);
}

typedef struct {
    char *to;
    const char *from;
    int64_t rows, cols;
    size_t size;
} Transposition;

static void transpose_bands(void *job, int64_t begin, int64_t end) {
    const Transposition *t = job;
    for (int64_t col = begin; col < end; col += BLOCK) {
        if (t->size == 4) transpose_band(t->to, t->from, t->rows, t->cols, col, 4);
        if (t->size == 2) transpose_band(t->to, t->from, t->rows, t->cols, col, 2);
    }
}

static void transpose(char *to, const char *from, int64_t rows, int64_t cols, size_t size) {
    parallel_for(transpose_bands, &(Transposition){.to = to, .from = from, .rows = rows, .cols = cols, .size = size},
                 cols, round_up(grain_of_rows(rows), BLOCK));
}

/* Which of the file's rows one of ours is. */
static int64_t stored_row(Layout layout, int64_t row, int64_t rows) {
    int64_t size = layout.rotary.size, pairs = layout.rotary.pairs;
    if (row < layout.rotary.heads * size) {
        int64_t channel = row % size, half = size / 2;
        if (channel >= pairs && channel < half + pairs) row += channel < half ? pairs : pairs - half;
    }
    if (!layout.heads) return row;
    int64_t D = rows / 3 / layout.heads, head = row / D;
    return (head % layout.heads * 3 + head / layout.heads) * D + row % D;
}

/* Each of its matrices by itself. */
static void transpose_stack(char *to, const char *from, size_t size, Tensor ours, int64_t matrices, bool outward) {
    int64_t rows = ours.rows / matrices;
    for (size_t bytes = rows * ours.cols * size, at = 0; at < matrices * bytes; at += bytes)
        transpose(to + at, from + at, outward ? rows : ours.cols, outward ? ours.cols : rows, size);
}

/* The stack's index moves between first and last, after any transposing on the way out and before it on the way in. */
static void restack(char *to, const char *from, size_t size, Tensor ours, Layout layout, bool outward) {
    int64_t E = layout.stacked, each = ours.rows / E * ours.cols;
    SCOPED char *between = layout.transposed ? NEW(char, E *each *size) : NULL;
    if (between && outward) transpose_stack(between, from, size, ours, E, true);
    transpose(between && !outward ? between : to, between && outward ? between : from, outward ? E : each,
              outward ? each : E, size);
    if (between && !outward) transpose_stack(to, between, size, ours, E, false);
}

/* The numbers of a tensor shaped as `ours`, from the file's layout into ours or, `outward`, the other way. */
static const void *rearranged(Transfer *transfer, const char *from, DType type, Tensor ours, Layout layout,
                              bool outward) {
    if (layout_is_ours(layout)) return from;
    size_t size = dtype_size(type), row_bytes = ours.cols * size, bytes = ours.rows * row_bytes;
    char *to = buffer(&transfer->rearranged, bytes);
    if (layout.stack_last)
        restack(to, from, size, ours, layout, outward);
    else if (layout.transposed)
        transpose_stack(to, from, size, ours, MAX(layout.stacked, 1), outward);
    for (int64_t row = 0; (layout.heads || layout.rotary.heads) && row < ours.rows; row++) {
        size_t stored = stored_row(layout, row, ours.rows) * row_bytes, own = row * row_bytes;
        memcpy(to + (outward ? stored : own), from + (outward ? own : stored), row_bytes);
    }
    for (size_t at = 0, C = ours.cols / (layout.taps + 1); layout.taps && at < bytes; at += ours.cols * size) {
        memcpy(to + at, from + at, C * size);
        transpose(to + at + C * size, from + at + C * size, outward ? layout.taps : (int64_t)C,
                  outward ? (int64_t)C : layout.taps, size);
    }
    return to;
}

typedef struct {
    uint16_t *to;
    const char *from;
    DType to_type, from_type;
    uint32_t key;
} Dithering;

/* Random bits, added to those that the type has no room for, carry into the rest as often as the number's own share of
 * a step. What is then left converts exactly. */
static void dither_run(void *job, int64_t begin, int64_t end) {
    enum { RUN_LENGTH = 1024, EXPONENT = 0x7f800000 };
    const Dithering *d = job;
    uint32_t bits[RUN_LENGTH], lost = d->to_type == BF16 ? 0xffff : 0x1fff;
    for (int64_t first = begin; first < end; first += RUN_LENGTH) {
        int64_t count = MIN(RUN_LENGTH, end - first);
        convert_numbers(bits, F32, d->from + first * dtype_size(d->from_type), d->from_type, count);
        for (int64_t i = 0; i < count; i++) {
            uint32_t noise = random_bits(d->key, (uint32_t)(first + i)) & lost;
            bits[i] = (bits[i] & EXPONENT) == EXPONENT ? bits[i] : (bits[i] + noise) & ~lost;
        }
        convert_numbers(d->to + first, d->to_type, bits, F32, count);
    }
}

static bool dithers(const Transfer *transfer, DType from, DType to) {
    return transfer->dithers && (to == BF16 ? from != BF16 : to == F16 && from == F32);
}

static void *dithered(Transfer *transfer, DType to_type, const void *from, DType from_type, int64_t count) {
    Dithering job = {.to = buffer(&transfer->dithered, count * sizeof(uint16_t)),
                     .from = from,
                     .to_type = to_type,
                     .from_type = from_type,
                     .key = (uint32_t)random_key(0, transfer->draws++)};
    parallel_for(dither_run, &job, count, 1 << 16);
    return job.to;
}

void transfer_in(Transfer *transfer, Backend *backend, Tensor to, const void *from, DType type, Layout layout) {
    const WeightFormat *format = weight_format(to.type);
    if (dithers(transfer, type, to.type)) {
        from = dithered(transfer, to.type, from, type, to.rows * to.cols);
        type = to.type;
    }
    from = rearranged(transfer, from, type, to, layout, false);
    if (backend->device.host_memory) {
        format->quantize(to, from, type);
        return;
    }
    for (int64_t row = 0, step = ceil_div(CHUNK, to.cols); row < to.rows; row += step) {
        const void *numbers = (const char *)from + row * to.cols * dtype_size(type);
        Tensor staged = tensor_at(numbers, to.type, MIN(step, to.rows - row), to.cols);
        if (to.type != type) {
            staged.data = buffer(&transfer->converted, tensor_bytes(staged));
            format->quantize(staged, numbers, type);
        }
        RUN(backend, upload, tensor_row(to, row), staged.data, tensor_bytes(staged));
    }
}

const void *transfer_out(Transfer *transfer, Backend *backend, Tensor from, DType type, Layout layout) {
    int64_t count = from.rows * from.cols;
    void *numbers = from.data;
    if (!backend->device.host_memory) {
        numbers = buffer(from.type == type ? &transfer->converted : &transfer->rearranged, tensor_bytes(from));
        RUN(backend, download, numbers, from.data, tensor_bytes(from));
    }
    if (dithers(transfer, from.type, type))
        return rearranged(transfer, dithered(transfer, type, numbers, from.type, count), type, from, layout, true);
    void *converted = from.type == type ? numbers : buffer(&transfer->converted, count * dtype_size(type));
    if (from.type != type) convert_numbers(converted, type, numbers, from.type, count);
    return rearranged(transfer, converted, type, from, layout, true);
}

void transfer_in_quantized(Transfer *transfer, Backend *backend, Tensor to, const WeightFormat *format,
                           const StoredTensor *const *stored) {
    int64_t step = MIN(ceil_div(CHUNK, to.cols), to.rows);
    Tensor packed = tensor_at(NULL, format->type, step, to.cols);
    packed.data = NEW(char, tensor_bytes(packed));
    float *numbers = to.type == format->type ? NULL : NEW(float, step *to.cols);
    for (int64_t first = 0; first < to.rows; first += step) {
        packed.rows = MIN(step, to.rows - first);
        format->pack(packed, first, stored);
        if (numbers) {
            format->dequantize(numbers, packed);
            transfer_in(transfer, backend, tensor_rows(to, first, packed.rows), numbers, F32, (Layout){0});
        } else {
            RUN(backend, upload, tensor_row(to, first), packed.data, tensor_bytes(packed));
        }
    }
    free(numbers);
    free(packed.data);
}

const void *transfer_out_quantized(Transfer *transfer, Backend *backend, Tensor from, int tensor) {
    Tensor rows = tensor_at(buffer(&transfer->rearranged, tensor_bytes(from)), from.type, from.rows, from.cols);
    RUN(backend, download, rows.data, from.data, tensor_bytes(from));
    weight_format(from.type)->unpack(rows, tensor);
    return rows.data;
}

void transfer_free(Transfer *transfer) {
    free(transfer->converted.at);
    free(transfer->rearranged.at);
    free(transfer->dithered.at);
    *transfer = (Transfer){0};
}
