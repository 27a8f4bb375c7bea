"""Which objects of a bucket make up each slide. A prefix is read as a folder would be."""

import io
import posixpath
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cattctl.engine.slides import slide_suffixes
from cattctl.engine.slides.dicom.accession import agreed, stated_accession
from cattctl.engine.slides.dicom.series import SERIES_INSTANCE_UID, has_dicom_mark
from cattctl.engine.slides.indexes import HAMAMATSU_KEYS, LONGEST_INDEX, named_files
from cattctl.engine.stores.address import Address, is_plain_key
from cattctl.engine.stores.contents import Contents, StoredFile, StoredSlide, absent, stamp_of
from cattctl.engine.stores.s3_client import S3Client
from cattctl.errors import StoreError, listed
from cattctl.tree import MOST_NAMED, Notify

HEADER_SIZES = (1 << 15, 1 << 22)  # the bytes in which a DICOM file's series is looked for: at first, and at most
DEFLATED = b"1.2.840.10008.1.2.1.99"
# What commonly lies beside slides, or is a part of one.
NOT_DICOM = frozenset(
    {
        *(".csv", ".geojson", ".html", ".ini", ".json", ".log", ".md5", ".pdf", ".txt", ".xlsx", ".xml"),
        *(".dat", ".h5", ".hdf5", ".jpeg", ".jpg", ".ndpa", ".ngr", ".npy", ".npz", ".opt", ".png", ".pt", ".zip"),
    }
)
REMEMBERED = 1 << 18  # objects, so that a bucket which is listed again is not read again


class Header(NamedTuple):
    """What a listing needs from a DICOM object."""

    series: str
    accession: str = ""


class Buckets:
    """The buckets of the S3 store that the environment names."""

    def __init__(self) -> None:
        self._client = S3Client()
        self._header_of = lru_cache(REMEMBERED)(self._read_header)
        self._named_by = lru_cache(REMEMBERED)(self._read_index)

    def slides_in(self, place: Address, notify: Notify) -> list[StoredSlide]:
        bucket = place.host
        prefix = _prefix(place.key)
        by_folder = defaultdict[str, list[StoredFile]](list)
        for file in _usable(self._client.files_below(bucket, prefix, recursive=True), place, notify):
            by_folder[posixpath.dirname(file.key)].append(file)

        files_by_key = {}
        for folder, files in by_folder.items():
            if _holds_our_dicom(folder, by_folder):
                continue
            all_series = self._series_among(bucket, files)
            for series in all_series:
                has_folder_to_itself = len(all_series) == 1 and (len(series) > 1 or folder != place.key)
                files_by_key[_prefix(folder) if has_folder_to_itself else series[0].key] = series
            parts = {file for series in all_series for file in series}
            for file in files:
                if _suffix(file) in slide_suffixes() and file not in parts:
                    near = by_folder.get(_folder_of_companions(file) or "", [])
                    files_by_key[file.key] = [file, *self._companions(bucket, file, near)]
        return [self._describe(bucket, key, prefix, files) for key, files in sorted(files_by_key.items())]

    def contents_of(self, slide: Address) -> Contents:
        bucket = slide.host
        file = self._object_at(slide)
        if file is None or not file.size:  # some stores answer for a folder as for an empty object
            all_series = self._series_among(bucket, self._files_in(bucket, slide.key))
            if len(all_series) == 1:
                name = posixpath.basename(slide.key) or bucket
                return Contents(name, {f"{name}/{posixpath.basename(each.key)}": each for each in all_series[0]})
        if file is None:
            raise absent()
        folder = posixpath.dirname(file.key)
        files = [file]
        if self._header_of(bucket, file):
            all_series = self._series_among(bucket, self._files_in(bucket, folder))
            files = next((series for series in all_series if file.key in {each.key for each in series}), files)
        elif (near := _folder_of_companions(file)) is not None:
            files += self._companions(bucket, file, self._files_in(bucket, near))
        return Contents(slide.parts[-1], {each.key.removeprefix(_prefix(folder)): each for each in files})

    def read(self, slide: Address, file: StoredFile) -> Generator[bytes]:
        return self._client.read(slide.host, file)

    def _describe(self, bucket: str, key: str, prefix: str, files: list[StoredFile]) -> StoredSlide:
        slide = _as_slide(bucket, key, prefix, files)
        if self._header_of(bucket, files[0]) is None:
            return slide
        headers = [self._header_of(bucket, file) for file in files]
        accession = agreed(header.accession for header in headers if header)
        return replace(slide, accession=accession, series_files=tuple(file.key.removeprefix(prefix) for file in files))

    def _object_at(self, slide: Address) -> StoredFile | None:
        if slide.is_folder:
            return None
        try:
            return self._client.head(slide.host, slide.key)
        except StoreError as error:
            if error.code != "not_in_store":
                raise
        return None

    def _files_in(self, bucket: str, folder: str) -> list[StoredFile]:
        """Return the folder's own objects. Their keys become paths, so one that could climb out is left behind."""
        files = self._client.files_below(bucket, _prefix(folder), recursive=False)
        plain = [file for file in files if is_plain_key(file.key) and posixpath.dirname(file.key) == folder]
        return [file for file in plain if not posixpath.basename(file.key).startswith(".")]

    def _companions(self, bucket: str, file: StoredFile, near: list[StoredFile]) -> list[StoredFile]:
        """Return the rest of a MIRAX, VMS or VMU slide, from among the objects in `_folder_of_companions`."""
        if _folder_of_companions(file) is None:
            return []
        if _suffix(file) == ".mrxs":
            return near
        names = self._named_by(bucket, file)
        return [other for other in near if posixpath.basename(other.key) in names and other.key != file.key]

    def _series_among(self, bucket: str, files: Iterable[StoredFile]) -> list[list[StoredFile]]:
        series = defaultdict(list)
        for file in sorted(files):
            if header := self._header_of(bucket, file):
                series[header.series].append(file)
        return list(series.values())

    def _read_header(self, bucket: str, file: StoredFile) -> Header | None:
        """Return the object's header, or None if it is not DICOM. One that is damaged stands alone."""
        if not _may_be_dicom(file):
            return None
        for size in HEADER_SIZES:
            start = b"".join(self._client.read(bucket, file, size))
            if not has_dicom_mark(start):
                return None
            if header := _header_in(start):
                return header
        return Header(file.key)

    def _read_index(self, bucket: str, file: StoredFile) -> set[str]:
        text = b"".join(self._client.read(bucket, file, LONGEST_INDEX))
        return set(map(str, named_files(text, HAMAMATSU_KEYS, Path())))


def _usable(files: list[StoredFile], place: Address, notify: Notify) -> list[StoredFile]:
    """Return the objects that are neither odd nor hidden, and say which slides that leaves out."""
    prefix = _prefix(place.key)
    odd = {file for file in files if not is_plain_key(file.key)}
    hidden = {file for file in files if "/." in "/" + file.key.removeprefix(prefix)} - odd
    passed_over = {
        "keys with a part that is empty, . or .., or with a backslash or a control character": odd,
        "hidden objects, which are used only if you give their own addresses": hidden,
    }
    for what, left_out in passed_over.items():
        names = sorted(repr(file.key.removeprefix(prefix)) for file in left_out if _suffix(file) in slide_suffixes())
        if names:
            notify(f"In {place}, passing over {what}: {listed(names, most=MOST_NAMED)}.")
    return [file for file in files if file not in odd and file not in hidden]


def _holds_our_dicom(folder: str, by_folder: Mapping[str, list[StoredFile]]) -> bool:
    """Tell whether it is the `dicom` folder of a result that was copied to the bucket."""
    above, name = posixpath.split(folder)
    return name == "dicom" and any(posixpath.basename(file.key) == "result.json" for file in by_folder.get(above, []))


def _as_slide(bucket: str, key: str, prefix: str, files: list[StoredFile]) -> StoredSlide:
    is_folder = not key or key.endswith("/")
    address = Address("s3", bucket, PurePosixPath(key).parts, is_folder)
    below = key.removeprefix(prefix).removesuffix("/") or address.name
    stored = datetime.fromtimestamp(max(file.modified for file in files), UTC)
    return StoredSlide(str(address), address.name, below, stamp_of(files), stored.date())


def _header_in(start: bytes) -> Header | None:
    """Return the header, if the first bytes of a DICOM file reach past its series' UID."""
    from pydicom.filereader import read_partial

    if DEFLATED in start:  # pydicom would inflate it in memory, and this runs outside the isolated process
        return None
    stream = io.BytesIO(start)
    try:
        header = read_partial(stream, stop_when=lambda tag, *_: tag > SERIES_INSTANCE_UID)
        return Header(str(header.SeriesInstanceUID), stated_accession(header)) if stream.tell() < len(start) else None
    except Exception:  # a damaged header can make the parser raise anything
        return None


def _may_be_dicom(file: StoredFile) -> bool:
    """Tell from its name whether an object is worth a request, to see whether it is DICOM."""
    if _suffix(file) in (".dcm", ".dicom"):
        return True
    return _suffix(file) not in slide_suffixes() | NOT_DICOM and posixpath.basename(file.key) != "DICOMDIR"


def _folder_of_companions(file: StoredFile) -> str | None:
    """Return where the rest of a MIRAX, VMS or VMU slide lies, and None for any other file."""
    if _suffix(file) == ".mrxs":
        return posixpath.splitext(file.key)[0]
    return posixpath.dirname(file.key) if _suffix(file) in (".vms", ".vmu") else None


def _suffix(file: StoredFile) -> str:
    return posixpath.splitext(file.key)[1].lower()


def _prefix(folder: str) -> str:
    return f"{folder}/" if folder else ""
