"""How cattctl made a slide's features, which says whether stored ones are still current."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from cattctl.engine.bundle.manifest import Fingerprint, TissueRule
from cattctl.engine.slides import content_id, files_of, require_file, source_id, whole_digest

FORMAT = 3  # of cattctl's feature files


@dataclass(frozen=True)
class Origin:
    """How cattctl made the features, and of which slide. They are made again when a compared field changes."""

    fingerprint: Fingerprint
    tissue: TissueRule
    precision: str
    stamp: str  # See `slide_stamp`.
    # The tiles of format 2 were chosen and read by other rules, and it has none of the fields below this one.
    format: int = FORMAT
    content_id: str = ""
    whole_digest: str = ""
    runtime: str = ""  # In fewer bits than fp32's, each runtime gives features of its own.
    source: str = field(default="", compare=False)  # the slide's `source_id`
    # The sum of its files' ctimes, which no copy can set. For a slide in a store, a digest of its version there.
    touched: int = field(default=0, compare=False)

    @property
    def slide_mpp(self) -> float | None:
        """The resolution that the caller gave in place of the file's own, from the stamp."""
        words = self.stamp.split()
        if len(words) < 3 or not words[2][0].isdigit():
            return None
        return float(words[2])

    @property
    def hashes(self) -> str:
        """The hashes of the graph and of the region, run together, from the stamp."""
        return "".join(self.stamp.split()[3:])


def slide_stamp(path: Path, slide_mpp: float | None, hashes: str = "") -> str:
    """Return the slide's size, its modification time, `slide_mpp` and `hashes`, parted by spaces.

    `hashes` is the graph's hash unless it is fp32, followed by the region's hash if there is one.
    """
    if not path.is_dir():
        require_file(path)
    stats = [file.stat() for file in files_of(path)]
    size = sum(stat.st_size for stat in stats)
    time = sum(stat.st_mtime_ns for stat in stats)
    return with_settings(f"{size} {time}", slide_mpp, hashes)


def with_settings(stamp: str, slide_mpp: float | None, hashes: str) -> str:
    """Return the stamp of the same slide, with these settings."""
    size, time, *_ = stamp.split()
    mpp = float(slide_mpp) if slide_mpp else slide_mpp
    return f"{size} {time} {mpp} {hashes}".strip()


def identified(origin: Origin, slide: Path, earlier: Origin | None = None) -> Origin:
    """Return the origin with the slide's source and digests.

    The whole slide is read, unless `earlier`, the origin of its stored features, shows that it has not been touched.
    """
    touched = sum(file.stat().st_ctime_ns for file in files_of(slide))
    origin = replace(origin, content_id=content_id(slide), source=source_id(slide), touched=touched)
    if earlier and _is_same_file(earlier, origin):
        return replace(origin, whole_digest=earlier.whole_digest)
    return replace(origin, whole_digest=whole_digest(slide))


def _is_same_file(one: Origin, other: Origin) -> bool:
    return one.source == other.source and one.touched == other.touched and one.content_id == other.content_id
