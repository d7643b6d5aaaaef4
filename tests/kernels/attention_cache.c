/* Attention behind a paged cache: decoding, chunks of a prompt, and both in one call. */
#include "tests/kernels/attention_cases.h"

/* Heads, key heads and head size come first. */
static const Case cases[] = {
    {"decoding", 2, 2, 64, {{1, .cached = 0}, {1, .cached = 15}, {1, .cached = 200}}, .sight = CAUSAL},
    {"decoding at the end of a page", 2, 2, 64, {{1, .cached = 63}, {1, .cached = 64}}, .sight = CAUSAL},
    {"groups of 2", 4, 2, 128, {{1, .cached = 150}, {1, .cached = 7}}, .sight = CAUSAL},
    {"groups of 3", 9, 3, 64, {{1, .cached = 70}}, .sight = CAUSAL},
    {"groups of 7", 14, 2, 64, {{1, .cached = 70}}, .sight = CAUSAL},
    {"groups of 8", 8, 1, 256, {{1, .cached = 150}}, .sight = CAUSAL},
    {"groups of 19", 38, 2, 16, {{1, .cached = 40}, {1, .cached = 600}}, .alibi = true, .sinks = true},
    {"more blocks than processors", 12, 6, 64, {{1, .cached = 255}, {1, .cached = 130}}, .sight = CAUSAL},
    {"the last 4 of 16", 2, 1, 32, {{4, .cached = 12}}, .sight = CAUSAL},
    {"the last 4 of 16, window of 4", 2, 1, 32, {{4, .cached = 12}}, WINDOW, .reach = 4},
    {"chunks", 1, 1, 64, {{150, .cached = 37}, {.rows = 20}, {64, .cached = 128}}, .sight = CAUSAL},
    {"pages given back", 2, 1, 64, {{1, .cached = 300}, {70, .cached = 227}, {1, .cached = 227}}, WINDOW, .reach = 100},
    {"pages given back, among NaN", 2, 1, 72, {{1, .cached = 300}, {70, .cached = 250}}, WINDOW, 100, .framed = true},
    {"mixed", 4, 2, 128, {{1, .cached = 90}, {35, .cached = 60}, {1, .cached = 3}, {.rows = 2}}, .framed = true},
    {"mixed, ALiBi and sinks", 2, 1, 64, {{70, .cached = 60}, {1, .cached = 90}}, .alibi = true, .sinks = true},
    {"empty spans", 2, 1, 64, {{1, .cached = 4}, {1, .cached = 900}, {5, .cached = 7}}, .sight = MOSTLY_EMPTY},
    {"empty spans, sinks", 2, 1, 64, {{1, .cached = 4}, {1, .cached = 30}}, MOSTLY_EMPTY, .sinks = true},
    {"cross", 2, 1, 64, {{1, 9, 200}, {70, 30, 150}}, .sight = SCATTERED},
    {"dropout", 2, 1, 64, {{1, .cached = 100}, {3, .cached = 70}}, .dropout = 0.25f},
    {"dropout in chunks", 2, 1, 128, {{140, .cached = 30}, {3, .cached = 70}}, .dropout = 0.25f},
    {"long chunks, pages given back",
     2,
     1,
     128,
     {{200, .cached = 330}, {9, .cached = 400}},
     WINDOW,
     130,
     .framed = true},
    {"split keys", 4, 1, 64, {{1, .cached = 2100}, {1, .cached = 2}}, .sight = CAUSAL},
    {"split keys, all extras", 2, 1, 128, {{1, .cached = 1500}}, WINDOW, 1111, .alibi = true, .sinks = true},
    {"split keys, huge scores", 2, 1, 256, {{1, .cached = 700}}, .sharpness = 50},
    {"wide, split keys", 8, 1, 512, {{1, .cached = 300}, {1, .cached = 2}}, .alibi = true, .sinks = true},
    {"wide, mixed, pages given back", 2, 1, 512, {{1, .cached = 90}, {20, .cached = 150}}, WINDOW, 40, .framed = true},
    {"soft cap", 4, 2, 128, {{1, .cached = 90}, {5, .cached = 60}}, .sight = CAUSAL, .cap = 1.5f},
    {"long", 32, 8, 128, {{1, .cached = 9000}, {100, .cached = 1000}, {1, .cached = 4095}}, .large = true},
};

static int pages_of(const Segment *s) { return (int)ceil_div(s->keys, TILE); }

static int32_t *shuffled(int count) {
    int32_t *order = host_scratch(count, sizeof *order);
    for (int i = 0; i < count; i++) {
        uint32_t other = random_bits(10, i) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

/* The sequences' keys or values in their pages. Unused slots hold numbers large enough to spoil any result. */
static Tensor paged(const Target *t, const Problem *p, const float *x, const int32_t *pages, int count, bool framed) {
    int64_t cols = kv_width(p);
    float *cache = host_random(t->type, cols * count * TILE, 1000, 11);
    for (const Segment *s = p->segments; s < p->segments + p->segment_count; pages += pages_of(s), s++)
        for (int j = 0; j < s->keys; j++)
            memcpy(cache + (pages[j / TILE] * TILE + j % TILE) * cols, x + (s->key_base + j) * cols, cols * sizeof *x);
    return filled(t, blank(t, (int64_t)count * TILE, cols, framed), cache);
}

static void give_back_unseen_pages(int32_t *pages, const Segment *s, const Span *spans) {
    int first_seen = s->keys + TILE;
    for (const Span *span = spans + s->row; span < spans + s->row + s->rows; span++)
        if (span->lo < span->hi) first_seen = MIN(first_seen, span->lo);
    for (int i = 0; i < MIN(first_seen / TILE, pages_of(s)); i++) pages[s->key_base + i] = NONE;
}

static Attention paged_call(const Target *t, const Problem *p, bool framed, DType cache_type) {
    Target cache = *t;
    cache.type = cache_type;
    Segment *segments = host_scratch(p->segment_count, sizeof *segments);
    int count = 0;
    for (int i = 0; i < p->segment_count; count += pages_of(p->segments + i++)) {
        segments[i] = p->segments[i];
        segments[i].key_base = count;
    }
    int32_t *pages = shuffled(count);
    Attention a = begin_call(t, p, framed);
    a.q = filled(t, blank(t, p->rows, width(p), framed), p->q);
    a.k = paged(&cache, p, p->k, pages, count, framed);
    a.v = paged(&cache, p, p->v, pages, count, framed);
    for (int i = 0; i < p->segment_count; i++) give_back_unseen_pages(pages, segments + i, p->spans);
    a.plan = device_plan(t, p, segments, true);
    a.plan.pages = device_copy(t, pages, count * sizeof *pages);
    return a;
}

static void check_case_in(const Target *t, const Case *c, DType cache_type) {
    SCRATCH_SCOPE;
    Problem p = make_problem(c, cache_type);
    Reference want = solve(&p);
    Attention a = paged_call(t, &p, c->framed, cache_type);
    a.decodes = c->head_size % 16 == 0; /* either is right, as all keys are uploaded */
    run_forward(t, &a);
    check_forward(t, c, &a, &want);
    if (c->framed) tap_ok(frame_is_intact(t, a.out), "%s: %s: nothing is written outside out", t->name, c->name);
}

static void check_case(const Target *t, const Case *c) { check_case_in(t, c, t->type); }

static void test_narrow_cache(const Target *t) {
    if (skip_if(is_gpu(&t->backend->device), "only the CPU has a cache of another type")) return;
    for (DType type = BF16; type <= F16; type++)
        check_case_in(t, &(Case){"a 16-bit cache", 4, 2, 20, {{1, .cached = 300}, {70, .cached = 9}}, .sight = CAUSAL},
                      type);
}

static void test_cases(const Target *t) {
    for (const Case *c = cases; c < cases + COUNT(cases); c++)
        if (!skips(t, c)) check_case(t, c);
}

static void test_head_sizes(const Target *t) {
    for (int size = 8; size <= MAX_HEAD_SIZE; size = next_head_size(size))
        check_case(t, &(Case){"every size", 4, 2, size, {{1, .cached = 300}}, .sight = CAUSAL});
}

/* With q = 0 every weight is 1, so a denominator is the count of keys seen. */
static void check_keys_seen(const Target *t, const Case *c, const float *want) {
    Problem p = make_problem(c, t->type);
    p.q = host_scratch((size_t)p.rows * width(&p), sizeof(float));
    Attention a = paged_call(t, &p, false, t->type);
    RUN(t->backend, attention, &a);
    float *seen = host_copy(t, tensor_at(a.lse, F32, 1, p.rows));
    for (int i = 0; i < p.rows; i++) seen[i] = roundf(expf(seen[i]));
    tap_close(seen, want, p.rows, 0, "%s: %s", t->name, c->name);
}

static void test_keys_seen(const Target *t) {
    Case one = {
        "one query behind n keys sees all n", 1, 1, 8, {{1, .cached = 15}, {1, .cached = 1024}}, .sight = CAUSAL};
    Case four = {"the last 4 of 16 see 13, 14, 15 and 16 keys", 1, 1, 8, {{4, .cached = 12}}, .sight = CAUSAL};
    check_keys_seen(t, &one, (const float[]){16, 1025});
    check_keys_seen(t, &four, (const float[]){13, 14, 15, 16});
}

/* As a step of generation calls it. With so many heads, the splits that `longest` asks for would not fit a workspace.
 */
static void test_call_sized_for_capacity(const Target *t) {
    Case c = {"spare capacity", 160, 5, 136, {{1, .cached = 20}, {1, .cached = 270}, {2, .cached = 5}},
              .sight = CAUSAL};
    Problem p = make_problem(&c, t->type);
    Attention a = paged_call(t, &p, false, t->type);
    a.lse = NULL;
    a.plan.longest = 1 << 20;
    RUN(t->backend, attention, &a);
    check_tensor(t, &c, "out", a.out, solve(&p).out, tolerance(t->type));
}

int main(void) {
    for_each_target(test_cases);
    for_each_target(test_head_sizes);
    for_each_target(test_narrow_cache);
    for_each_target(test_keys_seen);
    for_each_target(test_call_sized_for_capacity);
    for_emulated_hopper(test_cases);
    return tap_done();
}
