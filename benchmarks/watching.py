"""What one look of `cattctl watch` costs in a store whose slides have all been scored, against a bare listing.

    python -m benchmarks.watching [--objects 2000 8000] [--series 300 1200]

It starts SeaweedFS and Orthanc. The times are the watcher's own CPU seconds, with an empty output folder.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pydicom

from cattctl import Stores
from cattctl.service.job import Job
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store
from cattctl.service.watch.remote import Remote
from cattctl.service.watch.rules import Rule
from cattctl.service.watch.watcher import Settings, Watcher
from tests.formats import write_dicom
from tests.helpers import tissue
from tests.peers.orthanc import Orthanc
from tests.peers.seaweedfs import SeaweedFS

ROUNDS = 3


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def scored(slide):
    result = {"status": "ok", "reasons": []}
    return Job(
        model="m", path=slide.path, folder=slide.path, digest=slide.digest, state="done", finished=1, result=result
    )


def measure(kind, url, count, folder):
    """Print a row of the table."""
    stores = Stores([url])
    place = Remote(stores, url)
    slides = place.sightings(print)
    if len(slides) != count:
        sys.exit(f"The listing has {len(slides)} of {count} slides.")
    with closing(Store(folder / "state/watch.sqlite")) as store:
        store.add(*map(scored, slides))
        watcher = Watcher(store, Scorer({}, Path(), folder / "out"), place, Settings([Rule("*", "m")], 0), print)
        watcher.look()  # which finds that nothing has settled
        first = cpu_seconds(watcher.look)
        later = min(cpu_seconds(watcher.look) for _ in range(ROUNDS))
        if store.unfinished():
            sys.exit("A slide that has a result was queued again.")
    listing = min(cpu_seconds(lambda: stores.slides_in(url)) for _ in range(ROUNDS))
    print(f"| {kind} | {count:,} | {listing:.2f} | {first:.2f} | {later:.2f} | {later / listing:.2f} |", flush=True)


def series_of_its_own(instance, number):
    """Return the file of an instance that has its own study and series."""
    instance.StudyInstanceUID = f"2.25.1{number}"
    instance.SeriesInstanceUID = f"2.25.2{number}"
    instance.SOPInstanceUID = f"2.25.3{number}"
    file = io.BytesIO()
    instance.save_as(file)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--objects", type=int, nargs="+", default=[2000, 8000])
    parser.add_argument("--series", type=int, nargs="+", default=[300, 1200])
    options = parser.parse_args()
    print("| Store | Slides | A listing | The first look | A later look | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        with SeaweedFS(work / "seaweedfs") as bucket:
            os.environ.update(bucket.environment, AWS_ENDPOINT_URL_S3=bucket.endpoint, AWS_SESSION_TOKEN="")
            counts = sorted(options.objects)
            for stored, count in zip([0, *counts], counts, strict=False):
                for number in range(stored, count):
                    bucket.put(f"scans/{number}.svs", b"a slide")
                measure("SeaweedFS", f"s3://{bucket.bucket}/scans", count, work / f"bucket-{count}")
        with Orthanc(work / "orthanc") as archive:
            instance = pydicom.dcmread(write_dicom(work / "series", tissue(128, 128), 0.5) / "IM0004")
            counts = sorted(options.series)
            for stored, count in zip([0, *counts], counts, strict=False):
                for number in range(stored, count):
                    archive.api.post("/instances", content=series_of_its_own(instance, number)).raise_for_status()
                measure("Orthanc", archive.url, count, work / f"archive-{count}")


if __name__ == "__main__":
    main()
