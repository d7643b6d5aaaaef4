/* Wraps the back end's ops, to count the bytes that they move: each tensor once if it is read, and once if it is
 * written. That is the least that a kernel can move, caches aside. An op that is missing here shows in the trace as
 * uncounted launches. */
#include "kernels/kernels.h"
#include "tests/cuda/null/trace.h"

/* A new field may be a tensor, which must be counted too. */
#define COUNTED_UP_TO(Op, size) _Static_assert(sizeof(Op) == (size), #Op " has changed: count its tensors below")
COUNTED_UP_TO(CopyRows, 136);
COUNTED_UP_TO(Matmul, 280);
COUNTED_UP_TO(ToFp8, 232);
COUNTED_UP_TO(AddNorm, 288);
COUNTED_UP_TO(AddNormBackward, 448);
COUNTED_UP_TO(ActivationBackward, 216);
COUNTED_UP_TO(FusedLinear, 504);
COUNTED_UP_TO(KlDivergence, 104);
COUNTED_UP_TO(Attention, 336);
COUNTED_UP_TO(AttentionGrads, 256);
COUNTED_UP_TO(Update, 88);

static Ops real;

static int64_t row_bytes(Tensor t) {
    if (!t.data) return 0;
    return t.type == Q8 || t.type == MXFP4 ? t.stride : t.cols * (int64_t)dtype_size(t.type);
}

static int64_t bytes_of_all(const Tensor *tensors, size_t count) {
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++) bytes += tensors[i].rows * row_bytes(tensors[i]);
    return bytes;
}
#define BYTES(...) bytes_of_all((const Tensor[]){__VA_ARGS__}, COUNT(((const Tensor[]){__VA_ARGS__})))

/* Makes the call, and puts its launches and these bytes down to the kind. */
#define CHARGE(kind, bytes, call)                                    \
    do {                                                             \
        Load *load = current_load();                                 \
        int64_t launches_before = load->launches;                    \
        call;                                                        \
        load->launches_of[kind] += load->launches - launches_before; \
        load->bytes_of[kind] += (bytes);                             \
    } while (0)

/* ---- Matmuls ---- */

static void matmul(Backend *backend, const Matmul *m) {
    int64_t bytes = BYTES(m->out, m->a, m->b, m->bias, m->epilogue.aux) + (m->beta != 0) * BYTES(m->addend);
    CHARGE(KIND_MATMUL, bytes, real.matmul(backend, m));
}

/* What goes to the cache is not written to `out`. */
static void fused_linear(Backend *backend, const FusedLinear *f) {
    int64_t read =
        BYTES(f->x, f->weight, f->bias, f->norm.weight, f->norm.bias, f->cos_sin, f->low_rank.h, f->low_rank.b);
    CHARGE(KIND_MATMUL, read + (1 + f->adds) * BYTES(f->out), real.fused_linear(backend, f));
}

/* ---- Attention ---- */

/* Behind a cache only the device knows the lengths, so each tile is taken to be as long as the plan's bound. */
static int64_t attention_bytes(const Attention *a) {
    int64_t keys = a->plan.pages ? MIN(a->k.rows, (int64_t)a->plan.query_tile_count * a->plan.longest) : a->k.rows;
    return BYTES(a->out, a->q) + keys * (row_bytes(a->k) + row_bytes(a->v));
}

static void attention(Backend *backend, const Attention *a) {
    CHARGE(KIND_ATTENTION, attention_bytes(a), real.attention(backend, a));
}

static void attention_backward(Backend *backend, const AttentionGrads *g, const Attention *a) {
    int64_t bytes = attention_bytes(a) + BYTES(g->dq, g->dk, g->dv, g->dout, g->cos_sin) + 2 * BYTES(g->scratch);
    CHARGE(KIND_ATTENTION, bytes, real.attention_backward(backend, g, a));
}

/* ---- Loss and optimizer ---- */

static void cross_entropy(Backend *backend, float *losses, Tensor logits, const int32_t *targets, const float *weights,
                          const float *scale) {
    CHARGE(KIND_LOSS, (scale ? 2 : 1) * BYTES(logits),
           real.cross_entropy(backend, losses, logits, targets, weights, scale));
}

static void kl_divergence(Backend *backend, const KlDivergence *k) {
    CHARGE(KIND_LOSS, (k->gradient_scale ? 2 : 1) * BYTES(k->logits) + BYTES(k->teacher),
           real.kl_divergence(backend, k));
}

static void top_hits(Backend *backend, float *hits, Tensor logits, const int32_t *targets) {
    CHARGE(KIND_LOSS, BYTES(logits), real.top_hits(backend, hits, logits, targets));
}

/* Squares are summed for the gradient's norm, and plain numbers for the loss. */
static void sum(Backend *backend, double *total, const float *x, int64_t count, bool squares) {
    Kind kind = squares ? KIND_OPTIMIZER : KIND_LOSS;
    CHARGE(kind, BYTES(tensor_at(x, F32, 1, count)), real.sum(backend, total, x, count, squares));
}

static void adamw(Backend *backend, const Update *u) {
    int64_t both_ways = BYTES(tensor_at(u->weights, F32, 1, u->count), tensor_at(u->mean, F32, 1, u->count),
                              tensor_at(u->variance, F32, 1, u->count));
    int64_t rounded = BYTES(tensor_at(u->rounded, u->rounded_type, 1, u->count));
    int64_t gradients = (u->leaves_gradients ? 1 : 2) * BYTES(tensor_at(u->gradients, F32, 1, u->count));
    CHARGE(KIND_OPTIMIZER, 2 * both_ways + gradients + rounded, real.adamw(backend, u));
}

/* ---- The rest ---- */

static void zero(Backend *backend, void *memory, size_t bytes) {
    CHARGE(KIND_REST, (int64_t)bytes, real.zero(backend, memory, bytes));
}

static void copy_rows(Backend *backend, const CopyRows *c) {
    CHARGE(KIND_REST, c->count * (row_bytes(c->from) + (1 + c->add) * row_bytes(c->to)), real.copy_rows(backend, c));
}

static void sum_rows(Backend *backend, Tensor total, Tensor x) {
    CHARGE(KIND_REST, BYTES(x) + 2 * BYTES(total), real.sum_rows(backend, total, x));
}

/* Every guess is taken to be right. */
static void to_fp8(Backend *backend, const ToFp8 *op) {
    CHARGE(KIND_REST, BYTES(op->plain, op->transposed, op->from, op->dy) + 2 * BYTES(op->sums),
           real.to_fp8(backend, op));
}

static void add_norm(Backend *backend, const AddNorm *n) {
    CHARGE(KIND_REST, (1 + n->adds) * BYTES(n->y) + BYTES(n->sum, n->x, n->branch, n->norm.weight, n->norm.bias),
           real.add_norm(backend, n));
}

static void add_norm_backward(Backend *backend, const AddNormBackward *n) {
    int64_t one_way = BYTES(n->dbranch, n->dy, n->sum, n->norm.weight, n->y, n->norm.bias);
    int64_t added_to = BYTES(n->dweight, n->dbias, n->dbranch_sum);
    CHARGE(KIND_REST, one_way + 2 * added_to + (1 + n->add) * BYTES(n->dsum), real.add_norm_backward(backend, n));
}

static void activation(Backend *backend, Tensor y, Tensor x, Activation f, float *amax) {
    CHARGE(KIND_REST, BYTES(y, x), real.activation(backend, y, x, f, amax));
}

static void activation_backward(Backend *backend, const ActivationBackward *a) {
    CHARGE(KIND_REST, BYTES(a->dx, a->dy, a->x, a->y) + 2 * BYTES(a->dx_sum), real.activation_backward(backend, a));
}

static void rope_cos_sin(Backend *backend, const RopeCosSin *op) {
    CHARGE(KIND_REST, BYTES(op->cos_sin), real.rope_cos_sin(backend, op));
}

static void rope(Backend *backend, Tensor x, Tensor cos_sin, bool back) {
    CHARGE(KIND_REST, 2 * BYTES(x) + BYTES(cos_sin), real.rope(backend, x, cos_sin, back));
}

static void qk_norm(Backend *backend, Tensor y, const QkNorm *n) {
    CHARGE(KIND_REST, BYTES(y, n->x), real.qk_norm(backend, y, n));
}

static void qk_norm_backward(Backend *backend, Tensor dy, Tensor dq_weight, Tensor dk_weight, const QkNorm *n) {
    CHARGE(KIND_REST, BYTES(n->x) + 2 * BYTES(dy, dq_weight, dk_weight),
           real.qk_norm_backward(backend, dy, dq_weight, dk_weight, n));
}

static void scale_rows(Backend *backend, Tensor y, Tensor x, RowFactors f) {
    CHARGE(KIND_REST, BYTES(y, x), real.scale_rows(backend, y, x, f));
}

static void soft_cap(Backend *backend, Tensor y, Tensor x, float cap) {
    CHARGE(KIND_LOSS, BYTES(y, x), real.soft_cap(backend, y, x, cap));
}

static void soft_cap_backward(Backend *backend, Tensor dy, Tensor x, float cap) {
    CHARGE(KIND_LOSS, 2 * BYTES(dy) + BYTES(x), real.soft_cap_backward(backend, dy, x, cap));
}

static void route(Backend *backend, const Routing *r, Tensor logits) {
    CHARGE(KIND_REST, BYTES(logits), real.route(backend, r, logits));
}

/* Only the device knows which experts are visited, so each visit is taken to read another's weights. */
static void expert_matmul(Backend *backend, const Matmul *m, const Routing *r, int32_t *starts) {
    int64_t weights = BYTES(m->b) / r->experts * MIN(m->a.rows, r->experts);
    CHARGE(KIND_MATMUL, weights + BYTES(m->out, m->a), real.expert_matmul(backend, m, r, starts));
}

static void combine(Backend *backend, Tensor y, Tensor x, const Routing *r, bool weighted) {
    CHARGE(KIND_REST, BYTES(y, x), real.combine(backend, y, x, r, weighted));
}

static void sample(Backend *backend, const Sample *s) { CHARGE(KIND_REST, BYTES(s->logits), real.sample(backend, s)); }

/* ---- The table ---- */

__typeof__(backend_cuda) __wrap_backend_cuda, __real_backend_cuda;

Backend *__wrap_backend_cuda(int ordinal, Error *err) {
    static Ops counting;
    Backend *backend = __real_backend_cuda(ordinal, err);
    if (!backend) return NULL;
    counting = real = *backend->ops;
    counting.matmul = matmul;
    counting.fused_linear = fused_linear;
    counting.attention = attention;
    counting.attention_backward = attention_backward;
    counting.cross_entropy = cross_entropy;
    counting.kl_divergence = kl_divergence;
    counting.top_hits = top_hits;
    counting.sum = sum;
    counting.adamw = adamw;
    counting.zero = zero;
    counting.copy_rows = copy_rows;
    counting.sum_rows = sum_rows;
    counting.to_fp8 = to_fp8;
    counting.add_norm = add_norm;
    counting.add_norm_backward = add_norm_backward;
    counting.activation = activation;
    counting.activation_backward = activation_backward;
    counting.rope_cos_sin = rope_cos_sin;
    counting.rope = rope;
    counting.qk_norm = qk_norm;
    counting.qk_norm_backward = qk_norm_backward;
    counting.scale_rows = scale_rows;
    counting.soft_cap = soft_cap;
    counting.soft_cap_backward = soft_cap_backward;
    counting.route = route;
    counting.expert_matmul = expert_matmul;
    counting.combine = combine;
    counting.sample = sample;
    backend->ops = &counting;
    return backend;
}
