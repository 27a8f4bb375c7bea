"""The word that pictures and pages put beside each of an image's labels."""

from typing import Literal

from cattctl.engine import frame_quality
from cattctl.results import Result

Answer = Literal["present", "uncertain", "absent", "not judged"]

# With any of these reasons, the model's probabilities say nothing about the image.
NOT_JUDGED = frozenset({*frame_quality.CODES, "unlike_training"})
CANNOT_BE_JUDGED = "cannot be judged"


def was_judged(result: Result) -> bool:
    """Tell whether the image was scored, and was fit to be."""
    return result.succeeded and not any(reason.code in NOT_JUDGED for reason in result.reasons)


def label_answers(result: Result) -> dict[str, Answer]:
    """Return each label's answer. A label is called absent only where that can be relied on."""
    return {label: _answer(result, label) for label in result.probabilities or ()}


def _answer(result: Result, label: str) -> Answer:
    if not was_judged(result):
        return "not judged"
    if label in (result.uncertain_labels or ()):
        return "uncertain"
    return "present" if label in (result.prediction or ()) else "absent"


def word_labels(result: Result) -> str:
    """Return the answer for the whole image, such as "polyp, possibly ulcer; cancer not ruled out"."""
    if not was_judged(result):
        return CANNOT_BE_JUDGED
    predicted = result.prediction or []
    uncertain = result.uncertain_labels or []
    found = [label for label in predicted if label not in uncertain]
    found += [f"possibly {label}" for label in predicted if label in uncertain]
    clauses = [", ".join(found)] if found else []
    if not_ruled_out := [label for label in uncertain if label not in predicted]:
        clauses.append(f"{', '.join(not_ruled_out)} not ruled out")
    return "; ".join(clauses) or "no label"
