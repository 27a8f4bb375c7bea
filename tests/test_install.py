"""The package as a hospital gets it: a repaired wheel, with no compiler, no PyTorch and no network."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from cattctl import Engine

ROOT = Path(__file__).parent.parent
CHECK = ROOT / "deploy/wheel/check.py"  # what cibuildwheel runs on each wheel
NO_NETWORK = [shutil.which("unshare"), "--map-root-user", "--net"]


def call(*command, check=True, cwd="/", **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | settings
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def copy_source(folder):
    shutil.copytree(ROOT / "cattctl", folder / "cattctl", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


class Environment:
    """A new virtual environment. pip builds the wheels, and uv, which is quicker, installs them with what they need."""

    def __init__(self, folder):
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python = folder / "bin/python"
        self.cattctl = folder / "bin/cattctl"
        self._installed = None

    def install(self, wheel):
        if wheel != self._installed:
            flags = "--python", self.python, "--only-binary", ":all:", "--reinstall-package", "cattctl"
            call(find_uv_bin(), "pip", "install", *flags, wheel)
        self._installed = wheel

    def infer(self, *arguments, prefix=()):
        """Run `infer` with nothing but this environment on the PATH."""
        return call(*prefix, self.cattctl, "infer", *arguments, "--json", PATH=str(self.python.parent))

    def score(self, slide, bundle, *flags, prefix=()):
        return json.loads(self.infer(slide, "--model", bundle, *flags, prefix=prefix).stdout)


def build_wheel(source, folder, **settings):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source, **settings)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv"))


@pytest.fixture(scope="module")
def wheel_from_git(tmp_path_factory):
    """Return a wheel that is built and repaired as `make wheel` does it, but from a git address."""
    if sys.platform != "linux":
        pytest.skip("auditwheel runs only on Linux")
    source = copy_source(tmp_path_factory.mktemp("source"))
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=source)
    built = build_wheel(f"git+file://{source}", tmp_path_factory.mktemp("built"), CATTCTL_REQUIRE_CORE="1")
    folder = tmp_path_factory.mktemp("repaired")
    with_patchelf = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    call(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder, built, PATH=with_patchelf)
    (wheel,) = folder.glob("*-abi3-manylinux*.whl")
    return wheel


def test_the_wheel_holds_every_file_of_the_package_and_the_licences(wheel_from_git, tmp_path):
    files = {path.relative_to(tmp_path) for path in (copy_source(tmp_path) / "cattctl").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel_from_git) as wheel:
        held = set(map(Path, wheel.namelist()))
    assert files - held == set()
    licences = {path.name for path in held if path.parts[0].endswith(".dist-info")}
    assert licences > {"LICENSE", "LICENSE-libjpeg-turbo.txt"}


def test_the_wheel_uses_its_own_libjpeg(environment, wheel_from_git):
    environment.install(wheel_from_git)
    assert call(environment.python, CHECK).stderr == ""


def test_the_wheel_scores_a_real_slide_as_the_source_does(environment, wheel_from_git, bundle, data):
    slide = data / "slides/cmu_small_region.svs"
    environment.install(wheel_from_git)
    found = environment.score(slide, bundle, "--backend", "cpu", "--precision", "fp32")
    with Engine(bundle, backend="cpu", precision="fp32") as engine:
        expected = engine.infer(slide)
    assert (found["runtime"]["reader"], found["tiles"]) == ("native", expected.tiles)
    assert found["probabilities"] == pytest.approx(expected.probabilities, abs=1e-6)
    assert [(tile["x"], tile["y"]) for tile in found["top_tiles"]] == [(tile.x, tile.y) for tile in expected.top_tiles]


def test_a_wheel_scores_without_pytorch_and_names_the_extra_for_training(
    environment, wheel_from_git, bundle, cohort, tmp_path
):
    environment.install(wheel_from_git)
    assert call(environment.python, "-c", "import torch", check=False).returncode
    runtime = environment.score(cohort / "s00.svs", bundle)["runtime"]  # far from any threshold, so INT8 decides
    assert (runtime["reader"], runtime["precision"]) == ("native", "int8")
    evaluate = "evaluate", cohort / "labels.csv", "--slides", cohort, "-m", bundle, "--include-training"
    assert "auc" in call(environment.cattctl, *evaluate).stdout
    assert ".[train]" in call(environment.cattctl, "demo", "-o", tmp_path / "demo", check=False).stderr


def test_row_29_a_git_install_scores_with_no_network(environment, wheel_from_git, bundle, slide):
    if not NO_NETWORK[0] or call(*NO_NETWORK, "true", check=False).returncode:
        pytest.skip("this machine cannot make a network namespace")
    environment.install(wheel_from_git)
    assert environment.score(slide, bundle, prefix=NO_NETWORK)["runtime"]["reader"] == "native"


def test_without_a_compiler_the_install_works_through_openslide_and_says_so_once(environment, bundle, cohort, tmp_path):
    environment.install(build_wheel(copy_source(tmp_path / "source"), tmp_path / "wheel", CC="false"))
    done = environment.infer(cohort / "s00.svs", cohort / "s01.svs", "--model", bundle)
    assert [json.loads(line)["runtime"]["reader"] for line in done.stdout.splitlines()] == ["openslide"] * 2
    assert done.stderr.count("install a C compiler") == 1
    described = call(environment.cattctl, "doctor").stdout
    assert "install a C compiler" in described
    assert all(f'pip install ".[{extra}]"' in described for extra in ("serve", "s3", "archive", "hl7"))
    assert "no C core" in call(environment.python, CHECK, check=False).stderr


def test_a_wheel_for_other_machines_is_not_built_without_the_core(tmp_path):
    command = sys.executable, "setup.py", "build_ext"
    done = call(*command, cwd=copy_source(tmp_path), check=False, CC="false", CATTCTL_REQUIRE_CORE="1")
    assert done.returncode
    assert "false" in done.stderr.splitlines()[-1]


def test_a_core_with_the_headers_of_another_libjpeg_counts_as_missing(tmp_path):
    """That happens beside conda's libjpeg. Such a core would call every tile damaged."""
    (tmp_path / "jpeglib.h").write_text(
        "#include_next <jpeglib.h>\n#undef JPEG_LIB_VERSION\n#define JPEG_LIB_VERSION 90\n"
    )
    source = copy_source(tmp_path / "source")
    call(sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, cwd=source, CPPFLAGS=f"-I{tmp_path}")
    problem = call(sys.executable, "-c", "import _core", cwd=tmp_path / "cattctl/engine/slides", check=False).stderr
    assert "ImportError: Wrong JPEG library version" in problem
