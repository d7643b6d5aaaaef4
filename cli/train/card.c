#include "cli/train/card.h"

#include "base/digest.h"
#include "cli/train/chart.h"

#include <inttypes.h>
#include <unistd.h>

/* A card ends with a hash of the rest, by which we know that it is as we left it. */
#define SEAL_START "<!-- causal.c "

static char *seal_of(const char *text, size_t size) {
    return formatted(SEAL_START "%.16s -->\n", sha256_of(text, size).text);
}

static bool may_replace(const char *folder) {
    SCOPED char *path = path_join(folder, CARD_NAME), *any_seal = seal_of("", 0);
    Mapping file;
    if (!file_map(&file, path, &(Error){0})) return access(path, F_OK) != 0;
    size_t body = file.size - MIN(file.size, strlen(any_seal));
    SCOPED char *seal = seal_of(file.data, body);
    bool is_sealed = bytes_have(file, body, seal, strlen(seal));
    file_unmap(&file);
    return is_sealed;
}

/* The hub takes a base model only by its name there, with no revision. */
static void add_heading(Text *card, const ResolvedSettings *settings) {
    const Setup *setup = settings->setup;
    ObjectiveKind objective = settings->objective.kind;
    bool is_adapter = setup->lora.rank && !settings->args->merge;
    bool names_base = !setup->args->from_scratch && is_public_name(setup->base_name);
    SCOPED char *base = formatted("%.*s", (int)strcspn(setup->base_name, "@"), setup->base_name);
    text_printf(card, "---\nlibrary_name: %s\npipeline_tag: %s\n", is_adapter ? "peft" : "transformers",
                setup->config.vision ? "image-text-to-text" : "text-generation");
    if (names_base) text_printf(card, "base_model: \"%s\"\n", base);
    text_printf(card, "tags:\n- causal.c\n%s---\n\n", setup->lora.rank ? "- lora\n" : "");
    const char *kind = is_adapter                  ? "A LoRA adapter for"
                       : setup->args->from_scratch ? "Trained from scratch:"
                                                   : "A fine-tune of";
    if (names_base) text_printf(card, "# %s %s\n\n", kind, base);
    if (!names_base) text_printf(card, "# %s a model of type %s\n\n", kind, setup->config.family->model_type);
    text_printf(card, "Made with causal.c " VERSION "%s%s%s.\n", objective > OBJECTIVE_SFT ? " by " : "",
                objective > OBJECTIVE_SFT ? objective_title(objective) : "",
                setup->lora.rank && !is_adapter ? ", as a LoRA adapter that was then merged in" : "");
}

/* The curve beside the validation loss. */
static CurveKind score_of(const History *history) {
    return history->curves[CURVE_VAL_REWARD].count            ? CURVE_VAL_REWARD
           : history->curves[CURVE_VAL_REWARD_ACCURACY].count ? CURVE_VAL_REWARD_ACCURACY
                                                              : CURVE_VAL_ACCURACY;
}

static void add_scores(Text *card, const History *history, int64_t step, bool has_perplexity) {
    text_printf(card, "\n## Scores\n\nThese are the weights of step %" PRId64 ".", step);
    double loss = history_at(history, CURVE_LOSS, step);
    if (!isnan(loss)) text_printf(card, " That step's training loss was %.4f.", loss);
    Curve validations = history->curves[CURVE_VAL_LOSS];
    CurveKind kind = score_of(history);
    if (validations.count)
        text_printf(card, "\n\n| step | validation loss |%s %s |\n|---|---|---|%s",
                    has_perplexity ? " perplexity |" : "",
                    kind == CURVE_VAL_REWARD     ? "reward"
                    : kind == CURVE_VAL_ACCURACY ? "token accuracy"
                                                 : "reward accuracy",
                    has_perplexity ? "---|" : "");
    for (size_t i = 0; i < validations.count; i++) {
        Point at = validations.at[i];
        if (at.step && at.step != (float)step && i + 1 < validations.count) continue;
        double score = history_at(history, kind, (int64_t)at.step);
        text_printf(card, "\n| %.0f | %.4f |", at.step, at.value);
        if (has_perplexity) text_printf(card, " %.4g |", exp((double)at.value));
        if (kind == CURVE_VAL_REWARD) text_printf(card, " %.4g |", score);
        if (kind != CURVE_VAL_REWARD && !isnan(score)) text_printf(card, " %.1f%% |", 100 * score);
    }
    text_printf(card, "\n\n![The loss, the learning rate and the gradient norm](" CHART_NAME ")\n");
}

bool card_stage(const Record *record, const History *history, int64_t step, Staging *staging, Error *err) {
    if (!may_replace(staging->folder)) return true;
    Text card = {0};
    add_heading(&card, record->settings);
    if (step) {
        SCOPED char *settings = record_describe(record, "\n- ");
        add_scores(&card, history, step, record->settings->objective.kind <= OBJECTIVE_SFT);
        text_printf(&card, "\n## Settings\n\n- %s\n\nIt trained in %s. `" RECORD_NAME "` has the other settings.\n",
                    settings, record->dtype);
    }
    text_printf(&card, "\n");
    SCOPED char *seal = seal_of(card.at, card.count);
    text_printf(&card, "%s", seal);
    staging_write(staging, CARD_NAME, card.at, card.count, err);
    free(card.at);
    return !failed(err);
}
