/* What happens to a warp's scores between the two matmuls: spans, ALiBi, the cap, dropout and the softmax.
 *
 * Scores stay unscaled q . k until the exponential, which takes the scale along. Each extra sits behind a branch
 * that the whole warp takes or skips, so a call without it pays for one test a tile and needs no kernel of its own. */
#pragma once

#include "kernels/cuda/attention_mma.cuh"

/* The pairs that a warp is scoring: queries from the first of `queries`, and keys from the slot `key`. */
struct Pairs {
    QueryTile queries;
    int head, key;
};

/* Whether the rows of a warp's scores are its queries, or its keys. */
enum Side { BY_QUERY, BY_KEY };

/* Whose pair each of a lane's cells is. */
template <Side SIDE> struct Cells {
    Pairs pairs;
    int first_query, first_key;
};

/* Only rare branches need this, so nothing of it is to be kept in registers between them. */
template <Side SIDE> DEVICE Cells<SIDE> cells_of(Pairs pairs) {
    const int row = opaque(cell_row(0)), col = opaque(cell_col(0));
    return {pairs, SIDE == BY_QUERY ? row : col, pairs.key + (SIDE == BY_QUERY ? col : row)};
}

template <Side SIDE> DEVICE int query_step(int r, int c) { return SIDE == BY_QUERY ? row_step(r) : col_step(c); }
template <Side SIDE> DEVICE int key_step(int r, int c) { return SIDE == BY_QUERY ? col_step(c) : row_step(r); }

/* The row of q. Cells past the last query borrow its row, and what they work out is never used. */
template <Side SIDE> DEVICE int query_row(Cells<SIDE> cells, int r, int c) {
    return cells.pairs.queries.row + MIN(cells.first_query + query_step<SIDE>(r, c), cells.pairs.queries.rows - 1);
}

DEVICE float exponent_scale(const Job *job) { return job->a.scale * LOG2_E; }

template <Side SIDE, int ROWS, int COLS>
DEVICE void add_alibi(Sums<ROWS, COLS> *scores, const Job *job, Cells<SIDE> cells) {
    const float slope = unscaled_slope(job, cells.pairs.head);
    const float distance = (float)(cells.first_key - cells.pairs.queries.slot - cells.first_query);
    EACH_CELL(r, c, ROWS, COLS) {
        scores->at[r][c] += slope * (distance + (float)(key_step<SIDE>(r, c) - query_step<SIDE>(r, c)));
    }
}

template <Side SIDE, int ROWS, int COLS>
DEVICE void hide_unseen(Sums<ROWS, COLS> *scores, const Job *job, Cells<SIDE> cells) {
    EACH_CELL(r, c, ROWS, COLS) {
        const Span span = job->a.plan.spans[query_row(cells, r, c)];
        if (!sees({span.lo - cells.first_key, span.hi - cells.first_key}, key_step<SIDE>(r, c)))
            scores->at[r][c] = -INFINITY;
    }
}

template <int D, int ROWS, int COLS> DEVICE void cap_scores(Sums<ROWS, COLS> *scores, const Job *job) {
    if (has_cap<D>(job)) EACH_CELL(r, c, ROWS, COLS) scores->at[r][c] = soft_capped(job, scores->at[r][c]);
}

/* Products of queries and keys, with their cap or ALiBi bias, and -inf for a pair outside its span. */
template <Side SIDE, int D, int ROWS, int COLS>
DEVICE Sums<ROWS, COLS> scores_of(const Job *job, Pairs pairs, Sums<ROWS, COLS> scores) {
    cap_scores<D>(&scores, job);
    if (job->a.slopes) add_alibi(&scores, job, cells_of<SIDE>(pairs));
    constexpr int KEYS = SIDE == BY_QUERY ? COLS : ROWS; /* NOLINT(bugprone-branch-clone): alike in a square tile */
    if (!covers(pairs.queries, pairs.key, KEYS)) hide_unseen(&scores, job, cells_of<SIDE>(pairs));
    return scores;
}

template <Side SIDE> DEVICE bool keeps_cell(const Job *job, Cells<SIDE> cells, int r, int c) {
    return keeps(job, query_row(cells, r, c), cells.pairs.head, cells.first_key + key_step<SIDE>(r, c));
}

/* ---- The forward pass ---- */

/* A warp's rows of output so far. Each lane has only its own cells' share of a softmax's sum. */
template <int ROWS, int D> struct OutputRows {
    Sums<ROWS, D> values;
    OnlineSoftmax softmax[ROWS / 8];
};

template <int ROWS, int D, int KEYS>
DEVICE void make_room(OutputRows<ROWS, D> *out, const Sums<ROWS, KEYS> *scores, float scale) {
    EACH(r, ROWS / 8) {
        float top = -INFINITY;
        EACH(c, KEYS / 4) top = fmaxf(top, scores->at[r][c]);
        const float factor = raise_top(&out->softmax[r], warp_max<QUAD>(top) * scale);
        EACH(c, D / 4) out->values.at[r][c] *= factor;
    }
}

/* Adds a score's weight to the denominator, and gives it. */
DEVICE float weigh(OnlineSoftmax *softmax, float score, float scale) {
    const float weight = fast_exp2(score * scale - softmax->top);
    softmax->sum += weight;
    return weight;
}

/* Takes some keys into the softmax, and gives the weights with which their values are to be added. */
template <typename Elem, int ROWS, int D, int KEYS>
DEVICE Rounded<ROWS, KEYS> weigh_keys(OutputRows<ROWS, D> *out, Sums<ROWS, KEYS> scores, float scale) {
    make_room(out, &scores, scale);
    EACH_CELL(r, c, ROWS, KEYS) scores.at[r][c] = weigh(&out->softmax[r], scores.at[r][c], scale);
    return rounded<Elem>(&scores);
}

DEVICE OnlineSoftmax whole_row(OnlineSoftmax share) { return {share.top, warp_sum<QUAD>(share.sum)}; }

/* A dropped key counts in the denominator and nowhere else: it is counted here, and then hidden. */
template <int ROWS, int D, int KEYS>
DEVICE void drop_keys(OutputRows<ROWS, D> *out, Sums<ROWS, KEYS> *scores, const Job *job, Cells<BY_QUERY> cells) {
    make_room(out, scores, exponent_scale(job));
    EACH_CELL(r, c, ROWS, KEYS) {
        const bool kept = keeps_cell(job, cells, r, c);
        weigh(&out->softmax[r], kept ? -INFINITY : scores->at[r][c], exponent_scale(job));
        if (!kept) scores->at[r][c] = -INFINITY;
    }
}

/* To the head's columns from `col` on. */
template <typename Elem, int ROWS, int D>
DEVICE void store_output(const Job *job, const OutputRows<ROWS, D> *out, QueryTile queries, int head, int col) {
    EACH(r, ROWS / 8) {
        const int row = queries.row + cell_row(r);
        const bool real = cell_row(r) < queries.rows;
        const float factor = finish_softmax(job, whole_row(out->softmax[r]), row, head, real && !col && leads_quad());
        store_row(head_at<Elem>(job, job->a.out, row, head) + col, out->values.at[r], factor,
                  real ? job->a.head_size - col : 0);
    }
}
