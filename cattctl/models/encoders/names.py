"""From what a user calls an encoder, or what a run recorded of it, to its entry."""

import json
import re
from dataclasses import replace
from pathlib import Path

from cattctl.errors import CattctlError
from cattctl.models.encoders import hub
from cattctl.models.encoders.catalogue import ENCODERS, EncoderEntry, Norm, find_encoder

HUB = "timm:hf-hub:"
HUB_SPELLINGS = re.compile(r"(?:timm:)?hf[-_]hub:(.+)")

# What TRIDENT, STAMP, CLAM and LazySlide call an encoder, in letters and digits alone, if that differs from our name.
ALIASES = {
    "univ1": "uni",
    "univ2": "uni2-h",
    "uni2": "uni2-h",
    "gigapath": "prov-gigapath",
    "resnet50": "clam-resnet50",
    "resnet50trunc": "clam-resnet50",
    "conchv1": "conch",
    "conchv15": "conch-1.5",
    "phikonv1": "phikon",
    "midnight12k": "midnight",
    "virchowfull": "virchow",
}


def choose_entry(name: str, weights: Path | None = None) -> tuple[str, EncoderEntry]:
    """Return an encoder's own name and its entry, given any of its names. A hub's model has its settings fetched."""
    if on_hub := HUB_SPELLINGS.fullmatch(name):
        return _on_hub(on_hub[1], weights)
    spellings = {_letters_and_digits(known): known for known in ENCODERS} | ALIASES
    return find_encoder(spellings.get(_letters_and_digits(name), name))


def recorded_entry(name: str, identity: str, norm: Norm, input_size: int, resize: str) -> EncoderEntry:
    """Return the entry of an encoder that a run or a bundle describes. Nothing is downloaded."""
    if not name.startswith(HUB):
        _, entry = find_encoder(name)
        return replace(entry, norm=norm)
    architecture, _, arguments = identity.partition(" ")
    try:
        stated = json.loads(arguments or "{}")
        return hub.described_entry(name.removeprefix(HUB), architecture, stated, norm, input_size, resize)
    except ValueError as error:
        raise CattctlError(f"{name} cannot be built again: {error}.") from error


def _on_hub(repository: str, weights: Path | None) -> tuple[str, EncoderEntry]:
    """Prefer the catalogue's entry, since many repositories leave some of their settings to a snippet of code."""
    for known, entry in ENCODERS.items():
        is_whole = entry.pooling != "layer3"  # CLAM's ResNet is only a part of the model in its repository
        if is_whole and entry.hub and entry.hub.casefold() == repository.casefold():
            return known, entry
    name = HUB + repository
    return name, hub.hub_entry(name, repository, weights)


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.casefold())
