"""Step 5: a result's folder, which is never half of one run, and which a rerun knows again."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from PIL import Image

from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.features.bag import Bag
from cattctl.engine.head import Score
from cattctl.engine.inputs import Identity, wanted_place
from cattctl.engine.outputs.contents import (
    EPISODES,
    HEATMAP,
    OWN_FILES,
    RECEIPT,
    REPORT,
    RESULT,
    SOURCE,
    TILES,
    TIMELINE,
    UNREADABLE,
    File,
    png,
    text,
)
from cattctl.engine.outputs.dicom import DicomOutputs
from cattctl.engine.outputs.geojson import write_tiles
from cattctl.engine.outputs.heatmap import draw_heatmap
from cattctl.engine.outputs.html import is_our_page
from cattctl.engine.outputs.html.image import image_report
from cattctl.engine.outputs.html.slide import slide_report, slide_viewer
from cattctl.engine.outputs.index import remove_indexes_of
from cattctl.engine.outputs.label_maps import draw_label_maps, overlay
from cattctl.engine.outputs.places import Mark, Place, Places
from cattctl.engine.outputs.slide_folder import input_marks, stored_input_marks
from cattctl.engine.outputs.video_files import is_foreign_table
from cattctl.engine.review import explain_failure
from cattctl.engine.tiling.tiles import Tiles
from cattctl.errors import StoreError
from cattctl.files import locked, sha256_of, whole_file, write_text
from cattctl.results import Model, Request, Result


class ResultFolders:
    """Names the results of one call. A result replaces only an earlier one of the same input and model.

    With no `output`, the inputs still get names that differ, and nothing can be written.
    """

    def __init__(
        self, output: Path | None, model: Model, manifest: Manifest | None = None, dicom: DicomOutputs | None = None
    ) -> None:
        self.output = output
        self.manifest = manifest
        self.dicom = dicom
        self.places = Places(self._marks_at)
        self._model = model

    def claim(
        self, request: Request, identity: Identity, work_key: str | None = None, slides: Sequence[Identity] = ()
    ) -> "ResultFolder":
        """Return the folder of the input's earlier result, or else one with a free name.

        `work_key` is a digest of all that decides the result. Without one, a rerun cannot keep the result.
        A case gives its `slides`, so that it still knows its folder when it has gained or lost one.
        """
        model = self._model.sha256
        marks: list[Mark] = []
        for earlier in request.replaced:
            marks.append(("source", earlier.source_id, earlier.model.sha256))
        if identity.source_id:
            marks.append(("source", identity.source_id, model))
            marks.append(("moved", identity.content_id or "", identity.stamp_id, request.external_id, model))
            marks.append(("work", work_key or ""))
            marks.append(("unscored", model))
        marks += [("slide of a case", slide.source_id, model) for slide in slides if slide.source_id]
        marks += input_marks(request, identity)
        return ResultFolder(self, self.places.claim(wanted_place(request), marks), work_key)

    def remove_outdated(self, folder: "ResultFolder") -> None:
        """Remove what other work on this input left for this model, in a run with another number of models.

        That lies in the slide's own folder, or in a model's folder within it. So writing `folder` would not replace it.
        """
        assert self.output and folder.path
        others = [folder.path.parent] if (folder.path.parent / SOURCE).exists() else []
        if (folder.path / SOURCE).exists():
            others += [path.parent for path in folder.path.glob(f"*/{RESULT}")]
        for other in others:
            with locked(other):
                is_current = folder.work_key is not None and _stored_key(other) == folder.work_key
                marks = self._marks_at(other.relative_to(self.output).as_posix()) if (other / RESULT).exists() else None
                if set(marks or ()) & set(folder.place.marks) and not is_current:
                    remove_indexes_of(other)
                    _clear(other)

    def _marks_at(self, name: str) -> list[Mark] | None:
        """Return the marks of the result stored under a name: no marks for someone else's files, and None if free."""
        if self.output is None:
            return None
        folder = self.output / name
        if _is_free(folder):
            return stored_input_marks(folder / SOURCE)  # It may hold the results that several models gave a slide.
        marks: list[Mark] = []
        if key := _stored_key(folder):  # It is all that release 0.1.0 recorded of the input.
            marks.append(("work", key))
        with suppress(*UNREADABLE):
            stored = json.loads((folder / RESULT).read_bytes())
            model = str(stored["model"]["sha256"])
            marks.append(("source", stored.get("source_id"), model))
            marks.append(("moved", stored.get("content_id"), stored.get("stamp_id"), stored["external_id"], model))
            if "source_id" not in stored and stored["probabilities"] is None:
                marks.append(("unscored", model))  # That release's failure has no score to lose.
            if slides := stored.get("slides"):
                marks += [("slide of a case", slide["source_id"], model) for slide in slides]
                if not any(slide["source_id"] for slide in slides):
                    marks.append(("unscored", model))  # None of its slides had arrived.
        return marks


@dataclass(frozen=True)
class ResultFolder:
    """Where one input's result is kept."""

    folders: ResultFolders
    place: Place
    work_key: str | None

    @property
    def name(self) -> str:
        """Its path below the output folder, which is also the result's `slide`. `write` may have to change it."""
        return self.place.name

    @property
    def path(self) -> Path | None:
        """The folder, or None if the call has no output."""
        return None if self.folders.output is None else self.folders.output / self.name

    def kept(self) -> Result | None:
        """Return the score that this very work left here, if each of its files is as it was written."""
        if self.path is None or self.work_key is None:
            return None
        result = _completed_result(self.path, self.work_key)
        return replace(result, slide=self.name) if result else None


def write(
    result: Result, bag: Bag | None, score: Score | None, pixels: Tiles | Image.Image | None, folder: ResultFolder
) -> Result:
    """Write the files of a slide's or an image's result, and return the result as it was saved.

    Args:
        result: What result.json will say.
        bag: A slide's features, or None for an image or a failure.
        score: None for a failure.
        pixels: A slide's tiles, which are still open, or an image's small picture. None for stored features.
        folder: It must have a path.

    Returns:
        The result, named after its folder. If a file cannot be written, it is an `error` with no score.
    """
    folders = folder.folders

    def files_of(named: Result) -> Iterator[File]:
        if folders.manifest and folders.manifest.image:
            assert not isinstance(pixels, Tiles)
            return _image_files(named, score, pixels, folders.manifest)
        assert not isinstance(pixels, Image.Image)
        return _slide_files(named, bag, score, pixels, folders)

    return write_files(result, files_of, folder)


def write_files(result: Result, files_of: Callable[[Result], Iterable[File]], folder: ResultFolder) -> Result:
    """Write a result as `write` does, with the files that `files_of` gives once the result has its folder's name."""
    folders = folder.folders
    assert folders.output
    if _says_nothing_new(result, folder):
        return replace(result, slide=folder.name)
    with suppress(OSError, ValueError):  # Saving will say what is wrong.
        folders.remove_outdated(folder)
    with folders.places.holding(folder.place, folders.output.joinpath):
        result = replace(result, slide=folder.name)
        return _save(result, files_of(result), folders.output / folder.name, folder.work_key)


def _says_nothing_new(result: Result, folder: ResultFolder) -> bool:
    """Tell whether a store could not say if its slide has changed since the folder's score, which must then stay."""
    assert folder.path
    is_unasked = folder.work_key is None and any(reason.code in StoreError.UNASKED for reason in result.reasons)
    is_given_up = folder.folders.manifest is None  # by `abandon`, whose caller wants the score gone
    return is_unasked and not is_given_up and _stored_key(folder.path) is not None


def _slide_files(
    result: Result, bag: Bag | None, score: Score | None, tiles: Tiles | None, folders: ResultFolders
) -> Iterator[File]:
    """Yield a slide's files. Each is made only when it is asked for, so a failure to draw it is a failure to save."""
    positions = bag.positions if bag else None
    viewer = None
    if score and positions:
        if positions.span:
            yield TILES, partial(write_tiles, positions, score)
        if tiles is not None:
            if folders.dicom:
                yield from folders.dicom.files(tiles.path, positions, score, result)
            yield HEATMAP, png(draw_heatmap(positions, score, result))
            viewer = slide_viewer(positions, score, tiles.close_ups)
    yield REPORT, text(slide_report(result, folders.manifest, viewer))


def _image_files(
    result: Result, score: Score | None, picture: Image.Image | None, manifest: Manifest
) -> Iterator[File]:
    """Yield an image's files. They too are made only when they are asked for."""
    assert manifest.image
    overlays = {}
    if score and picture:
        overlays = {label: overlay(picture, score, label, manifest.image) for label in score.classes}
        for name, drawn in draw_label_maps(picture, overlays, result).items():
            yield name, png(drawn)
    yield REPORT, text(image_report(result, manifest, picture if score else None, overlays))


def _save(result: Result, files: Iterable[File], folder: Path, work_key: str | None = None) -> Result:
    """Replace the folder's contents with these files and the result, or with nothing if that fails.

    result.json is deleted first and written last, so it never stands beside another run's pictures.
    """
    try:
        if (folder / RESULT).exists():
            remove_indexes_of(folder)
        _clear(folder)
        written = [RESULT]
        for name, write_file in files:
            with whole_file(folder / name) as temporary:
                write_file(temporary)
            written.append(name)
        write_text(folder / RESULT, json.dumps(result.to_dict()) + "\n")
        if work_key and result.succeeded:
            digests = {name: sha256_of(folder / name) for name in written}
            write_text(folder / RECEIPT, json.dumps({"format": 1, "key": work_key, "files": digests}))
    except Exception as error:
        with suppress(OSError):
            _clear(folder)
        return _as_failure(result, error)
    return result


def _as_failure(result: Result, error: Exception) -> Result:
    """Return the result without its score, and with the reason why it could not be saved."""
    status, reason = explain_failure(error)
    return result.without_score(status, [*result.reasons, reason])


def _clear(folder: Path) -> None:
    for pattern in OWN_FILES:
        for stale in folder.glob(pattern):
            if not (pattern in (EPISODES, TIMELINE) and is_foreign_table(stale)):
                stale.unlink(missing_ok=True)


def _completed_result(folder: Path, work_key: str) -> Result | None:
    """Return the folder's result if it is of this work, and each of its files matches its receipt."""
    with suppress(*UNREADABLE):
        receipt = json.loads((folder / RECEIPT).read_bytes())
        if receipt["key"] != work_key:
            return None
        if any(sha256_of(folder / name) != digest for name, digest in receipt["files"].items()):
            return None
        result = Result.from_dict(json.loads((folder / RESULT).read_bytes()))
        # One with no source is of release 0.1.0, which read and scored slides by other rules.
        return result if result.source_id else None
    return None


def _stored_key(folder: Path) -> str | None:
    """Return the key of the work that left the folder's score."""
    with suppress(*UNREADABLE):
        return str(json.loads((folder / RECEIPT).read_bytes())["key"])
    return None


def _is_free(folder: Path) -> bool:
    """Tell whether saving here would replace neither a result nor someone else's report or table."""
    with suppress(OSError, ValueError):  # Saving will say what is wrong.
        if (folder / RESULT).exists():
            return False
        if any(is_foreign_table(folder / name) for name in (EPISODES, TIMELINE)):
            return False
        return not (folder / REPORT).exists() or is_our_page(folder / REPORT)
    return True
