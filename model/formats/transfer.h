/* Moves matrices between a file's form on the host and ours on the device, changing type and layout on the way. */
#pragma once

#include "kernels/kernels.h"
#include "model/formats/weight_format.h"

/* How a file's form differs from our (out, in). */
typedef struct {
    bool transposed;
    int32_t stacked; /* unless 0, it is this many matrices, each transposed by itself */
    bool stack_last; /* the stacked matrices' index is the file's last, and not its first */
    int32_t heads;   /* unless 0, its rows run [head][q, k, v][D], where ours run [q, k, v][head][D] */
    int32_t taps;    /* unless 0, its columns past the first 1 / (taps + 1) run [C][tap], where ours run [tap][C] */
    /* Partial rotary. A file's heads start with the channels that turn, where ours pair i with i + size / 2 as if all
     * did. Queries and keys are ordered alike, so their products are the same, and RoPE needs no kernels of its own. */
    struct {
        int32_t heads, size, pairs; /* the first so many heads; 0 for none */
    } rotary;
} Layout;

static inline bool layout_is_ours(Layout l) {
    return !l.transposed && !l.stack_last && !l.heads && !l.taps && !l.rotary.heads;
}

/* Host buffers that calls share. Starts zeroed.
 *
 * A fine-tune moves many weights by less than half a step of a 16-bit type, so rounding to nearest would put them back
 * where they began. With `dithers`, rounding to such a type is stochastic, which keeps the change on average. */
typedef struct {
    bool dithers;
    uint64_t draws;
    Text converted, rearranged, dithered;
} Transfer;

/* `to` has no stride. `from` holds it in `type` and may be unaligned. */
void transfer_in(Transfer *transfer, Backend *backend, Tensor to, const void *from, DType type, Layout layout);
/* The other way. The result lasts until the next call, and on the CPU may be `from` itself. */
const void *transfer_out(Transfer *transfer, Backend *backend, Tensor from, DType type, Layout layout);

/* The same for a matrix that a file holds quantized. It is dequantized if `to` has another type. */
void transfer_in_quantized(Transfer *transfer, Backend *backend, Tensor to, const WeightFormat *format,
                           const StoredTensor *const *stored);
/* Gives the bytes of one of its format's stored tensors. */
const void *transfer_out_quantized(Transfer *transfer, Backend *backend, Tensor from, int tensor);

void transfer_free(Transfer *transfer);
