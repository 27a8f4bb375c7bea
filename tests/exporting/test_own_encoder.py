"""A user's own ONNX file as an encoder."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from cattctl import CattctlError, Engine, UsageError, runs
from cattctl.engine.bundle.manifest import TissueRule
from cattctl.engine.tiling.tiles import open_tiles
from cattctl.exporting import onnx_file
from cattctl.exporting.converted import ConvertedEncoder
from cattctl.exporting.encoders import choose_encoder, read_norm, recorded_encoder
from cattctl.exporting.options import Options
from cattctl.exporting.parity import probe_tiles
from tests.helpers import TILE, cattctl, load

NORM = (0.7, 0.5, 0.6), (0.2, 0.3, 0.25)
KERNEL = np.random.default_rng(0).normal(size=(16, 3, 4, 4)).astype(np.float32)


def small_cnn(shape=("n", 3, 32, 32), last=None, kind=TensorProto.FLOAT, opset=17):
    """Return a convolution with pooling. Its names are those that cattctl's own graphs use."""
    axes = [0, 3, 1, 2] if shape[3] == 3 else [0, 1, 2, 3]
    nodes = [
        helper.make_node("Transpose", ["images"], ["pixels"], perm=axes),
        helper.make_node("Conv", ["pixels", "scale", "shift"], ["planes"], strides=[4, 4], doc_string="/home/ada"),
        helper.make_node("Relu", ["planes"], ["tiles"]),
        helper.make_node("GlobalAveragePool", ["tiles"], ["pooled"]),
        last or helper.make_node("Identity", ["pooled"], ["features"]),
    ]
    constants = {"scale": KERNEL, "shift": np.zeros(16, np.float32), "one_row": np.array([1, 16])}
    weights = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    given = helper.make_tensor_value_info("images", kind, shape)
    graph = helper.make_graph(nodes, "mine", [given], [helper.make_empty_tensor_value_info("features")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def saved(model, folder, **settings):
    onnx.save(model, folder / "mine.onnx", **settings)
    return folder / "mine.onnx"


def by_formula(tiles, side):
    images = ((torch.tensor(tiles) / 255 - torch.tensor(NORM[0])) / torch.tensor(NORM[1])).permute(0, 3, 1, 2)
    resized = functional.interpolate(images, side, mode="bilinear", antialias=True)
    return functional.conv2d(resized, torch.tensor(KERNEL), stride=4).relu().mean((2, 3)).numpy()


@pytest.mark.parametrize(
    ("shape", "opset", "side"),
    [(("n", 3, 32, 32), 17, 32), ((1, 3, 48, 48), 11, 48), (("n", 32, 32, 3), 17, 32), (("n", 3, "h", "w"), 17, 48)],
)
def test_its_graph_normalises_and_resizes_whatever_form_the_file_has(tmp_path, shape, opset, side):
    encoder = choose_encoder(saved(small_cnn(shape, opset=opset), tmp_path), 48, norm=NORM)
    whole = encoder.whole_graph()
    np.testing.assert_allclose(load(whole)(probe_tiles(48))["features"], by_formula(probe_tiles(48), side), atol=1e-4)
    assert b"/home/ada" not in whole.model.SerializeToString()


@pytest.mark.parametrize("is_large", [False, True])
def test_weights_beside_the_file_are_read_and_a_run_keeps_them(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 0)
    path = saved(small_cnn(), tmp_path, save_as_external_data=True, location="mine.onnx.data")
    encoder = choose_encoder(path, norm=NORM)
    fingerprint = runs.fingerprint_of(encoder)
    runs.save_weights(tmp_path / runs.ENCODER, encoder.network)
    (tmp_path / "mine.onnx.data").unlink()
    with pytest.raises(CattctlError, match=r"cannot be read from mine\.onnx\.data"):
        choose_encoder(path, norm=NORM)

    restored = recorded_encoder(fingerprint, tmp_path / runs.ENCODER)
    assert runs.fingerprint_of(restored) == fingerprint
    whole = restored.whole_graph()
    np.testing.assert_allclose(load(whole)(probe_tiles(32))["features"], by_formula(probe_tiles(32), 32), atol=1e-4)
    assert (whole.weights is not None) == is_large
    assert restored.fit(Options("m")).int8_targets == ([] if is_large else ["cpu"])


def with_weights_in(location):
    model = small_cnn()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model


def with_output(name, shape):
    model = small_cnn()
    model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return model


def with_only_tokens():
    model = with_output("tiles", ["n", 16, 8, 8])
    del model.graph.output[0]
    return model


def constant_from_a_file():
    value = with_weights_in("mine.onnx.data").graph.initializer[0]
    return small_cnn(last=helper.make_node("Constant", [], ["features"], value=value))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: small_cnn(last=helper.make_node("Own", ["pooled"], ["features"], domain="lab")), "custom operator"),
        (lambda: with_weights_in("labels.csv"), "takes weights from 'labels.csv'"),
        (lambda: with_weights_in("../other.data"), "takes weights from '../other.data'"),
        (constant_from_a_file, "names data outside"),
        (lambda: small_cnn(kind=TensorProto.UINT8), r"takes uint8 of the shape \(any, 3, 32, 32\)"),
        (lambda: small_cnn(("n", 3, 32, 64)), "must take float32 as"),
        (lambda: with_output("pooled", None), "the outputs features, pooled"),
        (with_only_tokens, "one row for each tile"),
        (lambda: small_cnn(last=helper.make_node("Reshape", ["pooled", "one_row"], ["features"])), "dynamic batch"),
        (lambda: small_cnn(last=helper.make_node("Softmax", ["pooled"], ["features"], axis=0)), "than alone"),
        (onnx.ModelProto, "damaged"),
    ],
)
def test_a_file_that_cannot_be_an_encoder_is_refused_with_the_cause(tmp_path, make, cause):
    (tmp_path / "mine.onnx").write_bytes(make().SerializeToString())
    with pytest.raises(CattctlError, match=cause):
        choose_encoder(tmp_path / "mine.onnx", norm=NORM)


def test_a_graph_that_cannot_be_quantised_says_what_to_do(tmp_path):
    model = small_cnn(last=helper.make_node("Flatten", ["pooled"], ["row"]))
    along_channels = [
        helper.make_node("Unsqueeze", ["row", "axis"], ["line"]),
        helper.make_node("Conv", ["line", "taps", "bias"], ["features"], pads=[1, 1]),
    ]
    model.graph.node.extend(along_channels)
    constants = {"axis": np.array([1]), "taps": np.ones((1, 1, 3), np.float32), "bias": np.ones(1, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    graphs = ConvertedEncoder(choose_encoder(saved(model, tmp_path), norm=NORM))
    with pytest.raises(CattctlError, match=r"mine\.onnx cannot be rewritten in INT8.*Give fp32"):
        graphs.quantised("cpu", probe_tiles(32))


def test_its_normalisation_is_never_guessed(tmp_path):
    with pytest.raises(UsageError, match=r"needs mean and std.*--mean 0\.485,0\.456,0\.406"):
        choose_encoder(saved(small_cnn(), tmp_path))
    assert read_norm("0.7, 0.5,0.6", np.array([0.2, 0.3, 0.25])) == NORM
    assert read_norm(0, "1") == ((0, 0, 0), (1, 1, 1))
    for mean, std, cause in [("124,116,104", 1, "by 255"), (0.5, None, "both"), (0, 0, "above 0"), ("a,b", 1, "'a,b'")]:
        with pytest.raises(UsageError, match=cause):
            read_norm(mean, std)


def test_a_named_encoder_keeps_a_stated_normalisation(weights):
    fingerprint = runs.fingerprint_of(choose_encoder("timm:test_resnet", TILE, weights, norm=NORM))
    assert (fingerprint.mean, fingerprint.std) == NORM
    assert runs.fingerprint_of(recorded_encoder(fingerprint, weights)) == fingerprint


def test_it_is_compared_exported_and_scored_with_once_its_file_is_gone(cohort, slide, tmp_path):
    path = saved(small_cnn(), tmp_path)
    onnx.save(small_cnn(("n", 3, 16, 16)), tmp_path / "coarse.onnx")
    (tmp_path / "labels.csv").write_text("".join((cohort / "labels.csv").read_text().splitlines(keepends=True)[:9]))
    encoders = "--extractor", tmp_path / "coarse.onnx", "--extractor", path
    tiles = "--mean", "0.7,0.5,0.6", "--std", "0.2,0.3,0.25", "--tile-size", TILE
    quick = "--arch", "mean", "--members", 1, "--folds", 2, "--threads", 1
    cattctl("compare", tmp_path / "labels.csv", "--slides", cohort, *encoders, *tiles, *quick, "-o", tmp_path / "out")
    assert runs.load_run(tmp_path / "out/coarse_mean").fingerprint.input_size == 16

    path.unlink()
    export = "export", tmp_path / "out/mine_mean", "-o", tmp_path / "m.catt"
    assert "cannot have the target torch" in cattctl(*export, "--target", "torch", status=2).stderr
    cattctl(*export, "--precision", "int8")
    with Engine(tmp_path / "m.catt", precision="fp32") as engine:
        result = engine.infer(slide, arrays=True)
        fingerprint = engine._manifest.fingerprint
    assert result.prediction == "tumour"
    with open_tiles(slide, fingerprint.tiling, TissueRule()) as opened:
        expected = by_formula(opened.read(np.arange(result.tiles)), 32)
    np.testing.assert_allclose(result.arrays.features, expected, atol=1e-4)
