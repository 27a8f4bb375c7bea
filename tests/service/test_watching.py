import csv
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import date
from pathlib import Path

import pytest

from cattctl import slides_in
from cattctl.files import TABLES
from cattctl.service.scorer import Scorer
from cattctl.service.watch import index, watcher
from cattctl.service.watch.external_ids import ExternalIds, parse_pattern
from cattctl.service.watch.folder import Folder
from cattctl.service.watch.rules import Rule
from tests.formats import write_dicom
from tests.helpers import cattctl, tissue, write_slide
from tests.service.parts import MODEL, ROOT, SLIDE, STORED, audit, reasons, sha256, until
from tests.service.watching import regrouped, stored_result, watching


@pytest.fixture
def watch(gated, root, state, tmp_path, monkeypatch):
    def watch(rules=(Rule("*", "m"),), folder=root, output=tmp_path / "out", **settings):  # noqa: B008
        scorer = Scorer({"m": gated, "n": gated}, folder, output)
        return watching(state, scorer, Folder(folder, output), watcher.Settings(rules, 60, **settings), monkeypatch)

    return watch


def test_a_slide_is_scored_once_when_it_has_stopped_growing(watch, root, tmp_path):
    whole = SLIDE.read_bytes()
    with watch() as look:
        for size in (0, 1000, 2000, len(whole)):
            (root / "a.svs").write_bytes(whole[:size])
            os.utime(root / "a.svs", (0, 0))  # a share's clock means nothing
            assert not look(59, 59)
        assert look(1)["a.svs"]["result"] == json.loads((tmp_path / "out/a/result.json").read_text())
        (root / "a.svs").chmod(0o600)
        assert not look()


def test_a_copy_that_keeps_its_size_and_time_while_it_writes_is_waited_for(watch, root):
    slide, times = root / "a.svs", (0, 0)
    slide.write_bytes(bytes(slide.stat().st_size))
    os.utime(slide, times)
    with watch() as look:
        touched, _ = slide.stat().st_ctime_ns, look(0)
        slide.write_bytes(SLIDE.read_bytes())
        until(lambda: os.utime(slide, times) or slide.stat().st_ctime_ns != touched)
        assert not look(60) and look(60)["a.svs"]["result"]["status"] == "review"


def test_a_slide_of_several_files_waits_for_them_all(watch, root, tmp_path):
    (root / "a.svs").rename(root / "m.mrxs")
    levels = sorted(write_dicom(tmp_path / "series", tissue(512, 512), 0.5, downsamples=(1, 2, 4)).iterdir())
    with watch() as look:
        for level in reversed(levels):
            for folder in (root / "case", root / "m"):
                folder.mkdir(exist_ok=True)
            shutil.copy(level, root / "case")
            (root / "m" / f"{level.name}.dat").write_text("a part")
            assert not look(59, 59)
        assert (jobs := look(1)).keys() == {"case", "m.mrxs"} and jobs["case"]["result"]["tiles"] == 64
        shutil.copy(write_dicom(tmp_path / "next", tissue(256, 256), 0.5) / "IM0001", root / "case/next")
        (tmp_path / "out/case/notes.txt").touch()
        assert look().keys() == {"case/next", "case/IM0001"}
    assert regrouped(tmp_path / "out/case") and (tmp_path / "out/case/notes.txt").exists()


def test_the_score_of_part_of_a_series_is_withdrawn_when_the_rest_comes(watch, root, tmp_path):
    first, second = sorted(write_dicom(tmp_path / "series", tissue(512, 512), 0.5, downsamples=(1, 2)).iterdir())
    (root / "case").mkdir()
    with watch() as look:
        shutil.copy(first, root / "case")
        assert look()["case/IM0001"]["result"]["prediction"]
        shutil.copy(second, root / "case")
        assert look().keys() == {"case"} and not look()
    assert regrouped(tmp_path / "out/case/IM0001")


def test_a_series_that_could_not_be_read_is_found_once_it_can_be(tmp_path, monkeypatch, caplog):
    series = write_dicom(tmp_path / "series", tissue(256, 256), 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda *_: os.read(-1, 1))
        assert not slides_in(tmp_path) and "cannot be read" in caplog.text
    assert slides_in(str(tmp_path)) == [series]


def test_a_rescan_is_scored_again_and_so_is_the_first_scan_put_back(watch, root, tmp_path):
    with watch() as look:
        first = look()["a.svs"]["result"]["tiles"]
        (root / "a.svs").rename(tmp_path / "first.svs")
        write_slide(root / "a.svs", tissue(256, 256))
        assert look()["a.svs"]["result"]["tiles"] == 16 != first
        (tmp_path / "first.svs").replace(root / "a.svs")
        assert look()["a.svs"]["result"]["tiles"] == first and not look()
    assert json.loads((tmp_path / "out/a/result.json").read_text())["tiles"] == first


def test_it_picks_up_where_it_stopped_even_under_another_mount_point(watch, root, tmp_path):
    with watch() as look:
        assert look().keys() == {"a.svs"}
    shutil.copy(SLIDE, root / "b.svs")
    with watch(folder=root.rename(tmp_path / "moved")) as look:
        assert look().keys() == {"b.svs"}
        (tmp_path / "moved").rename(root)
        with pytest.raises(FileNotFoundError):
            look()
        root.rename(tmp_path / "moved")
        assert not look()


def test_rules_choose_the_bundle_and_a_slide_with_none_is_logged_once(watch, root, caplog):
    for name in ("Lung/2026/x.svs", "Lung/x_IHC.svs", "skin/x_node.svs", "skin/two\nlines.svs"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SLIDE, root / name)
    with watch([Rule("*_ihc*", ""), Rule("lung/*", "m"), Rule("*_node.*", "n")]) as look:
        chosen = {job["folder"]: job["model"] for job in look(0, 60, 60).values()}
    assert chosen == {"Lung/2026/x": "m", "skin/x_node": "n"}
    left = [message.split("'")[1] for message in caplog.messages if message.startswith("Leaving")]
    assert left == ["Lung/x_IHC.svs", "a.svs", r"skin/two\nlines.svs"]
    with watch() as look:
        assert len(look()) == 3


def test_each_slide_has_its_own_folder_and_hidden_files_and_results_are_not_slides(watch, root):
    for name in ("a.tif", os.fsdecode(b"caf\xe9.svs"), ".partial/b.svs", "out/a/heatmap.dcm"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SLIDE, root / name)
    (root / "broken.svs").symlink_to("nowhere")
    with watch(output=root / "out") as look:
        assert sorted(job["folder"] for job in look().values()) == ["a", "a (2)", "caf_"]


def test_an_error_is_tried_again_later_but_not_for_ever_and_a_rejection_is_not(watch, root, gated, monkeypatch):
    (root / "b.svs").write_text("not a slide")
    real = gated.infer_many
    gated.infer_many = lambda requests, **settings: 1 / 0 if requests[0].name == "a" else real(requests, **settings)
    with watch() as look:
        assert {path: reasons(job) for path, job in look().items()} == {"a.svs": ["internal"], "b.svs": ["unreadable"]}
        assert not look(60)
        monkeypatch.setattr(watcher, "RETRY_AFTER", 0)
        assert [list(look(60)) for _ in range(3)] == [["a.svs"], ["a.svs"], []]
        (root / "b.svs").chmod(0o600)
        assert list(look()) == ["b.svs"] and not look()


def test_the_command_needs_no_extra_and_calls_the_example_receiver(root, tmp_path, monkeypatch):
    def start(*words):
        process = stack.enter_context(subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    absent = "fastapi", "starlette", "pydantic", "uvicorn", "prometheus_client", "httpx", "torch"
    base = f"import sys; sys.modules.update(dict.fromkeys({absent})); from cattctl.cli import main; main()"
    shutil.copy(SLIDE, root / "skin.svs")
    (root / "a.svs").touch()  # the later of the two
    monkeypatch.setenv("CATTCTL_MODEL", str(STORED / "bundle-4/gpu.catt"))
    with ExitStack() as stack:
        receiver = start(ROOT / "examples/receive_results.py", "0", tmp_path / "inbox")
        options = "--rule", f"a.*={MODEL}", "--settle", "0.1", "--callback", receiver.stdout.readline().split()[-1]
        watching = start("-c", base, "watch", root, "-o", tmp_path / "out", *options)
        job = json.loads(watching.stdout.readline())
        assert job["path"] == "a.svs" and receiver.stdout.readline() == "a review tumour\n"
        watching.terminate()
        assert watching.wait(60) == 0
    assert json.loads((tmp_path / f"inbox/{job['id']}.json").read_text()) == job
    assert [line["model_sha256"] for line in audit(tmp_path / "out/.cattctl")] == [sha256(MODEL)]


def test_wrong_usage_is_refused(root, tmp_path):
    for options, message in (
        (["-o", tmp_path / "out"], "Give --model"),
        (["-o", tmp_path / "out", "--rule", "lung.catt"], "PATTERN=BUNDLE"),
        (["-o", tmp_path / "out", "--rule", "a*=", "--rule", "A*=b.catt"], "No slide would get b.catt"),
        (["-o", tmp_path / "out", "--rule", "*=a.catt", "--rule", "b*=b.catt"], "No slide would get b.catt"),
        (["-o", tmp_path / "out", "-m", "a/m.catt", "-m", "b/m.catt"], "have one name"),
        (["-o", tmp_path / "out", "-m", MODEL, "--id-pattern", "S*.svs"], "one pair of parentheses"),
        (["-o", tmp_path / "out", "-m", MODEL, "--id-pattern", "(*).svs"], "not a regular expression"),
        (["-o", root, "-m", MODEL], "cannot be the output"),
        (["-o", tmp_path / "out", "-m", STORED / "bundle-4/image.catt"], "not a bundle for slides"),
    ):
        assert message in cattctl("watch", root, *options, status=2).stderr


def test_a_stored_watcher_knows_what_it_scored(watch, root, state):
    shutil.copytree(STORED / "jobs-1/watch", state)
    (root / "lung").mkdir()
    os.utime(shutil.copy(SLIDE, root / "lung/a.svs"), (10**9, 10**9))
    with watch() as look:
        assert look().keys() == {"a.svs"}


def swap(slide, other):
    """Put another file's bytes in a slide's place, and keep its size and modification time."""
    before = slide.stat()
    assert other.stat().st_size == before.st_size
    slide.write_bytes(other.read_bytes())
    times = before.st_atime_ns, before.st_mtime_ns
    until(lambda: os.utime(slide, ns=times) or slide.stat().st_ctime_ns != before.st_ctime_ns)


def test_a_slide_replaced_by_one_of_the_same_size_and_time_is_scored_again(watch, root, tmp_path):
    scans = [write_slide(tmp_path / f"{seed}.svs", tissue(256, 256, seed), codec=None) for seed in range(3)]
    shutil.copy(scans[0], root / "a.svs")
    with watch() as look:
        jobs = [look()["a.svs"]]
        swap(root / "a.svs", scans[1])
        jobs.append(look()["a.svs"])
        swap(root / "a.svs", scans[1])
        assert not look()
    swap(root / "a.svs", scans[2])  # while the watcher is stopped
    with watch() as look:
        jobs.append(look()["a.svs"])
    assert len({str(job["result"]["top_tiles"]) for job in jobs}) == 3
    assert stored_result(tmp_path / "out/a") == jobs[-1]["result"]


def test_a_stored_watcher_notices_that_a_slide_has_other_bytes(watch, root, state):
    shutil.copytree(STORED / "jobs-1/watch", state)
    (root / "lung").mkdir()
    (root / "lung/a.svs").write_bytes(bytes(SLIDE.stat().st_size))
    os.utime(root / "lung/a.svs", (10**9, 10**9))
    with watch() as look:
        assert reasons(look()["lung/a.svs"]) == ["unreadable"]


def test_the_service_does_not_score_a_slide_that_was_swapped_while_it_waited(client, gated, root, tmp_path):
    first, second = (write_slide(root / f"{seed}.svs", tissue(256, 256, seed), codec=None) for seed in range(2))
    gated.gate.clear()
    job = client.submit(first)
    swap(first, second)
    gated.gate.set()
    assert reasons(client.ended(job)) == ["slide_changed"]


def test_whatever_may_be_a_slide_gets_one_result_or_one_notice(watch, root, tmp_path, caplog):
    for folder in (tmp_path / "archive", root / "deep/store.zarr"):
        folder.mkdir(parents=True)
    shutil.copy(SLIDE, tmp_path / "archive/b.svs")
    links = {"linked": tmp_path / "archive", "x.svs": SLIDE, "y.svs": SLIDE, "dead.svs": "nowhere", "deep/up": root}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (root / "deep/c.isyntax").write_text("of another scanner")
    shutil.copy(SLIDE, root / "deep/.hidden.svs")
    pictures = [f"picture {number:02}.png" for number in range(25)]
    with watch() as look:
        for name in pictures[:-1]:
            (root / name).touch()
        assert look().keys() == {"a.svs", "linked/b.svs", "x.svs", "y.svs", "deep/c.isyntax", "deep/store.zarr"}
        (root / pictures[-1]).touch()
        assert not look()
    for name in ("dead.svs", ".hidden.svs", *pictures):
        assert caplog.text.count(name) == 1, name


def indexed(output):
    with (output / "results.csv").open(encoding="utf-8-sig") as table:
        return {row["slide"]: row["status"] for row in csv.DictReader(table)}


def test_the_index_follows_the_results(watch, root, tmp_path, monkeypatch):
    (root / "lung").mkdir()
    (root / "lung/b.svs").write_text("not a slide")
    with watch() as look:
        look()
        assert indexed(tmp_path / "out") == {"a": "review", "lung/b": "rejected"}
        shutil.copy(SLIDE, root / "lung/b.svs")
        look()
        assert indexed(tmp_path / "out") == {"a": "review", "lung/b": "review"}
        assert "lung/b/report.html" in (tmp_path / "out/index.html").read_text()
        shutil.rmtree(tmp_path / "out/a")
        look()
        assert "a" in indexed(tmp_path / "out")  # since a look that finds nothing new does not search the results
        monkeypatch.setattr(index, "SEARCH_EVERY", 0)
        look()
        assert indexed(tmp_path / "out") == {"lung/b": "review"}


def test_an_index_that_could_not_be_written_is_tried_again_at_the_next_look(watch, tmp_path):
    theirs = [tmp_path / "out" / name for name in TABLES]
    for folder in theirs:
        folder.mkdir(parents=True)
    with watch() as look:
        look()
        theirs[0].rmdir()
        assert not look()
        assert indexed(tmp_path / "out") == {"a": "review"}


@pytest.mark.parametrize("other", ["source", "model"])
def test_the_result_of_another_source_or_model_is_kept(watch, root, tmp_path, other):
    slide = write_slide(tmp_path / "a.svs", tissue(256, 256)) if other == "source" else root / "a.svs"
    cattctl("infer", slide, "-m", MODEL if other == "source" else STORED / "bundle-4/gpu.catt", "-o", tmp_path / "out")
    theirs = stored_result(tmp_path / "out/a")
    with watch() as look:
        assert look()["a.svs"]["folder"] == "a (2)"
        write_slide(root / "a.svs", tissue(384, 384))
        job = look()["a.svs"]
    assert job["folder"] == "a (2)" and stored_result(tmp_path / "out/a (2)") == job["result"]
    assert stored_result(tmp_path / "out/a") == theirs


def test_an_error_that_cannot_be_saved_is_in_the_index(watch, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").touch()  # in the place of the result's folder
    with watch() as look:
        assert look()["a.svs"]["result"]["status"] == "error"
    assert indexed(tmp_path / "out") == {"a": "error"}


def test_a_rescan_under_another_mount_point_replaces_its_own_result(watch, root, tmp_path):
    with watch() as look:
        look()
    moved = root.rename(tmp_path / "moved")
    write_slide(moved / "a.svs", tissue(256, 256))
    with watch(folder=moved) as look:
        assert look()["a.svs"]["result"] == stored_result(tmp_path / "out/a")


BOTH = Rule("*", "m"), Rule("*", "n")


def folders_in(output):
    return sorted(path.parent.relative_to(output).as_posix() for path in output.rglob("result.json"))


def test_rules_of_one_pattern_give_a_slide_a_result_for_each_bundle(watch, root, state, tmp_path):
    out = tmp_path / "out"
    with watch() as look:
        look()
    shutil.copy(SLIDE, root / "b.svs")
    shutil.copy2(root / "b.svs", root / "b.tif")
    with watch(BOTH) as look:
        assert look().keys() == {"b.svs", "b.tif"} and not look()
    expected = ["a", "b (2)/m", "b (2)/n", "b/m", "b/n"]
    assert folders_in(out) == expected
    with (out / "results.csv").open() as file:
        assert sorted(row["slide"] for row in csv.DictReader(file)) == expected

    moved = root.rename(tmp_path / "mounted elsewhere")
    (moved / "b.svs").write_bytes(b"a failed rescan")
    with watch(BOTH, folder=moved) as look:
        assert reasons(look()["b.svs"]) == ["unreadable"]
    assert folders_in(out) == expected
    assert [line["outcome"] for line in audit(state)[5:]] == ["rejected", "rejected"]

    (moved / "a.svs").write_bytes(b"a failed rescan")
    with watch(BOTH, folder=moved) as look:
        look()
    assert folders_in(out) == ["a/m", "a/n", *expected[1:]]


def test_only_the_bundle_that_failed_is_tried_again(watch, state, tmp_path, monkeypatch):
    (tmp_path / "out/a/n/heatmap.png").mkdir(parents=True)
    with watch(BOTH) as look:
        look()
        (tmp_path / "out/a/n/heatmap.png").rmdir()
        monkeypatch.setattr(watcher, "RETRY_AFTER", 0)
        assert look()["a.svs"]["folder"] == "a/n" and not look()
    assert [line["outcome"] for line in audit(state)] == ["review", "error", "review"]
    assert folders_in(tmp_path / "out") == ["a/m", "a/n"]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        (r"(S\d\d-\d{4})_.*", "lung/S26-0007_A1.svs", "S26-0007"),
        (r"(S\d\d-\d{4})_.*", "S26-00071_A1.svs", None),
        (r"(S\d\d-\d{4})_.*", "control for S26-0007_A1.svs", None),
        (r"(S\d\d-\d{4})_.*", "S26-0007_A/other.svs", None),
        (r"lung/(S[\d-]+)/.*", "lung/S26-0007/a.svs", "S26-0007"),
        (r"(\d*)\.svs", ".svs", None),
        (r"(?:(\d+)|x)\.svs", "x.svs", None),
        (r"(.*)\.svs", "Zoë|^~&<b>.svs", "Zoë|^~&<b>"),
        (r"(.*)\.svs", os.fsdecode(b"caf\xe9.svs"), None),
        (r"(.*)\.svs", "7" * 201 + ".svs", None),
    ],
)
def test_a_pattern_gives_an_id_only_if_it_matches_the_whole_name(pattern, path, expected):
    assert ExternalIds(parse_pattern(pattern)).id_for(Path(path), accession="not asked for") == expected


def test_an_id_comes_from_the_accession_number_or_the_name_and_a_slide_with_none_is_said_so(watch, root, caplog):
    shutil.copy(SLIDE, root / "S26-1_A.svs")
    write_dicom(root / "S26-2_A", tissue(128, 128), 0.5, AccessionNumber="S26-3")
    with watch(ids=ExternalIds(parse_pattern(r"(S[\d-]+)_.*"), from_accession=True)) as look:
        jobs = look()
    found = {path: (job["result"]["external_id"], job["accession"]) for path, job in jobs.items()}
    assert found == {"a.svs": (None, None), "S26-1_A.svs": ("S26-1", None), "S26-2_A": ("S26-3", "S26-3")}
    (notice,) = [message for message in caplog.messages if "no external_id" in message]
    assert jobs["a.svs"]["id"] in notice and "S26-3" not in caplog.text


def test_slides_from_before_a_day_are_left_alone(watch, root):
    os.utime(shutil.copy(SLIDE, root / "old.svs"), (10**9, 10**9))
    with watch(since=date(2020, 1, 1)) as look:
        assert look().keys() == {"a.svs"}


def test_the_time_for_which_the_folder_was_away_does_not_count_as_settling(watch, root, tmp_path):
    with watch() as look:
        assert not look(0)
        root.rename(tmp_path / "away")
        with pytest.raises(FileNotFoundError):
            look(30)
        (tmp_path / "away").rename(root)
        assert not look(600) and look(60)
