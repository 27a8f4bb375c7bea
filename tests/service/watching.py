"""What the tests of the watcher share."""

import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

from cattctl.service.state import WATCHER_DATABASE
from cattctl.service.store import Store
from cattctl.service.watch import settling
from cattctl.service.watch.watcher import Watcher
from tests.service.parts import reasons, until


@contextmanager
def watching(state, scorer, place, settings, monkeypatch):
    """Gives a function that looks after each of some pauses, on a clock of its own, and gives the jobs that ended."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(settling, "time", clock)
    ended = []
    with closing(Store(state / WATCHER_DATABASE)) as store:
        watcher = Watcher(store, scorer, place, settings, ended.append)

        def look(*pauses):
            ended.clear()
            before = store._count("1")
            for pause in pauses or (0, 60):
                clock.now += pause
                watcher.look()
            until(lambda: len(ended) == store._count("1") - before)
            return {job["path"]: job | {"model": store.latest(id=job["id"]).model} for job in ended}

        with watcher.runner:
            yield look


def stored_result(folder):
    return json.loads((folder / "result.json").read_text())


def regrouped(folder):
    return reasons({"result": stored_result(folder)}) == ["regrouped"] and not list(folder.glob("dicom/*"))
