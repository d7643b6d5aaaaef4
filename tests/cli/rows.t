#!/usr/bin/env bash
# Nothing in a row is dropped or mislearned in silence, and a refusal gives the flags that mend it.
. tests/cli/training.sh

export OMP_NUM_THREADS=1
small_llama bytes
printf '%s' '{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}{{ mark | default(":") }}{{ m.content }}' \
    '{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}' \
    '{% if add_generation_prompt %}a{{ mark | default(":") }}{% endif %}' >chat.jinja
echo '{"prompt": "Q", "completion": "A"}' >plain.jsonl
given train --model bytes --from-scratch --chat-template chat.jinja --chat --data plain.jsonl --steps 0 --out talker
eos=$(jq -r '.added_tokens[0].content' talker/tokenizer.json)

look() { train --model talker --show-data 9 --data "$@"; }
# shown FILE FLAG...: the sequences, with what is learned marked and a full stop for EOS.
shown() { look "$@" 2>notes | grep -v '^--- \|^$' | paste -sd '|' | sed "s/${eos//|/[|]}/./g"; }
# row JQ: writes the file of one row. There, chat("Q", "A") gives turns.
row() {
    jq -nc 'def chat(texts): [[texts] | to_entries[] | {role: ["user", "assistant"][.key % 2], content: .value}];'"$1" >row.jsonl
}
# learns NAME JQ WANT FLAG...
learns() { row "$2" && is "$1" "$(shown row.jsonl "${@:4}")" "$3"; }
# refuses NAME JQ WORDS FLAG...
refuses() { row "$2" && fails_late "$1" "$3" look row.jsonl "${@:4}"; }
# mended NAME FILE WANT: the file is refused, and the flags that the refusal gives make this of it.
mended() {
    local flags
    flags=$(look "$2" 2>&1 | sed -E 's/.* give //; s/ to use it.*//')
    is "$1" "$(eval "shown $2 $flags")" "$3"
}
prompted() { generate --model talker --max-new-tokens 0 --prompts "$@" 2>notes | jq -r '.error // (.prompt_ids | map(select(. < 256)) | implode)'; }

section "fields that say what to learn"

learns "a turn's weight" '{messages: chat("Q", "5", "R", "4")} | .messages[1].weight = 0' "u:Q.a:5.u:R.a:⟦4.⟧"
is "an ignored weight is not followed" "$(shown row.jsonl --ignore weight)" "u:Q.a:⟦5.⟧u:R.a:⟦4.⟧"
is "a weight stays with its turn under --system" "$(shown row.jsonl --system S)" "s:S.u:Q.a:5.u:R.a:⟦4.⟧"
learns "train: false" '{messages: chat("Q", "4", "R", "5")} | .messages[3].train = false' "u:Q.a:⟦4.⟧u:R.a:5."
refuses "a weight between 0 and 1" '{messages: chat("Q", "A")} | .messages[1].weight = 0.5' "give --ignore weight"
learns "masks" '{input_ids: [97, 98, 99, 100], completion_mask: [0, 0, 1, 1], assistant_masks: [0, 1, 1, 0]}' "ab⟦c⟧d"
learns "label: false" '{prompt: "Q", completion: ("no", "yes")} | .label = (.completion == "yes")' "Q⟦yes.⟧" \
    --objective sft
contains "label: false is counted" "$(<notes)" "1 row left out for being marked false"
learns "system beside messages" '{system: "S", messages: chat("Q", "A")}' "s:S.u:Q.a:⟦A.⟧"
refuses "two system turns" '{system: "S", messages: ([{role: "system", content: "T"}] + chat("Q", "A"))}' "--ignore system"
learns "history" '{instruction: "R", output: "B", history: [["Q", "A"]]}' "u:Q.a:⟦A.⟧u:R.a:⟦B.⟧"
learns "a row's template variables" '{messages: chat("Q", "A"), chat_template_kwargs: {mark: "="}}' "u=Q.a=⟦A.⟧" \
    --chat-template-kwargs '{"mark": "-"}'
learns "function_call" '{messages: chat("Q", ""), functions: [{name: "f"}]} | .messages[1].function_call = {name: "f"}' \
    '[{"type": "function", "function": {"name": "f"}}]u:Q.a:⟦[{"type": "function", "function": {"name": "f"}}].⟧'
learns "other names for roles" '{messages: chat("Q", "A")} | .messages[0].role = "prompter" | .messages[1].role = "Bot "' \
    "u:Q.a:⟦A.⟧"
learns "numbers as text" '{prompt: 1.5, completion: 4}, {messages: chat(2, true)}' "1.5⟦4.⟧|u:2.a:⟦true.⟧"
learns "--chat leaves texts alone" '{prompt: "Q", completion: "A", system: "S"}, {text: "ab"}' "s:S.u:Q.a:⟦A.⟧|a⟦b.⟧" --chat
row '{messages: chat("Q", "{"), continue_final_message: true}'
is "continue_final_message" "$(prompted row.jsonl)" "u:Qa:{"

section "fields that may be half of the row"

row '{instruction: "Q", context: "C", output: "A"}'
mended "context beside an instruction" row.jsonl "u:Q|C.a:⟦A.⟧"
is "an ignored context" "$(shown row.jsonl --ignore context)" "u:Q.a:⟦A.⟧"
contains "a prompt's context" "$(prompted row.jsonl)" "--column input=context"
row '{prompt: "Q", passage: "P", completion: "A"}'
mended "a passage beside a prompt" row.jsonl "P|Q⟦A.⟧"
row '{text: "good", label: "good"}'
mended "a label beside a text" row.jsonl "good⟦good.⟧"
row '{prompt: "Q", completion: "A", system: "S"}'
mended "a system turn beside strings" row.jsonl "s:S.u:Q.a:⟦A.⟧"
row "{id: 1, \"the user's words\": \"Q\", reply: \"A\"}"
mended "a row of no form" row.jsonl "Q⟦A.⟧"
refuses "a passage that the answer quotes" '{instruction: "Q", text: "One. Two.", output: "Two."}' "--ignore text"
refuses "an input that the answer quotes" '{prompt: "Q", input: "table", completion: "la table"}' "--ignore input"
learns "a text that repeats the whole row" '{instruction: "Q", output: "A", text: "### Q ### A"}' "u:Q.a:⟦A.⟧"
refuses "a weight beside token ids" '{input_ids: [5, 6, 7], weight: 0}' "--ignore weight"
learns "a copy is harmless" '{id: 1, prompt: "Q", messages: chat("Q", "A"), source: "web", note: ""}' "u:Q.a:⟦A.⟧"
contains "train lists what it passed over" "$(<notes)" 'passed over "id", "prompt", "source"'
prompted row.jsonl >/dev/null
contains "generate lists what it passed over" "$(<notes)" 'row.jsonl: passed over "prompt", "source"'
cp plain.jsonl rows.jsonl.txt
fails "rows under a text's name" 1 "rename it to end in .jsonl" look rows.jsonl.txt
printf 'ID\tText\tLabel\r\n1\tQ\tA\r\n' >sheet.txt
fails "a table under a text's name" 1 "rename it to end in .csv" look sheet.txt

section "flags that do nothing"

for flag in --system=S --train-on=all --chat-template=chat.jinja --chat-template-kwargs={} --column=prompt=x; do
    fails_late "$flag on plain strings" "${flag%%=*} does nothing here" look plain.jsonl "$flag"
done
refuses "--system where each chat has one" '{system: "S", messages: chat("Q", "A")}' "of its own" --system T
refuses "--column of a field that is not read" '{text: "a", b: "c"}' "--column promt does nothing" --column promt=b

section "tables"

printf 'Tickets\r\n\r\nID;Text;Category\r\n1;"caf\xe9;\r\n?";a\r\n2;none;\r\n' >tickets.csv
columns=(--column prompt=text --column completion=category --chat --encoding windows-1252)
run look tickets.csv
if [[ $stderr = *"no libcsv"* ]]; then
    skip "both programs read a table" "this build has no libcsv"
else
    is "train reads a table" "$(shown tickets.csv "${columns[@]}")" "u:café;|?.a:⟦a.⟧"
    contains "train says what it left of a table" "$(<notes)" \
        '1 row left out for having no target; passed over "id", and 1 line above the header'
    holds "generate reads a table" 'map([.id, .reference]) == [["1", "a"], ["2", null]]' \
        <(generate --model talker --max-new-tokens 0 --prompts tickets.csv "${columns[@]}" 2>notes)
    tr ';' '\t' <tickets.csv >tickets.txt
    is "a spreadsheet's .txt is a table" "$(shown tickets.txt "${columns[@]}")" $'u:café\t|?.a:⟦a.⟧'
    printf 'Of\nthe, text, category\n' >prose.txt
    is "and prose beside it is not" "$(shown prose.txt tickets.csv "${columns[@]}" | cut -d '|' -f 1)" "O⟦f"
    printf 'Instruction,Sort these\n\ntext,category\nQ,A\n' >noted.csv
    is "a note above the header is no header" "$(shown noted.csv "${columns[@]}")" "u:Q.a:⟦A.⟧"
fi

section "the token cache"

mkdir texts && perl -e 'print "a" x 1100000' >texts/large.txt
first_letter() { look texts "$@" 2>notes | sed -n 2p | cut -c 1; }
is "a folder's entry is made" "$(first_letter)$(find "$CAUSAL_CACHE" -name '*.tokens' | wc -l)" a1
echo bc >texts/first.md
is "a new file in the folder makes it again" "$(first_letter)" b
is "another --column makes it again" "$(first_letter --column 'text=c{text}')" c

section "--data-weights"

rows 4 3 >short.jsonl && rows 12 5 >longer.jsonl
mixed=(--model tiny --data short.jsonl longer.jsonl --data-weights "3,1" --batch-size 4 --steps 6)
given train "${mixed[@]}" --out mixed
holds "each step has the files in their shares" 'map(.tokens) | unique == [3 * 3 + 5]' mixed/metrics.jsonl
given train "${mixed[@]}" --out stopped --max-hours 1e-12
fails_late "other weights do not resume" "--data-weights was 3,1" train "${mixed[@]}" --data-weights 1,1 --out stopped --resume
given train "${mixed[@]}" --out stopped --resume
ok "a mixture resumes to the same bits" cmp {mixed,stopped}/model.safetensors
fails "a weight too few" 2 "one number for each" train "${mixed[@]}" --data-weights 3 --out none

section "many shards"

mkdir shards
perl -e 'for (100 .. 199) { open my $f, ">", "shards/$_.bin"; print $f pack("V3 x1012 v*", 20240520, 1, 3, $_ % 32, 1, 2) }'
holds "a folder of shards is read in order" 'map(.input_ids[0]) == [range(100; 200) % 32]' \
    <(train --model tiny --data shards --show-data 100 --json 2>notes)
is "many shards get one note" "$(<notes)" "shards/100.bin and 99 more: 100 shards of 300 tokens; 100 sequences, 200 tokens"
# changed NAME SHARD COMMAND...: once the run has taken a step, the command is given that shard.
changed() {
    rm -rf out && cp "$2" kept.bin
    train --model tiny --data shards --batch-size 100 --steps 100000 --out out --json 2>notes |
        { read -r _ && "${@:3}" "$2" && cat; } >/dev/null
    is "$1 stops the run" "$? $(tail -n 1 notes)" "1 train: $2: this file was changed or cut short while it was in use, so the run stops"
    ok "$1 leaves a checkpoint" ls out/checkpoint-*/model.safetensors
    cp kept.bin "$2"
}
changed "truncating a mapped shard" shards/100.bin truncate --size 0
changed "overwriting a shard that is opened when read" shards/199.bin cp shards/198.bin

section "images"

cp "$MODELS"/idefics3/images/small.png "a b.png"
seeing() { train --model "$MODELS/idefics3" --data row.jsonl "$@"; }
ids() { seeing --show-data 1 --json 2>notes | jq -c '[.input_ids, .labels]'; }
row '{messages: chat([{type: "text", text: "Q"}, {type: "image"}], "A"), images: ["a b.png"]}'
listed=$(ids)
for url in "a b.png" "file://$PWD/a%20b.png" "data:image/png;base64,$(base64 -w 0 "a b.png")"; do
    row "{messages: chat([{type: \"text\", text: \"Q\"}, {type: \"image_url\", image_url: {url: \"$url\"}}], \"A\")}"
    is "an image_url part of ${url:0:4}" "$(ids)" "$listed"
done
row '{prompt: "Q", completion: "A", image: "a b.png"}'
given seeing --steps 2 --max-hours 1e-12 --out seen
echo >>"a b.png"
fails_late "an image that has changed does not resume" "an image file has changed" seeing --steps 2 --resume --out seen

tiles() { generate --image "$MODELS/nanovlm/images/large.webp" --prompt Q --max-new-tokens 0 --model "$@" 2>notes | jq '.prompt_ids | length'; }
limit=(--max-image-size "$(jq .vit_img_size "$MODELS/nanovlm/config.json")")
fewer=$(tiles "$MODELS/nanovlm" "${limit[@]}")
differs "--max-image-size gives nanoVLM fewer tiles" "$fewer" "$(tiles "$MODELS/nanovlm")"
for rank in 0 2; do
    given train --model "$MODELS/nanovlm" --data row.jsonl --steps 1 --lora-rank $rank "${limit[@]}" --out "nano$rank"
    is "--max-image-size is saved with nanoVLM, at rank $rank" "$(tiles "nano$rank")" "$fewer"
done

done_testing
