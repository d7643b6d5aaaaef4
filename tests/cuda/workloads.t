#!/bin/bash
# The benchmarks' workloads at full size, over the null runtime: what each asks of an H100 once it is warm.
# shellcheck disable=SC2016 # the dollars are jq's
. tests/cuda/lib.sh

# The ceilings are for one pass: a training step, or a token of every sequence. `ungraphed` counts the launches outside
# graphs, and `waits` the host's for the GPU. The last five are MB moved, which traffic.c counts.
columns=(launches ungraphed graphs waits matmul attention loss optimizer rest)
cat >ceilings.txt <<'END'
train   gpt2-124m         32  1024  bf16    599  0  3  1       49109   9889   6581   4235  18678
train   gpt2-124m         32  1024  fp8     660  0  2  1       29461   9836   6581   4235  47770
train   llama-1b           8  2048  bf16    877  0  3  1      103415  12714   8402  42018  73625
decode  smollm2-135m       1   128  bf16    154  1  1  0.13      270      6      0      0      1
decode  smollm2-135m      64   128  bf16    154  1  1  0.13      327    382      0      0     13
decode  llama-8b           1   128  bf16    164  1  1  0.13    15017     35      0      0      1
decode  llama-8b          64   128  bf16    197  1  1  0.13    15407   2182      0      0     35
train   gemma2-2b          2  2048  bf16    936  0  2  1       54739   3926  14673  88889  48425
train   gemma3-1b          2  2048  bf16   1065  0  2  1       32296   1636   4293  33997  30163
decode  gemma2-2b          1   128  bf16    187  1  1  0.13     5232     28      3      0      3
decode  gemma3-1b          1   128  bf16    213  1  1  0.13     2003      7      0      0      3
decode  gemma4-e2b         1   128  bf16    573  1  1  0.13     4564     12      3      0      6
decode  phi-4-mini         1   128  bf16    164  1  1  0.13     7678     34      0      0      1
decode  smollm3-3b         1   128  bf16    184  1  1  0.13     6155     20      0      0      1
decode  olmo3-7b           1   128  bf16    325  1  1  0.13    13779    135      0      0      8
decode  granite-3.3-2b     1   128  bf16    204  1  1  0.13     5072     22      0      0      1
decode  ministral3-3b      1   128  bf16    160  1  1  0.13     6863     28      0      0      1
decode  redpajama-3b       1   128  bf16    164  1  1  0.13     5299     85      0      0      1
decode  qwen1.5-moe-a2.7b  1   128  bf16    436  1  1  0.13     4761     51      0      0      5
decode  qwen3-30b-a3b      1   128  bf16    628  1  1  0.13     6092     26      0      0     11
decode  gemma4-26b-a4b     1   128  bf16    746  1  1  0.13     7653     59      3      0     17
END

# The steps in which algorithms are timed and graphs captured.
declare -A warm_up=([train]=20 [decode]=1)

# Each takes the batch size and then flags, and reads rows.jsonl.
train() { "$BUILD/null/train" --data rows.jsonl --batch-size "$1" --steps 25 --out "$(mktemp -d -p .)" "${@:2}"; }
decode() {
    "$BUILD/null/generate" --prompts rows.jsonl --max-batch "$1" --max-new-tokens 128 --ignore-eos --json "${@:2}"
}

# write_rows COUNT LENGTH: no two start alike, so none shares a cached prefix.
write_rows() {
    jq --null-input --compact-output "range($1) as \$row | {input_ids: [range($2) | 3 + \$row + .]}" >rows.jsonl
}

# folder_of SHAPE: one of scripts/shapes, or else one that is made for the text model of a published size.
folder_of() {
    [[ -d $ROOT/scripts/shapes/$1 ]] && echo "$ROOT/scripts/shapes/$1" && return
    mkdir -p "$1" && jq ".\"$1\" | .text_config // ." "$ROOT/scripts/published_sizes.json" >"$1/config.json" && echo "$1"
}

# figures_of KIND: the means over the passes after the warm-up.
figures_of() {
    jq --slurp --arg kind "$1" --argjson warm_up "${warm_up[$1]}" '
        map(select(.step == $kind) | del(.step))[$warm_up:] | . as $steps | (map(.passes) | add) as $passes |
        first | with_entries(.key as $key | .value = ($steps | map(.[$key]) | add) / $passes) |
        (.matmul, .attention, .loss, .optimizer, .rest) |= (. / 1e6 | ceil) |
        .waits |= (. * 100 | ceil) / 100' trace.jsonl
}

# check_ceiling NAME COLUMN FIGURE CEILING: a figure far below it has either improved, and the ceiling must follow, or
# is no longer being counted.
check_ceiling() {
    holds "$1: $2 is $3, which is its ceiling of $4 or at most a tenth less" "first | . <= $4 and . >= 0.9 * $4" <<<"$3"
}

# Joins each shape of launch to its kernel's code. From sm_90 on, `shared` includes the 1 KB that the system takes.
check_launches() {
    jq --compact-output --slurpfile code "$BUILD/code.jsonl" '
        select(.kernel) | .kernel as $name | .code = ($code | map(select(.kernel == $name)))' \
        trace.jsonl >launches.jsonl
    each_holds "$1: every kernel that is launched has code for sm_90a" 'any(.code[]; .arch == "90a")' launches.jsonl
    each_holds "$1: grids are within an H100's limits" \
        '.grid[0] < pow(2; 31) and .grid[1] <= 65535 and .grid[2] <= 65535' launches.jsonl
    each_holds "$1: blocks are within their launch bounds, and have the registers" \
        "$FITS"'.threads as $n | $n <= 1024 and all(.code[]; (.bound == 0 or $n <= .bound) and fits($n))' launches.jsonl
    each_holds "$1: static and dynamic shared memory fit on an H100" \
        '.dynamic_shared + ([1024, (.code[] | select(.arch == "90a").shared)] | max) <= 228 * 1024' launches.jsonl
}

print_row() { printf '# %-36s' "$1" && printf ' %9s' "${@:2}" && echo; }

section "on a null H100"

table=$(print_row "a pass, with bytes in MB" "${columns[@]}")
while read -r -u 3 kind shape batch length dtype rest; do
    name="$kind $shape ${batch}x$length $dtype"
    read -ra ceilings <<<"$rest"
    write_rows "$batch" "$length"
    NULL_TRACE=trace.jsonl ok "$name: runs" \
        "$kind" "$batch" --model "$(folder_of "$shape")" --from-scratch --device cuda --dtype "$dtype" || continue
    figures_of "$kind" >figures.json
    holds "$name: every launch belongs to an op whose bytes are counted" 'first.uncounted == 0' figures.json
    holds "$name: once warm, it captures nothing and asks cuBLASLt for no algorithm" \
        'first | .captures == 0 and .heuristics == 0' figures.json
    row=()
    for i in "${!columns[@]}"; do
        row+=("$(jq ".${columns[i]}" figures.json)")
        check_ceiling "$name" "${columns[i]}" "${row[i]}" "${ceilings[i]}"
    done
    check_launches "$name"
    table+=$'\n'$(print_row "$name" "${row[@]}")
done 3<ceilings.txt
echo "$table"

done_testing
