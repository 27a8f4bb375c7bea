"""The manual's links lead somewhere, its flags exist, and the README's commands run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import click
import httpx
import pytest
from PIL import Image

from benchmarks.service import until
from cattctl.cli import main
from tests.helpers import cattctl

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def code_blocks(text, language):
    return [code for found, code in CODE_BLOCK.findall(text) if found == language]


def shell_commands(text):
    """Return the words of each line in the text's shell blocks."""
    lines = "".join(code_blocks(text, "sh")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words for words in commands if words]


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the page's links to files of the project."""
    return re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))


def leads_somewhere(link, source, folder):
    path, _, anchor = link.partition("#")
    target = folder / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_each_link_leads_to_a_file_and_its_heading(page):
    assert [link for link in links(page) if not leads_somewhere(link, page, page.parent)] == []


def test_a_link_to_a_missing_file_or_heading_is_noticed():
    assert leads_somewhere("docs/install.md#the-c-core", README, ROOT)
    assert not leads_somewhere("docs/install.md#the-d-core", README, ROOT)
    assert not leads_somewhere("docs/uninstall.md", README, ROOT)


def test_the_index_lists_every_page():
    listed = {(INDEX.parent / link).resolve() for link in links(INDEX)}
    assert set(PAGES) - listed == {README, INDEX}


def test_each_page_that_the_code_names_exists():
    folders = ("cattctl", "benchmarks", "deploy", "examples", "tests")
    suffixes = {".py", ".c", ".h", ".html", ".json", ".toml", ".service"}
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    named = [
        (source, link)
        for source in sources
        if source != Path(__file__) and not source.is_relative_to(ROOT / "tests/stored")
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source.read_text("utf-8"))
    ]
    assert named
    assert [(source, link) for source, link in named if not leads_somewhere(link, source, ROOT)] == []


@each_page
def test_each_file_of_the_project_that_a_page_names_exists(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/.])(?:cattctl|tests|examples|deploy)/[\w/.-]*\w", text)
    modules = re.findall(r"python -m (benchmarks[\w.]*)", text)
    paths += [module.replace(".", "/") for module in modules]
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()] == []


def flags_of(command):
    parameters = command.get_params(click.Context(command))
    return {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}


@each_page
def test_each_flag_that_a_page_shows_exists(page):
    for words in shell_commands(page.read_text("utf-8")):
        if words[0] == "cattctl":
            shown = set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", " ".join(words)))
            assert shown <= flags_of(main.commands[words[1]]), words
    known = flags_of(main).union(*map(flags_of, main.commands.values()))
    benchmarks = "".join(path.read_text("utf-8") for path in (ROOT / "benchmarks").rglob("*.py"))
    of_benchmarks = re.findall(r'"(--[a-z-]+)"', benchmarks)
    of_other_programs = {"--disable-usage-stats", "--resources", "--gpus", *of_benchmarks}
    assert set(re.findall(r"`(--[a-z][a-z0-9-]*)", prose(page))) - known <= of_other_programs


def readme_section(heading):
    sections = README.read_text("utf-8").split("\n## ")
    (section,) = [section for section in sections if section.startswith(heading)]
    return section


def readme_commands(heading):
    """Return the arguments of each cattctl command under one of the README's headings."""
    return [words[1:] for words in shell_commands(readme_section(heading)) if words[0] == "cattctl"]


def test_the_readme_shows_no_command_that_these_tests_leave_out():
    """`make` and `pip` are too slow to run again here. test_install.py and test_end_to_end.py do what they do."""
    commands = shell_commands(README.read_text("utf-8"))
    assert {words[0] for words in commands} == {"make", "pip", "cattctl"}

    targets = [words[1] for words in commands if words[0] == "make"]
    assert subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True).returncode == 0

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    installable = [["pip", "install", "."], *(["pip", "install", f".[{extra}]"] for extra in extras)]
    assert all(words in installable for words in commands if words[0] == "pip")

    headings = ("Your own slides", "In the laboratory", "Your own endoscopy images")
    tested = [arguments for heading in headings for arguments in readme_commands(heading)]
    assert tested == [words[1:] for words in commands if words[0] == "cattctl"]


def test_the_readme_trains_exports_and_scores_slides(cohort, slide, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("slides").symlink_to(cohort)
    shutil.copy(cohort / "labels.csv", "labels.csv")
    shutil.copy(slide, "slide.svs")

    # The added flags make the commands quick, and keep them from downloading an encoder.
    train, export, infer = readme_commands("Your own slides")
    cattctl(*train, *tiny, "--folds", 0, "--members", 1)
    cattctl(*export, "--precision", "fp32")
    cattctl(*infer)
    result = json.loads(Path("out/slide/result.json").read_text())
    assert result["prediction"] == "tumour"
    assert Path("out/slide/report.html").exists()

    (python,) = code_blocks(readme_section("Your own slides"), "python")
    exec(python, {})
    assert capsys.readouterr().out.startswith(f"{result['status']} tumour {{'normal': ")

    (shown,) = code_blocks(readme_section("What you get"), "json")
    assert set(json.loads(shown)) <= set(result)


def test_the_readme_trains_exports_and_scores_images(frames, train_frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frames").symlink_to(frames)
    shutil.copy(frames / "labels.csv", "frames.csv")
    with Image.open(frames / "f00.png") as frame:
        frame.save("frame.jpg")

    train, export, infer = readme_commands("Your own endoscopy images")
    tiny_backbone = train_frames[train_frames.index("--backbone") :]
    cattctl(*train, *tiny_backbone, "--folds", 0, "--epochs", 1)
    cattctl(*export, "--precision", "fp32")
    cattctl(*infer)
    assert {path.stem for path in Path("out/frame/maps").iterdir()} == {"red", "green", "blue"}


@contextmanager
def running(arguments, folder):
    """Run a command that never ends, and yield the file that holds its notices."""
    log = folder / f"{arguments[0]}.log"
    environment = {name: value for name, value in os.environ.items() if name != "CATTCTL_TOKEN"}
    command = [sys.executable, "-m", "cattctl", *arguments]
    with log.open("w") as notices, subprocess.Popen(command, cwd=folder, stderr=notices, env=environment) as process:
        try:
            yield log
        finally:
            process.terminate()


def test_the_readme_watches_a_folder_and_serves_jobs(bundle, slide, tmp_path):
    shutil.copy(bundle, tmp_path / "model.catt")
    for name in ("scans", "slides"):
        (tmp_path / name).mkdir()
        shutil.copy(slide, tmp_path / name / "a.svs")

    watch, serve = readme_commands("In the laboratory")
    with running([*watch, "--settle", "0.2"], tmp_path), running([*serve, "--port", "0"], tmp_path) as log:
        address = until(lambda: re.search(r"Listening.*?(http://[\d.]+:\d+)", log.read_text()), seconds=60)[1]
        token = (tmp_path / "cattctl-state/token").read_text().strip()
        with httpx.Client(base_url=address, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as client:
            job = client.post("/v1/jobs", json={"path": "a.svs"}, timeout=60).json()
            served = until(lambda: client.get(f"/v1/jobs/{job['id']}", timeout=60).json()["result"], seconds=60)
        until((tmp_path / "out/a/result.json").exists, seconds=60)
    watched = json.loads((tmp_path / "out/a/result.json").read_text())
    assert served["prediction"] == watched["prediction"] == "tumour"
