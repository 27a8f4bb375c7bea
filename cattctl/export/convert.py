"""PyTorch modules as ONNX graphs whose first axis is dynamic."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from cattctl.errors import CattctlError
from cattctl.models.extractors import Extractor
from cattctl.models.head import FoldedHead, Head

OPSET = 18


def encoder_graph(extractor: Extractor) -> onnx.ModelProto:
    if (size := sum(tensor.nbytes for tensor in extractor.state_dict().values())) >= 2 << 30:
        raise CattctlError(f"{extractor.name} has {size / 2**30:.1f} GiB of weights, and a bundle's limit is 2 GiB.")
    example = torch.zeros(2, extractor.tile_size, extractor.tile_size, 3, dtype=torch.uint8)
    return _export(extractor, example, "tiles", "batch", ["features"])


def head_graph(head: Head) -> onnx.ModelProto:
    folded, example = FoldedHead(head), torch.zeros(11, head.spec.width)
    return _export(folded, example, "features", "tiles", list(folded(example)))


def _export(module: nn.Module, example: Tensor, source: str, axis: str, outputs: Sequence[str]) -> onnx.ModelProto:
    try:
        with quietly():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[source],
                output_names=outputs,
                dynamic_shapes=({0: axis},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CattctlError(f"PyTorch cannot write this model as ONNX: {error.__cause__ or error!s:.300}") from error
    assert program
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter notes each node's stack trace, with the paths of the machine that it ran on.
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser give advice meant for their own developers. Parity is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
