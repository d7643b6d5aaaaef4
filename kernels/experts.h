/* What MoE routing means, in the few functions that the CPU's ops and the GPU's kernels share. */
#pragma once

#include "kernels/kernels.h"

#include <string.h>

#define EXPERT_LIMIT 7.0f
#define EXPERT_SHARPNESS 1.702f

/* Above 0, and in the logits' order. NaN comes first, as in torch.topk, so that it shows in the shares. */
PORTABLE uint32_t logit_rank(float logit) {
    uint32_t bits;
    memcpy(&bits, &logit, sizeof bits);
    uint32_t size = bits & 0x7fffffff;
    return size > 0x7f800000 ? UINT32_MAX : bits == size ? 0x80000000 + size : 0x80000000 - size;
}

/* `choice` counts in the routing's (N, K) arrays. */
PORTABLE float routing_gain(const Routing *r, int64_t choice) { return r->scales ? r->gains[choice] : 1; }
PORTABLE float routing_weight(const Routing *r, int64_t choice) { return r->shares[choice] * routing_gain(r, choice); }

PORTABLE int32_t expert_of_visit(const Routing *r, int32_t visit) {
    int32_t lo = 0, hi = r->experts;
    while (hi - lo > 1) {
        int32_t middle = (lo + hi) / 2;
        if (r->starts[middle] <= visit)
            lo = middle;
        else
            hi = middle;
    }
    return lo;
}

/* One expert's part of an ExpertMatmulOp. `starts` is in the host's memory. */
static inline Matmul matmul_of_expert(Matmul m, const int32_t *starts, int32_t experts, int32_t e) {
    int64_t first = starts[e], visits = starts[e + 1] - first;
    int64_t outputs = (m.transpose_a ? m.out.rows : m.b.rows) / experts;
    m.a = tensor_rows(m.a, first, visits);
    m.b = m.transpose_a ? tensor_rows(m.b, first, visits) : tensor_rows(m.b, e * outputs, outputs);
    m.out = m.transpose_a ? tensor_rows(m.out, e * outputs, outputs) : tensor_rows(m.out, first, visits);
    if (m.bias.data) m.bias = tensor_rows(m.bias, e, 1);
    if (m.transpose_a) m.addend = m.out;
    m.alpha = 1;
    m.beta = m.transpose_a ? 1 : 0;
    return m;
}
