"""Measuring how far INT8 moves a model's scores."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from cattctl import runs
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.bundle.margins import margin_needed
from cattctl.engine.bundle.tasks import Classification
from cattctl.exporting import convert
from cattctl.exporting.int8 import calibration, score_check
from cattctl.exporting.options import Options
from cattctl.models.encoders.encoder import load_encoder
from cattctl.odds import log_odds, sigmoid
from tests.helpers import TILE, load


def test_saturated_probabilities_do_not_hide_the_error_of_a_score(run):
    positive = np.array([[0.001, 0.004], [0.999, 0.999]])
    scores = np.stack([1 - positive, positive], -1)
    check = score_check.judge(runs.load_run(run), np.array([0, 1]), scores, scores)
    assert check.figures["largest_move"] == pytest.approx(0.003)
    assert check.score_error == pytest.approx(0.3, abs=0.01)  # four times the odds carries 0.2 over 0.5
    swapped = np.stack([scores[:, 0], scores[::-1, 0]], 1)
    assert "falls from 1.000 to 0.000" in score_check.judge(runs.load_run(run), np.array([0, 1]), scores, swapped).doubt


@pytest.mark.parametrize("threshold", [0.002, 0.5, 0.97])
def test_under_any_threshold_the_error_covers_what_was_measured_and_no_more(run, threshold):
    def pair(*odds):
        positive = sigmoid(np.array(odds))
        return np.stack([1 - positive, positive], -1)

    decision = Decision(("normal", "tumour"), (1 - threshold, threshold))
    scores = np.stack([pair(-0.2, 0.2), pair(9, 9)])
    check = score_check.judge(replace(runs.load_run(run), decision=decision), np.array([0, 1]), scores, scores)
    graphs = [Graph("encoder", "int8", check.figures, "cpu", check.score_error)]
    at_threshold = float(log_odds(threshold))
    for distance, is_close in ((0.39, True), (-0.39, True), (0.41, False), (-0.41, False)):
        assert Classification(decision).is_close_call(pair(at_threshold + distance)[0], graphs) == is_close

    # `verify` passes that shift wherever a score lies, and fails a larger one across the threshold.
    assert all(margin_needed(pair(odds, odds + 0.39), decision) < check.score_error for odds in np.arange(-9, 9, 0.2))
    assert margin_needed(pair(at_threshold - 0.21, at_threshold + 0.21), decision) > check.score_error


def test_with_many_classes_the_error_covers_two_rivals_near_a_half(run):
    many = runs.load_run(run)
    many = replace(many, head=replace(many.head, outputs=5), decision=Decision(tuple("abcde"), (0.2,) * 5))
    logits = np.array([[[9, 0, 0, 0, 0], [9, 0.3, 0, 0, 0]], [[0, 9, 0, 0, 0]] * 2])
    scores = torch.tensor(logits).softmax(-1).numpy()
    flipped = torch.tensor([5, 5.29, 0, 0, 0]).softmax(0).numpy()  # was 5 against 4.99, before the same shift
    assert many.decision.margin(flipped) <= score_check.judge(many, np.array([0, 1]), scores, scores).score_error


def test_a_rare_class_is_among_the_slides_that_measure(run):
    first = runs.load_run(run).slides[0]
    slides = [replace(first, path=f"{n}.svs", label="rare" if n < 2 else "common") for n in range(500)]
    assert [slide.label for slide in calibration.other_slides(slides, [], 10)].count("rare") == 2


def test_the_int8_check_finds_the_stored_features_of_copied_slides(run, tmp_path):
    trained = runs.load_run(run)
    copies = [replace(slide, path=shutil.copy(slide.path, tmp_path)) for slide in trained.slides[:8]]

    def in_float(_):
        raise AssertionError("A slide was encoded again.")

    def in_int8(tiles):
        return {"features": np.ones((len(tiles), trained.head.width), np.float32)}

    checker = score_check.SlideChecker(run, trained, trained.fingerprint, Options("model"))
    assert checker.check(copies, in_float, in_int8).figures["slides"] == 8


def test_the_worst_runtime_sets_the_error(run):
    trained = runs.load_run(run)

    def runtime(noise):
        def encode(tiles):
            features = exact(tiles)["features"]
            return {"features": features + noise * features[:, ::-1]}

        return encode

    exact = load(convert.encoder_graph(load_encoder("timm:test_resnet", TILE, run / runs.ENCODER)))
    checker = score_check.SlideChecker(run, trained, trained.fingerprint, Options("model"))
    mild = checker.check(trained.slides[:8], exact, runtime(0.001))
    both = checker.check(trained.slides[:8], exact, runtime(0.001), runtime(0.02))
    assert both.score_error > 5 * mild.score_error > 0


def test_a_doubt_in_any_runtime_holds_for_the_graph():
    checks = [score_check.ScoreCheck({"move_limit": 0.3}, 0.2), score_check.ScoreCheck({"move_limit": 0.1}, 0.1, "no")]
    assert score_check.worst_of(checks) == score_check.ScoreCheck({"move_limit": 0.3}, 0.2, "no")
