"""A DICOM series, from any of its files or from its folder. pydicom parses it."""

import io
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import encaps, uid

from cattctl.engine.slides.base import Pixels, not_rgb, parsing, unreadable
from cattctl.engine.slides.codecs import as_rgb, decode_jpeg2000, from_ycbcr
from cattctl.engine.slides.mosaic import Size
from cattctl.engine.slides.parts import files_of, series_in
from cattctl.engine.slides.stored import MAX_CORE_SIDE, Jpegs, StoredLevel, StoredSlide, read_extent, tile_count
from cattctl.errors import Rejected

PIXEL_DATA, LAST_ITEM = b"\xe0\x7f\x10\x00", b"\xfe\xff\xdd\xe0"
ITEM_HEADER = 8
RAW = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
JPEG_XL = "1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112"
OTHER_CODECS = dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode") | dict.fromkeys(JPEG_XL, "jpegxl_decode")


class _Instance(NamedTuple):
    header: Any
    file: BinaryIO  # at its pixel data


class _Unusual(Exception):
    """A layout that is left to OpenSlide."""


def open_dicom(path: Path) -> StoredSlide | None:
    if path.is_dir() and (count := len(series_in(path))) != 1:
        raise unreadable(f"it is a folder with {count} DICOM series, not one" if count else "the folder has no slide")
    with ExitStack() as cleanup, parsing("DICOM file"), suppress(_Unusual):
        by_size = defaultdict(list)
        for part in files_of(path):
            header = pydicom.dcmread(file := cleanup.enter_context(part.open("rb")), stop_before_pixels=True)
            if is_level(header):
                by_size[header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows].append(_Instance(header, file))
        if not by_size:
            raise Rejected("wrong_input", "This DICOM series holds no whole-slide image. Give all of a slide's files.")
        base = by_size[max(by_size)][0].header
        mpp, profile = _stated_mpp(base), (base.get("OpticalPathSequence") or [{}])[0].get("ICCProfile")
        slide = StoredSlide("pydicom", [_level(size, instances) for size, instances in by_size.items()], cleanup)
        slide.stated_mpp, slide.icc_profile = mpp, profile
        return slide
    return None


def is_level(header: Any) -> bool:
    """Not the label, an overview or another kind of object."""
    return bool(header.SOPClassUID == uid.VLWholeSlideMicroscopyImageStorage and header.ImageType[2] == "VOLUME")


def _stated_mpp(header: Any) -> tuple[float, float] | None:
    try:
        down, across = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    return round(1000 * float(across), 9), round(1000 * float(down), 9)


def _level(size: Size, instances: list[_Instance]) -> StoredLevel:
    """A concatenation spreads a level over several files. Of several focal planes, the first is read."""
    header = instances[0].header
    if (header.SamplesPerPixel, header.BitsAllocated) != (3, 8):
        raise not_rgb(f"{header.SamplesPerPixel} of {header.BitsAllocated} bits for each pixel")
    whole, tile = header.get("ConcatenationUID"), (header.Columns, header.Rows)
    parts = [part for part in instances if part.header.get("ConcatenationUID") == whole] if whole else instances[:1]
    places = np.zeros((tile_count(size, tile), 3), np.int64)  # each tile's file, offset and length
    for part in reversed(parts):
        numbers, frames = _tile_numbers(part.header, size, tile), _frames(part, tile)
        wanted = np.flatnonzero(numbers < len(places))[::-1]
        places[numbers[wanted]] = frames[wanted]
    if not _is_sparse(header) and not places[:, 2].all():
        raise ValueError("frames are missing")
    ycbcr = header.PhotometricInterpretation.startswith("YBR_FULL")
    is_jpeg = header.file_meta.TransferSyntaxUID in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)

    def stored(number: int) -> bytes:
        file, offset, length = places[number].tolist()
        return read_extent(file, offset, length, tile) if length else b""

    ycbcr = ycbcr and not (is_jpeg and _says_rgb(stored(int(places[:, 2].argmax()))))
    unpack = _jpeg_decoder(ycbcr) if is_jpeg else _decoder(header, tile, ycbcr)
    suits_the_core = is_jpeg and len(parts) == 1 and max(tile) <= MAX_CORE_SIDE
    jpegs = Jpegs(parts[0].file.fileno(), ycbcr, b"", places[:, 1:].astype(np.uint64)) if suits_the_core else None
    return StoredLevel(size, tile, lambda number: unpack(data) if (data := stored(number)) else None, jpegs)


def _is_sparse(header: Any) -> bool:
    return header.get("DimensionOrganizationType") != "TILED_FULL" and "PerFrameFunctionalGroupsSequence" in header


def _tile_numbers(header: Any, size: Size, tile: Size) -> NDArray[np.int64]:
    if not _is_sparse(header):
        count = int(header.get("NumberOfFrames", 1))
        tile_count((count, 1), (1, 1))
        return int(header.get("ConcatenationFrameOffsetNumber", 0)) + np.arange(count)
    positions = [frame.PlanePositionSlideSequence[0] for frame in header.PerFrameFunctionalGroupsSequence]
    corners = [(p.ColumnPositionInTotalImagePixelMatrix, p.RowPositionInTotalImagePixelMatrix) for p in positions]
    cells, offsets = np.divmod(np.array(corners) - 1, tile)
    if offsets.any() or (cells < 0).any() or (cells * tile >= size).any():
        raise _Unusual
    return np.asarray(cells @ (1, -(-size[0] // tile[0])))


def _frames(part: _Instance, tile: Size) -> NDArray[np.int64]:
    """Each frame's file, offset and length."""
    (header, file), count = part, int(part.header.get("NumberOfFrames", 1))
    syntax = header.file_meta.TransferSyntaxUID
    if not file.read(8 if syntax == uid.ImplicitVRLittleEndian else 12).startswith(PIXEL_DATA):
        raise ValueError("it has no pixels")
    if syntax in RAW:
        lengths = np.full(count, 3 * tile[0] * tile[1])
        starts = file.tell() + np.arange(count) * lengths
        is_whole = starts[-1] + lengths[-1] <= os.fstat(file.fileno()).st_size
    else:
        encaps.parse_basic_offsets(file)
        starts = np.array(encaps.parse_fragments(file)[1]) + ITEM_HEADER
        last = int.from_bytes(os.pread(file.fileno(), 4, starts[-1] - 4), "little")
        lengths = np.append(np.diff(starts) - ITEM_HEADER, last)
        is_whole = os.pread(file.fileno(), 4, starts[-1] + last) == LAST_ITEM
    if not is_whole or len(starts) < count:
        raise ValueError("its frames break off")
    if len(starts) > count:
        raise _Unusual
    return np.column_stack([np.full(count, file.fileno()), starts, lengths])


def _says_rgb(jpeg: bytes) -> bool:
    """Converters copy a scanner's RGB tiles and call them YCbCr, so a frame's own word counts for more."""
    with suppress(OSError), Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        names = bytes(component[0] for component in image.layer)  # type: ignore[attr-defined]
        return names == b"RGB" or image.info.get("adobe_transform") == 0
    return False


def _jpeg_decoder(ycbcr: bool) -> Callable[[bytes], Pixels]:
    colours = "YCbCr" if ycbcr else "RGB"
    return lambda data: as_rgb(imagecodecs.jpeg8_decode(data, colorspace=colours, outcolorspace="RGB"))


def _decoder(header: Any, tile: Size, ycbcr: bool) -> Callable[[bytes], Pixels]:
    syntax, planar = header.file_meta.TransferSyntaxUID, header.get("PlanarConfiguration") == 1
    if syntax in uid.JPEG2000TransferSyntaxes:
        return lambda data: decode_jpeg2000(data, tile, ycbcr)
    if syntax not in (*RAW, *OTHER_CODECS) or (syntax in RAW and planar):
        raise _Unusual

    def decode(data: bytes) -> Pixels:
        raw = syntax in RAW
        samples = np.frombuffer(data, np.uint8) if raw else getattr(imagecodecs, OTHER_CODECS[syntax])(data)
        pixels = as_rgb(samples.reshape(*tile[::-1], 3))
        return from_ycbcr(pixels) if ycbcr and syntax not in JPEG_XL else pixels

    return decode
