"""Models on the Hugging Face hub. Only their settings and their weights are fetched, so none of their code runs."""

import json
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from cattctl.errors import CattctlError, listed
from cattctl.models.encoders.catalogue import EncoderEntry, Norm

CONFIG = "config.json"
# The arguments with which timm would read a file or the network, where it should only build layers.
LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")


def download_weights(name: str, entry: EncoderEntry) -> Path:
    """Fetch an encoder's published weights into the hub's cache, and return the file."""
    if not entry.hub:
        raise CattctlError(
            f"{name} is on no model hub. Get its checkpoint from its authors, at "
            f"https://github.com/Xiyue-Wang/TransPath ({entry.licence}), and give that file as weights (--weights)."
        )
    return _download(name, entry.hub, entry.files, gated=entry.gated)


def hub_entry(name: str, repository: str, weights: Path | None) -> EncoderEntry:
    """Return the entry that a timm repository's settings describe. A copy of them beside `weights` comes first."""
    if weights and (weights.parent / CONFIG).is_file():
        path = weights.parent / CONFIG
    else:
        path = _download(name, repository, (CONFIG,), gated=False)
    try:
        return _entry_of(json.loads(path.read_bytes()), repository)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CattctlError(
            f"The {CONFIG} of {name} does not describe a timm model ({cause}), and cattctl runs no code from the hub. "
            "Export the model to ONNX, and give that file as extractor (--extractor)."
        ) from error


def described_entry(
    repository: str, architecture: str, arguments: dict[str, Any], norm: Norm, input_size: int | None, resize: str
) -> EncoderEntry:
    """Return the entry of a timm repository. Raise ValueError for settings that would do more than build layers."""
    if not timm.is_model(architecture):
        raise ValueError(f"timm {timm.__version__} has no architecture {architecture!r}")
    if loading := [key for key in arguments if key.startswith(LOADING_ARGUMENTS)]:
        raise ValueError(f"it sets {listed(loading)}")
    return EncoderEntry(
        architecture,
        licence=f"see https://huggingface.co/{repository.partition('@')[0]}",
        hub=repository,
        arguments=arguments,
        norm=norm,
        pooling=None,
        input_size=input_size,
        resize=resize,
        is_described=True,
    )


def _entry_of(config: dict[str, Any], repository: str) -> EncoderEntry:
    architecture = config["architecture"]
    pixels = config.get("pretrained_cfg", config)  # an old repository has everything at the top
    arguments = dict(config.get("model_args") or {})
    arguments.pop("num_classes", None)
    norm = (tuple(map(float, pixels["mean"])), tuple(map(float, pixels["std"])))
    if not pixels.get("fixed_input_size") and "img_size" not in arguments:
        return described_entry(repository, architecture, arguments, norm, None, "bilinear")
    size = arguments.get("img_size") or pixels["input_size"]
    side = int(size[-1] if isinstance(size, list) else size)
    resize = "bicubic" if pixels.get("interpolation") == "bicubic" else "bilinear"
    return described_entry(repository, architecture, arguments | {"img_size": side}, norm, side, resize)


def _download(name: str, repository: str, files: tuple[str, ...], *, gated: bool) -> Path:
    """Return the first of the files that the repository has. Its id may end in `@REVISION`."""
    owner_and_name, _, revision = repository.partition("@")
    try:
        for file in files[:-1]:
            try:
                return Path(hf_hub_download(owner_and_name, file, revision=revision or None))
            except RemoteEntryNotFoundError:
                continue
        return Path(hf_hub_download(owner_and_name, files[-1], revision=revision or None))
    except Exception as error:  # the hub's client and the network each have their own errors
        access = "It is gated: ask for access at" if gated else "Check the name, the network and any terms at"
        wanted = f"its weights and {CONFIG}" if files == (CONFIG,) else "the file"
        raise CattctlError(
            f"Cannot download {name} ({type(error).__name__}). {access} https://huggingface.co/{owner_and_name}, "
            f"then run `hf auth login` or set HF_TOKEN. Or fetch {wanted} on another machine, and give the weights' "
            "file as weights (--weights)."
        ) from error
