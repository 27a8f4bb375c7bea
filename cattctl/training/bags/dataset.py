"""A cohort's bags, checked once and then read as they are needed."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cattctl.aliases import Labels, Progress, Unit
from cattctl.cohort.bag_copies import Outline, copies_among, outline_of
from cattctl.cohort.cases import Case, Cohort
from cattctl.cohort.copies import link_equals, mark_copies
from cattctl.cohort.folds import Split
from cattctl.cohort.recognition import sketch_of
from cattctl.engine.bundle.manifest import Claim
from cattctl.engine.features.origin import Origin
from cattctl.engine.review import Findings, review
from cattctl.engine.tiling.tiles import Tiles, open_tiles
from cattctl.errors import CattctlError, Rejected, listed
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.results import Reason, Request
from cattctl.training.bags.memory import usable_memory
from cattctl.training.bags.read_ahead import read_ahead, reader_count
from cattctl.training.bags.stored import Features, Held, Stored, read_and_locate, read_in_order

log = logging.getLogger(__name__)

HELD_SHARE = 1 / 3  # of the usable memory. Bags beyond it stay in their files
ROWS_AT_ONCE = 128  # so that their float64 copy stays in the processor's cache
SHA256_DIGITS = 64
NEW_TISSUE_FORMAT = 3  # feature files before it had their tiles chosen and read by other rules


@dataclass(frozen=True, kw_only=True)
class TrainingBag:
    """One case's bag: where it is, and all that training needs of it without reading it again."""

    case: Case
    source: Request  # of the features
    slide: Request | None  # if the run has slides
    tiles: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    origin: Origin | None  # if cattctl made the features
    claim: Claim | None  # what another tool's file says of them
    has_positions: bool
    sketch: tuple[float, ...]
    reasons: tuple[Reason, ...]  # why its slide's quality would send it to review
    stored: Stored
    parts: tuple["TrainingBag", ...] = ()  # a patient's slides, in the order of their rows

    @property
    def slides(self) -> tuple["TrainingBag", ...]:
        """The bag of each slide whose tiles it holds."""
        return self.parts or (self,)

    def features(self) -> Tensor:
        """Return a row of features for each tile."""
        return torch.from_numpy(self.stored.read())

    @contextmanager
    def open_tiles(self) -> Iterator[Tiles]:
        """Open its slide, with a tile for each row of its features."""
        positions = read_in_order(self.source).positions
        assert positions and self.slide and self.origin
        path = Path(self.slide.path)
        tiling = self.origin.fingerprint.tiling
        with open_tiles(path, tiling, self.origin.tissue, slide_mpp=self.slide.slide_mpp) as tiles:
            tiles.keep_at(positions.coords)
            yield tiles


@dataclass(frozen=True)
class Dataset:
    """The bags to train on, and what became of the cohort's other rows and files."""

    bags: list[TrainingBag]
    left_out: dict[str, Reason]
    unnamed: list[str] = field(default_factory=list)  # the files that no row names
    splits: tuple[Split, ...] = ()  # the given ones, once the copies of each slide are on one side
    encoder: EncoderModule | None = None  # for a run to keep
    unit: Unit = "slide"  # what each bag is of

    @property
    def slides(self) -> list[TrainingBag]:
        """The bag of each slide, even if they are pooled."""
        return [slide for bag in self.bags for slide in bag.slides]

    @property
    def cases(self) -> list[Case]:
        """Each bag's case. Copies share their `content`."""
        return [bag.case for bag in self.bags]

    def chosen(self, numbers: Labels) -> list[TrainingBag]:
        """Return the bags with these numbers."""
        return [self.bags[number] for number in numbers.tolist()]

    def warnings(self) -> list[str]:
        """Return what a reader of the figures should know of the slides. It names none, for the model card has it."""
        for_review = [bag for bag in self.slides if bag.reasons]
        if not for_review:
            return []
        codes = Counter(reason.code for bag in for_review for reason in bag.reasons)
        counts = listed([f"{count} {code}" for code, count in codes.most_common()])
        return [
            f"{len(for_review)} of the {len(self.slides)} slides would go to review for their quality ({counts}). "
            "The run's report lists them."
        ]


class _Checked(NamedTuple):
    """A bag that has just been read."""

    bag: TrainingBag  # with its features left in their file
    outline: Outline
    features: Features


def load_dataset(features: Cohort, progress: Progress, slides: Cohort | None = None) -> Dataset:
    """Read each bag once, refuse bags that were not made alike, and mark the copies.

    `slides` has the same cases as `features`, if the run made the features itself.
    """

    def check(case: Case) -> _Checked | Reason:
        try:
            return _check(case, sources[case], slides.sources[case] if slides else None)
        except Rejected as error:
            return Reason(error.code, error.message)

    sources = dict(features.sources)
    bags: list[TrainingBag] = []
    outlines = []
    room = usable_memory() * HELD_SHARE
    progress("Reading features", 0, len(sources))
    with closing(read_ahead(check, sources, _readers_for(list(sources.values())))) as results:
        for done, (case, checked) in enumerate(zip(sources, results, strict=True), 1):
            progress("Reading features", done, len(sources))
            if isinstance(checked, Reason):
                features.leave_out(case, checked)
                continue
            room -= checked.features.nbytes
            bag = replace(checked.bag, stored=Held(checked.features)) if room >= 0 else checked.bag
            bags.append(bag)
            outlines.append(checked.outline)
            _require_made_alike(bag, bags[0])
            for reason in bag.reasons:
                log.warning("Check %s (%s): %s", case.slide_id, reason.code, reason.message)

    cases = mark_copies([bag.case for bag in bags], copies_among(outlines) + _of_one_slide(bags))
    marked = [replace(bag, case=case) for bag, case in zip(bags, cases, strict=True)]
    return Dataset(marked, features.left_out, features.unnamed)


def _readers_for(sources: Sequence[Request]) -> int:
    """Return how many threads read the cohort. The arrays of an .npz file can only be read one at a time."""
    if any(source.key is not None for source in sources):
        return 0
    largest = 0
    for source in sources:
        with suppress(OSError):  # reading the bag will say what is wrong
            largest = max(largest, Path(source.path).stat().st_size)
    return reader_count(2 * largest)  # float16 is widened


def _check(case: Case, source: Request, slide: Request | None) -> _Checked:
    bag, stored = read_and_locate(source)
    features = bag.features
    mean = features.mean(0, dtype=float)
    training_bag = TrainingBag(
        case=case,
        source=source,
        slide=slide,
        tiles=len(features),
        mean=mean,
        variance=_variance(features, mean),
        origin=bag.origin,
        claim=bag.claim,
        has_positions=bag.coordinates is not None,
        sketch=sketch_of(features),
        reasons=tuple(review(Findings(bag))) if bag.origin else (),
        stored=stored,
    )
    return _Checked(training_bag, outline_of(bag), features)


def _variance(features: Features, mean: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each feature's variance, without a float64 copy of the whole bag."""
    total = np.zeros_like(mean)
    for start in range(0, len(features), ROWS_AT_ONCE):
        deviations = features[start : start + ROWS_AT_ONCE] - mean
        total += np.einsum("ij,ij->j", deviations, deviations)
    return total / len(features)


def _of_one_slide(bags: Sequence[TrainingBag]) -> list[tuple[int, int]]:
    """Link the bags that were made of the same bytes. Their features differ if their mpp or their regions do."""
    digests = {number: bag.origin.whole_digest for number, bag in enumerate(bags) if bag.origin}
    pairs, _ = link_equals({number: digest for number, digest in digests.items() if digest})
    return pairs


def _require_made_alike(bag: TrainingBag, first: TrainingBag) -> None:
    """Refuse a bag that was made in another way. A model would learn that, where it goes with the label."""
    if difference := _difference(bag, first):
        raise CattctlError(
            f"The features of {bag.case.slide_id} are not like those of {first.case.slide_id}: {difference}. "
            "Make them all with one encoder and the same settings."
        )


def _difference(bag: TrainingBag, first: TrainingBag) -> str:
    """Say how two bags were made differently, or return "" if they were not."""
    if bag.origin and first.origin:
        return _origin_difference(bag.origin, first.origin)
    if bag.origin or first.origin:
        return "cattctl made only one of them"
    if bag.claim != first.claim:
        return f"they are {bag.claim or 'unnamed'}, not {first.claim or 'unnamed'}"
    if len(bag.mean) != len(first.mean):
        return f"width is {len(bag.mean)}, not {len(first.mean)}"
    return ""


def _rounding_difference(origin: Origin, first: Origin) -> str:
    if origin.precision != first.precision:
        return f"their precision is {origin.precision}, not {first.precision}"
    # `hashes` starts with that of the encoder's graph.
    if origin.precision == "int8" and origin.hashes[:SHA256_DIGITS] != first.hashes[:SHA256_DIGITS]:
        return "their INT8 encoders were calibrated apart"
    if origin.runtime != first.runtime:
        return f"their {origin.precision} runtime is {origin.runtime or 'unknown'}, not {first.runtime or 'unknown'}"
    return ""


def _origin_difference(origin: Origin, first: Origin) -> str:
    if difference := origin.fingerprint.differences(first.fingerprint):
        return difference
    if difference := _rounding_difference(origin, first):
        return difference
    if origin.tissue != first.tissue:
        firsts = asdict(first.tissue)
        changed = {name: value for name, value in asdict(origin.tissue).items() if value != firsts[name]}
        settings = [f"{name} is {value}, not {firsts[name]}" for name, value in changed.items()]
        return f"another tissue rule chose their tiles ({listed(settings, '; ')})"
    if (origin.format < NEW_TISSUE_FORMAT) != (first.format < NEW_TISSUE_FORMAT):
        return "two releases chose their tiles, by different tissue rules"
    return ""
