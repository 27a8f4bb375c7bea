"""Fitting a calibration, its bands of uncertain predictions, and a novelty reference. The manual gives the reasons."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import gammaincinv
from sklearn.model_selection import GroupKFold

from cattctl.aliases import Floats, Labels, Link, Probabilities
from cattctl.engine.bundle.calibration import MOST_ERRORS, Calibration
from cattctl.engine.bundle.manifest import Decision
from cattctl.engine.bundle.novelty import Reference
from cattctl.engine.bundle.tasks import LEAST_ODDS, Classification
from cattctl.evaluation.metrics import calibration_error

FEWEST_SLIDES = 20
FEWEST_OF_A_CLASS = 5
FEWEST_PATIENTS = 10

SCALE_BOUNDS = (0.02, 5.0)
OFFSET_BOUNDS = (-20.0, 20.0)

# With this confidence, no more than that share of a class's reliable predictions are wrong.
CONFIDENCE = 0.9
WORST_ERRORS = 0.07

# A slide is novel beyond LEEWAY times the distance within which the USUAL share of slides lies.
USUAL = 0.95
LEEWAY = 1.5
REFERENCE_FOLDS = 5
# Nor is it novel within LEEWAY times the distance between the means of two such samples of one slide's tiles.
SAMPLE_TILES = 128


def is_enough(labels: Labels, classes: int) -> bool:
    """Tell whether there are enough slides, and enough of each class, to calibrate on."""
    return len(labels) >= FEWEST_SLIDES and np.bincount(labels, minlength=classes).min() >= FEWEST_OF_A_CLASS


def fit_calibration(labels: Labels, raw: Probabilities, link: Link) -> Calibration:
    """Fit a scale and offsets to held-out probabilities, at the shares that the classes have among them.

    No prediction is reliable under it until `with_bands` has seen the predictions.
    """
    classes = raw.shape[1]
    counts = np.bincount(labels, minlength=classes)
    # Platt's targets stop short of 1, since a few slides that are all right do not prove certainty.
    shortfall = 1 / (counts[labels, None] + 2)
    is_true_class = labels[:, None] == np.arange(classes)
    targets = np.where(is_true_class, 1 - shortfall, shortfall / (classes - 1))
    shares = tuple((counts / len(labels)).tolist())

    def calibration_of(values: Floats) -> Calibration:
        scale, *offsets = values.tolist()
        return Calibration(
            scale, tuple(offsets), reliable_above=(1.0,) * classes, slides=len(labels), prevalence=shares
        )

    def cross_entropy(values: Floats) -> float:
        calibrated = calibration_of(values).apply(raw, link).clip(1e-15, 1 - 1e-15)
        log_likelihoods = targets * np.log(calibrated)
        if link == "sigmoid":
            log_likelihoods += (1 - targets) * np.log1p(-calibrated)
        return -float(log_likelihoods.sum(1).mean())

    start = np.array([0.5] + [0.0] * classes)
    bounds = [SCALE_BOUNDS] + [OFFSET_BOUNDS] * classes
    best = minimize(cross_entropy, start, bounds=bounds, tol=1e-10)
    return calibration_of(best.x)


def with_bands(calibration: Calibration, labels: Labels, raw: Probabilities, decision: Decision) -> Calibration:
    """Return the calibration with a band of uncertain predictions for each class, and its figures on these slides."""
    calibrated = calibration.apply(raw, decision.link)
    predictions = np.array([decision.predict(row) for row in raw])
    edges = []
    for number in range(len(decision.classes)):
        is_predicted = predictions == number
        is_wrong = labels[is_predicted] != number
        slides = int(np.sum(labels == number))
        edges.append(band_edge(calibrated[is_predicted, number], is_wrong, slides))
    banded = replace(calibration, reliable_above=tuple(edges))
    task = Classification(decision, banded)
    figures = {
        "ece_before": calibration_error(labels, raw),
        "ece": calibration_error(labels, calibrated),
        "uncertain": float(np.mean([not task.is_reliable(row) for row in raw])),
    }
    return replace(banded, figures=figures)


def band_edge(probabilities: Floats, is_wrong: NDArray[np.bool_], slides: int) -> float:
    """Return the lowest probability above which few predictions of a class are wrong. The class has `slides` slides."""
    # Each array below says what would hold if the edge lay just under that prediction, from the surest down.
    order = np.argsort(-probabilities, kind="stable")
    probabilities = probabilities[order]
    predictions = np.arange(1, len(order) + 1)
    errors = np.cumsum(is_wrong[order])
    has_few_errors = errors <= MOST_ERRORS * predictions

    worst_errors = gammaincinv(errors + 0.5, CONFIDENCE)  # Jeffreys' upper limit for a count
    is_proven = worst_errors <= WORST_ERRORS * (worst_errors + predictions - errors)

    # That takes 18 predictions. A smaller class passes if half of it is found with no error and the calibration agrees.
    covers_half = predictions >= max(FEWEST_OF_A_CLASS, slides / 2)
    expected_share_of_errors = np.cumsum(1 - probabilities) / predictions
    calibration_agrees = expected_share_of_errors <= MOST_ERRORS + 1 / (slides + 2)
    is_clean = (errors == 0) & covers_half & calibration_agrees

    sound = np.flatnonzero(has_few_errors & (is_proven | is_clean))
    if not len(sound):
        return 1.0
    lowest_edge = LEAST_ODDS / (LEAST_ODDS + 1)
    last = sound[-1]
    if last == len(order) - 1:
        return lowest_edge
    halfway_to_next = float(probabilities[last : last + 2].mean())
    return max(halfway_to_next, lowest_edge)


def fit_reference(
    means: Floats, groups: Labels, tile_variances: Floats | None = None, leeway: float = LEEWAY
) -> Reference | None:
    """Return where these slides' mean features lie, or None if there are too few patients to hide each among.

    Its reach is set on slides of patients whom it has not seen. Large slides of alike tissue have almost the same
    means, so `tile_variances`, each slide's variances among its own tiles, keep the reach from shrinking to nothing.
    """
    all_alike = not len(means) or not np.ptp(means, axis=0).any()
    if len(set(groups)) < FEWEST_PATIENTS or len(means) < FEWEST_SLIDES or all_alike:
        return None
    folds = GroupKFold(REFERENCE_FOLDS).split(means, groups=groups)
    distances = np.concatenate([_reference_of(means[known]).novelty(means[unseen]) for known, unseen in folds])
    reach = float(np.quantile(distances, USUAL)) * _deviations(means.var(0))
    if tile_variances is not None:
        between_samples = _deviations(2 * tile_variances.mean(0) / SAMPLE_TILES)
        reach = np.maximum(reach, between_samples)
    return _reference_of(means, leeway * reach)


def _reference_of(means: Floats, reach: Floats | None = None) -> Reference:
    if reach is None:
        reach = _deviations(means.var(0))
    return Reference(_six_digits(means.mean(0)), _six_digits(reach))


def _deviations(variances: Floats) -> Floats:
    floor = variances.mean() / 4  # or a nearly dead feature would decide
    return np.asarray(np.sqrt(variances + floor) + 1e-12)


def _six_digits(values: Floats) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)
