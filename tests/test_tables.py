import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cattctl import CattctlError
from cattctl.train.cohort import find_slides
from cattctl.train.labels import Case, read_labels
from cattctl.train.tables import csv_text, read_table

CLEAN = "slide_id,label,mpp\n007,tumour,0.25\n1e3,normal,\nNA,tumour,\n"
CASES = [Case("007", "tumour", mpp=0.25), Case("1e3", "normal"), Case("NA", "tumour")]


def labels(folder, text, **options):
    (folder / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_labels(folder / "labels.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("0.25", "0,25"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("slide_id,label,mpp", "Slide ID,LABEL,Mpp"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("NA,tumour,", "NA,Tumour,#N/A"),
        "Lymph nodes, 2024\n\n" + CLEAN,
        CLEAN + CLEAN,
    ],
)
def test_every_ordinary_spelling_gives_the_same_cases(tmp_path, text):
    assert labels(tmp_path, text) == CASES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("id,class\na,b\n", "no header with the columns slide_id, label"),
        ("slide_id,label\n", "no rows"),
        ("slide_id,label,Label\na,b,c\n", "two columns named label"),
        ("slide_id,label\na,grade 1,2\n", "line 2: more cells"),
        ('slide_id,label\na,"x\nb,y\n', "line 2: .*quote"),
        (
            "slide_id,label\na,\nb,x\nb,y\nc,NA\n",
            "line 2: no label; line 4: b is also on line 3.*; line 5: the label 'NA'",
        ),
        ("slide_id,label,patient_id\na,x,\n", "line 2: no patient_id"),
        ("slide_id,label,mpp\na,x,40x\n", "line 2: the mpp '40x'"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_faulty_table_names_the_line_and_the_cause(tmp_path, text, cause):
    with pytest.raises(CattctlError, match=cause):
        labels(tmp_path, text)


@given(st.lists(st.text('ab7.,;"é ', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, ids, separator):
    with (path := tmp_path_factory.getbasetemp() / "any.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([["slide_id", "label"], *([text, "x"] for text in ids)])
    assert [row.cells["slide_id"] for row in read_table(path, ["slide_id", "label"])] == ids


def test_written_text_cannot_become_a_formula():
    (row,) = csv.reader(io.StringIO(csv_text([["=1+1", "@a", "-2+cmd", "-1", "+", "a=b", -0.5]])))
    assert row == ["'=1+1", "'@a", "'-2+cmd", "-1", "+", "a=b", "-0.5"]


def found(folder, names, ids):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    cohort = find_slides([Case(slide_id, "x") for slide_id in ids], folder)
    return [request.path.name for request in cohort.sources.values()], list(cohort.left_out)


def test_ids_match_a_name_or_its_start(tmp_path):
    names = ["a.svs", "a.1.svs", "b c.SVS", "deep/TCGA-1.0F3.svs", "7.ndpi"]
    ids = ["a", "a.1", "b c.SVS", "TCGA-1", "7", "007", "TCGA"]
    assert found(tmp_path, names, ids) == ([name.rpartition("/")[2] for name in names], ["007", "TCGA"])


@pytest.mark.parametrize(
    ("names", "ids", "cause"),
    [
        (["a.1.svs", "a.2.svs"], ["a"], "a matches a.1.svs and a.2.svs"),
        (["x/s.svs", "y/s.svs"], ["s"], "s matches x/s.svs and y/s.svs"),
        (["a.svs"], ["a", "a.svs"], "both match a.svs"),
        (["a.svs"], ["b"], "it holds a.svs"),
    ],
)
def test_an_ambiguous_match_is_never_guessed(tmp_path, names, ids, cause):
    with pytest.raises(CattctlError, match=cause):
        found(tmp_path, names, ids)


@pytest.mark.parametrize("column", ["patient_id", "case_id", "PATIENT"])
def test_other_tools_names_for_the_patient_and_sites_as_people_type_them(tmp_path, column):
    (tmp_path / "t.csv").write_text(f"{column},slide_id,label,site\np,a,x,St Mary\np,b,x\u200b,st\u00a0 mary\nq,c,y,\n")
    found = [(case.patient, case.label, case.site) for case in read_labels(tmp_path / "t.csv")]
    assert found == [("p", "x", "St Mary"), ("p", "x", "St Mary"), ("q", "y", None)]
