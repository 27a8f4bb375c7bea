"""The registry of architectures, and a whole model."""

import copy
from pathlib import Path
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.std_conv import StdConv2d, StdConv2dSame
from torch import Tensor, nn

from cattctl.errors import CattctlError
from cattctl.models.multilabel.backbone import Backbone, depth_of, empty_network, find_backbone, pretrained_network
from cattctl.models.multilabel.multilevel import Multilevel
from cattctl.models.multilabel.parts import Classifiers, ImageHead
from cattctl.models.multilabel.pooled import Ccd, Ida, Plain
from cattctl.models.multilabel.queried import Ctran, Q2l, Tadcl, Tsformer
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.models.weights import State

HEADS: dict[str, type[ImageHead]] = {
    "multilevel": Multilevel,
    "plain": Plain,
    "q2l": Q2l,
    "c-tran": Ctran,
    "ida": Ida,
    "ccd": Ccd,
    "ts-former": Tsformer,
    "ta-dcl": Tadcl,
}
UNSCALED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


class ImageModel(nn.Module):
    def __init__(self, spec: ImageSpec, network: Any) -> None:
        super().__init__()
        kind, learns = HEADS[spec.architecture], not spec.frozen
        try:
            levels = kind.levels(spec, depth_of(network)) if kind.levels is not ImageHead.levels else 0
            if levels and levels > depth_of(network):
                raise ValueError(f"it has {depth_of(network)} blocks, not {levels}")
            tokens = spec.labels * (kind is Multilevel and learns and spec.class_tokens == "each")
            norm = UNSCALED if spec.mode == "released" and learns else find_backbone(spec.backbone)[1].norm
            self.spec, self.backbone = spec, Backbone(network, spec.size, norm, levels, tokens, spec.frozen)
            self.head = kind(spec, self.backbone.shape())
        except (ValueError, RuntimeError, AssertionError) as error:
            raise CattctlError(
                f"{spec.backbone} cannot carry {spec.architecture} at {spec.size} px: {error}."
            ) from error
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        rows: Tensor = self.head(self.backbone(images))
        return rows

    def folded(self) -> "ImageModel":
        """A copy for inference, in which what follows from the weights alone is worked out."""
        twin = copy.deepcopy(self).eval().requires_grad_(False)
        for part in twin.modules():
            if isinstance(part, Classifiers):
                part.fold()
            elif isinstance(part, StdConv2d | StdConv2dSame):
                _fold_standardising(part)
        return twin


def pretrained_model(spec: ImageSpec, weights: Path | None) -> ImageModel:
    return ImageModel(spec, pretrained_network(spec.backbone, spec.size, weights))


def restore_model(spec: ImageSpec, state: State) -> ImageModel:
    """Nothing is downloaded."""
    model = ImageModel(spec, empty_network(spec.backbone, spec.size))
    model.load_state_dict(state)
    return model.requires_grad_(False)


def _fold_standardising(layer: Any) -> None:
    variance, mean = torch.var_mean(layer.weight, (1, 2, 3), correction=0, keepdim=True)
    layer.weight = nn.Parameter((layer.weight - mean) * (variance + layer.eps).rsqrt(), requires_grad=False)
    layer.__class__ = Conv2dSame if getattr(layer, "same_pad", False) else nn.Conv2d
