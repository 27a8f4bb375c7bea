"""A sealed multi-label model's figures on labelled images."""

import logging
from dataclasses import asdict
from typing import Any

import numpy as np

from cattctl import metrics
from cattctl.engine.engine import Engine
from cattctl.engine.stream import Progress
from cattctl.errors import listed
from cattctl.train.cohort import Cohort
from cattctl.train.evaluate import SCHEMA, scored_cases
from cattctl.train.images.table import ImageTable

log = logging.getLogger(__name__)


def evaluate(engine: Engine, table: ImageTable, cohort: Cohort, progress: Progress) -> dict[str, Any]:
    scored, names = scored_cases(engine, cohort, progress), engine.classes
    targets, results = table.targets(list(scored)), list(scored.values())
    probabilities = np.array([list((result.probabilities or {}).values()) for result in results])
    calls = np.array([np.isin(names, result.prediction or []) for result in results])
    if absent := [name for name, column in zip(names, targets.T, strict=True) if not column.any()]:
        log.warning("No image has %s, so mAP leaves that out.", listed(absent))
    return {
        "schema": SCHEMA,
        **metrics.measure_labels(targets, probabilities, calls, names),
        "classes": list(names),
        "scored": len(results),
        "review": sum(result.status == "review" for result in results),
        "rescored": sum(result.runtime.rescored for result in results),
        "left_out": {name: asdict(reason) for name, reason in cohort.left_out.items()},
        "results": [
            {"file": case.slide_id, "label": np.array(names)[row].tolist(), **result.to_dict()}
            for (case, result), row in zip(scored.items(), targets, strict=True)
        ],
    }
