"""The path of a case: steps 1 and 2 for each of its slides, and then steps 3 to 5 for all their tiles as one bag.

One slide is open at a time, so a case of fifty needs no more decoders than a case of one.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cattctl.aliases import Pixels, Points
from cattctl.engine import inputs
from cattctl.engine.backends import on_host
from cattctl.engine.case_work import CaseWork
from cattctl.engine.features.bag import Bag
from cattctl.engine.features.pooling import PoolKey, pool_key, pooled
from cattctl.engine.head import Head, Score
from cattctl.engine.inputs import Input
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.case_files import SlideToDraw, case_files, share_of
from cattctl.engine.outputs.result_folder import write_files
from cattctl.engine.pipeline import Turn
from cattctl.engine.result_fields import make_failure, make_result, make_unscored
from cattctl.engine.review import Findings, explain_failure, review
from cattctl.engine.scoring import open_tiles_of, require_no_overflow
from cattctl.errors import DecoderFailed, Rejected, StoreError
from cattctl.limits import require_bag_fits
from cattctl.results import CaseSlide, Reason, Result, Status

log = logging.getLogger(__name__)

NO_FILE = Reason("no_file", "No file has this name. Check the id, or add the file.")


@dataclass(frozen=True)
class _Part:
    """One of a case's slides, with its bag on the host, in the order in which the head must see the tiles."""

    given: Input
    bag: Bag

    def key(self) -> PoolKey:
        if self.given.holds_features:
            content_id = self.bag.origin.content_id if self.bag.origin else None
        else:
            content_id = self.given.content_id
        return pool_key(len(self.bag.features), content_id or "", self.bag.features.mean(0, dtype=float))


def keep_or_score_case(work: CaseWork, turn: Turn, *, resume: bool, arrays: bool) -> list[Result]:
    """Return the case's kept result, or else its new score, or else its failure."""
    with turn.clock.timing("open"):
        kept = work.folder.kept() if resume and not arrays else None  # a kept result has no arrays
    if kept:
        log.info("Keeping the result of %s: its slides, bundle and settings have not changed.", work.given.name)
        return [kept]
    # A slide is opened again for its close-ups, and for a close call.
    with inputs.keeping_downloads(work.slides, work.loaded.stores):
        return _score_and_write(work, turn, arrays=arrays)


def _score_and_write(work: CaseWork, turn: Turn, *, arrays: bool) -> list[Result]:
    try:
        result, to_draw = _score_case(work, turn, "auto", arrays=arrays)
    except Exception as error:
        failure = make_failure(work.loaded, work.given, turn, error)
        slides = [_unscored(slide, failure.status, []) for slide in work.slides]
        result = replace(failure, tiles=0, slides=slides + _missing(work))
        to_draw = []
    if work.folder.path is None:
        return [result]
    with turn.writing():
        return [write_files(result, partial(case_files, to_draw, work.loaded.manifest), work.folder)]


def _score_case(work: CaseWork, turn: Turn, precision: str, *, arrays: bool) -> tuple[Result, list[SlideToDraw]]:
    loaded = work.loaded
    head = loaded.head
    assert isinstance(head, Head)
    if len({slide.holds_features for slide in work.slides}) > 1:
        raise Rejected("wrong_input", "The case has both slides and feature files. Give it only one kind.")

    # 1 and 2. Open and encode each slide.
    parts, failed = _encode_slides(work, turn, precision)
    if not _can_be_scored(parts, failed):
        return _without_score(work, turn, failed), []

    # 3. Score all the tiles as one bag. Where rounding may have mattered, start again in fp32.
    bag = pooled([part.bag for part in parts])
    score = replace(head.score(bag), rescored=precision == "fp32")
    if head.must_encode_again(bag, score):
        del parts, bag  # or the features would be held in both precisions
        return _score_case(work, turn, "fp32", arrays=arrays)
    require_no_overflow(score)

    # 4. List the reasons for a person to look.
    scores = share_of(score, [len(part.bag.features) for part in parts])
    slides = [_scored(loaded, part, own) for part, own in zip(parts, scores, strict=True)]
    reasons = [_left_out(slide) for slide in failed]
    for part, own, slide in zip(parts, scores, slides, strict=True):
        # The checks of the score find the same for every slide, and those of a slide itself are told with its name.
        for reason in review(Findings(part.bag, own, loaded.manifest, case_slides=len(parts))):
            reasons.append(_of_slide(slide, reason) if reason in slide.reasons else reason)
    result = make_result(loaded, work.given, turn, list(dict.fromkeys(reasons)), bag, score, arrays=arrays)
    result = _with_positions(replace(result, slides=slides + failed), parts)

    to_draw = [
        SlideToDraw(slide, part.bag.positions, own, partial(_read_close_ups, loaded, part.given, turn))
        for part, own, slide in zip(parts, scores, slides, strict=True)
        if part.bag.positions
    ]
    return result, to_draw


def _encode_slides(work: CaseWork, turn: Turn, precision: str) -> tuple[list[_Part], list[CaseSlide]]:
    """Return the slides that gave a bag, in the order in which they are pooled, and the others."""
    parts = []
    failed = _missing(work)
    for slide in work.slides:
        try:
            parts.append(_Part(slide, _bag_of(work.loaded, slide, turn, precision)))
        except Exception as error:
            status, reason = explain_failure(error)
            failed.append(_unscored(slide, status, [reason]))
        require_bag_fits(sum(len(part.bag.features) for part in parts), sum(part.bag.features.size for part in parts))
    return sorted(parts, key=_Part.key), sorted(failed, key=lambda slide: slide.slide)


def _bag_of(loaded: Loaded, slide: Input, turn: Turn, precision: str) -> Bag:
    assert isinstance(loaded.head, Head)
    if slide.holds_features:
        with turn.clock.timing("open"):
            bag = inputs.read_features(slide, loaded.manifest, loaded.decoders, turn.check_cancelled)
    else:
        with (
            inputs.fetch_slide(slide, loaded.manifest, turn, is_last=False) as path,
            open_tiles_of(loaded, slide, path, turn) as tiles,
        ):
            bag = loaded.encoder.encode(tiles, precision=precision, turn=turn)
    with turn.holding_device() as device:
        return loaded.head.in_trained_order(replace(bag, features=on_host(bag.features), device=device))


def _can_be_scored(parts: Sequence[_Part], failed: Sequence[CaseSlide]) -> bool:
    """Tell whether to go on without the failed slides. After an `error`, trying again may give the whole case."""
    return bool(parts) and all(slide.status == "rejected" for slide in failed)


def _without_score(work: CaseWork, turn: Turn, failed: Sequence[CaseSlide]) -> Result:
    status: Status = "error" if any(slide.status == "error" for slide in failed) else "rejected"
    worst_first = sorted(failed, key=lambda slide: slide.status != status)
    reasons = [_of_slide(slide, slide.reasons[0]) for slide in worst_first]
    names = {slide.slide for slide in failed}
    others = [_unscored(slide, "error", []) for slide in work.slides if slide.name not in names]
    return replace(make_unscored(work.loaded, work.given, turn, status, reasons), slides=[*failed, *others])


def _scored(loaded: Loaded, part: _Part, own: Score) -> CaseSlide:
    positions = part.bag.positions
    reasons = review(Findings(part.bag, manifest=loaded.manifest))
    return CaseSlide(
        slide=part.given.name,
        status="review" if reasons else "ok",
        reasons=reasons,
        tiles=len(part.bag.features),
        top_tiles=own.top_tiles(positions) if positions and positions.span else [],
        mpp=positions.mpp if positions else None,
        quality=positions.quality if positions else None,
        source_id=part.given.identity.source_id,
    )


def _unscored(slide: Input, status: Status, reasons: list[Reason]) -> CaseSlide:
    return CaseSlide(slide=slide.name, status=status, reasons=reasons, source_id=slide.identity.source_id)


def _missing(work: CaseWork) -> list[CaseSlide]:
    return [CaseSlide(slide=name, status="rejected", reasons=[NO_FILE]) for name in work.missing]


def _of_slide(slide: CaseSlide, reason: Reason) -> Reason:
    return replace(reason, message=f"Slide {slide.slide}: {reason.message}")


def _left_out(slide: CaseSlide) -> Reason:
    cause = slide.reasons[0]
    message = f"Slide {slide.slide} is not part of the score, so a finding on it would be missed ({cause.code})."
    return Reason("incomplete_case", f"{message} {cause.message}")


def _with_positions(result: Result, parts: Sequence[_Part]) -> Result:
    """Give the result's arrays, if it has any, each tile's position on its own slide."""
    known = [part.bag.positions for part in parts if part.bag.positions]
    if not result.arrays or len(known) < len(parts):
        return result
    spans = {positions.span for positions in known}
    size = known[0].span if len(spans) == 1 else None
    coords = np.concatenate([positions.coords for positions in known])
    return replace(result, arrays=replace(result.arrays, positions=coords, size=size or None))


def _read_close_ups(loaded: Loaded, slide: Input, turn: Turn, corners: Points) -> list[Pixels | None]:
    """Open the slide again, for its report. If that fails, it is no reason to lose the score."""
    with (
        suppress(Rejected, DecoderFailed, StoreError),
        inputs.fetch_slide(slide, loaded.manifest, turn) as path,
        open_tiles_of(loaded, slide, path, turn) as tiles,
    ):
        return tiles.close_ups(corners)
    return [None] * len(corners)
