#include "base/options_file.h"

#include "base/progress.h"
#include "base/utf8.h"

#include <stdio.h>

enum { SIZE_LIMIT = 16 << 20 };

json_object *options_file_load(const char *path, Error *err) {
    FILE *file = fopen(path, "re");
    if (!file) {
        fail_system(err, path, "open");
        return NULL;
    }
    SCOPED char *text = NEW(char, SIZE_LIMIT);
    size_t size = fread(text, 1, SIZE_LIMIT, file), mark = utf8_mark_size(text, size);
    if (ferror(file)) fail_system(err, path, "read");
    if (size == SIZE_LIMIT)
        fail(err, path, 0, "a JSON file given to a flag must be smaller than %s", size_label(SIZE_LIMIT).text);
    fclose(file);
    Json parsed = {
        .object = failed(err) ? NULL : json_parse(text + mark, size - mark, path, 1, err), .path = path, .err = err};
    if (parsed.object && json_check_keys(parsed, text + mark, size - mark)) return parsed.object;
    json_object_put(parsed.object);
    return NULL;
}

static bool lists(Json file, const char *key, const char *name) {
    json_object *list = json_get(file, key);
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        if (json_is_string(item) && !strcmp(json_object_get_string(item), name)) return true;
    }
    return false;
}

static bool is_overruled(const Command *command, const Option *option) {
    EACH_OPTION (other, command) {
        bool rivals = other->name && (option_named(command, other->instead_of) == option ||
                                      option_named(command, option->instead_of) == other);
        if ((other == option || rivals) && option_was_given(other)) return true;
    }
    return false;
}

/* A record has every option, but not all of them were asked for. */
static bool was_chosen(const Option *option, Json record, json_object *defaults) {
    json_object *fallback = json_object_object_get(defaults, option->name);
    if (fallback && !strcmp(json_one_line(fallback), json_one_line(json_get(record, option->name)))) return false;
    return !lists(record, RECORD_PLANNED_KEY, option->name) &&
           !(option->instead_of && json_has(record, option->instead_of));
}

/* A number keeps the digits that it was written with. */
static const char *text_of(const Option *option, json_object *value, Json file) {
    const char *text = value ? json_object_get_string(value) : "";
    bool is_plain = json_is_string(value) || json_object_is_type(value, json_type_int) ||
                    json_object_is_type(value, json_type_double);
    if (!is_plain && !(json_is_object(value) && !strcmp(option->value, "JSON")))
        json_fail(file, "\"%s\" takes %s, not %.60s", option->name, option->value, json_one_line(value));
    if (json_is_string(value) && strlen(text) < (size_t)json_object_get_string_len(value))
        json_fail(file, "\"%s\" holds a NUL", option->name);
    return text;
}

/* A list repeats an option that may be repeated, and is joined for one that takes commas. */
static void add_arguments(Strings *arguments, const Option *option, Json file) {
    json_object *value = json_get(file, option->name);
    if (option->flag) {
        if (json_flag(file, option->name, false)) PUSH(arguments, formatted("--%s", option->name));
        return;
    }
    if (!json_is_list(value) || !(option->strings || strchr(option->value, ','))) {
        PUSH(arguments, formatted("--%s=%s", option->name, text_of(option, value, file)));
        return;
    }
    Text joined = {0};
    for (size_t i = 0; i < json_length(value); i++) {
        const char *text = text_of(option, json_object_array_get_idx(value, i), file);
        if (option->strings) PUSH(arguments, formatted("--%s=%s", option->name, text));
        if (!option->strings) text_printf(&joined, "%s%s", i ? "," : "", text);
    }
    if (joined.at) PUSH(arguments, formatted("--%s=%s", option->name, joined.at));
    free(joined.at);
}

bool options_file_arguments(Strings *arguments, const Command *command, Json file) {
    bool is_record = json_has(file, RECORD_FORMAT_KEY);
    json_object *defaults = options_to_json(command);
    json_object_object_foreach (file.object, key, value) {
        const Option *option = option_named(command, key);
        if (!option && !is_record) option_fail_unknown(command, key, file);
        if (option && value && !is_overruled(command, option) && (!is_record || was_chosen(option, file, defaults)))
            add_arguments(arguments, option, file);
    }
    json_object_put(defaults);
    EACH_OPTION (option, command)
        if (option->name && lists(file, RECORD_WITHHELD_KEY, option->name) && !is_overruled(command, option))
            note("%s: that run also had --%s, whose value is not kept", file.path, option->name);
    return !failed(file.err);
}
