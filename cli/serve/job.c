/* A call's body becomes a row for each prompt, which is read as any row of --prompts is. */
#include "cli/serve/job.h"

#include "data/examples/markup.h"

#include <time.h>

enum { ID_DIGITS = 32, COMPLETION_TOKENS = 16 /* OpenAI's default for /v1/completions */ };

typedef enum { FOR_CHAT = 1, FOR_TEXT = 2, FOR_BOTH = FOR_CHAT | FOR_TEXT } Routes;

typedef struct {
    const char *name;
    Routes routes;
    bool in_row;      /* else it is read in this file, or only labels the call */
    const char *only; /* what we do not implement may still have this value, which asks for nothing */
} ApiField;

static const ApiField fields[] = {
    {"messages", FOR_CHAT, .in_row = true},
    {"tools", FOR_CHAT, .in_row = true},
    {"tool_choice", FOR_CHAT, .in_row = true},
    {"parallel_tool_calls", FOR_CHAT, .in_row = true},
    {"chat_template_kwargs", FOR_CHAT, .in_row = true},
    {"continue_final_message", FOR_CHAT, .in_row = true},
    {"max_tokens", FOR_BOTH, .in_row = true},
    {"max_completion_tokens", FOR_BOTH, .in_row = true},
    {"n", FOR_BOTH, .in_row = true},
    {"seed", FOR_BOTH, .in_row = true},
    {"stop", FOR_BOTH, .in_row = true},
    {"temperature", FOR_BOTH, .in_row = true},
    {"top_p", FOR_BOTH, .in_row = true},
    {"top_k", FOR_BOTH, .in_row = true},
    {"min_p", FOR_BOTH, .in_row = true},
    {"presence_penalty", FOR_BOTH, .in_row = true},
    {"frequency_penalty", FOR_BOTH, .in_row = true},
    {"repetition_penalty", FOR_BOTH, .in_row = true},
    {"logit_bias", FOR_BOTH, .in_row = true},
    {"response_format", FOR_BOTH, .in_row = true},

    {"prompt", FOR_TEXT},
    {"echo", FOR_TEXT},
    {"logprobs", FOR_BOTH},
    {"top_logprobs", FOR_CHAT},
    {"reasoning_effort", FOR_CHAT},
    {"add_generation_prompt", FOR_CHAT},
    {"stream", FOR_BOTH},
    {"stream_options", FOR_BOTH},
    {"ignore_eos", FOR_BOTH},

    {"model", FOR_BOTH},
    {"user", FOR_BOTH},
    {"metadata", FOR_BOTH},
    {"safety_identifier", FOR_BOTH},
    {"prompt_cache_key", FOR_BOTH},

    {"best_of", FOR_TEXT, .only = "1"},
    {"suffix", FOR_TEXT, .only = "\"\""},
    {"store", FOR_CHAT, .only = "false"},
    {"modalities", FOR_CHAT, .only = "[\"text\"]"},
    {"service_tier", FOR_CHAT, .only = "\"auto\""},
};

static const ApiField *field_named(const Job *job, const char *name) {
    for (const ApiField *field = fields; field < fields + COUNT(fields); field++)
        if (!strcmp(field->name, name) && field->routes & (job->is_chat ? FOR_CHAT : FOR_TEXT)) return field;
    return NULL;
}

static void check_tools(Json body) {
    json_object *tools = json_typed(body, "tools", json_type_array);
    for (size_t i = 0; i < json_length(tools); i++) {
        Json tool = {.object = json_object_array_get_idx(tools, i), .err = body.err};
        if (strcmp(json_string(tool, "type", "function"), "function") != 0 ||
            !json_string(json_child(tool, "function"), "name", NULL))
            json_fail(body, "tool %zu must be {\"type\": \"function\", \"function\": {\"name\": ...}}", i + 1);
    }
}

static void check_stream_options(Json options) {
    if (!options.object) return;
    json_object_object_foreach (options.object, name, value) {
        if (json_object_get_boolean(value) && strcmp(name, "include_usage") != 0)
            json_fail(options, "\"%.60s\" is not supported in \"stream_options\"", name);
    }
}

static bool template_names(const Chat *chat, const char *variable) {
    return chat && (find_first(chat_source(chat, false), bytes_of(variable)) ||
                    find_first(chat_source(chat, true), bytes_of(variable)));
}

/* Clients write null, and empty lists of tools or stop strings, for what they leave out. */
static void check_fields(const Job *job, Json body) {
    json_object_object_foreach (body.object, name, value) {
        const ApiField *field = field_named(job, name);
        if (value && !field) json_fail(body, "\"%.60s\" is not supported here", name);
        if (value && field && field->only && strcmp(json_one_line(value), field->only) != 0)
            json_fail(body, "\"%s\" is supported only as %s", name, field->only);
        if (json_is_list(value) && !json_length(value)) json_object_object_add(body.object, name, NULL);
    }
    if (json_length(json_get(body, "stop")) > STOP_LIMIT)
        json_fail(body, "\"stop\" is limited to %d strings", STOP_LIMIT);
    check_tools(body);
    check_stream_options(json_child(body, "stream_options"));
    if (json_has(body, "reasoning_effort") && !template_names(job->rules.encoder.chat, "reasoning_effort"))
        json_fail(body, "\"reasoning_effort\" is not supported with this model, as its template has no such setting");
    bool continues = json_flag(body, "continue_final_message", false);
    if (json_flag(body, "add_generation_prompt", !continues) == continues)
        json_fail(body, "\"add_generation_prompt\" is supported only as the opposite of \"continue_final_message\"");
    const char *needed = job->is_chat ? "messages" : "prompt";
    if (!json_has(body, needed)) json_fail(body, "\"%s\" is missing or empty", needed);
}

static void read_options(Job *job, Json body) {
    RequestRules *rules = &job->rules;
    job->streams = json_flag(body, "stream", false);
    job->streams_usage = json_flag(json_child(body, "stream_options"), "include_usage", false);
    job->echoes = json_flag(body, "echo", false);
    job->lists_logprobs = job->is_chat ? json_flag(body, "logprobs", false) : json_has(body, "logprobs");
    int64_t top = json_integer(body, job->is_chat ? "top_logprobs" : "logprobs", 0, 0, TOP_LOGPROB_LIMIT);
    if (top && !job->lists_logprobs) json_fail(body, "\"top_logprobs\" needs \"logprobs\": true");
    rules->top_count = (int32_t)MIN(top, rules->vocab);
    rules->scores_prompts = job->echoes && job->lists_logprobs;
    rules->scored_top_count = rules->scores_prompts ? rules->top_count : 0;
    rules->ignore_eos = json_flag(body, "ignore_eos", rules->ignore_eos);
    rules->chats = job->is_chat;
    if (!job->is_chat && rules->sampling.max_new_tokens == INT32_MAX)
        rules->sampling.max_new_tokens = COMPLETION_TOKENS;
}

/* Where the API and our rows spell one thing differently. */
static void translate(Json body) {
    json_object *seed = json_typed(body, "seed", json_type_int);
    if (json_object_get_int64(seed) < 0) json_object_set_uint64(seed, (uint64_t)json_object_get_int64(seed));
    const char *effort = json_string(body, "reasoning_effort", NULL);
    if (effort && !json_child(body, "chat_template_kwargs").object)
        json_object_object_add(body.object, "chat_template_kwargs", json_object_new_object());
    if (effort) json_put_string(json_get(body, "chat_template_kwargs"), "reasoning_effort", effort);
    if (!strcmp(json_one_line(json_get(body, "tool_choice")), "\"none\"")) json_object_object_del(body.object, "tools");
}

static void check_request(Job *job, Request *request) {
    if (failed(&request->err) && request->example.tokens.count > (size_t)job->rules.context)
        job->code = "context_length_exceeded";
    if (!failed(&request->err) && json_has(request->row, "tools") && !request->example.reply.reads_calls)
        json_fail(request->row,
                  "\"tools\" are not supported with this model, as its template does not write calls in JSON");
    if (request->example.reference.at)
        json_fail(request->row,
                  "the last message is the assistant's; to go on with it, set \"continue_final_message\"");
}

/* A prompt is a string or a list of ids; a conversation has none. */
static void add_request(Job *job, Json body, json_object *prompt) {
    Request *request = NEW(Request, 1);
    request->index = job->number * ANSWER_LIMIT + (int64_t)job->requests.count;
    request->row = (Json){.object = json_object_new_object(), .err = &request->err};
    json_object_object_foreach (body.object, name, value) {
        if (value && field_named(job, name)->in_row)
            json_object_object_add(request->row.object, name, json_object_get(value));
    }
    if (!job->is_chat && !json_is_string(prompt) && !json_is_list(prompt))
        json_fail(request->row, "\"prompt\" must be a string, a list of token ids, or a list of those");
    else if (!job->is_chat)
        json_object_object_add(request->row.object, json_is_list(prompt) ? "input_ids" : "prompt",
                               json_object_get(prompt));
    request_start(request, &job->rules);
    check_request(job, request);
    PUSH(&job->requests, request);
    for (size_t i = 0; i < request->sequences.count; i++)
        PUSH(&job->choices, (Choice){.request = request,
                                     .sequence = &request->sequences.at[i],
                                     .offsets = {.tokenizer = job->rules.encoder.tokenizer, .keep_special = true}});
}

static void add_requests(Job *job, Json body) {
    json_object *prompts = json_get(body, "prompt");
    bool is_batch = json_length(prompts) && !json_object_is_type(json_object_array_get_idx(prompts, 0), json_type_int);
    size_t count = is_batch ? json_length(prompts) : 1;
    if (count * json_integer(body, "n", 1, 1, ANSWER_LIMIT) > ANSWER_LIMIT)
        json_fail(body, "the prompts times \"n\" are limited to %d", ANSWER_LIMIT);
    for (size_t i = 0; i < count && !job_failed(job); i++)
        add_request(job, body, is_batch ? json_object_array_get_idx(prompts, i) : prompts);
    int64_t echoed = 0;
    for (size_t i = 0; job->rules.scores_prompts && i < job->choices.count; i++)
        echoed += (int64_t)job->choices.at[i].sequence->prompt_count * (1 + job->rules.top_count);
    if (echoed > ECHOED_LOGPROB_LIMIT)
        json_fail(body, "\"echo\" is limited to %d log-probabilities; send fewer prompts at once",
                  ECHOED_LOGPROB_LIMIT);
}

bool job_read(Job *job, Bytes text, const RequestRules *rules) {
    SCOPED char *id = random_id(ID_DIGITS);
    job->id = formatted("%scmpl-%s", job->is_chat ? "chat" : "", id);
    job->created = time(NULL);
    job->rules = *rules;
    Json body = {.object = json_parse(text.data, text.size, NULL, 0, &job->err), .err = &job->err};
    if (!body.object) return false;
    json_check_keys(body, text.data, text.size);
    check_fields(job, body);
    read_options(job, body);
    if (!failed(&job->err)) translate(body);
    if (!failed(&job->err)) add_requests(job, body);
    json_object_put(body.object);
    return !job_failed(job);
}

bool job_failed(Job *job) {
    for (size_t i = 0; i < job->requests.count; i++)
        if (request_failed(job->requests.at[i])) fail(&job->err, NULL, 0, "%s", job->requests.at[i]->err.message);
    return failed(&job->err);
}

void job_free(Job *job) {
    for (size_t i = 0; i < job->choices.count; i++) free(job->choices.at[i].offsets.held.at);
    for (size_t i = 0; i < job->requests.count; i++) request_free(job->requests.at[i]);
    free(job->id);
    free(job->choices.at);
    free(job->requests.at);
}
