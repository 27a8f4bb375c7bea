"""Levels whose tiles may hold RGB or YCbCr. Converters often state the wrong one, so the tiles are asked."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.slides.base import Samples
from cattctl.engine.slides.codecs import (
    DECODE_ERRORS,
    decode_jpeg,
    decode_jpeg2000,
    from_ycbcr,
    jpeg2000_gives_rgb,
    jpeg_header,
)
from cattctl.engine.slides.mosaic import Size
from cattctl.engine.slides.samples import holds_ycbcr
from cattctl.engine.slides.stored import MAX_CORE_SIDE, Decode, Jpegs, StoredLevel, decodable

Read = Callable[[int], bytes]  # a stored tile's bytes, by its number
Lengths = NDArray[np.int64]


def jpeg_level(
    size: Size,
    tile: Size,
    lengths: Lengths,
    read: Read,
    stated_ycbcr: bool,
    tables: bytes = b"",
    direct: tuple[int, NDArray[np.uint64]] | None = None,
) -> StoredLevel:
    """Make a level of JPEG tiles. `direct` is their file and extents, if the C core may read them itself."""
    # Tiles with the same markers came from one encoder. A converter may add blank tiles from another.
    votes = defaultdict[bool | None, list[bool | None]](list)
    for number in _sample(lengths):
        try:
            data = read(number)
            vote = holds_ycbcr(decode_jpeg(data, tables, tile, ycbcr=False))
        except DECODE_ERRORS:
            continue
        votes[jpeg_header(data).ycbcr].append(vote)
    by_markers = {True: True, False: False, None: stated_ycbcr}
    found = {markers: _majority(votes[markers], by_markers[markers]) for markers in votes}
    kinds = set(found.values()) or {stated_ycbcr}
    is_uniform, ycbcr = len(kinds) == 1, max(kinds)

    def decode(number: int) -> Samples:
        data = read(number)
        return decode_jpeg(data, tables, tile, ycbcr if is_uniform else (by_markers | found)[jpeg_header(data).ycbcr])

    jpegs = None
    if direct and is_uniform and max(tile) <= MAX_CORE_SIDE:
        jpegs = Jpegs(direct[0], ycbcr, tables, direct[1])
    return StoredLevel(size, tile, lengths, decode, jpegs, recoloured=kinds != {stated_ycbcr})


def jpeg2000_level(size: Size, tile: Size, lengths: Lengths, read: Read, stated_ycbcr: bool) -> StoredLevel:
    def components(number: int) -> Samples:
        data = read(number)
        if jpeg2000_gives_rgb(data):
            raise ValueError("its colours are beyond doubt")
        return decode_jpeg2000(data, tile, ycbcr=False)

    ycbcr = _judged(components, lengths, stated_ycbcr)
    return StoredLevel(
        size, tile, lengths, lambda number: decode_jpeg2000(read(number), tile, ycbcr), recoloured=ycbcr != stated_ycbcr
    )


def component_level(size: Size, tile: Size, lengths: Lengths, components: Decode, stated_ycbcr: bool) -> StoredLevel:
    """Make a level of tiles whose codec knows nothing of colour."""
    ycbcr = _judged(components, lengths, stated_ycbcr)
    decode = (lambda number: from_ycbcr(components(number))) if ycbcr else components
    return StoredLevel(size, tile, lengths, decode, recoloured=ycbcr != stated_ycbcr)


def _judged(components: Decode, lengths: Lengths, stated_ycbcr: bool) -> bool:
    return _majority([holds_ycbcr(samples) for _, samples in decodable(components, _sample(lengths))], stated_ycbcr)


def _sample(lengths: Lengths) -> list[int]:
    """Pick the shortest tile, which is likely glass, a middling one, and the longest, which is likely tissue."""
    stored = np.flatnonzero(lengths)
    by_length = stored[np.argsort(lengths[stored], kind="stable")]
    return sorted({int(by_length[at]) for at in (0, len(stored) // 2, -1)}) if len(stored) else []


def _majority(votes: list[bool | None], otherwise: bool) -> bool:
    lead = votes.count(True) - votes.count(False)
    return lead > 0 if lead else otherwise
