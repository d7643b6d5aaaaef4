#!/usr/bin/env bash
# ./train: its settings, steps and metrics, and how it fails.
# shellcheck disable=SC2016 # jq has its own variables
. tests/cli/training.sh

# tune OUT FLAG...
tune() { given train --model tiny --data rows.jsonl --batch-size 16 --overwrite --out "$@"; }
weights() { cksum <"$1/model.safetensors"; }

section "usage"

exits "no flags is bad usage" 2 "$TRAIN"
contains "no flags shows an example" "$stderr" "--data chats.jsonl --out tuned"
ok "--help" "$TRAIN" --help
contains "--help lists the options" "$stdout" "--lora-rank N"
ok "--version" "$TRAIN" --version
fails "a mistyped flag" 2 "did you mean --batch-size?" train --batchsize 2
fails "no --model" 2 "--model is needed" train --data rows.jsonl --out none
fails "no --data" 2 "--data is needed" train --model tiny --out none
fails "no --out" 2 "--out is needed" train --model tiny --data rows.jsonl
while IFS='|' read -r words flags; do
    # shellcheck disable=SC2086 # a list of words
    fails "$flags" 2 "$words" train --model tiny --data rows.jsonl --out none $flags
done <<'END'
--steps or --epochs|--steps 1 --epochs 1
--resume or --overwrite|--resume --overwrite
--val-data or --val-split|--val-data rows.jsonl --val-split 0.1
--show-data or --eval-only|--show-data 1 --eval-only
--keep-best needs|--keep-best
--plan-for goes with|--plan-for t4
--batch-size takes|--batch-size 0
--lr takes|--lr nan
--optimizer takes|--optimizer sgd
--memory-limit takes|--memory-limit lots
--device takes|--device tpu
END

section "defaults"

ok "a run with the defaults" train --model tiny --data rows.jsonl --out plain
contains "a run prints its settings" "$stderr" \
    $'settings: steps 30, epochs 10, batch-size 4, seq-len 10, seed 0\n          lr 0.0001, lr-schedule cosine,'
is "a run prints nothing on stdout" "[$stdout]" "[]"
is "--out is a model folder" "$(names plain)" \
    "README.md config.json $EVENTS generation_config.json loss.svg metrics.jsonl model.safetensors train_settings.json"
holds "the CPU saves its model in fp32" 'map(.[].dtype) | unique == ["F32"]' <(header plain/model.safetensors)
holds "the saved config gains only its type" '.[0] + {dtype: "float32"} == .[1]' tiny/config.json plain/config.json
holds "the defaults of fine-tuning are saved" '.[0] | . == . + {lr: 1e-4, "weight-decay": 0, beta1: 0.9, beta2: 0.999,
    eps: 1e-8, "grad-clip": 1, epochs: 10, "batch-size": 4, "seq-len": 10, "lr-schedule": "cosine", keep: 2,
    optimizer: "adamw", dtype: "fp32", seed: 0} and .dropout == null' plain/train_settings.json
given train --model=shape --from-scratch --data=rows.jsonl --steps=100 --out=deep/er/scratch
holds "the defaults from scratch are saved, with flags given as --flag=value" \
    '.[0] | . == . + {lr: 6e-4, "weight-decay": 0.1, beta2: 0.95, dropout: 0, "warmup-steps": 3}' \
    deep/er/scratch/train_settings.json
holds "from scratch, the loss starts at that of a uniform guess, and falls" \
    'close(.[0].loss; 32 | log; 0.05) and .[-1].loss < .[0].loss - 0.2' deep/er/scratch/metrics.jsonl

# by_default ROWS FLAG...: the defaults, from a run that stops after one step.
by_default() {
    given train --data <(rows "$1" 2) --out sized --overwrite --max-hours 0 "${@:2}"
    chosen=$(jq -c '[.epochs, .["batch-size", "warmup-steps", "eval-every"], .lr * 1e6 | round]' \
        sized/train_settings.json)
}
while read -r count want; do
    by_default "$count" --model tiny
    is "$count rows get [epochs, batch size, warm-up, steps between validations, rate x 1e6]" "$chosen" "$want"
done <<'END'
50 [7,4,5,9,100]
240 [3,8,5,9,100]
2000 [3,16,19,38,100]
20000 [2,32,63,125,100]
25000 [1,32,40,78,100]
END
copy_model shape broad '.n_embd = 576 | .n_head = 9 | .n_inner = 2'
given train --model broad --from-scratch --data rows.jsonl --steps 0 --out broad.model
for case in 0:3,8,5,9,87 16:5,8,8,15,870 64:5,8,8,15,440; do
    by_default 240 --model broad.model --lora-rank "${case%:*}"
    is "the same at a width of 576 and a LoRA rank of ${case%:*}" "$chosen" "[${case#*:}]"
done

section "metrics"

rows 1 16 >sixteen.jsonl
given train --model "$MODELS/llama" --data sixteen.jsonl --steps 2 --out causal --json
holds "a step's metrics" 'map(.step) == [1, 2] and all(.[]; keys == ["attention_pairs", "grad_norm", "loss", "lr",
    "peak_bytes", "step", "step_ms", "targets", "tokens", "tokens_per_s"] and all(.[]; . > 0) and
    .tokens == 16 and .targets == 15 and close(.tokens_per_s * .step_ms; 16000; 0.1))' causal/metrics.jsonl
is "--json prints the metrics too" "$stdout" "$(<causal/metrics.jsonl)"
holds "a row of 16 has 136 pairs a layer" '.[0].attention_pairs == 2 * 136' causal/metrics.jsonl
copy_model "$MODELS/mistral" windowed '.sliding_window = 4'
given train --model windowed --data sixteen.jsonl --steps 1 --out window
holds "a row of 16 has 58 pairs a layer with a window of 4" '.[0].attention_pairs == 2 * 58' window/metrics.jsonl
tune out --batch-size 1 --steps 1 --no-shuffle --dropout 0 --lr 0.1 --grad-clip 0.001
holds "the loss is that before the update, and the norm that before clipping" \
    'close(.[0].loss; .[1][0][1:] | -add / length; 1e-5) and .[0].grad_norm > 0.1' out/metrics.jsonl <(scores tiny)

section "epochs and order"

tune out --batch-size 1 --epochs 1 --no-shuffle
holds "--no-shuffle takes the file's order" 'map(.tokens) == [4, 5, 6, 7, 8, 9, 10, 4, 5, 6]' out/metrics.jsonl
tune out --batch-size 1 --epochs 2
holds "with shuffling, each epoch has every row once, in a new order" \
    'map(.tokens) | (.[:10] | tojson) != (.[10:] | tojson) and
    all(.[:10], .[10:]; sort == [4, 4, 5, 5, 6, 6, 7, 8, 9, 10])' out/metrics.jsonl
rows 10 5 >fives.jsonl
given train --model tiny --data fives.jsonl --batch-size 4 --epochs 2 --out out --overwrite
holds "an epoch's last batch is short" 'map(.tokens / 5) == [4, 4, 2, 4, 4, 2]' out/metrics.jsonl
given train --model tiny --data fives.jsonl --batch-size 4 --epochs 0.5 --out out --overwrite
holds "part of an epoch is rounded up" 'length == 2' out/metrics.jsonl
given train --model tiny --data fives.jsonl --batch-size 4 --steps 4 --out out --overwrite
holds "--steps repeats the data" 'map(.tokens / 5) == [4, 4, 2, 4]' out/metrics.jsonl

section "the optimizer"

while read -r schedule rates; do
    tune out --steps 10 --warmup-steps 2 --lr 0.001 --lr-schedule "$schedule"
    holds "the $schedule schedule" "close(map(.lr * 1000); [0.5, 1, (range(8) | $rates)]; 1e-6)" out/metrics.jsonl
done <<'END'
constant 1
linear 1 - . / 8
cosine (1 + (. / 8 * (-1 | acos) | cos)) / 2
wsd [1, (8 - .) / 2] | min
END

some=(--steps 4 --batch-size 4 --lr 0.01)
tune usual "${some[@]}"
tune out "${some[@]}"
is "a rerun gives the same bits" "$(weights out)" "$(weights usual)"
for flag in seed=1 beta1=0.5 beta2=0.5 eps=0.01 weight-decay=0.5 grad-clip=0 dropout=0 dropout=0.5 optimizer=muon; do
    tune out "${some[@]}" "--$flag"
    differs "--$flag takes effect" "$(weights out)" "$(weights usual)"
done
holds "--dropout is not written to the config" '.[0].resid_pdrop == 0.1' out/config.json
tune out "${some[@]}" --grad-clip 0 && tune other "${some[@]}" --grad-clip 1e9
is "a clip of 0 is none" "$(weights out)" "$(weights other)"
given train --model shape --from-scratch --data rows.jsonl --steps 100 --optimizer muon --out muon
holds "Muon learns, at its own default rate" '.[2].lr == 3e-3 and .[-1].loss < .[0].loss - 1' muon/metrics.jsonl

section "memory changes nothing"

deep=(--model "$MODELS/gpt2" --data rows.jsonl --batch-size 16 --steps 4 --lr 0.001 --dropout 0.1 --overwrite)
same_steps='map([.loss, .grad_norm, .targets]) | close(.[:4]; .[4:]; 1e-4)'
given train "${deep[@]}" --out whole
for flag in micro-batch-tokens=10 micro-batch-tokens=25 recompute=block threads=1; do
    given train "${deep[@]}" "--$flag" --out out
    holds "--$flag changes no step, with dropout on" "$same_steps" whole/metrics.jsonl out/metrics.jsonl
    holds "--$flag takes less memory" '.[4].peak_bytes < .[0].peak_bytes' whole/metrics.jsonl out/metrics.jsonl
done
fails_late "a micro-batch must hold a row" "cannot hold the longest sequence, of 10" \
    train "${deep[@]}" --micro-batch-tokens 9 --out none
fails_late "a --memory-limit that nothing fits" "but the memory limit is 100 KiB" train "${deep[@]}" \
    --memory-limit 100K --out none
least=$(sed -n 's/.*(\([0-9]*\) bytes).*/\1/p' <<<"$stderr")
ok "the least --memory-limit that the error names is enough" train "${deep[@]}" --memory-limit "$least" --out out
holds "a run keeps to the least --memory-limit" "all(.[]; .peak_bytes <= $least)" out/metrics.jsonl
holds "the least --memory-limit changes no step" "$same_steps" whole/metrics.jsonl out/metrics.jsonl
exits "a byte less than the least is refused" 1 train "${deep[@]}" --memory-limit $((least - 1)) --out none

section "validation"

tune out --val-data held-out.jsonl --steps 5 --eval-every 2 --lr 0.01
holds "validation comes every so often, and last" 'map(select(.val_loss).step) == [2, 4, 5]' out/metrics.jsonl
ok "--eval-only needs no --out" train --model out --val-data held-out.jsonl --eval-only --json
holds "--eval-only gives the run's last loss, with no dropout" 'close(.[0].val_loss; .[-1].val_loss; 1e-6) and
    close(.[0].perplexity; .[0].val_loss | exp; 1e-3) and .[0].targets == 12' <(echo "$stdout") out/metrics.jsonl
tune other --steps 5 --lr 0.01 --sample-every 2
is "neither validation nor sampling changes the run" "$(weights other)" "$(weights out)"
is "--sample-every" "$(grep -o '^step [0-9]* sample: [0-9 ]*⟦[0-9]' <<<"$stderr" | cut -d ' ' -f 2 | xargs)" "2 4"
given train --model tiny --data rows.jsonl --eval-only --json
holds "--eval-only takes --data if that is all, and agrees with ./generate" \
    'close(.[0].val_loss; [.[1] | .. | numbers] | -add / length; 1e-5)' <(echo "$stdout") <(scores tiny)
given train --model tiny --data rows.jsonl --eval-only --eval-tokens 9
contains "--eval-tokens stops after the row that reaches it" "$stdout" "over 7 targets"
for split in 0.2 2; do
    given train --model tiny --data fives.jsonl --batch-size 16 --steps 1 --val-split $split --out out --overwrite
    holds "--val-split $split holds two of ten rows out" '.[0] | .tokens == 40 and .val_loss > 0' out/metrics.jsonl
done
fails_late "--val-split must leave something" "nothing to train on" train --model tiny --data rows.jsonl \
    --val-split 10 --out none

overfit=(--val-data held-out.jsonl --steps 60 --eval-every 5 --lr 0.03 --lr-schedule constant --warmup-steps 0)
tune best "${overfit[@]}" --keep-best
best=$(jq -s 'map(select(.val_loss)) | min_by(.val_loss).step' best/metrics.jsonl)
differs "a run that overfits is not best at its end" "$best" 60
contains "--keep-best says which step it kept" "$stderr" "saved the model of step $best, which had the best"
tune out "${overfit[@]}" --steps "$best"
is "with --keep-best, --out is the best step's model" "$(weights best)" "$(weights out)"
is "loss.svg has a point for each loss, validation, rate and gradient norm" \
    "$(sed -n 's/.* points="\([^"]*\)".*/\1/p' best/loss.svg | awk '{ print NF }' | xargs)" "60 13 60 60"

section "devices and precisions"

fails "fp16 on the CPU" 1 "--dtype fp16 needs a GPU" train --model tiny --data rows.jsonl --dtype fp16 --out none
fails "cuda with no GPU" 1 "there is no GPU" \
    env CUDA_VISIBLE_DEVICES= "$TRAIN" --device cuda --model tiny --data rows.jsonl --out none
on_gpu() { "$EMU_TRAIN" --model tiny --data rows.jsonl --batch-size 16 --overwrite "$@"; }
fails "bf16 on Turing" 1 "needs an Ampere GPU" on_gpu --device cuda:1 --dtype bf16 --out none
for gpu in "0 F16 float16" "1 F16 float16"; do
    read -r ordinal type name <<<"$gpu"
    given on_gpu --device "cuda:$ordinal" "${some[@]}" --out out
    holds "$name steps follow the CPU's" 'map(.loss) | close(.[:4]; .[4:]; 0.01)' usual/metrics.jsonl out/metrics.jsonl
    holds "$name steps save a $name model" "(.[0] | map(.dtype) | unique) == [\"$type\"] and .[1].dtype == \"$name\"" \
        <(header out/model.safetensors) out/config.json
done

fails "fp8 on Ampere" 1 "needs an Ada or Hopper GPU" on_gpu --device cuda:0 --dtype fp8 --out none
fails "fp8 on the CPU" 1 "this is the CPU" train --model tiny --data rows.jsonl --dtype fp8 --out none
fails "fp8 in ./generate" 2 "--quantize int8" generate --model tiny --prompts rows.jsonl --dtype fp8
given on_gpu --device cuda:2 --dtype fp8 "${some[@]}" --out fp8
holds "fp8 steps follow the CPU's" 'map(.loss) | close(.[:4]; .[4:]; 0.02)' usual/metrics.jsonl fp8/metrics.jsonl
holds "fp8 steps save a 16-bit model" \
    '.[0].dtype == "float16" and .[1].dtype == "fp8"' fp8/{config,train_settings}.json

# Every step has the same batch and rate here, so a skipped step only delays the rest.
scaled() { given on_gpu --device cuda:1 --no-shuffle --dropout 0 --lr 1e-4 --lr-schedule constant \
    --warmup-steps 0 "$@"; }
scaled --loss-scale $((1 << 24)) --steps 12 --out out
safe=$(jq -s 'map(select(.skipped | not))[0].loss_scale' out/metrics.jsonl)
scaled --loss-scale $((2 * safe)) --steps 3 --out overflow
holds "an fp16 overflow skips that step alone, and halves the scale" "map(.skipped) == [true, null, null] and
    map(.loss_scale) == [$((2 * safe)), $safe, $safe] and .[0].loss == .[1].loss and .[0].grad_norm == null" \
    overflow/metrics.jsonl
scaled --loss-scale "$safe" --steps 2 --out out
is "a skipped step leaves no trace in the weights" "$(weights overflow)" "$(weights out)"

section "failing"

fails_late "a run that diverges" "is not finite" \
    train --model tiny --data rows.jsonl --steps 9 --lr 1e30 --save-every 5 --out diverged
is "a run that diverges saves no model" "$(names diverged)" "$EVENTS loss.svg metrics.jsonl train_settings.json"
holds "a run that diverges writes no metric that is not a number" \
    'length > 0 and all(.[][]; type == "number")' diverged/metrics.jsonl
fails_late "weights that overflow in the last update" "is not finite" \
    train --model tiny --data rows.jsonl --lr 1e30 --weight-decay 1000 --steps 1 --val-data rows.jsonl --out late
is "weights that overflow are not saved" "$(names late)" "$EVENTS metrics.jsonl train_settings.json"

fails "a missing model" 1 "./absent" train --model ./absent --data rows.jsonl --out none
fails "a config with no weights" 1 "pass --from-scratch" train --model shape --data rows.jsonl --out none
fails "a --seq-len past the context" 1 "context of 16" train --model tiny --data rows.jsonl --seq-len 17 --out none
copy_model tiny broken '.n_inner = 24'
fails "a wrong shape" 1 "has shape [16, 16], but" train --model broken --data rows.jsonl --out none
jq '.activation_function = "sine"' tiny/config.json >broken/config.json
fails "an unknown config value" 1 "activation_function" train --model broken --data rows.jsonl --out none
cp tiny/config.json broken && echo '{"eos_token_id":' >broken/generation_config.json
fails_late "a broken generation config, before any step" "generation_config.json" train --model broken \
    --data rows.jsonl --out none
fails "--out is a file" 1 "rows.jsonl: cannot use this" train --model tiny --data rows.jsonl --out rows.jsonl
to_full_disk() { train "$@" >/dev/full; }
fails_late "results that cannot be printed" "standard output" to_full_disk --model tiny --data rows.jsonl --eval-only
ok "no refusal has made its --out" test ! -e none

done_testing
