/* JSON over json-c, with typed getters whose errors name the file, the line and the key. */
#pragma once

#include "base/error.h"
#include "base/memory.h"

#include <json.h>

enum { JSON_DEPTH_LIMIT = 64 };
/* In memory a value takes about 100 bytes and an object 800, however short they are in a file. */
enum { JSON_VALUE_LIMIT = 1 << 23, JSON_OBJECT_LIMIT = 1 << 19 };
typedef struct {
    size_t values, objects;
} JsonCount;

/* An object and where it came from. `object` may be NULL: every key is then absent. */
typedef struct {
    json_object *object;
    const char *path;
    int64_t line; /* 0 when it is a whole file */
    Error *err;
} Json;

/* Parses one object within the limits; it starts on `line` of `path`. NULL on failure; release with json_object_put. */
json_object *json_parse(const char *text, size_t size, const char *path, int64_t line, Error *err);
/* The same for one of several texts that share the limits, such as those that a row's strings spell out. */
json_object *json_parse_part(const char *text, size_t size, JsonCount *count, Json place);
/* Refuses text that has parsed, if a key holds a NUL: json-c ends the key there, in silence. */
bool json_check_keys(Json place, const char *text, size_t size);
/* As json_parse, for a whole file, which is read as untrusted.h says. */
json_object *json_load(const char *path, Error *err);
/* A folder's file. It has no object if the file is absent or the folder NULL, or after a failure. */
Json json_open(const char *folder, const char *name, Error *err);
void json_close(Json file);

static inline bool is_json_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }
static inline bool json_is_list(json_object *value) { return json_object_is_type(value, json_type_array); }
static inline bool json_is_string(json_object *value) { return json_object_is_type(value, json_type_string); }
static inline bool json_is_object(json_object *value) { return json_object_is_type(value, json_type_object); }
/* 0 for anything but a list. */
static inline size_t json_length(json_object *value) {
    return json_is_list(value) ? json_object_array_length(value) : 0;
}
bool json_is_integer(json_object *value, int64_t min, int64_t max);

/* The key's value, of any type; NULL if it is absent or null. */
static inline json_object *json_get(Json json, const char *key) { return json_object_object_get(json.object, key); }
/* A getter gives the fallback for an absent or null key. It also does so for a wrong type or a value outside
 * [min, max], after recording the failure: test `failed(json.err)` once, when all are read. */
bool json_has(Json json, const char *key);
int64_t json_integer(Json json, const char *key, int64_t fallback, int64_t min, int64_t max);
double json_real(Json json, const char *key, double fallback, double min, double max);
bool json_flag(Json json, const char *key, bool fallback);
const char *json_string(Json json, const char *key, const char *fallback);
Json json_child(Json json, const char *key);
/* The value if it has this type, else NULL. */
json_object *json_typed(Json json, const char *key, json_type type);
/* Appends a list of whole numbers, or a lone one. */
bool json_integers(Json json, const char *key, int32_t min, int32_t max, Ids *out);

/* Records a failure at this object's place and returns false. */
#define json_fail(json, ...) fail((json).err, (json).path, (json).line, __VA_ARGS__)

/* A number that prints in the fewest digits that give the same float back; null if it is not finite. */
json_object *json_new_float(float value);
json_object *json_new_ids(const int32_t *ids, size_t count);
/* The text belongs to the object. */
const char *json_one_line(json_object *object);
const char *json_indented(json_object *object);
/* Replaces the text with the object as a file holds it. */
void json_print(Text *text, json_object *object);
/* Just past the string whose opening quote is at `at`, or else `end`. */
const char *json_after_string(const char *at, const char *end);

static inline void json_put_integer(json_object *object, const char *key, int64_t value) {
    json_object_object_add(object, key, json_object_new_int64(value));
}
static inline void json_put_flag(json_object *object, const char *key, bool value) {
    json_object_object_add(object, key, json_object_new_boolean(value));
}
static inline void json_put_float(json_object *object, const char *key, double value) {
    json_object_object_add(object, key, json_new_float((float)value));
}
static inline void json_put_string(json_object *object, const char *key, const char *value) {
    json_object_object_add(object, key, json_object_new_string(value));
}
/* The text may hold NUL, and may be NULL if it is empty. */
static inline void json_put_text(json_object *object, const char *key, const char *text, size_t size) {
    json_object_object_add(object, key, json_object_new_string_len(size ? text : "", (int)size));
}
/* For a message, which may quote a path that is not UTF-8 or cut a character in two: each bad byte becomes "?". */
void json_put_mended(json_object *object, const char *key, const char *message);
/* Gives the new, empty list. */
static inline json_object *json_put_list(json_object *object, const char *key) {
    json_object *list = json_object_new_array();
    json_object_object_add(object, key, list);
    return list;
}
