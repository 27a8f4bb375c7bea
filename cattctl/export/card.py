"""A bundle's account of its training, in counts and means alone."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cattctl.engine.trust import Card
from cattctl.errors import CattctlError
from cattctl.records import parse_record


def card_of(folder: Path, labels: Sequence[Sequence[str]], training: Mapping[str, Any]) -> Card | None:
    """`labels` are each slide's or image's. An imported run has none."""
    if not labels:
        return None
    path, counts = (
        folder / "metrics.json",
        {name: training.get(name) or None for name in ("folds", "patients", "sites")},
    )
    by_class = dict(sorted(Counter(label for own in labels for label in own).items()))
    try:
        metrics = json.loads(path.read_bytes()) if path.exists() else {}
        return parse_record(Card, {"cases": len(labels), "by_class": by_class, "metrics": metrics, **counts})
    except ValueError as error:
        raise CattctlError(f"{path} is damaged: {error}") from error
