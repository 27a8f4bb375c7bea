"""An encoder's graphs, made from its PyTorch model or from the user's own graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from cattctl.aliases import Pixels
from cattctl.engine.backends import Runner
from cattctl.engine.bundle.manifest import Target
from cattctl.errors import CattctlError
from cattctl.exporting import bf16, convert, fp16, parity, vit
from cattctl.exporting.candidates import Candidate, for_cpu, for_tensorrt, for_torch
from cattctl.exporting.convert import Onnx
from cattctl.exporting.int8.convolutions import with_int8_convolutions
from cattctl.exporting.int8.linears import is_transformer, with_int8_linears
from cattctl.exporting.own_encoder import OnnxEncoder
from cattctl.exporting.winograd import with_winograd
from cattctl.models import portable
from cattctl.models.encoders.encoder import EncoderModule
from cattctl.models.multilabel.backbone import Backbone
from cattctl.models.multilabel.model import ImageModel


class ConvertedEncoder:
    """Makes the graphs that take pixels. All are rewritten from one conversion, but for a transformer's INT8 graphs.

    `model` is an encoder, or a whole image model, of which only the backbone is ever in fp16 or INT8.
    """

    def __init__(self, model: EncoderModule | ImageModel) -> None:
        self._model = model
        self._network: EncoderModule | Backbone
        self._image_head: Onnx | None = None
        if isinstance(model, ImageModel):
            folded = model.folded()
            self._network = folded.backbone
            self._image_head = convert.image_head_graph(folded.head)
        else:
            self._network = model
        self.tile_size = self._network.tile_size
        if isinstance(model, OnnxEncoder):
            self._plain = model.whole_graph()
        else:
            self._plain = convert.encoder_graph(vit.lean(self._network))
        self._is_tuned_for_cpu = False
        self._torch_weights = b""

    def reference_features(self, tiles: Pixels) -> parity.Features:
        """Return the features that the graphs are compared with."""
        return parity.reference_features(self._model, tiles)

    def in_fp32(self, target: Target) -> Candidate | None:
        """Return a target's float32 graph, or None if the CPU's serves it as well. Ask for the CPU's first."""
        if target == "torch":
            self._torch_weights = portable.pack_weights(self._model)
            return for_torch(portable.describe(self._model), self._torch_weights)
        if target == "tensorrt":
            return for_tensorrt(self._whole(self._plain)) if self._is_tuned_for_cpu else None
        tuned = self._plain
        if self._plain.weights is None:
            tuned = Onnx(with_winograd(self._plain.model))
        self._is_tuned_for_cpu = len(tuned.model.graph.node) != len(self._plain.model.graph.node)
        if self._image_head and not self._is_tuned_for_cpu:  # `auto` can then settle close calls in little memory
            return for_cpu(self._whole(tuned).with_weights_apart())
        return for_cpu(self._whole(tuned))

    def in_fp16(self, target: Target) -> Candidate:
        """Return a target's float16 graph, after its float32 one."""
        if target == "torch":
            return for_torch(portable.describe(self._model, half=True), self._torch_weights)
        with self._rewriting("fp16"):
            return for_tensorrt(self._whole(fp16.half_encoder(self._plain)))

    def quantised(self, target: Target, tiles: Pixels) -> Candidate:
        """Return a target's INT8 graph. TensorRT's has symmetric scales, and float16 between its INT8 layers."""
        symmetric = target == "tensorrt"
        if is_transformer(self._network):
            exported = convert.encoder_graph(with_int8_linears(self._network, tiles, symmetric))
        elif self._plain.weights is None:
            with self._rewriting("INT8"):
                exported = Onnx(with_int8_convolutions(self._plain.model, tiles, symmetric))
        else:
            raise CattctlError(
                "A convolutional encoder of over 1.5 GiB cannot be quantised. Give fp32 as precision (--precision)."
            )
        if symmetric:
            return for_tensorrt(self._whole(fp16.half_encoder(exported)))
        return for_cpu(self._whole(exported))

    def graph_for_bf16(self) -> bytes | None:
        """Return the graph to run in bfloat16, or None if that is the CPU's float32 graph.

        It is the plain one, since Winograd's products would be slower in bfloat16, and less exact.
        """
        return self._whole(self._plain).model.SerializeToString() if self._is_tuned_for_cpu else None

    def imitate_bf16(self) -> Runner | None:
        """Return a runner that rounds as bfloat16 does, on any CPU, or None if there are no layers to round."""
        return None if isinstance(self._model, OnnxEncoder) else bf16.simulated(self._model)

    @contextmanager
    def _rewriting(self, precision: str) -> Iterator[None]:
        """Say what to do if a user's own graph has a form that the rewrite does not know."""
        try:
            yield
        except Exception as error:  # ONNX, its runtime and NumPy each have their own errors
            if not isinstance(self._model, OnnxEncoder):
                raise
            raise CattctlError(
                f"{self._model.name} cannot be rewritten in {precision} ({error!s:.200}). "
                "Give fp32 as precision (--precision)."
            ) from error

    def _whole(self, exported: Onnx) -> Onnx:
        """Return the network's graph, followed by the head if it is an image model's."""
        return convert.joined(exported, self._image_head) if self._image_head else exported
