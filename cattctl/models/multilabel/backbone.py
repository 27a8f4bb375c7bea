"""A timm network as a multi-label head reads it: it takes uint8 RGB, and gives hidden states."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from cattctl.errors import CattctlError
from cattctl.models.encoders import layouts
from cattctl.models.encoders.catalogue import HALF, EncoderEntry, Norm, find_encoder
from cattctl.models.encoders.encoder import build_network, load_weights, pixel_scale_and_shift
from cattctl.models.encoders.hub import download_weights
from cattctl.models.multilabel.multilevel import TOKEN_NOISE
from cattctl.models.multilabel.parts import DROPOUT, Shape

HYBRID = "timm:vit_base_r50_s16_224.orig_in21k"
VIT_BASE = "google/vit-base-patch16-224"
RESNET = "timm:resnet101"

_VIT_BASE_ENTRY = EncoderEntry(
    "vit_base_patch16_224",
    "Apache-2.0",
    hub=VIT_BASE,
    arguments={"norm_layer": partial(nn.LayerNorm, eps=1e-12)},
    norm=HALF,
    layout=layouts.vit,
)


class Backbone(nn.Module):
    """An image model's own network. Its states are (batch, levels, tokens + positions, width).

    Every level starts with the same tokens, which are the last block's after the final norm.

    Args:
        network: A timm network.
        size: An image's side in pixels.
        norm: The mean and deviation that the network expects.
        levels: How many of a ViT's last blocks are read. With 0, the one level is the network's final feature map.
        tokens: How many class tokens of their own the labels learn. With 0, they share the network's.
        normalised: Whether each level gets a layer norm. That is for a frozen network, whose blocks cannot learn to
            suit the head.
    """

    scale: Tensor
    shift: Tensor
    pooling = "none"

    def __init__(self, network: Any, size: int, norm: Norm, levels: int, tokens: int, normalised: bool) -> None:
        super().__init__()
        self.network = network
        self.tile_size = size
        self.levels = levels
        self.normalised = normalised
        scale, shift = pixel_scale_and_shift(norm, size)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

        self.is_plain_vit = isinstance(network, VisionTransformer)
        has_label_tokens = tokens > 0 and self.is_plain_vit
        self.offsets = nn.Parameter(TOKEN_NOISE * torch.randn(tokens, network.embed_dim)) if has_label_tokens else None
        self.dropout = nn.Dropout(DROPOUT)
        self.tokens = 0
        if levels:
            self.tokens = tokens if has_label_tokens else 1
            for name, part in network.named_modules():
                if isinstance(part, nn.Dropout) and ".mlp." in name:
                    part.p = DROPOUT

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images.float() * self.scale + self.shift).permute(0, 3, 1, 2).contiguous()
        if not self.levels:
            return self._final_map(self.network.forward_features(pixels))[:, None]
        levels, tokens = self._plain_levels(pixels) if self.is_plain_vit else self._other_levels(pixels)
        if self.normalised:
            levels = [nn.functional.layer_norm(level, level.shape[-1:]) for level in levels]
        rows = torch.cat([part for level in levels for part in (tokens, level)], 1)
        return torch.unflatten(rows, 1, (len(levels), -1))

    @torch.no_grad()
    def shape(self) -> Shape:
        """Measure the shape of the states. Raise ValueError if no head can read them."""
        blank = torch.zeros(1, self.tile_size, self.tile_size, 3, dtype=torch.uint8)
        _, levels, rows, width = self.eval()(blank).shape
        positions = rows - self.tokens
        side = math.isqrt(positions)
        if side**2 != positions or width % 4:
            raise ValueError("its features are not a square of positions, with a width that 4 divides")
        return Shape(levels, self.tokens, side, width)

    def _plain_levels(self, pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Run a plain ViT's blocks, and return the patches of each level and the final tokens."""
        network = self.network
        rows = network._pos_embed(network.patch_embed(pixels))
        prefix = network.num_prefix_tokens
        if self.offsets is not None:
            rows, prefix = self._with_label_tokens(rows, self.offsets)
        rows = network.norm_pre(self.dropout(rows))
        levels = []
        for block in network.blocks:
            rows = block(rows)
            levels.append(rows[:, prefix:])
        has_tokens = self.offsets is not None or network.has_class_token
        tokens = rows[:, : self.tokens] if has_tokens else levels[-1].mean(1, keepdim=True)
        return levels[-self.levels :], network.fc_norm(network.norm(tokens))

    def _with_label_tokens(self, rows: Tensor, offsets: Tensor) -> tuple[Tensor, int]:
        """Give each label a copy of the class token, plus its own offset. Also count the rows that are no patch."""
        prefix = self.network.num_prefix_tokens + self.tokens
        if self.network.has_class_token:
            return torch.cat([rows[:, :1] + offsets, rows[:, 1:]], 1), prefix - 1
        return torch.cat([torch.zeros_like(rows[:, :1]) + offsets, rows], 1), prefix

    def _other_levels(self, pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the levels and pooled token of a ViT that takes no further token, as with rotary positions."""
        last, levels = self.network.forward_intermediates(pixels, indices=self.levels, output_fmt="NLC")
        return levels, self.network.forward_head(last, pre_logits=True)[:, None]

    def _final_map(self, features: Tensor) -> Tensor:
        """Bring a network's last features to (batch, positions, width)."""
        if features.ndim == 3:
            prefix = getattr(self.network, "num_prefix_tokens", 0)
            return features[:, prefix:]
        if getattr(self.network, "output_fmt", "") == "NHWC":
            return features.flatten(1, 2)
        return features.flatten(2).mT


def default_backbone(architecture: str) -> str:
    """Return the backbone that an architecture's paper uses."""
    return {"multilevel": HYBRID, "ts-former": VIT_BASE}.get(architecture, RESNET)


def find_backbone(name: str) -> tuple[str, EncoderEntry]:
    """Return a backbone's own name and its entry. A timm model may be named without `timm:`."""
    if name.casefold() == VIT_BASE:
        return VIT_BASE, _VIT_BASE_ENTRY
    if name.casefold() == "hybrid":
        return find_encoder(HYBRID)
    for spelling in (name, f"timm:{name}"):
        try:
            return find_encoder(spelling)
        except CattctlError:
            continue
    raise CattctlError(
        f"There is no backbone {name!r}. Use a timm model's name, hybrid, {VIT_BASE} or facebook/dinov2-small."
    )


def depth_of(network: Any) -> int:
    """Count a ViT's blocks. Raise ValueError for any other network."""
    if not all(hasattr(network, name) for name in ("blocks", "num_prefix_tokens", "forward_intermediates")):
        raise ValueError("it is not a ViT, and this architecture reads a ViT's blocks")
    return len(network.blocks)


def empty_network(name: str, size: int, pretrained: bool = False) -> Any:
    """Build a backbone's network for images of this size. With `pretrained`, timm fetches its own models' weights."""
    name, entry = find_backbone(name)
    if not name.startswith("timm:"):
        return build_network(replace(entry, input_size=size))
    sized: dict[str, Any] = {"img_size": size} if entry.input_size else {}
    try:
        return timm.create_model(name.removeprefix("timm:"), pretrained, num_classes=0, **sized)
    except AssertionError as error:
        raise CattctlError(f"{name} cannot take {size} px. Give a multiple of its patch size.") from error


def pretrained_network(name: str, size: int, weights: Path | None) -> Any:
    """Return a backbone's network with its published weights or those of a file, and never with random ones."""
    name, entry = find_backbone(name)
    if name.startswith("timm:") and not weights:
        return _download_timm_network(name, size)
    network = empty_network(name, size)
    load_weights(network, entry, weights or download_weights(name, entry), name)
    return network


def _download_timm_network(name: str, size: int) -> Any:
    try:
        return empty_network(name, size, pretrained=True)
    except CattctlError:
        raise
    except Exception as error:  # the hub's client, the network and timm each have their own errors
        raise CattctlError(
            f"Cannot get the weights of {name} ({error!s:.150}). Give a local file as weights (--weights FILE), or "
            f"choose another backbone (--backbone), such as {VIT_BASE} or facebook/dinov2-small."
        ) from error
