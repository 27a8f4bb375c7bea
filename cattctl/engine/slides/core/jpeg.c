/* Decodes one stored tile or strip, with the settings that OpenSlide uses. */
#define _GNU_SOURCE /* for memmem */
#include "core.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>
#include <jerror.h>

#ifndef LIBJPEG_TURBO_VERSION
#error "libjpeg-turbo is required: other JPEG libraries decode to other pixels"
#endif

enum { MAX_SCANS = 100, ROWS_AT_ONCE = 16, LEAST_ZEROS = 8, LEAST_GAP = 64, END_OF_BLOCK = 0, MOST_SPARE_BYTES = 8 };

typedef struct {
    struct jpeg_decompress_struct jpeg; /* first, so that callbacks can cast back */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    Error *error;
} Decoder;

typedef bool Decompress(Decoder *decoder, const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb);

static void on_error(j_common_ptr jpeg) {
    Decoder *decoder = (Decoder *)jpeg;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    fail(decoder->error, jpeg->err->msg_code == JERR_OUT_OF_MEMORY ? NO_MEMORY : BAD_DATA, "%s", message);
    longjmp(decoder->escape, 1);
}

/* After a warning libjpeg would invent the missing pixels. */
static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0)
        on_error(jpeg);
}

/* A small progressive stream can hold enough scans to keep the decoder busy for minutes. */
static void on_progress(j_common_ptr jpeg) {
    Decoder *decoder = (Decoder *)jpeg;
    if (decoder->jpeg.input_scan_number > MAX_SCANS) {
        fail(decoder->error, BAD_DATA, "a JPEG tile has more than %d scans", MAX_SCANS);
        longjmp(decoder->escape, 1);
    }
}

static void read_rows(j_decompress_ptr jpeg, uint8_t *rgb) {
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW rows[ROWS_AT_ONCE];
        JDIMENSION count = 0;
        for (size_t y = jpeg->output_scanline; y < jpeg->output_height && count < ROWS_AT_ONCE; y++)
            rows[count++] = rgb + y * jpeg->output_width * 3;
        jpeg_read_scanlines(jpeg, rows, count);
    }
}

/* RGB in whole blocks needs only interleaving, which libjpeg would do a byte at a time. */
static bool is_plain_rgb(j_decompress_ptr jpeg) {
    return jpeg->jpeg_color_space == JCS_RGB && jpeg->max_h_samp_factor == 1 && jpeg->max_v_samp_factor == 1 &&
           jpeg->image_width % DCTSIZE == 0 && jpeg->image_height % DCTSIZE == 0;
}

VECTORISED static void interleave(const uint8_t *planes, size_t count, uint8_t *restrict rgb) {
    for (size_t i = 0; i < count; i++)
        for (size_t channel = 0; channel < 3; channel++)
            rgb[3 * i + channel] = planes[channel * count + i];
}

static void read_planes(j_decompress_ptr jpeg, uint8_t *rgb) {
    uint8_t planes[3 * DCTSIZE * MAX_STORED_SIDE];
    size_t width = jpeg->output_width;
    JSAMPROW rows[3 * DCTSIZE];
    for (size_t row = 0; row < 3 * DCTSIZE; row++)
        rows[row] = planes + row * width;
    for (size_t y = 0; y < jpeg->output_height; y += DCTSIZE) {
        jpeg_read_raw_data(jpeg, (JSAMPARRAY[]){rows, rows + DCTSIZE, rows + 2 * DCTSIZE}, DCTSIZE);
        interleave(planes, DCTSIZE * width, rgb + y * width * 3);
    }
}

/* A table's first symbol has the code that is all zeros. Unless that ends a block, no picture makes many in a row. */
static bool may_code_zeros(j_decompress_ptr jpeg) {
    if (jpeg->progressive_mode || jpeg->arith_code || jpeg->comps_in_scan != jpeg->num_components)
        return true;
    for (int i = 0; i < jpeg->comps_in_scan; i++) {
        int number = jpeg->cur_comp_info[i]->ac_tbl_no;
        const JHUFF_TBL *table = number < NUM_HUFF_TBLS ? jpeg->ac_huff_tbl_ptrs[number] : NULL;
        if (table && table->huffval[0] != END_OF_BLOCK)
            return false;
    }
    return true;
}

/* Looks for zeros in the codes, which follow the header that has just been read. */
static bool has_no_gap(Decoder *decoder, const uint8_t *end) {
    static const uint8_t GAP[LEAST_GAP] = {0}, END_OF_IMAGE[] = {0xFF, JPEG_EOI};
    const uint8_t *codes = decoder->jpeg.src->next_input_byte;
    const uint8_t *gap = codes < end ? memmem(codes, end - codes, GAP, sizeof GAP) : NULL;
    if (!gap || memmem(codes, gap - codes, END_OF_IMAGE, sizeof END_OF_IMAGE) || may_code_zeros(&decoder->jpeg))
        return true;
    return fail(decoder->error, BAD_DATA, "a JPEG tile holds zeros, as a partly copied file does");
}

static bool decompress_tile(Decoder *decoder, const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    if (codec->tables_size) {
        jpeg_mem_src(jpeg, codec->tables, codec->tables_size);
        if (jpeg_read_header(jpeg, FALSE) != JPEG_HEADER_TABLES_ONLY)
            return fail(decoder->error, BAD_DATA, "the JPEG tables hold an image");
    }
    jpeg_mem_src(jpeg, data, size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != (JDIMENSION)codec->width || jpeg->image_height != (JDIMENSION)codec->height ||
        jpeg->num_components != 3)
        return fail(decoder->error, BAD_DATA, "a JPEG tile is %ux%ux%d, not %dx%dx3", jpeg->image_width,
                    jpeg->image_height, jpeg->num_components, codec->width, codec->height);
    if (!has_no_gap(decoder, data + size))
        return false;

    /* Nothing in an Aperio tile says that it is RGB: only the TIFF knows. */
    jpeg->jpeg_color_space = codec->ycbcr ? JCS_YCbCr : JCS_RGB;
    jpeg->out_color_space = JCS_RGB;
    jpeg->raw_data_out = is_plain_rgb(jpeg);
    jpeg_start_decompress(jpeg);
    (jpeg->raw_data_out ? read_planes : read_rows)(jpeg, rgb);
    return true;
}

static bool decompress_strip(Decoder *decoder, const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg_mem_src(jpeg, data, size + STRIP_PADDING);
    jpeg_read_header(jpeg, TRUE);
    jpeg->scale_denom = codec->strip_scale;
    jpeg->out_color_space = JCS_RGB;
    if (jpeg->image_width != (JDIMENSION)(codec->width * codec->strip_scale) ||
        jpeg->image_height != (JDIMENSION)(codec->height * codec->strip_scale) || jpeg->num_components != 3)
        return fail(decoder->error, BAD_DATA, "the header of a level's JPEG does not fit its strips");
    if (!has_no_gap(decoder, data + size))
        return false;
    jpeg_start_decompress(jpeg);
    read_rows(jpeg, rgb);

    /* Most damage still makes valid codes, but they seldom end where the strip does. */
    if (jpeg->src->bytes_in_buffer > STRIP_PADDING + MARKER_SIZE + MOST_SPARE_BYTES)
        return fail(decoder->error, BAD_DATA, "a JPEG strip holds more codes than pixels");
    return true;
}

static bool decompress_or_escape(Decompress *decompress, Decoder *decoder, const Codec *codec, const uint8_t *data,
                                 size_t size, uint8_t *rgb) {
    if (setjmp(decoder->escape))
        return false;
    jpeg_create_decompress(&decoder->jpeg);
    decoder->jpeg.progress = &decoder->progress;
    return decompress(decoder, codec, data, size, rgb);
}

static bool decode(Decompress *decompress, const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb,
                   Error *error) {
    Decoder decoder = {.error = error, .progress.progress_monitor = on_progress};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = on_error;
    decoder.errors.emit_message = on_message;
    bool decoded = decompress_or_escape(decompress, &decoder, codec, data, size, rgb);
    jpeg_destroy_decompress(&decoder.jpeg);
    return decoded;
}

static bool decompress_nothing(Decoder *decoder, const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb) {
    (void)decoder, (void)codec, (void)data, (void)size, (void)rgb;
    return true;
}

/* libjpeg compares its version with that of the headers whenever a decoder is made. */
bool check_libjpeg(Error *error) { return decode(decompress_nothing, NULL, NULL, 0, NULL, error); }

/* Zeros are valid codes, so libjpeg would make pixels of a tile that was only partly copied. */
static bool ends_in_zeros(const uint8_t *data, size_t size) {
    size_t end = size;
    while (end && !data[end - 1])
        end--;
    bool has_end_marker = end >= 2 && data[end - 2] == 0xFF && data[end - 1] == JPEG_EOI;
    return size - end >= LEAST_ZEROS && !has_end_marker;
}

bool decode_jpeg(const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb, Error *error) {
    if (ends_in_zeros(data, size))
        return fail(error, BAD_DATA, "a JPEG tile ends in zeros, as a partly copied file does");
    return decode(decompress_tile, codec, data, size, rgb, error);
}

bool decode_strip(const Codec *codec, const uint8_t *data, size_t size, uint8_t *rgb, Error *error) {
    return decode(decompress_strip, codec, data, size, rgb, error);
}
