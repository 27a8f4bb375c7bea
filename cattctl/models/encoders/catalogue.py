"""The encoders known by name. A name fixes everything that decides the features, apart from the weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import timm
from timm.layers import SwiGLUPacked  # type: ignore[attr-defined]
from torch import nn

from cattctl.errors import CattctlError
from cattctl.models.encoders import layouts
from cattctl.models.weights import State

Norm = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation of each colour, from 0 to 1

IMAGENET: Norm = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIMUS: Norm = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT: Norm = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
HIBOU: Norm = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
CLIP: Norm = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF: Norm = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class EncoderEntry:
    """How to build an encoder, where its weights are, and which tiles it was trained on."""

    architecture: str  # timm's name for it
    licence: str
    hub: str | None = None  # its repository on Hugging Face
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm.create_model
    norm: Norm = IMAGENET
    pooling: str | None = "token"  # also "token+mean", "attention", "avg" and "layer3"; None is the network's own
    tile_size: int = 224
    mpp: float = 0.5
    input_size: int | None = 224  # None takes the tile as it is
    resize: str = "bilinear"  # also "bicubic", and "bicubic-crop": to 256 px, of which the middle is kept
    gated: bool = False  # whether its makers must grant access to the weights
    layout: Callable[[State], State] = layouts.unchanged
    files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")  # the first that `hub` has holds the weights
    attention_pool: dict[str, Any] | None = None  # for AttentionPool, if the pooling is "attention"
    is_described: bool = False  # whether its repository gave the `arguments`, which its name then does not show

    @property
    def identity(self) -> str:
        """The architecture with its number of heads, which is the one setting that the weights' shapes do not show.

        A described entry has all its arguments here, so that a run can build it again without the hub.
        """
        if self.is_described and self.arguments:
            return f"{self.architecture} {json.dumps(self.arguments, sort_keys=True)}"
        heads = self.arguments.get("num_heads")
        return f"{self.architecture}, {heads} heads" if heads else self.architecture

    @property
    def is_vit(self) -> bool:
        """Whether it is one of timm's plain vision transformers."""
        return self.architecture.startswith("vit")


_APACHE = "Apache-2.0"
_NC_ND = "CC BY-NC-ND 4.0, non-commercial"

_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = _LAYER_SCALE | {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
_GIANT = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334}

_VIRCHOW = EncoderEntry(
    "vit_huge_patch14_224",
    _APACHE,
    hub="paige-ai/Virchow",
    arguments=_SWIGLU | {"mlp_ratio": 5.3375},
    pooling="token+mean",
    resize="bicubic",
    gated=True,
)
_VIRCHOW2 = replace(_VIRCHOW, licence=_NC_ND, hub="paige-ai/Virchow2", arguments=_VIRCHOW.arguments | {"reg_tokens": 4})
_H_OPTIMUS = EncoderEntry(
    "vit_giant_patch14_reg4_dinov2", _APACHE, hub="bioptimus/H-optimus-0", arguments=_LAYER_SCALE, norm=OPTIMUS
)
_MIDNIGHT = EncoderEntry(
    "vit_giant_patch14_dinov2", "MIT", hub="kaiko-ai/midnight", norm=HALF, gated=True, layout=layouts.dinov2
)
_H0_MINI = EncoderEntry(
    "vit_base_patch14_reg4_dinov2",
    _NC_ND,
    hub="bioptimus/H0-mini",
    arguments=_SWIGLU | {"mlp_ratio": 5.33334},
    norm=OPTIMUS,
    resize="bicubic",
    gated=True,
)
_HIBOU_B = replace(_H0_MINI, licence=_APACHE, hub="histai/hibou-b", norm=HIBOU, layout=layouts.dinov2)
_CONCH = EncoderEntry(
    "vit_base_patch16_224",
    _NC_ND,
    hub="MahmoodLab/CONCH",
    norm=CLIP,
    pooling="attention",
    tile_size=512,
    input_size=448,
    resize="bicubic",
    gated=True,
    layout=layouts.conch,
    files=("pytorch_model.bin",),
    attention_pool={"width": 512, "bias": True},
)
_CLAM = EncoderEntry(
    "resnet50",
    "unverified",
    hub="timm/resnet50.tv_in1k",
    pooling="layer3",
    tile_size=256,
    layout=layouts.without_last_stage,
)


def _kaiko(architecture: str) -> EncoderEntry:
    hub = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return EncoderEntry(architecture, "Kaiko, non-commercial", hub, norm=HALF, tile_size=256)


def _lunit(architecture: str) -> EncoderEntry:
    return EncoderEntry(architecture, "Lunit, non-commercial", hub=f"1aurent/{architecture}.lunit_dino", norm=LUNIT)


ENCODERS = {
    "resnet18": EncoderEntry("resnet18", _APACHE, hub="timm/resnet18.a1_in1k", pooling="avg", input_size=None),
    "ctranspath": EncoderEntry(
        "swin_tiny_patch4_window7_224",
        "GPL-3.0, non-commercial",
        arguments={"embed_layer": layouts.ConvStem},
        pooling="avg",
        tile_size=256,
        mpp=1.0,
        layout=layouts.ctranspath,
    ),
    "moco-vit-s": EncoderEntry(
        "vit_small_patch16_224", "non-commercial", arguments={"num_heads": 12}, layout=layouts.moco
    ),
    "dinov2-small": EncoderEntry(
        "vit_small_patch14_dinov2", _APACHE, hub="facebook/dinov2-small", layout=layouts.dinov2
    ),
    "uni": EncoderEntry(
        "vit_large_patch16_224", _NC_ND, hub="MahmoodLab/UNI", arguments=_LAYER_SCALE, tile_size=256, gated=True
    ),
    "uni2-h": EncoderEntry(
        "vit_giant_patch14_224",
        _NC_ND,
        hub="MahmoodLab/UNI2-h",
        arguments=_SWIGLU | _GIANT | {"depth": 24, "reg_tokens": 8, "no_embed_class": True},
        tile_size=256,
        gated=True,
    ),
    "virchow": _VIRCHOW,
    "virchow-cls": replace(_VIRCHOW, pooling="token"),
    "virchow2": _VIRCHOW2,
    "virchow2-cls": replace(_VIRCHOW2, pooling="token"),
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": replace(_H_OPTIMUS, licence=_NC_ND, hub="bioptimus/H-optimus-1", gated=True),
    "h0-mini": _H0_MINI,
    "h0-mini-cls-mean": replace(_H0_MINI, pooling="token+mean"),
    "conch": _CONCH,
    "conch-1.5": replace(
        _CONCH,
        architecture="vit_large_patch16_224",
        hub="MahmoodLab/conchv1_5",
        arguments=_LAYER_SCALE,
        norm=IMAGENET,
        resize="bilinear",
        files=("pytorch_model_vision.bin",),
        attention_pool={"width": 768, "bias": False},
    ),
    "hibou-b": _HIBOU_B,
    "hibou-l": replace(
        _HIBOU_B,
        architecture="vit_large_patch14_reg4_dinov2",
        hub="histai/hibou-L",
        arguments=_SWIGLU | {"mlp_ratio": 5472 / 1024},
    ),
    "gpfm": EncoderEntry(
        "vit_large_patch14_dinov2",
        "MIT or CC BY-NC-ND 4.0, as reports differ",
        hub="majiabo/GPFM",
        resize="bicubic",
        files=("GPFM.pth",),
    ),
    "prov-gigapath": EncoderEntry(
        "vit_giant_patch14_dinov2",
        "Apache-2.0, research only",
        hub="prov-gigapath/prov-gigapath",
        arguments=_GIANT | {"patch_size": 16, "depth": 40},
        tile_size=256,
        resize="bicubic-crop",
        gated=True,
    ),
    "phikon": EncoderEntry("vit_base_patch16_224", "Owkin, non-commercial", hub="owkin/phikon", layout=layouts.vit),
    "phikon-v2": EncoderEntry(
        "vit_large_patch16_224",
        "Owkin, non-commercial",
        hub="owkin/phikon-v2",
        arguments=_LAYER_SCALE,
        layout=layouts.dinov2,
    ),
    "midnight": _MIDNIGHT,
    "midnight-cls-mean": replace(_MIDNIGHT, pooling="token+mean"),
    "openmidnight": EncoderEntry(
        "vit_giant_patch14_reg4_dinov2",
        _APACHE,
        hub="SophontAI/OpenMidnight",
        gated=True,
        layout=layouts.dinov2,
        files=("teacher_checkpoint_load.pt",),
    ),
    "kaiko-vits8": _kaiko("vit_small_patch8_224"),
    "kaiko-vits16": _kaiko("vit_small_patch16_224"),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224"),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224"),
    "kaiko-vitl14": _kaiko("vit_large_patch14_reg4_dinov2"),
    "lunit-vits8": _lunit("vit_small_patch8_224"),
    "lunit-vits16": _lunit("vit_small_patch16_224"),
    "clam-resnet50": _CLAM,
    "clam-resnet50-unresized": replace(_CLAM, input_size=None),
}


def find_encoder(name: str) -> tuple[str, EncoderEntry]:
    """Return an encoder's own name and its entry, given that name or its hub id in any letter case, or `timm:NAME`."""
    for known, entry in ENCODERS.items():
        hub = entry.hub or known
        if name.casefold() in (known, hub.casefold()):
            return known, entry
    timm_entry = _timm_entry(name.removeprefix("timm:")) if name.startswith("timm:") else None
    if not timm_entry:
        raise CattctlError(
            f"There is no encoder {name!r}. Use timm:NAME with a timm model, timm:hf-hub:OWNER/NAME, a file that ends "
            f"in .onnx, or one of {', '.join(ENCODERS)}."
        )
    return name, timm_entry


def _timm_entry(model: str) -> EncoderEntry | None:
    """Return an entry made from timm's own settings for a model, or None if timm has no such model."""
    if not timm.is_model(model):
        return None
    try:
        config = timm.get_pretrained_cfg(model)
    except RuntimeError:  # the model exists, but not with this tag
        return None
    if config is None:
        return None
    return EncoderEntry(
        architecture=model.partition(".")[0],
        licence=config.license or "unknown",
        norm=(tuple(map(float, config.mean)), tuple(map(float, config.std))),
        pooling=None,
        input_size=config.input_size[-1] if config.fixed_input_size else None,
    )
