"""A result's folder: written so that it is never half of one run, and known again by a rerun."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image

from cattctl.engine.files import sha256_of, whole_file, write_text
from cattctl.engine.outcomes import explain
from cattctl.engine.result import Result
from cattctl.engine.slides.parts import files_of

RESULT, RECEIPT = "result.json", ".complete"
INDEX, TABLE, OUR_MARK = "index.html", "results.csv", b'name="generator" content="cattctl"'
OWN_FILES = (RECEIPT, RESULT, "report.html", "heatmap.png", "tiles.geojson", "maps/*.png")
DICOM_FILES = ("dicom/report.dcm", "dicom/heatmap.dcm", "dicom/not_written.txt")

Writer = Callable[[Path], object]


def png(picture: Image.Image) -> Writer:
    return lambda path: picture.save(path, "PNG", compress_level=3)


def text(content: str) -> Writer:
    return lambda path: path.write_text(content, "utf-8", "replace")  # a file's name need not be valid Unicode


def work_key(source: Path, *settings: object) -> str:
    """It changes with the input's files or the settings. A copy may keep a file's mtime, but not its ctime."""
    stats = [(file.resolve(), file.stat()) for file in files_of(source)]
    files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    return hashlib.sha256(json.dumps([files, settings], default=str).encode()).hexdigest()


def save(result: Result, files: Iterable[tuple[str, Writer]], folder: Path, key: str | None = None) -> Result:
    """result.json goes first and comes last, so it never stands beside another run's pictures."""
    try:
        if (folder / RESULT).exists() and has_index(folder.parent):  # which would go on giving the old call
            for name in (TABLE, INDEX):
                (folder.parent / name).unlink(missing_ok=True)
        _clear(folder)
        written = [RESULT]
        for name, write in files:
            with whole_file(folder / name) as partial:
                write(partial)
            written.append(name)
        write_text(folder / RESULT, json.dumps(result.to_dict()) + "\n")
        if key and result.succeeded:
            digests = {name: sha256_of(folder / name) for name in written}
            write_text(folder / RECEIPT, json.dumps({"format": 1, "key": key, "files": digests}))
    except Exception as error:
        with suppress(OSError):
            _clear(folder)
        status, reason = explain(error)
        unscored = replace(result, prediction=None, probabilities=None, uncertainty=None, top_tiles=[], dictionary=None)
        return replace(unscored, status=status, reasons=[*result.reasons, reason])
    return result


def completed(folder: Path, key: str) -> Result | None:
    """The score that this very work left, if each of its files is as it was written."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        receipt = json.loads((folder / RECEIPT).read_bytes())
        if receipt["key"] == key and all(sha256_of(folder / name) == x for name, x in receipt["files"].items()):
            return Result.from_dict(json.loads((folder / RESULT).read_bytes()))
    return None


def is_output(path: Path) -> bool:
    """Tell whether `infer` wrote the file, so that an output folder among the inputs is not taken for more of them."""
    own = next((name for name in (*OWN_FILES, *DICOM_FILES) if path.match(name)), None)
    return own is not None and (path.parents[own.count("/")] / RESULT).is_file()


def has_index(output: Path) -> bool:
    with suppress(OSError), (output / INDEX).open("rb") as file:
        return OUR_MARK in file.read(200)
    return False


def _clear(folder: Path) -> None:
    for pattern in (*OWN_FILES, *DICOM_FILES):
        for stale in folder.glob(pattern):
            stale.unlink(missing_ok=True)
