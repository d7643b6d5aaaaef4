#include "model/inference/sampling.h"

#include "base/options.h"
#include "base/progress.h"

static const Sampling transformers_defaults = {
    .temperature = 1, .top_k = 50, .top_p = 1, .repetition_penalty = 1, .max_new_tokens = INT32_MAX};

/* OpenAI's limits. */
enum { MAX_ADDED_PENALTY = 2, MAX_BIAS = 100 };

void biases_add(Biases *biases, int32_t token, float value) {
    PUSH(&biases->tokens, token);
    PUSH(&biases->values, value);
}

void biases_free(Biases *biases) {
    free(biases->tokens.at);
    free(biases->values.at);
}

static void read_values(Sampling *s, Json json) {
    s->temperature = json_real(json, "temperature", s->temperature, 0, MAX_TEMPERATURE);
    s->top_k = json_integer(json, "top_k", s->top_k, -1, INT32_MAX);
    s->top_k = MAX(s->top_k, 0); /* files written for servers say -1 for all */
    s->top_p = json_real(json, "top_p", s->top_p, 0, 1);
    s->min_p = json_real(json, "min_p", s->min_p, 0, 1);
    s->repetition_penalty =
        json_real(json, "repetition_penalty", s->repetition_penalty, 1.0 / MAX_PENALTY, MAX_PENALTY);
}

/* OpenAI's form has two other names for it. */
static void read_token_limit(Sampling *s, Json json) {
    static const char *const keys[] = {"max_new_tokens", "max_tokens", "max_completion_tokens"};
    const char *taken = NULL;
    for (size_t i = 0; i < COUNT(keys); i++) {
        int64_t limit = json_integer(json, keys[i], s->max_new_tokens, 0, INT32_MAX);
        if (taken && limit != s->max_new_tokens) json_fail(json, "\"%s\" and \"%s\" differ; give one", taken, keys[i]);
        if (json_has(json, keys[i])) taken = keys[i];
        s->max_new_tokens = limit;
    }
}

/* The file only suggests how to sample, so what we lack is named and passed over, unless it has its neutral value. */
static void note_unused_keys(Json json) {
    static const struct {
        const char *key;
        double neutral;
    } unused[] = {{"num_beams", 1},
                  {"typical_p", 1},
                  {"no_repeat_ngram_size", 0},
                  {"min_length", 0},
                  {"min_new_tokens", 0},
                  {"epsilon_cutoff", 0},
                  {"eta_cutoff", 0},
                  {"penalty_alpha", 0},
                  {"bad_words_ids", NAN},
                  {"suppress_tokens", NAN},
                  {"begin_suppress_tokens", NAN},
                  {"sequence_bias", NAN},
                  {"stop_strings", NAN}};
    for (size_t i = 0; i < COUNT(unused); i++)
        if (json_has(json, unused[i].key) && json_object_get_double(json_get(json, unused[i].key)) != unused[i].neutral)
            note("%s: \"%s\" is not applied", json.path, unused[i].key);
}

static void take_flags(Sampling *s, const Sampling *flags) {
    s->draws |= !isnan(flags->temperature) || !isnan(flags->top_p) || !isnan(flags->min_p) || flags->top_k != UNSET;
    if (!isnan(flags->temperature)) s->temperature = flags->temperature;
    if (flags->top_k != UNSET) s->top_k = flags->top_k;
    if (!isnan(flags->top_p)) s->top_p = flags->top_p;
    if (!isnan(flags->min_p)) s->min_p = flags->min_p;
    if (!isnan(flags->repetition_penalty)) s->repetition_penalty = flags->repetition_penalty;
    if (flags->max_new_tokens != UNSET) s->max_new_tokens = flags->max_new_tokens;
    s->stops = flags->stops;
}

static void read_eos(Ids *eos, const Config *config, Json file) {
    json_integers(file, "eos_token_id", 0, INT32_MAX, eos);
    if (!eos->count) APPEND(eos, config->eos.at, config->eos.count);
}

bool sampling_read_eos(Ids *eos, const Config *config, const char *folder, Error *err) {
    Json file = json_open(folder, GENERATION_CONFIG_NAME, err);
    read_eos(eos, config, file);
    json_close(file);
    return !failed(err);
}

bool sampling_defaults(Sampling *s, Ids *eos, const Sampling *flags, const Config *config, const char *folder,
                       Error *err) {
    Json file = json_open(folder, GENERATION_CONFIG_NAME, err);
    *s = transformers_defaults;
    s->draws = json_flag(file, "do_sample", false);
    read_values(s, file);
    read_token_limit(s, file);
    note_unused_keys(file);
    if (json_integer(file, "max_length", INT32_MAX, 0, INT64_MAX) < config->context && s->max_new_tokens == INT32_MAX &&
        flags->max_new_tokens == UNSET)
        note("%s: \"max_length\" is not applied; use --max-new-tokens", file.path);
    read_eos(eos, config, file);
    take_flags(s, flags);
    json_close(file);
    return !failed(err);
}

static void read_stops(Strings *stops, Json row) {
    json_object *value = json_get(row, "stop");
    bool is_list = json_is_list(value);
    for (size_t i = 0; i < (is_list ? json_object_array_length(value) : 1); i++) {
        json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        size_t size = json_object_get_string_len(item);
        if (size && size == strlen(json_object_get_string(item)))
            PUSH(stops, json_object_get_string(item));
        else
            json_fail(row, "\"stop\" must be a string or a list of strings, none of them empty or holding NUL");
    }
}

bool sampling_for_row(Sampling *s, const Sampling *defaults, Json row, uint64_t seed, int64_t index) {
    *s = *defaults;
    s->draws |=
        json_has(row, "temperature") || json_has(row, "top_k") || json_has(row, "top_p") || json_has(row, "min_p");
    s->draws = json_flag(row, "do_sample", s->draws);
    read_values(s, row);
    read_token_limit(s, row);
    s->presence_penalty = json_real(row, "presence_penalty", 0, -MAX_ADDED_PENALTY, MAX_ADDED_PENALTY);
    s->frequency_penalty = json_real(row, "frequency_penalty", 0, -MAX_ADDED_PENALTY, MAX_ADDED_PENALTY);
    json_object *own_seed = json_typed(row, "seed", json_type_int);
    if (json_object_get_int64(own_seed) < 0) json_fail(row, "\"seed\" must not be negative");
    if (own_seed) seed = json_object_get_uint64(own_seed); /* all 64 bits */
    s->key = random_key(random_key(seed, RANDOM_SAMPLING), own_seed ? 0 : index);
    s->stops = (Strings){0};
    if (json_has(row, "stop")) read_stops(&s->stops, row);
    if (!json_has(row, "stop")) APPEND(&s->stops, defaults->stops.at, defaults->stops.count);
    return !failed(row.err);
}

bool sampling_read_bias(Sampling *s, Json row, int32_t vocab) {
    Json biases = json_child(row, "logit_bias");
    if (!biases.object) return !failed(row.err);
    json_object_object_foreach (biases.object, key, value) {
        char *end;
        int64_t token = strtoll(key, &end, 10);
        double bias = json_object_get_double(value);
        bool is_number = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
        bool is_plain = *key >= '0' && *key <= '9' && (*key != '0' || !key[1]); /* so that no id comes twice */
        if (!is_plain || *end || token >= vocab || !is_number || !(fabs(bias) <= MAX_BIAS))
            return json_fail(row, "\"logit_bias\" takes token ids below %d, each with a number from -%d to %d", vocab,
                             MAX_BIAS, MAX_BIAS);
        biases_add(&s->logit_bias, (int32_t)token, (float)bias);
    }
    return true;
}

void sampling_free(Sampling *s) {
    free(s->stops.at);
    biases_free(&s->logit_bias);
}

Sampling sampling_for_sample(const Sampling *s, int32_t sample) {
    Sampling own = *s;
    if (sample) own.key = random_key(s->key, (uint64_t)sample << 32); /* past the number of any token */
    return own;
}

SampleRule sampling_rule(const Sampling *s, int32_t number) {
    /* Below this a draw is the greedy pick, and dividing by the temperature could overflow. */
    bool draws = s->draws && s->temperature >= 1e-6;
    return (SampleRule){.repetition_penalty = (float)s->repetition_penalty,
                        .temperature = draws ? (float)s->temperature : 0,
                        .top_k = (int32_t)s->top_k,
                        .top_p = (float)s->top_p,
                        .min_p = (float)s->min_p,
                        .key = (uint32_t)random_key(s->key, number)};
}
