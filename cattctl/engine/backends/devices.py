"""The GPUs of this machine, asked of the driver itself, so that finding none needs no package and no time."""

import ctypes
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from cattctl.errors import CattctlError, GpuError

DRIVER = "libcuda.so.1"
NO_DEVICE = 100
CAPABILITY = (75, 76)  # the attributes that hold its major and minor number
SPELLING = r"auto|cpu|cuda(:all|:\d{1,2}(,(cuda:)?\d{1,2})*)?"


@dataclass(frozen=True)
class Device:
    index: int | None = None
    name: str = "CPU"
    capability: str = ""
    memory: int = 0
    driver: str = ""  # the newest CUDA that it runs
    uuid: str = ""

    def __str__(self) -> str:
        return "cpu" if self.index is None else f"cuda:{self.index}"


CPU = Device()


class Handles(NamedTuple):
    """A CUDA context, and perhaps a stream in it, that belong to the caller."""

    context: int
    stream: int | None = None


def handles_of(context: object, stream: object) -> Handles | None:
    """pycuda's objects keep theirs in `handle`. Those of cuda-bindings convert to integers."""
    if context is None and stream is None:
        return None
    given: list[Any] = [getattr(part, "handle", part) for part in (context, stream)]
    try:
        if handle := int(given[0]):
            return Handles(handle, None if stream is None else int(given[1]))
    except (TypeError, ValueError):
        pass
    raise CattctlError("cuda_context must be a CUDA context, and cuda_stream a stream in it: handles, or pycuda's own.")


def find_gpus() -> list[Device]:
    """Raises GpuError, with the cause, if there is none."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise GpuError("no NVIDIA driver is installed") from None

    def ask(function: str, answer: Any, *arguments: int) -> Any:
        _check(getattr(driver, function)(ctypes.byref(answer), *arguments))
        return answer.value

    _check(driver.cuInit(0))
    version, found = ask("cuDriverGetVersion", ctypes.c_int()), []
    for index in range(ask("cuDeviceGetCount", ctypes.c_int())):
        handle = ask("cuDeviceGet", ctypes.c_int(), index)
        name = ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, handle).decode()
        capability = ".".join(str(ask("cuDeviceGetAttribute", ctypes.c_int(), part, handle)) for part in CAPABILITY)
        memory = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), handle)
        ask("cuDeviceGetUuid_v2", uuid := ctypes.create_string_buffer(16), handle)
        cuda = f"{version // 1000}.{version % 1000 // 10}"
        found.append(Device(index, name, capability, memory, cuda, uuid.raw.hex()))
    _check(0 if found else NO_DEVICE)
    return found


def any_gpus() -> list[Device]:
    try:
        return find_gpus()
    except GpuError:
        return []


def chosen_gpus(device: str) -> list[Device]:
    """Those that `--device` names. `auto` and `cuda` are the first."""
    try:
        gpus = find_gpus()
    except GpuError as error:
        raise CattctlError(f"A GPU was asked for, but {error}. See `cattctl doctor`.") from error
    if device == "cuda:all":
        return gpus
    indexes = dict.fromkeys(map(int, re.findall(r"\d+", device) or [0]))
    if max(indexes) >= len(gpus):
        raise CattctlError(f"There is no cuda:{max(indexes)}. This machine has {', '.join(map(str, gpus))}.")
    return [gpus[index] for index in indexes]


def _check(status: int) -> None:
    if status:
        raise GpuError(
            "the driver sees no GPU" if status == NO_DEVICE else f"the driver fails with CUDA error {status}"
        )
