/* Rows of every form, and what must hold of the sequences that the model is given. */
#pragma once

#include "data/dataset/source.h"
#include "tests/fuzz/data_files.h"
#include "tests/fuzz/data_models.h"

enum { SEQUENCE_LIMIT = 300 };

static const char *const plain_rows[] = {
    "{\"text\":\"One \\u00e9 two\\n3\",\"id\":7,\"max_new_tokens\":3,\"stop\":[\"a\"],\"top_k\":2,\"seed\":1}",
    "{\"prompt\":\"1 + 1\",\"completion\":\" = 2\",\"choices\":[\"2\",\" two\"],\"temperature\":0.5}",
    ("{\"input_ids\":[0,5,6,7,8],\"attention_mask\":[0,1,1,1,1],\"position_ids\":[0,0,1,4,5],"
     "\"labels\":[-100,-100,6,-100,9],\"seq_lengths\":[4],\"token_type_ids\":[0,0,0,1,1]}"),
    "{\"instruction\":\"Add\",\"input\":\"1\",\"output\":\"2\",\"system\":\"S\"}",
    "{\"prompt\":[{\"role\":\"user\",\"content\":\"1\"}],\"completion\":[{\"role\":\"assistant\",\"content\":\"2\"}]}",
    "{\"instruction\":2,\"output\":3,\"history\":[[\"1\",2]],\"label\":true,\"chat_template_kwargs\":{\"a\":1}}",
    "{\"input_ids\":[5,6,7],\"completion_mask\":[0,1,1],\"text\":\"a\"}",
};

/* For the model that takes no images. */
static const char *const tool_rows[] = {
    "{\"tools\":[{\"function\":{\"name\":\"f\",\"default\":null}}],\"messages\":[{\"role\":\"USER\",\"content\":\"1\","
    "\"tool_calls\":null},{\"role\":\"assistant\",\"content\":null,\"tool_calls\":[{\"function\":{\"name\":\"f\","
    "\"arguments\":{\"x\":1}}}]},{\"role\":\"tool\",\"content\":\"2\"},{\"role\":\"assistant\",\"content\":\"3\"}]}",
    "{\"tools\":\"[{\\\"function\\\":1}]\",\"conversations\":[{\"from\":\"human\",\"value\":\"1\"},{\"from\":"
    "\"function_call\",\"value\":\"{\\\"name\\\":\\\"f\\\",\\\"arguments\\\":{}}\"},{\"from\":\"observation\","
    "\"value\":\"2\"},{\"from\":\"gpt\",\"value\":\"3\"}]}",
};

static const char *const image_rows[] = {
    "{\"prompt\":\"1\",\"completion\":\"2\",\"image\":{\"bytes\":null,\"path\":\"a\"}}",
    "{\"messages\":[{\"role\":\"user\",\"content\":[{\"type\":\"image\"},{\"type\":\"text\",\"text\":\"1\"},"
    "{\"type\":\"image\"}]},{\"role\":\"assistant\",\"content\":\"2\"}],\"images\":[\"a\",\"b\"]}",
};

/* Calls `take` with the byte that chooses a model, and a row that is good for it. */
static inline void each_good_row(void (*take)(char model, const char *row)) {
    for (int model = 0; model < MODEL_COUNT; model++) {
        for (size_t i = 0; i < COUNT(plain_rows); i++) take('0' + model, plain_rows[i]);
        for (size_t i = 0; i < COUNT(tool_rows) && model == PLAIN_MODEL; i++) take('0' + model, tool_rows[i]);
        for (size_t i = 0; i < COUNT(image_rows) && model != PLAIN_MODEL; i++) take('0' + model, image_rows[i]);
    }
}

static inline void check_range(const int32_t *values, size_t count, int32_t least, int32_t limit) {
    for (size_t i = 0; i < count; i++) REQUIRE(values[i] >= least && values[i] < limit);
}

/* The tiles lie in order within the sequence, and each has a slot. */
static inline void check_images(const Images *images, int32_t length, const Processor *processor) {
    REQUIRE(images->prefix >= 0 && images->prefix <= length && (processor || !images->list.count));
    size_t slots = 0;
    for (size_t i = 0; i < images->list.count; i++) slots += slots_of(processor, images->list.at[i].grid);
    REQUIRE(slots == images->slots.count);
    for (size_t i = 0; i < slots; i++) {
        int32_t limit = i + 1 < slots ? images->slots.at[i + 1] : length;
        REQUIRE(images->slots.at[i] >= 0 && images->slots.at[i] + slot_tokens(processor) <= limit);
    }
}

static inline void check_sequence(const Source *source, int64_t number, const EncodeContext *encoder) {
    int32_t length = source_length(source, number), tokens[SEQUENCE_LIMIT], positions[SEQUENCE_LIMIT],
            targets[SEQUENCE_LIMIT];
    REQUIRE(length > 0 && length <= SEQUENCE_LIMIT);
    source_read(source, number, tokens, positions, targets);
    check_range(tokens, length, 0, encoder->size);
    check_range(positions, length, 0, encoder->position_limit);
    check_range(targets, length, NONE, target_rule(encoder).limit);
    PromptRow row = source_row(source, number);
    REQUIRE(row.number >= 0 && (row.reference.data || !row.reference.size));
    Images images = {0};
    stored_images_read(&images, source_images(source, number), source->name);
    check_images(&images, length, encoder->processor);
    REQUIRE(stored_images_count(source_images(source, number)).images == (int32_t)images.list.count);
    images_free(&images);
}

static inline void check_source(const Source *source, const EncodeContext *encoder) {
    for (int64_t number = 0; number < source->count; number++) check_sequence(source, number, encoder);
    char *description = sources_describe(source, 1);
    char *fields = strstr(description, "passed over"); /* whose names may hold anything */
    if (fields) *fields = '\0';
    REQUIRE(!strchr(description, '-')); /* no count is negative */
    free(description);
}
