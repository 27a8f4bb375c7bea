"""Where a slide's tissue is, and which cells of the grid hold it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.aliases import CheckCancelled, Icc
from cattctl.engine.bundle.manifest import Tiling, TissueRule
from cattctl.engine.slides import Slide
from cattctl.engine.tiling.grid import lay_grid, resolve_mpp
from cattctl.engine.tiling.morphology import Mask
from cattctl.engine.tiling.regions import Region
from cattctl.engine.tiling.stain import StainNormaliser
from cattctl.engine.tiling.thumbnail import Thumbnail, read_thumbnail
from cattctl.engine.tiling.tissue import Masks, find_masks
from cattctl.errors import Rejected
from cattctl.results import Quality

SHOWN_SIDE = 1200  # pixels along the longer side of the thumbnail that is shown to people


class TissueMap:
    """A slide's tissue, and the grid of tiles over it.

    Attributes:
        mpp: The slide's microns per pixel.
        grid: Where tiles may lie.
        thumbnail: The picture of the slide that heatmaps are drawn on.
        mask_thumbnail: The picture at the rule's mpp, over which the masks lie.
        tissue, ink, missed: The masks, as `tissue.Masks` describes them.
        normaliser: What normalises the stain of the slide's tiles, if the tiling asks for that.
        inside: The mask of the region of interest, if there is one.
        keep: The cells of the grid that are tiles, as (rows, columns).
        shares: The share of the section that each cell holds.
        quality: What is known of the slide's state before its tiles are read.
    """

    def __init__(
        self,
        slide: Slide,
        slide_mpp: float | None,
        tiling: Tiling,
        rule: TissueRule,
        region: Region | None = None,
        check_cancelled: CheckCancelled = lambda: None,
    ) -> None:
        self.mpp = resolve_mpp(slide, slide_mpp)
        self.grid = lay_grid(slide, self.mpp, tiling)
        self.thumbnail, self.mask_thumbnail = _read_thumbnails(slide, rule.mpp / self.mpp, check_cancelled)

        masks = find_masks(np.asarray(self.mask_thumbnail.image), rule)
        self.normaliser = None
        if tiling.normalised and masks.tissue.any():  # by all the tissue, so that a region cannot change a tile
            in_tiles_colours = self.mask_thumbnail
            if tiling.icc != "ignore":  # The tissue is always found in the scanner's own colours.
                _, in_tiles_colours = _read_thumbnails(slide, rule.mpp / self.mpp, check_cancelled, tiling.icc)
            self.normaliser = StainNormaliser.fit(np.asarray(in_tiles_colours.image), masks.tissue)
        self.inside = region.mask(self.mask_thumbnail, slide.bounds) if region else None
        if self.inside is not None:
            masks = Masks(*(mask & self.inside for mask in masks))
        self.tissue, self.ink, self.missed = masks

        lost = self._cells_with_holes()
        lost_beyond_grid = slide.lost_area // self.grid.level0_span**2
        self.keep = (self._cover(self.tissue) >= 255 * rule.min_cover) & ~lost
        self.shares = self._shares_of_section(lost, lost_beyond_grid)

        tissue_pixels = int(np.count_nonzero(self.tissue))
        ink_pixels = int(np.count_nonzero(self.ink))
        self.quality = Quality(
            tissue_mm2=round(tissue_pixels * rule.mpp**2 / 1e6, 3),
            ink_mm2=round(ink_pixels * rule.mpp**2 / 1e6, 3),
            ink_share=round(ink_pixels / max(tissue_pixels + ink_pixels, 1), 4),
            damaged_tiles=int(lost.sum()) + lost_beyond_grid,
            stated_magnification=slide.magnification if slide_mpp is None else None,
            in_roi=region is not None,
            unscored_share=unscored_share(self.shares[self.keep]),
        )

    def require_tissue(self) -> None:
        """Refuse a slide that has no tiles, and say why it has none."""
        if self.keep.any():
            return
        if self.quality.in_roi:
            raise Rejected("no_tissue", "No tissue lies in the region of interest. Check that it is this slide's.")
        if self.quality.ink_share > 0.5:
            raise Rejected("no_tissue", "No tissue is left once pen ink is left out. Clean the slide and rescan it.")
        raise Rejected("no_tissue", "No stained tissue was found. Check that the scan covers the section.")

    def _shares_of_section(self, lost: Mask, lost_beyond_grid: int) -> NDArray[np.float64]:
        """Return the share of the section that each cell holds. The rest lies beyond the grid."""
        section = self.tissue | self.missed
        cover = self._cover(section) / 255
        # These three areas are in cells. Nothing shows that a damaged cell was not full of tissue.
        seen = np.count_nonzero(section) / (self.grid.pitch / self.mask_thumbnail.scale) ** 2
        unread = (1 - cover[lost]).sum() + lost_beyond_grid
        whole = max(seen + unread, cover.sum(), 1e-9)
        shares: NDArray[np.float64] = cover / whole
        return shares

    def _cover(self, mask: Mask) -> NDArray[np.uint8]:
        """Measure how much of each cell the mask covers, from 0 to 255."""
        grid = self.grid
        thumbnail = self.mask_thumbnail
        step = grid.pitch / thumbnail.scale
        left = (grid.x * grid.downsample - thumbnail.x) / thumbnail.scale
        top = (grid.y * grid.downsample - thumbnail.y) / thumbnail.scale
        right = left + grid.columns * step
        bottom = top + grid.rows * step
        padded = Image.fromarray(mask).convert("L").crop((0, 0, int(right) + 1, int(bottom) + 1))
        return np.asarray(padded.resize((grid.columns, grid.rows), Image.Resampling.BOX, (left, top, right, bottom)))

    def _cells_with_holes(self) -> Mask:
        """Mark the cells where the thumbnail could not be read. They are damaged, and may have held tissue."""
        grid = self.grid
        lost = np.zeros((grid.rows, grid.columns), bool)
        for x, y, width, height in self.mask_thumbnail.holes:
            corners = np.array([[x, y], [x + width, y + height]])
            start, end = (corners / grid.downsample - (grid.x, grid.y)) / grid.span
            left, top = np.floor(start).astype(int).clip(0)
            right, bottom = np.ceil(end).astype(int).clip(0)
            lost[top:bottom, left:right] = True
        return lost


def unscored_share(tile_shares: NDArray[np.float64], blurred_share: float = 0) -> float:
    """Return the share of a section that lies in no sharp, scored tile, given the share that each scored tile holds."""
    scored = float(tile_shares.sum()) * (1 - blurred_share)
    return round(max(0.0, 1 - scored), 4)


def _read_thumbnails(
    slide: Slide, mask_scale: float, check_cancelled: CheckCancelled, icc: Icc = "ignore"
) -> tuple[Thumbnail, Thumbnail]:
    """Read the slide once, for the thumbnail that is shown and for the one that the masks are found in."""
    shown_scale = max(1, max(slide.bounds.width, slide.bounds.height) / SHOWN_SIDE)
    coarsest = min(mask_scale, 1.5 * shown_scale)
    thumbnail = read_thumbnail(slide, coarsest, check_cancelled, icc)
    # The masks keep the level's own downsample, since a model's tiles must be chosen as they were in its training.
    shown = _in_true_place(thumbnail, slide, slide.coarsest_level(coarsest))
    return shown.rescaled(max(shown_scale, shown.scale)), thumbnail.rescaled(mask_scale)


def _in_true_place(thumbnail: Thumbnail, slide: Slide, level: int) -> Thumbnail:
    """Place a thumbnail by its level's exact downsample, or the far end of a long slide would drift from its heat."""
    across, down = slide.exact_downsample(level)
    along_long_side = across if slide.levels[0].width > slide.levels[0].height else down
    stretch = along_long_side / slide.levels[level].downsample
    return replace(thumbnail, x=thumbnail.x * stretch, y=thumbnail.y * stretch, scale=thumbnail.scale * stretch)
