"""A head that meets an encoder other than through cattctl gives `review` until their features are shown to agree."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cattctl import Engine, runs
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Tiling
from cattctl.engine.features.other_tools import read_bag
from cattctl.exporting.encoder_check import stands_for
from cattctl.exporting.references import read_predictions
from cattctl.models.encoders.encoder import load_encoder
from cattctl.models.importers import Unstated, import_head
from tests import checkpoints, other_tools
from tests.helpers import TILE, cattctl, codes, json_lines, retiled, tissue, write_slide

CORNERS = np.array([(x, y) for x in range(75, 400, TILE) for y in range(70, 400, TILE)])  # on no grid of ours
FLOAT = "--precision", "fp32"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, cohort, weights):
    """Each tool's features of the cohort, a DSMIL checkpoint that tells its classes apart, and its predictions."""
    root, encoder = tmp_path_factory.mktemp("lab"), load_encoder("timm:test_resnet", TILE, weights)
    bags = {path.stem: other_tools.extract(path, encoder, CORNERS, TILE) for path in sorted(cohort.glob("*.svs"))}
    for name, features in bags.items():
        for tool in ("clam", "trident", "stamp"):
            getattr(other_tools, tool)(root / tool, name, features, CORNERS, TILE)
    state = torch.load(checkpoints.dsmil(root / "dsmil.pth", encoder.width, "q.0", "q.2"))
    means = torch.tensor(np.stack([bag.mean(0) for bag in bags.values()]))
    lesion = means[1::2].mean(0) - means[::2].mean(0)
    lesion *= 6 / lesion.square().sum()
    state["b_classifier.q.2.weight"].zero_()
    state["b_classifier.fcc.weight"] = torch.stack([-lesion, lesion])[:, None].repeat(1, 2, 1) / 2
    state["b_classifier.fcc.bias"] = torch.tensor([1, -1]) * (lesion @ means.mean(0))
    torch.save(state, root / "dsmil.pth")
    head = import_head(root / "dsmil.pth", Unstated())
    rows = "".join("{},{},{}\n".format(name, *head(torch.tensor(bag)).tolist()) for name, bag in bags.items())
    (root / "predictions.csv").write_text("slide_id,p_normal,p_tumour\n" + rows)
    return root


def imported(checkpoint, tiny, folder, *options, classes="normal,tumour", mpp=0.5):
    cattctl("import", checkpoint, "--classes", classes, *tiny, "--mpp", mpp, *options, "-o", folder)
    return "export", folder, "-o", folder / "m.catt"


def score(folder, source):
    with Engine(folder / "m.catt") as engine:
        return engine.infer(source)


def test_two_commands_make_a_checkpoint_a_fast_bundle(lab, tiny, cohort, tmp_path):
    export = imported(lab / "dsmil.pth", tiny, tmp_path)
    cattctl(*export)
    assert codes(score(tmp_path, cohort / "s01.svs")) == ["unverified_model"]
    check = "--check-slides", cohort, "--check-features", lab / "trident"
    cattctl(*export, *check, "--check-predictions", lab / "predictions.csv")
    with Bundle(tmp_path / "m.catt") as bundle:
        assert bundle.manifest.check["feature_error"] < 1e-3 and bundle.manifest.graph("encoder", "int8").doubt is None
    assert score(tmp_path, cohort / "s01.svs").status == "ok"
    assert score(tmp_path, lab / "trident/20x/features_uni_v1/s01.h5").status == "ok"


@pytest.mark.parametrize("columns", [None, "p_0,p_1"])
def test_an_imported_model_is_unverified_until_named_predictions_show_its_class_order(
    lab, tiny, cohort, tmp_path, columns
):
    check = ["--check-slides", cohort, "--check-features", lab / "trident", *FLOAT]
    if columns:
        (tmp_path / "p.csv").write_text((lab / "predictions.csv").read_text().replace("p_normal,p_tumour", columns))
        check += "--check-predictions", tmp_path / "p.csv"
    done = cattctl(*imported(lab / "dsmil.pth", tiny, tmp_path, classes="tumour,normal"), *check)
    assert "Class order" in done.stdout
    assert not json_lines(cattctl("info", tmp_path / "m.catt", "--json"))[0]["verified"]
    for source in (cohort / "s01.svs", lab / "trident/20x/features_uni_v1/s01.h5"):
        result = score(tmp_path, source)
        assert (result.prediction, codes(result)) == ("normal", ["unverified_model"])  # it has a lesion


def test_predictions_near_a_tie_do_not_show_the_class_order(lab, tiny, cohort, tmp_path):
    state = torch.load(lab / "dsmil.pth")
    torch.save({key: value / 1000 if "fcc" in key else value for key, value in state.items()}, tmp_path / "flat.pth")
    (tmp_path / "p.csv").write_text("slide_id,p_normal,p_tumour\ns00,0.51,0.49\ns01,0.49,0.51\n")
    check = "--check-slides", cohort, "--check-features", lab / "clam", "--check-predictions", tmp_path / "p.csv"
    cattctl(*imported(tmp_path / "flat.pth", tiny, tmp_path), *check, *FLOAT)
    assert "unverified_model" in codes(score(tmp_path, cohort / "s01.svs"))


def test_a_run_on_stamp_s_features_is_checked_on_its_own_files(lab, tiny, cohort, tmp_path):
    cattctl("train", cohort / "labels.csv", "--features", lab / "stamp", "--arch", "mean", "--folds", 0, "-o", tmp_path)
    export = "export", tmp_path, *tiny, *FLOAT, "-o", tmp_path / "m.catt", "--check-slides", cohort
    assert (
        "on 32 micron tiles, and tile_size times mpp (--tile-size, --mpp) is 64"
        in cattctl(*export, "--mpp", 1, status=1).stderr
    )
    stored = read_bag(lab / "stamp/uni/s00.h5").features
    other_tools.stamp(tmp_path / "other", "s00", stored[:, ::-1], CORNERS, TILE)
    assert "trained on" in cattctl(*export, "--check-features", tmp_path / "other", status=1).stderr
    cattctl(*export)
    result = score(tmp_path, cohort / "s01.svs")
    assert (result.status, result.prediction) == ("ok", "tumour")


def test_a_head_that_learned_the_stain_as_scanned_cannot_borrow_an_encoder_that_normalises_it(
    lab, tiny, cohort, bundle, tmp_path
):
    normalising = "--encoder-from", retiled(bundle, tmp_path / "normalising.catt", TILE, 0.5, "ignore", True), *FLOAT
    export = imported(lab / "dsmil.pth", tiny, tmp_path / "imported")
    check = "--check-slides", cohort, "--check-features", lab / "trident"
    assert "off by" in cattctl(*export, *normalising, *check, status=1).stderr

    quick = "--arch", "mean", "--folds", 0, "--epochs", 1, "--members", 1
    cattctl("train", cohort / "labels.csv", "--features", lab / "stamp", *quick, "-o", tmp_path / "trained")
    refused = cattctl("export", tmp_path / "trained", *normalising, "-o", tmp_path / "m.catt", status=1)
    assert "stain normalised" in refused.stderr


@pytest.mark.parametrize(("level", "span"), [(0, 2 * TILE), (1, TILE)])
def test_features_read_at_either_level_of_a_pyramid_match(lab, tiny, weights, tmp_path, level, span):
    slide = write_slide(tmp_path / "s.svs", tissue(1024, 1024), mpp=0.25, downsamples=(1, 2))
    corners, encoder = 2 * CORNERS + 1, load_encoder("timm:test_resnet", TILE, weights)  # between level 1's pixels
    features = other_tools.extract(slide, encoder, corners, span, level, Image.Resampling.BOX)
    other_tools.clam(tmp_path, "s", features, corners, 2 * TILE)
    shutil.copy(slide, tmp_path / "other.svs")
    done = cattctl(*imported(lab / "dsmil.pth", tiny, tmp_path / "run"), "--check-slides", tmp_path, *FLOAT)
    assert "passes over the slides with no feature file: other" in done.stderr
    with Bundle(tmp_path / "run/m.catt") as bundle:
        assert bundle.manifest.check["feature_error"] < 0.25


def test_the_right_encoder_passes_on_a_20x_scanner_that_is_not_at_half_a_micron(lab, tiny, weights, tmp_path):
    slide = write_slide(tmp_path / "s.svs", tissue(512, 512), mpp=0.44)
    features = other_tools.extract(slide, load_encoder("timm:test_resnet", TILE, weights), CORNERS, TILE)
    other_tools.trident(tmp_path, "s", features, CORNERS, TILE)
    cattctl(*imported(lab / "dsmil.pth", tiny, tmp_path / "run"), "--check-slides", tmp_path, *FLOAT)
    with Bundle(tmp_path / "run/m.catt") as bundle:
        assert bundle.manifest.check["feature_error"] < 1e-3


@pytest.mark.parametrize(
    ("span", "slide_mpp", "tiling", "expected"),
    [
        (256, 0.41, Tiling(256, 0.5), True),
        (512, 0.21, Tiling(256, 0.5), True),
        (256, 0.59, Tiling(256, 0.5), True),
        (256, 0.35, Tiling(256, 0.35), True),
        (256, 0.35, Tiling(256, 0.5), False),  # the head has never seen such tiles, whatever both are called
        (256, 0.5, Tiling(224, 0.5), False),
    ],
)
def test_only_a_scanner_s_own_resolution_excuses_another_width(span, slide_mpp, tiling, expected):
    assert stands_for(span, slide_mpp, tiling) == expected


def test_coordinates_and_predictions_are_enough(lab, run, tiny, cohort, tmp_path):
    check = "--check-slides", cohort, *FLOAT, "--check-features"
    export = imported(lab / "dsmil.pth", tiny, tmp_path)
    for no_evidence in (lab / "clam/patches", run / "features"):  # our own features would check nothing
        assert "too little" in cattctl(*export, *check, no_evidence, status=1).stderr
    cattctl(*export, *check, lab / "clam/patches", "--check-predictions", lab / "predictions.csv")
    assert score(tmp_path, cohort / "s01.svs").status == "ok"


@pytest.mark.parametrize(
    ("mistake", "features", "cause"),
    [
        ({"mpp": 1}, "clam", r"(64 microns) is the width of your tiles (about 32)"),
        ({"classes": "tumour,normal"}, "clam", "Check the import's classes"),
        ({"classes": "tumour,normal"}, "clam/patches", "imported in the wrong order"),
        ({"mpp": 0.6}, "clam/patches", "tiles are of another size"),
        ({"weights": 1.1}, "clam", "off by"),
    ],
)
def test_a_mistake_writes_no_bundle(lab, tiny, weights, cohort, tmp_path, mistake, features, cause):
    if "weights" in mistake:
        other = load_encoder("timm:test_resnet", TILE, weights).network.state_dict()
        torch.save({k: v.flip(1) if k.startswith("conv1.0") else v for k, v in other.items()}, tmp_path / "bgr.pth")
        tiny, mistake = (*tiny, "--weights", tmp_path / "bgr.pth"), {}
    export = imported(lab / "dsmil.pth", tiny, tmp_path, **mistake)
    check = "--check-slides", cohort, "--check-features", lab / features, "--check-predictions", lab / "predictions.csv"
    assert cause in cattctl(*export, *check, *FLOAT, status=1).stderr
    assert not (tmp_path / "m.catt").exists()


def test_an_imported_transmil_keeps_its_tool_s_order_of_tiles(lab, tiny, cohort, run, tmp_path):
    width = runs.load_run(run).head.width
    export = imported(checkpoints.transmil(tmp_path / "t.pt", width), tiny, tmp_path, "--keep", "last")
    cattctl(*export, "--check-slides", cohort, "--check-features", lab / "clam", *FLOAT)
    head = runs.load_head(tmp_path, runs.load_run(tmp_path))
    ours, theirs = read_bag(run / "features/s01.h5"), read_bag(path := lab / "clam/h5_files/s01.h5")
    for source, bag in ((cohort / "s01.svs", ours.in_order("xy")), (path, theirs)):
        expected = head(torch.tensor(bag.features)).tolist()
        assert list(score(tmp_path, source).probabilities.values()) == pytest.approx(expected, abs=1e-5)
        assert head(torch.tensor(bag.in_order("yx").features)).tolist() != pytest.approx(expected, abs=1e-5)


def test_a_checked_transmil_takes_clam_s_files_only_with_their_coordinates(lab, tiny, cohort, tmp_path):
    quick = "--arch", "transmil", "--folds", 0, "--epochs", 1
    cattctl("train", cohort / "labels.csv", "--features", lab / "clam", *quick, "-o", tmp_path)
    cattctl("export", tmp_path, *tiny, *FLOAT, "--check-slides", cohort, "-o", tmp_path / "m.catt")
    assert codes(score(tmp_path, lab / "clam/pt_files/s01.pt")) in ([], ["uncertain"])  # it has had one epoch
    assert (
        "order of the tiles" in score(tmp_path, shutil.copy(lab / "clam/pt_files/s01.pt", tmp_path)).reasons[0].message
    )


def test_import_and_extract_replace_nothing_that_is_not_theirs(lab, run, bundle, cohort, tmp_path):
    mine = Path(shutil.copy(lab / "predictions.csv", tmp_path)), Path(shutil.copy(lab / "stamp/uni/s01.h5", tmp_path))
    before = [path.read_bytes() for path in mine]
    for _ in range(2):
        cattctl("import", lab / "dsmil.pth", "--classes", "a,b", "-o", tmp_path)
    assert "output_exists" in cattctl("extract", cohort / "s01.svs", "-m", bundle, "-o", tmp_path, status=1).stdout
    assert [path.read_bytes() for path in mine] == before
    assert "trained run" in cattctl("import", lab / "dsmil.pth", "--classes", "a,b", "-o", run, status=1).stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("slide_id,p_HER2+,p_HER2-\na,0.75,0.25", True),
        ("Slide ID;p_HER2+\na;0,75", True),
        ("slide_id,Y,p_0,p_1\na,1,0.25,0.75", False),
    ],
)
def test_predictions_come_in_the_order_of_the_classes(tmp_path, text, named):
    (tmp_path / "p.csv").write_text(text)
    assert read_predictions(tmp_path / "p.csv", ("HER2-", "HER2+"), ["a"]) == ({"a": (0.25, 0.75)}, named)


def test_predictions_find_their_slides_as_a_split_s_ids_do(tmp_path):
    (tmp_path / "p.csv").write_text("slide_id,p_1,p_0\n'-a,1,0\nb.svs,1,0\n7.0,1,0\n")
    ids = ["-a", "b", "007"]
    assert read_predictions(tmp_path / "p.csv", ("x", "y"), ids)[0] == dict.fromkeys(ids, (0, 1))
