#include "data/dataset/source.h"

#include "data/positions.h"
#include "data/readers/rows.h"

#include <inttypes.h>

bool source_is_stream(const Source *source) { return source->format == FORMAT_TEXT || source->format == FORMAT_SHARD; }

/* Window k of a stream is given tokens kT to kT + T - 1 and predicts each one's next, so the last token is in none. */
static int64_t windowed_tokens(const TokenStream *stream) { return MAX(stream->count - 1, 0); }

int32_t source_length(const Source *source, int64_t number) {
    if (!source_is_stream(source)) return source->rows.sequences.index[number].length;
    int32_t window = source->limits.document;
    return (int32_t)MIN(windowed_tokens(&source->stream) - number * window, window);
}

bool source_continues(const Source *source, int64_t number) {
    return source->rows.sequences.index[number].flags & SEQUENCE_CONTINUES;
}

void source_read(const Source *source, int64_t number, int32_t *tokens, int32_t *positions, int32_t *targets) {
    if (!source_is_stream(source)) {
        sequences_read(&source->rows.sequences, number, tokens, positions, targets);
        return;
    }
    int32_t window = source->limits.document, length = source_length(source, number);
    stream_read_pairs(&source->stream, number * window, length, tokens, targets);
    bar_targets(targets, length, source->target_rule);
    positions_fill(positions, 0, length, NULL, 0);
}

Bytes source_images(const Source *source, int64_t number) {
    return source_is_stream(source) ? (Bytes){0} : sequences_images(&source->rows.sequences, number);
}

PromptRow source_row(const Source *source, int64_t number) {
    return source_is_stream(source) ? (PromptRow){0} : sequences_row(&source->rows.sequences, number);
}

bool source_is_undesirable(const Source *source, int64_t number) {
    return !source_is_stream(source) && source->rows.sequences.index[number].flags & SEQUENCE_UNDESIRABLE;
}

static Format format_at(const char *path, RowOptions options) {
    Format named = input_is_folder(path) ? FORMAT_ROWS : format_of(path);
    return named == FORMAT_TEXT && rows_file_is_table(path, options) ? FORMAT_TABLE : named;
}

bool source_open(Source *source, const char *path, ReadContext *context, Error *err) {
    *source = (Source){.name = formatted("%s", input_name(path)),
                       .format = format_at(path, context->encoder->rows),
                       .target_rule = target_rule(context->encoder),
                       .limits = context->limits};
    if (source->format == FORMAT_TEXT) text_file_load(&source->stream, &source->owner, path, context, err);
    if (source->format == FORMAT_SHARD) shard_file_load(&source->stream, &source->owner, path, context, err);
    if (!source_is_stream(source)) row_file_load(&source->rows, &source->owner, path, context, err);
    if (failed(err)) return false;
    source->count = source_is_stream(source) ? ceil_div(windowed_tokens(&source->stream), source->limits.document)
                                             : source->rows.sequences.count;
    for (int64_t number = 0; number < source->count; number++) source->tokens += source_length(source, number);
    return true;
}

void source_close(Source *source) {
    spill_free(&source->owner);
    free(source->stream.file);
    free(source->name);
}

static const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

/* As in "; 3 rows cut". Nothing for a count of 0. */
static void describe_count(Text *text, const char *before, int64_t count, const char *noun, const char *after) {
    if (count) text_printf(text, "%s%" PRId64 " %s%s%s", before, count, noun, plural(count), after);
}

static void describe_streams(Text *text, const Source *sources, size_t count, Format format, const char *noun) {
    int64_t files = 0, tokens = 0;
    for (const Source *source = sources; source < sources + count; source++) {
        files += source->format == format;
        tokens += source->format == format ? source->stream.count : 0;
    }
    if (files == 1) text_printf(text, "%sa %s", text->count ? ", " : "", noun);
    if (files > 1) describe_count(text, text->count ? ", " : "", files, noun, "");
    if (files) text_printf(text, " of %" PRId64 " token%s", tokens, plural(tokens));
}

char *sources_describe(const Source *sources, size_t count) {
    Text text = {0};
    RowTally tally = {0};
    int64_t sequences = 0, tokens = 0;
    for (const Source *source = sources; source < sources + count; source++) {
        tally_add(&tally, &source->rows.tally);
        sequences += source->count;
        tokens += source->tokens;
    }
    tally.of_form[FORM_PROMPT] += tally.of_form[FORM_PROMPT_TURNS]; /* which has the same name */
    tally.of_form[FORM_PROMPT_TURNS] = 0;
    describe_streams(&text, sources, count, FORMAT_TEXT, "text");
    describe_streams(&text, sources, count, FORMAT_SHARD, "shard");
    for (int form = 0; form < FORM_COUNT; form++)
        if (tally.of_form[form])
            text_printf(&text, "%s%" PRId64 " \"%s\" row%s", text.count ? ", " : "", tally.of_form[form],
                        row_form_name(form), plural(tally.of_form[form]));
    if (!text.count) text_printf(&text, "no rows");
    describe_count(&text, "; ", sequences, "sequence", "");
    describe_count(&text, " in ", tally.pairs, "pair", "");
    if (tally.undesirable) text_printf(&text, " (%" PRId64 " labelled false)", tally.undesirable);
    describe_count(&text, ", ", tokens, "token", "");
    describe_count(&text, ", ", tally.images, "image", "");
    describe_count(&text, "; ", tally.cut, "row", " cut to ");
    if (tally.cut) text_printf(&text, "%d tokens", sources->limits.row);
    describe_count(&text, "; ", tally.targetless, "row", " left out for having no target");
    describe_count(&text, "; ", tally.marked_bad, "row", " left out for being marked false");
    describe_count(&text, "; ", tally.roomless, "row", " left out for having no room for an answer within ");
    if (tally.roomless) text_printf(&text, "%d tokens", sources->limits.row);
    describe_count(&text, "; ", tally.named_images - tally.images, "image", " dropped");
    rows_describe_unused(&text, "; ", &tally.passed_over, tally.skipped);
    return text.at;
}
