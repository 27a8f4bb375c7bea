"""Scoring all of a case's slides as one bag."""

import json
import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cattctl import CaseRequest, Engine, Request, Result, UsageError
from cattctl.cohort.cases import Case, Cohort
from cattctl.engine import case_scoring
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.outputs.case_files import share_of
from cattctl.engine.outputs.colours import score_heat
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import FoldedHead, HeadModule, HeadSpec
from cattctl.training.bags.dataset import load_dataset
from cattctl.training.bags.patients import in_unit
from cattctl.training.bags.recipe import ARCHITECTURES, parts_of
from tests.engine.test_head import make_head, numbered_bag
from tests.helpers import assert_fits_the_schema, cattctl, codes, glass, json_lines, reseal, write_slide
from tests.other_tools import write_h5

FEATURES_BUNDLE = Path(__file__).parents[1] / "stored/bundle-4/rare-class.catt"


def changed(bundle, folder, **changes):
    return reseal(bundle, folder / "changed.catt", lambda manifest: replace(manifest, **changes))


@pytest.fixture(scope="module")
def of_patients(bundle, tmp_path_factory):
    """Return a bundle that says that it learned from patients, and has no grounds to doubt a score."""
    folder = tmp_path_factory.mktemp("patients")
    return changed(bundle, folder, unit="patient", pooled_share=0.8, calibration=None, references=())


@pytest.fixture(scope="module")
def pooling(of_patients):
    with Engine(of_patients, precision="fp32") as engine:
        yield engine


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_case_scores_as_its_tiles_in_one_bag_in_any_order_and_as_in_training(architecture, tmp_path):
    with Bundle(FEATURES_BUNDLE) as stored:
        width = stored.manifest.width
    aggregator, method = parts_of(architecture)
    branches = {"catt": CausalBranch(3, pool="mean"), "ibmil": CausalBranch(3, method="ibmil")}
    torch.manual_seed(0)
    head = HeadModule(HeadSpec(aggregator, width, 2, branches.get(method)))
    folded = FoldedHead(head)

    # Two slides are of one size. Each file has its tiles out of order, and the names say nothing of the sizes.
    rng = np.random.default_rng(0)
    bags = {
        name: rng.normal(shift, size=(tiles, width)) for name, tiles, shift in (("a", 6, 1), ("b", 9, 0), ("c", 6, -1))
    }
    files = {}
    for name, features in bags.items():
        rows = rng.permutation(len(features))
        coords = np.column_stack([rows % 3, rows // 3]) * 100
        files[name] = write_h5(tmp_path / f"{name}.h5", features=features[rows].astype(np.float32), coords=coords)

    def in_one_bag(names):
        return head(torch.tensor(np.concatenate([bags[name] for name in names])).float()).numpy()

    order = {"order": "yx" if head.spec.ordered else None, "keeps_stored_order": False}
    with Engine(changed(FEATURES_BUNDLE, tmp_path, averages_strongest_tile=False, **order)) as engine:
        engine._selection.heads[0] = lambda features: {k: v.numpy() for k, v in folded(torch.tensor(features)).items()}
        scores = [engine.infer_case("p", listed, arrays=True) for listed in permutations(files.values())]
    for result in scores:
        assert result.succeeded, result.reasons
        assert [slide.slide for slide in result.slides] == ["b", "c", "a"]
        assert result.arrays.raw_probabilities.tolist() == scores[0].arrays.raw_probabilities.tolist()
    assert scores[0].arrays.raw_probabilities == pytest.approx(in_one_bag("bca"), abs=1e-5)
    assert np.allclose(in_one_bag("bca"), in_one_bag("abc"), atol=1e-5) != head.spec.ordered

    cohort = Cohort({Case(name, "x", "p"): Request(path) for name, path in files.items()})
    (trained_on,) = in_unit(load_dataset(cohort, lambda *_: None), "patient").bags
    assert head(trained_on.features()).numpy().tolist() == in_one_bag("bca").tolist()
    assert trained_on.variance == pytest.approx(trained_on.features().numpy().var(0), rel=1e-4)


def test_slides_and_their_feature_files_give_one_score_and_one_slide_gives_its_own(pooling, cohort, slide, tmp_path):
    slides = [cohort / "s00.svs", slide]
    files = [tmp_path / f"{result.slide}.h5" for result in pooling.extract_many(slides, tmp_path)]
    of_slides = pooling.infer_case("p", slides, arrays=True)
    of_files = pooling.infer_case("p", files[::-1], arrays=True)
    assert np.array_equal(of_slides.arrays.features, of_files.arrays.features)
    assert np.array_equal(of_slides.arrays.positions, of_files.arrays.positions)
    assert of_slides.probabilities == of_files.probabilities
    assert pooling.infer_case("p", [slide]).probabilities == pooling.infer(slide).probabilities
    assert codes(pooling.infer_case("p", [slide, files[0]])) == ["wrong_input"]


def test_the_command_writes_a_report_for_each_case_with_each_slide_s_heatmap(of_patients, cohort, tmp_path):
    (tmp_path / "cases.csv").write_text("slide_id,case_id\ns00,<b>1\ns01,<b>1\ns02,two\nlost,two\n")
    command = "infer", cohort, "--cases", tmp_path / "cases.csv", "-m", of_patients, "-o", tmp_path / "out"
    whole, incomplete = json_lines(cattctl(*command, "--json", status=1))
    assert_fits_the_schema(whole)
    assert Result.from_dict(whole).to_dict() == whole
    assert (whole["slide"], whole["status"]) == ("<b>1", "ok")
    assert whole["tiles"] == sum(slide["tiles"] for slide in whole["slides"])
    assert (incomplete["status"], incomplete["reasons"][0]["code"]) == ("review", "incomplete_case")

    folder = tmp_path / "out/<b>1"
    report = (folder / "report.html").read_text()
    assert "<b>1" not in report
    assert report.count("<img") == 2
    assert "<time" in report and "no intended use" in report and "Cross-validated" in report
    for slide in whole["slides"]:
        assert Image.open(folder / f"by-slide/{slide['slide']}.heatmap.png").width > 500
        tiles = json.loads((folder / f"by-slide/{slide['slide']}.tiles.geojson").read_text())
        assert len(tiles["features"]) == slide["tiles"]
        assert "not of this slide alone" in (folder / f"by-slide/{slide['slide']}.report.html").read_text()
    assert "two,review" in (tmp_path / "out/results.csv").read_text()
    assert "--early-stop" in cattctl(*command, "--early-stop", status=2).stderr


def test_a_case_with_a_slide_that_was_not_scored_is_never_ok(pooling, slide, tmp_path, monkeypatch):
    bare = write_slide(tmp_path / "bare.svs", glass(256, 256))
    cases = [CaseRequest("whole", [slide]), CaseRequest("a", [slide, bare]), CaseRequest("b", [slide], missing=["x"])]
    whole, with_bare, with_missing = pooling.infer_cases(cases)
    assert whole.status == "ok"
    for result in (with_bare, with_missing):
        assert (result.status, codes(result)) == ("review", ["incomplete_case"])
        assert result.probabilities == whole.probabilities
    assert [(each.slide, each.status) for each in with_bare.slides] == [("case 7.1", "ok"), ("bare", "rejected")]
    nothing = pooling.infer_case("c", [bare, tmp_path / "lost.svs"])
    assert (nothing.status, nothing.prediction, codes(nothing)) == ("rejected", None, ["no_tissue", "unreadable"])

    def fail_on_bare(loaded, given, *others, bag_of=case_scoring._bag_of):
        if given.name == "bare":
            raise OSError("The share is down")
        return bag_of(loaded, given, *others)

    monkeypatch.setattr(case_scoring, "_bag_of", fail_on_bare)
    failed = pooling.infer_case("d", [slide, bare])
    assert (failed.status, failed.prediction, codes(failed)) == ("error", None, ["system"])


@pytest.mark.parametrize("slides", [[], "a.svs", ["a.svs", "./a.svs"]], ids=["none", "not a list", "one twice"])
def test_a_case_that_is_given_wrongly_is_refused(pooling, slides):
    with pytest.raises(UsageError):
        pooling.infer_case("p", slides)


def test_a_rerun_keeps_a_case_and_replaces_it_once_it_has_another_slide(pooling, cohort, tmp_path):
    one, two, other = (shutil.copy(cohort / f"s0{number}.svs", tmp_path) for number in range(3))

    def run(*slides, missing=()):
        (result,) = pooling.infer_cases(
            [CaseRequest("p", slides, missing=missing)], output=tmp_path / "out", resume=True
        )
        return result

    assert run(missing=["s00", "s01"]).status == "rejected"
    assert codes(run(one, missing=["s01"])) == ["incomplete_case"]
    whole = run(one, two)
    assert (whole.slide, whole.status) == ("p", "ok")
    assert run(two, one) == whole
    assert run(two).slide == "p"
    assert {path.name.partition(".")[0] for path in (tmp_path / "out/p/by-slide").iterdir()} == {"s01"}
    assert run(other).slide == "p (2)"  # another hospital's patient of that name


@pytest.mark.parametrize(
    ("unit", "share", "alone", "pooled"),
    [("slide", 0.0, [], ["pooled_slides"]), ("patient", 0.05, [], []), ("patient", 0.5, ["lone_slide"], [])],
)
def test_another_unit_than_that_of_training_needs_review(of_patients, cohort, tmp_path, unit, share, alone, pooled):
    slides = [cohort / "s01.svs", cohort / "s03.svs"]
    with Engine(changed(of_patients, tmp_path, unit=unit, pooled_share=share), precision="fp32") as engine:
        assert codes(engine.infer(slides[0], output=tmp_path)) == alone
        assert codes(engine.infer_case("p", slides)) == pooled
        assert codes(engine.infer_case("p", slides[:1])) == []
    assert ("this one slide" in (tmp_path / "s01/report.html").read_text()) == (unit == "patient")


def test_a_close_call_is_settled_in_fp32(of_patients, pooling, cohort, tmp_path):
    with Bundle(of_patients) as stored:
        graphs = tuple(
            replace(graph, score_error=1.0) if graph.precision == "int8" else graph for graph in stored.manifest.graphs
        )
    slides = [cohort / "s00.svs", cohort / "s01.svs"]
    with Engine(changed(of_patients, tmp_path, graphs=graphs), backend="cpu") as engine:
        result = engine.infer_case("p", slides)
    assert result.runtime.rescored
    assert result.probabilities == pytest.approx(pooling.infer_case("p", slides).probabilities, abs=1e-5)


def test_a_tile_has_the_colour_that_it_has_in_the_whole_case():
    bag = numbered_bag()
    score = make_head([]).score(replace(bag, features=bag.features * np.float32([0, 0.1])))
    strengths = np.concatenate([score_heat(own).strength for own in share_of(score, [1, 4])])
    assert 0 < strengths[-1] < 1
    assert strengths == pytest.approx(score_heat(score).strength)
