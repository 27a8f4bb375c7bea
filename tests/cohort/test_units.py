"""From slides to patients."""

import pytest

from cattctl import CattctlError
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Split, groups_of
from cattctl.cohort.reading import read_cohort
from cattctl.cohort.units import choose_unit, patients_among, split_of_patients, whose


def test_a_patient_has_all_their_slides_and_a_slide_of_nobody_stands_alone():
    cases = [Case("a", "x", "p", site="York"), Case("p", "y"), Case("c", "x", "p", site="Leeds"), Case("d", "y")]
    patients = patients_among(cases)
    assert [(each.name, each.case.slide_id) for each in patients] == [("p", "a;c"), ("p (2)", "p"), ("d", "d")]
    assert whose(patients[0].case) == ["p", "Leeds + York"]


@pytest.mark.parametrize(
    ("one", "other", "told"),
    [
        ({"label": "x"}, {"label": "y"}, "a is x, b is y"),
        ({"value": 1.0}, {"value": 2.5}, "a is 1.0, b is 2.5"),
        ({"time": 3.0, "event": True}, {"time": 3.0, "event": False}, "a is an event at 3, b is censored at 3"),
    ],
)
def test_slides_that_disagree_are_not_pooled(one, other, told):
    cases = [Case(name, **{"label": ""} | target, patient="p") for name, target in (("a", one), ("b", other))]
    with pytest.raises(CattctlError, match=rf"p \({told}\).*--unit slide"):
        patients_among(cases)


@pytest.mark.parametrize("link", ["content", "group"])
def test_what_kept_slides_in_one_fold_keeps_their_patients_there(link):
    links = {"a1": "first", "b1": "first", "b2": "second", "c1": "second", "d1": "own", "d2": "own"}
    cases = [Case(name, "x", name[0], **{link: value}) for name, value in links.items()]
    a, b, c, d = groups_of([patient.case for patient in patients_among(cases)])
    assert a == b == c != d


def test_a_clinical_cell_may_be_on_any_of_a_patient_s_rows_but_not_differ():
    first = Case("a", "x", "p", clinical=(None, 61.0, None))
    (patient,) = patients_among([first, Case("b", "x", "p", clinical=("ii", 61.0, None))])
    assert patient.case.clinical == ("ii", 61.0, None)
    with pytest.raises(CattctlError, match=r"differ in a clinical column: 61\.0, 70\.0"):
        patients_among([first, Case("b", "x", "p", clinical=(None, 70.0, None))])


def test_a_split_of_slides_becomes_one_of_patients():
    patients = patients_among([Case(name, "x", name[0]) for name in ("a1", "a2", "b1", "b2", "c1")])
    split = split_of_patients(Split("s", frozenset({"a1", "a2"}), frozenset(), frozenset({"b2"})), patients)
    assert (split.training, split.test) == ({"a1;a2"}, {"b1;b2"})


def test_pooling_needs_a_table_that_knows_the_patients():
    assert choose_unit(None, "patient", [Case("a", "x", "p")]) == "patient"
    assert choose_unit(None, "patient", [Case("a", "x")]) == "slide"
    with pytest.raises(CattctlError, match="names no patients"):
        choose_unit("patient", "slide", [Case("a", "x")])


@pytest.mark.parametrize(
    ("table", "name"),
    [("slide_id,label,MRN\nTCGA-05-4A50-01,x,Ab-7\n", "Ab-7"), ("slide_id,label\nTCGA-05-4A50-01,x\n", "TCGA-05-4A50")],
)
def test_a_patient_is_written_as_the_table_spells_them(table, name, tmp_path):
    (tmp_path / "t.csv").write_text(table)
    (tmp_path / "TCGA-05-4A50-01.npy").touch()
    (case,) = read_cohort(tmp_path / "t.csv", features=tmp_path).sources
    assert whose(case) == [name, None]
