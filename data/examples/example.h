/* Turns a row, in any of its forms, into tokens. Padding is dropped here, once positions have been taken from it. */
#pragma once

#include "base/json.h"
#include "data/examples/chat.h"
#include "data/examples/reply.h"
#include "data/images.h"
#include "data/readers/columns.h"

/* What a run makes of rows, beyond next-token targets. */
typedef struct {
    bool pairs;  /* a row with "chosen" and "rejected" is two examples: see pairs.h */
    bool labels; /* a row whose "label" is false is read, where it would be left out */
    enum { PROMPTS_NEVER, PROMPTS_IF_UNANSWERED, PROMPTS_ALWAYS } prompts; /* which rows are read as for generation */
    bool all_fields; /* the caller has a use for each of a row's fields, so none is refused */
    bool is_side;    /* the row was made of a pair's visible fields, so no name in it is hidden again */
} RowUses;

/* What reading needs to know of the model. */
typedef struct {
    const Tokenizer *tokenizer; /* NULL: only ids can be read, and text is an error that says so */
    int32_t size;               /* every id must be below this */
    int32_t eos;                /* what training adds to a text; if NONE, that is an error */
    int32_t position_limit;     /* every given position must be below this */
    const Chat *chat;           /* NULL: a conversation is an error that says so */
    const Processor *processor; /* NULL: a row with images is an error that says so */
    int32_t targets;            /* if not 0, no id from this one up can be a target: the head is smaller */
    Strings ignored;            /* what a row may lose without being refused: each is names with commas between */
    Strings callers_fields;     /* the same, of the fields that the caller reads itself */
    RowOptions rows;            /* what the rows were read with */
    RowUses uses;
    bool no_files; /* rows come from strangers, so an image can only be a data: URL */
} EncodeContext;

bool is_ignored(const EncodeContext *encoder, const char *name);

static inline bool places_by(const EncodeContext *encoder, Placement placement) {
    return encoder->processor && encoder->processor->placement == placement;
}
/* The token that stands for images and for nothing else, or NONE. */
int32_t image_token(const EncodeContext *encoder);

/* The ids that are never learned: those from `limit` up, and the image token. */
typedef struct {
    int32_t limit, image_token;
} TargetRule;

TargetRule target_rule(const EncodeContext *encoder);
void bar_targets(int32_t *targets, int64_t count, TargetRule rule);

/* In order of precedence. */
typedef enum {
    FORM_IDS,
    FORM_MESSAGES,
    FORM_SHAREGPT,
    FORM_PROMPT_TURNS, /* a prompt and a completion that are lists of messages */
    FORM_PROMPT,
    FORM_ALPACA,
    FORM_TEXT,
    FORM_COUNT
} RowForm;

/* The key that marks the form, such as "input_ids". */
const char *row_form_name(RowForm form);
/* Whether rows of this form go through the chat template. */
bool row_form_is_chat(RowForm form);

typedef struct {
    const char *name; /* as the row has it: the end of the image's path */
    int32_t from, to; /* its tokens, with the labels among and around them, are from <= i < to */
} ImagePlace;

/* Of true or false, which a table spells out. */
typedef enum { SAYS_NOTHING, SAYS_YES, SAYS_NO } Verdict;

/* Starts zeroed, and may be read into again and again. */
typedef struct {
    RowForm form;
    bool training;
    Ids tokens, positions;
    Ids targets;      /* training: for each token the id to predict after it, or NONE */
    Ids lengths;      /* training: the sequences that the tokens make: several for a packed row, and for some chats */
    Text reference;   /* generation: the completion or final turn that was held out; `at` is NULL if there was none */
    ReplyStart reply; /* generation: how a conversation's reply is to be read */
    Images images;
    Array(ImagePlace) places;       /* one for each image */
    NameList passed_over;           /* the row's fields that were of no use */
    bool marked_bad;                /* the row says that it is not to be learned, so it has no tokens */
    Verdict label;                  /* where labels are used */
    bool took_columns, took_system; /* --column and --system did something to it */
} Example;

/* A table's record whose answer is an empty cell has no tokens. */
bool example_for_training(Example *example, Json row, const EncodeContext *encoder);
bool example_for_generation(Example *example, Json row, const EncodeContext *encoder);
/* Whether a run with these uses samples an answer to the row, and so reads it for generation. */
bool row_is_prompt(Json row, const EncodeContext *encoder);
/* Drops the images that do not lie wholly within the first `length` tokens, and gives the length without them. */
int32_t example_cut_images(Example *example, int32_t length);
void example_free(Example *example);
