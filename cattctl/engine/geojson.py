"""Each tile with its evidence, as QuPath imports it."""

import json
from pathlib import Path

from cattctl.engine.heatmap import AGAINST, FOR
from cattctl.engine.layout import Layout
from cattctl.engine.scoring import Score, rounded


def write_tiles(layout: Layout, score: Score, path: Path) -> None:
    """A square for each tile, never a merged outline, which could touch itself. QuPath counts from the bounds."""
    against, favouring = (
        json.dumps({"name": f"{word} {score.prediction.replace(':', ' ')}", "color": colour})  # a colon parts classes
        for word, colour in (("against", AGAINST), ("for", FOR))
    )
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for number, (corner, evidence) in enumerate(zip(layout.coords - layout.corner, score.evidence, strict=True)):
            x, y = corner.tolist()
            right, bottom = x + layout.span, y + layout.span
            file.write(
                "," * bool(number) + '\n{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
                f"[[[{x},{y}],[{right},{y}],[{right},{bottom}],[{x},{bottom}],[{x},{y}]]]}},"
                f'"properties":{{"objectType":"tile","classification":{favouring if evidence > 0 else against},'
                f'"measurements":{{"evidence":{rounded(evidence)}}}}}}}'
            )
        file.write("\n]}\n")
