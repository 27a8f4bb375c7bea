"""An input's end: the reason for its failure, and its files."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from PIL import Image

from cattctl.engine.files import whole_file, write_text
from cattctl.engine.result import Reason, Result, Status
from cattctl.errors import Cancelled, GpuError, Rejected

log = logging.getLogger(__name__)


def explain(error: Exception) -> tuple[Status, Reason]:
    if isinstance(error, Cancelled):
        raise error
    if not isinstance(error, Rejected):
        log.debug("An input failed.", exc_info=error)
    link: BaseException | None = error
    while link:  # its frames hold the input's buffers, in a cycle
        link = link.with_traceback(None).__context__
    if isinstance(error, Rejected):
        return "rejected", Reason(error.code, error.message)
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, GpuError):
        return "error", Reason("system", f"{cause}. Check the GPU with `cattctl doctor`, then try again.")
    if isinstance(error, OSError | MemoryError):
        return "error", Reason("system", f"{cause}. Check the disk and memory, then try again.")
    return "error", Reason("internal", f"{cause}. Try again with --debug, and report it if it recurs.")


def save(result: Result, draw: Callable[[], Mapping[str, Image.Image]], folder: Path) -> Result:
    """result.json goes first and comes last, so it never stands beside another run's pictures."""
    try:
        for stale in (folder / "result.json", folder / "heatmap.png", *folder.glob("maps/*.png")):
            stale.unlink(missing_ok=True)
        for name, picture in draw().items():
            with whole_file(folder / name) as partial:
                picture.save(partial, "PNG", compress_level=3)
        write_text(folder / "result.json", json.dumps(result.to_dict()) + "\n")
    except Exception as error:
        status, reason = explain(error)
        unscored = replace(result, prediction=None, probabilities=None, uncertainty=None, top_tiles=[], dictionary=None)
        return replace(unscored, status=status, reasons=[*result.reasons, reason])
    return result
