"""Decoding one tile to 8-bit RGB, where the codec's own answer is not enough."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.engine.slides.base import BLANK, Pixels
from cattctl.engine.slides.mosaic import Size

JPEG2000_START = b"\xff\x4f\xff\x51"


def decode_jpeg2000(data: bytes, tile: Size, ycbcr: bool) -> Pixels:
    """A bare codestream does not say whether its samples are YCbCr. If they are subsampled, OpenJPEG assumes so."""
    import imagecodecs

    start = data.find(JPEG2000_START)
    if start < 0 or len(data) < start + 51:
        raise ValueError("it is not JPEG 2000")
    right, bottom, left, top, components, chroma_step = struct.unpack_from(">8x4I16xH4xB", data, start)
    if right - left > tile[0] or bottom - top > tile[1] or components > 4:
        raise ValueError("it is larger than the file states")
    pixels = as_rgb(imagecodecs.jpeg2k_decode(data))
    return from_ycbcr(pixels) if ycbcr and start == 0 and chroma_step == 1 else pixels


def from_ycbcr(pixels: Pixels) -> Pixels:
    # Pillow's own conversion rounds down, which would darken every colour a little.
    matrix = (1, 0, 1.402, -179.456, 1, -0.344136, -0.714136, 135.458816, 1, 1.772, 0, -226.816)
    return np.asarray(Image.fromarray(pixels).convert("RGB", matrix))


def as_rgb(samples: NDArray[Any]) -> Pixels:
    """What is transparent is laid on white."""
    pixels = (samples >> 8).astype(np.uint8) if samples.dtype == np.uint16 else samples
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
        raise ValueError(f"it holds {samples.dtype} of shape {samples.shape}, not RGB")
    return pixels if pixels.shape[2] == 3 else flattened(Image.fromarray(pixels), (BLANK,) * 3)


def flattened(image: Image.Image, background: str | tuple[int, ...]) -> Pixels:
    """From RGBA. What was never scanned is transparent, and would turn black if alpha were dropped."""
    if np.frombuffer(image.tobytes("raw", "A"), np.uint8).min() < 255:
        (opaque := Image.new("RGB", image.size, background)).paste(image, mask=image)
        image = opaque
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
