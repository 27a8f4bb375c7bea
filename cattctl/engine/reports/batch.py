"""A table and an index page of all the results in a folder."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from cattctl.csv_files import csv_text
from cattctl.engine.files import whole_file
from cattctl.engine.folders import INDEX, RESULT, TABLE, text
from cattctl.engine.reports import STATUS_WORDS, render
from cattctl.engine.result import Result

log = logging.getLogger(__name__)

QUALITY = ("tissue_mm2", "ink_share", "blurred_share", "damaged_tiles")


def write_index(folder: str | os.PathLike[str], unsaved: Iterable[Result] = ()) -> None:
    """Write `results.csv` and `index.html` for a folder that `infer` filled. `unsaved` results overrule its own."""
    folder, listed, extra = Path(folder), None, {result.slide: result for result in unsaved}
    while listed != (listed := _written(folder)):  # another shard may end meanwhile
        results = sorted(({x.slide: x for x in map(_read, listed) if x} | extra).values(), key=_urgency)
        page = render(INDEX, rows=[(x, _link(folder, x)) for x in results], counts=Counter(x.status for x in results))
        for name, content in ((TABLE, _table(results)), (INDEX, page)):
            with whole_file(folder / name) as partial:
                text(content)(partial)


def _written(folder: Path) -> dict[Path, int]:
    times = {}
    for path in folder.glob(f"*/{RESULT}"):
        with suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return times


def _read(path: Path) -> Result | None:
    """Under its folder's name, which someone may have changed."""
    try:
        return replace(Result.from_dict(json.loads(path.read_bytes())), slide=path.parent.name)
    except (OSError, ValueError, AttributeError) as error:
        log.warning("The index leaves out %s: %s.", path, error)
        return None


def _urgency(result: Result) -> tuple[int, str]:
    return list(STATUS_WORDS).index(result.status), result.slide.casefold()


def _link(folder: Path, result: Result) -> str | None:
    """It starts with ./ so that no name can make it another kind of address."""
    found = (name for name in ("report.html", "heatmap.png", RESULT) if (folder / result.slide / name).is_file())
    return next((f"./{quote(os.fsencode(result.slide), '')}/{name}" for name in found), None)


def _table(results: list[Result]) -> str:
    classes = list(dict.fromkeys(name for result in results for name in result.probabilities or ()))
    header = ["slide", "status", "prediction", *(f"p_{name}" for name in classes), "reasons", "message", "tiles"]
    rows = (
        [
            x.slide,
            x.status,
            ";".join(x.prediction) if isinstance(x.prediction, list) else x.prediction,
            *map((x.probabilities or {}).get, classes),
            ";".join(reason.code for reason in x.reasons),
            " ".join(reason.message for reason in x.reasons),
            x.tiles,
            *(getattr(x.quality, name, None) for name in QUALITY),
            x.novelty,
            x.model.name,
            x.model.sha256,
            x.external_id,
        ]
        for x in results
    )
    return csv_text([[*header, *QUALITY, "novelty", "model", "model_sha256", "external_id"], *rows])
