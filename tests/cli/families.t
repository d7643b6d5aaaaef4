#!/bin/bash
# Every text family through both programs: what it learns survives saving, loading, padding and the cache.
. tests/cli/lib.sh

section "learning"

first='The quick fox jumps over a lazy dog.' second='Seven tall ships sailed into the bay.'
jq -nc --arg a "$first" --arg b "$second" '{text: $a}, {text: $b}' >two.jsonl

# The byte tokenizer's ids are the bytes.
jq -nc '(["T", "Seven tall"][] | explode) as $ids | (12 - ($ids | length)) as $pad |
    {input_ids: ([range($pad) | 256] + $ids), attention_mask: ([range($pad) | 0] + ($ids | map(1)))}' >padded.jsonl
rests=$(jq -nc --arg a "${first#T}" --arg b "${second#Seven tall}" '[$a, $b]')
mkdir bloom.config && echo '{"model_type": "bloom", "vocab_size": 257, "n_embed": 48, "n_head": 6}' >bloom.config/config.json
small_llama llama.config
# The other families have their dumps' shapes, with room for the byte tokenizer.
for config in "$MODELS"/*/config.json; do
    family=$(jq -r .model_type "$config")
    [[ -d ${config%/*}/images || -d $family.config ]] && continue
    mkdir "$family.config"
    jq '(.text_config // .) |= (.vocab_size = 257 | .vocab_size_per_layer_input = 257) | del(.quantization_config)' "$config" >"$family.config/config.json"
done
for shape in *.config; do
    family=${shape%.config}
    ok "$family learns two sentences" "$TRAIN" --model "$shape" --from-scratch --data two.jsonl --out "$family" \
        --device cpu --threads 1 --steps 300 --lr 1e-2
    holds "$family regenerates both sentences from left-padded prefixes" "map(.text) == $rests" \
        <("$GENERATE" --model "$family" --device cpu --prompts padded.jsonl --max-new-tokens 64 --json 2>/dev/null)
    holds "$family regenerates them in fp16 on a GPU" "map(.text) == $rests" \
        <("$EMU_GENERATE" --model "$family" --device cuda:1 --prompts padded.jsonl --max-new-tokens 64 --json 2>/dev/null)
done

section "saving"

scores() {
    "$GENERATE" --device cpu --prompts "$rows" --max-new-tokens 0 --prompt-logprobs --model "$@" 2>/dev/null |
        jq -c .prompt_logprobs
}
for model in "$MODELS"/*; do
    name=${model##*/} rows=$model/prompts.jsonl
    jq -c --arg base "$model" '.base_model_name_or_path = $base' "$model/adapter/adapter_config.json" >adapter_config.json
    cp -R --no-preserve=mode "$model/adapter" "$name.adapter" && mv adapter_config.json "$name.adapter"
    "$TRAIN" --device cpu --model "$model" --data "$model/rows.jsonl" --steps 0 --out "$name.copy" 2>/dev/null
    holds "$name is saved as it was loaded" 'close(.[:3]; .[3:]; 1e-4)' <(scores "$model") <(scores "$name.copy")
    "$TRAIN" --device cpu --model "$name.adapter" --merge --steps 0 --out "$name.merged" 2>/dev/null
    holds "$name's adapter merges" 'close(.[:3]; .[3:6]; 1e-3) and (close(.[:3]; .[6:]; 1e-3) | not)' \
        <(scores "$name.adapter") <(scores "$name.merged") <(scores "$model")
done

section "properties"

# Each edit drops one property of a dump, or changes it. The dumps' limit is 1e-4, so each would fail its test.
while read -r -u 3 name edit; do
    rows=$MODELS/$name/prompts.jsonl
    rm -rf edited && copy_model "$MODELS/$name" edited "(.text_config // .) |= ($edit)"
    holds "$name: $edit counts" 'close(.[:3]; .[3:]; 1e9) and (close(.[:3]; .[3:]; 0.01) | not)' \
        <(scores "$MODELS/$name") <(scores edited)
done 3<<'END'
gemma2      .attn_logit_softcapping = null
gemma2      .final_logit_softcapping = null
gemma2      .query_pre_attn_scalar = .head_dim
gemma2      .sliding_window += 1
gemma3      del(.rope_scaling)
gemma3      .rope_local_base_freq = .rope_theta
gemma3      del(.sliding_window_pattern)
gemma4      .final_logit_softcapping = null
gemma4      .rope_parameters.full_attention.partial_rotary_factor = 1
gemma4      .rope_parameters.sliding_attention.rope_theta = 900
gemma4      .sliding_window += 1
gemma4-moe  .top_k_experts = 1
phi3        .original_max_position_embeddings = 32
phi3        .rope_scaling.short_factor[1] = 1
phi3        .rope_scaling.attention_factor = 1
phi3        .sliding_window = null
smollm3     .no_rope_layers = [1, 1] | .layer_types = ["full_attention", "sliding_attention"]
smollm3     .use_sliding_window = false
olmo3       del(.rope_scaling)
olmo3       .sliding_window += 1
granite     del(.embedding_multiplier)
granite     del(.attention_multiplier)
granite     del(.residual_multiplier)
granite     del(.logits_scaling)
granite     del(.rope_scaling) | .max_position_embeddings = 256
ministral3  .rope_parameters.llama_4_scaling_beta = 0
ministral3  del(.rope_parameters.mscale)
gpt-neox    .use_parallel_residual = false
gpt-neox    .rotary_pct = 1
mixtral     .sliding_window = null
qwen2-moe   .norm_topk_prob = true
qwen3-moe   .norm_topk_prob = false
END

first_loss() {
    rm -rf edited && copy_model "$MODELS/mixtral" edited "$1"
    "$TRAIN" --device cpu --model edited --data edited/rows.jsonl --steps 1 --lr 1e-9 --out edited/out 2>/dev/null &&
        jq 'select(.loss).loss' edited/out/metrics.jsonl
}
holds "output_router_logits adds the balancing loss" '.[0] > .[1] + 0.5' \
    <(first_loss .) <(first_loss '.output_router_logits = false')

section "refusals"

refuses() {
    rm -rf edited && copy_model "$MODELS/$1" edited "(.text_config // .) |= ($2)"
    fails "$1: $2" 1 "$3" "$GENERATE" --device cpu --model edited --prompts edited/prompts.jsonl
}
refuses llama '.partial_rotary_factor = 0.5' '"partial_rotary_factor": 0.5 is not supported'
refuses gpt-neox '.rotary_pct = 0.2' "RoPE would rotate 3 of a head's 16 channels"
refuses phi3 '.rope_scaling.long_factor |= .[1:]' '"long_factor" must list 6 positive numbers'
refuses gemma3 '.attn_logit_softcapping = 50' '"attn_logit_softcapping": 50 is not supported'
refuses gemma3 '.rope_parameters = {rope_type: "default"}' '"rope_parameters" must be by kind of layer'
refuses gemma3 '.model_type = "gpt2"' '"model_type": "gpt2" is not supported'
refuses gemma4 '.use_bidirectional_attention = "all"' '"use_bidirectional_attention": "all" is not supported'
refuses gemma4 '.num_kv_shared_layers = 3' 'no earlier layer of their kind makes any'
refuses gemma4 '.hidden_size_per_layer_input = 0' 'embed_tokens_per_layer.weight is no part of the model'
refuses gemma4-moe '.per_layer_config["0"] = {intermediate_size: 8}' '"per_layer_config" may only give all full layers'
refuses gemma4-moe '.num_experts = null' '"enable_moe_block" needs "num_experts"'
refuses mixtral '.router_jitter_noise = 0.1' '"router_jitter_noise": 0.1 is not supported'
refuses mixtral '.num_experts_per_tok = 5' 'a token cannot go to 5 of 4 experts'
refuses mixtral '.intermediate_size = 16' 'experts.0.w1.weight has shape [8, 32], but the config makes it [16, 32]'

section "files"

header() { head -c $((8 + $(od -An -N8 -tu8 "$1/model.safetensors"))) "$1/model.safetensors" | tail -c +9; }
shapes() { header "$1" | jq --sort-keys --compact-output 'del(.__metadata__) | map_values(.shape)'; }
# other_parts MODEL: the name, type and bytes of each tensor that is not the language model's.
other_parts() {
    local start=$((9 + $(od -An -N8 -tu8 "$1/model.safetensors")))
    header "$1" | jq --raw-output 'to_entries | sort_by(.key)[] | select(.key | test("language_model|^__") | not) |
        "\(.key),\(.value.dtype) \(.value.data_offsets | "\(.[0]) \(.[1] - .[0])")"' | while read -r name first bytes; do
        echo "$name" && od -An -v -tx1 -j $((start - 1 + first)) -N "$bytes" "$1/model.safetensors"
    done | cksum
}
for name in mixtral qwen2-moe qwen3-moe gemma3 gemma4 ministral3; do
    is "$name is saved with the tensors that it came with" "$(shapes "$name.copy")" "$(shapes "$MODELS/$name")"
done
for name in gemma3 ministral3; do
    copy_model "$MODELS/$name" "$name.whole" && echo '{"do_resize": false}' >"$name.whole/preprocessor_config.json"
    ok "$name is tuned as text" "$TRAIN" --device cpu --model "$name.whole" --data "$name.whole/rows.jsonl" --steps 2 \
        --lr 1e-2 --out "$name.tuned"
    is "$name's tower is saved unchanged" "$(other_parts "$name.tuned")" "$(other_parts "$MODELS/$name")"
    holds "$name keeps its processor's file" '. == [{do_resize: false}]' "$name.tuned/preprocessor_config.json"
done
is "gemma4's tower and audio encoder survive a merge" "$(other_parts gemma4.merged)" "$(other_parts "$MODELS/gemma4")"

section "resuming"

# resumes NAME MODEL FLAG...: a run that has lost its last two steps ends with the same bits.
resumes() {
    local job=("$TRAIN" --device cpu --model "$MODELS/$2" --data "$MODELS/$2/rows.jsonl" --steps 4 --batch-size 2
        --lr 1e-3 --save-every 2 "${@:3}")
    rm -rf whole cut && ok "$1 trains" "${job[@]}" --out whole
    cp -r whole cut && rm -rf cut/checkpoint-4 cut/*model.safetensors
    ok "$1 resumes" "${job[@]}" --out cut --resume
    ok "$1 ends as if it had not stopped" cmp whole/*model.safetensors cut/*model.safetensors
}
for name in mixtral qwen2-moe qwen3-moe gemma4-moe gemma3 gemma4 gpt-neox phi3; do resumes "$name" "$name"; done
resumes "mixtral from scratch" mixtral --from-scratch
resumes "an adapter on experts" mixtral --lora-rank 2 --lora-targets q_proj,gate_up_proj,down_proj

section "LoRA on experts"

adapt() { "$TRAIN" --device cpu --model "$MODELS/$1" --data "$MODELS/$1/rows.jsonl" --lora-rank 2 --steps 4 --lr 3e-2 "${@:2}"; }
for name in mixtral gpt-oss; do
    rows=$MODELS/$name/prompts.jsonl
    ok "$name: a new adapter trains" adapt "$name" --lora-targets gate_up_proj,down_proj --out "$name.experts"
    holds "$name: it names parameters, and no module" \
        'first | .target_modules == [] and (.target_parameters | length == 4)' "$name.experts/adapter_config.json"
    "$TRAIN" --device cpu --model "$name.experts" --merge --steps 0 --out "$name.experts.merged" 2>/dev/null
    holds "$name: it merges" 'close(.[:3]; .[3:6]; 1e-3) and (close(.[:3]; .[6:]; 1e-2) | not)' \
        <(scores "$name.experts") <(scores "$name.experts.merged") <(scores "$MODELS/$name")
done
fails "dropout is refused" 1 "LoRA on experts takes no dropout" \
    adapt mixtral --lora-targets down_proj --lora-dropout 0.1 --out dropped
exits "so is a merge into MXFP4" 1 adapt gpt-oss-mxfp4 --lora-targets down_proj --merge --out unmerged
contains "before the first step" "$(sed -n 2p <<<"$stderr")" "cannot be merged into their MXFP4 weights"

section "quantized bases"

for name in gemma4 gemma4-moe phi3 gpt-neox mixtral qwen2-moe; do
    rows=$MODELS/$name/prompts.jsonl
    holds "$name in int8 is near itself" '[.[:3], .[3:]] | map([.. | numbers] | add / length) | close(.[0]; .[1]; 0.02) and .[0] != .[1]' \
        <(scores "$MODELS/$name") <(scores "$MODELS/$name" --quantize int8)
    ok "$name in nf4 takes an adapter" adapt "$name" --quantize nf4 --out "$name.nf4"
done

section "Gemma's activation"

gemma_scores() {
    rm -rf edited && copy_model "$MODELS/gemma" edited "$1"
    "$GENERATE" --device cpu --model edited --prompts edited/prompts.jsonl --max-new-tokens 1 --json 2>/dev/null | jq -c .logprobs
}
is "the first configs' gelu is the tanh form" "$(gemma_scores '.hidden_act = "gelu"')" "$(gemma_scores .)"
is "hidden_activation wins" "$(gemma_scores '.hidden_activation = "silu"')" "$(gemma_scores '.hidden_act = "silu"')"
differs "and counts" "$(gemma_scores '.hidden_activation = "silu"')" "$(gemma_scores .)"

done_testing
