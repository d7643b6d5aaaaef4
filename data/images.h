/* The images of one sequence, and where they lie in it. */
#pragma once

#include "data/image/processor.h"

enum { IMAGE_LIMIT = 64, IMAGE_TOKEN_LIMIT = 1 << 20 }; /* in one row */

typedef struct {
    char *path;
    TileGrid grid;
} ImageFile;

/* Starts zeroed, and owns its strings. */
typedef struct {
    Array(ImageFile) list;
    /* The slot at which each tile's tile_tokens tokens start, in the order of the images and their tiles.
     * For PLACE_MARKED: the slot of each image's token. */
    Ids slots;
    int32_t prefix; /* so many tokens at the start all see each other; this may be so with no image too */
    char *row;      /* "file:line", for the error if an image turns out to be broken; NULL with no image */
} Images;

/* Leaves it zeroed. */
void images_free(Images *images);
/* Drops the later images from the list, and leaves the slots alone. */
void images_keep(Images *images, size_t count);
/* Sets `row`, if there is an image. */
void images_name_row(Images *images, const char *rows_path, int64_t line);

/* Where an image is that a row names: from the folder of the rows' file or, for a pipe or a flag such as "--prompt",
 * from the working directory. Release with free. */
char *image_path(const char *rows_path, const char *name);

/* How many slots an image has, and how many tokens each of them. */
static inline int32_t slots_of(const Processor *processor, TileGrid grid) {
    return processor->placement == PLACE_MARKED ? 1 : grid.count;
}
static inline int32_t slot_tokens(const Processor *processor) { return MAX(processor->tile_tokens, 1); }
/* Just past the last token that stands for an image; 0 with none. */
static inline int32_t images_end(const Images *images, const Processor *processor) {
    return images->slots.count ? images->slots.at[images->slots.count - 1] + slot_tokens(processor) : 0;
}
