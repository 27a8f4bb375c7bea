"""The slides in an S3 bucket or a DICOMweb archive. A look lists them, and downloads none."""

from collections.abc import Callable
from pathlib import Path

from cattctl import StoredSlide, Stores
from cattctl.service.slides import digest_of, name_of
from cattctl.service.watch.place import Notify, Sighting


class Remote:
    """The `Place` of the slides below a URL."""

    def __init__(self, stores: Stores, url: str) -> None:
        self._stores = stores
        self._url = url
        self._listed: dict[Path, StoredSlide] = {}  # by the last look

    def sightings(self, notify: Notify) -> list[Sighting]:
        """Return each slide as the store lists it now, or raise `StoreError`."""
        self._listed = {_path_of(slide): slide for slide in self._stores.slides_in(self._url, notify=notify)}
        return [_sight(path, slide) for path, slide in self._listed.items()]

    def accession(self, slide: Sighting) -> str | None:
        """Return the accession number that the listing gave."""
        return self._listed[slide.path].accession

    def version(self, slide: Sighting) -> str:
        """Ask the store, since an archive's listing only counts a series' instances. Raises `StoreError`."""
        return self._stores.slide(self._listed[slide.path].url).version()

    def earlier_paths(self, slide: Sighting, has_job: Callable[[Path], bool]) -> set[Path]:
        """Return a series' earlier paths. In a bucket, as in a folder, it stands as its folder or its first file."""
        files = [Path(file) for file in self._listed[slide.path].series_files]
        paths = {*files, *(file.parent for file in files)}
        return {path for path in paths if path not in self._listed and has_job(path)}


def _path_of(slide: StoredSlide) -> Path:
    """Return the slide's path below the watched place. A series that lies in no subfolder stands as its first file."""
    if slide.series_files and "/" not in slide.series_files[0]:
        return Path(slide.series_files[0])
    return Path(slide.below)


def _sight(path: Path, slide: StoredSlide) -> Sighting:
    is_in_bucket = slide.url.startswith("s3:")
    is_folder = not is_in_bucket or (bool(slide.series_files) and path.as_posix() not in slide.series_files)
    return Sighting(
        path=path,
        url=slide.url,
        name=name_of(path, is_folder),
        # A UID tells a rule nothing.
        label=path.as_posix() if is_in_bucket else f"{slide.accession or ''}/{slide.description or ''}",
        stamp=slide.stamp,
        # An archive can correct an accession number and keep the series. Its result must then follow.
        digest=digest_of(path, slide.stamp, slide.accession),
        day=slide.date,
    )
