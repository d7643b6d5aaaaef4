/* The read context: the encoder, length limits and token cache that all of a dataset's files are read with. */
#pragma once

#include "base/digest.h"
#include "data/dataset/cache.h"
#include "data/examples/example.h"

/* The longest sequences: a document is split to fit, and any other row is cut. */
typedef struct {
    int32_t document, row;
} LengthLimits;

typedef struct {
    const EncodeContext *encoder;
    LengthLimits limits;
    Cache cache;
    int mapped_shards;
    Hex text_settings, row_settings; /* of all that shapes the tokens of a text, and the sequences of rows */
} ReadContext;

/* Appends all that shapes the tokens of images, and nothing that only changes their pixels. */
void describe_processor(const Processor *processor, const Tokenizer *tokenizer, Text *text);
/* Release with cache_close(&context.cache). */
ReadContext read_context_start(const EncodeContext *encoder, LengthLimits limits);
