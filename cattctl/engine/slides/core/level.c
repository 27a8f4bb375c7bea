/* Assembles squares of a level from its stored tiles, through a cache that the reading threads share. */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NO_TILE (-1)

typedef struct {
    uint64_t offset, size;
} Extent;

/* `promised` only steers threads to a slot. What it really holds is checked under its own lock,
   so losing a race costs a second decode and never a wrong pixel. */
typedef struct {
    int64_t promised;
    uint64_t last_used;
    pthread_mutex_t lock;
    int64_t held;
    uint8_t *rgb;
} Slot;

struct Level {
    int fd;
    int64_t width, height, columns;
    Codec codec;
    Extent *extents;
    atomic_uint_fast64_t decodes;
    pthread_mutex_t lock; /* guards `clock`, and each slot's `promised` and `last_used` */
    uint64_t clock;
    int slot_count;
    Slot slots[];
};

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static bool within(int64_t value, int64_t limit) { return 1 <= value && value <= limit; }
static size_t tile_bytes(const Codec *codec) { return (size_t)codec->width * codec->height * 3; }

static void *copy_of(const void *data, size_t size) {
    void *copy = malloc(size + 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

Level *level_open(int fd, const Layout *layout, int cached_tiles, Error *error) {
    const Codec *codec = &layout->codec;
    if (!within(layout->width, INT32_MAX) || !within(layout->height, INT32_MAX) ||
        !within(codec->width, MAX_STORED_SIDE) || !within(codec->height, MAX_STORED_SIDE)) {
        fail(error, BAD_DATA, "the size of a level or of its tiles is out of range");
        return NULL;
    }
    int64_t columns = (layout->width - 1) / codec->width + 1, rows = (layout->height - 1) / codec->height + 1;
    if (layout->extents_size / sizeof(Extent) != (uint64_t)(columns * rows)) {
        fail(error, BAD_DATA, "a level lists %zu tiles but needs %" PRId64, layout->extents_size / sizeof(Extent),
             columns * rows);
        return NULL;
    }
    int slot_count = max(1, min(cached_tiles, MAX_CACHED_TILES));
    Level *self = calloc(1, sizeof *self + slot_count * sizeof(Slot));
    if (!self) {
        fail(error, NO_MEMORY, "no memory for the tile cache");
        return NULL;
    }
    self->width = layout->width;
    self->height = layout->height;
    self->columns = columns;
    self->codec = *codec;
    self->codec.tables = copy_of(codec->tables, codec->tables_size);
    self->extents = copy_of(layout->extents, layout->extents_size);
    self->slot_count = slot_count;
    pthread_mutex_init(&self->lock, NULL);
    for (Slot *slot = self->slots; slot < self->slots + slot_count; slot++) {
        slot->promised = slot->held = NO_TILE;
        pthread_mutex_init(&slot->lock, NULL);
    }
    self->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (self->fd < 0)
        fail(error, BAD_DISK, "%s", strerror(errno));
    else if (!self->codec.tables || !self->extents)
        fail(error, NO_MEMORY, "no memory for the tile index");
    else
        return self;
    level_close(self);
    return NULL;
}

void level_close(Level *self) {
    for (Slot *slot = self->slots; slot < self->slots + self->slot_count; slot++) {
        pthread_mutex_destroy(&slot->lock);
        free(slot->rgb);
    }
    pthread_mutex_destroy(&self->lock);
    if (self->fd >= 0)
        close(self->fd);
    free((void *)self->codec.tables);
    free(self->extents);
    free(self);
}

uint64_t level_decodes(Level *self) { return self->decodes; }

/* pread, not mmap: a file that shrinks while it is open must not kill the process. */
static bool read_extent(int fd, Extent extent, uint8_t *data, Error *error) {
    for (uint64_t done = 0; done < extent.size;) {
        ssize_t got = pread(fd, data + done, extent.size - done, extent.offset + done);
        if (got > 0)
            done += got;
        else if (got == 0)
            return fail(error, BAD_DATA, "a tile lies past the end of the file");
        else if (errno != EINTR)
            return fail(error, BAD_DISK, "%s", strerror(errno));
    }
    return true;
}

static bool load_tile(Level *self, Extent extent, uint8_t *rgb, Error *error) {
    if (extent.size == 0) {
        memset(rgb, BLANK, tile_bytes(&self->codec));
        return true;
    }
    /* Even noise at full quality, with a colour profile attached, is smaller than this. */
    if (extent.size > 4 * tile_bytes(&self->codec) + (16 << 20) || extent.offset > INT64_MAX - extent.size)
        return fail(error, BAD_DATA, "a tile has an impossible offset or size");
    uint8_t *data = malloc(extent.size);
    if (!data)
        return fail(error, NO_MEMORY, "no memory for a compressed tile");
    bool loaded = read_extent(self->fd, extent, data, error) && decode_jpeg(&self->codec, data, extent.size, rgb, error);
    free(data);
    self->decodes++;
    return loaded;
}

/* The slot promised to this tile, or else the least recently used. */
static Slot *choose_slot(Level *self, int64_t tile) {
    pthread_mutex_lock(&self->lock);
    Slot *chosen = self->slots;
    for (Slot *slot = self->slots; slot < self->slots + self->slot_count && chosen->promised != tile; slot++)
        if (slot->promised == tile || slot->last_used < chosen->last_used)
            chosen = slot;
    chosen->promised = tile;
    chosen->last_used = ++self->clock;
    pthread_mutex_unlock(&self->lock);
    return chosen;
}

static bool fill_slot(Level *self, Slot *slot, int64_t tile, Error *error) {
    if (slot->held == tile)
        return true;
    if (!slot->rgb && !(slot->rgb = malloc(tile_bytes(&self->codec))))
        return fail(error, NO_MEMORY, "no memory for a decoded tile");
    slot->held = load_tile(self, self->extents[tile], slot->rgb, error) ? tile : NO_TILE;
    return slot->held == tile;
}

static bool assemble(Level *self, int64_t x, int64_t y, int span, uint8_t *square, Error *error) {
    if (x < 0 || y < 0 || x >= self->width || y >= self->height)
        return fail(error, BAD_DATA, "a square starts outside the level");
    int64_t right = min(x + span, self->width), bottom = min(y + span, self->height);
    int64_t width = self->codec.width, height = self->codec.height;
    if (right - x < span || bottom - y < span)
        memset(square, BLANK, (size_t)span * span * 3);

    for (int64_t top = y - y % height; top < bottom; top += height) {
        for (int64_t left = x - x % width; left < right; left += width) {
            int64_t tile = top / height * self->columns + left / width;
            int64_t from = max(left, x), length = min(left + width, right) - from;
            Slot *slot = choose_slot(self, tile);
            pthread_mutex_lock(&slot->lock);
            bool filled = fill_slot(self, slot, tile, error);
            for (int64_t row = max(top, y); filled && row < min(top + height, bottom); row++)
                memcpy(square + ((row - y) * span + from - x) * 3, slot->rgb + ((row - top) * width + from - left) * 3,
                       length * 3);
            pthread_mutex_unlock(&slot->lock);
            if (!filled)
                return false;
        }
    }
    return true;
}

bool level_read(Level *self, const void *origins, size_t count, int span, int size, uint8_t *batch, Error *error) {
    size_t stride = (size_t)size * size * 3;
    Resampler *resampler = span == size ? NULL : resampler_new(span, size);
    uint8_t *square = span == size ? NULL : malloc((size_t)span * span * 3);
    bool good = span == size || (resampler && square) || fail(error, NO_MEMORY, "no memory to resample a tile");
    for (size_t i = 0; good && i < count; i++) {
        int64_t origin[2];
        memcpy(origin, (const char *)origins + i * sizeof origin, sizeof origin);
        good = assemble(self, origin[0], origin[1], span, resampler ? square : batch + i * stride, error);
        if (good && resampler)
            resample(resampler, square, batch + i * stride);
    }
    if (!good)
        memset(batch, 0, count * stride);
    free(square);
    resampler_free(resampler);
    return good;
}
