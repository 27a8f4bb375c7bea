"""Renaming published encoder weights to timm's names. Weights that already have those names pass through."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from cattctl.models.weights import State

# Each pattern in the keys of the transformers library or of DINOv2's own code, and what timm has in its place.
# They are applied in order.
_TRANSFORMERS_NAMES = {
    r"^(dinov2|vit)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^(embeddings\.)?register_tokens": "reg_token",
    r"^embeddings\.mask_token": "mask_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm": "norm",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"intermediate\.dense": "mlp.fc1",
    r"(?<=\d\.)output\.dense": "mlp.fc2",
    r"weights_in|\bw12\b": "fc1",
    r"weights_out|\bw3\b": "fc2",
}
# The same for both versions of CONCH.
_CONCH_NAMES = {
    r"^(visual\.)?trunk\.": "",
    r"^(visual\.)?ln_contrast": "pool_by_attention.norm",
    r"^(visual\.)?attn_pool_contrast(\.attn)?": "pool_by_attention",
    r"\.ln_q\.": ".query_norm.",
    r"\.ln_k\.": ".token_norm.",
    r"\.q_proj_weight|\.to_q\.weight": ".to_query.weight",
    r"\.k_proj_weight": ".to_key.weight",
    r"\.v_proj_weight": ".to_value.weight",
    r"\.(out_proj|to_out)\.": ".out.",
}
_CONCH_UNUSED = ("text", "logit_scale", "visual.attn_pool_caption", "visual.ln_caption", "visual.proj_contrast")


def unchanged(state: State) -> State:
    """Return weights that were published with timm's names."""
    return state


def ctranspath(state: State) -> State:
    """Convert from an old timm, which stored its index tables and put each downsampling in the stage before."""
    state = {key: tensor for key, tensor in state.items() if not key.endswith(("relative_position_index", "attn_mask"))}
    if not any(key.startswith("layers.0.downsample") for key in state):
        return state
    return {_in_next_stage(key): tensor for key, tensor in state.items()}


def _in_next_stage(key: str) -> str:
    """Move a downsampling layer's key on by one stage, and leave any other key as it is."""
    return re.sub(r"^layers\.(\d)\.downsample", lambda stage: f"layers.{int(stage[1]) + 1}.downsample", key)


def moco(state: State) -> State:
    """Keep the base encoder of a MoCo checkpoint, which also holds a momentum encoder."""
    prefix = "base_encoder."
    base = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    return base or state


def without_last_stage(state: State) -> State:
    """Drop a ResNet's fourth stage."""
    return {key: tensor for key, tensor in state.items() if not key.startswith("layer4.")}


def dinov2(state: State) -> State:
    """Convert from DINOv2's own code, or from the transformers library, with its three layers for timm's `qkv`."""
    renamed = {_renamed(key, _TRANSFORMERS_NAMES): tensor for key, tensor in state.items()}
    renamed.pop("mask_token", None)
    if any(key.endswith("register_tokens") for key in state):
        _add_position_to_class_token(renamed)
    query_keys = [key for key in renamed if ".attn.query." in key]
    for query_key in query_keys:
        part_keys = [query_key.replace("query", part) for part in ("query", "key", "value")]
        parts = [renamed.pop(key) for key in part_keys if key in renamed]
        renamed[query_key.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def _add_position_to_class_token(state: State) -> None:
    """Leave the position table to the patches, as timm does where a model has registers."""
    if "cls_token" in state and "pos_embed" in state:
        state["cls_token"] = state["cls_token"].float() + state["pos_embed"][:, :1].float()
        state["pos_embed"] = state["pos_embed"][:, 1:]


def conch(state: State) -> State:
    """Keep the part of CONCH that makes a tile's features, without its text model or its projection to text."""
    renamed = {_renamed(key, _CONCH_NAMES): state[key] for key in state if not key.startswith(_CONCH_UNUSED)}
    _split(renamed, "in_proj_bias", ["to_query.bias", "to_key.bias", "to_value.bias"])
    _split(renamed, "to_kv.weight", ["to_key.weight", "to_value.weight"])
    return renamed


def _split(state: State, packed: str, parts: list[str]) -> None:
    """Replace a tensor of the attention pool with the equal parts that it packs, if the file has it."""
    tensor = state.pop(f"pool_by_attention.{packed}", None)
    if tensor is not None:
        for part, rows in zip(parts, tensor.tensor_split(len(parts)), strict=True):
            state[f"pool_by_attention.{part}"] = rows.clone()


def _renamed(key: str, names: dict[str, str]) -> str:
    for pattern, replacement in names.items():
        key = re.sub(pattern, replacement, key)
    return key


def vit(state: State) -> State:
    """Convert from the transformers library, and drop its classifier."""
    return {key: tensor for key, tensor in dinov2(state).items() if not key.startswith(("classifier.", "pooler."))}


def resample_positions(stored: Tensor, wanted: Tensor, layout: Callable[[State], State]) -> Tensor:
    """Resize a ViT's position table to the shape of `wanted`, as the library that published this layout would.

    The work is done in float64, so that the result has the same hash on every CPU.
    """
    old_side = math.isqrt(stored.shape[1])
    new_side = math.isqrt(wanted.shape[1])
    prefix = stored.shape[1] - old_side**2  # the class token and any registers
    grid = stored[:, prefix:].double().unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    mode = "bilinear" if layout is conch else "bicubic"
    grid = nn.functional.interpolate(grid, new_side, mode=mode, antialias=layout not in (dinov2, conch))
    return torch.cat([stored[:, :prefix].float(), grid.flatten(2).mT.float()], 1)


class ConvStem(nn.Module):
    """CTransPath's patch embedding. It ignores the arguments that timm gives a patch embedding."""

    def __init__(self, **_: object) -> None:
        super().__init__()
        self.grid_size = (56, 56)
        self.proj = nn.Sequential()
        for inputs, outputs in ((3, 12), (12, 24)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            self.proj.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
        self.proj.append(nn.Conv2d(24, 96, 1))
        self.norm = nn.LayerNorm(96)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.norm(self.proj(images).permute(0, 2, 3, 1))
        return tokens
