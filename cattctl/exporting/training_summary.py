"""A bundle's account of its training: counts, means and warnings, which name no slide, image or patient."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cattctl import runs
from cattctl.engine.bundle.manifest import TrainingSummary
from cattctl.errors import CattctlError
from cattctl.records import parse_record
from cattctl.runs import ImageRun, SlideRun

DUPLICATES = "Duplicate images cross a split, which flatters the model"


def of_slide_run(folder: Path, run: SlideRun) -> TrainingSummary | None:
    """Summarise a run on slides. An imported run has no summary."""
    if run.imported:
        return None
    audit = _read_json(folder / runs.AUDIT)
    if run.decision:
        labels = [[slide.label] for slide in run.learned if slide.label]
    else:
        labels = [[] for _ in run.learned]
    fields = _counts(labels, len(run.slides), run.training)
    fields["events"] = run.training.get("events")
    fields["warnings"] = [*audit.get("warnings", []), *_left_out_warnings(run.training, "slides")]
    fields["site_alone_auc"] = audit.get("site_alone_auc")
    fields["sites_held_out_auc"] = audit.get("sites_held_out_auc")
    return _with_metrics(folder, fields)


def of_image_run(folder: Path, run: ImageRun) -> TrainingSummary:
    """Summarise a run on images."""
    labels = [image.labels for image in run.images if not image.test_only]
    fields = _counts(labels, len(run.images), run.training)
    # In format 2, this warning went on to name the files.
    warnings = [f"{DUPLICATES}." if text.startswith(DUPLICATES) else text for text in run.training.get("warnings", [])]
    fields["warnings"] = [*warnings, *_left_out_warnings(run.training, "images")]
    return _with_metrics(folder, fields)


def _counts(labels: Sequence[Sequence[str]], all_cases: int, training: Mapping[str, Any]) -> dict[str, Any]:
    """Count the cases that the model learned from, given the labels of each."""
    by_class = Counter(label for own in labels for label in own)
    return {
        "cases": len(labels),
        "by_class": dict(sorted(by_class.items())),
        "test_cases": all_cases - len(labels),
        "folds": training.get("folds") or None,
        "patients": training.get("patients") or None,
        "sites": training.get("sites") or None,
    }


def _left_out_warnings(training: Mapping[str, Any], things: str) -> list[str]:
    """Return a warning that counts the rows which training left out, by reason, if there were any."""
    reasons = Counter(reason["code"] for reason in training.get("left_out", {}).values())
    if not reasons:
        return []
    counts = ", ".join(f"{count} {code}" for code, count in reasons.most_common())
    return [f"Training left out {reasons.total()} of the table's {things}: {counts}."]


def _with_metrics(folder: Path, fields: dict[str, Any]) -> TrainingSummary:
    try:
        return parse_record(TrainingSummary, fields | {"metrics": _read_json(folder / runs.METRICS)})
    except ValueError as error:
        raise CattctlError(f"The {runs.METRICS} or {runs.AUDIT} of {folder} is damaged: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return parse_record(dict[str, Any], json.loads(path.read_bytes()))
    except ValueError as error:
        raise CattctlError(f"{path} is damaged: {error}") from error
