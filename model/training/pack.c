/* Sequence packing: a step's sequences are shared among micro-batches and ranks, with no padding. */
#include "model/training/trainer.h"

#include "data/dataset/packing.h"

static void batches_start(Batches *batches, int32_t count) {
    while (batches->all.count < (size_t)count) PUSH(&batches->all, (Batch){0});
    for (int32_t i = 0; i < count; i++) batch_clear(&batches->all.at[i]);
    batches->count = count;
    batches->data = NULL;
}

Batch *trainer_only_batch(Trainer *trainer) {
    train_sequences_clear(&trainer->made);
    batches_start(&trainer->batches, 1);
    if (trainer->objective->frozen) batches_start(&trainer->frozen.batches, 1);
    return trainer->batches.all.at;
}

/* A step's sequences. If they are `made`, the list has the source of each. */
typedef struct {
    StepSequences list;
    TrainSequence *made;
} Load;

static int32_t shared_tokens(Load load, int64_t i) { return load.made ? load.made[i].shared : 0; }
static bool follows(Load load, int64_t i) { return load.made && load.made[i].follows; }
static int32_t own_tokens(Load load, int64_t i) {
    if (!load.made) return dataset_length(load.list.data, load.list.sequences[i]);
    return (int32_t)load.made[i].tokens.count - load.made[i].shared;
}

/* The size of the sequence at *next and all that follow it, which it goes past. That is the larger of their shares of a
 * micro-batch's tokens and of its units, counted in tokens. */
static int32_t bundle_size(const Trainer *trainer, Load load, int64_t *next) {
    Mix mix = trainer_mix(trainer, trainer->micro_batch.few_images), own = {0};
    do {
        own.tokens += own_tokens(load, *next);
        if (trainer->most_units && !shared_tokens(load, *next))
            own.units += prefetch_units(&trainer->prefetch, load.list.data, load.list.sequences[*next]);
    } while (++*next < load.list.count && follows(load, *next));
    return (int32_t)MAX(own.tokens, own.units ? ceil_div(own.units * mix.tokens, mix.units) : 0);
}

/* Gives each sequence's micro-batch on this rank, or NONE if another rank has it. Release with free.
 * Ranks take the bins in turn, so they get equal tokens and equally many micro-batches. */
static int32_t *assign_batches(const Trainer *trainer, Load load, int32_t *batch_count) {
    int ranks = ranks_count(trainer->zero.ranks), rank = ranks_rank(trainer->zero.ranks);
    int64_t count = load.list.count, bundles = 0;
    int32_t *batch_of = NEW(int32_t, 3 * count), *bins = batch_of + count, *sizes = bins + count;
    for (int64_t next = 0; next < count;) sizes[bundles++] = bundle_size(trainer, load, &next);
    *batch_count = MAX(pack_sequences(bins, sizes, bundles, trainer->micro_batch.tokens, ranks) / ranks, 1);
    for (int64_t i = 0, bundle = -1; i < count; i++) {
        bundle += !follows(load, i);
        batch_of[i] = bins[bundle] % ranks == rank ? bins[bundle] / ranks : NONE;
    }
    return batch_of;
}

void trainer_prefetch_images(Trainer *trainer, StepSequences step) {
    if (!step.count || !trainer->most_units || !trainer->objective->is_plain) return;
    int32_t *batch_of = assign_batches(trainer, (Load){step}, &(int32_t){0});
    for (int64_t i = 0; i < step.count; i++)
        if (batch_of[i] != NONE) prefetch_start(&trainer->prefetch, step.data, step.sequences[i]);
    free(batch_of);
}

/* `scratch` has room for three lists of the dataset's longest. */
static Chunk chunk_of(Load load, int64_t i, int32_t *scratch) {
    Chunk chunk = {
        .count = own_tokens(load, i), .cached = shared_tokens(load, i), .dropout_key = random_key(load.list.key, i)};
    if (load.made) {
        chunk.tokens = load.made[i].tokens.at + chunk.cached;
        chunk.positions = load.made[i].positions.at + chunk.cached;
        chunk.targets = load.made[i].targets.at + chunk.cached;
        return chunk;
    }
    int32_t *positions = scratch + chunk.count, *targets = positions + chunk.count;
    dataset_read(load.list.data, load.list.sequences[i], scratch, positions, targets);
    chunk.tokens = scratch;
    chunk.positions = positions;
    chunk.targets = targets;
    return chunk;
}

/* For the model that the prefetch serves. A fork has its stem's images, which the tower takes once. */
static void fill_batches(Batches *batches, ImagePrefetch *prefetch, Load load, const int32_t *batch_of, Error *err) {
    const Config *config = prefetch->config;
    StepSequences list = load.list;
    prefetch_release(prefetch);
    for (int64_t i = 0; config->vision && i < list.count; i++)
        if (batch_of[i] != NONE && !shared_tokens(load, i)) prefetch_take(prefetch, list.data, list.sequences[i]);
    int32_t *scratch = NEW(int32_t, 3 * (size_t)dataset_longest(list.data));
    for (int64_t i = 0, taken = 0; i < list.count; i++) {
        if (batch_of[i] == NONE) continue;
        Chunk chunk = chunk_of(load, i, scratch);
        if (config->vision) {
            taken += !chunk.cached;
            SequenceImages *item = prefetch->taken.at[taken - 1];
            if (!pixels_wait(item->pixels, &item->images, err)) break;
            chunk.images = &item->images;
            chunk.pixels = item->pixels;
            chunk.units = chunk.cached ? 0 : item->units;
        }
        batch_add(&batches->all.at[batch_of[i]], config, &chunk);
    }
    free(scratch);
}

static void pack(Trainer *trainer, Batches *batches, Load load, Error *err) {
    int32_t batch_count, *batch_of = assign_batches(trainer, load, &batch_count);
    batches_start(batches, batch_count);
    fill_batches(batches, &trainer->prefetch, load, batch_of, err);
    if (trainer->objective->frozen) {
        batches_start(&trainer->frozen.batches, batch_count);
        fill_batches(&trainer->frozen.batches, &trainer->frozen.prefetch, load, batch_of, err);
    }
    for (int64_t i = 0; load.made && i < load.list.count; i++) load.made[i].batch = batch_of[i];
    free(batch_of);
}

void trainer_pack_ahead(Trainer *trainer, StepSequences step) {
    if (!step.count || trainer->model->config->vision || !trainer->objective->is_plain) return;
    pack(trainer, &trainer->ahead, (Load){step}, &(Error){0});
    trainer->ahead.data = step.data;
    trainer->ahead.key = step.key;
}

static bool pack_now(Trainer *trainer, Load load, Error *err) {
    pack(trainer, &trainer->batches, load, err);
    trainer->met_bad_input = trainer->model->config->vision && !ranks_sync_error(trainer->zero.ranks, err);
    return !failed(err);
}

bool trainer_pack(Trainer *trainer, StepSequences step, Error *err) {
    if (trainer->ahead.data != step.data || trainer->ahead.key != step.key) return pack_now(trainer, (Load){step}, err);
    trainer->ahead.data = NULL;
    SWAP(Batches, trainer->batches, trainer->ahead);
    return true;
}

int32_t trainer_shareable(const Trainer *trainer, const TrainSequence *s, const TrainSequence *stem,
                          const Dataset *data) {
    const Model *frozen = trainer->objective->frozen;
    int32_t count = train_sequence_shareable(s, stem, data, trainer->model->config);
    return frozen && !train_sequence_shareable(s, stem, data, frozen->config) ? 0 : count;
}

/* A group that a micro-batch cannot hold goes on in another, from a new stem. */
static void share_prompts(Trainer *trainer, const Dataset *data) {
    const TrainSequence *stem = NULL;
    int64_t rows = 0;
    for (TrainSequence *s = trainer->made.at; s < trainer->made.at + trainer->made.count; s++) {
        int64_t count = (int64_t)s->tokens.count;
        bool is_kin = stem && stem->group == s->group;
        s->shared = is_kin && trainer->longest_shared ? trainer_shareable(trainer, s, stem, data) : 0;
        bool fits = rows + count - s->shared <= trainer->micro_batch.tokens;
        s->follows = is_kin && (trainer->objective->joins_groups || (s->shared && fits));
        if (!s->follows) rows = s->shared = 0;
        if (!s->shared) stem = s;
        rows += count - s->shared;
    }
}

bool trainer_pack_made(Trainer *trainer, const Dataset *data, Error *err) {
    int64_t count = (int64_t)trainer->made.count, *sources = NEW(int64_t, count);
    for (int64_t i = 0; i < count; i++) {
        TrainSequence *s = &trainer->made.at[i];
        sources[i] = s->source;
        s->scored = 0;
        for (size_t slot = 0; slot < s->targets.count; slot++) s->scored += s->targets.at[slot] != NONE;
    }
    share_prompts(trainer, data);
    pack_now(trainer, (Load){{.data = data, .sequences = sources, .count = count}, trainer->made.at}, err);
    free(sources);
    return !failed(err);
}
