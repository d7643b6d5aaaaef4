/* MoE routing: sending tokens to their top-k experts, and combining what comes back. Bound: memory. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/ops.h"
#include "kernels/experts.h"

/* ---- Routing ---- */

typedef struct {
    const Routing *r;
    Tensor logits;
} Route;

static void choose(int32_t *experts, float *shares, const float *logits, int32_t E, int32_t K) {
    uint32_t ranks[MAX_EXPERTS] = {0};
    for (int32_t e = 0; e < E; e++) ranks[e] = logit_rank(logits[e]);
    for (int32_t k = 0; k < K; k++) {
        int32_t best = 0;
        for (int32_t e = 1; e < E; e++) best = ranks[e] > ranks[best] ? e : best;
        ranks[best] = 0;
        experts[k] = best;
        shares[k] = logits[best];
    }
    row_scale(shares, K, 1 / row_sum_exp(shares, shares, K, shares[0]));
}

/* What needs the softmax over all experts, or the experts' scales. */
static void weigh_further(const Routing *r, int64_t n, const float *logits) {
    int64_t E = r->experts, K = r->chosen;
    const int32_t *experts = r->visits + n * K;
    for (int64_t k = 0; r->scales && k < K; k++) r->gains[n * K + k] = r->scales[experts[k]];
    if (!r->probabilities) return;
    float *p = r->probabilities + n * E;
    row_scale(p, E, 1 / row_sum_exp(p, logits, E, logits[experts[0]]));
    for (int64_t k = 0; r->over_all && k < K; k++) r->shares[n * K + k] = p[experts[k]];
    for (int64_t k = 0; r->load && k < K; k++) r->load[2 * n * E + experts[k]]++;
    for (int64_t e = 0; r->load && e < E; e++) r->load[(2 * n + 1) * E + e] += p[e];
}

/* Leaves the chosen experts where their visits will be. */
static void choose_task(const void *job, Worker w) {
    const Route *route = job;
    const Routing *r = route->r;
    Range rows = share_of_rows(w, route->logits.rows);
    for (int64_t n = rows.begin, K = r->chosen; n < rows.end; n++) {
        choose(r->visits + n * K, r->shares + n * K, float_row(route->logits, n), r->experts, r->chosen);
        weigh_further(r, n, float_row(route->logits, n));
    }
}

/* A counting sort by expert. */
static void sort_visits(const Routing *r, int32_t count) {
    int32_t next[MAX_EXPERTS] = {0};
    for (int32_t i = 0; i < count; i++) next[r->visits[i]]++;
    r->starts[0] = 0;
    for (int32_t e = 0; e < r->experts; e++) {
        r->starts[e + 1] = r->starts[e] + next[e];
        next[e] = r->starts[e];
    }
    for (int32_t i = 0; i < count; i++) {
        r->visits[i] = next[r->visits[i]]++;
        r->tokens[r->visits[i]] = i / r->chosen;
    }
}

void cpu_route(Backend *backend, const Routing *r, Tensor logits) {
    REQUIRE(r->experts <= MAX_EXPERTS && r->chosen >= 1 && r->chosen <= MIN(r->experts, MAX_CHOSEN));
    REQUIRE(logits.rows * r->chosen <= INT32_MAX);
    run_task(backend, choose_task, &(Route){r, logits}, logits.rows * r->experts * r->chosen);
    sort_visits(r, (int32_t)(logits.rows * r->chosen));
}

/* ---- Combining ---- */

typedef struct {
    Tensor y, x;
    const Routing *r;
    bool weighted;
} Combine;

static void combine_task(const void *job, Worker w) {
    const Combine c = *(const Combine *)job;
    Range rows = share_of_rows(w, c.y.rows);
    for (int64_t n = rows.begin, C = c.y.cols, K = c.r->chosen; n < rows.end; n++) {
        for (int64_t i = 0; i < C; i += LANES) {
            Vec sum = {0};
            for (int64_t k = n * K; k < (n + 1) * K; k++)
                sum += (c.weighted ? routing_weight(c.r, k) : 1) * vec_load(float_row(c.x, c.r->visits[k]) + i, C - i);
            vec_store(float_row(c.y, n) + i, sum, C - i);
        }
    }
}

void cpu_combine(Backend *backend, Tensor y, Tensor x, const Routing *r, bool weighted) {
    run_task(backend, combine_task, &(Combine){.y = y, .x = x, .r = r, .weighted = weighted}, x.rows * x.cols);
}

/* Stores the gradient of one visit's row, and returns that of its weight. */
static float visit_backward(float *dx, const float *dy, const float *x, float weight, int64_t C) {
    Vec dweight = {0};
    for (int64_t i = 0; i < C; i += LANES) {
        Vec d = vec_load(dy + i, C - i);
        dweight += d * vec_load(x + i, C - i);
        vec_store(dx + i, weight * d, C - i);
    }
    return vec_sum(dweight);
}

/* The part of dlogits that every expert has, chosen or not. `mean` is the sum of the shares times their gradients. */
static void start_dlogits(const CombineBackward *c, int64_t n, float mean) {
    const Routing *r = &c->routing;
    float *dlogits = memset(float_row(c->dlogits, n), 0, r->experts * sizeof(float)), mean_slope = 0;
    if (!r->probabilities) return;
    const float *p = r->probabilities + n * r->experts, *slopes = c->slopes.data ? float_row(c->slopes, n) : NULL;
    for (int32_t e = 0; slopes && e < r->experts; e++) mean_slope += p[e] * slopes[e];
    for (int32_t e = 0; e < r->experts; e++)
        dlogits[e] = p[e] * ((slopes ? *c->slope_scale * (slopes[e] - mean_slope) : 0) - (r->over_all ? mean : 0));
}

static void token_backward(const CombineBackward *c, int64_t n) {
    const Routing *r = &c->routing;
    int64_t K = r->chosen;
    const int32_t *visits = r->visits + n * K;
    const float *shares = r->shares + n * K, *dy = float_row(c->dy, n);
    float dshares[MAX_CHOSEN], mean = 0;
    if (c->dscales.data) memset(float_row(c->dscales, n), 0, r->experts * sizeof(float));
    for (int64_t k = 0; k < K; k++) {
        float dweight = visit_backward(float_row(c->dx, visits[k]), dy, float_row(c->x, visits[k]),
                                       routing_weight(r, n * K + k), c->dy.cols);
        if (c->dscales.data) float_row(c->dscales, n)[expert_of_visit(r, visits[k])] = shares[k] * dweight;
        dshares[k] = routing_gain(r, n * K + k) * dweight;
        mean += shares[k] * dshares[k];
    }
    start_dlogits(c, n, mean);
    for (int64_t k = 0; k < K; k++)
        float_row(c->dlogits, n)[expert_of_visit(r, visits[k])] += shares[k] * (dshares[k] - (r->over_all ? 0 : mean));
}

static void combine_backward_task(const void *job, Worker w) {
    const CombineBackward *c = job;
    Range rows = share_of_rows(w, c->dy.rows);
    for (int64_t n = rows.begin; n < rows.end; n++) token_backward(c, n);
}

void cpu_combine_backward(Backend *backend, const CombineBackward *c) {
    run_task(backend, combine_backward_task, c, 2 * c->x.rows * c->x.cols);
}

/* ---- The balancing loss ---- */

static void balance_task(const void *job, Worker w) {
    const Balance *b = job;
    Range sequences = share_of_rows(w, b->count);
    for (int64_t s = sequences.begin, E = b->load.cols / 2; s < sequences.end; s++) {
        BalancedRows rows = b->sequences[s];
        float sums[2 * MAX_EXPERTS] = {0}, loss = 0;
        for (int32_t n = rows.first; n < rows.first + rows.count; n++)
            for (int64_t i = 0; i < 2 * E; i++) sums[i] += float_row(b->load, n)[i];
        for (int64_t e = 0; e < E; e++) loss += rows.weight * sums[e] * sums[E + e];
        b->losses[s] = loss;
        for (int32_t n = rows.first; n < rows.first + rows.count; n++)
            for (int64_t e = 0; e < E; e++) float_row(b->load, n)[e] = rows.weight * sums[e];
    }
}

void cpu_balance(Backend *backend, const Balance *b) {
    run_task(backend, balance_task, b, b->load.rows * b->load.cols);
}
