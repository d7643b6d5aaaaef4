/* GEMM with both operands rounded to BF16, for processors that multiply those twice as fast as floats.
 * Layout: both are packed into strips, with a row of a or a column of b to a lane, and two neighbours along K to a
 *         word. A block of a stays in the scratch. b is packed a panel at a time, while the next panel is prefetched.
 * Bound:  arithmetic.
 * Sums:   F32, in K's order. So a row gives the same bits in any batch and on any number of threads. */
#include "kernels/cpu/integers.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/weights.h"

#ifdef HAS_BF16_DOT

enum { ROWS = 8, WIDE = 2, PANEL_COLUMNS = WIDE * LANES, STEP = 2 * LANES };

enum { MOST_DEPTH = 1024, MOST_ROWS = 896 };

typedef struct {
    BitVec panel[WIDE * (MOST_DEPTH / 2 + 1)];
    BitVec a[MOST_ROWS / LANES * (MOST_DEPTH / 2 + 1)];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_FLOATS * sizeof(float), "it must fit in the scratch");

/* ---- Packing ---- */

/* With one to spare, so that the strips do not fall in the same sets of the cache. */
INLINE int64_t strip_words(Range depth) { return round_up(depth.end - depth.begin, STEP) / 2 + 1; }

typedef struct {
    BitVec *strips;
    Tensor from;
    bool rows_are_lanes; /* or else its columns are */
    Range lanes, depth;
    float alpha; /* only for F32 */
} Packing;

/* Zeros if none is `left`. */
INLINE Vec read_numbers(const Packing *p, DType type, const char *row, int64_t column, int64_t left) {
    if (left <= 0) return (Vec){0};
    Vec x = vec_weights(row, type, vec_weights_scale(row, type, p->from.cols, column), column, left);
    return type == F32 ? p->alpha * x : x;
}

INLINE void pack_block(const Packing *p, DType type, BitVec *to, const char *const rows[LANES], int64_t k,
                       int64_t left) {
    Vec block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        if (type == BF16 && left == STEP)
            block[i] = vec_load(rows[i] + k * sizeof(uint16_t), LANES);
        else
            block[i] = (Vec)vec_join_bf16(read_numbers(p, type, rows[i], k, left),
                                          read_numbers(p, type, rows[i], k + LANES, left - LANES));
    }
    vec_transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) to[i] = (BitVec)block[i];
}

/* Past the last row that one is repeated. */
INLINE void pack_rows(const Packing *p, DType type) {
    BitVec *strip = p->strips;
    for (int64_t first = p->lanes.begin; first < p->lanes.end; first += LANES, strip += strip_words(p->depth)) {
        const char *rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = tensor_row(p->from, MIN(first + i, p->lanes.end - 1));
        BitVec *to = strip;
        int64_t k = p->depth.begin;
        for (; k + STEP <= p->depth.end; k += STEP, to += LANES) pack_block(p, type, to, rows, k, STEP);
        if (k < p->depth.end) pack_block(p, type, to, rows, k, p->depth.end - k);
    }
}

INLINE void pack_columns(const Packing *p, DType type) {
    const int64_t words = strip_words(p->depth);
    for (int64_t word = 0, k = p->depth.begin; word < words - 1; word++, k += 2) {
        const char *even = tensor_row(p->from, MIN(k, p->depth.end - 1));
        const char *odd = tensor_row(p->from, MIN(k + 1, p->depth.end - 1));
        BitVec *to = p->strips + word;
        for (int64_t n = p->lanes.begin; n < p->lanes.end; n += LANES, to += words)
            *to = vec_pair_bf16(read_numbers(p, type, even, n, k < p->depth.end ? p->lanes.end - n : 0),
                                read_numbers(p, type, odd, n, k + 1 < p->depth.end ? p->lanes.end - n : 0));
    }
}

INLINE void pack_type(Packing p, DType type) {
    p.from.type = type;
    if (p.rows_are_lanes)
        pack_rows(&p, type);
    else
        pack_columns(&p, type);
}

static void pack(const Packing *p) {
    switch (p->from.type) {
    case F32: pack_type(*p, F32); break;
    case BF16: pack_type(*p, BF16); break;
    case Q8: pack_type(*p, Q8); break;
    case MXFP4: pack_type(*p, MXFP4); break;
    case NF4: pack_type(*p, NF4); break;
    default: DIE("the CPU does not round weights in %s to bf16", dtype_name(p->from.type));
    }
}

/* ---- One panel ---- */

typedef struct {
    Tensor out;
    const BitVec *a, *b;
    int64_t words; /* from one strip to the next */
    bool add;
    Prefetch *ahead;
} Tile;

#define EACH_SUM(i, rows, j) UNROLL for (int i = 0; (i) < (rows); (i)++) UNROLL for (int j = 0; (j) < WIDE; (j)++)

/* It computes `rows` rows, and stores those that out has. */
INLINE void micro_kernel(const Tile *t, int64_t row, int rows) {
    const int64_t last = t->out.rows - 1, left[WIDE] = {t->out.cols, MAX(t->out.cols - LANES, 0)};
    Vec sums[ROWS][WIDE];
    EACH_SUM (i, rows, j) {
        sums[i][j] = t->add ? vec_load(float_row(t->out, MIN(row + i, last)) + j * LANES, left[j]) : (Vec){0};
        __builtin_prefetch(float_row(t->out, MIN(row + rows + i, last)) + j * LANES, 1);
    }
    const BitVec *a = t->a + row / LANES * t->words, *b = t->b;
    Prefetch ahead = *t->ahead;
    for (const BitVec *end = b + t->words - 1; b < end; a += LANES, b += LANES) {
        prefetch_step(&ahead);
        const uint32_t *words = (const uint32_t *)a + row % LANES;
        UNROLL for (int word = 0; word < LANES; word++) {
            BitVec across[WIDE];
            UNROLL for (int j = 0; j < WIDE; j++) across[j] = (BitVec)vec_held((Vec)b[j * t->words + word]);
            EACH_SUM (i, rows, j)
                sums[i][j] = vec_dot_bf16(sums[i][j], across[j], (BitVec){0} + words[word * LANES + i]);
        }
    }
    *t->ahead = ahead;
    EACH_SUM (i, rows, j)
        if (row + i <= last) vec_store(float_row(t->out, row + i) + j * LANES, sums[i][j], left[j]);
}

static void multiply_rows(Tile t) {
    int64_t row = 0;
    for (; row + ROWS / 2 < t.out.rows; row += ROWS) micro_kernel(&t, row, ROWS);
    if (row < t.out.rows) micro_kernel(&t, row, ROWS / 2);
}

/* ---- The loops ---- */

static void multiply_slab(Scratch *s, const Matmul *m, Range depth, Range all_cols, bool add) {
    Range rows = {0, m->out.rows};
    int64_t steps = ceil_div(depth.end - depth.begin, STEP) * ceil_div(rows.end, ROWS);
    pack(&(Packing){s->a, m->a, .rows_are_lanes = !m->transpose_a, .lanes = rows, .depth = depth, .alpha = m->alpha});
    EACH_STEP (cols, PANEL_COLUMNS, all_cols) {
        pack(&(Packing){s->panel, m->b, .rows_are_lanes = m->transpose_b, .lanes = cols, .depth = depth, .alpha = 1});
        Prefetch ahead = prefetch_of(bytes_of_b(m, depth, step_from(cols.end, PANEL_COLUMNS, all_cols)), steps);
        Tensor out = cut(m->out, false, rows, cols);
        multiply_rows((Tile){out, s->a, s->panel, .words = strip_words(depth), .add = add, .ahead = &ahead});
    }
}

void bf16_matmul(const Matmul *whole, Range cols, bool add, float *scratch) {
    for (int part = 0, parts = (int)ceil_div(whole->out.rows, MOST_ROWS); part < parts; part++) {
        Matmul m = rows_of_matmul(*whole, part_of(whole->out.rows, LANES, part, parts));
        for (int slab = 0, slabs = (int)ceil_div(depth_of(&m), MOST_DEPTH); slab < slabs; slab++)
            multiply_slab((Scratch *)scratch, &m, part_of(depth_of(&m), STEP, slab, slabs), cols, add || slab > 0);
    }
}

#endif
