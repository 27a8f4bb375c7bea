import json

import pytest

from cattctl import CattctlError, runs
from cattctl.train.labels import Case
from cattctl.train.split_files import read_splits
from tests.helpers import cattctl, feature_cohort, predictions

CASES = [Case(name, "x", patient) for name, patient in (("007", "p"), ("12", "p"), ("a.1", "q"), ("b", "r"))]


@pytest.mark.parametrize(
    ("name", "text", "validation"),
    [
        ("splits_0.csv", ",train,val,test\n0,7.0,a.1,b\n1,12.0,,\n", {"a.1"}),
        ("splits_0.csv", "Split 0\n;Train;Val;Test\n\n0;007;a.1;b\n1;12\n", {"a.1"}),
        (
            "splits_0_bool.csv",
            ",train,val,test\n007,True,False,False\n12,TRUE,FALSE,FALSE\na.1,False,True,False\nb,False,False,True\n",
            {"a.1"},
        ),
        ("splits.csv", "slide_id,train,valid,test\n007,True,,\n12,True,,\na.1,,True,\nb,,,True\n", {"a.1"}),
        ("splits.csv", "slide_id,split\n007,train\n12,Training\na.1,val\nb,test\n", {"a.1"}),
        ("splits.json", json.dumps({"splits": [{"train_patients": ["P"], "test_patients": ["r"]}]}), set()),
    ],
)
def test_every_form_gives_the_same_split(tmp_path, name, text, validation):
    (tmp_path / name).write_text(text)
    (split,) = read_splits([tmp_path / name], CASES)
    assert (split.training, split.validation, split.test) == ({"007", "12"}, validation, {"b"})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("splits_0.csv", ",train,val,test\n0,b,,b\n", "two parts of one split: b"),
        ("splits_0_descriptor.csv", ",train,val,test\nLUAD,7,12,1\n", "only counts"),
        ("splits.csv", "slide_id,fold\nb,\n", "no fold for b"),
        ("splits.csv", "a,b\n", "no header with the columns train, test"),
        ("splits.csv", "slide_id,fold\nb,test\n12,0\n", "other folds: 0"),
        ("splits.json", '{"splits": []}', "no splits"),
        ("splits.json", "[1]", "not a list of splits"),
    ],
)
def test_a_faulty_split_file_says_why(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(CattctlError, match=cause):
        read_splits([tmp_path / name], CASES)


def test_clam_s_test_sets_may_overlap_and_what_is_only_tested_stays_unseen(tmp_path):
    train = *feature_cohort(tmp_path, ["a", "b"] * 10, [0, *range(18), 0]), "--arch", "mean", "--members", 1
    for number, test in ((0, [16, 17, 18, 19]), (10, [0, 1, 18, 19])):
        rows = [f",,s{n}," if n < 2 else f",s{n},," for n in range(20) if n not in test] + [f",,,s{n}" for n in test]
        (tmp_path / f"splits_{number}.csv").write_text("\n".join([",train,val,test", *rows]))
    done = cattctl(*train, "--splits", tmp_path)
    assert "which flatters them: 1." in done.stderr  # s19: the first split validates on its patient
    assert [row["slide_id"] + "/" + row["fold"] for row in predictions(tmp_path / "run")][-4:] == [
        "s18/0",
        "s18/1",
        "s19/0",
        "s19/1",
    ]
    assert runs.load_run(tmp_path / "run").training["final_slides"] == 18


def test_a_run_s_predictions_give_its_folds_to_another(tmp_path):
    train = *feature_cohort(tmp_path, ["a", "b"] * 10), "--arch", "mean", "--members", 1
    cattctl(*train, "--folds", 3)
    first = predictions(tmp_path / "run")
    cattctl(*train, "--splits", tmp_path / "run/predictions.csv")
    assert predictions(tmp_path / "run") == first
