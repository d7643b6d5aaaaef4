#include "data/dataset/read_context.h"

void describe_processor(const Processor *p, const Tokenizer *tokenizer, Text *text) {
    text_printf(text, "tiles %d %d %d %d %d %d %d, places %d %d %d, BOS %d\n", p->tile_size, p->tiling, p->longest_edge,
                p->splits, p->only_rounds_up, p->omits_whole, p->most_tiles, p->placement, p->tile_tokens,
                p->image_token, tokenizer ? tokenizer_bos(tokenizer) : NONE);
}

ReadContext read_context_start(const EncodeContext *encoder, LengthLimits limits) {
    ReadContext context = {.encoder = encoder, .limits = limits, .cache = cache_open()};
    Text text = {0}, rows = {0};
    /* A text is cut into windows only as it is read, so its tokens serve every length. */
    text_printf(&text, "text, vocabulary %d\n", encoder->size);
    if (encoder->rows.encoding) text_printf(&text, "encoding %s\n", encoder->rows.encoding);
    if (encoder->tokenizer) tokenizer_describe(encoder->tokenizer, &text);
    context.text_settings = sha256_of(text.at, text.count);

    text_printf(&rows, "rows, %s, EOS %d, positions %d, lengths %d and %d, forms %d, chat %d, targets %d\n",
                context.text_settings.text, encoder->eos, encoder->position_limit, limits.document, limits.row,
                FORM_COUNT, encoder->chat != NULL, encoder->targets);
    RowUses uses = encoder->uses;
    text_printf(&rows, "uses %d %d %d %d\n", uses.pairs, uses.labels, uses.prompts, uses.all_fields);
    for (size_t i = 0; i < encoder->ignored.count; i++) text_printf(&rows, "ignore %s\n", encoder->ignored.at[i]);
    for (size_t i = 0; i < encoder->rows.columns.count; i++)
        text_printf(&rows, "column of %zu bytes %s\n", strlen(encoder->rows.columns.at[i]),
                    encoder->rows.columns.at[i]);
    if (encoder->processor) describe_processor(encoder->processor, encoder->tokenizer, &rows);
    if (encoder->chat) chat_describe(encoder->chat, &rows);
    context.row_settings = sha256_of(rows.at, rows.count);
    free(text.at);
    free(rows.at);
    return context;
}
