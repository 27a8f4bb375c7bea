"""Whether an endoscopy frame can be judged at all.

The frame is measured as the model sees it, so neither the rules nor their cost depend on the camera's resolution.
Measures are taken in small blocks and summed up by a quantile, which text or an inset picture cannot move far.
docs/researcher/frames.md gives the rules, and benchmarks/frame_quality.py tests them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Pixels
from cattctl.results import Reason

MESSAGES = {
    "dark": "The frame is too dark to judge. Check the light, and that the scope's view fills the frame.",
    "glare": "Much of the frame is burnt out. Move the scope back from the wall, or turn the light down.",
    "blank": (
        "The frame is nearly all one colour. The lens may be against the wall. "
        "If not, check the light, and the bit depth that the frame was saved in."
    ),
    "blurred": "The frame is blurred. Hold the scope still, wash the lens, and take it again.",
    "bgr": "Red and blue seem to be swapped. Give RGB: for a frame from OpenCV, pass frame[..., ::-1].",
}
CODES = tuple(MESSAGES)

LEAST_BRIGHTNESS = 50
MOST_BURNT = 0.25
LEAST_CONTRAST = 24
LEAST_SHARPNESS = 0.1


@dataclass(frozen=True)
class Measures:
    """What is measured of a frame."""

    brightness: float
    burnt_share: float
    contrast: float
    sharpness: float
    blueness: float


def find_faults(pixels: Pixels) -> list[Reason]:
    """Return the reasons why a frame cannot be judged. `pixels` is the RGB square that the model sees."""
    return [Reason(code, MESSAGES[code]) for code in _codes(measure(pixels))]


def measure(pixels: Pixels) -> Measures:
    """Measure the middle of the frame."""
    side = len(pixels)
    middle = slice(side // 5, side * 4 // 5, 2)
    red, green, blue = np.moveaxis(pixels[middle, middle], 2, 0).astype(np.float32, order="C")
    darkest, brightest = np.percentile([red, green, blue], (1, 99), axis=(1, 2))
    return Measures(
        brightness=float(brightest.max()),
        burnt_share=float((green > 245).mean()),
        contrast=float((brightest - darkest).max()),
        sharpness=_bend(green, 1) / (_bend(green, 4) + 1),
        blueness=float(np.median(blue - red)),
    )


def _bend(plane: NDArray[np.float32], step: int) -> float:
    return float(np.abs(plane[2 * step :] - 2 * plane[step:-step] + plane[: -2 * step]).mean())


def _codes(measures: Measures) -> list[str]:
    if measures.brightness < LEAST_BRIGHTNESS:
        return ["dark"]
    if measures.burnt_share > MOST_BURNT:
        return ["glare"]
    if measures.contrast < LEAST_CONTRAST:
        return ["blank"]
    if measures.sharpness < LEAST_SHARPNESS:
        return ["blurred"]
    return ["bgr"] if measures.blueness > 40 else []
