#include "data/dataset/row_file.h"

#include "data/dataset/parallel_map.h"
#include "data/examples/pairs.h"

/* The result is the words and the image index, padded to a multiple of 8 bytes, then the index, and then this. */
typedef struct {
    int64_t count, word_count, image_index_count;
    RowTally tally;
} Summary;

/* Neighbouring rows. The block's text is theirs, end to end. */
typedef struct {
    MapBlock block;
    Array(RawRow) rows;
    int64_t first_row; /* its number in the file */
    NewSequences sequences;
    Ids image_index;
    RowTally tally;
} RowBlock;

typedef struct {
    const char *path;
    const ReadContext *context;
    RowFile *file;
    RowReader *reader;
    SpillBuffer *result, index, image_index;
    Summary summary;
    int64_t rows_read;
} Job;

static void add_document(NewSequences *sequences, const Example *example, int32_t limit) {
    int64_t count = (int64_t)example->tokens.count;
    for (int64_t at = 0; at < count; at += limit)
        sequences_add(sequences, example->tokens.at + at, NULL, example->targets.at + at, MIN(count - at, limit));
}

/* As when transformers truncates a row, the last token that is kept predicts nothing. Returns whether any was cut. */
static bool add_cut_to_fit(NewSequences *sequences, Example *example, int32_t limit) {
    bool cut = false;
    for (size_t i = 0, at = 0; i < example->lengths.count; at += example->lengths.at[i++]) {
        int32_t length = example_cut_images(example, MIN(example->lengths.at[i], limit));
        cut |= length < example->lengths.at[i];
        if (!length) continue;
        example->targets.at[at + length - 1] = NONE;
        sequences_add(sequences, example->tokens.at + at, example->positions.at + at, example->targets.at + at, length);
    }
    return cut;
}

static void index_images(RowBlock *rows, const Example *example) {
    image_index_add(&rows->image_index, example);
    rows->tally.named_images += (int64_t)example->places.count;
}

/* To the sequence that was just added. A row with images or a prefix gives one at most. */
static void add_images(RowBlock *rows, const Example *example, int64_t line) {
    sequences_add_images(&rows->sequences, example, line);
    rows->tally.images += (int64_t)example->places.count;
}

/* Returns whether any was cut. */
static bool add_sequences(RowBlock *rows, Example *example, int64_t line, LengthLimits limits) {
    size_t before = rows->sequences.index.count;
    bool cut = false;
    index_images(rows, example);
    if (example->form == FORM_TEXT && !example->places.count)
        add_document(&rows->sequences, example, limits.document);
    else
        cut = add_cut_to_fit(&rows->sequences, example, limits.row);
    if (rows->sequences.index.count > before) add_images(rows, example, line);
    return cut;
}

/* Once a row has given the sequences from `first` on. */
static void finish_row(RowBlock *rows, const Example *example, size_t first) {
    NewSequences *sequences = &rows->sequences;
    for (size_t i = first; i < sequences->index.count; i++) {
        if (i > first) sequences->index.at[i].flags |= SEQUENCE_CONTINUES;
        if (example->label == SAYS_NO) sequences->index.at[i].flags |= SEQUENCE_UNDESIRABLE;
        rows->tally.desirable += example->label == SAYS_YES;
        rows->tally.undesirable += example->label == SAYS_NO;
    }
    rows->tally.of_form[example->form]++;
    rows->tally.targetless += example->training && sequences->index.count == first && !example->marked_bad;
    rows->tally.marked_bad += example->marked_bad;
    rows->tally.took_columns += example->took_columns;
    rows->tally.took_system += example->took_system;
    name_list_merge(&rows->tally.passed_over, &example->passed_over);
}

/* A pair gives both of its sides or neither. */
static void add_pair(RowBlock *rows, Example *example, Json row, const ReadContext *context) {
    NewSequences *sequences = &rows->sequences;
    size_t first = sequences->index.count, words = sequences->words.count;
    int64_t images = rows->tally.images;
    bool cut = false;
    for (Side side = 0; side < SIDE_COUNT && example_for_side(example, row, side, context->encoder); side++)
        cut |= add_sequences(rows, example, row.line, context->limits);
    rows->tally.cut += cut;
    if (sequences->index.count == first + SIDE_COUNT) {
        rows->tally.pairs++;
        return;
    }
    sequences->index.count = first;
    sequences->words.count = words;
    rows->tally.images = images;
}

/* A prompt is never cut, since its end is the question. */
static void add_prompt(RowBlock *rows, Example *example, Json row, int64_t number, const ReadContext *context) {
    if (!example_for_generation(example, row, context->encoder)) return;
    size_t count = example->tokens.count;
    if (!count) {
        json_fail(row, "the prompt is empty");
        return;
    }
    index_images(rows, example);
    if (count >= (size_t)context->limits.row ||
        example->positions.at[count - 1] >= context->encoder->position_limit - 1) {
        rows->tally.roomless++;
        return;
    }
    Bytes reference = {example->reference.at, example->reference.count};
    sequences_add_prompt(&rows->sequences, example,
                         (PromptRow){number, row.line, bytes_of(json_one_line(row.object)), reference});
    add_images(rows, example, row.line);
    rows->tally.prompts++;
}

static void add_row(RowBlock *rows, Example *example, Json row, int64_t number, const ReadContext *context) {
    size_t first = rows->sequences.index.count;
    if (row_is_prompt(row, context->encoder))
        add_prompt(rows, example, row, number, context);
    else if (row_is_pair(row, context->encoder))
        add_pair(rows, example, row, context);
    else if (example_for_training(example, row, context->encoder))
        rows->tally.cut += add_sequences(rows, example, row.line, context->limits);
    if (!failed(row.err)) finish_row(rows, example, first);
}

static bool fill(void *opaque, MapBlock *block, Error *err) {
    Job *job = opaque;
    ((RowBlock *)block)->first_row = job->rows_read;
    for (RawRow raw; block->text.count < BLOCK_BYTES && ((RowBlock *)block)->rows.count < BLOCK_BYTES;) {
        if (rows_next_raw(job->reader, &raw, err) != ROW_READ) return false;
        text_append(&block->text, raw.text, raw.size);
        PUSH(&((RowBlock *)block)->rows, raw);
        job->rows_read++;
    }
    return true;
}

static void convert(const void *opaque, MapBlock *block) {
    const ReadContext *context = ((const Job *)opaque)->context;
    RowBlock *rows = (RowBlock *)block;
    Example example = {0};
    for (size_t i = 0, at = 0; i < rows->rows.count && !failed(&block->err); at += rows->rows.at[i++].size) {
        RawRow raw = rows->rows.at[i];
        raw.text = block->text.at + at;
        Json row;
        if (row_parse(&row, raw, &block->err)) add_row(rows, &example, row, rows->first_row + (int64_t)i, context);
        json_object_put(row.object);
    }
    example_free(&example);
}

void tally_add(RowTally *tally, const RowTally *more) {
    for (int form = 0; form < FORM_COUNT; form++) tally->of_form[form] += more->of_form[form];
    tally->cut += more->cut;
    tally->targetless += more->targetless;
    tally->named_images += more->named_images;
    tally->images += more->images;
    tally->skipped.title_lines += more->skipped.title_lines;
    tally->skipped.files += more->skipped.files;
    tally->marked_bad += more->marked_bad;
    tally->roomless += more->roomless;
    tally->pairs += more->pairs;
    tally->desirable += more->desirable;
    tally->undesirable += more->undesirable;
    tally->prompts += more->prompts;
    tally->took_columns += more->took_columns;
    tally->took_system += more->took_system;
    name_list_merge(&tally->passed_over, &more->passed_over);
}

/* Returns the array's count. */
static int64_t spill_and_free(SpillBuffer *buffer, void *at, size_t count, size_t size) {
    spill_write(buffer, at, count * size);
    free(at);
    return (int64_t)count;
}

static bool collect(void *opaque, MapBlock *block) {
    Job *job = opaque;
    RowBlock *rows = (RowBlock *)block;
    NewSequences more = rows->sequences;
    for (size_t i = 0; i < more.index.count; i++) more.index.at[i].start += job->summary.word_count;
    job->summary.word_count += spill_and_free(job->result, more.words.at, more.words.count, sizeof(int32_t));
    job->summary.count += spill_and_free(&job->index, more.index.at, more.index.count, sizeof(StoredSequence));
    job->summary.image_index_count +=
        spill_and_free(&job->image_index, rows->image_index.at, rows->image_index.count, sizeof(int32_t));
    tally_add(&job->summary.tally, &rows->tally);
    free(rows->rows.at);
    return !job->result->failure && !job->index.failure && !job->image_index.failure;
}

static InputExtent extent(const void *job) { return rows_extent(((const Job *)job)->reader); }

static void make(void *opaque, SpillBuffer *result, Error *err) {
    Job *job = opaque;
    RowOptions options = job->context->encoder->rows;
    options.trains = true;
    job->reader = rows_open_with(job->path, options, err);
    if (!job->reader) return;
    job->result = result;
    job->index = job->image_index = (SpillBuffer){.folder = result->folder, .held_limit = result->held_limit};
    BlockMap map = {
        .block_size = sizeof(RowBlock), .fill = fill, .convert = convert, .collect = collect, .extent = extent};
    parallel_map(map, job, err);
    job->summary.tally.skipped = rows_skipped(job->reader);
    rows_close(job->reader);
    spill_absorb(result, &job->image_index);
    spill_write(result, &(int32_t){0}, result->size % 8);
    spill_absorb(result, &job->index);
    spill_write(result, &job->summary, sizeof job->summary);
}

/* The counts of many files are added up, and that must not overflow. */
static bool tally_is_sound(const RowTally *tally) {
    const int64_t counts[] = {
        tally->cut,          tally->targetless,  tally->named_images,        tally->images,        tally->marked_bad,
        tally->took_columns, tally->took_system, tally->skipped.title_lines, tally->skipped.files, tally->roomless,
        tally->pairs,        tally->desirable,   tally->undesirable,         tally->prompts};
    uint64_t bits = 0;
    for (size_t i = 0; i < COUNT(counts); i++) bits |= counts[i];
    for (int form = 0; form < FORM_COUNT; form++) bits |= tally->of_form[form];
    return !(bits >> 40) && tally->images <= tally->named_images && !tally->passed_over.text[sizeof(NameList) - 1];
}

/* Also finds the image index. */
static bool view(RowFile *file, Bytes *image_index, Mapping result, const ReadContext *context) {
    if (result.size < sizeof(Summary) || result.size % 8) return false;
    size_t size = result.size - sizeof(Summary);
    const Summary *summary = (const Summary *)(result.data + size);
    if ((size_t)summary->count > size / sizeof(StoredSequence)) return false;
    size_t word_bytes = size - summary->count * sizeof(StoredSequence);
    if ((size_t)summary->word_count > word_bytes / sizeof(int32_t)) return false;
    if ((size_t)summary->image_index_count > word_bytes / sizeof(int32_t) - summary->word_count) return false;
    file->sequences = (Sequences){.index = (const StoredSequence *)(result.data + word_bytes),
                                  .words = (const int32_t *)result.data,
                                  .count = summary->count,
                                  .word_count = summary->word_count};
    file->tally = summary->tally;
    *image_index =
        (Bytes){result.data + summary->word_count * sizeof(int32_t), summary->image_index_count * sizeof(int32_t)};
    return tally_is_sound(&file->tally) && sequences_are_sound(&file->sequences, context->encoder, context->limits.row);
}

bool row_file_adopt(RowFile *file, Mapping result, const char *path, const ReadContext *context) {
    Bytes image_index;
    return view(file, &image_index, result, context) &&
           image_index_is_current(image_index, path, context->encoder->processor);
}

/* The images of a result that was just made have just been measured. */
static bool adopt(void *opaque, Mapping result) {
    const Job *job = opaque;
    return job->result ? view(job->file, &(Bytes){0}, result, job->context)
                       : row_file_adopt(job->file, result, job->path, job->context);
}

bool row_file_load(RowFile *file, SpillBuffer *owner, const char *path, ReadContext *context, Error *err) {
    Job job = {.path = path, .context = context, .file = file};
    Recipe recipe = {.path = path, .settings = context->row_settings.text, .job = &job, .make = make, .adopt = adopt};
    return cache_get(&context->cache, owner, recipe, err);
}
