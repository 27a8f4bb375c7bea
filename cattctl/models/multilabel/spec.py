"""All that decides a multi-label model's shape."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImageSpec:
    """A multi-label model's architecture and switches, which docs/researcher/endoscopy.md explains.

    Runs and bundles store these fields by name.
    """

    architecture: str
    backbone: str
    labels: int
    size: int = 224
    frozen: bool = False  # the form whose head is trained on a frozen backbone. Fine-tuning keeps that form
    mode: Literal["paper", "released"] = "paper"
    sample: bool = True
    attention: bool = True
    modulate: bool = True
    class_tokens: Literal["each", "single"] = "each"
    levels: int | None = None  # how many of the backbone's last blocks are read; None reads all
    start_depth: int = 4
    heavy: bool = False
    pooled: bool = False  # whether its output ends with the backbone's pooled features. An old model's does not

    def __post_init__(self) -> None:
        if not self.sample and (self.attention or self.modulate or self.class_tokens == "single"):
            raise ValueError("without sampling there is nothing to re-weight or modulate, and each label needs a token")
        if self.class_tokens == "single" and self.modulate:
            raise ValueError("modulation needs a class token for each label")
        if self.modulate and self.mode == "released" and self.levels == 1:
            raise ValueError("a variance needs two samples, so the released mode needs two levels")
