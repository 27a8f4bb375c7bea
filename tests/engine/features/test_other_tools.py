"""Other tools' feature files are found, read, trained on and scored."""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from cattctl import Engine
from cattctl.engine.bundle.manifest import Claim
from cattctl.engine.features.other_tools import bags_in, read_bag
from cattctl.errors import Rejected
from tests import other_tools
from tests.helpers import cattctl, codes, random_bag, reseal

FEATURES = random_bag(6, 16)
COORDS = np.array([(x, y) for x in (1024, 1536) for y in (100, 612, 1124)])  # column by column, as CLAM goes


@pytest.mark.parametrize(
    ("tool", "claim"),
    [("clam", None), ("trident", Claim("TRIDENT", "uni_v1", 32)), ("stamp", Claim("STAMP", "uni", 256))],
)
def test_coordinates_come_out_in_level_0_pixels(tmp_path, tool, claim):
    path = getattr(other_tools, tool)(tmp_path, "s", FEATURES, COORDS, 512)
    assert bags_in(tmp_path, recursive=True) == [path]
    bag = read_bag(path, slide_mpp=0.5)
    assert (bag.positions.coords.tolist(), bag.positions.span, bag.claim) == (COORDS.tolist(), 512, claim)
    np.testing.assert_allclose(read_bag(path).in_order("yx").features, FEATURES[[0, 3, 1, 4, 2, 5]], atol=2e-3)


def test_microns_are_never_passed_off_as_pixels(tmp_path):
    assert read_bag(other_tools.stamp(tmp_path, "s", FEATURES, COORDS, 512)).positions is None


def test_stamp_s_older_files(tmp_path):
    older = other_tools.stamp(tmp_path, "a", FEATURES, COORDS, 512, tile_size_um=None, tile_size=256)
    positions = read_bag(older, slide_mpp=0.5).positions
    assert (positions.coords.tolist(), positions.span) == (COORDS.tolist(), 512)


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=6), st.booleans())
def test_stamp_1_s_axes_follow_from_its_going_row_by_row(tmp_path_factory, cells, was_cached):
    y_and_x = np.array(sorted(cells))
    stored = 224 * (y_and_x if was_cached else y_and_x[:, ::-1])
    path = tmp_path_factory.getbasetemp() / "stamp.h5"
    other_tools.write_h5(path, feats=np.ones((len(cells), 2)), coords=stored)
    positions = read_bag(path, slide_mpp=0.5).positions
    assert (positions.coords.tolist(), positions.span) == ((512 * y_and_x[:, ::-1]).tolist(), 512)


@pytest.mark.parametrize("cells", [[(0, 1), (0, 2), (0, 3)], [(1, 0), (0, 0), (0, 1), (0, 0)]])
def test_stamp_1_s_tiles_have_no_place_if_their_order_does_not_show_the_axes(tmp_path, cells):
    path = other_tools.write_h5(tmp_path / "s.h5", feats=FEATURES[: len(cells)], coords=224 * np.array(cells))
    assert read_bag(path, slide_mpp=0.5).coordinates is None


@pytest.mark.parametrize(("downsample", "shrinking", "span"), [(1.0, 1, 8), (4.0003, 1, 32), (1.0, 2, 16)])
def test_clam_s_old_patch_files_have_their_corners_divided(tmp_path, downsample, shrinking, span):
    divided = COORDS // (int(downsample) * shrinking)
    level = np.array([9001, 7001])
    notes = {"downsample": (downsample, downsample), "level_dim": level, "downsampled_level_dim": level // shrinking}
    other_tools.write_h5(tmp_path / "patches/s.h5", coords=divided, imgs=(np.zeros((6, 8, 8, 3), np.uint8), notes))
    path = other_tools.write_h5(tmp_path / "h5_files/s.h5", features=FEATURES, coords=divided)
    positions = read_bag(path).positions
    assert (positions.coords.tolist(), positions.span) == (COORDS.tolist(), span)


def test_clam_s_files_find_what_they_lack_beside_them(tmp_path):
    path = other_tools.clam(tmp_path, "s", FEATURES, COORDS, 600)  # tiles that overlap
    for file in (path, tmp_path / "pt_files/s.pt"):
        bag = read_bag(file)
        assert (bag.positions.coords.tolist(), bag.positions.span, bag.features.tolist()) == (
            COORDS.tolist(),
            600,
            FEATURES.tolist(),
        )
    (tmp_path / "patches/s.h5").unlink()
    assert read_bag(path).positions.span == 512


@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=20), st.integers(2, 999), st.integers(0, 999))
def test_the_span_of_a_bare_grid_is_its_step(tmp_path_factory, cells, step, corner):
    coords = np.array(list(cells)) * step + corner
    path = other_tools.write_h5(
        tmp_path_factory.getbasetemp() / "grid.h5", features=np.ones((len(cells), 2)), coords=coords
    )
    assert read_bag(path).positions.span == step


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",") + ";;;\n",
    ],
)
def test_dsmil_s_csv_however_it_was_saved(tmp_path, saved):
    path = other_tools.dsmil(tmp_path, "s", FEATURES)
    path.write_text(saved(path.read_text()), newline="")
    (tmp_path / "index.csv").write_text("0,label\nclass/s.csv,1\n")
    assert bags_in(tmp_path, recursive=True) == [path]
    np.testing.assert_allclose(read_bag(path).features, FEATURES, atol=1e-4)


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (lambda f: other_tools.write_h5(f / "s.h5", features=np.zeros(0)), "no_tissue"),
        (lambda f: other_tools.write_h5(f / "s.h5", features=FEATURES[0]), "wrong_input"),
        (lambda f: other_tools.write_h5(f / "s.h5", coords=COORDS), "wrong_input"),
        (lambda f: other_tools.write_h5(f / "s.h5", features=FEATURES, coords=COORDS[:2]), "unreadable"),
        (lambda f: other_tools.write_h5(f / "s.h5", feats=FEATURES, coords=COORDS), "unreadable"),
        (lambda f: other_tools.stamp(f, "s", FEATURES, COORDS, 512, feat_type="slide"), "wrong_input"),
        (lambda f: torch.save(FEATURES, f / "s.pt") or f / "s.pt", "unreadable"),
        (lambda f: torch.save({"a": 1}, f / "s.pt") or f / "s.pt", "unreadable"),
        (lambda f: (f / "s.csv").write_text("0,1\n1.0,2.0\n3.0") and f / "s.csv", "unreadable"),
        (lambda f: (f / "s.csv").write_text(",0,1\n0,1.0,2.0\n") and f / "s.csv", "unreadable"),
        (lambda f: (f / "s.csv").write_text("0,1\n") and f / "s.csv", "no_tissue"),
    ],
)
def test_what_is_no_bag_is_rejected(tmp_path, write, code):
    with pytest.raises(Rejected) as raised:
        read_bag(write(tmp_path))
    assert raised.value.code == code


def train_on(tool, root):
    """Write eight slides' files as the tool does, train on them into root/run, and return the files."""
    paths = [getattr(other_tools, tool)(root, f"s{n}", FEATURES + n % 2, COORDS, 64) for n in range(8)]
    if tool == "dsmil":
        table = "0,label\n" + "".join(f"datasets/x/class/s{n}.csv,{n % 2}\n" for n in range(8))
    else:
        table = "case_id,slide_id,label\n" + "".join(f"p{n},s{n},{n % 2}\n" for n in range(8))
    (root / "labels.csv").write_text(table)
    cattctl("train", root / "labels.csv", "--features", root, "--arch", "mean", "--folds", 0, "-o", root / "run")
    return paths


@pytest.fixture(scope="module")
def from_trident(tmp_path_factory):
    """Return a folder with TRIDENT's files, a run that learned from them, and its bundle m.catt."""
    root = tmp_path_factory.mktemp("trident")
    train_on("trident", root)
    cattctl("export", root / "run", "-o", root / "m.catt")
    return root


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp", "dsmil"])
def test_each_tool_s_folder_trains_and_scores(from_trident, tmp_path, tool):
    paths = train_on(tool, tmp_path)
    # All hold the same features, so they give the same head, and one export serves for all.
    learned, expected = (load_file(root / "run/head.safetensors") for root in (tmp_path, from_trident))
    for name, weights in expected.items():
        np.testing.assert_allclose(learned[name], weights, atol=1e-2, err_msg=name)
    stated = json.loads((tmp_path / "run/run.json").read_text())["claim"]
    claim = Claim(**stated) if stated else None
    assert claim == read_bag(paths[0]).claim

    bundle = reseal(from_trident / "m.catt", tmp_path / "m.catt", lambda manifest: replace(manifest, claim=claim))
    with Engine(bundle) as engine:
        results = list(engine.infer_many(paths[:2], slide_mpp=0.5))
    # Eight slides give no novelty reference, so nothing but their width vouches for files that name no encoder.
    reasons = ["unverified_features"] if tool in ("clam", "dsmil") else []
    assert [(codes(result), result.prediction) for result in results] == [(reasons, "0"), (reasons, "1")]
    corners = set() if tool == "dsmil" else set(map(tuple, COORDS))
    assert {(tile.x, tile.y) for tile in results[0].top_tiles} == corners


@pytest.mark.parametrize(
    ("tool", "changes", "code", "words"),
    [
        (
            "trident",
            {"encoder": "phikon_v2"},
            "feature_mismatch",
            "TRIDENT's phikon_v2 on 32 micron tiles, not TRIDENT's uni_v1",
        ),
        ("trident", {"size": 56}, "feature_mismatch", "28 micron"),
        ("stamp", {"extractor": "uni2"}, "feature_mismatch", "STAMP's uni2"),
        ("stamp", {}, "unverified_features", "a name does not show"),
        ("clam", {}, "unverified_features", "could not be checked"),
    ],
)
def test_features_that_may_be_of_another_encoder_or_tile_size_say_so(
    from_trident, tmp_path, tool, changes, code, words
):
    with Engine(from_trident / "m.catt") as engine:
        result = engine.infer(getattr(other_tools, tool)(tmp_path, "s", FEATURES, COORDS, 64, **changes))
    assert codes(result) == [code]
    assert words in result.reasons[0].message


def test_training_names_a_file_of_another_tile_size(from_trident, tmp_path):
    for number in range(8):
        size = 512 if number == 3 else 64
        other_tools.trident(tmp_path, f"s{number}", FEATURES + number % 2, COORDS, 64, size=size)
    command = "train", from_trident / "labels.csv", "--features", tmp_path / "20x", "--folds", 0
    assert "s3 are not like" in cattctl(*command, "-o", tmp_path / "run", status=1).stderr


@pytest.mark.parametrize(("name", "key"), [("bag.npy", None), ("bags.npz", "bag")])
def test_two_threads_read_numpy_files_at_once(tmp_path, name, key):
    features = np.ones((2, 4), np.float32)
    np.save(tmp_path / "bag.npy", features)
    np.savez(tmp_path / "bags.npz", bag=features)

    def switch_threads(*_):  # as any finaliser may, even while NumPy parses a header
        time.sleep(1e-5)

    threshold = gc.get_threshold()
    gc.callbacks.append(switch_threads)
    gc.set_threshold(5, 1000, 1000)
    try:
        with ThreadPoolExecutor(2) as threads:
            bags = list(threads.map(lambda _: read_bag(tmp_path / name, key), range(100)))
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(switch_threads)
    assert all(np.array_equal(bag.features, features) for bag in bags)
