"""Names for the types that several packages share."""

import mmap
import os
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

PathLike = str | os.PathLike[str]
Buffer = bytes | mmap.mmap

Pixels = NDArray[np.uint8]  # RGB along the last axis
Points = NDArray[np.int64]  # an x and a y in each row
Floats = NDArray[np.float64]
Probabilities = NDArray[np.floating]
Evidence = NDArray[np.float32]  # a row for each tile, and a column for each class
Labels = NDArray[np.int_]  # the number of each case's true class
Targets = NDArray[np.bool_]  # a row for each image, and a column for each label
# NumPy's array, or a backend's own. Each has `shape` and `len`, and takes an array of row numbers as an index.
Array = Any

Precision = Literal["fp32", "fp16", "bf16", "int8"]
PRECISIONS_BY_EXACTNESS: tuple[Precision, ...] = get_args(Precision)  # the most exact first
# Export measures how far these move the scores. The error of fp16 is a fixed allowance, meant to hold on any GPU.
MEASURED_PRECISIONS: tuple[Precision, ...] = ("bf16", "int8")
TaskName = Literal["classification", "regression", "survival"]  # what a slide model predicts
Unit = Literal["slide", "patient"]  # whose tiles make one bag
Link = Literal["softmax", "sigmoid"]  # what turns a head's logits into probabilities
Icc = Literal["ignore", "srgb"]  # whether a slide's colour profile is applied
Order = Literal["yx", "xy"]  # of tiles: by y and then x, or by x and then y

# It is called with the name of the work in hand, the steps that are done, and the steps in all.
Progress = Callable[[str, int, int], None]
# It raises if the work should stop. Long work calls it often.
CheckCancelled = Callable[[], None]
