"""How the time of a page of the list of jobs grows from 1,000 stored jobs to 100,000.

    python -m benchmarks.job_list [--jobs 100000] [--rounds 30]

It times the route's own work, up to the JSON's text, in CPU time. HTTP would add the same to both sides.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from cattctl.service.http.service import Service, Settings
from cattctl.service.job import PRIORITIES, Job
from cattctl.service.listing import OUTCOMES, Filter
from cattctl.service.store import Store

FEW = 1000
MIXED = 900  # of the jobs are of every kind, and the rest are routine and done
START = 1.8e9
MONTH = 30 * 24 * 3600
RESULT = Path(__file__).parents[1] / "tests/stored/bundle-4/slide.json"

# The rare kinds are as many among 100,000 jobs as among 1,000, so a scan would have to go far to fill their pages.
FILTERS = {
    "None": Filter(),
    "`state=done`": Filter(state="done"),
    "`state=queued`": Filter(state="queued"),
    "`status=ok`": Filter(status="ok"),
    "`status=error`": Filter(status="error"),
    "`priority=stat`": Filter(priority="stat"),
    "`model`, a common one": Filter(model="common"),
    "`model`, a rare one": Filter(model="rare"),
    "`model` and `status`": Filter(model="common", status="rejected"),
    "`external_id`": Filter(external_id="LIS-7"),
    "`accession`": Filter(accession="S-7"),
    "`identifier`": Filter(identifier="S-7"),
    "`since` and `before`": Filter(since=START + MONTH / 3, before=START + MONTH / 2),
    "`before` and `status`": Filter(before=START + 0.9 * MONTH, status="error"),
    "A filter that nothing passes": Filter(state="queued", status="ok"),
}


def made_up_jobs(count, mixed=MIXED, result=None):
    """Return a month's jobs, oldest first. The first `mixed` that are drawn are the same whatever the count."""
    chance = random.Random(0)
    jobs = []
    for number in range(count):
        job_id = f"{chance.getrandbits(128):032x}"
        created = START + chance.random() * MONTH
        state, status = "done", chance.choice(["ok", "ok", "ok", "review"])
        priority, model = "routine", "common"
        if number < mixed:
            state, status = OUTCOMES[number % len(OUTCOMES)]
            priority, model = chance.choice(PRIORITIES), "rare" if number % 3 == 1 else "common"
        job = Job(
            id=job_id,
            model=model,
            path=Path(f"/slides/{number}.svs"),
            folder=Path(f"results/{job_id}/{number}"),
            digest=job_id,
            key=job_id,
            external_id=f"LIS-{number}",
            accession=f"S-{number // 4}",
            priority=priority,
            state=state,
            created=created,
        )
        if state in ("done", "cancelled"):
            job = replace(job, finished=created + 60, result=status and {**(result or {}), "status": status})
        jobs.append(job)
    return sorted(jobs, key=lambda job: job.created)


def cursor_after(service, order, count):
    """Return the cursor of the page that follows the first `count` jobs."""
    cursor = None
    for done in range(0, count, 1000):
        cursor = service.list_jobs(Filter(), order, cursor, min(count - done, 1000)).next
    return cursor


def timed_page(service, wanted, order, cursor):
    """Return the CPU seconds that a page takes, and its number of jobs."""
    started = time.process_time()
    page = service.list_jobs(wanted, order, cursor)
    json.dumps([service.summarise(job) for job in page.jobs])
    return time.process_time() - started, len(page.jobs)


def compare(services, name, wanted, order, cursors, rounds):
    """Print a row of the table, and return its ratio."""
    seconds = [[], []]
    for _ in range(rounds):
        sizes = set()
        for times, service, cursor in zip(seconds, services, cursors, strict=True):
            taken, size = timed_page(service, wanted, order, cursor)
            times.append(taken)
            sizes.add(size)
        (size,) = sizes  # or the two would not be the same work
    few, many = map(statistics.median, seconds)
    print(f"| {name} | {order} | {size} | {few * 1e3:.2f} | {many * 1e3:.2f} | {many / few:.2f} |", flush=True)
    return many / few


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    result = json.loads(RESULT.read_text())
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Store(Path(folder, "few/jobs.sqlite"))) as few,
        closing(Store(Path(folder, "many/jobs.sqlite"))) as many,
    ):
        few.add(*made_up_jobs(FEW, result=result))
        many.add(*made_up_jobs(options.jobs, result=result))
        services = [Service(store, {}, Settings(Path(folder), [], 100, 30)) for store in (few, many)]
        by_size = dict(zip((FEW, options.jobs), services, strict=True))
        print(f"| Filter | Order | Jobs on the page | ms of {FEW:,} | ms of {options.jobs:,} | Ratio |")
        print("|---|---|---|---|---|---|")
        ratios = []
        for order in ("newest", "urgent"):
            for name, wanted in FILTERS.items():
                ratios.append(compare(services, name, wanted, order, [None, None], options.rounds))
            for share in (0.5, 0.9):
                cursors = [cursor_after(service, order, round(share * size)) for size, service in by_size.items()]
                name = f"None, {share:.0%} of the way down"
                ratios.append(compare(services, name, Filter(), order, cursors, options.rounds))
        print(f"\nThe median ratio is {statistics.median(ratios):.2f}, and the worst is {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
