"""Where an image model looked for each label."""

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
            footer=["Yellow marks what speaks most for the label.", "It is not an outline of the finding."],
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
    """Return the picture with the label's map drawn on it."""
    return _overlay(picture, score.evidence_for(label), rule)


def _peak(attention: Attention) -> float:
    """Return the largest share, as a multiple of an even one."""
    return float(attention.max()) * len(attention)


def _overlay(picture: Image.Image, attention: Attention, rule: ImageRule) -> Image.Image:
    """Make the greyed picture glow where the attention is. An even map does not glow, and a nearly even one faintly."""
    excess = (attention * len(attention) - 1).clip(min=0)
    strength = excess / max(1, _peak(attention) - 1)

    border = (rule.resized - rule.size) // 2 / rule.resized
    left = round(picture.width * border)
    top = round(picture.height * border)
    seen = np.s_[top : picture.height - top, left : picture.width - left]
    grey = np.asarray(picture.convert("L").convert("RGB"), np.float32)
    height, width, _ = grey[seen].shape

    side = math.isqrt(len(attention))
    glow = Image.fromarray(strength.reshape(side, side)).resize((width, height), Image.Resampling.BILINEAR)
    opacity = GLOW_OPACITY * np.sqrt(np.asarray(glow))[..., None]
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
