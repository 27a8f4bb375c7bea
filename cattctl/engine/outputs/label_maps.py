"""Drawing what speaks most for each of an image's labels."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.head import Score
from cattctl.engine.outputs.contents import HEATMAP
from cattctl.engine.outputs.drawing import MARGIN, NOTICE, write_line
from cattctl.engine.outputs.label_answers import label_answers
from cattctl.files import Names
from cattctl.results import Result

GLOW = (255, 220, 0)
GLOW_OPACITY = 0.75  # at the peak
MOST_LIT = 0.15  # of the image. A map that lights more no longer points at anything
FULLY_LIT = 0.02  # of the image, so that one extreme patch does not dim all the others
UNSEEN_BRIGHTNESS = 0.45  # of the border that is cropped away before the model sees the image
COLUMNS = 3  # of panels on the sheet

# In pixels.
SIDE = 400  # the longer one of an image's small picture
HEADER = 60
FOOTER = 58

Attention = NDArray[np.float32]  # one label's share for each patch, row by row


def draw_label_maps(
    picture: Image.Image, overlays: Mapping[str, Image.Image], result: Result
) -> dict[str, Image.Image]:
    """Return a picture for each label, and a sheet of them all beside the image itself, by the names of their files."""
    assert result.probabilities and result.thresholds
    names = Names()
    panels = {}
    for label, answer in label_answers(result).items():
        panels[f"maps/{names.claim(label[:60])}.png"] = _panel(
            overlays[label],
            title=f"{label:.24}: {answer}",
            subtitle=f"probability {result.probabilities[label]:.3f}, threshold {result.thresholds[label]:.3f}",
            footer=["Yellow marks what speaks most for the label.", "That need not be the finding itself."],
        )

    codes = ", ".join(reason.code for reason in result.reasons)
    plain = _panel(
        picture,
        title=f"{result.slide:.36}",
        subtitle=f"review: {codes}" if codes else "",
        footer=[NOTICE, f"Model: {result.model.name}"],
    )
    return {**panels, HEATMAP: _sheet([plain, *panels.values()])}


def overlay(picture: Image.Image, score: Score, label: str, rule: ImageRule) -> Image.Image:
    """Return the picture with the label's map on it. The map fades as the label falls below its threshold."""
    probability = score.probabilities[label]
    threshold = score.thresholds[label]
    brightness = 1.0 if probability >= threshold else probability / threshold
    return _overlay(picture, score.evidence_for(label), rule, brightness)


def _glow(attention: Attention, width: int, height: int) -> NDArray[np.float32]:
    """Return each pixel's glow, from 0 to 1. An even map does not glow, and a nearly even one faintly."""
    side = math.isqrt(len(attention))
    even_shares = (attention * len(attention)).reshape(side, side)
    shares = np.asarray(Image.fromarray(even_shares).resize((width, height), Image.Resampling.BILINEAR))
    faintest, fullest = np.quantile(shares[::2, ::2], (1 - MOST_LIT, 1 - FULLY_LIT)).tolist()
    faintest = max(1, faintest)
    glow: NDArray[np.float32] = ((shares - faintest) / max(1, fullest - faintest)).clip(0, 1)
    return glow


def _overlay(picture: Image.Image, attention: Attention, rule: ImageRule, brightness: float = 1) -> Image.Image:
    """Make the greyed picture glow where the attention is highest."""
    border = (rule.resized - rule.size) // 2 / rule.resized
    left = round(picture.width * border)
    top = round(picture.height * border)
    seen = np.s_[top : picture.height - top, left : picture.width - left]
    grey = np.asarray(picture.convert("L").convert("RGB"), np.float32)
    height, width, _ = grey[seen].shape

    opacity = GLOW_OPACITY * brightness * _glow(attention, width, height)[..., None]
    pixels = grey * UNSEEN_BRIGHTNESS
    pixels[seen] = grey[seen] * (1 - opacity) + GLOW * opacity
    return Image.fromarray(pixels.astype(np.uint8))


def _panel(picture: Image.Image, title: str, subtitle: str, footer: list[str]) -> Image.Image:
    page = Image.new("RGB", (SIDE + 2 * MARGIN, HEADER + picture.height + FOOTER), "white")
    page.paste(picture, ((page.width - picture.width) // 2, HEADER))
    draw = ImageDraw.Draw(page)
    write_line(draw, MARGIN, 10, title, size=19)
    write_line(draw, MARGIN, 36, subtitle)
    footer_top = HEADER + picture.height + 6
    for number, line in enumerate(footer):
        write_line(draw, MARGIN, footer_top + 18 * number, line, size=13)
    return page


def _sheet(panels: list[Image.Image]) -> Image.Image:
    width, height = panels[0].size
    columns = min(COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    sheet = Image.new("RGB", (width * columns, height * rows), "white")
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        sheet.paste(panel, (column * width, row * height))
    return sheet
