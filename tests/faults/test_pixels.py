"""Every format, scale and colour profile gives the right pixels in the right place."""

import json
import struct
import tracemalloc

import numpy as np
import openslide
import pytest
import shapely
from PIL import Image, ImageCms

from cattctl import Engine, slides_in
from cattctl.engine import slides
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Tiling, TissueRule
from cattctl.engine.features.other_tools import read_bag
from cattctl.engine.outputs import heatmap
from cattctl.engine.outputs.colours import Heat, class_colours
from cattctl.engine.slides import Box
from cattctl.engine.slides.openslide import OpenSlideSlide
from cattctl.engine.tiling import tiles
from cattctl.synthetic import GLASS, write_svs
from tests.faults import steps
from tests.formats import FORMATS, write_as, write_dicom
from tests.helpers import TILE, cattctl, codes, glass, json_lines, retiled, tissue, write_slide

PIXELS = glass(500, 400)
PIXELS[64:320, 128:448] = tissue(320, 256)


def tiles_of(path, icc="ignore", normalised=False):
    with tiles.open_tiles(path, Tiling(TILE, 2.0, icc, normalised), TissueRule(), slide_mpp=2.0) as opened:
        return opened.read(np.arange(len(opened))).astype(int)


def squares_in(folder):
    features = json.loads((folder / "tiles.geojson").read_text())["features"]
    return [shapely.geometry.shape(feature["geometry"]) for feature in features], features


def swapping_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    struct.pack_into("4s", profile, red, b"bXYZ")
    struct.pack_into("4s", profile, blue, b"rXYZ")
    return bytes(profile)


def test_row_3_the_same_tissue_at_two_resolutions_scores_alike(engine, tmp_path):
    pixels = np.pad(tissue(384, 384), ((64, 64), (64, 64), (0, 0)), constant_values=GLASS[0])
    scans = {0.5: pixels, 0.25: pixels.repeat(2, 0).repeat(2, 1)}
    one, other = (engine.infer(write_slide(tmp_path / "s.svs", scan, mpp, "zlib")) for mpp, scan in scans.items())
    assert (one.tiles, one.probabilities) == (other.tiles, pytest.approx(other.probabilities, abs=1e-5))


def test_row_4_a_downsample_a_little_over_4_serves_for_4_and_tiles_do_not_drift(tmp_path):
    pixels = glass(4003, 1003)
    pixels[256:768, 3328:3840] = tissue(512, 512)
    path = write_slide(tmp_path / "s.svs", pixels, downsamples=(1, 4))
    with tiles.open_tiles(path, Tiling(TILE, 2), TissueRule()) as x:
        assert (x.grid.level, x.origins.tolist()) == (1, [[832, 64], [896, 64], [832, 128], [896, 128]])
        assert np.abs(x.positions.coords - x.origins * x.grid.downsample).max() <= 0.5 < x.grid.downsample * 832 - 3328


def test_row_5_without_a_pyramid_the_thumbnail_takes_a_small_part_of_the_image_s_memory(tmp_path):
    write_svs(path := tmp_path / "s.svs", (8192, 8192), 0.25, lambda *_: steps.texture()[:256, :256])
    tracemalloc.start()
    with tiles.open_tiles(path, Tiling(), TissueRule()) as opened:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(opened), peak < 8192**2 * 3 / 10) == (18**2, True)


@pytest.mark.parametrize("kind", FORMATS)
def test_row_6_every_format_gives_the_stored_colours_and_those_of_openslide(tmp_path, kind):
    with slides.open_slide(path := write_as(kind, tmp_path, PIXELS, 2.0)) as slide:
        found = slide.tile_reader(0, 400, 400)(np.array([[0, 0]]))[0].astype(int)
        assert slide.stated_mpp == (None if kind in ("png", "jpeg") else (2, 2))
    assert np.abs(found[:48] - GLASS).max() <= 1
    assert np.abs((found - PIXELS[:, :400])[64:320, 128:].mean((0, 1))).max() < 1
    if kind.startswith("svs") or kind in ("tiff", "dicom", "dicom uncompressed"):
        with OpenSlideSlide(min(path.iterdir()) if path.is_dir() else path) as other:
            assert np.abs(found - other.tile_reader(0, 400, 400)(np.array([[0, 0]]))[0]).max() <= ("YCbCr" in kind)


@pytest.mark.parametrize("kind", [*FORMATS, "openslide"])
def test_row_8_every_reader_applies_a_profile_only_when_asked(tmp_path, monkeypatch, kind):
    if kind == "openslide":
        monkeypatch.setattr(tiles, "open_slide", OpenSlideSlide)
    kind = kind.replace("openslide", "svs")
    plain = tiles_of(write_as(kind, tmp_path / "plain", PIXELS, 2.0), "srgb")
    path = write_as(kind, tmp_path / "profiled", PIXELS, 2.0, iccprofile=swapping_profile())
    assert np.array_equal(tiles_of(path), plain)
    assert np.abs(tiles_of(path, "srgb") - plain[..., ::-1]).max() <= 1


def test_row_8_the_stain_is_measured_in_the_colours_that_the_profile_gives(tmp_path):
    plain = write_slide(tmp_path / "plain.svs", PIXELS, 2.0, "deflate")
    swapped = write_slide(tmp_path / "swapped.svs", PIXELS[..., ::-1], 2.0, "deflate", iccprofile=swapping_profile())
    assert np.abs(tiles_of(swapped, "srgb", normalised=True) - tiles_of(plain, "srgb", normalised=True)).max() <= 2


def test_row_8_training_and_the_bundle_apply_it_alike(cohort, tiny, tmp_path):
    path = write_slide(tmp_path / "x.svs", PIXELS, iccprofile=swapping_profile())
    for name in ("s00", "s01", "s02"):
        (tmp_path / f"{name}.svs").symlink_to(cohort / f"{name}.svs")
    (labels := tmp_path / "labels.csv").write_text("slide_id,label\ns00,a\ns01,b\ns02,a\nx,b\n")
    run, model = tmp_path / "run", tmp_path / "m.catt"
    cattctl("train", labels, "--slides", tmp_path, *tiny, "--icc", "srgb", "--folds", 0, "--epochs", 1, "-o", run)
    cattctl("export", run, "--precision", "fp32", "--check-slides", tmp_path, "-o", model)
    with Bundle(model) as bundle:
        assert bundle.manifest.fingerprint.tiling.icc == "srgb"
    for source, folder in ((model, "same"), (retiled(model, tmp_path / "other.catt", TILE, 0.5), "other")):
        cattctl("extract", path, "-m", source, "-o", tmp_path / folder)
    trained, same, other = (read_bag(tmp_path / name / "x.h5").features for name in ("run/features", "same", "other"))
    assert np.array_equal(trained, same) and not np.allclose(trained, other, atol=0.01)
    (refused,) = json_lines(cattctl("infer", tmp_path / "other/x.h5", "-m", model, "--json", status=1))
    assert "in sRGB" in refused["reasons"][0]["message"]


def test_row_9_openslide_is_reopened_after_a_corrupt_tile(coarse, coarse_bundle, tmp_path, monkeypatch):
    steps.zero_tiles(path := write_slide(tmp_path / "s.svs", steps.base(), 2, downsamples=(1, 4)), [65])
    monkeypatch.setattr(tiles, "open_slide", OpenSlideSlide)
    with Engine(coarse_bundle, precision="fp32") as engine:
        found = engine.infer(path)
    assert (found.runtime.reader, found.quality.damaged_tiles) == ("openslide", 4)
    assert found.probabilities == pytest.approx(coarse.infer(path).probabilities, abs=1e-6)


def test_row_9_a_damaged_tile_has_no_row_and_stored_features_remember_it(coarse, tmp_path):
    whole, torn = (write_slide(tmp_path / name, steps.base(), 2, downsamples=(1, 4)) for name in ("a.svs", "b.svs"))
    steps.zero_tiles(torn, [65])
    list(coarse.extract_many([whole, torn], tmp_path))
    one, other = read_bag(tmp_path / "a.h5"), read_bag(tmp_path / "b.h5")
    outside = (one.positions.coords // 128 != (5, 4)).any(1)
    assert np.array_equal(one.positions.coords[outside], other.positions.coords)
    assert np.allclose(one.features[outside], other.features, atol=1e-5)
    assert codes(coarse.infer(tmp_path / "b.h5")) == ["damaged_tiles"]


class Offset(openslide.ImageSlide):
    """As MIRAX is: a scanned area far inside a larger, empty slide."""

    CORNER = 10000, 35000
    dimensions, level_dimensions = (40000, 90000), ((40000, 90000),)

    @property
    def properties(self):
        bounds = Box(*self.CORNER, *self._image.size)._asdict()
        return {f"openslide.bounds-{name}": value for name, value in bounds.items()}

    def read_region(self, location, level, size):
        x, y = np.subtract(location, self.CORNER).tolist()
        assert size == (0, 0) or (-512 < x < 2048 and -512 < y < 2048), "it looked outside the bounds"
        return super().read_region((x, y), level, size)


def test_row_11_tiles_lie_in_the_bounds_and_qupath_counts_from_their_corner(coarse_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(openslide, "OpenSlide", lambda _: Offset(Image.fromarray(PIXELS)))
    (path := tmp_path / "s.mrxs").write_text("index")
    (roi := tmp_path / "roi.json").write_text(shapely.to_geojson(shapely.box(128, 64, 255, 319)))
    with Engine(coarse_bundle) as engine:
        result, part = engine.infer(path, slide_mpp=2, output=tmp_path), engine.infer(path, slide_mpp=2, roi=roi)
    assert all(10128 <= tile.x < 10448 and 35064 <= tile.y < 35320 for tile in result.top_tiles)
    assert shapely.union_all(squares_in(tmp_path / "s")[0]).equals(shapely.box(128, 64, 448, 320))
    assert sorted({tile.x for tile in part.top_tiles}) == [10128, 10192]


@pytest.mark.parametrize("span", [64, 77, 150])
def test_row_24_each_mark_is_drawn_and_exported_where_it_lies(bundle, tmp_path, span):
    pixels = glass(2999, 1801)
    corners = [(x * span, y * span) for y in (1, 1801 // span - 1) for x in (1, 2999 // span - 1)]
    for x, y in corners:
        pixels[y : y + span, x : x + span] = np.minimum(tissue(4 * span, 4 * span)[::4, ::4], (255, 110, 255))
    path, tiling = write_slide(tmp_path / "s.svs", pixels, 2, "zlib"), (TILE, 2 * span / TILE)
    with Engine(retiled(bundle, tmp_path / "m.catt", *tiling)) as engine:
        engine.infer(path, output=tmp_path)
    assert [square.bounds for square in squares_in(tmp_path / "s")[0]] == [
        (x, y, x + span, y + span) for x, y in corners
    ]
    with tiles.open_tiles(path, Tiling(*tiling), TissueRule()) as opened:
        layout = opened.positions
    heat = Heat(class_colours(["normal", "tumour"]), np.array([1, 1, 1, 0]), np.ones(4, np.float32), 1.0)
    picture = np.asarray(heatmap.overlay(layout.thumbnail, layout, heat)).astype(int)
    marked, dark = np.ptp(picture, axis=2) > 40, np.asarray(layout.thumbnail.image)[..., 1] < 170
    for half in np.s_[:300, :600], np.s_[:300, 600:], np.s_[300:, :600], np.s_[300:, 600:]:
        for edge in (np.min, np.max):
            assert np.abs(edge(np.argwhere(marked[half]), 0) - edge(np.argwhere(dark[half]), 0)).max() <= 1
    red_minus_blue = (picture[..., 0] - picture[..., 2])[marked]
    assert red_minus_blue[0] > 0 > red_minus_blue[-1]


def test_row_30_regions_that_meet_at_a_corner_and_thin_lines_give_valid_polygons(coarse, tmp_path):
    steps.wipe(pixels := steps.base())
    for box in ([128, 128, 192, 192], [320, 320, 192, 192], [640, 128, 1024, 64], [640, 640, 1024, 8]):
        steps.fragment(pixels, box)
    result = coarse.infer(write_slide(tmp_path / "s.svs", pixels, 2), output=tmp_path)
    squares, features = squares_in(tmp_path / "s")
    assert len(squares) == result.tiles >= 34 and all(square.is_valid for square in squares)
    assert all(ring[0] == ring[-1] for feature in features for ring in feature["geometry"]["coordinates"])
    assert all(feature["properties"]["classification"].keys() == {"name", "color"} for feature in features)
    assert max(x["properties"]["measurements"]["evidence"] for x in features) == result.top_tiles[0].score


def test_a_dicom_slide_is_one_slide_from_any_file_its_folder_or_the_folder_above(coarse, tmp_path):
    folder = write_dicom(tmp_path / "in/case.1", PIXELS, 2.0)
    other = write_slide(tmp_path / "in/other.svs", PIXELS, 2.0)
    assert slides_in(folder.parent) == slides_in(tmp_path, recursive=True) == [*slides_in(folder), other]
    whole, *parts = coarse.infer_many([folder, *folder.iterdir()])
    assert (whole.slide, whole.runtime.reader) == ("case.1", "native")
    assert all(part.probabilities == whole.probabilities for part in parts)
