import pytest

from cattctl import CattctlError
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import groups_of
from cattctl.cohort.multilabel_table import read_multilabel_table
from cattctl.cohort.rows import Layout
from cattctl.cohort.targets import class_numbers
from tests.cohort.parts import labels, read_labels, write_table


def test_a_whole_number_is_one_class_with_or_without_its_point(tmp_path):
    cases = labels(tmp_path, "slide_id,label\na,1\nb,1.0\nc,1\nd,0.0\ne,10\n")
    assert [case.label for case in cases] == ["1", "1", "1", "0.0", "10"]
    assert class_numbers(cases, ["0", "1.0", "10"]) == [1, 1, 1, 0, 2]


def test_named_columns_win_over_the_usual_ones(tmp_path):
    text = "slide_id,Scan,label,Grade,case_id,MRN,Centre\n1,a,x,high,c,p,Leeds\n"
    layout = Layout("scan", "GRADE", "mrn", "centre")
    assert labels(tmp_path, text, layout=layout) == [Case("a", "high", "p", site="Leeds")]
    with pytest.raises(CattctlError, match=r"columns slide_id, label, person\. The nearest row has 'slide_id', 'Scan'"):
        labels(tmp_path, text, layout=Layout(patient_column="person"))


def test_stamp_s_two_tables_are_joined_by_patient(tmp_path, caplog):
    (tmp_path / "slides.csv").write_text("PATIENT,FILENAME\n007,a.h5\n007,b.h5\n7,c.h5\nq,d.h5\n")
    layout = Layout(label_column="isMSIH", slide_table=tmp_path / "slides.csv")
    assert labels(tmp_path, "PATIENT,isMSIH,site\n007,yes,Leeds\n7,no,\nr,no,\n", layout=layout) == [
        Case("a.h5", "yes", "007", site="Leeds"),
        Case("b.h5", "yes", "007", site="Leeds"),
        Case("c.h5", "no", "7"),
    ]
    assert "slides.csv: r." in caplog.text and "labels.csv: q." in caplog.text
    with pytest.raises(CattctlError, match="No patient of"):
        labels(tmp_path, "PATIENT,isMSIH\nz,no\n", layout=layout)
    with pytest.raises(CattctlError, match="line 3: 7 is also on line 2"):
        labels(tmp_path, "PATIENT,isMSIH\n7,no\n7,yes\n", layout=layout)


@pytest.mark.parametrize("column", ["patient_id", "case_id", "PATIENT"])
def test_other_tools_names_for_the_patient_and_sites_as_people_type_them(tmp_path, column):
    (tmp_path / "t.csv").write_text(f"{column},slide_id,label,site\np,a,x,St Mary\np,b,x\u200b,st\u00a0 mary\nq,c,y,\n")
    found = [(case.patient, case.label, case.site) for case in read_labels(tmp_path / "t.csv")]
    assert found == [("p", "x", "St Mary"), ("p", "x", "St Mary"), ("q", "y", None)]


def test_a_stray_stop_makes_no_other_site_or_group(tmp_path):
    table = write_table(tmp_path, slide_id="abc", label="xyx", site=["Leeds", "Leeds.", "St. Mary"])
    cases = list(read_labels(table, group_by="site"))
    assert [case.site for case in cases] == ["Leeds", "Leeds", "St. Mary"]
    assert cases[0].group == cases[1].group != cases[2].group


@pytest.mark.parametrize(("names", "classes"), [(["+", "++", "-"], ()), (["a", "unknown"], ("a", "unknown"))])
def test_what_looks_like_a_mark_for_a_missing_value_can_be_a_class(tmp_path, names, classes):
    table = write_table(tmp_path, slide_id=range(len(names)), label=names)
    assert [case.label for case in read_labels(table, classes=classes)] == names


@pytest.mark.parametrize("heading", ["MRN", "Medical Record #", "Subject ID", "bcr_patient_barcode", "Patient No."])
def test_patients_are_found_under_the_usual_headings(tmp_path, caplog, heading):
    columns = {"accession": "wxyz", heading: ["07", "07", "7", "unknown"]}
    cases = read_labels(write_table(tmp_path, slide_id="abcd", label="xyxy", **columns))
    assert [case.patient for case in cases] == ["07", "07", "7", None]
    assert f"Taking the column {heading} for the patient" in caplog.text
    images = read_multilabel_table(write_table(tmp_path, file="abcd", polyp="0101", **columns))
    assert [case.patient for case in images.cases] == ["07", "07", "7", None]


@pytest.mark.parametrize("columns", [{}, {"case_id": "abcd"}, {"case": "0101"}])
def test_a_barcode_names_the_patient(tmp_path, columns):
    ids = ["TCGA-05-4250-01Z-00-DX1", "luad/tcga-05-4250-11A.0F3.svs", "TCGA-05-4382-01Z", "TCGA-06-4250"]
    groups = groups_of(read_labels(write_table(tmp_path, slide_id=ids, label="xyxy", **columns)))
    assert groups[0] == groups[1]
    assert len(set(groups)) == 3
