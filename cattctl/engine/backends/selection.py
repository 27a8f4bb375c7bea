"""Where a bundle runs: the backend, devices and precision that were named, or that `auto` settles on."""

import logging
import re
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from cattctl.aliases import PRECISIONS_BY_EXACTNESS, Precision
from cattctl.engine.backends import timings, verdicts
from cattctl.engine.backends.base import Backend, Runner
from cattctl.engine.backends.devices import CPU, SPELLING, Device, Handles, any_gpus, chosen_gpus
from cattctl.engine.backends.graphs import PRECISIONS, Graphs
from cattctl.engine.backends.table import (
    BACKENDS,
    BackendEntry,
    backend_names,
    cpu_backends,
    find_backend,
    is_present,
    open_backend,
)
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Graph, Target
from cattctl.errors import CattctlError, UsageError, is_installed

log = logging.getLogger(__name__)

KERNEL_BACKEND = "torch"  # it runs the Triton kernels, also behind another backend's encoder
NO_GPU_BACKEND = "No GPU backend that can run this bundle is installed. See `cattctl doctor`."


@dataclass(frozen=True)
class Options:
    """What the caller asked for."""

    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    threads: int = 1
    handles: Handles | None = None
    lenders: tuple[Graphs, ...] = ()  # of the bundles that are loaded already, whose encoders this one may use
    counts_close_calls: bool = True  # whether `auto` allows for the time to encode them again

    def __post_init__(self) -> None:
        if self.backend not in backend_names():
            raise UsageError(f"The backend must be one of {', '.join(backend_names())}, not {self.backend!r}.")
        if self.precision not in PRECISIONS:
            raise UsageError(f"The precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}.")
        if not re.fullmatch(SPELLING, str(self.device)):
            raise UsageError(f"The device must be auto, cpu, cuda, cuda:N, cuda:N,M or cuda:all, not {self.device!r}.")
        if self.threads < 1 or (self.batch_size is not None and self.batch_size < 1):
            raise UsageError("batch_size and threads must be at least 1.")
        if self.handles:
            is_one_gpu = not re.search("cpu|,|all", self.device)
            takes_handles = self.backend == "auto" or find_backend(self.backend).takes_handles
            if not (is_one_gpu and takes_handles):
                raise UsageError("A CUDA context can be lent only to the tensorrt backend, on one GPU.")


class Selection:
    """One backend on each device, with the graphs that every input needs loaded and tested."""

    def __init__(self, bundle: Bundle, backend: str, devices: list[Device], options: Options) -> None:
        self._bundle = bundle
        self._options = options
        self._role = bundle.manifest.first_role
        self._is_fused = False
        self.heads: list[Runner] = []
        self._cleanup = ExitStack()
        with self._cleanup:
            self.graphs = [self._open(backend, device) for device in devices]
            self.backends: list[Backend] = [graphs.backend for graphs in self.graphs]
            self.batch_size = self.graphs[0].batch_size
            self.precision = self._load_fastest() if options.precision == "auto" else self._load(options.precision)
            if bundle.manifest.kind in ("slide", "features"):
                self._choose_heads()
            self._cleanup = self._cleanup.pop_all()

    def encoder_graph(self, precision: str) -> Graph:
        """Return the graph that `encoders` runs. Its `score_error` holds for this runtime, on every device."""
        as_run = [graphs.encoder_as_run(precision) for graphs in self.graphs]
        return max(as_run, key=lambda graph: graph.score_error)

    def runtime(self, precision: str) -> str:
        """Name the arithmetic behind features of this precision. In fp32 all runtimes agree, so it is empty."""
        return "" if precision == "fp32" else self.backends[0].runtime(precision)

    def encoders(self, precision: str) -> list[Runner]:
        """Return the encoder on each device. The list is empty if the bundle has no encoder."""
        if self._role != "encoder":
            return []
        return [graphs.runner("encoder", precision) for graphs in self.graphs]

    def close(self) -> None:
        """Close every backend."""
        self.heads.clear()
        self._cleanup.close()

    def __str__(self) -> str:
        text = f"{self.backends[0].name} backend"
        if self.backends[0].is_on_gpu:
            text += " on " + ", ".join(str(backend.device) for backend in self.backends)
        text += f", {self.precision}"
        if self._is_fused:
            text += ", with the head in Triton kernels"
        return text

    def _open(self, name: str, device: Device) -> Graphs:
        options = self._options
        is_live = _is_live(self._bundle, options)
        backend = open_backend(name, device, options.threads, options.handles, together=is_live)
        graphs = Graphs(self._bundle, backend, options.batch_size, options.lenders)
        self._cleanup.callback(graphs.close)
        return graphs

    def _load(self, precision: str) -> str:
        """Load the bundle's first graph on every device, and return its precision."""
        if self._role == "head" and precision == "int8":
            raise CattctlError(f"{self._bundle.path} holds no encoder, and only encoders are quantised.")
        if self._role == "head" and precision == "bf16":
            raise CattctlError(f"{self._bundle.path} holds no encoder, and only encoders run in bf16.")
        for graphs in self.graphs:
            graphs.runner(self._role, precision)
        return precision

    def _load_fastest(self) -> str:
        """Load the fastest precision that can be trusted here, and return it."""
        backend = self.backends[0]
        if backend.is_on_gpu:
            if False in _verdicts(self.graphs, "fp32"):
                raise CattctlError(
                    f"The {backend.name} backend failed `cattctl verify --slides` here, and has not passed since."
                )
            self._load("fp32")  # now, or building it would hold up the first close call
        for precision in backend.runs:
            if precision == "fp32":
                break
            if _is_worth_trying(self.graphs, precision):
                try:
                    return self._load(precision)
                except CattctlError as error:
                    log.warning("%s Using more bits.", error)
        return self._load("fp32")

    def _choose_heads(self) -> None:
        """Load the head on each device: in the Triton kernels if it can be, and otherwise beside the encoder."""
        try:
            if owners := self._kernel_owners():
                self._load_heads(owners, "fp32")
                self._is_fused = True
                return
        except CattctlError as error:
            log.warning("%s Not using the fused head.", error)
        is_half = self._options.precision == "fp16" and self.graphs[0].find("head", "fp16")
        self._load_heads(self.graphs, "fp16" if is_half else "fp32")

    def _kernel_owners(self) -> list[Graphs]:
        """Return the graphs that would run the head in the kernels on each GPU, or none if that cannot be done."""
        head = self._bundle.manifest.graph("head", "fp32", find_backend(KERNEL_BACKEND).target)
        if not (head and self.backends[0].is_on_gpu and is_installed("triton") and is_present(KERNEL_BACKEND)):
            return []
        if self._options.handles:  # PyTorch cannot share a context that is the caller's own
            return []
        owners = self.graphs
        if self.backends[0].name != KERNEL_BACKEND:
            owners = [self._open(KERNEL_BACKEND, backend.device) for backend in self.backends]
        content, weights = self._bundle.graph_and_weights(head)
        return owners if all(graphs.backend.fuses(content, weights) for graphs in owners) else []

    def _load_heads(self, owners: list[Graphs], precision: str) -> None:
        self.heads = [graphs.runner("head", precision) for graphs in owners]
        self.head_graph = owners[0].graph("head", precision)


class _Candidate(NamedTuple):
    backend: str
    devices: list[Device]


def select(bundle: Bundle, options: Options) -> Selection:
    """Load a bundle on the first GPU backend that suits the options and works, or else on the CPU's fastest."""
    *preferred, last = _candidates(bundle.manifest.targets, options)
    for candidate in preferred:
        try:
            return Selection(bundle, candidate.backend, candidate.devices, options)
        except CattctlError as error:
            log.warning("Not using the %s backend. %s", candidate.backend, error)
    if last.devices == [CPU] and (fastest := _fastest_on_cpu(bundle, options)):
        try:
            return Selection(bundle, fastest.backend, [CPU], replace(options, precision=fastest.precision))
        except CattctlError as error:
            log.warning("Not using the %s backend in %s. %s", fastest.backend, fastest.precision, error)
    return Selection(bundle, last.backend, last.devices, options)


def backends_to_verify(bundle: Bundle, backend: str, device: str) -> list[tuple[str, Device]]:
    """List each backend to verify, with its device. Here `auto` means all that are present."""
    gpus = _gpus_to_verify(backend, device)
    if backend != "auto":
        return [(backend, each) for each in gpus or [CPU]]
    targets = bundle.manifest.targets
    on_cpu = [(entry.name, CPU) for entry in _auto_backends("cpu", targets)]
    on_gpus = [(entry.name, gpu) for gpu in gpus for entry in _auto_backends("cuda", targets)]
    if on_gpus:
        return on_cpu + on_gpus
    if device.startswith("cuda"):
        raise CattctlError(NO_GPU_BACKEND)
    return on_cpu + [(entry.name, CPU) for entry in _auto_backends("cuda", targets) if not entry.needs_gpu]


def export_targets(backend: str, device: str) -> list[Target]:
    """List the export targets that a bundle needs, so that this backend and device run it best on this machine."""
    if backend != "auto":
        entries = [find_backend(backend)]
    elif device != "cpu" and any_gpus():
        entries = _auto_backends("cuda", {entry.target for entry in BACKENDS})
    else:
        entries = []
    return list(dict.fromkeys(["cpu", *(entry.target for entry in entries)]))


def _fastest_on_cpu(bundle: Bundle, options: Options) -> timings.Timing | None:
    """Return the timing of the backend and precision to use, or None if timing has nothing to choose between."""
    if bundle.manifest.first_role != "encoder" or not timings.is_switched_on():
        return None
    if options.backend == "auto":
        entries = _auto_backends("cpu", bundle.manifest.targets)
    else:
        entries = [find_backend(options.backend)]
    # One batch is timed at a time, on the threads that would share it.
    is_live = _is_live(bundle, options)
    threads = options.threads if is_live else 1
    with ExitStack() as cleanup:
        choices = []
        for entry in entries:
            try:
                backend = open_backend(entry.name, CPU, threads, together=True)
            except CattctlError as error:
                if options.backend != "auto":
                    raise
                log.warning("Not using the %s backend. %s", entry.name, error)
                continue
            graphs = cleanup.enter_context(closing(Graphs(bundle, backend, 1 if is_live else None)))
            choices += [(graphs, precision) for precision in _precisions_to_time(graphs, options)]
        if len(choices) < 2:
            return None
        found = []
        for graphs, precision in choices:
            try:
                found.append(timings.timing_of(graphs, precision, threads))
            except CattctlError as error:
                log.warning("Not using the %s backend in %s. %s", graphs.backend.name, precision, error)
    if not options.counts_close_calls:
        return timings.fastest(found) if found else None
    # Only an image model has this figure. A slide's close call needs few of its tiles again.
    on_cpu = [graph for graph in bundle.manifest.graphs if graph.target == "cpu"]
    shares: dict[str, float] = {graph.precision: graph.parity.get("close_calls", 0) for graph in on_cpu}
    return timings.fastest(timings.with_close_calls(found, shares)) if found else None


def _precisions_to_time(graphs: Graphs, options: Options) -> list[Precision]:
    """List the precisions that the options allow on this backend, and that have passed their checks."""
    held = [precision for precision in PRECISIONS_BY_EXACTNESS if graphs.find("encoder", precision)]
    if False in _verdicts([graphs], "fp32"):
        log.info("Not timing the %s backend, which failed `cattctl verify` here.", graphs.backend.name)
        return []
    if options.precision != "auto":
        return [precision for precision in held if precision == options.precision]
    return [precision for precision in held if precision == "fp32" or _is_worth_trying([graphs], precision)]


def _is_worth_trying(on_devices: list[Graphs], precision: str) -> bool:
    """Say whether `auto` may use a reduced precision. A head alone gains nothing from one."""
    is_on_gpu = on_devices[0].backend.is_on_gpu
    graph = on_devices[0].find("encoder", precision)
    if not graph or graph.doubt:
        return False
    if precision == "fp16" and not is_on_gpu:  # it is no faster there
        return False
    found = _verdicts(on_devices, precision)
    if False in found:
        log.info("Not using %s, which failed `cattctl verify` here.", precision)
        return False
    if precision == "int8" and is_on_gpu and None in found:
        log.info("INT8 is used on a GPU once `cattctl verify --slides` has passed on it.")
        return False
    return True


def _verdicts(on_devices: list[Graphs], precision: str) -> list[bool | None]:
    return [verdicts.read(graphs.bundle.sha256, graphs.backend, precision) for graphs in on_devices]


def _is_live(bundle: Bundle, options: Options) -> bool:
    """Say whether images come one by one, so that latency counts and not throughput."""
    return bundle.manifest.kind == "image" and options.batch_size == 1


def _gpus_to_verify(backend: str, device: str) -> list[Device]:
    if device.startswith("cuda"):
        return chosen_gpus(device)
    if backend == "auto":
        return any_gpus() if device == "auto" else []
    entry = find_backend(backend)
    if device == "cpu" or "cuda" not in entry.devices:
        entry.require_device(CPU)
        return []
    return chosen_gpus("cuda:all") if entry.needs_gpu else any_gpus()


def _auto_backends(kind: str, targets: set[Target]) -> list[BackendEntry]:
    """List what `auto` may use on a kind of device, for a bundle with these export targets, the best first."""
    servable = targets | {"cpu"}  # a bundle always holds the CPU's graphs
    entries = [entry for entry in BACKENDS if entry.devices[0] == kind and servable.intersection(entry.graphs["fp32"])]
    present = [entry for entry in entries if not entry.missing()]
    return sorted(present, key=lambda entry: entry.target not in targets)


def _candidates(targets: set[Target], options: Options) -> list[_Candidate]:
    """List the backends to try, in order. There is at least one."""
    device = options.device
    if options.handles and options.backend == "auto":
        return [_named_candidate(next(entry for entry in BACKENDS if entry.takes_handles), device)]
    if options.backend != "auto":
        return [_named_candidate(find_backend(options.backend), device)]
    # The first row serves wherever no timing picks another. If it is not installed, opening it says what to install.
    first = cpu_backends("fp32" if options.precision == "auto" else options.precision)[0]
    on_cpu = [_Candidate(first.name, [CPU])]
    if device == "cpu" or (device == "auto" and not any_gpus()):
        return on_cpu
    gpus = chosen_gpus(device)
    on_gpus = [_Candidate(entry.name, gpus) for entry in _auto_backends("cuda", targets)]
    if device != "auto":
        if not on_gpus:
            raise CattctlError(NO_GPU_BACKEND)
        return on_gpus
    if not on_gpus:
        log.info(NO_GPU_BACKEND)
    return on_gpus + on_cpu


def _named_candidate(entry: BackendEntry, device: str) -> _Candidate:
    if device == "cpu" or (device == "auto" and entry.devices[0] == "cpu"):
        return _Candidate(entry.name, [CPU])
    if device == "auto" and not entry.needs_gpu and not any_gpus():
        log.warning("There is no GPU, so the %s backend runs on the CPU. The cpu backend is faster there.", entry.name)
        return _Candidate(entry.name, [CPU])
    return _Candidate(entry.name, chosen_gpus(device))
