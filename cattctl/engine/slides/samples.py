"""What decoded samples say of themselves, which counts for more than what a header says of them."""

import numpy as np

from cattctl.engine.slides.base import Pixels, Samples

JUDGED_SIDE = 64  # samples along each side that are looked at, at least
NEUTRAL = 128  # the chroma of grey
OVERSHOOT = 40  # levels outside 0 to 255. Compression alone gives less
FULL_SCALE = 65535


def holds_ycbcr(samples: Samples) -> bool | None:
    """Tell from three unconverted 8-bit components whether they are YCbCr or RGB. None if they could be either."""
    if samples.dtype != np.uint8 or samples.shape[2:] != (3,) or min(samples.shape[:2]) < 2:
        return None
    down, across = (max(1, side // JUDGED_SIDE) for side in samples.shape[:2])
    planes = np.moveaxis(samples[::down, ::across], 2, 0).astype(np.float32, order="C")
    # Zeros are padding, and would look like RGB.
    recorded = planes.any(0)
    if not recorded.any():
        return None
    luma, blue, red = planes[0][recorded], planes[1][recorded] - NEUTRAL, planes[2][recorded] - NEUTRAL
    converted = np.stack([luma + 1.402 * red, luma - 0.344 * blue - 0.714 * red, luma + 1.772 * blue])
    impossible = ((converted < -OVERSHOOT) | (converted > 255 + OVERSHOOT)).any(0)
    if impossible.mean() > 0.1:  # glass, taken for YCbCr, would be bluer than any blue
        return False
    glass = (luma > 200) & (np.abs(blue) <= 4) & (np.abs(red) <= 4)
    luma_detail, *chroma_detail = np.abs(np.diff(planes)).mean((1, 2))
    is_centred = max(abs(blue.mean()), abs(red.mean())) < 48
    if glass.mean() > 0.5 or (is_centred and luma_detail > 2 and max(chroma_detail) < 0.4 * luma_detail):
        return True  # in RGB, green has about as much detail as red
    return None


def bits_in_use(pieces: list[Samples], stated: int | None = None) -> int:
    """Tell how many of 16 bits a camera filled: 8, 10, 12, 14 or all, or an odd number that the file states too."""
    values = np.concatenate([piece.ravel() for piece in pieces] or [np.zeros(0, np.uint16)])
    values = values[(values > 0) & (values < FULL_SCALE)]  # the extremes may be fill, or opacity
    if not len(values):
        return stated if stated and 8 <= stated <= 16 else 16
    high, low = values >> 8, values & 255
    if (low == high).all() or not low.any():  # 8 bits that were widened, however dark
        return 16
    needed = int(np.percentile(values, 99.9)).bit_length()  # a few hot pixels do not count
    return max(8, needed if needed == stated else needed + needed % 2)


def stained_share(pixels: Pixels) -> float:
    """Estimate how much of a picture is tissue. Glass may be yellowed, but is neither pink nor dark with colour."""
    red, green, blue = np.moveaxis(pixels, -1, 0).astype(np.int16)
    darkest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    pink = np.minimum(red, blue) - green >= 8
    dense = (darkest < 180) & (brightest - darkest >= 12)
    return float(((pink | dense) & (brightest > 40)).mean()) if pixels.size else 0.0
