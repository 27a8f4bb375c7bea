import os
import shutil

import pytest

from cattctl import Engine
from cattctl.service import runner
from tests.service.parts import MODEL, SLIDE, Gated, serving


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    monkeypatch.setattr(runner, "GRACE", 0)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("CATTCTL_MODEL", "CATTCTL_TOKEN", "CATTCTL_CALLBACK_TOKEN"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def smallest():
    with Engine(MODEL, isolate=True, threads=1) as engine:
        yield engine


@pytest.fixture
def gated(smallest):
    return Gated(smallest)


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "root").mkdir()
    shutil.copy(SLIDE, folder / "a.svs")
    return folder


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def serve(gated, state, root):
    return lambda engines=None, roots=(root,), **settings: serving(engines or {"m": gated}, state, roots, **settings)


@pytest.fixture
def client(serve):
    with serve() as client:
        yield client
