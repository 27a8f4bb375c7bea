"""The error of a score holds for the runtime that runs, whichever runtimes export measured."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cattctl import Engine
from cattctl.engine.backends.graphs import error_factor
from cattctl.engine.backends.selection import Options, select
from cattctl.engine.bundle.archive import Bundle, write_bundle
from cattctl.engine.bundle.manifest import Decision, Graph, most_moved
from cattctl.engine.bundle.margins import with_scaled_margin
from tests.helpers import cattctl, codes, json_lines, reseal

STORED = Path(__file__).parents[2] / "stored"
EXACT = np.array([[10.0, 0, 0], [0, 10, 0]])
MEASURED = EXACT + np.array([0, 0, 0.5])


def errors(path, backend):
    """Return the INT8 encoder's error as the bundle stores it, and as the engine goes by it."""
    with Bundle(path) as bundle, closing(select(bundle, Options(backend, precision="int8"))) as selection:
        return bundle.manifest.graph("encoder", "int8").score_error, selection.encoder_graph("int8").score_error


def exported_without_openvino(source, target):
    with Bundle(source) as bundle:
        members = {name: bundle.read(name) for name in bundle.manifest.members if "openvino" not in name}
        write_bundle(target, bundle.manifest, members)
    return target


@pytest.mark.parametrize(
    ("drift", "factor"), [([0, 0], 1), ([1e-6, 0], 1), ([0.01, 0], 2), ([0.5, 0.5], 2), ([0.1, 1.5], 4)]
)
def test_other_arithmetic_at_least_doubles_the_error(drift, factor):
    found = MEASURED + np.outer(drift, [1, 0, 0])
    assert error_factor(found, MEASURED, EXACT) == pytest.approx(factor)
    assert error_factor(np.tile(found, (3, 1)), MEASURED, EXACT) == pytest.approx(factor)  # as on a GPU


def by_threshold(shift):
    """Return how far above a threshold of 0.05 a shift reaches."""
    return 1 / (1 + 19 * math.exp(-shift)) - 0.05


@pytest.mark.parametrize(
    ("precision", "decision", "margin"),
    [
        ("int8", Decision(("a", "b"), (0.95, 0.05)), by_threshold),
        ("int8", Decision(("a", "b"), (0.95, 0.05), "sigmoid"), by_threshold),
        ("int8", Decision(("a", "b"), (0.5, 0.5), "sigmoid"), lambda shift: math.tanh(shift / 2) / 2),
        ("int8", Decision(("a", "b", "c"), (0.1, 0.1, 0.8)), most_moved),
        ("int8", Decision(("a", "b"), (0.05, 0.5), "sigmoid", "each"), most_moved),
        ("bf16", Decision(("a", "b"), (0.95, 0.05)), by_threshold),
    ],
)
def test_the_error_is_scaled_in_log_odds(precision, decision, margin):
    graph = Graph("encoder", precision, {"move_limit": math.tanh(0.1)}, score_error=margin(0.5))
    scaled = with_scaled_margin(graph, decision, 3)
    assert scaled.score_error == pytest.approx(margin(1.5), rel=1e-3)
    assert scaled.parity["move_limit"] == pytest.approx(math.tanh(0.3), rel=1e-3)


@pytest.mark.parametrize("name", ["bundle", "image_bundle"])
def test_only_a_runtime_that_export_did_not_measure_has_a_wider_error(name, request, tmp_path):
    path = request.getfixturevalue(name)
    stored, _ = errors(path, "cpu")
    assert errors(path, "cpu") == errors(path, "openvino") == (stored, stored)
    unmeasured = exported_without_openvino(path, tmp_path / "m.catt")
    assert errors(unmeasured, "cpu") == (stored, stored)
    assert errors(unmeasured, "openvino")[1] > 1.5 * stored


def test_a_released_bundle_has_a_wider_error_in_openvino():
    stored, as_run = errors(STORED / "bundle-4/int8.catt", "openvino")
    assert as_run > 1.5 * stored


def test_the_wider_error_makes_a_close_call_and_is_verify_s_limit(bundle, slide, tmp_path):
    with Engine(bundle, backend="openvino", precision="int8") as engine, Bundle(bundle) as opened:
        margin = opened.manifest.decision.margin(engine.infer(slide, arrays=True).arrays.raw_probabilities)

    def nearly_close(manifest):
        graphs = tuple(replace(graph, score_error=0.95 * margin) for graph in manifest.graphs)
        return replace(manifest, graphs=graphs)

    measured = reseal(bundle, tmp_path / "measured.catt", nearly_close)
    unmeasured = exported_without_openvino(measured, tmp_path / "unmeasured.catt")
    for path, expected in ((measured, []), (unmeasured, ["uncertain"])):
        with Engine(path, backend="openvino", precision="int8") as engine:
            assert codes(engine.infer(slide)) == expected
    checks = json_lines(cattctl("verify", unmeasured, "--backend", "openvino", "--slides", slide.parent, "--json"))
    (scores,) = (check for check in checks if (check["precision"], check["subject"]) == ("int8", "scores of 1"))
    assert scores["limit"] == errors(unmeasured, "openvino")[1] > margin
