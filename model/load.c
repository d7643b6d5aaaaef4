#include "model/load.h"

#include "base/guard.h"
#include "model/formats/safetensors.h"
#include "model/vocabulary.h"

/* ---- Matching names and shapes ---- */

/* Finds a tensor under its name, an alias of the family's, or its name without the model's prefix. */
static StoredTensor *claim(const Model *model, const Store *store, const char *name) {
    const Family *family = model->config->family;
    StoredTensor *tensor = store_find(store, name);
    for (size_t i = 0; !tensor && i <= COUNT(family->aliases); i++) {
        SCOPED char *other =
            alias_apply(i < COUNT(family->aliases) ? family->aliases[i] : (Alias){model->config->prefix, ""}, name);
        if (other) tensor = store_find(store, other);
    }
    if (tensor) tensor->claimed = true;
    return tensor;
}

/* A tied matrix may be stored under either name, or under both if they agree. */
static const StoredTensor *claim_tied(Model *model, const StoredTensor *embedding, Error *err) {
    const Config *c = model->config;
    SCOPED char *name = c->names->tied_as_head
                            ? formatted("%s%s.weight", c->prefix, module_names(c->names, ROLE_EMBEDDING)[0])
                            : formatted("%s.weight", c->head_name);
    const StoredTensor *head = claim(model, &model->store, name);
    if (head && embedding && !stored_equal(head, embedding))
        fail(err, head->path, 0,
             "tensor %s differs from %s, but config.json ties them: set \"tie_word_embeddings\": false", head->name,
             embedding->name);
    return embedding ? embedding : head;
}

static bool check_shape(const StoredTensor *stored, Shape shape, Error *err) {
    SCOPED char *got = shape_text(stored->shape), *want = shape_text(shape);
    if (strcmp(got, want) != 0)
        fail(err, stored->path, 0, "tensor %s has shape %s, but the config makes it %s", stored->name, got, want);
    return !failed(err);
}

static bool check_tensor(const Store *store, const StoredTensor *stored, const char *name, Shape shape, Error *err) {
    if (!stored) return fail(err, store->path, 0, "tensor %s is missing", name);
    DType type;
    if (!stored_type(stored, &type))
        return fail(err, stored->path, 0, "tensor %s is %s, but weights must be F32, BF16 or F16", stored->name,
                    stored->dtype);
    return check_shape(stored, shape, err);
}

static bool check_piece(const Store *store, const StoredTensor *stored, const Weight *weight, const Piece *piece,
                        Error *err) {
    return check_tensor(store, stored, piece_trained_name(piece), piece_shape(weight, piece), err);
}

/* The first tensor stands for them all. */
static bool match_split(Model *model, const Weight *weight, Piece *piece, Error *err) {
    for (SplitTensor *part = piece->split.at; part < piece->split.at + piece->split.count; part++) {
        part->stored = claim(model, &model->store, part->name);
        if (!check_tensor(&model->store, part->stored, part->name, split_shape(weight, piece), err)) return false;
    }
    piece->in_model = piece->split.at[0].stored;
    if (!piece->stored[0]) piece->stored[0] = piece->in_model;
    return true;
}

static bool match_quantized(Model *model, const WeightFormat *format, const Weight *weight, Piece *piece, Error *err) {
    for (int i = 0; i < format->tensor_count; i++) {
        SCOPED char *name = formatted("%s%s", piece->name, format->tensors[i].suffix);
        const char *dtype = format->tensors[i].dtype;
        const StoredTensor *stored = piece->stored[i] = claim(model, &model->store, name);
        if (!stored)
            fail(err, model->store.path, 0, "tensor %s is missing", name);
        else if (strcmp(stored->dtype, dtype) != 0)
            fail(err, stored->path, 0, "tensor %s is %s, but %s is stored as %s", name, stored->dtype, format->title,
                 dtype);
        else
            check_shape(stored, piece_shape_in(format, i, weight, piece), err);
    }
    piece->in_model = piece->stored[0];
    return !failed(err);
}

/* A vocabulary that has been resized, or has gained the tokens for images, keeps the rows that it has. */
static int64_t rows_in_file(const Config *c, const Weight *weight, const Piece *piece) {
    const StoredTensor *stored = piece->in_model;
    if (!is_vocabulary(weight) || !stored || stored->shape.rank != 2) return piece->rows;
    return c->vision_folder ? MIN(piece->rows, stored->shape.dim[0]) : c->stored_vocab ? c->stored_vocab : piece->rows;
}

static bool match_piece(Model *model, const Weight *weight, Piece *piece, Error *err) {
    const WeightFormat *format = weight_stored_format(model, weight);
    if (format) return match_quantized(model, format, weight, piece, err);
    const Config *c = model->config;
    const Store *store = c->vision_folder && weight->part == PART_VISION ? &model->vision_store : &model->store;
    const StoredTensor *stored =
        is_tied_copy(model, weight) ? model->embedding.weight->pieces[0].in_model : claim(model, store, piece->name);
    if (weight->role == ROLE_EMBEDDING && c->tied) stored = claim_tied(model, stored, err);
    if (!stored && piece->split.count) return match_split(model, weight, piece, err);
    piece_join(piece);
    piece->in_model = stored;
    if (!piece->stored[0]) piece->stored[0] = stored;
    Piece in_file = {.name = piece->name, .rows = rows_in_file(c, weight, piece)};
    bool is_new = c->vision_folder && weight->part == PART_PROJECTOR;
    return is_new || check_piece(store, stored, weight, &in_file, err);
}

static bool is_buffer(const TensorNames *names, const char *name) {
    for (size_t i = 0; i < COUNT(names->buffers) && names->buffers[i]; i++)
        if (path_ends_with(name, names->buffers[i])) return true;
    return false;
}

static bool check_all_claimed(const Model *model, const Store *store, Error *err) {
    for (const StoredTensor *tensor = store->tensors.at; tensor < store->tensors.at + store->tensors.count; tensor++)
        if (!tensor->claimed && !is_buffer(model->config->names, tensor->name))
            return fail(err, tensor->path, 0, "tensor %s is no part of the model that the config describes",
                        tensor->name);
    return true;
}

/* Whether the name is the language model's, in any of its spellings. */
static bool is_text_tensor(const Config *c, const char *name) {
    if (!strncmp(name, c->prefix, strlen(c->prefix)) || !strncmp(name, c->head_name, strlen(c->head_name))) return true;
    for (const Alias *alias = c->family->aliases; alias->other; alias++)
        if (!strncmp(name, alias->other, strlen(alias->other))) return true;
    return false;
}

/* A wrapper's other parts, and the matrices that files keep for layers which borrow their keys. */
static void claim_carried(Model *model) {
    const Config *c = model->config;
    Strings unused = weights_unused_names(model);
    for (size_t i = 0; i < unused.count; i++) {
        StoredTensor *tensor = claim(model, &model->store, unused.at[i]);
        if (tensor) PUSH(&model->carried, tensor);
        free((char *)unused.at[i]);
    }
    free(unused.at);
    StoredTensors all = model->store.tensors;
    for (StoredTensor *tensor = all.at; c->wrapped && tensor < all.at + all.count; tensor++) {
        if (tensor->claimed || is_text_tensor(c, tensor->name)) continue;
        tensor->claimed = true;
        PUSH(&model->carried, tensor);
    }
}

/* Every weight of the model itself must be in its files, and nothing else may be. */
static bool match_model(Model *model, Error *err) {
    for (Weight *w = model->weights; w < model->weights + model->weight_count; w++)
        for (Piece *piece = w->pieces; !w->is_adapter && piece < w->pieces + w->piece_count; piece++)
            if (!match_piece(model, w, piece, err)) return false;
    claim_carried(model);
    return check_all_claimed(model, &model->store, err);
}

/* The same for a stored adapter, whose tensors were found as it was attached. */
static bool check_adapter(const Model *model, Error *err) {
    const Store *store = &model->lora->store;
    EACH_WEIGHT (w, model)
        EACH_PIECE (piece, w)
            if ((w->is_adapter || piece->stored[0] != piece->in_model) &&
                !check_piece(store, piece->stored[0], w, piece, err))
                return false;
    return check_all_claimed(model, store, err);
}

static bool check_head_sizes(const Config *config, int multiple, Error *err) {
    for (const Config *c = config; c; c = c->vision)
        for (const int32_t *size = (int32_t[]){c->head_size, c->full_heads.size, c->layer_input_width}, *end = size + 3;
             size < end; size++)
            if (*size % multiple)
                return fail(err, config->path, 0, "the %s is %d, but on a GPU it must be a multiple of %d",
                            size + 1 < end ? "head size" : "width of a per-layer embedding", *size, multiple);
    return true;
}

bool model_open(Model *model, const Config *config, Backend *backend, ModelOptions options, const char *folder,
                Lora *lora, Error *err) {
    REQUIRE(config);
    options.unties = lora && lora_unties(lora, config);
    weights_describe(model, config, backend, options);
    if (!check_head_sizes(config, backend->device.head_size_multiple, err)) return false;
    const char *tower = config->vision_folder;
    if (folder && tower && !store_open_folder(&model->vision_store, tower, MODEL_WEIGHTS, err)) return false;
    if (folder && !store_open_folder(&model->store, folder, MODEL_WEIGHTS, err)) return false;
    if (lora && !lora_attach(model, lora, err)) return false;
    if (folder && !match_model(model, err)) return false;
    if (lora && lora->store.path && !check_adapter(model, err)) return false;
    weights_place(model);
    return true;
}

bool model_identify_base(const Model *model, Lora *lora, bool must_match, Error *err) {
    lora->base_fingerprint = model_base_fingerprint(model);
    SCOPED char *recorded = lora->json ? safetensors_metadata(lora->store.files.at[0], BASE_FINGERPRINT_KEY) : NULL;
    return !must_match || !recorded || strtoull(recorded, NULL, 16) == lora->base_fingerprint ||
           fail(err, lora->path, 0,
                "the weights in %s are not those that this adapter was trained on; name its model with --base",
                model->store.path);
}

size_t model_weight_bytes(const Model *model) {
    size_t bytes = arena_footprint(&model->weight_memory, &model->backend->device);
    for (const Weight *w = model->weights; w < model->weights + model->weight_count; w++)
        for (int i = 0; w->mapped && i < w->part_count; i++) bytes += tensor_bytes(w->parts[i]);
    return bytes;
}

/* ---- Filling ---- */

static void load_piece(const Model *model, Transfer *transfer, Tensor to, const Weight *weight,
                       const StoredTensor *stored) {
    DType type;
    stored_type(stored, &type);
    to.rows = MIN(to.rows, shape_count(stored->shape) / to.cols);
    transfer_in(transfer, model->backend, to, stored->data, type, weight->layout);
}

/* A checkpoint's weights are laid out as the model's files are, but its moments always have the experts stacked. */
static void load_state_piece(const Model *model, Transfer *transfer, Tensor to, const Weight *w, const Piece *piece,
                             const Store *store, Error *err) {
    bool is_split = piece->split.count && !store_find(store, piece_trained_name(piece));
    Shape shape = is_split ? split_shape(w, piece) : piece_shape(w, piece);
    for (int64_t i = 0, count = is_split ? (int64_t)piece->split.count : 1; i < count && !failed(err); i++) {
        const char *name = is_split ? piece->split.at[i].name : piece_trained_name(piece);
        const StoredTensor *stored = store_find(store, name);
        if (check_tensor(store, stored, name, shape, err))
            load_piece(model, transfer, tensor_rows(to, i * to.rows / count, to.rows / count), w, stored);
        stored_give_back_pages(stored);
    }
}

bool optimizer_state_load(const Model *model, OptimizerState state, const char *path, Error *err) {
    Store store = {0};
    Transfer transfer = {0};
    store_open_file(&store, path, err);
    for (const Weight *w = model->weights; w < model->weights + model->weight_count; w++) {
        for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count && !failed(err); piece++) {
            Tensor to = state_piece(model, state, w, piece);
            if (to.data) load_state_piece(model, &transfer, to, w, piece, &store, err);
        }
        state_scatter(model, state, w);
    }
    transfer_free(&transfer);
    guard_check(err);
    store_close(&store);
    return !failed(err);
}

static void upload_position_constants(const Model *model) {
    const Config *c = model->config;
    float *numbers = NEW(float, MAX(MAX_HEAD_SIZE, c->heads));
    EACH_ROPE (kind, c) {
        int32_t size = config_heads(c, kind).size;
        rope_frequencies(numbers, c->rope[kind], size, 0);
        RUN(model->backend, upload, model->rope_frequencies[kind], numbers,
            rope_pairs(c->rope[kind], size) * sizeof(float));
    }
    if (model->alibi_slopes) {
        alibi_slopes(numbers, c->heads);
        RUN(model->backend, upload, model->alibi_slopes, numbers, c->heads * sizeof(float));
    }
    free(numbers);
}

static void load_split(const Model *model, Transfer *transfer, const Weight *w, const Piece *piece) {
    for (int64_t i = 0, rows = split_shape(w, piece).dim[0]; i < (int64_t)piece->split.count; i++) {
        load_piece(model, transfer, tensor_rows(piece_home(w, piece), i * rows, rows), w, piece->split.at[i].stored);
        stored_give_back_pages(piece->split.at[i].stored);
    }
}

static void load_weight(const Model *model, Transfer *transfer, const Weight *w) {
    const WeightFormat *format = weight_stored_format(model, w);
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count; piece++) {
        if (format)
            transfer_in_quantized(transfer, model->backend, piece_home(w, piece), format, piece->stored);
        else if (piece->split.count && piece->stored[0] == piece->in_model)
            load_split(model, transfer, w, piece);
        else
            load_piece(model, transfer, piece_home(w, piece), w, piece->stored[0]);
        for (int i = 0; i < MAX_STORED_TENSORS; i++) stored_give_back_pages(piece->stored[i]);
    }
}

static void release_files(const Store *store) {
    for (size_t i = 0; i < store->files.count; i++) guard_release(store->files.at[i].mapping);
}

/* What is saved in each checkpoint must not depend on the file. Only the first rank saves. */
static void copy_carried(const Model *model) {
    for (size_t i = 0; !model->options.sharding.rank && i < model->carried.count; i++) {
        StoredTensor *tensor = model->carried.at[i];
        if (tensor->copied) continue;
        const void *copy = memcpy(NEW(char, tensor->bytes), tensor->data, tensor->bytes);
        stored_give_back_pages(tensor);
        tensor->data = copy;
        tensor->copied = true;
    }
}

/* A file whose weights have all been copied may change from now on. */
static bool finish_reading(const Model *model, Error *err) {
    bool saves_whole = model->options.trains && !model->lora;
    if (saves_whole) copy_carried(model);
    if (!guard_check(err)) return false;
    bool maps_model = model->lora && model->carried.count, maps_adapter = false; /* for merging */
    EACH_WEIGHT (w, model)
        EACH_PIECE (piece, w)
            if (w->mapped) *(piece->stored[0] == piece->in_model ? &maps_model : &maps_adapter) = true;
    if (model->lora && !maps_adapter) release_files(&model->lora->store);
    if (!maps_model) release_files(&model->store);
    if (!maps_model) release_files(&model->vision_store);
    return true;
}

static void fill_weight(Model *model, Transfer *transfer, const Weight *w, uint64_t seed) {
    transfer->dithers = model->options.dithers && !w->is_adapter && !w->is_vector;
    if (!w->pieces[0].stored[0])
        initialize_weight(model, transfer, w, seed);
    else if (!w->mapped)
        load_weight(model, transfer, w);
    if (is_vocabulary(w)) vocabulary_start_table(model, transfer, w);
}

bool model_load(Model *model, uint64_t seed, Error *err) {
    if (model->loaded) return true;
    if (!arena_reserve(&model->weight_memory, model->backend, "weights", err)) return false;
    if (model->options.trains && !arena_reserve(&model->gradient_memory, model->backend, "gradients", err))
        return false;
    weights_place(model);
    /* Fault the pages in first: threads that fill one tensor would wait for each other at each huge page. */
    if (model->backend->device.host_memory)
        RUN(model->backend, zero, model->weight_memory.base, model->weight_memory.reserved);

    Transfer transfer = {0};
    EACH_WEIGHT (w, model) {
        fill_weight(model, &transfer, w, seed);
        if (w->start != START_AS_TABLE) state_scatter(model, STATE_MASTERS, w);
    }
    vocabulary_start_adapter(model, &transfer);
    EACH_WEIGHT (w, model)
        if (w->start == START_AS_TABLE) state_scatter(model, STATE_MASTERS, w);
    transfer_free(&transfer);
    model_round_masters(model);
    upload_position_constants(model);
    model->loaded = finish_reading(model, err);
    return model->loaded;
}
