"""The package as a hospital gets it: outside the checkout, without PyTorch, and scoring with no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def call(*command, check=True, cwd="/", **environment):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=os.environ | environment
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "cattctl", folder / "cattctl", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    call(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv"))
    return folder / "bin"


def install(scripts, what, **environment):
    call(scripts / "pip", "uninstall", "--yes", "cattctl")
    call(scripts / "pip", "install", "--no-compile", what, **environment)


def score(scripts, slide, bundle, *prefix):
    return json.loads(call(*prefix, scripts / "cattctl", "infer", slide, "--model", bundle, "--json").stdout)


def test_a_wheel_scores_without_pytorch_and_names_the_extra_for_training(
    scripts, source, bundle, slide, cohort, tmp_path
):
    call(scripts / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    install(scripts, next(tmp_path.glob("*.whl")))
    assert call(scripts / "python", "-c", "import torch", check=False).returncode
    runtime = score(scripts, slide, bundle)["runtime"]
    assert (runtime["reader"], runtime["precision"]) == ("native", "int8")
    assert (
        "auc"
        in call(
            scripts / "cattctl",
            "evaluate",
            cohort / "labels.csv",
            "--slides",
            cohort,
            "-m",
            bundle,
            "--include-training",
        ).stdout
    )
    assert ".[train]" in call(scripts / "cattctl", "demo", "-o", tmp_path / "demo", check=False).stderr


def test_row_29_a_git_install_scores_with_no_network(scripts, source, bundle, slide):
    if not shutil.which("unshare") or call(*NO_NETWORK, "true", check=False).returncode:
        pytest.skip("this machine cannot make a network namespace")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test"],
    ):
        call("git", *words, cwd=source)
    install(scripts, f"git+file://{source}")
    assert score(scripts, slide, bundle, *NO_NETWORK)["runtime"]["reader"] == "native"


def test_without_a_compiler_the_install_works_through_openslide(scripts, source, bundle, slide):
    install(scripts, source, CC="false")
    assert score(scripts, slide, bundle)["runtime"]["reader"] == "openslide"
    assert "Install a C compiler" in call(scripts / "cattctl", "doctor").stdout
