#!/usr/bin/env bash
# Usage: scripts/test-processors.sh [twins] [aarch64]
# Runs the CPU's kernels for processors that this one, an x86-64, is not. It says nothing of their speed.
#   twins     each x86 level, over tests/kernels/twins.h; and the refusal of a processor with no AVX2, under qemu
#   aarch64   both programs build, and the C tests pass under qemu, or those whose sources $TESTS names. It needs Debian
set -euo pipefail
cd "$(dirname "$0")/.."

build() { make -s -j"$(nproc)" NVCC= MPI= CFLAGS=-O2 WERROR=1 "$@"; }

twins() {
    local tests=(build/twins/tests/kernels/{integer_matmul,matmul,experts_matmul,attention_cache,activation}.t)
    build BUILD=build/twins TWINS=1 "${tests[@]}"
    prove -j2 --exec '' "${tests[@]}"
    echo 'int main(void) { return 0; }' | cc -x c - -x none build/twins/base/startup.c.o -o build/twins/starts
    qemu-x86_64 -cpu max build/twins/starts
    if said=$(qemu-x86_64 -cpu Nehalem build/twins/starts 2>&1); then return 1; fi
    grep 'lacks AVX2' <<<"$said"
}

# make_sysroot FOLDER: apt keeps its state there too, so the system's own packages are not touched.
make_sysroot() {
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$1/apt"
        -o Dir::State::status=/dev/null -o Dir::Cache="$1/apt" -o Dir::Cache::archives="$1/apt/debs"
        -o APT::Sandbox::User=root)
    rm -rf "$1" && mkdir -p "$1"/apt/{lists,debs}/partial
    "${apt[@]}" update
    # shellcheck disable=SC2046 # a list of words
    "${apt[@]}" install --yes --download-only --no-install-recommends $(scripts/install-packages.sh libraries)
    for package in "$1"/apt/debs/*.deb; do dpkg-deb --extract "$package" "$1"; done
    find "$1" -lname '/*' | while read -r link; do ln -sfn "$1$(readlink "$link")" "$link"; done
    rm -r "$1/apt" && touch "$1/complete"
}

aarch64() {
    local root libraries tests=()
    root=${XDG_CACHE_HOME:-$HOME/.cache}/causal.c/aarch64-$(scripts/install-packages.sh libraries | cksum | tr -d ' ')
    libraries=$root/usr/lib/aarch64-linux-gnu
    [ -e "$root/complete" ] || make_sysroot "$root"
    for source in ${TESTS:-$(echo tests/{base,data,kernels,model}/*.c)}; do
        [ "$source" = tests/base/thread_pool.c ] || tests+=("build/aarch64/${source%.c}.t")
    done
    echo "Left out: thread_pool.t, since qemu 7 aborts when the child of a fork starts a thread"
    PKG_CONFIG_SYSROOT_DIR=$root \
        PKG_CONFIG_LIBDIR=$libraries/pkgconfig:$libraries/openblas-pthread/pkgconfig:$root/usr/share/pkgconfig \
        build BUILD=build/aarch64 CC="aarch64-linux-gnu-gcc --sysroot=$root" CHECK_PACKAGES=true \
        LDFLAGS="-Wl,-rpath,$libraries/openblas-pthread" build/aarch64/{train,generate} "${tests[@]}"
    prove -j2 --exec "qemu-aarch64 -cpu neoverse-n1 -L $root" "${tests[@]}"
}

scripts/install-packages.sh processors
[ $# != 0 ] || set -- twins aarch64
for part; do
    case $part in
    twins) twins ;;
    aarch64) aarch64 ;;
    *) echo "usage: $0 [twins] [aarch64]" >&2 && exit 2 ;;
    esac
done
