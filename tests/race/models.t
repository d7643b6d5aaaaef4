#!/usr/bin/env bash
# Small models trained and sampled on the emulated sm_90, where kernels overlap and so must be checked in their order.
. tests/cli/lib.sh

section "under the race checker"

# One prompt is long enough for decoding to split its keys between blocks.
jq -nc '(600, 7, 40) as $length | {input_ids: [range($length) | (. * . + $length) % 32]}' >prompts.jsonl
jq -c '.input_ids |= .[:150]' prompts.jsonl >rows.jsonl

trains() {
    ok "$1 trains" "$BUILD/race/train" --model "$1" --from-scratch --data rows.jsonl --batch-size 3 --steps 2 \
        --device cuda:2 --out "$1.trained" "${@:2}"
}

samples() {
    ok "$1 samples${2:+ with ${*:2}}" "$BUILD/race/generate" --model "$1.trained" --prompts prompts.jsonl --json \
        --max-new-tokens 4 --ignore-eos --device cuda:2 "${@:2}"
}

small_llama llama '.head_dim = 64 | .num_key_value_heads = 1 | .max_position_embeddings = 1024'
trains llama --optimizer muon
samples llama --temperature 1 --top-p 0.9 --top-logprobs 2
samples llama --quantize int8 --max-batch 1
# With an H100's processors, every matmul of one row takes a short kernel.
EMU_POSE=h100 samples llama --max-batch 1 --device cuda

# Between them: LayerNorm, biases and dropout; norms of heads; experts, sinks and a window.
for family in gpt2 qwen3 gpt-oss; do
    mkdir $family
    jq 'if .n_embd then .n_embd = 64 | .n_head = 2 | .n_inner = 64 | .n_positions = 1024
        else .hidden_size = 64 | .intermediate_size = 64 | .max_position_embeddings = 1024 end' \
        "$MODELS/$family/config.json" >$family/config.json
    trains $family
    samples $family
done

# Between them: soft caps and norms on both sides; heads of 512, shared keys and per-layer embeddings; a router with
# a norm; norms over all heads; a shared expert and the balancing loss; queries scaled by position.
for family in gemma2 gemma4 gemma4-moe olmo2 qwen2-moe ministral3; do
    mkdir $family
    jq '.text_config // . | .hidden_size = 64 | .max_position_embeddings = 1024' \
        "$MODELS/$family/config.json" >$family/config.json
    trains $family
    samples $family
done

done_testing
