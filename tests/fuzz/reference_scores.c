/* The file of a run's reference scores, as if its hash were right. Every partner that is taken into use is an example.
 */
#include "base/progress.h"
#include "model/objectives/reference.h"
#include "tests/fuzz/support/fuzz.h"

enum { KEY = 7 };

static const Dataset *rows(void) {
    static Dataset *data;
    static const char *path = "tests/dumps/models/llama/rows.jsonl";
    const EncodeContext encoder = {.size = 1 << 16, .eos = NONE, .position_limit = 1 << 16};
    progress_silence();
    if (!data) data = dataset_open((Strings){&path, 1, 1}, &encoder, 0, encoder.position_limit, &(Error){0});
    REQUIRE(data);
    return data;
}

void fuzz_seeds(void) {
    Reference reference;
    reference_open(&reference, rows(), NULL);
    reference_record(&reference, rows(), 0, (ReferenceScore){-1.5, -2, 1});
    seed_bytes(reference.scores, reference.count * sizeof *reference.scores);
    reference_close(&reference);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t hash = random_key_of_words(KEY, data, size / sizeof hash * sizeof hash);
    Text file = {0};
    text_append(&file, (const char *)data, size);
    text_append(&file, (const char *)&hash, sizeof hash);
    Reference reference;
    reference_open(&reference, rows(), NULL);
    REQUIRE(!reference_read(&reference, KEY + 1, (Bytes){file.at, file.count}));
    Error err = {0};
    fuzz_verdict(reference_read(&reference, KEY, (Bytes){file.at, file.count}) ||
                     fail(&err, "scores", 0, "it is damaged"),
                 &err, "scores");
    int64_t known = 0;
    for (int64_t i = 0; i < reference.count; i++) {
        REQUIRE(reference.scores[i].partner >= NONE && reference.scores[i].partner < reference.count);
        known += reference.scores[i].partner != NONE;
    }
    REQUIRE(known == reference.known);
    reference_close(&reference);
    free(file.at);
    return 0;
}
