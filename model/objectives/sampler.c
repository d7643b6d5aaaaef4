#include "model/objectives/sampler.h"

#include "base/progress.h"

/* ---- Planning ---- */

static int64_t longest_answer(const SamplerSettings *s) { return MIN(s->max_new_tokens, s->longest - 1); }

/* A group has its prompt's whole pages once. In validation each sequence has a prompt of its own, and may have to wait
 * for pages. */
static EngineSettings size_engine(const Model *model, const SamplerSettings *s) {
    EngineSettings engine = engine_size_for_any(model, (SchedulerLimits){0});
    SchedulerLimits *limits = &engine.limits;
    limits->max_batch = (int32_t)MIN(limits->max_batch, s->prompts * s->group_size);
    limits->prefill_chunk = (int32_t)MIN(limits->prefill_chunk, s->prompts * (s->longest_prompt + s->group_size));
    limits->longest_prefix = MIN(limits->longest_prefix, s->longest_prompt);
    int64_t groups = MIN(s->prompts, ceil_div(limits->max_batch, s->group_size) + 1);
    int64_t of_prompt = ceil_div(s->longest_prompt, TILE), of_answer = ceil_div(longest_answer(s), TILE) + 2;
    engine.pages = MIN(engine.pages, groups * of_prompt + limits->max_batch * of_answer);
    engine.images = (int64_t)limits->max_batch * s->most_images;
    engine.temperature = s->temperature;
    engine.borrows = true;
    engine.tokenizer = s->rules.encoder.tokenizer;
    engine.memory_limit = s->memory_limit;
    return engine;
}

bool sampler_open(Sampler *sampler, Model *model, SamplerSettings settings, Error *err) {
    *sampler = (Sampler){.settings = settings};
    if (!engine_open(&sampler->engine, model, size_engine(model, &settings), err)) return false;
    sampler->engine.scheduler.overlaps_images = false; /* or batches, and so roundings, would depend on timing */
    return true;
}

static void forget_samples(Sampler *sampler) {
    while (sampler->samples.count) json_object_put(sampler->samples.at[--sampler->samples.count]);
}

void sampler_close(Sampler *sampler) {
    forget_samples(sampler);
    free(sampler->samples.at);
    free(sampler->settings.rules.eos.at);
    engine_close(&sampler->engine);
    *sampler = (Sampler){0};
}

/* An answer's last token is only a target, and each fork has its prompt's last token again. The dataset's mix of images
 * and tokens says nothing of sequences that have answers. */
void sampler_expect(const Sampler *sampler, Trainer *trainer, const Dataset *data) {
    const SamplerSettings *s = &sampler->settings;
    int64_t prompt = dataset_longest(data), longest = MIN(prompt + longest_answer(s), s->longest) - 1;
    trainer->longest = MAX(trainer->longest, longest);
    trainer->usual = (Mix){0};
    if (s->group_size == 1) return;
    trainer->longest_shared = MAX(trainer->longest_shared, prompt);
    trainer->longest_group = MAX(trainer->longest_group, longest + (s->group_size - 1) * longest_answer(s));
}

/* ---- Sampling ---- */

typedef struct {
    Sampler *sampler;
    StepSequences prompts;
    RequestRules rules;
    Request **requests; /* for each prompt; NULL if it is another rank's */
    bool diverged;      /* the weights give logits that are not finite, so they must not be saved */
    Error *err;
} Rollout;

/* The engine has divided the logits by the temperature. */
static RequestRules rules_for(const SamplerSettings *s, const Config *config, Draw draw, uint64_t key) {
    RequestRules rules = s->rules;
    rules.sampling = (Sampling){.draws = draw != DRAW_GREEDY,
                                .temperature = 1,
                                .top_p = 1,
                                .repetition_penalty = 1,
                                .max_new_tokens = s->max_new_tokens};
    rules.seed = key;
    rules.samples = draw == DRAW_GROUP ? s->group_size : 1;
    rules.context = s->longest;
    rules.vocab = config->vocab;
    rules.only_prompts = true;
    return rules;
}

/* `number` picks its noise. */
static void start_request(Rollout *r, int64_t place, int64_t number) {
    Request *request = r->requests[place] = NEW(Request, 1);
    const char *path;
    PromptRow row = dataset_row(r->prompts.data, r->prompts.sequences[place], &path);
    request->row =
        (Json){json_parse(row.json.data, row.json.size, path, row.line, &request->err), path, row.line, &request->err};
    request->index = number;
    request_start(request, &r->rules);
    request->index = row.number;
    if (!failed(&request->err) &&
        request->example.tokens.count != (size_t)dataset_length(r->prompts.data, r->prompts.sequences[place]))
        json_fail(request->row, "the prompt has other tokens than when the run began; has an image changed?");
    if (failed(&request->err)) fail(r->err, NULL, 0, "%s", request->err.message);
    for (size_t i = 0; !failed(r->err) && i < request->sequences.count; i++)
        engine_add(&r->sampler->engine, &request->sequences.at[i]);
}

/* Takes the answers that have just ended, and asks for their rewards. */
static void take_finished(Rollout *r) {
    Reward *reward = r->sampler->settings.reward;
    for (size_t i = 0; i < r->sampler->samples.count && !failed(r->err); i++) {
        Request *request = r->requests[i / r->rules.samples];
        int32_t number = (int32_t)(i % r->rules.samples);
        if (!request || r->sampler->samples.at[i] || !request->sequences.at[number].finish) continue;
        if (request->sequences.at[number].failure && request_failed(request)) {
            r->diverged = request->sequences.at[number].met_bad_logits;
            fail(r->err, NULL, 0, "%s%s", request->err.message, r->diverged ? "; try a lower --lr" : "");
            return;
        }
        json_object *sample = r->sampler->samples.at[i] = request_result(request, number, &r->rules);
        json_object_object_del(sample, "id");
        if (reward) reward_ask(reward, sample, request->row.object);
    }
}

static void run_engine(Rollout *r) {
    Engine *engine = &r->sampler->engine;
    Reward *reward = r->sampler->settings.reward;
    while (engine_unfinished(engine) && !failed(r->err)) {
        engine_step(engine);
        take_finished(r);
        if (reward && !failed(r->err)) r->sampler->reward_failed = !reward_collect(reward, false, r->err);
    }
    if (reward && !failed(r->err)) r->sampler->reward_failed = !reward_collect(reward, true, r->err);
    for (size_t i = 0; i < engine_unfinished(engine); i++)
        sequence_finish(engine->scheduler.queue.at[i], FINISH_FAILED);
    engine_drop_finished(engine);
}

/* As lines of JSON, in which every number comes back with the same bits. */
static void exchange_samples(Sampler *sampler, Ranks *ranks, size_t group_size) {
    Text lines = {0};
    for (size_t i = 0; i < sampler->samples.count; i++)
        if (sampler->samples.at[i]) text_printf(&lines, "%s\n", json_one_line(sampler->samples.at[i]));
    ranks_all_gather(ranks, &lines);
    const char *line = lines.at;
    for (size_t rank = 0; rank < (size_t)ranks_count(ranks); rank++) {
        for (size_t i = 0; i < sampler->samples.count; i++) {
            if (i / group_size % ranks_count(ranks) != rank) continue;
            size_t size = strcspn(line, "\n");
            json_object_put(sampler->samples.at[i]);
            sampler->samples.at[i] = json_parse(line, size, NULL, 0, &(Error){0});
            REQUIRE(sampler->samples.at[i]);
            line += size + 1;
        }
    }
    free(lines.at);
}

bool sampler_run(Sampler *sampler, Trainer *trainer, StepSequences prompts, Draw draw, Error *err) {
    double started = now();
    Ranks *ranks = trainer->zero.ranks;
    Rollout r = {.sampler = sampler, .prompts = prompts, .requests = NEW(Request *, prompts.count), .err = err};
    r.rules = rules_for(&sampler->settings, trainer->model->config, draw, prompts.key);
    forget_samples(sampler);
    while (sampler->samples.count < (size_t)(prompts.count * r.rules.samples)) PUSH(&sampler->samples, NULL);

    void *memory = arena_take(&trainer->activations, engine_borrowed_bytes(&sampler->engine));
    engine_move_in(&sampler->engine, memory);
    for (int64_t place = ranks_rank(ranks); place < prompts.count && !failed(err); place += ranks_count(ranks))
        start_request(&r, place, draw == DRAW_GROUP ? place : prompts.sequences[place]);
    run_engine(&r);
    arena_give(&trainer->activations, memory);

    for (int64_t place = 0; place < prompts.count; place++)
        if (r.requests[place]) request_free(r.requests[place]);
    free(r.requests);
    sampler->reward_failed = ranks_max(ranks, sampler->reward_failed) > 0;
    bool diverged = ranks_max(ranks, r.diverged) > 0;
    trainer->met_bad_input = !ranks_sync_error(ranks, err) && !diverged;
    if (!failed(err) && ranks_count(ranks) > 1) exchange_samples(sampler, ranks, r.rules.samples);
    sampler->seconds = now() - started;
    return !failed(err);
}

/* ---- Samples ---- */

void sampler_add_sequence(const Sampler *sampler, Trainer *trainer, StepSequences prompts, size_t sample) {
    int64_t place = (int64_t)sample / ((int64_t)sampler->samples.count / prompts.count);
    TrainSequence *s = train_sequences_add(&trainer->made, prompts.data, prompts.sequences[place], place);
    json_object *tokens = json_object_object_get(sampler->samples.at[sample], "token_ids");
    for (size_t i = 0; i < json_length(tokens); i++) {
        if (i) train_sequence_append(s, s->targets.at[s->targets.count - 1]);
        s->targets.at[s->targets.count - 1] = json_object_get_int(json_object_array_get_idx(tokens, i));
    }
}

int64_t sampler_tokens(const Sampler *sampler) {
    int64_t tokens = 0;
    for (size_t i = 0; i < sampler->samples.count; i++) tokens += (int64_t)sample_tokens(sampler->samples.at[i]);
    return tokens;
}
