"""A model as a bundle holds it for the torch backend: a description in JSON, and its weights as safetensors."""

import json
from dataclasses import asdict, dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from cattctl.errors import CattctlError
from cattctl.models.extractors import Extractor, restore_extractor
from cattctl.models.head import Head, HeadSpec
from cattctl.records import parse_record


@dataclass(frozen=True)
class EncoderSpec:
    extractor: str
    tile_size: int
    mpp: float
    half: bool


class HalfEncoder(nn.Module):
    """Convolutions and matrix products in float16. Norms and softmax keep float32."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.extractor = extractor
        for layer in extractor.modules():
            if type(layer) in (nn.Linear, nn.Conv2d):  # or each call would cast their weights again
                layer.half()

    def forward(self, tiles: Tensor) -> Tensor:
        with torch.autocast(tiles.device.type, torch.float16, cache_enabled=False):
            features: Tensor = self.extractor(tiles)
        return features.float()


def describe(model: Head | Extractor, half: bool = False) -> bytes:
    if isinstance(model, Head):
        return json.dumps({"head": asdict(model.spec)}).encode()
    return json.dumps({"encoder": asdict(EncoderSpec(model.name, model.tile_size, model.mpp, half))}).encode()


def pack_weights(model: Head | Extractor) -> bytes:
    state = (model if isinstance(model, Head) else model.network).state_dict()
    return save({name: tensor.contiguous() for name, tensor in state.items()})


def unpack(description: bytes, weights: bytes) -> nn.Module:
    try:
        if "head" in (described := json.loads(description)):
            head = Head(parse_record(HeadSpec, described["head"]))
            head.load_state_dict(load(weights))
            return head
        spec = parse_record(EncoderSpec, described["encoder"])
        extractor = restore_extractor(spec.extractor, load(weights), spec.tile_size, spec.mpp)
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise CattctlError(f"PyTorch cannot rebuild the model: {error!s:.300}. Use another backend.") from error
    return HalfEncoder(extractor) if spec.half else extractor
