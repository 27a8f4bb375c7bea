"""Reading other people's weight files, and saying what does not fit."""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cattctl.errors import CattctlError, listed

State = dict[str, Tensor]
WRAPPERS = ("state_dict", "model_state_dict", "model")


def read_weights(path: Path) -> State:
    """The tensors of a safetensors or PyTorch file, without the wrappers that training scripts add."""
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = next((state[key] for key in WRAPPERS if isinstance(state.get(key), dict)), state)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        return {re.sub(r"^model\.", "", re.sub(r"(?<![^.])module\.", "", key)): value for key, value in tensors.items()}
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        LookupError,
        TypeError,
    ) as error:
        raise CattctlError(
            f"{path} is not a safetensors or PyTorch file of plain weights. Save the model's state_dict() alone."
        ) from error


def misfit(state: State, wanted: State) -> str:
    """What keeps `state` from loading strictly. Empty if nothing does."""
    shapes = [
        f"{key} is {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in state and state[key].shape != tensor.shape
    ]
    problems = {
        "missing": layer_names(key for key in wanted if key not in state and not key.endswith("num_batches_tracked")),
        "unknown": layer_names(state.keys() - wanted.keys()),
        "shapes": shapes,
        "NaN or infinity in": layer_names(key for key, tensor in state.items() if not tensor.isfinite().all()),
    }
    return "; ".join(f"{kind}: {listed(names, most=5)}" for kind, names in problems.items() if names)


def layer_names(keys: Iterable[str]) -> list[str]:
    return sorted({re.sub(r"\.(weight|bias)$", "", key) for key in keys})
