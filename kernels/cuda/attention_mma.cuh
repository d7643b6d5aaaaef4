/* Attention on tensor cores: a head's rows from global to shared memory, the two matmuls, and the way back. */
#pragma once

#include "kernels/cuda/attention.cuh"

/* The kernels for smaller heads have no registers to spare for a soft cap, so a capped head is padded to this. */
enum { LEAST_CAPPED = MAX_WARP_HEAD };
template <int D> DEVICE bool has_cap(const Job *job) { return D >= LEAST_CAPPED && job->a.cap; }

/* Runs the statement with `Elem` and with `D`, the head size that the job's own is padded to with zeros. */
#define WITH_HEAD(job, ...)                                                       \
    WITH_HALF_TYPE((job)->a.q.type, {                                             \
        int size = MAX((job)->a.head_size, (job)->a.cap ? (int)LEAST_CAPPED : 0); \
        if (size <= 64) WITH_HEAD_SIZE(64, __VA_ARGS__)                           \
        if (size > 64 && size <= 128) WITH_HEAD_SIZE(128, __VA_ARGS__)            \
        if (size > 128) WITH_HEAD_SIZE(MAX_WARP_HEAD, __VA_ARGS__)                \
    })

/* No kernel takes more shared memory than a T4 has, so one shape serves every GPU. */
enum { SHARED_BYTES_AT_MOST = 64 << 10 };

template <typename Shared> constexpr size_t shared_bytes() {
    static_assert(sizeof(Shared) <= SHARED_BYTES_AT_MOST, "too large for sm_75");
    return sizeof(Shared);
}

/* On one multiprocessor, which bounds a kernel's registers. A T4 has the shared memory for two at most. */
#define BLOCKS_AT_ONCE(D) ((D) == 64 && COMPILED_CAPABILITY >= 80 ? 3 : 2)

/* ---- The order of blocks ----
 * A few heads at a time go through all their work, which keeps their keys in L2. Those heads go side by side, so that
 * the long pieces of work, which a kernel numbers first, start first. */

struct Work {
    int piece, head; /* the head may be past the last */
};

static inline dim3 grid_for(int pieces, int heads) {
    int64_t rounds = ceil_div(heads, 8);
    return dim3(pieces * ceil_div(heads, rounds), rounds);
}

DEVICE Work block_work(unsigned heads) {
    unsigned abreast = (heads + gridDim.y - 1) / gridDim.y;
    return {(int)(blockIdx.x / abreast), (int)(blockIdx.y * abreast + blockIdx.x % abreast)};
}

/* ---- Shared memory ---- */

/* Eight numbers of a row. An XOR swizzle puts chunk c of row r at place c ^ (r % 8), so the chunks of one access,
 * whether along a row or down eight rows, are in different banks. */
typedef uint4 RowChunk;
/* CUDA 12.0 crashes if ROWS is a constant declared inside a function: write `auto` there. */
template <int ROWS, int D> using Rows = RowChunk[ROWS][D / 8];

/* THREADS threads start to copy `count` rows of a head that lie `stride` numbers apart, and pad them with zeros. */
template <int THREADS, typename Elem, int ROWS, int CHUNKS>
DEVICE void fetch_rows(RowChunk (&to)[ROWS][CHUNKS], const Elem *from, int64_t stride, int count, int head_size) {
    constexpr int AT_ONCE = THREADS / CHUNKS;
    static_assert(THREADS % CHUNKS == 0 && ROWS % AT_ONCE == 0, "every thread copies as many chunks");
    const unsigned first = threadIdx.x % THREADS / CHUNKS, chunk = threadIdx.x % CHUNKS;
    const int left = (int)chunk * 8 < head_size ? count - (int)first : 0;
    from += first * stride + chunk * 8;
    EACH(i, ROWS / AT_ONCE) {
        RowChunk *place = &to[first][chunk ^ (first + i * AT_ONCE % 8) % 8] + i * AT_ONCE * CHUNKS;
        copy_async(place, from, i * AT_ONCE < left);
        from += AT_ONCE * stride;
    }
}

template <int THREADS, typename Elem, int ROWS, int CHUNKS>
DEVICE void fetch_head(RowChunk (&to)[ROWS][CHUNKS], const Job *job, Tensor t, int row, int count, int head) {
    fetch_rows<THREADS>(to, head_at<Elem>(job, t, row, head), t.stride, count, job->a.head_size);
}

/* The same for one warp, and the head's columns from `col` on. */
template <typename Elem, int ROWS, int CHUNKS>
DEVICE void fetch_part(RowChunk (&to)[ROWS][CHUNKS], const Job *job, Tensor t, int row, int count, int head, int col) {
    fetch_rows<WARP>(to, head_at<Elem>(job, t, row, head) + col, t.stride, count, job->a.head_size - col);
}

/* Waits for every copy that the block has started. */
DEVICE void await_rows() {
    copy_commit();
    copy_wait<0>();
    __syncthreads();
}

/* A lane's address for ldmatrix of the 16 x 16 square at (row, col), which are multiples of 16. Its quarters come in
 * the order top left, bottom left, top right, bottom right; ACROSS swaps the middle two. */
template <bool ACROSS, int CHUNKS> DEVICE const RowChunk *square_at(const RowChunk (*rows)[CHUNKS], int row, int col) {
    const unsigned lane = lane_index(), second = lane / 8 % 2, third = lane / 16;
    const unsigned lower = ACROSS ? third : second, right = ACROSS ? second : third;
    return &rows[lower * 8 + lane % 8][(col / 8 % 8 + right) ^ lane % 8] + row * CHUNKS + col / 64 * 8;
}

/* ---- A warp's matrices ---- */

/* Each lane holds ROWS / 8 by COLS / 4 cells. The four lanes of a quad share rows. */
template <int ROWS, int COLS> struct Sums { float at[ROWS / 8][COLS / 4]; };
enum { QUAD = 4 };
#define EACH_CELL(r, c, rows, cols) EACH(r, (rows) / 8) EACH(c, (cols) / 4)

/* How far a cell lies from its lane's first, and where it lies. */
DEVICE int row_step(int r) { return r * 8; }
DEVICE int col_step(int c) { return c / 2 * 8 + c % 2; }
DEVICE int cell_row(int r) { return lane_index() / QUAD + row_step(r); }
DEVICE int cell_col(int c) { return lane_index() % QUAD * 2 + col_step(c); }
/* Whether this lane is the one to store what its whole quad knows. Kept in a register, the answer would spill. */
DEVICE bool leads_quad() { return opaque(lane_index()) % QUAD == 0; }

/* ROWS x 16 numbers as the left side of `mma`. */
template <int ROWS> struct Fragment { uint32_t words[ROWS / 16][4]; };

/* The 16 columns of `sums` from `col` += fragment x square, where the square's words are two right sides of `mma`. */
template <typename Elem, int ROWS, int COLS>
DEVICE void add_square(Sums<ROWS, COLS> *sums, int col, const Fragment<ROWS> *fragment, const uint32_t square[4]) {
    EACH(half, 2) EACH(m, ROWS / 16) {
        float *upper = sums->at[2 * m] + col / 4 + 2 * half, *lower = sums->at[2 * m + 1] + col / 4 + 2 * half;
        float c[4] = {upper[0], upper[1], lower[0], lower[1]};
        mma<Elem>(c, fragment->words[m], square + 2 * half);
        EACH(i, 2) upper[i] = c[i];
        EACH(i, 2) lower[i] = c[2 + i];
    }
}

template <int ROWS, int CHUNKS> DEVICE Fragment<ROWS> read_fragment(const RowChunk (*rows)[CHUNKS], int col) {
    Fragment<ROWS> fragment;
    EACH(m, ROWS / 16) ldmatrix_x4(fragment.words[m], square_at<false>(rows, 16 * m, col));
    return fragment;
}

/* The ROWS x D numbers that a warp multiplies again and again: in registers if HELD, else read anew each time. */
template <int ROWS, int D, bool HELD> struct Operand {
    const RowChunk (*rows)[D / 8];
    Fragment<ROWS> held[HELD ? D / 16 : 1];
};

/* If HELD, the rows must have arrived. */
template <int ROWS, bool HELD, int CHUNKS>
DEVICE Operand<ROWS, CHUNKS * 8, HELD> operand(const RowChunk (*rows)[CHUNKS]) {
    Operand<ROWS, CHUNKS * 8, HELD> x = {rows, {}};
    if constexpr (HELD) EACH(i, CHUNKS / 2) x.held[i] = read_fragment<ROWS>(rows, 16 * i);
    return x;
}

/* x y', for x (ROWS, D) and y (COLS, D). */
template <typename Elem, int ROWS, int D, bool HELD, int COLS>
DEVICE Sums<ROWS, COLS> dot_rows(const Operand<ROWS, D, HELD> *x, const Rows<COLS, D> &y) {
    Sums<ROWS, COLS> sums = {};
    EACH(i, D / 16) {
        const Fragment<ROWS> fragment = HELD ? x->held[HELD * i] : read_fragment<ROWS>(x->rows, 16 * i);
        EACH(j, COLS / 16) {
            uint32_t square[4];
            ldmatrix_x4(square, square_at<true>(y, 16 * j, 16 * i));
            add_square<Elem>(&sums, 16 * j, &fragment, square);
        }
    }
    return sums;
}

/* For a wide head: the sum of all its parts' products, which each of the block's warps gets to the same bits. Calls
 * must alternate between the two turns, and one barrier then serves. */
DEVICE Sums<16, 16> sum_over_parts(Sums<16, 16> ours, int turn) {
    __shared__ Packed<float, 4> of_parts[2][WIDE_PARTS][2][WARP];
    EACH(r, 2) {
        const float *x = ours.at[r];
        store((float *)&of_parts[turn][warp_index()][r][lane_index()], Floats<4>{{x[0], x[1], x[2], x[3]}});
    }
    __syncthreads();
    Sums<16, 16> all = {};
    EACH(part, WIDE_PARTS) EACH(r, 2) {
        const Floats<4> cells = load<4>((const float *)&of_parts[turn][part][r][lane_index()]);
        EACH(c, 4) all.at[r][c] += cells.at[c];
    }
    return all;
}

template <int ROWS, int COLS> struct Rounded { Fragment<ROWS> fragments[COLS / 16]; };

/* A number that is too large becomes infinite. No lane needs another's: `mma` lays out both sides alike. */
template <typename Elem, int ROWS, int COLS> DEVICE Rounded<ROWS, COLS> rounded(const Sums<ROWS, COLS> *sums) {
    Rounded<ROWS, COLS> x;
    EACH(i, COLS / 16) EACH(m, ROWS / 16) EACH(word, 4) {
        const float *pair = sums->at[2 * m + word % 2] + 4 * i + word / 2 * 2;
        x.fragments[i].words[m][word] = pack<Elem>(pair[0], pair[1]);
    }
    return x;
}

/* sums += weights y, for weights (ROWS, N) and the WIDTH columns of y (N, D) from `col`, a multiple of 64. */
template <typename Elem, int ROWS, int WIDTH, int N, int CHUNKS>
DEVICE void add_weighted_rows(Sums<ROWS, WIDTH> *sums, Rounded<ROWS, N> weights, const RowChunk (&y)[N][CHUNKS],
                              int col = 0) {
    EACH(i, N / 16) EACH(j, WIDTH / 16) {
        uint32_t square[4];
        ldmatrix_x4_transposed(square, square_at<false>(y, 16 * i, 16 * j) + col / 8);
        add_square<Elem>(sums, 16 * j, &weights.fragments[i], square);
    }
}

/* Stores the first `count` numbers of a quad's row, times `factor`. Neighbouring lanes trade halves first, so that each
 * store fills whole 32-byte sectors. */
template <typename Elem, int CELLS>
DEVICE void store_row(Elem *to, const float (&cells)[CELLS], float factor, int count) {
    const int odd = lane_index() % 2, first = odd * 8 + (lane_index() & 2) * 2;
    uint2 words[CELLS / 4];
    EACH(i, CELLS / 4) {
        const float *x = cells + 4 * i;
        uint32_t left = pack<Elem>(x[0] * factor, x[1] * factor), right = pack<Elem>(x[2] * factor, x[3] * factor);
        uint32_t theirs = shuffle_xor(odd ? left : right, 1);
        words[i] = odd ? uint2{theirs, right} : uint2{left, theirs};
    }
    to += first;
    count -= first;
    EACH(i, CELLS / 4) if (16 * i < count) * aligned<uint2>(to + 16 * i) = words[i];
}
