"""The calls that `Engine` and `Panel` give to the pipeline: what goes into one, and what it does."""

import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import PathLike
from cattctl.engine import inputs, scoring
from cattctl.engine.image_head import ImageHead
from cattctl.engine.loaded import Loaded
from cattctl.engine.pipeline import Turn
from cattctl.engine.result_fields import make_failure
from cattctl.engine.video_scoring import score_video
from cattctl.engine.work import Work
from cattctl.errors import CattctlError
from cattctl.results import Request, Result

log = logging.getLogger(__name__)

# Images go through the pipeline in groups: this many of the encoder's batches for each lane, up to the limit.
# A lane is a thread that encodes one batch at a time.
IMAGE_BATCHES_PER_LANE = 4
MOST_IMAGES_AT_ONCE = 128

Given = PathLike | Request | NDArray[Any]
Call = tuple[str, Callable[[Turn], list[Result]]]  # with the name that its progress is reported under

T = TypeVar("T")


def as_request(source: Given, slide_mpp: float | None, roi: PathLike | None, external_id: str | None = None) -> Request:
    """Return the source as a request. A request's own resolution and region come before the call's."""
    request = source if isinstance(source, Request) else Request(source)  # type: ignore[arg-type]
    if hasattr(request.path, "__array__"):  # such as a tensor, or an HDF5 data set
        request = replace(request, path=np.asarray(request.path))  # type: ignore[arg-type]
    if request.slide_mpp is not None:
        slide_mpp = request.slide_mpp
    if external_id is not None:
        request = replace(request, external_id=external_id)
    return replace(request, slide_mpp=slide_mpp, roi=request.roi or roi)


def as_requests(sources: Iterable[Given], slide_mpp: float | None, roi: PathLike | None) -> Iterator[Request]:
    """Return the sources as requests, which are made as they are taken."""
    if isinstance(sources, str):
        raise TypeError("Give a list of paths, not one path.")
    return (as_request(source, slide_mpp, roi) for source in sources)


def require_head(loaded: Loaded, *, arrays: bool = False) -> None:
    """Refuse a bundle that cannot give the results that are asked for."""
    if loaded.head is None:
        raise CattctlError(f"{loaded.model.name} only makes features. Use `extract`, or export a trained run.")
    if arrays and isinstance(loaded.head, ImageHead):
        raise CattctlError(f"{loaded.model.name} scores images, which have no tiles to give as arrays.")


def in_groups(claimed: Iterator[T], models: Sequence[Loaded], work_of: Callable[[T], Work]) -> Iterator[list[T]]:
    """Yield each slide or video alone, and images in groups that fill the encoder."""
    size = min(map(_group_size, models))
    for are_videos, alike in groupby(claimed, lambda each: inputs.is_video(work_of(each).given.request)):
        while group := list(islice(alike, 1 if are_videos else size)):  # each takes the next few
            yield group


def keep_or_score(works: Sequence[Work], turn: Turn, *, resume: bool, arrays: bool) -> list[Result]:
    """Return each work's kept result, or else its new score, or else its failure.

    The works are a slide's, for models that share a pass; or one model's, for a feature file, a video or a group
    of images.
    """
    results: dict[Work, Result] = {}
    for work in works:
        with turn.clock.timing("open"):
            kept = work.folder.kept() if resume and not arrays else None  # a kept result has no arrays
        if kept:
            log.info("Keeping the result of %s: its input, bundle and settings have not changed.", work.given.name)
            results[work] = kept
    to_score = [work for work in works if work not in results]
    try:
        if to_score:
            results.update(zip(to_score, _score(to_score, turn, arrays=arrays), strict=True))
    except Exception as error:
        for work in to_score:
            failure = make_failure(work.loaded, work.given, turn, error)
            results[work] = scoring.write_in_turn(turn, failure, None, None, None, work.folder)
    return [results[work] for work in works]


class Unstarted:
    """Warns of the calls that were given an output folder, and whose results nobody ever asked for."""

    def __init__(self) -> None:
        self._warnings = weakref.WeakKeyDictionary[Generator[Any], Callable[[], object]]()

    def watch(self, results: Generator[T], output: PathLike | None) -> Generator[T]:
        """Return a generator of the same results. If it has an output and is dropped unused, it warns."""
        started = threading.Event()

        def generate() -> Generator[T]:
            started.set()
            with closing(results):
                yield from results

        watched = generate()
        if output is not None:
            self._warnings[watched] = weakref.finalize(watched, _warn_unless, started, output)
        return watched

    def warn(self) -> None:
        """Warn now of each generator that is still unused."""
        for warn_if_unstarted in list(self._warnings.values()):
            warn_if_unstarted()


def _group_size(loaded: Loaded) -> int:
    batch_size = loaded.selection.batch_size
    if not loaded.manifest.image or batch_size == 1:
        return 1
    to_fill_lanes = IMAGE_BATCHES_PER_LANE * batch_size * loaded.selection.backends[0].lanes
    return max(batch_size, min(to_fill_lanes, MOST_IMAGES_AT_ONCE))


def _score(works: Sequence[Work], turn: Turn, *, arrays: bool) -> list[Result]:
    if works[0].loaded.manifest.image and inputs.is_video(works[0].given.request):
        (work,) = works
        return [score_video(work, turn)]
    if works[0].loaded.manifest.image:
        return scoring.score_images(works, turn)
    if works[0].given.holds_features:
        (work,) = works
        return [scoring.score_features(work, turn, arrays=arrays)]
    return scoring.score_slide(works, turn, arrays=arrays)


def _warn_unless(started: threading.Event, output: PathLike) -> None:
    if not started.is_set():
        message = (
            f"Nothing was written to {output}, because the results were never asked for. "
            "Loop over what infer_many or extract_many returns, or pass it to list()."
        )
        # Not a log line, since a program that has not set up logging would never see it.
        warnings.warn(message, RuntimeWarning, stacklevel=1)
