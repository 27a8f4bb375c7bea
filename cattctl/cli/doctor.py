"""`cattctl doctor`."""

import platform
from collections import defaultdict
from contextlib import closing

import click

from cattctl.cli.console import print_fields
from cattctl.cli.gpu_doctor import gpu_fields, version
from cattctl.engine.backends import open_backend, timings
from cattctl.engine.backends.table import BackendEntry, cpu_backends
from cattctl.engine.slides import compiled
from cattctl.errors import EXTRAS, CattctlError, is_installed
from cattctl.limits import usable_cores
from cattctl.version import VERSION

# Each line's name, its extra, and what that is for.
OPTIONAL_PARTS = [
    ("Service", "serve", "for the HTTP service and its worklist"),
    ("S3", "s3", "for slides in a bucket"),
    ("DICOM outputs", "dicom", "for results as DICOM files"),
    ("Archive", "archive", "for DICOMweb and C-STORE"),
    ("HL7", "hl7", "for a laboratory system's orders and results"),
    ("Video", "video", "for endoscopy videos"),
]


@click.command()
def doctor() -> None:
    """Say what this install can do, and how to mend what it cannot.

    The exit status is 1 if it cannot score slides.
    """
    checks = {"OpenSlide": _openslide(), "ONNX Runtime": _onnxruntime()}
    print_fields(
        [
            ("cattctl", f"{VERSION} on Python {platform.python_version()}"),
            ("Machine", f"{platform.system()} {platform.machine()}, {usable_cores()} cores"),
            ("C core", _core()),
            *((name, text) for name, (text, _) in checks.items()),
            *((f"{entry.name} backend", _cpu_backend(entry)) for entry in cpu_backends("fp32")[1:]),
            *_timing_fields(),
            *((name, _extra(extra, purpose)) for name, extra, purpose in OPTIONAL_PARTS),
            ("Training", _training()),
            *gpu_fields(),
        ]
    )
    if not all(works for _, works in checks.values()):
        raise click.exceptions.Exit(1)


def _core() -> str:
    if compiled.core:
        return "ok: the native reader takes JPEG tiles of SVS, NDPI and tiled TIFF"
    return f"missing ({compiled.core_problem}): the slower openslide reader stands in for it. {compiled.REMEDY}"


def _openslide() -> tuple[str, bool]:
    try:
        import openslide
    except (ImportError, OSError) as error:
        return f"missing ({error}): pip install openslide-python openslide-bin", False
    return f"ok: {openslide.__library_version__}", True


def _onnxruntime() -> tuple[str, bool]:
    try:
        import onnxruntime
    except ImportError as error:
        return f"missing ({error}): pip install onnxruntime", False
    if version("onnxruntime") and version("onnxruntime-gpu"):
        return "installed twice: see Clashes", False
    return f"ok: {onnxruntime.__version__}, with {', '.join(onnxruntime.get_available_providers())}", True


def _cpu_backend(entry: BackendEntry) -> str:
    """Describe a backend that the CPU may have beside ONNX Runtime."""
    if entry.missing():
        return f"not installed. It is faster on most CPUs: {entry.install}"
    try:
        with closing(open_backend(entry.name)) as backend:
            backend.probe()
    except CattctlError as error:
        return f"fails: {error}"
    return f"ok: {backend.version} ran a test convolution. On this CPU it runs {', '.join(backend.runs)}"


def _timing_fields() -> list[tuple[str, str]]:
    """Return a line for each encoder that `auto` has timed on this machine."""
    if not timings.is_switched_on():
        return [("Timings", f"off: with {timings.SWITCH}=off, `auto` takes the first backend, in the fewest bits")]
    groups = defaultdict[tuple[str, int, int], list[timings.Timing]](list)
    for timing in sorted(timings.remembered(), key=lambda timing: timing.seconds):
        groups[timing.encoder_digest, timing.batch_size, timing.threads].append(timing)
    if not groups:
        return [("Timings", "none yet: `auto` times a bundle's encoder when it first loads it")]
    fields = [("Timings", f"in ms a tile. To take them again, delete {timings.folder()}")]
    for (_, batch_size, threads), group in groups.items():
        figures = ", ".join(f"{timing.backend} {timing.precision} {1000 * timing.seconds:.3g}" for timing in group)
        cores = "one core" if threads == 1 else f"{threads} cores"
        fields.append((group[0].encoder, f"{figures} (batches of {batch_size} on {cores})"))
    return fields


def _extra(extra: str, purpose: str) -> str:
    modules = EXTRAS[extra]
    if not all(map(is_installed, modules)):
        return f'not installed, and needed only {purpose}: pip install ".[{extra}]"'
    return "ok: " + ", ".join(f"{module} {version(module)}" for module in modules)


def _training() -> str:
    versions = {name: version(name) for name in ("torch", "timm", "onnx", "onnxscript")}
    if all(versions.values()):
        return "ok: " + ", ".join(f"{name} {version}" for name, version in versions.items())
    return 'not installed, and not needed to score slides. For train, export and demo: pip install ".[train]"'
