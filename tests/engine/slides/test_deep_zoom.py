"""A slide as Deep Zoom's tiles."""

import io
from itertools import product

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from cattctl import CattctlError, DeepZoom, UsageError
from cattctl.engine.bundle.manifest import Tiling, TissueRule
from cattctl.engine.slides import Box, Level, Slide
from cattctl.engine.slides.decoding.resample import resample
from cattctl.engine.slides.deep_zoom import BLOCK, OVERLAP, TILE, ZoomPyramid
from cattctl.engine.tiling.tissue_map import TissueMap
from tests.helpers import tissue, write_slide

SQUARE = 12  # pixels of the zoom's level that is tested


class Drawn(Slide):
    """A white slide of any size with one black square. Its levels state their downsamples as OpenSlide's do."""

    def __init__(self, size, corner, downsamples):
        self.bounds = Box(*corner, size[0] - corner[0], size[1] - corner[1])
        self.downsamples = downsamples
        sizes = [(int(size[0] / down), int(size[1] / down)) for down in downsamples]
        self.levels = [Level(*each, float(np.divide(size, each).mean())) for each in sizes]
        self.square = (0, 0, 0)
        self.spans = []

    def filler(self, level, span, at_once=1):
        def covered(origin, start):
            edges = (origin + np.arange(span + 1)) * self.downsamples[level]
            return np.diff(edges.clip(start, start + self.square[2])) / self.downsamples[level]

        def fill(origins, batch):
            ((x, y),) = origins
            grey = np.full((span, span, 3), 255, np.uint8)
            down, across = covered(y, self.square[1]), covered(x, self.square[0])
            part = np.outer(down[down > 0], across[across > 0])
            grey[np.ix_(down > 0, across > 0)] = np.rint(255 * (1 - part))[..., None]
            resample(grey, batch[0])

        self.spans.append(span)
        return fill

    def close(self):
        pass


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    size=st.tuples(st.integers(20_000, 150_000), st.integers(3_000, 9_000)),
    corner=st.tuples(st.integers(0, 900), st.integers(0, 900)),
    downsamples=st.sampled_from([(1, 4, 16), (1, 2, 8, 32), (1, 3, 9, 27), (1, 2.5, 6.25, 15.625)]),
    scale=st.sampled_from([1, 2, 4, 8, 16, 32]),
)
def test_the_far_corner_of_a_long_slide_is_in_its_place_at_every_level(size, corner, downsamples, scale):
    slide = Drawn(size, corner, downsamples)
    pyramid = ZoomPyramid(slide)
    # The square is in the middle of the last tile that has room for it.
    extent = np.array(slide.bounds[2:]) // scale
    cell = (extent - 4 * SQUARE) // TILE
    place = cell * TILE + SQUARE + 0.3
    slide.square = (*(corner + place * scale), SQUARE * scale)
    tile = pyramid.tile(pyramid.levels[-1] - scale.bit_length() + 1, *cell.tolist())
    ink = 255 - np.asarray(tile, float)[..., 0]
    centre = [np.average(np.arange(len(sums)) + 0.5, weights=sums) for sums in (ink.sum(0), ink.sum(1))]
    found = np.maximum(cell * TILE - OVERLAP, 0) + centre
    # Where the downsample is no whole number, only the level's rounded size tells it.
    is_whole = all(down == int(down) for down in downsamples)
    assert found == pytest.approx(place + SQUARE / 2, abs=0.1 if is_whole else 1)


def test_the_far_end_of_a_needle_core_s_thumbnail_is_in_its_place():
    slide = Drawn((100_000, 8_031), (0, 0), (1, 32))
    slide.square = (99_000, 4_000, 400)
    thumbnail = TissueMap(slide, 0.25, Tiling(224, 0.5), TissueRule()).thumbnail
    ink = (255 - np.asarray(thumbnail.image, float)[..., 0]).sum(0)
    middle = thumbnail.x + thumbnail.scale * np.average(np.arange(len(ink)) + 0.5, weights=ink)
    assert middle == pytest.approx(99_200, abs=thumbnail.scale / 2)


def test_a_slide_with_no_pyramid_is_read_in_small_blocks_and_lacks_its_coarse_levels():
    slide = Drawn((100_000, 80_000), (0, 0), [1])
    pyramid = ZoomPyramid(slide)
    assert pyramid.levels == [13, 14, 15, 16, 17]
    assert pyramid.tile(14, 1, 1).size == (512, 512) and max(slide.spans) < 1.5 * BLOCK


def test_the_tiles_are_those_of_openslide_s_deep_zoom_and_never_the_label(tmp_path):
    path = write_slide(tmp_path / "a.svs", tissue(1100, 700))
    label = np.full((400, 400, 3), (0, 255, 0), np.uint8)
    tifffile.imwrite(path, label, append=True, subfiletype=1, description="Aperio\nlabel 400x400", metadata=None)
    theirs = DeepZoomGenerator(openslide.OpenSlide(path), TILE, OVERLAP)
    with DeepZoom(path) as slide:
        levels = slide.describe()["levels"]
        assert levels == [9, 10, 11] and theirs.level_count == 12
        for level in levels:
            for cell in product(*map(range, theirs.level_tiles[level])):
                tile = np.asarray(Image.open(io.BytesIO(slide.tile(level, *cell))), int)
                wanted = np.asarray(theirs.get_tile(level, cell))
                assert np.abs(tile - wanted).mean() < np.abs(tile - np.roll(wanted, 1, 1)).mean() / 1.5
        for beyond in ((12, 0, 0), (8, 0, 0), (11, 3, 0), (11, 0, -1), (11, 10**30, 0)):
            with pytest.raises(UsageError, match=r"no (level|tile)"):
                slide.tile(*beyond)
    with pytest.raises(CattctlError, match="closed"):
        slide.tile(11, 0, 0)
