"""What a trained head's dictionary entries stand for: the slides nearest to each, and tiles of them."""

import base64
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cattctl.cohort.cases import Case
from cattctl.errors import Rejected
from cattctl.models.aggregators.aggregator import Aggregator, Bags
from cattctl.models.head import HeadModule
from cattctl.training.bags.dataset import TrainingBag

log = logging.getLogger(__name__)

EXAMPLES = 3  # pictures of an entry
MAX_PICTURED = 64  # entries, since each picture opens a slide
PICTURE_SIDE = 128  # pixels


@dataclass(frozen=True)
class Entry:
    """One entry of a dictionary, as the report shows it."""

    number: int
    cases: list[Case]  # those nearer to it than to any other entry, nearest first
    pictures: list[tuple[Case, str]]  # each a JPEG in base64


@torch.inference_mode()
def describe_entries(head: HeadModule, bags: Sequence[TrainingBag]) -> list[Entry]:
    """Return the dictionary's entries, those with the most slides first. A head with no causal branch has none."""
    distances = _distances(head, bags)
    if distances is None:
        return []
    shortest, nearest_entry = distances.min(1)
    bags_of: list[list[TrainingBag]] = [[] for _ in range(distances.shape[1])]
    for index in shortest.argsort().tolist():
        bags_of[nearest_entry[index]].append(bags[index])
    largest_first = sorted(range(len(bags_of)), key=lambda number: -len(bags_of[number]))
    entries = []
    for rank, number in enumerate(largest_first):
        examples = bags_of[number][:EXAMPLES] if rank < MAX_PICTURED else []
        slides = [bag.slides[0] for bag in examples]
        pictures = [(bag.case, picture) for bag in slides if (picture := _typical_tile(head, bag))]
        entries.append(Entry(number, [bag.case for bag in bags_of[number]], pictures))
    return entries


def _distances(head: HeadModule, bags: Sequence[TrainingBag]) -> Tensor | None:
    """Return the distance from each bag to each entry. IBMIL's members each have a dictionary: this is the first's."""
    member = head.members[0]
    assert isinstance(member, Aggregator)
    if member.catt:
        means = torch.tensor(np.stack([bag.mean for bag in bags])).float()
        return torch.cdist(head.standardiser(means), member.catt.dictionary)
    if member.ibmil:
        pooled = [member(Bags(head.standardiser(bag.features()), [bag.tiles])).pooled for bag in bags]
        return torch.cdist(torch.cat(pooled), member.ibmil.dictionary[None]).amin(1)
    return None


def _typical_tile(head: HeadModule, bag: TrainingBag) -> str | None:
    """Return the tile nearest to the bag's mean as a JPEG in base64, or None if its slide cannot be read."""
    if not (bag.slide and bag.origin):
        return None
    features = head.standardiser(bag.features())
    number = int((features - features.mean(0)).norm(dim=1).argmin())
    try:
        with bag.open_tiles() as tiles:
            image = Image.fromarray(tiles.read(np.array([number]))[0])
    except Rejected as error:  # it was moved or replaced during training
        log.warning("The report shows no tile of %s: %s", bag.case.slide_id, error)
        return None
    jpeg = io.BytesIO()
    image.resize((PICTURE_SIDE, PICTURE_SIDE), Image.Resampling.LANCZOS).save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
