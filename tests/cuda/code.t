#!/bin/bash
# The machine code that nvcc made, as describe.sh lists it. $CUDA_ARCHS is empty for the default build.
# shellcheck disable=SC2016 # the dollars are jq's
. tests/cuda/lib.sh

# Every kernel that has a stack, with its bytes, as this release of nvcc compiles it. rope_cos_sin_kernel's serves
# sincosf's reduction of large angles, and the others are spills. Other releases and architectures allocate registers
# differently, and are held only to the loose limit.
listed_release=13.0 loose_limit=128
cat >stacks.json <<'END'
{
    "attention_decode_kernel<.*, 256>": {"75": 40},
    "attention_dkv_kernel<.*, 64>": {"89": 8},
    "attention_forward_kernel<.*, 64>": {"120": 16},
    "attention_forward_kernel<.*, 128>": {"75": 24, "100": 8, "120": 8},
    "combine_backward_kernel<float, 4>": {"120": 8},
    "gemv_kernel<.*, 8>": {"100": 8},
    "gemv_kernel<.*, 16>": {"75": 8, "80": 8, "89": 8},
    "gemv_short_kernel<.*, 8, 8, .*0>": {"120": 8},
    "rope_cos_sin_kernel": {"75": 32, "80": 32, "89": 32, "90a": 32, "100": 32, "120": 32},
    "sample_kernel": {"75": 8, "80": 8, "89": 16, "90a": 8},
    "to_fp8_kernel<.*2, true>": {"89": 32, "90a": 32, "100": 32, "120": 16},
    "wide_kernel<.*, 8, .*16>": {"75": 8, "80": 8, "89": 8},
    "wide_kernel<.*, 16, .*16>": {"80": 8, "89": 8, "90a": 8, "100": 8},
    "wide_kernel<.*, 16, float>": {"80": 32, "89": 32, "90a": 24, "100": 32, "120": 32}
}
END

release=$("${NVCC:-nvcc}" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
default_archs="75 80 89 90a"
if printf '%s\n' 12.8 "$release" | sort --version-sort --check=quiet; then default_archs+=" 100 120"; fi
archs=${CUDA_ARCHS:-$default_archs}
echo "# nvcc $release, for $archs"

c++filt <"$BUILD/code.jsonl" >code.jsonl
jq --compact-output 'select(.kernel)' code.jsonl >kernels.jsonl
jq --compact-output 'select(.arch == "90a" and (.kernel | test("hopper_(forward|backward)_kernel")))' \
    kernels.jsonl >hopper.jsonl

section "architectures"

for arch in $archs; do
    holds "every kernel has code for sm_$arch" \
        "length > 0 and all(group_by(.file, .kernel)[]; any(.arch == \"$arch\"))" kernels.jsonl
done
for ptx in 80 90; do
    name="every file has compute_$ptx PTX"
    if [[ " $archs" = *" ${ptx:0:1}"* ]]; then
        holds "$name" "length > 0 and all(group_by(.file)[]; any(.ptx == \"$ptx\"))" code.jsonl
    else
        skip "$name" "CUDA_ARCHS has no GPU of that generation"
    fi
done

section "registers and stacks"

each_holds "a block as large as its launch bound has the registers, or one of 1024 threads if it has no bound" \
    "$FITS fits(if .bound > 0 then .bound else 1024 end)" kernels.jsonl
each_holds "static shared memory is within the 48 KB of every GPU" '.shared <= 48 * 1024' kernels.jsonl
each_holds "no stack is over $loose_limit bytes" ".stack <= $loose_limit" kernels.jsonl
if [ "$release" = "$listed_release" ]; then
    each_holds "no kernel has a stack but those listed, and none a larger one" '
        . as $code | ($stacks[0] | to_entries | map(select(.key as $name | $code.kernel | test($name)))) as $listed |
        (.arch | IN($archs | splits(" ")) | not) or .stack <= ($listed[0].value[.arch] // 0)' \
        --slurpfile stacks stacks.json --arg archs "$default_archs" kernels.jsonl
else
    skip "no kernel has a stack but those listed" "stacks are listed for nvcc $listed_release only"
fi
jq --slurp --raw-output 'map(select(.stack > 0)) | group_by(.kernel)[] |
    "# stack of \(first.kernel | sub("^void |\\(.*"; ""; "g")): \(map("\(.stack) B on sm_\(.arch)") | join(", "))"' \
    kernels.jsonl

section "dependent launch"

# The compiler takes what such a load reads as unchanging, and so may move it ahead of the wait.
jq --compact-output 'select(.chain_waits > 0)' kernels.jsonl >chained.jsonl
each_holds "no kernel that waits for the one before it has a read-only load (ld.global.nc)" \
    '.read_only_loads == 0' chained.jsonl

section "Hopper's attention"

holds "there are 16 of Hopper's kernels, for sm_90a" 'length == 16' hopper.jsonl
# With fewer at the start, the consumers' setmaxnreg never gets its registers.
each_holds "Hopper's kernels start with exactly the registers that one producer warpgroup and two consumers trade" \
    '.bound == 3 * 128 and .registers == 168 and .shrinks_to + 2 * .grows_to == 3 * .registers' hopper.jsonl
# Where ptxas cannot prove that a product's registers are left alone, it waits after each wgmma.
each_holds "no wgmma is serialized: there are only the waits that the source has" \
    '.wgmmas >= 32 and .wgmma_waits == if .kernel | test("forward") then 5 else 4 end' hopper.jsonl
each_holds "every mbarrier wait reads the clock: each polls once, and then in a loop that times out" \
    '.polls > 0 and .polls == 2 * .clock_reads' hopper.jsonl

done_testing
