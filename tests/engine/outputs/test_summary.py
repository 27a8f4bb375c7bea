"""A result in a few words."""

import math
from dataclasses import replace

import pytest

from cattctl import Interval, Model, Reason, Result, Runtime, Seconds, summarise

BLANK = Result(
    slide="a",
    status="ok",
    reasons=[],
    model=Model("m", ""),
    runtime=Runtime(backend="cpu", precision="fp32"),
    seconds=Seconds(1),
)
TUMOUR = {"prediction": "tumour", "probabilities": {"normal": 0.7, "tumour": 0.3}}
LABELS = {"status": "review", "prediction": ["polyp"], "probabilities": {"polyp": 0.9, "cancer": 0.4}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"status": "rejected"}, ("Not scored", None, [])),
        (
            {**TUMOUR, "thresholds": {"normal": 0.8, "tumour": 0.2}, "tiles": 2000, "tiles_scored": 500},
            ("Scored", "tumour", ["probability 30%", "threshold 20%", "from 500 of 2,000 tiles"]),
        ),
        ({**LABELS, "uncertain_labels": ["cancer"]}, ("Needs review", "polyp; cancer not ruled out", [])),
        ({**LABELS, "reasons": [Reason("unlike_training", "")]}, ("Needs review", "cannot be judged", [])),
        (
            {"target": "Ki-67", "value": 20.0, "interval": Interval(10, 30, 0.9)},
            ("Scored", "Ki-67 20.0", ["90% interval 10.0 to 30.0"]),
        ),
        (
            {"prediction": "high", "risk": math.log(2.5), "risk_group": "high"},
            ("Scored", "high risk", ["hazard 2.5 times the median training patient's"]),
        ),
    ],
)
def test_each_kind_of_answer_keeps_what_qualifies_it(fields, words):
    assert summarise(replace(BLANK, **fields)) == words


def test_a_slide_unlike_the_training_slides_shows_no_probability():
    scored = replace(BLANK, status="review", prediction="tumour", probabilities={"normal": 0.01, "tumour": 0.99})
    assert summarise(replace(scored, novelty=0.9)).details == ["probability 99%"]
    assert summarise(replace(scored, novelty=1.1)).details == ["unlike the training data, so its figures do not hold"]
