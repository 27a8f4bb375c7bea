"""An engine's batch methods, over a Ray cluster."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from cattctl import CattctlError, Request, Result, __version__, named
from cattctl.cluster.connection import connected
from cattctl.cluster.shares import share_out
from cattctl.cluster.worker import Loaded, Worker

log = logging.getLogger(__name__)

TRIES = 3
PATIENCE = 60  # seconds, before a wait for an engine is mentioned
DEATHS = (RayActorError, OutOfMemoryError)
GIVEN_UP = f"{TRIES} workers died on this input. Check the nodes' memory and Ray's logs, then try again."

Progress = Callable[[str, int, int], None]


class Cluster:
    """It takes `Engine`'s settings. Every node must see the bundle, the inputs and the output at the same paths.

    A dead worker is replaced here and not by Ray's own restarts: those keep its slide waiting for that one worker,
    which is for ever if its node is gone. Here the slide goes to whichever engine is free next.
    """

    def __init__(self, address: str, model: Path, **settings: Any) -> None:
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, int | None]] = {}  # by awaited answer: a worker, and its input once loaded
        self._loaded: Loaded | None = None
        self._failed_loads, self._said = 0, set[str]()
        with ExitStack() as cleanup:
            cleanup.enter_context(connected(address))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            wishes = settings.get("backend", "auto"), settings.get("device", "auto"), settings.get("threads")
            self._shares = shares = share_out(nodes, *wishes)
            self._actor: Any = ray.remote(num_cpus=shares.cores, num_gpus=shares.gpus)(Worker)
            self._model, self._settings = model.absolute(), settings | {"threads": shares.cores}
            if not shares.gpus:  # its node may have a GPU that Ray has not given it
                self._settings["device"] = "cpu"
            self._start_worker()  # one alone, so that a bad bundle fails once and a TensorRT engine is built once
            while not self._loaded:
                self._next_answer()
            self.kind: str = self._loaded.kind
            self._cleanup: ExitStack = cleanup.pop_all()

    def infer_many(
        self,
        requests: Iterable[Request],
        *,
        output: Path | None = None,
        resume: bool = False,
        progress: Progress | None = None,
    ) -> Generator[Result]:
        output = output and output.absolute()
        return self._run(requests, ("infer", output, resume), output, progress)

    def extract_many(
        self, requests: Iterable[Request], output: Path, *, progress: Progress | None = None
    ) -> Generator[Result]:
        return self._run(requests, ("extract", output.absolute()), None, progress)

    def close(self) -> None:
        """Ray stops a job's workers when it leaves."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, given: Iterable[Request], call: tuple[Any, ...], folders: Path | None, progress: Progress | None
    ) -> Generator[Result]:
        if any(number is not None for _, number in self._busy.values()):
            raise CattctlError("The cluster is still at work on an earlier call.")
        requests, (method, *arguments) = [_absolute(request) for request in named(given)], call
        waiting, deaths, done = deque(range(len(requests))), Counter[int](), dict[int, Result]()
        engines = min(self._shares.engines, len(requests))
        log.info("Engines: %d. Cores for each: %d. GPUs for each: %d.", engines, self._shares.cores, self._shares.gpus)
        for _ in range(engines - len(self._idle) - len(self._busy)):
            self._start_worker()

        for turn in range(len(requests)):
            while turn not in done:
                while waiting and self._idle:
                    worker, number = self._idle.pop(), waiting.popleft()
                    task = (method, *arguments) if deaths[number] < TRIES else ("abandon", GIVEN_UP, folders)
                    self._busy[worker.call.remote(task[0], requests[number], *task[1:])] = worker, number
                if progress:
                    progress("Cohort", turn + len(done), len(requests))
                match self._next_answer():
                    case int(number), Result() as result:
                        done[number] = result
                    case int(number), None:
                        log.warning("A worker died on %s.", requests[number].name)
                        deaths[number] += 1
                        waiting.appendleft(number)
            yield done.pop(turn)

    def _start_worker(self) -> None:
        worker = self._actor.remote(log.getEffectiveLevel())
        self._busy[worker.call.remote("load", self._model, **self._settings)] = worker, None

    def _next_answer(self) -> tuple[int | None, Any]:
        """An input's number, and its result or None if its worker died. A worker that was loading has no number."""
        while not (ready := ray.wait(list(self._busy), timeout=PATIENCE)[0]):
            if all(number is None for _, number in self._busy.values()):
                log.warning("Waiting for Ray to place an engine, or for it to load. See `ray status`.")
        worker, number = self._busy.pop(ready[0])
        try:
            answer, notices = ray.get(ready[0])
        except RayTaskError as error:
            raise error.cause from error
        except DEATHS as error:
            self._failed_loads += number is None
            if self._failed_loads >= TRIES * (self._shares.engines if self._loaded else 1):
                raise CattctlError(f"Workers keep dying as they start. Is cattctl on every node? {error}") from error
            ray.kill(worker)  # one that is only out of reach must not write beside its successor
            self._start_worker()
            return number, None
        self._pass_on(notices)
        if number is None:
            self._admit(answer)
        self._idle.append(worker)
        return number, answer

    def _admit(self, loaded: Loaded) -> None:
        self._loaded, self._failed_loads = self._loaded or loaded, 0
        if loaded.version != __version__:
            raise CattctlError(f"A node has cattctl {loaded.version}, and this machine has {__version__}.")
        if loaded != self._loaded:
            raise CattctlError(f"{self._model} is not the same bundle on every node, or it changed during the run.")

    def _pass_on(self, notices: list[logging.LogRecord]) -> None:
        """Once, however many engines say the same."""
        for notice in notices:
            if notice.getMessage() not in self._said:
                self._said.add(notice.getMessage())
                logging.getLogger(notice.name).handle(notice)


def _absolute(request: Request) -> Request:
    """A worker has another working folder."""
    return replace(request, path=Path(request.path).absolute(), roi=request.roi and Path(request.roi).absolute())
