"""Each tile with its evidence, as QuPath imports it."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from cattctl.aliases import Points
from cattctl.engine.bundle.tasks import rounded
from cattctl.engine.head import Score
from cattctl.engine.outputs.colours import SLATE, Colour, score_heat
from cattctl.engine.tiling.positions import TilePositions

GREY = (128, 128, 128)


def write_tiles(positions: TilePositions, score: Score, path: Path) -> None:
    """Write a square for each tile. They are never merged into an outline, which could touch itself."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for feature in chain(_scored_tiles(positions, score), _skipped_tiles(positions)):
            file.write(separator + feature)
            separator = ",\n"
        file.write("\n]}\n")


def _scored_tiles(positions: TilePositions, score: Score) -> Iterator[str]:
    """Yield each scored tile's JSON. It is put together as text, so what all tiles share is encoded only once."""
    heat = score_heat(score)
    columns = {"evidence": score.evidence_for(score.predicted_class)}
    if score.numbers:
        against, favouring = (json.dumps({"name": f"for {name}", "color": rgb}) for name, rgb in heat.colours.items())
    else:
        against, favouring = _classifications(score.predicted_class, heat.colours)
        columns |= {f"evidence for {name}": score.evidence_for(name) for name in score.classes}
    names = [json.dumps(name) for name in columns]
    rows = np.column_stack(list(columns.values()))
    outlines = _outlines(positions.coords, positions)
    for outline, colour, row in zip(outlines, heat.tile_colours().tolist(), rows, strict=True):
        classification = favouring if row[0] > 0 else against
        measurements = ",".join(f"{name}:{rounded(value)}" for name, value in zip(names, row, strict=True))
        yield _tile(outline, classification, colour, measurements)


def _skipped_tiles(positions: TilePositions) -> Iterator[str]:
    """Yield the JSON of each tile that an early stop left out. It has a class of its own, and no measurements."""
    if positions.skipped is None:
        return
    classification = json.dumps({"name": "not looked at", "color": SLATE})
    for outline in _outlines(positions.skipped, positions):
        yield _tile(outline, classification, list(SLATE), measurements="")


def _outlines(coords: Points, positions: TilePositions) -> Iterator[str]:
    corners = coords - positions.corner  # QuPath counts from the corner of the slide's bounds.
    for left, top in corners.tolist():
        right = left + positions.span
        bottom = top + positions.span
        yield f"[[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]]"


def _tile(outline: str, classification: str, colour: list[int], measurements: str) -> str:
    return (
        f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[{outline}]}},'
        f'"properties":{{"objectType":"tile","classification":{classification},"color":{colour},'
        f'"measurements":{{{measurements}}}}}}}'
    )


def _classifications(prediction: str, colours: dict[str, Colour]) -> tuple[str, str]:
    """Return QuPath's classes for the tiles against the prediction and for it, in the colours of the model's."""
    rivals = [colour for name, colour in colours.items() if name != prediction]
    name = prediction.replace(":", " ")  # In QuPath, a colon parts two classes.
    against = {"name": f"against {name}", "color": rivals[0] if len(rivals) == 1 else GREY}
    favouring = {"name": f"for {name}", "color": colours[prediction]}
    return json.dumps(against), json.dumps(favouring)
