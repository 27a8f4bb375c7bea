"""Imported heads against the figures that their authors' code gives."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

from cattctl import CattctlError, Engine
from cattctl.exporting.convert import head_graph
from cattctl.models.aggregators.causal_branches import CausalBranch
from cattctl.models.head import FoldedHead, HeadModule
from cattctl.models.importers import Unstated, import_head
from tests import checkpoints
from tests.helpers import cattctl, codes, load, random_bag

# Tiles: logits, critical tiles, strongest instance logits, largest attention, and its tile.
DSMIL_VECTORS = {
    "c16": {
        1: ([-2.533538], [0], [0.204229], [1], [0]),
        7: ([-0.767782], [4], [1.252544], [0.143469], [3]),
        1000: ([-0.024229], [424], [3.272039], [0.001047], [877]),
    },
    "tcga": {
        1: ([-0.370305, -0.471427], [0, 0], [-0.860857, 0.112455], [1, 1], [0, 0]),
        7: ([0.348611, -0.159788], [6, 5], [2.039734, 0.735003], [0.335706, 0.228636], [0, 0]),
        1000: ([0.023613, -0.065127], [288, 736], [3.105238, 3.657202], [0.011635, 0.014859], [527, 527]),
    },
}
CATT_VECTORS = {
    CausalBranch(16, "add"): [0.274703, -0.245814],
    CausalBranch(16, "concat"): [0.274703, -0.245814],
    CausalBranch(16, "sub"): [-0.227477, 0.115560],
    CausalBranch(16, "add", "mean"): [0.312680, -0.244848],
    CausalBranch(16, "add", "critical"): [0.367692, -1.344560],
    CausalBranch(16, "add", shared=True): [0.079756, -0.278716],
}
CLAM_VECTORS = {
    1: {1000: [-0.319791, 0.724304], 7: [-0.463846, 0.490114]},
    2: {1000: [-0.249354, 0.877088], 7: [-0.547719, 0.576158]},
}
# A negative size is that bag reversed.
TRANSMIL_VECTORS = {
    "last": {1000: [0.424915, 1.213060], 7: [0.720142, 1.004137], -1000: [-0.345491, -0.075383]},
    "first": {1000: [-0.930395, 0.237903], 7: [-0.515325, 0.695216]},
}


def logits_of(head, bag):
    return head.member_logits(torch.tensor(bag))[0].bag[0].tolist()


def assert_vectors(head, vectors):
    graph = load(head_graph(head))
    for tiles, logits in vectors.items():
        bag = random_bag(abs(tiles), head.spec.width)[:: np.sign(tiles)].copy()
        assert logits_of(head, bag) == pytest.approx(logits, abs=1e-5)
        assert graph(bag)["logits"][0] == pytest.approx(logits, abs=1e-5)
    one = random_bag(1, head.spec.width)
    assert graph(one)["logits"][0] == pytest.approx(logits_of(head, one), abs=1e-5)
    return graph


@pytest.mark.parametrize("name", DSMIL_VECTORS)
def test_dsmil_vectors(data, name):
    head = import_head(data / f"checkpoints/{name}_aggregator.pth", Unstated())
    graph = assert_vectors(head, {tiles: vector[0] for tiles, vector in DSMIL_VECTORS[name].items()})
    for tiles, (_, critical, strongest, attention, attended) in DSMIL_VECTORS[name].items():
        bag = torch.tensor(random_bag(tiles, 512))
        assert head.member_logits(bag)[0].instance[0].tolist() == pytest.approx(strongest, abs=1e-5)
        assert graph(bag.numpy())["critical"][0].tolist() == critical
        queries = head.members[0].query(bag)
        found = (queries[critical] @ queries.T / 128**0.5).softmax(1).max(1)
        assert (found.values.tolist(), found.indices.tolist()) == (pytest.approx(attention, abs=1e-5), attended)


@pytest.mark.parametrize("branch", CATT_VECTORS, ids=str)
def test_catt_vectors(data, branch):
    plain, rng = import_head(data / "checkpoints/tcga_aggregator.pth", Unstated()), np.random.default_rng(2)
    state = plain.members[0].state_dict() | {"catt.dictionary": torch.tensor(rng.standard_normal((16, 512)))}
    for matrix in () if branch.shared else ("w_q", "w_k", "w_v"):
        state[f"catt.{matrix}"] = torch.tensor(rng.standard_normal((512, 512)) / 512**0.5)
    if branch.combine == "concat":
        state["classifier.weight"] = state["classifier.weight"].view(2, 2, 512).repeat(1, 1, 2).flatten(1)
    head = HeadModule(replace(plain.spec, graft=branch))
    head.members[0].load_state_dict(state)
    assert_vectors(head, {1000: CATT_VECTORS[branch]})


@pytest.mark.parametrize("rows", CLAM_VECTORS)
def test_clam_vectors(tmp_path, rows):
    assert_vectors(import_head(checkpoints.clam(tmp_path / "s.pt", rows=rows), Unstated()), CLAM_VECTORS[rows])


@pytest.mark.parametrize("keep", TRANSMIL_VECTORS)
def test_transmil_vectors(tmp_path, keep):
    assert_vectors(import_head(checkpoints.transmil(tmp_path / "t.pt"), Unstated(keep)), TRANSMIL_VECTORS[keep])


def layer(state, name):
    return lambda x: linear(x, state[f"{name}.weight"], state[f"{name}.bias"])


def assert_logits(head, bag, expected):
    torch.testing.assert_close(head.member_logits(bag)[0].bag[0], expected)
    torch.testing.assert_close(FoldedHead(head)(bag)["logits"][0], expected)


@pytest.mark.parametrize(
    ("layers", "value_relu", "relu"),
    [(("q.0", "q.2", "v.1"), False, True), (("lin.0", "q.0", "v.1"), False, False)]
    + [(("q", "v.1"), relu, relu) for relu in (False, True)],
)
def test_every_released_form_of_dsmil(tmp_path, layers, value_relu, relu):
    state, bag = torch.load(path := checkpoints.dsmil(tmp_path / "d.pth", 20, *layers)), torch.tensor(random_bag(9, 20))
    part = {name: layer(state, f"b_classifier.{name}") for name in layers}
    x = part["lin.0"](bag).relu() if "lin.0" in part else bag
    queries = part["q"](x) if "q" in part else (part["q.2"](part["q.0"](x).relu()) if relu else part["q.0"](x)).tanh()
    attention = (queries @ queries[layer(state, "i_classifier.fc.0")(bag).argmax(0)].T / 128**0.5).softmax(0)
    pooled = attention.T @ (part["v.1"](x).relu() if relu else part["v.1"](x))
    expected = (state["b_classifier.fcc.weight"] * pooled).sum((1, 2)) + state["b_classifier.fcc.bias"]
    assert_logits(import_head(path, Unstated(value_relu=value_relu)), bag, expected)


@pytest.mark.parametrize(("net", "last"), [("attention_net.2", 2), ("attention_net.3", 3)])
def test_a_big_ungated_clam_inside_a_training_script_s_wrappers(tmp_path, net, last):
    state, bag = torch.load(checkpoints.clam(tmp_path / "c.pt", 20, 1, 384, net, last)), torch.tensor(random_bag(9, 20))
    extras = {"instance_classifiers.0.weight": torch.ones(2, 512), "instance_loss_fn.labels": torch.arange(2)}
    torch.save(
        {"epoch": 3, "state_dict": {f"model.module.{k}": v for k, v in (state | extras).items()}}, tmp_path / "c.pt"
    )
    x = layer(state, "attention_net.0")(bag).relu()
    attention = layer(state, f"{net}.module.{last}")(layer(state, f"{net}.module.0")(x).tanh()).softmax(0)
    assert_logits(import_head(tmp_path / "c.pt", Unstated()), bag, layer(state, "classifiers")(attention.T @ x)[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state | {"extra.weight": torch.ones(1)}, "unknown: extra"),
        (
            lambda state: {k: v for k, v in state.items() if "attention_b" not in k},
            "missing: attention_net.3.attention_b.0",
        ),
        (
            lambda state: state | {"classifiers.weight": torch.ones(2, 9)},
            r"classifiers.weight is \(2, 9\), not \(2, 512\)",
        ),
        (lambda state: state | {"classifiers.bias": torch.full((2,), torch.nan)}, "NaN or infinity in: classifiers"),
        (
            lambda state: {"fc.weight": torch.ones(1)},
            "not a DSMIL, CLAM, MIL-Lab ABMIL or TransMIL checkpoint: it holds fc",
        ),
        (lambda state: torch.nn.Linear(1, 1), "plain weights"),
        (lambda state: [1, 2], "plain weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path, change, cause):
    torch.save(change(torch.load(checkpoints.clam(path := tmp_path / "c.pt", 20))), path)
    with pytest.raises(CattctlError, match=cause):
        import_head(path, Unstated())


@pytest.mark.parametrize(("gated", "depth", "heads"), [(True, 1, 1), (False, 2, 3)])
def test_mil_lab_s_abmil_gives_the_logits_of_its_formula(tmp_path, gated, depth, heads):
    embedding = {f"patch_embed.{3 * layer}": (16, 16 if layer else 20) for layer in range(depth)}
    content, score = ("attention_a.0", "attention_c") if gated else ("module.0", "module.3")
    attention = {content: (8, 16), score: (heads, 8)} | ({"attention_b.0": (8, 16)} if gated else {})
    shapes = embedding | {f"global_attn.{name}": shape for name, shape in attention.items()}
    shapes = {f"model.{name}": shape for name, shape in (shapes | {"classifier": (3, 16 * heads)}).items()}
    state = torch.load(checkpoints.seeded(tmp_path / "m.pt", shapes))

    def through(name, rows):
        return linear(rows, state[f"model.{name}.weight"], state[f"model.{name}.bias"])

    bag = values = torch.tensor(random_bag(9, 20))
    for name in embedding:
        values = through(name, values).relu()
    hidden = through(f"global_attn.{content}", values).tanh()
    if gated:
        hidden *= through("global_attn.attention_b.0", values).sigmoid()
    expected = through("classifier", (through(f"global_attn.{score}", hidden).T.softmax(1) @ values).flatten())
    head = import_head(tmp_path / "m.pt", Unstated())
    torch.testing.assert_close(head(bag), expected.softmax(0))
    torch.testing.assert_close(FoldedHead(head)(bag)["logits"][0], expected)

    torch.save({key: value for key, value in state.items() if "classifier" not in key}, tmp_path / "feather.pt")
    with pytest.raises(CattctlError, match="no classifier, as FEATHER"):
        import_head(tmp_path / "feather.pt", Unstated())


class Dict(dict):
    """It is pickled as addict's is: with its items as arguments, as items, and as its own state."""

    __module__ = "addict.addict"

    def __getnewargs__(self):
        return tuple(self.items())

    def __getstate__(self):
        return self


def test_transmil_s_own_checkpoint_is_read_without_the_classes_of_its_settings(tmp_path):
    plain = checkpoints.transmil(tmp_path / "plain.pt", 20)
    settings = {"model": Dict(name="TransMIL", n_classes=2), "data": Dict(train=Dict(batch=1)), "log": Path("logs/0")}
    state = {f"model.{key}": tensor for key, tensor in torch.load(plain).items()}
    with pytest.MonkeyPatch.context() as patch:
        for module in ("addict", "addict.addict"):
            patch.setitem(sys.modules, module, SimpleNamespace(Dict=Dict))
        torch.save({"epoch": 3, "state_dict": state, "hyper_parameters": settings}, tmp_path / "last.ckpt")
    found, expected = (import_head(path, Unstated(keep="first")) for path in (tmp_path / "last.ckpt", plain))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    with pytest.raises(pickle.UnpicklingError, match="addict"):  # the stand-ins are gone again
        torch.load(tmp_path / "last.ckpt", weights_only=True)


def test_import_asks_for_what_a_checkpoint_does_not_say(tmp_path, tiny):
    command = "import", checkpoints.transmil(tmp_path / "t.pt", 20), "-o", tmp_path / "run", "--classes"
    assert "--keep first for 0.0.9" in cattctl(*command, "a,b", status=1).stderr
    assert "classes (--classes) names 3" in cattctl(*command, "a,b,c", "--keep", "last", status=1).stderr
    assert "tile_size (--tile-size) and mpp (--mpp)" in cattctl(*command, "a,b", *tiny, status=2).stderr
    assert "takes 20 features" in cattctl(*command, "a,b", "--keep", "last", *tiny, "--mpp", 1, status=1).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "classes", "thresholds", "call", "doubts"),
    [
        ("c16", "normal,tumour", "0.528270", "normal", []),
        ("c16", "normal,tumour", "0.3", "tumour", ["uncertain"]),
        ("tcga", "LUAD,LUSC", "0.457982,0.582730", "LUAD", ["uncertain"]),
        ("tcga", "LUAD,LUSC", "0.9,0.6", "LUSC", ["uncertain"]),
    ],
)
def test_the_published_checkpoints_import_export_and_infer(data, tmp_path, name, classes, thresholds, call, doubts):
    checkpoint = data / f"checkpoints/{name}_aggregator.pth"
    cattctl("import", checkpoint, "--classes", classes, "--thresholds", thresholds, "-o", tmp_path)
    cattctl("export", tmp_path, "-o", tmp_path / "m.catt")
    np.save(tmp_path / "bag.npy", random_bag(7, 512))
    with Engine(tmp_path / "m.catt") as engine:
        result = engine.infer(tmp_path / "bag.npy")
    assert (result.status, result.prediction, codes(result)) == ("review", call, ["unverified_features", *doubts])
    logit = DSMIL_VECTORS[name][7][0][-1]
    assert list(result.probabilities.values())[-1] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5)
    assert json.loads((tmp_path / "run.json").read_text())["imported"]


def test_the_untrained_checkpoint_is_refused(data, tmp_path):
    done = cattctl("import", data / "checkpoints/init.pth", "--classes", "a,b", "-o", tmp_path, status=1)
    assert "not a trained DSMIL model: i_classifier.fc and b_classifier.fcc are missing" in done.stderr
