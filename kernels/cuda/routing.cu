/* MoE routing is a counting sort. The tokens are cut into runs, and a warp takes each run in order, so no sum or place
 * depends on timing. Its table has a row for each run and a column for each expert, and goes through three steps:
 *   choose   picks each token's experts, counts them in the table, and notes each visit's rank within its run
 *   scan     turns the counts into places
 *   place    adds each visit's rank to its run's place
 * Between the first and the last, `visits` holds rank * MAX_EXPERTS + expert. */
#include "kernels/cuda/elementwise.cuh"

#include "kernels/experts.h"

enum { ROUTE_BLOCK = 512, ROUTE_WARPS = ROUTE_BLOCK / WARP };
enum { RUN_IN_ONE_BLOCK = 4, MOST_RUNS = 512 };
static_assert(MAX_EXPERTS <= (int)ROUTE_BLOCK && MAX_CHOSEN <= (int)WARP,
              "a thread for each expert, a lane for each choice");

struct Sort {
    Routing r;
    Tensor logits;
    int32_t *table; /* (runs, E) */
    int runs, length;
};

/* ---- Choosing ---- */

/* The largest is the best: the logit's rank, then the lowest expert. 0 is no expert. */
typedef uint64_t Candidate;

DEVICE Candidate candidate(float logit, int expert) { return (uint64_t)logit_rank(logit) << 32 | (uint32_t)~expert; }

DEVICE float logit_at(const Sort &s, int token, int expert) { return load_any<1>(s.logits, {token, expert}).at[0]; }

/* Gives lane k the token's k-th best expert. */
DEVICE int best_experts(const Sort &s, int token) {
    Candidate last = 0;
    int ours = 0;
    for (int k = 0; k < s.r.chosen; k++) {
        Candidate best = 0;
        for (int e = lane_index(); e < s.r.experts; e += WARP) {
            Candidate next = candidate(logit_at(s, token, e), e);
            if ((k == 0 || next < last) && next > best) best = next;
        }
        last = warp_reduce(best, [](Candidate a, Candidate b) { return a > b ? a : b; });
        if (lane_index() == k) ours = ~(uint32_t)last;
    }
    return ours;
}

/* Stores the token's softmax over all experts, and gives its denominator. */
DEVICE float store_probabilities(const Sort &s, int token, float top) {
    const int64_t E = s.r.experts;
    float total = 0;
    for (int e = lane_index(); e < E; e += WARP) total += expf(logit_at(s, token, e) - top);
    total = warp_sum(total);
    for (int e = lane_index(); e < E; e += WARP) {
        const float p = s.r.probabilities[token * E + e] = expf(logit_at(s, token, e) - top) / total;
        if (s.r.load) s.r.load[token * E * 2 + E + e] += p;
    }
    return total;
}

DEVICE void choose(const Sort &s, int run) {
    int32_t *counts = s.table + run * s.r.experts;
    for (int e = lane_index(); e < s.r.experts; e += WARP) counts[e] = 0;
    int end = MIN((int64_t)(run + 1) * s.length, s.logits.rows);
    for (int token = run * s.length; token < end; token++) {
        int expert = best_experts(s, token), at = token * s.r.chosen + lane_index();
        bool chosen = lane_index() < s.r.chosen;
        float logit = logit_at(s, token, expert), top = shuffle(logit, 0), term = expf(logit - top);
        float total = warp_sum(chosen ? term : 0), of_all = s.r.probabilities ? store_probabilities(s, token, top) : 0;
        __syncwarp(); /* other lanes wrote the counts */
        if (chosen) {
            s.r.shares[at] = term / (s.r.over_all ? of_all : total);
            if (s.r.scales) s.r.gains[at] = s.r.scales[expert];
            if (s.r.load) s.r.load[(int64_t)token * s.r.experts * 2 + expert] += 1;
            s.r.visits[at] = counts[expert]++ * MAX_EXPERTS + expert;
        }
    }
}

/* ---- Sorting ---- */

/* One block, with a thread for each expert. It loads several runs' counts at once, to wait for them together. */
DEVICE void scan(const Sort &s) {
    enum { AT_ONCE = 16 };
    int e = threadIdx.x, E = s.r.experts, total = 0;
    for (int first = 0; first < s.runs && e < E; first += AT_ONCE) {
        int counts[AT_ONCE];
        EACH(i, AT_ONCE) counts[i] = first + i < s.runs ? s.table[(first + i) * E + e] : 0;
        EACH(i, AT_ONCE) {
            if (first + i < s.runs) s.table[(first + i) * E + e] = total;
            total += counts[i];
        }
    }
    int start = block_sum_before(total);
    if (e < E) s.r.starts[e] = start;
    if (e == E - 1) s.r.starts[E] = start + total;
}

DEVICE void place(const Sort &s, int64_t at) {
    if (at >= s.logits.rows * s.r.chosen) return;
    int token = (int)at / s.r.chosen, expert = s.r.visits[at] % MAX_EXPERTS, rank = s.r.visits[at] / MAX_EXPERTS;
    int visit = s.r.starts[expert] + s.table[token / s.length * s.r.experts + expert] + rank;
    s.r.visits[at] = visit;
    s.r.tokens[visit] = token;
}

/* ---- Kernels ----
 * Shapes: logits (N, E), with any stride; the rest as in Routing.
 * Bound:  latency, as there is little to move. A small batch takes one block, with its table in shared memory. */

static __global__ void __launch_bounds__(ROUTE_BLOCK, 1) route_kernel(Sort s, bool chained) {
    join_chain(chained);
    s.table = (int32_t *)dynamic_shared();
    if (warp_index() < s.runs) choose(s, warp_index());
    __syncthreads();
    scan(s);
    __syncthreads();
    ALONG_ROW(at, s.logits.rows * s.r.chosen, 1) place(s, at);
}

static __global__ void choose_kernel(Sort s) {
    int run = blockIdx.x * (BLOCK / WARP) + warp_index();
    if (run < s.runs) choose(s, run);
}

static __global__ void __launch_bounds__(ROUTE_BLOCK) scan_kernel(Sort s) { scan(s); }

static __global__ void place_kernel(Sort s) { place(s, (int64_t)blockIdx.x * BLOCK + threadIdx.x); }

void cuda_route(Backend *backend, const Routing *r, Tensor logits) {
    Cuda *cuda = cuda_of(backend);
    int64_t N = logits.rows;
    REQUIRE(r->experts <= MAX_EXPERTS && r->chosen >= 1 && r->chosen <= MIN(r->experts, (int)MAX_CHOSEN));
    REQUIRE(N * r->chosen <= INT32_MAX);
    if (!N) return backend->ops->zero(backend, r->starts, (r->experts + 1) * sizeof(int32_t));
    bool small = N <= ROUTE_WARPS * RUN_IN_ONE_BLOCK;
    int length = ceil_div(N, small ? (int)ROUTE_WARPS : MOST_RUNS);
    Sort s = {.r = *r,
              .logits = logits,
              .table = (int32_t *)cuda->workspace,
              .runs = (int)ceil_div(N, length),
              .length = length};
    if (small)
        return LAUNCH_CHAINED(cuda, true, route_kernel, 1, ROUTE_BLOCK, s.runs * r->experts * sizeof(int32_t), s);
    LAUNCH(cuda, choose_kernel, blocks_over(s.runs, WARP, 1), BLOCK, 0, s);
    LAUNCH(cuda, scan_kernel, 1, ROUTE_BLOCK, 0, s);
    LAUNCH(cuda, place_kernel, blocks_over(N, r->chosen, 1), BLOCK, 0, s);
}

/* ---- The balancing loss ---- */

/* Shapes: load (N, 2 E), F32.
 * Layout: a block a sequence, with a thread for each expert.
 * Bound:  latency. It runs once a pass.
 * Sums:   F32, in a fixed order. */
static __global__ void __launch_bounds__(ROUTE_BLOCK) balance_kernel(Balance b) {
    const BalancedRows rows = b.sequences[blockIdx.x];
    const int E = b.load.cols / 2, e = threadIdx.x, end = e < E ? rows.first + rows.count : 0;
    float visits = 0, probability = 0;
#pragma unroll 8
    for (int n = rows.first; n < end; n++) {
        visits += *element<float>(b.load, {n, e});
        probability += *element<float>(b.load, {n, E + e});
    }
    for (int n = rows.first; n < end; n++) *element<float>(b.load, {n, e}) = rows.weight * visits;
    const float loss = block_sum(rows.weight * visits * probability);
    if (!e) b.losses[blockIdx.x] = loss;
}

void cuda_balance(Backend *backend, const Balance *b) {
    LAUNCH(cuda_of(backend), balance_kernel, b->count, round_up(b->load.cols / 2, WARP), 0, *b);
}
