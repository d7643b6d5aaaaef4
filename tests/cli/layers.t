#!/usr/bin/env bash
# Folders depend one way, by their includes and by the symbols that their objects use.
. tests/cli/lib.sh

# Lowest first, with what each may use besides itself and all that those may. A file belongs to the longest name that
# its path starts with. A name may also be that of a .c file and its header.
LAYERS='
base
kernels base
data/readers base
data/tokenizer data/readers
data/template data/readers
data/image data/readers
data data/image
data/examples data data/tokenizer data/template
data/dataset data/examples
data/grammar data/tokenizer
model/formats kernels
model/hub model/formats data/dataset
model/positions kernels
model/config model/positions model/formats data
model/families model/config
model model/families model/hub
model/layers model
model/forward model/layers
model/block model/forward
model/tower model/block
model/decoder model/tower
model/probe model/decoder
model/distributed model
model/training model/distributed model/decoder
model/inference model/decoder data/grammar
model/objectives model/training model/inference
cli model/distributed model/probe
cli/train cli model/objectives
cli/serve cli model/inference
cli/generate cli/serve'

# upward: of the lines "USER USED" on standard input, those that break the order; then how many there were in all.
upward() {
    awk -v table="$LAYERS" '
        function layer(path) {
            sub(/\..*/, "", path)
            while (path != "" && !((path, path) in may)) sub(/\/?[^\/]*$/, "", path)
            return path
        }
        BEGIN {
            for (row = split(table, rows, "\n"); i++ < row;) {
                count = split(rows[i], words, " ")
                may[words[1], words[1]]
                for (w = 2; w <= count; w++)
                    for (j = 1; j < i; j++) if ((words[w], names[j]) in may) may[words[1], names[j]]
                names[i] = words[1]
            }
        }
        !((layer($1), layer($2)) in may) { print $1 " uses " $2 }
        END { print (NR > 1 ? "many" : NR) " looked at" }'
}

cd "$ROOT" || exit
folders=(base kernels data model cli)
includes() { grep -r '^#include "' "${folders[@]}" | sed 's/:#include "/ /; s/".*//'; }

# Of the sources that there are now, since a build keeps the objects of those that have gone.
symbols() {
    find "${folders[@]}" -name '*.c' ! -name no_cuda.c -printf '%p.o\n' |
        (cd "$BUILD" && xargs nm --print-file-name --extern-only --portability) |
        awk '$3 == "U" { used[$1 " " $2] } $3 != "U" { home[$2] = $1 }
            END { for (use in used) { split(use, by, " "); if (by[2] in home) print by[1], home[by[2]] } }'
}

is "no include points upward" "$(includes | upward)" "many looked at"
is "no object uses a symbol from above" "$(symbols | upward)" "many looked at"
contains "an upward use is found" "$(upward <<<"model/block.c model/distributed/zero.h")" "model/block.c uses"
contains "a sideways use is found" "$(upward <<<"data/images.c kernels/tensor.h")" "data/images.c uses"

done_testing
