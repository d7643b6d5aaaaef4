#!/bin/sh
# Usage: scripts/trl.sh ARGS...
# scripts/python.sh, with the packages of requirements-trl.txt too. The first call installs those under
# ~/.cache/causal.c. $PYTHON and $NO_INSTALL mean what they do there.
set -eu

scripts=$(dirname "$0")
[ -z "${PYTHON:-}" ] || exec "$PYTHON" "$@"

cache=${XDG_CACHE_HOME:-$HOME/.cache}/causal.c
packages=$cache/trl-$(cksum <"$scripts/requirements-trl.txt" | cut -d ' ' -f 1)

# The folder gets its name last, so an install that was cut short is begun again. The lock makes other callers wait.
if [ ! -d "$packages" ]; then
    [ -z "${NO_INSTALL:-}" ] || { echo "The packages of $scripts/requirements-trl.txt are not installed" >&2 && exit 1; }
    mkdir -p "$cache"
    (
        flock 9
        [ ! -d "$packages" ] || exit 0
        rm -rf "$packages.partial"
        "$scripts/python.sh" -m pip install --quiet --disable-pip-version-check --no-deps --target "$packages.partial" \
            --requirement "$scripts/requirements-trl.txt"
        mv "$packages.partial" "$packages"
    ) 9>"$cache/trl.lock" </dev/null >&2
fi
PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH} exec "$scripts/python.sh" "$@"
