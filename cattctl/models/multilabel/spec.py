"""All that decides a multi-label model's shape."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImageSpec:
    """docs/multilabel-models.md explains the switches."""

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
    levels: int | None = None  # the last so many blocks, or else all
    start_depth: int = 4
    heavy: bool = False

    def __post_init__(self) -> None:
        if not self.sample and (self.attention or self.modulate or self.class_tokens == "single"):
            raise ValueError("without sampling there is nothing to re-weight or modulate, and each label needs a token")
        if self.class_tokens == "single" and self.modulate:
            raise ValueError("modulation needs a class token for each label")
        if self.modulate and self.mode == "released" and self.levels == 1:
            raise ValueError("a variance needs two samples, so the released mode needs two levels")
