"""How the time of a page of the worklist grows from 1,000 stored jobs to 100,000.

    python -m benchmarks.worklist [--jobs 100000] [--rounds 30]

It times a signed-in browser's whole request, without a socket, in CPU time.
"""

import argparse
import json
import secrets
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from starlette.testclient import TestClient

from benchmarks.job_list import FEW, RESULT, made_up_jobs
from cattctl.service.http.access import Access
from cattctl.service.http.routes import create_app
from cattctl.service.http.service import Service, Settings
from cattctl.service.http.tokens import Tokens
from cattctl.service.store import Store

QUERIES = {"The first page": "", "A status": "status=review", "An accession number": "q=s-7"}


def signed_in(count, cleanup):
    """Return a client that has signed in to a service with this many jobs."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    store = cleanup.enter_context(closing(Store(folder / "jobs.sqlite")))
    store.add(*made_up_jobs(count, result=json.loads(RESULT.read_text())))
    token, tokens = secrets.token_hex(), Tokens()
    tokens.load(token, "the benchmark")
    app = create_app(Service(store, {}, Settings(folder, [], 100, 30)), Access(folder, tokens), max_upload=0)
    client = cleanup.enter_context(TestClient(app))
    client.post("/sign-in", data={"token": token}).raise_for_status()
    return client


def timed_page(client, query):
    """Return the CPU seconds that a page takes, and its number of jobs."""
    started = time.process_time()
    page = client.get(f"/worklist?{query}").raise_for_status().text
    return time.process_time() - started, page.count('<tr id="job-')


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with ExitStack() as cleanup:
        clients = [signed_in(count, cleanup) for count in (FEW, options.jobs)]
        print(f"| Page | Jobs on it | ms of {FEW:,} | ms of {options.jobs:,} | Ratio |")
        print("|---|---|---|---|---|")
        for name, query in QUERIES.items():
            rounds = [[timed_page(client, query) for client in clients] for _ in range(options.rounds)]
            (size,) = {size for pages in rounds for _, size in pages}  # or the two would not be the same work
            few, many = (statistics.median(seconds for seconds, _ in pages) for pages in zip(*rounds, strict=True))
            print(f"| {name} | {size} | {few * 1e3:.1f} | {many * 1e3:.1f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()
