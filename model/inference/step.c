/* One step of the engine: schedule, gather, forward, sample, hand over. */
#include "base/progress.h"
#include "model/inference/model_runner.h"

#include <math.h>

static Tensor page_at(const Engine *e, int32_t entry) {
    return tensor_rows(e->tape.cache, (int64_t)entry * TILE, (int64_t)e->scheduler.pool.stride * TILE);
}

static void copy_forked_pages(Engine *e) {
    PagePool *pool = &e->scheduler.pool;
    for (size_t i = 0; i < pool->copies.count; i++) {
        Tensor to = page_at(e, pool->copies.at[i].to), from = page_at(e, pool->copies.at[i].from);
        RUN(e->tape.backend, copy_rows, &(CopyRows){.to = to, .from = from, .count = to.rows});
    }
    pool->copies.count = 0;
}

/* Attention multiplies masked keys by 0, so what an earlier sequence left in a page must not be NaN. */
static void zero_dirty_pages(Engine *e) {
    for (Ids *dirty = &e->scheduler.pool.dirty; dirty->count; dirty->count--) {
        Tensor page = page_at(e, dirty->at[dirty->count - 1]);
        RUN(e->tape.backend, zero, page.data, tensor_bytes(page));
    }
}

static bool check_finite(const Engine *e, Sequence *s, float logprob) {
    if (isfinite(logprob)) return true;
    const char *hint = overflow_hint(e->model->options);
    s->met_bad_logits = true;
    sequence_fail(s, formatted("the model's logits are not finite%s", hint));
    return false;
}

static void take_scores(Engine *e, Sequence *s, size_t *next) {
    for (int32_t slot = s->cached; slot < s->cached + s->rows; slot++) {
        if (!scores_after(s, slot)) continue;
        APPEND(&s->scored_top, e->work.scored_top.at + *next * e->work.scored_top_count, s->scored_top_count);
        float logprob = -e->work.losses.at[(*next)++];
        check_finite(e, s, logprob);
        PUSH(&s->scores, is_predicted(e, s->tokens.at[slot + 1]) ? logprob : NAN);
    }
}

/* Verifies the drafts. A later pick counts if the token before it was right: always in a later pass, and after a draft
 * that equals the pick. Each is drawn as it would be with neither, so they change nothing but speed. */
static void take_picks(Engine *e, Sequence *s, size_t at) {
    const StepData *w = &e->work;
    size_t stride = w->passes > 1 ? w->picked_rows.count : 1;
    for (int32_t i = 0; !s->finish && check_finite(e, s, w->picks.at[at].logprob); i++, at += stride) {
        bool goes_on = i + 1 < w->passes || (i < s->drafts && s->tokens.at[s->tokens.count] == w->picks.at[at].token);
        APPEND(&s->top, w->top.at + at * w->top_count, s->top_count);
        sequence_accept(s, w->picks.at[at]);
        e->totals.new_tokens++;
        if (!goes_on) return;
        s->cached++;
    }
}

/* Returns how many of the step's rows were prefill. */
static int64_t hand_over(Engine *e) {
    size_t next_loss = 0, next_pick = 0;
    int64_t prefilled = 0;
    for (size_t place = 0; place < e->scheduler.running; place++) {
        Sequence *s = e->scheduler.queue.at[place];
        if (!s->rows) continue;
        bool picked = picks_now(s);
        if (!sequence_is_decoding(s)) prefilled += s->rows;
        take_scores(e, s, &next_loss);
        s->cached += s->rows;
        if (picked) {
            take_picks(e, s, next_pick);
            next_pick += 1 + s->drafts;
        }
        if (!s->new_limit && !s->finish && s->cached == sequence_inputs(s)) sequence_finish(s, FINISH_LENGTH);
    }
    return prefilled;
}

void engine_step(Engine *e) {
    double started = now();
    int64_t tokens_before = e->totals.new_tokens;

    /* Schedule: a token of each decoding sequence, chunks of prompts, and KV cache pages for them all. A step that only
     * decodes is several passes, between which the host never waits for the device. */
    scheduler_schedule(&e->scheduler);
    e->work.only_decodes = scheduler_only_decodes(&e->scheduler);
    e->work.passes = e->work.only_decodes ? scheduler_add_passes(&e->scheduler, e->settings.burst) : 1;
    copy_forked_pages(e);
    zero_dirty_pages(e);

    /* Gather those tokens into one flat batch, run the forward pass, and sample. */
    if (runner_gather(e, 0)) {
        SamplerBuffers sampler = runner_begin(e);
        for (int32_t pass = 0; pass < e->work.passes; pass++) {
            if (pass) runner_gather(e, pass);
            Tensor logits = runner_forward(e, &sampler); /* (picks, V) */
            runner_sample(e, &sampler, logits, pass);
        }
        runner_end(e, &sampler);
    }

    /* Hand over: each sequence takes its tokens and checks its stopping rules. Finished ones leave the batch. */
    int64_t prefilled = hand_over(e);
    scheduler_update(&e->scheduler);

    if (prefilled) {
        e->totals.prompt_tokens += prefilled;
        e->totals.prefill_seconds += now() - started;
    } else {
        e->totals.decode_tokens += e->totals.new_tokens - tokens_before;
        e->totals.decode_seconds += now() - started;
    }
}
