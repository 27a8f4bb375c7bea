"""What pictures and pages call each of an image's labels."""

from dataclasses import replace

import pytest

from cattctl.engine.outputs.index import write_index
from cattctl.engine.outputs.label_answers import NOT_JUDGED, label_answers, word_labels
from cattctl.engine.video.timeline import Timeline
from cattctl.results import Model, Reason, Result, Runtime, Seconds

NEGATIVE = Result(
    slide="frame",
    status="ok",
    reasons=[],
    prediction=[],
    probabilities={"polyp": 0.1, "ulcer": 0.1, "blood": 0.1},
    model=Model("model", ""),
    runtime=Runtime(backend="cpu", precision="fp32"),
    seconds=Seconds(0),
)


def test_only_a_label_that_can_be_relied_on_is_present_or_absent():
    mixed = replace(NEGATIVE, prediction=["polyp", "ulcer"], uncertain_labels=["polyp"])
    assert label_answers(mixed) == {"polyp": "uncertain", "ulcer": "present", "blood": "absent"}
    assert word_labels(mixed) == "ulcer, possibly polyp"
    assert word_labels(replace(NEGATIVE, uncertain_labels=["blood"])) == "blood not ruled out"
    assert word_labels(NEGATIVE) == "no label"


@pytest.mark.parametrize("code", sorted(NOT_JUDGED))
def test_a_bad_frame_is_never_a_clean_negative(code):
    spoiled = replace(NEGATIVE, status="review", reasons=[Reason(code, "")])
    assert set(label_answers(spoiled).values()) == {"not judged"}
    assert word_labels(spoiled) == "cannot be judged"


@pytest.mark.parametrize(
    ("code", "judged_frames", "prediction", "expected"),
    [
        ("unjudged", 0, [], "cannot be judged"),
        ("cut_short", 5, [], "no label in the part that was judged"),
        ("unlike_training", 5, ["polyp"], "polyp"),
    ],
)
def test_the_index_never_calls_a_video_clear_beyond_what_was_judged(
    tmp_path, code, judged_frames, prediction, expected
):
    video = replace(Timeline(["polyp"]).summary(1), judged_frames=judged_frames)
    reasons = [Reason(code, "")]
    result = replace(NEGATIVE, status="review", reasons=reasons, prediction=prediction, video=video, episodes=[])
    page = write_index(tmp_path, [result]).read_text()
    assert expected in [line.strip() for line in page.splitlines()]
