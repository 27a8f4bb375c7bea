"""Normalising a slide's stain."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cattctl.engine.tiling.stain import DENSITY_OF_LEVEL, LARGEST_FACTOR, USUAL_DENSITIES, StainNormaliser

EVERYWHERE = np.ones((16, 16), bool)
TEXTURE = np.random.default_rng(0).uniform(0.5, 1.5, (16, 16, 1))


def section(strengths):
    densities = TEXTURE / TEXTURE.mean() * USUAL_DENSITIES * strengths
    return (256 * np.exp(-densities) - 1).round().astype(np.uint8)


def normalised(pixels, tissue=EVERYWHERE):
    tiles = pixels[None].copy()
    StainNormaliser.fit(pixels, tissue).apply(tiles)
    return tiles[0]


@given(st.tuples(*[st.floats(0.5, 2)] * 3))
def test_any_tint_gives_the_same_tiles(strengths):
    np.testing.assert_allclose(normalised(section(strengths)).astype(int), section(1), atol=2)


def test_glass_stays_white_and_does_not_count():
    pixels = section(1.5)
    beside_glass = np.vstack([pixels, np.full_like(pixels, 255)])
    result = normalised(beside_glass, np.vstack([EVERYWHERE, ~EVERYWHERE]))
    assert (result[:16] == normalised(pixels)).all() and (result[16:] == 255).all()


def test_a_faded_slide_is_not_made_to_look_sound():
    densities = DENSITY_OF_LEVEL[normalised(section(0.1))].mean((0, 1))
    np.testing.assert_allclose(densities / USUAL_DENSITIES, 0.1 * LARGEST_FACTOR, atol=0.01)
