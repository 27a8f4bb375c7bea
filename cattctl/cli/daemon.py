"""What `serve` and `watch` share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cattctl.cli import options
from cattctl.cli.destinations import destination_options

shared_options = options.together(
    destination_options,
    options.runtime,
    options.early_stop,
    options.time_limit,
)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Let SIGTERM unwind the block as Ctrl-C does, and take neither for a failure."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
