#include "model/objectives/reward.h"

#include "base/progress.h"
#include "data/examples/markup.h"

#include <math.h>

#define COMMAND "--reward-command"

enum { LINE_LIMIT = 1 << 20, SHOWN_BYTES = 60 };

/* ---- Built-in rewards ---- */

static bool is_digit_at(Bytes text, size_t i) { return i < text.size && isdigit((unsigned char)text.data[i]); }
static bool follows_word(Bytes text, size_t i) {
    return i && (isalnum((unsigned char)text.data[i - 1]) || text.data[i - 1] == ')');
}

static bool is_thousands_comma(Bytes text, size_t i) {
    return bytes_have(text, i, ",", 1) && is_digit_at(text, i + 1) && is_digit_at(text, i + 2) &&
           is_digit_at(text, i + 3) && !is_digit_at(text, i + 4);
}

/* A hyphen after a word or a number is no sign. */
static bool has_minus_before(Bytes text, size_t i) {
    static const char *const signs[] = {"-", "−"};
    for (size_t k = 0; k < COUNT(signs); k++) {
        size_t size = strlen(signs[k]);
        if (i >= size && bytes_have(text, i - size, signs[k], size) && !follows_word(text, i - size)) return true;
    }
    return false;
}

/* Spells the number that starts at `at`, with no zeros that say nothing, and gives where it ends. */
static size_t spell_number(Text *out, Bytes text, size_t at) {
    bool negative = has_minus_before(text, at);
    out->count = 0;
    text_append(out, "-", negative);
    for (; is_digit_at(text, at) || is_thousands_comma(text, at); at++)
        if (text.data[at] != ',' && (text.data[at] != '0' || out->count > negative))
            text_append(out, text.data + at, 1);
    if (bytes_have(text, at, ".", 1) && is_digit_at(text, at + 1)) {
        do text_append(out, text.data + at++, 1);
        while (is_digit_at(text, at));
        while (out->at[out->count - 1] == '0') out->count--;
        out->count -= out->at[out->count - 1] == '.';
    }
    if (out->count == negative) out->count = 0;
    text_append(out, "0", !out->count);
    return at;
}

char *last_number(Bytes text) {
    Text number = {0};
    for (size_t at = 0; at < text.size;) {
        bool is_point = text.data[at] == '.' && !follows_word(text, at) && !(at && text.data[at - 1] == '.');
        at = is_digit_at(text, at + is_point) ? spell_number(&number, text, at) : at + 1;
    }
    return number.at;
}

static bool is_right(RewardKind kind, json_object *sample) {
    Bytes text = bytes_of_json(json_object_object_get(sample, "text"));
    Bytes reference = bytes_of_json(json_object_object_get(sample, "reference"));
    if (kind == REWARD_EXACT) return !bytes_compare(trim(text), trim(reference));
    SCOPED char *given = last_number(text), *wanted = last_number(reference);
    return given && wanted && !strcmp(given, wanted);
}

/* ---- A command's answers ---- */

/* Within a float's range, so that no square or sum of rewards overflows. */
static bool is_finite_number(json_object *value) {
    return (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) &&
           isfinite((float)json_object_get_double(value));
}

/* NAN unless it is a number, or an object of at least one. */
static double total_of(json_object *answer) {
    if (!json_is_object(answer)) return is_finite_number(answer) ? json_object_get_double(answer) : NAN;
    double total = json_object_object_length(answer) ? 0 : NAN;
    json_object_object_foreach (answer, name, value) {
        (void)name;
        total += is_finite_number(value) ? json_object_get_double(value) : NAN;
    }
    return total;
}

static bool refuse_answer(Bytes line, const char *cause, Error *err) {
    char shown[SHOWN_BYTES + 1] = {0};
    for (size_t i = 0; i < MIN(line.size, (size_t)SHOWN_BYTES); i++)
        shown[i] = (char)(line.data[i] >= ' ' && line.data[i] <= '~' ? line.data[i] : '?');
    return fail(err, COMMAND, 0, "it wrote `%s%s`, %s", shown, line.size > SHOWN_BYTES ? "..." : "", cause);
}

bool reward_read_answer(json_object *sample, Bytes line, Error *err) {
    Text text = {0};
    text_printf(&text, "{\"answer\": [");
    text_append(&text, line.data, line.size);
    text_printf(&text, "]}");
    json_object *holder = json_parse(text.at, text.count, NULL, 0, &(Error){0});
    json_object *list = json_object_object_get(holder, "answer");
    bool is_one = json_length(list) == 1 && json_object_object_length(holder) == 1;
    json_object *answer = is_one ? json_object_array_get_idx(list, 0) : NULL;
    double total = total_of(answer);
    bool ok = isfinite((float)total);
    if (ok) json_object_object_add(sample, "reward", json_object_new_double(total));
    if (ok && json_is_object(answer)) json_object_object_add(sample, "rewards", json_object_get(answer));
    json_object_put(holder);
    free(text.at);
    return ok || refuse_answer(line, "which is not a finite number, or an object of them", err);
}

/* ---- Asking ---- */

bool reward_start(Reward *reward, const char *command, Error *err) {
    return coprocess_start(&reward->process, command, err) || fail_within(err, COMMAND, 0);
}

void reward_close(Reward *reward) {
    free(coprocess_stop(&reward->process));
    free(reward->asked.at);
    *reward = (Reward){0};
}

void reward_ask(Reward *reward, json_object *sample, json_object *row) {
    static const char *const keys[] = {"text", "token_ids", "finish_reason", "reasoning", "tool_calls", "reference"};
    if (reward->kind != REWARD_COMMAND) {
        json_put_integer(sample, "reward", is_right(reward->kind, sample));
        return;
    }
    json_object *question = json_object_new_object(), *value;
    json_object_object_add(question, "row", json_object_get(row));
    for (size_t i = 0; i < COUNT(keys); i++)
        if (json_object_object_get_ex(sample, keys[i], &value))
            json_object_object_add(question, keys[i], json_object_get(value));
    coprocess_send(&reward->process, json_one_line(question));
    json_object_put(question);
    PUSH(&reward->asked, sample);
}

static bool is_owed(const Reward *reward) { return reward->answered < reward->asked.count; }

/* Gives whether there were any. */
static bool take_answers(Reward *reward, Error *err) {
    size_t before = reward->answered;
    for (Bytes line; !failed(err) && coprocess_take_line(&reward->process, &line);) {
        if (is_owed(reward))
            reward_read_answer(reward->asked.at[reward->answered++], line, err);
        else
            refuse_answer(line, "when no answer was due; its standard output is for one line a sample", err);
    }
    if (coprocess_unread_bytes(&reward->process) > LINE_LIMIT)
        fail(err, COMMAND, 0, "it wrote a line of more than %s", size_label(LINE_LIMIT).text);
    return reward->answered > before;
}

/* The time counts only while we wait, so a slow step of the engine is never held against the command. */
bool reward_collect(Reward *reward, bool waits, Error *err) {
    if (reward->kind != REWARD_COMMAND) return true;
    double deadline = monotonic_seconds() + reward->timeout_s;
    bool ended;
    do {
        coprocess_pump(&reward->process,
                       waits && is_owed(reward) ? MIN(MAX(deadline - monotonic_seconds(), 1e-3), 1) : 0);
        if (take_answers(reward, err)) deadline = monotonic_seconds() + reward->timeout_s;
        ended = coprocess_has_ended(&reward->process) && is_owed(reward);
        if (!ended && waits && is_owed(reward) && monotonic_seconds() > deadline)
            fail(err, COMMAND, 0, "it gave no answer in %g s (--reward-timeout); does it flush each line?",
                 reward->timeout_s);
    } while (waits && is_owed(reward) && !ended && !failed(err));
    SCOPED char *ending = ended || failed(err) ? coprocess_stop(&reward->process) : NULL;
    if (ended) fail(err, COMMAND, 0, "it %s before it had answered every sample", ending);
    if (!is_owed(reward) || failed(err)) reward->asked.count = reward->answered = 0;
    return !failed(err);
}
