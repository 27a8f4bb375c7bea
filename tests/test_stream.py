import threading
from contextlib import closing

import numpy as np
import pytest

from cattctl import Cancelled
from cattctl.engine.stream import Job, Stream


class Counting:
    """Stands in for a slide. A tile's one pixel is its number, and batches come in reverse."""

    layout = None

    def __init__(self, tiles, bad=None):
        self.tiles, self.bad, self.reads, self.closed, self.was_read = tiles, bad, 0, False, threading.Event()

    def __len__(self):
        return self.tiles

    def batches(self, size):
        return np.split(np.arange(self.tiles)[::-1], range(size, self.tiles, size))

    def read(self, numbers):
        assert not self.closed
        self.reads += 1
        self.was_read.set()
        if self.bad in numbers:
            raise ValueError("bad tile")
        return numbers[:, None]

    def close(self):
        self.closed = True


def jobs(*slides):
    return [Job(str(number), lambda _, slide=slide: slide) for number, slide in enumerate(slides)]


def identity(batch):
    return {"features": batch}


@pytest.fixture
def stream():
    with closing(Stream(readers=2, lanes=2, batch_size=3, width=1)) as opened:
        yield opened


def test_jobs_and_tiles_keep_their_order(stream):
    slides = [Counting(tiles) for tiles in (50, 1, 7)]
    found = [job.outcome().features[:, 0].tolist() for job in stream.run(jobs(*slides), identity)]
    assert found == [list(range(slide.tiles)) for slide in slides]
    assert all(slide.closed for slide in slides)


def test_reading_runs_only_a_window_ahead(stream):
    slide, leads = Counting(3000), []
    list(stream.run(jobs(slide), identity, lambda _, done, total: leads.append(slide.reads - done // 3)))
    assert len(leads) == 1000
    assert max(leads) < stream.window


def test_the_next_slide_is_read_while_this_one_is_encoded(stream):
    first, second, opened = Counting(3), Counting(2), threading.Event()

    def encode(batch):
        assert len(batch) == 2 or opened.wait(30)
        return identity(batch)

    def open_second(_):
        opened.set()
        return second

    assert [job.error for job in stream.run([*jobs(first), Job("2", open_second)], encode)] == [None, None]


def test_a_failure_costs_one_job_and_stops_its_reading(stream):
    broken = Counting(3000, bad=2990)
    done = list(stream.run([*jobs(broken), Job("shut", lambda _: 1 / 0), *jobs(Counting(5))], identity))
    assert [type(job.error) for job in done] == [ValueError, ZeroDivisionError, type(None)]
    assert broken.closed and broken.reads < 20


def test_cancelling_stops_soon_and_closes_the_slide(stream):
    slide, cancel = Counting(3000), threading.Event()
    with pytest.raises(Cancelled):
        list(stream.run(jobs(slide), identity, lambda *_: cancel.set(), cancel))
    assert slide.closed and slide.reads <= stream.window


def test_leaving_early_closes_what_was_opened_ahead(stream):
    slides = [Counting(30), Counting(3000)]
    with closing(stream.run(jobs(*slides), identity)) as finished:
        next(finished)
    assert all(slide.closed for slide in slides)
