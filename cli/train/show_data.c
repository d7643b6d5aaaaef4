#include "cli/train/show_data.h"

#include "data/image/image.h"

#include <inttypes.h>
#include <unistd.h>

enum { SKIPPED_LABEL = -100 };

/* The text is the user's or the model's, and must not drive the terminal. */
static void append_visibly(Text *out, Text text, bool one_line) {
    for (const char *c = text.at; c < text.at + text.count; c++) {
        bool plain = ((unsigned char)*c >= ' ' && *c != 0x7f) || (!one_line && (*c == '\n' || *c == '\t'));
        if (plain)
            text_append(out, c, 1);
        else if (*c == '\n')
            text_printf(out, "\\n");
        else
            text_printf(out, "\\x%02x", *c);
    }
}

void append_tokens(Text *out, const Tokenizer *tokenizer, const int32_t *tokens, int64_t count, bool marked, FILE *to) {
    Text text = {0};
    Detokenizer detokenizer = {.tokenizer = tokenizer, .keep_special = true, .mid_text = true};
    for (int64_t i = 0; i < count; i++) {
        if (tokenizer)
            detokenizer_push(&detokenizer, tokens[i], &text);
        else
            text_printf(&text, "%s%d", i ? " " : "", tokens[i]);
    }
    if (tokenizer) detokenizer_finish(&detokenizer, &text);
    bool colours = isatty(fileno(to));
    text_printf(out, "%s%s", !tokenizer && out->count ? " " : "", !marked ? "" : colours ? "\033[32m⟦" : "⟦");
    append_visibly(out, text, to == stderr);
    text_printf(out, "%s", !marked ? "" : colours ? "⟧\033[0m" : "⟧");
    free(text.at);
}

Labelled read_labelled(const Dataset *data, int64_t index) {
    size_t length = dataset_length(data, index);
    int32_t *tokens = NEW(int32_t, 3 * (length + 1)), *labels = tokens + length + 1;
    dataset_read(data, index, tokens, labels + length + 1, labels + 1);
    labels[0] = NONE;
    tokens[length] = labels[length];
    Labelled s = {.tokens = tokens, .labels = labels, .count = (int32_t)length + (labels[length] != NONE)};
    dataset_images(data, index, &s.images);
    return s;
}

/* Absolute, so that the rows can be kept anywhere. */
static json_object *new_paths(const Images *images) {
    json_object *paths = json_object_new_array();
    for (const ImageFile *image = images->list.at; image < images->list.at + images->list.count; image++) {
        SCOPED char *path = realpath(image->path, NULL);
        json_object_array_add(paths, json_object_new_string(path ? path : image->path));
    }
    return paths;
}

static void print_as_row(Labelled s, const Processor *processor) {
    for (int32_t i = 0; i < s.count; i++)
        if (s.labels[i] == NONE) s.labels[i] = SKIPPED_LABEL;
    int32_t first = processor->placement == PLACE_IN_FRONT ? images_end(&s.images, processor) : 0;
    json_object *row = json_object_new_object();
    json_object_object_add(row, "input_ids", json_new_ids(s.tokens + first, s.count - first));
    json_object_object_add(row, "labels", json_new_ids(s.labels + first, s.count - first));
    if (s.images.list.count) json_object_object_add(row, "images", new_paths(&s.images));
    puts(json_one_line(row));
    json_object_put(row);
}

/* Gives the tokens that it stands for. */
static int32_t append_slot(Text *out, const Images *images, size_t slot, const Processor *processor) {
    const ImageFile *image = images->list.at;
    for (; slot >= (size_t)slots_of(processor, image->grid); image++) slot -= slots_of(processor, image->grid);
    Text name = {0};
    text_printf(&name, "[%s x %d]", basename(image_label(image->path)), slot_tokens(processor));
    append_visibly(out, name, true);
    free(name.at);
    return slot_tokens(processor);
}

/* What follows its number. */
static const char *role_of(const Dataset *data, int64_t index) {
    if (dataset_example_size(data) > 1) return index % 2 ? " (rejected)" : " (chosen)";
    return dataset_kinds(data).prompts ? " (a prompt)" : dataset_is_undesirable(data, index) ? " (labelled false)" : "";
}

static void print_marked(Labelled s, const Setup *setup, int64_t index, const char *role) {
    Text text = {0};
    int32_t learned = 0;
    for (int32_t first = 0, end, slot = 0; first < s.count; first = end) {
        int32_t next_slot = (size_t)slot < s.images.slots.count ? s.images.slots.at[slot] : s.count;
        if (first == next_slot) {
            end = first + append_slot(&text, &s.images, slot++, &setup->config.processor);
            continue;
        }
        bool marked = s.labels[first] != NONE;
        for (end = first; end < next_slot && (s.labels[end] != NONE) == marked;) end++;
        append_tokens(&text, setup->tokenizer, s.tokens + first, end - first, marked, stdout);
        learned += marked * (end - first);
    }
    printf("%s--- sequence %" PRId64 "%s: %d tokens, of which %d are ⟦learned⟧\n%s\n", index ? "\n" : "", index + 1,
           role, s.count, learned, text.at);
    free(text.at);
}

void show_data(const Setup *setup, const Dataset *data, int64_t count) {
    for (int64_t index = 0; index < MIN(count, dataset_count(data)) && !ferror(stdout); index++) {
        Labelled sequence = read_labelled(data, index);
        if (setup->args->json) print_as_row(sequence, &setup->config.processor);
        if (!setup->args->json) print_marked(sequence, setup, index, role_of(data, index));
        free(sequence.tokens);
        images_free(&sequence.images);
    }
}
