"""What the caller asked of an export, and which graphs follow from that."""

import threading
from dataclasses import dataclass

from cattctl.aliases import Progress
from cattctl.engine.bundle.manifest import Target
from cattctl.errors import UsageError, check_cancelled
from cattctl.results import Request

# The precisions that each export target can have beside fp32.
TARGET_PRECISIONS: dict[Target, tuple[str, ...]] = {
    "cpu": ("bf16", "int8"),
    "tensorrt": ("fp16", "int8"),
    "torch": ("fp16",),
}


@dataclass(frozen=True)
class Options:
    """The settings that apply to a bundle of any kind."""

    name: str
    precisions: tuple[str, ...] = ()  # if none is named: fp32, and whatever else passes its checks on each target
    targets: tuple[Target, ...] = ("cpu",)
    calibrate: tuple[Request, ...] = ()  # the slides or images that set the INT8 ranges
    note: str | None = None
    intended_use: str | None = None
    builds_plans: bool = True  # whether TensorRT builds its plans now, if it is a target
    borrowed: frozenset[tuple[str, Target]] | None = None  # the only graphs that another's bundle or ONNX file can give
    progress: Progress | None = None
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        if self.asks_for_int8 and not self._targets_with("int8"):
            raise UsageError("The torch target has no INT8. Add cpu or tensorrt as a target (--target).")

    @property
    def asks_for_int8(self) -> bool:
        """Whether the caller named INT8, or gave it inputs for its ranges."""
        return "int8" in self.precisions or bool(self.calibrate)

    @property
    def has_gpu_target(self) -> bool:
        """Whether the bundle is meant for more than the CPU."""
        return self.targets != ("cpu",)

    @property
    def fp16_targets(self) -> list[Target]:
        """The export targets for which an fp16 graph is tried."""
        if not self.precisions:
            return self._targets_with("fp16")
        if "fp16" not in self.precisions:
            return []
        # With no GPU target named, write TensorRT's graph, which is plain ONNX.
        return self._targets_with("fp16") or ["tensorrt"]

    @property
    def tries_bf16(self) -> bool:
        """Whether bf16 is tried. It runs on the CPU, and naming it is enough, since every bundle serves that."""
        if self.precisions:
            return "bf16" in self.precisions
        return bool(self._targets_with("bf16"))

    @property
    def int8_targets(self) -> list[Target]:
        """The export targets for which an INT8 graph is tried."""
        if self.precisions and "int8" not in self.precisions:
            return []
        return self._targets_with("int8")

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the caller has cancelled."""
        check_cancelled(self.cancel)

    def report(self, step: str, done: int = 0, total: int = 1) -> None:
        """Tell the caller how far the work is, and raise `Cancelled` if they have cancelled."""
        if self.progress:
            self.progress(step, done, total)
        self.check_cancelled()

    def _targets_with(self, precision: str) -> list[Target]:
        if self.borrowed is not None:
            return [target for target in self.targets if (precision, target) in self.borrowed]
        return [target for target in self.targets if precision in TARGET_PRECISIONS[target]]
