"""The audit log: a line of JSON for each job that ends. It takes no text that a client or a scanner chose."""

import json
import os
import platform
import time
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from cattctl import __version__
from cattctl.service.job import Job, iso_time
from cattctl.service.state import private_opener

FORMAT = 1
LIBRARIES = (
    "onnxruntime",
    "onnxruntime-gpu",
    "openslide-bin",
    "openvino",
    "tensorrt",
    "tensorrt-rtx",
    "torch",
    "triton",
)


def line_for(job: Job) -> str:
    """Return the log's line for a job that has ended."""
    result = job.result or {}
    entry = {
        "format": FORMAT,
        "time": iso_time(job.finished or time.time()),
        "job": job.id,
        "submitter": job.submitter,
        "outcome": job.outcome,
        "reasons": job.codes,  # their messages may quote a file's name
        "slide_sha256": job.sha256,
        "model_sha256": result.get("model", {}).get("sha256") or None,
        "prediction": result.get("prediction"),
        "probabilities": result.get("probabilities"),
        **{name: result[name] for name in ("value", "interval", "risk") if result.get(name) is not None},
        "tiles": result.get("tiles"),
        "tiles_scored": result.get("tiles_scored"),
        "runtime": result.get("runtime"),
        "device": result.get("device"),
        "versions": _versions(),
    }
    return json.dumps(entry)


def append(path: Path, line: str) -> None:
    """Add a line to the log, and wait until it is on the disk.

    This is safe to repeat after a crash: a line that is already the last is not added, and a torn one is ended first.
    """
    data = f"{line}\n".encode()
    with open(path, "ab+", opener=private_opener) as file:  # opened each time, so that the log can be rotated
        file.seek(max(0, file.tell() - len(data)))
        tail = file.read()
        if tail != data:
            is_torn = tail and not tail.endswith(b"\n")
            file.write(b"\n" + data if is_torn else data)
            file.flush()
        os.fsync(file.fileno())


@cache
def _versions() -> dict[str, str]:
    installed = {name: package.version for name in LIBRARIES for package in distributions(name=name)}
    return {"cattctl": __version__, "python": platform.python_version(), **installed}
