"""Every file that may be a slide gets a result or a notice."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.formats import write_dicom
from tests.helpers import cattctl, json_lines, tissue, write_slide

STORED = Path(__file__).parents[2] / "stored"
MODEL, IMAGE_MODEL = STORED / "bundle-4/slide.catt", STORED / "bundle-4/image.catt"
QUICK = "--no-isolate", "--precision", "fp32", "--json"


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def statuses(done):
    return {result["slide"]: result["status"] for result in json_lines(done)}


def scored(done):
    return {slide for slide, status in statuses(done).items() if status in ("ok", "review")}


@pytest.fixture
def small(tmp_path):
    return write_slide(tmp_path / "small.svs", tissue(128, 128))


@pytest.mark.parametrize(("command", "written"), [("infer", "{}/result.json"), ("extract", "{}.h5")])
def test_slides_in_subfolders_and_behind_links_are_taken_once(command, written, small, tmp_path):
    root, out = tmp_path / "slides", tmp_path / "slides/out"
    for name in ("slides/top.qptiff", "slides/2023/A1.svs", "slides/2024/A1.SVS", "archive/deep/far.svs"):
        put(small, tmp_path / name)
    write_dicom(root / "2024/scan", tissue(256, 256), 0.5)
    (root / "linked").symlink_to(tmp_path / "archive")
    (root / "2023/loop").symlink_to(root)
    (root / "alias.svs").symlink_to(small)
    expected = {"top", "alias", "2023/A1", "2024/A1", "2024/scan", "linked/deep/far"}
    for _ in range(2):  # the first call's output is no input of the second
        done = cattctl(command, root, "-m", MODEL, *QUICK, "-o", out)
        assert scored(done) == expected and len(json_lines(done)) == len(expected)
    assert all((out / written.format(name)).is_file() for name in expected)


@pytest.mark.parametrize("command", ["infer", "extract"])
def test_what_is_not_scored_is_rejected_or_named(command, small, tmp_path):
    root = tmp_path / "slides"
    named = [".hidden.svs", ".trash/gone.svs", "sub/copy.svs.bak", *(f"sub/nameless {n:02}" for n in range(25))]
    for name in ("good.svs", *named):
        put(small, root / name)
    unreadable = ("avs", "vsi", "isyntax", "kfb", "sdpc")
    for name in (*(f"sub/{suffix}.{suffix}" for suffix in unreadable), "sub/case.zip", "photo.jpg", "notes.txt"):
        (root / name).write_bytes(bytes(1024))
    (root / "broken.svs").symlink_to(tmp_path / "unmounted.svs")
    (root / "share").symlink_to(tmp_path / "unmounted")
    done = cattctl(command, root, "-m", MODEL, *QUICK, "-o", tmp_path / "out", status=1)
    assert scored(done) == {"good"}
    assert statuses(done).keys() == {"good", "broken", *(f"sub/{suffix}" for suffix in unreadable)}
    noticed = ".hidden.svs", ".trash", *named[2:], "case.zip", "photo.jpg", "share is a link"
    assert [name for name in noticed if name not in done.stderr] == []
    assert "notes.txt" not in done.stderr


def test_images_in_subfolders_are_scored_and_other_media_named(tmp_path):
    root = tmp_path / "frames"
    for name in ("a.png", "case 1/a.png", "case 1/clip.gif"):
        put(STORED / "inputs/frame.png", root / name)
    for _ in range(2):
        done = cattctl("infer", root, "-m", IMAGE_MODEL, *QUICK, "-o", root / "out")
        assert statuses(done).keys() == {"a", "case 1/a"} and "clip.gif" in done.stderr


def test_feature_files_in_subfolders_are_scored_unless_they_are_twins(tmp_path):
    root = tmp_path / "features"
    for name in ("2023/A1.h5", "clam/h5_files/B2.h5"):
        put(STORED / "features-2/slide.h5", root / name)
    for name in ("2024/A1.pt", "clam/pt_files/B2.pt"):
        (root / name).parent.mkdir()
        torch.save(torch.ones(3, 16), root / name)
    np.savez(root / "2024/bags.npz", C3=np.ones((3, 16)))
    done = cattctl("infer", root, "-m", MODEL, *QUICK)
    assert scored(done) == {"2023/A1", "2024/A1", "2024/C3", "clam/h5_files/B2"}
