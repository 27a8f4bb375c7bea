"""What cases.toml can do to the base slide: `PAINT` changes its pixels, and `DAMAGE` its file."""

from functools import cache

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from cattctl.synthetic import GLASS
from tests.helpers import edit_tag, glass, tissue

MPP, WIDTH, HEIGHT = 2.0, 1920, 1408
SECTION = np.s_[192:1216, 320:1600]  # 20 by 16 of the model's tiles, which are 64 px


@cache
def texture():
    return np.tile(tissue(512, 512), (3, 4, 1))[:HEIGHT, :WIDTH]


def base():
    pixels = glass(WIDTH, HEIGHT)
    pixels[SECTION] = texture()[SECTION]
    return pixels


def fill(pixels, box, colour=GLASS):
    x, y, width, height = box
    pixels[y : y + height, x : x + width] = colour


def fragment(pixels, box):
    x, y, width, height = box
    fill(pixels, box, texture()[y : y + height, x : x + width])


def wipe(pixels, noise=0):
    pixels[:] = np.random.default_rng(0).normal(GLASS, noise, pixels.shape).clip(0, 255)


def pen(pixels, x, colour):
    """From the top to the bottom, letting some light through."""
    pixels[:, x : x + 64] = pixels[:, x : x + 64] / GLASS * colour


def fade(pixels, share):
    pixels[:] = pixels + share * (np.array(GLASS) - pixels)


def blur(pixels, width):
    pixels[:, :width] = np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(3)))[:, :width]


def fat(pixels):
    draw = ImageDraw.Draw(image := Image.fromarray(glass(1280, 1024)))
    for row, y in enumerate(range(0, 1100, 43)):
        for x in range(row % 2 * 25, 1330, 50):
            draw.circle((x, y), 26, outline=(225, 160, 195), width=2)
    pixels[SECTION] = image


def fluoresce(pixels):
    nuclei = pixels[..., 1] < 100
    pixels[:] = 3
    pixels[nuclei] = (10, 30, 220)


def zero_tiles(path, tiles, level=0):
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        for number in tiles:
            file.seek(tiff.pages[level].dataoffsets[number])
            file.write(bytes(tiff.pages[level].databytecounts[number]))


def drop_tiles(path, tiles, level=0):
    for tag in ("TileOffsets", "TileByteCounts"):
        edit_tag(path, tag, lambda values: [0 if n in tiles else value for n, value in enumerate(values)], level)


def describe(path, text):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages.first.tags["ImageDescription"].overwrite(f"Aperio Image Library\n{text}")


def cut(path, share):
    file = min(path.iterdir()) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])


def rename(path, name):
    return path.rename(path.with_name(name))


PAINT = {step.__name__: step for step in (fill, fragment, wipe, pen, fade, blur, fat, fluoresce)}
DAMAGE = {step.__name__: step for step in (zero_tiles, drop_tiles, describe, cut, rename)}
