"""How long each runtime takes over a tile on this machine's CPU. Each is timed once, and remembered in the cache."""

import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from cattctl.aliases import PRECISIONS_BY_EXACTNESS, Precision
from cattctl.engine.backends.devices import cpu_identity
from cattctl.engine.backends.graphs import Graphs
from cattctl.engine.bundle.archive import input_member
from cattctl.errors import CattctlError
from cattctl.files import cache_folder, write_text
from cattctl.records import parse_record

log = logging.getLogger(__name__)

SWITCH = "CATTCTL_TIMING"
LEAST_GAIN = 0.15  # the share of the time that must be saved, before a less exact precision is taken
NOISE = 0.03  # a backend that is no more than this much faster than an earlier one is not taken
ENOUGH_SECONDS = 0.5
FEWEST_BATCHES = 2
MOST_BATCHES = 20

# What could not be written to the cache, so that at least the engines of one process choose alike.
_unsaved: dict[Path, "Timing"] = {}


@dataclass(frozen=True)
class Timing:
    """The time that one graph took on one backend."""

    machine: str
    encoder: str  # its name, which is only for people
    encoder_digest: str  # that of its fp32 graph, which all its precisions have in common
    graph_digest: str
    backend: str
    version: str
    precision: Precision
    batch_size: int
    threads: int  # that share a batch
    seconds: float = 0.0  # for a tile

    @property
    def path(self) -> Path:
        """Return its file in the cache. Bundles with the same encoder share it, and so choose alike."""
        key = json.dumps(asdict(replace(self, encoder="", seconds=0.0)))
        return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def is_switched_on() -> bool:
    """Say whether `auto` goes by timings."""
    setting = os.environ.get(SWITCH) or "on"
    if setting not in ("on", "off"):
        raise CattctlError(f"{SWITCH} must be on or off, not {setting!r}.")
    return setting == "on"


def folder() -> Path:
    """Return the folder that holds the timings."""
    return cache_folder() / "timings"


def timing_of(graphs: Graphs, precision: Precision, threads: int) -> Timing:
    """Return the encoder's remembered timing, or else take it. Raises `CattctlError` if it fails its test here."""
    manifest = graphs.bundle.manifest
    wanted = Timing(
        machine=cpu_identity(),
        encoder=manifest.fingerprint.extractor if manifest.fingerprint else manifest.name,
        encoder_digest=graphs.bundle.digest(graphs.graph("encoder", "fp32")),
        graph_digest=graphs.bundle.digest(graphs.graph("encoder", precision)),
        backend=graphs.backend.name,
        version=graphs.backend.version,
        precision=precision,
        batch_size=graphs.batch_size,
        threads=threads,
    )
    if known := _read(wanted.path) or _unsaved.get(wanted.path):
        return known
    log.info("Timing the %s backend in %s, once for this machine.", wanted.backend, precision)
    timing = replace(wanted, seconds=measure(graphs, precision))
    # If another process has timed it meanwhile, both go by its figure.
    return _read(timing.path) or _remember(timing)


def measure(graphs: Graphs, precision: Precision) -> float:
    """Return the seconds that a tile takes. The encoder is loaded for this alone, and its test warms it up."""
    graph = graphs.graph("encoder", precision)
    encoder = graphs.load_tested(graph).runner
    tiles = graphs.bundle.array(input_member(graph))
    batch = tiles[np.arange(graphs.batch_size) % len(tiles)]
    durations: list[float] = []
    cpu_start = time.process_time()
    while len(durations) < FEWEST_BATCHES or (sum(durations) < ENOUGH_SECONDS and len(durations) < MOST_BATCHES):
        start = time.perf_counter()
        encoder(batch)
        durations.append(time.perf_counter() - start)
    cpu_time = (time.process_time() - cpu_start) / len(durations)
    # Other processes lengthen the one figure, and this process's other threads the other. A coarse clock can give 0.
    return min(*durations, cpu_time or math.inf) / len(batch)


def fastest(timings: Sequence[Timing]) -> Timing:
    """Return the one to use. Among equals, it is the most exact, and then the first."""
    best, *others = sorted(timings, key=lambda timing: PRECISIONS_BY_EXACTNESS.index(timing.precision))
    for timing in others:
        # A gain is measured against every more exact candidate, even one that was passed over.
        rank = PRECISIONS_BY_EXACTNESS.index(timing.precision)
        more_exact = [other for other in timings if PRECISIONS_BY_EXACTNESS.index(other.precision) < rank]
        is_worth_it = all(_gain(timing, other) >= LEAST_GAIN for other in more_exact)
        if is_worth_it and _gain(timing, best) > NOISE:
            best = timing
    return best


def with_close_calls(timings: Sequence[Timing], shares: Mapping[str, float]) -> list[Timing]:
    """Add to each timing the time to encode its close calls again. `shares` gives their share, by precision."""
    # Close calls run on a graph that was loaded to save memory, which is about as slow as the slowest runtime.
    in_fp32 = max((timing.seconds for timing in timings if timing.precision == "fp32"), default=0.0)
    return [replace(timing, seconds=timing.seconds + shares.get(timing.precision, 0) * in_fp32) for timing in timings]


def remembered() -> list[Timing]:
    """List the timings that were taken on this kind of machine."""
    timings = []
    with suppress(OSError):
        timings = [_read(path) for path in sorted(folder().glob("*.json"))]
    return [timing for timing in timings if timing and timing.machine == cpu_identity()]


def _gain(timing: Timing, other: Timing) -> float:
    return 1 - timing.seconds / other.seconds


def _read(path: Path) -> Timing | None:
    try:
        timing = parse_record(Timing, json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None
    return timing if timing.path == path and timing.seconds > 0 else None


def _remember(timing: Timing) -> Timing:
    try:
        write_text(timing.path, json.dumps(asdict(timing)))
    except OSError as error:
        if not _unsaved:
            log.warning(
                "The timings cannot be kept in %s (%s), so each start takes them again. "
                "Set CATTCTL_CACHE to a folder that can be written.",
                folder(),
                error.strerror,
            )
        _unsaved[timing.path] = timing
    return timing
