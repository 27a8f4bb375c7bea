"""Each architecture's graph matches PyTorch, and TensorRT's real builder takes it.

The builder needs no GPU, and no plan is run here.
"""

import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from cattctl import CattctlError
from cattctl.engine.backends import tensorrt_cache
from cattctl.engine.backends.devices import Device
from cattctl.engine.backends.graphs import TOLERANCE, relative_error
from cattctl.engine.bundle.archive import Bundle
from cattctl.errors import GpuError
from cattctl.exporting import convert, fp16, parity, tensorrt
from cattctl.exporting.builder import Builder, EncoderBuilder
from cattctl.exporting.candidates import for_cpu, for_tensorrt
from cattctl.exporting.int8.score_check import NO_SLIDES
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.encoders.catalogue import ENCODERS
from cattctl.models.encoders.encoder import EncoderModule, build_network, load_encoder
from cattctl.models.multilabel.model import HEADS, ImageModel
from cattctl.models.multilabel.spec import ImageSpec
from cattctl.training.bags.recipe import ARCHITECTURES, parts_of
from tests.fakes.machine import REAL_GPU
from tests.helpers import TILE, cattctl, tissue
from tests.images import SIZE, smallest_vit
from tests.models.test_aggregators import random_head

VIT = {"embed_dim": 48, "depth": 2, "num_heads": 3}
# One of each kind of layer, resizing and pooling in the catalogue, with few blocks.
FAMILIES = {
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (16, 64, 64, 64)},
    "clam-resnet50": {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)},
    "ctranspath": {"depths": (2, 1), "num_heads": (3, 6)},
    "uni": VIT,
    "virchow2": VIT | {"mlp_ratio": 4},
    "conch": VIT | {"depth": 1},
}
IMAGE_MODELS = {
    "multilevel frozen": {"frozen": True},
    "multilevel paper": {},
    "multilevel released": {"mode": "released"},
    "plain": {"frozen": True},
    "q2l": {"frozen": True},
    "c-tran": {"frozen": True},
    "ida": {"frozen": True, "heavy": True},
    "ccd": {},
    "ts-former": {"frozen": True, "start_depth": 0},
    "ta-dcl": {"frozen": True},
}
WIDE = {"Softmax", "LayerNormalization", "ReduceSum", "ReduceMean", "GlobalAveragePool", "Exp", "Div"}

pytestmark = pytest.mark.skipif(REAL_GPU, reason="on a GPU, the backends' contract builds and runs real plans")


def build(graph, weights=None, batch=None):
    assert len(tensorrt_cache.find_tensorrt().build(graph, weights, tensorrt_cache.rows_for(batch))) > 1000


def half_operators(model):
    """Return the operators that are given a float16 value."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    narrow = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node for node in graph.node if narrow & set(node.input)]


def small(name):
    torch.manual_seed(0)
    encoder = replace(ENCODERS[name], arguments=ENCODERS[name].arguments | FAMILIES[name])
    if encoder.attention_pool:  # whose 784 tokens would be slow
        encoder = replace(encoder, tile_size=72, input_size=64)
    return EncoderModule(name, encoder, build_network(encoder), encoder.tile_size, encoder.mpp)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_encoder_family_builds_at_each_precision(name):
    encoder, builder = small(name), Builder()
    tiles = np.stack([tissue(encoder.tile_size, encoder.tile_size, seed) for seed in range(4)])
    encoders = EncoderBuilder(builder, encoder, tiles)
    encoders.add_fp32("tensorrt")
    encoders.add_fp16("tensorrt", named=False)
    encoders.add_int8(encoders.quantised("tensorrt"), NO_SLIDES)
    assert {graph.precision for graph in builder.graphs} == {"fp32", "fp16", "int8"}
    for graph in builder.graphs:
        build(data := builder.members[f"graphs/{graph.name}.onnx"], batch=128)
        assert graph.parity["feature_error"] < TOLERANCE[graph.precision]
        model = onnx.load_from_string(data)
        narrow = {node.op_type for node in half_operators(model)}
        assert bool(narrow) == (graph.precision != "fp32")
        assert narrow.isdisjoint(WIDE)
        tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        zeros = [tensors[node.input[2]] for node in model.graph.node if node.op_type == "QuantizeLinear"]
        assert bool(zeros) == (graph.precision == "int8")
        assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


def test_the_families_cover_the_catalogue():
    def kind(encoder):
        return encoder.architecture.split("_")[0], "mlp_layer" in encoder.arguments

    assert set(map(kind, ENCODERS.values())) == {kind(ENCODERS[name]) for name in FAMILIES}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_aggregator_matches_pytorch_and_builds_at_each_precision_for_bags_of_1_to_200_000(architecture):
    aggregator, method = parts_of(architecture)
    pool = "mean" if aggregator == "transmil" else "host"
    branch = CausalBranch(5, pool=pool, method=method) if method else None
    head = random_head(aggregator, branch, members=1)
    exact = convert.head_graph(head)
    parity.require_parity("fp32 head", parity.head_parity(for_cpu(exact).runner, head))
    build(exact.model.SerializeToString())

    narrow = fp16.half_head(exact)
    assert (narrow is None) == (aggregator in ("mean", "max"))
    if narrow:
        build(narrow.model.SerializeToString())
        assert {node.op_type for node in half_operators(narrow.model)} <= {"Gemm", "MatMul", "Cast", "Shape"}
        bag = parity.probe_bag(head, 50)
        figures = parity.score_parity(for_tensorrt(narrow).runner, bag, head, bag)
        assert 1e-6 < figures["logit_error"] < parity.HALF_LIMIT


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_each_image_architecture_matches_pytorch_and_builds(name):
    torch.manual_seed(0)
    spec = ImageSpec(name.split()[0], "timm:smallest_vit", 3, SIZE, pooled=True, **IMAGE_MODELS[name])
    model = ImageModel(spec, smallest_vit()).requires_grad_(False)
    for weight in model.head.parameters():  # some start at zero, which would hide what they multiply
        weight += 0.1 * torch.randn_like(weight)
    builder = Builder()
    EncoderBuilder(builder, model, None)
    (graph,) = builder.graphs
    assert graph.parity["logit_error"] < 1e-4
    build(builder.members[f"graphs/{graph.name}.onnx"], builder.members.get(f"graphs/{graph.name}.weights"), batch=64)


def test_the_image_models_cover_every_architecture():
    assert {name.split()[0] for name in IMAGE_MODELS} == set(HEADS)


def test_a_sum_over_a_large_bag_does_not_overflow_in_fp16():
    head = random_head("abmil", CausalBranch(5, pool="mean"), members=1)
    bag = 30 + parity.probe_bag(head, 4000)  # their sum is more than float16 holds
    figures = parity.score_parity(for_tensorrt(fp16.half_head(convert.head_graph(head))).runner, bag, head, bag)
    assert figures["probability_error"] < parity.HALF_LIMIT


def test_weights_that_are_kept_apart_reach_the_builder(monkeypatch):
    monkeypatch.setattr(convert, "MAX_INLINE_BYTES", 1000)
    narrow, tiles = fp16.half_encoder(convert.encoder_graph(encoder := small("uni"))), parity.probe_tiles(256)
    found = for_tensorrt(narrow).runner(tiles)["features"]
    assert relative_error(found, parity.reference_features(encoder, tiles)) < parity.HALF_LIMIT
    build(narrow.model.SerializeToString(), narrow.weights, batch=8)
    with pytest.raises(GpuError, match="cannot parse"):
        build(narrow.model.SerializeToString(), batch=8)


def test_row_22_an_encoder_that_overflows_gets_no_fp16_graph(weights, caplog):
    encoder = load_encoder("timm:test_resnet", TILE, weights)
    next(encoder.network.parameters()).mul_(1e6)
    encoders = EncoderBuilder(builder := Builder(), encoder, None)
    encoders.add_fp32("torch")
    for target in ("tensorrt", "torch"):
        encoders.add_fp16(target, named=False)
        with pytest.raises(CattctlError, match="overflows in fp16"):
            encoders.add_fp16(target, named=True)
    assert {graph.precision for graph in builder.graphs} == {"fp32"} and caplog.text.count("overflows") == 2


def test_a_refusal_gives_the_builder_s_first_cause():
    rows, same = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy")

    def graph(operator):
        return helper.make_model(helper.make_graph([helper.make_node(operator, "x", "y")], "g", [rows], [same]))

    with pytest.raises(GpuError, match=r"cannot parse the graph: .*Nonsense") as refused:
        build(graph("Nonsense").SerializeToString())
    assert "\n" not in str(refused.value)
    with pytest.raises(GpuError, match="cannot parse the graph"):
        build(b"not a graph")
    with pytest.raises(GpuError, match="TensorRT"):
        tensorrt_cache.find_tensorrt().build(graph("Relu").SerializeToString(), None, tensorrt_cache.BAGS, Device(0))


def test_export_builds_every_plan_into_the_cache_and_ships_none(gpu_bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CATTCTL_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "cattctl")
    tensorrt.build_plans(gpu_bundle, lambda *_: None)
    with Bundle(gpu_bundle) as bundle:
        names, members = {graph.name for graph in bundle.manifest.graphs}, bundle.manifest.members
    assert {"encoder.fp16.tensorrt", "encoder.int8.tensorrt", "head.fp16.tensorrt", "encoder.fp16.torch"} < names
    assert {name.rpartition(".")[2] for name in members} == {"onnx", "npy", "json", "safetensors"}
    assert len(list(tmp_path.glob("engines/*.plan"))) == 5 and "they have not been run" in caplog.text


@pytest.mark.parametrize("installed", [True, False])
def test_export_leaves_the_plans_to_the_first_use_only_without_tensorrt(tiny, tmp_path, monkeypatch, installed):
    monkeypatch.setattr("cattctl.exporting.tensorrt.is_present", lambda _: installed)
    command = "export", *tiny, "--target", "tensorrt", "-o", tmp_path / "m.catt"
    notices = cattctl(*command, env={"CATTCTL_CACHE": str(tmp_path)}).stderr
    assert len(list(tmp_path.glob("engines/*"))) == 2 * installed
    assert ("built where the bundle is first used" in notices) != installed
