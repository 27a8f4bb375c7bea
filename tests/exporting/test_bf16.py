"""Exporting in bf16, with slides or without, and with or without a runtime for it."""

import sys
from contextlib import closing

import numpy as np
import pytest

from cattctl import CattctlError, Engine, runs
from cattctl.engine.backends import open_backend
from cattctl.engine.backends.selection import Options, select
from cattctl.engine.bundle.archive import Bundle, graph_member
from cattctl.engine.bundle.manifest import most_moved
from cattctl.engine.bundle.margins import shift_of
from cattctl.exporting import bf16
from cattctl.exporting.int8 import image_check, score_check
from cattctl.odds import sigmoid
from tests.helpers import cattctl, codes

needs_bf16 = pytest.mark.skipif("bf16" not in open_backend("openvino").runs, reason="this CPU has no bf16")


def bf16_graph(path):
    with Bundle(path) as bundle:
        return bundle.manifest.graph("encoder", "bf16")


@pytest.fixture(scope="module")
def without_slides(run, cohort, tiny, tmp_path_factory):
    """Return the bundle of a run on features, from a machine that has no runtime for bf16."""
    folder = tmp_path_factory.mktemp("bf16")
    cattctl("train", cohort / "labels.csv", "--features", run / "features", "--folds", 0, "--members", 1, "-o", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino", None)
        cattctl("export", folder, *tiny, "-o", folder / "m.catt")
    return folder / "m.catt"


def test_it_needs_neither_slides_nor_its_runtime_and_takes_no_room(without_slides):
    graph = bf16_graph(without_slides)
    assert graph.doubt is None and graph.score_error > 0
    assert 1e-4 < graph.parity["feature_error"] < bf16.LIMIT
    assert graph_member(graph) == "graphs/encoder.fp32.cpu.onnx"


@needs_bf16
def test_the_error_that_was_set_without_slides_holds_on_slides(without_slides, cohort):
    assert cattctl("verify", without_slides, "--backend", "openvino", "--slides", cohort).stdout.count("bf16") == 2
    with Bundle(without_slides) as bundle, closing(select(bundle, Options(precision="bf16"))) as selection:
        assert selection.encoder_graph("bf16").score_error > bf16_graph(without_slides).score_error


def test_it_is_measured_on_the_slides_and_kept_in_doubt_if_it_fails_but_is_named(run, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(score_check, "MAX_AUC_LOSS", -1)
    assert "will not use bf16" in cattctl("export", run, "--precision", "bf16", "-o", tmp_path / "m.catt").stderr
    graph = bf16_graph(tmp_path / "m.catt")
    assert "AUC falls" in graph.doubt and graph.parity["slides"] == 20
    assert 0 < graph.parity["largest_move"] <= most_moved(shift_of(graph, runs.load_run(run).decision))
    with Engine(tmp_path / "m.catt", backend="openvino") as auto:
        assert auto.infer(slide).runtime.precision == "fp32"
    if "bf16" in open_backend("openvino").runs:
        with Engine(tmp_path / "m.catt", precision="bf16") as forced:
            assert codes(forced.infer(slide)) == ["unverified_model"]


def test_an_encoder_alone_gets_it_unless_it_strays(tiny, tmp_path, monkeypatch):
    cattctl("export", *tiny, "-o", tmp_path / "m.catt")
    assert bf16_graph(tmp_path / "m.catt").doubt is None
    monkeypatch.setattr(bf16, "LIMIT", 1e-4)
    assert "no bf16 graph" in cattctl("export", *tiny, "-o", tmp_path / "m.catt").stderr
    with pytest.raises(CattctlError, match="bf16"):
        Engine(tmp_path / "m.catt", precision="bf16")


def test_an_image_model_is_measured_on_its_images(image_bundle):
    graph = bf16_graph(image_bundle)
    assert graph.doubt is None and graph.parity["images"] >= image_check.MIN_IMAGES
    assert graph.score_error > 0


def test_an_image_model_whose_images_are_too_few_goes_by_single_images(image_run, tmp_path, monkeypatch):
    monkeypatch.setattr(image_check, "MIN_IMAGES", 1000)
    cattctl("export", image_run, "--precision", "bf16", "-o", tmp_path / "m.catt")
    graph = bf16_graph(tmp_path / "m.catt")
    assert graph.doubt is None and graph.parity["logit_move"] > 0
    assert graph.score_error == pytest.approx(np.tanh(bf16.MARGIN * graph.parity["logit_move"] / 4))


@pytest.mark.parametrize("offset", [0, 50], ids=["in the open", "saturated"])
def test_errors_that_cancel_in_a_bag_or_hide_near_certainty_still_count(offset):
    def head(bag):
        logit = bag.mean() + offset
        return {"logits": np.array([[-logit / 2, logit / 2]]), "probabilities": sigmoid([-logit, logit])}

    assert bf16.bag_shift(head, np.array([[0.3], [-0.3]]), np.zeros((2, 1))) == pytest.approx(0.3)
