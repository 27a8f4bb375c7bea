"""The images of a table that can be read, and which of them are the same picture."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from cattctl.engine.images.reading import read_image
from cattctl.engine.result import Reason, Request
from cattctl.engine.slides.base import Pixels
from cattctl.engine.stream import Progress
from cattctl.errors import CattctlError, Rejected
from cattctl.metrics import Targets
from cattctl.train.cohort import find_images
from cattctl.train.images.table import ImageTable
from cattctl.train.labels import Case

THUMBNAIL = 16
SAME_PICTURE = 1.5  # grey levels between thumbnails. Saving again, or resizing, stays under it
COMPARED_AT_ONCE = 512


@dataclass(frozen=True)
class ImageSet:
    labels: tuple[str, ...]
    cases: list[Case]
    paths: list[Path]
    targets: Targets
    sha256: str  # of all their pixels
    thumbnails: Pixels
    left_out: dict[str, Reason]

    def duplicates(self) -> list[tuple[int, int]]:
        """Each image that repeats an earlier one, after the first that it repeats."""
        rows, pairs = torch.from_numpy(self.thumbnails).flatten(1).float() - 128, []
        for start in range(0, len(rows), COMPARED_AT_ONCE):
            end = start + COMPARED_AT_ONCE
            same = torch.cdist(rows[start:end], rows[:end]) < SAME_PICTURE * THUMBNAIL
            pairs += list(zip(same.byte().argmax(1).tolist(), range(start, end), strict=False))
        return [(first, again) for first, again in pairs if first < again]


def load_images(table: ImageTable, folder: Path, progress: Progress) -> ImageSet:
    cohort, digest, thumbnails = find_images(list(table.rows), folder).announced(), hashlib.sha256(), []
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        cases = list(cohort.sources)
        for done, (case, seen) in enumerate(zip(cases, threads.map(_look, cohort.sources.values()), strict=True), 1):
            if isinstance(seen, Reason):
                cohort.leave_out(case, seen)
            else:
                digest.update(seen[0])
                thumbnails.append(seen[1])
            progress("Reading images", done, len(cases))
    targets = table.targets(cases := list(cohort.sources))
    for name, column in zip(table.labels, targets.T, strict=True):
        if column.all() or not column.any():
            share = "Every" if column.any() else "No"
            raise CattctlError(f"{share} image has {name}, so it cannot be learned. Name the others with --classes.")
    paths = [Path(request.path).absolute() for request in cohort.sources.values()]
    return ImageSet(table.labels, cases, paths, targets, digest.hexdigest(), np.stack(thumbnails), cohort.left_out)


def _look(request: Request) -> tuple[bytes, Pixels] | Reason:
    try:
        image = read_image(Path(request.path))
    except Rejected as error:
        return Reason(error.code, error.message)
    thumbnail = image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX)
    return hashlib.sha256(image.tobytes()).digest(), np.asarray(thumbnail)
