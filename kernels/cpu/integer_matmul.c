/* GEMM and GEMV in integers, which processors multiply two or four times as fast as floats: see integer_operands.h.
 * Layout: a is rounded into the scratch. b is unpacked a panel at a time, a column to a lane, while the next panel is
 *         prefetched. The micro-kernel broadcasts a's words. A lone row takes b straight from memory instead.
 * Bound:  memory up to a handful of rows, then arithmetic.
 * Sums:   a group's is exact, and the groups are added in F32 in their order. So a row gives the same bits in any
 *         batch and on any number of threads. */
#include "kernels/cpu/integer_operands.h"
#include "kernels/cpu/prefetch.h"

enum { ROWS = LANES == 16 ? 6 : 4 };

/* A slab is the part of K for which a is kept rounded, in the second-level cache. With many rows it is shallow. */
enum { SLAB_CHUNKS = 8, SHALLOW_SLAB_CHUNKS = 3, MOST_ROUNDED_ROWS = 600, TRANSPOSED_ROWS = 16 };

typedef struct {
    Panel panel;
    RoundedRow a[MOST_ROUNDED_ROWS];                 /* (chunks, rows) */
    float floats[TRANSPOSED_ROWS * 4 * CHUNK_WORDS]; /* an operand on its way */
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_FLOATS * sizeof(float), "it must fit in the scratch");

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its arguments */
#define EACH_SUM(i, rows, j) UNROLL for (int i = 0; (i) < (rows); (i)++) UNROLL for (int j = 0; (j) < WIDE; (j)++)

/* ---- One chunk of one panel ---- */

typedef struct {
    Tensor out;
    const RoundedRow *a;
    const Panel *panel;
    int groups; /* in the chunk */
    bool add;
    Prefetch *ahead;
} Tile;

INLINE BitVec start_sum(const RoundedRow *a, int64_t group, bool bytes) {
    return (BitVec){0} + (bytes ? a->starts[group] : 0);
}

/* Held, or the compiler would reorder the sums until they no longer fit in the registers. */
INLINE BitVec add_words(BitVec sum, BitVec b, uint32_t a, bool bytes) {
    BitVec all = (BitVec){0} + a;
    return (BitVec)vec_held((Vec)(bytes ? vec_dot_bytes(sum, b, all) : vec_dot_shorts(sum, b, all)));
}

INLINE Vec add_group(Vec total, BitVec sum, Vec b_scale, float a_scale) {
    return vec_fma(vec_of_ints((IntVec)sum), b_scale * a_scale, total);
}

INLINE int64_t columns_left(const Tile *t, int vector) { return MAX(t->out.cols - vector * LANES, 0); }

INLINE Vec start_total(const Tile *t, int64_t row, int vector) {
    return t->add ? vec_load(float_row(t->out, row) + vector * LANES, columns_left(t, vector)) : (Vec){0};
}

INLINE void store_total(const Tile *t, int64_t row, int vector, Vec total) {
    vec_store(float_row(t->out, row) + vector * LANES, total, columns_left(t, vector));
}

INLINE void multiply_group(Vec totals[ROWS][WIDE], const Tile *t, const RoundedRow *a, int rows, int64_t group,
                           int words, bool bytes) {
    BitVec sums[ROWS][WIDE];
    EACH_SUM (i, rows, j) sums[i][j] = start_sum(a + i, group, bytes);
    int64_t first = group * words;
    do {
        UNROLL for (int step = 0; step < 8; step++) {
            BitVec b[WIDE];
            UNROLL for (int j = 0; j < WIDE; j++) b[j] = (BitVec)vec_held((Vec)t->panel->words[first + step][j]);
            EACH_SUM (i, rows, j) sums[i][j] = add_words(sums[i][j], b[j], a[i].words[first + step], bytes);
        }
        first += 8;
    } while (first < (group + 1) * words);
    EACH_SUM (i, rows, j)
        totals[i][j] = add_group(totals[i][j], sums[i][j], t->panel->scales[j][group], a[i].scales[group]);
}

INLINE void micro_kernel(const Tile *t, int64_t row, int rows, int words, bool bytes) {
    Vec totals[ROWS][WIDE];
    EACH_SUM (i, rows, j) {
        totals[i][j] = start_total(t, row + i, j);
        __builtin_prefetch(float_row(t->out, MIN(row + rows + i, t->out.rows - 1)) + j * LANES, 1);
    }
    for (int64_t group = 0; group < t->groups; group++) {
        prefetch_step(t->ahead);
        multiply_group(totals, t, t->a + row, rows, group, words, bytes);
    }
    EACH_SUM (i, rows, j) store_total(t, row + i, j, totals[i][j]);
}

INLINE void multiply_rows(Tile t, int words, bool bytes) {
    int64_t row = 0;
    for (; row + ROWS <= t.out.rows; row += ROWS) micro_kernel(&t, row, ROWS, words, bytes);
    UNROLL for (int rows = ROWS > 4 ? 4 : 2; rows > 0; rows /= 2) {
        if (row + rows > t.out.rows) continue;
        micro_kernel(&t, row, rows, words, bytes);
        row += rows;
    }
}

/* Each has the registers to itself. */
OUT_OF_LINE void multiply_q8(const Tile *t) { multiply_rows(*t, group_words(FORM_Q8), in_bytes(FORM_Q8)); }
OUT_OF_LINE void multiply_nf4(const Tile *t) { multiply_rows(*t, group_words(FORM_NF4), in_bytes(FORM_NF4)); }
OUT_OF_LINE void multiply_shorts(const Tile *t) { multiply_rows(*t, group_words(FORM_SHORTS), false); }

/* The same sums for a lone row, from the stored groups from `first` on. */
INLINE void multiply_stored(const Tile *t, int vector, const Stored *b, int64_t first, Form f) {
    Vec scales[MOST_GROUPS], total = start_total(t, 0, vector);
    unpack_scales(scales, b, first, t->groups, f);
    Prefetch ahead = *t->ahead;
    for (int64_t group = 0; group < t->groups; group++) {
        prefetch_step(&ahead);
        const uint32_t *a = t->a->words + group * group_words(f);
        BitVec sums[2] = {start_sum(t->a, group, in_bytes(f))};
        UNROLL for (int half = 0; half < 2; half++) {
            BitVec words[4], planes[4];
            vec_load_transposed(words, b->rows, (first + group) * STORED_GROUP_BYTES + 16 * half);
            UNROLL for (int i = 0; i < 4; i++) {
                unpack_word(planes, words[i], b, f);
                UNROLL for (int p = 0; p < planes_of(f); p++) {
                    sums[i % 2] = add_words(sums[i % 2], planes[p], a[place_of(p, 4 * half + i)], in_bytes(f));
                }
            }
        }
        total = add_group(total, sums[0] + sums[1], scales[group], t->a->scales[group]);
    }
    *t->ahead = ahead;
    store_total(t, 0, vector, total);
}

/* ---- The loops ---- */

INLINE void round_a(Scratch *s, const Matmul *m, Range slab, Form f) {
    Range all_rows = {0, m->out.rows};
    EACH_STEP (rows, m->transpose_a ? TRANSPOSED_ROWS : 1, all_rows) {
        RoundedRow *to = s->a + rows.begin;
        EACH_STEP (depth, chunk_depth(f), slab) {
            Tensor a = cut(m->a, m->transpose_a, rows, depth);
            if (m->transpose_a) {
                Tensor upright = tensor_at(s->floats, F32, a.cols, a.rows);
                transpose_tile(upright, a, 1, false);
                a = upright;
            }
            for (int64_t row = 0; row < a.rows; row++) round_row(to + row, float_row(a, row), a.cols, m->alpha, f);
            to += all_rows.end;
        }
    }
}

static void round_b(Scratch *s, const Matmul *m, Range depth, Range cols) {
    int group = 0;
    EACH_STEP (part, MOST_GROUP, depth) {
        Tensor b = widen_panel(s->floats, m, part, cols, 1);
        memset(float_row(b, b.rows), 0, (MOST_GROUP - b.rows) * b.stride * sizeof(float));
        for (int j = 0; j * LANES < b.cols; j++) round_columns(&s->panel, j, group, b);
        group++;
    }
}

INLINE void multiply_panel(Scratch *s, const Matmul *m, Range slab, Range cols, Tensor next, bool add, Form f) {
    const int64_t rows = m->out.rows, groups = ceil_div(slab.end - slab.begin, group_of(f));
    const bool lone = f != FORM_SHORTS && rows == 1;
    Prefetch ahead = prefetch_of(next, groups * (lone ? WIDE : ceil_div(rows, ROWS)));
    Stored b = {.cols = m->b.cols, .nf4_bytes = nf4_bytes()};
    Tile t = {
        .out = tensor_cols(m->out, cols.begin, cols.end - cols.begin), .a = s->a, .panel = &s->panel, .ahead = &ahead};
    EACH_STEP (depth, chunk_depth(f), slab) {
        t.groups = (int)ceil_div(depth.end - depth.begin, group_of(f));
        t.add = add || depth.begin > 0;
        if (f == FORM_SHORTS) round_b(s, m, depth, cols);
        for (int j = 0; f != FORM_SHORTS && j * LANES < t.out.cols; j++) {
            point_at_rows(&b, m->b, cols.begin + j * LANES);
            if (lone)
                multiply_stored(&t, j, &b, depth.begin / group_of(f), f);
            else
                unpack_chunk(&s->panel, j, &b, depth.begin / group_of(f), t.groups, f);
        }
        if (!lone) (f == FORM_Q8 ? multiply_q8 : f == FORM_NF4 ? multiply_nf4 : multiply_shorts)(&t);
        t.a += rows;
    }
}

INLINE void multiply_in_form(Scratch *s, const Matmul *whole, Range all_cols, bool add, Form f) {
    Range all_depth = {0, depth_of(whole)};
    int64_t chunks = whole->out.rows > GEMV_ROWS ? SHALLOW_SLAB_CHUNKS : SLAB_CHUNKS;
    EACH_STEP (slab, chunks * chunk_depth(f), all_depth) {
        int64_t most_rows = MOST_ROUNDED_ROWS / ceil_div(slab.end - slab.begin, chunk_depth(f)) / ROWS * ROWS;
        for (int part = 0, parts = (int)ceil_div(whole->out.rows, most_rows); part < parts; part++) {
            Matmul m = rows_of_matmul(*whole, part_of(whole->out.rows, ROWS, part, parts));
            round_a(s, &m, slab, f);
            EACH_STEP (cols, PANEL_COLUMNS, all_cols) {
                Tensor next = bytes_of_b(&m, slab, step_from(cols.end, PANEL_COLUMNS, all_cols));
                multiply_panel(s, &m, slab, cols, next, add, f);
            }
        }
    }
}

void integer_matmul(const Matmul *m, Range cols, bool add, float *scratch) {
    if (!has_integer_weights(m))
        multiply_in_form((Scratch *)scratch, m, cols, add, FORM_SHORTS);
    else if (m->b.type == Q8)
        multiply_in_form((Scratch *)scratch, m, cols, add, FORM_Q8);
    else
        multiply_in_form((Scratch *)scratch, m, cols, add, FORM_NF4);
}
