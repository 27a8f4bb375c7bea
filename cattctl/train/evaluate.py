"""A sealed model's figures on a labelled cohort."""

from dataclasses import asdict
from typing import Any

import numpy as np

from cattctl import metrics
from cattctl.engine.engine import Engine
from cattctl.engine.result import Result
from cattctl.engine.stream import Progress
from cattctl.errors import CattctlError
from cattctl.train.cohort import Cohort
from cattctl.train.labels import Case, class_numbers

SCHEMA = 1


def evaluate(engine: Engine, cohort: Cohort, progress: Progress | None = None) -> dict[str, Any]:
    if classes := engine.classes:
        class_numbers(list(cohort.sources), classes)  # a wrong label stops the work before it starts
    scored = scored_cases(engine, cohort, progress)
    labels = np.array(class_numbers(list(scored), classes))
    probabilities = np.array([list((result.probabilities or {}).values()) for result in scored.values()])
    calls = np.array([classes.index(result.prediction) for result in scored.values()])
    return {
        "schema": SCHEMA,
        **metrics.measure(labels, probabilities, calls),
        "classes": list(classes),
        "confusion": metrics.confusion(labels, calls, len(classes)),
        "scored": len(scored),
        "review": sum(result.status == "review" for result in scored.values()),
        "rescored": sum(result.runtime.rescored for result in scored.values()),
        "left_out": {slide_id: asdict(reason) for slide_id, reason in cohort.left_out.items()},
        "results": [
            {"slide_id": case.slide_id, "label": case.label, **result.to_dict()} for case, result in scored.items()
        ],
    }


def scored_cases(engine: Engine, cohort: Cohort, progress: Progress | None) -> dict[Case, Result]:
    """The others are left out of the cohort."""
    scored, results = {}, engine.infer_many(list(cohort.sources.values()), progress=progress)
    for case, result in zip(list(cohort.sources), results, strict=True):
        if result.succeeded:
            scored[case] = result
        else:
            cohort.leave_out(case, result.reasons[0])
    if not scored:
        raise CattctlError("Nothing could be scored, so there is nothing to measure.")
    return scored
