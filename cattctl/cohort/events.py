"""The column that says whether a patient had the event. Tables code it in opposite ways, so it is never guessed."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cattctl.cohort.cells import category, is_missing
from cattctl.cohort.number_column import describe_cell
from cattctl.cohort.tables import Row, column_key
from cattctl.errors import CattctlError, listed

log = logging.getLogger(__name__)

EVENT = "event"
# Words that mean the same under any heading. cBioPortal puts a code before them, as in 1:DECEASED.
PLAIN_WORDS = {
    **dict.fromkeys(("dead", "died", "death", "deceased", "event", "uncensored"), True),
    **dict.fromkeys(("recurred", "recurrence", "relapse", "relapsed", "progressed", "progression"), True),
    **dict.fromkeys(("recurredprogressed", "deadwithtumor"), True),
    **dict.fromkeys(("alive", "living", "censored", "noevent", "losttofollowup"), False),
    **dict.fromkeys(("norecurrence", "norelapse", "noprogression", "diseasefree", "progressionfree"), False),
    "aliveordeadtumorfree": False,
}
# Answers to the heading's question. They mean this only if the heading asks for the event.
ANSWERS = {
    **dict.fromkeys(("1", "yes", "y", "true"), True),
    **dict.fromkeys(("0", "no", "n", "false"), False),
}
# Headings under which 1 often means no event. It is alive in PORPOISE's `censorship`, in METABRIC's
# `overall_survival` and in a registry's `vital status`.
OPEN_HEADINGS = re.compile(
    r"cens|cnsr|alive|living|life|vital|lost|remission|cured|^ned$"
    r"|(no|not|non|without)(event|dea[dt]|recur|relaps|progress)"
    r"|(free|surviv)(?!.*event$)"  # `survival_event` says what it counts
)
ADVICE = "Say which value means the event with event_value (--event-value)"


class EventColumn:
    """Reads the cells of the event column. `event_values` are those that the user says mean the event."""

    def __init__(self, path: Path, rows: Sequence[Row], event_values: Sequence[str]) -> None:
        filled = [row for row in rows if not row.fault([EVENT]) and not is_missing(row.cells[EVENT])]
        self._event_values = {category(value) for value in event_values}
        if self._event_values:
            _check_named_values(path, filled, self._event_values)
        else:
            _require_plain_sense(path, filled)

    def event_in(self, row: Row) -> bool | None:
        """Return whether the event happened, or None if the cell is missing. Any other is a ValueError."""
        cell = row.cells[EVENT]
        if is_missing(cell):
            return None
        if self._event_values:
            return category(cell) in self._event_values
        event = ANSWERS.get(category(cell), _plain_sense(cell))
        if event is None:
            raise ValueError(
                f"{describe_cell(row, EVENT)} is neither an event nor a censored time "
                "(write 1 or 0, or give the values that mean the event with --event-value)"
            )
        return event


def _plain_sense(cell: str) -> bool | None:
    return PLAIN_WORDS.get(column_key(re.sub(r"^[01] ?:", "", category(cell))))


def _require_plain_sense(path: Path, rows: Sequence[Row]) -> None:
    """Refuse a column that could be read in two ways."""
    answered = [row for row in rows if category(row.cells[EVENT]) in ANSWERS]
    if answered and OPEN_HEADINGS.search(column_key(answered[0].headings[EVENT])):
        raise CattctlError(
            f"{path}, {answered[0].place}: {describe_cell(answered[0], EVENT)} is ambiguous. Under such a heading, "
            f"1 is the event in some tables and a censored time in others. {ADVICE}."
        )
    twos = [row for row in rows if category(row.cells[EVENT]) == "2"]
    if twos:
        raise CattctlError(
            f"{path}, {twos[0].place}: {describe_cell(twos[0], EVENT)} is ambiguous. "
            f"The column holds {_tally(rows)}. {ADVICE}."
        )


def _check_named_values(path: Path, rows: Sequence[Row], event_values: set[str]) -> None:
    """Refuse a named value that no cell holds, and a text among codes, which would pass for a censored time."""
    if not rows:
        return
    heading = rows[0].headings[EVENT]
    values = {category(row.cells[EVENT]) for row in rows}
    if absent := sorted(event_values - values):
        raise CattctlError(
            f"{path}: no row has the event_value (--event-value) {listed(absent)} in the column {heading}, "
            f"which holds {_tally(rows)}."
        )
    censored = [row for row in rows if category(row.cells[EVENT]) not in event_values]
    if all(value.isdecimal() for value in event_values):
        for row in censored:
            if not category(row.cells[EVENT]).isdecimal():
                raise CattctlError(
                    f"{path}, {row.place}: {describe_cell(row, EVENT)} is not one of the column's codes."
                )
    if len(values - event_values) > 1:
        log.warning("In the column %s, all of these count as censored: %s.", heading, _tally(censored))


def _tally(rows: Sequence[Row]) -> str:
    counts = Counter(category(row.cells[EVENT]) for row in rows)
    return listed([f"{value!r:.40} ({count})" for value, count in counts.most_common()])
