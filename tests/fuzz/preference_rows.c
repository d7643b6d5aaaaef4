/* Rows for post-training: pairs, labels and prompts. The first byte chooses the model, and the second how long a
 * sequence may be. */
#include "tests/fuzz/sequences.h"

#define USER "{\"role\":\"user\",\"content\":\"1\"}"
#define ANSWER(text) "{\"role\":\"assistant\",\"content\":\"" text "\"}"

static const char *const rows[] = {
    "{\"prompt\":\"1 + 1\",\"chosen\":\" = 2\",\"rejected\":3}",
    "{\"chosen\":\"It is \\u00e9\",\"rejected\":\"It is \\u00e8\"}",
    "{\"prompt\":\"1\",\"chosen\":[" USER "," ANSWER("2") "],\"rejected\":[" USER "," ANSWER("3") "]}",
    "{\"messages\":[" USER "],\"chosen\":" ANSWER("2") ",\"rejected\":" ANSWER("3") "}",
    "{\"instruction\":\"Add\",\"chosen\":\"2\",\"rejected\":\"3\"}",
    "{\"prompt\":\"1\",\"completion\":\"2\",\"label\":false}",
    "{\"prompt\":[" USER "],\"answer\":7}",
};

static void seed_row(int model, const char *row) {
    Text seed = {0};
    text_printf(&seed, "%c%c%s\n", '0' + model, fuzzing.seeds.count % 2 ? 0xff : 0x10, row);
    seed_and_free(seed);
}

void fuzz_seeds(void) {
    for (int model = 0; model < MODEL_COUNT; model++) {
        for (size_t i = 0; i < COUNT(rows); i++) seed_row(model, rows[i]);
        if (model == PLAIN_MODEL) continue;
        seed_row(model, "{\"prompt\":\"1\",\"chosen\":\"2\",\"rejected\":\"3\",\"images\":[\"a\"]}");
        seed_row(model, "{\"prompt\":\"1\",\"images\":[\"a\"]}");
    }
}

/* A pair is whole, and a prompt has the row that it came from. */
static void check_kinds(const Source *source) {
    int64_t continuing = 0, prompts = 0;
    for (int64_t number = 0; number < source->count; number++) {
        continuing += source_continues(source, number);
        Bytes json = source_row(source, number).json;
        prompts += json.size != 0;
        REQUIRE(!json.size || (json.data[0] == '{' && json.data[json.size - 1] == '}'));
    }
    if (fuzz_sometimes(source->rows.tally.pairs, "has pairs")) REQUIRE(continuing >= source->rows.tally.pairs);
    if (fuzz_sometimes(prompts, "has prompts")) REQUIRE(prompts == source->rows.tally.prompts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t start = MIN(size, 2);
    EncodeContext encoder = encoder_for(size ? data[0] : 0);
    encoder.uses = (RowUses){.pairs = true, .labels = true};
    if (!memmem(data, size, "chosen", strlen("chosen"))) encoder.uses.prompts = PROMPTS_IF_UNANSWERED;
    int32_t longest = 1 + (size > 1 ? data[1] : 0);
    ReadContext reading = read_context_in_memory(&encoder, (LengthLimits){longest, longest});
    const char *path = with_images(file_of("rows", without_slashes(data + start, size - start)));
    Error err = {0};
    Source source;
    if (fuzz_verdict(source_open(&source, path, &reading, &err), &err, path)) {
        check_source(&source, &encoder);
        check_kinds(&source);
    }
    source_close(&source);
    return 0;
}
