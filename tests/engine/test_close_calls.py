"""Settling a close call, with a small attention head in NumPy and features whose rounding is known."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cattctl import Engine
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Decision, Graph
from cattctl.engine.close_calls import settle_close_call
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Head
from cattctl.engine.pipeline import Clock
from cattctl.errors import Rejected
from cattctl.odds import log_odds, sigmoid
from cattctl.synthetic import write_section
from tests.engine.test_engine import with_int8
from tests.helpers import codes, reseal, with_narrowest_bands

TILES = 2000
ROUNDING = 0.1
ATTENTION, VOTE, STRENGTH = range(3)  # the columns of the features


def pool(features):
    """Pool as DSMIL does: the strongest tile's features change the score of the whole bag."""
    critical = features[:, STRENGTH].argmax()
    weights = np.exp(features[:, ATTENTION] - features[:, ATTENTION].max())
    evidence = weights / weights.sum() * features[:, VOTE]
    probability = sigmoid(evidence.sum() + 0.3 * features[critical, VOTE])
    return {
        "probabilities": np.array([1 - probability, probability], np.float32),
        "evidence": np.stack([-evidence, evidence], 1),
        "total": features.sum(0),
        "critical": np.array([[critical]]),
    }


@pytest.fixture(scope="module")
def manifest():
    with Bundle(Path(__file__).parents[1] / "stored/bundle-4/slide.catt") as bundle:
        return replace(bundle.manifest, calibration=None, references=(), averages_strongest_tile=False, order=None)


class Slide:
    """Features in float and rounded, which counts the tiles that are encoded again."""

    def __init__(self, manifest, seed, tiles=TILES, bias=0.0):
        rng = np.random.default_rng(seed)
        self.manifest = manifest
        self.exact = rng.normal(size=(tiles, 3)).astype(np.float32)
        rounded = self.exact + rng.normal(bias, ROUNDING, self.exact.shape).astype(np.float32)
        self.bag = Bag.encoded(rounded, None, 2 * np.arange(tiles), "int8")  # numbers need not be rows
        self.asked = []

    def encode(self, numbers, precision):
        self.asked.extend(numbers)
        return Bag.encoded(self.exact[numbers // 2], None, numbers, precision)

    def head(self, past_threshold):
        """Return a head by which the slide's log-odds in float lie this far past the threshold."""
        threshold = float(sigmoid(log_odds(pool(self.exact)["probabilities"][1]) - past_threshold))
        selection = SimpleNamespace(
            backends=[None],
            heads=[pool],
            head_graph=Graph("head", "fp32", {}),
            encoder_graph=lambda precision: Graph("encoder", precision, {}, score_error=0.3),
        )
        decision = Decision(("no", "yes"), (1 - threshold, threshold))
        return Head(replace(self.manifest, decision=decision), selection, Clock(), rescoring=True)

    def settle(self, past_threshold):
        head = self.head(past_threshold)
        return settle_close_call(head, self.bag, head.score(self.bag), self.encode)


@pytest.mark.parametrize("bias", [0, 0.05], ids=["errors that cancel", "errors that add up"])
def test_a_close_call_ends_with_the_prediction_in_float(manifest, bias):
    wrong_at_first = 0
    for seed, distance in enumerate(np.linspace(-0.06, 0.06, 40)):
        slide = Slide(manifest, seed, bias=bias)
        truth = "yes" if distance > 0 else "no"
        wrong_at_first += slide.head(distance).score(slide.bag).prediction != truth
        _, score = slide.settle(distance)
        assert (score.prediction, score.rescored, score.is_close_call) == (truth, True, False)
    assert wrong_at_first >= 5


def test_the_closer_the_call_the_more_tiles_are_encoded_again_and_each_only_once(manifest):
    counts = []
    for distance in (0.3, 0.01, 1e-5):
        slide = Slide(manifest, seed=0)
        slide.settle(distance)
        assert len(set(slide.asked)) == len(slide.asked)
        counts.append(len(slide.asked))
    assert counts[0] < 0.05 * TILES and counts[0] < counts[1] < counts[2] == TILES


def test_a_tile_that_is_the_strongest_only_in_float_is_found_though_it_has_no_evidence(manifest):
    slide = Slide(manifest, seed=1)
    slide.exact[:2] = [[-9, 1, 6.0], [-9, -1, 5.95]]
    slide.bag.features[:2] = [[-9, 1, 5.95], [-9, -1, 6.0]]
    assert slide.head(0.2).score(slide.bag).prediction == "no"
    assert slide.settle(0.2)[1].prediction == "yes"
    assert len(slide.asked) < 0.2 * TILES


def test_the_given_bag_stays_as_it_was_and_the_new_one_says_which_rows_are_in_float(manifest):
    slide = Slide(manifest, seed=2)
    before = slide.bag.features.copy()
    bag, score = slide.settle(0.1)
    assert np.array_equal(slide.bag.features, before) and set(slide.bag.precisions) == {"int8"}
    in_float = bag.precisions == "fp32"
    assert bag.numbers[in_float].tolist() == sorted(slide.asked)
    assert np.array_equal(bag.features, np.where(in_float[:, None], slide.exact, before))
    assert slide.settle(0.1)[1].probabilities == score.probabilities


def test_a_clear_score_is_left_alone(manifest):
    slide = Slide(manifest, seed=0)
    bag, score = slide.settle(4)
    assert bag is slide.bag and not score.rescored and not slide.asked


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("tiles", "overflow"), [(1, False), (60, False), (TILES, True)])
def test_a_small_bag_or_an_overflow_is_encoded_again_whole(manifest, tiles, overflow):
    slide = Slide(manifest, seed=0, tiles=tiles)
    if overflow:
        slide.bag.features[7] = np.nan
    bag, score = slide.settle(0.1)
    assert np.array_equal(bag.features, slide.exact) and bag.precision == "fp32" and not score.overflowed


def test_max_pooling_has_every_tile_encoded_again(manifest):
    slide = Slide(replace(manifest, architecture="max"), seed=0)
    bag, _ = slide.settle(0.3)
    assert np.array_equal(bag.features, slide.exact)


def test_a_tile_that_cannot_be_read_again_gives_no_score(manifest):
    slide = Slide(manifest, seed=0)
    head = slide.head(0.1)
    with pytest.raises(Rejected, match="not twice"):
        settle_close_call(head, slide.bag, head.score(slide.bag), lambda numbers, to: slide.encode(numbers[1:], to))


def test_the_engine_settles_a_large_slide_with_a_few_of_its_tiles(bundle, tmp_path):
    slide = tmp_path / "large.svs"
    write_section(slide, np.random.default_rng(0), lesion=True, side=1536)
    banded = reseal(bundle, tmp_path / "banded.catt", with_narrowest_bands)
    model = reseal(banded, tmp_path / "m.catt", with_int8(score_error=1.0))
    with Engine(model, precision="fp32") as in_fp32, Engine(model) as auto:
        exact = in_fp32.infer(slide, arrays=True)
        result = auto.infer(slide, arrays=True)
    assert (result.runtime.precision, result.runtime.rescored) == ("int8", True)
    assert (codes(result), result.prediction, result.tiles) == (codes(exact), exact.prediction, exact.tiles)
    in_float = np.isclose(result.arrays.features, exact.arrays.features, atol=1e-4).all(1)
    assert 32 <= in_float.sum() < result.tiles / 3
