"""A slide model learns, from its training slides alone, and its run folder says how well."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from cattctl import CattctlError, runs, train
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import FoldedHead, HeadModule, HeadSpec
from cattctl.training.bags import dataset
from cattctl.training.bags.epochs import EpochLoop
from cattctl.training.bags.feed import Feed
from cattctl.training.bags.objective import ClassObjective
from cattctl.training.bags.recipe import ARCHITECTURES, Recipe, parts_of
from cattctl.training.bags.stored import Held
from cattctl.training.checkpoints import Checkpoints
from tests.helpers import alike_by_patient, cattctl, figures, json_lines, predictions
from tests.training.helpers import EpochCounter, bags


def test_the_run_folder_holds_out_of_fold_predictions_that_its_metrics_follow_from(run):
    rows = predictions(run)
    assert list(rows[0]) == ["slide_id", "fold", "label", "p_normal", "p_tumour", "patient_id", "site"]
    assert [row["fold"] for row in rows[::2]] == [row["fold"] for row in rows[1::2]]  # one patient a pair
    folds = [[row for row in rows if row["fold"] == fold] for fold in "012"]
    aucs = [roc_auc_score([row["label"] for row in fold], [float(row["p_tumour"]) for row in fold]) for fold in folds]
    assert figures(run)["auc"] == pytest.approx({"mean": np.mean(aucs), "std": np.std(aucs)})
    assert np.mean(aucs) > 0.9
    assert f"{np.mean(aucs):.3f}" in (run / "report.html").read_text()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_learns_three_uneven_classes_and_shows_the_tiles_that_tell(tmp_path, arch):
    epochs = {"transmil": 4, "mean": 60, "max": 60}.get(parts_of(arch)[0], 20)
    given = bags(tmp_path, ["a"] * 50 + ["b"] * 20 + ["c"] * 10)
    run = train(**given, arch=arch, members=1, folds=0, epochs=epochs)
    head = FoldedHead(runs.load_head(run.path, run.record))
    for number in range(3):
        bag = np.random.default_rng(1000 + number).normal(size=(9, 64))
        bag[:4, 16 * number : 16 * (number + 1)] += 4
        outputs = head(torch.tensor(bag, dtype=torch.float32))
        assert outputs["probabilities"].argmax() == number
        assert set(outputs["evidence"][:, number].topk(3).indices.tolist()) <= {0, 1, 2, 3}


@pytest.mark.parametrize("arch", ["max", "abmil-ibmil", "transmil-catt"])
def test_other_architectures_draw_a_heatmap(run, cohort, tiny, slide, tmp_path, arch):
    train(cohort / "labels.csv", features=run / "features", output=tmp_path, arch=arch, members=1, folds=0, epochs=2)
    cattctl("export", tmp_path, *tiny, "--precision", "fp32", "-o", tmp_path / "m.catt")
    cattctl("infer", slide, "-m", tmp_path / "m.catt", "-o", tmp_path)
    picture = np.asarray(Image.open(tmp_path / slide.stem / "heatmap.png")).astype(int)[100:-120]
    assert (picture[..., 0] - picture[..., 2] > 60).any()


@pytest.mark.parametrize("settings", [{"arch": "abmil-ibmil"}, {"arch": "transmil", "preset": "tcga"}])
def test_a_killed_run_resumes_to_the_very_same_model(tmp_path, monkeypatch, settings):
    given = bags(tmp_path, ["a", "b"] * 5) | settings | {"folds": 0, "members": 2, "epochs": 3}
    epochs = EpochCounter(EpochLoop, monkeypatch)
    whole = runs.head_path(train(**given).path).read_bytes()
    needed = epochs.count
    shutil.rmtree(tmp_path / "run")

    epochs.allowed = 2 * needed - 1
    with pytest.raises(KeyboardInterrupt):
        train(**given)
    assert not (tmp_path / "run/run.json").exists()
    (tmp_path / "run/checkpoints/.half-written.partial").touch()
    epochs.allowed = None
    assert runs.head_path(train(**given).path).read_bytes() == whole
    assert epochs.count == 2 * needed
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_checkpoint_of_other_labels_is_not_resumed(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(Checkpoints, "clear", lambda _: None)
    given = bags(tmp_path, ["a", "b"] * 5) | {"arch": "mean", "folds": 0, "epochs": 1}
    train(**given)
    train(**given)
    assert "Going on from" in notices.text
    notices.clear()
    given["labels"].write_text(given["labels"].read_text().replace("s0,a", "s0,b"))
    train(**given, overwrite=True)
    assert "Going on from" not in notices.text


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_training_step_keeps_every_tensor_on_its_device(arch):
    """The meta device refuses to mix with the CPU, as a GPU does."""
    aggregator, method = parts_of(arch)
    spec = HeadSpec(aggregator, 8, 2, CausalBranch(3, method=method) if method else None, erased=1)
    two_bags = [SimpleNamespace(tiles=tiles, stored=Held(np.ones((tiles, 8), "f"))) for tiles in (3, 400)]
    head = HeadModule(spec).to("meta").requires_grad_()
    feed = Feed(two_bags, Recipe(), head.standardiser)
    (part,) = feed.whole(np.arange(2))
    sampled = part.bags._replace(counts=torch.ones(403, device="meta"))
    logits = head.members[0].train()(feed.with_dropout(sampled, np.random.default_rng(0)))
    ClassObjective(np.arange(2), np.full((2, 2), 0.5), spec.link).loss(logits, part.numbers).backward()
    assert head.members[0].classifier.weight.grad.is_meta


def test_nothing_is_learned_from_a_patient_s_other_slides(tmp_path):
    labels = np.random.default_rng(0).choice(["a", "b"], 60).repeat(3).tolist()
    alike_by_patient(tmp_path, labels, np.arange(60).repeat(3).tolist())
    table = tmp_path / "labels.csv"
    given = {"features": tmp_path / "bags.npz", "output": tmp_path / "run", "members": 1, "folds": 3}
    assert train(table, **given).metrics["auc"]["mean"] < 0.65
    table.write_text(table.read_text().replace("patient_id", "unused"))
    leaking = train(table, **given, overwrite=True)
    assert "no patient_id" in leaking.warnings[0]
    assert leaking.metrics["auc"]["mean"] > 0.7


@pytest.mark.parametrize("settings", [{}, {"arch": "dsmil-ibmil"}, {"preset": "tcga", "dictionary_size": 3}])
def test_a_fold_s_head_owes_nothing_to_the_slides_that_it_holds_out(tmp_path, settings):
    given = bags(tmp_path, ["a", "b"] * 15) | settings
    sites = {f"s{number}": number % 3 for number in range(30)}

    def heads():
        rows = [f"{name},{'ab'[number % 2]},{site}" for number, (name, site) in enumerate(sites.items())]
        given["labels"].write_text("\n".join(["slide_id,label,site", *rows]))
        run = train(**given, members=1, folds=3, epochs=2, deconfound="site", site_folds=0, overwrite=True)
        return [runs.head_path(run.path, fold).read_bytes() for fold in (0, 1)]

    before = heads()
    features = dict(np.load(given["features"]))
    for row in predictions(tmp_path / "run"):
        if row["fold"] == "0":
            features[row["slide_id"]] *= 3
            sites[row["slide_id"]] = 0
    np.savez(given["features"], **features)
    after = heads()
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_bags_left_on_disk_train_the_same_model(tmp_path, monkeypatch):
    given = bags(tmp_path, ["a", "b"] * 6)
    heads = []
    for share, seed in ((0.3, 0), (0, 0), (0, 1)):
        monkeypatch.setattr(dataset, "HELD_SHARE", share)
        run = train(**given, folds=0, epochs=2, seed=seed, overwrite=True)
        heads.append(runs.head_path(run.path).read_bytes())
    assert heads[0] == heads[1] != heads[2]
    members = runs.load_head(run.path, run.record).members
    assert len(members) == 5
    assert not torch.equal(members[0].instance.weight, members[1].instance.weight)


@pytest.mark.parametrize(("preset", "outputs", "entries"), [("tcga", 2, 32), ("camelyon16", 1, 16)])
def test_a_preset_has_the_paper_s_head_and_learns_its_thresholds(tmp_path, preset, outputs, entries):
    given = bags(tmp_path, ["normal", "tumour"] * 25)
    run = train(**given, preset=preset, folds=0, epochs=25)
    head = run.record.head
    assert (head.members, head.link, head.outputs, head.graft.size) == (1, "sigmoid", outputs, entries)
    assert run.record.decision.thresholds != (0.5, 0.5)
    trained = runs.load_head(run.path, run.record)
    scores = [trained(torch.tensor(bag).float()).numpy() for bag in np.load(given["features"]).values()]
    assert np.mean([run.record.decision.predict(row) == number % 2 for number, row in enumerate(scores)]) > 0.85
    if outputs == 1:  # no other trained head takes a single output through export
        cattctl("export", run.path, "-o", tmp_path / "m.catt")
        scoring = given["labels"], "--features", given["features"], "--model", tmp_path / "m.catt"
        (report,) = json_lines(cattctl("evaluate", *scoring, "--include-training", "--json"))
        assert report["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        (["a"] * 12, {}, "two classes or more"),
        (["a"] * 11 + ["b"], {}, "class b fall in one fold"),
        (["a", "b"] * 2, {}, "too few for 5 folds"),
        (["a", "b"] * 6, {"dictionary_size": 32}, "Lower dictionary_size"),
        (["a", "b"] * 6, {"group_by": "site"}, "no header with the columns slide_id, label, site"),
        (["a", "b"] * 6, {"classes": ["a", "c"]}, "not among the classes"),
    ],
)
def test_a_cohort_that_cannot_be_trained_says_why(tmp_path, labels, settings, cause):
    with pytest.raises(CattctlError, match=cause):
        train(**bags(tmp_path, labels), **settings)
    assert not (tmp_path / "run/run.json").exists()


def test_users_text_stays_text_in_the_report_and_the_table(tmp_path):
    run = train(**bags(tmp_path, ["<script>", "=cmd()"] * 6), members=1, folds=3, epochs=1)
    report = (run.path / "report.html").read_text()
    assert "<script>" not in report
    assert "&lt;script&gt;" in report
    assert {row["label"] for row in predictions(run.path)} == {"<script>", "'=cmd()"}
