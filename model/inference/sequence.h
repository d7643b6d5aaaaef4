/* One prompt on its way through the engine: what is asked, what has come so far, and where its keys are. */
#pragma once

#include "data/grammar/constraint.h"
#include "model/inference/kv_cache.h"
#include "model/inference/sampling.h"
#include "model/inference/stop_strings.h"
#include "model/pixels.h"

typedef enum { FINISH_NOT_YET, FINISH_EOS, FINISH_STOP, FINISH_LENGTH, FINISH_FAILED } Finish;

typedef struct {
    /* Set by sequence_start and by the caller. */
    const Sampling *sampling;
    const Ids *eos;
    const Images *images; /* optional */
    const Ids *stem;      /* optional: how it begins. Sequences that are added in a row with one stem compute it once */
    Constraint *constraint; /* optional, and owned */
    Ids tokens, positions;  /* the prompt, then the new tokens */
    int32_t prompt_count;
    int32_t new_limit;  /* the most new tokens that it may get */
    int32_t score_from; /* the prompt's tokens are scored from this one on; prompt_count for none, and never 0 */
    int32_t top_count, scored_top_count; /* how many of the likeliest tokens to list at each new and each scored one */

    /* Results. */
    Finish finish;
    Floats scores, logprobs; /* log-probabilities of the scored tokens, and of the new ones */
    Array(Scored) top, scored_top;
    Biases penalties; /* the presence and frequency penalties of its new tokens */
    OutputText output;
    char *failure;
    int32_t reused;      /* tokens of the prompt that the prefix cache had */
    bool met_bad_logits; /* which is then the failure */

    /* The scheduler's. */
    bool awaits_fork;          /* it is idle until the sequence before it has computed their stem */
    int32_t encoded;           /* canvases whose keys are there */
    int32_t first_unit, units; /* what this step passes through the tower */
    int32_t cached;            /* tokens whose keys and values are in the cache */
    int32_t rows, drafts;      /* what this step computes: so many tokens, and then so many draft tokens */
    PageTable tables[LAYER_KINDS];
    PageHashes hashes;
    Pixels **pixels;
    Ids cross_pages; /* where its images' keys are: each page of its cross table holds several of these */
} Sequence;

/* Copies the prompt. It is finished at once if there is nothing to compute. */
void sequence_start(Sequence *s, const Ids *tokens, const Ids *positions, int32_t score_from, int32_t new_limit);
void sequence_free(Sequence *s);

/* How many of its first tokens attend in both directions, as in a prefix LM. */
static inline int32_t sequence_prefix(const Sequence *s) { return s->images ? s->images->prefix : 0; }
/* How many of its tokens must pass through the model. The last needs to only if another follows. */
static inline int32_t sequence_inputs(const Sequence *s) {
    return MAX((int32_t)s->tokens.count - !s->new_limit, sequence_prefix(s));
}
static inline bool sequence_is_decoding(const Sequence *s) {
    return s->logprobs.count && s->cached + 1 == sequence_inputs(s);
}
/* Whether each pick depends on the host's work on the one before, so that there can be no drafts or later passes. */
static inline bool sequence_is_stepwise(const Sequence *s) {
    return s->constraint || s->sampling->presence_penalty || s->sampling->frequency_penalty;
}
/* The next token of the prompt to be scored; prompt_count when none is left. */
static inline int32_t sequence_unscored(const Sequence *s) { return s->score_from + (int32_t)s->scores.count; }

static inline int32_t sequence_image_count(const Sequence *s) { return s->images ? (int32_t)s->images->list.count : 0; }
/* Waits for its pixels, and puts them into the hashes of the pages that see them. A bad image fails the sequence. */
bool sequence_hash_images(Sequence *s, const Config *config);

bool sequence_is_eos(const Sequence *s, int32_t token);
/* Appends a new token and applies the stopping rules. */
void sequence_accept(Sequence *s, Scored pick);
void sequence_finish(Sequence *s, Finish finish);
/* Takes over `cause`. */
void sequence_fail(Sequence *s, char *cause);

/* Writes a token, with its position, `ahead` places after the last one, without counting it in. */
void sequence_write_ahead(Sequence *s, int32_t ahead, int32_t token);
/* Speculative decoding by n-gram (prompt) lookup: drafts the tokens that followed the last time that the text ended as
 * it does now. Writes them ahead, and returns how many. */
int32_t sequence_draft(Sequence *s, int32_t most);
