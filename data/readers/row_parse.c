/* From the text of one row to the object that an example is made of. */
#include "base/files.h"
#include "data/readers/formats.h"
#include "data/readers/table.h"

static void parse_json(Json *row, RawRow raw) {
    size_t size = without_trailing_blanks(raw.text, raw.size);
    if (!size || *raw.text != '{') format_refuse(row->err, raw.path, raw.line, "not a JSON object");
    if (failed(row->err)) return;
    row->object = json_parse(raw.text, size, raw.path, raw.line, row->err);
    if (row->object) json_check_keys(*row, raw.text, size);
    if (row->object) return;
    Error cause = {0};
    if (!format_check_utf8(raw.text, size, raw.path, raw.line, &cause)) *row->err = cause;
}

/* A result names its file by the id. */
static json_object *new_document(RawRow raw) {
    json_object *row = json_object_new_object();
    json_object_object_add(row, "text", json_object_new_string_len(raw.text, (int)raw.size));
    bool is_text = format_check_utf8(raw.path, strlen(raw.path), NULL, 0, &(Error){0});
    if (!raw.options.trains && is_text) json_put_string(row, "id", raw.path);
    return row;
}

/* OpenAI's batch form has the request in "body", and its id in "custom_id". */
static void unwrap_batch(Json row) {
    json_object *body = json_get(row, "body");
    if (!json_is_object(body) || !json_has(row, "custom_id")) return;
    const char *url = json_string(row, "url", "/v1/completions");
    if (!path_ends_with(url, "/completions"))
        json_fail(row, "a batch's \"url\" must be /v1/chat/completions or /v1/completions, not %.60s", url);
    json_object_object_add(row.object, "id", json_object_get(json_get(row, "custom_id")));
    json_object_get(body);
    static const char *const envelope[] = {"custom_id", "method", "url", "body"};
    for (size_t i = 0; i < COUNT(envelope); i++) json_object_object_del(row.object, envelope[i]);
    json_object_object_foreach (body, key, value) {
        json_object_object_add(row.object, key, json_object_get(value));
    }
    json_object_put(body);
}

bool row_parse(Json *row, RawRow raw, Error *err) {
    *row = (Json){.path = raw.path, .line = raw.line, .err = err};
    if (raw.table)
        row->object = table_parse(raw, err);
    else if (raw.is_document)
        row->object = new_document(raw);
    else
        parse_json(row, raw);
    if (!failed(err) && !raw.table) unwrap_batch(*row);
    if (failed(err) || !columns_apply(*row, raw.options)) {
        json_object_put(row->object);
        row->object = NULL;
        return false;
    }
    if (raw.table) table_read_values(raw.table, row->object);
    json_object_set_userdata(row->object, (void *)raw.table, NULL);
    return true;
}

bool row_is_record(Json row) { return json_object_get_userdata(row.object); }
