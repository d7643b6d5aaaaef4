#include "cli/setup.h"

#include "base/progress.h"
#include "kernels/cpu/level.h"
#include "kernels/cpu/machine.h"
#include "model/probe.h"

#include <ctype.h>
#include <unistd.h>

/* Left free on a GPU for the code that the driver and cuBLASLt load as they go. */
enum { GPU_HEADROOM_BYTES = 384 << 20 };

int setup_parse_gpu(const char *device) {
    if (!strcmp(device, "cpu") || !strcmp(device, "auto")) return NONE;
    if (!strcmp(device, "cuda")) return 0;
    char *end = NULL;
    bool numbered = !strncmp(device, "cuda:", 5) && isdigit((unsigned char)device[5]);
    long ordinal = numbered ? strtol(device + 5, &end, 10) : 0;
    if (!numbered || *end || ordinal > 999) usage_error("--device takes auto, cpu, cuda or cuda:N, not \"%s\"", device);
    return (int)ordinal;
}

/* Ranks share a machine's cores, unless their launcher has given each its own. 0 is all that the process may use. */
static int cpu_threads(const Setup *setup) {
    if (setup->args->threads != UNSET) return (int)setup->args->threads;
    int fair = MAX((int)sysconf(_SC_NPROCESSORS_ONLN) / setup->request.launch.local_ranks, 1);
    return fair < thread_pool_cores() ? fair : 0;
}

/* OpenBLAS hangs if ulimit -v denies it a buffer. Asked only now: later, what the threads have mapped counts twice. */
static Backend *open_cpu(const Setup *setup) {
    Backend *cpu = backend_cpu(cpu_threads(setup));
    thread_pool_resize(cpu->device.processors);
    if (machine_addresses_left() < 0) exit_for_lack_of("address space: raise ulimit -v, or lower --threads");
    return cpu;
}

static Backend *open_backend(const Setup *setup, Error *err) {
    const char *device = setup->request.device;
    const Launch *launch = &setup->request.launch;
    Error why_none = {0};
    int ordinal = setup_parse_gpu(device), gpus = !strcmp(device, "cpu") ? 0 : cuda_device_count(&why_none);
    bool sees_only_its_own = gpus == 1 && launch->local_ranks == 1; /* as under Slurm */
    if (gpus && !strchr(device, ':')) return backend_cuda(sees_only_its_own ? 0 : launch->local_rank, err);
    if (ordinal == NONE && failed(&why_none) && cuda_driver_fails()) note("no GPU is used: %s", why_none.message);
    if (ordinal == NONE) return open_cpu(setup);
    if (ordinal < gpus) return backend_cuda(ordinal, err);
    if (!gpus) fail(err, NULL, 0, "--device %s: there is no GPU to use: %s", device, why_none.message);
    fail(err, NULL, 0, "--device %s: the GPUs here are numbered 0 to %d", device, gpus - 1);
    return NULL;
}

bool setup_open_device(Setup *setup, Error *err) {
    if (!level_chosen(err)) return false;
    setup->backend = open_backend(setup, err);
    if (!setup->backend) return false;
    setup->backend->deterministic = setup->request.deterministic;
    if (setup->request.trains && is_gpu(&setup->backend->device) && setup->args->dtype != DTYPE_FP32)
        for (const Config *c = &setup->config; c; c = c->vision) RUN(setup->backend, check_epilogues, c->activation);
    setup_measure_memory(setup, 0);
    return true;
}

void setup_measure_memory(Setup *setup, size_t set_aside) {
    const SetupArgs *args = setup->args;
    Backend *backend = setup->backend;
    size_t free_bytes = backend->ops->bytes_free(backend) + backend->device.workspace_bytes;
    if (is_gpu(&backend->device)) free_bytes -= MIN(free_bytes, GPU_HEADROOM_BYTES + set_aside);
    if (!is_gpu(&backend->device)) free_bytes /= setup->request.launch.local_ranks;
    setup->memory_limit = args->memory_limit ? MIN(args->memory_limit, free_bytes) : free_bytes;
}

static bool choose_precision(ModelOptions *options, const Device *device, DTypeChoice choice, Error *err) {
    DType automatic = !is_gpu(device) ? F32 : device->capability >= 80 ? BF16 : F16;
    DType type = choice == DTYPE_AUTO ? automatic : choice == DTYPE_FP32 ? F32 : choice == DTYPE_FP16 ? F16 : BF16;
    options->fp8 = choice == DTYPE_FP8 && options->trains;
    options->compute = is_gpu(device) ? type : F32;
    options->frozen_type = type;
    options->narrows_cache = !is_gpu(device) && choice != DTYPE_FP32 && (type != F32 || options->quantized);
    options->keeps_stored_types = !is_gpu(device) && choice == DTYPE_AUTO;
    options->dithers = choice == DTYPE_AUTO;
    if (choice == DTYPE_FP8 && device->old_library)
        return fail(
            err, NULL, 0,
            "--dtype fp8: this cuBLAS has none for the %s; Ada needs that of CUDA 12.1 Update 1, and Blackwell of 12.8",
            device->name);
    if (choice == DTYPE_FP8 && !device_has_fp8(device))
        return fail(err, NULL, 0, "--dtype fp8 needs an Ada or Hopper GPU or later, and this is %s",
                    is_gpu(device) ? device->name : "the CPU");
    if (!is_gpu(device) && options->trains && type == F16)
        return fail(err, NULL, 0, "--dtype fp16 needs a GPU: the CPU trains in fp32 or bf16");
    if (is_gpu(device) && type == BF16 && automatic != BF16)
        return fail(err, NULL, 0, "--dtype bf16 needs an Ampere GPU or later: use fp16 on the %s", device->name);
    return true;
}

/* The head is left alone in training, and where the model is to be exactly bitsandbytes'. */
static bool choose_quantization(ModelOptions *options, const Setup *setup, ModelUse use, Error *err) {
    const SetupArgs *args = setup->args;
    if (args->quantize == QUANTIZE_NONE) return true;
    const WeightFormat *format = weight_format(args->quantize == QUANTIZE_INT8 ? Q8 : NF4);
    options->quantized = format;
    options->keeps_head = use != USE_TO_GENERATE || (format->type == NF4 && args->dtype == DTYPE_FP32);
    if (options->trains && !setup->lora.rank)
        return fail(err, NULL, 0, "--quantize freezes the model's matrices, so training needs --lora-rank");
    if (is_gpu(&setup->backend->device) && format->cpu_only & (FOR_LINEAR | (options->trains ? FOR_BACKWARD : 0)))
        return fail(err, NULL, 0, "--quantize %s has no GPU kernels%s: leave it out, or use --device cpu",
                    dtype_name(format->type), format->cpu_only & FOR_LINEAR ? "" : " for training");
    return true;
}

static Rounding rounding_of(ModelOptions options, DTypeChoice choice) {
    if (choice == DTYPE_FP32) return ROUND_NEVER;
    return options.trains && choice == DTYPE_BF16 ? ROUND_ALWAYS : ROUND_WITH_NARROW_WEIGHTS;
}

static bool open_with(Model *model, Setup *setup, ModelOptions options, Error *err) {
    Lora *lora = setup->lora.rank ? &setup->lora : NULL;
    const char *folder = setup->reads_weights ? setup->folder : NULL;
    if (!model_open(model, &setup->config, setup->backend, options, folder, lora, err)) return false;
    return !lora || !folder || !setup->request.needs_weights ||
           model_identify_base(model, lora, !setup->args->base, err);
}

/* Whether bf16 would round any of the matrices that the files hold. */
static bool is_finer_than_bf16(const Model *model) {
    EACH_WEIGHT (w, model) {
        EACH_PIECE (piece, w) {
            DType type;
            bool counts = !w->is_vector && !w->is_adapter && piece->stored[0];
            if (counts && stored_type(piece->stored[0], &type) && type != BF16) return true;
        }
    }
    return false;
}

/* What a fine-tune has changed lies below bf16's steps, so such a model runs in fp16, if a trial shows that it can. */
static bool prefer_fp16(Model *model, Setup *setup, ModelOptions options, Error *err) {
    if (options.trains || options.compute != BF16 || setup->args->dtype != DTYPE_AUTO || setup->config.overflows_fp16 ||
        !is_finer_than_bf16(model) || model_weight_bytes(model) > setup->memory_limit)
        return true;
    ModelOptions finer = options;
    finer.compute = finer.frozen_type = F16;
    bool finite = false;
    model_close(model);
    if (!open_with(model, setup, finer, err) || !model_load(model, 0, err) || !model_probe(model, &finite, err))
        return false;
    if (finite) return true;
    model_close(model);
    return open_with(model, setup, options, err);
}

/* Bit t is set if some block has a matrix of type t whose matmuls the CPU rounds. */
static unsigned rounded_types(const Model *model) {
    unsigned types = 0;
    EACH_WEIGHT (w, model)
        if (w->group == GROUP_BLOCK_MATRICES && cpu_rounds_with(model->backend, w->parts[0]))
            types |= 1u << w->parts[0].type;
    return types;
}

/* Attention is no coarser than the weights, of which only those in fp16 are finer than bf16. */
static void round_attention_too(Model *model) {
    unsigned rounded = rounded_types(model);
    model->options.narrows_cache |= rounded != 0;
    cpu_allow_bf16_attention(model->backend, rounded & ~(1u << F16));
}

bool setup_open_model(Model *model, Setup *setup, ModelUse use, Error *err) {
    ModelOptions options = {.trains = use == USE_TO_TRAIN};
    options.sharding = (Sharding){setup->request.launch.rank, setup->request.launch.ranks, setup->args->shard_weights};
    memcpy(options.frozen, setup->frozen, sizeof options.frozen);
    if (!is_gpu(&setup->backend->device)) cpu_allow_rounding(setup->backend, rounding_of(options, setup->args->dtype));
    if (!choose_quantization(&options, setup, use, err) ||
        !choose_precision(&options, &setup->backend->device, setup->args->dtype, err) ||
        !open_with(model, setup, options, err) || !prefer_fp16(model, setup, options, err))
        return false;
    if (!is_gpu(&setup->backend->device)) round_attention_too(model);
    backend_warm_up(setup->backend, model->options.compute, setup->config.width);
    return true;
}

void setup_note(const Setup *setup, const Model *model) {
    const Device *device = &model->backend->device;
    const WeightFormat *quantized = model->options.quantized;
    note("model: %s (%s, %s parameters%s%s%s)", setup->args->model, model->config->family->model_type,
         count_label((double)model_parameter_count(model, false)).text, quantized ? " in " : "",
         quantized ? quantized->title : "", setup->args->from_scratch ? ", from scratch" : "");
    if (model->lora)
        note("adapter: rank %d, %s parameters, on %s", model->lora->rank,
             count_label((double)model_parameter_count(model, true)).text, setup->base_name);
    if (model->options.sharding.ranks > 1)
        note("ranks: %d, which share the optimizer%s", model->options.sharding.ranks,
             model->options.sharding.fsdp ? " and the blocks' weights and gradients" : "");
    if (is_gpu(device)) note("device: cuda, %s, in %s", device->name, precision_name(model->options));
    if (!is_gpu(device))
        note("device: cpu, %d thread%s, %s, in fp32%s", device->processors, device->processors > 1 ? "s" : "",
             cpu_level(model->backend)->name, rounded_types(model) ? " with rounded matmuls" : "");
}
