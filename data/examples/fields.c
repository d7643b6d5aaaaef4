/* No field of a row is dropped in silence. It is read, or ignored because the user says so, or refused because it may
 * be half of the row, or else passed over and listed. */
#include "data/examples/forms.h"
#include "data/examples/markup.h"

#include <strings.h>

#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool is_among(const char *const *keys, const char *key) {
    for (; *keys; keys++)
        if (!strcmp(*keys, key)) return true;
    return false;
}

static bool is_listed(Strings lists, const char *name) {
    for (size_t i = 0; i < lists.count; i++)
        if (names_include(lists.at[i], name)) return true;
    return false;
}

bool is_ignored(const EncodeContext *encoder, const char *name) { return is_listed(encoder->ignored, name); }

/* ---- The row as its form's reader sees it ---- */

static bool was_mapped_away(const char *key, const EncodeContext *encoder) {
    return columns_take(encoder->rows.columns, key) && !columns_source_of(encoder->rows.columns, key);
}

/* --ignore tools only accepts that a template may leave them out. */
static bool is_hidden(const char *key, const EncodeContext *encoder) {
    if (encoder->uses.is_side) return false;
    return was_mapped_away(key, encoder) || (is_ignored(encoder, key) && strcmp(key, "tools") != 0);
}

static bool needs_text(const char *key, json_object *value) {
    return value && !json_is_string(value) && !json_is_list(value) &&
           is_among(KEYS("prompt", "completion", "text", "instruction", "input", "output", "system"), key);
}

json_object *visible_fields(Example *example, Json row, const EncodeContext *encoder) {
    bool differs = false;
    json_object_object_foreach (row.object, name, given) {
        differs |= is_hidden(name, encoder) || needs_text(name, given);
        example->took_columns |= columns_take(encoder->rows.columns, name);
    }
    if (!differs) return json_object_get(row.object);
    json_object *visible = json_object_new_object();
    json_object_object_foreach (row.object, key, value) {
        if (is_hidden(key, encoder)) continue;
        json_object *text = needs_text(key, value) ? json_as_text(value) : NULL;
        json_object_object_add(visible, key, text ? text : json_object_get(value));
    }
    return visible;
}

Verdict verdict_of(json_object *value) {
    const char *text = json_is_string(value) ? json_object_get_string(value) : "";
    if (json_object_is_type(value, json_type_boolean)) return json_object_get_boolean(value) ? SAYS_YES : SAYS_NO;
    return !strcasecmp(text, "true") ? SAYS_YES : !strcasecmp(text, "false") ? SAYS_NO : SAYS_NOTHING;
}

/* Beside a lone text, true and false are classes. */
static bool is_row_verdict(const char *key, json_object *value, RowForm form) {
    return form != FORM_TEXT && is_among(KEYS("label", "kto_tag", "train"), key) && verdict_of(value) != SAYS_NOTHING;
}

Verdict label_of(Json row, RowForm form, const EncodeContext *encoder) {
    return encoder->uses.labels && form != FORM_TEXT ? verdict_of(json_get(row, "label")) : SAYS_NOTHING;
}

bool is_marked_bad(Json row, RowForm form, const EncodeContext *encoder) {
    json_object_object_foreach (row.object, key, value) {
        if (encoder->uses.labels && !strcmp(key, "label")) continue;
        if (is_row_verdict(key, value, form) && verdict_of(value) == SAYS_NO) return true;
    }
    return false;
}

/* ---- What is read ---- */

typedef struct {
    Json row;
    RowForm form;
    const EncodeContext *encoder;
    bool training;
    const char *prompt_key, *answer_key; /* NULL where the form has none that is text */
} Sorting;

static bool is_read(const Sorting *s, const char *key) {
    if (is_among(KEYS("images", "image"), key)) return true;
    if (s->form == FORM_IDS)
        return is_among(KEYS("input_ids", "attention_mask", "position_ids", "labels", "seq_lengths", "token_type_ids"),
                        key) ||
               is_among(KEYS(MASK_KEYS), key);
    if (s->form == FORM_ALPACA && is_among(KEYS("input", "history"), key)) return true;
    if (row_form_is_chat(s->form) &&
        is_among(KEYS("system", "tools", "functions", "chat_template_kwargs", "continue_final_message"), key))
        return true;
    if (!strcmp(key, "add_generation_prompt")) return json_has(s->row, "continue_final_message");
    return !strcmp(key, row_form_name(s->form)) || is_among(KEYS(s->prompt_key, s->answer_key), key);
}

bool is_answer_turn(json_object *turn) {
    json_object *role = json_object_object_get(turn, json_object_object_get(turn, "role") ? "role" : "from");
    return json_is_string(role) && names_include("assistant," ASSISTANT_ALIASES, json_object_get_string(role));
}

typedef enum { IN_PROMPT, IN_ANY, HOLDS_ALL } Search;

/* Whether the text is within a string that the form reads; or with HOLDS_ALL, whether one of those is not within it. */
static bool search(const Sorting *s, json_object *value, Bytes text, Search kind) {
    Bytes string = trim(bytes_of_json(value));
    if (string.size) return kind == HOLDS_ALL ? !find_first(text, string) : find_first(string, text) != NULL;
    for (size_t i = 0; i < json_length(value); i++)
        if (search(s, json_object_array_get_idx(value, i), text, kind)) return true;
    if (!json_is_object(value) || (kind == IN_PROMPT && is_answer_turn(value))) return false;
    json_object_object_foreach (value, key, field) {
        bool is_answer = is_among(KEYS(s->answer_key), key) && kind == IN_PROMPT;
        bool counts = value == s->row.object ? is_read(s, key) && !is_answer && !names_include("images,image", key)
                                             : !is_among(KEYS("role", "from", "type"), key);
        if (counts && search(s, field, text, kind)) return true;
    }
    return false;
}

/* Data sets often keep a copy: "prompt" beside "messages", or a whole example again as "text". An answer that quotes a
 * part of its prompt does not make that part a copy. */
static bool is_copy(const Sorting *s, const char *key, json_object *value, Search kind) {
    size_t copies = 0;
    for (size_t i = 0; i < json_length(value); i++)
        copies += is_copy(s, key, json_object_array_get_idx(value, i), kind);
    /* "choices" that have the answer among them are for generate to score. */
    if (!json_is_string(value)) return copies && (copies == json_length(value) || !strcmp(key, "choices"));
    Bytes text = trim(bytes_of_json(value));
    return !text.size || search(s, s->row.object, text, kind) ||
           (!strcmp(key, "text") && !search(s, s->row.object, text, HOLDS_ALL));
}

/* ---- What is not ---- */

typedef enum { HARMLESS, OF_PROMPT, OF_CHAT, OF_ANSWER, OF_REASONING, OF_LOSS, OF_IMAGE, OF_NO_USE } Risk;

static const char *const causes[] = {
    [OF_PROMPT] = "may be part of the prompt", [OF_CHAT] = "belongs in a conversation",
    [OF_ANSWER] = "may be the answer",         [OF_REASONING] = "may be part of the answer",
    [OF_LOSS] = "may say what to learn",       [OF_IMAGE] = "may name the row's image"};

static bool is_empty(json_object *value) {
    if (json_is_object(value)) return !json_object_object_length(value);
    return !value || (json_is_list(value) && !json_length(value)) ||
           (json_is_string(value) && !json_object_get_string_len(value));
}

static bool spells_number(json_object *value, double number) {
    const char *text = json_is_list(value) || json_is_object(value) ? "" : json_object_get_string(value);
    char *end;
    return strtod(text, &end) == number && end != text && !*end;
}

static bool says_what_to_learn(const char *key, json_object *value) {
    return is_among(KEYS(MASK_KEYS, "assistant_mask", "loss_weights"), key) ||
           (names_include("weight,sample_weight,train", key) && !spells_number(value, 1));
}

static Risk risk_in_training(const Sorting *s, const char *key, json_object *value) {
    bool is_document = s->form == FORM_TEXT;
    if (!s->answer_key && names_include("completion,output,response", key)) return OF_ANSWER;
    if (is_document && names_include("answer,answers,solution,target,summary,translation,label,labels,label_text,"
                                     "category,class,intent,sentiment",
                                     key))
        return OF_ANSWER;
    if (names_include("reasoning,reasoning_content,thinking,rationale", key)) return OF_REASONING;
    if (names_include("choices", key)) return OF_PROMPT;
    if (says_what_to_learn(key, value)) return OF_LOSS;
    return names_include("label,kto_tag", key) && (spells_number(value, 0) || spells_number(value, -1)) ? OF_LOSS
                                                                                                        : HARMLESS;
}

/* Beside token ids lie the fields that they were made of. */
static Risk risk_of(const Sorting *s, const char *key, json_object *value) {
    if (columns_source_of(s->encoder->rows.columns, key)) return OF_NO_USE;
    if (s->encoder->processor && names_include("image_url,image_urls,image_path,image_paths,image_file,img", key) &&
        !json_has(s->row, "images") && !json_has(s->row, "image"))
        return OF_IMAGE;
    if (s->form == FORM_IDS) return s->training && says_what_to_learn(key, value) ? OF_LOSS : HARMLESS;
    Risk risk = s->training ? risk_in_training(s, key, value) : HARMLESS;
    if (names_include("context,input,instruction,question,prompt,text,passage,document,documents,options,history", key))
        risk = OF_PROMPT;
    if (names_include("system,system_prompt,tools,functions,chat_template_kwargs", key)) risk = OF_CHAT;
    bool is_class = risk == OF_ANSWER && s->form == FORM_TEXT; /* which the text may well mention */
    Search kind = risk == OF_PROMPT && !names_include("choices,history", key) ? IN_PROMPT : IN_ANY;
    return risk && risk != OF_LOSS && !is_class && is_copy(s, key, value, kind) ? HARMLESS : risk;
}

/* What the user would write for a field: its own name, unless a column fills it. */
static const char *source_of(const Sorting *s, const char *field) {
    const char *source = columns_source_of(s->encoder->rows.columns, field);
    return source ? source : field;
}

static void print_joined(Text *flags, const Sorting *s, const char *key, const char *field) {
    if (!field || !json_is_string(json_get(s->row, field))) return;
    const char *source = source_of(s, field);
    SCOPED char *pattern =
        strchr(source, '{') ? formatted("{%s}\\n\\n%s", key, source) : formatted("{%s}\\n\\n{%s}", key, source);
    columns_print_flag(flags, field, pattern);
}

static void print_pair(Text *flags, const char *prompt, const char *completion) {
    columns_print_flag(flags, "prompt", prompt);
    columns_print_flag(flags, "completion", completion);
}

/* Prints nothing if no flags would put the field to use. */
static void print_mending(Text *flags, const Sorting *s, const char *key, Risk risk) {
    bool is_document = s->form == FORM_TEXT && s->training;
    if (risk == OF_CHAT && !is_document && !row_form_is_chat(s->form)) text_printf(flags, "--chat");
    if (risk == OF_CHAT && !is_document && !strncasecmp(key, "system", 6)) columns_print_flag(flags, "system", key);
    if (risk == OF_ANSWER && is_document) print_pair(flags, source_of(s, "text"), key);
    if (risk == OF_REASONING) print_joined(flags, s, key, s->answer_key);
    if (risk == OF_IMAGE) columns_print_flag(flags, "images", key);
    if (risk != OF_PROMPT) return;
    if (is_document && names_include("prompt,question,instruction", key))
        print_pair(flags, key, source_of(s, "text"));
    else if (s->form == FORM_ALPACA && is_empty(json_get(s->row, "input")))
        columns_print_flag(flags, "input", key);
    else
        print_joined(flags, s, key, s->prompt_key);
}

static bool refuse_field(const Sorting *s, const char *key, Risk risk, const char *all) {
    if (risk == OF_NO_USE)
        return json_fail(s->row, "--column %s does nothing, since a \"%s\" row has no use for that field", key,
                         json_has(s->row, row_form_name(s->form)) ? row_form_name(s->form) : s->prompt_key);
    Text flags = {0};
    print_mending(&flags, s, key, risk);
    SCOPED char *word = shell_word(all);
    json_fail(s->row, "\"%s\" %s, and would be lost; give %s%s--ignore %s to leave it out", key, causes[risk],
              flags.count ? flags.at : "", flags.count ? " to use it, or " : "", word);
    free(flags.at);
    return false;
}

static Sorting sorting_of(RowForm form, Json row, const EncodeContext *encoder, bool training) {
    Sorting s = {.row = row, .form = form, .encoder = encoder, .training = training};
    if (form == FORM_ALPACA) s.prompt_key = "instruction";
    if (form == FORM_ALPACA) s.answer_key = "output";
    if (form == FORM_TEXT || (form == FORM_PROMPT_TURNS && !json_has(row, "prompt"))) {
        s.prompt_key = "text";
    } else if (form == FORM_PROMPT || form == FORM_PROMPT_TURNS) {
        s.prompt_key = "prompt";
        s.answer_key = "completion";
    }
    return s;
}

/* Of several that may not be lost, an answer is named first, as mending that changes the row's form. */
bool sort_fields(Example *example, Json row, const EncodeContext *encoder, bool training) {
    Sorting s = sorting_of(example->form, row, encoder, training);
    Text risky = {0};
    const char *named = NULL;
    Risk worst = HARMLESS;
    json_object_object_foreach (row.object, key, value) {
        if (is_empty(value) || is_read(&s, key) || is_listed(encoder->callers_fields, key) ||
            is_ignored(encoder, key) || (training && is_row_verdict(key, value, s.form)))
            continue;
        Risk risk = risk_of(&s, key, value);
        if (encoder->uses.all_fields) {
            if (risk && risk != OF_NO_USE) name_list_add(&example->passed_over, key);
            continue;
        }
        if (!risk) name_list_add(&example->passed_over, key);
        if (risk) text_printf(&risky, "%s%s", risky.count ? "," : "", key);
        if (!risk || (named && (risk != OF_ANSWER || worst == OF_ANSWER))) continue;
        named = key;
        worst = risk;
    }
    bool ok = !named || refuse_field(&s, named, worst, risky.at);
    free(risky.at);
    return ok;
}

/* ---- A turn's fields ---- */

static Risk risk_in_turn(const char *key, json_object *value, bool training) {
    if (training && names_include("label,kto_tag", key) && (verdict_of(value) == SAYS_NO || spells_number(value, 0)))
        return OF_LOSS;
    if (names_include("context,documents", key)) return OF_PROMPT;
    if (training && names_include("thought,thoughts,think,rationale,reasoning_details", key)) return OF_REASONING;
    return training && names_include("mask,masked,loss_mask,step_loss_mask,training", key) ? OF_LOSS : HARMLESS;
}

bool sort_turn_fields(Example *example, Json turn, const Template *template, const EncodeContext *encoder) {
    json_object_object_foreach (turn.object, key, value) {
        if (is_among(KEYS("role", "content", "tool_calls", reasoning_keys[0], reasoning_keys[1], reasoning_keys[2]),
                     key) ||
            is_empty(value) || is_ignored(encoder, key))
            continue;
        if (names_include("image,images", key))
            return json_fail(turn, "\"%s\" would be lost; name images in the row's \"images\", or give --ignore %s",
                             key, key);
        if (template_names(template, key)) continue;
        Risk risk = risk_in_turn(key, value, example->training);
        if (risk)
            return json_fail(turn, "\"%s\" %s, and would be lost; give --ignore %s to leave it out", key, causes[risk],
                             key);
        name_list_add(&example->passed_over, key);
    }
    return true;
}
