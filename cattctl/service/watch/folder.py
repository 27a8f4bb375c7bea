"""The slides in a folder. It is polled, since a network share sends no events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cattctl import accession_of, files_of, slides_in
from cattctl.service.slides import digest_of, name_of, stamp_of, version_of
from cattctl.service.watch.place import Notify, Sighting


@dataclass(frozen=True)
class Folder:
    """The `Place` of the slides under `root`, except those in the folder `ignored`."""

    root: Path
    ignored: Path

    def sightings(self, notify: Notify) -> Iterator[Sighting]:
        """Yield each slide as its files are now."""
        self.root.stat()  # or a folder that has gone would pass for an empty one
        for slide in slides_in(self.root, recursive=True, notify=notify, one_by_one=True, skip=[self.ignored]):
            try:
                yield self._sight(slide)
            except FileNotFoundError:  # it is being moved, or is a dead link, which the search has named
                continue
            except OSError as error:
                notify(f"Passing over {slide}, which cannot be read: {error.strerror}.")

    def accession(self, slide: Sighting) -> str | None:
        """Return the accession number in a DICOM slide's headers."""
        return accession_of(self.root / slide.path)

    def version(self, slide: Sighting) -> str | None:
        """Return the version that the look found."""
        return slide.version

    def earlier_paths(self, slide: Sighting, has_job: Callable[[Path], bool]) -> set[Path]:
        """Return a series' earlier paths. It stands as its folder or its first file, which change as files arrive."""
        files = files_of(self.root / slide.path)
        paths = {file.relative_to(self.root) for file in files if file.is_relative_to(self.root)}
        folder = slide.path.parent
        if has_job(folder) and set(files) <= set(files_of(self.root / folder)):
            paths.add(folder)
        return set(filter(has_job, paths - {slide.path}))

    def _sight(self, slide: Path) -> Sighting:
        files = files_of(slide)  # none for a folder in a format that we cannot read
        first = files[0] if files else slide
        path = first if slide == self.root else slide  # the watched folder itself may hold a DICOM series
        below = path.relative_to(self.root)
        # Two links to one file have the same stamp, and are still two slides.
        place = first if first.is_symlink() or not files else first.parent
        stamp = stamp_of(files)
        stats = [file.stat() for file in files or [slide]]
        return Sighting(
            path=below,
            name=name_of(below, path.is_dir()),
            label=below.as_posix(),
            stamp=stamp,
            digest=digest_of(place.relative_to(self.root), stamp),
            day=datetime.fromtimestamp(max(stat.st_mtime for stat in stats)).date(),
            touched=max(stat.st_ctime_ns for stat in stats),
            version=version_of(files),
        )
