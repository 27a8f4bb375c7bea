"""Filling in a `Result` from what the steps found."""

from dataclasses import replace

import numpy as np

from cattctl.engine import inputs
from cattctl.engine.backends import on_host
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Score, Values
from cattctl.engine.inputs import Input
from cattctl.engine.loaded import Loaded
from cattctl.engine.pipeline import Turn
from cattctl.engine.review import explain_failure
from cattctl.results import Reason, Result, Runtime, Seconds, Status, TileArrays


def make_result(
    loaded: Loaded,
    given: Input,
    turn: Turn,
    reasons: list[Reason],
    bag: Bag | None,
    score: Score | None,
    *,
    arrays: bool = False,
) -> Result:
    """Return an `ok` result, or a `review` if there are reasons.

    `bag` is None for an image, and `score` is None when features are only extracted.
    """
    precision: str = score.graphs[0].precision if score else "fp32"
    if bag and bag.precision != "fp32":
        precision = bag.precision
    result = _bare_result(loaded, given, turn, "review" if reasons else "ok", reasons, precision)
    if bag:
        result = _with_bag(result, given, bag)
    if score:
        result = _with_score(result, score)
    if bag and score and bag.positions and bag.positions.span:
        result = replace(result, top_tiles=score.top_tiles(bag.positions))
    if bag and score and arrays:
        result = replace(result, arrays=_tile_arrays(bag, score))
    return result


def make_failure(loaded: Loaded, given: Input, turn: Turn, error: Exception, precision: str | None = None) -> Result:
    """Return the `rejected` or `error` result that an exception stands for."""
    status, reason = explain_failure(error)
    result = _bare_result(loaded, given, turn, status, [reason], precision or loaded.encoder.precision)
    return result if loaded.manifest.image else replace(result, tiles=turn.tiles)


def make_unscored(loaded: Loaded, given: Input, turn: Turn, status: Status, reasons: list[Reason]) -> Result:
    """Return a `rejected` or `error` result with these reasons."""
    return _bare_result(loaded, given, turn, status, reasons, loaded.encoder.precision)


def _bare_result(
    loaded: Loaded, given: Input, turn: Turn, status: Status, reasons: list[Reason], precision: str
) -> Result:
    """Return a result with the fields that every result has."""
    backend = loaded.encoder.backends[turn.device]
    return Result(
        slide=given.name,
        status=status,
        reasons=reasons,
        model=loaded.model,
        runtime=Runtime(backend=backend.name, precision=precision),
        device=str(backend.device),
        seconds=Seconds(round(turn.seconds, 4)),
        external_id=given.request.external_id,
        source_id=given.identity.source_id,
        content_id=given.content_id,
        stamp_id=given.identity.stamp_id,
    )


def _with_bag(result: Result, given: Input, bag: Bag) -> Result:
    result = replace(result, tiles=len(bag.features), tiles_scored=len(bag.features), why_whole=bag.why_whole)
    if bag.positions is None:
        return result
    result = replace(result, tiles=bag.positions.tissue_tiles, mpp=bag.positions.mpp, quality=bag.positions.quality)
    if inputs.is_stored(given.request):
        return result
    return replace(
        result,
        mpp_source="file" if given.request.slide_mpp is None else "override",
        runtime=replace(result.runtime, reader=bag.positions.reader),
    )


def _with_score(result: Result, score: Score) -> Result:
    if score.numbers:
        result = replace(result, **score.numbers._asdict())
    return replace(
        result,
        prediction=score.prediction,
        probabilities=score.probabilities or None,
        thresholds=score.thresholds or None,
        bands=score.bands,
        uncertain_labels=score.uncertain_labels,
        uncertainty=score.uncertainty,
        variance=score.variance,
        dictionary=score.dictionary,
        novelty=score.novelty,
        runtime=replace(result.runtime, rescored=score.rescored),
    )


def _tile_arrays(bag: Bag, score: Score) -> TileArrays:
    positions = bag.positions
    features = on_host(bag.features)
    attention = None if score.attention is None else _as_shares(score.attention)
    return TileArrays(
        positions=positions.coords if positions else None,
        size=positions.span if positions and positions.span else None,
        evidence=score.evidence[:, 1:] if score.numbers else score.evidence,
        features=features,
        raw_probabilities=score.raw,
        attention=attention,
        embedding=None if attention is None else attention @ features,
    )


def _as_shares(weights: Values) -> Values:
    """Return weights that sum to 1. TransMIL only approximates its attention, so some of its own are below 0."""
    positive = np.maximum(weights, np.finfo(np.float32).tiny)
    return np.asarray(positive / positive.sum(), np.float32)
