"""A user's own ONNX graph as an encoder. ONNX Runtime takes the place of PyTorch, as what the bundle must match."""

import hashlib
import math
import mmap
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from cattctl.engine.backends.cpu import open_session
from cattctl.engine.backends.graphs import relative_error
from cattctl.engine.bundle.manifest import Fingerprint
from cattctl.engine.bundle.onnx_guard import require_self_contained
from cattctl.errors import CattctlError, UsageError
from cattctl.exporting import parity
from cattctl.exporting.convert import OPSET, Onnx, quietly, remove_notes
from cattctl.exporting.onnx_file import image_side, read_onnx_encoder
from cattctl.exporting.options import TARGET_PRECISIONS, Options
from cattctl.limits import MAX_SPAN, usable_cores
from cattctl.models.encoders.catalogue import EncoderEntry, Norm
from cattctl.models.encoders.encoder import MIN_TILE_SIZE, EncoderModule
from cattctl.models.weights import read_weights

ARCHITECTURE = "onnx"  # as a fingerprint gives it
OLDEST_OPSET = 13  # with which INT8 can have a scale for each channel


class OnnxNetwork(nn.Module):
    """Runs a graph that `read_onnx_encoder` gave. Its state is that graph's bytes, so a run keeps it as weights."""

    graph: Tensor
    weights: Tensor  # those that lie apart from the graph, if any

    def __init__(self, stored: Onnx) -> None:
        super().__init__()
        self.stored = stored
        graph = stored.model.SerializeToString()
        require_self_contained(graph, has_weights=stored.weights is not None)
        self._session = open_session(graph, stored.weights, ["CPUExecutionProvider"], threads=usable_cores())
        with warnings.catch_warnings(action="ignore"):  # that the bytes cannot be written to
            self.register_buffer("graph", torch.from_numpy(np.frombuffer(graph, np.uint8)))
            self.register_buffer("weights", torch.from_numpy(np.frombuffer(stored.weights or b"", np.uint8)))

    def forward(self, images: Tensor) -> Tensor:
        try:
            (features,) = self._session.run(None, {"images": images.numpy()})
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise RuntimeError(f"{error!s:.300}") from error
        return torch.from_numpy(features)


class OnnxEncoder(EncoderModule):
    """An encoder whose network is the user's graph."""

    network: OnnxNetwork

    def weights_sha256(self) -> str:
        """Return the hash of the graph and its weights."""
        digest = hashlib.sha256(self.network.graph.numpy().data)
        digest.update(self.network.weights.numpy().data)
        return digest.hexdigest()

    def fit(self, options: Options) -> Options:
        """Return the options without the graphs that cannot be made from this one. Refuse any that was named."""
        if "torch" in options.targets:
            raise UsageError("An encoder from an ONNX file cannot have the target torch. Use cpu or tensorrt.")
        possible = {(precision, target) for target in options.targets for precision in TARGET_PRECISIONS[target]}
        if not self._is_convolutional():
            if options.asks_for_int8:
                raise CattctlError(f"{self.name} cannot be quantised: among ONNX files, only a CNN under 1.5 GiB can.")
            possible = {(precision, target) for precision, target in possible if precision != "int8"}
        return replace(options, borrowed=frozenset(possible))

    def whole_graph(self) -> Onnx:
        """Return the graph from a batch of uint8 `tiles` to their `features`, as `convert.encoder_graph` would."""
        stored = self.network.stored
        nodes, constants = self._from_tiles_to_images()
        side = self.tile_size
        tiles = helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["batch", side, side, 3])
        features = helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", self.width])
        theirs = stored.model.graph
        tensors = [*constants, *theirs.initializer]
        graph = helper.make_graph([*nodes, *theirs.node], theirs.name, [tiles], [features], tensors)
        whole = stored.rebuilt(graph, stored.weights)
        return whole if whole.weights else Onnx(_simplified(whole.model))

    def _from_tiles_to_images(self) -> tuple[list[onnx.NodeProto], list[TensorProto]]:
        """Return the nodes and constants that normalise and resize, as `forward` does."""
        constants = {"scale": self.scale, "shift": self.shift}
        steps = [
            ("Cast", ["tiles"], "pixels", {"to": TensorProto.FLOAT}),
            ("Mul", ["pixels", "scale"], "scaled", {}),
            ("Add", ["scaled", "shift"], "normalised", {}),
            ("Transpose", ["normalised"], "images" if self.resizer is None else "planes", {"perm": [0, 3, 1, 2]}),
        ]
        if self.resizer is not None:
            constants |= {"across": self.resizer.T, "down": self.resizer}
            steps.append(("MatMul", ["planes", "across"], "narrowed", {}))
            steps.append(("MatMul", ["down", "narrowed"], "images", {}))
        nodes = [helper.make_node(kind, inputs, [name], name, **settings) for kind, inputs, name, settings in steps]  # type: ignore[arg-type]
        return nodes, [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in constants.items()]

    def _is_convolutional(self) -> bool:
        """Return whether most of the weights are those of convolutions, and lie within the graph."""
        stored = self.network.stored
        sizes = {tensor.name: math.prod(tensor.dims) for tensor in stored.model.graph.initializer}
        kernels = {node.input[1] for node in stored.model.graph.node if node.op_type == "Conv"}
        return stored.weights is None and 2 * sum(sizes.get(name, 0) for name in kernels) > sum(sizes.values())


def is_onnx_file(extractor: str) -> bool:
    """Tell whether what was given as an encoder's name is the path of an ONNX file."""
    return extractor.lower().endswith(".onnx")


def load_onnx_encoder(path: Path, norm: Norm, tile_size: int | None, mpp: float | None, icc: str | None) -> OnnxEncoder:
    """Return the encoder in a user's file, once it has passed the ONNX guard and encoded some tiles."""
    try:
        network = OnnxNetwork(read_onnx_encoder(path))
        encoder = _encoder_of(path.name, network, norm, tile_size, mpp, icc)
    except (ValueError, OSError) as error:
        raise CattctlError(f"{path} cannot be an encoder: {error}.") from error
    _require_tiles_apart(encoder)
    return encoder


def restore_onnx_encoder(fingerprint: Fingerprint, path: Path | None) -> OnnxEncoder:
    """Return the encoder that a run keeps in this file."""
    if path is None:
        raise CattctlError(f"The run does not hold {fingerprint.extractor}, which made its features.")
    state = read_weights(path)
    tiling = fingerprint.tiling
    try:
        network = OnnxNetwork(Onnx(onnx.load_from_string(state["graph"].numpy().tobytes()), _mapped(state["weights"])))
        norm = (fingerprint.mean, fingerprint.std)
        return _encoder_of(fingerprint.extractor, network, norm, tiling.size, tiling.mpp, tiling.icc)
    except (KeyError, ValueError, DecodeError) as error:
        raise CattctlError(f"{path} is damaged: {error}") from error


def _encoder_of(
    name: str, network: OnnxNetwork, norm: Norm, tile_size: int | None, mpp: float | None, icc: str | None
) -> OnnxEncoder:
    side = image_side(network.stored)
    if side and not MIN_TILE_SIZE <= side <= MAX_SPAN:
        raise ValueError(f"it takes images of {side} px, which is not from {MIN_TILE_SIZE} to {MAX_SPAN}")
    entry = EncoderEntry(ARCHITECTURE, "not stated", norm=norm, pooling="own", input_size=side)
    tile_size = int(tile_size or side or entry.tile_size)
    return OnnxEncoder(name, entry, network, tile_size, float(mpp or entry.mpp), "srgb" if icc == "srgb" else "ignore")


def _require_tiles_apart(encoder: OnnxEncoder) -> None:
    """Refuse a graph in which a tile's features depend on its batch, since batches differ between machines."""
    tiles = torch.from_numpy(parity.probe_tiles(encoder.tile_size))
    advice = (
        "Export the model in eval mode, with a dynamic batch axis. In PyTorch, give torch.onnx.export an example of "
        'two images, and dynamic_shapes=({0: "batch"},).'
    )
    try:
        together = encoder(tiles).numpy()
        alone = torch.cat([encoder(tile) for tile in tiles.split(1)]).numpy()
    except RuntimeError as error:
        raise CattctlError(f"{encoder.name} cannot encode several tiles at once. {advice}") from error
    if not np.isfinite(alone).all():
        raise CattctlError(f"{encoder.name} gives NaN or infinity. Check it, and mean and std (--mean, --std).")
    if together.shape != alone.shape or relative_error(together, alone) > parity.FLOAT_LIMIT:
        raise CattctlError(f"{encoder.name} gives a tile other features in a batch than alone. {advice}")


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph with its constants folded, which is the form that the rewrites to fewer bits expect."""
    from onnxscript import optimizer  # here, since a GPU machine may lack it

    with quietly():
        if model.opset_import[0].version < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
        simplified: onnx.ModelProto = optimizer.optimize(model)
    remove_notes(simplified)
    return simplified


def _mapped(weights: Tensor) -> mmap.mmap | None:
    if not len(weights):
        return None
    memory = mmap.mmap(-1, len(weights))
    memory.write(weights.numpy().data)
    return memory
