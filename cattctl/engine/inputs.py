"""Step 1: from a request to the tiles, the stored features or the image that it stands for."""

import hashlib
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cattctl.aliases import CheckCancelled
from cattctl.engine import images
from cattctl.engine.bundle.archive import graph_member
from cattctl.engine.bundle.manifest import Graph, Manifest
from cattctl.engine.features import compatibility, other_tools
from cattctl.engine.features.bag import Bag, checked_features, reporting_damage
from cattctl.engine.features.isolated import read_bag_isolated
from cattctl.engine.features.origin import Origin, slide_stamp, with_settings
from cattctl.engine.pipeline import Turn
from cattctl.engine.slides import content_id, files_of, name_of, require_file, source_id
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.stores.address import is_url, parse
from cattctl.engine.stores.stores import RemoteSlide, Stores
from cattctl.engine.tiling.grid import STATE_MPP
from cattctl.engine.tiling.regions import read_region, region_file
from cattctl.engine.tiling.tiles import Tiles, open_tiles
from cattctl.errors import Rejected, StoreError, listed
from cattctl.files import Names, as_file_name, sha256_of
from cattctl.results import Request

ARCHIVE = ".npz"
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv"}
)
IMAGE_ADVICE = "An endoscopy image needs a bundle that was trained on images (images, or --images)."

# What looking at a bad path can raise. These are ignored, because opening the input will say what is wrong.
BAD_PATH = (OSError, ValueError, TypeError, Rejected, StoreError)


@dataclass(frozen=True)
class Identity:
    """What an output records of its input: only digests, since a path may name a patient. None is unknown."""

    source_id: str | None = None  # of its path
    content_id: str | None = None  # of its bytes
    stamp_id: str | None = None  # of its size and time, which a move keeps and a copy does not


class Source(Protocol):
    """Where an input is."""

    @property
    def name(self) -> str:
        """What its result is called, unless the request says otherwise."""

    def version(self) -> str:
        """Return JSON that changes whenever the content does, without fetching it."""

    def identify(self, *, read_content: bool) -> Identity:
        """Return its digests, as far as it can be read."""

    def fetch(self, check_cancelled: CheckCancelled = ...) -> AbstractContextManager[Path]:
        """Make it readable on this machine for the length of a `with` block, and give its path."""


@dataclass(frozen=True)
class LocalSource:
    """A file or a folder on this machine. `key` names one array of an .npz."""

    path: Path
    key: str | None = None

    @property
    def name(self) -> str:
        """The array's key, or the slide's name."""
        return self.key or name_of(self.path)

    def version(self) -> str:
        """Return the path, size and times of each of its files. A copy may keep a file's mtime, but not its ctime."""
        files = []
        for file in files_of(self.path):
            stat = file.stat()
            files.append([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        return json.dumps(files)

    def identify(self, *, read_content: bool) -> Identity:
        """Return its digests, as far as it can be read."""
        identity = Identity()
        with suppress(*BAD_PATH):
            identity = Identity(self._with_key(source_id(self.path)))
            files = files_of(self.path) if read_content else []
            if files and all(file.is_file() for file in files):  # reading a pipe would never end
                content = self._with_key(content_id(self.path))
                identity = Identity(identity.source_id, content, stamp_id(slide_stamp(self.path, None)))
        return identity

    def fetch(self, check_cancelled: CheckCancelled = lambda: None) -> AbstractContextManager[Path]:
        """Give the path, which needs no fetching."""
        return nullcontext(self.path)

    def _with_key(self, digest: str) -> str:
        """Tell the arrays of one .npz apart."""
        return digest if self.key is None else _digest(f"{digest} {self.key}")


class RemoteSource:
    """A slide or a feature file in a store. The store is asked only for its version, or for the download."""

    def __init__(self, url: str, stores: Stores | None) -> None:
        self.content_id: str | None = None  # once it has been downloaded
        self._url = url
        self._stores = stores
        self._slide: RemoteSlide | None = None
        self._fault: StoreError | None = None
        if stores:
            with suppress(StoreError):  # its result will say what is wrong with the URL
                parse(url).require_library()

    @property
    def name(self) -> str:
        """The slide's name. A URL that cannot be read is never repeated, since it may hold a password."""
        with suppress(StoreError):
            return parse(self._url).name
        return "bad address"

    def version(self) -> str:
        """Return the URL, and a digest of what the store says of the slide's files."""
        slide = self._found()
        return json.dumps([slide.url, slide.version()])

    def identify(self, *, read_content: bool) -> Identity:
        """Return the digest of its address. That of its bytes comes with the download."""
        with suppress(StoreError):
            return Identity(_digest(str(parse(self._url)).removesuffix("/")))
        return Identity()

    @contextmanager
    def fetch(self, check_cancelled: CheckCancelled = lambda: None) -> Iterator[Path]:
        """Download it, and remove it afterwards."""
        with self._found().holding(check_cancelled) as path:
            self.content_id = content_id(path)
            yield path

    def _found(self) -> RemoteSlide:
        """Return the slide, with its version. A failure stands, so a store that is down is waited for only once."""
        assert self._stores
        if self._fault:
            raise StoreError(self._fault.code, self._fault.message)
        if self._slide is None:
            try:
                slide = self._stores.slide(self._url)
                slide.adopt_download()
                slide.version()
            except StoreError as error:
                self._fault = error
                raise
            self._slide = slide
        return self._slide


@dataclass(eq=False)
class Input:
    """A request, and the identity of its file.

    The identity is taken before the file is opened, so the next run notices a file that changed while it was scored.
    """

    request: Request
    source: Source | None  # None for an array
    identity: Identity
    name: str  # of its result. If the name is taken, `Engine` adds a number, as in "A1 (2)"
    array: NDArray[Any] | None = None  # a bag that came as an array, or such an image until it is read

    @property
    def holds_features(self) -> bool:
        """Whether it is a bag of features, in a file or in an array."""
        return is_stored(self.request) if self.array is None else _is_bag(self.array)

    @property
    def content_id(self) -> str | None:
        """The digest of its bytes, if that is known by now."""
        return self.source.content_id if isinstance(self.source, RemoteSource) else self.identity.content_id


def note_input(request: Request, *, read_content: bool, stores: Stores | None = None) -> Input:
    """Return the input that a request stands for. Only with `read_content` is the file itself hashed.

    Without `stores`, an input that is given by its URL can be named, but not fetched.
    """
    if is_array(request):
        # It is copied at once, since a video feed will write its next frame there.
        without_array = replace(request, path="", name=wanted_name(request))
        return Input(without_array, None, Identity(), wanted_place(request), np.array(request.path))
    source = source_of(request, stores)
    return Input(request, source, source.identify(read_content=read_content), wanted_place(request))


def source_of(request: Request, stores: Stores | None = None) -> Source:
    """Return where the request's input is."""
    if is_url(request.path):
        return RemoteSource(str(request.path), stores)
    return LocalSource(Path(request.path), request.key)


def is_array(request: Request) -> bool:
    """Tell whether the request holds an image's pixels, or a bag's features, in place of a path."""
    return isinstance(request.path, np.ndarray)


def _is_bag(array: NDArray[Any]) -> bool:
    """Tell an array of features from a picture, which is of whole numbers or has three colours."""
    is_in_colour = array.ndim == 3 and array.shape[2] == 3
    return array.dtype.kind == "f" and not is_in_colour


def is_stored(request: Request) -> bool:
    """Tell whether the request is for stored features."""
    if request.key is not None:
        return True
    return not is_array(request) and Path(request.path).suffix.lower() in {*other_tools.SUFFIXES, ARCHIVE}


def is_video(request: Request) -> bool:
    """Tell whether the request is for a video."""
    if is_array(request) or request.key is not None:
        return False
    return Path(request.path).suffix.lower() in VIDEO_SUFFIXES


def keys_in(archive: Path) -> list[str]:
    """Return the names of the arrays of an .npz."""
    require_file(archive)
    with reporting_damage(), zipfile.ZipFile(archive) as opened:
        keys = [name.removesuffix(".npy") for name in opened.namelist() if name.endswith(".npy")]
        if not keys:
            raise ValueError("it holds no arrays")
    return keys


def wanted_name(request: Request) -> str:
    """Return the name that the request's result gets, unless another input has it."""
    if request.name:
        return request.name
    if is_array(request):
        return "bag" if _is_bag(np.asarray(request.path)) else "frame"
    return source_of(request).name


def wanted_place(request: Request) -> str:
    """Return where the request's output would go below the output folder, which it cannot leave."""
    parts = [*filter(None, request.subfolder.split("/")), wanted_name(request)]
    return "/".join(map(as_file_name, parts))


def named(requests: Iterable[Request]) -> list[Request]:
    """Give each request the name and the region's file that it would get in one `infer_many` of them all.

    Use it before sharing a cohort out among several calls or machines, so that slides of one name stay apart.
    """
    names_by_subfolder = defaultdict[str, Names](Names)
    found = []
    for request in requests:
        name = names_by_subfolder[request.subfolder].claim(wanted_name(request))
        found.append(replace(request, name=name, roi=roi_file(request)))
    return found


def roi_file(request: Request) -> Path | None:
    """Return the file of the request's region. A folder of regions may have the slides' subfolders, or none."""
    if request.roi is None:
        return None
    nested = region_file(Path(request.roi), wanted_place(request))
    if nested.exists():
        return nested
    return region_file(Path(request.roi), wanted_name(request))


def roi_hash(request: Request) -> str:
    """Return the hash of the request's region: empty if it has none, and "none" if the file is missing."""
    path = roi_file(request)
    if path is None:
        return ""
    return sha256_of(path) if path.is_file() else "none"


def stamp_id(stamp: str) -> str:
    """Return a digest of the slide's size and time, which are the first two fields of what `slide_stamp` returns."""
    size_and_time = stamp.split()[:2]
    return _digest(" ".join(size_and_time))


@contextmanager
def fetch_slide(given: Input, manifest: Manifest, turn: Turn, *, is_last: bool = True) -> Iterator[Path]:
    """Give the slide's path for the length of a `with` block. Raises `Rejected` if it is no slide for this bundle.

    `is_last` says that this call will fetch nothing more, so that the next call's download may start.
    """
    require_slide(given, manifest)
    assert given.source
    with ExitStack() as held:
        with turn.downloading() if isinstance(given.source, RemoteSource) else nullcontext():
            path = held.enter_context(given.source.fetch(turn.check_cancelled))
        if is_last:
            turn.end_downloads()
        yield path


@contextmanager
def keeping_downloads(slides: Iterable[Input], stores: Stores) -> Iterator[None]:
    """Within the block, download each slide only once, as far as the disk budget allows."""
    with ExitStack() as kept:
        for slide in slides:
            if isinstance(slide.source, RemoteSource):
                with suppress(StoreError):  # fetching it will say what is wrong with the URL
                    kept.enter_context(stores.slide(str(slide.request.path)).keeping())
        yield


def require_slide(given: Input, manifest: Manifest) -> None:
    """Raise `Rejected` if the input is no slide for this bundle."""
    if given.holds_features:
        raise Rejected("wrong_input", "It holds features already. Score it with `infer`, or train on it.")
    if given.source is None:
        cause = "It is a single image, and this bundle scores whole slides, or their features as floats."
        raise Rejected("wrong_input", f"{cause} {IMAGE_ADVICE}")
    if is_video(given.request):
        raise Rejected("wrong_input", "It is a video, which needs a bundle that was trained on images (--images).")
    if manifest.kind == "features" or not manifest.fingerprint:
        advice = "To score slides, export its run with an encoder (extractor, or --extractor)."
        raise Rejected("wrong_input", f"This bundle scores feature files only. {advice}")


def require_local(given: Input) -> None:
    """Raise `Rejected` if an input to a bundle for images is in a store."""
    if isinstance(given.source, RemoteSource):
        raise Rejected("wrong_input", "Only slides and feature files are read from a store. Copy it to the disk first.")


def open_slide_tiles(
    path: Path,
    request: Request,
    manifest: Manifest,
    *,
    read_at_once: int,
    decoders: Decoders | None,
    check_cancelled: CheckCancelled,
) -> Tiles:
    """Open the slide, find its tissue and lay the bundle's grid over it."""
    assert manifest.fingerprint
    region_path = roi_file(request)
    region = read_region(region_path) if region_path else None
    try:
        return open_tiles(
            path,
            manifest.fingerprint.tiling,
            manifest.tissue,
            slide_mpp=request.slide_mpp,
            region=region,
            check_cancelled=check_cancelled,
            read_at_once=read_at_once,
            decoders=decoders,
        )
    except Rejected as error:
        lacks_mpp = error.code == "no_mpp" and request.slide_mpp is None
        if lacks_mpp and images.is_plain_image(path, decoders, check_cancelled):
            message = f"A plain image does not state its microns per pixel (mpp). {STATE_MPP} {IMAGE_ADVICE}"
            raise Rejected("no_mpp", message) from error
        raise


def read_features(given: Input, manifest: Manifest, decoders: Decoders | None, check_cancelled: CheckCancelled) -> Bag:
    """Return the features in a file or an array. Raises `Rejected` if they cannot be read, or are not this model's."""
    if given.request.roi is not None:
        advice = "Give the region (roi, or --roi) when the features are extracted."
        raise Rejected("bad_roi", f"A region applies to a slide, not to its features. {advice}")
    if given.array is None:
        bag = _read_feature_file(given, decoders, check_cancelled)
    else:
        with reporting_damage():
            bag = Bag(checked_features(given.array))
    compatibility.require_match(bag, manifest)
    return bag


def _read_feature_file(given: Input, decoders: Decoders | None, check_cancelled: CheckCancelled) -> Bag:
    request = given.request
    assert given.source
    with given.source.fetch(check_cancelled) as path:
        if request.key is None and path.suffix.lower() == ARCHIVE:
            # An isolated engine parses no input in its own process.
            keys = "" if decoders else f" ({listed(keys_in(path), most=3)})"
            advice = "Send each as an .npy, give the file to `cattctl infer`, or in Python give Request(path, key=...)."
            raise Rejected("wrong_input", f"An .npz holds one array for each slide{keys}. {advice}")
        if decoders:
            return read_bag_isolated(decoders, path, request.key, request.slide_mpp, check_cancelled)
        return other_tools.read_bag(path, request.key, request.slide_mpp)


def read_image(given: Input, decoders: Decoders | None, check_cancelled: CheckCancelled) -> Image.Image:
    """Return the input's image. One that came as an array can be read only once."""
    require_local(given)
    if given.source:
        with given.source.fetch() as path:
            return images.read_image_with(decoders, path, check_cancelled)
    array = given.array
    assert array is not None
    given.array = None  # or a batch would hold all its frames at full size
    return images.from_array(array)


def origin_of(path: Path, request: Request, manifest: Manifest, graph: Graph, runtime: str) -> Origin:
    """Return the record of slide and settings that a feature file would hold, if this graph and runtime made it now."""
    return origin_from(slide_stamp(path, None), request, manifest, graph, runtime)


def origin_from(stamp: str, request: Request, manifest: Manifest, graph: Graph, runtime: str) -> Origin:
    """Return what `origin_of` does, for the slide whose size and time are in a stamp."""
    assert manifest.fingerprint
    graph_hash = "" if graph.precision == "fp32" else manifest.members[graph_member(graph)]
    stamp = with_settings(stamp, request.slide_mpp, graph_hash + roi_hash(request))
    return Origin(manifest.fingerprint, manifest.tissue, graph.precision, stamp, runtime=runtime)


def version_number(source: Source) -> int:
    """Return a source's version as a number, which a feature file keeps in place of the times of a slide's files."""
    return int(_digest(source.version())[:15], 16)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
