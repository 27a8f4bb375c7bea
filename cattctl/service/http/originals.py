"""Finding the very slide that a job scored, so that no other slide's cells are shown under its heatmap."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cattctl import Cancelled, CattctlError, StoreError, Stores, files_of
from cattctl.service.job import Job
from cattctl.service.slides import sha256_of, stamp_of, stays_inside, version_of

# Each ends the sentence "This report cannot zoom to the cells, because ...".
UPLOAD_DELETED = "the uploaded slide was deleted once it was scored. A server keeps uploads only with --keep-uploads."
GONE = "the slide is no longer where it was scored."
OUTSIDE = "the slide is not in a folder that this server may read."
CHANGED = "the slide's file has changed since it was scored. Submit it again for a new report."
UNREADABLE = "the slide's file cannot be read."
NO_ROOM = "the server's disk budget for downloads is taken up. Load the page again later."
NO_STORE = "the slide could not be fetched from its store. Load the page again later."
BY_STORE_ERROR = {
    "no_room": NO_ROOM,
    "too_large": "the slide is larger than the server's disk budget for downloads.",
    "not_in_store": GONE,
    "store_not_named": "the slide is not in a store that this server may read.",
}


class CannotZoom(CattctlError):
    """A job's slide cannot be shown. The message is for the pathologist, and names no path."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"This report cannot zoom to the cells, because {cause}")


class Original:
    """A slide's files, as they are at one moment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = files_of(path)
        self.marks = self._marks_now()

    def is_unchanged(self) -> bool:
        """Tell whether the files are still as they were. It is quick enough to ask for each tile."""
        try:
            return self._marks_now() == self.marks
        except OSError:
            return False

    def _marks_now(self) -> tuple[str, str]:
        return stamp_of(self._files), version_of(self._files)


class Originals:
    """Finds jobs' slides under the roots, in the stores, or among the uploads in the state folder."""

    def __init__(self, state: Path, roots: Sequence[Path], stores: Stores) -> None:
        self.stores = stores
        self._state = state
        self._roots = roots
        self._hashing = threading.Lock()  # one slide at a time, so that scoring keeps the disk

    @contextmanager
    def holding(self, job: Job, cancel: threading.Event) -> Iterator[Original]:
        """Give the job's slide for the length of a block, or raise `CannotZoom`."""
        if job.url:
            with ExitStack() as held:
                yield self._download(job, held, cancel)
        elif job.stamp is None:
            yield self._upload(job)
        else:
            yield self._under_a_root(job, cancel)

    def _download(self, job: Job, held: ExitStack, cancel: threading.Event) -> Original:
        """Fetch the slide again, but never wait for room that scoring has or wants."""
        assert job.url
        if self.stores.is_short_of_room:
            raise CannotZoom(NO_ROOM)
        try:
            original = Original(held.enter_context(self.stores.slide(job.url).fetch(cancel, wait=False)))
        except StoreError as error:
            raise CannotZoom(BY_STORE_ERROR.get(error.code, NO_STORE)) from None
        self._require_same_bytes(job, original, cancel)
        return original

    def _upload(self, job: Job) -> Original:
        """Return a kept upload, which nobody else can change."""
        path = self._state / job.path
        if not path.exists():
            raise CannotZoom(UPLOAD_DELETED)
        return Original(path)

    def _under_a_root(self, job: Job, cancel: threading.Event) -> Original:
        if not job.path.exists():
            raise CannotZoom(GONE)
        if not stays_inside(job.path, self._roots):
            raise CannotZoom(OUTSIDE)
        original = Original(job.path)
        if original.marks != (job.stamp, job.version):  # as after a mere chmod, or a restore from a backup
            self._require_same_bytes(job, original, cancel)
        return original

    def _require_same_bytes(self, job: Job, original: Original, cancel: threading.Event) -> None:
        with self._hashing:
            sha256 = sha256_of(original.path, cancel)
        if cancel.is_set():
            raise Cancelled
        if sha256 is None:
            raise CannotZoom(UNREADABLE)
        if sha256 != job.sha256:
            raise CannotZoom(CHANGED)
