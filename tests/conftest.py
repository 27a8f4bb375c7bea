"""Settings for every test, and the slides, runs and bundles that the tests share."""

import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

from cattctl import Engine
from cattctl.synthetic import draw_tissue, write_section
from tests.helpers import TILE, cattctl, reseal, retiled, with_narrowest_bands

if not os.environ.get("CATTCTL_TEST_GPU"):
    # Set before Triton or a driver is loaded. Kernels then run on CPU tensors, and a GPU that is there stays unseen.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

# Timings differ from run to run. tests/engine/backends/test_timings.py turns them on, with figures of its own.
os.environ["CATTCTL_TIMING"] = "off"

pytest_plugins = ["tests.fakes.machine", "tests.peers.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # PyTorch's tracer makes millions of short-lived objects

# The tests of one file run in one process, which builds the file's fixtures once. These files start first, and in this
# order, so that the run does not end with one process still at work on a long one.
LONG_FILES = [
    "exporting/test_tensorrt_builds.py",
    "exporting/test_export.py",
    "test_end_to_end.py",
    "kernels/test_kernels.py",
    "training/bags/test_run.py",
    "training/images/test_fit.py",
]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    rank_of = {file: rank for rank, file in enumerate(LONG_FILES)}

    def file_of(item):
        return item.path.relative_to(Path(__file__).parent).as_posix()

    for item in items:
        # SeaweedFS takes seconds to start, so all the tests that use it run in one process.
        group = "seaweedfs" if "session_seaweedfs" in item.fixturenames else file_of(item)
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: rank_of.get(file_of(item), len(rank_of)))


@pytest.fixture(scope="module", autouse=True)
def settle_the_heap():
    """Or every full collection walks all that PyTorch and the earlier tests keep."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    if "CATTCTL_TEST_DATA" not in os.environ:
        pytest.skip("CATTCTL_TEST_DATA is not set")
    return Path(os.environ["CATTCTL_TEST_DATA"])


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Return a folder of this process's own."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session", autouse=True)
def own_cache(home):
    os.environ["CATTCTL_CACHE"] = str(home / "cache")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """Return the folder that all processes of this run of pytest have in common."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def trace_once(common_folder):
    """Share ONNX traces among the test processes, if the tests that were collected export anything."""
    if "cattctl.exporting.convert" in sys.modules:
        from tests import traces

        traces.share(common_folder / "traces")


@pytest.fixture(scope="session")
def build_once(common_folder):
    """Return `build_once(name, write)`, which gives the path of a file or folder that all test processes share.

    The first process to ask calls `write(path)` while the others wait. No test may change what it wrote.
    CATTCTL_TEST_FIXTURES names a folder that keeps these files between runs, even if the code has changed.
    """
    folder = Path(os.environ.get("CATTCTL_TEST_FIXTURES") or common_folder / "shared")

    def build(name, write):
        path = folder / name / name
        done = folder / f"{name}.done"
        with FileLock(folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(path.parent, ignore_errors=True)  # what a failed attempt left
                path.parent.mkdir()
                write(path)
                done.touch()
        return path

    folder.mkdir(parents=True, exist_ok=True)
    return build


def export_without_plans(run, path, *targets):
    """Export as a machine without TensorRT does, which leaves the plans to the bundle's first use."""
    with pytest.MonkeyPatch.context() as patch:
        for package in ("tensorrt", "tensorrt_rtx"):
            patch.setitem(sys.modules, package, None)
        cattctl("export", run, *(f"--target={target}" for target in targets), "-o", path)


@pytest.fixture(scope="session")
def weights(build_once):
    """Return a tiny ResNet's random weights. Drawn lesions are plain enough for it, and nothing is downloaded."""

    def write(path):
        import timm
        import torch
        from safetensors.torch import save_file

        torch.manual_seed(0)
        network = timm.create_model("test_resnet", num_classes=0, zero_init_last=False)
        tiles = np.stack([draw_tissue(np.random.default_rng(n), TILE, crowded=n % 2 == 1) for n in range(64)])
        torch.optim.swa_utils.update_bn([torch.tensor(tiles).permute(0, 3, 1, 2) / 127.5 - 1], network)
        save_file(network.state_dict(), path)

    return build_once("tiny.safetensors", write)


@pytest.fixture(scope="session")
def tiny(weights):
    """Return the flags that choose the tiny encoder."""
    return "--extractor", "timm:test_resnet", "--weights", weights, "--tile-size", TILE


@pytest.fixture(scope="session")
def cohort(build_once):
    """Return a folder of 24 slides and labels.csv. The odd ones have a lesion."""

    def write(folder):
        folder.mkdir()
        for number in range(24):
            write_section(folder / f"s{number:02}.svs", np.random.default_rng(number), lesion=number % 2 == 1, side=512)
        rows = (f"s{number:02},p{number // 2},{['normal', 'tumour'][number % 2]}\n" for number in range(24))
        (folder / "labels.csv").write_text("slide_id,patient_id,label\n" + "".join(rows))

    return build_once("cohort", write)


@pytest.fixture(scope="session")
def slide(build_once):
    """Return a slide with a lesion, which no model has seen."""
    rng = np.random.default_rng(101)
    return build_once("case 7.1.svs", lambda path: write_section(path, rng, lesion=True, side=512))


@pytest.fixture(scope="session")
def run(build_once, cohort, tiny):
    command = "train", cohort / "labels.csv", "--slides", cohort, *tiny, "--folds", 3, "--members", 4
    return build_once("run", lambda path: cattctl(*command, "-o", path))


@pytest.fixture(scope="session")
def bundle(build_once, run):
    return build_once("tiny.catt", lambda path: cattctl("export", run, "-o", path))


@pytest.fixture(scope="session")
def engine(bundle):
    with Engine(bundle, precision="fp32") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def coarse_bundle(build_once, bundle):
    """Return a bundle whose tiles span 128 microns, as a real model's do, so a few megapixels make a section."""
    return build_once("coarse.catt", lambda path: retiled(bundle, path, TILE, 2.0))


@pytest.fixture(scope="session")
def coarse(coarse_bundle):
    with Engine(coarse_bundle, precision="fp32", isolate=True) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def gpu_bundle(build_once, run):
    def write(path):
        exported = path.parent / "as exported" / path.name
        export_without_plans(run, exported, "tensorrt", "torch")
        reseal(exported, path, with_narrowest_bands)

    return build_once("gpu.catt", write)


@pytest.fixture(scope="session")
def frames(build_once):
    from tests import images

    return build_once("frames", images.write_frames)


@pytest.fixture(scope="session")
def train_frames(build_once, frames):
    """Return the command that trains on the frames, without its output."""
    from tests import images

    weights = build_once("vit.safetensors", images.write_backbone)
    backbone = "--backbone", "smallest_vit", "--weights", weights, "--image-size", images.SIZE
    return "train", frames / "labels.csv", "--images", frames, *backbone


@pytest.fixture(scope="session")
def image_run(build_once, train_frames):
    command = *train_frames, "--freeze-backbone", "--folds", 2, "--batch-size", 8
    return build_once("image run", lambda path: cattctl(*command, "-o", path))


@pytest.fixture(scope="session")
def image_bundle(build_once, image_run):
    return build_once("frames.catt", lambda path: export_without_plans(image_run, path, "cpu", "tensorrt", "torch"))


@pytest.fixture(scope="module")
def browser():
    """Chromium. It lasts for one module, since Playwright keeps the thread's event loop meanwhile."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # so that it can reach no other host
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)
