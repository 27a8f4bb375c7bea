"""`Stores`, which says where slides may be read from and where they are kept meanwhile, and one `RemoteSlide`."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cattctl import errors, tree
from cattctl.aliases import CheckCancelled, PathLike
from cattctl.engine.slides import files_of, unreadable
from cattctl.engine.stores.address import Address, parse
from cattctl.engine.stores.contents import Contents, Store, StoredSlide, changed
from cattctl.engine.stores.downloads import Count, Downloads
from cattctl.engine.stores.interruptible import interruptible
from cattctl.errors import StoreError, UsageError
from cattctl.files import cache_folder
from cattctl.tree import Notify

BUDGET_GB = 50


class Stores:
    """The S3 buckets and DICOMweb archives that slides may come from, and the disk that their downloads may use.

    Making it opens no connection. Threads may share it, and engines that share it share its budget.

    Args:
        allowed: The URLs of the buckets, prefixes and archives that may be asked. The default, None, allows any.
        folder: Where downloads are kept while they are used. The default is `downloads`, in cattctl's cache.
        budget_gb: The most gigabytes that the downloads may take together. A larger slide is rejected.

    Example:
        stores = Stores(["s3://slides/"], budget_gb=20)
        with Engine("model.catt", stores=stores) as engine:
            results = list(engine.infer_many(slide.url for slide in stores.slides_in("s3://slides/2026/")))
    """

    def __init__(
        self, allowed: Iterable[str] | None = None, *, folder: PathLike | None = None, budget_gb: float = BUDGET_GB
    ) -> None:
        if isinstance(allowed, str):
            raise TypeError("Give a list of URLs, not one URL.")
        if not 0 < budget_gb < math.inf:
            raise UsageError(f"The disk budget must be a number of gigabytes above 0, not {budget_gb}.")
        self._allowed = None if allowed is None else [_named_store(url) for url in allowed]
        self._folder = None if folder is None else Path(folder).absolute()
        self._budget_gb = budget_gb
        self._downloads = Downloads(self._folder or cache_folder() / "downloads", round(budget_gb * 1e9))
        self._buckets: Store | None = None

    @property
    def is_short_of_room(self) -> bool:
        """Whether a download waits for others to be given up."""
        return self._downloads.is_short_of_room

    def slide(self, url: str) -> "RemoteSlide":
        """Return the slide at a URL, without asking its store. Raises `StoreError` if the URL is bad or not allowed."""
        address = self._checked(url)
        if not address.is_s3 and not is_series(address):
            raise StoreError("bad_url", "A slide in an archive is one series. Give BASE/studies/UID/series/UID.")
        return RemoteSlide(address, self._store_of(address), self._downloads)

    def slides_in(self, url: str, *, notify: Notify = tree.warn) -> list[StoredSlide]:
        """Return the slides below an S3 prefix, or in a DICOMweb archive or one of its studies.

        `notify` is given a sentence on whatever else may be a slide. Raises `StoreError` if the store gives no list.
        """
        address = self._checked(url)
        return self._store_of(address).slides_in(address, notify)

    def sweep(self) -> None:
        """Remove the downloads that a killed process left in the folder. Each new download does this too."""
        self._downloads.sweep()

    def __reduce__(self) -> tuple[Any, ...]:
        """Send only the settings to another process, which then has a budget of its own."""
        allowed = None if self._allowed is None else list(map(str, self._allowed))
        return partial(Stores, allowed, folder=self._folder, budget_gb=self._budget_gb), ()

    def _checked(self, url: str) -> Address:
        address = parse(url)
        if self._allowed is not None and not any(map(address.lies_in, self._allowed)):
            raise StoreError("store_not_named", "That address is outside the allowed stores (--store).")
        address.require_library()
        return address

    def _store_of(self, address: Address) -> Store:
        if not address.is_s3:
            from cattctl.engine.stores.dicomweb import Archives

            return Archives()
        from cattctl.engine.stores.s3 import Buckets

        self._buckets = self._buckets or Buckets()
        return self._buckets


class RemoteSlide:
    """A slide in a store, in the version that the store has when it is first asked. `Stores.slide` gives one."""

    def __init__(self, address: Address, store: Store, downloads: Downloads) -> None:
        self.url = str(address)
        self.name = address.name
        self._address = address
        self._store = store
        self._downloads = downloads
        self._contents: Contents | None = None

    def version(self) -> str:
        """Return a digest that changes when the slide does. Raises `StoreError` if the store does not say."""
        return self._look().version

    def fetch(self, cancel: threading.Event | None = None, *, wait: bool = True) -> AbstractContextManager[Path]:
        """Download the slide whole, and give its path for the length of a `with` block. Raises `StoreError`.

        Meanwhile, an engine with the same `Stores` reads this download, and asks the store nothing.

        Args:
            cancel: An event to set in order to stop the download, which then raises `Cancelled`.
            wait: Whether to wait while other downloads fill the budget. If not, that raises the code `no_room`.
        """
        return self.holding(partial(errors.check_cancelled, cancel), wait=wait)

    @contextmanager
    def holding(self, check_cancelled: CheckCancelled, *, wait: bool = True) -> Iterator[Path]:
        """Do as `fetch` does, with a function that raises when the work is cancelled."""
        contents = self._look()
        write = partial(self._write, contents, check_cancelled)
        with self._downloads.holding(self.url, contents, write, check_cancelled, wait=wait) as folder:
            yield folder / contents.entry

    def keeping(self) -> AbstractContextManager[None]:
        """Within a `with` block, keep the download from one `fetch` to the next, unless another needs its room."""
        return self._downloads.keeping(self.url)

    def adopt_download(self) -> None:
        """Take the version that somebody holds on the disk, if there is one, in place of asking the store."""
        self._contents = self._contents or self._downloads.held(self.url)

    def _look(self) -> Contents:
        self._contents = self._contents or self._store.contents_of(self._address)
        return self._contents

    def _write(self, contents: Contents, check_cancelled: CheckCancelled, folder: Path, count: Count) -> None:
        for name, file in contents.files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            blocks = interruptible(self._store.read(self._address, file), check_cancelled)
            with path.open("xb") as written, closing(blocks):
                for block in blocks:
                    count(len(block))
                    written.write(block)
            os.utime(path, (file.modified, file.modified))  # a feature file records it, and must not vary
        if self._store.contents_of(self._address) != contents:
            raise changed()
        _require_inside(folder / contents.entry, folder)


def is_series(address: Address) -> bool:
    """Tell whether a DICOMweb address is that of one series."""
    rest, series = address.split_at("series")
    _, study = rest.split_at("studies")
    return bool(series and study)


def dicomweb_session(url: str) -> Any:
    """Return a `requests.Session` for the DICOMweb archive with this base URL, without connecting to it.

    It has the credentials and the CA that the environment gives for that archive now. It has time limits, follows no
    redirect, uses no proxy, and refuses any URL outside the archive. Raises `UsageError` for a bad URL or credentials.
    """
    errors.require_extra("archive", "Speaking DICOMweb", ["dicomweb_client"])
    from cattctl.engine.stores.dicomweb_access import session_for

    return session_for(url)


def dicomweb_client(url: str) -> Any:
    """Return a `dicomweb_client.DICOMwebClient` on `dicomweb_session(url)`. It tries each request once."""
    session = dicomweb_session(url)
    from cattctl.engine.stores.dicomweb_access import client_for

    return client_for(url, session)


def _named_store(url: str) -> Address:
    try:
        address = parse(url)
    except StoreError:
        raise UsageError(
            "A store is named as s3://bucket/prefix or as a DICOMweb archive's base URL, with no password, query or "
            "/studies."
        ) from None
    address.require_library()
    # Neither opens a connection. Bad settings are refused now, and not for each slide.
    if address.is_s3:
        from cattctl.engine.stores.s3_client import connect

        connect().close()
    else:
        dicomweb_session(url).close()
    return address


def _require_inside(slide: Path, folder: Path) -> None:
    """Refuse a slide whose index names one of this machine's own files."""
    index_names = set(files_of(slide, reachable=True))
    if not all(Path(os.path.realpath(file)).is_relative_to(folder) for file in index_names):
        raise StoreError("unreadable", unreadable("its index names a file outside its own folder").message)
