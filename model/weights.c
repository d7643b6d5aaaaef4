#include "model/weights.h"

#include "model/buckets.h"

Shape piece_shape(const Weight *weight, const Piece *piece) {
    if (weight->stored_shape.rank) return weight->stored_shape;
    Layout layout = weight->layout;
    int64_t rows = piece->rows / MAX(layout.stacked, 1);
    Shape shape = {0};
    if (layout.stacked) shape.dim[shape.rank++] = layout.stacked;
    if (layout.transposed) shape.dim[shape.rank++] = weight->cols;
    shape.dim[shape.rank++] = rows;
    if (!layout.transposed && !weight->is_vector) shape.dim[shape.rank++] = weight->cols;
    return shape;
}

Shape piece_shape_in(const WeightFormat *format, int tensor, const Weight *weight, const Piece *piece) {
    int64_t matrices = MAX(weight->layout.stacked, 1);
    return format->stored_shape ? format->stored_shape(tensor, matrices, piece->rows / matrices, weight->cols)
                                : piece_shape(weight, piece);
}

/* Only the language model's own matmuls are ever quantized, and not its routers' or gates'. */
static bool can_hold(const WeightFormat *format, const Weight *w) {
    return format && !w->is_vector && !w->is_adapter && w->part >= PART_TEXT && w->group != GROUP_TABLES &&
           w->role != ROLE_ROUTER && w->role != ROLE_SHARED_GATE &&
           format->matmuls & (w->layout.stacked ? FOR_EXPERTS : FOR_LINEAR);
}

const WeightFormat *weight_stored_format(const Model *model, const Weight *w) {
    return can_hold(model->config->stored_format, w) ? model->config->stored_format : NULL;
}

int64_t model_parameter_count(const Model *model, bool of_adapter) {
    int64_t count = 0;
    EACH_WEIGHT (w, model)
        EACH_PIECE (piece, w)
            if (of_adapter ? w->is_adapter || piece->adapter_names[0]
                           : !w->is_adapter && !is_tied_copy(model, w) && !is_constant(w))
                count += piece->rows * w->cols;
    return count;
}

bool model_trains_part(const Model *model, Part part) {
    EACH_BUCKET (b, model)
        if (b->part == part) return true;
    return false;
}

/* ---- Memory ---- */

Tensor weight_at(const Model *model, const Weight *w, void *data, DType type) {
    int64_t rows = round_up(w->rows, w->group == GROUP_HEAD ? model->backend->device.vocab_multiple : 1);
    return w->is_vector ? tensor_at(data, type, 1, w->rows) : tensor_at(data, type, rows, w->cols);
}

/* One that holds every piece exactly. */
static DType stored_type_of_all(const Weight *w, DType fallback) {
    DType common = fallback, type;
    EACH_PIECE (piece, w) {
        if (!piece->stored[0] || !stored_type(piece->stored[0], &type)) return fallback;
        common = piece == w->pieces || type == common ? type : F32;
        for (size_t i = 1; i < piece->split.count; i++)
            if (strcmp(piece->split.at[i].stored->dtype, piece->stored[0]->dtype) != 0) common = F32;
    }
    return common;
}

static DType frozen_type(const Model *model, const Weight *w) {
    ModelOptions options = model->options;
    if (w->is_vector || w->is_adapter) return w->group == GROUP_NORMS ? F32 : options.compute;
    if (weight_stored_format(model, w)) return model->config->stored_format->type;
    if (can_hold(options.quantized, w) && w->group != GROUP_HEAD) return options.quantized->type;
    if (can_hold(options.quantized, w) && quantizes_head(options)) return Q8;
    return options.keeps_stored_types ? stored_type_of_all(w, options.frozen_type) : options.frozen_type;
}

/* Not what is saved in each checkpoint, which must not depend on the file, nor a table with rows to fill in. */
static bool can_map(const Model *model, const Weight *w, DType type) {
    if (model->options.trains && (!model->lora || w->pieces[0].adapter_names[0])) return false;
    if (is_vocabulary(w) && model->config->new_tokens.count) return false;
    if (!model->backend->device.host_memory || w->is_vector || !layout_is_ours(w->layout) || w->is_adapter)
        return false;
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count; piece++) {
        DType stored;
        if (!piece->stored[0] || !stored_type(piece->stored[0], &stored) || stored != type) return false;
        if (shape_count(piece->stored[0]->shape) != piece->rows * w->cols) return false;
        if ((uintptr_t)piece->stored[0]->data % dtype_size(type)) return false;
    }
    return true;
}

static void place_frozen(Model *model, Weight *w) {
    DType type = frozen_type(model, w);
    REQUIRE(!model->options.trains || weight_format(type)->matmuls & FOR_BACKWARD);
    w->mapped = can_map(model, w, type);
    w->part_count = w->mapped ? w->piece_count : 1;
    for (int i = 0; w->mapped && i < w->piece_count; i++)
        w->parts[i] = tensor_at(w->pieces[i].stored[0]->data, type, w->pieces[i].rows, w->cols);
    if (w->mapped) return;
    w->parts[0] = weight_at(model, w, NULL, type);
    w->parts[0].data = arena_take(&model->weight_memory, tensor_bytes(w->parts[0]));
}

void weights_place(Model *model) {
    buckets_place(model);
    for (Weight *w = model->weights; w < model->weights + model->weight_count; w++)
        if (!w->trains) place_frozen(model, w);
    if (model->embedding.token_rows)
        model->token_slots = arena_tensor(&model->weight_memory, F32, model->embedding.weight->rows, SLOT_COLUMNS);
    EACH_ROPE (kind, model->config)
        model->rope_frequencies[kind] =
            arena_take(&model->weight_memory, config_heads(model->config, kind).size / 2 * sizeof(float));
    if (model->config->positions == POSITIONS_ALIBI)
        model->alibi_slopes = arena_take(&model->weight_memory, model->config->heads * sizeof(float));
}

void piece_join(Piece *piece) {
    for (size_t i = 0; i < piece->split.count; i++) free(piece->split.at[i].name);
    free(piece->split.at);
    memset(&piece->split, 0, sizeof piece->split);
}

void model_close(Model *model) {
    for (Weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        for (Piece *piece = w->pieces; piece < w->pieces + w->piece_count; piece++) {
            piece_join(piece);
            free(piece->name);
            for (size_t i = 0; i < COUNT(piece->adapter_names); i++) free(piece->adapter_names[i]);
        }
    }
    for (size_t i = 0; i < model->further_pairs.count; i++) free(model->further_pairs.at[i]);
    free(model->further_pairs.at);
    free(model->carried.at);
    free(model->embedding_tokens.at);
    free(model->head_tokens.at);
    EACH_BUCKET (b, model) free(b->slices.at);
    free(model->buckets);
    arena_destroy(&model->weight_memory);
    arena_destroy(&model->gradient_memory);
    store_close(&model->store);
    store_close(&model->vision_store);
    if (model->vision) free(model->vision->blocks);
    free(model->vision);
    free(model->weights);
    free(model->blocks);
    *model = (Model){0};
}
