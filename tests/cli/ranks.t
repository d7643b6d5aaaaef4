#!/usr/bin/env bash
# Several ranks: CPU ranks through Open MPI, and GPU ranks through the emulator, or real NCCL where there is a GPU.
# shellcheck disable=SC2016 # jq's variables
. tests/cli/training.sh

export OMP_NUM_THREADS=1

# by_hand RANKS COMMAND...: as torchrun would, but nothing is killed. Prints each rank's exit code.
# Rank 1 also gets the words of $RANK_1.
by_hand() {
    local rank more processes=()
    for ((rank = 0; rank < $1; rank++)); do
        more=()
        [ "$rank" != 1 ] || read -ra more <<<"${RANK_1:-}"
        RANK=$rank WORLD_SIZE=$1 LOCAL_RANK=0 NCCL_HOSTID=host$rank "${@:2}" "${more[@]}" >&2 &
        processes+=($!)
    done
    echo "${processes[*]}" >pids
    for rank in "${processes[@]}"; do
        wait "$rank" 2>/dev/null
        echo -n "$? "
    done
}

# numbers FOLDER: the weights of an fp32 model or adapter.
numbers() {
    local file=("$1"/*model.safetensors)
    od -An -v -tf4 -j"$((8 + $(od -An -N8 -tu8 "${file[0]}")))" "${file[0]}" | jq -sc .
}

# alike NAME A B [TOLERANCE]: these runs have the same counts, and losses, norms and weights to rounding.
alike() {
    holds "$1" 'def run(i): .[i] | map([.loss, (.grad_norm | log), .val_loss, .tokens, .targets, .attention_pairs]);
        close(run(0); run(1); $within) and close(.[2]; .[3]; $within)' --argjson within "${4:-2e-5}" \
        <(jq -s . "$2/metrics.jsonl") <(jq -s . "$3/metrics.jsonl") <(numbers "$2") <(numbers "$3")
}

section "the same mathematics"

# Five rows in batches of four leave some ranks with no row, as does the one for validation.
small_llama llama '.num_hidden_layers = 3 | .vocab_size = 32 | .tie_word_embeddings = false | .attention_dropout = 0.1'
rows 5 0 >five.jsonl
rows 1 0 3 >one.jsonl
given train --model llama --from-scratch --data five.jsonl --steps 0 --out base
job=(--model base --data five.jsonl --val-data one.jsonl --batch-size 4 --steps 4 --eval-every 1 --lr 1e-2 --eps 1e-4
    --dropout 0.1 --weight-decay 0.1 --lr-schedule constant --warmup-steps 0)

declare -A kinds=([adamw]="" [muon]="--optimizer muon" [lora]="--lora-rank 2" [merged]="--lora-rank 2 --merge")
for kind in adamw muon lora merged; do
    read -ra flags <<<"${kinds[$kind]}"
    given train "${job[@]}" "${flags[@]}" --out "$kind"
    for sharding in "" --shard-weights; do
        for count in 2 3; do
            name="$kind on $count CPU ranks${sharding:+, sharded}"
            ok "$name" on_cpus $count "${job[@]}" "${flags[@]}" $sharding --out "$name"
            alike "$name: as on one" "$kind" "$name"
        done
        ok "$kind on 3 GPU ranks${sharding:+, sharded}" \
            on_emulator 3 "${job[@]}" "${flags[@]}" $sharding --dtype fp32 --out "gpus$kind$sharding"
        alike "$kind on 3 GPU ranks${sharding:+, sharded}: as on one CPU" "$kind" "gpus$kind$sharding"
    done
done
holds "the steps that are compared moved the weights far more than the tolerance" 'close(.[0]; .[1]; 1e-2) | not' \
    <(numbers base) <(numbers adamw)
is "only rank 0 prints progress" "$(grep -c '^settings: ' <<<"$stderr")" 1
is "the ranks' rendezvous leaves nothing" "$(find gpusadamw -name '.ranks*' | wc -l)" 0

for sharding in "" --shard-weights; do
    ok "several micro-batches on each rank, recomputed${sharding:+, sharded}" on_emulator 2 "${job[@]}" $sharding \
        --dtype fp32 --micro-batch-tokens 8 --recompute block --out "small$sharding"
    alike "several micro-batches${sharding:+, sharded}: as on one CPU" adamw "small$sharding"
done

for family in gpt-oss mllama gemma4 gemma4-moe qwen2-moe; do
    model=(--model "$MODELS/$family" --data "$MODELS/$family/rows.jsonl" --steps 2 --lr 1e-3 --eps 1e-4
        --optimizer muon)
    given train "${model[@]}" --out "$family"
    ok "$family on 3 ranks, sharded" on_cpus 3 "${model[@]}" --shard-weights --out "$family-3"
    alike "$family on 3 ranks: as on one" "$family" "$family-3" 1e-4
done

for flags in "--dtype bf16 --shard-weights" "--dtype fp16 --loss-scale 1048576"; do
    read -ra flags <<<"$flags"
    given on_emulator 1 "${job[@]}" "${flags[@]}" --out "one-${flags[1]}"
    ok "${flags[*]} on 2 ranks" on_emulator 2 "${job[@]}" "${flags[@]}" --out "two-${flags[1]}"
    holds "${flags[*]} on 2 ranks has one rank's losses" 'close(.[0] | map(.loss); .[1] | map(.loss); 1e-2)' \
        <(jq -s . "one-${flags[1]}/metrics.jsonl") <(jq -s . "two-${flags[1]}/metrics.jsonl")
done
contains "an fp16 overflow skips the step on both ranks" "$stderr" "step 1: skipped"

section "NCCL"

# With no NCCL every rank says so at once. So a rank that waits shows that this machine has a GPU and NCCL.
run env EMU_MISSING=libnccl RANK=1 WORLD_SIZE=2 timeout 60 "$EMU_TRAIN" "${job[@]}" --out no-nccl
contains "with no NCCL, a rank does not wait for rank 0" "$status $stderr" "1 train: rank 1: cannot load NCCL"
run env RANK=1 WORLD_SIZE=2 "$TRAIN" "${job[@]}" --device cuda:0 --rank-timeout 1 --out no-rank-0
if [[ $stderr != *"not all have started"* ]]; then
    skip "two ranks through the real NCCL" "${stderr##*$'\n'}"
else
    for sharding in "" --shard-weights; do
        NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 \
            run by_hand 2 "$TRAIN" "${job[@]}" $sharding --device cuda:0 --dtype fp32 --rank-timeout 120 \
            --out "nccl$sharding"
        alike "two ranks on one GPU, through NCCL${sharding:+, sharded}" adamw "nccl$sharding" 1e-4
    done
fi

section "frozen parts, images and what is saved"

# as_on_one NAME LAUNCH FLAG...: two sharded ranks end as one CPU does.
as_on_one() {
    given train "${@:3}" --out "$1"
    ok "$1, on 2 ranks" "$2" 2 "${@:3}" --dtype fp32 --shard-weights --out "$1-2"
    alike "$1, on 2 ranks: as on one" "$1" "$1-2" 1e-4
}

as_on_one "frozen embeddings" on_emulator "${job[@]}" --freeze embeddings --optimizer muon
as_on_one best on_emulator "${job[@]}" --keep-best --lr 0.03
holds "--keep-best kept an early step" 'map(.saved.step) == [2, 2]' \
    best{,-2}/train_settings.json

# Batches of two leave a rank with no image, and then with no row.
cp -R --no-preserve=mode "$MODELS"/idefics3/{images,texts.jsonl} .
pairs=(--batch-size 2 --no-shuffle --steps 2 --lr 1e-3 --eps 1e-4)
with_images=(--data texts.jsonl "${pairs[@]}")
as_on_one "a tower" on_emulator --model "$MODELS/idefics3" "${with_images[@]}"
as_on_one "a frozen tower" on_cpus --model "$MODELS/idefics3" "${with_images[@]}" --freeze vision --val-data texts.jsonl
as_on_one "only the tower" on_cpus --model "$MODELS/idefics3" "${with_images[@]}" --freeze projector,text
mkdir siglip
jq '{model_type: "siglip", vision_config}' "$MODELS/idefics3/config.json" >siglip/config.json
small_llama text '.vocab_size = 257'
as_on_one "a new tower" on_cpus --model text --vision-model siglip --from-scratch "${with_images[@]}" \
    --lr-scale projector=1

ok "a sharded run takes no steps" on_emulator 2 "${job[@]}" --steps 0 --shard-weights --dtype fp32 --out same
ok "a sharded run of no steps saves the model that was loaded" cmp {base,same}/model.safetensors

ok "rank 0 samples alone" on_emulator 2 "${job[@]}" --sample-every 2 --dtype fp32 --out sampled
contains "rank 0 shows its sample" "$stderr" "step 4 sample: "
alike "sampling changes nothing" adamw sampled

section "checkpoints"

for kind in adamw muon lora; do
    read -ra flags <<<"${kinds[$kind]}"
    flags+=(--out "moved-$kind" --resume --save-every 1 --dtype fp32)
    given on_emulator 3 "${job[@]}" "${flags[@]}" --steps 1 --shard-weights
    given train "${job[@]}" "${flags[@]}" --steps 2
    ok "$kind resumes on 3, 1 and 2 ranks" on_emulator 2 "${job[@]}" "${flags[@]}"
    contains "$kind resumes from the last checkpoint" "$stderr" "checkpoint-2"
    alike "$kind ends as if unbroken" "$kind" "moved-$kind"
done
ok "a finished run is left alone" on_emulator 2 "${job[@]}" "${flags[@]}"
contains "a finished run says that it has finished" "$stderr" "has finished already"

section "memory"

plan() { train --model "$ROOT/scripts/shapes/llama-1b" --from-scratch --measure-vram 1 --json --device auto "$@"; }
holds "each rank holds 6 bytes a weight, and its share of 12 more" \
    'map(.parts | (.weights + .gradients + .optimizer) / 1235814400) | close(.; [18, 12, 7.5]; 0.02)' \
    <(for count in 1 2 8; do plan --plan-for h100 --gpus $count 2>/dev/null; done)
holds "sharding the weights takes less again" '.[1].planned_bytes < 0.7 * .[0].planned_bytes' \
    <(for sharding in "" --shard-weights; do plan --plan-for h100 --gpus 8 $sharding 2>/dev/null; done)
holds "real steps peak lower with more ranks, and again when sharded" 'map(.peak_bytes) | . == (unique | reverse)' \
    <(tail -qn1 {adamw,"adamw on 2 CPU ranks","adamw on 3 CPU ranks","adamw on 3 CPU ranks, sharded"}/metrics.jsonl)

limit_on() { on_emulator "$1" "${job[@]}" --steps 1 --out "limit$1" 2>&1 | sed -n 's/.* planned, of \([0-9.]*\) GiB.*/\1/p'; }
holds "the limit leaves out the 1 GiB that the emulated NCCL takes" 'close(.[0] - .[1]; 1; 0.11)' \
    <(limit_on 1 && limit_on 2)

section "failures"

long=("${job[@]}" --steps 100000 --save-every 2 --device cuda:0 --threads 1 --dtype fp32 --deterministic)
wait_for() { for _ in {1..1200}; do [ ! -e "$1" ] || return 0; sleep 0.05; done; }
# signal_rank_1 SIGNAL OUT: once by_hand's job has a checkpoint.
signal_rank_1() { wait_for "$2/checkpoint-2" && kill "-$1" "$(cut -d' ' -f2 pids)"; }
steps_in() { wc -l <"$1/metrics.jsonl"; }

signal_rank_1 TERM stopped &
run by_hand 2 "$EMU_TRAIN" "${long[@]}" --out stopped
is "a signal to one rank stops both" "$stdout" "143 143 "
ok "a signal to one rank leaves a checkpoint" test -d "stopped/checkpoint-$(steps_in stopped)"

signal_rank_1 KILL killed &
run by_hand 2 "$EMU_TRAIN" "${long[@]}" --out killed --rank-timeout 5
is "when one is killed, the other exits" "$stdout" "1 137 "
contains "the rank that outlives another says why it exits" \
    "$stderr" "rank 0: gave up on the other ranks after 5 s (--rank-timeout): one has died"
end=$(($(steps_in killed) + 2))
given on_emulator 2 "${long[@]}" --steps $end --out whole
ok "--resume continues a job whose rank was killed" on_emulator 2 "${long[@]}" --steps $end --out killed --resume
alike "a killed job resumes to the same bits, however far it had got" whole killed 0

"$EMU_TRAIN" --gpus 2 "${long[@]}" --out watched 2>log &
wait_for watched/checkpoint-2
read -r _ second _ <"/proc/$!/task/$!/children"
kill -KILL "$second"
wait $!
is "--gpus ends the job when a rank is killed" "$?: $(grep '^train: ' log)" \
    "1: train: rank 1 has died (Killed), so the job stops"

RANK_1="--data missing.jsonl" run by_hand 2 "$EMU_TRAIN" "${long[@]}" --out unread
is "one rank's error ends both" "$stdout" "1 1 "
contains "one rank's error names the rank" "$stderr" "train: rank 1: missing.jsonl"
run by_hand 3 "$EMU_TRAIN" "${long[@]}" --data missing.jsonl --out unread
is "an error that all have is printed once" "$stdout$(grep -c missing.jsonl <<<"$stderr")" "1 1 1 1"
RANK_1="--lr 0.5" run by_hand 2 "$EMU_TRAIN" "${long[@]}" --out unread
contains "ranks with other options are refused" "$stderr" "rank 1: its options, model, data or GPU's precision are not"
run by_hand 2 "$EMU_TRAIN" "${long[@]}" --lr 1e30 --grad-clip 0 --out diverged
is "a loss that is not finite ends both, with one line" "$stdout$(grep -c '^train: ' <<<"$stderr")" "1 1 1"

# The shorter row of a step goes to rank 1.
jq -sc '.[0, 1, 0], (.[2] | .images = ["late.jpg"])' texts.jsonl >late.jsonl
flags=(--model "$MODELS/idefics3" "${pairs[@]}" --data late.jsonl --val-data texts.jsonl --eval-every 1)
head -c 700 images/wide.jpg >late.jpg
fails_late "a broken image on one rank" "rank 1: late.jsonl:4: late.jpg: " \
    on_cpus 2 "${flags[@]}" --shard-weights --out late.out
holds "a broken image keeps the step before it" \
    'map(.step) == [1]' late.out/metrics.jsonl
cp images/wide.jpg late.jpg
given on_cpus 2 "${flags[@]}" --out late.out --resume
given train "${flags[@]}" --out late.whole
holds "once the image is mended, the run ends as a sound one does" 'close(.[0]; .[1]; 1e-4)' \
    <(numbers late.out) <(numbers late.whole)
head -c 700 images/wide.jpg >late.jpg
fails_late "a broken image on one rank, in the first validation" "rank 1: late.jsonl:4: late.jpg: " \
    on_cpus 2 "${flags[@]}" --data texts.jsonl --val-data late.jsonl --shard-weights --out unstarted

mkdir -p blocked/config.json
run by_hand 2 "$EMU_TRAIN" "${job[@]}" --device cuda:0 --shard-weights --out blocked --overwrite
is "a save that fails ends both, with one line" "$stdout$(grep -c '^train: ' <<<"$stderr")" "1 1 1"

mkdir -p stale && mkdir -m 700 stale/.ranks
head -c 144 /dev/zero >stale/.ranks/answer
head -c 8 /dev/zero >stale/.ranks/1
RANK=1 WORLD_SIZE=2 fails "an old job's key is not taken" 1 "not all have started" \
    "$EMU_TRAIN" "${job[@]}" --device cuda:0 --out stale --rank-timeout 1
ok "an old job's key does not hinder a new job" on_emulator 2 "${job[@]}" --out stale

section "launchers"

for rank in 0 1; do
    SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$rank SLURM_LOCALID=$rank "$EMU_TRAIN" "${job[@]}" --dtype fp32 --out slurm \
        2>"log$rank" &
done
wait
alike "srun's variables make a job, here of an sm_80 and an sm_75" adamw slurm
for rank in 0 1; do
    PMI_SIZE=2 PMI_RANK=$rank MPI_LOCALRANKID=$rank MPI_LOCALNRANKS=2 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 \
        "$EMU_TRAIN" "${job[@]}" --dtype fp32 --out mpich 2>"mpich-$rank.log" &
done
wait
contains "MPICH's variables make a job, even under Slurm" "$(<mpich-0.log)" "ranks: 2"
SLURM_NTASKS=8 SLURM_PROCID=0 ok "a batch script's variables make no job" train "${job[@]}" --out batch
RANK=2 WORLD_SIZE=2 fails "a rank out of range" 1 'RANK is "2"' train "${job[@]}" --out bad
RANK=0 WORLD_SIZE=2 fails "CPU ranks need mpirun" 1 "must be started by mpirun" train "${job[@]}" --out bad
fails "--gpus starts no CPU ranks" 2 "start CPU ranks with mpirun" train "${job[@]}" --gpus 2 --out bad
fails "--gpus cannot share standard input" 2 '"-" must be a regular file' \
    on_emulator 2 --model base --data - --out bad <five.jsonl
fails "--gpus cannot share a pipe" \
    2 "must be a regular file" on_emulator 2 "${job[@]}" --val-data <(cat one.jsonl) --out bad
exits "--gpus sees its ranks fail, even if SIGCHLD was ignored" 1 \
    env --ignore-signal=CHLD "$EMU_TRAIN" --gpus 2 "${long[@]}" --data missing.jsonl --out bad
RANK=1 WORLD_SIZE=2 run train "${job[@]}" --eval-only
is "rank 0 evaluates alone" "$status:$stdout$stderr" "0:"
RANK=1 WORLD_SIZE=2 run train --model lora --merge --steps 0 --lora-rank 2 --data five.jsonl --out alone
is "rank 0 merges alone" "$status:$stderr$(find . -name alone)" "0:"

done_testing
