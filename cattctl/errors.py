"""The failures that cattctl expects, and the checks that many packages share. Each message names its cause."""

import threading
from collections.abc import Sequence
from importlib.util import find_spec

# The modules that each extra of pyproject.toml is known by.
EXTRAS = {
    "train": ("torch", "torchvision", "timm", "onnx", "onnxscript", "safetensors", "huggingface_hub"),
    "serve": ("fastapi", "uvicorn", "prometheus_client", "itsdangerous"),
    "s3": ("botocore",),
    "archive": ("dicomweb_client", "pynetdicom", "highdicom"),
    "hl7": ("hl7apy",),
    "dicom": ("highdicom",),
    "ray": ("ray",),
    "video": ("av",),
}


class CattctlError(Exception):
    """A bundle, table, run or setting cannot be used."""


class UsageError(CattctlError):
    """The caller's settings are wrong, or contradict each other. The command line exits with status 2."""


class Cancelled(CattctlError):
    """The caller set the `cancel` event."""


class GpuError(CattctlError):
    """The GPU, its driver or a library that runs on it failed."""


class OutOfGpuMemory(GpuError, MemoryError):
    """The GPU is full. Less work at a time may still fit."""


class _ReasonError(CattctlError):
    """An error whose code and message become the reason in a result."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Rejected(_ReasonError):
    """This input cannot be scored by this model. `code` is the reason code of its result."""


class StoreError(_ReasonError):
    """A slide cannot be had from an S3 or DICOMweb store. `code` is the reason code of its result.

    Its message holds no address, no credentials, and nothing that a server sent.
    """

    UNASKED = ("store_down", "store_refused")  # the codes that say nothing of the slide itself

    @property
    def may_pass(self) -> bool:
        """Whether trying again may help. The result is then an `error`, and otherwise `rejected`."""
        return self.code in (*self.UNASKED, "slide_changed", "incomplete_series", "no_room")


class DecoderFailed(CattctlError):
    """The process that read a slide crashed or hung."""


def check_cancelled(cancel: threading.Event | None) -> None:
    """Raise `Cancelled` if the caller has set the event."""
    if cancel is not None and cancel.is_set():
        raise Cancelled("The work was cancelled.")


def refuse_settings(when: str, **settings: object) -> None:
    """Raise `UsageError` if any of the settings was given, since it would be ignored.

    A setting counts as given unless it is None, "auto" or an empty list or tuple.

    Example:
        `refuse_settings("with feature files", slide_mpp=0.5)` raises
        "--slide-mpp cannot be used with feature files (in Python: slide_mpp)."
    """
    given = [name for name, value in settings.items() if value not in (None, "auto", (), [])]
    if given:
        flags = ["--" + name.replace("_", "-") for name in given]
        raise UsageError(f"{', '.join(flags)} cannot be used {when} (in Python: {', '.join(given)}).")


def is_installed(module: str) -> bool:
    """Return whether the module can be imported, without importing it."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # The package that would hold it is missing.
        return False


def require_extra(extra: str, purpose: str, modules: Sequence[str] = ()) -> None:
    """Raise `CattctlError`, with the command that installs the extra, if a module of it is missing.

    Args:
        extra: Its name in pyproject.toml.
        purpose: What needs it. This starts the message, as in "Training needs the train extra".
        modules: Those to look for, in place of the extra's row of `EXTRAS`.
    """
    for module in modules or EXTRAS[extra]:
        if not is_installed(module):
            raise CattctlError(
                f"{purpose} needs the {extra} extra ({module} is missing). "
                f'In the source folder of cattctl, run: pip install ".[{extra}]". '
                f'With a wheel, run: pip install "FILE.whl[{extra}]"'
            )


def listed(items: Sequence[str], separator: str = ", ", most: int = 10) -> str:
    """Join the items for a message. Those beyond the first `most` are only counted."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)
