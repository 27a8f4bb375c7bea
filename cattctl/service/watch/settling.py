"""Which slides a scanner has finished writing. It uses its own clock, since a share's or a store's may be wrong."""

import time
from pathlib import Path
from typing import NamedTuple

from cattctl.service.watch.place import Notify, Place, Sighting


class Unchanged(NamedTuple):
    """A slide, and when it was first seen as it is."""

    slide: Sighting
    since: float


class Settling:
    """Remembers since when each slide in a place has been as it is now."""

    def __init__(self, place: Place, seconds: float) -> None:
        self._place = place
        self._seconds = seconds
        self._unchanged: dict[Path, Unchanged] = {}

    def __len__(self) -> int:
        """Count the slides that the last look found."""
        return len(self._unchanged)

    def start_anew(self, slide: Sighting) -> None:
        """Have a slide wait once more."""
        del self._unchanged[slide.path]

    def settled(self, notify: Notify) -> list[Sighting]:
        """Return the slides that every look for `seconds` has found the same, oldest first."""
        # If this look fails, every wait starts anew: a scanner could not write to the place meanwhile either.
        before = self._unchanged
        self._unchanged = {}

        started = time.monotonic()
        slides = list(self._place.sightings(notify))
        ended = time.monotonic()

        settled = []
        for slide in slides:
            earlier = before.get(slide.path)
            # A look takes time, so a wait counts from the end of one to the start of another.
            since = earlier.since if earlier and earlier.slide == slide else ended
            self._unchanged[slide.path] = Unchanged(slide, since)
            if started - since >= self._seconds:
                settled.append(slide)
        return sorted(settled, key=lambda slide: slide.touched)
