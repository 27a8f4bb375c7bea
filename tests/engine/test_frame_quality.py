"""Which endoscopy frames cannot be judged."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from benchmarks import spoiled_frames
from cattctl.engine.bundle.manifest import ImageRule
from cattctl.engine.frame_quality import CODES, find_faults, measure
from cattctl.engine.images import fitted

# The colour of the mucosa, and how strongly its pattern shows in red, green and blue.
WHITE_LIGHT = (190, 105, 90), (0.1, 0.25, 0.25)
NARROW_BAND = (105, 105, 90), (0.12, 0.25, 0.25)
DYE = (45, 110, 150), (0.5, 0.2, 0.18)
FAULTS = [
    (spoiled_frames.blurred, "blurred"),
    (spoiled_frames.smeared, "blurred"),
    (spoiled_frames.darkened, "dark"),
    (spoiled_frames.burnt_out, "glare"),
    (spoiled_frames.dazzled, "glare"),
    (spoiled_frames.as_bgr, "bgr"),
]


def mucosa(colour, strengths, side=256):
    """Return a round view of a pattern that has detail at every scale, as a photograph has."""
    frequencies = np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side)))
    noise = np.fft.fft2(np.random.default_rng(0).standard_normal((side, side)))
    pattern = np.fft.ifft2(noise / np.maximum(frequencies, 0.01) ** 1.3).real
    pixels = colour * np.exp(pattern[..., None] / pattern.std() * strengths)
    pixels[np.hypot(*np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]) > 1.1] = 0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


SHARP = mucosa(*WHITE_LIGHT)


def codes_of(image, size=224):
    return [fault.code for fault in find_faults(fitted(image, ImageRule(size, size, "bicubic")))]


def dressed(image):
    """Return the frame as it is, under text and an inset, and on a 1080p screen."""
    rng = np.random.default_rng(0)
    overlaid = spoiled_frames.with_text(spoiled_frames.with_inset(image, rng, SHARP), rng)
    return [image, overlaid, spoiled_frames.on_screen(image, rng, SHARP)]


@pytest.mark.parametrize("light", [WHITE_LIGHT, NARROW_BAND, DYE])
def test_a_good_frame_passes_in_any_light_and_on_any_screen(light):
    assert [codes_of(image) for image in dressed(mucosa(*light))] == [[], [], []]


@pytest.mark.parametrize(("spoil", "code"), FAULTS)
def test_sharp_text_and_insets_hide_no_fault(spoil, code):
    spoiled = spoil(SHARP, np.random.default_rng(0))
    assert [codes_of(image)[:1] for image in dressed(spoiled)] == [[code]] * 3


def test_a_lens_against_the_wall_is_blank_or_at_least_blurred():
    plain, *others = dressed(spoiled_frames.against_the_wall(SHARP, np.random.default_rng(0)))
    assert codes_of(plain) == ["blank"]
    assert all(codes_of(image) in (["blank"], ["blurred"]) for image in others)


def test_a_swap_shows_in_narrow_band_light_and_a_grey_frame_has_none():
    assert codes_of(spoiled_frames.as_bgr(mucosa(*NARROW_BAND), None)) == ["bgr"]
    assert codes_of(SHARP.convert("L").convert("RGB")) == []


@pytest.mark.parametrize("size", [128, 384])
def test_blur_is_judged_alike_at_other_sizes(size):
    assert codes_of(SHARP, size) == []
    assert codes_of(spoiled_frames.blurred(SHARP, np.random.default_rng(0)), size) == ["blurred"]


def test_an_inset_does_not_stand_in_for_a_view_that_has_gone_black():
    screen = spoiled_frames.on_screen(Image.new("RGB", SHARP.size), np.random.default_rng(0), SHARP)
    assert codes_of(screen)[0] == "dark"


@given(st.sampled_from([16, 33, 112, 224]), st.lists(st.tuples(*[st.integers(0, 223)] * 4), max_size=3))
def test_any_lit_area_can_be_measured(size, boxes):
    image = Image.new("RGB", (224, 224))
    for left, top, width, height in boxes:
        ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), (200, 90, 80))
    pixels = np.asarray(image.resize((size, size)))
    assert np.isfinite(list(vars(measure(pixels)).values())).all()
    assert {fault.code for fault in find_faults(pixels)} <= set(CODES)
