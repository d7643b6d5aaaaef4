/* The paged KV cache's bookkeeping, with prefix caching. A page (vLLM's block) holds TILE tokens' keys and values for
 * every layer of one kind. A full page is found by a hash of its tokens, their positions and the page before it. So
 * sequences that begin alike share pages, and a free page stays cached until it is evicted, in LRU order. */
#pragma once

#include "base/digest.h"
#include "model/config.h"

/* What else the keys and values from this slot on depend on, such as an image, and so goes into the hash. */
typedef struct {
    int32_t slot;
    Hex digest;
} ExtraKey;

/* Those of one sequence's first pages. Each is a SHA-256, so equal hashes mean equal text. */
typedef struct {
    Array(ExtraKey) extra_keys; /* in the order of their slots, and all there before the first hash is made */
    int32_t stretch;            /* the rope_stretch of its keys */
    Array(Hex) pages;
} PageHashes;

void page_hashes_extend(PageHashes *hashes, const int32_t *tokens, const int32_t *positions, int32_t count);

typedef struct {
    int32_t ref_count;
    int32_t older, newer; /* in the LRU queue of free pages */
    int32_t next_in_bucket;
    LayerKind kind;
    Hex hash; /* empty until it is published */
} Page;

typedef struct {
    int32_t to, from; /* entries of page tables */
} PageCopy;

typedef struct {
    int32_t total, held; /* pages in all, and those that a sequence refers to */
    int32_t stride;      /* a table's entries are page numbers times this: the count of layers in a page */
    Array(Page) pages;   /* those that were ever used; the rest have never been touched */
    int32_t oldest, newest;
    int32_t *buckets;
    bool starts_dirty;      /* the caller's to set: even a page that was never used may hold anything */
    Ids dirty;              /* entries that were given out with stale keys in them, for the caller to zero and clear */
    Array(PageCopy) copies; /* for the caller to make in order, before it zeroes any page, and to clear */
} PagePool;

/* One sequence's pages of one kind (vLLM's block table). Starts zeroed. */
typedef struct {
    Ids pages;
    int32_t dropped;   /* so many at the start are behind the sliding window, and are NONE */
    int32_t published; /* so many at the start have been offered to the prefix cache */
} PageTable;

void page_pool_open(PagePool *pool, int32_t total, int32_t stride);
void page_pool_close(PagePool *pool);
bool page_pool_has(PagePool *pool, LayerKind kind, const Hex *hash);

/* Starts an empty table with `count` pages, of which those from `first` on must be in the prefix cache. */
void pages_share(PagePool *pool, PageTable *table, LayerKind kind, const Hex *hashes, int32_t first, int32_t count);
/* Starts an empty table with another's first `tokens`, from page `first` on. Whole pages are shared, and a part of one
 * is copied (copy-on-write), for which the pool must have a page. */
void pages_fork(PagePool *pool, PageTable *table, const PageTable *source, int32_t first, int32_t tokens);
/* Up to `count` pages. The pool must have them. */
void pages_extend(PagePool *pool, PageTable *table, int32_t count);
/* Offers the first `count` pages to the prefix cache. They must be written before anything reads them. */
void pages_publish(PagePool *pool, PageTable *table, LayerKind kind, const Hex *hashes, int32_t count);
void pages_drop_before(PagePool *pool, PageTable *table, int32_t page);
void pages_release(PagePool *pool, PageTable *table);
