from contextlib import closing, contextmanager

import pytest

from cattctl.service.delivery import courier, dispatch
from cattctl.service.hl7 import listener, repeats
from cattctl.service.hl7.sender import Laboratory
from cattctl.service.hl7.settings import Dialect, Listening
from cattctl.service.http.service import Service, Settings
from cattctl.service.state import SERVICE_DATABASE
from cattctl.service.store import Store
from tests.service.hl7.parts import Server


@pytest.fixture
def start(gated, state, root, monkeypatch):
    monkeypatch.setattr(dispatch, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(courier, "LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(courier, "LONGEST_REST", 0.01)
    monkeypatch.setattr(listener, "STOP_CHECK", 0.005)
    monkeypatch.setattr(repeats, "STORE_SECONDS", 60)
    monkeypatch.setattr(listener.refused, "filters", [])  # or earlier tests' refusals would use up the log's limit

    @contextmanager
    def started(laboratory=None, max_queue=100, allowed=(), engine=gated, roots=(root,), **settings):
        destinations = [Laboratory("127.0.0.1", laboratory.port, link_to="https://x/{}".format)] if laboratory else []
        with closing(Store(state / SERVICE_DATABASE)) as store:
            service = Service(store, {"m": engine}, Settings(state, roots, max_queue, 30, destinations, **settings))
            listening = Listening.parse("127.0.0.1", 0, allowed)
            with service.working(), listener.taking_orders(listening, Dialect(), service, store) as port:
                yield Server(service, store, port)

    return started


@pytest.fixture
def held(start, gated):
    """Return a server that scores nothing."""
    gated.gate.clear()
    with start(max_queue=4) as server:
        yield server
