/* QK norm. A few neighbouring lanes share a head, each with SPAN numbers of it in registers. A head that is too
 * wide for a warp, or one of unlike heads, takes a block. */
#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/sum.cuh"

enum { SPAN = 8 };
typedef Floats<SPAN> Slice;

template <typename Elem> DEVICE Slice load_slice(const Elem *from) {
    constexpr int W = WIDEST<Elem>;
    Floats<W> parts[SPAN / W];
    EACH(i, SPAN / W) parts[i] = load<W>(from + i * W);
    Slice x;
    EACH(i, SPAN) x.at[i] = parts[i / W].at[i % W];
    return x;
}

template <typename Elem> DEVICE void store_slice(Elem *to, Slice x) {
    constexpr int W = WIDEST<Elem>;
    Floats<W> parts[SPAN / W];
    EACH(i, SPAN) parts[i / W].at[i % W] = x.at[i];
    EACH(i, SPAN / W) store(to + i * W, parts[i]);
}

/* Which slices a grid works on: `heads` of each row, from the head `first` on. */
struct Heads {
    int first, heads;
    int lanes; /* to a head: a power of two, so some may be spare */
};

struct Slot {
    Place at;
    int head, offset;
    bool present;
};

DEVICE Slot slot_of(int64_t thread, const QkNorm &op, Heads h) {
    int D = op.q_weight.cols, offset = (thread & (h.lanes - 1)) * SPAN, across = h.heads * h.lanes;
    int64_t row = thread / across;
    int head = h.first + (int)(thread - row * across) / h.lanes;
    return {.at = {row, head * D + offset}, .head = head, .offset = offset, .present = row < op.x.rows && offset < D};
}

DEVICE float head_mean(Slice x, const QkNorm &op, Heads h) {
    float sum = total_of(x);
    for (int mask = h.lanes / 2; mask; mask /= 2) sum += shuffle_xor(sum, mask);
    return sum / (int)op.q_weight.cols;
}

/* The weight plus its offset, or ones for a head that has none. */
DEVICE Slice gain_at(const QkNorm &op, NormedHead head, int col) {
    Slice gain = head.weight ? load_slice(head.weight + col) : Slice{};
    EACH(i, SPAN) gain.at[i] += head.weight ? op.offset : 1;
    return gain;
}

DEVICE Slice weight_at(const QkNorm &op, Slot slot) { return gain_at(op, normed_head(&op, slot.head), slot.offset); }

static bool takes_blocks(const QkNorm *op) {
    return op->q_weight.cols > WARP * SPAN || op->q_weight.cols != op->k_weight.cols;
}

static void require_slices(const QkNorm *op, Tensor y) {
    REQUIRE(op->q_weight.cols % SPAN == 0 && op->k_weight.cols % SPAN == 0 &&
            fits_width(4, op->q_weight, op->k_weight));
    REQUIRE(fits_width(16 / dtype_size(y.type), y, op->x));
}

static int lanes_for(const QkNorm *op) {
    int lanes = 1;
    while (lanes * SPAN < op->q_weight.cols) lanes *= 2;
    return lanes;
}

/* y = weight * x / sqrt(mean(x^2) + eps), head by head; the heads after those are copied.
 * Shapes: x, y (N, heads * D); weights (D), F32.
 * Layout: a thread for each slice.
 * Bound:  memory. Moves each tensor once.
 * Sums:   F32, in a fixed order. */
template <typename Elem> static __global__ void qk_norm_kernel(Tensor y, QkNorm op, Heads h, bool chained) {
    join_chain(chained);
    Slot slot = slot_of((int64_t)blockIdx.x * BLOCK + threadIdx.x, op, h);
    Slice x = slot.present ? load_slice(element<Elem>(op.x, slot.at)) : Slice{};
    float rstd = rsqrtf(head_mean(x * x, op, h) + op.eps);
    if (!slot.present) return;
    if (slot.head < normed_heads(&op)) x = weight_at(op, slot) * (rstd * x);
    store_slice(element<Elem>(y, slot.at), x);
}

enum { HEAD_BLOCK = 128 };

template <typename Elem> DEVICE float block_rstd(const Elem *x, int size, float eps) {
    float squares = 0;
    ALONG_ROW(c, size, SPAN) {
        Slice slice = load_slice(x + c);
        squares += total_of(slice * slice);
    }
    return rsqrtf(block_sum(squares) / size + eps);
}

/* Where a row's columns from `col` on go: to y, to the KV cache, or nowhere. */
template <typename Elem> DEVICE Elem *destination(Tensor y, const QkNorm &op, int64_t row, int col) {
    const int cached = col - (int)(y.cols - op.cache.cols);
    if (!op.cache.data || cached < 0) return element<Elem>(y, {row, col});
    return op.cache_rows[row] == NONE ? nullptr : element<Elem>(op.cache, {op.cache_rows[row], cached});
}

/* A thread takes both sides of four of RoPE's pairs, so none reads what another writes. */
template <typename Elem>
DEVICE void store_rotated(Elem *to, const Elem *from, const QkNorm &op, NormedHead head, float rstd) {
    const int half = op.cos_sin.cols / 2;
    const float *angles = element<float>(op.cos_sin, {blockIdx.x, 0});
    ALONG_ROW(pair, head.size / 2, 4) {
        const int i = pair % half, c = 2 * (pair - i) + i;
        Floats<4> sides[2], cosine = load<4>(angles + i), sine = load<4>(angles + half + i);
        EACH(side, 2) {
            Floats<4> gain = load<4>(head.weight + c + side * half);
            EACH(j, 4) gain.at[j] += op.offset;
            sides[side] = gain * (rstd * load<4>(from + c + side * half));
        }
        store(to + c, sides[0] * cosine - sides[1] * sine);
        store(to + c + half, sides[1] * cosine + sides[0] * sine);
    }
}

/* The same, with a grid of (rows, heads), and with decoding's RoPE and cache write. If the grid has one more head, that
 * copies the rest of the row. */
template <typename Elem> static __global__ void qk_norm_by_block_kernel(Tensor y, QkNorm op, bool chained) {
    join_chain(chained);
    const NormedHead head = normed_head(&op, blockIdx.y);
    const Elem *from = element<Elem>(op.x, {blockIdx.x, head.first});
    Elem *to = destination<Elem>(y, op, blockIdx.x, head.first);
    if (!to) return;
    if ((int)blockIdx.y == normed_heads(&op)) {
        ALONG_ROW(c, y.cols - head.first, SPAN) store_slice(to + c, load_slice(from + c));
        return;
    }
    const float rstd = block_rstd(from, head.size, op.eps);
    if (op.cos_sin.data && head.weight) return store_rotated(to, from, op, head, rstd);
    ALONG_ROW(c, head.size, SPAN) store_slice(to + c, gain_at(op, head, c) * (rstd * load_slice(from + c)));
}

void cuda_qk_norm(Backend *backend, Tensor y, const QkNorm *op) {
    Cuda *cuda = cuda_of(backend);
    require_slices(op, y);
    REQUIRE(fits_width(4, op->cos_sin) && op->cos_sin.cols % SPAN == 0);
    REQUIRE(!op->cache.data || (op->cache.type == y.type && fits_width(16 / dtype_size(y.type), op->cache)));
    bool copies = y.data != op->x.data || op->cache.data;
    if (takes_blocks(op) || op->cos_sin.data || op->cache.data) {
        dim3 grid(y.rows, normed_heads(op) + copies);
        WITH_TYPE(y.type, LAUNCH_CHAINED(cuda, true, qk_norm_by_block_kernel<Elem>, grid, HEAD_BLOCK, 0, y, *op));
        return;
    }
    Heads h = {0, copies ? (int)(y.cols / op->q_weight.cols) : normed_heads(op), lanes_for(op)};
    WITH_TYPE(y.type, LAUNCH_CHAINED(cuda, true, qk_norm_kernel<Elem>, blocks_over(y.rows, h.heads * h.lanes, 1), BLOCK,
                                     0, y, *op, h));
}

/* Every thread of the block comes with its sums, for the slice that its lane has in each head. */
DEVICE void store_block_sums(float *to, Slice sums, int D, int lanes) {
    __shared__ float of_threads[BLOCK * SPAN];
    EACH(i, SPAN) of_threads[threadIdx.x * SPAN + i] = sums.at[i];
    __syncthreads();
    ALONG_ROW(c, D, 1) {
        float sum = 0;
        for (int i = c; i < BLOCK * SPAN; i += lanes * SPAN) sum += of_threads[i];
        to[c] = sum;
    }
}

/* With g = dy * weight and z = x * rstd: dx = rstd * (g - z * mean(g z)), for heads that share one weight.
 * Shapes: x, dy (N, heads * D); partials (gridDim.x, D), F32: the weight's gradient.
 * Layout: threads stride over the slices, by whole heads.
 * Bound:  memory. Moves each tensor once.
 * Sums:   F32, in a fixed order. */
template <typename Elem>
static __global__ void qk_norm_backward_kernel(Tensor dy, float *partials, QkNorm op, Heads h) {
    Slice dweight = {};
    int64_t slices = dy.rows * h.heads * h.lanes;
    for (int64_t first = blockIdx.x * BLOCK; first < slices; first += gridDim.x * BLOCK) {
        Slot slot = slot_of(first + threadIdx.x, op, h);
        Slice x = {}, d = {}, g = {};
        if (slot.present) {
            x = load_slice(element<Elem>(op.x, slot.at));
            d = load_slice(element<Elem>(dy, slot.at));
            g = d * weight_at(op, slot);
        }
        float rstd = rsqrtf(head_mean(x * x, op, h) + op.eps);
        Slice z = rstd * x;
        float mean_gz = head_mean(g * z, op, h);
        if (!slot.present) continue;
        store_slice(element<Elem>(dy, slot.at), rstd * (g - mean_gz * z));
        dweight = dweight + d * z;
    }
    store_block_sums(partials + blockIdx.x * op.q_weight.cols, dweight, op.q_weight.cols, h.lanes);
}

/* The same, where a block takes every gridDim.x-th head of all rows. */
template <typename Elem>
static __global__ void qk_norm_backward_by_block_kernel(Tensor all_dy, Tensor partials, QkNorm op, Heads h) {
    float *dweight = element<float>(partials, {blockIdx.x, 0});
    ALONG_ROW(c, partials.cols, SPAN) store_slice(dweight + c, Slice{});
    for (int64_t i = blockIdx.x; i < all_dy.rows * h.heads; i += gridDim.x) {
        const NormedHead head = normed_head(&op, h.first + i % h.heads);
        const Elem *x = element<Elem>(op.x, {i / h.heads, head.first});
        Elem *dy = element<Elem>(all_dy, {i / h.heads, head.first});
        float rstd = block_rstd(x, head.size, op.eps), gx = 0;
        ALONG_ROW(c, head.size, SPAN) gx += total_of(gain_at(op, head, c) * load_slice(dy + c) * load_slice(x + c));
        const float mean_gz = rstd * block_sum(gx) / head.size;
        ALONG_ROW(c, head.size, SPAN) {
            const Slice d = load_slice(dy + c), z = rstd * load_slice(x + c);
            store_slice(dy + c, rstd * (gain_at(op, head, c) * d - mean_gz * z));
            store_slice(dweight + c, load_slice(dweight + c) + d * z);
        }
    }
}

static void backward_of_heads(Cuda *cuda, Tensor dy, Tensor dweight, const QkNorm *op, int first, int heads) {
    const Heads h = {first, heads, lanes_for(op)};
    const int64_t size = normed_head(op, first).size, room = GPU_WORKSPACE_BYTES / (size * sizeof(float));
    unsigned blocks = MIN(room, blocks_along(cuda, dy.rows * heads * (takes_blocks(op) ? (int)BLOCK : h.lanes), 1));
    Tensor partials = tensor_at(cuda->workspace, F32, blocks, size);
    if (takes_blocks(op))
        WITH_TYPE(dy.type,
                  LAUNCH(cuda, qk_norm_backward_by_block_kernel<Elem>, blocks, HEAD_BLOCK, 0, dy, partials, *op, h));
    else
        WITH_TYPE(dy.type,
                  LAUNCH(cuda, qk_norm_backward_kernel<Elem>, blocks, BLOCK, 0, dy, (float *)partials.data, *op, h));
    if (dweight.data && blocks) add_partial_rows(cuda, dweight, partials);
}

void cuda_qk_norm_backward(Backend *backend, Tensor dy, Tensor dq_weight, Tensor dk_weight, const QkNorm *op) {
    require_slices(op, dy);
    backward_of_heads(cuda_of(backend), dy, dq_weight, op, 0, op->query_heads);
    backward_of_heads(cuda_of(backend), dy, dk_weight, op, op->query_heads, op->key_heads);
    backward_of_heads(cuda_of(backend), dy, {}, op, op->query_heads + op->key_heads, op->value_heads);
}
