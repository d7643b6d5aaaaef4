#include "base/progress.h"
#include "model/gguf/metadata.h"
#include "model/merge.h"

/* ---- Listing ---- */

static bool is_exported(const Model *model, const Weight *w) {
    return !w->is_adapter && (w->role != ROLE_HEAD || gguf_has_head(model));
}

static GgmlType type_of(const Weight *w, GgmlType asked) {
    if (w->is_vector) return GGML_F32;
    return asked == GGML_Q8_0 && w->cols % Q8_0_BLOCK ? GGML_F16 : asked;
}

static char *tensor_name(const Config *c, const Weight *w, const Piece *piece) {
    const char *module = (*c->family->gguf->modules)[w->role][piece - w->pieces];
    const char *ending = w->group == GROUP_BIASES ? "bias" : "weight";
    REQUIRE(module);
    return w->depth == NONE ? formatted("%s.%s", module, ending) : formatted("blk.%d.%s.%s", w->depth, module, ending);
}

static bool has_rope_factors(const Config *c) { return c->rope[LAYER_FULL].kind == ROPE_LLAMA3; }

static GgufHeader make_header(const GgufSource *source) {
    const Config *c = source->model->config;
    GgufHeader header = {0};
    gguf_put_settings(&header, source);
    gguf_put_vocabulary(&header, source);
    if (has_rope_factors(c)) gguf_list_tensor(&header, "rope_freqs.weight", GGML_F32, 0, c->head_size / 2);
    EACH_WEIGHT (w, source->model) {
        if (!is_exported(source->model, w)) continue;
        EACH_PIECE (piece, w) {
            SCOPED char *name = tensor_name(c, w, piece);
            gguf_list_tensor(&header, name, type_of(w, source->type), w->is_vector ? 0 : piece->rows,
                             w->is_vector ? piece->rows : w->cols);
        }
    }
    return header;
}

bool gguf_check(const GgufSource *source, Error *err) {
    if (!gguf_check_settings(source->model, err) || !gguf_check_vocabulary(source, err)) return false;
    const Config *c = source->model->config;
    if (gguf_context(c) < c->context)
        note("gguf: llama.cpp has no sliding window for this model, so the file's context is the window, %d tokens",
             gguf_context(c));
    return true;
}

size_t gguf_file_bytes(const GgufSource *source) {
    GgufHeader header = make_header(source);
    size_t bytes = gguf_header_bytes(&header) + header.data_bytes;
    gguf_header_free(&header);
    return bytes;
}

/* ---- Writing ---- */

typedef struct {
    const GgufSource *source;
    FILE *file;
    const Weight *weight;
    int64_t rows_left; /* of the piece */
    Text encoded;
    const char *not_finite; /* the tensor for which the file was given up */
} Writer;

/* What each plain frequency is divided by. */
static void write_rope_factors(const Config *c, FILE *file) {
    float plain[MAX_HEAD_SIZE / 2], factors[MAX_HEAD_SIZE / 2];
    rope_frequencies(plain, (Rope){.theta = c->rope[LAYER_FULL].theta}, c->head_size, 0);
    rope_frequencies(factors, c->rope[LAYER_FULL], c->head_size, 0);
    for (int i = 0; i < c->head_size / 2; i++) factors[i] = plain[i] / factors[i];
    fwrite(factors, sizeof(float), c->head_size / 2, file);
    gguf_align(file);
}

/* Our RoPE turns channel i of a head with channel i + D / 2. Where llama.cpp's turns neighbours, the rows of the
 * queries and keys are interleaved to match. */
static int64_t source_row(const Config *c, const Weight *w, const Piece *piece, int64_t row) {
    enum { VALUES_PIECE = 2 };
    if (!c->family->gguf->interleaves_rope || w->role != ROLE_QKV || piece - w->pieces == VALUES_PIECE) return row;
    int64_t channel = row % c->head_size;
    return row - channel + channel / 2 + channel % 2 * (c->head_size / 2);
}

static bool write_rows(void *job, const Piece *piece, Tensor rows) {
    Writer *writer = job;
    const Config *c = writer->source->model->config;
    const Weight *w = writer->weight;
    GgmlType type = type_of(w, writer->source->type);
    size_t row_bytes = ggml_bytes(type, rows.cols);
    RESERVE(&writer->encoded, rows.rows * row_bytes);
    for (int64_t row = 0; row < rows.rows; row++) {
        const float *numbers = tensor_row(rows, source_row(c, w, piece, row));
        float scale = w->group == GROUP_NORMS ? *numbers + c->norm_offset : 0; /* llama.cpp adds no offset */
        if (ggml_encode(writer->encoded.at + row * row_bytes, type, w->group == GROUP_NORMS ? &scale : numbers,
                        rows.cols))
            continue;
        writer->not_finite = piece->name;
        return false;
    }
    fwrite(writer->encoded.at, row_bytes, rows.rows, writer->file);
    if (!writer->rows_left) writer->rows_left = piece->rows;
    writer->rows_left -= rows.rows;
    if (!writer->rows_left) gguf_align(writer->file);
    return !ferror(writer->file);
}

/* Gives the tensor that is not finite in the type, if that is why the file is not whole. */
static const char *write_file(const GgufSource *source, Staging *staging, Error *err) {
    const Model *model = source->model;
    Writer writer = {.source = source, .file = staging_open(staging, GGUF_NAME, err)};
    if (!writer.file) return NULL;
    GgufHeader header = make_header(source);
    gguf_write_header(&header, writer.file);
    gguf_header_free(&header);
    if (has_rope_factors(model->config)) write_rope_factors(model->config, writer.file);
    WeightReader reader = {.model = model};
    EACH_WEIGHT (w, model) {
        writer.weight = w;
        if (is_exported(model, w) && !weight_visit_merged(&reader, w, write_rows, &writer, err)) break;
    }
    staging_close(staging, writer.file, err);
    weight_reader_free(&reader);
    free(writer.encoded.at);
    return failed(err) ? NULL : writer.not_finite;
}

bool gguf_stage(const GgufSource *source, Staging *staging, Error *err) {
    const char *too_large = write_file(source, staging, err);
    if (!too_large) return !failed(err);
    GgufSource wider = *source;
    wider.type = GGML_BF16;
    const char *not_finite = source->type == GGML_BF16 ? too_large : write_file(&wider, staging, err);
    if (not_finite) return fail(err, NULL, 0, "tensor %s is not finite, so " GGUF_NAME " was not saved", not_finite);
    if (!failed(err)) note("tensor %s is too large for fp16, so " GGUF_NAME " is saved in bf16", too_large);
    return !failed(err);
}
