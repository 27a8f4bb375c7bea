"""`Panel`, which scores each input with several models, and encodes a slide once for all that can share it."""

import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from cattctl.aliases import PathLike, Progress
from cattctl.engine import calls
from cattctl.engine.calls import Given
from cattctl.engine.device_queue import Ticket
from cattctl.engine.engine import Engine, abandon
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.slide_folder import SlideFolders, require_folder_names
from cattctl.engine.pipeline import Pipeline, Stage
from cattctl.engine.work import Work, claim_work, note_input_for, result_folders
from cattctl.errors import UsageError, listed
from cattctl.results import Reason, Request, Result

log = logging.getLogger(__name__)

Claimed = tuple[str, dict[str, Work]]  # an input's name, and each model's work on it


class Panel:
    """Several models that score the same inputs. Threads may share it.

    Models with the same encoder and tiling share the reading and the encoding of a slide, and the others run in turn.
    Each result is the one that its model gives alone. It is named `<slide>/<model>`, and so is its folder.

    Args:
        models: The bundles' paths. A model's name is that of its file, without `.catt`. Or give a mapping from your
            own names to paths, or to engines, which then stay yours to close.
        class_codes: For each model's name, the `class_codes` of its `Engine`.
        **settings: The other keywords of `Engine`, for each bundle that is loaded.

    Example:
        with Panel(["er.catt", "pr.catt"]) as panel:
            print(panel.infer("slide.svs")["pr"].prediction)
    """

    def __init__(
        self,
        models: Iterable[PathLike] | Mapping[str, PathLike | Engine],
        *,
        class_codes: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
        **settings: Any,
    ) -> None:
        named = _by_name(models)
        codes = class_codes or {}
        if unknown := [name for name in codes if name not in named]:
            raise UsageError(f"There are codes for {listed(unknown)}, and the models are {listed(list(named))}.")
        engines: dict[str, Engine] = {}
        with ExitStack() as cleanup:
            for name, model in named.items():
                if isinstance(model, str | os.PathLike):
                    loaded = Engine(model, class_codes=codes.get(name), share_with=engines.values(), **settings)
                    engines[name] = cleanup.enter_context(loaded)
                else:
                    engines[name] = model
            self.engines: Mapping[str, Engine] = engines
            self._first = next(iter(engines.values()))
            self._models = {name: engine._loaded for name, engine in engines.items()}
            for each in self._models.values():
                calls.require_head(each)
            self._unstarted = calls.Unstarted()
            cleanup.callback(self._unstarted.warn)
            devices = min(len(each.encoder.backends) for each in self._models.values())
            self._pipeline = cleanup.enter_context(closing(Pipeline(devices, self._first._clock)))
            self._cleanup = cleanup.pop_all()
        if engines != named:  # it has loaded some itself
            self.log_passes()

    @property
    def kinds(self) -> set[str]:
        """The `kind` of each of its engines."""
        return {engine.kind for engine in self.engines.values()}

    @property
    def passes(self) -> list[list[str]]:
        """The models' names, in groups. A slide is read and encoded once for each group."""
        by_key = defaultdict[Hashable, list[str]](list)
        for name, loaded in self._models.items():
            by_key[loaded.pass_key].append(name)
        return list(by_key.values())

    def log_passes(self) -> None:
        """Log which models share a pass, and what keeps apart those that have the same encoder."""
        for number, names in enumerate(self.passes):
            if len(names) > 1:
                log.info("%s share one pass over each slide.", listed(names))
            for earlier, *_ in self.passes[:number]:
                if cause := _why_apart(self._models[earlier], self._models[names[0]]):
                    log.warning("%s and %s have one encoder, but run in turn: %s.", earlier, names[0], cause)
                    break

    def infer(
        self,
        source: Given,
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        external_id: str | None = None,
        output: PathLike | None = None,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[str, Result]:
        """Score one input, and return each model's result by its name. The arguments are those of `Engine.infer`."""
        request = calls.as_request(source, slide_mpp, roi, external_id)
        (results,) = self.infer_many([request], output=output, arrays=arrays, progress=progress, cancel=cancel)
        return results

    def infer_many(
        self,
        sources: Iterable[Given],
        *,
        slide_mpp: float | None = None,
        roi: PathLike | None = None,
        output: PathLike | None = None,
        resume: bool = False,
        arrays: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        ticket: Ticket | None = None,
    ) -> Generator[dict[str, Result]]:
        """Yield the results of each source by their models' names, in order, as `Engine.infer_many` yields one.

        With `resume`, only the models that have no complete result are run.
        """
        for engine in self.engines.values():
            engine._require_open()
            calls.require_head(engine._loaded, arrays=arrays)
        claimed = self._claim(calls.as_requests(sources, slide_mpp, roi), output)
        results = self._run(claimed, progress, cancel, ticket, resume=resume, arrays=arrays)
        return self._unstarted.watch(results, output)

    def abandon(self, request: Request, reason: Reason, output: PathLike | None = None) -> dict[str, Result]:
        """Give an `error` result, as `cattctl.abandon` does, to each model that has no complete one in `output`."""
        ((_, works),) = self._claim([request], output)
        results = {}
        for name, work in works.items():
            results[name] = work.folder.kept() or abandon(request, reason, work.loaded.model, output, model_folder=name)
        return results

    def profile(self) -> dict[str, Stage]:
        """Return the time so far in each stage, for all the bundles that it loaded, as `Engine.profile` does."""
        return self._first.profile()

    def close(self) -> None:
        """Stop any work that is under way, and close the engines that it loaded."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self, requests: Iterable[Request], output: PathLike | None) -> Iterator[Claimed]:
        """Give each input a folder, and each model's result a folder within it."""
        path = None if output is None else Path(output)
        slide_folders = SlideFolders(path)
        folders = {name: result_folders(loaded, path) for name, loaded in self._models.items()}
        for request in requests:
            given = note_input_for(list(self._models.values()), request, is_saved=path is not None)
            slide = slide_folders.claim(given.request, given.identity)
            works = {}
            for name, loaded in self._models.items():
                wanted = replace(given.request, subfolder=slide, name=name)
                works[name] = claim_work(loaded, given, folders[name], wanted)
            yield slide, works

    def _run(
        self,
        claimed: Iterator[Claimed],
        progress: Progress | None,
        cancel: threading.Event | None,
        ticket: Ticket | None,
        *,
        resume: bool,
        arrays: bool,
    ) -> Generator[dict[str, Result]]:
        """Run the inputs' passes, and yield an input's results once all of them are there."""
        unfinished = deque[dict[str, Work]]()  # the inputs, oldest first
        started = deque[list[Work]]()  # the passes
        results: dict[Work, Result] = {}

        def pipeline_calls() -> Iterator[calls.Call]:
            for group in calls.in_groups(claimed, list(self._models.values()), _first_work):
                unfinished.extend(works for _, works in group)
                for works in self._passes_over(group):
                    started.append(works)
                    yield group[0][0], partial(calls.keep_or_score, works, resume=resume, arrays=arrays)

        with closing(self._pipeline.run(pipeline_calls(), progress, cancel, ticket)) as answers:
            for answer in answers:
                results.update(zip(started.popleft(), answer, strict=True))
                while unfinished and all(work in results for work in unfinished[0].values()):
                    yield {name: results.pop(work) for name, work in unfinished.popleft().items()}

    def _passes_over(self, group: list[Claimed]) -> Iterator[list[Work]]:
        """Yield the works of each pass over a slide, a feature file or a group of images."""
        _, works = group[0]
        for names in self.passes:
            first = works[names[0]]
            if first.loaded.manifest.kind == "slide" and not first.given.holds_features:
                yield [works[name] for name in names]
                continue
            for name in names:  # nothing is encoded that they could share
                yield [of_input[name] for _, of_input in group]


def _first_work(claimed: Claimed) -> Work:
    _, works = claimed
    return next(iter(works.values()))


def _by_name(models: Iterable[PathLike] | Mapping[str, PathLike | Engine]) -> dict[str, PathLike | Engine]:
    if isinstance(models, str | os.PathLike):
        raise TypeError("Give a list of bundles, not one path.")
    pairs: list[tuple[str, PathLike | Engine]]
    pairs = list(models.items()) if isinstance(models, Mapping) else [(Path(path).stem, path) for path in models]
    if not pairs:
        raise UsageError("A panel needs at least one bundle.")
    require_folder_names(name for name, _ in pairs)
    return dict(pairs)


def _why_apart(first: Loaded, second: Loaded) -> str | None:
    """Say why two models with the same encoder and tiling do not share a pass. Of any others, say nothing."""
    are_for_slides = first.manifest.kind == second.manifest.kind == "slide"
    if not are_for_slides or first.manifest.fingerprint != second.manifest.fingerprint:
        return None
    if first.manifest.tissue != second.manifest.tissue:
        return "they find tissue by different rules"
    if str(first.selection) != str(second.selection):
        return f"one runs on the {first.selection}, and the other on the {second.selection}"
    return "its graphs differ. Export one with the other's encoder (encoder_from, or --encoder-from)"
