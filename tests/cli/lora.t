#!/usr/bin/env bash
# LoRA: training, PEFT's format, going on from an adapter, and merging.
. tests/cli/training.sh

some=(--data rows.jsonl --batch-size 16 --steps 5 --lr 0.01)
same_scores='close(.[0]; .[1]; 1e-4)'
# layers ADAPTER: the last names of those that it adapts.
layers() { header "$1/adapter_model.safetensors" | jq -r '[keys[] | split(".")[-3]] | unique | join(" ")'; }

section "the format"

copy_model "$MODELS/llama" base
before=$(digest base)
ok "a run with --lora-rank" train --model base --lora-rank 4 --data rows.jsonl --steps 1 --out first
is "a run with --lora-rank saves an adapter" "$(names first)" \
    "README.md adapter_config.json adapter_model.safetensors $EVENTS generation_config.json loss.svg metrics.jsonl \
train_settings.json"
holds "LoRA's defaults are saved" '.[0] | . == . + {lr: 1e-3, "lora-alpha": 8, "weight-decay": 0, beta2: 0.999}' \
    first/train_settings.json
holds "PEFT's config" ".[0] | . == . + {peft_type: \"LORA\", task_type: \"CAUSAL_LM\", r: 4, lora_alpha: 8,
    bias: \"none\", base_model_name_or_path: \"base\", fan_in_fan_out: false}" \
    first/adapter_config.json
holds "PEFT's names and shapes" '.[0] | length == 28 and
    .["base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"].shape == [4, 40] and
    .["base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"].shape == [16, 4]' \
    <(header first/adapter_model.safetensors)
is "every linear layer of the blocks is adapted" \
    "$(layers first)" "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj"
given train --model base --lora-rank 4 --data rows.jsonl --steps 0 --out start
holds "a new adapter changes nothing" "$same_scores" <(scores start) <(scores base)

section "using and merging, in every family"

for model in "$MODELS"/{gpt2,opt,llama,llama-tied,mistral}; do
    name=${model##*/}
    given train --model "$model" --lora-rank 2 "${some[@]}" --out "$name"
    scores "$name" >adapted.json
    holds "$name: ./generate loads the adapter, which has learned" \
        'map([.. | numbers] | -add / length) | .[0] < .[1] - 0.1' adapted.json <(scores "$model")
    given train --model "$name" --merge --steps 0 --out "$name-merged"
    holds "$name: --merge --steps 0 needs no data, and gives the same scores" "$same_scores" \
        adapted.json <(scores "$name-merged")
    given train --model "$model" --lora-rank 2 "${some[@]}" --merge --out out --overwrite
    ok "$name: --merge in the run gives that model" cmp {out,"$name-merged"}/model.safetensors
done
ok "--merge saves a whole model, and no adapter" test ! -e out/adapter_config.json -a -e out/config.json
holds "GPT-2's matrices are marked as transposed" '.[0].fan_in_fan_out' gpt2/adapter_config.json

section "targets and alpha"

given train --model base --lora-rank 2 --lora-targets q_proj,v_proj,lm_head --lora-alpha 7 "${some[@]}" --out few
is "--lora-targets" "$(layers few)" "lm_head q_proj v_proj"
holds "--lora-targets and --lora-alpha are saved" \
    '.[0] | .target_modules == ["q_proj", "v_proj", "lm_head"] and .lora_alpha == 7' \
    few/adapter_config.json
given train --model few --merge --steps 0 --out out --overwrite
holds "an adapter with chosen targets merges" "$same_scores" <(scores few) <(scores out)
given train --model base --lora-rank 2 --lora-targets all-linear "${some[@]}" --out out --overwrite
ok "all-linear is the default" cmp {out,llama}/adapter_model.safetensors
fails "an unknown target" 1 '"proj"' train --model base --lora-rank 2 --lora-targets q_proj,proj "${some[@]}" --out none
given train --model "$MODELS/llama-tied" --lora-rank 2 --lora-targets lm_head,embed_tokens "${some[@]}" --out tables
given train --model tables --merge --steps 0 --out out --overwrite
holds "adapters on a tied embedding and head merge into two matrices" \
    "$same_scores and .[2].tie_word_embeddings == false" <(scores tables) <(scores out) out/config.json
for flag in --merge --lora-alpha=2 --lora-targets=q_proj; do
    fails "$flag alone" 2 "needs --lora-rank" train --model base "$flag" "${some[@]}" --out none
done

section "training an adapter further"

given train --model few --data rows.jsonl --eval-only --json
loss=$(jq .val_loss <<<"$stdout")
given train --model few "${some[@]}" --out further
holds "training goes on from an adapter" "close(.[0].loss; $loss; 1e-5) and .[-1].loss < $loss" further/metrics.jsonl
ok "an adapter keeps its settings and its base model" cmp {few,further}/adapter_config.json
given train --model start "${some[@]}" --out out --overwrite
given train --model base --lora-rank 4 "${some[@]}" --out other
ok "a saved start trains as a new one does" cmp {out,other}/adapter_model.safetensors
fails "another rank is refused" 1 "fixes its rank" train --model few --lora-rank 3 "${some[@]}" --out none
fails "an adapter from scratch is refused" \
    1 "this is an adapter" train --model few --from-scratch "${some[@]}" --out none

edited() { rm -rf edited && cp -R few edited && jq "$1" few/adapter_config.json >edited/adapter_config.json; }
while read -r key value; do
    edited ".$key = $value"
    fails "$key: $value is refused by name" 1 "$key" train --model edited "${some[@]}" --out none
done <<'END'
peft_type "IA3"
use_dora true
bias "all"
rank_pattern {"(": 8}
init_lora_weights "pissa"
lora_dropout 1
END
ok "--dropout 0 trains an adapter that has lora_dropout" \
    train --model edited --dropout 0 "${some[@]}" --out out --overwrite
edited '.r = 3'
fails "a rank that is not the tensors'" 1 "has shape" train --model edited "${some[@]}" --out none
edited '.base_model_name_or_path = "/absent"'
fails "a model that has gone" 1 "adapter_config.json: /absent" train --model edited "${some[@]}" --out none
fails_late "an adapter cannot replace its model" "cannot replace the model that it adapts" \
    train --model base --lora-rank 2 "${some[@]}" --out base/ --overwrite
ok "no refusal has made its --out" test ! -e none
is "no run has changed the base model" "$(digest base)" "$before"

section "frozen weights"

for device in cpu cuda:0 cuda:1; do
    given "$EMU_TRAIN" --model tiny --lora-rank 2 --device $device "${some[@]}" --out "$device"
done
holds "16-bit steps follow the CPU's" 'map(.loss) | close(.[:5] + .[:5]; .[5:]; 0.01)' \
    cpu/metrics.jsonl cuda:?/metrics.jsonl
given "$EMU_TRAIN" --model cuda:0 --merge --steps 0 --out out --overwrite
holds "a GPU merges into 16 bits" 'close(.[0]; .[1]; 0.02) and .[2].dtype == "float16"' \
    <(scores cuda:0) <(scores out) out/config.json
given train --model base --lora-rank 1 --lora-targets o_proj --measure-vram 1 --json
holds "on the CPU frozen weights stay 16-bit, with no master copy, gradient or moments" \
    '.[0].parts | .weights < 2.5 * 23500 and .gradients + .optimizer < 23500' <<<"$stdout"

section "fused decoding"

given train --model tiny --lora-rank 3 --data rows.jsonl --steps 6 --lr 3e-2 --out strong
jq -c '.input_ids |= .[:3]' rows.jsonl >starts.jsonl
decoded() {
    "$EMU_GENERATE" --model "$@" --prompts starts.jsonl --json --max-new-tokens 3 --ignore-eos 2>/dev/null |
        jq -sc 'map(.logprobs)'
}
decoded strong --device cpu >on-cpu.json
holds "an adapter decodes on a GPU as on the CPU" 'close(.[0]; .[1]; 0.01)' on-cpu.json \
    <(decoded strong --device cuda:0 --dtype fp16)
holds "the model under it does not" '(.[1] | length) == 10 and (close(.[0]; .[1]; 0.1) | not)' on-cpu.json \
    <(decoded tiny --device cpu)

done_testing
