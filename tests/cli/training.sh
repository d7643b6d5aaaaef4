# shellcheck shell=bash
# What the tests of ./train share, on top of lib.sh: a model and rows so small that a run takes a few milliseconds.
. tests/cli/lib.sh

# It takes its faults from the environment: see faults.c.
export FAULTY_TRAIN=$BUILD/faulty/train
EVENTS=events.out.tfevents.0.causal

train() { "$TRAIN" --device cpu "$@"; }
generate() { "$GENERATE" --device cpu "$@"; }

# given COMMAND...: prepares for a check. If it fails, the rest would mean nothing.
given() {
    run "$@"
    [ "$status" = 0 ] || { echo "Bail out! $*: $stderr" && exit 1; }
}

# fails_late NAME WORDS COMMAND...: it exits with 1, and after any notes, one line of error contains WORDS.
fails_late() {
    run "${@:3}"
    [[ $status = 1 && ${stderr##*$'\n'} = "train: "*"$2"* ]]
    report_run $? "$1"
}

# rows COUNT LENGTH [SALT]: id rows below 32, of LENGTH tokens, or with a LENGTH of 0 of 4 to 10.
rows() {
    jq -nc --argjson count "$1" --argjson length "$2" --argjson salt "${3:-0}" 'range($count) as $row |
        {input_ids: [range(if $length > 0 then $length else 4 + $row % 7 end) | (. * . + 5 * $row + $salt) % 32]}'
}

# Shared memory only, so that no test looks for a network.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_btl_vader_single_copy_mechanism=none
export OMPI_MCA_mpi_yield_when_idle=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# on_cpus RANKS FLAG...: Open MPI leaks, so the search for leaks is left to the GPU ranks. mpirun's own remarks stand
# between rules, and are left out.
on_cpus() {
    ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 mpirun --oversubscribe --bind-to none -n "$1" "$TRAIN" \
        --device cpu --threads 1 --rank-timeout 120 "${@:2}" </dev/null 2>&1 >&3 | sed '/^------/,/^------/d' >&2
} 3>&1
# on_emulator RANKS FLAG...
on_emulator() { "$EMU_TRAIN" --gpus "$1" --device cuda:0 --threads 1 --rank-timeout 120 "${@:2}"; }

# digest FOLDER: the names and contents of all its files.
digest() { (cd "$1" && find . -type f -print0 | sort -z | xargs -0 cksum); }

# names FOLDER: what it holds, on one line.
names() { (cd "$1" && LC_ALL=C && echo *); }

# header FILE: that of a safetensors file, without its metadata.
header() { head -c "$((8 + $(od -An -N8 -tu8 "$1")))" "$1" | tail -c +9 | jq -c 'del(.__metadata__)'; }

# scores MODEL [FLAG...]: its logprobs for the tokens of rows.jsonl.
scores() {
    generate --model "$@" --prompts rows.jsonl --json --max-new-tokens 0 --prompt-logprobs 2>/dev/null |
        jq -sc 'map(.prompt_logprobs)'
}

# same_run A B [DIFF_OPTION...]: every file in these --out folders agrees, but for when the run began. TensorBoard's
# events all have that, so only their size counts. Other times agree too if both are the faulty program's.
same_run() {
    diff -rq -I '^ *"started":' -x "$EVENTS" "$@" && [ "$(wc -c <"$1/$EVENTS")" = "$(wc -c <"$2/$EVENTS")" ]
}

# each_fault CHECK COMMAND...: for a failure and for a kill at each of its changes to the file system in turn, runs the
# command on `out`, a fresh copy of the folder `before` if there is one, and then CHECK with the kind of fault. Prints
# what went wrong, if anything did.
each_fault() {
    local kind n code lines
    for kind in fail KILL; do
        for ((n = 1; ; n++)); do
            rm -rf out
            [ ! -d before ] || cp -R before out
            { FAULT=$kind:$n "${@:2}" --out out; } 2>log
            code=$? lines=$(<log)
            [[ $lines = *"fault: "* ]] || break
            # A failure may pass unseen only where it does no harm, which CHECK will show.
            [[ $kind:$code = KILL:137 || $kind:$code = fail:0 ||
                $kind:$code:$lines = fail:1:*$'\ntrain: '*": cannot "* ]] &&
                "$1" "$kind" >>log 2>&1 && continue
            echo "$kind:$n, exit code $code" && grep -A 99 '^fault: ' log
            return 1
        done
        ((n > 10 && code == 0)) || { echo "only $n faults: $lines" && return 1; }
        echo "$kind: $((n - 1)) faults"
    done
}

# `tiny` is a GPT-2 with dropout, random weights and no tokenizer.
mkdir shape
echo '{"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "n_inner": 16, "n_positions": 16,
    "vocab_size": 32,
    "bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}' >shape/config.json
rows 10 0 >rows.jsonl
rows 3 0 7 >held-out.jsonl
given train --model shape --from-scratch --data rows.jsonl --steps 0 --out tiny
cp shape/config.json tiny
rm tiny/{metrics.jsonl,train_settings.json,README.md,"$EVENTS"}
