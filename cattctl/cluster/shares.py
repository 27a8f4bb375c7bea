"""How a cluster's cores and GPUs are shared out among engines. Ray chooses where each one runs."""

from dataclasses import dataclass

from cattctl import CattctlError


@dataclass(frozen=True)
class Shares:
    engines: int
    cores: int  # of each
    gpus: int  # of each: 0 or 1


def share_out(nodes: list[dict[str, float]], backend: str, device: str, threads: int | None) -> Shares:
    """Every engine gets the same, so that a lost one fits any node. `nodes` holds each one's resources."""
    if device not in ("auto", "cpu", "cuda", "cuda:all"):
        raise CattctlError(f"Ray gives each engine its GPU, so the device must be auto, cpu or cuda, not {device}.")
    sizes = [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    on_gpus = device.startswith("cuda") or (device == "auto" and backend in ("cuda", "tensorrt"))
    on_gpus |= device == "auto" and backend != "cpu" and any(gpus for _, gpus in sizes)
    if on_gpus:
        sizes = [(cores, gpus) for cores, gpus in sizes if gpus]
    if not sizes:
        raise CattctlError(f"No node of the cluster offers {'a GPU' if on_gpus else 'a core'}. See `ray status`.")
    each = threads or max(1, min(cores // gpus if on_gpus else cores for cores, gpus in sizes))
    if not (engines := sum(min(cores // each, gpus if on_gpus else cores) for cores, gpus in sizes)):
        raise CattctlError(f"No node of the cluster has {each} cores for an engine. Ask for fewer threads.")
    return Shares(engines, each, int(on_gpus))
