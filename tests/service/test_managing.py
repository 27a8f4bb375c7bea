"""Reading ahead, priorities, progress, regions and deletion."""

import json
import logging
import re
import shutil
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from cattctl import Engine
from cattctl.engine.pipeline import Turn
from cattctl.errors import GpuError
from cattctl.service import lineup
from cattctl.service.delivery.callback import Callback
from cattctl.service.http import admissions
from cattctl.service.job import Encoded, Job
from cattctl.service.lineup import Underway
from cattctl.service.state import SERVICE_DATABASE
from cattctl.service.store import Store
from tests.service.parts import MODEL, SLIDE, STORED, audit, receiving, until

HALF = {"type": "Polygon", "coordinates": [[[0, 0], [300, 0], [300, 5000], [0, 5000], [0, 0]]]}


@pytest.fixture(scope="module")
def tile_by_tile():
    with Engine(MODEL, batch_size=1, threads=1) as engine:
        yield engine


@pytest.fixture
def encoding(monkeypatch):
    """Return a gate. Until it is set, a slide stops after its first batch, and keeps its device."""
    gate = threading.Event()
    report = Turn.report

    def held(turn, done, total):
        report(turn, done, total)
        while not gate.wait(0.01):
            turn.check_cancelled()

    monkeypatch.setattr(Turn, "report", held)
    return gate


def states(client, *jobs):
    return [client.job(job)["state"] for job in jobs]


def actions(state):
    return [
        (line["action"], line["job"]) for line in map(json.loads, (state / "actions.jsonl").read_text().splitlines())
    ]


def traces_of(word, state):
    contents = {path: str(path).encode() + (path.read_bytes() if path.is_file() else b"") for path in state.rglob("*")}
    return [path for path, content in contents.items() if word in content]


@pytest.mark.parametrize("way", ["submitted", "raised"])
def test_a_frozen_section_goes_next_even_if_another_slide_was_read_ahead(serve, tile_by_tile, encoding, state, way):
    with serve({"m": tile_by_tile}) as client:
        first, ahead, last = (client.submit().json() for _ in range(3))
        until(lambda: states(client, first, ahead, last) == ["running", "running", "queued"])
        progress = [client.job(job)["progress"] for job in (first, ahead, last)]
        frozen = client.submit(**{"priority": "stat"} if way == "submitted" else {}).json()
        if way == "raised":
            assert client.patch(f"/v1/jobs/{frozen['id']}", json={"priority": "stat"}).json()["priority"] == "stat"
        until(lambda: states(client, first, frozen, ahead) == ["running", "running", "queued"])
        encoding.set()
        ended = [client.ended(job) for job in (first, frozen, ahead, last)]
        assert client.patch(f"/v1/jobs/{last['id']}", json={"priority": "stat"}).status_code == 409
    assert progress == [{"done": 1, "total": ended[0]["result"]["tiles"]}, None, None]
    assert sorted(ended, key=lambda job: job["started"]) == ended and ended[0]["progress"] is None
    assert {str(job["result"]["probabilities"]) for job in ended} == {str(tile_by_tile.infer(SLIDE).probabilities)}
    assert len(audit(state)) == 4


@pytest.mark.parametrize("kind", ["submit", "upload"])
def test_a_full_queue_has_a_few_places_left_for_frozen_sections(serve, gated, kind, monkeypatch):
    monkeypatch.setattr(admissions, "STAT_PLACES", 2)
    gated.gate.clear()
    with serve(max_queue=1) as client:
        priorities = ["routine", "routine", "urgent", "stat", "routine", "stat", "stat"]
        answers = [getattr(client, kind)(priority=priority) for priority in priorities]
    assert [answer.status_code for answer in answers] == [202, 429, 429, 202, 429, 202, 429]


def test_a_priority_that_would_be_ignored_is_refused(client):
    misplaced = client.post("/v1/jobs?priority=stat", json={"path": "a.svs"})
    assert misplaced.status_code == 422 and "JSON body" in misplaced.json()["detail"]
    assert client.upload(b"a slide", priority=["stat", "routine"]).status_code == 422


def test_cancelling_a_slide_that_was_read_ahead_leaves_the_one_before_it(serve, tile_by_tile, encoding, state):
    with serve({"m": tile_by_tile}) as client:
        first, ahead, last = (client.upload() for _ in range(3))
        until(lambda: states(client, ahead) == ["running"])
        client.cancel(ahead)
        until(lambda: states(client, first, ahead, last) == ["running", "cancelled", "running"])
        assert len(list(state.glob("uploads/*"))) == 2
        encoding.set()
        assert [client.ended(job)["result"]["status"] for job in (first, last)] == ["review", "review"]


def test_every_gpu_takes_slides_and_one_that_fails_takes_no_more(serve, gpu, encoding, monkeypatch, caplog):
    with (
        Engine(STORED / "bundle-4/gpu.catt", device="cuda:all", batch_size=1) as engine,
        serve({"m": engine}) as client,
    ):
        jobs = [client.submit().json() for _ in range(5)]
        until(lambda: states(client, *jobs) == ["running"] * 4 + ["queued"])
        assert [bool(client.job(job)["progress"]) for job in jobs] == [True, True, False, False, False]
        encoding.set()
        devices = [client.ended(job)["result"]["device"] for job in jobs]
        assert set(devices[:2]) == {"cuda:0", "cuda:1"}

        def fail(*_):
            raise GpuError("It fell off the bus.")

        monkeypatch.setattr(engine._selection.backends[0], "put", fail)
        outcomes = [client.ended(client.submit())["result"]["status"] for _ in range(4)]
    assert sorted(outcomes) == ["error", "review", "review", "review"] and "GPUs left: 1" in caplog.text


def slide(name, encoding=False, **fields):
    job = Job(model="m", path=Path(name), folder=Path(name), digest="", **{"starts": 1} | fields)
    return Underway([job], progress=Encoded(1, 2) if encoding else None)


def test_a_slide_is_alone_after_a_crash_and_with_its_folder():
    (job,) = slide("a", starts=0).jobs
    assert lineup.may_start(job, [slide("b", encoding=True)], 1)
    assert not lineup.may_start(job, [slide("a", encoding=True)], 1)
    assert not lineup.may_start(job, [slide("b", encoding=True, starts=2)], 2)
    assert not lineup.may_start(replace(job, starts=1), [slide("b", encoding=True)], 2)
    assert lineup.may_start(replace(job, starts=1), [], 1)


def test_only_a_waiting_slide_steps_back_and_not_for_one_whose_store_is_down():
    underway = [slide("a", encoding=True), slide("b"), slide("c", priority="urgent")]
    (urgent,) = slide("d", priority="urgent").jobs
    assert lineup.to_step_back(urgent, underway) == lineup.to_step_back(None, underway) == underway[1:2]
    assert lineup.to_step_back(replace(urgent, waits=1), underway[:2]) == []
    assert not lineup.may_start(replace(urgent, priority="routine", starts=0), underway[2:], 2)


def test_a_slow_download_gives_up_its_place_unless_it_is_urgent_and_has_not_failed():
    def downloading(seconds, **fields):
        return replace(slide("a", url="s3://b/a.svs", **fields), began=time.monotonic() - seconds)

    (job,) = slide("b", starts=0).jobs
    underway = [
        downloading(0),
        downloading(60),
        downloading(60, priority="stat"),
        downloading(60, priority="stat", waits=1),
    ]
    assert [lineup.may_start(job, [each], 1) for each in underway] == [False, True, False, True]
    assert lineup.busy_stores(underway[:2], 1, is_short_of_room=False) == set()
    assert lineup.busy_stores(underway[:2], 1, is_short_of_room=True) == {"s3://b/"}
    underway[1].downloaded.set()
    assert not lineup.may_start(job, underway[1:2], 1)


def test_on_one_device_equals_end_in_order():
    underway = [slide("a", encoding=True), slide("b"), slide("c", priority="stat")]
    assert [lineup.may_end(each, underway, 1) for each in underway] == [True, False, True]
    assert lineup.may_end(underway[1], underway, 2)


def test_a_stop_waits_only_for_the_slides_that_have_a_device_or_are_about_to():
    underway = [slide("a", encoding=True), slide("b"), slide("c")]
    assert [lineup.read_ahead(underway, devices) for devices in (1, 2, 3)] == [underway[1:], underway[2:], []]


def test_a_postponed_job_lets_others_pass_and_loses_no_start(state):
    waiting, other = (slide(name, starts=0).jobs[0] for name in "ab")
    with closing(Store(state / SERVICE_DATABASE)) as store:
        store.add(waiting, other)
        for until_then, expected in ((9e9, other), (0, waiting)):
            store.start(waiting)
            store.postpone(waiting, until_then)
            assert store.next_in_line().id == expected.id
        assert (store.next_in_line().starts, store.next_in_line().waits) == (0, 2)


def test_a_region_scores_as_it_does_in_the_engine(client, smallest, tmp_path):
    (tmp_path / "half.geojson").write_text(json.dumps(HALF))
    expected = smallest.infer(SLIDE, roi=tmp_path / "half.geojson")
    assert 0 < expected.tiles < smallest.infer(SLIDE).tiles
    for response in (client.submit(roi=HALF, key="k"), client.upload(roi=json.dumps([HALF]))):
        result = client.ended(response)["result"]
        assert (result["tiles"], result["probabilities"]) == (expected.tiles, expected.probabilities)
        assert result["quality"]["in_roi"]
        assert client.get(response.headers["Location"] + "/files/region.geojson").json() in (HALF, [HALF])
    assert (client.submit(roi=HALF, key="k").status_code, client.submit(key="k").status_code) == (200, 409)


def test_a_region_that_cannot_be_used_is_refused_with_its_cause(serve, gated, state):
    with Engine(STORED / "bundle-4/image.catt") as frames, serve({"m": gated, "frames": frames}) as client:
        for roi, cause in (
            ({}, "lacks 'type'"),
            ({"type": "Point", "coordinates": [1, 2]}, "no annotation with an area"),
            ({"type": "Polygon", "coordinates": [[[0, 0], [1e300, 0], [5, 5]]]}, "no place on a slide"),
            ({"type": "Polygon", "coordinates": [[0, 0], [9, 0], [9, 9]]}, "a list of rings"),
            ([0, 0, 100, 100], "not a GeoJSON geometry"),
            ("a.geojson", ""),
        ):
            for answer in (client.submit(roi=roi, model="m"), client.upload(roi=json.dumps(roi), model="m")):
                assert answer.status_code == 422 and cause in answer.json()["detail"]
        for text in ("{", "[" * 5000):
            assert client.upload(roi=text, model="m").status_code == 422
        deep = HALF | {"properties": {"note": json.loads("[" * 300 + "]" * 300)}}
        assert client.submit(roi=deep, model="m").status_code == 422
        assert "applies to slides" in client.submit(roi=HALF, model="frames").json()["detail"]
        assert client.submit(roi=[HALF] * 1000, model="m").status_code == 413
        assert client.get("/v1/jobs").json()["jobs"] == []


def test_a_deleted_job_leaves_no_trace_but_in_the_audit_log(serve, gated, state):
    with serve() as client:
        done = client.ended(client.upload(name="Doe.svs", external_id="Doe", key="k"))
        gated.gate.clear()
        running, queued = (client.upload(name="Doe.svs", accession="Doe", roi=json.dumps(HALF)).json() for _ in "ab")
        until(lambda: len(gated.started) == 2)
        jobs = [done, queued, running]
        for job, statuses in zip(jobs, ([204], [204], [202, 204]), strict=True):
            assert client.delete(f"/v1/jobs/{job['id']}").status_code in statuses
            assert client.get(f"/v1/jobs/{job['id']}").status_code == 404
        assert client.delete(f"/v1/jobs/{done['id']}").status_code == 404
    assert traces_of(b"Doe", state) == [] and not [*state.glob("uploads/*"), *state.glob("results/*")]
    assert [line["outcome"] for line in audit(state)] == ["review", "cancelled", "cancelled"]
    assert [job for action, job in actions(state) if action == "deleted"] == [job["id"] for job in jobs]


def test_text_that_a_deletion_missed_is_cleared_later_or_at_the_next_start(serve, state):
    def miss(store):
        (job,) = slide("results/a", external_id="Doe").jobs
        store.database.run("PRAGMA secure_delete = OFF")  # With it, a copy stays only among thousands of jobs.
        store.add(job)
        store.delete(job)
        assert traces_of(b"Doe", state)

    with closing(Store(state / SERVICE_DATABASE)) as store:
        miss(store)
        store.database.scrub()
        assert traces_of(b"Doe", state) == []
        miss(store)
    with serve():
        until(lambda: b"Doe" not in (state / SERVICE_DATABASE).read_bytes())


def test_deleting_a_job_leaves_the_others_of_its_panel_their_upload_and_results(serve, tile_by_tile, encoding, state):
    with serve(dict.fromkeys(["er", "pr", "her2"], tile_by_tile)) as client:
        er, pr, her2 = client.upload(name="Doe.svs", models=["er", "pr", "her2"]).json()["jobs"].values()
        until(lambda: client.job({"id": pr})["progress"])
        assert client.delete(f"/v1/jobs/{er}").status_code == 202
        encoding.set()
        assert client.ended({"id": her2})["jobs"] == {"pr": pr, "her2": her2}
        until(lambda: not any(state.glob("uploads/*")) and not any(state.glob("results/*/*/er")))
        assert client.delete(f"/v1/jobs/{pr}").status_code == 204
        assert [path.parent.name for path in state.rglob("result.json")] == ["her2"]
        assert client.delete(f"/v1/jobs/{her2}").status_code == 204
    assert traces_of(b"Doe", state) == []


def test_a_result_that_is_still_owed_is_deleted_only_by_force(serve):
    with receiving() as receiver, serve(destinations=[Callback(receiver.url)]) as client:
        receiver.status = 503
        job = client.ended(client.submit())
        refusal = client.delete(f"/v1/jobs/{job['id']}")
        assert refusal.status_code == 409 and "callback" in refusal.json()["detail"] and client.job(job) == job
        assert client.delete(f"/v1/jobs/{job['id']}?force=true").is_success
        assert client.get("/v1/jobs").json()["jobs"] == []
        assert "cattctl_callbacks_owed 0.0" in client.get("/metrics").text


def test_an_unanswered_order_is_deleted_only_by_force(serve, gated, state):
    (job,) = slide("results/a", starts=0, order={"number": "7"}, not_before=9e9).jobs
    with closing(Store(state / SERVICE_DATABASE)) as store:
        store.add(job)
    with serve() as client:
        assert client.delete(f"/v1/jobs/{job.id}").status_code == 409 and states(client, {"id": job.id}) == ["queued"]
        assert client.delete(f"/v1/jobs/{job.id}?force=true").status_code == 204


def test_a_deletion_that_was_cut_short_is_finished_at_the_next_start(serve, state, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    with serve() as client, monkeypatch.context() as patch:
        job = client.ended(client.upload(name="Doe.svs"))
        patch.setattr(shutil, "rmtree", refuse)
        assert client.delete(f"/v1/jobs/{job['id']}").status_code == 202
    assert traces_of(b"Doe", state) and "cannot be removed" in caplog.text and "Doe" not in caplog.text
    with serve():
        assert traces_of(b"Doe", state) == []


def test_each_job_s_end_is_logged_with_its_model_and_duration(serve, caplog):
    caplog.set_level(logging.INFO, "cattctl.service")
    with serve() as client:
        job = client.ended(client.upload(name="Doe.svs", external_id="Doe", accession="Doe"))
        until(lambda: job["id"] in caplog.text)
    line = rf"Job {job['id']}: review, uncertain\. Model m, \d+\.\d s, after \d+\.\d s in the queue\."
    assert len(re.findall(line, caplog.text)) == 1 and "Doe" not in caplog.text
