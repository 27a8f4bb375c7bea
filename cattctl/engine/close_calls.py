"""Settling a close call, by encoding again in float only the tiles that can move the score.

The tiles that have been encoded twice show what rounding does to this slide's features, in this runtime. Each trial
adds those errors at random to the other tiles, and scores the bag. The trials show how far the score can still move,
and which tiles move it. So the method needs nothing from export.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats
from cattctl.engine.backends import on_host
from cattctl.engine.encoder import Encode
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Head, Score, Values
from cattctl.errors import Rejected
from cattctl.odds import log_odds

FIRST_ROUND = 32  # tiles. Fewer would say too little about the errors
GROWTH = 0.7  # a later round's size, as a share of the tiles that are already in float
TRIALS = 8
SAFETY = 3  # the prediction must survive this many times the trials' move

Rows = NDArray[np.intp]


class _Outlook(NamedTuple):
    """Which tiles' rounding can move a bag's score."""

    influence: Floats  # each tile's, in any unit
    critical: Rows  # the tiles that are, or could be, a member's strongest


def settle_close_call(head: Head, bag: Bag, score: Score, encode: Encode) -> tuple[Bag, Score]:
    """Return the bag and its score as they are, or for a close call with as many tiles in float as it takes."""
    if not head.must_encode_again(bag, score):
        return bag, score
    # The same slide must always give the same result.
    rng = np.random.default_rng(0)
    mixed = _MixedBag(bag, encode)
    outlook = _Outlook(np.abs(score.evidence).max(1), score.critical)
    while True:
        # The errors of a sample do not show how far off each feature's largest value is.
        if score.overflowed or head.takes_maxima:
            mixed.encode_again(mixed.rounded_rows)
        else:
            mixed.encode_again(_next_rows(mixed, outlook, rng))
        score = head.score(mixed.bag)
        if len(mixed.rounded_rows) == 0:
            return mixed.bag, replace(score, rescored=True)
        if score.overflowed:
            continue
        move, outlook = _run_trials(head, mixed, score, rng)
        if score.task.is_settled(score.raw, SAFETY * move):
            return mixed.bag, replace(score, rescored=True)


class _MixedBag:
    """A copy of a bag, whose rows are replaced by those in float."""

    def __init__(self, bag: Bag, encode: Encode) -> None:
        assert bag.numbers is not None and bag.precisions is not None
        self._encode = encode
        self._numbers = bag.numbers
        self._precisions = bag.precisions.copy()
        self.features = on_host(bag.features).copy()
        self.bag = replace(bag, features=self.features, precisions=self._precisions)
        self.errors: Values = self.features[:0].copy()  # float minus rounded, for each tile that was encoded twice

    @property
    def rounded_rows(self) -> Rows:
        """The rows that are not yet in float."""
        return np.flatnonzero(self._precisions != "fp32")

    def encode_again(self, rows: Rows) -> None:
        """Put these rows, which are in ascending order, in float."""
        exact = self._encode(self._numbers[rows], "fp32")
        if len(exact.features) < len(rows):
            raise Rejected("unreadable", "A tile could be read once but not twice. Was the file changed meanwhile?")
        features = on_host(exact.features)
        if len(rows) < len(self.rounded_rows):  # or no trial will need them
            self.errors = np.concatenate([self.errors, features - self.features[rows]])
        self.features[rows] = features
        self._precisions[rows] = "fp32"


def _next_rows(mixed: _MixedBag, outlook: _Outlook, rng: np.random.Generator) -> Rows:
    """Return the rows to encode in the next round: the critical ones, and a sample of the others by influence."""
    rounded = mixed.rounded_rows
    count = max(FIRST_ROUND, math.ceil(GROWTH * len(mixed.errors)))
    if 2 * count >= len(rounded):
        return rounded
    # A sample, and not the most influential tiles, so that its errors are like those of the tiles that it leaves.
    priority = outlook.influence[rounded] / rng.exponential(size=len(rounded))
    sample = rounded[np.argsort(-priority, kind="stable")[:count]]
    return np.union1d(sample, np.intersect1d(rounded, outlook.critical))


def _run_trials(head: Head, mixed: _MixedBag, score: Score, rng: np.random.Generator) -> tuple[float, _Outlook]:
    """Score the bag several times, with measured errors added to the tiles that are not in float.

    Return the root mean square of the moves, and the tiles that made them.
    """
    moves = []
    influence = np.zeros(len(mixed.features))
    critical = [score.critical]
    for _ in range(TRIALS):
        trial = head.score(replace(mixed.bag, features=_with_errors(mixed, rng)))
        moves.append(np.abs(_unbounded(trial) - _unbounded(score)).max())
        influence += np.abs(trial.evidence - score.evidence).max(1)
        critical.append(trial.critical)
    return float(np.sqrt(np.mean(np.square(moves)))), _Outlook(influence, np.concatenate(critical))


def _unbounded(score: Score) -> Floats:
    """Return the head's outputs on the scale of its task's shifts: log-odds, or its one output as it is."""
    return score.raw.astype(float) if score.numbers else log_odds(score.raw)


def _with_errors(mixed: _MixedBag, rng: np.random.Generator) -> Values:
    """Return the features, with a measured error added to each row that is not in float."""
    # The errors are resampled first. Their mean moves all tiles one way, and it is known only from a sample.
    known = len(mixed.errors)
    resampled = rng.integers(known, size=known)
    features: Values = mixed.errors[rng.choice(resampled, len(mixed.features))]
    features[mixed.bag.precisions == "fp32"] = 0
    features += mixed.features
    return features
