"""Step 3 for images. The encoder's graph holds the whole model, so each row of its output is already a score."""

from dataclasses import dataclass

import numpy as np

from cattctl.engine.backends import on_host
from cattctl.engine.backends.selection import Selection
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.bundle.tasks import MultiLabel, by_class, task_of
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Score, Values, is_finite, needs_float, novelty_of


@dataclass(frozen=True)
class Row:
    """What an image model's graph gives for one image, or for each of a batch."""

    values: Values
    labels: int
    pooled_width: int = 0  # only `maps` and `pooled` need it

    @property
    def logits(self) -> Values:
        """Each label's logit."""
        return self.values[..., : self.labels]

    @property
    def probabilities(self) -> Values:
        """Each label's probability, before calibration."""
        return np.exp(-np.logaddexp(0, -self.logits), dtype=np.float32)

    @property
    def variance(self) -> Values:
        """The model's own measure of spread for each label."""
        return self.values[..., self.labels : 2 * self.labels]

    @property
    def maps(self) -> Values:
        """A value for each label and each patch."""
        return self.values[..., 2 * self.labels : self._end_of_maps].reshape(*self.logits.shape, -1)

    @property
    def pooled(self) -> Values:
        """The backbone's pooled features."""
        return self.values[..., self._end_of_maps :]

    @property
    def _end_of_maps(self) -> int:
        width: int = self.values.shape[-1]
        return width - self.pooled_width


class ImageHead:
    """Splits each row of a bag into an image's score."""

    def __init__(self, manifest: Manifest, selection: Selection, *, rescoring: bool) -> None:
        task = task_of(manifest)
        assert isinstance(task, MultiLabel)
        self._manifest = manifest
        self._task = task
        self._selection = selection
        self._rescoring = rescoring

    def score(self, bag: Bag) -> list[Score]:
        """Return a score for each image in the bag."""
        assert bag.precisions is not None
        rows = zip(on_host(bag.features), bag.precisions.tolist(), strict=True)
        with np.errstate(all="ignore"):  # an overflow is reported by `overflowed`
            return [self._score_row(values, precision) for values, precision in rows]

    def images_to_encode_again(self, scores: list[Score]) -> list[int]:
        """Return the numbers of the images to encode again in fp32."""
        if not self._rescoring:
            return []
        return [number for number, score in enumerate(scores) if needs_float(score)]

    def _score_row(self, values: Values, precision: str) -> Score:
        task = self._task
        labels = task.decision.classes
        row = Row(values, len(labels), self._manifest.pooled_width)
        raw = row.probabilities
        prediction = task.predict(raw)
        graph = self._selection.encoder_graph(precision)
        return Score(
            task=task,
            raw=raw,
            prediction=prediction.answer,
            probabilities=prediction.probabilities,
            thresholds=prediction.thresholds,
            evidence=row.maps.T,
            graphs=(graph,),
            overflowed=not is_finite(values),
            rescored=precision != self._selection.precision,
            novelty=novelty_of(row.pooled, self._manifest.references),
            bands=task.bands,
            uncertain_labels=task.uncertain_labels(raw, graph),
            uncertainty=by_class(labels, task.uncertainty(raw).astype(np.float32)),
            variance=by_class(labels, row.variance),
        )
