"""The `.catt` file: a zip of a manifest, graphs and their test arrays. It is read as if anyone could have made it."""

import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import Buffer
from cattctl.engine.bundle.manifest import FORMAT, Graph, Manifest
from cattctl.engine.bundle.onnx_guard import require_self_contained
from cattctl.engine.bundle.upgrade import upgraded_import, upgraded_manifest
from cattctl.errors import CattctlError
from cattctl.files import NPY_LOCK, whole_file
from cattctl.records import parse_record

MANIFEST = "manifest.json"
OLDEST_FORMAT = 4  # the first that was released
FIRST_NAME_OFFSET = 30  # where a zip has the name of its first member
MEMBER_NAME = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*")

HASHED_AT_ONCE = 1 << 20  # bytes
MAX_MEMBERS = 256
MAX_INDEX_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 32 << 30  # The largest encoder in use has 4.3 GiB.

# What reading a damaged bundle raises.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    MemoryError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


def graph_member(graph: Graph) -> str:
    """Return the name of the member that holds an ONNX graph, or the settings of a PyTorch model."""
    suffix = "json" if graph.target == "torch" else "onnx"
    return f"graphs/{_stored_name(graph)}.{suffix}"


def weights_member(graph: Graph) -> str:
    """Return the name of the member that holds a graph's weights.

    PyTorch's precisions share one. An ONNX graph has one if it is too large for a single file, or if it is
    an image model's in fp32.
    """
    if graph.target == "torch":
        return f"graphs/{graph.role}.safetensors"
    return f"graphs/{_stored_name(graph)}.weights"


def _stored_name(graph: Graph) -> str:
    return replace(graph, precision="fp32").name if graph.shares_fp32 else graph.name


def input_member(graph: Graph) -> str:
    """Return the name of the member that holds a graph's test input."""
    return f"tests/{graph.role}.input.npy"


def expected_member(graph: Graph) -> str:
    """Return the name of the member that holds what a graph gave for its test input at export."""
    return f"tests/{graph.name}.expected.npy"


def alternative_member(graph: Graph, backend: str) -> str:
    """Return the name of the member that holds what it gave on a further backend, if export measured it on that."""
    return f"tests/{graph.name}.{backend}.expected.npy"


class _LimitedFile(io.BufferedReader):
    """A file that refuses large reads until its index has been read.

    zipfile reads an index whole, and makes an object of each entry, before anything can count them.
    """

    is_indexed = False

    def read(self, size: int | None = -1) -> bytes:
        if not self.is_indexed and (size or 0) > MAX_INDEX_BYTES:
            raise ValueError(f"it has over {MAX_MEMBERS} members")
        return super().read(size)


class Bundle:
    """An open bundle whose members all match their hashes. It stays valid if the file is replaced.

    Opening one that is missing, damaged or of a format that this release does not read raises `CattctlError`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as cleanup:
            try:
                file = cleanup.enter_context(_LimitedFile(io.FileIO(path)))
            except OSError as error:
                raise CattctlError(f"Cannot open the bundle {path}: {error.strerror}.") from error
            with self._reporting_damage():
                self._zip = cleanup.enter_context(zipfile.ZipFile(file))
                file.is_indexed = True
                self._require_within_limits(file_size=file.seek(0, io.SEEK_END))
                self.manifest = self._read_manifest()
                with ThreadPoolExecutor(1, "cattctl-hash") as beside:  # The two hashings are most of a start's time.
                    hashing = beside.submit(_sha256_of_open, file.fileno())
                    self._verify_members()
                    self.sha256 = hashing.result()
                if self.manifest.imported and self.manifest.format < FORMAT:
                    self.manifest = upgraded_import(self.manifest, self._try_head)
            self._cleanup = cleanup.pop_all()

    def read(self, member: str) -> bytes:
        """Return a member's content. No more is read than its stated size, whatever it unpacks to."""
        with self._reporting_damage(), self._zip.open(member) as file:
            return file.read(self._zip.getinfo(member).file_size)

    def graph_and_weights(self, graph: Graph) -> tuple[bytes, bytes | None]:
        """Return a graph that is safe to load, and its weights if they are stored apart."""
        content = self.read(graph_member(graph))
        has_weights = weights_member(graph) in self.manifest.members
        if graph.target != "torch":
            with self._reporting_damage():
                require_self_contained(content, has_weights)
        weights = self.read(weights_member(graph)) if has_weights else None
        return content, weights

    def digest(self, graph: Graph) -> str:
        """Return what stands for the content of a graph and its weights, in whichever bundle they are."""
        members = self.manifest.members
        return members[graph_member(graph)] + members.get(weights_member(graph), "")

    def array(self, member: str) -> NDArray[Any]:
        """Return the array in an .npy member."""
        with self._reporting_damage():
            content = io.BytesIO(self.read(member))
            with NPY_LOCK:
                return np.lib.format.read_array(content, allow_pickle=False)

    def close(self) -> None:
        """Close the file. The manifest stays usable."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_within_limits(self, file_size: int) -> None:
        entries = self._zip.infolist()
        unpacked = sum(entry.file_size for entry in entries)
        if len(entries) > MAX_MEMBERS or unpacked > MAX_UNPACKED_BYTES:
            raise ValueError(f"it has over {MAX_MEMBERS} members, or over {MAX_UNPACKED_BYTES >> 30} GiB of them")
        if unpacked > 4 * file_size + (64 << 20):  # Weights hardly compress.
            raise ValueError("it unpacks to over four times its size")
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("a member is compressed with another method than deflate")

    def _read_manifest(self) -> Manifest:
        if self._zip.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError("its manifest is over 1 MiB")
        stored = json.loads(self.read(MANIFEST))
        version = stored.get("format") if isinstance(stored, dict) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError("its manifest states no format version")
        if version > FORMAT:
            raise CattctlError(
                f"{self.path} is a newer bundle (format {version}) than this release reads ({FORMAT}). Upgrade cattctl."
            )
        if version < OLDEST_FORMAT:
            raise CattctlError(
                f"{self.path} is a bundle of format {version}, which was never released. Export the model again."
            )
        if version < FORMAT:
            stored = upgraded_manifest(stored)
        return parse_record(Manifest, stored)

    def _verify_members(self) -> None:
        members = self.manifest.members
        needed = set()
        for graph in self.manifest.graphs:
            needed |= {graph_member(graph), input_member(graph), expected_member(graph)}
        if unlisted := needed - members.keys():
            raise ValueError(f"{min(unlisted)} is not in its manifest")
        for name, digest in members.items():
            if not MEMBER_NAME.fullmatch(name):
                raise ValueError(f"{name!r:.60} is not a plain path inside it")
            with self._zip.open(name) as member:
                if hashlib.file_digest(member, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
                    raise ValueError(f"{name} does not match its SHA-256")

    def _try_head(self) -> Mapping[str, Any]:
        """Return the head's outputs for its test input. No backend is chosen yet, so ONNX Runtime runs it directly."""
        import onnxruntime

        graph = self.manifest.graph("head", "fp32")
        if not graph or weights_member(graph) in self.manifest.members:
            raise ValueError("it has no head for the CPU in a single file")
        content, _ = self.graph_and_weights(graph)
        bag = self.array(input_member(graph))
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # The library prints nothing.
        try:
            session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
            names = [output.name for output in session.get_outputs()]
            values = session.run(names, {session.get_inputs()[0].name: bag})
        except Exception as error:  # Its errors share no base class.
            raise ValueError(f"ONNX Runtime cannot run its head ({error})") from error
        return dict(zip(names, values, strict=True))

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except DAMAGE as error:
            raise CattctlError(f"{self.path} is damaged or not a bundle: {error}. Copy or export it again.") from error


def _sha256_of_open(descriptor: int) -> str:
    """Return the SHA-256 of an open file, without moving its position."""
    digest = hashlib.sha256()
    offset = 0
    while block := os.pread(descriptor, HASHED_AT_ONCE, offset):
        digest.update(block)
        offset += len(block)
    return digest.hexdigest()


def require_bundle_or_nothing(path: Path) -> None:
    """Refuse to write a bundle over anything but a bundle or an empty file."""
    if path.exists() and not (path.is_file() and _is_empty_or_a_bundle(path)):
        raise CattctlError(f"{path} is not a bundle, and would be replaced. Give another name, or delete it.")


def _is_empty_or_a_bundle(file: Path) -> bool:
    """Tell by its first bytes. Even a damaged bundle starts with its manifest."""
    with file.open("rb") as opened:
        start = opened.read(FIRST_NAME_OFFSET + len(MANIFEST))
    if not start:
        return True
    return start.startswith(b"PK") and start[FIRST_NAME_OFFSET:] == MANIFEST.encode()


def write_bundle(path: Path, manifest: Manifest, members: Mapping[str, Buffer]) -> None:
    """Write a bundle in the present format, whole or not at all. The members' hashes are put in its manifest."""
    require_bundle_or_nothing(path)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    manifest = replace(manifest, members=digests, format=FORMAT)
    manifest_text = json.dumps(asdict(manifest), indent=1, allow_nan=False)
    with whole_file(path) as temporary, zipfile.ZipFile(temporary, "w") as bundle:
        for name, content in {MANIFEST: manifest_text.encode(), **members}.items():
            # A bare ZipInfo carries no clock time. It also stores the member uncompressed, which suits weights.
            bundle.writestr(zipfile.ZipInfo(name), memoryview(content))


def array_bytes(array: NDArray[Any]) -> bytes:
    """Return the array as the content of an .npy member."""
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()
