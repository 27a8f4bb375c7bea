"""A video's files: its episodes and its frames as tables, and its report."""

from collections.abc import Iterator
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path

from cattctl.csv_files import csv_text
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.outputs.contents import EPISODES, REPORT, TIMELINE, File, text
from cattctl.engine.outputs.html.video import video_report
from cattctl.engine.slides import first_bytes
from cattctl.engine.video.exhibits import Exhibits
from cattctl.results import Episode, Result

ROWS_AT_ONCE = 1000
# How each table's header starts.
HEADERS = {EPISODES: [field.name for field in fields(Episode)], TIMELINE: ["start", "end", "fault"]}


def video_files(manifest: Manifest, exhibits: Exhibits, result: Result) -> Iterator[File]:
    """Yield the files. Each is made only when it is asked for, so a failure to draw it is a failure to save."""
    yield EPISODES, text(_episodes_table(result.episodes or []))
    yield TIMELINE, partial(_write_timeline, exhibits)
    yield REPORT, text(video_report(result, manifest, exhibits))


def is_foreign_table(path: Path) -> bool:
    """Tell whether someone else's file lies where one of a video's tables would go."""
    if not path.exists():
        return False
    start = ",".join(HEADERS[path.name]).encode()
    return not first_bytes(path).startswith(start)


def _episodes_table(episodes: list[Episode]) -> str:
    rows = [[int(cell) if isinstance(cell, bool) else cell for cell in astuple(episode)] for episode in episodes]
    return csv_text([HEADERS[EPISODES], *rows])


def _write_timeline(exhibits: Exhibits, path: Path) -> None:
    """Write a row for each frame, a few at a time."""
    count = len(exhibits.faults)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(csv_text([[*HEADERS[TIMELINE], *(f"p_{label}" for label in exhibits.labels)]]))
        for first in range(0, count, ROWS_AT_ONCE):
            numbers = range(first, min(count, first + ROWS_AT_ONCE))
            file.write(csv_text(_timeline_row(exhibits, number) for number in numbers))


def _timeline_row(exhibits: Exhibits, number: int) -> list[object]:
    start, end = exhibits.spans[number].tolist()
    fault = exhibits.fault_codes[exhibits.faults[number]]
    probabilities = [None if fault else round(value, 6) for value in exhibits.probabilities[number].tolist()]
    return [round(start, 3), round(end, 3), fault, *probabilities]
