"""What may be said of the labels of an image or a video, in a result and in its pictures and pages."""

from dataclasses import replace
from typing import Literal

from cattctl.engine import frame_quality
from cattctl.results import Result

Answer = Literal["present", "uncertain", "absent", "not judged"]

# With any of these reasons, the model's probabilities say nothing about the image.
NOT_JUDGED = frozenset({*frame_quality.CODES, "unlike_training"})
# With any of these, a video may show a label in a part that was not judged.
PARTLY_JUDGED = frozenset({"unjudged", "unlike_training", "cut_short", "damaged_frames"})


def was_judged(result: Result) -> bool:
    """Tell whether the image was scored and was fit to be, or whether any of the video's frames was."""
    if result.video:
        return result.video.judged_frames > 0
    return result.succeeded and not _has_any(result, NOT_JUDGED)


def uncertain_unless_judged(result: Result) -> Result:
    """Return an image's result, with every label uncertain if the image was not fit to be judged."""
    if was_judged(result):
        return result
    # That reason names only some labels, as if the model were sure of the others.
    reasons = [reason for reason in result.reasons if reason.code != "uncertain"]
    return replace(result, reasons=reasons, uncertain_labels=list(result.probabilities or ()))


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
    """Return the answer for the whole image or video, such as "polyp, possibly ulcer; cancer not ruled out"."""
    if not was_judged(result):
        return "cannot be judged"
    predicted = result.prediction or []
    uncertain = result.uncertain_labels or []
    found = [label for label in predicted if label not in uncertain]
    found += [f"possibly {label}" for label in predicted if label in uncertain]
    clauses = [", ".join(found)] if found else []
    if not_ruled_out := [label for label in uncertain if label not in predicted]:
        clauses.append(f"{', '.join(not_ruled_out)} not ruled out")
    if clauses:
        return "; ".join(clauses)
    return "no label in the part that was judged" if _has_any(result, PARTLY_JUDGED) else "no label"


def _has_any(result: Result, codes: frozenset[str]) -> bool:
    return any(reason.code in codes for reason in result.reasons)
