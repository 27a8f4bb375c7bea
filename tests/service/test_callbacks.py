import pytest

from cattctl.service.delivery import courier, dispatch
from cattctl.service.delivery.callback import Callback
from tests.service.parts import receiving, until


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(courier, "LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(courier, "LONGEST_REST", 0.01)
    monkeypatch.setattr(dispatch, "LOOK_EVERY", 0.01)


def is_owed(client):
    return "cattctl_callbacks_owed 0.0" not in client.get("/metrics").text


def test_a_result_is_posted_until_it_is_taken_and_to_no_other_address(serve, monkeypatch, caplog):
    with receiving() as other, receiving(500, None, 307, location=other.url) as receiver:
        monkeypatch.setenv("http_proxy", other.url)
        with serve(destinations=[Callback(receiver.url + "/in?key=secret", "a-token")]) as client:
            job = client.ended(client.submit(external_id=other.url))
            until(lambda: not is_owed(client))
    seen = [
        (path, headers["Authorization"], headers["Idempotency-Key"], body) for path, headers, body in receiver.calls
    ]
    assert seen == [("/in?key=secret", "Bearer a-token", job["id"], job)] * 4 and not other.calls
    assert "status 307" in caplog.text and "secret" not in caplog.text


def test_an_owed_result_holds_up_no_other_and_outlives_a_restart_and_its_expiry(serve):
    with receiving() as receiver:
        receiver.status = 503
        with serve(destinations=[Callback(receiver.url)]) as client:
            ids = {client.ended(client.submit())["id"] for _ in range(2)}
            until(lambda: {body["id"] for *_, body in receiver.calls} == ids)
        receiver.calls.clear()
        with serve(destinations=[Callback(receiver.url)], keep_days=1e-9) as client:
            until(lambda: receiver.calls)
            receiver.status = 200
            until(lambda: not is_owed(client))
    assert {body["id"] for *_, body in receiver.calls if body["files"]} == ids


def test_it_gives_up_in_the_end_and_says_so(serve, monkeypatch, caplog):
    monkeypatch.setattr(courier, "GIVE_UP", 0)
    with receiving(404) as receiver, serve(destinations=[Callback(receiver.url)]) as client:
        client.ended(client.submit())
        until(lambda: not is_owed(client))
    assert len(receiver.calls) == 1 and "given up" in caplog.text
