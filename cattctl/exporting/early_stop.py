"""Learning when a slide can stop early, and checking that on slides which did not shape the rule.

docs/researcher/early-stop.md gives the method.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cattctl.engine.bundle.manifest import Decision, Graph, Manifest
from cattctl.engine.bundle.stop_rule import Bound, StopCheck, StopRule
from cattctl.engine.bundle.tasks import Classification
from cattctl.engine.rounds import can_stop
from cattctl.engine.tiling.sampling import FEWEST_TILES, ONE_IN
from cattctl.errors import listed
from cattctl.exporting.int8.calibration import in_turns
from cattctl.exporting.options import Options
from cattctl.exporting.replay import Replay, ReplayedSlide, Replayer, Scored
from cattctl.odds import log_odds
from cattctl.runs import RunSlide, SlideRun

FEWEST_OF_A_CLASS = 20  # slides that reach a round, or it gets no bounds
FEWEST_PREDICTED = 10  # slides for which a round predicts a class, or that class gets no bound there
MOST_SLIDES = 200  # that are replayed
LEAST_SURE = (0, 0.25)  # the quantiles of a round's scores at which its two bounds start
SAFETY = 1.25  # times the largest move that was seen
SIZE_FACTOR = 1.5  # by which a slide may be smaller than the smallest that was replayed, or larger than the largest
MOST_CHANGED = 0.01  # of the predictions in the check

SMALLEST_SLIDE = FEWEST_TILES * min(ONE_IN)  # tiles. A smaller one has no rounds


class NoRule(Exception):
    """Says why a run gives too little evidence for a rule."""


class _Move(NamedTuple):
    """What the rest of a slide did to one round's score."""

    slide: int
    fold: int
    log_odds: float  # of the class that the round predicted
    move: float
    novelty_rise: float


Moves = dict[tuple[int, str], list[_Move]]  # by round, and by the class that it predicted


def learn_stop_rule(folder: Path, run: SlideRun, manifest: Manifest, options: Options) -> StopRule:
    """Return the rule for a bundle of this run that scores slides, or raise `NoRule`."""
    assert manifest.fingerprint
    if not manifest.decision:
        raise NoRule("a value or a risk depends on every tile, so only a model with classes can")
    if run.imported:
        raise NoRule("an imported model has no held-out slides to learn that from")
    classes = manifest.decision.classes
    chosen = _choose_slides(run)
    _require_each_class([slide.label for slide in chosen], classes, "that a fold held out")

    replayer = Replayer(folder, run, manifest.fingerprint.tiling.size, manifest.order)
    slides = []
    for done, slide in enumerate(chosen, 1):
        if replayed := replayer.replay(slide):
            slides.append(replayed)
        options.report("Replaying early stops", done, len(chosen))
    with_features = "whose features are as the run left them, and say where their tiles lie"
    _require_each_class([slide.label for slide in slides], classes, with_features)
    return rule_from(slides, Classification(manifest.decision, manifest.calibration), _coarsest_encoder(manifest))


def rule_from(slides: Sequence[ReplayedSlide], task: Classification, graphs: Sequence[Graph]) -> StopRule:
    """Return the rule that these replays bear out, or raise `NoRule`. Its check allows for the graphs' rounding."""
    classes = task.decision.classes
    slides = [slide for slide in slides if slide.tiles >= SMALLEST_SLIDE]
    _require_each_class([slide.label for slide in slides], classes, f"with {SMALLEST_SLIDE} tiles or more")
    if len({slide.fold for slide in slides}) < 2:
        raise NoRule("it takes two folds, one to learn that from and one to check it on")

    moves = _moves_of(slides, task.decision)
    check = _cross_check(slides, moves, task, graphs)
    if check.changed > MOST_CHANGED * check.predictions:
        raise NoRule(f"stopping changed {check.changed} of {check.predictions} held-out predictions")
    if check.share_scored == 1:
        raise NoRule("no sample of a held-out slide was enough to settle its prediction")
    sizes = [slide.tiles for slide in slides]
    return StopRule(
        bounds=_learn_bounds(moves, task.decision),
        fewest_tiles=max(SMALLEST_SLIDE, _two_digits(min(sizes) / SIZE_FACTOR)),
        most_tiles=_two_digits(max(sizes) * SIZE_FACTOR),
        check=check,
    )


def _choose_slides(run: SlideRun) -> list[RunSlide]:
    """Choose among the slides that a stored head never saw. The classes take turns, so a rare one keeps all of its."""
    by_class = defaultdict[str, list[RunSlide]](list)
    for number in np.random.default_rng(0).permutation(len(run.slides)).tolist():
        slide = run.slides[number]
        if slide.label and slide.held_out_by is not None and not slide.test_only:
            by_class[slide.label].append(slide)
    return list(islice(in_turns(by_class.values()), max(MOST_SLIDES, FEWEST_OF_A_CLASS * len(by_class))))


def _require_each_class(labels: Iterable[str | None], classes: Sequence[str], which: str) -> None:
    counts = Counter(labels)
    short = [f"{counts[name]} {name}" for name in classes if counts[name] < FEWEST_OF_A_CLASS]
    if short:
        raise NoRule(f"it takes {FEWEST_OF_A_CLASS} slides of each class {which}, and its run has {listed(short)}")


def _has_each_class(slides: Sequence[ReplayedSlide], one_in: int, classes: Sequence[str]) -> bool:
    """Tell whether enough slides are large enough for this round. Those of one class show what can hide in another."""
    counts = Counter(slide.label for slide in slides if slide.tiles >= one_in * FEWEST_TILES)
    return all(counts[name] >= FEWEST_OF_A_CLASS for name in classes)


def _coarsest_encoder(manifest: Manifest) -> list[Graph]:
    """Return the encoder with the largest error that `auto` may take. It stops least often."""
    usable = [graph for graph in manifest.graphs if graph.role == "encoder" and not graph.doubt]
    return [max(usable, key=lambda graph: graph.score_error)]


def _moves_of(slides: Sequence[ReplayedSlide], decision: Decision) -> Moves:
    """Return the moves in each round that enough slides reach, for each class that it predicts often enough.

    A held-out head shows how the score of an unseen slide moves. But the final head is the one that is used, and it
    may be steeper, since it learned from more slides. So the moves of both count.
    """
    moves = defaultdict[tuple[int, str], list[_Move]](list)
    for number, slide in enumerate(slides):
        for replay in (*slide.held_out, *slide.final):
            for one_in, _, scored in replay.rounds:
                predicted = decision.predict(scored.outputs)
                move = _measure_move(number, slide.fold, predicted, scored, replay.whole)
                moves[one_in, decision.classes[predicted]].append(move)
    return {
        (one_in, predicted): seen
        for (one_in, predicted), seen in sorted(moves.items(), reverse=True)
        if _has_each_class(slides, one_in, decision.classes) and len({each.slide for each in seen}) >= FEWEST_PREDICTED
    }


def _learn_bounds(moves: Moves, decision: Decision, without_fold: int | None = None) -> tuple[Bound, ...]:
    """Return two bounds for each round and class: one for any score that was seen, and one for the surer scores.

    The largest moves are often those of scores near the threshold, which could never stop. So a bound covers the moves
    of the scores that it is for, and of those that are at least half as far from the threshold.
    """
    bounds = []
    for (one_in, predicted), seen in moves.items():
        usable = [each for each in seen if each.fold != without_fold]
        if not usable:
            continue
        threshold = float(log_odds(decision.thresholds[decision.classes.index(predicted)]))
        for quantile in np.quantile([each.log_odds for each in usable], LEAST_SURE):
            least = math.floor(10 * quantile) / 10  # Each figure is rounded, so that it is no one slide's.
            covered = [each for each in usable if each.log_odds >= min(least, (least + threshold) / 2)]
            move = _with_safety(max(each.move for each in covered))
            novelty_rise = _with_safety(max(each.novelty_rise for each in usable))
            bounds.append(Bound(one_in, predicted, least, move, novelty_rise))
    return tuple(bounds)


def _measure_move(slide: int, fold: int, predicted: int, sample: Scored, whole: Scored) -> _Move:
    before = log_odds(sample.outputs)
    against = log_odds(whole.outputs) - before
    against[predicted] *= -1
    novelty_rise = (whole.novelty or 0) - (sample.novelty or 0)
    return _Move(slide, fold, float(before[predicted]), float(against.max()), novelty_rise)


def _with_safety(largest: float) -> float:
    return math.ceil(100 * SAFETY * max(0, largest)) / 100


def _two_digits(count: float) -> int:
    return int(float(f"{count:.2g}"))


def _cross_check(
    slides: Sequence[ReplayedSlide], moves: Moves, task: Classification, graphs: Sequence[Graph]
) -> StopCheck:
    """Stop each fold's slides, under its own head, by bounds that were learned from the other folds' slides alone."""
    shares = defaultdict[str, list[float]](list)
    sizes = defaultdict[str, list[int]](list)
    changed = 0
    for fold in sorted({slide.fold for slide in slides}):
        bounds = _learn_bounds(moves, task.decision, without_fold=fold)
        for slide in slides:
            if slide.fold != fold:
                continue
            for replay in slide.held_out:
                share, scored = _stop(replay, bounds, task, graphs)
                shares[slide.label].append(share)
                sizes[slide.label].append(slide.tiles)
                if _verdict(scored, task) != _verdict(replay.whole, task):
                    changed += 1

    def share_of(classes: Sequence[str]) -> float:
        weights = np.concatenate([sizes[name] for name in classes])
        return round(float(np.average(np.concatenate([shares[name] for name in classes]), weights=weights)), 3)

    classes = task.decision.classes
    return StopCheck(
        slides=len(slides),
        predictions=sum(len(slide.held_out) for slide in slides),
        changed=changed,
        share_scored=share_of(classes),
        share_by_class={name: share_of([name]) for name in classes},
    )


def _stop(
    replay: Replay, bounds: Sequence[Bound], task: Classification, graphs: Sequence[Graph]
) -> tuple[float, Scored]:
    """Return the share of the tiles at which the replay stops, and its score there."""
    for one_in, share, scored in replay.rounds:
        if can_stop(bounds, one_in, task, scored.outputs, scored.novelty, graphs):
            return share, scored
    return 1.0, replay.whole


def _verdict(scored: Scored, task: Classification) -> tuple[int, bool, bool]:
    """Return what must not change: the prediction, whether it is uncertain, and whether the slide is novel."""
    is_uncertain = task.describe_uncertainty(scored.outputs) is not None
    return task.decision.predict(scored.outputs), is_uncertain, (scored.novelty or 0) > 1
