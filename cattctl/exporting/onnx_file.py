"""Reading a user's own ONNX encoder into one form: from a batch of normalised `images` to their `features`."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, helper

from cattctl.errors import listed
from cattctl.exporting.convert import MAX_INLINE_BYTES, Onnx, remove_notes

PREFIX = "own."  # before each of the user's names, so that none is also one of ours
COLOURS = 3


def read_onnx_encoder(path: Path) -> Onnx:
    """Return the file's graph with its weights, for any number of images with their colours first.

    Nothing is run. Raises ValueError, with words that say what is wrong with the file.
    """
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError("it is damaged, or is not in ONNX") from error
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if not versions or not model.graph.node:
        raise ValueError("it is damaged, or is not in ONNX")
    if model.functions:
        raise ValueError("it has a custom operator")
    tensors = model.graph.initializer
    for tensor in tensors:
        if external_data_helper.uses_external_data(tensor):
            _read_weights_beside(path, tensor)

    remove_notes(model)
    graph = _in_our_form(model.graph)
    # Before version 4, ONNX wanted each weight among the inputs.
    frame = helper.make_model(graph, ir_version=max(model.ir_version, 4), opset_imports=[])
    frame.opset_import.append(helper.make_opsetid("", versions[0]))
    if sum(len(tensor.raw_data) for tensor in tensors) > MAX_INLINE_BYTES:
        return Onnx(frame).with_tensors_apart(graph, tensors)
    return Onnx(frame).with_tensors(graph, tensors)


def image_side(encoder: Onnx) -> int | None:
    """Return the side of the images that a graph of our form takes, or None if it takes any."""
    return encoder.model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value or None


def _read_weights_beside(path: Path, tensor: TensorProto) -> None:
    """Fill a tensor from the file of weights beside the graph. Any other file would end up in the bundle."""
    location = external_data_helper.ExternalDataInfo(tensor).location
    is_beside = Path(location).name == location
    if not (is_beside and location.endswith((".data", ".onnx_data"))):
        raise ValueError(
            f"it takes weights from {location!r}. They must be in the graph, or in a file beside it that ends in .data"
        )
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ValueError(f"its weights cannot be read from {location}: {error}") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _in_our_form(theirs: onnx.GraphProto) -> onnx.GraphProto:
    """Return the graph between our input and our output, without its weights. The user's names get their prefix."""
    weights = {tensor.name for tensor in theirs.initializer}
    (given, *others) = [value for value in theirs.input if value.name not in weights] or [onnx.ValueInfoProto()]
    if others:
        raise ValueError(f"it has the inputs {listed([given.name, *(each.name for each in others)])}, and needs one")
    if len(theirs.output) != 1:
        names = listed([value.name for value in theirs.output]) or "none"
        raise ValueError(
            f"it has the outputs {names}, and needs one, with the features. onnx.utils.extract_model can keep that one"
        )
    axes, side = _layout_of(given)
    input_name = PREFIX + given.name
    onnx.compose.add_prefix_graph(theirs, PREFIX, inplace=True)
    nodes = [helper.make_node("Transpose", ["images"], [input_name], perm=axes), *theirs.node]
    nodes.append(_one_row_each(theirs.output[0]))
    for number, node in enumerate(nodes):
        node.name = f"{PREFIX}{number}"  # the quantiser finds nodes by name, and a file need not name them
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", COLOURS, side, side])
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", "width"])
    return helper.make_graph(nodes, "encoder", [images], [features])


def _layout_of(given: onnx.ValueInfoProto) -> tuple[list[int], int | str]:
    """Return the order in which the input wants our axes, and its side, which is a name if it is free."""
    sizes = _sizes_of(given)
    is_float = given.type.tensor_type.elem_type == TensorProto.FLOAT
    match sizes:
        case [_, 3 | None, height, width] if is_float and height == width != COLOURS:
            return [0, 1, 2, 3], height or "side"
        case [_, height, width, 3] if is_float and height == width:
            return [0, 2, 3, 1], height or "side"
    kind = TensorProto.DataType.Name(given.type.tensor_type.elem_type).lower()
    raise ValueError(
        f"it takes {kind} of the shape {_spelled(sizes)}, "
        "and must take float32 as (batch, 3, side, side) or (batch, side, side, 3)"
    )


def _one_row_each(output: onnx.ValueInfoProto) -> onnx.NodeProto:
    """Return the node that drops the spare axes of length 1 which pooling may leave. Refuse tokens and maps."""
    sizes = _sizes_of(output)
    if sum(size != 1 for size in sizes[1:]) > 1:
        raise ValueError(
            f"its output has the shape {_spelled(sizes)}, and must have one row for each tile. "
            "Export the model with its pooling, such as taking the class token"
        )
    return helper.make_node("Flatten", [output.name], ["features"])


def _sizes_of(value: onnx.ValueInfoProto) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def _spelled(sizes: list[int | None]) -> str:
    return f"({', '.join(str(size or 'any') for size in sizes)})"
