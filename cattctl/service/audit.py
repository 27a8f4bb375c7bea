"""The audit log: a line of JSON for each job that ends. It takes no text that a user or a scanner chose."""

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
LIBRARIES = ("onnxruntime", "onnxruntime-gpu", "openslide-bin", "tensorrt", "tensorrt-rtx", "torch", "triton")


def line_for(job: Job) -> str:
    result = job.result or {}
    return json.dumps(
        {
            "format": FORMAT,
            "time": iso_time(job.finished or time.time()),
            "job": job.id,
            "outcome": job.outcome,
            "reasons": job.codes,  # their messages may quote a file's name
            "slide_sha256": job.sha256,
            "model_sha256": result.get("model", {}).get("sha256") or None,
            **{name: result.get(name) for name in ("prediction", "probabilities", "runtime", "device")},
            "versions": _versions(),
        }
    )


def append(path: Path, line: str) -> None:
    """Safe to repeat after a crash: a line that is already the last is not added, and a torn one is ended first."""
    data = f"{line}\n".encode()
    with open(path, "ab+", opener=private_opener) as file:  # each time, so that the log can be rotated
        file.seek(max(0, file.tell() - len(data)))
        if (tail := file.read()) != data:
            file.write(data if tail[-1:] in (b"", b"\n") else b"\n" + data)
            file.flush()
        os.fsync(file.fileno())


@cache
def _versions() -> dict[str, str]:
    found = {name: package.version for name in LIBRARIES for package in distributions(name=name)}
    return {"cattctl": __version__, "python": platform.python_version(), **found}
