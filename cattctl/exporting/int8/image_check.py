"""Measuring how far INT8, or bf16, moves an image model's scores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from cattctl.engine.backends import Runner
from cattctl.engine.bundle.margins import margin_for
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.engine.image_head import Row
from cattctl.exporting import parity
from cattctl.exporting.int8.calibration import readable_images
from cattctl.exporting.int8.score_check import NOT_FINITE, ScoreCheck
from cattctl.limits import usable_cores
from cattctl.runs import ImageRun, RunImage

MIN_IMAGES = 16
MAX_IMAGES = 320
MAX_MAP_LOSS = 0.01
VERIFY_MARGIN = 1.5  # on the worst move here, since a site may verify on more images


class ImageChecker:
    """Scores a run's images in float and in INT8."""

    def __init__(self, run: ImageRun, images: Sequence[RunImage]) -> None:
        self._task = MultiLabel(run.decision, run.calibrations, run.unlearned)
        pixels = readable_images([Path(image.path) for image in images], run.image)
        readable = [image for image in images if Path(image.path) in pixels]
        self._pixels = np.array(list(pixels.values()))
        self._targets = np.array([np.isin(run.decision.classes, image.labels) for image in readable])
        self._is_new = np.array([not image.learned for image in readable], bool)
        self._in_float: Row | None = None

    def check(self, exact: Runner, quantised: Runner) -> ScoreCheck:
        """Measure the quantised model against the exact one, which must be the same at each call."""
        from cattctl.evaluation import metrics

        if len(self._pixels) < MIN_IMAGES:
            return ScoreCheck({}, doubt=f"its scores need {MIN_IMAGES} of the run's images to be measured on")
        if self._in_float is None:
            self._in_float = self._score(exact)
        in_float = self._in_float
        in_int8 = self._score(quantised)
        if not np.isfinite(in_int8.logits).all():
            return NOT_FINITE
        shift = float(np.abs(in_float.logits - in_int8.logits).max())
        worst_move = margin_for(shift, self._task.decision)
        # Images that the model has learned lie far from its thresholds, and new ones do not.
        typical = in_int8.probabilities[self._is_new] if self._is_new.sum() >= MIN_IMAGES else in_int8.probabilities
        before = metrics.mean_average_precision(self._targets, in_float.logits)
        after = metrics.mean_average_precision(self._targets, in_int8.logits)
        figures = {
            "images": len(self._pixels),
            "map_float": before,
            "map": after,
            "largest_move": float(np.abs(in_float.probabilities - in_int8.probabilities).max()),
            "move_limit": worst_move * VERIFY_MARGIN,
            "close_calls": float(np.mean([not self._task.is_settled(row, shift) for row in typical])),
        }
        doubt = f"its mAP falls from {before:.3f} to {after:.3f}" if before - after > MAX_MAP_LOSS else None
        return ScoreCheck(figures, worst_move, doubt)

    def _score(self, runner: Runner) -> Row:
        cores = usable_cores()
        parts = np.array_split(self._pixels, min(cores, len(self._pixels)))
        with ThreadPoolExecutor(cores) as threads:
            rows = np.concatenate(list(threads.map(partial(parity.encode, runner), parts)))
        return Row(rows, len(self._task.decision.classes))
