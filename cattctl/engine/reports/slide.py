"""One slide's report, for the pathologist."""

import base64
import hashlib
import io
from dataclasses import dataclass
from importlib.resources import files

from PIL import Image

from cattctl.engine.heatmap import AGAINST, FOR, NEUTRAL, colour_limit, heat_layer
from cattctl.engine.layout import Layout
from cattctl.engine.manifest import Manifest
from cattctl.engine.overview import Overview
from cattctl.engine.reports import render
from cattctl.engine.result import Result
from cattctl.engine.scoring import Score
from cattctl.engine.slides.base import Pixels
from cattctl.version import VERSION


@dataclass(frozen=True)
class View:
    """Pictures are data URLs."""

    overview: Overview
    slide: str
    heat: str
    close_ups: list[str | None]  # of the result's top tiles


def view_of(layout: Layout, score: Score, close_ups: list[Pixels | None]) -> View:
    assert layout.thumbnail
    heat = heat_layer(layout.thumbnail, layout, score.evidence / colour_limit(score), opacity=1)
    tiles = [None if pixels is None else _url(Image.fromarray(pixels)) for pixels in close_ups]
    return View(layout.thumbnail, _url(layout.thumbnail.image), _url(heat), tiles)


def slide_report(result: Result, manifest: Manifest | None, view: View | None) -> str:
    colours = ", ".join(f"rgb{colour}" for colour in (AGAINST, NEUTRAL, FOR))
    script = (files(__package__) / "viewer.js").read_text("utf-8")
    only_script = "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    fixed = {"colours": colours, "version": VERSION, "script": script, "script_hash": only_script}
    return render("slide.html", result=result, manifest=manifest, view=view, **fixed)


def _url(image: Image.Image) -> str:
    kind = "png" if image.mode == "RGBA" else "jpeg"
    image.save(data := io.BytesIO(), kind, quality=90, compress_level=3)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
