"""Each tile's evidence over the slide's thumbnail, with a key and a scale bar."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from cattctl.aliases import Pixels, Points
from cattctl.engine.head import Score
from cattctl.engine.outputs.colours import SLATE, Heat, score_heat, shades
from cattctl.engine.outputs.drawing import HEADER, MARGIN, MIN_WIDTH, NOTICE, draw_scale_bar, write_header, write_line
from cattctl.engine.outputs.wording import word_numbers
from cattctl.engine.tiling.positions import TilePositions
from cattctl.engine.tiling.thumbnail import Thumbnail
from cattctl.results import Result

OPACITY = 0.7  # of the strongest tiles
FAINTEST = 3 / 7  # the opacity of a tile with no evidence, as a share of the strongest tiles'
HATCH_OPACITY = 0.85  # as such a share too

# In pixels.
FOOTER = 68  # without the rows of the key
KEY_ROW = 22
BAR_WIDTH = 140
BAR_HEIGHT = 14
SMALLEST_MAP = 720  # A smaller thumbnail is enlarged.
HATCH_PERIOD = 10  # from one stripe to the next, over the tiles that were not looked at
HATCH_STRIPE = 3


@dataclass(frozen=True)
class HeatGrid:
    """RGBA pictures with a pixel for each cell of a slide's grid. `x`, `y` and `pitch` are in level-0 pixels."""

    x: int
    y: int
    pitch: float
    heat: Image.Image
    skipped: Image.Image | None  # opaque where an early stop left a tile out


def draw_heatmap(positions: TilePositions, score: Score, result: Result) -> Image.Image:
    """Draw heatmap.png for a scored slide."""
    assert positions.thumbnail and positions.mpp
    thumbnail = positions.thumbnail
    enlargement = SMALLEST_MAP / max(thumbnail.image.size)
    if enlargement > 1:
        thumbnail = thumbnail.rescaled(thumbnail.scale / enlargement, Image.Resampling.BICUBIC)
    heat = score_heat(score)
    picture = overlay(thumbnail, positions, heat)

    width = max(picture.width, MIN_WIDTH) + 2 * MARGIN
    key_rows = len(heat.colours) + (1 if result.stopped_early else 0)
    height = HEADER + picture.height + FOOTER + KEY_ROW * key_rows
    page = Image.new("RGB", (width, height), "white")
    page.paste(picture, ((width - picture.width) // 2, HEADER))

    draw = ImageDraw.Draw(page)
    write_header(draw, result.slide, _describe_prediction(score, result))
    key_top = HEADER + picture.height + 32
    _draw_key(page, key_top, heat)
    if result.stopped_early:
        _draw_key_of_skipped(page, key_top + KEY_ROW * len(heat.colours), result)
    draw_scale_bar(draw, width - MARGIN, key_top, thumbnail.scale * positions.mpp)
    write_line(draw, MARGIN, height - 24, f"{NOTICE} Model: {result.model.name}", size=13)
    return page


def overlay(thumbnail: Thumbnail, positions: TilePositions, heat: Heat) -> Image.Image:
    """Lay the tiles' colours over the thumbnail. The stain is greyed, or its red and blue would read as evidence."""
    lightened = thumbnail.image.convert("L").point(lambda grey: 60 + grey * 195 // 255)
    picture = lightened.convert("RGB")
    layer = heat_layer(thumbnail, positions, heat, OPACITY)
    picture.paste(layer, mask=layer)
    return picture


def heat_layer(thumbnail: Thumbnail, positions: TilePositions, heat: Heat, opacity: float) -> Image.Image:
    """Return the tiles' colours as an RGBA picture of the thumbnail's size. `opacity` is that of the strongest."""
    colours = _tile_colours(heat, opacity)
    pixels = np.zeros((thumbnail.image.height, thumbnail.image.width, 4), np.uint8)
    if positions.skipped is not None:
        hatching = _hatching(thumbnail.image.size, opacity)
        for square in _squares(thumbnail, positions.skipped, positions.span):
            pixels[square] = hatching[square]
    for square, colour in zip(_squares(thumbnail, positions.coords, positions.span), colours, strict=True):
        pixels[square] = colour
    return Image.fromarray(pixels)


def heat_grid(positions: TilePositions, heat: Heat) -> HeatGrid:
    """Return the tiles' colours on their own grid, from the first row and column that has tissue to the last."""
    pitch = positions.pitch or positions.span
    skipped = positions.skipped
    tissue = positions.coords if skipped is None else np.concatenate([positions.coords, skipped])
    corner = tissue.min(0)
    width, height = np.rint((tissue.max(0) - corner) / pitch).astype(int) + 1

    def picture(coords: Points, colours: Pixels | int) -> Image.Image:
        columns, rows = np.rint((coords - corner) / pitch).astype(int).T
        pixels = np.zeros((height, width, 4), np.uint8)
        pixels[rows, columns] = colours
        return Image.fromarray(pixels)

    x, y = corner.tolist()
    scored = picture(positions.coords, _tile_colours(heat, opacity=1))
    return HeatGrid(x, y, pitch, scored, None if skipped is None else picture(skipped, 255))


def _tile_colours(heat: Heat, opacity: float) -> Pixels:
    """Return a row of RGBA for each tile. `opacity` is that of the strongest."""
    alphas = 255 * opacity * np.interp(heat.strength, (0, 1), (FAINTEST, 1))
    return np.column_stack([heat.tile_colours(), alphas]).astype(np.uint8)


def _squares(thumbnail: Thumbnail, coords: Points, span: int) -> list[tuple[slice, slice]]:
    """Return the rows and the columns of the thumbnail that each tile covers."""
    corners = coords - (thumbnail.x, thumbnail.y)
    starts = np.rint(corners / thumbnail.scale).astype(int).clip(0)
    ends = np.rint((corners + span) / thumbnail.scale).astype(int)
    ends = np.maximum(ends, starts + 1)  # Every tile gets a pixel.
    return [np.s_[top:bottom, left:right] for left, top, right, bottom in np.hstack([starts, ends]).tolist()]


def _hatching(size: tuple[int, int], opacity: float) -> Pixels:
    """Return RGBA stripes. Tissue left plain would pass for tissue in which the model found nothing."""
    width, height = size
    y, x = np.ogrid[:height, :width]
    # The gaps are white, or the stripes would vanish on dark tissue.
    pixels = np.full((height, width, 4), 255, np.uint8)
    pixels[(x + y) % HATCH_PERIOD < HATCH_STRIPE, :3] = SLATE
    pixels[..., 3] = round(255 * opacity * HATCH_OPACITY)
    return pixels


def _describe_prediction(score: Score, result: Result) -> str:
    if wording := word_numbers(result):
        line = ", ".join(wording)
    else:
        name = score.predicted_class
        line = f"{name}, probability {score.probabilities[name]:.3f}, threshold {score.thresholds[name]:.3f}"
    if result.stopped_early:
        line += f", from {result.tiles_scored:,} of {result.tiles:,} tiles"
    if result.slides:
        line = f"The whole case: {line}"
    codes = ", ".join(dict.fromkeys(reason.code for reason in result.reasons))
    return f"{line}  (review: {codes})" if codes else line


def _draw_key(page: Image.Image, top: int, heat: Heat) -> None:
    draw = ImageDraw.Draw(page)
    write_line(draw, MARGIN, top - 24, "A tile's evidence, from none to strong, on this model's one scale")
    for row, (name, colour) in enumerate(heat.colours.items()):
        bar = np.tile(shades(colour, np.linspace(0, 1, BAR_WIDTH)), (BAR_HEIGHT, 1, 1))
        bar_top = top + KEY_ROW * row
        page.paste(Image.fromarray(bar), (MARGIN, bar_top))
        write_line(draw, MARGIN + BAR_WIDTH + 8, bar_top - 2, f"for {name:.36}")


def _draw_key_of_skipped(page: Image.Image, top: int, result: Result) -> None:
    stripes = Image.fromarray(_hatching((BAR_WIDTH, BAR_HEIGHT), opacity=1))
    page.paste(stripes, (MARGIN, top), mask=stripes)
    label = f"not looked at: {result.tiles - result.tiles_scored:,} tiles (stopped early)"
    write_line(ImageDraw.Draw(page), MARGIN + BAR_WIDTH + 8, top - 2, label)
