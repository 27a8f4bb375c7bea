"""One model's work on one case, and the folder that its result goes in."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cattctl.aliases import PathLike
from cattctl.engine import inputs
from cattctl.engine.calls import as_requests
from cattctl.engine.inputs import Identity, Input
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.result_folder import ResultFolder, ResultFolders
from cattctl.engine.work import note_input_for, work_key
from cattctl.errors import UsageError, listed
from cattctl.files import Names
from cattctl.results import CaseRequest, Request

LONGEST_NAME = 200  # bytes of a slide's name, which leaves room for the endings of its files

Cases = Iterable[CaseRequest] | Mapping[str, Sequence[PathLike | Request]]


@dataclass(frozen=True, eq=False)
class CaseWork:
    """A model, a case, and the folder for the result of the two."""

    loaded: Loaded
    given: Input  # the case as a whole. It has a name and an identity, and nothing to read
    slides: list[Input]
    missing: Sequence[str]
    folder: ResultFolder


def as_case_requests(cases: Cases) -> Iterator[CaseRequest]:
    """Return the cases as requests, which are made as they are taken."""
    if isinstance(cases, Mapping):
        return (CaseRequest(str(name), slides) for name, slides in cases.items())
    return iter(cases)


def claim_case(
    loaded: Loaded, case: CaseRequest, slide_mpp: float | None, roi: PathLike | None, folders: ResultFolders
) -> CaseWork:
    """Reserve a name and a folder for a case's result. `slide_mpp` and `roi` are for the slides that have none."""
    if isinstance(case.slides, str | os.PathLike) or not (case.name and (case.slides or case.missing)):
        raise UsageError(f"A case needs a name and a list of slides, and {case.name!r} lacks one of them.")
    requests = as_requests(case.slides, slide_mpp, roi)
    slides = [note_input_for([loaded], request, is_saved=folders.output is not None) for request in requests]
    _require_each_once(case, slides)
    names = Names()
    for slide in sorted(slides, key=lambda slide: slide.identity.source_id or ""):  # namesakes are numbered alike
        slide.name = names.claim(_shortened(inputs.wanted_name(slide.request)))

    identity = Identity(
        source_id=_digest([slide.identity.source_id for slide in slides], case.name),
        content_id=_digest([slide.identity.content_id for slide in slides]),
        stamp_id=_digest([slide.identity.stamp_id for slide in slides]),
    )
    key = None
    if folders.output:
        settings = [sorted(case.missing), sorted(slide.name for slide in slides), case.external_id]
        key = _digest([work_key(loaded, slide) for slide in slides], *settings)
    request = Request("", name=case.name, external_id=case.external_id)
    folder = folders.claim(request, identity, key, slides=[slide.identity for slide in slides])
    given = Input(replace(request, name=folder.name), None, identity, folder.name)
    return CaseWork(loaded, given, slides, case.missing, folder)


def _require_each_once(case: CaseRequest, slides: Sequence[Input]) -> None:
    """Refuse a case that names a file twice, whose tiles would count double."""
    seen = set()
    repeated = []
    for slide in slides:
        source = slide.identity.source_id, inputs.roi_file(slide.request)
        if slide.identity.source_id and source in seen:
            repeated.append(slide.name)
        seen.add(source)
    if repeated:
        raise UsageError(f"The case {case.name} has {listed(repeated)} more than once. Give each slide once.")


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:LONGEST_NAME].decode(errors="ignore")


def _digest(of_slides: Sequence[str | None], *more: object) -> str | None:
    """Return one digest of those of the slides, in any order. It is None if any of them is."""
    if None in of_slides:
        return None
    text = json.dumps(["case", sorted(filter(None, of_slides)), *more])
    return hashlib.sha256(text.encode()).hexdigest()[:32]
