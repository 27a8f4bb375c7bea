"""The tables and plots of a report. Each plot is an SVG picture that also stands alone, as a file for a paper."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from cattctl.aliases import Floats
from cattctl.engine.bundle.rules import number_text, places_for
from cattctl.evaluation.pages import render

FIGURES = "figures"  # the folder of the SVG files, beside the report

SIDE = 300  # of a plot's frame, in the picture's units
MOST_TICKS = 7
LETTER = 7  # about the width of a digit
# Okabe and Ito's colours, which the colour-blind can tell apart. Further lines repeat them with dashes.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("none", "6 3", "2 2")


@dataclass(frozen=True)
class Table:
    """Rows of text under a header."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


@dataclass(frozen=True)
class Axis:
    """An axis that runs from its first tick to its last."""

    label: str
    ticks: Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1)

    @classmethod
    def spanning(cls, label: str, values: ArrayLike) -> Self:
        """Return an axis with round ticks that holds all the values."""
        low = float(np.min(values))
        high = float(np.max(values))
        if low == high:
            high += abs(high) or 1
        least_step = (high - low) / (MOST_TICKS - 1)
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
        return cls(label, [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)])

    @property
    def texts(self) -> list[str]:
        """The number at each tick."""
        return [number_text(tick, 12) for tick in self.ticks]

    @property
    def text_width(self) -> int:
        """The width of the longest of them."""
        return LETTER * max(map(len, self.texts))

    @property
    def ticks_a_text(self) -> int:
        """How many ticks lie from one number to the next, if the numbers stand side by side and must not touch."""
        between_ticks = SIDE / (len(self.ticks) - 1)
        return math.ceil((self.text_width + LETTER) / between_ticks)

    def place(self, values: ArrayLike) -> Floats:
        """Return how far along the frame each value lies."""
        return np.asarray(np.interp(np.asarray(values, float), (self.ticks[0], self.ticks[-1]), (0, SIDE)))


@dataclass(frozen=True)
class Line:
    """Points in one colour. `steps` holds each y until the next x, and `joined` draws dots with a line through them."""

    label: str  # for the key, which leaves out a line that has none
    xs: ArrayLike
    ys: ArrayLike
    style: Literal["line", "steps", "dots", "joined"] = "line"
    marks: tuple[ArrayLike, ArrayLike] | None = None  # the xs and ys of small strokes, as for censored patients
    band: tuple[ArrayLike, ArrayLike] | None = None  # the lowest and the highest y at each x


@dataclass(frozen=True)
class Counts:
    """Numbers under a plot, such as the patients at risk: a row for each line, with one for each tick of x."""

    title: str
    rows: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Plot:
    """A square plot, with its key below it."""

    name: str  # of its file, without .svg
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    diagonal: bool = False
    counts: Counts | None = None
    note: str = ""  # which the report shows, and the file does not

    def svg(self) -> str:
        """Return the picture."""
        return render("plot.svg", plot=self, side=SIDE, colours=COLOURS, dashes=DASHES)

    def points(self, xs: ArrayLike, ys: ArrayLike, *, steps: bool = False) -> list[tuple[float, float]]:
        """Return where the values lie in the frame, whose y runs downwards. Those that would not show are left out."""
        across = self.x.place(xs).round(1)
        down = (SIDE - self.y.place(ys)).round(1)
        if steps:
            across = across.repeat(2)[1:]
            down = down.repeat(2)[:-1]
        return list(dict.fromkeys(zip(across.tolist(), down.tolist(), strict=True)))


Exhibit = Table | Plot


def figure_files(exhibits: Iterable[Exhibit]) -> dict[str, str]:
    """Return the text of each plot's file, by its path below the report's folder."""
    return {f"{FIGURES}/{plot.name}.svg": plot.svg() + "\n" for plot in exhibits if isinstance(plot, Plot)}


def with_interval(value: float | None, interval: tuple[float, float] | None, sign: str = "") -> str:
    """Return a figure as tables give it, such as "0.912 (0.881 to 0.940)". `sign` is "+" for a difference."""
    if value is None:
        return "\N{EN DASH}"
    form = f"{sign}.{places_for([value, *(interval or ())])}f"
    if interval is None:
        return f"{value:{form}}"
    return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})"
