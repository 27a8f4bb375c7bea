"""Telling a repeated order from one whose slide has changed."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress

from cattctl import CattctlError, Stores
from cattctl.service.job import NO_SLIDE, Job

STORE_SECONDS = 2  # for which a message's acknowledgement waits for the stores


def is_repeat(draft: Job, earlier: Job) -> bool:
    """Tell whether an earlier job of the same order still answers it."""
    assert draft.order and earlier.order
    is_same_message = draft.order["message"] == earlier.order["message"]
    if is_same_message and earlier.outcome in ("ok", "review", "cancelled"):
        return True  # When an old message is replayed, its path may hold another patient's slide.
    if _has_new_slide(draft, earlier):
        return False
    if is_same_message:
        return True  # The acknowledgement was lost.
    if earlier.state == "cancelled":
        return False
    if draft.stamp == NO_SLIDE:
        return True
    may_be_mended = earlier.status == "rejected" and None in (draft.version, earlier.version)
    return not (earlier.status == "error" or may_be_mended)


def versions_in(stores: Stores, urls: Collection[str]) -> dict[str, str]:
    """Return the version of each slide whose store gives it promptly. An order is taken while its store is down."""
    versions: dict[str, str] = {}
    deadline = time.monotonic() + STORE_SECONDS

    def ask() -> None:
        for url in urls:
            if time.monotonic() < deadline:
                with suppress(CattctlError):  # The job will meet the same fault, and report it.
                    versions[url] = stores.slide(url).version()

    if urls:
        asking = threading.Thread(target=ask, name="cattctl-versions", daemon=True)
        asking.start()
        asking.join(STORE_SECONDS)
    return versions.copy()


def _has_new_slide(draft: Job, earlier: Job) -> bool:
    """Tell whether the slide is known to have arrived or changed since the earlier job was queued."""
    if draft.version is None:
        return False
    if earlier.url and earlier.version is None:
        return "not_in_store" in earlier.codes
    return (draft.stamp, draft.version) != (earlier.stamp, earlier.version)
