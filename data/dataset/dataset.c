#include "data/dataset/dataset.h"

#include "base/guard.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "data/dataset/selection.h"
#include "data/examples/pairs.h"
#include "data/image/image.h"
#include "data/readers/folder.h"

#include <inttypes.h>
#include <math.h>

/* Shared by a dataset and those that were split from it. */
typedef struct {
    Array(Source) sources;
    int users;
    DataKinds kinds;
    int64_t rows;
} Files;

struct Dataset {
    Files *files;
    Selection selection;
};

static Dataset *dataset_over(Files *files, Selection selection) {
    Dataset *dataset = NEW(Dataset, 1);
    *dataset = (Dataset){files, selection};
    files->users++;
    return dataset;
}

static void add_kinds(DataKinds *kinds, const Source *source) {
    const RowTally *tally = &source->rows.tally;
    kinds->text |= source->format == FORMAT_TEXT;
    kinds->encoded |= source->format != FORMAT_SHARD;
    kinds->plain_prompts |= tally->of_form[FORM_PROMPT] > 0;
    kinds->took_columns |= tally->took_columns > 0;
    kinds->took_system |= tally->took_system > 0;
    kinds->sequences += source->count;
    kinds->paired += SIDE_COUNT * tally->pairs;
    kinds->desirable += tally->desirable;
    kinds->undesirable += tally->undesirable;
    kinds->prompts += tally->prompts;
    for (int form = 0; form < FORM_COUNT; form++) {
        kinds->text |= tally->of_form[form] && form != FORM_IDS;
        kinds->chats |= tally->of_form[form] && row_form_is_chat(form);
    }
}

static bool add_source(Files *files, const char *file, size_t path, ReadContext *context, Error *err) {
    PUSH(&files->sources, (Source){0});
    Source *source = &files->sources.at[files->sources.count - 1];
    if (!source_open(source, file, context, err)) return false;
    source->path = path;
    source->rows_before = files->rows;
    for (int form = 0; form < FORM_COUNT; form++) files->rows += source->rows.tally.of_form[form];
    add_kinds(&files->kinds, source);
    return true;
}

/* A folder of shards gives a source for each, and one of texts is a single source of rows. */
static void add_path(Files *files, const char *given, size_t path, ReadContext *context, Error *err) {
    Folder folder = {0};
    if (input_is_folder(given)) folder_list(&folder, given, err);
    if (!failed(err) && folder.format != FORMAT_SHARD) add_source(files, given, path, context, err);
    for (size_t i = 0; !failed(err) && folder.format == FORMAT_SHARD && i < folder.paths.count; i++)
        add_source(files, folder.paths.at[i], path, context, err);
    folder_free(&folder);
}

static bool open_sources(Dataset *dataset, Strings paths, ReadContext context, Error *err) {
    Files *files = dataset->files;
    for (size_t i = 0; i < paths.count && !failed(err); i++) add_path(files, paths.at[i], i, &context, err);
    cache_close(&context.cache);
    if (failed(err)) return false;
    for (const Source *source = files->sources.at; source < files->sources.at + files->sources.count; source++)
        selection_add(&dataset->selection, source, 0, source->count);
    return guard_check(err);
}

/* A note for each file, or one for all if they are many. When none has a sequence, an error in the same words. */
static bool report(const Dataset *dataset, Error *err) {
    enum { MOST_NOTES = 20 };
    size_t files = dataset->files->sources.count, together = files > MOST_NOTES ? files : 1;
    for (size_t i = 0; i < files; i += together) {
        const Source *source = &dataset->files->sources.at[i];
        SCOPED char *description = sources_describe(source, together);
        SCOPED char *name =
            together > 1 ? formatted("%s and %zu more", source->name, files - 1) : formatted("%s", source->name);
        if (dataset_count(dataset))
            note("%s: %s", name, description);
        else
            fail(err, name, 0, "nothing to learn%s: it has %s", files > 1 ? " in any file" : "", description);
    }
    return dataset_count(dataset) > 0;
}

Dataset *dataset_open(Strings paths, const EncodeContext *encoder, int32_t seq_len, int32_t context, Error *err) {
    REQUIRE(paths.count > 0 && (seq_len > 0 || context > 0));
    Dataset *dataset = dataset_over(NEW(Files, 1), (Selection){0});
    LengthLimits limits = {.document = seq_len ? seq_len : MIN(context, DEFAULT_DOCUMENT_LENGTH),
                           .row = seq_len ? seq_len : context};
    if (open_sources(dataset, paths, read_context_start(encoder, limits), err) && report(dataset, err)) return dataset;
    dataset_free(dataset);
    return NULL;
}

Dataset *dataset_split(Dataset *dataset, double amount, Error *err) {
    if (!(amount > 0) || (amount > 1 && amount != floor(amount))) {
        fail(err, NULL, 0, "a validation split is a share between 0 and 1 or a count, not %g", amount);
        return NULL;
    }
    int64_t count = dataset_count(dataset);
    double examples = amount < 1 ? fmax(round(amount * (double)dataset_examples(dataset)), 1) : amount;
    double wanted = examples * dataset_example_size(dataset);
    Selection kept = {0}, taken = {0};
    selection_split(&kept, &taken, &dataset->selection, (int64_t)fmin(wanted, (double)count));
    if (!kept.count) {
        free(taken.ranges.at);
        fail(err, NULL, 0, "a validation split of %g leaves nothing to train on: the data has %s%" PRId64 " sequence%s",
             amount, wanted < (double)count ? "one row, of " : "", count, count == 1 ? "" : "s");
        return NULL;
    }
    free(dataset->selection.ranges.at);
    dataset->selection = kept;
    return dataset_over(dataset->files, taken);
}

void dataset_free(Dataset *dataset) {
    if (!dataset) return;
    Files *files = dataset->files;
    free(dataset->selection.ranges.at);
    free(dataset);
    if (--files->users) return;
    for (size_t i = 0; i < files->sources.count; i++) source_close(&files->sources.at[i]);
    free(files->sources.at);
    free(files);
}

int64_t dataset_count(const Dataset *dataset) { return dataset->selection.count; }

int32_t dataset_example_size(const Dataset *dataset) {
    return dataset->files->kinds.paired == dataset->files->kinds.sequences ? SIDE_COUNT : 1;
}

int64_t dataset_path_end(const Dataset *dataset, size_t path) {
    const Selection *selection = &dataset->selection;
    size_t low = 0; /* comes to the first range of a later path */
    for (size_t high = selection->ranges.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (selection->ranges.at[middle].source->path > path)
            high = middle;
        else
            low = middle + 1;
    }
    return low < selection->ranges.count ? selection->ranges.at[low].first : selection->count;
}

int32_t dataset_longest(const Dataset *dataset) { return dataset->selection.longest; }
int64_t dataset_tokens(const Dataset *dataset) { return dataset->selection.tokens; }
bool dataset_has_text(const Dataset *dataset) { return dataset->files->kinds.text; }
bool dataset_has_chats(const Dataset *dataset) { return dataset->files->kinds.chats; }
DataKinds dataset_kinds(const Dataset *dataset) { return dataset->files->kinds; }

int32_t dataset_length(const Dataset *dataset, int64_t index) {
    int64_t number;
    const Source *source = selection_find(&dataset->selection, index, &number);
    return source_length(source, number);
}

void dataset_read(const Dataset *dataset, int64_t index, int32_t *tokens, int32_t *positions, int32_t *targets) {
    int64_t number;
    const Source *source = selection_find(&dataset->selection, index, &number);
    source_read(source, number, tokens, positions, targets);
}

void dataset_images(const Dataset *dataset, int64_t index, Images *images) {
    int64_t number;
    const Source *source = selection_find(&dataset->selection, index, &number);
    images_free(images);
    stored_images_read(images, source_images(source, number), source->name);
}

bool dataset_is_undesirable(const Dataset *dataset, int64_t index) {
    int64_t number;
    const Source *source = selection_find(&dataset->selection, index, &number);
    return source_is_undesirable(source, number);
}

PromptRow dataset_row(const Dataset *dataset, int64_t index, const char **path) {
    int64_t number;
    const Source *source = selection_find(&dataset->selection, index, &number);
    PromptRow row = source_row(source, number);
    row.number += source->rows_before;
    *path = source->name;
    return row;
}

int32_t dataset_most_tiles(const Dataset *dataset) { return dataset->selection.most.tiles; }
int32_t dataset_most_images(const Dataset *dataset) { return dataset->selection.most.images; }

static uint64_t paired(int32_t high, int32_t low) { return (uint64_t)(uint32_t)high << 32 | (uint32_t)low; }

/* 0 with no image and no prefix. */
static uint64_t hash_images(const Dataset *dataset, int64_t index) {
    Images images = {0};
    dataset_images(dataset, index, &images);
    uint64_t hash = images.prefix ? random_key(0, images.prefix) : 0;
    for (size_t i = 0; i < images.slots.count; i++) hash = random_key(hash, images.slots.at[i]);
    for (size_t i = 0; i < images.list.count; i++) {
        ImageFile image = images.list.at[i];
        const char *name = basename(image.path);
        hash = random_key_of_bytes(hash, name, strlen(name));
        hash = random_key(random_key(hash, paired(image.grid.rows, image.grid.cols)), image.grid.count);
    }
    images_free(&images);
    return hash;
}

/* 0 for a sequence that is neither undesirable nor a prompt. */
static uint64_t hash_row(const Dataset *dataset, int64_t index) {
    DataKinds kinds = dataset->files->kinds;
    if (!kinds.prompts) return kinds.undesirable && dataset_is_undesirable(dataset, index);
    Bytes json = dataset_row(dataset, index, &(const char *){0}).json;
    return random_key_of_bytes(0, json.data, json.size);
}

/* Each term depends on its place, and a sum can be taken in any order: by vector lanes here, and by threads below. */
static uint64_t hash_sequence(const Dataset *dataset, int64_t index, int32_t *scratch) {
    int32_t length = dataset_length(dataset, index);
    int32_t *tokens = scratch, *positions = tokens + length, *targets = positions + length;
    dataset_read(dataset, index, tokens, positions, targets);
    uint64_t sum = hash_images(dataset, index) + hash_row(dataset, index);
    for (int32_t i = 0; i < length; i++) sum += random_key(paired(tokens[i], targets[i]), paired(i, positions[i]));
    return random_key(sum, index);
}

typedef struct {
    const Dataset *dataset;
    _Atomic uint64_t sum;
} Fingerprint;

static void hash_sequences(void *job, int64_t begin, int64_t end) {
    Fingerprint *fingerprint = job;
    int32_t *scratch = NEW(int32_t, 3 * (size_t)dataset_longest(fingerprint->dataset));
    uint64_t sum = 0;
    for (int64_t index = begin; index < end; index++) sum += hash_sequence(fingerprint->dataset, index, scratch);
    fingerprint->sum += sum;
    free(scratch);
}

uint64_t dataset_fingerprint(const Dataset *dataset) {
    Fingerprint fingerprint = {.dataset = dataset};
    parallel_for(hash_sequences, &fingerprint, dataset_count(dataset), 1024);
    return fingerprint.sum;
}

typedef struct {
    const Dataset *dataset;
    uint64_t (*measure)(const char *path, uint64_t key, bool blended);
    bool blended;
    _Atomic uint64_t sum;
} ImageSum;

static void sum_images(void *job, int64_t begin, int64_t end) {
    ImageSum *sum = job;
    Images images = {0};
    for (int64_t index = begin; index < end; index++) {
        dataset_images(sum->dataset, index, &images);
        for (size_t i = 0; i < images.list.count; i++)
            sum->sum += sum->measure(images.list.at[i].path, random_key(index, i), sum->blended);
    }
    images_free(&images);
}

static uint64_t sum_over_images(ImageSum sum) {
    if (dataset_most_images(sum.dataset)) parallel_for(sum_images, &sum, dataset_count(sum.dataset), 16);
    return sum.sum;
}

static uint64_t hash_image(const char *path, uint64_t key, bool blended UNUSED) {
    return random_key(image_hash(path), key);
}
static uint64_t count_changed(const char *path, uint64_t key UNUSED, bool blended) {
    return !image_is_as_in_format_1(path, blended);
}

uint64_t dataset_image_fingerprint(const Dataset *dataset) { return sum_over_images((ImageSum){dataset, hash_image}); }

bool dataset_images_are_as_in_format_1(const Dataset *dataset, bool blended) {
    return !sum_over_images((ImageSum){dataset, count_changed, blended});
}
