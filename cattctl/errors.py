"""The failures that cattctl expects. Each message is one line that names the cause."""

from collections.abc import Sequence


class CattctlError(Exception):
    """A bundle, table, run or setting cannot be used."""


class Cancelled(CattctlError):
    """The caller set the `cancel` event."""


class GpuError(CattctlError):
    """The GPU, its driver or a library that runs on it failed."""


class OutOfGpuMemory(GpuError, MemoryError):
    """Less work at a time may still fit."""


class Rejected(CattctlError):
    """This input cannot be scored by this model. `code` is the reason code of its result."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


class DecoderFailed(CattctlError):
    """The process that read a slide crashed or hung."""


def listed(items: Sequence[str], separator: str = ", ", most: int = 10) -> str:
    """A list short enough for a message."""
    return separator.join([*items[:most], *([f"and {len(items) - most} more"] if len(items) > most else [])])
