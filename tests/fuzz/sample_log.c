/* The samples that a run finds when it resumes. What it keeps is whole lines from the file's start. */
#include "cli/train/samples.h"
#include "tests/fuzz/support/fuzz.h"

enum { STEP = 2 };

void fuzz_seeds(void) { seed_text("{\"step\":1,\"text\":\"a\\n\"}\n{\"step\":2}\n{\"step\":3}\n{\"ste"); }

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = fuzz_file(SAMPLES_NAME, data, size);
    SCOPED char *folder = formatted("%.*s", (int)(strrchr(path, '/') - path), path);
    Error err = {0};
    SampleLog log;
    Mapping kept;
    REQUIRE(sample_log_open(&log, folder, STEP, &err) && file_map(&kept, path, &err));
    if (fuzz_verdict(kept.size || fail(&err, path, 0, "none of it is kept"), &err, path))
        REQUIRE(kept.size <= size && !memcmp(kept.data, data, kept.size) && kept.data[kept.size - 1] == '\n');
    file_unmap(&kept);
    sample_log_close(&log);
    return 0;
}
