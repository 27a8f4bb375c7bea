"""The slides that are under way, and the rules for which may join them."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cattctl.service.job import PRIORITIES, Encoded, Job
from cattctl.service.remote import store_of

SLIDES_PER_DEVICE = 2  # one that is encoded, and one that is read ahead or written
SLOW_DOWNLOAD = 10  # seconds, after which a slide that has not arrived gives up its place


@dataclass(eq=False)
class Underway:
    """One slide that a thread is scoring, for one job or for a panel of them."""

    jobs: list[Job]
    cancel: threading.Event = field(default_factory=threading.Event)
    began: float = field(default_factory=time.monotonic)
    downloaded: threading.Event = field(default_factory=threading.Event)  # never set for a slide on the disk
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

    @property
    def is_slow(self) -> bool:
        """Tell whether its download is no longer waited for. A silent store can take minutes to fail or let go."""
        if self.jobs[0].url is None or self.downloaded.is_set():
            return False
        return self.cancel.is_set() or time.monotonic() - self.began >= SLOW_DOWNLOAD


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
    if any(slide.rank < PRIORITIES.index(job.priority) for slide in _waiting(underway) if _is_expected(slide)):
        return False
    placed = [slide for slide in underway if not slide.is_slow]
    return len(_waiting(placed)) < devices and len(placed) < SLIDES_PER_DEVICE * devices


def busy_stores(underway: Sequence[Underway], devices: int, *, is_short_of_room: bool) -> set[str]:
    """Return the start of the URLs of each store that has enough slow downloads. Its jobs let the others pass.

    There is one more than the devices need, so that a single slide which always stalls does not block its store.
    """
    slow = [slide.jobs[0].url for slide in underway if slide.is_slow and not slide.cancel.is_set()]
    counts = Counter(store_of(url) for url in slow if url)
    # While one waits for room, later ones would keep taking that room from it.
    return {store for store, count in counts.items() if is_short_of_room or count > devices}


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
    earlier = [each for each in underway[: underway.index(slide)] if not each.is_slow]
    return devices > 1 or slide.cancel.is_set() or all(each.rank > slide.rank for each in earlier)


def read_ahead(underway: Sequence[Underway], devices: int) -> list[Underway]:
    """Return the slides that no device is working on, or is about to."""
    waiting = _waiting(underway)
    idle = devices - (len(underway) - len(waiting))
    return waiting[max(0, idle) :]


def _is_expected(slide: Underway) -> bool:
    """Tell whether a device should be kept for the slide, if it is urgent. Its store may have let it down before."""
    return not (slide.is_slow and (slide.jobs[0].waits or slide.cancel.is_set()))


def _waiting(underway: Sequence[Underway]) -> list[Underway]:
    return [slide for slide in underway if slide.progress is None]
