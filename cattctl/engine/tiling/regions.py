"""A region of interest, from the GeoJSON that QuPath exports."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from cattctl.engine.slides import Box
from cattctl.engine.tiling.morphology import Mask
from cattctl.engine.tiling.thumbnail import Thumbnail
from cattctl.errors import Rejected, UsageError

MAX_BYTES = 64 << 20
MAX_COORDINATE = 1e7
NOT_REGIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
BAD_FILE_ERRORS = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)

Ring = NDArray[np.float64]  # a row of x and y for each corner
Polygon = list[Ring]  # its outline, then its holes


@dataclass(frozen=True)
class Region:
    """The parts of a slide to score and to ignore, in level-0 pixels from its bounds' corner, as QuPath counts."""

    wanted: list[Polygon]
    ignored: list[Polygon]

    def mask(self, thumbnail: Thumbnail, bounds: Box) -> Mask:
        """Mark the thumbnail's pixels that are to be scored. With only parts to ignore, all the rest is wanted."""
        offset = np.array([bounds.x - thumbnail.x, bounds.y - thumbnail.y])
        mask = np.full((thumbnail.image.height, thumbnail.image.width), not self.wanted)
        for polygons, is_wanted in ((self.wanted, True), (self.ignored, False)):
            for polygon in polygons:
                _draw(mask, [(ring + offset) / thumbnail.scale for ring in polygon], is_wanted)
        return mask


def _draw(mask: Mask, polygon: Polygon, value: bool) -> None:
    """Set the mask within a polygon, which is given in the mask's pixels. Its holes are left as they are."""
    outline, *holes = polygon
    left, top = np.floor(outline.min(0)).clip(0).astype(int)
    right, bottom = np.ceil(outline.max(0)).clip(0).astype(int)
    window = mask[top:bottom, left:right]
    inside = Image.new("1", window.shape[::-1])
    draw = ImageDraw.Draw(inside)
    draw.polygon((outline - (left, top)).ravel().tolist(), fill=1)
    for hole in holes:
        draw.polygon((hole - (left, top)).ravel().tolist(), fill=0)
    window[np.asarray(inside)] = value


def region_file(roi: Path, slide: str) -> Path:
    """Return the file of a slide's region: `roi` itself, or the slide's own file if `roi` is a folder."""
    return roi / f"{slide}.geojson" if roi.is_dir() else roi


def read_region(path: Path) -> Region:
    """Read a GeoJSON file's annotations. Raise `Rejected` if it has none that can be used."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
        return _parse_region(json.loads(path.read_bytes()))
    except BAD_FILE_ERRORS as error:
        message = f"Cannot use the region {path}: {_cause_of(error)}. Export annotations as GeoJSON."
        raise Rejected("bad_roi", message) from error


def check_region(geojson: Any) -> None:
    """Raise `UsageError` unless GeoJSON, as `json.loads` gives it, could be a region of interest."""
    try:
        _parse_region(geojson)
    except BAD_FILE_ERRORS as error:
        raise UsageError(f"Cannot use the region: {_cause_of(error)}. Export annotations as GeoJSON.") from error


def _cause_of(error: Exception) -> str:
    """Say what is wrong with a region, in its terms and not in Python's."""
    if isinstance(error, OSError):
        return str(error.strerror)
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, TypeError | AttributeError):
        return "it is not a GeoJSON geometry or feature, or a list of them"
    return str(error)


def _parse_region(geojson: Any) -> Region:
    region = Region([], [])
    _gather(geojson, region)
    if not (region.wanted or region.ignored):
        raise ValueError("it has no annotation with an area")
    return region


def _gather(item: Any, region: Region) -> None:
    """Add the polygons of a list, a collection, a feature or a bare geometry to the region."""
    if isinstance(item, list):
        for feature in item:
            _gather(feature, region)
    elif item["type"] == "FeatureCollection":
        for feature in item["features"]:
            _gather(feature, region)
    else:
        properties = item.get("properties") or {}
        if _is_annotation(item, properties):
            polygons = region.ignored if _is_ignored(properties) else region.wanted
            geometry = item.get("geometry", item) or {}
            polygons.extend(_polygons(geometry))
        _gather(properties.get("childObjects") or [], region)


def _is_annotation(item: Any, properties: Any) -> bool:
    """Tell an annotation from a detection. QuPath has kept an object's type in three places over the years."""
    kind = properties.get("objectType") or properties.get("object_type") or item.get("id")
    return kind not in NOT_REGIONS


def _is_ignored(properties: Any) -> bool:
    """Tell whether the class is `Ignore*`, or is derived from it as `Ignore*: Fold` is."""
    classification = properties.get("classification") or ""
    if isinstance(classification, str):
        name = classification
    else:
        name = classification.get("name") or ":".join(classification.get("names", ()))
    return any(part.strip().casefold() in ("ignore", "ignore*") for part in name.split(":"))


def _polygons(geometry: Any) -> Iterator[Polygon]:
    """Yield a geometry's polygons. Points and lines have no area, and are passed over."""
    for part in geometry.get("geometries", ()):
        yield from _polygons(part)
    if geometry.get("type") == "Polygon":
        yield _parse_polygon(geometry.get("coordinates"))
    elif geometry.get("type") == "MultiPolygon":
        yield from map(_parse_polygon, geometry.get("coordinates"))


def _parse_polygon(coordinates: Any) -> Polygon:
    try:
        rings = [np.array(ring, float)[:, :2] for ring in coordinates]
    except (ValueError, TypeError, IndexError):
        raise ValueError("a polygon's coordinates must be a list of rings, as in [[[0, 0], [9, 0], [9, 9]]]") from None
    if not rings or not all(map(_is_ring, rings)):
        raise ValueError("a polygon has under three corners, or one that is no place on a slide")
    return rings


def _is_ring(corners: Ring) -> bool:
    return len(corners) >= 3 and corners.shape[1] == 2 and bool(np.abs(corners).max() < MAX_COORDINATE)
