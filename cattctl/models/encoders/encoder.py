"""Frozen tile encoders, which take uint8 RGB and give features, and the loading of their weights."""

import copy
import hashlib
import math
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import timm
import torch
from torch import Tensor, nn

from cattctl.errors import CattctlError, UsageError
from cattctl.limits import MAX_SPAN
from cattctl.models.encoders import layouts
from cattctl.models.encoders.attention_pool import AttentionPool
from cattctl.models.encoders.catalogue import EncoderEntry, Norm
from cattctl.models.encoders.hub import download_weights
from cattctl.models.encoders.names import choose_entry
from cattctl.models.weights import State, misfit, read_weights

MIN_TILE_SIZE = 16
BEFORE_CROP = 256  # the size to which "bicubic-crop" resizes a tile, before it keeps the middle


class EncoderModule(nn.Module):
    """A network with its normalisation, resizing and pooling.

    `mpp`, `icc` and `normalised_stain` say which tiles it must be given.
    """

    scale: Tensor
    shift: Tensor
    resizer: Tensor | None

    def __init__(
        self,
        name: str,
        entry: EncoderEntry,
        network: Any,
        tile_size: int,
        mpp: float,
        icc: Literal["ignore", "srgb"] = "ignore",
    ) -> None:
        super().__init__()
        self.name = name
        self.entry = entry
        self.network = network
        self.tile_size = tile_size
        self.mpp = mpp
        self.icc = icc
        self.normalised_stain = False
        self.input_size = entry.input_size or tile_size
        self.pooling = entry.pooling or _own_pooling(network)
        scale, shift = pixel_scale_and_shift(entry.norm, tile_size)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)
        self.register_buffer("resizer", _resizer(tile_size, self.input_size, entry.resize), persistent=False)
        self.eval().requires_grad_(requires_grad=False)
        self.width = self._measure_width()

    def forward(self, tiles: Tensor) -> Tensor:
        """Return a row of features for each tile of a (batch, height, width, 3) tensor."""
        images = (tiles.float() * self.scale + self.shift).permute(0, 3, 1, 2).contiguous()
        if self.resizer is not None:
            images = self.resizer @ (images @ self.resizer.T)
        if self.pooling == "token+mean":
            tokens = self.network.forward_features(images)
            class_token = tokens[:, 0]
            patch_mean = tokens[:, self.network.num_prefix_tokens :].mean(1)
            return torch.cat([class_token, patch_mean], 1)
        if self.pooling == "attention":
            pooled: Tensor = self.network.pool_by_attention(self.network.forward_features(images))
            return pooled
        features: Tensor = self.network(images)
        return features

    def with_normalised_stain(self, normalised: bool) -> Self:
        """Return an encoder with the same network, for tiles whose stain is or is not normalised."""
        other = copy.copy(self)
        other.normalised_stain = normalised
        return other

    def weights_sha256(self) -> str:
        """Return the hash of the network's weights."""
        return weights_sha256(self.network)

    def _measure_width(self) -> int:
        blank = self.scale.new_zeros(1, self.tile_size, self.tile_size, 3)
        try:
            _, width = self(blank).shape
        except (RuntimeError, AssertionError, ValueError, AttributeError) as error:
            raise CattctlError(f"{self.name} cannot make one vector of a {self.tile_size} px tile: {error}") from error
        return int(width)


def pixel_scale_and_shift(norm: Norm, size: int) -> tuple[Tensor, Tensor]:
    """Return the factor and the offset that normalise uint8 pixels, each as (size, 3).

    They have a value for each pixel of a row, because broadcasting over three channels alone is twenty times slower.
    """
    mean, std = (torch.tensor(values).repeat(size, 1) for values in norm)
    return 1 / (255 * std), -mean / std


def weights_sha256(network: nn.Module) -> str:
    """Hash a network's tensors, so that the result does not depend on the file that they came in."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(name.encode())
            digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()


def _own_pooling(network: Any) -> str:
    """Return the name of the pooling that a timm network applies by itself."""
    pool = getattr(network, "global_pool", None)
    if not pool and hasattr(network, "head"):
        pool = getattr(network.head, "global_pool", None)
    if isinstance(pool, str):
        return pool
    return getattr(pool, "pool_type", "default")


def _resizer(tile_size: int, input_size: int, method: str) -> Tensor | None:
    """Return antialiased resizing as a matrix for each axis, which every runtime can apply, and quickly."""
    mode, _, crop = method.partition("-")
    size = BEFORE_CROP if crop else input_size
    if tile_size == size == input_size:
        return None
    identity = torch.eye(tile_size)[None, None]
    matrix = nn.functional.interpolate(identity, (size, tile_size), mode=mode, antialias=True)[0, 0]
    margin = (size - input_size) // 2
    return matrix.narrow(0, margin, input_size).clone()


def load_encoder(
    name: str,
    tile_size: int | None = None,
    weights: Path | None = None,
    mpp: float | None = None,
    icc: str | None = None,
    norm: Norm | None = None,
) -> EncoderModule:
    """Return an encoder with its published weights or those of a file, and never with random ones.

    Args:
        name: A name or hub id from the catalogue, another tool's name for one, `timm:NAME` or `timm:hf-hub:OWNER/NAME`.
        tile_size: A tile's side in pixels. The default is the encoder's own.
        weights: A safetensors or PyTorch file, in place of a download.
        mpp: A tile's microns per pixel. The default is the encoder's own.
        icc: "srgb" to apply the slides' colour profiles, or "ignore", which is the default.
        norm: The mean and the deviation of each colour, in place of the encoder's own.

    Raises:
        UsageError: A setting is out of its range.
        CattctlError: There is no such encoder, or its weights cannot be had or do not fit.
    """
    check_encoder_settings(tile_size, weights, mpp, icc)
    name, entry = choose_entry(name, weights)
    return load_entry(name, replace(entry, norm=norm or entry.norm), tile_size, weights, mpp, icc)


def load_entry(
    name: str, entry: EncoderEntry, tile_size: int | None, weights: Path | None, mpp: float | None, icc: str | None
) -> EncoderModule:
    """Return the encoder of an entry. `load_encoder` explains the arguments."""
    if _is_timm_s_own(name, entry) and not weights:
        network = _download_timm_network(name)
    else:
        weights = weights or download_weights(name, entry)
        network = _empty_network(name, entry)
        load_weights(network, entry, weights, name)
    tile_size = int(tile_size or entry.tile_size)
    mpp = float(mpp or entry.mpp)
    return EncoderModule(name, entry, network, tile_size, mpp, "srgb" if icc == "srgb" else "ignore")


def check_encoder_settings(tile_size: object, weights: Path | None, mpp: object, icc: object) -> None:
    """Raise UsageError if one of an encoder's settings is out of its range."""
    if tile_size is not None and not (isinstance(tile_size, Integral) and MIN_TILE_SIZE <= int(tile_size) <= MAX_SPAN):
        raise UsageError(f"tile_size (--tile-size) must be a whole number from {MIN_TILE_SIZE} to {MAX_SPAN}.")
    if mpp is not None and not (isinstance(mpp, Real) and 0 < float(mpp) < math.inf):
        raise UsageError("mpp (--mpp) must be a finite number above 0.")
    if icc not in (None, "ignore", "srgb"):
        raise UsageError(f"icc (--icc) must be ignore or srgb, and not {icc!r}.")
    if weights and not weights.is_file():
        raise UsageError(f"weights (--weights) must be a file, and {weights} is not one.")


def restore_encoder(name: str, entry: EncoderEntry, state: State, tile_size: int, mpp: float) -> EncoderModule:
    """Rebuild an encoder from its network's own state. Nothing is downloaded."""
    network = _empty_network(name, entry)
    network.load_state_dict(state, assign=True)
    return EncoderModule(name, entry, network, tile_size, mpp)


def _is_timm_s_own(name: str, entry: EncoderEntry) -> bool:
    """Return whether timm builds it, and fetches its weights, by its name alone."""
    return name.startswith("timm:") and not entry.is_described


def _download_timm_network(name: str) -> Any:
    try:
        return timm.create_model(name.removeprefix("timm:"), pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client, the network and timm each have their own errors
        raise CattctlError(
            f"Cannot download {name}: {error}. Check the network, or give a local file as weights (--weights)."
        ) from error


def _empty_network(name: str, entry: EncoderEntry) -> Any:
    """Return a network that is ready to be given its weights."""
    if _is_timm_s_own(name, entry):
        return timm.create_model(name.removeprefix("timm:"), num_classes=0)
    if entry.is_described:
        return _described_network(name, entry)
    # A large ViT takes a minute and gigabytes to fill with random numbers. Other networks have buffers to set up.
    with torch.device("meta" if entry.is_vit else "cpu"):
        return build_network(entry)


def _described_network(name: str, entry: EncoderEntry) -> Any:
    try:
        return timm.create_model(entry.architecture, num_classes=0, **entry.arguments)
    except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
        raise CattctlError(f"timm {timm.__version__} cannot build {name} from its settings: {error}") from error


def build_network(entry: EncoderEntry) -> Any:
    """Return the timm network of a catalogue entry, with random weights and no classifier."""
    size: dict[str, Any] = {"img_size": entry.input_size} if entry.is_vit else {}
    network: Any = timm.create_model(entry.architecture, num_classes=0, **size, **entry.arguments)
    if entry.pooling == "layer3":
        network.layer4 = nn.Identity()
    if entry.attention_pool:
        network.pool_by_attention = AttentionPool(network.embed_dim, **entry.attention_pool)
    return network


def load_weights(network: Any, entry: EncoderEntry, path: Path, name: str) -> None:
    """Load a file's weights into a network. Apart from a classifier, each of them must fit."""
    wanted = network.state_dict()
    classifier = _classifier_prefixes(network)
    state = entry.layout(read_weights(path))
    state = {key: tensor for key, tensor in state.items() if key in wanted or not key.startswith(classifier)}
    if _has_other_image_size(state, wanted):
        state["pos_embed"] = layouts.resample_positions(state["pos_embed"], wanted["pos_embed"], entry.layout)
    if problem := misfit(state, wanted):
        raise CattctlError(f"{path} does not fit {name} ({problem}).")
    for key, tensor in state.items():  # in place, so that memory never holds all of them in two types
        state[key] = tensor.to(wanted[key].dtype)
    network.load_state_dict(state, assign=True)


def _classifier_prefixes(network: Any) -> tuple[str, ...]:
    """Return how the keys of a timm network's classifier start."""
    layers = network.pretrained_cfg.get("classifier") or ()
    if isinstance(layers, str):
        layers = [layers]
    return tuple(layer.split(".")[0] + "." for layer in layers)


def _has_other_image_size(state: State, wanted: State) -> bool:
    """Return whether a ViT's position table was stored for images of another size."""
    stored = state.get("pos_embed")
    needed = wanted.get("pos_embed")
    if stored is None or needed is None:
        return False
    return stored.ndim == needed.ndim == 3 and stored.shape != needed.shape
