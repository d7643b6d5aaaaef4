#include "model/training/sequences.h"

TrainSequence *train_sequences_add(TrainSequences *list, const Dataset *data, int64_t source, int64_t group) {
    TrainSequence s = {.source = source, .group = group, .batch = NONE};
    size_t count = dataset_length(data, source);
    RESERVE(&s.tokens, count);
    RESERVE(&s.positions, count);
    RESERVE(&s.targets, count);
    dataset_read(data, source, s.tokens.at, s.positions.at, s.targets.at);
    s.tokens.count = s.positions.count = s.targets.count = count;
    PUSH(list, s);
    return &list->at[list->count - 1];
}

void train_sequences_clear(TrainSequences *list) {
    while (list->count) {
        TrainSequence *s = &list->at[--list->count];
        void *lists[] = {s->tokens.at,   s->positions.at,       s->targets.at,
                         s->logprobs.at, s->frozen_logprobs.at, s->weights.at};
        for (size_t i = 0; i < COUNT(lists); i++) free(lists[i]);
    }
}

void train_sequence_cut(TrainSequence *s, int32_t count) {
    s->tokens.count = s->positions.count = s->targets.count = count;
    s->targets.at[count - 1] = NONE;
}

void train_sequence_append(TrainSequence *s, int32_t token) {
    int32_t position = s->positions.at[s->positions.count - 1] + 1;
    PUSH(&s->tokens, token);
    PUSH(&s->positions, position);
    PUSH(&s->targets, NONE);
}

int32_t train_sequence_next_target(const TrainSequence *s, int32_t from) {
    int32_t last = (int32_t)s->tokens.count - 1;
    while (from < last && s->targets.at[from] == NONE) from++;
    return MIN(from, last);
}

static bool images_are_same(const Images *a, const Images *b) {
    bool same = a->prefix == b->prefix && a->list.count == b->list.count && a->slots.count == b->slots.count;
    for (size_t i = 0; same && i < a->list.count; i++) same = !strcmp(a->list.at[i].path, b->list.at[i].path);
    for (size_t i = 0; same && i < a->slots.count; i++) same = a->slots.at[i] == b->slots.at[i];
    return same;
}

/* The last token of a bidirectional prefix may be in both: the fork's copy sees all that the stem's does. */
static bool shares_images(const TrainSequence *s, const TrainSequence *stem, int32_t count, const Dataset *data,
                          const Processor *processor) {
    Images own = {0}, other = {0};
    dataset_images(data, s->source, &own);
    dataset_images(data, stem->source, &other);
    bool shares = images_are_same(&own, &other) && images_end(&own, processor) <= count && own.prefix <= count + 1;
    images_free(&own);
    images_free(&other);
    return shares;
}

/* Some kinds of RoPE turn a token by other angles in a longer sequence. */
static int32_t stretch_of(const TrainSequence *s, const Config *config) {
    int32_t length = 0;
    for (size_t i = 0; i < s->positions.count; i++) length = MAX(length, s->positions.at[i] + 1);
    return rope_stretch(config->rope[LAYER_FULL], length);
}

int32_t train_sequence_shareable(const TrainSequence *s, const TrainSequence *stem, const Dataset *data,
                                 const Config *config) {
    if (stretch_of(s, config) != stretch_of(stem, config)) return 0;
    int32_t count = 0, most = MIN(train_sequence_next_target(s, 0), (int32_t)stem->tokens.count - 1);
    while (count < most && s->tokens.at[count] == stem->tokens.at[count] &&
           s->positions.at[count] == stem->positions.at[count])
        count++;
    bool last_is_same =
        s->tokens.at[count] == stem->tokens.at[count] && s->positions.at[count] == stem->positions.at[count];
    if (config->processor.placement == PLACE_AS_PREFIX && !last_is_same) return 0;
    return !config->vision || shares_images(s, stem, count, data, &config->processor) ? count : 0;
}
