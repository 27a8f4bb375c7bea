"""Regression and survival, from a run folder to each thing that a score writes."""

import csv
import json
import shutil
from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest
import torch

from cattctl import CattctlError, Engine, ModelCard, Panel, Result, evaluate, export, runs, write_index
from cattctl.engine.features.other_tools import read_bag
from cattctl.engine.verify import verify
from cattctl.exporting.builder import Builder
from cattctl.exporting.int8.score_check import judge_numbers
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import HeadModule, HeadSpec
from tests.engine.outputs.test_dicom import errors, said, slide_group, write_scan
from tests.helpers import assert_fits_the_schema, cattctl, codes, reseal
from tests.numeric import RISK, VALUE
from tests.service.parts import audit, serving


@pytest.fixture(scope="module")
def survival_run(run, tmp_path_factory):
    """The shared run, with a head whose output is about 0 for a normal slide and 2 for one with a lesion."""
    folder = shutil.copytree(run, tmp_path_factory.mktemp("numeric") / "run")
    record = runs.load_run(folder)
    means = np.stack([read_bag(folder / slide.features).features.mean(0) for slide in record.slides])
    has_lesion = np.array([slide.label == "tumour" for slide in record.slides])
    direction = means[has_lesion].mean(0) - means[~has_lesion].mean(0)
    weight = 2 * direction / (direction @ direction)
    head = HeadModule(HeadSpec("mean", record.head.width, outputs=1, link="identity"))
    head.standardiser.mean.copy_(torch.from_numpy(means.mean(0)))
    for part in (head.members[0], head.linear):
        part.classifier.weight.copy_(torch.from_numpy(weight / 2)[None])
        part.classifier.bias.fill_(0.5)
    record = replace(
        record, head=head.spec, decision=None, calibration=None, held_out=(), evidence_scale=None, risk_rule=RISK
    )
    weights = dict.fromkeys((runs.HEAD, *map(runs.fold_head, range(3))), head)
    metrics = json.dumps({"c_index": {"mean": 0.7, "std": 0.02}})
    return runs.save_run(folder, record, weights, {runs.METRICS: metrics}).path


@pytest.fixture(scope="module")
def survival(survival_run, bundle, cohort):
    output = survival_run.with_name("survival.catt")
    return export(survival_run, output=output, encoder_from=bundle, precision=["int8"], check_slides=cohort)


@pytest.fixture(scope="module")
def regression(survival):
    def with_value(manifest):
        return replace(manifest, name="size", risk_rule=None, value_rule=VALUE)

    return reseal(survival, survival.with_name("size.catt"), with_value)


def test_the_answer_is_pytorch_s_and_the_tiles_evidence_adds_up_to_it(survival_run, survival, regression, slide):
    with Panel([survival, regression], precision="fp32") as panel:
        risk, value = panel.infer(slide, arrays=True).values()
    head = runs.load_head(survival_run, runs.load_run(survival_run))
    output = head(torch.from_numpy(risk.arrays.features)).item()
    assert (risk.status, risk.prediction, risk.risk_group, risk.probabilities) == ("ok", "high", "high", None)
    assert risk.risk == pytest.approx(0.5 * (output - 0.2), abs=1e-4)
    assert (value.status, value.prediction, value.target) == ("ok", None, VALUE.name)
    assert value.value == pytest.approx(40 + 10 * output, abs=1e-3)
    assert value.arrays.evidence.shape == (value.tiles, 1)
    assert value.arrays.evidence.sum() == pytest.approx(value.value - 50, abs=1e-3)
    assert value.top_tiles[0].score == pytest.approx(value.arrays.evidence.max())
    for result in (risk, value):
        assert_fits_the_schema(result.to_dict())
        assert Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result
        failed = result.without_score("error", [])
        assert (failed.value, failed.interval, failed.risk, failed.survival) == (None,) * 4


def test_the_command_prints_and_saves_both_beside_a_class(survival, regression, bundle, slide, tmp_path):
    models = [f"--model={model}" for model in (survival, regression, bundle)]
    printed = cattctl("infer", slide, *models, "--precision", "fp32", "-o", tmp_path).stdout
    assert all(words in printed for words in ("high risk, ok", "no event by os_months 12: ", "90% interval", "tumour"))
    write_index(tmp_path)
    write_index(tmp_path)  # It must know its own table again.
    assert not (tmp_path / "cattctl-results.csv").exists()
    with (tmp_path / "results.csv").open() as file:
        size, risk, _ = csv.DictReader(file)
    assert float(size["interval_high"]) == pytest.approx(float(size["value"]) + 12)
    assert float(risk["p_no_event_by_24"]) == pytest.approx(0.5 ** np.exp(float(risk["risk"])))
    assert size["risk"] == risk["value"] == risk["p_tumour"] == ""

    folder = tmp_path / slide.stem
    for page in (tmp_path / "index.html", folder / "size/report.html"):
        assert "&lt;b&gt;size" in page.read_text()
        assert VALUE.name not in page.read_text()
    report = (folder / "survival/report.html").read_text()
    assert all(words in report for words in ("No event by 24", "most for a higher risk", "most for a lower risk"))
    for tile in json.loads((folder / "survival/tiles.geojson").read_text())["features"]:
        properties = tile["properties"]
        direction = "higher" if properties["measurements"]["evidence"] > 0 else "lower"
        assert properties["classification"]["name"] == f"for a {direction} risk"


def test_dicom_holds_the_numbers(survival, regression, tmp_path):
    with Panel([survival, regression], precision="fp32") as panel:
        risk, value = panel.infer(write_scan(tmp_path / "scan"), output=tmp_path / "out").values()
    paths = [tmp_path / "out" / result.slide / "dicom/report.dcm" for result in (risk, value)]
    reports = [hd.sr.srread(path) for path in paths]
    found = {each.name.value: each.value for report in reports for each in slide_group(report).get_measurements()}
    curve = {f"no_event_{time:g}": share for time, share in zip(RISK.times, risk.survival.probabilities, strict=True)}
    interval = {"interval_low": value.interval.low, "interval_high": value.interval.high, "coverage": 0.9}
    assert found == pytest.approx({"risk": risk.risk, "value": value.value, **curve, **interval})
    assert said(reports[0], "risk_group") == [f"risk_{risk.risk_group}"]
    assert said(reports[1], "target") == [VALUE.name]
    assert not errors(*paths, paths[0].with_name("heatmap.dcm"))


def test_the_service_answers_and_audits_a_risk(survival, slide, tmp_path):
    with Engine(survival, precision="fp32") as engine, serving({"m": engine}, tmp_path, [slide.parent]) as client:
        result = client.ended(client.submit(slide))["result"]
        assert client.get("/v1/models").json()[0]["task"] == "survival"
    assert result["risk"] > 0
    assert audit(tmp_path)[-1]["risk"] == result["risk"]


def test_int8_is_measured_and_a_risk_near_the_cut_is_scored_again(survival, cohort, slide, tmp_path):
    with Engine(survival, precision="fp32") as engine:
        exact = engine.infer(slide)

    def with_cut(below):
        rule = replace(RISK, cuts=(exact.risk - below,))
        return reseal(survival, tmp_path / f"{below}.catt", lambda manifest: replace(manifest, risk_rule=rule))

    for model, rescored in ((with_cut(0.5), False), (with_cut(1e-4), True)):
        with Engine(model, backend="cpu") as engine:
            result = engine.infer(slide)
        assert result.runtime.rescored == rescored
        assert (result.risk == pytest.approx(exact.risk, abs=1e-5)) == rescored
        assert result.risk_group == "high"
        assert codes(result) == (["uncertain"] if rescored else [])
    (scores,) = [
        each for each in verify(survival, slides=cohort / "s01.svs", backend="cpu") if "scores" in each.subject
    ]
    assert scores.passed
    assert scores.error > 0


@pytest.mark.parametrize(
    ("rule", "move", "doubt"),
    [
        (VALUE, 0.14, None),
        (VALUE, 0.16, "a value by up to 1.6, over 1.5"),
        (RISK, 0.3, "a risk"),
        (RISK, np.nan, "NaN"),
    ],
)
def test_a_graph_that_moves_a_number_too_far_in_any_runtime_is_in_doubt(rule, move, doubt):
    final = np.zeros((8, 3, 1), np.float32)
    held_out = final.copy()
    held_out[5, 2] = -move
    check = judge_numbers(rule, final, held_out)
    assert doubt in check.doubt if doubt else (check.doubt, check.score_error) == (None, pytest.approx(move))


def test_a_head_with_a_dictionary_matches_pytorch():
    builder = Builder()
    builder.add_head(HeadModule(HeadSpec("dsmil", 16, 1, CausalBranch(4), members=2, link="identity")))
    assert builder.graphs[0].parity["output_error"] < 1e-5


def test_the_card_says_what_it_predicts(survival, regression):
    card = ModelCard.read(survival)
    lines = dict(card.lines())
    assert (card.task, card.classes) == ("survival", ())
    assert lines["Held out"] == "c_index 0.700 ± 0.020"
    assert lines["Risk groups"] == "low up to 0, then high; a risk within 0.08 of a cut is uncertain"
    assert lines["int8 encoder"].startswith("moves a risk by up to")
    assert dict(ModelCard.read(regression).lines())["Interval"] == "90%, from 8 below the value to 12 above it"


def test_what_is_only_for_classes_is_refused(survival_run, survival, cohort, tmp_path):
    with pytest.raises(CattctlError, match="only for a model with classes"):
        evaluate(cohort / "labels.csv", model=survival, slides=cohort, recalibrate=tmp_path / "ours.catt")
    with pytest.raises(CattctlError, match="cannot stop early: a value or a risk"):
        Engine(survival, early_stop=True)
    for setting in ({"prevalence": "high=0.1"}, {"sensitivity": 0.9}):
        with pytest.raises(CattctlError, match="cannot be used with a regression or survival run"):
            export(survival_run, output=tmp_path / "m.catt", **setting)
