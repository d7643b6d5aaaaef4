/* A line of a reward command's, and the same bytes as an answer whose last number is looked for. */
#include "model/objectives/reward.h"
#include "tests/fuzz/support/fuzz.h"

#include <math.h>

void fuzz_seeds(void) {
    seed_text("1");
    seed_text(" -0.250e1\r");
    seed_text("{\"right\": 1, \"1,000 or \\u2212.5\": -0.5}");
}

/* A spelling is its own spelling. */
static void check_last_number(Bytes text) {
    SCOPED char *number = last_number(text);
    if (!fuzz_sometimes(number, "has a number")) return;
    SCOPED char *again = last_number(bytes_of(number));
    REQUIRE(again && !strcmp(again, number));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Bytes line = {(const char *)data, size};
    Error err = {0};
    json_object *sample = json_object_new_object();
    if (fuzz_verdict(reward_read_answer(sample, line, &err), &err, "--reward-command")) {
        json_object *reward = json_object_object_get(sample, "reward");
        REQUIRE(reward && isfinite(json_object_get_double(reward)));
    }
    json_object_put(sample);
    check_last_number(line);
    return 0;
}
