#include "base/json.h"

#include "base/untrusted.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <utf8proc.h>

enum { ESCAPE_SIZE = 6, HIGH_HALF = 0xd800, LOW_HALF = 0xdc00, HALF_COUNT = 0x400 };

/* The half of a UTF-16 pair that an escape here spells, or 0. */
static int32_t half_at(const char *at, const char *end) {
    if (end - at < ESCAPE_SIZE || at[0] != '\\' || at[1] != 'u' || (at[2] != 'd' && at[2] != 'D')) return 0;
    int32_t unit = (int32_t)strtol((char[]){at[2], at[3], at[4], at[5], 0}, NULL, 16);
    return unit >= HIGH_HALF ? unit : 0;
}

static const char *next_half(const char *at, const char *end) {
    while ((at = memchr(at, '\\', end - at)) && !half_at(at, end)) at += MIN(2, end - at);
    return at;
}

/* json-c 0.16 silently gives U+FFFD for half a pair, and also for a whole one such as U+2D800, which ends as a half
 * does. So pairs are written as UTF-8 first. `joined` stays empty if there are none. */
static bool join_pairs(Text *joined, const char *text, size_t size, Json place) {
    const char *done = text, *end = text + size;
    for (const char *at; (at = next_half(done, end)); done = at + 2 * ESCAPE_SIZE) {
        int32_t high = half_at(at, end), low = half_at(at + ESCAPE_SIZE, end);
        if (high >= LOW_HALF || low < LOW_HALF)
            return fail(place.err, place.path, place.line ? place.line + count_lines(text, at - text) : 0,
                        "the text is not UTF-8 (%.6s is half a character)", at);
        text_append(joined, done, at - done);
        uint8_t bytes[4];
        int32_t code = 0x10000 + (high - HIGH_HALF) * HALF_COUNT + low - LOW_HALF;
        text_append(joined, (const char *)bytes, utf8proc_encode_char(code, bytes));
    }
    if (joined->count) text_append(joined, done, end - done);
    return true;
}

const char *json_after_string(const char *at, const char *end) {
    for (const char *quote = at; (quote = memchr(quote + 1, '"', end - quote - 1));) {
        const char *backslashes = quote;
        while (backslashes[-1] == '\\') backslashes--;
        if ((quote - backslashes) % 2 == 0) return quote + 1;
    }
    return end;
}

/* json-c's strict mode refuses sound JSON in some versions (long numbers, any byte above 127), so it is not used. This
 * gives the size of the text before the first thing that only the lenient mode takes: a comment, a single quote,
 * Python's True or False, or a trailing comma. It also adds up what that part holds. */
static size_t scan(const char *text, size_t size, JsonCount *count) {
    const char *at = text, *end = text + size;
    for (char last = 0; at < end; at = *at == '"' ? json_after_string(at, end) : at + 1) {
        char c = *at;
        if (c == '/' || c == '\'' || c == 'T' || c == 'F' || (last == ',' && (c == ']' || c == '}'))) break;
        count->values += c == ',' || c == '[';
        count->objects += c == '{';
        if (!is_json_blank(c)) last = c;
    }
    return at - text;
}

static json_object *parse_object(const char *text, size_t size, JsonCount *count, Json place) {
    size_t sound = scan(text, size, count);
    if (sound >= INT_MAX || count->values > JSON_VALUE_LIMIT || count->objects > JSON_OBJECT_LIMIT) {
        json_fail(place, "JSON is limited to 2 GiB, %d values and %d objects", JSON_VALUE_LIMIT, JSON_OBJECT_LIMIT);
        return NULL;
    }
    json_tokener *tokener = json_tokener_new_ex(JSON_DEPTH_LIMIT);
    json_object *object = json_tokener_parse_ex(tokener, text, (int)sound);
    size_t end = json_tokener_get_parse_end(tokener);
    enum json_tokener_error status = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (status == json_tokener_success && end == size && json_is_object(object)) return object;

    json_object_put(object);
    if (status == json_tokener_continue && sound < size) status = json_tokener_error_parse_unexpected;
    const char *cause = status == json_tokener_continue  ? "it ends too early"
                        : status != json_tokener_success ? json_tokener_error_desc(status)
                        : end < size                     ? "there is more after the value"
                                                         : "expected an object, {...}";
    if (place.line) place.line += count_lines(text, MIN(end, size ? size - 1 : 0));
    json_fail(place, "broken JSON: %s", cause);
    return NULL;
}

json_object *json_parse_part(const char *text, size_t size, JsonCount *count, Json place) {
    Text joined = {0};
    bool ok = utf8_check(text, size, place.path, place.line, place.err) && join_pairs(&joined, text, size, place);
    if (joined.count) size = joined.count;
    json_object *object = ok ? parse_object(joined.count ? joined.at : text, size, count, place) : NULL;
    free(joined.at);
    return object;
}

json_object *json_parse(const char *text, size_t size, const char *path, int64_t line, Error *err) {
    return json_parse_part(text, size, &(JsonCount){0}, (Json){.path = path, .line = line, .err = err});
}

bool json_check_keys(Json place, const char *text, size_t size) {
    static const char nul[] = "\\u0000";
    const char *end = text + size;
    if (!memmem(text, size, nul, strlen(nul))) return true;
    for (const char *at = text; (at = memchr(at, '"', end - at));) {
        bool has_nul = false;
        for (const char *after = json_after_string(at, end); at < after; at += *at == '\\' ? 2 : 1)
            has_nul |= !strncmp(at, nul, MIN(strlen(nul), (size_t)(after - at)));
        while (at < end && is_json_blank(*at)) at++;
        if (has_nul && at < end && *at == ':') return json_fail(place, "a key cannot hold a NUL (\\u0000)");
    }
    return true;
}

json_object *json_load(const char *path, Error *err) {
    Text file = {0};
    json_object *object = untrusted_read(&file, path, err) ? json_parse(file.at, file.count, path, 1, err) : NULL;
    free(file.at);
    return object;
}

Json json_open(const char *folder, const char *name, Error *err) {
    char *path = path_join(folder ? folder : "", name);
    return (Json){
        .object = folder && file_exists_in(folder, name) ? json_load(path, err) : NULL, .path = path, .err = err};
}

void json_close(Json file) {
    json_object_put(file.object);
    free((char *)file.path);
}

bool json_is_integer(json_object *value, int64_t min, int64_t max) {
    int64_t number = json_object_get_int64(value);
    bool clamped = json_object_get_uint64(value) > INT64_MAX || number == INT64_MIN; /* by json-c */
    return json_object_is_type(value, json_type_int) && !clamped && number >= min && number <= max;
}

bool json_has(Json json, const char *key) { return json_get(json, key) != NULL; }

static void refuse(Json json, const char *key, json_object *value, const char *expected) {
    const char *text = json_one_line(value);
    int shown = (int)strnlen(text, 60);
    while (is_continuation(text[shown])) shown--; /* not half a character */
    json_fail(json, "\"%s\" must be %s, not %.*s", key, expected, shown, text);
}

/* pandas writes 2.0 for 2 in a column that has nulls. From 2^53 on, that has lost digits. */
static bool is_whole_real(json_object *value) {
    double number = json_object_is_type(value, json_type_double) ? json_object_get_double(value) : NAN;
    return fabs(number) < 0x1p53 && number == trunc(number);
}

json_object *json_typed(Json json, const char *key, json_type type) {
    static const char *const expected[] = {
        [json_type_boolean] = "true or false", [json_type_double] = "a number", [json_type_int] = "a whole number",
        [json_type_object] = "an object",      [json_type_array] = "a list",    [json_type_string] = "a string",
    };
    json_object *value = json_get(json, key);
    if (!value || json_object_is_type(value, type)) return value;
    if (type == json_type_double && json_object_is_type(value, json_type_int)) return value;
    if (type == json_type_int && is_whole_real(value)) return value;
    refuse(json, key, value, expected[type]);
    return NULL;
}

static bool is_integer_within(Json json, const char *key, json_object *value, int64_t min, int64_t max) {
    if (json_is_integer(value, min, max)) return true;
    if (is_whole_real(value) && json_object_get_int64(value) >= min && json_object_get_int64(value) <= max) return true;
    char expected[96];
    snprintf(expected, sizeof expected, "a whole number from %" PRId64 " to %" PRId64, min, max);
    refuse(json, key, value, expected);
    return false;
}

int64_t json_integer(Json json, const char *key, int64_t fallback, int64_t min, int64_t max) {
    json_object *value = json_get(json, key);
    return value && is_integer_within(json, key, value, min, max) ? json_object_get_int64(value) : fallback;
}

double json_real(Json json, const char *key, double fallback, double min, double max) {
    json_object *value = json_typed(json, key, json_type_double);
    if (!value) return fallback;
    double number = json_object_get_double(value);
    bool clamped = json_object_is_type(value, json_type_int) && (number >= 0x1p64 || number <= -0x1p63);
    if (clamped) json_fail(json, "\"%s\" is past 64 bits, so it needs a decimal point or an exponent", key);
    if (!clamped && number >= min && number <= max) return number;
    char expected[96];
    snprintf(expected, sizeof expected, "a number from %g to %g", min, max);
    refuse(json, key, value, expected);
    return fallback;
}

bool json_flag(Json json, const char *key, bool fallback) {
    json_object *value = json_typed(json, key, json_type_boolean);
    return value ? json_object_get_boolean(value) : fallback;
}

const char *json_string(Json json, const char *key, const char *fallback) {
    json_object *value = json_typed(json, key, json_type_string);
    return value ? json_object_get_string(value) : fallback;
}

Json json_child(Json json, const char *key) {
    json.object = json_typed(json, key, json_type_object);
    return json;
}

bool json_integers(Json json, const char *key, int32_t min, int32_t max, Ids *out) {
    json_object *value = json_get(json, key);
    bool is_list = json_is_list(value);
    size_t count = is_list ? json_object_array_length(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (!is_integer_within(json, key, item, min, max)) return false;
        PUSH(out, json_object_get_int(item));
    }
    return true;
}

json_object *json_new_float(float value) {
    if (!isfinite(value)) return NULL;
    char digits[32];
    for (int precision = 6; precision <= 9; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtof(digits, NULL) == value) break;
    }
    return json_object_new_double_s(value, digits);
}

json_object *json_new_ids(const int32_t *ids, size_t count) {
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < count; i++) json_object_array_add(list, json_object_new_int(ids[i]));
    return list;
}

const char *json_one_line(json_object *object) {
    return json_object_to_json_string_ext(object, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

const char *json_indented(json_object *object) {
    int flags = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    return json_object_to_json_string_ext(object, flags);
}

void json_print(Text *text, json_object *object) {
    text->count = 0;
    text_printf(text, "%s\n", json_indented(object));
}

void json_put_mended(json_object *object, const char *key, const char *message) {
    SCOPED char *copy = formatted("%s", message);
    for (uint8_t *at = (uint8_t *)copy; *at;) {
        utf8proc_ssize_t size = utf8proc_iterate(at, -1, &(int32_t){0});
        if (size < 1) *at = '?';
        at += MAX(size, 1);
    }
    json_put_string(object, key, copy);
}
