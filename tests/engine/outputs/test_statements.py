"""What each kind of report states: its time, and the model's intended use and validation."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from cattctl import Engine, ModelCard
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Estimate, Goal, OperatingPoint
from cattctl.engine.bundle.validation import validation_of
from cattctl.engine.outputs.colours import Heat
from cattctl.engine.outputs.heatmap import heat_grid
from cattctl.engine.tiling.positions import TilePositions
from tests.helpers import reseal

STORED = Path(__file__).parents[2] / "stored"
USE = "For <b>lymph</b> nodes"


def manifest_of(name):
    with Bundle(STORED / name) as bundle:
        return bundle.manifest


@pytest.mark.parametrize(("kind", "given", "metric"), [("slide", "slide.svs", "auc"), ("image", "frame.png", "map")])
def test_a_report_states_its_time_the_use_and_the_figures(kind, given, metric, tmp_path):
    model = reseal(STORED / f"bundle-5/{kind}.catt", tmp_path / "m.catt", lambda x: replace(x, intended_use=USE))
    with Engine(model, threads=1) as engine:
        before = datetime.now(UTC) - timedelta(seconds=1)
        report = tmp_path / engine.infer(STORED / "inputs" / given, output=tmp_path).slide / "report.html"
        page = report.read_text()
        assert before < datetime.fromisoformat(re.search('<time datetime="(.*?)"', page)[1]) <= datetime.now(UTC)
        assert "For &lt;b&gt;lymph&lt;/b&gt; nodes" in page and engine.card.intended_use == USE
        assert f"<dd>{engine.card.metrics[metric]['mean']:.3f} ±" in page and "Cross-validated" in page

        written = report.stat().st_mtime_ns
        list(engine.infer_many([STORED / "inputs" / given], output=tmp_path, resume=True))
        assert report.stat().st_mtime_ns == written


def test_a_bundle_that_states_nothing_is_said_to(tmp_path):
    with Engine(STORED / "bundle-4/imported.catt", threads=1) as engine:
        result = engine.infer(STORED / "inputs/bag.npy", output=tmp_path)
    page = (tmp_path / result.slide / "report.html").read_text()
    assert "states no intended use" in page and "states no validation figures" in page


def test_the_figures_are_called_what_they_are():
    manifest = manifest_of("bundle-4/slide.catt")
    one_split = validation_of(replace(manifest, card=replace(manifest.card, folds=1)))
    assert one_split.figures["AUC"] == "0.569" and "Cross-validated" not in one_split.method
    no_folds = validation_of(replace(manifest, card=replace(manifest.card, folds=None, metrics={})))
    assert not no_folds.figures and "no validation figures" in no_folds.method

    point = OperatingPoint(Goal("sensitivity", 0.9, "tumour"), Estimate(0.9, (0.8, 1)), Estimate(0.5, None), 30, 70)
    local = replace(manifest, operating_point=point, calibration=replace(manifest.calibration, local=True))
    validation = validation_of(local)
    assert validation.figures["Sensitivity"] == "0.900 (95% interval 0.800 to 1.000)"
    assert "local patients on whom the threshold was set" in validation.method
    assert "before the model was recalibrated" in validation.method


def test_a_tiny_error_is_not_given_as_none():
    manifest = manifest_of("bundle-4/slide.catt")
    manifest = replace(manifest, card=replace(manifest.card, metrics={"mae": {"mean": 0.000312, "std": 0.00004}}))
    assert validation_of(manifest).figures == {"Mean absolute error": "0.00031 ± 0.00004"}
    assert "mae 0.00031 ± 0.00004" in str(ModelCard(manifest, ""))


def test_the_grid_of_a_served_heatmap_holds_each_tile_and_each_that_was_not_looked_at():
    pitch = 896.37
    cells = np.array([[3, 2], [400, 1], [7, 90], [1, 5]])
    coords = np.rint((1000, 77) + cells * pitch).astype(int)
    positions = TilePositions(coords[:3], round(pitch), pitch=pitch, skipped=coords[3:])
    grid = heat_grid(positions, Heat({"a": (255, 0, 0)}, np.zeros(3, int), np.ones(3, np.float32), 1))
    for picture, wanted in ((grid.heat, coords[[1, 0, 2]]), (grid.skipped, coords[3:])):
        found = np.argwhere(np.asarray(picture)[..., 3])[:, ::-1]
        assert np.abs((grid.x, grid.y) + found * grid.pitch - wanted).max() <= 1
