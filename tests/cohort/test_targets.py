import pytest

from cattctl import CattctlError
from cattctl.cohort.cases import Case
from cattctl.cohort.rows import USUAL_LAYOUT
from cattctl.cohort.targets import TABLE_READERS, require_classes
from cattctl.evaluation.metrics import MEASURERS
from tests.cohort.parts import write_table

TARGET_COLUMNS = {
    "classification": {"label": ["x", "y", ""]},
    "regression": {"label": [0, 2.5, ""]},
    "survival": {"time": [0, 2.5, 3], "event": [0, 1, ""]},
    "multilabel": {"label": ["x", "y", ""], "polyp": [1, 0, ""]},
}


def labelled(names):
    return [Case(f"s{number}", name) for number, name in enumerate(names)]


@pytest.mark.parametrize("task", TABLE_READERS)
def test_every_task_reads_its_targets_and_has_metrics(tmp_path, task):
    path = write_table(tmp_path, slide_id="abc", file="abc", **TARGET_COLUMNS[task])
    table = TABLE_READERS[task](path, USUAL_LAYOUT, None, ())
    assert {case.slide_id: case.has_target for case in table.cases} == {"a": True, "b": True, "c": False}
    assert task in {measured.__name__.lower() for measured in MEASURERS}


@pytest.mark.parametrize("form", ["{}", "-0.{}", "{},5", "{}%", "<{}", "{} mm"])
def test_a_measurement_is_refused_by_its_name(form):
    with pytest.raises(CattctlError, match="hypoxia holds a number, not classes: 6 values"):
        require_classes(labelled(form.format(11 + number % 6) for number in range(12)), "hypoxia")
