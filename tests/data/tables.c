/* Tables, columns, encodings, zstd and folders, as rows. */
#include "data/readers/rows.h"
#include "tests/data/reading.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <zstd.h>

/* Each row as "line:row", with ' for ", or else the error. Columns have | between them. */
static Text show(const char *path, const char *columns, const char *encoding) {
    RowOptions options = {.encoding = encoding};
    SCOPED char *copy = columns ? formatted("%s", columns) : NULL;
    for (char *rest = copy; rest;) PUSH(&options.columns, strsep(&rest, "|"));
    Error err = {0};
    Text text = {0};
    RowReader *reader = columns_check(options.columns, &err) ? rows_open_with(path, options, &err) : NULL;
    for (Json row; reader && rows_next(reader, &row, &err) == ROW_READ; json_object_put(row.object))
        text_printf(&text, "%s%" PRId64 ":%s", text.count ? " " : "", row.line, json_one_line(row.object));
    for (size_t i = 0; i < text.count; i++)
        if (text.at[i] == '"') text.at[i] = '\'';
    if (failed(&err)) text_printf(&text, "%s%s", text.count ? " " : "", err.message);
    rows_close(reader);
    free(options.columns.at);
    return text;
}

typedef struct {
    const char *name, *content, *columns, *want;
} Case;

static void expect_cases(const char *path, const Case *cases, size_t count) {
    for (const Case *c = cases; c < cases + count; c++) {
        write_text(path, c->content);
        expect_text(show(path, c->columns, NULL), c->want, c->name);
    }
}

#define ROW(line, prompt, completion) #line ":{'prompt':'" prompt "','completion':'" completion "'}"
#define HEAD "prompt,completion\n"
#define TABS "prompt\tcompletion\n"
#define QUOTED_TABS "\"prompt\"\t\"completion\"\n"
#define MARK "\xef\xbb\xbf"

static const Case tables[] = {
    {"commas", HEAD "a,b\nc,d", NULL, ROW(2, "a", "b") " " ROW(3, "c", "d")},
    {"semicolons", "prompt;completion\na,1;b\n", NULL, ROW(2, "a,1", "b")},
    {"tabs", TABS "a,;\tb\n", NULL, ROW(2, "a,;", "b")},
    {"a mark, CRLF and a quoted line break", MARK "\"prompt\",completion\r\n\"a\r\nb\",c\r\nd,e\r\n", NULL,
     ROW(2, "a\\nb", "c") " " ROW(4, "d", "e")},
    {"CR alone", "prompt,completion\ra,b\r", NULL, ROW(2, "a", "b")},
    {"a title, Excel's hint and empty rows", "sep=,\n[Tickets], \"May\n,\n" HEAD "\n,,\n  \na,b\n,\n", NULL,
     ROW(8, "a", "b")},
    {"names in another case, with spaces", "Prompt ,COMPLETION,\"Ticket\nID\",,\na,b,7,,\n", NULL,
     "3:{'prompt':'a','completion':'b','ticket_id':'7'}"},
    {"spaces are part of a cell", HEAD "a: , b\n", NULL, ROW(2, "a: ", " b")},
    {"unless the header has them too", "prompt, completion\na, \"b, c\"\n", NULL, ROW(2, "a", "b, c")},
    {"quotes within cells", HEAD "5\" nail,\"a \"\"b\"\"\"\n", NULL, ROW(2, "5\\' nail", "a \\'b\\'")},
    {"one column may hold any separator", "text\na, b; c\n\"d,\ne\"\n", NULL,
     "2:{'text':'a, b; c'} 3:{'text':'d,\\ne'}"},
    {"a column with no name, and a name twice", ",text,n b,N B\n0,a,b,c\n", NULL,
     "2:{'column_1':'0','text':'a','n_b':'b','n_b_4':'c'}"},
    {"empty and missing cells", "prompt,completion,note\na,\n", NULL, "2:{'prompt':'a','completion':null,'note':null}"},
    {"files that were joined", HEAD "a,b\n" MARK HEAD "c,d\n", NULL, ROW(2, "a", "b") " " ROW(4, "c", "d")},
    {"and by Windows' copy", "text\r\na\r\ntext\r\nb\r\n\x1a", NULL, "2:{'text':'a'} 4:{'text':'b'}"},
    {"TSV with no quoting", TABS "\"a\" b\tc\n\"d\te\nf\tg\n", NULL,
     ROW(2, "\\'a\\' b", "c") " " ROW(3, "\\'d", "e") " " ROW(4, "f", "g")},
    {"R's escaped quotes", QUOTED_TABS "\"\\\"a\\\"\n\\b\\\"\"\t1\n\"c\\\"\t\"d\"\n", NULL,
     ROW(2, "\\'a\\'\\n\\\\b\\'", "1") " " ROW(4, "c\\\\", "d")},
    {"and with commas", "\"prompt\",\"completion\"\n\"5\\\" nail\",\"b\"\n", NULL, ROW(2, "5\\' nail", "b")},
    {"and before a comma", "\"prompt\",\"completion\"\n\"5\\\", long\",\"b\"\n", NULL, ROW(2, "5\\', long", "b")},
    {"TSV whose header is quoted is never read without quoting", QUOTED_TABS "\"a \"b\"\"\t\"c\"\n", NULL,
     "t.csv:2: a cell that starts with a quote must end with one, and double each within it"},
    {"R's row numbers", "\"prompt\",\"completion\"\n\"7\",\"a\",\"b\"\n\"9\",\"c\",\"d\"\n", NULL,
     ROW(2, "a", "b") " " ROW(3, "c", "d")},
    {"which every row must then have", TABS "1\ta\tb\nc\td\n", NULL,
     ROW(2, "a", "b") " t.csv:3: the row has 2 cells, but the first has 3, which is a row number more than the header; "
                      "a cell with the separator in it needs quotes"},
    {"a separator at the end makes no row number", TABS "1\ta\t\n", NULL, ROW(2, "1", "a")},
    {"nor does a comma in a number", HEAD "1,000 pounds,b\n", NULL,
     "t.csv:2: the row has 3 cells, but the header names 2; a cell with the separator in it needs quotes"},
    {"cells that hold values", "prompt,seed,do_sample,choices,stop\n4,5,FALSE,\"[\"\"a\"\"]\",6\n", NULL,
     "2:{'prompt':'4','seed':5,'do_sample':false,'choices':['a'],'stop':'6'}"},
    {"the header is the line with the columns asked for", "text\n\xc3\x89tat civil;B\na;b\n",
     "prompt=\xc3\xa9tat-civil", "3:{'\xc3\xa9tat_civil':'a','b':'b','prompt':'a'}"},
    {"nothing but empty lines", "\n,,\n", NULL, ""},
    {"a side note, in a sheet that is as wide", "prompt,completion,,\na,b,,c\n", NULL,
     "2:{'prompt':'a','completion':'b','column_4':'c'}"},
    {"a cell too many", "prompt,completion,\na,b,c,\n", NULL,
     "t.csv:2: the row has 3 cells, but the header names 2; a cell with the separator in it needs quotes"},
    {"separators that end lines", HEAD "a,b\nc,d,\n", NULL, ROW(2, "a", "b") " " ROW(3, "c", "d")},
    {"one that may have pushed an empty cell out", "prompt,completion,note\na,b,\nc, d,e,\n", NULL,
     "2:{'prompt':'a','completion':'b','note':null} t.csv:3: the row has more cells than the header, and rows above it "
     "end with an empty one; a cell with the separator in it needs quotes"},
    {"pandas' escapechar", "prompt;completion\nsay \\\"a\\\";b\n", NULL,
     "t.csv:2: a backslash before a quote may be text or an escape; put the cell in quotes and double its own, or save "
     "the table with no escape character"},
    {"JSON's escapes, in TSV with no quoting", TABS "[\"\\\"\"]\tb\n", NULL, ROW(2, "[\\'\\\\\\'\\']", "b")},
    {"a cell too few", HEAD "a\nb,c\n", NULL,
     "t.csv:2: the row has 1 of the header's 2 cells; a cell with a line break in it needs quotes"},
    {"a quote left open", HEAD "a,b\n\"c,d\ne,f\n", NULL,
     ROW(2, "a", "b") " t.csv:3: a cell that starts with a quote must end with one, and double each within it"},
    {"TSV that can be read in two ways", TABS "\"a\tb\nc\"\td\n", NULL,
     "t.csv:2: a quote here may be plain text, or may join the next lines into one cell; put such a cell in quotes and "
     "double its own, or save the table with commas"},
    {"no known column", "Report\nid;Question;Answer\n1;a;b\n", NULL,
     "t.csv:2: the table has no column \"prompt\" or \"text\"; add a header or, if this line is one, with "
     "\"id\", \"question\", \"answer\", give --column prompt=question --column completion=answer"},
    {"bars", "prompt|completion\na, b|c\n", NULL,
     "t.csv: the columns have \"|\" between them; save the table with commas, semicolons or tabs"},
    {"spaces", "\"a\" \"b\"\n\"1\" \"c\" \"d\"\n", "prompt=a|completion=b",
     "t.csv: the columns have \" \" between them; save the table with commas, semicolons or tabs"},
    {"a title with a bar", "May|text\n" HEAD "a,b\n", NULL, ROW(3, "a", "b")},
    {"a needed name twice", "text,Text\na,b\n", NULL, "t.csv:1: 2 columns are named \"text\"; rename all but one"},
    {"a header that was sorted in among the rows", "a,b\nc,d\ne,f\n" HEAD "x,y\n", NULL,
     "t.csv:4: this line has the columns' names, but rows stand above it; move it to the top, or put an empty line "
     "between it and a title"},
    {"Latin-1", HEAD "caf\xe9,b\n", NULL, "t.csv:2: the text is not UTF-8 (byte 0xe9)" RECODE},
};

static const Case objects[] = {
    {"a pattern", "{\"a\":\"{b}\",\"B\":1.50,\"c\":[true]}", "p={{{a}}}\\n{b}\\\\n{c}",
     "1:{'a':'{b}','B':1.50,'c':[true],'p':'{{b}}\\n1.50\\\\n[true]'}"},
    {"fields change places, and the later flag counts", "{\"a\":1,\"b\":2}", "a=x|a=b|b=a", "1:{'a':2,'b':1}"},
    {"a pattern of nulls is null", "{\"a\":null}", "p=Q: {a}", "1:{'a':null,'p':null}"},
    {"a key that is missing", "{\"a\":1}", "p={a}{b}", "r:1: --column names \"b\", but the row has \"a\""},
    {"NaN is no text", "{\"a\":NaN}", "p={a}", "r:1: \"a\" is a number that has no exact text; write it as a string"},
    {"a field and a name that have changed places", "{}", "Text=prompt",
     "--column takes FIELD=NAME, with our field first, as in prompt=Question; not \"Text=prompt\""},
    {"a lone brace", "{}", "p={a", "--column \"p={a\": write a column as {name}, and a brace as {{ or }}"},
    {"OpenAI's batch form",
     "{\"custom_id\":\"r1\",\"method\":\"POST\",\"url\":\"/v1/"
     "completions\",\"body\":{\"prompt\":\"a\",\"max_tokens\":2}}",
     NULL, "1:{'id':'r1','prompt':'a','max_tokens':2}"},
    {"a NUL in a key", "{\"a\":\"\\u0000\",\"b\\\\u0000\":1}\n{\"a\":{\"b\\u0000c\" :1}}", NULL,
     "1:{'a':'\\u0000','b\\\\u0000':1} r:2: a key cannot hold a NUL (\\u0000)"},
};

static void test_tables(void) {
#ifdef HAS_CSV
    expect_cases("t.csv", tables, COUNT(tables));
    write_text("t", "\ta\n0\tb\n");
    expect_text(show("t", "p=a", NULL), "2:{'column_1':'0','a':'b','p':'b'}", "any name will do, and a leading tab");
#else
    write_text("t.csv", tables->content);
    Text refusal = show("t.csv", NULL, NULL);
    tap_contains(refusal.at, "this build has no libcsv", "a table is refused by name");
    free(refusal.at);
    tap_skip("%zu tables: this build has no libcsv", COUNT(tables));
#endif
}

static void test_encodings(void) {
    write_text("r.gz", "{\"a\":\"\xe9\x80\"}\n{\"a\":\"\x81\"}");
    expect_text(
        show("r.gz", NULL, "windows-1252"),
        "1:{'a':'\xc3\xa9\xe2\x82\xac'} r.gz:2: the text is not windows-1252 (byte 0x81); give another --encoding",
        "an encoding, and a byte that it lacks");
    write_text("r", "{\"a\":\"\xc3\xa9\"}");
    expect_text(show("r", NULL, "windows-1252"), "1:{'a':'\xc3\xa9'}", "a file that is UTF-8 is left so");
    write_text("r", "{\"a\":\"\xc3\xa9\"}\n{\"a\":\"\xe9\"}");
    expect_text(show("r", NULL, "windows-1252"), "1:{'a':'\xc3\x83\xc2\xa9'} 2:{'a':'\xc3\xa9'}",
                "but not one that only starts so");
    write_in_mode("r", "w", "\xff\xfe{\0\"\0\x3d", 7);
    write_in_mode("r", "a",
                  "\xd8\x42\xde\"\0:\0"
                  "1\0}\0",
                  11);
    expect_text(show("r", NULL, "UTF-16"), "1:{'\U0001f642':1}", "a character that comes in two pieces");
    write_bytes("r", "{\0}\0\n\0{", 7);
    expect_text(show("r", NULL, "UTF-16LE"), "1:{} r:2: the text is not UTF-16LE (byte 0x7b); give another --encoding",
                "a last character cut short");
}

static void test_zstd(void) {
    char frames[128];
    size_t first = ZSTD_compress(frames, sizeof frames, "{\"a\":1}\n{", 9, 1);
    size_t size = first + ZSTD_compress(frames + first, sizeof frames - first, "}", 1, 1);
    write_bytes("r", frames, size);
    expect_text(show("r", NULL, NULL), "1:{'a':1} 2:{}", "zstd is told by content, and its frames are joined");
    write_bytes("r", frames, size - 1);
    expect_text(show("r", NULL, NULL), "1:{'a':1} r: the zstd data is cut short", "zstd that is cut short");
}

static void test_folders(void) {
    REQUIRE(!mkdir("f", 0700) && !mkdir("f/a", 0700) && !mkdir("f/.git", 0700));
    write_text("f/b.MD", MARK "two\r\n");
    write_text("f/a/z.txt.gz", "one");
    write_text("f/.git/c.txt", "hidden");
    write_text("f/d.png", "");
    expect_text(show("f", NULL, NULL), "0:{'text':'one','id':'f/a/z.txt.gz'} 0:{'text':'two\\n','id':'f/b.MD'}",
                "each text in a folder is a row, in the order of their names");
    write_text("f/e.jsonl", "");
    expect_text(
        show("f", NULL, NULL),
        "f: a folder must have only texts or only shards, and this one has f/e.jsonl; name the files that you mean",
        "rows in a folder are not lost");
}

int main(void) {
    char *folder = scratch_enter();
    test_tables();
    expect_cases("r", objects, COUNT(objects));
    test_encodings();
    test_zstd();
    test_folders();
    scratch_leave(folder);
    return tap_done();
}
