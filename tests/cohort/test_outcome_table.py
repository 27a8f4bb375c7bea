import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cattctl import CattctlError
from cattctl.cohort.number_column import NumberColumn
from cattctl.cohort.outcome_table import read_survival_table, read_value_table
from cattctl.cohort.rows import Layout
from cattctl.cohort.tables import Row
from tests.cohort.parts import write_table


def table(folder, **columns):
    count = len(next(iter(columns.values())))
    return write_table(folder, slide_id=[f"s{number}" for number in range(count)], **columns)


def values(folder, cells):
    return [case.value for case in read_value_table(table(folder, score=cells), Layout(label_column="score")).cases]


def events(folder, heading, cells, **layout):
    path = table(folder, time=range(len(cells)), **{heading: cells})
    return [case.event for case in read_survival_table(path, Layout(event_column=heading, **layout)).cases]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "-1.5", "\u22122", "1e3", ".5", "NA", ""], [0, -1.5, -2, 1000, 0.5, None, None]),
        (["0,5", "1,234", "1.234,5", "1.234"], [0.5, 1.234, 1234.5, 1234]),
        (["0.5", "1.234", "1,234.5"], [0.5, 1.234, 1234.5]),
        (["-999e0", *range(20)], [-999, *range(20)]),
        (["1.234", "12.500", "7"], [1.234, 12.5, 7]),
        (["1\u00a0234", "1'234.5", "'12", '="3"'], [1234, 1234.5, 12, 3]),
    ],
)
def test_numbers_are_read_as_they_were_meant(tmp_path, cells, expected):
    assert values(tmp_path, cells) == expected


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        *((["1", text], "is not a number") for text in ("high", "<5", "12 mm", "5%", "inf", "1-2", "1_0", "3/4")),
        (["987", "1,234"], "may mean 1234 or 1.234"),
        (["987", "1.234"], "may mean 1.234 or 1234"),
        (["1", "1e400"], "is too large"),
        (["1", "-99", *range(20)], "looks like a code for a missing value"),
        (["1.5", "-999.0", *range(-5, 20)], "looks like a code for a missing value"),
        (["1", "999", *range(20)], "looks like a code for a missing value"),
    ],
)
def test_a_doubtful_number_is_refused_by_its_cell(tmp_path, cells, cause):
    with pytest.raises(CattctlError, match=f"line 3: '{cells[1]}' in the column score {cause}"):
        values(tmp_path, cells)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(-(10**7), 10**7), min_size=1), st.sampled_from([".,", ",.", ", ", ".'"]), st.sampled_from("12")
)
def test_a_column_in_any_country_s_form_reads_as_the_same_numbers(wholes, marks, places):
    numbers = [whole / 10 ** int(places) for whole in wholes]
    cells = [f"{number:,.{places}f}".translate(str.maketrans(".,", marks)) for number in numbers]
    rows = [Row("line", {"x": cell}, {"x": "x"}) for cell in cells]
    assert list(map(NumberColumn(rows, "x").number_in, rows)) == numbers


@pytest.mark.parametrize(
    ("heading", "cells", "layout"),
    [
        ("os_event", ["1", "0.0", "NA"], {}),
        ("overall_survival_event", ["1", "0", ""], {}),
        ("status", ["Yes", "FALSE", ""], {}),
        ("vital_status", ["Dead", "alive", "Not Reported"], {}),
        ("OS_STATUS", ["1:DECEASED", "0:LIVING", ""], {}),
        ("censorship", ["0", "1", ""], {"event_value": ("0",)}),
        ("status", ["2", "1", ""], {"event_value": ("2",)}),
        ("state", ["DOD", "NED", ""], {"event_value": ("dod",)}),
    ],
)
def test_events_are_read_in_their_sense(tmp_path, heading, cells, layout):
    assert events(tmp_path, heading, cells, **layout) == [True, False, None]


@pytest.mark.parametrize(
    ("heading", "cells", "layout", "cause"),
    [
        *(
            (name, "10", {}, f"line 2: '1' in the column {name} is ambiguous")
            for name in ("censorship", "alive", "CNSR", "overall_survival", "Survival status", "no_relapse", "NED")
        ),
        ("Censored", ["yes", "no"], {}, "line 2: 'yes' in the column Censored is ambiguous"),
        ("status", "12", {}, "line 3: '2' in the column status is ambiguous"),
        ("status", ["1", "maybe"], {}, "line 3: 'maybe' in the column status is neither"),
        ("status", ["1", "dead"], {"event_value": ("1",)}, "line 3: 'dead' in the column status is not one of"),
        ("status", "10", {"event_value": ("2",)}, "no row has the event_value"),
    ],
)
def test_the_sense_of_an_event_column_is_never_guessed(tmp_path, heading, cells, layout, cause):
    with pytest.raises(CattctlError, match=cause):
        events(tmp_path, heading, cells, **layout)


def test_what_may_be_a_slip_is_read_with_a_warning(tmp_path, caplog):
    path = table(tmp_path, time=["1.250", "12.125", "7"], event="110", stage=["II", "ii", "II."])
    assert read_survival_table(path, Layout(clinical=("stage",))).cases[0].time == 1.25
    assert "column time, every point has three digits" in caplog.text
    assert "check their spelling: 'ii.'" in caplog.text


def test_every_faulty_time_is_named_at_once(tmp_path):
    with pytest.raises(CattctlError, match=r"line 2: '-3' in the column time is a negative.*line 4: '12\+' in"):
        read_survival_table(table(tmp_path, time=["-3", "0", "12+"], event="110"))


def test_clinical_columns_come_from_either_table_as_numbers_or_categories(tmp_path):
    (tmp_path / "slides.csv").write_text("patient_id,slide_id,label\np,a,LUAD\np,b,LUAD\nq,c,LUSC\n")
    path = write_table(tmp_path, patient_id="pq", time=[0, 2], event=[0, 1], age=[0, "NA"], stage=["1", "3a"])
    cases = read_survival_table(
        path, Layout(slide_table=tmp_path / "slides.csv", clinical=("Age", "stage", "label"))
    ).cases
    assert [case.target for case in cases] == [(0, False), (0, False), (2, True)]
    assert [case.clinical for case in cases[1:]] == [(0, "1", "luad"), (None, "3a", "lusc")]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ("age", "line 4: 'old' in the column age is not a number"),
        ("sex", "no column sex"),
        ("time", "different columns"),
    ],
)
def test_a_clinical_column_that_cannot_be_used_is_refused(tmp_path, column, cause):
    with pytest.raises(CattctlError, match=cause):
        read_survival_table(table(tmp_path, time="123", event="110", age=[61, 70, "old"]), Layout(clinical=(column,)))


def test_a_clinical_column_may_also_group_the_cases_or_name_their_sites(tmp_path):
    path = table(tmp_path, patient_id="pq", time="12", event="10", stage=["I", "II"], hospital=["York", "Leeds"])
    (tmp_path / "slides.csv").write_text("patient_id,slide_id\np,a\nq,b\n")
    for slide_table in (None, tmp_path / "slides.csv"):
        layout = Layout(clinical=("stage", "hospital"), site_column="hospital", slide_table=slide_table)
        first, second = read_survival_table(path, layout, group_by="stage").cases
        assert (first.clinical, first.site) == (("i", "york"), "York")
        assert first.group != second.group
