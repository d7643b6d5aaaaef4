/* Usage: tensor_gap GOT WANT. Prints the largest relative error among the F32 tensors of two safetensors files, which
 * must have the same names and shapes. */
#include "model/formats/store.h"
#include "tests/support/tap.h"

#include <math.h>

static float *numbers_of(const StoredTensor *tensor) {
    REQUIRE(!strcmp(tensor->dtype, "F32"));
    return memcpy(allocate(tensor->bytes, 1), tensor->data, tensor->bytes);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    Error err = {0};
    Store got = {0}, want = {0};
    if (!store_open_file(&got, argv[1], &err) || !store_open_file(&want, argv[2], &err)) DIE("%s", err.message);
    REQUIRE(want.tensors.count && got.tensors.count == want.tensors.count);
    double worst = 0;
    for (const StoredTensor *wanted = want.tensors.at; wanted < want.tensors.at + want.tensors.count; wanted++) {
        const StoredTensor *found = store_find(&got, wanted->name);
        REQUIRE(found && found->bytes == wanted->bytes);
        float *ours = numbers_of(found), *theirs = numbers_of(wanted);
        double error = relative_error(ours, theirs, shape_count(wanted->shape));
        worst = isfinite(error) ? fmax(worst, error) : 1e30;
        free(ours);
        free(theirs);
    }
    printf("%.3g\n", worst);
    store_close(&got);
    store_close(&want);
    return 0;
}
