#include "model/inference/kv_cache.h"

enum { BUCKETS = 1 << 14 };

void page_pool_open(PagePool *pool, int32_t total, int32_t stride) {
    *pool =
        (PagePool){.total = total, .stride = stride, .oldest = NONE, .newest = NONE, .buckets = NEW(int32_t, BUCKETS)};
    for (int i = 0; i < BUCKETS; i++) pool->buckets[i] = NONE;
}

void page_pool_close(PagePool *pool) {
    free(pool->pages.at);
    free(pool->buckets);
    free(pool->dirty.at);
    free(pool->copies.at);
    *pool = (PagePool){0};
}

/* ---- The prefix cache ---- */

void page_hashes_extend(PageHashes *hashes, const int32_t *tokens, const int32_t *positions, int32_t count) {
    for (size_t page = hashes->pages.count; page < (size_t)count; page++) {
        Digest *digest = digest_sha256();
        if (page) digest_add(digest, &hashes->pages.at[page - 1], sizeof(Hex));
        if (!page) digest_add(digest, &hashes->stretch, sizeof hashes->stretch);
        digest_add(digest, tokens + page * TILE, TILE * sizeof *tokens);
        digest_add(digest, positions + page * TILE, TILE * sizeof *positions);
        for (size_t i = 0; i < hashes->extra_keys.count; i++) {
            const ExtraKey *key = &hashes->extra_keys.at[i];
            if ((size_t)key->slot / TILE != page) continue;
            digest_add(digest, &key->slot, sizeof key->slot);
            digest_add(digest, &key->digest, sizeof key->digest);
        }
        PUSH(&hashes->pages, digest_finish(digest));
    }
}

/* The link that leads to the page of this hash, or the one that ends its bucket. */
static int32_t *find_link(PagePool *pool, LayerKind kind, const Hex *hash) {
    uint64_t start;
    memcpy(&start, hash->text, sizeof start);
    int32_t *link = &pool->buckets[random_key(start, kind) % BUCKETS];
    while (*link != NONE &&
           (pool->pages.at[*link].kind != kind || strcmp(pool->pages.at[*link].hash.text, hash->text) != 0))
        link = &pool->pages.at[*link].next_in_bucket;
    return link;
}

bool page_pool_has(PagePool *pool, LayerKind kind, const Hex *hash) { return *find_link(pool, kind, hash) != NONE; }

/* ---- Reference counts, and the LRU queue of free pages ---- */

static void join_in_queue(PagePool *pool, int32_t older, int32_t newer) {
    if (older == NONE) pool->oldest = newer;
    if (older != NONE) pool->pages.at[older].newer = newer;
    if (newer == NONE) pool->newest = older;
    if (newer != NONE) pool->pages.at[newer].older = older;
}

static void ref_page(PagePool *pool, int32_t number) {
    Page *page = &pool->pages.at[number];
    if (page->ref_count++) return;
    join_in_queue(pool, page->older, page->newer);
    pool->held++;
}

static void unref_page(PagePool *pool, int32_t *entry) {
    int32_t number = *entry / pool->stride;
    Page *page = &pool->pages.at[number];
    *entry = NONE;
    if (--page->ref_count) return;
    join_in_queue(pool, pool->newest, number);
    join_in_queue(pool, number, NONE);
    pool->held--;
}

/* Evicts a free page sooner than touch a new one, so that memory follows what is in use, not the length of the run. */
static int32_t take_page(PagePool *pool) {
    int32_t number = pool->oldest;
    if (number == NONE) {
        PUSH(&pool->pages, (Page){.ref_count = 1});
        pool->held++;
        number = (int32_t)pool->pages.count - 1;
        if (pool->starts_dirty) PUSH(&pool->dirty, number * pool->stride);
        return number;
    }
    Page *page = &pool->pages.at[number];
    if (page->hash.text[0]) *find_link(pool, page->kind, &page->hash) = page->next_in_bucket;
    page->hash.text[0] = '\0';
    ref_page(pool, number);
    PUSH(&pool->dirty, number * pool->stride);
    return number;
}

/* ---- Page tables ---- */

void pages_share(PagePool *pool, PageTable *table, LayerKind kind, const Hex *hashes, int32_t first, int32_t count) {
    for (int32_t page = 0; page < count; page++) {
        int32_t number = page < first ? NONE : *find_link(pool, kind, &hashes[page]);
        if (number != NONE) ref_page(pool, number);
        PUSH(&table->pages, number == NONE ? NONE : number * pool->stride);
    }
    table->dropped = first;
    table->published = count;
}

void pages_fork(PagePool *pool, PageTable *table, const PageTable *source, int32_t first, int32_t tokens) {
    int32_t whole = tokens / TILE;
    for (int32_t page = 0; page < whole; page++) {
        if (page >= first) ref_page(pool, source->pages.at[page] / pool->stride);
        PUSH(&table->pages, page < first ? NONE : source->pages.at[page]);
    }
    table->dropped = first;
    table->published = whole;
    if (tokens % TILE == 0) return;
    size_t dirty = pool->dirty.count;
    pages_extend(pool, table, whole + 1);
    pool->dirty.count = dirty; /* the copy covers all of it */
    PUSH(&pool->copies, (PageCopy){table->pages.at[whole], source->pages.at[whole]});
}

void pages_extend(PagePool *pool, PageTable *table, int32_t count) {
    while (table->pages.count < (size_t)count) PUSH(&table->pages, take_page(pool) * pool->stride);
}

void pages_publish(PagePool *pool, PageTable *table, LayerKind kind, const Hex *hashes, int32_t count) {
    for (; table->published < count; table->published++) {
        int32_t *link = find_link(pool, kind, &hashes[table->published]);
        if (*link != NONE) continue;
        *link = table->pages.at[table->published] / pool->stride;
        Page *page = &pool->pages.at[*link];
        page->kind = kind;
        page->hash = hashes[table->published];
        page->next_in_bucket = NONE;
    }
}

void pages_drop_before(PagePool *pool, PageTable *table, int32_t page) {
    for (; table->dropped < page; table->dropped++) unref_page(pool, &table->pages.at[table->dropped]);
}

/* The last page is freed first, so that the start of a text, which more prompts share, is evicted last. */
void pages_release(PagePool *pool, PageTable *table) {
    while (table->pages.count > (size_t)table->dropped) unref_page(pool, &table->pages.at[--table->pages.count]);
    table->pages.count = 0;
    *table = (PageTable){.pages = table->pages};
}
