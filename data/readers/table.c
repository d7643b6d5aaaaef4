#include "data/readers/table.h"

#include "base/utf8.h"
#include "data/readers/formats.h"
#include "data/readers/header.h"

#include <ctype.h>
#include <strings.h>

static const char *const value_keys[] = {"messages",
                                         "conversations",
                                         "history",
                                         "chat_template_kwargs",
                                         "continue_final_message",
                                         "images",
                                         "input_ids",
                                         "attention_mask",
                                         "position_ids",
                                         "token_type_ids",
                                         "labels",
                                         "seq_lengths",
                                         "loss_mask",
                                         "completion_mask",
                                         "assistant_masks",
                                         "choices",
                                         "stop",
                                         "max_new_tokens",
                                         "max_tokens",
                                         "max_completion_tokens",
                                         "seed",
                                         "temperature",
                                         "top_k",
                                         "top_p",
                                         "min_p",
                                         "do_sample",
                                         "n",
                                         "logit_bias",
                                         "repetition_penalty",
                                         "presence_penalty",
                                         "frequency_penalty",
                                         "response_format"};

struct Table {
    const char *path;
    RowOptions options;
    Records records;
    HeaderSearch search;
    Header header;
    Strings keys;       /* the header's */
    Strings value_keys; /* those that rows will have */
    bool has_header, has_rows;
    bool ends_empty; /* some row has left the last column empty */
    bool numbered;   /* each row starts with its number, for which the header has no cell */
    bool retrying;   /* the record made no sense in the header's dialect, and is being read in another */
    bool taken;
};

Table *table_open(const char *path, RowOptions options, Error *err) {
    if (!records_check_support(path, err)) return NULL;
    Table *table = NEW(Table, 1);
    *table = (Table){.path = path, .options = options};
    table_feed(table, bytes_of(""), false);
    return table;
}

void table_close(Table *table) {
    if (!table) return;
    records_free(&table->records);
    header_free(&table->search.nearest);
    header_free(&table->header);
    free(table->keys.at);
    free(table->value_keys.at);
    free(table);
}

void table_feed(Table *table, Bytes bytes, bool ended) { records_feed(&table->records, bytes, ended); }
int64_t table_title_lines(const Table *table) { return table->header.title_lines; }

bool table_is_evident(const Table *table) {
    const Header *header = &table->header;
    return header->width > 1 && (header->dialect.separator == '\t' || !header->title_lines);
}

/* ---- Records ---- */

static bool read_header(Table *table, Error *err) {
    if (!header_find(&table->header, &table->search, &table->records, table->options, table->path, err)) return false;
    json_object_object_foreach (table->header.keys, key, count) {
        (void)count;
        PUSH(&table->keys, key);
    }
    for (size_t i = 0; i < COUNT(value_keys); i++)
        if (json_object_object_get(table->header.keys, value_keys[i]) ||
            columns_source_of(table->options.columns, value_keys[i]))
            PUSH(&table->value_keys, value_keys[i]);
    table->has_header = true;
    return true;
}

static bool refuse(const Table *table, const char *cause, Error *err) {
    return fail(err, table->path, table->records.lines + 1, "%s", cause);
}

static void set_retrying(Table *table, bool retrying) {
    Dialect dialect = table->header.dialect;
    dialect.escapes = retrying && table->header.quoted;
    if (retrying && !table->header.quoted) dialect.quote = NO_CHARACTER;
    table->retrying = retrying;
    records_restart(&table->records, dialect);
}

/* Whether a record spans several lines, each of which would be a whole record but for the quotes. */
static bool swallows_records(const Table *table) {
    Bytes text = records_scanned(&table->records);
    size_t lines = 0, cells = 1;
    for (size_t i = 0; i < text.size; i++) {
        cells += text.data[i] == table->header.dialect.separator;
        if (text.data[i] != '\n') continue;
        if (cells != table->records.count) return false;
        lines++;
        cells = 1;
    }
    return lines > 1;
}

/* As in "5\", long", where the escaped quote seems to end the cell, and the last one is left over. */
static bool ends_cell_early(const Records *records) {
    return records->stray_quote && memmem(records_scanned(records).data, records_scanned(records).size, "\\\"", 2);
}

/* Programs often write TSV with no quoting, so there a line that makes no sense with quotes is read without.
 * R's write.table quotes all text, the header's too, and writes a quote within it as \". */
static bool scan_record(Table *table, Error *err) {
    RecordStatus status = records_scan(&table->records);
    bool too_long = records_scanned(&table->records).size > ROW_SIZE_LIMIT;
    bool may_be_unquoted = table->header.dialect.separator == '\t' && !table->header.quoted && !table->retrying;
    bool may_be_escaped = table->header.quoted && !table->retrying;
    if (may_be_escaped && status == RECORD_WHOLE && ends_cell_early(&table->records)) status = RECORD_BROKEN;
    if ((may_be_unquoted || may_be_escaped) && (status == RECORD_BROKEN || too_long)) {
        set_retrying(table, true);
        return scan_record(table, err);
    }
    if (too_long)
        return fail(err, table->path, table->records.lines + 1, "a row is limited to %d MiB; is a quote left open?",
                    ROW_SIZE_LIMIT >> 20);
    if (status == RECORD_BROKEN)
        return refuse(table, "a cell that starts with a quote must end with one, and double each within it", err);
    if (status == RECORD_WHOLE && may_be_unquoted && swallows_records(table))
        return refuse(table,
                      "a quote here may be plain text, or may join the next lines into one cell; put such a cell in "
                      "quotes and double its own, or save the table with commas",
                      err);
    return status == RECORD_WHOLE;
}

/* Files that were joined with cat each bring a header, and perhaps a byte-order mark. */
static bool repeats_header(const Table *table) {
    Cursor cells = {{table->records.cells.at, table->records.cells.count}};
    Cursor names = {{table->header.cells.at, table->header.cells.count}};
    for (size_t column = 0; column < table->header.width; column++) {
        Bytes cell = take_cell(&cells);
        size_t mark = utf8_mark_size(cell.data, cell.size),
               quotes = mark && cell.size > mark + 1 && cell.data[mark] == '"';
        if (!names_match((Bytes){cell.data + mark + quotes, cell.size - mark - 2 * quotes}, take_cell(&names)))
            return false;
    }
    return table->header.width > 1 || !bytes_compare(cells.bytes, names.bytes);
}

/* Windows' copy ends the files that it joins with a Ctrl-Z. */
static bool is_empty(const Records *records) {
    return !count_filled(records->cells) || bytes_spell(records_scanned(records), "\x1a\n");
}

static void pass_record(Table *table) {
    records_pass(&table->records);
    if (table->retrying) set_retrying(table, false);
    table->taken = false;
}

/* R's write.table numbers the rows so. Without quotes, "1,000 pounds" would look the same. */
static bool starts_with_row_number(const Table *table) {
    const Records *records = &table->records;
    Cursor cells = {{records->cells.at, records->cells.count}};
    Bytes first = take_cell(&cells), last = first;
    while (has_cell(&cells)) last = take_cell(&cells);
    for (size_t i = 0; i < first.size; i++)
        if (!isdigit((uint8_t)first.data[i])) return false;
    return first.size && records->count == table->header.count + 1 && !is_blank_cell(last) &&
           (table->header.dialect.separator != ',' || *records_scanned(records).data == '"');
}

bool table_advance(Table *table, Error *err) {
    if (!table->has_header && !read_header(table, err)) return false;
    if (table->taken) pass_record(table);
    for (; scan_record(table, err); pass_record(table))
        if (!is_empty(&table->records) && !repeats_header(table)) return true;
    return false;
}

/* Any writer that follows the standard would have put such a cell in quotes. */
static bool escapes_its_quotes(const Records *records) {
    size_t quotes = 0, escaped = 0;
    Bytes text = records_scanned(records);
    for (size_t i = 0; records->stray_quote && i < text.size; i++) {
        quotes += text.data[i] == '"';
        escaped += text.data[i] == '"' && i && text.data[i - 1] == '\\';
    }
    return quotes && escaped == quotes;
}

/* A separator too many pushes an empty last cell out of the row, where it looks like one that merely ends the line. */
static bool may_be_shifted(Table *table) {
    Cursor cells = {{table->records.cells.at, table->records.cells.count}};
    if (table->numbered || (table->ends_empty && table->records.count <= table->header.count)) return false;
    Bytes last = {0};
    for (size_t i = 0; i < table->header.width; i++) last = take_cell(&cells);
    table->ends_empty |= table->records.count == table->header.count && is_blank_cell(last);
    return table->ends_empty && table->records.count > table->header.count && !is_blank_cell(last);
}

static const char *doubt_about(Table *table) {
    if (may_be_shifted(table))
        return "the row has more cells than the header, and rows above it end with an empty one; a cell with the "
               "separator in it needs quotes";
    if (escapes_its_quotes(&table->records))
        return "a backslash before a quote may be text or an escape; put the cell in quotes and double its own, or "
               "save the table with no escape character";
    return NULL;
}

RawRow table_take(Table *table) {
    const Records *records = &table->records;
    if (!table->has_rows) table->numbered = starts_with_row_number(table);
    table->taken = table->has_rows = true;
    return (RawRow){.text = records->cells.at,
                    .size = records->cells.count,
                    .path = table->path,
                    .line = records->lines + 1,
                    .table = table,
                    .doubt = doubt_about(table)};
}

/* ---- Rows ---- */

static bool take_row_number(Cursor *cells, RawRow raw, Error *err) {
    size_t count = 0, wanted = raw.table->header.count + 1;
    for (Cursor all = *cells; has_cell(&all); take_cell(&all)) count++;
    take_cell(cells);
    return count == wanted ||
           fail(err, raw.path, raw.line,
                "the row has %zu cells, but the first has %zu, which is a row number more than the header; a cell "
                "with the separator in it needs quotes",
                count, wanted);
}

/* A spreadsheet gives each line as many cells as the widest has, so there a cell past the last name is a side note. */
static bool add_cells(json_object *row, RawRow raw, Error *err) {
    const Header *header = &raw.table->header;
    Cursor cells = {{raw.text, raw.size}};
    size_t count = 0, filled = 0;
    if (raw.table->numbered && !take_row_number(&cells, raw, err)) return false;
    for (; has_cell(&cells) || count < header->needed || count < header->width; count++) {
        if (!has_cell(&cells) && count < header->needed)
            return fail(err, raw.path, raw.line,
                        "the row has %zu of the header's %zu cells; a cell with a line break in it needs quotes", count,
                        header->width);
        Bytes cell = take_cell(&cells);
        if (!format_check_utf8(cell.data, cell.size, raw.path, raw.line, err)) return false;
        bool blank = is_blank_cell(cell);
        if (!blank) filled = count + 1;
        if (count >= header->width && (blank || count >= header->count)) continue;
        json_object *value = blank ? NULL : json_object_new_string_len(cell.data, (int)cell.size);
        if (count < header->width) {
            json_object_object_add_ex(row, raw.table->keys.at[count], value, JSON_C_OBJECT_ADD_KEY_IS_NEW);
        } else {
            SCOPED char *key = formatted(UNNAMED_COLUMN, count + 1);
            json_object_object_add(row, key, value);
        }
    }
    return filled <= header->width || count == header->count ||
           fail(err, raw.path, raw.line,
                "the row has %zu cells, but the header names %zu; a cell with the separator in it needs quotes", filled,
                header->width);
}

json_object *table_parse(RawRow raw, Error *err) {
    json_object *row = json_object_new_object();
    if (add_cells(row, raw, err) && (!raw.doubt || fail(err, raw.path, raw.line, "%s", raw.doubt))) return row;
    json_object_put(row);
    return NULL;
}

/* Spreadsheets write TRUE and FALSE. A cell that is not JSON stays text, for its reader to judge. */
void table_read_values(const Table *table, json_object *row) {
    JsonCount count = {0};
    for (size_t i = 0; i < table->value_keys.count; i++) {
        const char *key = table->value_keys.at[i], *cell = json_object_get_string(json_object_object_get(row, key));
        if (!cell || (!strcmp(key, "stop") && *cell != '[')) continue;
        SCOPED char *text = formatted("{\"value\": %s}", !strcasecmp(cell, "true")    ? "true"
                                                         : !strcasecmp(cell, "false") ? "false"
                                                                                      : cell);
        Error ignored = {0};
        json_object *holder = json_parse_part(text, strlen(text), &count, (Json){.err = &ignored});
        if (holder) json_object_object_add(row, key, json_object_get(json_object_object_get(holder, "value")));
        json_object_put(holder);
    }
}
