"""Each reason for `review`, on findings made to order."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cattctl import Engine, Quality, Reason
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.tasks import Classification, MultiLabel
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Score
from cattctl.engine.review import CHECKS, Check, Findings, review
from cattctl.engine.tiling.positions import TilePositions
from tests.numeric import RISK, VALUE

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "bundle-4/slide.catt"
DOCS = Path(__file__).parents[2] / "docs"
ENCODER = Graph("encoder", "fp32", {})
LABELS = Decision(("a", "b"), (0.5, 0.5), "sigmoid", "each")


@pytest.fixture(scope="module")
def clean():
    """Findings that give no reason."""
    with Bundle(MODEL) as bundle:
        manifest = bundle.manifest
    positions = TilePositions(np.zeros((100, 2), int), 64, 0.5, "native", quality=Quality(9, 0, 0))
    bag = Bag.encoded(np.zeros((100, manifest.width), np.float32), positions, np.arange(100), "fp32")
    task = Classification(manifest.decision)
    raw = np.array([0.01, 0.99], np.float32)
    answer, probabilities, thresholds, _ = task.predict(raw)
    score = Score(
        task=task,
        raw=raw,
        prediction=answer,
        probabilities=probabilities,
        thresholds=thresholds,
        evidence=np.zeros((100, 2), np.float32),
        graphs=(ENCODER,),
        overflowed=False,
        novelty=1.0,
    )
    return Findings(bag, score, manifest)


def with_manifest(**changes):
    return lambda findings: replace(findings, manifest=replace(findings.manifest, **changes))


def with_score(**changes):
    return lambda findings: replace(findings, score=replace(findings.score, **changes))


def with_positions(**changes):
    def change(findings):
        return replace(findings, bag=replace(findings.bag, positions=replace(findings.bag.positions, **changes)))

    return change


def with_quality(**changes):
    return with_positions(quality=replace(Quality(9, 0, 0), **changes))


# For each check, by its function's name, the faults that it alone must report.
FAULTS = {
    "find_unverified_features": [lambda findings: replace(findings, bag=Bag(findings.bag.features))],
    "find_unverified_model": [with_manifest(verified=False), with_manifest(classes_checked=False)],
    "find_graph_in_doubt": [with_score(graphs=(Graph("encoder", "int8", {}, score_error=1, doubt="its AUC falls"),))],
    "find_lone_slide": [with_manifest(unit="patient", pooled_share=0.11)],
    "find_pooled_slides": [lambda findings: replace(findings, case_slides=2)],
    "find_uncertain_prediction": [
        with_score(raw=np.array([0.4, 0.6])),
        with_score(graphs=(Graph("encoder", "int8", {}, score_error=0.5),)),
        with_score(raw=np.array([0.4, 0.6]), graphs=(Graph("encoder", "int8", {}, score_error=0.5),)),
    ],
    "find_unlearned_labels": [with_score(task=MultiLabel(LABELS, unlearned=("a",)))],
    "find_unlearned_number": [
        with_manifest(decision=None, calibration=None, value_rule=replace(VALUE, learned=False)),
        with_manifest(decision=None, calibration=None, risk_rule=replace(RISK, learned=None)),
    ],
    "find_unlike_training": [with_score(novelty=1.001)],
    "find_little_tissue": [with_positions(coords=np.zeros((15, 2), int))],
    "find_blur": [with_quality(blurred_share=0.26, unscored_share=0.26)],
    "find_ink": [with_quality(ink_share=0.51)],
    "find_damaged_tiles": [with_quality(damaged_tiles=1)],
    "find_unscored_tissue": [with_quality(unscored_share=0.21)],
    "find_mpp_mismatch": [with_quality(stated_magnification=40), with_quality(stated_magnification=10)],
}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.find.__name__)
def test_each_check_reports_its_own_fault_and_is_in_the_manual(check, clean):
    assert check.find(clean) is None
    for add_fault in FAULTS[check.find.__name__]:
        findings = add_fault(clean)
        (reason,) = review(findings)
        assert reason == Reason(check.code, check.find(findings))
        assert re.fullmatch(r"[A-Z\d].*\.", reason.message)
        assert review(replace(findings, score=None)) == ([] if check.needs_score else [reason])
    assert any(f"`{check.code}`" in page.read_text() for page in DOCS.rglob("*.md"))


def test_the_rows_of_another_tool_s_file_are_not_counted_as_tiles(clean):
    few = with_positions(coords=np.zeros((3, 2), int), reader=None)(clean)
    assert review(few) == []


def test_a_new_check_takes_one_function_and_one_row(monkeypatch, tmp_path):
    def find_odd_size(findings):
        return f"It has {len(findings.bag.features)} tiles."

    monkeypatch.setattr("cattctl.engine.review.CHECKS", [*CHECKS, Check("odd_size", find_odd_size, needs_score=False)])
    slide = STORED / "inputs/slide.svs"
    with Engine(MODEL) as engine:
        results = [engine.infer(slide, output=tmp_path), *engine.extract_many([slide], tmp_path)]
        results.append(engine.infer(tmp_path / "slide.h5"))
    with Engine(STORED / "bundle-4/image.catt") as engine:
        image = engine.infer(STORED / "inputs/frame.png")
    for result in results:
        assert (result.status, result.reasons[-1]) == ("review", Reason("odd_size", f"It has {result.tiles} tiles."))
    assert (image.status, image.reasons[-1].code) == ("review", "odd_size")
    assert f"It has {results[0].tiles} tiles." in (tmp_path / "slide/report.html").read_text()
