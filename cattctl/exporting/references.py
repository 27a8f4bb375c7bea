"""Gathering what the encoder is checked against: the user's own slides, feature files and predictions."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cattctl import tree
from cattctl.cohort.cells import plain
from cattctl.cohort.matching import ids_meant, locate
from cattctl.cohort.tables import NoHeader, Row, column_key, read_table
from cattctl.engine.features import other_tools
from cattctl.engine.search import slides_in
from cattctl.engine.slides import name_of
from cattctl.errors import CattctlError, listed
from cattctl.runs import RunSlide, SlideRun

log = logging.getLogger(__name__)

Predictions = dict[str, tuple[float, ...]]  # each slide's probabilities, in the order of the classes


@dataclass(frozen=True)
class References:
    """The user's own slides with their feature files, and the probabilities that their own code gave."""

    slides: tuple[RunSlide, ...]
    predictions: Predictions
    names_classes: bool = False  # whether the predictions' columns are named after the classes, and not numbered


def find_references(
    run: SlideRun,
    run_folder: Path,
    slide_folder: Path,
    features_folder: Path | None,
    predictions_file: Path | None,
    slide_mpp: float | None,
) -> References:
    """Match the slides in a folder with the run's, and with their feature files and predictions.

    Without `features_folder`, the feature files are the run's own or, for an imported run, those among the slides.
    """
    scans = slides_in(slide_folder, recursive=True)
    slides = run.slides or tuple(RunSlide(name_of(path), None) for path in scans)
    ids = [slide.slide_id for slide in slides]
    paths = locate(ids, slide_folder, scans)
    features = {slide.slide_id: run_folder / slide.features for slide in slides if slide.features}
    if features_folder or not features:
        features = _feature_files(ids, features_folder or slide_folder)
    checkable = paths.keys() & features.keys()
    if not checkable:
        raise CattctlError(
            f"No slide in {slide_folder} has a feature file of its name, so there is nothing to check. "
            "Give the folder of CLAM, TRIDENT or STAMP files as check_features (--check-features)."
        )
    tree.pass_over("the slides that are not the run's", list(set(scans) - set(paths.values())), slide_folder)
    if without_features := sorted(paths.keys() - checkable):
        log.warning("The encoder's check passes over the slides with no feature file: %s.", listed(without_features))

    found = []
    for slide in slides:
        name = slide.slide_id
        if name in paths:
            own_features = str(features[name].resolve()) if name in features else None
            found.append(replace(slide, path=str(paths[name]), features=own_features, mpp=slide.mpp or slide_mpp))
    if not predictions_file:
        return References(tuple(found), {})
    assert run.decision
    predictions, names_classes = read_predictions(predictions_file, run.decision.classes, ids)
    if checkable.isdisjoint(predictions):
        examples = listed(list(paths), most=3)
        raise CattctlError(f"{predictions_file} names none of the slides that can be checked ({examples}).")
    return References(tuple(found), predictions, names_classes)


def _feature_files(ids: list[str], folder: Path) -> dict[str, Path]:
    """Return each slide's feature file or, if it has none, the file of its coordinates alone."""
    coordinates = {}
    for path in tree.files_in(folder, frozenset({".h5"}), recursive=True):
        if other_tools.is_patch_file(path):
            coordinates[path.stem.removesuffix("_patches")] = path
    found = {name: coordinates[name] for name in ids if name in coordinates}
    return found | locate(ids, folder, other_tools.bags_in(folder, recursive=True))


def read_predictions(path: Path, classes: Sequence[str], ids: list[str]) -> tuple[Predictions, bool]:
    """Return each slide's probabilities, and whether the columns are named after the classes.

    They are either named (`p_tumour`) or only numbered (CLAM's `p_1`). Of two named classes, the second is enough.
    """
    named = [f"p_{name}" for name in classes]
    numbered = [f"p_{number}" for number in range(len(classes))]
    forms = [named, named[1:], numbered] if len(classes) == 2 else [named, numbered]
    header_tells_them_apart = len({column_key(column) for column in named}) == len(named)
    for columns in forms:
        names_classes = columns[0] in named
        if names_classes and not header_tells_them_apart:
            continue
        try:
            rows = read_table(path, ["slide_id", *columns])
        except NoHeader:
            continue
        meant = ids_meant(path, {row.cells["slide_id"] for row in rows}, set(ids))
        return {meant[row.cells["slide_id"]]: _probabilities(path, row, columns) for row in rows}, names_classes
    raise CattctlError(f"{path} needs the columns slide_id and {listed(named)}, or CLAM's p_0, p_1 and so on.")


def _probabilities(path: Path, row: Row, columns: Sequence[str]) -> tuple[float, ...]:
    try:
        values = [float(plain(row.cells[name]).replace(",", ".")) for name in columns]
    except ValueError as error:
        raise CattctlError(f"{path}, {row.place} holds a probability that is not a number: {error}.") from error
    if not all(0 <= value <= 1 for value in values):
        raise CattctlError(f"{path}, {row.place} holds values outside 0 to 1. Give probabilities, not logits.")
    if len(values) == 1:
        return 1 - values[0], values[0]
    return tuple(values)
