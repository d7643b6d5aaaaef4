#!/bin/sh
# Usage: scripts/install.sh install|uninstall DESTDIR PREFIX [SETTING=VALUE...]
# make runs it. It installs ./train and ./generate as they are, if they are up to date and were built with the settings
# given. It writes nothing in the source folder, so sudo leaves nothing there that only root can remove.
set -eu
cd "$(dirname "$0")/.."
umask 022

refuse() {
    echo "make $action: $*" >&2
    exit 1
}

# The manual, with the files that its examples read, laid out as here so that its links and paths hold.
documents() {
    find README.md CHANGELOG.md LICENSE docs data/samples scripts/rewards scripts/shapes scripts/to_rows.py "$@"
}

check_build() {
    if ! [ -f train ] || ! [ -f generate ]; then refuse "./train or ./generate is missing: run make first"; fi
    for setting; do
        grep -qxF -- "$setting" build/last || refuse "the last build was not with $setting: run make with it first"
    done
    changed=$(find Makefile ./*.c base cli data kernels model -newer build/last \
        \( -name Makefile -o -name '*.mk' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print -quit)
    [ -z "$changed" ] || refuse "$changed has changed since the last build: run make first"
}

install_all() {
    for program in train generate; do
        page=$("./$program" --help-man)
        install -D -m 755 -- "$program" "$root/bin/causal-$program"
        printf '%s\n' "$page" | install -D -m 644 -- /dev/stdin "$root/share/man/man1/causal-$program.1"
    done
    documents -type f | while IFS= read -r file; do install -D -m 644 -- "$file" "$manual/$file"; done
    chmod 755 -- "$manual"/scripts/rewards/*
    echo "Installed causal-train and causal-generate in $root/bin, $(head -n 1 build/last)"
}

# Whatever else the user has put in these folders stays.
uninstall_all() {
    for program in train generate; do rm -f -- "$root/bin/causal-$program" "$root/share/man/man1/causal-$program.1"; done
    documents -type f | while IFS= read -r file; do rm -f -- "$manual/$file"; done
    [ ! -d "$manual" ] || find "$manual" -type d -empty -delete
}

# Only some shells expand the ~ of PREFIX=~/.local.
absolute() {
    case $1 in
    '' | /*) printf %s "$1" ;;
    \~ | \~/*) printf %s "$HOME${1#?}" ;;
    *) printf %s "$PWD/$1" ;;
    esac
}

action=$1 root=$(absolute "$2")$(absolute "$3")
manual=$root/share/doc/causal.c
shift 3
[ "$action" = uninstall ] || check_build "$@"
"${action}_all"
