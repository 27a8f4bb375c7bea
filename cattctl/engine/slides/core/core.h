/* The C core: compressed JPEG tiles in, model-ready RGB out. Only module.c knows of Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum {
    MAX_SPAN = 4096,        /* 255 * MAX_SPAN^2 fits the resampler's 32-bit sums */
    MAX_STORED_SIDE = 2048, /* pixels along a tile in the file */
    MAX_STRIP_WIDTH = 65500,
    MAX_STRIP_HEIGHT = 32,
    MARKER_SIZE = 2,
    STRIP_PADDING = 5120,   /* libjpeg takes its fast path only while this many more bytes could be read */
    BLANK = 255,            /* what lies outside the image, and where the scanner stored no tile */
};

typedef enum { BAD_DATA, BAD_DISK, NO_MEMORY } Fault;

/* Functions that can fail return false or NULL, and fill this in. */
typedef struct {
    Fault fault;
    char message[256];
} Error;

bool fail(Error *error, Fault fault, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* How the stored tiles of one level are coded. Each is a JPEG of its own, or else a strip: one restart interval of a
   JPEG that holds the whole level. A strip ends with its marker, and `tables` is the header that makes a JPEG of it. */
typedef struct {
    int width, height; /* once decoded */
    bool ycbcr;        /* of a tile. A strip's header says it */
    const uint8_t *tables;
    size_t tables_size;
    int strip_scale; /* 0 for tiles. Strips are decoded 1, 2, 4 or 8 times smaller than they are stored */
} Codec;

/* Fails if the libjpeg that was loaded is not the one whose headers the core was compiled with. */
bool check_libjpeg(Error *error);
bool decode_jpeg(const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb, Error *error);
/* `data` holds the header and the strip, which take `size` bytes, and then STRIP_PADDING zeros. */
bool decode_strip(const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb, Error *error);

/* Exact area resampling of span x span RGB pixels to size x size. One thread at a time. */
typedef struct Resampler Resampler;

Resampler *resampler_new(int span, int size);
void resample(Resampler *resampler, const uint8_t *source, uint8_t *target);
void resampler_free(Resampler *resampler);

/* One level as the file describes it. None of it is trusted. */
typedef struct {
    int64_t width, height;
    Codec codec;
    const void *extents; /* uint64 offset and byte count of each stored tile, row by row */
    size_t extents_size;
} Layout;

/* A level and its cache of decoded tiles. It copies what it is given; any number of threads may read it. */
typedef struct Level Level;

Level *level_open(int fd, const Layout *layout, int cached_tiles, Error *error);
/* `origins` holds `count` int64 pairs (x, y). After a failure `batch` is all zeros. */
bool level_read(Level *level, const void *origins, size_t count, int span, int size, uint8_t *batch, Error *error);
uint64_t level_decodes(Level *level);
void level_close(Level *level);
