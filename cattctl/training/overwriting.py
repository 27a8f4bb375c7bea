"""Keeping a finished run from being replaced by another. Each run records its inputs, and only the same ones pass."""

import csv
import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cattctl import runs
from cattctl.cohort.cases import Cohort
from cattctl.cohort.folds import Split
from cattctl.engine.slides import content_id
from cattctl.errors import CattctlError, listed
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.results import Request
from cattctl.training import checkpoints

Inputs = dict[str, Any]  # all that decides a run, under the names that a refusal gives them

COMPARISON = "comparison.csv"
SEED_SUFFIX = ".seed-"  # in the name of a comparison's run, between its setting and any seed but the first
DIGEST = "sha256:"
CASE_COUNT = "the number of cases"
ADVICE = "Give another output folder, or replace it with overwrite (--overwrite)."
COMMANDS = {"train": "a trained run", "train --images": "a run on images", "import": "an imported run"}


def digest_of(value: object) -> str:
    """Return a stand-in for a value that is too long to record."""
    return DIGEST + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def cohort_inputs(cohort: Cohort) -> Inputs:
    """Describe the cases and their files, wherever those lie."""
    cases = list(cohort.sources)
    ids = [case.slide_id for case in cases]

    def by_id(values: Iterable[object]) -> str:
        return digest_of(sorted(zip(ids, values, strict=True)))

    return {
        CASE_COUNT: len(cases),
        "the ids or their order": digest_of(ids),
        "the labels": by_id(case.target for case in cases),
        "the patients or groups": by_id((case.patient, case.group) for case in cases),
        "the clinical cells": by_id(case.clinical for case in cases) if any(case.clinical for case in cases) else None,
        "the sites": by_id(case.site for case in cases),
        "the stated mpp values": by_id(case.mpp for case in cases),
        "the files": by_id(_contents(list(cohort.sources.values()))),
    }


def encoder_inputs(encoder: EncoderModule | None) -> Inputs:
    """Describe the encoder and its tiles."""
    if not encoder:
        return {"the encoder": None}
    fingerprint = runs.fingerprint_of(encoder)
    return {
        "the encoder": fingerprint.architecture,
        "the encoder's weights": digest_of(fingerprint.weights_sha256),
        "the encoder's pooling": fingerprint.pooling,
        "the encoder's mean and std": [*fingerprint.mean, *fingerprint.std],
        "tile_size": fingerprint.tiling.size,
        "mpp": fingerprint.tiling.mpp,
        "icc": fingerprint.tiling.icc,
    }


def split_inputs(splits: Sequence[Split]) -> Inputs:
    """Describe the given splits, whatever their files are called."""
    parts = [[sorted(split.training), sorted(split.validation), sorted(split.test)] for split in splits]
    return {"the splits": digest_of(parts)}


def require_same_run(folder: Path, inputs: Inputs) -> None:
    """Refuse to write a run where it would replace another, or the user's own files.

    `inputs["command"]` is a key of `COMMANDS`. The run must keep `inputs` as `training["inputs"]`.
    """
    if (folder / COMPARISON).exists():
        raise CattctlError(f"{folder} holds a comparison. {ADVICE}")
    if not (folder / runs.SETTINGS).exists():
        _require_no_other_files(folder, inputs["command"])
        return
    earlier = _recorded_inputs(folder)
    if earlier["command"] != inputs["command"]:
        raise CattctlError(f"{folder} holds {COMMANDS[earlier['command']]}, which this would replace. {ADVICE}")
    as_recorded = json.loads(json.dumps(inputs))  # in which tuples have become lists
    if differences := _differences(earlier, as_recorded):
        raise CattctlError(
            f"{folder} holds a finished run with other settings or data: {listed(differences, '; ')}. {ADVICE}"
        )


def require_same_comparison(folder: Path, planned: Mapping[Path, Inputs]) -> None:
    """Refuse a comparison that would replace a run, or drop one from the table. Settings and seeds may be added."""
    if (folder / runs.SETTINGS).exists():
        raise CattctlError(f"{folder} holds a finished run. {ADVICE}")
    for run, inputs in planned.items():
        require_same_run(run, inputs)
    table = folder / COMPARISON
    if not table.exists():
        return
    with table.open(encoding="utf-8", errors="replace", newline="") as file:
        settings = {row.get("setting") for row in csv.DictReader(file)}
    finished = [path.parent for path in sorted(folder.glob(f"*/{runs.SETTINGS}"))]
    compared = [run for run in finished if run.name.partition(SEED_SUFFIX)[0] in settings]
    if not compared:
        raise CattctlError(f"{table} is not the table of the runs beside it. {ADVICE}")
    if dropped := [run.name for run in compared if run not in planned]:
        raise CattctlError(f"{folder} holds a finished comparison that also has {listed(dropped)}. {ADVICE}")


def _contents(sources: Sequence[Request]) -> list[object]:
    """Return what tells each source from another. An .npz file has a checksum for each of its arrays."""
    checksums = {}
    for path in {source.path for source in sources if source.key is not None}:
        with zipfile.ZipFile(path) as archive:
            checksums[path] = {entry.filename.removesuffix(".npy"): entry.CRC for entry in archive.infolist()}
    return [_content(source) if source.key is None else checksums[source.path][source.key] for source in sources]


def _content(source: Request) -> str | None:
    try:
        return content_id(source.path)
    except OSError:  # reading the case will say what is wrong
        return None


def _require_no_other_files(folder: Path, command: str) -> None:
    """Refuse a folder that holds no run, but has files of the names that a run writes."""
    if (folder / checkpoints.FOLDER).is_dir():  # they are those of a run that was killed while it was being saved
        return
    written = (runs.HEAD,) if command == "import" else runs.TRAINED_FILES
    if present := [name for name in written if (folder / name).exists()]:
        raise CattctlError(f"{folder} is not a run, and holds {listed(present)}, which a run would replace. {ADVICE}")


def _recorded_inputs(folder: Path) -> Inputs:
    """Return the inputs of a finished run. One that does not record them is refused."""
    path = folder / runs.SETTINGS
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        settings = None
    match settings:
        case {"training": {"inputs": {"command": str(command)} as inputs}} if command in COMMANDS:
            return dict(inputs)
        case {"format": int(), "decision": dict()}:
            raise CattctlError(f"{folder} holds a finished run of another release, which this would replace. {ADVICE}")
    raise CattctlError(f"{path} is damaged, or is not a run's. {ADVICE}")


def _differences(earlier: Inputs, now: Inputs) -> list[str]:
    """Return a phrase for each input that differs."""
    names = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    if CASE_COUNT in names:  # every digest of the cases then differs too, which says nothing more
        digests_of_cases = cohort_inputs(Cohort()).keys() - {CASE_COUNT}
        names = [name for name in names if name not in digests_of_cases]
    return [_difference(name, earlier.get(name), now.get(name)) for name in names]


def _difference(name: str, earlier: object, now: object) -> str:
    if str(earlier or now).startswith(DIGEST):
        return f"{name} differ"
    return f"{name.replace('_', ' ')} is {_shown(earlier)} there, and {_shown(now)} here"


def _shown(value: object) -> str:
    if value is None:
        return "unset"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value)
