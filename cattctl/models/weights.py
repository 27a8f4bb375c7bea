"""Reading other people's weight files, and saying what in them does not fit."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cattctl.errors import CattctlError, listed

State = dict[str, Tensor]

WRAPPERS = ("state_dict", "model_state_dict", "model")  # the keys under which training scripts put the weights
UNREADABLE = (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError, TypeError)
# The classes in which training scripts save their settings beside the weights. Each is read as `_Ignored`.
SETTINGS_CLASSES = (
    "addict.addict.Dict",
    "argparse.Namespace",
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
)


class _Ignored:
    """Stands in for a class that a checkpoint names, which is then neither imported nor run."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # the one type to which `weights_only` lets a file give both items and attributes


def read_weights(path: Path) -> State:
    """Return the tensors of a safetensors or PyTorch file, without the wrappers that training scripts add."""
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _load_checkpoint(path)
        state = _unwrapped(content)
        return {_without_prefixes(key): value for key, value in state.items() if isinstance(value, Tensor)}
    except UNREADABLE as error:
        raise CattctlError(
            f"{path} is not a safetensors or PyTorch file of plain weights. Save the model's state_dict() alone."
        ) from error


def _load_checkpoint(path: Path) -> Any:
    with torch.serialization.safe_globals([(_Ignored, name) for name in SETTINGS_CLASSES]):
        return torch.load(path, "cpu", weights_only=True)


def _unwrapped(content: Any) -> Any:
    for key in WRAPPERS:
        if isinstance(content.get(key), dict):
            return content[key]
    return content


def _without_prefixes(key: str) -> str:
    """Drop each `module.` that DataParallel adds, and a leading `model.`."""
    return re.sub(r"(?<![^.])module\.", "", key).removeprefix("model.")


def misfit(state: State, wanted: State) -> str:
    """Say what keeps `state` from loading strictly into a module with the `wanted` tensors. Empty if nothing does."""
    missing = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
    not_finite = [key for key, tensor in state.items() if not tensor.isfinite().all()]
    shapes = [
        f"{key} is {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in state and state[key].shape != tensor.shape
    ]
    problems = {
        "missing": _layers_of(missing),
        "unknown": _layers_of(state.keys() - wanted.keys()),
        "shapes": shapes,
        "NaN or infinity in": _layers_of(not_finite),
    }
    return "; ".join(f"{kind}: {listed(names, most=5)}" for kind, names in problems.items() if names)


def layer_of(key: str) -> str:
    """Return the name of the layer that a weight or bias belongs to."""
    return re.sub(r"\.(weight|bias)$", "", key)


def _layers_of(keys: Iterable[str]) -> list[str]:
    return sorted({layer_of(key) for key in keys})
