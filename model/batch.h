/* A packed batch: a flat list of real tokens from any number of sequences. It has no mask, and needs no padding. */
#pragma once

#include "model/arena.h"
#include "model/config.h"
#include "model/pixels.h"

/* Consecutive tokens of one sequence. With no KV cache, a chunk that has `cached` tokens is a fork: they are the first
 * tokens of the batch's latest whole sequence, as are all its images. So a shared prompt is computed once. */
typedef struct {
    const int32_t *tokens, *positions;
    const int32_t *targets; /* optional: the id to score after each token, or NONE */
    int32_t count;
    uint64_t dropout_key;
    int32_t rope_length; /* with a cache: RoPE takes the sequence to be at least so long. Else it ends with the chunk */
    int32_t cached;      /* how many earlier tokens the KV cache holds */
    const int32_t *pages[LAYER_KINDS]; /* where it keeps the sequence, these tokens included; NULL with no cache */
    const Images *images;              /* optional: the whole sequence's */
    Pixels *const *pixels;             /* one an image, ready */
    int32_t first_unit, units;         /* the tiles or canvases that go through the tower with these tokens */
} Chunk;

/* What differs between kinds of layer. */
typedef struct {
    Array(Span) spans;
    Array(Segment) segments;
    Ids pages, cache_rows; /* with a cache: the page lists, and the row that each token's key and value go to */
} KindLists;

/* Lists with an entry a row, for models with images. NONE leaves a row out. */
typedef enum {
    LIST_SEES_IMAGES, /* of the text: the rows at or after an image */
    LIST_PLACES,      /* of the tower: for each row of the projector, its row in the text, or in the cache */
    LIST_KEY_ORDER,   /* the rest are a canvas tower's. The row that is each key of its sequence */
    LIST_CLASS,       /* the rows of its tables */
    LIST_TILE_POSITIONS,
    LIST_TILES_BEFORE,
    LIST_TILES_AFTER,
    LIST_NOT_FILLER,
    LIST_COUNT
} ListId;

/* Rows of patches, in the compute type. */
typedef struct {
    const void *data;
    int64_t rows;
} PatchRun;

/* On the host. Starts zeroed. */
typedef struct Batch {
    Ids tokens, positions;
    Ids stretches;      /* if RoPE follows a sequence's length: each row's rope_stretch */
    Ids embedding_rows; /* the tokens again, with NONE for the one whose embedding does not learn */
    Array(uint32_t) dropout_keys;
    Ids scored_rows, targets; /* the rows that have a target, and those targets */
    Ids key_rows;             /* with no cache: the row of each key of each sequence */
    int32_t stem_row;         /* where the latest whole sequence starts */
    KindLists of_kind[LAYER_KINDS];
    bool paged;
    bool padded;   /* by batch_pad */
    int64_t pairs; /* of a query and a key that it sees, in one head of every layer */
    Ids lists[LIST_COUNT];
    struct Batch *tower; /* its images, as a batch whose rows are patches */
    Array(PatchRun) patches;
} Batch;

void batch_add(Batch *batch, const Config *config, const Chunk *chunk);
/* Its last step, for a model with images. */
void batch_add_images(Batch *batch, const Config *config, const Chunk *chunk);
/* A row that sees no key and leaves nothing in the cache, to round a batch up to a size that has run before. */
void batch_add_filler(Batch *batch, const Config *config);
/* Of attention's tiles, for a batch with no images or cache. */
int64_t batch_tile_count(const Batch *batch, const Config *config);
/* Copies such a batch, and brings it to `rows` with so many filler sequences, of at most a tile each. Every row is then
 * scored, with a target of NONE if it had none, which only a GPU's training takes. So the counts of rows and tiles are
 * all that its shape on the device depends on. */
void batch_pad(Batch *to, const Batch *from, const Config *config, int64_t rows, int64_t fillers);
static inline bool batch_has_images(const Batch *batch) { return batch->tower && batch->tower->patches.count; }
void batch_clear(Batch *batch);
void batch_free(Batch *batch);

/* The largest batch that a pass must hold. Memory is taken for this whatever the batch, so every pass uses its arena
 * in the same way, and one dry run measures them all. */
typedef struct {
    int64_t rows, segments;
    int64_t keys;      /* of all its sequences, if some may be forks; else 0 */
    int64_t pages;     /* 0 with no cache */
    int64_t head_rows; /* how many rows' logits exist at once */
    int64_t units;     /* tiles or canvases */
} Capacity;

/* The same on the device. */
typedef struct {
    const int32_t *tokens, *positions, *embedding_rows, *scored_rows, *targets;
    const uint32_t *dropout_keys;
    const int32_t *cache_rows[LAYER_KINDS];
    const int32_t *key_rows; /* if there may be forks */
    int64_t rows, scored_count, key_count;
    TilePlan plans[LAYER_KINDS];
    const int32_t *lists[LIST_COUNT];
    const Batch *batch;
    void *memory;
} Inputs;

/* Plans the attention and uploads everything, in one copy a kind. Give `memory` back to the arena when the pass is
 * over. */
Inputs batch_upload(const Batch *batch, const Config *config, const Capacity *capacity, AttentionRequest request,
                    Backend *backend, Arena *arena);
