"""Printing. Results go to standard output; progress and notices go to standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Self

import click
from rich import progress as rich
from rich.console import Console
from rich.table import Column


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log on a full disk must not stop the work that it tells of
            print(self.format(record), file=sys.stderr)  # looked up each time: a progress bar redirects it


class _Timed(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = " ".join(record.message.splitlines())  # or a file's name could pass for a line of the log
        return f"{time} {record.levelname} {message}"


_NOTICES = _Notices()


def show_notices(level: int) -> None:
    """Print what the library logs, from this level up."""
    logger = logging.getLogger("cattctl")
    logger.setLevel(level)
    logger.addHandler(_NOTICES)


@contextmanager
def timed_notices() -> Iterator[None]:
    """Start each notice with its time and level, as a server's log needs. The web server's warnings join them."""
    web_server = logging.getLogger("uvicorn")
    web_server.addHandler(_NOTICES)
    _NOTICES.setFormatter(_Timed())
    try:
        yield
    finally:
        _NOTICES.setFormatter(None)
        web_server.removeHandler(_NOTICES)


class ProgressBar:
    """A progress callback. On a terminal it draws one bar for the current step, and otherwise nothing."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._step = ""
        self._task: rich.TaskID | None = None
        self._bar = rich.Progress(
            rich.TextColumn("{task.description}", markup=False, table_column=Column(max_width=40, no_wrap=True)),
            rich.BarColumn(),
            rich.TaskProgressColumn(),
            rich.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )

    def __call__(self, step: str, done: int, total: int) -> None:
        """Show how far a step has come. Until some of it is done, the bar only shows that work goes on."""
        if self._task is None or step != self._step:
            self.clear()
            self._step = step
            self._task = self._bar.add_task(step, total=None)
            self._bar.start()
        if done:
            self._bar.update(self._task, completed=done, total=total)

    def clear(self) -> None:
        """Take the bar away, as must be done before a result is printed."""
        if self._task is None:
            return
        if not self._bar.disable:
            self._bar.stop()
        self._bar.remove_task(self._task)
        self._task = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print names and their values, in two columns."""
    rows = list(fields)
    width = max((len(name) for name, _ in rows), default=0)
    for name, value in rows:
        click.echo(f"{name:{width}}  {value}")


def print_table(rows: list[list[str]]) -> None:
    """Print a Markdown table whose first row is its header. A column with nothing under its header is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    header, *body = zip(*columns, strict=True)
    rule = ["-" * width for width in widths]
    for row in (header, rule, *body):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo(f"| {' | '.join(cells)} |")
