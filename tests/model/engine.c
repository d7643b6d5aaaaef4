/* However prompts are batched, chunked, ordered, evicted, shared or guessed at, each gets what it gets alone. */
#include "base/json.h"
#include "model/forward.h"
#include "tests/support/dump.h"
#include "tests/support/tap.h"

#include <math.h>

enum {
    PROMPTS = 7,
    LONGEST_PROMPT = 200,
    MOST_NEW = 24,
    PAGES_FOR_ONE = (LONGEST_PROMPT + MOST_NEW + TILE - 1) / TILE
};

typedef struct {
    Ids tokens, positions;
    Sampling sampling;
    int32_t score_from;
    Images images;
    const Ids *stem; /* if it is another's tokens, the positions and images are that one's too */
} Prompt;

static void prompt_free(Prompt *p) {
    if (p->stem && p->stem != &p->tokens) return;
    free(p->tokens.at);
    free(p->positions.at);
    images_free(&p->images);
}

static int32_t draw(uint64_t *state, int32_t lo, int32_t hi) {
    return lo + (int32_t)((*state = random_key(*state, 0)) % (hi - lo + 1));
}

/* Most begin with one text, to share its pages; one of those has other positions, and must not. Few distinct tokens
 * give speculation something to guess from. */
static void make_prompts(Prompt *prompts, uint64_t seed, int32_t vocab) {
    for (int i = 0; i < PROMPTS; i++) {
        Prompt *p = &prompts[i];
        int32_t length = i == 0   ? 1
                         : i == 1 ? 2 * TILE
                                  : draw(&seed, 2, LONGEST_PROMPT),
                shared = i == 2 ? 0 : draw(&seed, TILE, LONGEST_PROMPT);
        *p = (Prompt){.score_from = i % 3 == 2 ? draw(&seed, 1, length) : INT32_MAX};
        p->sampling = (Sampling){.draws = i % 2,
                                 .temperature = 0.9,
                                 .top_p = 0.95,
                                 .min_p = 0.01,
                                 .repetition_penalty = i % 3 ? 1 : 1.3,
                                 .top_k = 20,
                                 .max_new_tokens = i == 5 ? 0 : draw(&seed, 1, MOST_NEW),
                                 .key = seed};
        for (int32_t j = 0; j < length; j++) {
            PUSH(&p->tokens, j < shared ? (int32_t)(random_bits(1, j) % vocab) : draw(&seed, 0, 3));
            PUSH(&p->positions, i == 4 && j > 10 ? j + 7 : j);
        }
    }
}

/* Puts one of the dump's images at this slot, if it fits. Returns where it ends. */
static int32_t put_image(Prompt *p, const Dump *dump, int file, int32_t slot) {
    static const char *const files[] = {"wide.jpg", "tall.png", "small.png", "large.webp"};
    const Processor *processor = &dump->config.processor;
    ImageFile image = {formatted("%s/images/%s", dump->folder, files[file])};
    REQUIRE(processor_measure(processor, image.path, &image.grid, &(Error){0}));
    int32_t end = slot + slots_of(processor, image.grid) * slot_tokens(processor);
    if (end > (int32_t)p->tokens.count) {
        free(image.path);
        return slot;
    }
    PUSH(&p->images.list, image);
    for (int32_t i = slot; i < end; i += slot_tokens(processor)) PUSH(&p->images.slots, i);
    for (int32_t i = slot; i < end; i++) p->tokens.at[i] = processor->image_token;
    return end;
}

/* None to three, some of them adjacent, from the first slot on or across the end of a page. There are so few ways that
 * some prompts have the same. */
static void put_images(Prompt *p, const Dump *dump, uint64_t *seed) {
    int32_t way = draw(seed, 0, 4), end = way == 4 ? 0 : TILE - 3;
    for (int i = 0; i < (int[]){0, 1, 1, 3, 2}[way]; i++) end = put_image(p, dump, (way + i) % 4, end + i % 2 * 3);
    if (dump->config.processor.placement == PLACE_AS_PREFIX) p->images.prefix = MIN(end + 9, (int32_t)p->tokens.count);
}

/* The top_tokens kernel takes a block-wide reduction for each place, so on the emulator, listing the whole of a vision
 * model's vocabulary would take as long as the model. There the op only copies each row's logits to where its list
 * would go, and the CPU ranks them afterwards. The text models still list theirs with the kernel. */
static void copy_logits(Backend *backend, Scored *top, int k, Tensor logits) {
    REQUIRE(k == logits.cols);
    Tensor lists = tensor_at(top, F32, logits.rows, k * (int64_t)(sizeof *top / sizeof(float)));
    RUN(backend, copy_rows, &(CopyRows){.to = tensor_cols(lists, 0, k), .from = logits, .count = logits.rows});
}

static void rank_copied_logits(Sequence *s, int32_t vocab) {
    SCRATCH_SCOPE;
    Backend *cpu = backend_cpu(1);
    float *logits = host_scratch(vocab, sizeof(float));
    for (size_t first = 0; first < s->top.count; first += vocab) {
        memcpy(logits, &s->top.at[first], vocab * sizeof(float));
        RUN(cpu, top_tokens, &s->top.at[first], vocab, tensor_at(logits, F32, 1, vocab));
    }
    backend_close(cpu);
}

/* New prompts arrive while others run. */
static EngineTotals run(Dump *dump, EngineSettings settings, const Prompt *prompts, Sequence *sequences, int count,
                        int first) {
    Engine engine;
    for (int i = 0; i < count; i++)
        settings.limits.longest_prefix = MAX(settings.limits.longest_prefix, prompts[i].images.prefix);
    Backend *backend = dump->target->backend;
    const Ops *plain = backend->ops;
    Ops copying = *plain;
    copying.top_tokens = copy_logits;
    bool ranks_on_cpu = dump->target->emulated && dump->config.vision;
    if (ranks_on_cpu) backend->ops = &copying;
    dump_engine(&engine, dump, settings);
    for (int n = 0; n < count; n++) {
        int i = (first + 3 * n) % count;
        sequences[i] = (Sequence){.sampling = &prompts[i].sampling,
                                  .images = dump->config.vision ? &prompts[i].images : NULL,
                                  .stem = prompts[i].stem,
                                  .top_count = settings.top_count};
        sequence_start(&sequences[i], &prompts[i].tokens, &prompts[i].positions, prompts[i].score_from,
                       (int32_t)prompts[i].sampling.max_new_tokens);
        if (!sequences[i].finish) engine_add(&engine, &sequences[i]);
        if (n % 3 == 2 && engine_unfinished(&engine)) engine_step(&engine);
    }
    while (engine_unfinished(&engine)) engine_step(&engine);
    REQUIRE(!engine.scheduler.pool.held);
    EngineTotals totals = engine.totals;
    engine_close(&engine);
    backend->ops = plain;
    for (int i = 0; ranks_on_cpu && i < count; i++) rank_copied_logits(&sequences[i], dump->config.vocab);
    return totals;
}

/* Log-probabilities after each of its tokens, from one forward pass with no cache. */
static float *uncached_logprobs(const Dump *dump, const Sequence *s, const Images *images) {
    int32_t count = (int32_t)s->tokens.count, vocab = dump->config.vocab, units = (int32_t)images->slots.count;
    Arena arena = {.peak = 16 << 20};
    Error err = {0};
    arena_reserve(&arena, dump->target->backend, "test", &err);
    Pixels **pixels = pixels_request(&dump->config, dump->target->type, images);
    pixels_wait(pixels, images, &err);
    must(&err);
    Batch batch = {0};
    batch_add(&batch, &dump->config,
              &(Chunk){.tokens = s->tokens.at,
                       .positions = s->positions.at,
                       .count = count,
                       .images = images,
                       .pixels = pixels,
                       .units = units});
    Tape tape = {.model = &dump->model,
                 .backend = dump->target->backend,
                 .arena = &arena,
                 .capacity = {.rows = count, .segments = 1, .head_rows = count, .units = MAX(units, 1)}};
    tape_begin(&tape, &batch, TAPE_EVALUATE);
    float *logits = host_copy(dump->target, lm_head_logits(&tape, decoder_forward(&tape), NULL, count));
    for (float *row = logits; row < logits + (size_t)count * vocab; row += vocab) {
        double sum = 0;
        for (int32_t i = 0; i < vocab; i++) sum += exp((double)row[i]);
        for (int32_t i = 0; i < vocab; i++) row[i] -= (float)log(sum);
    }
    tape_free(&tape);
    batch_free(&batch);
    arena_destroy(&arena);
    pixels_release(pixels, images);
    return logits;
}

static double error_of(const Dump *dump, const Sequence *s, const Prompt *prompt) {
    SCRATCH_SCOPE;
    if (s->failure || s->logprobs.count != (size_t)prompt->sampling.max_new_tokens ||
        sequence_unscored(s) != s->prompt_count || s->top.count != s->logprobs.count * dump->config.vocab)
        return INFINITY;
    int64_t vocab = dump->config.vocab;
    const float *all = uncached_logprobs(dump, s, &prompt->images);
    Floats got = {0}, want = {0};
    for (size_t i = 0; i < s->top.count; i++) {
        PUSH(&got, s->top.at[i].logprob);
        PUSH(&want, all[(s->prompt_count - 1 + i / vocab) * vocab + s->top.at[i].token]);
    }
    for (int32_t i = s->score_from; i < s->prompt_count; i++) {
        if (s->tokens.at[i] >= vocab) continue; /* an image token with no logit */
        PUSH(&got, s->scores.at[i - s->score_from]);
        PUSH(&want, all[(i - 1) * vocab + s->tokens.at[i]]);
    }
    double error = relative_error(got.at, want.at, (int64_t)got.count);
    free(got.at);
    free(want.at);
    return error;
}

/* The cached and the uncached pass may each be as far from exact as PyTorch's is: see
 * scripts/fixtures/dump_worst_errors.py. The statistic is "worst" or "median". */
static double limit_of(const Dump *dump, const char *statistic) {
    if (dump->target->type == F32) return 1e-5;
    Error err = {0};
    Json file = json_open("tests/dumps", "worst-errors.json", &err);
    Json errors = json_child(json_child(file, strrchr(dump->folder, '/') + 1), dtype_name(dump->target->type));
    double theirs = json_real(errors, statistic, 0, 0, 1);
    json_close(file);
    must(&err);
    REQUIRE(theirs > 0);
    return 2 * theirs;
}

/* Where RoPE follows a sequence's length, no one pass gives all of its steps. So the reference is the sequence run
 * alone, which dumps.c compares with transformers. */
static double error_beside(const Sequence *s, const Sequence *alone) {
    if (s->failure || s->logprobs.count != alone->logprobs.count || s->scores.count != alone->scores.count)
        return INFINITY;
    return (s->logprobs.count ? relative_error(s->logprobs.at, alone->logprobs.at, (int64_t)s->logprobs.count) : 0) +
           (s->scores.count ? relative_error(s->scores.at, alone->scores.at, (int64_t)s->scores.count) : 0);
}

static bool same_tokens(const Sequence *a, const Sequence *b) {
    return a->tokens.count == b->tokens.count && !memcmp(a->tokens.at, b->tokens.at, a->tokens.count * sizeof(int32_t));
}

/* For each kind of layer, of a pool that they share. A window needs two pages. */
static int32_t fewest_pages(const Config *c) {
    return config_reach(c) ? 2 : config_has_kind(c, LAYER_WINDOW) ? (PAGES_FOR_ONE + 2) / 2 : PAGES_FOR_ONE;
}

/* Makes all but two of them further samples of one. */
static void share_stem(Prompt *prompts, uint64_t *seed) {
    Prompt *first = &prompts[draw(seed, 1, PROMPTS - 1)];
    first->stem = &first->tokens;
    for (Prompt *p = prompts + 1; p < prompts + PROMPTS - 1; p++) {
        if (p == first) continue;
        Sampling own = p->sampling;
        prompt_free(p);
        *p = *first;
        p->sampling = own;
        p->score_from = INT32_MAX;
    }
}

static void test_any_schedule(Dump *dump, uint64_t seed, bool forks) {
    Prompt prompts[PROMPTS];
    Sequence together[PROMPTS], alone;
    make_prompts(prompts, seed, dump->config.vocab);
    SchedulerLimits limits = {.max_batch = draw(&seed, 1, PROMPTS),
                              .prefill_chunk = draw(&seed, 0, 1) ? draw(&seed, 5, 70) : 1000,
                              .speculate = draw(&seed, 0, 1) * draw(&seed, 1, 5)};
    int64_t pages = draw(&seed, 0, 2) ? draw(&seed, fewest_pages(&dump->config), 8) : 64;
    int32_t burst = draw(&seed, 1, 9), room = 0;
    if (dump->config.vision) {
        for (int i = 0; i < PROMPTS; i++) put_images(&prompts[i], dump, &seed);
        if (!dump->target->abridged && !draw(&seed, 0, 2)) limits.prefill_chunk = draw(&seed, 1, 3);
        room = draw(&seed, 2, 6);
    }
    if (forks) share_stem(prompts, &seed);
    run(dump,
        (EngineSettings){
            .limits = limits, .pages = pages, .images = room, .top_count = dump->config.vocab, .burst = burst},
        prompts, together, PROMPTS, draw(&seed, 0, PROMPTS));

    /* 16-bit activations round the two ways of computing apart, and that may tip a draw. */
    bool exact = dump->target->type == F32;
    double worst = 0, limit = limit_of(dump, "worst"), median_limit = limit_of(dump, "median");
    int different = 0, above_median = 0;
    for (int i = 0; i < PROMPTS; i++) {
        bool follows_length = rope_follows_length(dump->config.rope[LAYER_FULL]);
        double error = follows_length ? INFINITY : error_of(dump, &together[i], &prompts[i]);
        if (exact) {
            run(dump,
                (EngineSettings){
                    .limits = {.max_batch = 1, .prefill_chunk = 1000}, .pages = PAGES_FOR_ONE, .images = room},
                &prompts[i], &alone, 1, 0);
            different += !same_tokens(&together[i], &alone);
            if (follows_length) error = error_beside(&together[i], &alone);
            sequence_free(&alone);
        }
        if (isnan(error) || error > worst) worst = error;
        above_median += error > median_limit;
        sequence_free(&together[i]);
    }
    for (int i = 0; i < PROMPTS; i++) prompt_free(&prompts[i]);
    tap_ok(worst <= limit && above_median <= PROMPTS / 2 && !different,
           "%s: %sbatch %d, chunk %d, %d guesses, bursts of %d, %d pages "
           "(error %.1e, limit %.1e; %d above %.1e; %d drew otherwise)",
           dump->name, forks ? "forks, " : "", limits.max_batch, limits.prefill_chunk, limits.speculate, burst,
           (int)pages, worst, limit, above_median, median_limit, different);
}

static EngineTotals run_copies(Dump *dump, EngineSettings settings, int32_t length, int copies, int32_t new_tokens,
                               char **failure) {
    Prompt prompts[2] = {
        {.sampling = {.repetition_penalty = 1, .max_new_tokens = new_tokens}, .score_from = INT32_MAX}};
    for (int32_t i = 0; i < length; i++) PUSH(&prompts[0].tokens, i % 50);
    prompts[1] = prompts[0];
    Sequence sequences[2];
    EngineTotals totals = run(dump, settings, prompts, sequences, copies, 0);
    if (failure) *failure = formatted("%s", sequences[0].failure ? sequences[0].failure : "");
    for (int i = 0; i < copies; i++) sequence_free(&sequences[i]);
    free(prompts[0].tokens.at);
    return totals;
}

static void test_pairs(Dump *dump, int32_t window, int64_t want) {
    config_set_windows(&dump->config, window, 0, 1);
    int wrong = 0;
    for (int32_t chunk = 1; chunk <= 17; chunk += 4) {
        EngineSettings settings = {.limits = {.max_batch = 2, .prefill_chunk = chunk}, .pages = 2};
        wrong += run_copies(dump, settings, 16, 2, 1, NULL).attention_pairs != 2 * want * dump->config.layers;
        wrong += run_copies(dump, settings, 9, 1, 8, NULL).attention_pairs != want * dump->config.layers;
    }
    tap_equal(wrong, 0, "%s: 16 tokens with window %d see %d pairs, however they are chunked", dump->name, window,
              (int)want);
}

static void test_pages(Dump *dump) {
    char *failure;
    config_set_windows(&dump->config, 0, 0, 1);
    const EngineSettings roomy = {.limits = {.max_batch = 2, .prefill_chunk = 1000}, .pages = 8};
    const EngineSettings two_pages = {.limits = {.max_batch = 1, .prefill_chunk = 1000}, .pages = 2};
    tap_equal(run_copies(dump, roomy, 200, 2, 1, NULL).prompt_tokens, 200 + 200 % TILE,
              "%s: equal prompts compute their whole pages once", dump->name);
    run_copies(dump, two_pages, 120, 1, 20, &failure);
    tap_contains(failure, "at least 129 tokens, but the memory limit leaves room for 128",
                 "%s: a sequence that outgrows the whole cache fails, with the numbers", dump->name);
    free(failure);
    config_set_windows(&dump->config, 24, 0, 1);
    tap_equal(run_copies(dump, two_pages, 200, 1, 30, NULL).new_tokens, 30,
              "%s: a window gives pages back, so two hold any length", dump->name);
}

/* Two prompts of one text have the listed images, or NONE, at slots after the first page and after the second. */
static void test_sharing(Dump *dump, const int files[2][2], int pages, const char *what) {
    enum { LENGTH = 3 * TILE + 8 };
    Prompt prompts[2];
    Sequence sequences[2];
    for (int i = 0; i < 2; i++) {
        prompts[i] = (Prompt){.sampling = {.repetition_penalty = 1, .max_new_tokens = 2}, .score_from = INT32_MAX};
        for (int32_t j = 0; j < LENGTH; j++) PUSH(&prompts[i].tokens, 4 + j % 50);
        for (int k = 0; k < 2; k++)
            if (files[i][k] != NONE) put_image(&prompts[i], dump, files[i][k], (k + 1) * TILE + 1);
    }
    EngineSettings settings = {
        .limits = {.max_batch = 2, .prefill_chunk = 1000}, .pages = 8, .images = 4, .top_count = dump->config.vocab};
    int64_t computed = run(dump, settings, prompts, sequences, 2, 0).prompt_tokens;
    double error = error_of(dump, &sequences[0], &prompts[0]) + error_of(dump, &sequences[1], &prompts[1]);
    tap_ok(computed == 2 * LENGTH - pages * TILE && error <= limit_of(dump, "worst"),
           "%s: %s shares %d pages (%d tokens computed, error %.1e)", dump->name, what, pages, (int)computed, error);
    for (int i = 0; i < 2; i++) {
        sequence_free(&sequences[i]);
        prompt_free(&prompts[i]);
    }
}

/* Rounding depends on the batch, so the batch must not depend on how fast images are decoded. */
static void test_slow_images(Dump *dump) {
    enum { LENGTH = 3 * TILE };
    if (skip_if(dump->target->backend->device.asynchronous, "a GPU goes on while images are decoded")) return;
    Prompt prompt = {.sampling = {.repetition_penalty = 1}};
    for (int32_t j = 0; j < LENGTH; j++) PUSH(&prompt.tokens, 4 + j % 50);
    Sequence text = {.sampling = &prompt.sampling}, late = {.sampling = &prompt.sampling, .images = &prompt.images};
    sequence_start(&text, &prompt.tokens, &prompt.positions, INT32_MAX, 2);
    REQUIRE(put_image(&prompt, dump, 3, 1) > 1);
    sequence_start(&late, &prompt.tokens, &prompt.positions, INT32_MAX, 2);
    Engine engine;
    dump_engine(&engine, dump,
                (EngineSettings){.limits = {.max_batch = 2, .prefill_chunk = 1000}, .pages = 16, .images = 1});
    engine_add(&engine, &text);
    engine_add(&engine, &late);
    engine_step(&engine);
    tap_equal(engine.scheduler.running, 2, "%s: a step waits for an image that is still being decoded", dump->name);
    engine_close(&engine);
    sequence_free(&text);
    sequence_free(&late);
    prompt_free(&prompt);
}

/* With $TEST_SPLIT_SEEDS, the three types take a third of the numbered cases each. */
static bool is_left_to_another_type(const Target *target, int number) {
    const char *split = getenv("TEST_SPLIT_SEEDS");
    return skip_if(split && *split && number % 3 != (int)target->type, "TEST_SPLIT_SEEDS leaves it to another type");
}

/* A seed gives the same schedule in every type. An abridged target has time for one. */
static bool skips_seed(const Target *target, int seed) {
    return (seed != (int)target->type && too_slow(target)) || is_left_to_another_type(target, seed);
}

/* The emulator is slow, so each of its small targets takes one of the three ways for images to reach the text. */
static void test_images(const Target *target) {
    static const char *const names[] = {"mllama", "idefics3", "paligemma", "nanovlm", "nanovlm-222m"};
    static size_t turn;
    for (size_t i = 0; i < COUNT(names); i++) {
        Dump dump;
        dump_open(&dump, target, names[i], DUMP_TO_RUN);
        for (int seed = 0; seed < 16; seed++) {
            if (seed == 12 && i == 1) config_set_windows(&dump.config, 24, 0, 1); /* as with Mistral behind the tower */
            if (i != turn % 3 && too_slow(target)) continue;
            if (!skips_seed(target, seed)) test_any_schedule(&dump, random_key(i, seed), seed % 4 == 3);
        }
        if (!too_slow(target) && !is_left_to_another_type(target, (int)i)) {
            bool looks_ahead = config_has_kind(&dump.config, LAYER_CROSS);
            test_sharing(&dump, (int[2][2]){{0, 1}, {0, 1}}, 3, "the same text with the same images");
            test_sharing(&dump, (int[2][2]){{0, NONE}, {1, NONE}}, looks_ahead ? 0 : 1,
                         "the same text with another image");
            test_sharing(&dump, (int[2][2]){{0, NONE}, {0, 1}}, looks_ahead ? 0 : 2,
                         "the same text with one more image");
        }
        test_slow_images(&dump);
        dump_close(&dump);
    }
    turn++;
}

/* Keys that depend on a sequence's length, and keys that layers share. The scheduler is the same on every device. */
static void test_unusual_keys(const Target *target) {
    static const char *const names[] = {"phi3", "granite", "gemma4"};
    if (skip_if(is_gpu(&target->backend->device), "the CPU runs the schedules of unusual keys")) return;
    for (size_t i = 0; i < COUNT(names); i++) {
        Dump dump;
        dump_open(&dump, target, names[i], DUMP_TO_RUN);
        for (int seed = 0; seed < 24; seed++) test_any_schedule(&dump, random_key(100 + i, seed), seed % 4 == 3);
        dump_close(&dump);
    }
}

static void test_target(const Target *target) {
    const char *const names[] = {"gpt2", "mistral", "bloom", "qwen2", "gpt-oss", "llama"};
    for (size_t i = 0; i < COUNT(names); i++) {
        Dump dump;
        dump_open(&dump, target, names[i], DUMP_TO_RUN);
        for (int seed = 0; seed < 40; seed++)
            if (!skips_seed(target, seed)) test_any_schedule(&dump, random_key(COUNT(names) + i, seed), seed % 4 == 3);
        if (i == COUNT(names) - 1 && !too_slow(target)) {
            test_pairs(&dump, 0, 136);
            test_pairs(&dump, 4, 58);
            test_pages(&dump);
        }
        dump_close(&dump);
    }
    test_unusual_keys(target);
    test_images(target);
}

int main(void) {
    for_each_target(test_target);
    return tap_done();
}
