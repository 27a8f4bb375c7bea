"""Bags reach all members from one reading, whatever holds them, and a large bag's sample keeps what matters."""

import os
import threading
from collections import Counter
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cattctl import CattctlError, UsageError, runs, train
from cattctl.models.aggregators.aggregator import Bags
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.results import Request
from cattctl.training.bags import dataset, feed, read_ahead, stored
from cattctl.training.bags.memory import usable_memory
from cattctl.training.bags.recipe import Recipe
from cattctl.training.bags.sampling import draw_sample
from tests.training.helpers import QUICK, bags

FEATURES = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float16)
BACKWARDS = np.array([(0, 256 * row) for row in reversed(range(6))])


def write_h5(path, dtype="f4", userblock_size=0, **storage):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file["coords"] = BACKWARDS
        file.create_dataset("features", data=FEATURES, dtype=dtype, **storage)


@pytest.mark.parametrize(
    ("name", "write", "is_mapped"),
    [
        ("a.npy", lambda path: np.save(path, FEATURES[::-1]), True),
        ("a.npy", lambda path: np.save(path, FEATURES[None, ::-1].astype(float)), True),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(FEATURES[::-1])), False),
        ("a.h5", write_h5, True),
        ("a.h5", lambda path: write_h5(path, userblock_size=512), True),
        ("a.h5", lambda path: write_h5(path, dtype=">f4"), False),
        ("a.h5", lambda path: write_h5(path, chunks=(1, 5), compression="gzip"), False),
        ("a.pt", lambda path: torch.save(torch.tensor(FEATURES[::-1].copy()), path), False),
    ],
)
def test_a_file_gives_its_tiles_in_order_and_a_plain_array_is_not_checked_again(
    tmp_path, monkeypatch, name, write, is_mapped
):
    write(tmp_path / name)
    _, in_file = stored.read_and_locate(Request(tmp_path / name))
    if is_mapped:
        monkeypatch.delattr(stored, "read_bag")
    np.testing.assert_array_equal(in_file.read(), FEATURES[::-1].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "change", [lambda path: np.save(path, FEATURES + 1), lambda path: os.truncate(path, 130), os.remove]
)
def test_a_file_may_be_touched_during_training_but_not_changed(tmp_path, change):
    path = tmp_path / "a.npy"
    np.save(path, FEATURES)
    _, in_file = stored.read_and_locate(Request(path))
    os.utime(path, (1, 1))
    assert np.array_equal(in_file.read(), FEATURES)
    change(path)
    with pytest.raises(CattctlError, match=r"a\.npy changed during training"):
        in_file.read()


def test_five_members_read_each_bag_once_an_epoch_and_no_thread_changes_the_model(tmp_path, monkeypatch):
    given = bags(tmp_path, ["a", "b"] * 4) | {"features": tmp_path / "files", "folds": 0, "sample_tiles": 4}
    given["features"].mkdir()
    for name, features in np.load(tmp_path / "bags.npz").items():
        np.save(given["features"] / name, features)
    reads = Counter()
    read = stored._InFile.read
    monkeypatch.setattr(stored._InFile, "read", lambda file: reads.update([file.source.path]) or read(file))

    def head(epochs):
        reads.clear()
        return runs.head_path(train(**given, epochs=epochs, overwrite=True).path).read_bytes()

    from_memory = head(epochs=2)
    assert not reads
    monkeypatch.setattr(dataset, "HELD_SHARE", 0)
    monkeypatch.setattr(feed, "reader_count", lambda _: 3)
    assert head(epochs=2) == from_memory
    in_two_epochs = reads.copy()
    head(epochs=3)
    assert list((reads - in_two_epochs).values()) == [1] * 8


def test_reading_keeps_its_order_stays_near_the_caller_and_stops_with_it():
    started = []
    results = read_ahead.read_ahead(lambda item: started.append(item) or -item, range(100), readers=2)
    assert [next(results), next(results)] == [0, -1]
    results.close()
    assert sorted(started) == [0, 1, 2, 3]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("cattctl-bags")]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 8192),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "4000\n"}, 4000),
        ({"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/memory.max": "3000\n"}, 3000),
        ({"proc/self/cgroup": "5:cpu:/\n4:memory:/docker/1\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "20"}, 20),
        ({}, 8192),
    ],
    ids=["no limit", "a container", "a scheduler's job", "version 1", "no control groups"],
)
def test_memory_is_the_least_of_what_is_free_and_of_each_limit(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:   8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == expected


@given(st.integers(1, 60), st.integers(1, 100), st.integers(0, 12))
def test_a_sample_stands_for_the_whole_bag(size, more, directions):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((size + more, 3), np.float32)
    mean = features.mean(0, dtype=float)
    along = rng.standard_normal((3, directions), np.float32) if directions else None
    sample = draw_sample(features, mean, size, along, rng)
    assert len(sample.features) == size
    assert sample.counts.sum() == pytest.approx(size + more, rel=1e-5)
    assert np.average(sample.features, 0, sample.counts) == pytest.approx(mean, abs=1e-5)


def test_a_sample_gives_each_member_its_critical_tiles_and_on_average_the_whole_bag_s_vector():
    torch.manual_seed(0)
    head = HeadModule(HeadSpec("dsmil", 8, 2, CausalBranch(3), members=2))
    head.standardiser.std[:] = torch.logspace(-1, 1, 8)
    features = (torch.randn(2000, 8) * head.standardiser.std).numpy()
    bag = SimpleNamespace(tiles=2000, mean=features.mean(0), stored=stored.Held(features))
    sampling = feed.Feed([bag], Recipe(sample_tiles=200), head.standardiser)
    rng = np.random.default_rng(0)
    samples = [part.bags for _ in range(50) for part in sampling.epoch(np.arange(1), head.members, rng)]
    assert {len(sampling.with_dropout(sample, rng).tiles) for sample in samples} == {200}
    for member, whole in zip(head.members, head.member_logits(torch.from_numpy(features)), strict=True):
        by_sample = [member(sample) for sample in samples]
        for logits in by_sample:
            torch.testing.assert_close(logits.instance, whole.instance)
        error = torch.cat([logits.pooled for logits in by_sample]).mean(0) - whole.pooled
        unweighted = torch.cat([member(Bags(sample.tiles, sample.sizes)).pooled for sample in samples]).mean(0)
        assert error.abs().max() < 0.04 < (unweighted - whole.pooled).abs().max()


def test_the_flags_of_the_recipe_reach_the_model(tmp_path):
    given = bags(tmp_path, ["a", "b"] * 4) | QUICK | {"folds": 0, "overwrite": True}
    changes = [{}, {"learning_rate": 0.01}, {"weight_decay": 0}, {"dropout": 0}, {"sample_tiles": 2}]
    heads = {runs.head_path(train(**given | change).path).read_bytes() for change in changes}
    assert len(heads) == len(changes)


@pytest.mark.parametrize(
    "wrong", [{"dropout": 1}, {"dropout": "0.1"}, {"weight_decay": -1}, {"weight_decay": np.nan}, {"sample_tiles": -1}]
)
def test_a_flag_of_the_recipe_that_is_out_of_range_is_refused(tmp_path, wrong):
    with pytest.raises(UsageError, match=f"{next(iter(wrong))} .* must be"):
        train(**bags(tmp_path, ["a", "b"]), **wrong)
