#include "model/save.h"

#include "base/guard.h"
#include "base/progress.h"
#include "data/tokenizer/tokenizer.h"
#include "model/formats/safetensors.h"
#include "model/merge.h"

#include <inttypes.h>

bool staging_write_json(Staging *staging, const char *name, json_object *object, Error *err) {
    SCOPED char *text = formatted("%s\n", json_indented(object));
    return staging_write(staging, name, text, strlen(text), err);
}

bool drop_local_paths(json_object *config) {
    static const char *const keys[] = {"_name_or_path",          "name_or_path", "cache_dir",
                                       "tokenizer_file",         "vocab_file",   "merges_file",
                                       "special_tokens_map_file"};
    bool dropped = false;
    for (size_t i = 0; i < COUNT(keys); i++) {
        if (!json_is_string(json_object_object_get(config, keys[i]))) continue;
        json_object_object_del(config, keys[i]);
        dropped = true;
    }
    return dropped;
}

/* Infinity and NaN are the numbers whose exponent is all ones, and that lies in the top 16 bits of each type. */
static bool all_finite(const uint16_t *halves, DType type, int64_t count) {
    uint16_t exponent = type == F16 ? 0x7c00 : 0x7f80;
    int64_t step = (int64_t)dtype_size(type) / 2;
    int bad = 0;
    for (int64_t i = 0; i < count; i++) bad |= (halves[i * step + step - 1] & exponent) == exponent;
    return !bad;
}

typedef enum { OF_MODEL, OF_ADAPTER, OF_OPTIMIZER } Contents;

typedef struct {
    const Model *model;
    Contents contents;
    OptimizerState state; /* the optimizer's; else the masters */
    DType type;
    WeightReader reader;
    Transfer transfer;
    FILE *file;
    const Weight *weight;   /* that is being written */
    const char *not_finite; /* the tensor for which the file was given up */
} Writer;

static Tensor source_of(const Writer *writer, const Weight *w, const Piece *piece) {
    return writer->contents == OF_OPTIMIZER ? state_piece(writer->model, writer->state, w, piece)
                                            : piece_home(w, piece);
}

/* The name of the piece's first copy in the file, or of a later one; NULL if there is no such. */
static const char *name_of(const Writer *writer, const Weight *w, const Piece *piece, size_t copy) {
    if (writer->contents == OF_ADAPTER && (!w->is_adapter || piece->adapter_names[0]))
        return copy < COUNT(piece->adapter_names) ? piece->adapter_names[copy] : NULL;
    if (copy || !source_of(writer, w, piece).data) return NULL;
    return writer->contents != OF_MODEL ? piece_trained_name(piece) : w->is_adapter ? NULL : piece->name;
}

static bool write_rows(void *job, const Piece *piece, Tensor rows) {
    Writer *writer = job;
    Backend host = {.device.host_memory = true};
    const void *numbers = transfer_out(&writer->transfer, &host, rows, writer->type, writer->weight->layout);
    fwrite(numbers, dtype_size(writer->type), rows.rows * rows.cols, writer->file);
    if (!all_finite(numbers, writer->type, rows.rows * rows.cols)) writer->not_finite = piece->name;
    return !writer->not_finite && !ferror(writer->file);
}

static void write_piece(Writer *writer, const Weight *w, const Piece *piece) {
    Tensor source = source_of(writer, w, piece);
    const WeightFormat *format = weight_format(source.type);
    if (!format->group)
        piece_visit(&writer->reader, w, piece, source, writer->contents == OF_MODEL, write_rows, writer);
    REQUIRE(!format->group || format->unpack);
    for (int i = 0; format->group && i < format->tensor_count; i++)
        fwrite(transfer_out_quantized(&writer->transfer, writer->model->backend, source, i),
               element_type_named(format->tensors[i].dtype)->size, shape_count(piece_shape_in(format, i, w, piece)),
               writer->file);
}

static void write_weight(Writer *writer, const Weight *w, Error *err) {
    bool is_in_file = false;
    EACH_PIECE (piece, w) is_in_file |= name_of(writer, w, piece, 0) != NULL;
    if (!is_in_file) return;
    writer->weight = w;
    state_gather(writer->model, writer->state, w);
    EACH_PIECE (piece, w)
        for (size_t copy = 0; !writer->not_finite && name_of(writer, w, piece, copy); copy++)
            write_piece(writer, w, piece);
    gather_buffer_clear(writer->model, w);
    if (w->mapped && !guard_check(err)) writer->not_finite = NULL;
    if (writer->not_finite)
        fail(err, NULL, 0, "tensor %s is not finite in %s, so it was not saved", writer->not_finite,
             dtype_name(writer->type));
}

static void list_piece(const Writer *writer, Header *header, const Weight *w, const Piece *piece, const char *name) {
    DType type = source_of(writer, w, piece).type;
    const WeightFormat *format = weight_format(weight_format(type)->group ? type : writer->type);
    if (writer->contents == OF_MODEL && piece->split.count) { /* their bytes follow one another as ours do */
        for (size_t i = 0; i < piece->split.count; i++)
            header_add(header, piece->split.at[i].name, format->tensors[0].dtype, split_shape(w, piece));
        return;
    }
    for (int i = 0; i < format->tensor_count; i++) {
        SCOPED char *tensor = formatted("%s%s", name, format->tensors[i].suffix);
        header_add(header, tensor, format->tensors[i].dtype, piece_shape_in(format, i, w, piece));
    }
}

static void write_header(const Writer *writer, const char *frequencies) {
    const Model *model = writer->model;
    Header header = header_start();
    if (writer->contents == OF_ADAPTER && model->lora->base_fingerprint) {
        SCOPED char *digits = formatted("%016" PRIx64, model->lora->base_fingerprint);
        header_add_metadata(&header, BASE_FINGERPRINT_KEY, digits);
    }
    EACH_WEIGHT (w, model)
        EACH_PIECE (piece, w)
            for (size_t copy = 0; name_of(writer, w, piece, copy); copy++)
                list_piece(writer, &header, w, piece, name_of(writer, w, piece, copy));
    if (frequencies) header_add(&header, frequencies, "F32", (Shape){1, {model->config->head_size / 2}});
    for (size_t i = 0; writer->contents == OF_MODEL && i < model->carried.count; i++)
        header_add(&header, model->carried.at[i]->name, model->carried.at[i]->dtype, model->carried.at[i]->shape);
    header_write(&header, writer->file);
}

/* Through a buffer, so that a file which has shrunk faults here, where the guard sees it, and not in a system call. */
static void write_carried(const Model *model, FILE *file, Error *err) {
    char buffer[1 << 16];
    for (size_t i = 0; i < model->carried.count; i++) {
        const StoredTensor *tensor = model->carried.at[i];
        for (size_t at = 0, count; (count = MIN(sizeof buffer, tensor->bytes - at)); at += count)
            fwrite(memcpy(buffer, (const char *)tensor->data + at, count), 1, count, file);
        stored_give_back_pages(tensor);
    }
    if (model->carried.count) guard_check(err);
}

static bool write_tensors(Writer *writer, const char *name, Staging *staging, Error *err) {
    FILE *file = writer->file = staging_open(staging, name, err);
    if (!file) return false;
    const Model *model = writer->reader.model = writer->model;
    writer->transfer.dithers = model->store.path != NULL; /* it began on that file's steps */
    const char *frequencies = writer->contents == OF_MODEL ? model->config->names->frequencies : NULL;
    write_header(writer, frequencies);
    for (int i = 0; i < model->weight_count && !failed(err) && !ferror(file); i++)
        write_weight(writer, &model->weights[i], err);
    Tensor row = tensor_at(model->rope_frequencies[LAYER_FULL], F32, 1, model->config->head_size / 2);
    if (frequencies)
        fwrite(transfer_out(&writer->transfer, model->backend, row, F32, (Layout){0}), 1, tensor_bytes(row), file);
    if (writer->contents == OF_MODEL && !failed(err)) write_carried(model, file, err);
    transfer_free(&writer->transfer);
    weight_reader_free(&writer->reader);
    return staging_close(staging, file, err);
}

bool optimizer_state_save(const Model *model, OptimizerState state, const char *name, Staging *staging, Error *err) {
    Writer writer = {.model = model, .contents = OF_OPTIMIZER, .state = state, .type = F32};
    return write_tensors(&writer, name, staging, err);
}

bool adapter_save(const Model *model, const char *base, Staging *staging, Error *err) {
    json_object *config = lora_config(model, base);
    if (write_tensors(&(Writer){.model = model, .contents = OF_ADAPTER, .type = F32}, ADAPTER_WEIGHTS_NAME, staging,
                      err))
        staging_write_json(staging, ADAPTER_CONFIG_NAME, config, err);
    json_object_put(config);
    return !failed(err);
}

/* transformers once called this key torch_dtype. We keep to the file's own spelling. */
static void record_dtype(json_object *config, DType type) {
    const char *name = type == F32 ? "float32" : type == BF16 ? "bfloat16" : "float16";
    bool has_old_key = json_object_object_get_ex(config, "torch_dtype", NULL);
    if (has_old_key) json_put_string(config, "torch_dtype", name);
    if (!has_old_key || json_object_object_get_ex(config, "dtype", NULL)) json_put_string(config, "dtype", name);
}

/* Masters and merged weights may have outgrown fp16. That must not cost the run, so `type` then becomes fp32. */
static bool write_model(const Model *model, DType *type, Staging *staging, Error *err) {
    Writer asked = {.model = model, .type = *type}, wide = {.model = model, .type = F32};
    Error first = {0}, second = {0};
    if (write_tensors(&asked, WEIGHTS_NAME, staging, &first)) return true;
    bool retries = *type == F16 && asked.not_finite;
    if (!retries || !write_tensors(&wide, WEIGHTS_NAME, staging, &second))
        return fail(err, NULL, 0, "%s", retries && !wide.not_finite ? second.message : first.message);
    note("tensor %s is too large for fp16, so the model is saved in fp32", asked.not_finite);
    *type = F32;
    return true;
}

bool model_check_merge(const Model *model, Error *err) {
    EACH_WEIGHT (w, model)
        if (w->pieces[0].adapted && weight_stored_format(model, w))
            return fail(err, NULL, 0, "an adapter of the experts cannot be merged into their %s weights",
                        model->config->stored_format->title);
    return true;
}

bool model_save(const Model *model, DType type, Staging *staging, Error *err) {
    if (!model_check_merge(model, err) || !write_model(model, &type, staging, err)) return false;
    json_object *config = NULL;
    json_object_deep_copy(model->config->json, &config, NULL);
    /* nanoVLM's config takes no key that it does not know, and names no model type. */
    json_object *places[] = {config, json_object_object_get(config, "text_config"),
                             json_object_object_get(config, "vision_config")};
    for (size_t i = 0; i < COUNT(places) && config_is_of_transformers(model->config); i++) {
        if (!places[i]) continue;
        record_dtype(places[i], type);
        drop_local_paths(places[i]);
        if (model->options.unties && i < 2) json_put_flag(places[i], "tie_word_embeddings", false);
    }
    /* Weights that train were dequantized on loading. */
    if (model->config->stored_format && !model->lora && model_trains_part(model, PART_TEXT))
        json_object_object_del(config, "quantization_config");
    const Processor *processor = &model->config->processor;
    if (processor->edge_key) json_put_integer(config, processor->edge_key, processor->longest_edge);
    staging_write_json(staging, CONFIG_NAME, config, err);
    json_object_put(config);
    return !failed(err);
}

static json_object *special_tokens_of(const Config *config) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    json_object *object = json_object_new_object();
    for (size_t i = 0; i < COUNT(keys); i++) {
        json_object *value = json_object_object_get(json_object_object_get(config->json, "text_config"), keys[i]);
        if (!value) value = json_object_object_get(config->json, keys[i]);
        if (value) json_object_object_add(object, keys[i], json_object_get(value));
    }
    return object;
}

static void add_eos(Json json, int32_t eos) {
    Ids ids = {0};
    bool known = !json_integers(json, "eos_token_id", 0, INT32_MAX, &ids) || has_token_id(ids, eos);
    PUSH(&ids, eos);
    if (!known)
        json_object_object_add(json.object, "eos_token_id",
                               ids.count > 1 ? json_new_ids(ids.at, ids.count) : json_object_new_int(eos));
    free(ids.at);
}

bool generation_config_save(const Config *config, const char *folder, Ids eos, Staging *staging, Error *err) {
    Json file = json_open(folder, GENERATION_CONFIG_NAME, err);
    if (!file.object) file.object = special_tokens_of(config);
    for (size_t i = 0; i < eos.count; i++) add_eos(file, eos.at[i]);
    if (!failed(err)) staging_write_json(staging, GENERATION_CONFIG_NAME, file.object, err);
    json_close(file);
    return !failed(err);
}
