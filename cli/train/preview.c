#include "cli/train/preview.h"

#include "base/progress.h"
#include "cli/train/show_data.h"

#include <inttypes.h>

enum { DOCUMENT_PROMPT = 12, LONGEST_PROMPT = 1024, NEW_TOKENS = 64, PROMPT_TOKENS_SHOWN = 48 };

static void keep_images_before(Images *images, const Processor *processor, int32_t end) {
    size_t kept = 0, slots = 0;
    while (kept < images->list.count && images->slots.at[slots] < end)
        slots += slots_of(processor, images->list.at[kept++].grid);
    images_keep(images, kept);
    images->slots.count = slots;
}

/* All before the first target. If that is one token, then a few more, or all up to the end of the images. */
static int32_t prompt_length(Labelled s, const Processor *processor) {
    int32_t given = 1, with_image = images_end(&s.images, processor);
    while (given < s.count && s.labels[given] == NONE) given++;
    if (given == 1 && given < s.count) given = with_image ? with_image : MIN(DOCUMENT_PROMPT, s.count / 2);
    return MAX(with_image ? given : MIN(given, LONGEST_PROMPT), s.images.prefix);
}

bool preview_open(Preview *s, const Setup *setup, Model *model, const Dataset *data, Error *err) {
    Labelled first = read_labelled(data, 0);
    int32_t given = prompt_length(first, &setup->config.processor);
    *s = (Preview){.setup = setup, .images = first.images};
    keep_images_before(&s->images, &setup->config.processor, given);
    APPEND(&s->prompt, first.tokens, given);
    free(first.tokens);
    s->new_tokens = MIN(NEW_TOKENS, setup->config.context - (int32_t)s->prompt.count);
    PUSH(&s->eos, setup_encode_context(setup).eos);
    if (dataset_has_chats(data)) chat_add_end_marks(setup->chat, &s->eos);
    EngineSettings settings = {.limits = {.max_batch = 1, .prefill_chunk = TILE, .longest_prefix = s->images.prefix},
                               .pages = ceil_div((int64_t)s->prompt.count + NEW_TOKENS, TILE),
                               .images = (int64_t)s->images.list.count,
                               .tokenizer = setup->tokenizer,
                               .memory_limit = SIZE_MAX};
    return engine_open(&s->engine, model, settings, err);
}

size_t preview_bytes(const Preview *s) { return s->engine.model ? engine_reserved_bytes(&s->engine) : 0; }

void preview_show(Preview *s, int64_t step) {
    const Sampling greedy = {.repetition_penalty = 1};
    Sequence sequence = {.sampling = &greedy, .eos = &s->eos, .images = &s->images};
    sequence_start(&sequence, &s->prompt, &(Ids){0}, INT32_MAX, s->new_tokens);
    engine_reset_prefix_cache(&s->engine);
    if (!sequence.finish) engine_add(&s->engine, &sequence);
    while (engine_unfinished(&s->engine)) engine_step(&s->engine);

    Text text = {0};
    int32_t after_images = sequence.prompt_count - images_end(&s->images, &s->setup->config.processor);
    int32_t shown = MIN(after_images, PROMPT_TOKENS_SHOWN);
    const int32_t *answer = sequence.tokens.at + sequence.prompt_count;
    append_tokens(&text, s->setup->tokenizer, answer - shown, shown, false, stderr);
    append_tokens(&text, s->setup->tokenizer, answer, (int64_t)sequence.logprobs.count, true, stderr);
    if (sequence.failure)
        note("step %" PRId64 ": no sample: %s", step, sequence.failure);
    else
        note("step %" PRId64 " sample: %s%s", step, shown < sequence.prompt_count ? "..." : "", text.at);
    free(text.at);
    sequence_free(&sequence);
}

void preview_close(Preview *s) {
    engine_close(&s->engine);
    free(s->prompt.at);
    free(s->eos.at);
    images_free(&s->images);
}
