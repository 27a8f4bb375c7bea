"""Small slides, packed as core_fuzzer.c takes them: python -m tests.fuzz.seeds FOLDER."""

import io
import itertools
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from tests.helpers import tissue, write_slide

WIDTH, HEIGHT = 40, 30


def pack(tiles, side, ycbcr, tables, span, size):
    lengths = list(map(len, tiles))
    extents = np.column_stack([np.cumsum(lengths) - lengths, lengths]).astype(np.uint64).tobytes()
    header = WIDTH, HEIGHT, 0, 0, 13, 9, side, side, span - 1, size - 1, len(extents), len(tables), ycbcr, 2
    return b"".join([struct.pack("6q2i4H2B6x", *header), extents, tables, *tiles])


def levels():
    for codec, side in itertools.product(("rgb", "ycbcr"), (16, 32, 48)):
        with tempfile.TemporaryDirectory() as folder:
            path = write_slide(Path(folder, "s.svs"), tissue(WIDTH, HEIGHT), codec=codec, side=side)
            with tifffile.TiffFile(path) as tiff:
                page, data = tiff.pages.first, path.read_bytes()
                tiles = [data[at : at + n] for at, n in zip(page.dataoffsets, page.databytecounts, strict=True)]
                yield tiles, side, codec == "ycbcr", page.jpegtables or b""
    for options in ({"progressive": True}, {"subsampling": 1}, {"restart_marker_blocks": 2}, {"keep_rgb": True}):
        Image.fromarray(tissue(41, 41)).save(jpeg := io.BytesIO(), "JPEG", **options)
        yield [jpeg.getvalue()], 41, "keep_rgb" not in options, b""


if __name__ == "__main__":
    (corpus := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for number, (level, square) in enumerate(itertools.product(levels(), [(24, 24), (37, 16), (32, 8), (10, 25)])):
        (corpus / f"seed-{number}").write_bytes(pack(*level, *square))
