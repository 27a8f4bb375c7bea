"""Which cells of the grid hold tissue."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.engine.grid import Grid
from cattctl.engine.manifest import TissueRule
from cattctl.engine.overview import Overview
from cattctl.engine.tissue import find_masks
from cattctl.errors import Rejected


def tissue_tiles(overview: Overview, mpp: float, grid: Grid, rule: TissueRule) -> NDArray[np.bool_]:
    """A (rows, columns) mask over the grid."""
    view = overview.rescaled(rule.mpp / mpp)
    mask = Image.fromarray(find_masks(np.asarray(view.image), rule).tissue.view(np.uint8) * 255)
    x, y = (grid.x * grid.downsample - view.x) / view.scale, (grid.y * grid.downsample - view.y) / view.scale
    step = grid.span * grid.downsample / view.scale
    box = (x, y, x + grid.columns * step, y + grid.rows * step)
    padded = mask.crop((0, 0, int(box[2]) + 1, int(box[3]) + 1))
    cover = np.asarray(padded.resize((grid.columns, grid.rows), Image.Resampling.BOX, box))
    keep: NDArray[np.bool_] = cover >= 255 * rule.min_cover
    if not keep.any():
        raise Rejected("no_tissue", "No stained tissue was found. Check that the scan covers the section.")
    return keep
