#!/usr/bin/env bash
# --quantize and the CPU's rounded matmuls, in both programs.
. tests/cli/training.sh

# Wide enough for every matmul to be rounded.
small_llama wide '.hidden_size = 128 | .intermediate_size = 192 | .num_attention_heads = 2 | .num_key_value_heads = 2 |
    del(.head_dim) | .num_hidden_layers = 1 | .max_position_embeddings = 128'
jq -nc 'range(4) | {input_ids: [range(40) as $i | (. * 31 + $i * $i) % 200 + 3]}' >ids.jsonl
job=(--device cpu --data ids.jsonl --batch-size 4)
losses() { jq -s 'map(.loss | numbers)' "$1/metrics.jsonl"; }

section "train --dtype bf16"

for dtype in auto fp32 bf16; do
    ok "$dtype" "$TRAIN" --model wide --from-scratch "${job[@]}" --steps 6 --lr 1e-3 --dtype $dtype --out $dtype
done
is "full training is exact by default" "$(losses auto)" "$(losses fp32)"
holds "bf16 follows fp32" 'close(.[0]; .[1]; 2e-3)' <(losses fp32) <(losses bf16)
holds "the run records it" '.[0].dtype == "bf16"' bf16/train_settings.json

section "generate"

logprobs() {
    "$GENERATE" --model fp32 --device cpu --prompts ids.jsonl --prompt-logprobs --max-new-tokens 1 "$@" 2>notes |
        jq -s 'map(.prompt_logprobs)'
}
logprobs >exact
contains "fp32 weights are multiplied in fp32" "$(grep '^device' notes)." "in fp32."
holds "16-bit weights" '.[0] != .[1] and close(.[0]; .[1]; 0.02)' exact <(logprobs --dtype bf16)
for format in int8 nf4; do
    logprobs --quantize $format >rounded
    contains "$format is multiplied in integers" "$(<notes)" "with rounded matmuls"
    holds "$format: they are close to fp32 arithmetic" '.[0] != .[1] and close(.[0]; .[1]; 0.05)' rounded \
        <(logprobs --quantize $format --dtype fp32)
    is "$format: a prompt's scores owe nothing to its batch" "$(logprobs --quantize $format --max-batch 1)" "$(<rounded)"
done
holds "nf4 is near the stored weights" '.[0] != .[1] and close(.[0]; .[1]; 0.5)' exact rounded
fails "nf4 on a GPU" 1 "--quantize nf4 has no GPU kernels" \
    "$EMU_GENERATE" --model fp32 --device cuda:0 --prompts ids.jsonl --quantize nf4

section "LoRA"

lora=(--model fp32 "${job[@]}" --lora-rank 4 --steps 6 --lr 0.003)
given "$TRAIN" "${lora[@]}" --out plain
for format in int8 nf4; do
    ok "on $format" "$TRAIN" "${lora[@]}" --quantize $format --out $format
    holds "on $format it learns as on the stored weights" '.[0] != .[1] and close(.[0]; .[1]; 0.05) and
        (.[1] | .[-1] < .[0] - 0.05)' <(losses plain) <(losses $format)
done
ok "its adapter merges into the stored weights" "$TRAIN" --model nf4 --device cpu --merge --steps 0 --out merged
fails "without an adapter" 1 "training needs --lora-rank" "$TRAIN" --model fp32 "${job[@]}" --quantize nf4 --out none
fails "with --merge" 1 "saves only an adapter" "$TRAIN" "${lora[@]}" --quantize nf4 --merge --out none
fails "on a GPU" 1 "--quantize int8 has no GPU kernels for training" \
    "$EMU_TRAIN" --model fp32 --device cuda:0 --data ids.jsonl --lora-rank 4 --quantize int8 --out none

done_testing
