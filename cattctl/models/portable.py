"""A model as a bundle holds it for the PyTorch backend: a description in JSON, and its weights as safetensors."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from cattctl.errors import CattctlError
from cattctl.models.encoders.catalogue import EncoderEntry, find_encoder
from cattctl.models.encoders.encoder import EncoderModule, restore_encoder
from cattctl.models.encoders.names import recorded_entry
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.models.multilabel.model import ImageModel, restore_model
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.records import parse_record


@dataclass(frozen=True)
class _EncoderDescription:
    """An encoder, as a bundle describes it. These fields are the keys of that JSON."""

    extractor: str
    tile_size: int
    mpp: float
    half: bool
    # What its name may not say. A bundle of format 4 has none of these.
    identity: str = ""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    input_size: int = 0
    resize: str = ""

    @classmethod
    def of(cls, encoder: EncoderModule, half: bool) -> Self:
        entry = encoder.entry
        named = (encoder.name, encoder.tile_size, encoder.mpp, half)
        return cls(*named, entry.identity, *entry.norm, encoder.input_size, entry.resize)

    def entry(self) -> EncoderEntry:
        if not self.identity:
            _, entry = find_encoder(self.extractor)
            return entry
        return recorded_entry(self.extractor, self.identity, (self.mean, self.std), self.input_size, self.resize)


class HalfEncoder(nn.Module):
    """An encoder whose convolutions and matrix products run in float16. Norms and softmax keep float32."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        for layer in encoder.modules():
            if type(layer) in (nn.Linear, nn.Conv2d):
                layer.half()  # or each call would cast its weights again

    def forward(self, tiles: Tensor) -> Tensor:
        with torch.autocast(tiles.device.type, torch.float16, cache_enabled=False):
            features: Tensor = self.encoder(tiles)
        return features.float()


def describe(model: HeadModule | EncoderModule | ImageModel, half: bool = False) -> bytes:
    """Return the JSON from which `unpack` rebuilds this model. With `half`, it is rebuilt to run in float16."""
    description: dict[str, Any]
    if isinstance(model, ImageModel):
        description = {"image": asdict(model.spec), "half": half}
    elif isinstance(model, HeadModule):
        description = {"head": asdict(model.spec)}
    else:
        description = {"encoder": asdict(_EncoderDescription.of(model, half))}
    return json.dumps(description).encode()


def pack_weights(model: HeadModule | EncoderModule | ImageModel) -> bytes:
    """Return the model's weights as safetensors."""
    module = model.network if isinstance(model, EncoderModule) else model
    return save({name: tensor.contiguous() for name, tensor in module.state_dict().items()})


def unpack(description: bytes, weights: bytes) -> nn.Module:
    """Rebuild a model from what `describe` and `pack_weights` gave. Nothing is downloaded."""
    try:
        return _rebuild(json.loads(description), weights)
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise CattctlError(f"PyTorch cannot rebuild the model: {error!s:.300}. Use another backend.") from error


def _rebuild(description: dict[str, Any], weights: bytes) -> nn.Module:
    if "head" in description:
        head = HeadModule(parse_record(HeadSpec, description["head"]))
        head.load_state_dict(load(weights))
        return head
    if "image" in description:
        model = restore_model(parse_record(ImageSpec, description["image"]), load(weights)).folded()
        backbone = HalfEncoder(model.backbone) if description["half"] else model.backbone
        return nn.Sequential(backbone, model.head)
    described = parse_record(_EncoderDescription, description["encoder"])
    encoder = restore_encoder(described.extractor, described.entry(), load(weights), described.tile_size, described.mpp)
    return HalfEncoder(encoder) if described.half else encoder
