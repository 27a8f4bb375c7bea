"""What a close call costs, and how often it ends with the prediction that fp32 gives.

    python -m benchmarks.close_calls BUNDLE SLIDE... [--each 20] [--timed 4]

Real close calls are too rare to count on. So each slide is made one, several times, by moving the threshold to places
that are spread evenly within the encoder's `score_error` of its score. The bundle must have two classes.
Give even counts, since an odd one puts a threshold exactly on the score, which is the worst case.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from cattctl import Engine
from cattctl.engine import rounds
from cattctl.engine.bundle.margins import shift_of
from cattctl.engine.bundle.tasks import Classification
from cattctl.engine.close_calls import settle_close_call
from cattctl.engine.features.bag import Bag
from cattctl.odds import log_odds, sigmoid


def scoring_inputs(engine, slide):
    """Score the slide. Return the seconds that it took, and what settling a close call would be given."""
    given = []

    def note(head, bag, score, encode):
        given.extend([head, bag, score])
        return bag, score

    started = time.perf_counter()
    with patch.object(rounds, "settle_close_call", note):
        result = engine.infer(slide)
    assert result.succeeded, result.reasons
    return time.perf_counter() - started, *given


def moved_tasks(score, count):
    """Yield tasks whose thresholds are spread evenly over the range in which this score is a close call."""
    error = shift_of(score.graphs[0], score.task.decision)
    for place in (np.arange(count) + 0.5) / count:
        threshold = float(sigmoid(log_odds(score.raw[1]) + (2 * place - 1) * error))
        yield Classification(replace(score.task.decision, thresholds=(1 - threshold, threshold)))


def replay(head, bag, score, exact, count):
    """Settle each close call on features that were made once. Yield its share of tiles in float, and who was right."""

    def encode(numbers, precision):
        return Bag.encoded(exact.features[np.searchsorted(bag.numbers, numbers)], None, numbers, precision)

    for task in moved_tasks(score, count):
        with patch.object(head, "_task", task), patch.object(head, "must_encode_again", lambda *_: True):
            settled_bag, settled = settle_close_call(head, bag, score, encode)
        truth = task.predict(exact.raw_probabilities).answer
        yield {
            "share_in_float": np.mean(settled_bag.precisions == "fp32"),
            "agrees_with_fp32": settled.prediction == truth,
            "agreed_before": task.predict(score.raw).answer == truth,
        }


def seconds_as_close_call(engine, slide, head, task):
    with patch.object(head, "_task", task), patch.object(head, "must_encode_again", lambda *_: True):
        started = time.perf_counter()
        assert engine.infer(slide).runtime.rescored
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--each", type=int, default=20, help="close calls to replay for each slide")
    parser.add_argument("--timed", type=int, default=4, help="close calls to time, on the first slide")
    options = parser.parse_args()
    figures = {}
    with Engine(options.bundle) as engine, Engine(options.bundle, precision="fp32") as in_float:
        calls = []
        for slide in options.slides if options.each else []:
            _, head, bag, score = scoring_inputs(engine, slide)
            calls += replay(head, bag, score, in_float.infer(slide, arrays=True).arrays, options.each)
        if calls:
            figures = {name: float(np.mean([call[name] for call in calls])) for name in calls[0]}
            figures["close_calls"] = len(calls)
        if options.timed:
            slide = options.slides[0]
            _, head, _, score = scoring_inputs(engine, slide)
            seconds_as_close_call(engine, slide, head, score.task)  # to load the graph in float
            close = [seconds_as_close_call(engine, slide, head, task) for task in moved_tasks(score, options.timed)]
            clear, *_ = scoring_inputs(engine, slide)
            figures |= {"seconds": clear, "close_call_seconds": close, "times_as_long": np.mean(close) / clear}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
