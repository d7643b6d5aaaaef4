/* ./train: a Hugging Face model folder and some data go in, and a trained folder comes out. */
#include "base/interrupt.h"
#include "base/progress.h"
#include "base/startup.h"
#include "cli/train/data.h"
#include "cli/train/objective.h"

/* clang-format off */
static TrainArgs args = {
    .seq_len = UNSET, .val_split = NAN, .show_data = UNSET,
    .steps = UNSET, .epochs = NAN, .max_hours = INFINITY, .batch_size = UNSET,
    .save_every = UNSET, .keep = 2, .patience = UNSET, .eval_every = UNSET, .eval_tokens = UNSET,
    .lr = NAN, .lr_schedule = SCHEDULE_COSINE, .warmup_steps = UNSET, .beta1 = 0.9, .beta2 = NAN, .eps = 1e-8,
    .weight_decay = NAN, .grad_clip = 1, .dropout = NAN, .loss_scale = 65536,
    .lora_rank = UNSET, .lora_alpha = NAN, .lora_dropout = NAN, .gpus = 1, .rank_timeout_s = 600,
    .micro_batch_tokens = UNSET, .images_per_row = 1,
    .beta = NAN, .undesirable_weight = NAN, .group_size = UNSET, .max_new_tokens = UNSET, .temperature = NAN,
    .reward_timeout_s = NAN,
};

static bool picks_best(void) { return keeps_best(&args); }
/* At a constant learning rate, no step depends on how many there will be. */
static bool rate_decays(void) { return args.lr_schedule != SCHEDULE_CONSTANT; }

/* --resume refuses a change to any option whose row has no `may_change`. Options that pick the model or shape the data
 * have one, since fingerprints of those two are compared instead. */
static const Option options[] = {
    {.help = "Dataset"},
    {"data", "FILE...", "rows in JSON Lines, CSV or TSV; texts; llm.c .bin token shards; or folders",
     .strings = &args.data, .may_change = PER_MACHINE},
    {"data-weights", "3,1", "the share of the sequences that each of --data gives", .string = &args.data_weights},
    {"val-data", "FILE...", "the same, for the validation loss", .strings = &args.val_data, .may_change = PER_MACHINE},
    {"val-split", "X", "or hold out this share of --data; from 1 up, this many sequences",
     .real = &args.val_split, .min = 1e-12, .instead_of = "val-data"},
    {"seq-len", "N", "longest sequence (default: the longest row; at most 2048 for documents)",
     .integer = &args.seq_len, .min = 1, .may_change = ON_RESUME},
    {"chat", NULL, "a prompt and a completion become a user's turn and an assistant's", .flag = &args.chat,
     .may_change = ON_RESUME},
    {"train-on", "assistant|last|all", "which turns of a chat are learned in SFT",
     .choice = &setup_args.train_on, .may_change = ON_RESUME},
    {"add-tokens", "A,B", "new special tokens, with embeddings that train, also under LoRA", .string = &args.add_tokens},
    {"no-shuffle", NULL, "take sequences in file order", .flag = &args.no_shuffle},
    {"show-data", "N", "print the first sequences, learned tokens marked, and stop",
     .integer = &args.show_data, .min = 1},

    {.help = "Steps"},
    {"steps", "N", "optimizer steps; the data repeats as needed",
     .integer = &args.steps, .may_change = ON_RESUME, .unless = rate_decays},
    {"epochs", "N", "passes over the data (default: 3; up to 10 for a tiny set; 1 if large or from scratch)",
     .real = &args.epochs, .max = 1e6, .may_change = ON_RESUME, .instead_of = "steps"},
    {"max-hours", "H", "save and stop after this long", .real = &args.max_hours, .may_change = ON_RESUME},
    {"batch-size", "N", "sequences, pairs or prompts in a step, over all GPUs (default: 4 to 32, by the data's size)",
     .integer = &args.batch_size, .min = 1},
    {"deterministic", NULL, "reproducible: reruns on a GPU give the same bits, and take longer",
     .flag = &args.deterministic, .may_change = ON_RESUME},

    {.help = "Output"},
    {"out", "DIR", "where the trained model goes", .string = &args.out, .may_change = PER_MACHINE},
    {"overwrite", NULL, "replace the model that --out holds, once the new one is whole", .flag = &args.overwrite},
    {"resume", NULL, "go on from the newest checkpoint in --out", .flag = &args.resume, .instead_of = "overwrite"},
    {"gguf", "none|f16|bf16|q8_0", "also save model.gguf, for llama.cpp; with --steps 0 and no data, only that",
     .choice = &args.gguf, .may_change = ON_RESUME, .unless = picks_best},
    {"save-every", "N", "steps between checkpoints; 0 for none (default: 15 minutes)",
     .integer = &args.save_every, .may_change = ON_RESUME},
    {"keep", "N", "checkpoints to keep", .integer = &args.keep, .min = 1, .may_change = ON_RESUME},
    {"keep-best", NULL, "--out gets the model with the lowest validation loss", .flag = &args.keep_best},
    {"patience", "N", "early stopping: end after N validations with no new best; implies --keep-best",
     .integer = &args.patience, .min = 1},
    {"eval-every", "N", "steps between validations, besides those at the start and the end (default: a tenth of all)",
     .integer = &args.eval_every, .may_change = ON_RESUME, .unless = picks_best},
    {"eval-tokens", "N", "validate on about this many tokens (default: all)",
     .integer = &args.eval_tokens, .min = 1, .max = 1e18, .may_change = ON_RESUME, .unless = picks_best},
    {"eval-only", NULL, "print the validation loss, perplexity and accuracy, and stop", .flag = &args.eval_only},
    {"sample-every", "N", "steps between samples; 0 for none", .integer = &args.sample_every, .may_change = ON_RESUME},

    {.help = "Optimizer"},
    {"optimizer", "adamw|muon", "Muon leaves embeddings, head and vectors to AdamW", .choice = &args.optimizer},
    {"lr", "RATE", "peak learning rate (default: 2e-5 for 7B, more if smaller; LoRA 10x; from scratch 6e-4)",
     .real = &args.lr, .max = 1e30},
    {"lr-schedule", "constant|linear|cosine|wsd", "the learning rate after the warm-up", .choice = &args.lr_schedule},
    {"warmup-steps", "N", "steps up to the peak (default: 5% of all; from scratch 3%)", .integer = &args.warmup_steps},
    {"beta1", "X", "AdamW's momentum", .real = &args.beta1, .max = 0.999999},
    {"beta2", "X", "its second moment's (default 0.999; from scratch 0.95)", .real = &args.beta2, .max = 0.999999},
    {"eps", "X", "AdamW's epsilon", .real = &args.eps, .min = 1e-30, .max = 1},
    {"weight-decay", "X", "on matrices only (default 0; from scratch 0.1)", .real = &args.weight_decay, .max = 1e3},
    {"grad-clip", "X", "largest gradient norm; 0 for no clipping", .real = &args.grad_clip, .max = 1e30},
    {"dropout", "P", "in place of the config's rates (from scratch 0)", .real = &args.dropout, .max = 0.99},
    {"loss-scale", "X", "where the dynamic loss scale of fp16 mixed precision starts",
     .real = &args.loss_scale, .min = 1, .max = 1e18, .may_change = ON_RESUME},

    {.help = "Post-training (rows with \"chosen\" and \"rejected\" train by DPO, and rows with a \"label\" by KTO)"},
    {"objective", "auto|sft|dpo|kto|grpo|distillation", "auto follows the rows and flags; sft leaves false rows out",
     .choice = &args.objective, .may_change = ON_RESUME},
    {"beta", "X", "how near the first model to stay (default: 0.1 in DPO and KTO; 0 for GRPO's KL term)",
     .real = &args.beta, .max = 1e3},
    {"undesirable-weight", "X", "KTO: the weight of a row whose label is false (default 1)",
     .real = &args.undesirable_weight, .min = 1e-6, .max = 1e6},
    {"reward", "none|exact|number", "GRPO: reward an answer that equals the row's own, or whose last number does",
     .choice = &args.reward},
    {"reward-command", "CMD", "GRPO: a shell command that reads a JSON line for each sample, and answers with a number",
     .string = &args.reward_command, .may_change = PER_MACHINE},
    {"reward-timeout", "SECONDS", "how long it may take over one answer (default 300)",
     .real = &args.reward_timeout_s, .min = 1e-3, .may_change = ON_RESUME},
    {"teacher", "DIR|HUB_ID", "distillation: learn this model's probabilities, on the rows' answers or on sampled ones",
     .string = &args.teacher, .may_change = PER_MACHINE},
    {"teacher-quantize", "none|int8|nf4", "hold its matrices in few bits", .choice = &args.teacher_quantize},
    {"group-size", "N", "answers sampled for each prompt (default: 8 in GRPO; 1 in distillation)",
     .integer = &args.group_size, .min = 1, .max = MAX_SAMPLES},
    {"max-new-tokens", "N", "the longest sampled answer (default 512)", .integer = &args.max_new_tokens, .min = 1},
    {"temperature", "X", "of sampling, and of the logits in the loss (default 1)",
     .real = &args.temperature, .min = 0.01, .max = 100},

    {.help = "LoRA"},
    {"lora-rank", "N", "train an adapter of this rank, and freeze the model", .integer = &args.lora_rank, .max = 4096},
    {"lora-alpha", "X", "its scale is alpha / rank (default: twice the rank)", .real = &args.lora_alpha, .min = 1e-6},
    {"lora-dropout", "P", "dropout of each adapted layer's input (default 0, or the stored adapter's)",
     .real = &args.lora_dropout, .max = 0.99},
    {"lora-targets", "NAME,...", "such as q_proj,v_proj,lm_head (default: every linear layer of the blocks)",
     .string = &args.lora_targets},
    {"merge", NULL, "save a whole model, with the adapter merged in",
     .flag = &args.merge, .may_change = ON_RESUME, .unless = picks_best},

    {.help = "Images and parts (vision, projector, text, embeddings)"},
    {"vision-model", "DIR|HUB_ID", "a SigLIP tower, to make --model into one that takes images",
     .string = &setup_args.vision_model, .may_change = PER_MACHINE},
    {"freeze", "PART,...", "parts that do not train", .string = &args.freeze},
    {"lr-scale", "PART=X,...", "factors on --lr (default: 100 for a new projector)", .string = &args.lr_scale},

    {.help = "Multi-GPU and multi-node (torchrun, mpirun and srun need none of these)"},
    {"gpus", "N", "data parallel ranks (DDP, ZeRO-1) to start here, or for --measure-vram to plan for",
     .integer = &args.gpus, .min = 1, .max = MAX_RANKS, .may_change = ON_RESUME},
    {"shard-weights", NULL, "FSDP (ZeRO-3): shard the blocks' weights and gradients, as well as the optimizer",
     .flag = &setup_args.shard_weights, .may_change = ON_RESUME},
    {"rank-timeout", "SECONDS", "how long a rank waits for the others, or for one step",
     .integer = &args.rank_timeout_s, .min = 1, .may_change = ON_RESUME},

    {.help = "Memory"},
    {"micro-batch-tokens", "N", "gradient accumulation: tokens in one pass (default: enough to saturate the device)",
     .integer = &args.micro_batch_tokens, .min = 1, .may_change = ON_RESUME},
    {"recompute", "auto|none|block", "activation checkpointing (gradient checkpointing): run blocks twice",
     .choice = &args.recompute, .may_change = ON_RESUME},
    {"measure-vram", "1,2,4", "print the memory that each batch size takes, and stop", .string = &args.measure_vram},
    {"images-per-row", "N", "with --measure-vram, for a model that takes them",
     .integer = &args.images_per_row, .max = IMAGE_LIMIT, .may_change = ON_RESUME},
    {"plan-for", "t4|a100|rtx4090|h100", "with --measure-vram: a GPU that is not here", .string = &args.plan_for},
    {0},
};

/* For those who come from transformers' Trainer or TRL. */
static const Term hints[] = {
    {"--model-name-or-path --model-name --model-revision", "use --model, with a folder or NAME[@REVISION]"},
    {"--dataset-name --dataset --train-file --data-path", "use --data, with JSON Lines, CSV or text files"},
    {"--dataset-text-field --text-column", "use --column text=NAME"},
    {"--validation-file --validation-data --eval-data --validation-split-percentage", "use --val-data or --val-split"},
    {"--max-length --max-seq-length --block-size", "use --seq-len"},
    {"--packing --padding-free", "a step's sequences are always packed, with no padding; --batch-size counts them"},
    {"--assistant-only-loss --completion-only-loss", "that is the default; see --train-on"},
    {"--output-dir --overwrite-output-dir --resume-from-checkpoint", "use --out, with --overwrite or --resume"},
    {"--num-train-epochs --max-steps", "use --epochs or --steps"},
    {"--per-device-train-batch-size --train-batch-size", "use --batch-size, which is the global batch size"},
    {"--gradient-accumulation-steps", "that is automatic: give the global --batch-size, and see --micro-batch-tokens"},
    {"--gradient-checkpointing --activation-checkpointing", "use --recompute block; by default it is on if needed"},
    {"--bf16 --fp16 --torch-dtype --mixed-precision", "use --dtype; a GPU trains in mixed precision by default"},
    {"--learning-rate", "use --lr"},
    {"--lr-scheduler-type --warmup-ratio", "use --lr-schedule and --warmup-steps"},
    {"--max-grad-norm", "use --grad-clip"},
    {"--adam-beta1 --adam-beta2 --adam-epsilon", "use --beta1, --beta2 and --eps"},
    {"--save-steps --save-strategy --save-total-limit", "use --save-every and --keep"},
    {"--eval-steps --eval-strategy --load-best-model-at-end", "use --eval-every and --keep-best"},
    {"--early-stopping-patience --early-stopping", "use --patience"},
    {"--logging-steps --report-to --logging-dir", "--out gets metrics.jsonl and events for TensorBoard"},
    {"--use-peft --rank --lora-r --lora-target-modules --target-modules", "use --lora-rank and --lora-targets"},
    {"--lora-modules-to-save --trainable-token-indices", "see --add-tokens; a PEFT adapter that has these trains on"},
    {"--num-generations --max-completion-length", "use --group-size and --max-new-tokens"},
    {"--reward-funcs --reward-model --reward-model-name-or-path", "use --reward, or --reward-command for your own"},
    {"--ref-model --precompute-ref-log-probs", "the reference is --model, whose scores are worked out once"},
    {"--teacher-model --teacher-model-name-or-path", "use --teacher"},
    {"--use-vllm --vllm-mode", "answers are sampled from the weights that train, by our own engine"},
    {"--fsdp --deepspeed --nproc-per-node --num-processes", "use --gpus, and for FSDP or ZeRO-3 --shard-weights"},
    {0},
};

static const Manual manual = {
    .name = "causal-train",
    .synopsis = (const char *const[]){
        "--model DIR|HUB_ID --data FILE... --out DIR [OPTION...]",
        "--model DIR|HUB_ID --val-data FILE... --eval-only [OPTION...]",
        "--model DIR|HUB_ID --measure-vram 1,2,4 [OPTION...]",
        NULL},
    .description = (const char *const[]){
        "Pretrains or fine-tunes (SFT) a language or vision-language model, in full or with LoRA, on the CPU or GPUs. "
        "A Hugging Face model folder goes in, and --out becomes one, with a model card, metrics, a chart and the "
        "checkpoints beside the model. A run that was stopped goes on when the same command is given --resume.",
        "It also trains on preferences (DPO, KTO), on rewards (GRPO) and on a teacher (distillation). The rows and the "
        "flags choose which.",
        "A dataset is text files, llm.c .bin token shards, or rows in JSON Lines, CSV or TSV with "
        " \"messages\", with \"prompt\" and "
        "\"completion\", with \"text\", or with \"input_ids\". --show-data 3 prints what would be learned from them.",
        FLAG_FORMS,
        NULL},
    .environment = {shared_environment, (const Term[]){
        {"CAUSAL_CACHE", "tokenized data is kept in the folder tokens within it (default ~/.cache/causal.c)"},
        {"RANK, WORLD_SIZE, LOCAL_RANK", "this process's place among the ranks, as torchrun sets it. The variables of "
         "mpirun (Open MPI or MPICH) and srun are read too"},
        {0}}},
    .exit_statuses = {shared_statuses, (const Term[]){
        {"130, 143", "stopped by SIGINT or SIGTERM, after saving a checkpoint"},
        {"129, 138, 152", "the same for SIGHUP, SIGUSR1 and SIGXCPU"},
        {0}}},
    .examples = (const Term[]){
        {"--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out tuned", "Fine-tune on conversations:"},
        {"--model tuned --data chats.jsonl --val-split 0.1 --lora-rank 16 --out adapter",
         "Train an adapter, and validate on a tenth of the rows:"},
        {"--model tuned --data sums.jsonl --chat --reward number --out reasoner",
         "Reward the answers whose last number is right:"},
        {"--model openai-community/gpt2 --from-scratch --data shard_*.bin --gpus 8 --out gpt2 --resume",
         "Pretrain on eight GPUs, or go on doing so:"},
        {0}},
    .see_also = (const char *const[]){"causal-generate(1)", WHOLE_MANUAL, NULL},
};
/* clang-format on */

static const Command command = {
    .summary = "Train or fine-tune a Hugging Face language model.",
    .example = "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out tuned",
    .tables = {setup_options, options},
    .manual = &manual,
    .hints = hints,
};

static bool only_merges(void) { return args.merge && !args.steps && args.lora_rank == UNSET; }
static bool only_converts(void) {
    return args.gguf && !args.steps && !args.data.count && !args.merge && args.lora_rank == UNSET;
}
static bool shows_data(void) { return args.show_data != UNSET; }

static bool trains(void) {
    return !args.measure_vram && !shows_data() && !args.eval_only && !only_merges() && !only_converts();
}

/* The ranks would each get a part of a pipe. */
static void check_all_can_read(Strings paths) {
    for (size_t i = 0; i < paths.count; i++)
        if (is_read_once(paths.at[i]))
            usage_error("with --gpus each rank reads all the data, so \"%s\" must be a regular file", paths.at[i]);
}

static void check_usage(void) {
    bool splits = !isnan(args.val_split);
    objective_check_usage(&args);
    if ((args.teacher || has_reward(&args)) && (only_merges() || only_converts()))
        usage_error("a --teacher or a reward does nothing with --steps 0");
    if (args.measure_vram) return;
    if (args.plan_for) usage_error("--plan-for goes with --measure-vram");
    if (shows_data() && args.eval_only) usage_error("give --show-data or --eval-only, not both");
    if (!args.data.count && !only_merges() && !only_converts() && !(args.eval_only && args.val_data.count))
        usage_error("--data is needed");
    check_data_weights(&args);
    if (!args.out && !shows_data() && !args.eval_only) usage_error("--out is needed");
    if (args.steps != UNSET && !isnan(args.epochs)) usage_error("give --steps or --epochs, not both");
    if (args.resume && args.overwrite) usage_error("give --resume or --overwrite, not both");
    if (splits && args.val_data.count) usage_error("give --val-data or --val-split, not both");
    if (picks_best() && !splits && !args.val_data.count)
        usage_error("--%s needs --val-data or --val-split", args.keep_best ? "keep-best" : "patience");
    if (args.patience != UNSET && !args.eval_every)
        usage_error("--patience counts validations, so --eval-every cannot be 0");
    if (setup_args.shard_weights && args.sample_every)
        usage_error("--sample-every needs the whole model on one rank, so it cannot go with --shard-weights");
    if (args.gpus > 1 && setup_wants_cpu(&setup_args))
        usage_error("--gpus starts GPU ranks; start CPU ranks with mpirun");
    if (args.gpus == 1 || !trains()) return;
    check_all_can_read(args.data);
    check_all_can_read(args.val_data);
}

/* A file of options may be a stranger's, as a published train_settings.json is. */
static void check_command_was_typed(char **argv) {
    while (*argv && !BYTES_START_WITH(bytes_of(*argv), "--reward-command")) argv++;
    if (args.reward_command && !*argv) usage_error("--reward-command runs a program, so --config cannot give it");
}

/* Only training takes several ranks. Rank 0 does any other job alone. */
static bool start_ranks(SetupRequest *request, Error *err) {
    Launch found;
    if (!launch_find(&found, err)) return false;
    if (found.rank && !trains()) exit(0);
    bool launches = args.gpus > 1 && trains() && !found.by_ourselves;
    if (launches && found.ranks > 1) usage_error("give --gpus or use a launcher, not both");
    if (args.gpus > 1 && trains() && !strcmp(setup_args.device, "auto")) request->device = "cuda";
    if (launches && !launch_here(&found, (int)args.gpus, err)) return false;
    if (trains()) request->launch = found;
    if (args.measure_vram) request->launch.ranks = args.gpus > 1 ? (int)args.gpus : found.ranks;
    if (found.rank) progress_silence();
    return true;
}

static void do_job(TrainRun *run) {
    if (args.measure_vram)
        run_measure_vram(run);
    else if (shows_data())
        run_show_data(run);
    else if (args.eval_only)
        run_evaluation(run);
    else if (only_converts())
        run_convert(run);
    else if (run->setup->adapter_folder && args.merge && !args.steps)
        run_merge(run);
    else
        run_training(run);
}

int main(int argc, char **argv) {
    startup_begin(argv);
    options_parse(&command, argc, argv);
    if (args.resume && args.out && trains()) record_inherit_defaults(&command, args.out);
    check_command_was_typed(argv);
    check_usage();
    Error err = {0};
    SetupRequest request = {
        .trains = true, .needs_weights = !args.measure_vram && !shows_data(), .deterministic = args.deterministic};
    request.wraps_prompts = args.chat;
    if (only_converts()) request.device = "cpu"; /* which reads each weight in the type that it has */
    if (!start_ranks(&request, &err)) return exit_status(&err);
    Ranks ranks = {.launch = trains() ? request.launch : (Launch){.ranks = 1}, .timeout_s = args.rank_timeout_s};
    interrupt_install();
    Setup setup;
    TrainRun run = {.setup = &setup, .args = &args, .ranks = &ranks, .err = &err};
    if (setup_open(&setup, &setup_args, request, &err) && run_open(&run, &command)) do_job(&run);
    run_close(&run);
    flush_output(&err);
    int status = ranks_leave(&ranks, &err);
    setup_close(&setup);
    return status;
}
