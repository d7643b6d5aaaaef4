/* What the backward kernels on mma.sync share. attention_backward.cu has the formulas. */
#pragma once

#include "kernels/cuda/attention_scores.cuh"

enum { ROWS = 16 }; /* a warp's queries in a kernel for dq, and its keys in one for dk and dv */

/* ---- Scores ---- */

/* The shuffle tells the compiler that all lanes agree, which spares registers and tests for divergence. */
DEVICE int uniform_warp_index() { return shuffle(warp_index(), 0); }

/* lse and delta come as one number for each of a lane's queries. */
template <Side SIDE> DEVICE int query_of_cell(int r, int c) { return SIDE == BY_QUERY ? r : c; }

template <Side SIDE, int COLS>
DEVICE void scores_to_weights(Sums<ROWS, COLS> *p, const Job *job, const float *lse_base2) {
    EACH_CELL(r, c, ROWS, COLS) {
        p->at[r][c] = fast_exp2(p->at[r][c] * exponent_scale(job) - lse_base2[query_of_cell<SIDE>(r, c)]);
    }
}

/* One bit for each of a lane's cells. */
template <int COLS, Side SIDE> DEVICE uint32_t kept_cells(const Job *job, Cells<SIDE> cells) {
    static_assert(ROWS * COLS / WARP <= 32, "a word holds them");
    uint32_t kept = 0;
    EACH_CELL(r, c, ROWS, COLS) kept |= (uint32_t)keeps_cell(job, cells, r, c) << (r * COLS / 4 + c);
    return kept;
}

template <int COLS> DEVICE void drop_cells(Sums<ROWS, COLS> *x, uint32_t kept, float gain) {
    EACH_CELL(r, c, ROWS, COLS) x->at[r][c] *= kept >> (r * COLS / 4 + c) & 1 ? gain : 0;
}

/* Turns the gradient of the dropped weights into ds, and gives the cells that dropout kept. */
template <Side SIDE, int COLS>
DEVICE uint32_t back_through_softmax(Sums<ROWS, COLS> *ds, const Sums<ROWS, COLS> *p, const Job *job, Pairs pairs,
                                     const float *delta) {
    uint32_t kept = ~0u;
    if (has_dropout(job)) {
        kept = kept_cells<COLS>(job, cells_of<SIDE>(pairs));
        drop_cells(ds, kept, dropout_gain(job));
    }
    EACH_CELL(r, c, ROWS, COLS) ds->at[r][c] = p->at[r][c] * (ds->at[r][c] - delta[query_of_cell<SIDE>(r, c)]);
    return kept;
}

/* The scores come back from the weights, since there are no registers to keep them in. */
template <Side SIDE, int COLS>
DEVICE void back_through_cap(Sums<ROWS, COLS> *ds, const Sums<ROWS, COLS> *p, const Job *job, const float *lse_base2) {
    EACH_CELL(r, c, ROWS, COLS) {
        ds->at[r][c] *= cap_slope(job, fast_log2(p->at[r][c]) + lse_base2[query_of_cell<SIDE>(r, c)]);
    }
}

/* The first `count` rows of `sums`, times `factor`, go to a head's columns from `col`. */
template <typename Elem, int WIDTH>
DEVICE void store_gradient(const Job *job, Tensor to, const Sums<ROWS, WIDTH> *sums, float factor, int row, int count,
                           int head, int col) {
    EACH(r, ROWS / 8) {
        Elem *place = head_at<Elem>(job, to, row + cell_row(r), head) + col;
        store_row(place, sums->at[r], factor, cell_row(r) < count ? job->a.head_size - col : 0);
    }
}

/* ---- For dq ---- */

/* out . dout of a quad's row. No load is behind a branch, so all are under way at once. */
template <typename Elem, int D> DEVICE float row_delta(const Job *job, int row, int head) {
    const Elem *out = head_at<Elem>(job, job->a.out, row, head), *dout = head_at<Elem>(job, job->g.dout, row, head);
    float delta = 0;
    EACH(i, D / 8 / QUAD) {
        const int wanted = (i * QUAD + lane_index() % QUAD) * 8, col = MIN(wanted, job->a.head_size - 8);
        const Floats<8> x = load<8>(out + col), y = load<8>(dout + col);
        float sum = 0;
        EACH(j, 8) sum += x.at[j] * y.at[j];
        delta += col == wanted ? sum : 0;
    }
    return warp_sum<QUAD>(delta);
}

/* A query that is not there gets an infinite one, and so no weights. */
DEVICE float read_lse(const Job *job, int row, int head, bool real) {
    return real ? job->a.lse[statistic_index(job, row, head)] : INFINITY;
}

/* ---- For dk and dv ---- */

/* At most `count` of a tile's keys, from its `first` on. With too few, `rows` is 0 or less. */
DEVICE KeyTile keys_within(KeyTile keys, int first, int count) {
    keys.row += first;
    keys.slot += first;
    keys.rows = MIN(count, keys.rows - first);
    return keys;
}

/* A step of the walk over a key tile's queries: by query tile, then by head of the group, then by rows. */
struct Visit {
    int tile, member, first;
};

/* The first step, from this query tile on, that may see one of the keys. Past the last, its tile is keys.end. */
DEVICE Visit first_visit(const Job *job, KeyTile keys, int tile) {
    while (tile < keys.end && !touches(job->a.plan.query_tiles[tile], keys.slot, keys.rows)) tile++;
    return {tile, 0, 0};
}

DEVICE Visit next_visit(const Job *job, KeyTile keys, Visit visit, int step) {
    if (visit.first + step < job->a.plan.query_tiles[visit.tile].rows)
        return {visit.tile, visit.member, visit.first + step};
    if (visit.member + 1 < job->group) return {visit.tile, visit.member + 1, 0};
    return first_visit(job, keys, visit.tile + 1);
}

DEVICE Pairs pairs_of(const Job *job, Visit visit, int kv_head, int key) {
    return {queries_from(job->a.plan.query_tiles[visit.tile], visit.first), kv_head * job->group + visit.member, key};
}

/* Of a step's queries, lane i holds the i-th's. */
struct Statistics {
    float lse, delta;
};

DEVICE Statistics read_statistics(const Job *job, Pairs pairs) {
    const int row = pairs.queries.row + lane_index();
    const bool real = lane_index() < pairs.queries.rows;
    return {read_lse(job, row, pairs.head, real), real ? job->g.delta[statistic_index(job, row, pairs.head)] : 0};
}

template <int STEP> DEVICE Floats<STEP / 4> by_column(float of_lane) {
    Floats<STEP / 4> x;
    EACH(c, STEP / 4) x.at[c] = shuffle(of_lane, cell_col(c));
    return x;
}
