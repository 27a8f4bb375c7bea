"""A result in a few words, for a list of many."""

from typing import NamedTuple

from cattctl.engine.outputs.html import STATUS_WORDS
from cattctl.engine.outputs.label_answers import word_labels
from cattctl.engine.outputs.wording import percent, word_numbers
from cattctl.results import Result


class Summary(NamedTuple):
    """A result in the words of the reports.

    Attributes:
        status: Such as "Needs review".
        answer: Such as "tumour", "high risk" or "polyp, possibly ulcer". It is None if there is no score.
        details: What qualifies the answer, such as its probability, or that scoring stopped early.
    """

    status: str
    answer: str | None
    details: list[str]


def summarise(result: Result) -> Summary:
    """Return a result's status and answer in a few words, whatever its model predicts."""
    status = STATUS_WORDS[result.status]
    if not result.succeeded:
        return Summary(status, None, [])
    details = []
    if numbers := word_numbers(result):
        answer = numbers.answer
        details.append(numbers.detail)
    elif isinstance(result.prediction, str):
        answer = result.prediction
        if result.probabilities:
            details.append(f"probability {percent(result.probabilities[answer])}")
        if result.thresholds:
            details.append(f"threshold {percent(result.thresholds[answer])}")
    else:
        answer = word_labels(result)
    if details and (result.novelty or 0) > 1:
        details = ["unlike the training data, so its figures do not hold"]
    if result.video:
        details.append(f"{result.video.unjudged_share:.0%} not judged")
    if result.stopped_early:
        details.append(f"from {result.tiles_scored:,} of {result.tiles:,} tiles")
    return Summary(status, answer, details)
