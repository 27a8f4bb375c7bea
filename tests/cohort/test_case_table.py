"""The table that says which slides make up each case."""

from pathlib import Path

import pytest

from cattctl import CattctlError, read_cases


@pytest.fixture
def read(tmp_path):
    """Return a function that reads a table's text, and gives each case's files and missing ids."""
    for name in ("a.svs", "b.svs", "2024/c.svs", "TCGA-05-4250-01Z.svs", "TCGA-05-4250-02Z.svs"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def read(text, *inputs, **columns):
        (tmp_path / "cases.csv").write_text(text)
        cases = read_cases(tmp_path / "cases.csv", *(tmp_path / place for place in inputs), **columns)
        return {case.name: [*(Path(slide.path).name for slide in case.slides), *case.missing] for case in cases}

    return read


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("slide_id,case_id\na,P1\nc,P2\nb,P1\n", {}),
        ("Cases\n\nPATIENT;FILENAME\nP1;a.svs\nP2;2024/c\n p1 ;b\nP1;b\n", {}),
        ("slide_id,case_id,mpp\n,,µm\na,P1,\nc,P2,\nb,P1,\n", {}),
        ("slide_id,accession,patient_id\na,P1,7\nc,P2,8\nb,P1,7\n", {}),
        ("slide_id,case,patient_id\na,1,P1\nc,0,P2\nb,1,P1\n", {}),
        ("scan,block,patient_id\na,P1,7\nc,P2,7\nb,P1,7\n", {"id_column": "scan", "case_column": "block"}),
    ],
    ids=["plain", "untidy", "units", "columns that agree", "case or control", "named columns"],
)
def test_each_form_gives_the_same_cases(read, text, columns):
    assert read(text, **columns) == {"P1": ["a.svs", "b.svs"], "P2": ["c.svs"]}


def test_a_slide_outside_the_inputs_is_missing_and_not_dropped(read):
    assert read("slide_id,case_id\na,P1\nb,P1\nc,P2\n", "a.svs", "2024") == {"P1": ["a.svs", "b"], "P2": ["c.svs"]}


def test_barcodes_name_the_cases(read):
    assert list(read("slide_id\nTCGA-05-4250-01Z\nTCGA-05-4250-02Z\n")) == ["TCGA-05-4250"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide_id,case_id\na,P1\nb,\n", "no case for b"),
        ("slide_id,case_id\na,P1\nb,NA\n", "no case for b"),
        ("slide_id,case_id\na,P1\n,P1\n", "line 3: no slide_id"),
        ("slide_id,case_id\na,P1\na,P2\n", "a is also on line 2"),
        ("slide_id,case_id\na,P1\na.svs,P2\n", "both match a.svs"),
        ("slide_id,case_id,patient_id\na,C1,P1\nb,C2,P1\n", "group the slides differently"),
        ("slide_id,label\na,x\n", "no column case_id or patient_id"),
        ("slide_id,case_id,mpp\na,P1,fine\n", "mpp 'fine'"),
        ("slide_id,case_id\nz,P1\n", "matches a file"),
    ],
)
def test_a_table_that_could_pool_the_wrong_slides_is_refused(read, text, cause):
    with pytest.raises(CattctlError, match=cause):
        read(text)
