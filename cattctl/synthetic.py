"""Drawn tissue and slides, for the demo, a bundle's test inputs and the benchmarks. None of it is a patient's."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

Pixels = NDArray[np.uint8]
# Gives the square of a level at (x, y): downsample, x, y, side.
Painter = Callable[[int, int, int, int], Pixels]

GLASS = (243, 243, 243)
STORED_TILE = 256


def draw_tissue(rng: np.random.Generator, side: int, crowded: bool) -> Pixels:
    """H&E-like tissue at about 0.5 mpp: small, sparse nuclei on pink, or large, crowded ones."""
    fibres = rng.normal(size=(side // 9 + 2, side // 24 + 2)).astype(np.float32)
    density = np.asarray(Image.fromarray(fibres).resize((side, side), Image.Resampling.BICUBIC))[..., None]
    stroma = rng.normal((222, 158, 196), 7) - density * (13, 27, 17)
    image = Image.fromarray(stroma.clip(0, 246).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    count, radius = (side**2 // 650, 9.0) if crowded else (side**2 // 1900, 5.0)
    for x, y in rng.uniform(0, side, (count, 2)):
        across, down = radius * rng.uniform(0.7, 1.3, 2)
        colour = np.array((92, 52, 132)) + rng.integers(-30, 30)
        draw.ellipse((x - across, y - down, x + across, y + down), tuple(colour.tolist()))
    grain = rng.normal(0, 6, (side, side, 1))
    pixels: Pixels = (np.asarray(image.filter(ImageFilter.GaussianBlur(0.9))) + grain).clip(0, 255).astype(np.uint8)
    return pixels


def write_svs(
    path: Path, size: tuple[int, int], mpp: float, paint: Painter, downsamples: tuple[int, ...] = (1,)
) -> None:
    """An Aperio-style pyramid of YCbCr JPEG tiles, painted one tile at a time."""
    from tifffile import TiffWriter

    def tiles(downsample: int, width: int, height: int) -> Iterator[Pixels]:
        for y in range(0, height, STORED_TILE):
            for x in range(0, width, STORED_TILE):
                yield paint(downsample, x, y, STORED_TILE)

    with TiffWriter(path, bigtiff=size[0] * size[1] > 4e9) as tiff:
        for downsample in downsamples:
            width, height = size[0] // downsample, size[1] // downsample
            tiff.write(
                tiles(downsample, width, height),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(STORED_TILE, STORED_TILE),
                compression="jpeg",
                compressionargs={"level": 85},
                description=f"Aperio Image Library\n{width}x{height}|AppMag = {round(10 / mpp)}|MPP = {mpp}",
                metadata=None,
            )


def write_section(path: Path, rng: np.random.Generator, lesion: bool, side: int = 1500) -> None:
    """A slide at 0.5 mpp with one lobed section, and in it a lesion or none."""
    y, x = np.mgrid[0:side, 0:side] / side - 0.5
    lobes = 0.03 * np.sin(3 * np.arctan2(y, x) + rng.uniform(0, 2 * np.pi))
    pixels = draw_tissue(rng, side, crowded=False)
    if lesion:
        centre = rng.uniform(-0.18, 0.18, 2)
        inside = np.hypot(x - centre[0], y - centre[1]) < rng.uniform(0.12, 0.22)
        pixels[inside] = draw_tissue(rng, side, crowded=True)[inside]
    pixels[np.hypot(x, y) > 0.4 + lobes] = GLASS
    padded = np.pad(pixels, ((0, STORED_TILE), (0, STORED_TILE), (0, 0)), mode="edge")
    write_svs(path, (side, side), 0.5, lambda _, left, top, tile: padded[top : top + tile, left : left + tile])
