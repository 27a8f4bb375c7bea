"""From the pages of a TIFF to grids of tiles that can be decoded."""

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from cattctl.engine.slides.base import Samples, unsupported
from cattctl.engine.slides.codecs import require_end
from cattctl.engine.slides.coding import jpeg2000_level, jpeg_level
from cattctl.engine.slides.mosaic import Size
from cattctl.engine.slides.stored import Decode, StoredLevel, read_extent, tile_count
from cattctl.engine.slides.zeros import RawTiles

JPEG2000 = {33003, 33004, 33005, 34712}
RAW_ROWS = 16


def extents_of(page: TiffPage) -> NDArray[np.uint64]:
    """Return each tile's offset and byte count."""
    return np.column_stack([np.array(page.dataoffsets, np.uint64), np.array(page.databytecounts, np.uint64)])


def stored_image(pages: list[TiffPage], depth: int = 0) -> StoredLevel:
    """Make one image of a page with every colour, or of a page for each. A page may hold several `depth`s."""
    page = pages[0]
    if page.compression not in TIFF.DECOMPRESSORS:
        raise unsupported(f"a TIFF with compression {int(page.compression)}")
    size, file = (page.imagewidth, page.imagelength), page.parent.filehandle.fileno()
    tile = _tile_size(page)
    count = tile_count(size, tile)
    colours = [(each, first) for each in pages for first in _first_tiles(each, count, depth)]
    extents = [_tile_extents(each, first, count) for each, first in colours]
    lengths = np.min([each[:, 1] for each in extents], 0).astype(np.int64)

    def read(number: int) -> bytes:
        offset, length = extents[0][number].tolist()
        return read_extent(file, offset, length, tile)

    ycbcr = page.compression == 33003 or (page.photometric == PHOTOMETRIC.YCBCR and page.compression != 33005)
    if len(colours) == 1 and page.compression in JPEG2000:
        return jpeg2000_level(size, tile, lengths, read, ycbcr)
    if len(colours) == 1 and page.compression == COMPRESSION.JPEG and page.samplesperpixel == 3 and not page.jpegheader:
        direct = (file, extents[0]) if page.is_tiled and page.bitspersample == 8 else None
        return jpeg_level(size, tile, lengths, read, ycbcr, page.jpegtables or b"", direct)
    decoders = [_decoder(each, first, tile, places) for (each, first), places in zip(colours, extents, strict=True)]

    def decode(number: int) -> Samples:
        parts = [decoder(number) for decoder in decoders]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 2)

    return StoredLevel(size, tile, lengths, decode)


def _is_one_raw_block(page: TiffPage) -> bool:
    """An uncompressed image is often one strip, of which any rows can be read."""
    return bool(page.is_final and not page.is_tiled and page.axes in ("YXS", "YX"))


def _tile_size(page: TiffPage) -> Size:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, min(RAW_ROWS if _is_one_raw_block(page) else page.rowsperstrip, page.imagelength)


def _pixel_bytes(page: TiffPage) -> int:
    samples = 1 if page.planarconfig == PLANARCONFIG.SEPARATE else page.samplesperpixel
    return samples * page.bitspersample // 8


def _first_tiles(page: TiffPage, count: int, depth: int) -> list[int]:
    """Return the number of the first tile of each colour that is stored apart."""
    if _is_one_raw_block(page):
        return [0]
    colours = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
    if len(page.dataoffsets) != count * colours * page.imagedepth:
        raise ValueError("a level lists too many tiles, or too few")
    return [(colour * page.imagedepth + depth) * count for colour in range(colours)]


def _tile_extents(page: TiffPage, first: int, count: int) -> NDArray[np.uint64]:
    if not _is_one_raw_block(page):
        return extents_of(page)[first : first + count]
    row_bytes = page.imagewidth * _pixel_bytes(page)
    tops = np.arange(count) * RAW_ROWS
    heights = np.minimum(RAW_ROWS, page.imagelength - tops)
    return np.column_stack([page.dataoffsets[0] + tops * row_bytes, heights * row_bytes]).astype(np.uint64)


def _decoder(page: TiffPage, first: int, tile: Size, extents: NDArray[np.uint64]) -> Decode:
    file, unpack, is_block = page.parent.filehandle.fileno(), page.decode, _is_one_raw_block(page)
    raw = None
    if page.compression == COMPRESSION.NONE and page.bitspersample % 8 == 0:
        offsets = np.where(extents[:, 1], extents[:, 0], 0).astype(np.int64)
        raw = RawTiles(
            (page.imagewidth, page.imagelength), tile, _pixel_bytes(page), np.full_like(offsets, file), offsets
        )

    def decode(number: int) -> Samples:
        offset, length = extents[number].tolist()
        data = read_extent(file, offset, length, tile)
        if raw:
            raw.require_copied(number, data)
        elif page.compression in {COMPRESSION.JPEG, *JPEG2000}:
            require_end(data)
        if is_block:
            samples = np.frombuffer(data, f"{page.parent.byteorder}u{page.bitspersample // 8}")
            return samples.astype(page.dtype, copy=False).reshape(-1, tile[0], page.samplesperpixel)
        unpacked, *_ = unpack(data, first + number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        return np.asarray(unpacked).squeeze(0)

    return decode
