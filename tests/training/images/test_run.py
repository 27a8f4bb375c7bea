"""What a run on images records and holds out, what it shares with other runs, and what may replace it."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.metrics import average_precision_score

from cattctl import CattctlError, runs, train
from cattctl.cohort.cases import Case
from cattctl.cohort.folds import Fold
from cattctl.training.images import held_out
from cattctl.training.images.fit import Fit
from tests.helpers import cattctl, figures, predictions

ORIGINALS = 32
COPIERS = {
    "bytes.png": shutil.copy,
    "saved.jpg": lambda source, to: Image.open(source).save(to, quality=50),
    "larger.bmp": lambda source, to: Image.open(source).resize((224, 224)).save(to),
    "mirrored.jpg": lambda source, to: ImageOps.mirror(Image.open(source)).save(to),
    "turned.png": lambda source, to: Image.open(source).rotate(90, expand=True).save(to),
    "smaller.jpg": lambda source, to: Image.open(source).resize((40, 32)).save(to),
}


class Study:
    """Some of the frames, in a table that names no patients. `rows` has the cells after each file's name."""

    def __init__(self, on_frames, folder):
        self.folder = folder
        self.images = folder / "frames"
        self.images.mkdir()
        self._keywords = on_frames | {"labels": folder / "labels.csv", "images": self.images, "epochs": 1}
        self.header = "file,red,green,blue"
        lines = on_frames["labels"].read_text().splitlines()[1 : ORIGINALS + 1]
        self.rows = {name: labels for name, _, labels in (line.split(",", 2) for line in lines)}
        for name in self.rows:
            shutil.copy(on_frames["images"] / name, self.images)

    def add_copies(self, originals):
        for original in originals:
            for kind, copy in COPIERS.items():
                name = f"{Path(original).stem}-{kind}"
                copy(self.images / original, self.images / name)
                self.rows[name] = self.rows[original]

    def add_column(self, heading, values):
        self.header += f",{heading}"
        self.rows = {name: f"{cells},{value}" for (name, cells), value in zip(self.rows.items(), values, strict=True)}

    def train(self, output="run", **settings):
        lines = [f"{name},{cells}" for name, cells in self.rows.items()]
        self._keywords["labels"].write_text("\n".join([self.header, *lines]))
        return train(**(self._keywords | settings), output=self.folder / output)

    def split(self, tested):
        lines = [f"{name},{'test' if name in tested else 'train'}" for name in self.rows]
        (self.folder / "split.csv").write_text("\n".join(["file,split", *lines]))
        return self.folder / "split.csv"

    def only_tested_in_format_2(self, run):
        """Rewrite the run as the first release did, and return the images that it is then read to have only tested."""
        settings = json.loads((run.path / "run.json").read_text())
        images = [{name: image[name] for name in ("path", "labels", "learned")} for image in settings["images"]]
        (run.path / "run.json").write_text(json.dumps(settings | {"format": 2, "images": images}))
        tested = [Path(image.path) for image in runs.load_run(run.path).images if image.test_only]
        return [path.relative_to(self.images).as_posix() for path in tested]


@pytest.fixture
def study(on_frames, tmp_path):
    return Study(on_frames, tmp_path)


def folds_of(run):
    return {row["file"]: row["fold"] for row in predictions(run.path)}


def images_of(run):
    return {Path(image.path).name: image for image in run.record.images}


def weights_of(run):
    return (run.path / "model.safetensors").read_bytes()


def report_of(run):
    return (run.path / "report.html").read_text()


def test_the_run_holds_out_of_fold_predictions_that_its_metrics_follow_from(image_run):
    rows = predictions(image_run)
    assert [row["file"] for row in rows] == [f"f{number:02}.png" for number in range(96)]
    assert [row["fold"] for row in rows[::2]] == [row["fold"] for row in rows[1::2]]  # one patient a pair
    red = []
    for fold in "01":
        tested = [row for row in rows if row["fold"] == fold]
        has_red = ["red" in row["label"] for row in tested]
        red.append(average_precision_score(has_red, [float(row["p_red"]) for row in tested]))
    found = figures(image_run)
    assert found["ap_red"] == pytest.approx({"mean": np.mean(red), "std": np.std(red)})
    assert found.keys() > {"map", "cp", "cr", "cf1", "op", "or", "of1", "tuned_cf1"}
    assert f"mAP {found['map']['mean']:.3f}" in (image_run / "report.html").read_text()
    files = {path.name for path in image_run.iterdir() if path.is_file()}
    assert files == {"run.json", "model.safetensors", "metrics.json", "predictions.csv", "audit.json", "report.html"}
    assert (image_run / "figures/calibration.svg").exists()
    low, high = json.loads((image_run / "audit.json").read_text())["estimates"]["map"]["interval"]
    assert low <= found["map"]["mean"] <= high


def test_a_fold_is_measured_with_a_calibration_that_knows_nothing_of_its_images():
    rng = np.random.default_rng(0)
    targets = rng.random((200, 1)) < 0.5
    cases = [Case(f"{number}.png", "") for number in range(200)]
    raw = np.where(targets, 0.99, 0.01)
    raw[:100] = 1 - raw[:100]  # The fold's own images are all wrong, and the others all right.
    calibrator = held_out.Calibrator(SimpleNamespace(labels=("a",), targets=targets, cases=cases), np.arange(200), raw)
    fold = Fold(np.arange(100, 200), np.arange(100))
    answers = held_out.TestedImages.of_fold(calibrator, fold, Fit([0.5], [], 1, raw[:100].tolist(), []))
    assert (answers.trust()["uncertain"], answers.trust()["wrong_of_certain"]) == (0, 1)


def test_compare_trains_each_architecture_as_train_does_and_pairs_their_maps(study, train_frames):
    alone = study.train(folds=2, arch="plain", seed=1)
    output = study.folder / "compared"
    inputs = study.folder / "labels.csv", "--images", study.images, *train_frames[4:], "--folds", 2, "--epochs", 1
    said = cattctl("compare", *inputs, "--arch", "multilevel", "--arch", "plain", "--seeds", 2, "-o", output).stdout
    assert figures(output / "plain.seed-1") == alone.metrics
    with (output / "comparison.csv").open(encoding="utf-8-sig") as table:
        first, second = csv.DictReader(table)
    maps = [figures(output / name)["map"]["mean"] for name in ("plain", "plain.seed-1")]
    assert float(second["map"]) == pytest.approx(np.mean(maps))
    assert float(second["low"]) < float(second["map"]) - float(first["map"]) < float(second["high"])
    assert f"{float(second['difference']):+.3f} (" in said
    assert not [*output.rglob("*.states"), *output.rglob("*.resume")]


def test_a_model_of_shuffled_labels_has_not_learned(study):
    study.rows = dict(zip(study.rows, np.random.default_rng(0).permutation(list(study.rows.values())), strict=True))
    run = study.train(folds=2, epochs=4)
    assert run.record.unlearned == ("red", "green", "blue")
    assert any("learned" in warning for warning in run.warnings)


def test_an_image_that_cannot_be_read_is_left_out_and_named(frames, train_frames, tmp_path):
    folder = shutil.copytree(frames, tmp_path / "frames")
    (folder / "f05.png").write_bytes(b"nothing")
    command = "train", folder / "labels.csv", "--images", folder, *train_frames[4:], "--folds", 0, "--epochs", 1
    said = cattctl(*command, "-o", tmp_path / "run", status=1).stderr
    assert "Leaving out f05.png" in said
    assert "1 of the table's images were left out" in said
    assert "f05.png" in (tmp_path / "run/report.html").read_text()


def test_row_21_a_split_of_images_that_shares_a_patient_is_refused(on_frames, tmp_path):
    rows = [f"f{number:02}.png,{'train' if number < 81 else 'test'}" for number in range(96)]
    (tmp_path / "split.csv").write_text("\n".join(["file,split", *rows]))
    with pytest.raises(CattctlError, match=r"patients on two sides of one split, which would flatter the model: p40\."):
        train(**on_frames, splits=tmp_path / "split.csv", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_label_s_name_stays_text(study):
    study.header = study.header.replace("red", "=<b>../x")
    run = study.train(folds=2)
    assert "<b>" not in report_of(run)
    assert "&lt;b&gt;" in report_of(run)
    assert not any(row["label"].startswith("=") for row in predictions(run.path))


def test_copies_of_an_image_stay_in_one_fold_and_on_one_side_of_validation(study):
    study.add_copies(list(study.rows)[:16])
    run = study.train(folds=3)
    folds = folds_of(run)
    images = images_of(run)
    assert len(folds) == ORIGINALS + 16 * len(COPIERS)
    for name, fold in folds.items():
        original = f"{name[:3]}.png"
        assert fold == folds[original]
        assert images[name].learned == images[original].learned
    assert [len(ids) for ids in run.record.training["copies"]] == [1 + len(COPIERS)] * 16
    assert "f00-smaller.jpg" in report_of(run)


def test_a_given_split_does_not_train_on_copies_of_its_test_images(study, notices):
    tested = list(study.rows)[:6]
    study.add_copies(tested[:2])
    run = study.train(splits=study.split(tested))
    assert "f00-saved.jpg" in notices.text
    only_tested = {name for name, image in images_of(run).items() if image.test_only}
    assert only_tested == {name for name in study.rows if f"{name[:3]}.png" in tested}


def test_copies_whose_labels_differ_are_named(study, notices):
    study.add_copies(["f00.png", "f01.png"])
    study.rows["f01-saved.jpg"] = study.rows["f01.png"].translate(str.maketrans("01", "10"))
    study.train(folds=0)
    (notice,) = [message for message in notices.messages if "different labels" in message]
    assert "f01.png" in notice
    assert "f00.png" not in notice


def test_a_table_s_own_split_is_followed_and_its_test_images_teach_nothing(study):
    tested = list(study.rows)[:8]
    study.add_column("split", ["test" if name in tested else "train" for name in study.rows])
    run = study.train()
    assert list(folds_of(run)) == tested
    for name in tested:
        ImageOps.invert(Image.open(study.images / name)).save(study.images / name)
    other = study.train("other test images")
    assert weights_of(other) == weights_of(run)
    assert other.record.calibrations == run.record.calibrations
    assert {calibration.slides for calibration in run.record.calibrations if calibration} == {ORIGINALS - len(tested)}
    assert other.record.reference == run.record.reference is not None


def test_a_table_s_own_folds_are_followed_and_copies_share_one_of_them(study):
    stated = {name: str(number % 2) for number, name in enumerate(study.rows)}
    study.add_copies(["f00.png"])
    study.add_column("fold", [stated.get(name, 1) for name in study.rows])
    folds = folds_of(study.train())
    assert len({fold for name, fold in folds.items() if name.startswith("f00")}) == 1
    assert all(folds[name] == fold for name, fold in stated.items() if name != "f00.png")


def test_patients_under_another_heading_stay_whole_and_a_row_with_no_label_is_listed(study):
    study.add_column("MRN", [number // 4 for number in range(ORIGINALS)])
    study.rows["f31.png"] = ",,,7"
    run = study.train(folds=2)
    folds = folds_of(run)
    assert len({(int(name[1:3]) // 4, fold) for name, fold in folds.items()}) == ORIGINALS // 4
    assert "f31.png" not in folds
    assert "f31.png" in report_of(run)


def test_black_frames_do_not_join_patients(study):
    study.add_column("patient_id", [f"p{number // 4}" for number in range(ORIGINALS)])
    for patient in range(ORIGINALS // 4):
        Image.new("RGB", (80, 64)).save(study.images / f"black{patient}.png")
        study.rows[f"black{patient}.png"] = f"0,0,0,p{patient}"
    assert set(folds_of(study.train(folds=2)).values()) == {"0", "1"}


def test_a_run_records_its_images_content_and_a_run_in_format_2_still_tells_those_that_only_tested(study):
    tested = list(study.rows)[:6]
    study.add_copies(["f10.png"])
    run = study.train(splits=study.split(tested))
    images = images_of(run)
    assert images["f10.png"].content_id == images["f10-bytes.png"].content_id
    assert len({image.content_id for image in images.values()}) == len(images) - 1
    assert study.only_tested_in_format_2(run) == tested


def test_a_run_in_format_2_tells_test_images_from_others_of_the_same_name(study):
    for number, name in enumerate(list(study.rows)):
        (study.images / f"p{number}").mkdir()
        (study.images / name).rename(study.images / f"p{number}/frame.png")
        study.rows[f"p{number}/frame.png"] = study.rows.pop(name)
    tested = list(study.rows)[:6]
    assert study.only_tested_in_format_2(study.train(splits=study.split(tested))) == tested


def test_runs_that_share_a_cache_never_get_each_other_s_states_or_damaged_ones(study):
    cache = study.folder / "cache"
    first = weights_of(study.train("first", folds=0, cache=cache))
    for path in study.images.iterdir():  # other pictures under the same names
        ImageOps.invert(Image.open(path)).save(path)
    alone = weights_of(study.train("alone", folds=0))
    assert weights_of(study.train("second", folds=0, cache=cache)) == alone != first
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:1000])
    assert weights_of(study.train("third", folds=0, cache=cache)) == alone


def test_a_finished_run_is_replaced_only_by_the_same_one_or_on_request(study):
    study.train(folds=0)
    run = study.train(folds=0)
    finished = {path: path.read_bytes() for path in run.path.rglob("*.*")}

    def assert_refused(cause, **settings):
        with pytest.raises(CattctlError, match=cause):
            study.train(folds=0, **settings)
        assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == finished

    assert_refused("seed is 0 there, and 1 here", seed=1)
    assert_refused("architecture is multilevel there, and plain here", arch="plain")
    assert_refused("learning rate", learning_rate=0.1)
    ImageOps.flip(Image.open(study.images / "f00.png")).save(study.images / "f00.png")
    assert_refused("the files differ")
    assert study.train(folds=0, seed=1, overwrite=True).record.training["seed"] == 1


def test_a_user_s_own_file_is_not_replaced_by_a_run(study):
    (study.folder / "run").mkdir()
    (study.folder / "run/report.html").write_text("mine")
    with pytest.raises(CattctlError, match=r"report\.html"):
        study.train(folds=0)
    assert (study.folder / "run/report.html").read_text() == "mine"
