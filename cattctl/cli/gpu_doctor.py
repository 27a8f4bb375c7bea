"""What `cattctl doctor` says of GPUs and their packages. Each lack comes with its remedy."""

import os
import shutil
from importlib import metadata

from cattctl.engine.backends import NEEDS, is_installed, is_present, missing_package, open_backend
from cattctl.engine.backends.devices import Device, find_gpus
from cattctl.errors import CattctlError, GpuError

# Packages that install the same files.
CLASHES = (("onnxruntime", "onnxruntime-gpu"), ("tensorrt-cu12", "tensorrt-cu13"), ("triton", "pytorch-triton"))
FOR_CUDA_13 = ("tensorrt-cu13", "tensorrt-rtx-cu13")


def gpu_fields() -> list[tuple[str, str]]:
    try:
        gpus = find_gpus()
        fields = [("Driver", f"ok: for CUDA {gpus[0].driver}")]
    except GpuError as error:
        remedy = "If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container with --gpus all"
        gpus, fields = [], [("GPU", f"none: {error}. {remedy}")]
    fields += [(str(gpu), f"{gpu.name}, capability {gpu.capability}, {gpu.memory / 2**30:.0f} GiB") for gpu in gpus]
    fields += [(f"{name} backend", _backend(name, gpus)) for name in ("tensorrt", "torch", "cuda")]
    triton = f"ok: {version('triton')}" if is_installed("triton") else f"not installed: {NEEDS['torch'][1]}"
    if is_installed("triton") and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        triton = "installed, but nothing can be fused: install gcc and Python's headers"
    return [*fields, ("Triton", triton), *(("Clashes", clash) for clash in _clashes(gpus) or ["none"])]


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _backend(name: str, gpus: list[Device]) -> str:
    if not is_present(name):
        return f"not installed ({missing_package(name) or 'the CUDA provider'} is missing): {NEEDS[name][1]}"
    if not gpus:
        packages = {"tensorrt": ("tensorrt", "tensorrt-rtx"), "torch": ("torch",), "cuda": ("onnxruntime-gpu",)}[name]
        found = next((f"{package} {version(package)}" for package in packages if version(package)), "installed")
        return f"{found}, with no GPU to run on"
    try:
        (backend := open_backend(name, gpus[0])).close()
    except CattctlError as error:
        return f"fails: {error}"
    return f"starts: {backend.version}. Check a bundle on it with `cattctl verify`"


def _clashes(gpus: list[Device]) -> list[str]:
    pairs = (pair for pair in CLASHES if all(map(version, pair)))
    found = [f"{one} and {other} overwrite each other: uninstall both, then install one" for one, other in pairs]
    if version("tensorrt") and version("tensorrt-rtx"):
        found.append("tensorrt is used in place of tensorrt-rtx: uninstall the one that you do not want")
    if gpus and float(gpus[0].driver) < 13:
        newer = filter(version, FOR_CUDA_13)
        found += [f"{name} needs a driver for CUDA 13: update it, or install {name[:-1]}2" for name in newer]
    return found
