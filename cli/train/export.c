#include "cli/train/export.h"

#include "base/untrusted.h"
#include "base/utf8.h"
#include "model/save.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>

/* ---- A model's files ---- */

static bool matches_any(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, FNM_PATHNAME)) patterns++;
    return *patterns;
}

/* chat_save writes these as it needs them. */
static bool is_chat_file(const char *name) {
    return matches_any(name, (const char *[]){TEMPLATES_FOLDER "/default.jinja", TOOL_TEMPLATE_NAME, NULL});
}

/* We make no use of these, but transformers takes them for the tokenizer's or the processor's. */
static bool is_companion(const char *name) {
    static const char *const patterns[] = {(TEMPLATES_FOLDER "/*.jinja"),
                                           "tekken.json",
                                           "tiktoken.model",
                                           "tokenizer.model.v[0-9]",
                                           "video_preprocessor_config.json",
                                           "audio_tokenizer_config.json",
                                           NULL};
    return matches_any(name, patterns) && !is_chat_file(name);
}

bool export_owns_file(const char *name) {
    static const char *const names[] = {
        WEIGHTS_NAME, CONFIG_NAME, ADAPTER_WEIGHTS_NAME, ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME, GGUF_NAME, NULL};
    return matches_any(name, names) || is_chat_file(name) || is_companion(name) || tokenizer_owns_file(name) ||
           processor_owns_file(name);
}

static void visit_listing(DIR *listing, const char *prefix, FileVisitor *visit, void *job, Error *err) {
    for (const struct dirent *entry; !failed(err) && (entry = readdir(listing));) {
        SCOPED char *name = formatted("%s%s", prefix, entry->d_name);
        visit(job, name, err);
    }
    closedir(listing);
}

bool export_visit_folder(const char *folder, FileVisitor *visit, void *job, Error *err) {
    DIR *listing = opendir(folder);
    if (!listing) return fail_system(err, folder, "list");
    int descriptor = openat(dirfd(listing), TEMPLATES_FOLDER, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *templates = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (templates) visit_listing(templates, TEMPLATES_FOLDER "/", visit, job, err);
    if (!templates && errno != ENOENT && errno != ENOTDIR) fail_system(err, folder, "list " TEMPLATES_FOLDER);
    visit_listing(listing, "", visit, job, err);
    return !failed(err);
}

/* ---- Staging ---- */

/* A link that may not be followed is left behind. */
static void keep_if_companion(void *job, const char *name, Error *err) {
    Staging *staging = job;
    SCOPED char *path = path_join(staging->folder, name);
    if (is_companion(name) && untrusted_check(path, &(Error){0})) staging_copy(staging, staging->folder, name, err);
}

/* They are the new model's own if it is saved where its tokenizer came from. */
static bool keep_companions(const Setup *setup, Staging *staging, Error *err) {
    const char *source = setup->tokenizer_folder ? setup->tokenizer_folder : setup->folder;
    return !path_is_same(source, staging->folder) || export_visit_folder(source, keep_if_companion, staging, err);
}

static bool stage_generation_config(const Export *e, Staging *staging, Error *err) {
    const Setup *setup = e->setup;
    int32_t ends[] = {setup->tokenizer ? setup_encode_context(setup).eos : NONE,
                      e->learned_chats ? chat_end_of_turn(setup->chat) : NONE};
    Ids eos = {0};
    for (size_t i = 0; i < COUNT(ends); i++)
        if (ends[i] != NONE) PUSH(&eos, ends[i]);
    generation_config_save(&setup->config, setup_generation_folder(setup), eos, staging, err);
    free(eos.at);
    return !failed(err);
}

static void clean_tokenizer_config(Staging *copied, Error *err) {
    static const char name[] = "tokenizer_config.json";
    for (size_t i = 0; i < copied->names.count; i++) {
        if (strcmp(copied->names.at[i], name) != 0) continue;
        json_object *config = json_parse(copied->held.at[i].at, copied->held.at[i].count, NULL, 0, &(Error){0});
        if (drop_local_paths(config)) staging_write_json(copied, name, config, err);
        json_object_put(config);
    }
}

static const char *processor_folder(const Setup *setup) {
    if (setup->vision_folder) return NULL;
    return processor_exists_in(setup->adapter_folder) ? setup->adapter_folder : setup->folder;
}

static bool copy_files(Export *e, Error *err) {
    const Setup *setup = e->setup;
    const Config *c = &setup->config;
    if (setup->tokenizer && tokenizer_save(setup->tokenizer, &e->copied, err)) clean_tokenizer_config(&e->copied, err);
    if (c->vision || c->wrapped) processor_save(&c->processor, processor_folder(setup), &e->copied, err);
    return !failed(err) && stage_generation_config(e, &e->copied, err);
}

/* A fine-tune moves most weights by less than a step of bf16. fp16's steps are eight times finer, in the same bytes. */
static DType type_to_save(const Export *e) {
    const SetupArgs *args = e->setup->args;
    ModelOptions options = e->model->options;
    DType type = options.trains ? options.compute : options.frozen_type;
    bool keeps_bf16 = args->dtype == DTYPE_BF16 || args->from_scratch || e->model->config->overflows_fp16;
    return type == BF16 && !keeps_bf16 ? F16 : type;
}

static bool open_gguf(Export *e, Error *err) {
    static const GgmlType types[] = {[GGUF_IN_F16] = GGML_F16, [GGUF_IN_BF16] = GGML_BF16, [GGUF_IN_Q8_0] = GGML_Q8_0};
    e->gguf_source =
        (GgufSource){.model = e->model,
                     .tokenizer = e->setup->tokenizer,
                     .chat = e->setup->chat,
                     .generation_config = json_open(setup_generation_folder(e->setup), GENERATION_CONFIG_NAME, err),
                     .type = types[e->gguf]};
    return !failed(err) && gguf_check(&e->gguf_source, err);
}

bool export_open(Export *e, Error *err) {
    e->type = type_to_save(e);
    if (!e->as_adapter && e->model->options.unties && !config_is_of_transformers(e->model->config))
        return fail(err, NULL, 0,
                    "this adapter parts the head from the embedding, so in this family it cannot be merged");
    if (!e->as_adapter && !model_check_merge(e->model, err)) return false;
    const char *base = e->setup->base_name;
    if (e->as_adapter && !utf8_check(base, strlen(base), NULL, 0, &(Error){0}))
        return fail(err, base, 0, "an adapter must name its model in UTF-8, and this path is not; rename it");
    return copy_files(e, err) && (!e->gguf || open_gguf(e, err));
}

void export_close(Export *e) {
    staging_finish(&e->copied, &(Error){0});
    json_close(e->gguf_source.generation_config);
}

bool export_stage(const Export *e, Staging *staging, Error *err) {
    const Setup *setup = e->setup;
    if (!(e->as_adapter ? adapter_save(e->model, setup->base_name, staging, err)
                        : model_save(e->model, e->type, staging, err)))
        return false;
    return staging_take(staging, &e->copied, err) && (!setup->tokenizer || chat_save(setup->chat, staging, err)) &&
           keep_companions(setup, staging, err) && (!e->gguf || gguf_stage(&e->gguf_source, staging, err));
}
