"""A result for an input that no engine could finish."""

import os
from pathlib import Path

from cattctl.engine import folders
from cattctl.engine.inputs import named
from cattctl.engine.reports.slide import slide_report
from cattctl.engine.result import Model, Reason, Request, Result, Runtime, Seconds


def abandon(request: Request, reason: Reason, model: Model, output: str | os.PathLike[str] | None = None) -> Result:
    """An `error`, as for an input that killed its process. In `output`, it replaces an older score."""
    result = Result(
        slide=str(named([request])[0].name),
        status="error",
        reasons=[reason],
        model=model,
        runtime=Runtime(backend="none", precision="none"),
        seconds=Seconds(0.0),
        external_id=request.external_id,
    )
    report = "report.html", folders.text(slide_report(result, None, None))
    return result if output is None else folders.save(result, [report], Path(output, result.slide))
