/* Exact area resampling, in integers. resample.py states the arithmetic, and gives the same bytes. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

/* Red, green, blue, and a spare lane that overlaps the next pixel. */
typedef uint32_t Pixel __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t Eight __attribute__((vector_size(32), aligned(4), may_alias));
#define WIDEN(bytes) ((Eight){(bytes)[0], (bytes)[1], (bytes)[2], (bytes)[3], (bytes)[4], (bytes)[5], (bytes)[6], (bytes)[7]})

struct Resampler {
    int span, size, taps;
    uint32_t *first;   /* for each target pixel, the first source pixel under it */
    uint32_t *weights; /* and its overlap with `taps` source pixels from there */
    uint32_t *row;     /* one target row, summed down but not yet across */
    uint32_t *sums;    /* the same, summed both ways */
};

Resampler *resampler_new(int span, int size) {
    int widest = (span + size - 1) / size + (span % size != 0), taps = (widest + 2) / 3 * 3;
    size_t row = 3 * (size_t)(span + taps) + 1, sums = 3 * (size_t)size + 1, weights = (size_t)size * taps;
    Resampler *self = calloc(1, sizeof *self + (size + weights + row + sums) * sizeof(uint32_t));
    if (!self)
        return NULL;
    *self = (Resampler){.span = span, .size = size, .taps = taps, .first = (uint32_t *)(self + 1)};
    self->weights = self->first + size;
    self->row = self->weights + weights;
    self->sums = self->row + row;
    for (int i = 0; i < size; i++) {
        int start = i * span, end = start + span, first = start / size;
        self->first[i] = first;
        for (int at = start, tap = 0; at < end; tap++) {
            int edge = (first + tap + 1) * size, next = edge < end ? edge : end;
            self->weights[i * taps + tap] = next - at;
            at = next;
        }
    }
    return self;
}

/* Three source rows at a time. A row of no weight may lie outside the square, so the first stands in for it. */
static inline void sum_down(const Resampler *self, const uint8_t *source, int y) {
    const uint32_t *weights = self->weights + y * self->taps;
    uint32_t *restrict row = self->row;
    size_t length = 3 * (size_t)self->span;
    for (int tap = 0; tap < self->taps && weights[tap]; tap += 3) {
        uint32_t u = weights[tap], v = weights[tap + 1], w = weights[tap + 2];
        const uint8_t *a = source + (self->first[y] + tap) * length, *b = v ? a + length : a, *c = w ? b + length : a;
        size_t i = 0;
        for (; i + 8 <= length; i += 8) {
            Eight *sums = (Eight *)(row + i);
            *sums = (tap ? *sums : (Eight){0}) + u * WIDEN(a + i) + v * WIDEN(b + i) + w * WIDEN(c + i);
        }
        for (; i < length; i++)
            row[i] = (tap ? row[i] : 0) + u * a[i] + v * b[i] + w * c[i];
    }
}

static inline void sum_across(const Resampler *self, int taps) {
    const uint32_t *weights = self->weights, *first = self->first, *row = self->row;
    uint32_t *sums = self->sums;
    for (int x = 0, size = self->size; x < size; x++, weights += taps) {
        const uint32_t *from = row + 3 * first[x];
        Pixel sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum += *(const Pixel *)(from + 3 * tap) * weights[tap];
        *(Pixel *)(sums + 3 * x) = sum;
    }
}

VECTORISED static void resample_rows(const Resampler *self, const uint8_t *source, uint8_t *restrict target) {
    uint32_t area = (uint32_t)self->span * self->span;
    /* The extra half keeps the product clear of whole numbers, so truncating it equals integer division. */
    double half = area / 2 + 0.5, inverse = 1.0 / area;
    const uint32_t *sums = self->sums;
    size_t length = 3 * (size_t)self->size;
    for (int y = 0; y < self->size; y++, target += length) {
        sum_down(self, source, y);
        if (self->taps == 3) /* 40x to 20x: worth unrolling */
            sum_across(self, 3);
        else
            sum_across(self, self->taps);
        for (size_t i = 0; i < length; i++)
            target[i] = (int32_t)((sums[i] + half) * inverse);
    }
}

void resample(Resampler *self, const uint8_t *source, uint8_t *target) { resample_rows(self, source, target); }

void resampler_free(Resampler *self) { free(self); }
