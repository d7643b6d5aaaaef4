/* What the kernels of a FusedLinear share: which rows of weights make a tile, and the epilogue. A matmul of a few rows
 * is as fast as its weights can be streamed from memory, so each block asks for them before anything else. */
#pragma once

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/gemv_tile.cuh"

enum {
    WARPS = BLOCK / WARP,
    BLOCKS_AT_ONCE = 2, /* on a multiprocessor, so that one's weights are on their way while the other multiplies */
    STRIP = 64,         /* neighbouring columns of which each lane of a quad takes two chunks */
};

/* A thread finishes two outputs, the partners that RoPE or a gated activation combines. Else they are neighbours. */
struct Partners {
    int rows, apart; /* each of the first `rows` rows of weights has its partner `apart` rows away */
};

struct Streamed {
    FusedLinear op;
    Tensor addend;
    float alpha, beta;
    Partners partners;
    int tile_pairs; /* in a block's tile */
};

/* For up to FEW_ROWS rows at a time. The first says whether the kernel can take the op's norm along. */
bool gemv_normalises(const Cuda *cuda, const FusedLinear *op);
void stream_gemv(Cuda *cuda, Streamed s, bool chained);

/* For up to MAX_FUSED_ROWS rows at once. It leaves the first half of the workspace alone. */
bool wide_normalises(const Cuda *cuda, const FusedLinear *op);
void stream_wide(Cuda *cuda, Streamed s);

/* ---- Places ---- */

struct Pair {
    int first, second; /* rows of weights, either of which may be past the last */
    int angle;         /* its column of cos_sin */
};

DEVICE Pair pair_at(const Streamed *s, int tile, int index) {
    const unsigned pair = tile * s->tile_pairs + index, angle = pair % s->partners.apart;
    const int first = 2 * pair < (unsigned)s->partners.rows ? 2 * pair - angle : 2 * pair;
    return {first, first + (first < s->partners.rows ? s->partners.apart : 1), (int)angle};
}

/* Partners follow one another in a tile. Its places past `tile_pairs` get a row past the last. */
DEVICE int weight_row(const Streamed *s, int tile, int place) {
    const Pair pair = pair_at(s, tile, place / 2);
    if (place / 2 >= s->tile_pairs) return s->op.weight.rows;
    return place % 2 ? pair.second : pair.first;
}

/* A quad's load is 64 bytes without a gap. A lane's chunks lie at chunk_offset from its first, in strips that are
 * APART columns from one another. */
template <int SPAN> DEVICE int column_in_strip() { return lane_index() % 4 * SPAN; }
template <int SPAN, int APART> DEVICE int chunk_offset(int chunk) {
    return chunk / 2 * APART + chunk % 2 * (SPAN == SPAN_Q8 ? CHUNK : STRIP / 2);
}

/* For a norm's statistics. */
template <int W> DEVICE float add_squares(float total, Floats<W> x) {
    EACH(i, W) total = fmaf(x.at[i], x.at[i], total);
    return total;
}

/* ---- The epilogue ---- */

/* A kernel that is compiled for one of the first three has no code for the others. ROTATES includes the cache. */
enum Ending { ADDS, ROTATES, ACTIVATES, ANY_ENDING };

template <Ending E> DEVICE bool may(Ending part) { return E == part || E == ANY_ENDING; }

/* Without a second, the first stands in for it. */
template <typename Elem> DEVICE Floats<2> load_pair(Tensor t, int row, Pair pair) {
    const Place first = {row, pair.first}, second = {row, pair.second < t.cols ? pair.second : pair.first};
    if (!t.data) return {};
    if (t.type == F32) return {{*element<float>(t, first), *element<float>(t, second)}};
    return {{to_float(*element<Elem>(t, first)), to_float(*element<Elem>(t, second))}};
}

/* What a pair needs in one row, besides its sums and its bias. */
struct Extras {
    Floats<2> addend = {};
    float cosine = 1, sine = 0;
    int cache_row = NONE;
};

/* All but the addend, which alone must wait for the chain. */
template <Ending E> DEVICE Extras read_early_extras(const Streamed *s, int row, Pair pair) {
    const FusedLinear *op = &s->op;
    Extras extras;
    if (may<E>(ROTATES) && op->cache.data) extras.cache_row = op->cache_rows[row];
    if (may<E>(ROTATES) && op->cos_sin.data && pair.first < s->partners.rows) {
        const float *cos_sin = element<float>(op->cos_sin, {row, pair.angle});
        extras.cosine = cos_sin[0];
        extras.sine = cos_sin[s->partners.apart];
    }
    return extras;
}

/* LoRA's second matmul, for one output. A row of B is short, so it costs far less here than in a launch. */
template <typename Elem> DEVICE float low_rank_share(const LowRank *l, int row, int output) {
    int h_col = NONE, b_row = 0;
    EACH(i, MAX_LOW_RANK_PIECES) {
        const int within = output - l->pieces[i].output;
        if (within < 0 || within >= l->pieces[i].outputs) continue;
        h_col = l->pieces[i].h_col;
        b_row = l->pieces[i].b_row + within;
    }
    if (h_col == NONE) return 0;
    const Elem *h = element<Elem>(l->h, {row, h_col}), *b = element<Elem>(l->b, {b_row, 0});
    float sum = 0;
#pragma unroll 1
    for (int r = 0; r < (int)l->b.cols; r++) sum = fmaf(to_float(h[r]), to_float(b[r]), sum);
    return l->scale * sum;
}

template <typename Elem> DEVICE Extras read_extras(const Streamed *s, int row, Pair pair) {
    Extras extras = read_early_extras<ANY_ENDING>(s, row, pair);
    extras.addend = load_pair<Elem>(s->addend, row, pair);
    return extras;
}

template <typename Elem, Ending E> DEVICE void store_output(const FusedLinear *op, Place at, int cache_row, float y) {
    const int cached = (int)at.col - (int)(op->out.cols - op->cache.cols);
    if ((int)at.col >= (int)op->out.cols) return;
    if (may<E>(ROTATES) && cached >= 0) {
        if (cache_row != NONE) *element<Elem>(op->cache, {cache_row, cached}) = from_float<Elem>(y);
    } else if (E == ADDS || (E == ANY_ENDING && op->out.type == F32)) {
        *element<float>(op->out, at) = y;
    } else {
        *element<Elem>(op->out, at) = from_float<Elem>(y);
    }
}

/* A gate's partner lies past the last column of `out`, and so is not stored. The fused multiply-adds are spelled out,
 * so that every kernel rounds alike. */
template <typename Elem, Ending E>
DEVICE void finish_pair(const Streamed *s, int row, Pair pair, Floats<2> sums, Floats<2> bias, Extras extras) {
    const FusedLinear *op = &s->op;
    Floats<2> y;
    EACH(i, 2) y.at[i] = fmaf(s->alpha, sums.at[i], fmaf(s->beta, extras.addend.at[i], bias.at[i]));
    if (E == ANY_ENDING && op->low_rank.h.data) {
        y.at[0] += low_rank_share<Elem>(&op->low_rank, row, pair.first);
        y.at[1] += low_rank_share<Elem>(&op->low_rank, row, pair.second);
    }
    const float a = y.at[0], b = y.at[1];
    const bool has_partner = pair.first < s->partners.rows;
    if (may<E>(ACTIVATES) && op->activates) {
        y = activate(op->activation, y).value;
        if (has_partner) y.at[0] *= b;
    } else if (may<E>(ROTATES) && has_partner) {
        y = {{fmaf(a, extras.cosine, -b * extras.sine), fmaf(b, extras.cosine, a * extras.sine)}};
    }
    store_output<Elem, E>(op, {row, pair.first}, extras.cache_row, y.at[0]);
    store_output<Elem, E>(op, {row, pair.second}, extras.cache_row, y.at[1]);
}
