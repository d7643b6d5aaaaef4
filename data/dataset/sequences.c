#include "data/dataset/sequences.h"

#include "base/thread_pool.h"
#include "data/positions.h"

/* The two texts follow it, and then zeros up to a whole word. */
typedef struct {
    int64_t number, line;
    int32_t json_size, reference_size; /* NONE with no reference */
} RowHeader;

static void add_positions(NewSequences *sequences, StoredSequence *stored, const int32_t *positions) {
    int32_t in_order = 0;
    while (positions && in_order < stored->length && positions[in_order] == in_order) in_order++;
    if (!positions || in_order == stored->length) return;
    stored->flags |= SEQUENCE_STORES_POSITIONS;
    APPEND(&sequences->words, positions, (size_t)stored->length);
}

void sequences_add(NewSequences *sequences, const int32_t *tokens, const int32_t *positions, const int32_t *targets,
                   int32_t length) {
    int32_t unlearned = 0;
    while (unlearned < length && targets[unlearned] == NONE) unlearned++;
    if (unlearned == length) return;
    size_t count = length, learned_bytes = (count - unlearned - 1) * sizeof *tokens;
    StoredSequence stored = {.start = (int64_t)sequences->words.count,
                             .length = length,
                             .unlearned = unlearned,
                             .last_target = targets[length - 1]};
    APPEND(&sequences->words, tokens, count);
    add_positions(sequences, &stored, positions);
    if (memcmp(targets + unlearned, tokens + unlearned + 1, learned_bytes) != 0) {
        stored.flags |= SEQUENCE_STORES_TARGETS;
        APPEND(&sequences->words, targets, count);
    }
    PUSH(&sequences->index, stored);
}

void sequences_add_prompt(NewSequences *sequences, const Example *example, PromptRow row) {
    StoredSequence stored = {.start = (int64_t)sequences->words.count,
                             .length = (int32_t)example->tokens.count,
                             .unlearned = (int32_t)example->tokens.count,
                             .last_target = NONE,
                             .flags = SEQUENCE_STORES_ROW};
    APPEND(&sequences->words, example->tokens.at, example->tokens.count);
    add_positions(sequences, &stored, example->positions.at);
    RowHeader header = {row.number, row.line, (int32_t)row.json.size,
                        row.reference.data ? (int32_t)row.reference.size : NONE};
    Text bytes = {0};
    text_append(&bytes, (const char *)&header, sizeof header);
    text_append(&bytes, row.json.data, row.json.size);
    text_append(&bytes, row.reference.data, row.reference.size);
    text_append(&bytes, "\0\0\0", -bytes.count % sizeof(int32_t));
    APPEND(&sequences->words, bytes.at, bytes.count / sizeof(int32_t));
    free(bytes.at);
    PUSH(&sequences->index, stored);
}

void sequences_add_images(NewSequences *sequences, const Example *example, int64_t line) {
    if (!example->images.list.count && !example->images.prefix) return;
    sequences->index.at[sequences->index.count - 1].flags |= SEQUENCE_STORES_IMAGES;
    stored_images_add(&sequences->words, example, line);
}

/* How many words the sequence has of the kind that the flag names. */
static int64_t stored_count(StoredSequence stored, uint32_t flag) { return stored.flags & flag ? stored.length : 0; }

/* All the words after its lists. */
static Cursor after_lists(const Sequences *sequences, StoredSequence stored) {
    int64_t before = stored_count(stored, SEQUENCE_STORES_POSITIONS) + stored_count(stored, SEQUENCE_STORES_TARGETS);
    int64_t start = stored.start + stored.length + before;
    return (Cursor){{(const char *)(sequences->words + start), (sequences->word_count - start) * sizeof(int32_t)}};
}

static PromptRow take_row(Cursor *words, StoredSequence stored) {
    if (!(stored.flags & SEQUENCE_STORES_ROW)) return (PromptRow){0};
    RowHeader header = {0};
    Bytes bytes = take_bytes(words, sizeof header);
    memcpy(&header, bytes.data, bytes.size);
    PromptRow row = {header.number, header.line, take_bytes(words, (uint32_t)header.json_size)};
    if (header.reference_size != NONE) row.reference = take_bytes(words, (uint32_t)header.reference_size);
    take_bytes(words, -words->at % sizeof(int32_t));
    words->overrun |= (uint64_t)header.number >> 40 != 0; /* the rows of earlier files are added to it */
    return row;
}

PromptRow sequences_row(const Sequences *sequences, int64_t number) {
    Cursor words = after_lists(sequences, sequences->index[number]);
    return take_row(&words, sequences->index[number]);
}

Bytes sequences_images(const Sequences *sequences, int64_t number) {
    StoredSequence stored = sequences->index[number];
    if (!(stored.flags & SEQUENCE_STORES_IMAGES)) return (Bytes){0};
    Cursor words = after_lists(sequences, stored);
    take_row(&words, stored);
    return take_bytes(&words, words.bytes.size - words.at);
}

static bool all_within(const int32_t *values, int64_t count, int32_t least, int32_t limit) {
    int outside = 0; /* a loop with no exit vectorises */
    for (int64_t i = 0; i < count; i++) outside |= (values[i] < least) | (values[i] >= limit);
    return !outside;
}

static bool is_sound(const Sequences *sequences, int64_t number, const EncodeContext *encoder) {
    StoredSequence stored = sequences->index[number];
    int64_t positions = stored_count(stored, SEQUENCE_STORES_POSITIONS);
    int64_t targets = stored_count(stored, SEQUENCE_STORES_TARGETS), length = stored.length;
    if (length < 1 || stored.start < 0 || stored.start > sequences->word_count - length - positions - targets)
        return false;
    Cursor rest = after_lists(sequences, stored);
    take_row(&rest, stored);
    if (rest.overrun) return false;
    const int32_t *words = sequences->words + stored.start;
    int32_t limit = target_rule(encoder).limit;
    int64_t first_learned = targets ? length : MIN(MAX(stored.unlearned, 0), length - 1) + 1;
    return all_within(words, first_learned, 0, encoder->size) &&
           all_within(words + first_learned, length - first_learned, 0, limit) &&
           all_within(words + length, positions, 0, encoder->position_limit) &&
           all_within(words + length + positions, targets, NONE, limit) &&
           all_within(&stored.last_target, 1, NONE, limit) &&
           (!(stored.flags & SEQUENCE_STORES_IMAGES) ||
            stored_images_are_sound(sequences_images(sequences, number), stored.length, encoder->processor));
}

typedef struct {
    const Sequences *sequences;
    const EncodeContext *encoder;
    int32_t longest;
    _Atomic bool unsound;
} Check;

static void check_sequences(void *job, int64_t begin, int64_t end) {
    Check *c = job;
    for (int64_t i = begin; i < end; i++)
        if (c->sequences->index[i].length > c->longest || !is_sound(c->sequences, i, c->encoder)) c->unsound = true;
}

bool sequences_are_sound(const Sequences *sequences, const EncodeContext *encoder, int32_t longest) {
    if (sequences->count && sequences->index[0].flags & SEQUENCE_CONTINUES) return false;
    Check check = {.sequences = sequences, .encoder = encoder, .longest = longest};
    parallel_for(check_sequences, &check, sequences->count, 1024);
    return !check.unsound;
}

void sequences_read(const Sequences *sequences, int64_t number, int32_t *tokens, int32_t *positions, int32_t *targets) {
    StoredSequence stored = sequences->index[number];
    int32_t length = stored.length;
    int64_t given = stored_count(stored, SEQUENCE_STORES_POSITIONS);
    const int32_t *words = sequences->words + stored.start;
    memcpy(tokens, words, length * sizeof *words);
    positions_fill(positions, 0, length, words + length, given);
    if (stored.flags & SEQUENCE_STORES_TARGETS) {
        memcpy(targets, words + length + given, length * sizeof *words);
        return;
    }
    for (int32_t i = 0; i < length - 1; i++) targets[i] = i < stored.unlearned ? NONE : words[i + 1];
    targets[length - 1] = stored.last_target;
}
