"""Which of a file's images are the levels of its scan, and at what scales.

Beside them there may be a label, other focal planes, or a second scan. A header only proposes an image's scale:
the image becomes a level if its pixels agree with those of the level above.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from cattctl.engine.slides.base import Level
from cattctl.engine.slides.likeness import likeness, sharpest, shows_stain
from cattctl.engine.slides.mosaic import Size
from cattctl.engine.slides.samples import bits_in_use
from cattctl.engine.slides.stored import StoredLevel, decodable, evenly
from cattctl.errors import Rejected

ALIKE = 0.6  # correlation. Levels of one scan give over 0.9, and unrelated tissue about 0
TIE = 0.02  # of correlation. Near the origin all scales fit alike, and the likeliest is kept
ROUNDING = 2  # pixels by which a level's size may be off without being padded
LEAST_DOWNSAMPLE = 1.1  # a smaller image that states finer pixels than this has the scan's own spacing
BEYOND_FOCUS = 16  # the downsample from which focal planes look the same
FULLEST = 0.9  # a focal plane is passed over if it has fewer tiles than this share of another's
DEPTH_SAMPLE = 4 << 20  # pixels that show how many bits are in use


@dataclass(frozen=True)
class Candidate:
    """An image that may be a level, with what its header says of it."""

    image: StoredLevel
    downsample: float | None = None  # by its own pixel spacing
    depth: float | None = None  # of its focal plane, if it is said to be one
    may_be_scan: bool = False  # it would be a scan of its own, if it proved to be no level


@dataclass(frozen=True)
class Pyramid:
    images: list[StoredLevel]  # finest first
    levels: list[Level]
    plane: int  # which of the largest candidates is read
    as_stated: bool  # a reader that believed every header would give the same pixels


def several_scans() -> Rejected:
    return Rejected(
        "wrong_input", "It holds several scans or regions. Save each as a slide of its own, so that none is missed."
    )


def stated_downsample(own: tuple[float, float] | None, base: tuple[float, float] | None, width: int) -> float | None:
    """Return an image's downsample by its own mpp and that of the scan, which is `width` pixels wide.

    Many writers give every image the scan's spacing, which then says nothing.
    """
    ratio = own[0] / base[0] if own and base and base[0] > 0 else 0
    return ratio if LEAST_DOWNSAMPLE < ratio < width else None


def build_pyramid(candidates: list[Candidate], stated_bits: int | None = None) -> Pyramid:
    """Take the largest image for the scan, in its sharpest focal plane, and find that plane's levels."""
    by_size = defaultdict[Size, list[Candidate]](list)
    for candidate in _with_bit_depth(candidates, stated_bits):
        by_size[candidate.image.size].append(candidate)
    planes, *smaller = (by_size[size] for size in sorted(by_size, key=math.prod, reverse=True))
    plane = _sharpest_plane(planes)
    base = planes[plane].image
    images, levels = [base], [Level(*base.size, 1.0)]
    for group in smaller:
        candidate, is_same_plane = _in_plane(group, planes, plane)
        level = _as_level(candidate, base, images[-1], levels[-1].downsample)
        if level is None:
            if candidate.may_be_scan and shows_stain(candidate.image):
                raise several_scans()
        elif is_same_plane or level.downsample >= BEYOND_FOCUS:
            images.append(candidate.image)
            levels.append(level)
    is_plain = len(images) == len(candidates) and levels == [_by_size(image, base) for image in images]
    return Pyramid(images, levels, plane, is_plain and not any(image.recoloured for image in images))


def _with_bit_depth(candidates: list[Candidate], stated_bits: int | None) -> list[Candidate]:
    if stated_bits == 8:
        return candidates
    base = max((candidate.image for candidate in candidates), key=lambda image: math.prod(image.size))
    spread = evenly(np.flatnonzero(base.lengths), max(2, DEPTH_SAMPLE // math.prod(base.tile)))
    tiles = decodable(base.decode, spread + base.detailed_tiles[:2])
    bits = bits_in_use([samples[::2, ::2, :3] for _, samples in tiles], stated_bits)
    return [replace(candidate, image=replace(candidate.image, bits=bits)) for candidate in candidates]


def _sharpest_plane(planes: list[Candidate]) -> int:
    first = planes[0]
    for other in planes[1:]:
        is_stated_plane = other.depth is not None and other.depth != first.depth
        if not is_stated_plane and (likeness(first.image, other.image, 1, places=5) or 0) < ALIKE:
            raise several_scans()
    counts = [np.count_nonzero(plane.image.lengths) for plane in planes]
    full = [index for index, count in enumerate(counts) if count >= FULLEST * max(counts)]
    return full[sharpest([planes[index].image for index in full])]


def _in_plane(group: list[Candidate], planes: list[Candidate], plane: int) -> tuple[Candidate, bool]:
    """Pick, from images of one size, that of the chosen plane. Say too whether there was one."""
    depth = planes[plane].depth
    at_depth = [candidate for candidate in group if depth is not None and candidate.depth == depth]
    if len(at_depth) == 1:
        return at_depth[0], True
    if len(group) == len(planes):
        return group[plane], True
    return group[0], len(planes) == 1


def _as_level(candidate: Candidate, base: StoredLevel, finer: StoredLevel, finer_downsample: float) -> Level | None:
    """Return the level that an image is, or None if it is no smaller copy of `finer`."""
    options = [x for x in _possible_levels(candidate, base) if x.downsample > finer_downsample]
    scores: dict[Level, float] = {}
    for places in (1, 5) if len(options) == 1 else (5,):  # one place is enough to confirm the only option
        found = {x: likeness(finer, candidate.image, x.downsample / finer_downsample, places) for x in options}
        scores = {option: score for option, score in found.items() if score is not None}
        best = max(scores.values(), default=0)
        if best >= ALIKE:
            return next(option for option, score in scores.items() if score >= best - TIE)
    if options and not scores and not candidate.may_be_scan:
        return options[0]  # nothing speaks against the header
    return None


def _possible_levels(candidate: Candidate, base: StoredLevel) -> list[Level]:
    """List what the image's size allows, the likeliest first."""
    image, stated = candidate.image, candidate.downsample
    by_size = _by_size(image, base)
    ratios = [whole / part for whole, part in zip(base.size, image.size, strict=True)]
    factor = round(by_size.downsample)
    is_exact = all(abs(whole / factor - part) <= ROUNDING for whole, part in zip(base.size, image.size, strict=True))
    if is_exact and (stated is None or math.isclose(stated, factor, rel_tol=0.02)):
        return [by_size]
    downsamples = []
    if stated:
        downsamples.append(round(stated) if math.isclose(stated, round(stated), rel_tol=0.03) else stated)
    power_of_two = 2 ** round(math.log2(by_size.downsample))
    downsamples += [power_of_two, 2 * power_of_two, 4 * power_of_two, factor, factor + 1]
    padded = [_unpadded(image, base, downsample) for downsample in dict.fromkeys(downsamples)]
    has_same_shape = math.isclose(*ratios, rel_tol=0.02 + ROUNDING / min(image.size))
    options = [level for level in padded if level]
    if has_same_shape:
        options.insert(len(options) if stated else 0, by_size)
    return options


def _by_size(image: StoredLevel, base: StoredLevel) -> Level:
    """Use OpenSlide's definition of the downsample, so that all readers lay the same grid."""
    return Level(*image.size, (base.size[0] / image.size[0] + base.size[1] / image.size[1]) / 2)


def _unpadded(image: StoredLevel, base: StoredLevel, downsample: float) -> Level | None:
    """Return the level that the image would be at this downsample, if padding to whole tiles explains its size."""
    sides = []
    for whole, part, base_tile, tile in zip(base.size, image.size, base.tile, image.tile, strict=True):
        needed = whole / downsample
        if not needed - base_tile / downsample - ROUNDING <= part <= needed + 2 * max(tile, base_tile):
            return None
        sides.append(max(1, min(part, int(needed))))
    return Level(sides[0], sides[1], float(downsample))
