"""From the frames of DICOM instances to grids of tiles, one for each focal plane."""

import os
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import encaps, uid

from cattctl.engine.slides.base import Samples, not_rgb, unsupported
from cattctl.engine.slides.coding import component_level, jpeg2000_level, jpeg_level
from cattctl.engine.slides.mosaic import Size
from cattctl.engine.slides.stored import MAX_STORED_TILES, StoredLevel, grid_shape, read_extent, tile_count
from cattctl.engine.slides.zeros import RawTiles
from cattctl.errors import Rejected

PIXEL_DATA, LAST_ITEM = b"\xe0\x7f\x10\x00", b"\xfe\xff\xdd\xe0"
ITEM_HEADER = 8
MAX_PLANES = 1024
RAW = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
JPEG = uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit
JPEG_XL = "1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112"

Numbers = NDArray[np.int64]


class Instance(NamedTuple):
    header: Any
    file: BinaryIO  # at its pixel data


class Plane(NamedTuple):
    image: StoredLevel
    depth: float | None  # in microns, if that is stated


class UnusualLayout(Exception):
    """The frames are off the grid, or in several fragments each. OpenSlide may still read them."""


def stated(header: Any, *path: str) -> Any:
    """Return a value from nested sequences, by the first item of each. None if it is absent."""
    *sequences, name = path
    for sequence in sequences:
        header = next(iter(header.get(sequence) or ()), {})
    return header.get(name)


def planes_of(parts: list[Instance]) -> list[Plane]:
    """Lay out the frames of one instance, or of the parts of a concatenation in order."""
    header = parts[0].header
    if header.SamplesPerPixel != 3 or header.BitsAllocated not in (8, 16):
        raise not_rgb(f"{header.SamplesPerPixel} of {header.BitsAllocated} bits for each pixel")
    size, tile = (header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows), (header.Columns, header.Rows)
    count = tile_count(size, tile)
    frames = np.concatenate([_frames(part, tile) for part in parts])
    if _is_sparse(header):
        numbers, planes, depths = _sparse_places(parts, size, tile)
    else:
        numbers, planes, depths = _full_places(header, len(frames), count)
    if len(numbers) != len(frames):
        raise ValueError("it places more frames than it has, or fewer")
    if len(depths) > MAX_PLANES or len(depths) * count > 4 * MAX_STORED_TILES:
        raise Rejected("too_large", f"It has {len(depths):,} focal planes. Save the sharpest on its own.")
    found = []
    for plane, depth in enumerate(depths):
        places = np.zeros((count, 3), np.int64)  # each tile's file, offset and length
        places[numbers[planes == plane]] = frames[planes == plane]
        found.append(Plane(_image(parts, size, tile, places), depth))
    return found


def _is_sparse(header: Any) -> bool:
    return header.get("DimensionOrganizationType") != "TILED_FULL" and "PerFrameFunctionalGroupsSequence" in header


def _full_places(header: Any, frames: int, count: int) -> tuple[Numbers, Numbers, list[float | None]]:
    """Return each frame's tile and plane, and each plane's depth, where frames come row by row and plane by plane."""
    if frames < count:
        raise ValueError("frames are missing")
    planes, numbers = np.divmod(np.arange(frames), count)
    first = stated(header, "TotalPixelMatrixOriginSequence", "ZOffsetInSlideCoordinateSystem")
    if first is None:
        shared = "SharedFunctionalGroupsSequence", "PlanePositionSlideSequence"
        first = stated(header, *shared, "ZOffsetInSlideCoordinateSystem")
    if frames < 2 * count:
        return numbers, planes, [None if first is None else round(float(first), 3)]
    millimetres = stated(header, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence", "SpacingBetweenSlices")
    step = 1000 * float(millimetres or 0.001)
    return numbers, planes, [round(float(first or 0) + plane * step, 3) for plane in range(frames // count)]


def _sparse_places(parts: list[Instance], size: Size, tile: Size) -> tuple[Numbers, Numbers, list[float | None]]:
    """Return each frame's tile and plane, and each plane's depth, where every frame states its position."""
    groups = (group for part in parts for group in part.header.PerFrameFunctionalGroupsSequence)
    positions = [group.PlanePositionSlideSequence[0] for group in groups]
    corners = [(p.ColumnPositionInTotalImagePixelMatrix, p.RowPositionInTotalImagePixelMatrix) for p in positions]
    cells, offsets = np.divmod(np.array(corners) - 1, tile)
    if offsets.any() or (cells < 0).any() or (cells * tile >= size).any():
        raise UnusualLayout
    numbers: Numbers = cells[:, 1] * grid_shape(size, tile)[1] + cells[:, 0]
    heights = np.array([float(p.get("ZOffsetInSlideCoordinateSystem") or 0) for p in positions]).round(3)
    # The focus follows the glass, so one plane may have many heights. Frames of one tile are then ranked by theirs.
    order = np.lexsort((heights, numbers))
    ranks = np.empty_like(numbers)
    ranks[order] = np.arange(len(order)) - np.searchsorted(numbers[order], numbers[order])
    distinct, by_height = np.unique(heights, return_inverse=True)
    if len(distinct) == ranks.max() + 1:
        return numbers, by_height.astype(np.int64), list(distinct.tolist())
    if not ranks.any():
        return numbers, ranks, [None]
    return numbers, ranks, [float(np.median(heights[ranks == rank])) for rank in range(ranks.max() + 1)]


def _frames(part: Instance, tile: Size) -> Numbers:
    """Return each frame's file, offset and length."""
    (header, file), count = part, int(part.header.get("NumberOfFrames", 1))
    tile_count((count, 1), (1, 1))
    syntax = header.file_meta.TransferSyntaxUID
    if not file.read(8 if syntax == uid.ImplicitVRLittleEndian else 12).startswith(PIXEL_DATA):
        raise ValueError("it has no pixels")
    if syntax in RAW:
        lengths = np.full(count, 3 * tile[0] * tile[1] * header.BitsAllocated // 8)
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
        raise UnusualLayout
    if not (_is_sparse(header) or lengths.all()):
        raise ValueError("frames are missing")
    return np.column_stack([np.full(count, file.fileno()), starts, lengths])


def _image(parts: list[Instance], size: Size, tile: Size, places: Numbers) -> StoredLevel:
    header, lengths = parts[0].header, places[:, 2]
    syntax = header.file_meta.TransferSyntaxUID
    ycbcr = header.PhotometricInterpretation.startswith("YBR_FULL")

    def read(number: int) -> bytes:
        file, offset, length = places[number].tolist()
        return read_extent(file, offset, length, tile)

    if syntax in JPEG:
        suits_the_core = len(parts) == 1 and header.BitsAllocated == 8
        direct = (parts[0].file.fileno(), places[:, 1:].astype(np.uint64)) if suits_the_core else None
        return jpeg_level(size, tile, lengths, read, ycbcr, direct=direct)
    if syntax in uid.JPEG2000TransferSyntaxes:
        return jpeg2000_level(size, tile, lengths, read, ycbcr)
    if syntax in JPEG_XL:
        return StoredLevel(size, tile, lengths, lambda n: imagecodecs.jpegxl_decode(read(n)).reshape(*tile[::-1], 3))
    if syntax in uid.JPEGLSTransferSyntaxes:
        return component_level(
            size, tile, lengths, lambda n: imagecodecs.jpegls_decode(read(n)).reshape(*tile[::-1], 3), ycbcr
        )
    if syntax not in RAW:
        raise unsupported(f"DICOM in the transfer syntax {syntax.name}")
    sample_bytes, is_planar = header.BitsAllocated // 8, header.get("PlanarConfiguration") == 1
    raw = RawTiles(size, tile, 3 * sample_bytes, places[:, 0], places[:, 1])

    def components(number: int) -> Samples:
        data = read(number)
        raw.require_copied(number, data)
        samples = np.frombuffer(data, f"<u{sample_bytes}")
        return np.dstack(tuple(samples.reshape(3, *tile[::-1]))) if is_planar else samples.reshape(*tile[::-1], 3)

    return component_level(size, tile, lengths, components, ycbcr)
