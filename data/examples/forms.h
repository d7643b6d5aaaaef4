/* The reader of each form of row, for example.c. Each is given an example with only its form and its images.
 * Without `training` it leaves the targets empty. Only read_id_row gives positions and lengths. */
#pragma once

#include "data/examples/image_text.h"
#include "data/readers/rows.h"
#include "data/template/template.h"

#define ASSISTANT_ALIASES "gpt,chatgpt,bing,bard,model,bot,chatbot,ai"

bool read_id_row(Example *example, Json row, const EncodeContext *encoder, bool training);
bool read_text_row(Example *example, Json row, const EncodeContext *encoder, bool training);
bool read_chat_row(Example *example, Json row, const EncodeContext *encoder, bool training);

/* Whether a row of the prompt or text form is a conversation: it has lists of messages, or prompts are wrapped. */
bool is_chat_prompt(Json row, RowForm form, const EncodeContext *encoder, bool training);

/* Lists beside "input_ids" that have 0 for each token that is not learned. */
#define MASK_KEYS "completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask"

/* fields.c. A new reference to the row less what is ignored or mapped to another field, and with numbers as text. */
json_object *visible_fields(Example *example, Json row, const EncodeContext *encoder);
/* Once the form is known: lists the fields that it does not read, and fails if one of them may matter. */
bool sort_fields(Example *example, Json row, const EncodeContext *encoder, bool training);
/* The same for a turn's fields, of which the template reads those that it names. A failure names no row. */
bool sort_turn_fields(Example *example, Json turn, const Template *template, const EncodeContext *encoder);
bool is_answer_turn(json_object *turn);
Verdict verdict_of(json_object *value);
/* The "label" of an unpaired preference, if the run uses those. */
Verdict label_of(Json row, RowForm form, const EncodeContext *encoder);
/* Whether a field says that the row is not to be learned. */
bool is_marked_bad(Json row, RowForm form, const EncodeContext *encoder);

/* image_rows.c. Whether it is a part of type "image" or "image_url". */
bool is_image_part(json_object *part);
/* Before the reader: lists and measures the images that the row names. */
bool read_images(Example *example, Json row, const EncodeContext *encoder);
/* Drops the later ones. */
void keep_images(Example *example, size_t count);
/* After the reader: finds the images among the tokens, gives a prefix that is still NONE its default, and takes away
 * the targets that are never learned. */
bool locate_images(Example *example, Json row, const EncodeContext *encoder, bool training);
