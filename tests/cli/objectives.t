#!/usr/bin/env bash
# DPO, KTO, GRPO and distillation: against TRL, and the same under all that may change only speed and memory.
# shellcheck disable=SC2016 # jq's variables
. tests/cli/training.sh

export OMP_NUM_THREADS=1
cp -R "$ROOT"/tests/dumps/objectives/* .
CASES=(dpo dpo-lora kto grpo grpo-kl grpo-kl-lora distillation distillation-on-policy)

# take CASE: puts the flags of one of TRL's runs in $flags. With --beta1 0, a checkpoint's mean is its step's gradient.
take() { mapfile -t flags < <(jq -r '.flags[]' "$1.json"); }
gradient_in() { echo "$1"/checkpoint-*/optimizer_mean.safetensors; }
gap() { "$BUILD/tensor_gap" "$@"; }

# as_trl NAME CASE COMMAND...: the command, given the case's flags, has TRL's metrics and gradient, and its samples.
as_trl() {
    take "$2"
    rm -rf out
    given "${@:3}" "${flags[@]}" --out out
    holds "$2, $1" '.[0] as $trl | .[1] as $gap | .[2] as $steps | .[3] as $samples | $gap < 1e-4 and
        close($trl.metrics; [range(3) as $i | $trl.metrics[$i] | keys_unsorted | map($steps[$i][.])]; 2e-5) and
        ($samples // [] | group_by(.step) | map(map(.token_ids))) == ($trl.samples // []) and
        all($steps[]; .sampling_gap < 1e-4)' "$2.json" <(gap "$(gradient_in out)" "$2.safetensors") \
        <(jq -s . out/metrics.jsonl) <(jq -s . out/samples.jsonl 2>/dev/null)
}

# alike NAME A B [TOLERANCE]: these runs end with the same gradient, and have the same losses, to rounding.
alike() {
    holds "$1" '.[0] < $within and close(.[1]; .[2]; $within)' --argjson within "${4:-1e-4}" \
        <(gap "$(gradient_in "$2")" "$(gradient_in "$3")") <(jq -s 'map([.loss, .val_loss])' "$2/metrics.jsonl") \
        <(jq -s 'map([.loss, .val_loss])' "$3/metrics.jsonl")
}

total() { jq -s "map(.$2) | add" "$1/metrics.jsonl"; }

section "TRL's losses and gradients"

for case in "${CASES[@]}"; do
    as_trl "on the CPU" "$case" train
    as_trl "on a GPU" "$case" "$EMU_TRAIN" --device cuda:0 --dtype fp32
    as_trl "in the smallest micro-batches, recomputed" "$case" train --micro-batch-tokens 128 --recompute block
done
holds "another case's gradient would fail" '.[0] > 0.5' <(gap grpo.safetensors grpo-kl.safetensors)
for case in dpo kto grpo-kl distillation-on-policy; do
    as_trl "on two GPUs" "$case" on_emulator 2 --dtype fp32
done
for case in dpo kto distillation; do
    as_trl "with sharded weights" "$case" on_emulator 2 --dtype fp32 --shard-weights
done
for case in dpo-lora grpo; do as_trl "on more CPU ranks than examples" "$case" on_cpus 4; done

section "a prompt is computed once"

take dpo
given train "${flags[@]}" --steps 2 --out pairs
is "for a pair" "$(total pairs tokens)" \
    "$(jq -s 'map((.prompt + .chosen + .rejected | length) + 3) | add' pairs.jsonl)"
take grpo
given train "${flags[@]}" --out groups
is "for a group, and a group with no signal is not computed at all" "$(total groups tokens)" \
    "$(jq -s 'map(select(.index != 2)) | group_by([.step, .index]) |
        map((first.prompt_ids | length) - 1 + (map(.token_ids | length) | add)) | add' groups/samples.jsonl)"
given train "${flags[@]}" --reward-command 'jq --unbuffered 1' --out silent
holds "a step with no signal has no tokens and no gradient" \
    'all(.tokens == 0 and .grad_norm == 0 and .groups_without_signal == 1 and .reward == 1)' silent/metrics.jsonl

section "16 bits"

copy_model student wide '.head_dim = 64'
for device in cuda:1 cuda:2; do
    once=(--model wide --from-scratch --data pairs.jsonl --steps 1 --lr-schedule constant --beta1 0 --overwrite)
    given train "${once[@]}" --out exact
    given "$EMU_TRAIN" --device $device "${once[@]}" --loss-scale 1024 --out rounded
    alike "a shared prompt on $device" rounded exact 0.03
done
take grpo-kl-lora
given "$EMU_TRAIN" --device cuda:0 "${flags[@]}" --out fused
holds "fused decoding under LoRA samples what trains" 'length == 3 and all(.sampling_gap < 0.05)' fused/metrics.jsonl

section "--resume"

for case in "${CASES[@]}"; do
    take "$case"
    rows=$(jq -r '.flags[3]' "$case.json")
    flags+=(--val-data "$rows" --eval-every 1 --save-every 1 --keep 3)
    rm -rf whole parts
    given "$FAULTY_TRAIN" --device cpu "${flags[@]}" --out whole
    cp -R whole parts
    rm -r parts/checkpoint-[23] parts/*model.safetensors
    given "$FAULTY_TRAIN" --device cpu "${flags[@]}" --out parts --resume
    ok "$case goes on to the same bits" same_run whole parts
done
take kto
given train "${flags[@]}" --out straight
given train "${flags[@]}" --steps 1 --out longer
given train "${flags[@]}" --out longer --resume
contains "a longer run scores only the rows that are new" "$stderr" "example 6/6"
ok "a longer run has the same bits" cmp straight/model.safetensors longer/model.safetensors
given train "${flags[@]}" --steps 4 --out straight --resume
ok "the reference is not worked out again" test "${stderr/reference/}" = "$stderr"
truncate --size 10 longer/reference_scores.bin
given train "${flags[@]}" --steps 4 --out longer --resume
contains "a damaged reference is reported" "$stderr" "reference_scores.bin is missing or damaged"
ok "a damaged reference is worked out again from the first model" cmp straight/model.safetensors longer/model.safetensors
take distillation
given train "${flags[@]}" --out taught
fails_late "another teacher" "--teacher is not the model" train "${flags[@]}" --teacher student --out taught --resume

section "quantized models"

for case in dpo-lora grpo-kl-lora kto distillation-on-policy; do
    take "$case"
    given train "${flags[@]}" --lora-rank 2 --quantize nf4 --dtype fp32 --out quantized --overwrite
    holds "$case trains on NF4" 'all(.grad_norm > 0 and .sampling_gap < 1e-4) and (first.kl // 0) < 1e-9' \
        quantized/metrics.jsonl
done
scored() { train --model student --val-data answers.jsonl --eval-only --json "$@" 2>/dev/null; }
holds "a teacher in int8 is nearly the same, and the student's own has nothing to teach" \
    'map(.val_loss) | .[0] > 0.1 and .[0] != .[1] and (.[0] - .[1] | fabs) < 0.01 and .[2] < 1e-6' \
    <(scored --teacher teacher) <(scored --teacher teacher --teacher-quantize int8) <(scored --teacher student)

section "a stored adapter is part of the reference"

take dpo-lora
given train "${flags[@]}" --out adapter
take grpo-kl
given train "${flags[@]}" --model adapter --out on-adapter
holds "in GRPO" '.[0].kl < 1e-9 and .[2].kl > 1e-4' on-adapter/metrics.jsonl
take dpo
given train "${flags[@]}" --model adapter --out on-adapter --overwrite
holds "in DPO" '.[0].reward_margin == 0 and .[2].reward_margin > 0' on-adapter/metrics.jsonl

section "every family"

# shares NAME FLAG...: one step of GRPO, in groups and in the smallest micro-batches, which part them.
shares() {
    local flags=("${@:2}" --steps 1 --max-new-tokens 4 --group-size 3 --beta 0.1 --overwrite
        --reward-command "jq --unbuffered '.token_ids | add'") least
    least=$(train "${flags[@]}" --micro-batch-tokens 1 --out none 2>&1 | sed -n 's/.*longest sequence, of \([0-9]*\).*/\1/p')
    given train "${flags[@]}" --dtype fp32 --out shared
    given train "${flags[@]}" --dtype fp32 --micro-batch-tokens "$least" --out apart
    holds "$1" '.[0].tokens < .[1].tokens and .[0].sampling_gap < 1e-4 and .[0].kl < 1e-9 and
        (.[0].grad_norm / .[1].grad_norm - 1 | fabs) < 1e-5' shared/metrics.jsonl apart/metrics.jsonl
}

# Within the trained length, past which a dynamic RoPE turns keys otherwise as the answer grows.
for folder in "$MODELS"/*; do
    jq -c '{input_ids: [range([70, (.max_position_embeddings // 99) - 8] | min) | 20 + . * . % 50]}' \
        "$folder/config.json" >ids.jsonl
    [ -d "$folder/images" ] || [[ $folder = *mxfp4 ]] ||
        shares "${folder##*/}: a group has the gradient that it has apart" --model "$folder" --data ids.jsonl
done

section "images"

for family in idefics3 mllama nanovlm nanovlm-222m paligemma; do
    chat=(--chat)
    [[ $family != paligemma && $family != nanovlm-222m ]] || chat=()
    jq -nc --arg images "$MODELS/$family/images" '{prompt: "What?", images: [$images + "/wide.jpg"]},
        {prompt: "Who is?", images: [$images + "/small.png"]}' >seen.jsonl
    jq -c '. + {chosen: "Noise", rejected: "A cat"}' seen.jsonl >seen-pairs.jsonl
    jq -c '. + {completion: ("Noise", "A cat")} | .label = (.completion == "Noise")' seen.jsonl >seen-labels.jsonl
    base=(--model "$MODELS/$family" "${chat[@]}" --steps 1 --lr-schedule constant --beta1 0 --grad-clip 0 --no-shuffle
        --overwrite)

    shares "$family: a group shares its images" "${base[@]}" --data seen.jsonl

    # At their first step, DPO on the pairs and KTO on their sides have one gradient, but for a factor of 4.
    given train "${base[@]}" --data seen-pairs.jsonl --out paired
    given train "${base[@]}" --data seen-labels.jsonl --out labelled
    holds "$family: a pair shares its images, and has the gradient of its sides" \
        '.[0].tokens < .[1].tokens and (.[0].grad_norm / .[1].grad_norm - 4 | fabs) < 1e-4' \
        paired/metrics.jsonl labelled/metrics.jsonl

    given train "${base[@]}" --data seen.jsonl --teacher "$MODELS/$family" --max-new-tokens 4 --group-size 2 --out own
    holds "$family: a teacher sees the same images" '.[0].loss | fabs < 1e-6' own/metrics.jsonl
done

section "the memory plan"

take grpo
given train "${flags[@]}" --max-new-tokens 40 --out roomy
limit=$(($(jq -s '.[0].peak_bytes' roomy/metrics.jsonl) - 300000))
given train "${flags[@]}" --max-new-tokens 40 --memory-limit $limit --out tight
holds "a limit holds, with the cache in it" 'all(.peak_bytes <= $limit)' --argjson limit $limit tight/metrics.jsonl
alike "a limit changes nothing else" tight roomy
fails_late "too little memory is found at the start" "the memory limit is" \
    train "${flags[@]}" --memory-limit 2200K --out none

done_testing
