/* What the token cache holds for a file of rows, as if its checksum were right; the first byte chooses the model.
 * Whatever is taken into use can be read and split, and fits the model. */
#include "data/dataset/selection.h"
#include "tests/fuzz/sequences.h"

static const LengthLimits limits = {8, SEQUENCE_LIMIT};

static void seed_entry(char model, const char *row) {
    EncodeContext encoder = encoder_for(model);
    if (fuzzing.seeds.count % 3 == 2) encoder.uses.prompts = PROMPTS_ALWAYS;
    ReadContext reading = read_context_in_memory(&encoder, limits);
    Source source;
    REQUIRE(
        source_open(&source, with_images(fuzz_file("rows", (const uint8_t *)row, strlen(row))), &reading, &(Error){0}));
    Text seed = {0};
    PUSH(&seed, model);
    text_append(&seed, source.owner.held.at, source.owner.held.count);
    seed_and_free(seed);
    source_close(&source);
}

void fuzz_seeds(void) { each_good_row(seed_entry); }

static void check_split(const Source *source) {
    Selection whole = {0}, kept = {0}, taken = {0};
    selection_add(&whole, source, 0, source->count);
    if (whole.count) selection_split(&kept, &taken, &whole, 1);
    REQUIRE(kept.count + taken.count == whole.count && kept.tokens + taken.tokens == whole.tokens);
    free(whole.ranges.at);
    free(kept.ranges.at);
    free(taken.ranges.at);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    EncodeContext encoder = encoder_for(size ? data[0] : 0);
    ReadContext reading = read_context_in_memory(&encoder, limits);
    Text entry = without_slashes(data + !!size, size - !!size);
    Source source = {.name = formatted("%s", with_images(fuzz_file("rows", data, 0))), .format = FORMAT_ROWS};
    Error err = {0};
    bool ok = row_file_adopt(&source.rows, (Mapping){entry.at, entry.count}, source.name, &reading) ||
              fail(&err, source.name, 0, "its entry is made anew");
    if (fuzz_verdict(ok, &err, source.name)) {
        source.count = source.rows.sequences.count;
        check_source(&source, &encoder);
        check_split(&source);
    }
    source_close(&source);
    free(entry.at);
    return 0;
}
