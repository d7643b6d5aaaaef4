#!/bin/sh
# Usage: scripts/install-packages.sh [--name-only] build|test|lint|clang|install|cuda|processors|ci
# Installs the Debian or Ubuntu packages that the job lacks, asking first if that needs sudo. With --name-only it names
# them and fails. It looks for commands and libraries, not packages, so they may come from anywhere, conda included.
# `libraries` in place of a job only prints the packages of all that the programs link.
set -eu

usage() {
    echo "usage: $0 [--name-only] build|test|lint|clang|install|cuda|processors|ci" >&2
    exit 2
}

# need_command COMMAND PACKAGE. A setting such as CC="ccache gcc" is judged by its first word.
need_command() {
    command -v "${1%% *}" >/dev/null || missing="$missing $2"
}

# need_library PKG_CONFIG_NAME PACKAGE
need_library() {
    pkg-config --exists "$1" 2>/dev/null || missing="$missing $2"
}

# need_header HEADER PACKAGE, for a library that has no pkg-config file.
need_header() {
    ${CC:-cc} -include "$1" -fsyntax-only -x c /dev/null 2>/dev/null || missing="$missing $2"
}

# need_in_clang PACKAGE FLAG...: the package lets clang build a program with these flags.
need_in_clang() {
    package=$1 program=$(mktemp)
    shift
    echo 'int main(void) { return 0; }' | clang "$@" -x c - -o "$program" 2>/dev/null || missing="$missing $package"
    rm -f "$program"
}

# They are the Makefile's LIBRARIES.
need_libraries() {
    need_library openblas libopenblas-dev
    need_library json-c libjson-c-dev
    need_library libpcre2-8 libpcre2-dev
    need_library libutf8proc libutf8proc-dev
    need_library zlib zlib1g-dev
    need_library libzstd libzstd-dev
    need_library libcurl libcurl4-openssl-dev
    need_library libcrypto libssl-dev
    need_library libpng libpng-dev
    need_library libjpeg libjpeg-dev
    need_library libtiff-4 libtiff-dev
    need_library libwebpdemux libwebp-dev
    need_library libexif libexif-dev
    need_library libmicrohttpd libmicrohttpd-dev
    need_library libedit libedit-dev
}

find_missing() {
    missing=
    need_command "${CC:-cc}" "gcc libc6-dev"
    need_command make make
    need_command pkg-config pkg-config
    need_libraries
    "need_for_$job"
    if wants_optional "${STB-stb}"; then need_library stb libstb-dev; fi
    if wants_optional "${CSV-csv}"; then need_header csv.h libcsv-dev; fi
}

# wants_optional SETTING. conda-forge lacks stb_image and libcsv, and STB= and CSV= leave them out. So a build never
# stops for them alone.
wants_optional() {
    [ -z "${CONDA_TOOLCHAIN_BUILD:-}" ] && [ -n "$1" ] && command -v apt-get >/dev/null &&
        { [ "$job" != build ] || [ -n "$missing" ]; }
}

need_for_build() { :; }

need_for_ci() { need_command ccache ccache; }

need_for_test() {
    need_command "${CXX:-g++}" g++
    need_command prove perl
    need_command jq jq
    need_command curl curl
    need_command mpirun openmpi-bin
    need_library ompi-c libopenmpi-dev
}

need_for_lint() {
    need_for_clang
    need_command clang-format clang-format
    need_command clang-tidy clang-tidy
    need_command shellcheck shellcheck
}

need_for_clang() {
    need_for_test
    need_command clang clang
    need_in_clang libclang-rt-dev -fsanitize=address,fuzzer-no-link
}

need_for_install() {
    need_for_test
    need_command git git
    need_command mandoc mandoc
}

# Where the toolkit has no cuobjdump, scripts/cuobjdump.sh fetches it with pip.
need_for_cuda() {
    need_for_test
    command -v cuobjdump >/dev/null || need_command pip3 python3-pip
}

need_for_processors() {
    need_command prove perl
    need_command qemu-aarch64 qemu-user
    need_command aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
}

leave_to_user() {
    echo "On Debian or Ubuntu, run: ${sudo}apt-get update && ${sudo}apt-get install$missing" >&2
    echo "Elsewhere, or with no root, environment.yml has what the build and the tests need: see docs/install.md." >&2
    exit 1
}

user_agrees() {
    [ -t 0 ] && command -v sudo >/dev/null || return 1
    printf 'Install them with sudo apt-get? [y/N] ' >&2
    read -r answer || return 1
    case $answer in
    [yY] | [yY][eE][sS]) ;;
    *) return 1 ;;
    esac
}

install_missing() {
    echo "Installing them with ${sudo}apt-get" >&2
    # One source that is out of date or out of reach fails the update, and the install may still work.
    $sudo apt-get update -qq >&2 || true
    # shellcheck disable=SC2086 # a list of words
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $missing >&2
}

name_only=false
if [ "${1:-}" = --name-only ]; then
    name_only=true
    shift
fi
case "$#:${1:-}" in
1:libraries)
    missing=
    export PKG_CONFIG_LIBDIR=/dev/null PKG_CONFIG_PATH=
    need_libraries
    echo "libc6-dev libstb-dev libcsv-dev$missing" && exit
    ;;
1:build | 1:test | 1:lint | 1:clang | 1:install | 1:cuda | 1:processors | 1:ci) job=$1 ;;
*) usage ;;
esac

find_missing
[ -n "$missing" ] || exit 0
echo "Missing packages:$missing" >&2

# conda's compiler and pkg-config do not see what apt-get installs.
if [ -n "${CONDA_TOOLCHAIN_BUILD:-}" ]; then
    echo "Those are Debian's names. A conda environment is active: make it from environment.yml, or leave it." >&2
    exit 1
fi

sudo=
[ "$(id -u)" = 0 ] || sudo="sudo "
if $name_only || ! command -v apt-get >/dev/null; then
    leave_to_user
fi
[ -z "$sudo" ] || user_agrees || leave_to_user
install_missing

find_missing
if [ -n "$missing" ]; then
    echo "Installed, but still not found:$missing. Check PATH, PKG_CONFIG_PATH, CC and CXX." >&2
    exit 1
fi
