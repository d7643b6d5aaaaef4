#include "model/inference/request.h"

#include "data/examples/text_ids.h"
#include "model/inference/response_format.h"

#include <math.h>

/* ---- Reading ---- */

/* The row as a source of settings. */
static Json settings_of(const Request *request, const RequestRules *rules) {
    Json row = request->row;
    if (rules->only_prompts) row.object = NULL;
    return row;
}

static bool check_length(Request *request, const RequestRules *rules, size_t tokens) {
    if (!request->example.tokens.count)
        return json_fail(request->row, "the prompt is empty: it has 0 tokens and needs at least 1");
    if (tokens <= (size_t)rules->context) return true;
    return json_fail(request->row, "the prompt has %zu tokens, but the model's context holds %d", tokens,
                     rules->context);
}

/* How many tokens fit after these, by count and by position. */
static int32_t room_after(const Request *request, const RequestRules *rules) {
    const Ids *positions = &request->example.positions;
    return MIN(rules->context - (int32_t)positions->count,
               rules->encoder.position_limit - 1 - positions->at[positions->count - 1]);
}

static ReplyStart reply_start(const Request *request, const RequestRules *rules) {
    return rules->ignore_eos ? (ReplyStart){0} : request->example.reply;
}

static Sequence *add_sequence(Request *request, const Sampling *sampling, const RequestRules *rules) {
    Detokenizer detokenizer = {
        .tokenizer = rules->encoder.tokenizer, .keep_special = rules->keep_special, .mid_text = true};
    Reply reply = reply_new(reply_start(request, rules));
    PUSH(&request->sequences,
         (Sequence){.sampling = sampling,
                    .stem = &request->example.tokens,
                    .top_count = rules->top_count,
                    .scored_top_count = request->sequences.count ? 0 : rules->scored_top_count,
                    .images = rules->encoder.processor ? &request->example.images : NULL,
                    .eos = rules->ignore_eos ? NULL : &request->eos,
                    .output = {.detokenizer = detokenizer, .stops = request->sampling.stops, .reply = reply}});
    return &request->sequences.at[request->sequences.count - 1];
}

static void start_samples(Request *request, const RequestRules *rules) {
    const Example *example = &request->example;
    bool only_tokenizes = !request->sampling.max_new_tokens && !rules->scores_prompts;
    if (!only_tokenizes && !check_length(request, rules, example->tokens.count)) return;
    if (request->sampling.stops.count && !rules->encoder.tokenizer)
        json_fail(request->row, "a stop string needs a tokenizer");
    int32_t new_limit = only_tokenizes ? 0 : (int32_t)MIN(request->sampling.max_new_tokens, room_after(request, rules));
    request->grammar = response_grammar(settings_of(request, rules), rules->schema, reply_start(request, rules));
    if (request->grammar && !rules->tries) json_fail(request->row, "a schema needs a tokenizer");
    if (failed(&request->err)) return;
    request->samplings = NEW(Sampling, MAX(request->samples, 1));
    for (int32_t sample = 0; sample < MAX(request->samples, 1); sample++) {
        request->samplings[sample] = sampling_for_sample(&request->sampling, sample);
        Sequence *s = add_sequence(request, &request->samplings[sample], rules);
        if (request->grammar) s->constraint = constraint_new(request->grammar, rules->tries, s->eos);
        sequence_start(s, &example->tokens, &example->positions, rules->scores_prompts && !sample ? 1 : INT32_MAX,
                       new_limit);
    }
}

static void start_choice(Request *request, const RequestRules *rules, json_object *choice) {
    const Example *example = &request->example;
    Ids tokens = {0};
    APPEND(&tokens, example->tokens.at, example->tokens.count);
    if (!json_object_get_string_len(choice))
        json_fail(request->row, "\"choices\" must be a list of strings, none of them empty");
    else if (!continuation_ids(&tokens, json_object_get_string(choice), json_object_get_string_len(choice),
                               &rules->encoder, &request->err))
        fail_within(&request->err, request->row.path, request->row.line);
    else if (check_length(request, rules, tokens.count) &&
             tokens.count - example->tokens.count > (size_t)room_after(request, rules))
        json_fail(request->row, "a choice runs past the model's last position");
    int32_t score_from = rules->scores_prompts && !request->sequences.count ? 1 : (int32_t)example->tokens.count;
    if (!failed(&request->err))
        sequence_start(add_sequence(request, &request->sampling, rules), &tokens, &example->positions, score_from, 0);
    free(tokens.at);
}

/* json-c turns a whole number past 64 bits into the nearest one within them, which would make rows share an id. */
static void check_id(Request *request) {
    json_object *id = json_get(request->row, "id");
    if (!json_object_is_type(id, json_type_int)) return;
    if (json_object_get_uint64(id) < UINT64_MAX && json_object_get_int64(id) > INT64_MIN) return;
    json_fail(request->row, "\"id\" is too long a number to be given back exactly; write it as a string");
    json_object_object_del(request->row.object, "id");
}

/* Each sample or choice holds a copy of the prompt. */
enum { COPIED_TOKEN_LIMIT = 1 << 27 };

static void start_sequences(Request *request, const RequestRules *rules) {
    json_object *choices = json_typed(settings_of(request, rules), "choices", json_type_array);
    request->has_choices = choices != NULL;
    if (choices && !json_length(choices)) json_fail(request->row, "\"choices\" is empty");
    if (choices && request->samples > 1 && json_has(request->row, "n"))
        json_fail(request->row, "a row with \"choices\" is scored, so it has no use for \"n\"");
    if ((choices ? json_length(choices) : (size_t)request->samples) * request->example.tokens.count >
        COPIED_TOKEN_LIMIT)
        json_fail(request->row, "a row's %s times its prompt's tokens are limited to %d; split the row",
                  choices ? "choices" : "samples", COPIED_TOKEN_LIMIT);
    if (!choices && !failed(&request->err)) start_samples(request, rules);
    for (size_t i = 0; i < json_length(choices) && !failed(&request->err); i++)
        start_choice(request, rules, json_object_array_get_idx(choices, i));
}

void request_start(Request *request, const RequestRules *rules) {
    Json settings = settings_of(request, rules);
    if (!rules->only_prompts) check_id(request);
    request->samples = rules->samples;
    if (!failed(&request->err)) request->samples = (int32_t)json_integer(settings, "n", rules->samples, 1, MAX_SAMPLES);
    if (failed(&request->err) ||
        !sampling_for_row(&request->sampling, &rules->sampling, settings, rules->seed, request->index) ||
        !sampling_read_bias(&request->sampling, settings, rules->vocab) ||
        !example_for_generation(&request->example, request->row, &rules->encoder))
        return;
    APPEND(&request->eos, rules->eos.at, rules->eos.count);
    if (row_form_is_chat(request->example.form) || (rules->chats && request->example.form != FORM_IDS))
        PUSH(&request->eos, rules->end_of_turn);
    if (row_form_is_chat(request->example.form)) chat_add_end_marks(rules->encoder.chat, &request->eos);
    start_sequences(request, rules);
    while (failed(&request->err) && request->sequences.count)
        sequence_free(&request->sequences.at[--request->sequences.count]);
}

bool request_done(const Request *request) {
    for (size_t i = 0; i < request->sequences.count; i++)
        if (!request->sequences.at[i].finish) return false;
    return true;
}

bool request_failed(Request *request) {
    for (size_t i = 0; i < request->sequences.count; i++)
        if (request->sequences.at[i].failure) json_fail(request->row, "%s", request->sequences.at[i].failure);
    return failed(&request->err);
}

void request_free(Request *request) {
    for (size_t i = 0; i < request->sequences.count; i++) sequence_free(&request->sequences.at[i]);
    free(request->sequences.at);
    free(request->samplings);
    sampling_free(&request->sampling);
    grammar_free(request->grammar);
    free(request->eos.at);
    example_free(&request->example);
    json_object_put(request->row.object);
    free(request);
}

/* ---- Writing ---- */

static void append_floats(json_object *list, const float *values, size_t count) {
    for (size_t i = 0; i < count; i++) json_object_array_add(list, json_new_float(values[i]));
}

static void add_top_tokens(json_object *steps, const Sequence *s, int32_t top_count) {
    for (size_t i = 0; i < s->top.count; i++) {
        if (i % top_count == 0) json_object_array_add(steps, json_object_new_array());
        json_object *entry = json_object_new_object();
        json_put_integer(entry, "id", s->top.at[i].token);
        json_put_float(entry, "logprob", s->top.at[i].logprob);
        json_object_array_add(json_object_array_get_idx(steps, i / top_count), entry);
    }
}

static void add_reply(json_object *result, const Reply *reply) {
    if (reply->reasoning.count) json_put_text(result, "reasoning", reply->reasoning.at, reply->reasoning.count);
    if (reply->calls) json_object_object_add(result, "tool_calls", json_object_get(reply->calls));
}

static void add_continuation(json_object *result, const Sequence *s, const RequestRules *rules) {
    static const char *const reasons[] = {[FINISH_EOS] = "eos", [FINISH_STOP] = "stop", [FINISH_LENGTH] = "length"};
    json_object_object_add(result, "token_ids", json_new_ids(s->tokens.at + s->prompt_count, s->logprobs.count));
    append_floats(json_put_list(result, "logprobs"), s->logprobs.at, s->logprobs.count);
    if (rules->top_count) add_top_tokens(json_put_list(result, "top_logprobs"), s, rules->top_count);
    if (!rules->keep_special) add_reply(result, &s->output.reply);
    if (rules->encoder.tokenizer) json_put_text(result, "text", s->output.text.at, s->output.text.count);
    if (!rules->encoder.tokenizer) json_object_object_add(result, "text", NULL);
    json_put_string(result, "finish_reason", reasons[s->finish]);
}

static void add_choices(json_object *result, const Request *request) {
    json_object *sums = json_put_list(result, "choice_logprobs"), *counts = json_put_list(result, "choice_tokens");
    int64_t likeliest = 0;
    double best = -INFINITY;
    for (const Sequence *s = request->sequences.at; s < request->sequences.at + request->sequences.count; s++) {
        size_t count = s->tokens.count - request->example.tokens.count;
        double sum = 0;
        for (size_t i = s->scores.count - count; i < s->scores.count; i++) sum += s->scores.at[i];
        json_object_array_add(sums, json_new_float((float)sum));
        json_object_array_add(counts, json_object_new_int64((int64_t)count));
        if (sum > best) likeliest = s - request->sequences.at;
        best = fmax(best, sum);
    }
    json_put_integer(result, "choice", likeliest);
}

json_object *request_identity(const Request *request, int32_t sample) {
    json_object *result = json_object_new_object(), *id;
    json_put_integer(result, "index", request->index);
    if (json_object_object_get_ex(request->row.object, "id", &id))
        json_object_object_add(result, "id", json_object_get(id));
    if (request->samples) json_put_integer(result, "sample", sample);
    if (!failed(&request->err))
        json_object_object_add(result, "prompt_ids",
                               json_new_ids(request->example.tokens.at, request->example.tokens.count));
    return result;
}

json_object *request_result(const Request *request, int32_t sample, const RequestRules *rules) {
    const Example *example = &request->example;
    json_object *result = request_identity(request, sample);
    if (failed(&request->err)) {
        json_put_mended(result, "error", request->err.message);
        return result;
    }
    if (rules->scores_prompts) {
        json_object *scores = json_put_list(result, "prompt_logprobs");
        json_object_array_add(scores, NULL);
        append_floats(scores, request->sequences.at[0].scores.at, example->tokens.count - 1);
    }
    if (request->has_choices)
        add_choices(result, request);
    else
        add_continuation(result, &request->sequences.at[sample], rules);
    if (example->reference.at) json_put_text(result, "reference", example->reference.at, example->reference.count);
    return result;
}
