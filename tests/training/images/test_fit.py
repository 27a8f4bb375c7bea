"""Each image model learns, keeps its best epoch, and resumes. Fine-tuning is kept only where it gains."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from cattctl import runs, train
from cattctl.engine.images import fitted
from cattctl.evaluation import metrics
from cattctl.training.images import epochs, feeds
from cattctl.training.images.fit import choose_thresholds
from cattctl.training.images.recipe import ARCHITECTURES, RELEASED, choose_recipe
from tests.helpers import cattctl, json_lines, predictions
from tests.images import COLOURS, frame
from tests.training.helpers import EpochCounter

FROZEN = {"folds": 0, "batch_size": 8, "learning_rate": 0.01}
PAPER = {"folds": 0, "batch_size": 8, "learning_rate": 0.003, "preset": "paper", "epochs": 20}
ONE_PAPER_EPOCH = {"folds": 0, "preset": "paper", "epochs": 1}


@pytest.fixture
def trained(on_frames, tmp_path):
    """Return a function that trains on the frames, into a folder of the given name."""
    return lambda name="run", **settings: train(**on_frames, output=tmp_path / name, **settings)


@pytest.fixture
def split(tmp_path):
    """Return a split that trains on 48 frames, validates on 24 and tests on 24."""
    parts = ["train"] * 48 + ["val"] * 24 + ["test"] * 24
    rows = [f"f{number:02}.png,{part}" for number, part in enumerate(parts)]
    (tmp_path / "split.csv").write_text("\n".join(["file,split", *rows]))
    return tmp_path / "split.csv"


def scores_of_new_frames(run):
    """Return the targets of 40 frames that the run never saw, and its PyTorch model's logits for them."""
    rng = np.random.default_rng(1)
    targets = rng.random((40, 3)) < 0.4
    pixels = np.stack([fitted(frame(rng, np.array(list(COLOURS))[row]), run.record.image) for row in targets])
    model = runs.load_image_model(run.path, run.record)
    return targets, model.head.scores(model.backbone(torch.from_numpy(pixels))).logits.numpy()


def map_of_new_frames(run):
    return metrics.mean_average_precision(*scores_of_new_frames(run))


def weights_of(run):
    return (run.path / "model.safetensors").read_bytes()


def backbone_is_as_given(run, on_frames):
    saved = load_file(run.path / "model.safetensors")
    given = load_file(on_frames["weights"])
    return all(torch.equal(saved[f"backbone.network.{name}"], tensor) for name, tensor in given.items())


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_learns(trained, arch):
    own = {"ts-former": {"start_depth": 0}, "ida": {"heavy": True}}.get(arch, {})
    recipe = PAPER if arch == "ccd" else FROZEN  # it pools by maxima, which in a random backbone say little
    assert map_of_new_frames(trained(arch=arch, **own, **recipe)) > 0.9


@pytest.mark.parametrize("mode", ["paper", "released"])
def test_the_backbone_learns_too(trained, on_frames, mode):
    run = trained(mode=mode, **PAPER)
    assert map_of_new_frames(run) > 0.9
    assert not backbone_is_as_given(run, on_frames)


@pytest.mark.parametrize(
    ("switches", "also_off"),
    [
        ({"sample": False}, ["attention", "modulate"]),
        ({"attention": False}, []),
        ({"modulate": False, "levels": 1}, []),
        ({"class_tokens": "single"}, ["modulate"]),
    ],
)
def test_each_switch_changes_the_model_and_that_model_learns(trained, switches, also_off):
    assert map_of_new_frames(trained("frozen", **FROZEN, **switches)) > 0.9
    whole = trained("whole", **ONE_PAPER_EPOCH)
    switched = trained("switched", **ONE_PAPER_EPOCH, **switches)
    assert switched.record.model == replace(whole.record.model, **switches, **dict.fromkeys(also_off, False))
    assert not np.allclose(scores_of_new_frames(switched)[1], scores_of_new_frames(whole)[1], atol=1e-3)


def test_the_default_recipe_learns_in_ten_epochs_and_is_the_frozen_one(trained):
    default = trained("default", epochs=10, folds=2)
    frozen = trained("frozen", epochs=10, folds=2, freeze_backbone=True)
    assert default.metrics["map"]["mean"] > 0.9
    assert predictions(default.path) == predictions(frozen.path)


def test_the_paper_s_recipe_is_a_preset(trained, on_frames):
    run = trained(**ONE_PAPER_EPOCH)
    recipe = run.record.training["recipe"]
    assert (recipe["optimiser"], recipe["rate"], recipe["batch"], recipe["one_cycle"]) == ("adam", 1e-4, 24, False)
    assert not backbone_is_as_given(run, on_frames)


def test_recipes_follow_the_mode_and_the_options():
    assert choose_recipe("multilevel", "released", frozen=False, epochs=3, rate=None) == replace(RELEASED, epochs=3)
    paper = choose_recipe("multilevel", "paper", frozen=False)
    frozen = choose_recipe("multilevel", "paper", frozen=True)
    assert (paper.rate, paper.batch, paper.epochs) == (1e-4, 24, 150)
    assert (frozen.rate, frozen.epochs) == (2e-3, 20)


def test_a_model_that_scores_every_label_alike_gets_a_warning(trained, image_run, notices):
    run = trained(preset="paper", folds=2, epochs=1)
    warning = "tell the labels apart"
    assert warning in notices.text
    assert warning in run.warnings[-1]
    assert warning in (run.path / "report.html").read_text()
    assert warning not in (image_run / "report.html").read_text()


def test_a_threshold_parts_the_validation_scores_where_f1_is_highest():
    targets = np.array([[0, 0, 1, 1], [0, 0, 1, 1], [1, 0, 1, 0], [1, 0, 1, 0]], bool)
    assert choose_thresholds(targets, np.tile([[0.1], [0.2], [0.3], [0.9]], 4)) == [0.25, 0.5, 0.5, 0.5]


def test_the_best_epoch_is_the_one_that_is_kept(trained, monkeypatch):
    def weights_after(name, maps):
        by_epoch = iter(maps)
        monkeypatch.setattr(metrics, "mean_average_precision", lambda *_: next(by_epoch))
        return weights_of(trained(name, preset="paper", folds=0, epochs=len(maps)))

    assert weights_after("a", [0.2, 0.9, 0.5]) == weights_after("b", [0.2, 0.9]) != weights_after("c", [0.9, 0.2])


@pytest.mark.parametrize("settings", [{"preset": "paper", "mode": "released"}, {"arch": "ccd"}])
def test_a_killed_run_resumes_to_the_very_same_model(trained, monkeypatch, notices, settings):
    whole = trained("whole", folds=2, epochs=3, **settings)
    counter = EpochCounter(epochs.EpochLoop, monkeypatch)
    counter.allowed = 5
    with pytest.raises(KeyboardInterrupt):
        trained("cut", folds=2, epochs=3, **settings)
    counter.allowed = None
    resumed = trained("cut", folds=2, epochs=3, **settings)
    assert "Going on" in notices.text
    assert counter.count == 9
    assert weights_of(resumed) == weights_of(whole)
    assert predictions(resumed.path) == predictions(whole.path)


def test_a_frozen_backbone_runs_once_without_augmentation_and_stays_as_it_was(
    trained, on_frames, tmp_path, monkeypatch
):
    read = []
    read_image = feeds.read_image

    def noted(path):
        read.append(path)
        return read_image(path)

    monkeypatch.setattr(feeds, "read_image", noted)
    monkeypatch.setattr(feeds, "augmented", None)
    for _ in range(2):
        run = trained(epochs=2, folds=2, cache=tmp_path / "cache")
    assert len(read) == len(set(read)) == 96
    assert backbone_is_as_given(run, on_frames)


def test_mixed_precision_runs_the_backbone_in_float16_and_keeps_the_head_in_float32(trained, monkeypatch):
    """A CPU's autocast and gradient scaler stand in for a GPU's."""
    in_backbone = set()
    in_head = set()
    multi_label_loss = epochs.multi_label_loss

    def watched(model, states, *arguments):
        model.backbone.network.blocks[0].mlp.fc1.register_forward_hook(lambda *call: in_backbone.add(call[-1].dtype))
        loss = multi_label_loss(model, states, *arguments)
        in_head.add((states.dtype, loss.dtype, torch.is_autocast_enabled("cpu")))
        return loss

    monkeypatch.setattr(feeds.Feed, "mixes_precision", True)
    monkeypatch.setattr(epochs, "multi_label_loss", watched)
    run = trained(**ONE_PAPER_EPOCH)
    assert in_backbone == {torch.float16}
    assert in_head == {(torch.float32, torch.float32, False)}
    assert {tensor.dtype for tensor in load_file(run.path / "model.safetensors").values()} == {torch.float32}


def test_augmentation_keeps_within_its_ranges():
    image = Image.new("RGB", (200, 200))
    image.paste("white", (140, 90, 160, 110))

    def centres(flip):
        """Return how far down and across the white square lies from the middle, in each of 80 tries."""
        moved = [np.asarray(feeds.augmented(image, np.random.default_rng(seed), flip))[..., 0] for seed in range(80)]
        return np.array([np.argwhere(pixels > 127).mean(0) - 99.5 for pixels in moved]).T

    down, across = centres(flip=False)
    assert 15 < abs(down).max() < 20 + 5.3
    assert 44 < across.min() < 47
    assert 53 < across.max() < 56
    _, across = centres(flip=True)
    assert 0.3 < np.mean(across < 0) < 0.7


def test_fine_tuning_that_harms_leaves_the_frozen_model(trained, train_frames, on_frames, split, tmp_path):
    frozen = trained("frozen", splits=split, batch_size=8, epochs=5)
    harmful = "--fine-tune", "--fine-tune-epochs", 1, "--fine-tune-rate", 0.5
    done = cattctl(
        *train_frames, "--splits", split, "--batch-size", 8, "--epochs", 5, *harmful, "-o", tmp_path / "tuned"
    )
    assert "frozen: fine-tuning gave no clear gain" in done.stdout
    assert "deviation" not in done.stdout
    tuned = runs.open_run(tmp_path / "tuned")
    assert backbone_is_as_given(tuned, on_frames)
    assert weights_of(tuned) == weights_of(frozen)
    assert predictions(tuned.path) == predictions(frozen.path)


def test_fine_tuning_that_gains_is_kept_and_exported_and_resumes_after_a_kill(
    trained, train_frames, on_frames, split, tmp_path, monkeypatch
):
    poor_head = {"splits": split, "batch_size": 8, "epochs": 1, "learning_rate": 1e-6}
    tuning = poor_head | {"fine_tune": True, "fine_tune_epochs": 4, "fine_tune_rate": 0.003}
    frozen = trained("frozen", **poor_head)
    tuned = trained("tuned", **tuning)
    assert tuned.record.training["tuning"]["final"]["kept"]
    assert not backbone_is_as_given(tuned, on_frames)
    assert tuned.metrics["map"]["mean"] > frozen.metrics["map"]["mean"] + 0.2

    bundle = tmp_path / "tuned.catt"
    cattctl("export", tuned.path, "--precision", "fp32", "-o", bundle)
    tested = predictions(tuned.path)[0]
    (result,) = json_lines(cattctl("infer", on_frames["images"] / tested["file"], "--model", bundle, "--json"))
    own = float(tested["p_red"])  # before calibration
    _, calibrated = tuned.record.calibrations[0].apply(np.array([1 - own, own]), "softmax")
    assert result["probabilities"]["red"] == pytest.approx(calibrated, abs=1e-4)

    counter = EpochCounter(epochs.EpochLoop, monkeypatch)
    counter.allowed = 3
    with pytest.raises(KeyboardInterrupt):
        trained("cut", **tuning)
    counter.allowed = None
    flags = "--splits", split, "--batch-size", 8, "--epochs", 1, "--learning-rate", 1e-6, "--fine-tune"
    done = cattctl(*train_frames, *flags, "--fine-tune-epochs", 4, "--fine-tune-rate", 0.003, "-o", tmp_path / "cut")
    assert "Going on" in done.stderr
    assert "fine-tuned" in done.stdout
    assert counter.count == 5
    assert weights_of(runs.open_run(tmp_path / "cut")) == weights_of(tuned)
