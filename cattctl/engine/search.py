"""From the paths that a user names to the inputs that they stand for.

Each slide is found once, however many files it has. A skipped file gets a notice if it might be an input.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cattctl import tree
from cattctl.aliases import PathLike
from cattctl.engine.features.other_tools import SUFFIXES as FEATURE_SUFFIXES
from cattctl.engine.features.other_tools import bags_among
from cattctl.engine.images import SUFFIXES as IMAGE_SUFFIXES
from cattctl.engine.inputs import ARCHIVE, VIDEO_SUFFIXES, keys_in, roi_file
from cattctl.engine.outputs.contents import is_output
from cattctl.engine.slides import clam_files, files_of, slide_suffixes
from cattctl.engine.slides.dicom.series import is_dicom, series_in
from cattctl.engine.slides.formats import may_have_companions, starts_like_a_slide
from cattctl.engine.stores.address import is_url, parse
from cattctl.engine.stores.contents import absent
from cattctl.engine.stores.stores import Stores, is_series
from cattctl.errors import EXTRAS, Rejected, StoreError, UsageError, is_installed
from cattctl.results import Request
from cattctl.tree import Listing, Notify

COMPRESSED = frozenset({".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"})
PICTURES = IMAGE_SUFFIXES | {".webp"}
IMAGES_AND_VIDEOS = IMAGE_SUFFIXES | VIDEO_SUFFIXES
OTHER_MEDIA = frozenset({".webp", ".gif", ".heic", ".heif", ".avif", ".jxl", ".flv", ".ogv", ".3gp", ".vob"})


def requests_for(
    paths: Iterable[Path | str],
    features: bool = False,
    images: bool = False,
    *,
    slide_mpp: float | None = None,
    roi: Path | None = None,
    stores: Stores | None = None,
) -> list[Request]:
    """Return a request for each file that is named, for all that is in each folder, and for each array of an .npz.

    A folder gives its slides. With `features` it also gives its feature files, and with `images` it gives its images
    and videos instead. If it holds only inputs of the wrong kind, it gives those, and if it holds none, it gives its
    own path. They are then rejected with a reason, so the user learns what is wrong. A URL is read as a slide or
    a folder in `stores`.

    Raises `UsageError` if `roi` cannot give each slide a region of its own.
    """
    requests = []
    for given in paths:
        if stores and is_url(given):
            requests += _in_store(str(given), stores)
            continue
        path = Path(given)
        found = []
        if path.is_dir() and path.suffix.lower() != ".zarr":
            listings = list(tree.walk(path))
            found = _images_among(listings, path) if images else _slides_and_bags(listings, path, features=features)
        requests += [Request(file, subfolder=_subfolder(file, path)) for file in found] or [Request(path)]
    if features and not images:
        requests = [each for request in requests for each in _arrays_of(request)]
    requests = [replace(request, slide_mpp=slide_mpp, roi=roi) for request in requests]
    if roi:
        _require_own_regions(roi, requests)
    return requests


def slides_in(
    folder: PathLike,
    recursive: bool = False,
    *,
    notify: Notify = tree.warn,
    one_by_one: bool = False,
    skip: Iterable[Path] = (),
) -> list[Path]:
    """Return the folder's slides. A DICOM series is given as its folder if it is alone there, or else as a file.

    Args:
        folder: Where to look.
        recursive: Whether to take the slides in subfolders too, and behind links.
        notify: Called with a sentence on whatever else may be a slide. By default that is logged.
        one_by_one: Whether each such file gets a notice of its own, in place of one for all the files of a kind.
        skip: Folders not to enter.
    """
    root = Path(folder)
    return _slides_among(tree.walk(root, notify, skip), root, notify, recursive=recursive, one_by_one=one_by_one)


def whole_folder_of(slide: Path) -> Path:
    """Return a DICOM file's folder if no other DICOM file is in it. Return any other slide as it is."""
    if not is_dicom(slide):
        return slide
    with os.scandir(slide.parent) as entries:
        others = (Path(entry) for entry in entries if entry.name != slide.name and not entry.name.startswith("."))
        is_alone = not any(is_dicom(other) and other.name != "DICOMDIR" for other in others)
    return slide.parent if is_alone else slide


def names_a_folder(url: str) -> bool:
    """Tell from a URL alone whether it may stand for several slides."""
    with suppress(StoreError):
        address = parse(url)
        if not address.is_s3:
            return not is_series(address)
        return address.is_folder or Path(address.key).suffix.lower() not in {*slide_suffixes(), *FEATURE_SUFFIXES}
    return False


def _in_store(url: str, stores: Stores) -> list[Request]:
    """Return a request for each slide below a URL, or else one for the URL itself, whose result says what it is.

    Raises `StoreError` if the store gives no list, since nobody then knows which slides went unscored.
    """
    if not names_a_folder(url):
        return [Request(url)]
    slides = stores.slides_in(url)
    if slides:
        return [Request(slide.url, subfolder=posixpath.dirname(slide.below)) for slide in slides]
    address = parse(url)
    if address.is_folder or not address.is_s3:
        raise absent()
    return [Request(url)]  # an object whose name does not show that it is a slide


def _slides_among(
    listings: Iterable[Listing], root: Path, notify: Notify, *, recursive: bool = True, one_by_one: bool = False
) -> list[Path]:
    slides = []
    deeper = []
    hidden = []
    others = []
    for listing in listings:
        found, rest = _sort_out(listing.folder, _without_outputs(listing.files), notify)
        others += rest
        hidden += tree.hidden_files(listing, slide_suffixes())
        if recursive or listing.folder == root:
            slides += found
            continue
        # A DICOM series in a folder of its own counts as a slide of the folder above.
        whole = [whole_folder_of(slide) for slide in found]
        slides += [slide for slide in whole if slide.parent == root]
        deeper += [slide for slide in whole if slide.parent != root]

    pictures = [path for path in others if path.suffix.lower() in PICTURES]
    compressed = [path for path in others if path.suffix.lower() in COMPRESSED]
    unknown = [path for path in others if path.suffix.lower() not in PICTURES | COMPRESSED]
    renamed = [path for path in unknown if starts_like_a_slide(path)]
    passed_over = {
        "the slides in subfolders": deeper,
        "hidden files and folders, which are used only if you give their own paths": hidden,
        "plain images, which count as slides only if you give their own paths": pictures,
        "archives, which must be unpacked": compressed,
        "files that may be slides under another extension, which are used only if you give their own paths": renamed,
    }
    for what, paths in passed_over.items():
        groups = [[path] for path in paths] if one_by_one else [paths]
        for group in groups:
            tree.pass_over(what, group, root, notify)
    return sorted(slides)


def _sort_out(folder: Path, files: list[Path], notify: Notify) -> tuple[list[Path], list[Path]]:
    """Return one folder's slides, and its files that are part of none."""
    listed = set(files)
    try:
        series = [members for members in series_in(folder) if members[0] in listed]
    except OSError as error:
        notify(f"Passing over any DICOM slides in {folder}: {error}.")
        series = []
    has_folder_to_itself = len(series) == 1 and len(series[0]) > 1
    dicom = [folder] if has_folder_to_itself else [members[0] for members in series]

    parts = {file for members in series for file in members}
    suffixes = slide_suffixes()
    named = [path for path in files if path.suffix.lower() in suffixes and path not in parts]
    parts.update(named)
    for slide in filter(may_have_companions, named):
        with suppress(OSError):
            parts.update(files_of(slide))
    return dicom + named, [path for path in files if path not in parts]


def _slides_and_bags(listings: list[Listing], root: Path, *, features: bool) -> list[Path]:
    slides = [_as_named(slide, root) for slide in _slides_among(listings, root, tree.warn)]
    bags = _bags_among(listings, root) if features else []
    if not slides and not bags:
        return _without_outputs(tree.files_among(listings, root, IMAGES_AND_VIDEOS, tree.ignore))
    if slides:
        # These are most often the same slides' features, as `extract` or `train` left them.
        deeper = [bag for bag in bags if bag.parent != root]
        what = "the feature files in subfolders, which are used only if you give their own paths"
        tree.pass_over(what, deeper, root)
        bags = [bag for bag in bags if bag.parent == root]
    return sorted(slides + bags)


def _images_among(listings: list[Listing], root: Path) -> list[Path]:
    media = _without_outputs(tree.files_among(listings, root, IMAGES_AND_VIDEOS | OTHER_MEDIA))
    images = [path for path in media if path.suffix.lower() in IMAGES_AND_VIDEOS]
    others = {*media, *_slides_among(listings, root, tree.ignore)} - set(images)
    if not images:
        return sorted(others) or _bags_among(listings, root)
    tree.pass_over("what is not a JPEG, PNG, BMP or TIFF image, or a video of a known kind", list(others), root)
    videos = [path for path in images if path.suffix.lower() in VIDEO_SUFFIXES]
    if len(videos) == len(images) or all(map(is_installed, EXTRAS["video"])):
        return images
    # A folder of images does not fail for the recordings that lie beside them.
    tree.pass_over("videos, which need the video extra", videos, root)
    return [path for path in images if path.suffix.lower() in IMAGE_SUFFIXES]


def _bags_among(listings: list[Listing], root: Path) -> list[Path]:
    bags = set(bags_among(tree.files_among(listings, root, FEATURE_SUFFIXES)))
    others = tree.files_among(listings, root, frozenset({ARCHIVE, ".pt"}), tree.ignore)
    return sorted(bags | {path for path in others if not _has_twin(path, bags)})


def _has_twin(path: Path, bags: set[Path]) -> bool:
    """Tell whether it is a .pt file whose features are also in an .h5 file, with their coordinates."""
    return path.suffix.lower() == ".pt" and not bags.isdisjoint([path.with_suffix(".h5"), *clam_files(path)])


def _without_outputs(files: list[Path]) -> list[Path]:
    return [path for path in files if not is_output(path)]


def _as_named(slide: Path, root: Path) -> Path:
    """Name a DICOM file after the subfolder that it has to itself."""
    return slide if root in (slide, slide.parent) else whole_folder_of(slide)


def _subfolder(file: Path, root: Path) -> str:
    return "/".join(file.relative_to(root).parent.parts)


def _arrays_of(request: Request) -> list[Request]:
    """Return a request for each array of an .npz, and any other request as it is."""
    path = Path(request.path)
    if path.suffix.lower() != ARCHIVE or is_url(request.path):
        return [request]
    try:
        return [replace(request, key=key) for key in keys_in(path)]
    except Rejected:  # its result will say why
        return [request]


def _require_own_regions(roi: Path, requests: list[Request]) -> None:
    if roi.is_file() and len(requests) > 1:
        raise UsageError(
            "One region file belongs to one slide. For several slides, give a folder of <slide>.geojson files "
            "(roi, or --roi)."
        )
    regions = {request.path: roi_file(request) for request in requests}
    for region, count in Counter(regions.values()).items():
        if region and count > 1:
            raise UsageError(f"Several slides are named {region.stem}, so it is unclear which has that region.")
