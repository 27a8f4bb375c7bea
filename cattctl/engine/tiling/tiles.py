"""An open slide with its tissue found: the one road from a file to the pixels that an encoder sees."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import CheckCancelled, Pixels, Points
from cattctl.engine.bundle.manifest import Tiling, TissueRule
from cattctl.engine.slides import Slide, open_slide, reading_order
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.slides.slide import Fill, ceil_divide
from cattctl.engine.tiling.focus import is_blurred
from cattctl.engine.tiling.positions import TilePositions
from cattctl.engine.tiling.regions import Region
from cattctl.engine.tiling.tissue_map import TissueMap, unscored_share
from cattctl.errors import DecoderFailed, Rejected
from cattctl.limits import MAX_SPAN, require_bag_fits
from cattctl.results import Quality

FOCUS_SAMPLE = 256  # tiles, at most
LARGEST_CLOSE_UP = 1024  # pixels

# Shares of a slide's tiles, past which it is refused.
MOST_DAMAGED = 0.05
MOST_BLURRED = 0.95

Numbers = NDArray[np.intp]


def open_tiles(
    path: Path,
    tiling: Tiling,
    rule: TissueRule,
    *,
    slide_mpp: float | None = None,
    region: Region | None = None,
    check_cancelled: CheckCancelled = lambda: None,
    read_at_once: int = 1,
    decoders: Decoders | None = None,
) -> "Tiles":
    """Open a slide, find its tissue and lay the grid. Raise `Rejected` if it has no tiles to score.

    Args:
        path: The slide's file, or the folder of a DICOM series.
        tiling: The size, scale and colours of a tile.
        rule: What counts as tissue.
        slide_mpp: The slide's microns per pixel, in place of what its file states.
        region: A region of interest, outside which no tile is taken.
        check_cancelled: Called now and then. It may raise to stop the work.
        read_at_once: How many tiles all threads together will read at a time.
        decoders: The processes to decode in. Without them, the slide is decoded in this one.
    """
    with ExitStack() as cleanup:
        slide = decoders.open(path, check_cancelled) if decoders else open_slide(path)
        cleanup.enter_context(slide)
        tissue_map = TissueMap(slide, slide_mpp, tiling, rule, region, check_cancelled)
        tiles = Tiles(path, slide, tissue_map, tiling, read_at_once)
        cleanup.pop_all()
    return tiles


class Tiles:
    """The tissue tiles of one open slide, numbered by y and then x. Closing them closes the slide."""

    def __init__(self, path: Path, slide: Slide, tissue_map: TissueMap, tiling: Tiling, read_at_once: int) -> None:
        grid = tissue_map.grid
        quality = tissue_map.quality
        self._count_with_damaged = int(tissue_map.keep.sum()) + quality.damaged_tiles
        _require_intact(quality.damaged_tiles, self._count_with_damaged)
        tissue_map.require_tissue()

        self.path = path
        self.grid = grid
        self.size = tiling.size
        self.origins = grid.origins(tissue_map.keep)  # in pixels of the level that is read
        require_bag_fits(len(self))
        self.positions = TilePositions(
            coords=grid.to_level0(self.origins),
            span=grid.level0_span,
            mpp=tissue_map.mpp,
            reader=slide.reader,
            thumbnail=tissue_map.thumbnail,
            quality=quality,
            corner=(slide.bounds.x, slide.bounds.y),
            pitch=grid.pitch,
        )
        self._slide = slide
        self._is_open = True
        self._reading_close_ups = threading.Lock()  # several models' reports are written at once
        self._tiling = tiling
        self._normaliser = tissue_map.normaliser
        self._read_at_once = read_at_once
        self._quality = quality
        self._shares = tissue_map.shares[tissue_map.keep]  # of the section, that each tile holds
        self._damaged: set[int] = set()
        self._is_blurred: dict[int, bool] = {}  # for the tiles whose focus was judged
        self._fill = self._new_filler()

    def __len__(self) -> int:
        return len(self.origins)

    def order(self, numbers: Numbers | None = None) -> Numbers:
        """Return these tile numbers, or all of them, in the order that decodes least."""
        if numbers is None:
            return reading_order(self.origins, self._slide.band)
        return numbers[reading_order(self.origins[numbers], self._slide.band)]

    def keep(self, numbers: Numbers) -> None:
        """Forget every other tile, and number these afresh. Call it before any tile is filled."""
        self.origins = self.origins[numbers]
        self._shares = self._shares[numbers]
        self.positions = replace(self.positions, coords=self.positions.coords[numbers])

    def keep_at(self, coords: Points) -> None:
        """Keep a tile for each row of stored features, which lack the tiles that were damaged."""
        number_at = {(x, y): number for number, (x, y) in enumerate(self.positions.coords.tolist())}
        try:
            numbers = [number_at[x, y] for x, y in coords.tolist()]
        except KeyError:
            message = "The slide has changed since its features were made. Make them again."
            raise Rejected("unreadable", message) from None
        self.keep(np.array(numbers))

    def read(self, numbers: Numbers, into: Pixels | None = None) -> Pixels:
        """Return the pixels of these tiles. Raise `Rejected` if one is damaged."""
        batch = np.empty((len(numbers), self.size, self.size, 3), np.uint8) if into is None else into
        self._fill(self.origins[numbers], batch)
        self._normalise(batch)
        return batch

    def fill(self, numbers: Numbers, into: Pixels) -> None:
        """Read these tiles, and note for `finish` which are damaged or blurred. Any thread may call it."""
        try:
            self._fill(self.origins[numbers], into)
        except Rejected as error:
            self._find_damage(numbers, into, error)
            return
        is_judged = numbers % ceil_divide(len(self.origins), FOCUS_SAMPLE) == 0
        if is_judged.any():
            verdicts = is_blurred(into[is_judged], self._tiling.mpp)
            self._is_blurred.update(zip(numbers[is_judged].tolist(), verdicts.tolist(), strict=True))
        self._normalise(into)

    def finish(self, numbers: Numbers | None = None) -> tuple[NDArray[np.bool_], TilePositions]:
        """Return which of the filled tiles are intact, and where those lie. Raise `Rejected` if all is blurred.

        The positions carry the whole slide's quality. Every tile keeps its number, and may be filled again.
        """
        self._fill = self._new_filler()  # which frees the cache of decoded tiles
        is_intact = np.ones(len(self), bool)
        is_intact[list(self._damaged)] = False
        quality = self._final_quality(is_intact)
        if quality.blurred_share >= MOST_BLURRED:
            message = f"The focus check finds {quality.blurred_share:.0%} of the tissue blurred. Rescan the slide."
            raise Rejected("blurred", message)
        coords = self.positions.coords
        if numbers is not None:
            is_intact = is_intact[numbers]
            coords = coords[numbers]
        return is_intact, replace(self.positions, coords=coords[is_intact], quality=quality)

    def close_ups(self, corners: Points) -> list[Pixels | None]:
        """Read the tiles at these level-0 corners in full detail, for a report.

        A tile that cannot be read there gives None, since that is no reason to lose the score.
        """
        levels = self._slide.levels
        level0_span = self.positions.span
        level = next(number for number, each in enumerate(levels) if level0_span / each.downsample <= MAX_SPAN)
        downsample = levels[level].downsample
        span = round(level0_span / downsample)
        origins = (np.reshape(corners, (-1, 2)) / downsample).astype(np.int64)
        close_ups: list[Pixels | None] = [None] * len(origins)
        with self._reading_close_ups, suppress(Rejected, DecoderFailed):
            read = self._slide.tile_reader(level, span, min(span, LARGEST_CLOSE_UP))
            for index in range(len(origins)):
                with suppress(Rejected):
                    (close_ups[index],) = read(origins[index : index + 1])
        return close_ups

    def close(self) -> None:
        """Close the slide, and free its decoded tiles. A second call does nothing."""
        if self._is_open:
            self._is_open = False
            self._slide.close()
            del self._slide, self._fill

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_filler(self) -> Fill:
        return self._slide.tile_filler(self.grid.level, self.grid.span, self._read_at_once, self._tiling.icc)

    def _normalise(self, tiles: Pixels) -> None:
        if self._normaliser:
            self._normaliser.apply(tiles)

    def _find_damage(self, numbers: Numbers, into: Pixels, error: Rejected) -> None:
        """Fill the tiles one by one after a failure, to learn which of them are damaged."""
        if len(numbers) == 1:
            self._damaged.add(int(numbers[0]))
            _require_intact(self._quality.damaged_tiles + len(self._damaged), self._count_with_damaged, error)
            return
        for index in range(len(numbers)):
            self.fill(numbers[index : index + 1], into[index : index + 1])

    def _final_quality(self, is_intact: NDArray[np.bool_]) -> Quality:
        """Add what reading the tiles has shown to what the tissue map showed."""
        judged = max(1, len(self._is_blurred))
        blurred_share = round(sum(self._is_blurred.values()) / judged, 4)
        return replace(
            self._quality,
            damaged_tiles=self._quality.damaged_tiles + len(self._damaged),
            blurred_share=blurred_share,
            unscored_share=unscored_share(self._shares[is_intact], blurred_share),
        )


def _require_intact(damaged: int, tiles: int, cause: Exception | None = None) -> None:
    if damaged > MOST_DAMAGED * tiles:
        message = f"Over {MOST_DAMAGED:.0%} of its tiles are damaged. Copy the file again, or rescan the slide."
        raise Rejected("unreadable", message) from cause
