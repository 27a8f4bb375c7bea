"""Finding and reading feature files, whoever wrote them: CLAM, TRIDENT, STAMP, DSMIL, NumPy or cattctl itself."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Floats
from cattctl.engine.bundle.manifest import Claim
from cattctl.engine.features.bag import Bag, checked_features, reporting_damage, unbatched_shape
from cattctl.engine.features.hdf5 import is_own, open_hdf5, read_own
from cattctl.engine.slides import clam_files, file_version, require_file
from cattctl.engine.tiling.grid import MICRONS_AT_1X
from cattctl.engine.tiling.positions import TilePositions
from cattctl.errors import Rejected
from cattctl.files import NPY_LOCK
from cattctl.limits import require_bag_fits
from cattctl.tree import files_in

SUFFIXES = frozenset({".h5", ".npy", ".pt", ".csv"})
# STAMP's older files state no unit. Their tiles are 256 microns wide, and lie 224 units apart.
STAMP_OLD_MICRONS = 256
STAMP_OLD_STRIDE = 224
LONGEST_HEADER = 1 << 20  # bytes in the first line of a CSV file


def bags_in(folder: Path, recursive: bool = False) -> list[Path]:
    """Return the feature files in a folder. See `bags_among`."""
    return bags_among(files_in(folder, SUFFIXES, recursive))


def bags_among(files: Iterable[Path]) -> list[Path]:
    """Return the files that hold a slide's features, and leave out the other files that the tools write.

    Of a slide's .h5 and .pt, only the .h5 is returned, since it has the coordinates.
    """
    bags = [path for path in files if path.suffix.lower() in SUFFIXES and _holds_a_bag(path)]
    with_coordinates = {path.stem for path in bags if path.suffix.lower() == ".h5"}
    return [path for path in bags if path.suffix.lower() != ".pt" or path.stem not in with_coordinates]


def read_bag(path: Path, key: str | None = None, slide_mpp: float | None = None) -> Bag:
    """Read a feature file, with its rows in the order in which they are stored.

    Args:
        path: An .h5, .npy, .pt or .csv file, or with `key`, an .npz.
        key: Which array of the .npz to read.
        slide_mpp: The slide's resolution, which turns STAMP's coordinates from microns into pixels.

    Raises:
        Rejected: The file is damaged, or does not hold one slide's features.
    """
    require_file(path)
    with reporting_damage():
        if key is not None:
            return Bag(checked_features(_read_npz(path, key)))
        match path.suffix.lower():
            case ".npy":
                return Bag(checked_features(_map_npy(path)))
            case ".csv":
                return Bag(checked_features(_read_dsmil(path)))
            case ".pt":
                return _bag_at(checked_features(_read_tensor(path)), _read_clam_positions(path))
        return _read_h5(path, slide_mpp)


def is_patch_file(path: Path) -> bool:
    """Tell whether this is a file in which CLAM or TRIDENT keeps only the positions of a slide's tiles."""
    return path.suffix == ".h5" and (path.parent.name == "patches" or path.stem.endswith("_patches"))


def read_patches(path: Path) -> TilePositions:
    """Return the tile positions in a CLAM or TRIDENT file, which need hold no features."""
    with reporting_damage(), open_hdf5(path) as file:
        return _read_positions(file, path)


def _holds_a_bag(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            header = file.readline(LONGEST_HEADER).decode("utf-8-sig", "replace")
        return _dsmil_separator(header) is not None
    has_one_vector_for_the_slide = path.parent.name.startswith("slide_features_")  # TRIDENT's
    return not is_patch_file(path) and not has_one_vector_for_the_slide


def _map_npy(path: Path) -> NDArray[Any]:
    with NPY_LOCK:
        return np.lib.format.open_memmap(path, "r")


def _read_npz(path: Path, key: str) -> NDArray[Any]:
    archive = _open_archive(path.resolve(), *file_version(path))
    # The member's size is checked before it is unpacked. No number in a bag takes more than 8 bytes.
    require_bag_fits(tiles=0, numbers=archive.getinfo(f"{key}.npy").file_size // 8)
    with NPY_LOCK, archive.open(f"{key}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


@lru_cache(maxsize=1)
def _open_archive(path: Path, *_version: int) -> zipfile.ZipFile:
    """Open an .npz, and keep it open. Reading its index for each bag would take the square of the cohort's size."""
    return zipfile.ZipFile(path)


def _read_h5(path: Path, slide_mpp: float | None) -> Bag:
    with open_hdf5(path) as file:
        if is_own(file):
            return read_own(file)
        if "feats" in file:
            return _read_stamp(file, slide_mpp)
        if "features" not in file:
            raise Rejected("wrong_input", "The file holds no features. Give those that were extracted from it.")
        features = checked_features(file["features"])
        positions = None if file.get("coords") is None else _read_positions(file, path)
        return _bag_at(features, positions, _read_trident_claim(file))


def _read_trident_claim(file: Any) -> Claim | None:
    encoder = _attribute(file["features"], "encoder")
    if not encoder:
        return None
    size = _attribute(file.get("coords"), "patch_size")
    magnification = _attribute(file.get("coords"), "target_magnification")
    microns = float(size) * MICRONS_AT_1X / float(magnification) if size and magnification else None
    return Claim("TRIDENT", str(encoder), microns)


def _read_positions(file: Any, path: Path) -> TilePositions:
    """Return the tile positions in an open CLAM or TRIDENT file, in level-0 pixels."""
    coords = file["coords"]
    corners = _read_corners(coords)
    span = _attribute(coords, "patch_size_level0")
    downsample = _attribute(coords, "downsample")
    if downsample is not None:  # It is CLAM's patch file.
        span = float(_attribute(coords, "patch_size")) * downsample[0]
    elif _attribute(file.get("imgs"), "downsample") is not None:
        corners, span = _from_old_clam(corners, file["imgs"])
    elif span is None:
        beside = _read_clam_positions(path)
        if beside and len(beside.coords) == len(corners):
            return beside
    span = span or _commonest_step(corners)
    return TilePositions(np.rint(corners).astype(np.int64), round(float(span)))


def _from_old_clam(corners: Floats, pictures: Any) -> tuple[Floats, float]:
    """Return the corners and the span in level-0 pixels, for a patch file that holds the tiles' own pixels.

    CLAM divided the corners by the whole part of the level's downsample, and again if it shrank the tiles itself.
    """
    downsample = np.asarray(_attribute(pictures, "downsample"), float)
    shrunk_level = _attribute(pictures, "downsampled_level_dim")
    shrinking = 1
    if shrunk_level is not None:
        shrinking = round(_attribute(pictures, "level_dim")[0] / max(1, shrunk_level[0]))
    return corners * np.floor(downsample) * shrinking, pictures.shape[1] * downsample[0] * shrinking


def _read_clam_positions(features: Path) -> TilePositions | None:
    """Return the positions in the patch file beside CLAM's features, which lack the tile size, or a .pt all of it."""
    for file in clam_files(features):
        if file.is_file():
            return read_patches(file)
    return None


def _read_stamp(file: Any, slide_mpp: float | None) -> Bag:
    """Return the bag in an open file of STAMP's, whose coordinates are in microns."""
    kind = _attribute(file, "feat_type") or "tile"
    if kind != "tile":
        raise Rejected("wrong_input", f"The file holds {kind} features. Give features with a row for each tile.")
    features = checked_features(file["feats"])
    corners = _read_corners(file["coords"])

    size = _attribute(file, "tile_size_um")
    if not size and _attribute(file, "unit") == "um":
        size = _attribute(file, "tile_size")
    has_known_axes = True
    if not size:
        if _commonest_step(corners) not in (0, STAMP_OLD_STRIDE):
            raise ValueError("its coords state no unit")
        corners, has_known_axes = _with_x_first(corners * STAMP_OLD_MICRONS / STAMP_OLD_STRIDE)
        size = STAMP_OLD_MICRONS
    if len(corners) != len(features):
        raise ValueError("its coords do not match its features")

    claim = Claim("STAMP", str(_attribute(file, "extractor") or ""), float(size))
    if not has_known_axes:
        return Bag(features, claim=claim)
    if not slide_mpp:
        return Bag(features, claim=claim, microns=corners)
    coords = np.rint(corners / slide_mpp).astype(np.int64)
    return Bag(features, TilePositions(coords, round(float(size) / slide_mpp), slide_mpp), claim=claim)


def _with_x_first(corners: Floats) -> tuple[Floats, bool]:
    """Return STAMP 1's corners as x and y, and whether their order shows which is which.

    It wrote y first if it had the slide's picture in its cache, and did not note that. Either way it went row by row,
    so y never falls. If x never falls either, as in a single row, they cannot be told apart.
    """
    first_never_falls, second_never_falls = ((np.diff(column) >= 0).all() for column in corners.T)
    if first_never_falls == second_never_falls:
        return corners, False
    return (corners[:, ::-1] if first_never_falls else corners), True


def _read_dsmil(path: Path) -> NDArray[np.float32]:
    """Return the rows of DSMIL's CSV file, even after a spreadsheet has saved it with decimal commas."""
    # NumPy warns of a file with no rows, which the caller rejects.
    with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings(action="ignore"):
        header = file.readline()
        separator = _dsmil_separator(header)
        if separator is None:
            raise ValueError("its header is not 0,1,2 and so on")
        lines = (line for line in file if re.search(r"\w", line))
        if separator != ",":
            lines = (line.replace(",", ".") for line in lines)
        rows = np.loadtxt(lines, np.float32, delimiter=separator, ndmin=2, quotechar='"')
    if rows.size and rows.shape[1] != header.count(separator) + 1:
        raise ValueError("its rows do not match its header")
    return rows


def _dsmil_separator(header: str) -> str | None:
    """Return the separator of a header that numbers its columns from 0, or None for any other header."""
    header = re.sub(r'[" \r\n]', "", header)
    for separator in ",;\t":
        names = header.split(separator)
        if len(names) > 1 and names == [str(number) for number in range(len(names))]:
            return separator
    return None


def _read_tensor(path: Path) -> NDArray[Any]:
    try:
        import torch
    except ImportError as error:
        raise Rejected("unreadable", "A .pt file needs PyTorch. Give the slide's .h5 file in its place.") from error
    try:
        return np.asarray(torch.load(path, "cpu", weights_only=True).detach().float().numpy())
    except (pickle.UnpicklingError, RuntimeError, AttributeError, IndexError) as error:
        message = "The file is not one plain tensor, and other pickles are not safe to open. Give the slide's .h5 file."
        raise Rejected("unreadable", message) from error


def _bag_at(features: NDArray[np.float32], positions: TilePositions | None, claim: Claim | None = None) -> Bag:
    if positions and len(positions.coords) != len(features):
        raise ValueError("its coords do not match its features")
    return Bag(features, positions, claim=claim)


def _read_corners(dataset: Any) -> Floats:
    shape = unbatched_shape(dataset)
    require_bag_fits(shape[0], dataset.size)
    corners = np.asarray(dataset[()], float).reshape(shape)
    if shape[1:] != (2,) or not np.isfinite(corners).all():
        raise ValueError("its coords are not an x and a y for each tile")
    return corners


def _commonest_step(corners: Floats) -> float:
    """Return the commonest step between neighbours in a row or a column, or 0 if no tile has a neighbour."""
    steps = []
    for points in (corners, corners[:, ::-1]):  # The rows, and then the columns.
        in_order = points[np.lexsort(points.T)]
        along, across = np.diff(in_order, axis=0).T
        steps.append(along[(across == 0) & (along > 0)])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else 0.0


def _attribute(item: Any, name: str) -> Any:
    """Return an attribute of an HDF5 item, or None if either is missing."""
    if item is None:
        return None
    value = item.attrs.get(name)
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str) and value == "None":  # TRIDENT writes a missing value so.
        return None
    return value
