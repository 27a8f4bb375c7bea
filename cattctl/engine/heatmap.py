"""Each tile's evidence over the thumbnail, with a colour bar and a scale bar."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from cattctl.engine.layout import Layout
from cattctl.engine.overview import Overview
from cattctl.engine.result import Result
from cattctl.engine.scoring import Score
from cattctl.engine.slides.base import Pixels

AGAINST, NEUTRAL, FOR = (20, 90, 220), (250, 245, 200), (225, 25, 10)
INK = (30, 30, 30)
MARGIN, HEADER, FOOTER, MIN_WIDTH = 20, 72, 104, 760
BAR_WIDTH, BAR_HEIGHT = 360, 14
SMALLEST_MAP = 720  # a smaller thumbnail is enlarged


def draw_heatmap(layout: Layout, score: Score, result: Result) -> Image.Image:
    assert layout.thumbnail and layout.mpp
    view = layout.thumbnail
    if (enlargement := SMALLEST_MAP / max(view.image.size)) > 1:
        view = view.rescaled(view.scale / enlargement, Image.Resampling.BICUBIC)
    limit = colour_limit(score)
    picture = overlay(view, layout, score.evidence / limit)

    page = Image.new("RGB", (max(picture.width, MIN_WIDTH) + 2 * MARGIN, HEADER + picture.height + FOOTER), "white")
    page.paste(picture, ((page.width - picture.width) // 2, HEADER))
    draw, top = ImageDraw.Draw(page), HEADER + picture.height + 30
    call = f"{score.prediction}, probability {score.probabilities[score.prediction]:.3f}"
    doubts = ", ".join(reason.code for reason in result.reasons)
    write_line(draw, MARGIN, 12, result.slide, size=20)
    write_line(draw, MARGIN, 42, f"{call}  (review: {doubts})" if doubts else call, size=17)
    _colour_bar(page, top, score.prediction, limit)
    scale_bar(draw, page.width - MARGIN, top, view.scale * layout.mpp)
    write_line(
        draw, MARGIN, page.height - 24, f"Research software, not a medical device. Model: {result.model.name}", size=13
    )
    return page


def colour_limit(score: Score) -> float:
    """One extreme tile would otherwise turn all the others neutral."""
    return float(np.quantile(np.abs(score.evidence), 0.98)) or 1.0


def overlay(view: Overview, layout: Layout, strength: NDArray[np.float32]) -> Image.Image:
    """The stain is greyed, or its red and blue would read as evidence."""
    picture = view.image.convert("L").point(lambda grey: 60 + grey * 195 // 255).convert("RGB")
    picture.paste(layer := heat_layer(view, layout, strength, 0.7), mask=layer)
    return picture


def heat_layer(view: Overview, layout: Layout, strength: NDArray[np.float32], opacity: float) -> Image.Image:
    """In RGBA. `opacity` is that of the strongest tiles."""
    pixels, corners = np.zeros((*view.image.size[::-1], 4), np.uint8), layout.coords - (view.x, view.y)
    starts = np.rint(corners / view.scale).astype(int)
    ends = np.maximum(np.rint((corners + layout.span) / view.scale).astype(int), starts + 1)
    colours = np.column_stack([_colours(strength), 255 * opacity * np.interp(np.abs(strength), (0, 1), (3 / 7, 1))])
    for (left, top), (right, bottom), colour in zip(starts, ends, colours.astype(np.uint8), strict=True):
        pixels[top:bottom, left:right] = colour
    return Image.fromarray(pixels)


def _colours(strength: NDArray[np.floating]) -> Pixels:
    channels = [np.interp(strength, (-1, 0, 1), stops) for stops in zip(AGAINST, NEUTRAL, FOR, strict=True)]
    return np.stack(channels, -1).astype(np.uint8)


def _colour_bar(page: Image.Image, top: int, prediction: str, limit: float) -> None:
    page.paste(Image.fromarray(np.tile(_colours(np.linspace(-1, 1, BAR_WIDTH)), (BAR_HEIGHT, 1, 1))), (MARGIN, top))
    draw, below = ImageDraw.Draw(page), top + BAR_HEIGHT + 4
    write_line(draw, MARGIN, top - 22, f"A tile's share of the logit of {prediction:.40}")
    write_line(draw, MARGIN, below, f"{-limit:.2g} against")
    write_line(draw, MARGIN + BAR_WIDTH // 2, below, "0", anchor="ma")
    write_line(draw, MARGIN + BAR_WIDTH, below, f"for +{limit:.2g}", anchor="ra")


def scale_bar(draw: ImageDraw.ImageDraw, right: int, top: int, mpp: float) -> None:
    lengths = (step * 10**power for power in range(6) for step in (1, 2, 5))
    microns = max((length for length in lengths if length / mpp <= 260), default=1)
    draw.rectangle((right - round(microns / mpp) + 1, top + 4, right, top + 10), INK)
    write_line(draw, right, top + BAR_HEIGHT + 4, f"{microns / 1000:g} mm", anchor="ra")


def write_line(draw: ImageDraw.ImageDraw, x: int, y: int, text: str, size: int = 15, anchor: str = "la") -> None:
    draw.text((x, y), " ".join(text.split()), INK, ImageFont.load_default(size), anchor)
