#include "cli/train/history.h"

#include "base/progress.h"

#include <math.h>

/* A change in the loss that is worth a note: 2% in perplexity. */
static const double NOTABLE = 0.02;
static const double LAST_STRETCH = 0.15;

void history_add(History *history, const char *metric, Point point) {
    static const char *const names[CURVE_COUNT] = {"loss",      "val_loss", "val_accuracy", "lr",
                                                   "grad_norm", "reward",   "val_reward",   "val_reward_accuracy"};
    for (CurveKind kind = 0; kind < CURVE_COUNT; kind++)
        if (!strcmp(metric, names[kind]) && isfinite(point.value)) PUSH(&history->curves[kind], point);
}

double history_at(const History *history, CurveKind kind, int64_t step) {
    const Curve *curve = &history->curves[kind];
    for (size_t i = curve->count; i--;)
        if (curve->at[i].step == (float)step) return curve->at[i].value;
    return NAN;
}

/* Any curve flattens as its rate decays, so the run's last stretch is a share of the summed rate, not of the steps. */
static float start_of_last_stretch(Curve rates) {
    double all = 0, late = 0;
    for (size_t i = 0; i < rates.count; i++) all += rates.at[i].value;
    for (size_t i = rates.count; i--;) {
        late += rates.at[i].value;
        if (late >= LAST_STRETCH * all) return rates.at[i].step - 1;
    }
    return 0;
}

static bool had_no_signal(const History *history) {
    Curve norms = history->curves[CURVE_GRAD_NORM];
    for (size_t i = 0; i < norms.count; i++)
        if (norms.at[i].value) return false;
    return history->curves[CURVE_REWARD].count > 0;
}

void history_note_trend(const History *history, bool keeps_best) {
    if (had_no_signal(history))
        note("the rewards never differed within a group, so nothing was learned: look at the answers in samples.jsonl");
    Curve losses = history->curves[CURVE_VAL_LOSS];
    if (!losses.count || history->curves[CURVE_VAL_REWARD].count) return; /* a reward has no scale that we know */
    float stretch = start_of_last_stretch(history->curves[CURVE_RATE]);
    Point last = losses.at[losses.count - 1], best = last, earlier = losses.at[0];
    for (size_t i = 0; i < losses.count; i++) {
        if (losses.at[i].value < best.value) best = losses.at[i];
        if (losses.at[i].step <= stretch) earlier = losses.at[i];
    }
    if (last.value > best.value + NOTABLE && !best.step)
        note("the validation loss has turned up, from %.4f before training to %.4f: try a lower --lr, and check that "
             "the validation data is like the rest",
             best.value, last.value);
    else if (last.value > best.value + NOTABLE)
        note("the validation loss has turned up, from %.4f at step %.0f to %.4f, so the model overfits%s", best.value,
             best.step, last.value, keeps_best ? "" : ": try fewer --epochs, or --keep-best");
    else if (earlier.value > last.value + NOTABLE)
        note(
            "the validation loss is still falling, from %.4f at step %.0f to %.4f: try more --epochs, or a higher --lr",
            earlier.value, earlier.step, last.value);
}

void history_free(History *history) {
    for (CurveKind kind = 0; kind < CURVE_COUNT; kind++) free(history->curves[kind].at);
}
