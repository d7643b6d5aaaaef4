#include "data/examples/example.h"

#include "data/examples/forms.h"
#include "data/positions.h"

static const struct {
    const char *key;
    const char *training_key; /* without this one too, a row does not fit the form for training */
} forms[FORM_COUNT] = {
    [FORM_IDS] = {"input_ids"},
    [FORM_MESSAGES] = {"messages"},
    [FORM_SHAREGPT] = {"conversations"},
    [FORM_PROMPT_TURNS] = {"prompt", "completion"},
    [FORM_PROMPT] = {"prompt", "completion"},
    [FORM_ALPACA] = {"instruction", "output"},
    [FORM_TEXT] = {"text"},
};

const char *row_form_name(RowForm form) { return forms[form].key; }

bool row_form_is_chat(RowForm form) { return form != FORM_IDS && form != FORM_PROMPT && form != FORM_TEXT; }

/* Only a row of ids can give positions of its own. A reader that gives no lengths has made one sequence. */
static void number_tokens(Example *example, bool training) {
    Ids *positions = &example->positions, *lengths = &example->lengths;
    if (!lengths->count) PUSH(lengths, (int32_t)example->tokens.count);
    RESERVE(positions, example->tokens.count);
    for (size_t i = 0; i < lengths->count; positions->count += lengths->at[i++])
        positions_fill(positions->at + positions->count, 0, lengths->at[i], NULL, 0);
    if (!training) lengths->count = 0;
}

/* FORM_COUNT if there is none. Keys alone do not show FORM_PROMPT_TURNS. */
static RowForm first_fit(Json row, bool training) {
    for (RowForm form = 0; form < FORM_COUNT; form++) {
        const char *also = training ? forms[form].training_key : NULL;
        if (form != FORM_PROMPT_TURNS && json_has(row, forms[form].key) && (!also || json_has(row, also))) return form;
    }
    return FORM_COUNT;
}

static bool is_empty_cell(Json row, const char *key) {
    json_object *value;
    return json_object_object_get_ex(row.object, key, &value) && !value;
}

/* A sheet that is partly filled in has such rows. */
static bool lacks_answer(Json row) {
    if (is_empty_cell(row, "completion") || is_empty_cell(row, "output")) return true;
    return first_fit(row, false) == FORM_COUNT && !json_has(row, "completion") && !json_has(row, "output") &&
           (is_empty_cell(row, "text") || is_empty_cell(row, "messages") || is_empty_cell(row, "conversations"));
}

static bool refuse_formless(Json row, Json given, bool training) {
    for (RowForm form = 0; form < FORM_COUNT && row_is_record(given); form++)
        if (is_empty_cell(row, forms[form].key))
            return json_fail(row, "the cell for \"%s\" is empty; fill it in, or delete the row", forms[form].key);
    RowForm near = first_fit(row, false);
    Text keys = {0}, flags = {0};
    json_object_object_foreach (row.object, key, value) {
        text_printf(&keys, "%s\"%s\"%s", keys.count ? ", " : "", key, value ? "" : " (null)");
    }
    columns_suggest(&flags, given.object, training);
    if (near != FORM_COUNT)
        json_fail(row, "to be trained on, a row with \"%s\" needs \"%s\"; give %s", forms[near].key,
                  forms[near].training_key, flags.at);
    json_fail(row, "a row needs \"messages\", \"text\", \"prompt\" or \"input_ids\", and this one has %.200s; give %s",
              keys.count ? keys.at : "no keys", flags.at);
    free(keys.at);
    free(flags.at);
    return false;
}

static void example_clear(Example *example) {
    example->tokens.count = example->positions.count = example->targets.count = example->lengths.count = 0;
    free(example->reference.at);
    example->reference = (Text){0};
    example->reply = (ReplyStart){0};
    images_free(&example->images);
    example->places.count = 0;
    *example->passed_over.text = '\0';
    example->label = SAYS_NOTHING;
    example->marked_bad = example->took_columns = example->took_system = false;
}

/* In training a text stays a document, even where prompts become turns. */
static RowForm final_form(Json row, RowForm form, const EncodeContext *encoder, bool training) {
    bool may_be_chat = form == FORM_PROMPT || (form == FORM_TEXT && !training);
    return may_be_chat && is_chat_prompt(row, form, encoder, false) ? FORM_PROMPT_TURNS : form;
}

static bool read_in_form(Example *example, Json row, const EncodeContext *encoder, bool training) {
    if (!sort_fields(example, row, encoder, training)) return false;
    example->marked_bad = training && is_marked_bad(row, example->form, encoder);
    example->label = label_of(row, example->form, encoder);
    if (example->marked_bad) return true;
    if (!read_images(example, row, encoder)) return false;
    if (places_by(encoder, PLACE_AS_PREFIX)) example->images.prefix = NONE;
    bool ok = row_form_is_chat(example->form) ? read_chat_row(example, row, encoder, training)
              : example->form == FORM_IDS     ? read_id_row(example, row, encoder, training)
                                              : read_text_row(example, row, encoder, training);
    if (ok && example->form != FORM_IDS) number_tokens(example, training);
    return ok && locate_images(example, row, encoder, training);
}

static bool example_read(Example *example, Json given, const EncodeContext *encoder, bool training) {
    example_clear(example);
    example->training = training;
    Json row = given;
    row.object = visible_fields(example, given, encoder);
    RowForm form = first_fit(row, training), near = first_fit(row, false);
    bool ok = true;
    if (form != FORM_COUNT) {
        example->form = final_form(row, form, encoder, training);
        ok = read_in_form(example, row, encoder, training);
    } else if (training && row_is_record(given) && lacks_answer(row)) {
        example->form = near != FORM_COUNT ? near : is_empty_cell(row, "text") ? FORM_TEXT : FORM_PROMPT;
    } else {
        ok = refuse_formless(row, given, training);
    }
    json_object_put(row.object);
    return ok;
}

bool example_for_training(Example *example, Json row, const EncodeContext *encoder) {
    return example_read(example, row, encoder, true);
}

bool example_for_generation(Example *example, Json row, const EncodeContext *encoder) {
    return example_read(example, row, encoder, false);
}

static bool has_answer(Json row, RowForm form) {
    if (forms[form].training_key) return json_object_object_get_ex(row.object, forms[form].training_key, NULL);
    json_object *turns = json_get(row, forms[form].key);
    for (size_t i = 0; row_form_is_chat(form) && i < json_length(turns); i++)
        if (is_answer_turn(json_object_array_get_idx(turns, i))) return true;
    return !row_form_is_chat(form);
}

bool row_is_prompt(Json row, const EncodeContext *encoder) {
    if (encoder->uses.prompts != PROMPTS_IF_UNANSWERED) return encoder->uses.prompts == PROMPTS_ALWAYS;
    row.object = visible_fields(&(Example){0}, row, encoder);
    RowForm form = first_fit(row, false);
    bool unanswered = form != FORM_COUNT && !has_answer(row, form);
    json_object_put(row.object);
    return unanswered;
}

void example_free(Example *example) {
    free(example->tokens.at);
    free(example->positions.at);
    free(example->targets.at);
    free(example->lengths.at);
    free(example->reference.at);
    images_free(&example->images);
    free(example->places.at);
    *example = (Example){0};
}
