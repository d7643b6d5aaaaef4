#!/usr/bin/env bash
# generate --serve, through curl, with a small model that knows three conversations by heart.
. tests/cli/lib.sh
unset CAUSAL_API_KEY

memorise chatty "$ROOT/tests/cli/tools.jsonl" --chat-template "$ROOT/tests/cli/tools.jinja" --batch-size 3 >/dev/null 2>&1
copy_model chatty long '.max_position_embeddings = 1000000'

server=
trap '[ -z "$server" ] || kill -KILL "$server"; rm -rf "$SCRATCH"' EXIT
# eventually COMMAND...: tries it for up to a minute.
eventually() {
    for _ in {1..1200}; do
        "$@" && return
        sleep 0.05
    done
    return 1
}
# start FLAG...: sets $server and $url.
start() {
    : >server.log
    "${PROGRAM:-$GENERATE}" --serve 0 --device cpu --threads 1 "$@" 2>server.log &
    server=$!
    eventually grep --quiet '^listening on ' server.log
    url=$(sed -n 's/^listening on //p' server.log)
}
# stop: keeps the exit code in $status.
stop() {
    status=0
    kill -TERM "$server" && wait "$server" || status=$?
    server=
}
get() { curl --silent --noproxy '*' --max-time 60 "${@:2}" "$url$1"; }
# chat|complete FIELDS CURL_FLAG...
chat() { get /v1/chat/completions --data-binary "{$1}" "${@:2}"; }
complete() { get /v1/completions --data-binary "{$1}" "${@:2}"; }
said() { printf '"messages":[{"role":"user","content":"%s"}]' "$1"; }
events() { sed -n 's/^data: {/{/p'; }
metric_is() { get /metrics | grep --quiet --line-regexp "causal_$1 $2"; }
# refuses NAME STATUS WORDS COMMAND...
refuses() {
    holds "$1" ".[1] == $2 and (.[0].error.message | contains(\$words))" --arg words "$3" \
        <<<"$("${@:4}" --write-out '%{http_code}')"
}

section "starting"

fails "another host needs a key" 1 "CAUSAL_API_KEY" "$GENERATE" --model chatty --serve 0.0.0.0:0
fails "an address needs a port" 2 "HOST:PORT" "$GENERATE" --model chatty --serve localhost
fails "prompts come from requests" 2 "--serve cannot take --prompt" "$GENERATE" --model chatty --serve 0 --prompt a
fails "its limits need it" 2 "goes with --serve" "$GENERATE" --model chatty --prompt a --max-queue 3
start --model "$SCRATCH/chatty"
contains "it is on loopback" "$url" "http://127.0.0.1:"
fails "a port that is taken" 1 "cannot listen" "$GENERATE" --model chatty --serve "${url##*:}"
holds "the model is named without its path" '.[0].data[0].id == "chatty" and .[1].id == "chatty"' \
    <<<"$(get /v1/models && get /v1/models/chatty)"

section "chat"

holds "an answer" '.[0] | .object == "chat.completion" and .choices == [{index: 0, logprobs: null, finish_reason: "stop",
    message: {role: "assistant", content: "Héllo there."}}] and .usage.completion_tokens == 14 and
    .usage.total_tokens == .usage.prompt_tokens + 14' <<<"$(chat "$(said Hi)"',"model":"any","stop":null,"tools":[]')"
chat "$(said Hi)"',"stream":true,"stream_options":{"include_usage":true},"logprobs":true,"top_logprobs":2' >stream
holds "a stream adds up to it" '([.[].choices[].delta.content] | add) == "Héllo there." and
    .[0].choices[0].delta.role == "assistant" and .[-2].choices[0].finish_reason == "stop" and
    .[-1].usage.completion_tokens == 14 and length > 10' <<<"$(events <stream)"
holds "its logprobs give the bytes" '[.[].choices[].logprobs.content[]] | (map(.bytes[]) | .[:3]) == [72, 195, 169] and
    length == 13 and .[1].token == "bytes:\\xc3" and all(.top_logprobs | length == 2)' <<<"$(events <stream)"
is "it ends with [DONE]" "$(tail -n 2 stream)" "data: [DONE]"
holds "a stop string and a limit" 'map(.choices[0] | [.message.content, .finish_reason]) ==
    [["Héllo", "stop"], ["Hél", "length"]]' \
    <<<"$(chat "$(said Hi)"',"stop":" the"' && chat "$(said Hi)"',"max_completion_tokens":4')"
holds "reasoning has its own field" '.[0].choices[0].message == {role: "assistant", content: "So.", reasoning_content: "Hmm."}' \
    <<<"$(chat "$(said Why)")"
holds "and so it has in a stream" '[.[].choices[].delta] | [map(.reasoning_content), map(.content) | add] == ["Hmm.", "So."]' \
    <<<"$(chat "$(said Why)"',"stream":true' | events)"
holds "it may come before a schema's answer" '.[0].choices[0].message | .reasoning_content == "Hmm." and (.content | fromjson) == 5' \
    <<<"$(chat "$(said Why)"',"response_format":{"type":"json_schema","json_schema":{"schema":{"const":5}}},"logit_bias":{"32":-99,"10":-99}')"
holds "an answer is continued, in vLLM's words" '.[0].choices[0].message.content == " there."' \
    <<<"$(chat '"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":"Héllo"}],
        "continue_final_message":true,"add_generation_prompt":false')"
holds "a conversation finds its start in the cache" 'map(.usage.prompt_tokens_details.cached_tokens) == [0, 128]' \
    <<<"$(chat "$(said "$(printf %0130d 0)")"',"max_tokens":1' && chat "$(said "$(printf %0150d 0)")"',"max_tokens":1')"

section "tools"

tool() { printf '{"type":"function","function":{"name":"%s"%s}}' "$1" "${2:-}"; }
bounded=',"strict":true,"parameters":{"type":"object","properties":{"x":{"enum":[1,2]}},"required":["x"],"additionalProperties":false}'
holds "a call has its own field" '.[0].choices[0] | .finish_reason == "tool_calls" and .message.content == null and
    (.message.tool_calls | length == 1 and .[0].function == {name: "add", arguments: "{\"x\":7}"})' \
    <<<"$(chat "$(said Sum),\"tools\":[$(tool add)]")"
holds "and its index in a stream" '[.[].choices[].delta.tool_calls // empty | .[]] | map([.index, .function.name]) == [[0, "add"]]' \
    <<<"$(chat "$(said Sum),\"stream\":true,\"tools\":[$(tool add)]" | events)"
holds "a strict tool's arguments are valid" '.[0].choices[0].message.tool_calls[0].function.arguments | test("^{\"x\":[12]}$")' \
    <<<"$(chat "$(said Sum),\"parallel_tool_calls\":false,\"tools\":[$(tool add "$bounded")]")"
holds "a named tool is called" '.[0].choices[0].message.tool_calls | map(.function.name) == ["other"]' \
    <<<"$(chat "$(said Sum),\"tools\":[$(tool add),$(tool other "$bounded")],\"tool_choice\":$(tool other)")"
holds "none is called under \"none\"" '.[0].choices[0].message | has("content") and (has("tool_calls") | not)' \
    <<<"$(chat "$(said Sum),\"max_tokens\":80,\"tools\":[$(tool add)],\"tool_choice\":\"none\"")"
refuses "a tool that is not offered" 400 "not among the tools" chat "$(said Sum),\"tools\":[$(tool add)],\"tool_choice\":$(tool b)"

section "completions"

"$GENERATE" --model chatty --device cpu --prompt "user:" --max-new-tokens 6 --json --prompt-logprobs --temperature 9 --n 2 \
    --seed 3 >batch.out 2>/dev/null
# shellcheck disable=SC2016
holds "echo scores the prompt as --prompt-logprobs does" '.[2].choices[0] as $c | $c.text == "user:" and
    $c.logprobs.text_offset == [0, 1, 2, 3, 4] and close($c.logprobs.token_logprobs; .[0].prompt_logprobs; 1e-4) and
    $c.logprobs.top_logprobs[0] == null and $c.logprobs.top_logprobs[1].s == $c.logprobs.token_logprobs[1]' \
    batch.out - <<<"$(complete '"prompt":"user:","echo":true,"logprobs":1,"max_tokens":0')"
holds "a seed draws what it draws there" '[.[0:2][].text] == [.[2].choices[].text] and .[0].text != .[1].text' \
    batch.out - <<<"$(complete '"prompt":[117,115,101,114,58],"n":2,"seed":3,"temperature":9,"max_tokens":6')"
holds "calls with no seed differ" '.[0].choices != .[1].choices' \
    <<<"$(complete '"prompt":"a","temperature":99' && complete '"prompt":"a","temperature":99')"
holds "several prompts, each n times" '.[0] | [.choices[] | [.index, .text]] == [[0, "ax"], [1, "ax"], [2, "bx"], [3, "bx"]] and
    .usage.prompt_tokens == 2' <<<"$(complete '"prompt":["a","b"],"n":2,"echo":true,"max_tokens":1,"logit_bias":{"120":100}')"
# The bias leaves two tokens in the race, and the penalties must move their gap by just so much at each step.
race='"prompt":"a","max_tokens":3,"logprobs":2,"logit_bias":{"120":100,"121":70}'
holds "penalties are subtracted from logits" 'map(.choices[0].logprobs.top_logprobs | map(.x - .y)) |
    close(transpose | map(.[0] - .[1]); [0, 1.5, 2]; 1e-3)' \
    <<<"$(complete "$race" && complete "$race"',"presence_penalty":1,"frequency_penalty":0.5')"

section "refusals"

refuses "broken JSON" 400 "broken JSON" chat '"messages":'
refuses "a NUL in a key" 400 "a key cannot hold a NUL" complete '"prompt":"a","n\u0000b":2'
refuses "a field that we lack" 400 '"prediction" is not supported' chat "$(said Hi)"',"prediction":{}'
refuses "a value that we lack" 400 '"best_of" is supported only as 1' complete '"prompt":"a","best_of":2'
refuses "a setting that the template lacks" 400 '"reasoning_effort" is not' chat "$(said Hi)"',"reasoning_effort":"low"'
refuses "a stream's option that we lack" 400 '"more" is not' chat "$(said Hi)"',"stream_options":{"more":true}'
refuses "a tool that is no function" 400 "tool 1 must be" chat "$(said Hi)"',"tools":[{"type":"web_search"}]'
refuses "an id under a second spelling" 400 "logit_bias" complete '"prompt":"a","logit_bias":{"1":1,"01":1}'
refuses "too many log-probabilities" 400 '"echo" is limited' \
    complete '"prompt":"'"$(printf %0200d 0)"'","n":256,"echo":true,"logprobs":20'
refuses "too many answers" 400 "limited to 256" complete '"prompt":["a","b"],"n":200'
refuses "an id past the vocabulary" 400 "logit_bias" complete '"prompt":"a","logit_bias":{"99999":1}'
refuses "a keyword that cannot be enforced" 400 "uniqueItems" \
    complete '"prompt":"a","response_format":{"type":"json_schema","json_schema":{"schema":{"uniqueItems":true}}}'
refuses "a last message that would be dropped" 400 "continue_final_message" \
    chat '"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":"H"}]'
holds "too long a prompt" '.[0].error.code == "context_length_exceeded"' <<<"$(chat "$(said "$(printf %0300d 0)")")"
refuses "a route that we lack" 404 "no such route" get /v1/embeddings
refuses "the wrong method" 405 "method" get /v1/completions
refuses "a body that says it is too large" 413 "32 MiB" chat "" --header "Content-Length: 40000000"
truncate --size 33M large
refuses "one that turns out so" 413 "32 MiB" get /v1/completions --header "Transfer-Encoding: chunked" --data-binary @large
refuses "a foreign Host" 403 "another site" get /health --header "Host: pages.example"
refuses "a foreign Origin" 403 "another site" chat "$(said Hi)" --header "Origin: https://pages.example"
contains "localhost is no foreign Host" "$(get /health --header "Host: localhost:1")" ok
ok "they are counted" metric_is 'responses_total{status="403"}' 2
stop
is "SIGTERM is a server's ordinary end" "$status" 0

section "with a key"

CAUSAL_API_KEY=open-sesame start --model "$MODELS/idefics3"
refuses "no key" 401 "API key" get /v1/models
refuses "a wrong key" 401 "API key" get /metrics --header "Authorization: Bearer open-sesam"
contains "/health needs none" "$(get /health)" ok
look() {
    chat '"max_tokens":5,"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"'"$1"'"}},
        {"type":"text","text":"What?"}]}],"logprobs":true' --header "Authorization: Bearer open-sesame" "${@:2}"
}
image=$MODELS/idefics3/images/small.png
"$GENERATE" --model "$MODELS/idefics3" --device cpu --chat --image "$image" --prompt "What?" --max-new-tokens 5 --json >batch.out 2>/dev/null
holds "an image comes as a data: URL" 'close(.[0].logprobs; [.[1].choices[0].logprobs.content[].logprob]; 1e-4)' \
    batch.out - <<<"$(look "data:image/png;base64,$(base64 --wrap 0 "$image")")"
refuses "a file is never opened" 400 "data:" look "$image"
refuses "nor as a file: URL" 400 "data:" look "file://$image"
refuses "and no URL is fetched" 400 "data:" look "$url/health"
refuses "a broken image" 400 "" look "data:image/png;base64,$(head -c 60 "$image" | base64 --wrap 0)"
stop
holds "the key is not logged" '.[0] | contains("sesame") | not' <<<"$(jq --raw-input --slurp . server.log)"

section "clients that leave or stall"

{
    echo "{{- raise_exception(strftime_now('%s')) if messages[0].content == 'When' -}}"
    cat "$ROOT/tests/cli/tools.jinja"
} >long/chat_template.jinja
start --model "$SCRATCH/long" --max-batch 2 --max-queue 0 --idle-timeout 1 --memory-limit 200M
started=$EPOCHSECONDS
endless='"prompt":"a","max_tokens":900000,"ignore_eos":true,"logit_bias":{"120":100}'
# post FIELDS: leaves the connection in $client, and reads nothing from it.
post() {
    exec {client}<>"/dev/tcp/127.0.0.1/${url##*:}"
    printf 'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n{%s}' $((${#1} + 2)) "$1" >&"$client"
}
post "$endless"',"n":2'
ok "a full batch" eventually metric_is answers_running 2
refuses "leaves no room without a queue" 429 "queue is full" complete '"prompt":"a"'
exec {client}>&-
ok "a client that leaves gives back its pages" eventually metric_is kv_cache_pages_held 0
post "$endless"',"stream":true,"logprobs":20'
ok "one that stalls" eventually metric_is answers_running 1
contains "holds up no other" "$(chat "$(said Hi)")" "Héllo there."
ok "and is dropped in the end" eventually metric_is abandoned_total 2
exec {client}>&-
holds "a template sees each request's time, and its error names no folder" \
    ".[0].error.message | ltrimstr(\"chat_template.jinja:1: \") | tonumber > $started" <<<"$(chat "$(said When)")"
complete '"prompt":"a","max_tokens":2000,"ignore_eos":true,"stream":true,"logit_bias":{"120":100}' --no-buffer >last &
eventually test -s last
stop
wait
holds "SIGTERM lets an answer finish" '([.[].choices[0].text] | add | length) == 2000' <<<"$(events <last)"

section "on a GPU"

PROGRAM=$EMU_GENERATE start --model chatty --device cuda:0
holds "an answer" '.[0].choices[0].message.content == "Héllo there."' <<<"$(chat "$(said Hi)")"
holds "under a schema, with a penalty" '.[0].choices | map(.message.content | fromjson) == ["yy", "yy"]' \
    <<<"$(chat "$(said Hi)"',"n":2,"presence_penalty":1,"logit_bias":{"34":99,"121":100},
        "response_format":{"type":"json_schema","json_schema":{"schema":{"enum":["xx","yy"]}}}')"
stop

done_testing
