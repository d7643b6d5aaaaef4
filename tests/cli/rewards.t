#!/usr/bin/env bash
# What users give to post-training: rewards, rows of preferences, and flags. objectives.t has its mathematics.
# shellcheck disable=SC2016 # jq's variables, and those of the commands
. tests/cli/training.sh

export OMP_NUM_THREADS=1
cp -R "$ROOT"/tests/dumps/objectives/{student,teacher,*.jsonl} .
echo '{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}' \
    >student/chat_template.jinja
some=(--model student --batch-size 2 --group-size 2 --max-new-tokens 6 --no-shuffle --steps 3)
# rewarded COMMAND FLAG...: on the rows of $DATA.
rewarded() { train "${some[@]}" --data "${DATA:-prompts.jsonl}" --out out --overwrite --reward-command "$@"; }

section "a reward command"

jq -nc '{prompt: "$(touch run) `touch run` \"\n\u0000", id: 7, n: 5, stop: "x", context: {a: [1]}}, {prompt: "b"}' >odd.jsonl
DATA=odd.jsonl given rewarded 'echo >>starts; tee asked | jq --unbuffered -c "{long: (.token_ids | length), half: 0.5}"'
contains "leaves a note of a field that may have been for the model" "$stderr" 'passed over "context"'
is "is started once" "$(wc -l <starts)" 1
ok "gets text only as JSON" test ! -e run
holds "gets each sample with all of its row's fields" '.[0] as $row | .[2:] | length == 12 and
    (map(select(.row == $row)) | length) == 6 and all(.text != null and (.finish_reason | IN("eos", "length")))' \
    odd.jsonl asked
holds "its answers are those of their samples" 'length == 12 and all(.reward == (.token_ids | length) + 0.5 and
    .rewards.half == 0.5 and has("step", "index", "prompt_ids", "text", "advantage"))' out/samples.jsonl
holds "its named rewards are metrics" 'all(.["reward/half"] == 0.5 and .["reward/long"] == .answer_tokens)' out/metrics.jsonl
ok "is not published with the model" test -z "$(grep -r 'tee asked' out)"

jq -nc 'range(2) | {prompt: "a", padding: ("x" * 300000)}' >large.jsonl
DATA=large.jsonl ok "can be given more than a pipe holds, and answer with as much" \
    rewarded 'jq --unbuffered -c "{(.row.padding): 1}"' --steps 1
jq -nc '{prompt: "a", completion: "b"}' >one.jsonl
for example in "$ROOT"/scripts/rewards/*; do
    DATA=one.jsonl given rewarded "$example"
    holds "the example ${example##*/} works" 'length == 6 and all(.reward | numbers)' out/samples.jsonl
done

given rewarded 'jq --unbuffered ".token_ids | add"'
ok "one that gives a signal is not reported" test "${stderr/nothing was learned/}" = "$stderr"
given rewarded 'jq --unbuffered 1'
contains "one that gives all the same is reported" "$stderr" "nothing was learned"
echo "One prompt a line" >lines.txt
DATA=lines.txt fails_late "has no prompts in a text" "--data: GRPO needs rows" rewarded 'jq --unbuffered 1'

section "a reward command that fails"

# After the four samples of each of two steps.
then_it() { echo 'for i in 1 2 3 4 5 6 7 8; do read -r line; echo "${#line}"; done; read -r line; '"$1"; }
right='while read -r line; do echo "${#line}"; done'
given train "${some[@]}" --data prompts.jsonl --reward-command "$right" --out whole
while IFS='|' read -r name words command; do
    fails_late "$name" "--reward-command: $words" rewarded "$(then_it "$command")" --reward-timeout 1
    ok "$name, and the steps so far have a checkpoint" test -d out/checkpoint-2
done <<'END'
dies|it exited with status 3 before|exit 3
is killed|it was killed by signal 9|kill -9 $$
says NaN|it wrote `NaN`, which is not a finite number|echo NaN
says a number past any float|it wrote `1e999`|echo 1e999
says a word|it wrote `?[1mright`|printf '\033[1mright\n'
says true|it wrote `true`|echo true
says two numbers|it wrote `1, 2`|echo 1, 2
names a text|it wrote `{"a": "1"}`|echo '{"a": "1"}'
says too much|it wrote `1`, when no answer was due|yes 1
stalls|it gave no answer in 1 s|sleep 60 & echo $! >child; wait
END
ok "nothing that it started is left" test -z "$(ps -o state= -p "$(<child)" | grep -v Z)"
given train "${some[@]}" --data prompts.jsonl --reward-command "$right" --out out --resume
ok "a mended one goes on to the same model" cmp whole/model.safetensors out/model.safetensors
ok "a mended one goes on to the same samples" cmp whole/samples.jsonl out/samples.jsonl
fails_late "on one rank, it stops them all" "--reward-command: it exited" \
    on_emulator 2 "${some[@]}" --data prompts.jsonl \
    --reward-command 'read -r line; case $line in *Two*) exit 1 ;; esac; echo 1; '"$right" --out ranks
fails_late "a model that diverges is not saved" "try a lower --lr" rewarded "$right" --lr 1e30 --grad-clip 0 --warmup-steps 0
ok "a run that fails leaves the earlier one's samples" cmp whole/samples.jsonl out/samples.jsonl

section "built-in rewards"

jq -nc '{prompt: "a", completion: " It is 1,250.0"}' >known.jsonl
given memorise parrot known.jsonl
graded() {
    jq -nc --arg answer "$2" '{prompt: "a", completion: $answer}' >graded.jsonl
    train --model parrot --val-data graded.jsonl --eval-only --json --reward "$1" 2>/dev/null | jq -c '[.val_reward, .val_loss]'
}
is "exact, but for spaces" "$(graded exact "It is 1,250.0 ")" "[1,-1]"
is "not exact" "$(graded exact 1250)" "[0,0]"
is "the same last number" "$(graded number "3 #### 1250")" "[1,-1]"
is "another number" "$(graded number 250)" "[0,0]"
fails_late "a row with no answer" "prompts.jsonl:1: --reward needs the right answer" \
    train "${some[@]}" --data prompts.jsonl --reward exact --out none
fails_late "an answer with no number" "answers.jsonl:1: --reward number needs a number" \
    train --model student --data answers.jsonl --reward number --out none
given train "${some[@]}" --data answers.jsonl --reward exact --seq-len 40 --val-split 1 --steps 2 --out out --overwrite
contains "a prompt that is too long is counted" "$stderr" "1 row left out for having no room for an answer within 40 tokens"
holds "an index is the row's in its file" '.[:6] as $rows | .[6:] | length == 8 and
    all((.prompt_ids | length) == ($rows[.index].prompt | length))' answers.jsonl out/samples.jsonl

section "pairs"

LIBRARY='def chat(f): [f] | to_entries | map({role: (if .key % 2 == 0 then "user" else "assistant" end), content: .value});'
write() { jq -nc "$LIBRARY $1" >row.jsonl; }
# reads NAME ROW WANT FLAG...
reads() {
    write "$2"
    is "$1" "$(train --model student --data row.jsonl --show-data 9 "${@:4}" 2>notes | grep -v '^---' | xargs)" "$3"
}
refuses() {
    write "$2"
    fails_late "$1" "$3" train --model student --data row.jsonl --out none "${@:4}"
}
CHATS="u:Q<end>a:⟦A<end>⟧ u:Q<end>a:⟦B<end>⟧"

reads "strings" '{prompt: "Q", chosen: "A", rejected: 2}' "Q⟦A<end>⟧ Q⟦2<end>⟧"
contains "are counted" "$(<notes)" "2 sequences in 1 pair"
reads "strings under --chat" '{prompt: "Q", chosen: "A", rejected: "B"}' "$CHATS" --chat
reads "strings that begin with the prompt" '{chosen: "It is é", rejected: "It is è"}' "It is⟦ é<end>⟧ It is⟦ è<end>⟧"
reads "turns" '{prompt: chat("Q"), chosen: chat("Q", "A")[1:], rejected: chat("Q", "B")[1:]}' "$CHATS"
reads "turns that begin with the prompt" '{chosen: chat("P", "O", "Q", "A"), rejected: chat("P", "O", "Q", "B")}' \
    "u:P<end>a:O<end>u:Q<end>a:⟦A<end>⟧ u:P<end>a:O<end>u:Q<end>a:⟦B<end>⟧"
reads "with copies beside them" '{prompt: "Q", messages: chat("Q", "A"), chosen: chat("Q", "A"), rejected: chat("Q", "B")}' "$CHATS"
reads "lone turns after a conversation" '{conversations: [{from: "human", value: "Q"}],
    chosen: {from: "gpt", value: "A"}, rejected: {from: "gpt", value: "B"}}' "$CHATS"
reads "an instruction" '{instruction: "Q", chosen: "A", rejected: "B"}' "$CHATS"
reads "columns" '{q: "Q", good: "A", bad: "B"}' "$CHATS" --chat --column prompt=q --column chosen=good --column rejected=bad
reads "a side from the column that SFT learns" '{prompt: "Q", completion: "A", bad: "B"}' "$CHATS" --chat \
    --column chosen=completion --column rejected=bad
reads "a prompt that is ignored" '{prompt: "R", chosen: chat("Q", "A"), rejected: chat("Q", "B")}' "$CHATS" \
    --ignore prompt
reads "a completion that is ignored" '{prompt: "Q", completion: "C", chosen: "A", rejected: "B"}' "$CHATS" --chat \
    --ignore completion
reads "one side as SFT" '{prompt: "Q", chosen: "A", rejected: "B"}' "Q⟦A<end>⟧" --column completion=chosen
reads "--objective sft" '{messages: chat("Q", "A"), chosen: "A", rejected: "B"}' "u:Q<end>a:⟦A<end>⟧" --objective sft
reads "a pair that is cut to no target goes whole" '{prompt: ("Q", "Long"), chosen: "A", rejected: "B"}' \
    "Q⟦A<end>⟧ Q⟦B<end>⟧" --seq-len 4
reads "sides that are the same, or are cut to be" '{prompt: "Q", chosen: "AAA1", rejected: ("AAA1", "AAA2", "BBB1")}' \
    "Q⟦AAA⟧ Q⟦AAA⟧ Q⟦AAA⟧ Q⟦AAA⟧ Q⟦AAA⟧ Q⟦BBB⟧" --seq-len 4
contains "sides that are the same are counted" "$(<notes)" "in 2 of 3 pairs the sides are the same"
refuses "no prompt" '{question: "Q", chosen: "A", rejected: "B"}' 'row.jsonl:1: "chosen" and "rejected" need a "prompt"'
refuses "two prompts" '{prompt: "R", chosen: chat("Q", "A"), rejected: chat("Q", "B")}' "which would be lost"
refuses "a field that would be lost" '{prompt: "Q", context: "C", chosen: "A", rejected: "B"}' '"context" may be part'
refuses "other rows among them" '{prompt: "Q", chosen: "A", rejected: "B"}, {text: "T"}' "takes only pairs"
fails_late "other rows to validate on" "--val-data: this run of DPO takes only pairs" \
    train --model student --data pairs.jsonl --val-data answers.jsonl --out none
given train --model student --data pairs.jsonl --val-split 2 --batch-size 2 --epochs 1 --out out --overwrite
holds "--val-split and --batch-size count pairs" 'length == 2 and (.[0].initial_val_loss - (2 | log) | fabs) < 1e-6 and
    (last.val_reward_accuracy | IN(0, 0.5, 1))' out/metrics.jsonl

section "labels"

objective_of() {
    write "$1"
    train --model student --data row.jsonl --steps 1 --out out --overwrite "${@:2}" 2>notes &&
        jq -r .objective out/train_settings.json
}
MIXED='{prompt: "Q", completion: "A", label: (true, false)}'
is "true and false" "$(objective_of "$MIXED")" kto
contains "true and false, with a word for those whose label is a class" "$(<notes)" "this is KTO"
is "that are ignored" "$(objective_of "$MIXED" --ignore label)" sft
is "that are the answers" "$(objective_of '{prompt: "Q", label: (true, false)}' --column completion=label)" sft
is "only true" "$(objective_of '{prompt: "Q", completion: "A", label: true}')" sft
is "on some rows" "$(objective_of "$MIXED"', {prompt: "Q", completion: "A"}')" sft
contains "on some rows, the false are left out" "$(<notes)" "1 row left out for being marked false"
write "$MIXED"
given train --model student --data row.jsonl --objective sft --lr-schedule constant --steps 1 --out old
jq 'del(.objective)' old/train_settings.json >older && mv older old/train_settings.json
given train --model student --data row.jsonl --steps 2 --out old --resume
is "a run from before there was KTO goes on as it began" "$(jq -r .objective old/train_settings.json)" sft

section "teachers"

fails_late "other tokens" "a teacher needs the student's tokens" \
    train --model student --data answers.jsonl --teacher "$MODELS/idefics3" --out none
fails_late "no tokenizer, and another vocabulary" "it has 32 and the student 257" \
    train --model student --data answers.jsonl --teacher tiny --out none
fails_late "prompts among answers" "takes only prompts with no answer" \
    train --model student --data answers.jsonl prompts.jsonl --teacher teacher --out none
given train --model student --data answers.jsonl --ignore completion --teacher teacher --steps 1 --max-new-tokens 2 \
    --out out --overwrite
holds "answers that are ignored are sampled" 'length == 6' out/samples.jsonl
copy_model teacher padded '.vocab_size = 300'
given train --model padded --from-scratch --data answers.jsonl --steps 0 --out padded --overwrite
for pair in "student padded" "padded student"; do
    ok "vocabularies that are padded differently: $pair" train --model "${pair% *}" --teacher "${pair#* }" \
        --data prompts.jsonl --steps 1 --max-new-tokens 4 --out out --overwrite
done

section "flags"

while IFS='|' read -r code words flags; do
    read -ra flags <<<"$flags"
    run train --model student --out none "${flags[@]}"
    [[ $status = "$code" && ${stderr##*$'\n'} = *"$words"* ]]
    report_run $? "${flags[*]}"
done <<'END'
1|--beta does nothing here|--data answers.jsonl --beta 1
1|--group-size does nothing here|--data answers.jsonl --teacher teacher --group-size 2
1|--temperature does nothing here|--data pairs.jsonl --temperature 2
1|with --beta 0, DPO has no gradient|--data pairs.jsonl --beta 0
1|dropout is off in DPO|--data pairs.jsonl --dropout 0.1
1|--batch-size must be at least 2|--data labels.jsonl --batch-size 1
1|which --eval-only lacks|--data pairs.jsonl --eval-only
1|cannot go with --shard-weights|--data answers.jsonl --reward exact --shard-weights
1|cannot hold the longest pair|--data pairs.jsonl --micro-batch-tokens 110
2|--group-size must be at least 2|--data answers.jsonl --reward exact --group-size 1
2|not both|--data answers.jsonl --reward exact --teacher teacher
2|GRPO needs --reward|--data answers.jsonl --objective grpo
2|--reward-timeout needs --reward-command|--data answers.jsonl --reward exact --reward-timeout 1
END
echo '{"reward-command": "touch run"}' >options.json
fails "a file cannot give a command" 2 "--config cannot give it" train "${some[@]}" --config options.json --out none
given train --model tiny --data rows.jsonl --reward-command 'jq --unbuffered .token_ids[0]' --steps 1 --sample-every 1 \
    --out out --overwrite
holds "a model's own dropout is off" '.[0].tokens > 0 and .[0].sampling_gap < 1e-4' out/metrics.jsonl
ok "a new model samples after ids, which leave it no tokenizer" train --model "$SAMPLES/demo" --from-scratch \
    --data rows.jsonl --reward-command 'jq --unbuffered .token_ids[0]' --steps 1 --max-new-tokens 2 --out out --overwrite
ok "no refusal has saved a model" test ! -e none/model.safetensors

done_testing
