/* The fused GEMV of decoding, for up to FEW_ROWS rows at a time: a general kernel, and short ones for one row of a
 * small model. All give a row the same bits. */
#include "kernels/cuda/streaming_norm.cuh"

enum {
    MOST_CHUNKS = 8,        /* of each row, that a lane holds: with GEMV_TILE rows, 64 KiB of 16-bit weights a block */
    STRIPS = WARPS * STRIP, /* the columns in a strip of every warp */
    SWEEP = STRIPS * MOST_CHUNKS / 2,
};

template <int SPAN> DEVICE int lane_column() { return warp_index() * STRIP + column_in_strip<SPAN>(); }

/* A lane's share of its quad's rows in one sweep: of both, or of the upper alone. What does not exist is zeros. */
template <int SPAN, int CHUNKS, int ROWS> struct Held {
    static constexpr int CHUNKS_EACH = SPAN / CHUNK, LOADS = CHUNKS / CHUNKS_EACH;
    WeightLoad loads[LOADS][ROWS];
};

template <int SPAN, int CHUNKS, int ROWS>
DEVICE void request_weights(Held<SPAN, CHUNKS, ROWS> *held, const Streamed *s, int tile, int sweep) {
    EACH(j, ROWS) {
        const int row = weight_row(s, tile, quad_index() + 8 * j);
        const WeightCursor from = weight_cursor<SPAN>(s->op.weight, row, sweep + lane_column<SPAN>());
        EACH(i, held->LOADS) {
            held->loads[i][j] = load_weights<SPAN, true>(from, chunk_offset<SPAN, STRIPS>(i * held->CHUNKS_EACH));
        }
    }
}

/* Adds one sweep, for the TOKENS rows of x from `first`. */
template <typename Elem, int SPAN, int CHUNKS, int ROWS>
DEVICE void multiply(float sums[4], const Held<SPAN, CHUNKS, ROWS> *held, Input<Elem> x, int first, int sweep,
                     int inputs) {
    const int row = first + quad_index(), col = sweep + lane_column<SPAN>();
    const InputCursor<Elem> from = {x.data + (int64_t)row * x.stride + col, row < x.rows ? inputs - col : 0};
    Packed<Elem, CHUNK> chunks[CHUNKS];
    EACH(i, CHUNKS) chunks[i] = load_input(from, chunk_offset<SPAN, STRIPS>(i));
    float others[4] = {};
    EACH(i, CHUNKS) {
        /* Zeros add nothing, so only the general kernel, where they may be many, tests for them. */
        if (ROWS == 2 && i % 2 == 0 && sweep + chunk_offset<SPAN, STRIPS>(i) + warp_index() * STRIP >= inputs) break;
        const WeightLoad *ours = held->loads[i / held->CHUNKS_EACH], both[2] = {ours[0], ours[ROWS - 1]};
        multiply_chunk<Elem, SPAN>(sums, others, both, i % held->CHUNKS_EACH, chunks[i]);
    }
    EACH(i, 4) sums[i] += others[i];
}

template <typename Elem> DEVICE Input<Elem> plain_input(const FusedLinear *op, int first, int rows) {
    return {element<Elem>(op->x, {first, 0}), (int)op->x.stride, rows};
}

/* ---- The general kernel ---- */

enum { NORM_LOADS = 4, NARROW_ROWS = 8 }; /* the second at once, if each takes one load */

template <typename Elem> DEVICE Input<Elem> take_input(const FusedLinear *op, const Gains<NORM_LOADS> *gains) {
    const int first = blockIdx.y * FEW_ROWS, rows = min((int)op->x.rows - first, (int)FEW_ROWS);
    if (!op->norm.weight.data) return plain_input<Elem>(op, first, rows);
    if (rows > 1 && op->x.cols <= NORM_WIDTH) return normalise<Elem, 1, NARROW_ROWS>(op, gains->at, first, rows);
    return normalise<Elem, NORM_LOADS, 1>(op, gains->at, first, rows);
}

typedef float LaneSums[FEW_ROWS / TOKENS][4];

/* Adds up the warps' sums for a pair of the tile and a row of x, which is NONE for a thread that wants nothing. */
DEVICE Floats<2> gather_sums(const LaneSums sums, int row, int pair) {
    __shared__ __align__(8) TokenSums of_warps[WARPS][FEW_ROWS];
    __syncthreads(); /* the last tile's readers are done */
    EACH(half, FEW_ROWS / TOKENS) share_sums(of_warps[warp_index()] + half * TOKENS, sums[half]);
    __syncthreads();
    Floats<2> total = {};
    if (row != NONE) EACH(warp, WARPS) total = total + load<2>(&of_warps[warp][row][2 * pair]);
    return total;
}

/* What the epilogue reads is asked for before the warps meet, and all at once. */
template <typename Elem> DEVICE void finish_tile(const Streamed *s, int tile, const LaneSums sums, int rows) {
    const unsigned thread = opaque(threadIdx.x); /* or what follows from it is kept across tiles, and spills */
    const int index = thread % (GEMV_TILE / 2), in_block = thread / (GEMV_TILE / 2);
    const int row = blockIdx.y * FEW_ROWS + in_block;
    const Pair pair = pair_at(s, tile, index);
    const bool ours = in_block < rows && index < s->tile_pairs && pair.first < s->op.weight.rows;
    const Extras extras = ours ? read_extras<Elem>(s, row, pair) : Extras{};
    const Floats<2> bias = ours ? load_pair<Elem>(s->op.bias, 0, pair) : Floats<2>{};
    const Floats<2> total = gather_sums(sums, ours ? in_block : NONE, index);
    if (ours) finish_pair<Elem, ANY_ENDING>(s, row, pair, total, bias, extras);
}

/* A FusedLinear, or a Matmul with a transposed b.
 * Shapes: weight (outputs, inputs), with inputs a multiple of CHUNK; x (N, inputs). Their rows start on 16 bytes.
 * Layout: blocks stride over the GEMV tiles, and go along one a SWEEP at a time, in which each warp has its own strips.
 *         The grid has a row for every FEW_ROWS rows of x. With a norm, shared memory holds the normalised x.
 * Bound:  memory. Reads the weights once, and x once a tile from the caches.
 * Sums:   F32, in an order that depends on `inputs` alone. */
template <typename Elem, int SPAN>
static __global__ void __launch_bounds__(BLOCK, BLOCKS_AT_ONCE) gemv_kernel(const Streamed s, int tiles, bool chained) {
    const int inputs = s.op.weight.cols;
    Held<SPAN, MOST_CHUNKS, 2> held;
    request_weights(&held, &s, blockIdx.x, 0);
    const Gains<NORM_LOADS> gains = request_gains<NORM_LOADS>(&s.op);
    join_chain(chained);
    const Input<Elem> x = take_input<Elem>(&s.op, &gains);
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        LaneSums sums = {};
        for (int sweep = 0; sweep < inputs; sweep += SWEEP) {
            EACH(half, FEW_ROWS / TOKENS) {
                if (half * TOKENS < x.rows) multiply(sums[half], &held, x, half * TOKENS, sweep, inputs);
            }
            const bool last = sweep + SWEEP >= inputs;
            const int next = last ? tile + gridDim.x : tile;
            if (next < tiles) request_weights(&held, &s, next, last ? 0 : sweep + SWEEP);
        }
        finish_tile<Elem>(&s, tile, sums, x.rows);
    }
}

/* ---- The short kernels ---- */

enum { SHORT_TILE = GEMV_TILE / 2 };
template <int CHUNKS> constexpr int SHORT_BLOCKS_AT_ONCE = CHUNKS < MOST_CHUNKS ? 4 : 3;

/* A FusedLinear of one row as straight-line code, where all the weights fit in the GPU's registers. It has a norm
 * unless it adds. All that it reads but x and the addend is on its way before it joins the chain.
 * Shapes: weight (outputs, inputs), with inputs at most CHUNKS / 2 strips of every warp; x (1, inputs).
 * Layout: a block for every SHORT_TILE rows of weights. With a norm, shared memory holds the normalised x.
 * Bound:  latency: one trip to the L2 cache, and the instructions after it.
 * Sums:   as the general kernel's. */
template <typename Elem, int SPAN, int CHUNKS, Ending E>
static __global__ void __launch_bounds__(BLOCK, SHORT_BLOCKS_AT_ONCE<CHUNKS>)
    gemv_short_kernel(const Streamed s, bool chained) {
    constexpr int LOADS = CHUNKS / 2 * STRIPS / NORM_WIDTH;
    __shared__ __align__(8) float of_warps[WARPS][SHORT_TILE];
    extend_chain(chained);
    Held<SPAN, CHUNKS, 1> held;
    request_weights(&held, &s, blockIdx.x, 0);
    const Gains<LOADS> gains = E == ADDS ? Gains<LOADS>{} : request_gains<LOADS>(&s.op);
    const Pair pair = pair_at(&s, blockIdx.x, threadIdx.x);
    const bool finishes = threadIdx.x < SHORT_TILE / 2 && pair.first < s.op.weight.rows;
    Extras extras = finishes ? read_early_extras<E>(&s, 0, pair) : Extras{};
    const Floats<2> bias = finishes ? load_pair<Elem>(s.op.bias, 0, pair) : Floats<2>{};
    join_chain(chained);

    if (E == ADDS && finishes) extras.addend = load_pair<float>(s.addend, 0, pair);
    const Input<Elem> x = E == ADDS ? plain_input<Elem>(&s.op, 0, 1) : normalise<Elem, LOADS, 1>(&s.op, gains.at, 0, 1);
    float sums[4] = {};
    multiply(sums, &held, x, 0, 0, (int)s.op.weight.cols);
    if (lane_index() % 4 == 0) of_warps[warp_index()][quad_index()] = sums[0];
    __syncthreads();
    if (!finishes) return;
    Floats<2> total = {};
    EACH(warp, WARPS) total = total + load<2>(&of_warps[warp][2 * threadIdx.x]);
    finish_pair<Elem, E>(&s, 0, pair, total, bias, extras);
}

/* ---- Launches ---- */

static size_t norm_bytes(const FusedLinear *op) {
    const int64_t rows = op->norm.weight.data ? MIN(op->x.rows, (int64_t)FEW_ROWS) : 0;
    return rows * normalised_stride(op->x.cols) * dtype_size(op->compute);
}

/* Past a few rounds of rows, a launch of the plain op costs less. Two blocks must fit in the chain's shared memory. */
bool gemv_normalises(const Cuda *cuda, const FusedLinear *op) {
    enum { MOST_WIDE_ROWS = 4, CHAIN_SHARED_BYTES = 99 << 10, OWN_SHARED_BYTES = 12 << 10 };
    const int64_t widest = op->x.rows <= MOST_WIDE_ROWS ? NORM_LOADS * NORM_WIDTH : NORM_WIDTH;
    const size_t room = MIN(cuda->shared_limit, (size_t)CHAIN_SHARED_BYTES) / BLOCKS_AT_ONCE - OWN_SHARED_BYTES;
    return op->x.cols <= widest && norm_bytes(op) <= room;
}

/* ANY_ENDING if no short kernel has the op's parts. */
static Ending short_ending(const FusedLinear *op) {
    if (op->low_rank.h.data) return ANY_ENDING;
    if (op->adds) return ADDS;
    if (!op->norm.weight.data || op->out.type != op->compute) return ANY_ENDING;
    return op->activates ? ACTIVATES : ROTATES;
}

template <typename Elem, int SPAN, int CHUNKS> static auto *short_kernel(Ending e) {
    if (e == ADDS) return gemv_short_kernel<Elem, SPAN, CHUNKS, ADDS>;
    return e == ROTATES ? gemv_short_kernel<Elem, SPAN, CHUNKS, ROTATES>
                        : gemv_short_kernel<Elem, SPAN, CHUNKS, ACTIVATES>;
}

template <typename Elem, int SPAN> static auto *short_kernel(int64_t inputs, Ending e) {
    return inputs <= SWEEP / 2 ? short_kernel<Elem, SPAN, MOST_CHUNKS / 2>(e)
                               : short_kernel<Elem, SPAN, MOST_CHUNKS>(e);
}

/* False, with nothing done, unless all its blocks can run at once. */
static bool stream_short(Cuda *cuda, Streamed s, bool chained) {
    const Ending e = short_ending(&s.op);
    const int64_t inputs = s.op.weight.cols, tiles = ceil_div(s.op.weight.rows, SHORT_TILE);
    const int64_t at_once =
        inputs <= SWEEP / 2 ? SHORT_BLOCKS_AT_ONCE<MOST_CHUNKS / 2> : SHORT_BLOCKS_AT_ONCE<MOST_CHUNKS>;
    if (s.op.x.rows > 1 || e == ANY_ENDING || inputs > SWEEP || tiles > at_once * cuda->backend.device.processors)
        return false;
    s.tile_pairs = SHORT_TILE / 2;
    WITH_HALF_TYPE(s.op.compute, {
        auto *kernel =
            s.op.weight.type == Q8 ? short_kernel<Elem, SPAN_Q8>(inputs, e) : short_kernel<Elem, SPAN_16>(inputs, e);
        LAUNCH_CHAINED(cuda, chained, kernel, tiles, BLOCK, norm_bytes(&s.op), s);
    });
    return true;
}

/* Half a tile reads x twice as often, which costs less than idle multiprocessors only while x has few rows. */
static int choose_tile_pairs(const Cuda *cuda, int64_t pairs, int64_t rows) {
    int64_t blocks_wanted = cuda->backend.device.processors * (rows <= TOKENS / 2 ? BLOCKS_AT_ONCE : 1);
    int64_t blocks = ceil_div(pairs, GEMV_TILE / 4) * ceil_div(rows, FEW_ROWS);
    return blocks <= blocks_wanted ? GEMV_TILE / 4 : GEMV_TILE / 2;
}

void stream_gemv(Cuda *cuda, Streamed s, bool chained) {
    if (stream_short(cuda, s, chained)) return;
    int64_t pairs = ceil_div(s.op.weight.rows, 2), groups = ceil_div(s.op.x.rows, FEW_ROWS);
    s.tile_pairs = choose_tile_pairs(cuda, pairs, s.op.x.rows);
    int tiles = ceil_div(pairs, s.tile_pairs);
    dim3 grid(MIN(tiles, MAX(BLOCKS_AT_ONCE * cuda->backend.device.processors / groups, 1)), groups);
    WITH_HALF_TYPE(s.op.compute, {
        auto *kernel = s.op.weight.type == Q8 ? gemv_kernel<Elem, SPAN_Q8> : gemv_kernel<Elem, SPAN_16>;
        LAUNCH_CHAINED(cuda, chained, kernel, grid, BLOCK, norm_bytes(&s.op), s, tiles);
    });
}
