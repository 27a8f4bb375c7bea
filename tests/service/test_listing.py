"""The list of jobs, and what the database's queries cost."""

import re
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.job_list import FILTERS, MONTH, START, made_up_jobs
from cattctl.service.delivery.ledger import Ledger
from cattctl.service.http.schemas import Listing
from cattctl.service.job import PRIORITIES, Job, for_each_model
from cattctl.service.listing import Filter, place_of
from cattctl.service.store import Store

URGENCY = ["error", "rejected", "review", "running", "queued", "ok", "cancelled"]
# Many were made at the same moment, as a panel's are.
JOBS = [replace(job, created=job.created // 2e5 * 2e5) for job in made_up_jobs(120, mixed=100)]
JOBS[0] = replace(JOBS[0], external_id="S-7", accession="S-7")
JOBS[1] = replace(JOBS[1], external_id="S-7")
NOW = START + 0.7 * MONTH  # so that some are recent


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Store(tmp_path_factory.mktemp("state") / "jobs.sqlite")) as opened:
        opened.add(*JOBS)
        yield opened


def passes(job, wanted):
    exact = ("state", "status", "priority", "model", "external_id", "accession")
    return (
        all(getattr(wanted, name) in (None, getattr(job, name)) for name in exact)
        and wanted.identifier in (None, job.external_id, job.accession)
        and any(number.startswith(wanted.prefix or "") for number in (job.external_id, job.accession))
        and (wanted.since is None or job.created >= wanted.since)
        and (wanted.before is None or job.created < wanted.before)
    )


def walk(store, wanted, order, limit):
    pages = [store.page(wanted, order, None, limit, NOW)]
    while pages[-1].next:
        pages.append(store.page(wanted, order, place_of(pages[-1].next), limit, NOW))
    return [page.jobs for page in pages]


def rarely(*values):
    return st.sampled_from([None] * 2 * len(values) + list(values))


times = rarely(*sorted({job.created for job in JOBS}))
filters = st.builds(
    Filter,
    state=rarely("done", "queued", "running", "cancelled"),
    status=rarely("ok", "review", "error", "rejected"),
    priority=rarely(*PRIORITIES),
    model=rarely("rare", "common"),
    since=times,
    before=times,
)
WHOLE = [{"identifier": "S-7"}, {"accession": "S-7"}, {"external_id": "S-7"}]
names = st.sampled_from([{}, {}, {}, *WHOLE, {"prefix": "S-1"}, {"prefix": "LIS-1"}, {"prefix": "S-_"}])


def urgency_of(job):
    if job.finished and job.created < NOW - 24 * 3600:
        return (len(PRIORITIES),)
    return PRIORITIES.index(job.priority), URGENCY.index(job.outcome)


@settings(max_examples=80)
@given(filters, names, st.sampled_from(["newest", "urgent"]), st.sampled_from([1, 2, 7, 50]))
def test_the_pages_hold_each_job_that_passes_once_and_in_order(store, wanted, name, order, limit):
    wanted = replace(wanted, **name)
    expected = [job for job in reversed(JOBS) if passes(job, wanted)]
    if order == "urgent":
        expected.sort(key=urgency_of)
    pages = [expected[start : start + limit] for start in range(0, len(expected), limit)]
    assert walk(store, wanted, order, limit) == (pages or [[]])


def test_a_client_pages_through_jobs_that_come_and_go(client, gated):
    done = client.ended(client.submit(external_id="LIS-1", accession="S-1"))
    gated.gate.clear()
    first, second, third = (client.submit(external_id=f"LIS-{number}").json()["id"] for number in (2, 3, 4))

    def ids(**query):
        return [job["id"] for job in client.get("/v1/jobs", params=query).raise_for_status().json()["jobs"]]

    page = client.get("/v1/jobs", params={"limit": 2}).json()
    assert [job["id"] for job in page["jobs"]] == [third, second]
    assert client.delete(f"/v1/jobs/{second}").is_success and client.submit().is_success
    assert ids(cursor=page["next"]) == [first, done["id"]]
    for query in ({"status": "review"}, {"state": "done"}, {"external_id": "LIS-1"}, {"identifier": "S-1"}):
        (listed,) = client.get("/v1/jobs", params=query).json()["jobs"]
        assert listed | {"files": done["files"]} == done | {"model": "m"}
    assert ids(before=done["finished"], since=done["created"], model="m", accession="S-1") == [done["id"]]
    assert ids(order="urgent")[0] == done["id"] and ids(model="other") == ids(since="2999-01-01T00:00:00Z") == []


def test_a_filter_that_could_be_misread_is_refused(client):
    for query in (
        "staus=ok",
        "state=ok",
        "since=2026-03-02T09:00:00",
        "since=2026-03-02",
        "since=2026-03-02+09:00",
        "since=20260302",
        "before=2027",
        "status=ok&status=review",
        "limit=0",
        "limit=501",
        "cursor=0_nan_1",
        "cursor=x",
    ):
        assert client.get(f"/v1/jobs?{query}").status_code == 422, query


@pytest.mark.parametrize(
    "text", ["2026-03-02T08:00Z", "2026-03-02T09:00+01:00", "2026-03-02T09:00:00.0 01:00", "2026-03-02 03:00:00-05:00"]
)
def test_a_time_is_read_with_its_zone_even_if_its_plus_arrives_as_a_space(text):
    assert Listing(since=text).filter().since == datetime(2026, 3, 2, 8, tzinfo=UTC).timestamp()


def use_every_query(store):
    """Do to the store all that a request, a job or a look at a folder does."""
    job = Job(model="m", path=Path("a.svs"), folder=Path("a"), digest="d", key="k", priority="urgent")
    first, second = for_each_model(job, {"m": "m", "n": "n"})
    ledger = Ledger(store.database)
    yield "add", lambda: store.add(first, second)
    for column in ("id", "key", "path", "url", "folder", "digest"):
        yield f"latest by {column}", lambda column=column: store.latest(**{column: "none"})
    yield "with_external_id", lambda: store.with_external_id("LIS-7")
    yield "is_slide_folder", lambda: store.is_slide_folder(Path("a"))
    yield "last_result", lambda: store.last_result(replace(first, model="common"))
    yield "last_result of a URL", lambda: store.last_result(replace(first, model="common", url="s3://b/k"))
    yield "tries", lambda: (store.tries(job), store.tries(replace(first, model="common")))
    yield "counts", lambda: (store.unfinished(), store.places_taken(), ledger.owed())
    yield "next_in_line", lambda: store.next_in_line([each.id for each in made_up_jobs(300) if not each.finished])
    yield "prioritise", lambda: store.prioritise(job.id, "stat")
    yield "start", lambda: (store.start(first), store.postpone(second, 0), store.confirm(first, "v"))
    yield "finish", lambda: store.finish(replace(first, state="cancelled"), ["callback"])
    yield "deliver", lambda: (ledger.of_job(job.id), ledger.deliver(ledger.longest_due("callback")))
    yield "next_expired", lambda: (store.next_expired(START, ["callback"]), store.next_expired(START + MONTH, ["x"]))
    yield "delete", lambda: (store.delete(first), store.remains_of(job.id), store.forget_deleted([job.id]))
    yield "count_starting_with", lambda: store.count_starting_with("S", 100)
    yield "earlier work", lambda: store.page(Filter(state="done"), "urgent", None, 3, START + 2 * MONTH)
    yield "a prefix", lambda: store.page(Filter(prefix="LIS-399"), "newest", None, 3, START)
    for name, wanted in FILTERS.items():
        for order in ("newest", "urgent"):
            page = store.page(wanted, order, None, 1, START)
            cursor = place_of(page.next) if page.next else None
            yield f"{name}, {order}", lambda asked=(wanted, order, cursor, 3, START): store.page(*asked)


def costs_among(count, folder):
    """Return the steps of SQLite's machine that each query takes, and all the statements."""
    with closing(Store(folder / str(count) / "jobs.sqlite")) as store:
        store.add(*made_up_jobs(count, mixed=300))
        store.database.run(
            "INSERT INTO deliveries (job, destination, state) SELECT id, 'callback', 'delivered' FROM jobs"
        )
        connection = store.database._connection
        steps, statements, costs = [], [], {}
        connection.set_progress_handler(lambda: steps.append(1), 1)
        connection.set_trace_callback(statements.append)
        for name, query in use_every_query(store):
            steps.clear()
            query()
            costs[name] = len(steps)
        connection.set_trace_callback(None)
        queries = {
            text.replace("Inf", "9e999") for text in statements if re.match(r"\s*(SELECT|UPDATE|DELETE|INSERT)", text)
        }
        plans = {row[-1] for text in queries for row in store.database.run(f"EXPLAIN QUERY PLAN {text}")}
    return costs, plans


def test_no_query_takes_more_steps_among_more_jobs_or_scans_a_table_that_grows(tmp_path):
    (few, _), (many, plans) = costs_among(400, tmp_path), costs_among(3000, tmp_path)
    assert {name: (few[name], many[name]) for name in few if not 0 <= many[name] <= 1.3 * few[name]} == {}
    assert any("COVERING INDEX by_group" in plan for plan in plans)
    # These hold only what is unfinished, owed, unlogged or half deleted.
    is_small = re.compile("by_turn|by_due|unlogged|deleted")
    assert [plan for plan in plans if plan.startswith("SCAN") and not is_small.search(plan)] == []
