"""A cohort's bags, checked once and then read as they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cattctl.engine.bags import Bag, Origin
from cattctl.engine.engine import Engine
from cattctl.engine.feature_files import read_bag
from cattctl.engine.manifest import Claim
from cattctl.engine.result import Reason, Request
from cattctl.engine.stream import Progress
from cattctl.engine.tiles import Tiles
from cattctl.errors import CattctlError, Rejected
from cattctl.models.extractors import Extractor
from cattctl.runs import sketch_of
from cattctl.train.cohort import Cohort
from cattctl.train.copies import Outline, outline_of
from cattctl.train.labels import Case

MEMORY_BUDGET = 2 << 30  # bags beyond it are read again at each use


@dataclass(frozen=True)
class Sample:
    case: Case
    source: Request
    slide: Request | None
    tiles: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    origin: Origin | None
    claim: Claim | None
    placed: bool
    sketch: tuple[float, ...]
    outline: Outline
    held: Tensor | None
    stain_shifts: NDArray[np.float32] | None = None

    def features(self) -> Tensor:
        return torch.from_numpy(_read(self.source).features) if self.held is None else self.held

    @contextmanager
    def opened(self) -> Iterator[Tiles]:
        """Its slide, with a tile for each row of its features."""
        layout, slide, origin = _read(self.source).layout, self.slide, self.origin
        assert layout and slide and origin
        with Tiles(Path(slide.path), slide.slide_mpp, origin.fingerprint.tiling, origin.tissue) as tiles:
            tiles.keep_at(layout.coords)
            yield tiles


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    left_out: dict[str, Reason]
    extractor: Extractor | None = None  # for a run to keep


def extract_features(engine: Engine, slides: Cohort, cache: Path, progress: Progress | None = None) -> Cohort:
    """The same cases, as feature files. What the cache already holds is not made again."""
    features, cases = Cohort(left_out=dict(slides.left_out)), list(slides.sources)
    for case, result in zip(cases, engine.extract_many(slides.sources.values(), cache, progress=progress), strict=True):
        if result.succeeded:
            features.sources[case] = Request(cache / f"{result.slide}.h5")
        elif result.status == "error" and result.reasons[0].code != "decoder_failed":
            # The slide is not at fault, so a model without it would be an accident.
            raise CattctlError(f"{case.slide_id}: {result.reasons[0].message} Finished slides are kept.")
        else:
            features.leave_out(case, result.reasons[0])
    return features


def load_dataset(cohort: Cohort, progress: Progress, slides: Cohort | None = None) -> Dataset:
    samples: list[Sample] = []
    budget, sources = MEMORY_BUDGET, list(cohort.sources.items())
    for done, (case, source) in enumerate(sources):
        progress("Reading features", done, len(sources))
        try:
            bag = _read(source)
        except Rejected as error:
            cohort.leave_out(case, Reason(error.code, error.message))
            continue
        features, slide = bag.features, slides.sources[case] if slides else None
        budget -= features.nbytes
        mean, variance = features.mean(0, dtype=float), features.var(0, dtype=float)
        held = torch.from_numpy(features) if budget >= 0 else None
        identity = bag.origin, bag.claim, bag.places is not None, sketch_of(features), outline_of(features)
        samples.append(Sample(case, source, slide, len(features), mean, variance, *identity, held))
        if difference := _difference(samples[-1], samples[0]):
            raise CattctlError(
                f"The features of {case.slide_id} are not like those of {samples[0].case.slide_id}: {difference}. "
                "Make them all with one encoder."
            )
    return Dataset(samples, cohort.left_out)


def _read(source: Request) -> Bag:
    return read_bag(Path(source.path), source.key).in_order("yx")


def _difference(sample: Sample, first: Sample) -> str:
    if sample.origin and first.origin:
        return sample.origin.fingerprint.differences(first.origin.fingerprint)
    if sample.origin or first.origin:
        return "cattctl made only one of them"
    if sample.claim != first.claim:
        return f"they are {sample.claim or 'unnamed'}, not {first.claim or 'unnamed'}"
    return "" if len(sample.mean) == len(first.mean) else f"width is {len(sample.mean)}, not {len(first.mean)}"
