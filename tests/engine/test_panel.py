"""Several models on the same inputs."""

import csv
import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

from cattctl import Cancelled, Engine, Panel, Reason, Request, UsageError, write_index
from cattctl.engine import inputs
from cattctl.engine.encoder import Encoder
from cattctl.engine.head import Head
from cattctl.engine.shared_bags import SharedBags
from tests.formats import write_dicom
from tests.helpers import (
    TILE,
    assert_fits_the_schema,
    cattctl,
    codes,
    json_lines,
    renamed,
    reseal,
    retiled,
    tissue,
    undated,
)

SETTINGS = {"backend": "cpu", "threads": 2}


def with_int8_error(source, target, error):
    def change(manifest):
        graphs = [replace(each, score_error=error) if each.precision == "int8" else each for each in manifest.graphs]
        return replace(manifest, graphs=tuple(graphs))

    return reseal(source, target, change)


@pytest.fixture(scope="module")
def models(bundle, tmp_path_factory):
    """Return three bundles that can share a pass, of which the first always has a close call, and one that cannot."""
    folder = tmp_path_factory.mktemp("models")
    close = with_int8_error(bundle, folder / "close.catt", 1.0)
    sure = with_int8_error(bundle, folder / "sure.catt", 0.0)
    er, pr = renamed(sure, folder, "er", "pr")
    return [close, er, retiled(sure, folder / "wide.catt", TILE, 1.0), pr]


@pytest.fixture(scope="module")
def panel(models):
    with Panel(models, **SETTINGS) as loaded:
        yield loaded


@pytest.fixture
def pair(panel):
    with Panel({name: panel.engines[name] for name in ("er", "pr")}) as both:
        yield both


@pytest.fixture
def namesakes(cohort, tmp_path):
    for folder, name in (("a", "s00.svs"), ("b", "s01.svs")):
        (tmp_path / folder).mkdir()
        shutil.copy(cohort / name, tmp_path / folder / "A1.svs")
    return tmp_path / "a/A1.svs", tmp_path / "b/A1.svs"


def count_calls(monkeypatch, owner, name):
    calls = []
    real = getattr(owner, name)

    def counted(*arguments, **settings):
        calls.append(arguments)
        return real(*arguments, **settings)

    monkeypatch.setattr(owner, name, counted)
    return calls


def names(results):
    return [result.slide for result in results.values()]


def results_in(folder):
    return sorted(path.parent.relative_to(folder).as_posix() for path in folder.rglob("result.json"))


def test_each_model_gives_exactly_what_it_gives_alone(panel, models, slide, tmp_path):
    together = panel.infer(slide, output=tmp_path / "together", arrays=True)
    assert names(together) == [f"case 7.1/{model.stem}" for model in models]
    assert [result.runtime.rescored for result in together.values()] == [True, False, False, False]
    for model, result in zip(models, together.values(), strict=True):
        with Engine(model, **SETTINGS) as engine:
            request = Request(slide, subfolder="case 7.1", name=model.stem)
            alone = engine.infer(request, output=tmp_path / "alone", arrays=True)
        assert replace(result, seconds=None) == replace(alone, seconds=None)
        assert np.array_equal(result.arrays.features, alone.arrays.features)
        assert_fits_the_schema(result.to_dict())
        for name in ("heatmap.png", "tiles.geojson", "report.html"):
            ours, theirs = ((tmp_path / run / result.slide / name).read_bytes() for run in ("together", "alone"))
            assert undated(ours) == undated(theirs), name


def test_one_encoder_is_loaded_once_and_a_slide_is_read_and_encoded_once_for_it(panel, pair, slide, monkeypatch):
    assert panel.passes == [["close", "er", "pr"], ["wide"]]
    for precision in ("int8", "fp32"):
        assert len({id(engine._selection.encoders(precision)[0]) for engine in panel.engines.values()}) == 1
    opened = count_calls(monkeypatch, inputs, "open_slide_tiles")
    encoded = count_calls(monkeypatch, Encoder, "encode")
    assert all(result.succeeded for result in pair.infer(slide).values())
    assert (len(opened), len(encoded)) == (1, 1)


def test_only_a_whole_request_is_reused_and_so_is_its_error():
    asked = []

    def encode(numbers, precision):
        asked.append((numbers, precision))
        if numbers == [9]:
            raise ValueError("damaged")
        return object()

    shared = SharedBags(encode)
    assert shared([1, 2], "fp32") is shared(np.array([2, 1]), "fp32") is not shared([1, 2])
    assert shared([1], "fp32") is not shared() is shared()
    for _ in range(2):
        with pytest.raises(ValueError, match="damaged"):
            shared([9])
    assert asked == [([1, 2], "fp32"), ([1, 2], "auto"), ([1], "fp32"), (None, "auto"), ([9], "auto")]


def test_models_with_other_graphs_of_one_encoder_run_in_turn_and_say_why(bundle, tmp_path, caplog):
    def in_float(manifest):
        return replace(manifest, graphs=tuple(graph for graph in manifest.graphs if graph.precision == "fp32"))

    bundles = [bundle, reseal(bundle, tmp_path / "float.catt", in_float)]
    with Panel(bundles, **SETTINGS) as apart, Panel(bundles, precision="fp32", **SETTINGS) as alike:
        assert (apart.passes, alike.passes) == ([["tiny"], ["float"]], [["tiny", "float"]])
    assert caplog.text.count("tiny and float have one encoder, but run in turn: one runs on the cpu backend, int8") == 1


def test_a_model_fails_alone_and_a_bad_slide_fails_for_each(panel, pair, slide, tmp_path, monkeypatch):
    real = Head.score
    broken = panel.engines["er"]._loaded.head
    monkeypatch.setattr(Head, "score", lambda head, bag: 1 / 0 if head is broken else real(head, bag))
    (tmp_path / "empty.svs").touch()
    good, bad = pair.infer_many([slide, tmp_path / "empty.svs"], output=tmp_path / "out")
    assert (codes(good["er"]), good["pr"].prediction) == (["internal"], "tumour")
    assert [codes(result) for result in bad.values()] == [["unreadable"], ["unreadable"]]
    assert results_in(tmp_path / "out") == ["case 7.1/er", "case 7.1/pr", "empty/er", "empty/pr"]


def test_a_rerun_keeps_what_is_complete_and_scores_only_an_added_model(panel, pair, slide, tmp_path, monkeypatch):
    first = pair.infer(slide, output=tmp_path)
    opened = count_calls(monkeypatch, inputs, "open_slide_tiles")
    assert list(pair.infer_many([slide], output=tmp_path, resume=True)) == [first]
    assert not opened
    (more,) = panel.infer_many([slide], output=tmp_path, resume=True)
    assert more.items() > first.items() and len(results_in(tmp_path)) == 4

    (tmp_path / "case 7.1/pr/heatmap.png").unlink()
    given_up = pair.abandon(Request(slide), Reason("system", "It died."), tmp_path)
    assert (given_up["er"], given_up["pr"].slide, codes(given_up["pr"])) == (first["er"], "case 7.1/pr", ["system"])


def test_a_rescan_leaves_no_old_score_when_the_number_of_models_changes(panel, pair, namesakes, tmp_path):
    out = tmp_path / "out"
    slide, other = namesakes
    first_scan = slide.read_bytes()
    panel.engines["er"].infer(slide, output=out)
    write_index(out)
    slide.write_bytes(other.read_bytes())
    pair.infer(slide, output=out)
    assert results_in(out) == ["A1/er", "A1/pr"] and not (out / "results.csv").exists()
    slide.write_bytes(first_scan)
    panel.engines["er"].infer(slide, output=out)
    assert results_in(out) == ["A1", "A1/pr"]  # as always, another model's result is not replaced


def test_slides_of_one_name_never_share_a_folder(panel, pair, namesakes, tmp_path):
    out = tmp_path / "out"
    first, second = namesakes
    alone = panel.engines["er"]
    assert alone.infer(first, output=out).slide == "A1"
    assert names(pair.infer(second, output=out)) == ["A1 (2)/er", "A1 (2)/pr"]
    assert names(pair.infer(first, output=out)) == ["A1/er", "A1/pr"]
    shutil.copy(first, tmp_path / "A1.svs")
    assert alone.infer(tmp_path / "A1.svs", output=out).slide == "A1 (3)"
    assert alone.infer(second, output=out).slide == "A1 (2)"
    second.parent.rename(tmp_path / "moved")
    assert names(pair.infer(tmp_path / "moved/A1.svs", output=out)) == ["A1 (2)/er", "A1 (2)/pr"]
    with Panel({"er": panel.engines["wide"]}) as newer:
        assert names(newer.infer(first, output=out)) == ["A1/er (2)"]
    assert results_in(out) == ["A1", "A1 (2)/er", "A1 (2)/pr", "A1 (3)", "A1/er", "A1/er (2)", "A1/pr"]


@pytest.mark.parametrize(
    "name", ["", "..", ".complete", "a/b", "a\\b", "a\n", "Maps", "dicom", "result.json", "é" * 101]
)
def test_a_name_that_cannot_be_a_folder_s_is_refused_before_anything_is_loaded(name):
    with pytest.raises(UsageError, match="cannot go in a folder"):
        Panel({"er": "missing.catt", name: "missing.catt"})


def test_feature_files_and_images_go_to_each_model(panel, pair, slide, image_bundle, frames, tmp_path):
    list(panel.engines["er"].extract_many([slide], tmp_path))
    (stored,) = tmp_path.glob("*.h5")
    assert [result.prediction for result in pair.infer(stored).values()] == ["tumour", "tumour"]
    pictures = [frames / "f00.png", np.zeros((80, 80, 3), np.uint8), frames / "f01.png"]
    with Panel({"a": image_bundle, "b": image_bundle}, **SETTINGS) as both:
        alone = [result.probabilities for result in both.engines["a"].infer_many(pictures)]
        together = list(both.infer_many(pictures, output=tmp_path / "out"))
    assert [names(results)[1] for results in together] == ["f00/b", "frame/b", "f01/b"]
    assert all([results[name].probabilities for results in together] == alone for name in "ab")


def test_a_cancelled_call_writes_no_result(pair, slide, tmp_path):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        pair.infer(slide, output=tmp_path, progress=lambda *_: cancel.set(), cancel=cancel)
    assert not results_in(tmp_path)


def test_infer_prints_and_lists_a_result_for_each_model(models, slide, tmp_path):
    _, er, _, pr = models
    shutil.copy(slide, tmp_path / "a.svs")
    write_dicom(tmp_path / "scan", tissue(256, 256), 0.5)
    (tmp_path / "z.svs").touch()
    out = tmp_path / "out"
    code = "--class-code", "pr/tumour", "108369006", "SCT", "Neoplasm"
    command = "infer", tmp_path, "-m", er, "-m", pr, "-o", out, "--json", "--no-isolate", *code
    printed = json_lines(cattctl(*command, status=1))
    assert [result["slide"] for result in printed] == ["a/er", "a/pr", "scan/er", "scan/pr", "z/er", "z/pr"]
    assert all(result == json.loads((out / result["slide"] / "result.json").read_text()) for result in printed)
    assert [b"108369006" in (out / f"scan/{name}/dicom/report.dcm").read_bytes() for name in ("er", "pr")] == [0, 1]
    with (out / "results.csv").open() as file:
        assert {(row["slide"], row["model"]) for row in csv.DictReader(file)} > {("a/er", "er"), ("a/pr", "pr")}
    assert 'href="./a/pr/report.html"' in (out / "index.html").read_text()
    again = cattctl(*command, status=1)  # the output lies among the inputs
    assert json_lines(again)[:4] == printed[:4] and len(json_lines(again)) == 6 and ".source" not in again.stderr


def test_infer_refuses_models_that_could_be_confused(models, image_bundle, slide, tmp_path):
    _, er, _, pr = models
    for arguments, message in (
        (["-m", tmp_path / "ER.catt"], "Two bundles are called 'ER'"),
        (["-m", image_bundle], "Some of the bundles score images"),
        (["-m", pr, "--class-code", "tumour", "1", "SCT", "x"], "MODEL/tumour"),
        (["-m", pr, "--class-code", "her2/tumour", "1", "SCT", "x"], "codes for her2"),
    ):
        assert message in cattctl("infer", slide, "-m", er, *arguments, status=2).stderr


def test_the_model_in_the_environment_is_one_path(bundle, slide, tmp_path):
    shutil.copy(bundle, tmp_path / "a:b c.catt")
    (result,) = json_lines(cattctl("infer", slide, "--json", env={"CATTCTL_MODEL": str(tmp_path / "a:b c.catt")}))
    assert result["slide"] == "case 7.1"
