"""One model's work on one input, and the folder that its result goes in."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cattctl.engine import inputs
from cattctl.engine.inputs import Input
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.result_folder import ResultFolder, ResultFolders
from cattctl.engine.stores.address import is_url
from cattctl.engine.video.sampling import DEFAULT_FPS
from cattctl.errors import CattctlError
from cattctl.results import Request
from cattctl.version import VERSION

# A slide in a store may turn out to be DICOM, so it is keyed as a series' folder is.
ANY_FOLDER = Path("/")


@dataclass(frozen=True, eq=False)
class Work:
    """A model, an input, and the folder for the result of the two."""

    loaded: Loaded
    given: Input
    folder: ResultFolder


def note_input_for(models: Sequence[Loaded], request: Request, *, is_saved: bool) -> Input:
    """Return the input that a request to these models stands for."""
    are_for_images = [loaded.manifest.image is not None for loaded in models]
    if any(are_for_images) and request.roi is not None:
        raise CattctlError("A region of interest applies to slides, and this bundle scores images.")
    # Images and features score in milliseconds, so they are hashed only if a saved result needs it.
    is_quick = (all(are_for_images) and not inputs.is_video(request)) or inputs.is_stored(request)
    return inputs.note_input(request, read_content=is_saved or not is_quick, stores=models[0].stores)


def result_folders(loaded: Loaded, output: Path | None) -> ResultFolders:
    """Return what names the model's results in one call."""
    return ResultFolders(output, loaded.model, loaded.manifest, loaded.dicom)


def claim_work(loaded: Loaded, given: Input, folders: ResultFolders, wanted: Request) -> Work:
    """Reserve a name and a folder for the model's result: those that `wanted` asks for, if they are free."""
    key = work_key(loaded, given) if folders.output else None
    folder = folders.claim(wanted, given.identity, key)
    return Work(loaded, replace(given, name=folder.name), folder)


def work_key(loaded: Loaded, given: Input) -> str | None:
    """Return a key that changes with the input, the bundle or any setting that could change the result."""
    if given.source is None:
        return None
    request = given.request
    try:
        settings = [
            VERSION,
            loaded.model.sha256,
            loaded.selection.backends[0].name,
            loaded.selection.precision,
            loaded.is_auto,
            request.slide_mpp,
            request.key,
            request.external_id,
            inputs.roi_hash(request),
            loaded.dicom.key(ANY_FOLDER if is_url(request.path) else Path(request.path)),
        ]
        if loaded.early_stop:
            settings.append("early_stop")
        if inputs.is_video(request):
            settings.append(float(loaded.fps or DEFAULT_FPS))
        # Result folders store the key, so its text must stay as it is.
        text = f"[{given.source.version()}, {json.dumps(settings, default=str)}]"
    except inputs.BAD_PATH:
        return None
    return hashlib.sha256(text.encode()).hexdigest()
