"""An open slide with its tissue found: the one road from a file to the pixels that an encoder sees."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cattctl.engine.grid import lay_grid, resolve_mpp
from cattctl.engine.manifest import Tiling, TissueRule
from cattctl.engine.overview import Overview, read_overview
from cattctl.engine.slides import open_slide
from cattctl.engine.slides.base import Pixels, Points, reading_order
from cattctl.engine.survey import tissue_tiles

THUMBNAIL = 1200  # pixels along the longer side


@dataclass(frozen=True)
class Layout:
    """What stays known of a slide after it is closed. `coords` and `span` are in level-0 pixels."""

    coords: Points
    span: int
    mpp: float | None = None
    reader: str | None = None
    thumbnail: Overview | None = None


class Tiles:
    """The tissue tiles of one slide, numbered by y and then x."""

    def __init__(
        self,
        path: Path,
        slide_mpp: float | None,
        tiling: Tiling,
        rule: TissueRule,
        checkpoint: Callable[[], None] = lambda: None,
        read_at_once: int = 1,
    ) -> None:
        with ExitStack() as cleanup:
            slide = cleanup.enter_context(open_slide(path))
            mpp = resolve_mpp(slide, slide_mpp)
            self.grid = grid = lay_grid(slide, mpp, tiling)
            thumbnail_scale = max(1, max(slide.bounds.width, slide.bounds.height) / THUMBNAIL)
            overview = read_overview(slide, min(rule.mpp / mpp, 1.5 * thumbnail_scale), checkpoint)
            self.origins = grid.origins(tissue_tiles(overview, mpp, grid, rule))
            thumbnail = overview.rescaled(max(thumbnail_scale, overview.scale))
            self.layout = Layout(grid.to_level0(self.origins), grid.level0_span, mpp, slide.reader, thumbnail)
            self.size, self._fill = tiling.size, slide.filler(grid.level, grid.span, read_at_once)
            self._cleanup = cleanup.pop_all()

    def __len__(self) -> int:
        return len(self.origins)

    def order(self) -> NDArray[np.intp]:
        """Tile numbers, in the order that decodes least."""
        return reading_order(self.origins)

    def keep(self, numbers: NDArray[np.intp]) -> None:
        """Forget every other tile."""
        self.origins = self.origins[numbers]
        self.layout = replace(self.layout, coords=self.layout.coords[numbers])

    def read(self, numbers: NDArray[np.intp], into: Pixels | None = None) -> Pixels:
        batch = np.empty((len(numbers), self.size, self.size, 3), np.uint8) if into is None else into
        self._fill(self.origins[numbers], batch)
        return batch

    def close(self) -> None:
        self._cleanup.close()
        del self._fill  # it holds the cache of decoded tiles

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
