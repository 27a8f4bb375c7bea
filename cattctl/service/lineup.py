"""The slides that are under way, and the rules for which may join them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from cattctl.service.job import PRIORITIES, Encoded, Job

SLIDES_PER_DEVICE = 2  # one that is encoded, and one that is read ahead or written


@dataclass(eq=False)
class Underway:
    """One slide that a thread is scoring, for one job or for a panel of them."""

    jobs: list[Job]
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: Encoded | None = None  # None until its encoding has begun
    ended: list[Job] = field(default_factory=list)  # those of its jobs that have ended, as they ended

    @property
    def rank(self) -> int:
        """Return 0 for the highest priority, and more for each lower one."""
        return PRIORITIES.index(self.jobs[0].priority)

    @property
    def is_suspect(self) -> bool:
        """Tell whether the process has died while this slide was under way."""
        return self.jobs[0].starts > 1


def may_start(job: Job, underway: Sequence[Underway], devices: int) -> bool:
    """Tell whether the job that is next in the queue may join the slides that are under way."""
    # Nobody can tell which of several slides killed the process. So each is then tried alone.
    if underway and job.starts > 0:
        return False
    if any(slide.is_suspect for slide in underway):
        return False
    # A watched slide that was scanned again has two jobs, and the later result must be the one that stays.
    if any(slide.jobs[0].slide_folder == job.slide_folder for slide in underway):
        return False
    waiting = _waiting(underway)
    if any(slide.rank < PRIORITIES.index(job.priority) for slide in waiting):
        return False
    return len(waiting) < devices and len(underway) < SLIDES_PER_DEVICE * devices


def to_step_back(next_job: Job | None, underway: Sequence[Underway]) -> list[Underway]:
    """Return the slides that were read ahead, and must go back to the queue because a more urgent one has come."""
    waiting = _waiting(underway)
    ranks = [slide.rank for slide in waiting if not slide.jobs[0].waits]
    # A job whose store has been down may fail again and again, and would then keep every other from being read.
    if next_job and not next_job.waits:
        ranks.append(PRIORITIES.index(next_job.priority))
    return [slide for slide in waiting if ranks and slide.rank > min(ranks)]


def may_end(slide: Underway, underway: Sequence[Underway], devices: int) -> bool:
    """Tell whether a slide's results may be stored. With one device, equals end in the order that they began.

    With several, that would keep one idle for as long as another has a large slide.
    """
    earlier = underway[: underway.index(slide)]
    return devices > 1 or slide.cancel.is_set() or all(each.rank > slide.rank for each in earlier)


def read_ahead(underway: Sequence[Underway], devices: int) -> list[Underway]:
    """Return the slides that no device is working on, or is about to."""
    waiting = _waiting(underway)
    idle = devices - (len(underway) - len(waiting))
    return waiting[max(0, idle) :]


def _waiting(underway: Sequence[Underway]) -> list[Underway]:
    return [slide for slide in underway if slide.progress is None]
