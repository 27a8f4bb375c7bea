"""Converting PyTorch modules to ONNX graphs whose first axis is dynamic.

Tracing a module takes seconds, and depends only on its architecture. So each architecture is traced once in a
process, and kept without its weights. A module's graph is that trace, filled with its weights and then optimised.

onnxscript is imported where it is used, so that this package imports on a GPU machine that lacks it.
"""

import copy
import logging
import mmap
import tempfile
import warnings
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import external_data_helper, helper, numpy_helper
from torch import Tensor, nn
from torch.fx import config as fx_config

from cattctl.engine.backends import Backend, Runner
from cattctl.engine.bundle.onnx_guard import WEIGHTS_FILE
from cattctl.errors import CattctlError
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.models.head import FoldedHead, HeadModule
from cattctl.models.multilabel.backbone import Backbone
from cattctl.models.multilabel.parts import ImageHeadModule

OPSET = 20
MAX_INLINE_BYTES = 3 << 29  # 1.5 GiB, since an ONNX file holds 2 GiB at most
MAX_INLINE_TENSOR = 1024  # bytes; a tensor this small stays in the graph even when the weights are kept apart
ALIGNMENT = 64  # of each tensor that is kept apart
TRACED_BATCH = 2
TRACED_TILES = 700  # no size that follows from it is 1, which tracing would take for a constant

_traces: MutableMapping[Hashable, onnx.ModelProto] = {}


@dataclass(frozen=True)
class Onnx:
    """An ONNX model, with its weights apart if they are too many for one ONNX file."""

    model: onnx.ModelProto
    weights: mmap.mmap | None = None

    def load(self, backend: Backend) -> Runner:
        """Return the function that runs this graph on a backend."""
        return backend.load(self.model.SerializeToString(), self.weights)

    def array(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        """Return the values of one of the graph's constants, wherever they are kept."""
        if self.weights is None or not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        offset = external_data_helper.ExternalDataInfo(tensor).offset or 0
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.ndarray(tuple(tensor.dims), dtype, self.weights, offset)

    def rebuilt(self, graph: onnx.GraphProto, weights: mmap.mmap | None) -> "Onnx":
        """Return a model of another graph, with the same versions of ONNX and of its operators."""
        model = helper.make_model(graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)
        return Onnx(model, weights)

    def with_tensors(self, graph: onnx.GraphProto, tensors: Iterable[onnx.TensorProto]) -> "Onnx":
        """Return a model of another graph with these constants, which are kept apart if this model's are."""
        if self.weights is None:
            graph.initializer.extend(tensors)
            return self.rebuilt(graph, None)
        return self.with_tensors_apart(graph, tensors)

    def with_weights_apart(self) -> "Onnx":
        """Return the same model, with its large constants kept apart."""
        if self.weights is not None:
            return self
        own = self.model.graph
        bare = helper.make_graph(own.node, own.name, own.input, own.output, value_info=own.value_info)
        return self.with_tensors_apart(bare, map(copy.deepcopy, own.initializer))

    def with_tensors_apart(self, graph: onnx.GraphProto, tensors: Iterable[onnx.TensorProto]) -> "Onnx":
        """Return a model of another graph with these constants, of which the large ones are kept apart."""
        with tempfile.TemporaryFile() as file:
            for tensor in tensors:
                size = len(tensor.raw_data)
                if size > MAX_INLINE_TENSOR:
                    external_data_helper.set_external_data(tensor, WEIGHTS_FILE, file.tell(), size)
                    file.write(tensor.raw_data)
                    file.write(bytes(-size % ALIGNMENT))
                    tensor.ClearField("raw_data")
                graph.initializer.append(tensor)
            file.flush()
            return self.rebuilt(graph, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encoder_graph(encoder: EncoderModule | Backbone) -> Onnx:
    """Return the graph from a batch of uint8 `tiles` to their `features`."""
    example = torch.zeros(TRACED_BATCH, encoder.tile_size, encoder.tile_size, 3, dtype=torch.uint8)
    return to_onnx(encoder, example, "tiles", "batch", ["features"])


def head_graph(head: HeadModule) -> Onnx:
    """Return the graph from a bag of `features` to the folded head's outputs."""
    folded = FoldedHead(head)
    example = torch.zeros(TRACED_TILES, head.spec.width)
    output_names = list(folded(example[:1]))
    return to_onnx(folded, example, "features", "tiles", output_names)


def image_head_graph(head: ImageHeadModule) -> Onnx:
    """Return the graph from a backbone's `states` to a row for each image. The rows are called `features`."""
    levels, tokens, side, width = head.shape
    example = torch.zeros(TRACED_BATCH, levels, tokens + side**2, width)
    return to_onnx(head, example, "states", "batch", ["features"])


def joined(backbone: Onnx, head: Onnx) -> Onnx:
    """Join an image model's two graphs. They are converted apart, so that only the backbone is ever in fp16 or INT8."""
    first = copy.deepcopy(backbone.model.graph)
    second = onnx.compose.add_prefix_graph(head.model.graph, "head.", rename_inputs=False, rename_outputs=False)
    for node in first.node:
        for names in (node.input, node.output):
            names[:] = ["states" if name == "features" else name for name in names]
    nodes = [*first.node, *second.node]
    tensors = [*first.initializer, *second.initializer]
    graph = helper.make_graph(nodes, first.name, first.input, second.output, tensors)
    return backbone.rebuilt(graph, backbone.weights)


def to_onnx(module: nn.Module, example: Tensor, input_name: str, axis_name: str, output_names: Sequence[str]) -> Onnx:
    """Convert a module that takes one tensor like `example`, with any size along its first axis."""
    key = (_architecture_of(module), example.shape, example.dtype, input_name, axis_name, *output_names)
    with quietly(), _without_stack_traces():
        if key not in _traces:
            _traces[key] = _trace(module, example, input_name, axis_name, output_names)
        program = _filled(_traces[key], module)
        program.optimize()
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    exported = _with_weights_apart(program) if size > MAX_INLINE_BYTES else Onnx(program.model_proto)
    remove_notes(exported.model)
    return exported


def _architecture_of(module: nn.Module) -> tuple[object, ...]:
    """Return all that a trace depends on: each part's class and settings, and each weight's shape and type."""
    parts = tuple((name, type(part), _settings_of(part)) for name, part in module.named_modules())
    weights = tuple((name, tensor.shape, tensor.dtype) for name, tensor in _weights_of(module).items())
    return parts, weights


def _settings_of(part: nn.Module) -> str:
    """Spell out a module's own attributes. A tensor among them is a constant of the trace, so all its values count."""
    settings = {name: value for name, value in vars(part).items() if not name.startswith("_")}
    return repr({name: value.tolist() if isinstance(value, Tensor) else value for name, value in settings.items()})


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and all buffers, under each name that a trace can have for them."""
    weights: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    weights.update(module.named_buffers(remove_duplicate=False))
    return weights


def _trace(
    module: nn.Module, example: Tensor, input_name: str, axis_name: str, output_names: Sequence[str]
) -> onnx.ModelProto:
    """Trace a module to a graph that takes its weights as further inputs, after the real one."""
    from onnxscript import opset20

    def square_root(size):  # type: ignore[no-untyped-def]  # the exporter would read an annotation as an ONNX type
        return opset20.Sqrt(size)

    try:
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[input_name],
            output_names=output_names,
            dynamic_shapes=({0: axis_name},),
            opset_version=OPSET,
            custom_translation_table={torch._sym_sqrt: square_root},  # type: ignore[attr-defined]
            optimize=False,  # that would fold these weights into the graph
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise CattctlError(f"PyTorch cannot write this model as ONNX: {error.__cause__ or error!s:.300}") from error
    assert program
    graph = program.model.graph
    for name in _weights_of(module):
        if name in graph.initializers:
            weight = graph.initializers.pop(name)
            weight.const_value = None
            graph.inputs.append(weight)
    trace = program.model_proto
    remove_notes(trace)
    return trace


@contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Spare the tracer from noting a stack trace on each node, which is slow, and would be removed anyway."""
    before = getattr(fx_config, "do_not_emit_stack_traces", False)  # an older PyTorch has no such setting
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before


def _filled(trace: onnx.ModelProto, module: nn.Module) -> torch.onnx.ONNXProgram:
    """Return a copy of a trace that holds a module's weights as constants."""
    from onnxscript import ir

    model = ir.from_proto(trace)
    weights = _weights_of(module)
    for value in model.graph.inputs[1:]:
        assert value.name
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[value.name].detach().numpy(), name=value.name)
        model.graph.register_initializer(value)
    return torch.onnx.ONNXProgram(model, None)


def remove_notes(model: onnx.ModelProto) -> None:
    """Remove what the exporter notes on each node: its stack trace, with the paths of the machine that it ran on."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _with_weights_apart(program: torch.onnx.ONNXProgram) -> Onnx:
    """Move the weights to a file that is mapped and then removed, so that memory need not hold another copy."""
    from onnxscript import ir

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.onnx")
        ir.save(program.model, path, external_data=WEIGHTS_FILE, size_threshold_bytes=MAX_INLINE_TENSOR)
        with Path(folder, WEIGHTS_FILE).open("rb") as file:
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return Onnx(onnx.load(path, load_external_data=False), weights)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporter and the quantiser, whose advice is meant for their own developers. Parity is what counts."""
    disabled_before = logging.root.manager.disable
    # With no handler at the root, their first notice would add one, which would then repeat all of ours.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_before)
        logging.root.removeHandler(placeholder)
