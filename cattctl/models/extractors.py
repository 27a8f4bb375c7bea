"""Frozen tile encoders: uint8 RGB in, features out."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cattctl.errors import CattctlError

ALIASES = {"resnet18": "timm:resnet18.a1_in1k"}


class Extractor(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, name: str, network: Any, tile_size: int) -> None:
        super().__init__()
        config = network.pretrained_cfg
        self.name, self.network, self.tile_size = name, network, tile_size
        self.architecture: str = config["architecture"]
        self.licence: str = config.get("license") or "unknown"
        self.mean, self.std = tuple(map(float, config["mean"])), tuple(map(float, config["std"]))
        self.input_size: int = config["input_size"][-1] if config.get("fixed_input_size") else tile_size
        pool = getattr(network, "global_pool", None) or getattr(getattr(network, "head", None), "global_pool", None)
        self.pooling: str = pool if isinstance(pool, str) else getattr(pool, "pool_type", "default")
        # A value for each pixel of a row: broadcasting over three channels alone is twenty times slower.
        mean, std = (torch.tensor(values).repeat(tile_size, 1) for values in (self.mean, self.std))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.eval().requires_grad_(False)
        self.width = self._measure_width()

    def forward(self, tiles: Tensor) -> Tensor:
        images = (tiles.float() * self.scale + self.shift).permute(0, 3, 1, 2).contiguous()
        if self.input_size != self.tile_size:
            # Enlarging needs no antialiasing, and the plain operator is far faster.
            shrinking = self.input_size < self.tile_size
            images = nn.functional.interpolate(images, self.input_size, mode="bilinear", antialias=shrinking)
        features: Tensor = self.network(images)
        return features

    def weights_sha256(self) -> str:
        """Of the tensors, so that it does not depend on the file that they came in."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            if tensor.is_floating_point():
                digest.update(name.encode())
                digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest()

    def _measure_width(self) -> int:
        try:
            _, width = self(torch.zeros(1, self.tile_size, self.tile_size, 3, dtype=torch.uint8)).shape
        except (RuntimeError, AssertionError, ValueError) as error:
            raise CattctlError(f"{self.name} cannot make one vector of a {self.tile_size} px tile: {error}") from error
        return int(width)


def load_extractor(name: str, tile_size: int, weights: Path | None = None) -> Extractor:
    """With its published weights, or those of a file. Never with random ones."""
    name = ALIASES.get(name, name)
    model = name.removeprefix("timm:")
    if model == name or not timm.is_model(model):
        raise CattctlError(f"There is no extractor {name!r}. Use {', '.join(ALIASES)}, or timm:NAME with a timm model.")
    try:
        network = timm.create_model(model, pretrained=weights is None, num_classes=0)
    except Exception as error:  # the hub's client, the network and timm each have their own
        raise CattctlError(f"Cannot get {name}: {error}. Check its name and the network, or give --weights.") from error
    if weights:
        _load_weights(network, weights, name)
    return Extractor(name, network, tile_size)


def _load_weights(network: Any, path: Path, name: str) -> None:
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = {key.removeprefix("module."): value for key, value in state.get("state_dict", state).items()}
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise CattctlError(f"{path} is not a safetensors or PyTorch file of plain weights.") from error
    classifier = network.pretrained_cfg.get("classifier") or ()
    dropped = tuple(f"{part}." for part in ([classifier] if isinstance(classifier, str) else classifier))
    wanted = network.state_dict()
    try:
        network.load_state_dict(
            {key: value for key, value in state.items() if key in wanted or not key.startswith(dropped)}
        )
    except RuntimeError as error:
        raise CattctlError(f"{path} does not fit {name}: {' '.join(str(error).split()):.400}") from error
