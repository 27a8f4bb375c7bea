"""An engine's batch methods, over a Ray cluster."""

import logging
from collections import Counter, deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from cattctl import CattctlError, Progress, Request, Result, __version__, is_url, named
from cattctl.cluster.connection import connected
from cattctl.cluster.shares import share_out
from cattctl.cluster.worker import Answer, Loaded, Worker

log = logging.getLogger(__name__)

TRIES = 3
PATIENCE = 60  # seconds, before a wait for an engine is mentioned
DEATHS = (RayActorError, OutOfMemoryError)
GIVEN_UP = f"{TRIES} workers died on this input. Check the nodes' memory and Ray's logs, then try again."


class _Call(NamedTuple):
    """A method of `Worker`, and the arguments that follow its request."""

    method: str
    arguments: tuple[Any, ...]


class _Assignment(NamedTuple):
    """What a busy worker is doing."""

    worker: Any
    number: int | None  # of its input, or None while it loads its engine


class Cluster:
    """Engines on the nodes of a Ray cluster. It takes the settings of an `Engine`, or for several bundles a `Panel`.

    Every node must see the bundle, the inputs and the output at the same paths.

    A dead worker is replaced here and not by Ray's own restarts: those keep its slide waiting for that one worker,
    which is for ever if its node is gone. Here the slide goes to whichever engine is free next.
    """

    def __init__(self, address: str, models: Sequence[Path], **settings: Any) -> None:
        self._idle: list[Any] = []
        self._busy: dict[Any, _Assignment] = {}  # by Ray's reference to the awaited answer
        self._loaded: Loaded | None = None  # what the first worker loaded
        self._failed_loads = 0
        self._notices_given: set[str] = set()
        self._models = [model.absolute() for model in models]
        with ExitStack() as cleanup:
            cleanup.enter_context(connected(address))
            resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            self._shares = share_out(resources, settings.get("device", "auto"), settings.get("threads"))
            self._actor: Any = ray.remote(num_cpus=self._shares.cores, num_gpus=self._shares.gpus)(Worker)
            self._settings = settings | {"threads": self._shares.cores}
            if not self._shares.gpus:  # its node may have a GPU that Ray has not given it
                self._settings["device"] = "cpu"
            self._start_worker()  # one alone, so that a bad bundle fails once and a TensorRT plan is built once
            while not self._loaded:
                self._next_answer()
            self.kinds: set[str] = self._loaded.kinds
            self._cleanup: ExitStack = cleanup.pop_all()

    def infer_many(
        self,
        requests: Iterable[Request],
        *,
        output: Path | None = None,
        resume: bool = False,
        progress: Progress | None = None,
    ) -> Generator[Answer]:
        """Score the inputs, and yield their results in order, as `infer_many` of an `Engine` or a `Panel` does."""
        if output:
            output = output.absolute()
        return self._run(requests, _Call("infer", (output, resume)), _Call("abandon", (GIVEN_UP, output)), progress)

    def extract_many(
        self, requests: Iterable[Request], output: Path, *, progress: Progress | None = None
    ) -> Generator[Result]:
        """Write the slides' features, and yield their results in order, as `Engine.extract_many` does."""
        return self._run(requests, _Call("extract", (output.absolute(),)), _Call("abandon", (GIVEN_UP, None)), progress)

    def close(self) -> None:
        """Leave the cluster. Ray then stops our workers."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, given: Iterable[Request], work: _Call, give_up: _Call, progress: Progress | None) -> Generator[Any]:
        """Do `work` for each request, or `give_up` for one on which too many workers have died."""
        if self._has_inputs_in_hand():
            raise CattctlError("The cluster is still at work on an earlier call.")
        requests = [_with_absolute_paths(request) for request in named(given)]
        self._start_workers(min(self._shares.engines, len(requests)))
        waiting = deque(range(len(requests)))
        deaths = Counter[int]()
        done: dict[int, Answer] = {}
        for next_to_yield in range(len(requests)):
            while next_to_yield not in done:
                while waiting and self._idle:
                    number = waiting.popleft()
                    self._assign(number, requests[number], work if deaths[number] < TRIES else give_up)
                if progress:
                    progress("Cohort", next_to_yield + len(done), len(requests))
                answered, result = self._next_answer()
                if answered is None:
                    continue
                if result is None:
                    log.warning("A worker died on %s.", requests[answered].name)
                    deaths[answered] += 1
                    waiting.appendleft(answered)
                else:
                    done[answered] = result
            yield done.pop(next_to_yield)

    def _has_inputs_in_hand(self) -> bool:
        return any(assignment.number is not None for assignment in self._busy.values())

    def _start_workers(self, wanted: int) -> None:
        log.info("Engines: %d. Cores for each: %d. GPUs for each: %d.", wanted, self._shares.cores, self._shares.gpus)
        for _ in range(wanted - len(self._idle) - len(self._busy)):
            self._start_worker()

    def _start_worker(self) -> None:
        worker = self._actor.remote(log.getEffectiveLevel())
        awaited = worker.call.remote("load", self._models, **self._settings)
        self._busy[awaited] = _Assignment(worker, None)

    def _assign(self, number: int, request: Request, call: _Call) -> None:
        worker = self._idle.pop()
        awaited = worker.call.remote(call.method, request, *call.arguments)
        self._busy[awaited] = _Assignment(worker, number)

    def _next_answer(self) -> tuple[int | None, Answer | None]:
        """Wait for any worker. Return its input's number, and the result or None if the worker died.

        A worker that was loading its engine gives neither.
        """
        awaited = self._wait_for_any()
        worker, number = self._busy.pop(awaited)
        try:
            answer, notices = ray.get(awaited)
        except RayTaskError as error:
            raise error.cause from error
        except DEATHS as error:
            if number is None:
                self._count_failed_load(error)
            ray.kill(worker)  # one that is only out of reach must not write beside its successor
            self._start_worker()
            return number, None
        self._pass_on(notices)
        if number is None:
            self._require_same_bundle(answer)
            self._failed_loads = 0
            answer = None
        self._idle.append(worker)
        return number, answer

    def _wait_for_any(self) -> Any:
        while True:
            ready, _ = ray.wait(list(self._busy), timeout=PATIENCE)
            if ready:
                return ready[0]
            if not self._has_inputs_in_hand():
                log.warning("Waiting for Ray to place an engine, or for it to load. See `ray status`.")

    def _count_failed_load(self, error: Exception) -> None:
        self._failed_loads += 1
        loading = self._shares.engines if self._loaded else 1
        if self._failed_loads >= TRIES * loading:
            raise CattctlError(f"Workers keep dying as they start. Is cattctl on every node? {error}") from error

    def _require_same_bundle(self, loaded: Loaded) -> None:
        """Refuse a worker whose release differs from ours, or whose bundle differs from the first worker's."""
        if self._loaded is None:
            self._loaded = loaded
        if loaded.version != __version__:
            raise CattctlError(f"A node has cattctl {loaded.version}, and this machine has {__version__}.")
        if loaded != self._loaded:
            bundles = " or ".join(map(str, self._models))
            raise CattctlError(f"{bundles} is not the same bundle on every node, or it changed during the run.")

    def _pass_on(self, notices: list[logging.LogRecord]) -> None:
        """Log a worker's notices here: each one once, however many engines say the same."""
        for notice in notices:
            if notice.getMessage() not in self._notices_given:
                self._notices_given.add(notice.getMessage())
                logging.getLogger(notice.name).handle(notice)


def _with_absolute_paths(request: Request) -> Request:
    """Make the request's paths absolute, since a worker has another working folder."""
    roi = Path(request.roi).absolute() if request.roi else None
    path = request.path if is_url(request.path) else Path(request.path).absolute()
    return replace(request, path=path, roi=roi)
