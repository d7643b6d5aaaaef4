/* The block's seam, on a made-up model with a full and a windowed layer: each placing of norms, and RoPE by kind. */
#include "model/forward.h"
#include "model/load.h"
#include "tests/support/dump.h"
#include "tests/support/tap.h"

#include <math.h>

enum { VOCAB = 24, LAYERS = 2, PROMPT = FEW_ROWS + 1, TOKENS = PROMPT + 2, LOGITS = TOKENS * VOCAB };

static const char *const place_names[] = {"pre-norm", "post-norm", "pre- and post-norm", "norm of the sum"};
static int32_t tokens[TOKENS + 1], positions[TOKENS];

typedef struct {
    const Target *target;
    char name[256];
    TensorNames names;
    Config config;
    Model model;
    Trainer trainer;
} Net;

static void net_open(Net *net, const Target *target, DType type, NormPlaces places) {
    static const char json[] = "{\"model_type\": \"llama\", \"vocab_size\": 24, \"hidden_size\": 16, "
                               "\"intermediate_size\": 24, \"num_hidden_layers\": 2, \"num_attention_heads\": 2, "
                               "\"num_key_value_heads\": 1, \"attention_bias\": true, \"initializer_range\": 0.2}";
    Error err = {0};
    *net = (Net){.target = target, .names = llama_names};
    snprintf(net->name, sizeof net->name, "%s on %s", place_names[places], target->name);
    net->names.modules[ROLE_ATTENTION_POST_NORM][0] = "attention_post_norm";
    net->names.modules[ROLE_MLP_POST_NORM][0] = "mlp_post_norm";
    Config *c = &net->config;
    config_read(c, json_parse(json, strlen(json), "config", 0, &err), "config", &err);
    must(&err);
    c->names = &net->names;
    c->norm_places = places;
    c->embedding_scale = 5; /* a stream near 1 from the start, or a block with no pre-norm has almost no signal */
    config_set_windows(c, 5, 0, 2);
    c->rope[LAYER_WINDOW] = (Rope){.theta = 3};
    model_open(&net->model, c, target->backend, (ModelOptions){.compute = type, .trains = true, .frozen_type = type},
               NULL, NULL, &err);
    trainer_open(&net->trainer, &net->model, (OptimizerSettings){.kind = OPTIMIZER_ADAMW, .eps = 1, .loss_scale = 1});
    trainer_plan(&net->trainer, (MicroBatch){.tokens = TOKENS, .sequences = 1, .recomputed_blocks = 1});
    trainer_reserve(&net->trainer, 0, &err);
    must(&err);
    batch_add(trainer_only_batch(&net->trainer), c,
              &(Chunk){.tokens = tokens, .positions = positions, .targets = tokens + 1, .count = TOKENS});
}

static void net_close(Net *net) {
    trainer_close(&net->trainer);
    model_close(&net->model);
    config_free(&net->config);
}

/* ---- Gradients ---- */

/* One for each weight. */
static float **gradients(Net *net) {
    float **all = host_scratch(net->model.weight_count, sizeof *all);
    trainer_step(&net->trainer, (TrainStep){.part = STEP_GRADIENTS}, NULL);
    for (int i = 0; i < net->model.weight_count; i++) all[i] = host_copy(net->target, net->model.weights[i].gradient);
    trainer_step(&net->trainer, (TrainStep){.part = STEP_UPDATE}, NULL);
    return all;
}

static double loss_after_moving(Net *net, Tensor weight, const float *direction, double distance) {
    SCRATCH_SCOPE;
    float *values = host_copy(net->target, weight);
    for (int64_t i = 0; i < weight.rows * weight.cols; i++) values[i] += (float)distance * direction[i];
    RUN(net->target->backend, upload, weight.data, values, tensor_bytes(weight));
    return trainer_step(&net->trainer, (TrainStep){0}, NULL).loss_sum / TOKENS;
}

/* Along a weight's gradient, the loss's slope is that gradient's norm. */
static void test_finite_differences(Net *net) {
    const double step = 5e-3;
    float **all = gradients(net);
    double worst = 0;
    for (int i = 0; i < net->model.weight_count; i++) {
        Tensor weight = net->model.weights[i].master;
        double norm = 0;
        for (int64_t j = 0; j < weight.rows * weight.cols; j++) norm = hypot(norm, all[i][j]);
        double ahead = loss_after_moving(net, weight, all[i], step / norm);
        double behind = loss_after_moving(net, weight, all[i], -2 * step / norm);
        loss_after_moving(net, weight, all[i], step / norm);
        double error = fabs((ahead - behind) / (2 * step) / norm - 1);
        if (!(error <= worst) && !isnan(worst)) worst = error;
    }
    tap_ok(worst < 5e-3, "%s: each weight's gradient matches finite differences (%.1e at worst)", net->name, worst);
}

/* In 16 bits a post-norm's input is cast, which fp32 never does. */
static void test_narrow_gradients(Net *net) {
    Net wide;
    net_open(&wide, net->target, F32, net->config.norm_places);
    float **got = gradients(net), **want = gradients(&wide);
    double worst = 0;
    for (int i = 0; i < net->model.weight_count; i++) {
        double error = relative_error(got[i], want[i], wide.model.weights[i].rows * wide.model.weights[i].cols);
        if (!(error <= worst) && !isnan(worst)) worst = error;
    }
    tap_ok(worst < 0.1, "%s: each weight's gradient is near fp32's (%.1e at worst)", net->name, worst);
    net_close(&wide);
}

/* ---- Logits ---- */

/* From one pass, or through a KV cache: a prompt too long to be fused, and then a token at a time. */
static float *logits_of(const Net *net, bool cached) {
    static const int32_t pages[] = {0, 1};
    const Config *c = &net->config;
    Arena arena = {.peak = 1 << 20};
    REQUIRE(arena_reserve(&arena, net->target->backend, "test", &(Error){0}));
    Tape tape = {.model = &net->model,
                 .backend = net->target->backend,
                 .arena = &arena,
                 .capacity = {.rows = TOKENS, .segments = 1, .pages = 1, .head_rows = TOKENS}};
    tape.cache = arena_tensor(&arena, compute_type(&tape), (int64_t)LAYERS * TILE, 2L * c->kv_heads * c->head_size);
    float *all = host_scratch(LOGITS, sizeof *all);
    for (int32_t first = 0, count = cached ? PROMPT : TOKENS; first < TOKENS; first += count, count = 1) {
        Chunk chunk = {.tokens = tokens + first, .positions = positions + first, .count = count, .cached = first};
        if (cached) chunk.pages[LAYER_FULL] = &pages[0];
        if (cached) chunk.pages[LAYER_WINDOW] = &pages[1];
        Batch batch = {0};
        batch_add(&batch, c, &chunk);
        tape_begin(&tape, &batch, !cached ? TAPE_EVALUATE : first ? TAPE_DECODE : TAPE_PREFILL);
        Var *x = decoder_forward(&tape);
        Tensor logits = lm_head_logits(&tape, x, NULL, count);
        memcpy(all + (int64_t)first * VOCAB, host_copy(net->target, logits), sizeof *all * count * VOCAB);
        tape_release(&tape, logits);
        tape_drop(&tape, x);
        tape_end(&tape);
        batch_free(&batch);
    }
    REQUIRE(arena.taken.count == 1);
    tape_free(&tape);
    arena_destroy(&arena);
    return all;
}

static void test_cache(const Net *net, const float *want) {
    enum { PREFILLED = PROMPT * VOCAB };
    const float *got = logits_of(net, true);
    double rounding = net->target->type == F32 ? 1e-5 : net->target->type == F16 ? 4e-3 : 3e-2;
    tap_close(got, want, PREFILLED, rounding, "%s: prefill gives the uncached logits", net->name);
    tap_close(got + PREFILLED, want + PREFILLED, LOGITS - PREFILLED, rounding, "%s: decoding gives the uncached logits",
              net->name);
}

static const Ops *real_ops;
static int fused_ops, fused_parts;

static void counted_fused_linear(Backend *backend, const FusedLinear *op) {
    fused_ops++;
    fused_parts += !!op->norm.weight.data + !!op->cos_sin.data + !!op->cache.data + op->activates + op->adds;
    real_ops->fused_linear(backend, op);
}

/* With a pre-norm, a block's first matmuls take two norms, RoPE, the cache write and the activation. Without, they take
 * all but the norms. With no post-norm, its last ones take the two additions. The head takes the final norm. */
static void test_fusion(const Net *net) {
    static const int parts_in_block[] = {7, 3, 5, 5};
    Backend *backend = net->target->backend;
    real_ops = backend->ops;
    Ops counting = *real_ops;
    counting.fused_linear = counted_fused_linear;
    backend->ops = &counting;
    fused_ops = fused_parts = 0;
    logits_of(net, true);
    backend->ops = real_ops;
    int64_t blocks = (int64_t)(TOKENS - PROMPT) * LAYERS, heads = net->model.final_norm.weight ? TOKENS - PROMPT : 0;
    tap_equal(fused_ops, heads + blocks * 4, "%s: decoding fuses each matmul that it can", net->name);
    tap_equal(fused_parts, heads + blocks * parts_in_block[net->config.norm_places],
              "%s: fused matmuls take all their neighbours", net->name);
}

/* The weights stay as they are, so that only the property differs. */
static void check_norm(const Net *net, const float *with, Module *norm, bool wanted, const char *name) {
    Module kept = *norm;
    *norm = (Module){0};
    double change = relative_error(logits_of(net, false), with, LOGITS);
    *norm = kept;
    tap_ok(wanted ? change > 0.01 : !kept.weight, "%s: %s %s", net->name, name,
           wanted ? "changes the logits" : "is absent");
}

static void test_properties_matter(Net *net, const float *with) {
    NormPlaces places = net->config.norm_places;
    bool pre = places == PRE_NORM || places == PRE_AND_POST_NORM,
         post = places == POST_NORM || places == PRE_AND_POST_NORM;
    Block *b = &net->model.blocks[0];
    check_norm(net, with, &b->mixer.pre_norm, pre, "the mixer's pre-norm");
    check_norm(net, with, &b->mlp.pre_norm, pre, "the MLP's pre-norm");
    check_norm(net, with, &b->mixer.post_norm, post, "the mixer's post-norm");
    check_norm(net, with, &b->mlp.post_norm, post, "the MLP's post-norm");
    net->config.rope[LAYER_WINDOW].theta = 0;
    tap_ok(relative_error(logits_of(net, false), with, LOGITS) > 0.01,
           "%s: the windowed layer's own RoPE changes the logits", net->name);
}

static void test(const Target *target) {
    Device *device = &target->backend->device;
    device->fused_rows = MIN(device->fused_rows, FEW_ROWS); /* so that a short prompt takes the plain ops */
    for (NormPlaces places = PRE_NORM; places <= SUM_NORM; places++) {
        SCRATCH_SCOPE;
        Net net;
        net_open(&net, target, target->type, places);
        bool on_cpu = !is_gpu(device);
        if (on_cpu) test_finite_differences(&net);
        if (target->type != F32) test_narrow_gradients(&net);
        const float *logits = logits_of(&net, false);
        test_cache(&net, logits);
        if (device_fuses(device, target->type, 1, net.config.width)) test_fusion(&net);
        if (on_cpu) test_properties_matter(&net, logits);
        net_close(&net);
    }
}

int main(void) {
    for (int i = 0; i <= TOKENS; i++) tokens[i] = (int32_t)(random_bits(1, i) % VOCAB);
    for (int i = 0; i < TOKENS; i++) positions[i] = i;
    for_each_target(test);
    return tap_done();
}
