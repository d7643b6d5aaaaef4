#include "cli/train/teacher.h"

#include "base/progress.h"
#include "data/dataset/read_context.h"

/* Of the student's options it takes those that are about the machine and the images. */
bool teacher_open(Teacher *t, const Setup *student, const TrainArgs *args, Error *err) {
    const SetupArgs *own = student->args;
    t->args = (SetupArgs){.model = args->teacher,
                          .device = own->device,
                          .dtype = own->dtype,
                          .quantize = args->teacher_quantize,
                          .threads = UNSET,
                          .max_image_size = own->max_image_size};
    if (!setup_open(&t->setup, &t->args, (SetupRequest){.needs_weights = true}, err)) return false;
    t->setup.backend = student->backend;
    t->setup.memory_limit = student->memory_limit;
    return setup_open_model(&t->model, &t->setup, USE_TO_RUN, err);
}

void teacher_close(Teacher *t) {
    model_close(&t->model);
    t->setup.backend = NULL;
    setup_close(&t->setup);
}

void teacher_note(const Teacher *t) {
    const WeightFormat *quantized = t->model.options.quantized;
    note("teacher: %s (%s, %s parameters%s%s)", t->args.model, t->model.config->family->model_type,
         count_label((double)model_parameter_count(&t->model, false)).text, quantized ? " in " : "",
         quantized ? quantized->title : "");
}

static bool spell_alike(const Tokenizer *a, const Tokenizer *b, int32_t id) {
    if (!tokenizer_has(a, id) || !tokenizer_has(b, id)) return tokenizer_has(a, id) == tokenizer_has(b, id);
    Text one = {0}, other = {0};
    tokenizer_spell(a, id, &one);
    tokenizer_spell(b, id, &other);
    bool alike = !bytes_compare((Bytes){one.at, one.count}, (Bytes){other.at, other.count});
    free(one.at);
    free(other.at);
    return alike;
}

/* Models of one family may pad their vocabularies differently. */
static bool check_tokens(const Setup *teacher, const Setup *student, Error *err) {
    const char *name = teacher->args->model;
    int32_t own = teacher->config.vocab, students = student->config.vocab;
    bool has_both = teacher->tokenizer && student->tokenizer;
    int32_t size = has_both ? MAX(tokenizer_size(teacher->tokenizer), tokenizer_size(student->tokenizer)) : INT32_MAX;
    for (int32_t id = 0; has_both && id < size; id++)
        if (!spell_alike(teacher->tokenizer, student->tokenizer, id))
            return fail(err, name, 0, "a teacher needs the student's tokens, but their tokenizers differ at id %d", id);
    return own == students || size <= MIN(own, students) ||
           fail(err, name, 0, "a teacher needs the student's tokens, but it has %d and the student %d", own, students);
}

bool teacher_limit_reading(Teacher *t, const Setup *student, EncodeContext *encoder, int32_t *context, Error *err) {
    if (!setup_open_text(&t->setup, 0, err) || !check_tokens(&t->setup, student, err)) return false;
    EncodeContext own = setup_encode_context(&t->setup);
    encoder->size = MIN(encoder->size, own.size);
    encoder->position_limit = MIN(encoder->position_limit, own.position_limit);
    *context = MIN(*context, t->setup.config.context);
    return true;
}

bool teacher_check_data(const Teacher *t, const Setup *student, const Dataset *data, Error *err) {
    if (!dataset_most_images(data)) return true;
    Text own = {0}, students = {0};
    describe_processor(&t->setup.config.processor, NULL, &own);
    describe_processor(&student->config.processor, NULL, &students);
    bool alike = t->setup.config.vision && !strcmp(own.at, students.at);
    free(own.at);
    free(students.at);
    return alike || fail(err, t->args.model, 0,
                         "the rows have images, and this teacher does not make the student's tokens of them");
}
