"""What a bundle of format 4, or a run on slides of format 3, says in the terms of today's formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Decision, Graph, Manifest
from cattctl.engine.bundle.margins import with_moved_margin
from cattctl.odds import log_odds, sigmoid
from cattctl.records import parse_record

LEAST_GAIN = 0.15  # of the way from the mAP of guessing to 1


def upgraded_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a format 4 manifest's fields as format 5 has them.

    Its thresholds applied to calibrated probabilities, and now apply to the head's own. No prediction changes.
    """
    if not stored.get("decision"):
        return stored
    decision = parse_record(Decision, stored["decision"])
    # Of the DSMIL heads that cattctl trained, those with a softmax are those that average.
    averages = str(stored.get("architecture")).startswith("dsmil") and decision.link == "softmax"
    upgraded = stored | {"averages_strongest_tile": averages}
    if decision.rule == "each":
        upgraded["graphs"] = [_covering_every_move(parse_record(Graph, graph)) for graph in stored["graphs"]]
    if not stored.get("calibration"):
        return upgraded

    calibration = _with_a_band_for_each_class(stored["calibration"], decision.thresholds)
    if calibration.local:
        new_decision = decision.tied_at(calibration, decision.thresholds)
        # Its INT8 margin was still that of the run's thresholds, which by default were equal too.
        graphs = [parse_record(Graph, graph) for graph in stored["graphs"]]
        upgraded["graphs"] = [_as_json(_with_wider_margin(graph, decision, new_decision)) for graph in graphs]
    else:
        own_thresholds = calibration.undo(decision.thresholds, decision.link)
        new_decision = replace(decision, thresholds=tuple(own_thresholds.tolist()))
        was_balanced = np.allclose(decision.thresholds, decision.thresholds[0])  # A preset tunes its thresholds.
        counts = (stored.get("card") or {}).get("by_class", {})
        calibration = _at_real_shares(calibration, new_decision, counts, was_balanced)
    return upgraded | {"decision": _as_json(new_decision), "calibration": _as_json(calibration)}


def upgraded_import(manifest: Manifest, try_head: Callable[[], Mapping[str, Any]]) -> Manifest:
    """Correct what format 4 took on trust of an imported head. `try_head` returns its outputs for any one bag."""
    decision = manifest.decision
    assert decision
    # Labelled slides showed the order of two classes. Predictions may not have: nothing says if they named theirs.
    is_recalibrated = manifest.calibration is not None
    if not (is_recalibrated and len(decision.classes) == 2):
        manifest = replace(manifest, verified=False, classes_checked=False)
    if manifest.architecture != "dsmil":
        return manifest

    # Format 4 did not record whether the head averages. One that does not gives the sigmoids of the bag's logits.
    outputs = try_head()
    (logits,) = outputs["logits"]
    if np.allclose(outputs["probabilities"][-len(logits) :], sigmoid(logits), rtol=0, atol=1e-5):
        return manifest
    manifest = replace(manifest, averages_strongest_tile=True)
    if is_recalibrated:  # That replaced the imported thresholds.
        return manifest
    halved = replace(decision, thresholds=tuple(halved_thresholds(decision, len(logits))))
    graphs = tuple(_with_wider_margin(graph, decision, halved) for graph in manifest.graphs)
    return replace(manifest, decision=halved, graphs=graphs)


def unlearned_labels(manifest: Manifest) -> tuple[str, ...]:
    """Return the labels that an image model only guesses. One of an earlier release is judged whole, by its card."""
    assert manifest.decision
    card = manifest.card
    if manifest.label_calibrations or not (card and card.cases):
        return manifest.unlearned
    labels = manifest.decision.classes
    was_warned = any(warning.startswith("The model has not learned") for warning in card.warnings)
    by_chance = sum(card.by_class.values()) / (card.cases * len(labels))
    is_near_chance = card.metrics.get("map", {}).get("mean", 1) < by_chance + LEAST_GAIN * (1 - by_chance)
    return labels if was_warned or is_near_chance else ()


def halved_thresholds(decision: Decision, outputs: int) -> list[float]:
    """Return an averaging DSMIL head's thresholds, which were imported as dsmil-wsi saves them: for a sum of two."""
    if set(decision.thresholds) == {0.5}:  # None were given.
        return list(decision.thresholds)
    halves = [threshold / 2 for threshold in decision.thresholds[-outputs:]]
    if outputs == 1:  # The one output is for the second of two classes.
        return [1 - halves[0], halves[0]]
    return halves


def upgraded_calibration(
    stored: dict[str, Any], decision: Decision, counts: Mapping[str, int], was_balanced: bool
) -> dict[str, Any]:
    """Return the calibration of a format 3 run, which has `counts` slides of each class, as format 4 has it."""
    # A run's thresholds apply to the head's own probabilities, and its band lies about the calibrated ones.
    calibration = _with_a_band_for_each_class(stored, decision.thresholds)
    calibrated_thresholds = calibration.apply(decision.thresholds, decision.link)
    calibration = _with_a_band_for_each_class(stored, calibrated_thresholds.tolist())
    return _as_json(_at_real_shares(calibration, decision, counts, was_balanced))


def _with_a_band_for_each_class(stored: dict[str, Any], thresholds: Sequence[float]) -> Calibration:
    """Read a calibration whose one band was a distance in log-odds from the calibrated `thresholds`."""
    fields = dict(stored)
    band = float(fields.pop("band"))
    own = np.array(thresholds)
    strongest_rival = np.array([np.delete(own, number).max() for number in range(len(own))])
    edges = sigmoid(log_odds(own / (own + strongest_rival)) + band)
    return parse_record(Calibration, fields | {"reliable_above": edges.tolist()})


def _at_real_shares(
    calibration: Calibration, decision: Decision, counts: Mapping[str, int], was_balanced: bool
) -> Calibration:
    """Move the calibration to its cohort's shares. A balanced one was fitted as if they were equal."""
    slides = np.array([counts.get(name, 0) for name in decision.classes], float)
    if not slides.all():
        return calibration
    shares = tuple((slides / slides.sum()).tolist())
    if not was_balanced:
        return replace(calibration, prevalence=shares)
    equal = (1 / len(shares),) * len(shares)
    return replace(calibration, prevalence=equal).at_prevalence(shares, decision.link)


def _covering_every_move(graph: Graph) -> dict[str, Any]:
    """Return an image model's graph with the margin of its largest measured move. Its own covered 99.5% of them."""
    largest_move = graph.parity.get("move_limit", 0) / 1.5  # as format 4 allowed for `verify`
    return _as_json(replace(graph, score_error=max(graph.score_error, largest_move)))


def _with_wider_margin(graph: Graph, old: Decision, new: Decision) -> Graph:
    """Return the graph with the margin of the `new` thresholds, unless its own is wider."""
    moved = with_moved_margin(graph, old, new)
    return moved if moved.score_error > graph.score_error else graph


def _as_json(record: Calibration | Decision | Graph) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(record).items()}
