/* LayerNorm and RMSNorm, fused with the residual add. The first pass over a row keeps it in shared memory for the
 * others. Where a row is too long for that, they read the tensors again, which the cache then holds. */
#include "kernels/cuda/amax.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/sum.cuh"

enum { ACCESSES_EACH = 2 };

/* The bytes, or 0 if a block cannot have them. */
static size_t shared_if_room(const Cuda *cuda, size_t bytes) {
    return bytes + STATIC_SHARED <= cuda->shared_limit ? bytes : 0;
}

template <typename Elem> DEVICE Elem *row_of(Tensor t, int64_t row) {
    return t.data ? element<Elem>(t, {row, 0}) : NULL;
}

/* As ALONG_ROW, with use(column, fetch(column)). It starts ACCESSES_EACH fetches before it uses one: the compiler
 * cannot move a load ahead of a store that may overlap it, so each would otherwise be a trip to memory of its own. */
template <int W, typename Fetch, typename Use> DEVICE void along_row_ahead(int C, Fetch fetch, Use use) {
    const int step = blockDim.x * W;
    for (int first = threadIdx.x * W; first < C; first += ACCESSES_EACH * step) {
        decltype(fetch(0)) fetched[ACCESSES_EACH] = {};
        EACH(i, ACCESSES_EACH) if (first + i * step < C) fetched[i] = fetch(first + i * step);
        EACH(i, ACCESSES_EACH) if (first + i * step < C) use(first + i * step, fetched[i]);
    }
}

/* W columns of what a row's first pass reads: the stream, and the branch or dy. */
template <typename Elem, int W> struct Fetched {
    Floats<W> x, earlier;
    Packed<Elem, W> narrow;
};

template <int W, typename Elem>
DEVICE Fetched<Elem, W> fetch_at(int c, const float *x, const float *earlier, const Elem *narrow) {
    Fetched<Elem, W> fetched = {load<W>(x + c)};
    if (earlier) fetched.earlier = load<W>(earlier + c);
    if (narrow) fetched.narrow = load_packed<W>(narrow + c);
    return fetched;
}

template <int W, typename Op> DEVICE Floats<W> gain_at(const Op &op, int c) {
    return centred(load<W>((const float *)op.norm.weight.data + c), -op.norm.offset);
}

template <int W, typename Op> DEVICE Floats<W> output_at(const Op &op, int c, Floats<W> normalised) {
    Floats<W> y = gain_at<W>(op, c) * normalised;
    return op.norm.bias.data ? y + load<W>((const float *)op.norm.bias.data + c) : y;
}

/* ---- Forward ---- */

/* Adds the branch to the residual stream, and normalises the sum.
 * Shapes: x, sum (N, C), F32; branch, y (N, C); weight, bias (C), F32.
 * Layout: a block a row. With `keep`, shared memory holds C floats.
 * Bound:  memory. Moves each tensor once.
 * Sums:   F32, in a fixed order; the variance is taken about the mean. */
template <typename Elem, int W>
static __global__ void __launch_bounds__(LARGEST_BLOCK) add_norm_kernel(AddNorm op, bool keep, bool chained) {
    join_chain(chained);
    int64_t row = blockIdx.x;
    int C = op.x.cols;
    float *x = row_of<float>(op.x, row), *sum = row_of<float>(op.sum, row);
    Elem *branch = row_of<Elem>(op.branch, row), *y = row_of<Elem>(op.y, row);
    float *kept = keep ? (float *)dynamic_shared() : branch ? sum : x;

    float total = 0;
    auto fetch = [&](int c) { return fetch_at<W>(c, x, NULL, branch); };
    along_row_ahead<W>(C, fetch, [&](int c, Fetched<Elem, W> got) {
        Floats<W> value = got.x;
        if (branch) {
            value = value + dropped(widen(got.narrow), op.dropout, {row, c});
            store(sum + c, value);
        }
        if (keep) store(kept + c, value);
        total += total_of(value);
    });
    if (!y) return;

    float mean = mean_to_remove(op.norm.kind, total, C), squares = 0;
    ALONG_ROW(c, C, W) {
        Floats<W> value = centred(load<W>(kept + c), mean);
        squares += total_of(value * value);
    }
    float rstd = rsqrtf(block_sum(squares) / C + op.norm.eps), amax = 0;

    ALONG_ROW(c, C, W) {
        Floats<W> value = output_at(op, c, rstd * centred(load<W>(kept + c), mean));
        if (op.adds) value = value + load<W>(y + c);
        store(y + c, value);
        amax = larger(amax, value);
    }
    raise_amax(op.amax, amax);
}

void cuda_add_norm(Backend *backend, const AddNorm *op) {
    Cuda *cuda = cuda_of(backend);
    int64_t C = op->x.cols;
    size_t shared = op->y.data ? shared_if_room(cuda, C * sizeof(float)) : 0;
    WITH_TYPE(op->y.data ? op->y.type : op->branch.type,
              WITH_WIDTH(4, fits_width(4, op->y, op->sum, op->x, op->branch, op->norm.weight, op->norm.bias),
                         LAUNCH_CHAINED(cuda, true, (add_norm_kernel<Elem, W>), op->x.rows,
                                        threads_sharing(C / W, ACCESSES_EACH), shared, *op, shared != 0)));
}

/* ---- Backward ---- */

template <typename Elem> struct BackwardRow {
    float *x, *earlier; /* the norm's input, and what dsum held if that is added to */
    Elem *dy;
};

/* Over a row, with u = x - mean and g = weight * dy. */
struct Moments {
    float uu, g, gu;
};

DEVICE Moments operator+(Moments a, Moments b) { return {a.uu + b.uu, a.g + b.g, a.gu + b.gu}; }

/* Copies the row to `kept`, if that is another place, and gives this thread's sum of x. */
template <int W, typename Elem> DEVICE float keep_row(BackwardRow<Elem> kept, BackwardRow<Elem> from, int C) {
    float total = 0;
    auto fetch = [&](int c) { return fetch_at<W>(c, from.x, from.earlier, from.dy); };
    along_row_ahead<W>(C, fetch, [&](int c, Fetched<Elem, W> got) {
        total += total_of(got.x);
        if (kept.x == from.x) return;
        if (from.earlier) store(kept.earlier + c, got.earlier);
        store(kept.x + c, got.x);
        store_packed(kept.dy + c, got.narrow);
    });
    return total;
}

template <int W, typename Elem>
DEVICE Moments moments_of(const AddNormBackward &op, BackwardRow<Elem> row, float mean, int C) {
    Moments ours = {};
    ALONG_ROW(c, C, W) {
        Floats<W> u = centred(load<W>(row.x + c), mean), g = gain_at<W>(op, c) * load<W>(row.dy + c);
        ours = ours + Moments{total_of(u * u), total_of(g), total_of(g * u)};
    }
    return block_sum(ours);
}

/* A block has this many runs of C sums: [dweight | dbias | dbranch_sum], the last only if it is wanted. */
PORTABLE int runs_of_sums(const AddNormBackward &op) { return op.dbranch_sum.data ? 3 : 2; }

/* With n = rstd * (x - mean): dx = rstd * (g - mean(g) - n * mean(g * n)). An RMS norm has no mean(g) term.
 * Adds to the sums, and gives the largest magnitude in this thread's part of dbranch. */
template <int W, typename Elem>
DEVICE float backward_row(const AddNormBackward &op, int64_t row, BackwardRow<Elem> kept, float mean, float *sums) {
    int C = op.dsum.cols;
    Moments moments = moments_of<W>(op, kept, mean, C);
    float rstd = rsqrtf(moments.uu / C + op.norm.eps), amax = 0;
    float mean_g = op.norm.kind == NORM_LAYER ? moments.g / C : 0, mean_gn = rstd * moments.gu / C;
    ALONG_ROW(c, C, W) {
        Floats<W> n = rstd * centred(load<W>(kept.x + c), mean), dy = load<W>(kept.dy + c);
        Floats<W> dsum = rstd * (centred(gain_at<W>(op, c) * dy, mean_g) - mean_gn * n);
        if (op.add) dsum = dsum + load<W>(kept.earlier + c);
        store(element<float>(op.dsum, {row, c}), dsum);
        if (op.y.data) store(element<Elem>(op.y, {row, c}), output_at(op, c, n));
        if (op.dweight.data) store(sums + c, load<W>(sums + c) + dy * n);
        if (op.dbias.data) store(sums + C + c, load<W>(sums + C + c) + dy);
        if (!op.dbranch.data) continue;
        Floats<W> dbranch = dropped(dsum, op.dropout, {row, c});
        store(element<Elem>(op.dbranch, {row, c}), dbranch);
        if (op.dbranch_sum.data) store(sums + 2 * C + c, load<W>(sums + 2 * C + c) + as_stored<Elem>(dbranch));
        amax = larger(amax, dbranch);
    }
    return amax;
}

/* The norm's backward pass, and the branch's.
 * Shapes: dsum, sum (N, C), F32; dy, dbranch, y (N, C); weight, bias (C), F32; partials has each block's sums.
 * Layout: a block takes every gridDim.x-th row. With `keep`, shared memory holds its sums, then a BackwardRow.
 * Bound:  memory. Moves each tensor once.
 * Sums:   F32, in a fixed order. */
template <typename Elem, int W>
static __global__ void __launch_bounds__(LARGEST_BLOCK)
    add_norm_backward_kernel(AddNormBackward op, float *partials, bool keep) {
    int C = op.dsum.cols, all = runs_of_sums(op) * C;
    float *ours = partials + blockIdx.x * all, *sums = keep ? (float *)dynamic_shared() : ours, amax = 0;
    for (int run = 0; run < all; run += C) ALONG_ROW(c, C, W) store(sums + run + c, Floats<W>{});
    for (int64_t row = blockIdx.x; row < op.dsum.rows; row += gridDim.x) {
        BackwardRow<Elem> given = {row_of<float>(op.sum, row), op.add ? row_of<float>(op.dsum, row) : NULL,
                                   row_of<Elem>(op.dy, row)};
        BackwardRow<Elem> kept = given;
        if (keep) kept = {sums + all, sums + all + C, (Elem *)(sums + all + 2 * C)};
        float mean = mean_to_remove(op.norm.kind, keep_row<W>(kept, given, C), C);
        amax = fmaxf(amax, backward_row<W>(op, row, kept, mean, sums));
    }
    for (int run = 0; run < all; run += C) ALONG_ROW(c, C, W) store(ours + run + c, load<W>(sums + run + c));
    raise_amax(op.amax, amax);
}

/* As many as run at once: more would only add partial sums. */
static int backward_blocks(const Cuda *cuda, int64_t rows, int64_t sums, int threads) {
    int64_t resident = cuda->backend.device.processors * MIN(LARGEST_BLOCK / threads, 16);
    int64_t room = GPU_WORKSPACE_BYTES / (sums * sizeof(float));
    REQUIRE(room > 0);
    return MIN(rows, MIN(resident, room));
}

template <typename Elem, int W> static void launch_backward(Cuda *cuda, const AddNormBackward *op) {
    int64_t C = op->dsum.cols, sums = runs_of_sums(*op) * C;
    int threads = threads_sharing(C / W, ACCESSES_EACH), blocks = backward_blocks(cuda, op->dsum.rows, sums, threads);
    size_t shared = shared_if_room(cuda, (sums + 2 * C) * sizeof(float) + C * sizeof(Elem));
    Tensor partials = tensor_at(cuda->workspace, F32, blocks, sums);
    LAUNCH(cuda, (add_norm_backward_kernel<Elem, W>), blocks, threads, shared, *op, (float *)partials.data,
           shared != 0);
    const Totals totals = {{(float *)op->dweight.data, (float *)op->dbias.data, (float *)op->dbranch_sum.data}};
    add_partial_runs(cuda, totals, C, partials);
}

static void backward_without_norm(Backend *backend, const AddNormBackward *op) {
    if (!op->add) backend->ops->zero(backend, op->dsum.data, tensor_bytes(op->dsum));
    CopyRows copy = {.to = op->dbranch, .from = op->dsum, .count = op->dsum.rows, .dropout = op->dropout};
    if (op->dbranch.data) cuda_copy_rows(backend, &copy);
    if (op->dbranch_sum.data) cuda_sum_rows(backend, op->dbranch_sum, op->dbranch);
}

void cuda_add_norm_backward(Backend *backend, const AddNormBackward *op) {
    if (!op->dsum.rows || !op->dsum.cols) return;
    if (!op->dy.data) return backward_without_norm(backend, op);
    WITH_TYPE(op->dy.type,
              WITH_WIDTH(4,
                         fits_width(4, op->dsum, op->dbranch, op->dy, op->sum, op->norm.weight, op->y, op->norm.bias),
                         launch_backward<Elem, W>(cuda_of(backend), op)));
}
