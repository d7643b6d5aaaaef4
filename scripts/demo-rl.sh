#!/bin/sh
# Trains a tiny Llama on sums that are mostly answered with a shrug, and then has GRPO reward the right answers, in
# demo-rl/. $TRAIN and $GENERATE name other builds of the programs.
set -eu
cd "$(dirname "$0")/.."

. scripts/demo-lib.sh
mkdir -p demo-rl

# Each sum of two digits, with its right answer once among three that are not.
awk 'function row(file, answer) { printf "{\"prompt\": \"%d + %d =\", \"completion\": \" %s\"}\n", a, b, answer >file }
    BEGIN {
        for (a = 0; a < 10; a++)
            for (b = 0; b < 10; b++) {
                row("demo-rl/sums.jsonl", a + b)
                for (i = 0; i < 4; i++) row("demo-rl/replies.jsonl", i ? "no idea" : a + b)
            }
    }'

show_and_run "${TRAIN:-./train}" --model data/samples/demo --from-scratch --data demo-rl/replies.jsonl \
    --steps 5000 --lr 3e-3 --out demo-rl/before --overwrite
show_and_run "${GENERATE:-./generate}" --model demo-rl/before --prompt "7 + 8 ="
show_and_run "${TRAIN:-./train}" --model demo-rl/before --data demo-rl/sums.jsonl --reward number --val-split 20 \
    --batch-size 16 --steps 300 --lr 1e-4 --max-new-tokens 10 --out demo-rl/after --overwrite
show_and_run "${GENERATE:-./generate}" --model demo-rl/after --prompt "7 + 8 ="
