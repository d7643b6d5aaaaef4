#include "data/examples/pairs.h"

#include "data/examples/chat_parts.h"
#include "data/examples/forms.h"
#include "data/examples/markup.h"

static const char *const side_keys[SIDE_COUNT] = {"chosen", "rejected"};

/* A row that has an answer of its own is that example. In a table, one side may be an empty cell. */
bool row_is_pair(Json given, const EncodeContext *encoder) {
    if (!encoder->uses.pairs || !(json_has(given, "chosen") || json_has(given, "rejected"))) return false;
    Json row = {.object = visible_fields(&(Example){0}, given, encoder)};
    bool is_pair = !json_has(row, "completion") && !json_has(row, "output") && !json_has(row, "input_ids");
    for (Side side = 0; side < SIDE_COUNT; side++)
        is_pair &= json_has(row, side_keys[side]) ||
                   (row_is_record(given) && json_object_object_get_ex(row.object, side_keys[side], NULL));
    json_object_put(row.object);
    return is_pair;
}

/* ---- Sides that begin with the prompt ---- */

static json_object *new_slice(json_object *list, size_t from, size_t to) {
    json_object *slice = json_object_new_array();
    for (size_t i = from; i < to; i++)
        json_object_array_add(slice, json_object_get(json_object_array_get_idx(list, i)));
    return slice;
}

/* How many turns both begin with, short of all of either. Sides that begin with an answer hold no prompt. */
static size_t shared_turns(json_object *one, json_object *other) {
    size_t count = 0, shortest = MIN(json_length(one), json_length(other));
    if (!shortest || is_answer_turn(json_object_array_get_idx(one, 0))) return 0;
    while (count + 1 < shortest &&
           json_object_equal(json_object_array_get_idx(one, count), json_object_array_get_idx(other, count)))
        count++;
    return count;
}

/* Data sets often keep the prompt beside the conversations that have it: as those turns, or as the text of one. */
static bool is_copy_of(json_object *prompt, json_object *turns) {
    for (size_t i = 0; json_is_string(prompt) && i < json_length(turns); i++) {
        json_object *content = json_object_object_get(json_object_array_get_idx(turns, i), "content");
        if (!bytes_compare(trim(bytes_of_json(prompt)), trim(bytes_of_json(content)))) return true;
    }
    return json_object_equal(prompt, turns);
}

static bool cut_turns(Json row, json_object *answer, size_t shared) {
    json_object *turns = new_slice(answer, 0, shared), *prompt = json_get(row, "prompt");
    bool stands_alone = !prompt || is_copy_of(prompt, turns);
    json_object_object_add(row.object, "prompt", turns);
    json_object_object_add(row.object, "completion", new_slice(answer, shared, json_length(answer)));
    return stands_alone || json_fail(row, "\"chosen\" and \"rejected\" begin with other turns than \"prompt\", which "
                                          "would be lost; give --ignore prompt to leave it out");
}

/* A space belongs to the word after it, as in a token. */
static size_t shared_bytes(json_object *one, json_object *other) {
    Bytes text = bytes_of_json(one);
    size_t size = common_prefix(text, bytes_of_json(other));
    while (size && size < text.size && is_continuation(text.data[size])) size--;
    return size - (size && text.data[size - 1] == ' ');
}

static bool cut_text(Json row, json_object *answer, size_t shared) {
    Bytes text = bytes_of_json(answer);
    json_put_text(row.object, "prompt", text.data, shared);
    json_put_text(row.object, "completion", text.data + shared, text.size - shared);
    return true;
}

/* ---- A side as a row ---- */

static const char *conversation_key(Json row) {
    return json_has(row, "messages") ? "messages" : json_has(row, "conversations") ? "conversations" : NULL;
}

/* A conversation beside the sides is a copy of the chosen one, or else the prompt. */
static bool take_conversation(Json row, json_object *chosen) {
    const char *key = conversation_key(row);
    if (!key) return true;
    json_object *turns = json_get(row, key);
    bool is_copy = json_object_equal(turns, chosen);
    if (!is_copy && json_has(row, "prompt") && !is_copy_of(json_get(row, "prompt"), turns))
        return json_fail(row, "a pair has one prompt, and this has \"prompt\" and \"%s\"; give --ignore %s", key, key);
    if (!is_copy) json_object_object_add(row.object, "prompt", json_object_get(turns));
    json_object_object_del(row.object, key);
    return true;
}

/* A new reference: a lone turn becomes a list, and a number its text. */
static json_object *new_answer(json_object *given) {
    if (!json_is_object(given)) return json_is_list(given) ? json_object_get(given) : json_as_text(given);
    json_object *turns = json_object_new_array();
    json_object_array_add(turns, json_object_get(given));
    return turns;
}

static bool put_answer(Json row, json_object *const *answers, Side side, const EncodeContext *encoder) {
    json_object *one = answers[SIDE_CHOSEN], *other = answers[SIDE_REJECTED];
    if (!take_conversation(row, one)) return false;
    size_t turns = shared_turns(one, other);
    if (turns) return cut_turns(row, answers[side], turns);
    if (json_has(row, "prompt") || json_has(row, "instruction") || !one || !other) {
        json_object_object_add(row.object, json_has(row, "prompt") ? "completion" : "output",
                               json_object_get(answers[side]));
        return true;
    }
    bool are_plain = json_is_string(one) && json_is_string(other) && !(encoder->chat && encoder->chat->wraps_prompts);
    size_t bytes = are_plain ? shared_bytes(one, other) : 0;
    if (bytes) return cut_text(row, answers[side], bytes);
    return json_fail(row, "\"chosen\" and \"rejected\" need a \"prompt\", unless both begin with it; give --column "
                          "prompt=NAME");
}

static json_object *new_row_without_sides(Example *seen, Json given, const EncodeContext *encoder) {
    json_object *row = json_object_new_object(), *visible = visible_fields(seen, given, encoder);
    json_object_object_foreach (visible, key, value) {
        if (!names_include("chosen,rejected", key)) json_object_object_add(row, key, json_object_get(value));
    }
    json_object_put(visible);
    json_object_set_userdata(row, json_object_get_userdata(given.object), NULL); /* see row_is_record */
    return row;
}

bool example_for_side(Example *example, Json given, Side side, const EncodeContext *encoder) {
    EncodeContext plain = *encoder;
    plain.uses.labels = false;
    plain.uses.is_side = true;
    Example seen = {0};
    Json row = given;
    row.object = new_row_without_sides(&seen, given, encoder);
    json_object *answers[SIDE_COUNT];
    for (Side each = 0; each < SIDE_COUNT; each++) answers[each] = new_answer(json_get(given, side_keys[each]));
    bool ok = put_answer(row, answers, side, encoder) && example_for_training(example, row, &plain);
    example->took_columns = seen.took_columns;
    if (ok && example->lengths.count > 1)
        ok = json_fail(row,
                       "under this template the answers in \"%s\" need several sequences, and a side is one; give "
                       "--train-on last",
                       side_keys[side]);
    for (Side each = 0; each < SIDE_COUNT; each++) json_object_put(answers[each]);
    json_object_put(row.object);
    return ok;
}
