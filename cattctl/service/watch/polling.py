"""Setting up a watcher, and having it look again and again."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

from cattctl import CattctlError, Panel, StoreError, Stores, UsageError
from cattctl.service.delivery.destination import Destination
from cattctl.service.loop import Loop
from cattctl.service.scorer import Scorer, load_engines
from cattctl.service.state import WATCHER_DATABASE
from cattctl.service.store import Store
from cattctl.service.watch.folder import Folder
from cattctl.service.watch.remote import Remote
from cattctl.service.watch.rules import bundles_of, by_pattern, folder_names
from cattctl.service.watch.watcher import LOOKS_WHILE_SETTLING, Report, Settings, Watcher

log = logging.getLogger(__name__)

REST_PER_SECOND_OF_LOOKING = 3


def watch(
    watched: Path | str,
    output: Path,
    settings: Settings,
    *,
    report: Report,
    state: Path,
    stores: Stores,
    destinations: Sequence[Destination] = (),
    **runtime: Any,
) -> NoReturn:
    """Score each slide in a folder, or below a URL of `stores`, once it has settled. It goes on until Ctrl-C.

    `report` is given each job that ends. `runtime` holds the settings of each `Engine`.
    """
    bundles = bundles_of(settings.rules)
    panels = [folder_names(several) for several in by_pattern(settings.rules).values() if len(several) > 1]
    output = output.resolve()
    inputs = Path() if isinstance(watched, str) else watched.resolve()
    if isinstance(watched, Path) and inputs.is_relative_to(output):
        raise UsageError("The watched folder cannot be the output folder, or lie in it.")
    place = Remote(stores, watched) if isinstance(watched, str) else Folder(inputs, ignored=output)

    with closing(Store(state / WATCHER_DATABASE)) as store, load_engines(bundles, stores=stores, **runtime) as engines:
        for name, engine in engines.items():
            if engine.kind != "slide":
                raise UsageError(f"The watcher scores slides, and {name} is not a bundle for slides.")
        for names in panels:  # which refuses a name that cannot be a folder's
            with Panel({name: engines[bundle] for bundle, name in names.items()}) as panel:
                panel.log_passes()
        watcher = Watcher(store, Scorer(engines, inputs, output, stores=stores), place, settings, report, destinations)

        look = watcher.look
        if isinstance(watched, str):
            stores.sweep()
            look = StoreLooks(watcher.look)
            _look_for_the_first_time(watcher, watched)
        else:
            log.info("Watching %r.", str(inputs))
        rest = settings.poll or settings.settle / LOOKS_WHILE_SETTLING
        with watcher.runner, Loop("Looking for slides", look, rest):
            while True:
                time.sleep(0.2)  # a signal that lands on another thread does not end a sleep


def _look_for_the_first_time(watcher: Watcher, url: str) -> None:
    """Refuse a wrong address or password at once. A store that is only down is waited for."""
    try:
        watcher.look()
    except StoreError as error:
        if error.code == "not_in_store":
            raise CattctlError(f"There is no bucket or archive at {url}. Check the address.") from None
        if error.code != "store_down":
            raise CattctlError(f"{url} cannot be listed. {error}") from None
        log.info("Watching %r, which does not answer yet.", url)
    else:
        log.info("Watching %r. Slides there now: %d.", url, watcher.slides_seen)


class StoreLooks:
    """Takes a look at a store when it is called, and logs the start and the end of an outage.

    Others use the store too. So after a long look some calls do nothing, and it is busy for a small share of the time.
    """

    def __init__(self, look: Callable[[], None]) -> None:
        self._look = look
        self._rests_until = 0.0
        self._fault: str | None = None

    def __call__(self) -> None:
        """Look, unless the store is being given a rest."""
        started = time.monotonic()
        if started < self._rests_until:
            return
        try:
            self._look()
        except StoreError as error:
            if error.message != self._fault:
                log.error("The store cannot be searched, and will be asked again. %s", error.message)
            self._fault = error.message
        else:
            if self._fault:
                log.info("The store answers again.")
            self._fault = None
        ended = time.monotonic()
        self._rests_until = ended + REST_PER_SECOND_OF_LOOKING * (ended - started)
