#include "cli/train/data.h"

#include "base/progress.h"
#include "cli/train/objective.h"

/* ---- Reading ---- */

static bool refuse_idle(const char *flag, const char *cause, bool could_chat, Error *err) {
    return fail(err, NULL, 0, "%s does nothing here, since %s; %sleave it out", flag, cause,
                could_chat ? "add --chat to make the prompts so, or " : "");
}

/* A template is also saved with the model, which is a use for it beside texts or ids. */
static bool check_flags_are_used(const TrainRun *run, DataKinds one, DataKinds other) {
    const SetupArgs *args = run->setup->args;
    bool prompts = one.plain_prompts || other.plain_prompts;
    const char *for_chats = run->args->chat                        ? "--chat"
                            : args->chat.system                    ? "--system"
                            : args->chat.variables                 ? "--chat-template-kwargs"
                            : args->train_on != TRAIN_ON_ASSISTANT ? "--train-on"
                            : args->chat.template_file && prompts  ? "--chat-template"
                                                                   : NULL;
    if (for_chats && !one.chats && !other.chats)
        return refuse_idle(for_chats, "no row is a conversation", prompts, run->err);
    if (args->chat.system && !one.took_system && !other.took_system)
        return refuse_idle("--system", "every conversation has a system turn of its own", false, run->err);
    if (args->rows.columns.count && !one.took_columns && !other.took_columns)
        return refuse_idle("--column", "no row has a column or key that it names", false, run->err);
    return !args->rows.encoding || one.encoded || other.encoded ||
           refuse_idle("--encoding", "token shards are not text", false, run->err);
}

static bool set_limits(TrainRun *run) {
    const TrainArgs *a = run->args;
    run->encoder = setup_encode_context(run->setup);
    run->encoder.uses = objective_row_uses(a);
    run->row_limit = run->setup->config.context;
    if (run->teacher.args.model &&
        !teacher_limit_reading(&run->teacher, run->setup, &run->encoder, &run->row_limit, run->err))
        return false;
    if (a->seq_len > run->row_limit)
        return fail(run->err, a->teacher, 0, "--seq-len %d is more than the teacher's context of %d", (int)a->seq_len,
                    run->row_limit);
    if (a->seq_len != UNSET) run->row_limit = (int32_t)a->seq_len;
    return true;
}

static Dataset *read_files(TrainRun *run, Strings paths) {
    return dataset_open(paths, &run->encoder, run->args->seq_len == UNSET ? 0 : run->row_limit, run->row_limit,
                        run->err);
}

/* The files whose rows choose the objective. */
static Dataset *read_first_files(TrainRun *run, Strings paths) {
    Dataset *data = read_files(run, paths);
    if (!data || !objective_drops_labels(run->args, dataset_kinds(data))) return data;
    dataset_free(data);
    for (size_t i = 0; i < paths.count; i++)
        if (is_read_once(paths.at[i]))
            fail(run->err, NULL, 0,
                 "KTO needs a \"label\" on every row; to leave out the false ones instead, give --objective sft");
    if (failed(run->err)) return NULL;
    note("only some rows have a \"label\", so this is SFT and not KTO, and they are read again");
    run->encoder.uses.labels = false;
    return read_files(run, paths);
}

bool data_open(TrainRun *run) {
    const TrainArgs *a = run->args;
    Error *err = run->err;
    bool reads_data = !(a->eval_only && a->val_data.count);
    Dataset **first = reads_data ? &run->data : &run->validation;
    if (!set_limits(run) || !(*first = read_first_files(run, reads_data ? a->data : a->val_data))) return false;
    if (!objective_choose(run, *first, &run->encoder.uses) ||
        !objective_check_rows(run, *first, reads_data ? "--data" : "--val-data"))
        return false;
    if (reads_data && a->val_data.count && (run->validation = read_files(run, a->val_data)))
        objective_check_rows(run, run->validation, "--val-data");
    if (!isnan(a->val_split)) run->validation = dataset_split(run->data, a->val_split, err);
    if (failed(err)) return false;

    const Dataset *one = run->data ? run->data : run->validation, *other = run->validation ? run->validation : one;
    if (!check_flags_are_used(run, dataset_kinds(one), dataset_kinds(other))) return false;
    run->settings.longest = MAX(dataset_longest(one), dataset_longest(other));
    setup_keep_byte_tokenizer(run->setup, dataset_has_text(one) || dataset_has_text(other));
    run->encoder.tokenizer = run->setup->tokenizer; /* which may just have gone */
    run->encoder.chat = run->setup->chat;
    return true;
}

/* ---- The order ---- */

/* Takes the number at the start of `*list`, and the comma after it; NAN if it is no weight. */
static double next_weight(const char **list) {
    char *end;
    double weight = strtod(*list, &end);
    bool goes_on = *end == ',' && end[1];
    *list = end + goes_on;
    return (goes_on || !*end) && weight > 0 && weight <= 1e18 ? weight : NAN;
}

void check_data_weights(const TrainArgs *args) {
    if (!args->data_weights) return;
    size_t count = 0;
    for (const char *list = args->data_weights; *list; count++)
        if (isnan(next_weight(&list)))
            usage_error("--data-weights takes numbers above 0, such as 3,1, not \"%s\"", args->data_weights);
    if (count != args->data.count)
        usage_error("--data-weights needs one number for each of --data: it has %zu for %zu", count, args->data.count);
    if (count == 1) usage_error("--data-weights does nothing with one file; leave it out");
    if (args->eval_only) usage_error("--data-weights does nothing with --eval-only; leave it out");
}

static void note_mixture(const TrainRun *run) {
    const Order *order = &run->order;
    double left = 1;
    for (size_t i = 0; i < order->mixture.count; i++) {
        MixturePart part = order->mixture.at[i];
        note("%s: %.3g%% of the sequences, so %.3g passes over it in an epoch", run->args->data.at[i],
             100 * left * part.share, left * part.share * (double)order->count / (double)part.count);
        left *= 1 - part.share;
    }
}

bool data_order(TrainRun *run) {
    const TrainArgs *a = run->args;
    Order *order = &run->order;
    *order = (Order){.count = dataset_examples(run->data),
                     .batch_size = run->settings.batch_size,
                     .seed = run->setup->args->seed,
                     .shuffle = !a->no_shuffle};
    int64_t first = 0;
    for (const char *list = a->data_weights; list && *list;) {
        size_t path = order->mixture.count;
        int64_t end = dataset_path_end(run->data, path) / dataset_example_size(run->data);
        if (end == first) return fail(run->err, a->data.at[path], 0, "it has a weight, but no sequence to train on");
        PUSH(&order->mixture, (MixturePart){first, end - first, next_weight(&list)});
        first = end;
    }
    double later = 0;
    for (size_t i = order->mixture.count; i--;) {
        later += order->mixture.at[i].share;
        order->mixture.at[i].share /= later;
    }
    note_mixture(run);
    return true;
}

/* ---- Images ---- */

uint64_t data_image_fingerprint(const TrainRun *run) {
    uint64_t of_validation = run->validation ? dataset_image_fingerprint(run->validation) : 0;
    return (run->data ? dataset_image_fingerprint(run->data) : 0) + (of_validation ? random_key(of_validation, 0) : 0);
}

/* Format 1 laid images on white only for a canvas. */
bool data_check_older_images(TrainRun *run) {
    bool blended = run->setup->config.processor.tiling == TILING_CANVAS;
    if (!run->record.image_fingerprint || json_object_object_get(run->output.earlier, RECORD_IMAGES_KEY)) return true;
    if (dataset_images_are_as_in_format_1(run->data, blended) &&
        (!run->validation || dataset_images_are_as_in_format_1(run->validation, blended)))
        return true;
    return fail(run->err, run->args->out, 0,
                "cannot resume: the release that began this run read some of its images otherwise, as they are "
                "transparent or turned; finish with that release, or give the checkpoint as --model");
}
