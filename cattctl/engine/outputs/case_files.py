"""The files of a case's result: its report, and a heatmap, a page and the tiles of each of its slides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from urllib.parse import quote

from PIL import Image

from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.head import Score
from cattctl.engine.outputs.colours import USUAL_SCALE
from cattctl.engine.outputs.contents import HEATMAP, REPORT, SLIDES, TILES, File, png, text
from cattctl.engine.outputs.geojson import write_tiles
from cattctl.engine.outputs.heatmap import draw_heatmap
from cattctl.engine.outputs.html.pictures import data_url
from cattctl.engine.outputs.html.slide import ReadCloseUps, slide_report, slide_viewer
from cattctl.engine.tiling.positions import TilePositions
from cattctl.results import CaseSlide, Result

PICTURE_SIDE = 900  # pixels, at most, of a heatmap in the case's report


@dataclass(frozen=True)
class SlideToDraw:
    """One of a case's slides, with the evidence of its own tiles."""

    slide: CaseSlide
    positions: TilePositions
    score: Score
    read_close_ups: ReadCloseUps


@dataclass(frozen=True)
class _Picture:
    """A slide's heatmap in its case's report, and the address of the slide's own page."""

    url: str
    link: str


def share_of(score: Score, tiles: Sequence[int]) -> list[Score]:
    """Return the case's score with each slide's evidence alone, given how many tiles each has."""
    scores = []
    for start, end in pairwise([0, *accumulate(tiles)]):
        # A tile's colour goes by its evidence times the number of tiles, which must stay that of the whole case.
        scale = (score.evidence_scale or USUAL_SCALE) * (end - start) / sum(tiles)
        scores.append(replace(score, evidence=score.evidence[start:end], evidence_scale=scale))
    return scores


def case_files(to_draw: Sequence[SlideToDraw], manifest: Manifest, result: Result) -> Iterator[File]:
    """Yield a case's files. Each is made only when it is asked for, so a failure to draw it is a failure to save."""
    pictures = {}
    for each in to_draw:
        positions = each.positions
        stem = f"{SLIDES}/{each.slide.slide}"
        if positions.span:
            yield f"{stem}.{TILES}", partial(write_tiles, positions, each.score)
        if not positions.thumbnail:  # stored features have none
            continue
        seen = _as_seen_from(each.slide, result)
        heatmap = draw_heatmap(positions, each.score, seen)
        yield f"{stem}.{HEATMAP}", png(heatmap)
        viewer = slide_viewer(positions, each.score, each.read_close_ups)
        yield f"{stem}.{REPORT}", text(slide_report(seen, manifest, viewer, "case_slide.html", case=result))
        pictures[each.slide.slide] = _Picture(_small_url(heatmap), "./" + quote(f"{stem}.{REPORT}"))
    yield REPORT, text(slide_report(result, manifest, None, "case.html", pictures=pictures))


def _as_seen_from(slide: CaseSlide, result: Result) -> Result:
    """Return the case's result with the title, the tiles and the quality of one of its slides."""
    return replace(
        result,
        slide=f"Slide {slide.slide} of case {result.slide}",
        tiles=slide.tiles,
        tiles_scored=slide.tiles,
        mpp=slide.mpp,
        quality=slide.quality,
    )


def _small_url(heatmap: Image.Image) -> str:
    small = heatmap.copy()
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE), Image.Resampling.LANCZOS)
    return data_url(small)
