"""One slide's report, for the pathologist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cattctl.aliases import Pixels, Points
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.head import Score, strongest_tiles
from cattctl.engine.outputs.colours import NEUTRAL, SLATE, Colour, Heat, negative_class, score_heat
from cattctl.engine.outputs.drawing import early_stop_notice
from cattctl.engine.outputs.heatmap import heat_grid, heat_layer
from cattctl.engine.outputs.html import render
from cattctl.engine.outputs.html.pictures import data_url
from cattctl.engine.outputs.html.scripts import policy_hash, script_of
from cattctl.engine.tiling.positions import TilePositions
from cattctl.engine.tiling.thumbnail import Thumbnail
from cattctl.results import Result, TopTile
from cattctl.version import VERSION

# It reads the tiles at these level-0 corners at full resolution, and gives None for one that cannot be read.
ReadCloseUps = Callable[[Points], list[Pixels | None]]


@dataclass(frozen=True)
class Gallery:
    """A row of tiles under a title."""

    title: str
    tiles: list[tuple[TopTile, str | None]]  # each with its close-up's URL


@dataclass(frozen=True)
class Viewer:
    """The part of a report that shows the slide itself. Its pictures are data URLs."""

    thumbnail: Thumbnail
    thumbnail_url: str
    heat_url: str
    colours: dict[str, Colour]
    galleries: list[Gallery]
    layout: dict[str, Any]  # what zoom.js needs, if the report is served


def slide_report(
    result: Result, manifest: Manifest | None, viewer: Viewer | None, page: str = "slide.html", **more: object
) -> str:
    """Return the page. It has no viewer for stored features, or for a slide that was not scored.

    Another `page` extends slide.html, and may take `more` values.
    """
    script = script_of("ruler.js", "viewer.js")
    return render(
        page,
        result=result,
        manifest=manifest,
        viewer=viewer,
        early_stop_notice=early_stop_notice(result),
        neutral=NEUTRAL,
        slate=SLATE,
        version=VERSION,
        script=script,
        script_hash=policy_hash(script),
        **more,
    )


def slide_viewer(positions: TilePositions, score: Score, read_close_ups: ReadCloseUps) -> Viewer:
    """Draw the heatmap's layer, and read the tiles that the report shows."""
    assert positions.thumbnail
    chosen = _tiles_to_show(positions, score)
    corners = np.array([(tile.x, tile.y) for tiles in chosen.values() for tile in tiles], np.int64)
    close_ups = iter(read_close_ups(corners))
    galleries = []
    for title, tiles in chosen.items():
        if tiles:
            galleries.append(Gallery(title, [(tile, _close_up_url(next(close_ups))) for tile in tiles]))

    heat = score_heat(score)
    layer = heat_layer(positions.thumbnail, positions, heat, opacity=1)
    layout = _layout(positions, heat, corners)
    thumbnail = positions.thumbnail
    return Viewer(thumbnail, data_url(thumbnail.image), data_url(layer), heat.colours, galleries, layout)


def _layout(positions: TilePositions, heat: Heat, shown: Points) -> dict[str, Any]:
    """Say where the thumbnail, the heat and the galleries' tiles lie, in level-0 pixels.

    The heat's layer is rounded to the thumbnail's pixels, which at full power would be far off. The grid is exact.
    """
    thumbnail = positions.thumbnail
    assert thumbnail
    grid = heat_grid(positions, heat)
    skipped_url = data_url(grid.skipped) if grid.skipped else None
    return {
        "mpp": positions.mpp,
        "thumbnail": {"x": thumbnail.x, "y": thumbnail.y, "width": thumbnail.image.width * thumbnail.scale},
        "grid": {"x": grid.x, "y": grid.y, "pitch": grid.pitch, "heat": data_url(grid.heat), "skipped": skipped_url},
        "tiles": shown.tolist(),
    }


def _tiles_to_show(positions: TilePositions, score: Score) -> dict[str, list[TopTile]]:
    """Return the tiles of each gallery, by its title."""
    if score.numbers:
        return {
            f"The tiles that speak most for {direction}": strongest_tiles(score.evidence_for(direction), positions)
            for direction in reversed(score.classes)
        }
    return {
        "The most suspicious tiles": _suspicious_tiles(positions, score),
        f"The tiles that speak most for {score.predicted_class}": score.top_tiles(positions),
    }


def _suspicious_tiles(positions: TilePositions, score: Score) -> list[TopTile]:
    """Return the tiles that speak most for a finding, if the prediction is that there is none."""
    if score.predicted_class != negative_class(score.classes):
        return []
    for_findings = np.delete(score.evidence, score.classes.index(score.predicted_class), axis=1)
    return strongest_tiles(for_findings.max(1), positions)


def _close_up_url(pixels: Pixels | None) -> str | None:
    return None if pixels is None else data_url(Image.fromarray(pixels))
