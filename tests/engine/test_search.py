"""From folders to requests. slides/test_input_folders.py takes whole folders through the commands."""

import pytest

from cattctl import EXTRAS, UsageError, tree
from cattctl.engine.search import requests_for


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("names", "images", "expected"),
    [
        (["a.svs", "b.npy", "sub/c.svs", "sub/c.npy"], False, ["a.svs", "b.npy", "c.svs"]),
        (["a.png", "sub/b.png"], False, ["a.png", "b.png"]),
        (["a.png", "b.svs", "c.mp4", "d.gif"], True, ["a.png", "c.mp4"]),
        (["sub/a.npy"], True, ["a.npy"]),
    ],
)
def test_a_folder_is_walked_once_and_each_notice_is_given_once(tmp_path, monkeypatch, caplog, names, images, expected):
    touch(tmp_path, *names)
    (tmp_path / "share").symlink_to(tmp_path / "unmounted")
    walks = []
    walk = tree.walk
    monkeypatch.setattr(tree, "walk", lambda *arguments: walks.append(arguments) or walk(*arguments))
    assert [request.path.name for request in requests_for([tmp_path], features=True, images=images)] == expected
    assert len(walks) == 1
    assert caplog.text.count("leads nowhere") == 1


def test_without_the_video_extra_the_videos_beside_images_are_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(EXTRAS, "video", ("not_installed",))
    touch(tmp_path, "a.png", "videos/b.mp4")
    assert [request.path.name for request in requests_for([tmp_path], images=True)] == ["a.png"]
    assert "need the video extra: videos/b.mp4" in caplog.text
    assert [request.path.name for request in requests_for([tmp_path / "videos"], images=True)] == ["b.mp4"]


def test_each_slide_needs_a_region_of_its_own(tmp_path):
    touch(tmp_path, "one/s.svs", "other/s.svs", "regions/s.geojson")
    slides = [tmp_path / "one/s.svs", tmp_path / "other/s.svs"]
    with pytest.raises(UsageError, match="belongs to one slide"):
        requests_for(slides, roi=tmp_path / "regions/s.geojson")
    with pytest.raises(UsageError, match="Several slides are named s"):
        requests_for(slides, roi=tmp_path / "regions")
    (request,) = requests_for(slides[:1], slide_mpp=0.25, roi=tmp_path / "regions")
    assert (request.slide_mpp, request.roi) == (0.25, tmp_path / "regions")
