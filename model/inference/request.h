/* A request: one JSON row, read into sequences, and given a JSON result once they have finished. */
#pragma once

#include "data/examples/example.h"
#include "model/inference/sequence.h"

enum { MAX_SAMPLES = 4096 };

/* What holds for every row. */
typedef struct {
    Sampling sampling;
    Ids eos;
    int32_t end_of_turn; /* which also ends an answer in a conversation; or NONE */
    uint64_t seed;
    int32_t context, top_count, scored_top_count;
    json_object *schema; /* optional: for a row with no "response_format" */
    TokenTries *tries;   /* NULL if there is no tokenizer */
    int32_t vocab;
    int32_t samples; /* answers for a row that has no "n"; 0 is one, which is not numbered */
    EncodeContext encoder;
    bool chats, ignore_eos, keep_special, scores_prompts;
    bool only_prompts; /* a row has no say in how it is answered: fields such as "n" and "stop" are not settings */
} RequestRules;

typedef struct {
    int64_t index;
    Json row; /* its `object` is owned */
    Error err;
    Example example;
    Sampling sampling;
    Ids eos;
    Grammar *grammar;          /* optional */
    int32_t samples;           /* as in the rules */
    Sampling *samplings;       /* one a sample */
    Array(Sequence) sequences; /* one a sample, or one a choice */
    bool has_choices;
} Request;

/* Reads the row, which the request then owns. A bad row makes a request that is done, with its error. */
void request_start(Request *request, const RequestRules *rules);
bool request_done(const Request *request);
/* For a request that is done: whether it failed, in reading or since. `err` then holds the cause. */
bool request_failed(Request *request);
void request_free(Request *request);

/* How many results it has: one a sample, and only one if it has choices or has failed. */
static inline int32_t request_result_count(const Request *request) {
    return failed(&request->err) || request->has_choices ? 1 : MAX(request->samples, 1);
}
/* The part of a result that tells which it is: index, id, sample and, for a good row, prompt_ids. */
json_object *request_identity(const Request *request, int32_t sample);
json_object *request_result(const Request *request, int32_t sample, const RequestRules *rules);
