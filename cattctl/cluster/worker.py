"""What runs on a node: one engine, kept warm."""

import logging
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import cattctl
from cattctl import Engine, Reason, Request, Result


class Loaded(NamedTuple):
    kind: str
    sha256: str
    version: str


class Worker:
    """Each answer comes with what was logged meanwhile, for the caller to show."""

    def __init__(self, level: int) -> None:
        self._notices = SimpleQueue[logging.LogRecord]()
        logger = logging.getLogger("cattctl")
        logger.setLevel(level)
        logger.addHandler(QueueHandler(self._notices))

    def call(self, method: str, *arguments: Any, **settings: Any) -> tuple[Any, list[logging.LogRecord]]:
        answer = getattr(self, method)(*arguments, **settings)
        return answer, [self._notices.get() for _ in range(self._notices.qsize())]

    def load(self, model: Path, **settings: Any) -> Loaded:
        self._engine = engine = Engine(model, **settings)
        return Loaded(engine.kind, engine.model.sha256, cattctl.__version__)

    def infer(self, request: Request, output: Path | None, resume: bool) -> Result:
        (result,) = self._engine.infer_many([request], output=output, resume=resume)
        return result

    def extract(self, request: Request, output: Path) -> Result:
        (result,) = self._engine.extract_many([request], output)
        return result

    def abandon(self, request: Request, message: str, output: Path | None) -> Result:
        return cattctl.abandon(request, Reason("system", message), self._engine.model, output)
