import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from cattctl import slides_in
from cattctl.service import settling, watcher
from cattctl.service.rules import Rule
from cattctl.service.scorer import Scorer
from cattctl.service.store import Store
from tests.formats import write_dicom
from tests.helpers import cattctl, tissue, write_slide
from tests.service.parts import MODEL, ROOT, SLIDE, STORED, audit, reasons, sha256, until


@pytest.fixture
def watch(gated, root, state, tmp_path, monkeypatch):
    """Gives a function that looks after each of some pauses, on a clock of its own, and gives the jobs that ended."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(settling, "time", clock)

    @contextmanager
    def watching(rules=(Rule("*", "m"),), folder=root, output=tmp_path / "out"):  # noqa: B008
        ended, scorer = [], Scorer({"m": gated, "n": gated}, folder, output)
        with closing(Store(state / watcher.DATABASE)) as store:
            eyes = watcher.Watcher(store, scorer, rules, 60, ended.append)

            def look(*pauses):
                ended.clear()
                before = store._count("1")
                for pause in pauses or (0, 60):
                    clock.now += pause
                    eyes.look()
                until(lambda: len(ended) == store._count("1") - before)
                return {job["path"]: job | {"model": store.latest(id=job["id"]).model} for job in ended}

            with eyes.runner:
                yield look

    return watching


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
        assert not look(60) and look(60)["a.svs"]["result"]["status"] == "ok"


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


def regrouped(folder):
    result = json.loads((folder / "result.json").read_text())
    return reasons({"result": result}) == ["regrouped"] and not list(folder.glob("dicom/*"))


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
    monkeypatch.setenv("CATTCTL_MODEL", str(STORED / "format-2/model.catt"))
    with ExitStack() as stack:
        receiver = start(ROOT / "examples/receive_results.py", "0", tmp_path / "inbox")
        options = "--rule", f"a.*={MODEL}", "--settle", "0.1", "--callback", receiver.stdout.readline().split()[-1]
        watching = start("-c", base, "watch", root, "-o", tmp_path / "out", *options)
        job = json.loads(watching.stdout.readline())
        assert job["path"] == "a.svs" and receiver.stdout.readline() == "a ok tumour\n"
        watching.terminate()
        assert watching.wait(60) == 0
    assert json.loads((tmp_path / f"inbox/{job['id']}.json").read_text()) == job
    assert [line["model_sha256"] for line in audit(tmp_path / "out/.cattctl")] == [sha256(MODEL)]


def test_wrong_usage_is_refused(root, tmp_path):
    for options, message in (
        (["-o", tmp_path / "out"], "Give --model"),
        (["-o", tmp_path / "out", "--rule", "lung.catt"], "PATTERN=BUNDLE"),
        (["-o", root, "-m", MODEL], "cannot be the output"),
        (["-o", tmp_path / "out", "-m", next(STORED.glob("*/images/model.catt"))], "not a bundle for slides"),
    ):
        assert message in cattctl("watch", root, *options, status=2).stderr


def test_a_stored_watcher_knows_what_it_scored(watch, root, state):
    shutil.copytree(STORED / "service-1/watch", state)
    (root / "lung").mkdir()
    os.utime(shutil.copy(SLIDE, root / "lung/a.svs"), (10**9, 10**9))
    with watch() as look:
        assert look().keys() == {"a.svs"}
