import copy
import itertools

import numpy as np
import pytest
import timm
import torch

from cattctl import CattctlError
from cattctl.engine.backends import open_backend
from cattctl.export.convert import head_graph
from cattctl.models.aggregator import Graft
from cattctl.models.extractors import load_extractor
from cattctl.models.head import FoldedHead, Head, HeadSpec

PUBLISHED_NAMES = {
    "instance": "i_classifier.fc.0",
    "query_in": "b_classifier.q.0",
    "query_out": "b_classifier.q.2",
    "classifier": "b_classifier.fcc",
}
# Tiles: logits, critical tiles, strongest instance logits.
DSMIL_VECTORS = {
    "c16": {
        1: ([-2.533538], [0], [0.204229]),
        7: ([-0.767782], [4], [1.252544]),
        1000: ([-0.024229], [424], [3.272039]),
    },
    "tcga": {
        1: ([-0.370305, -0.471427], [0, 0], [-0.860857, 0.112455]),
        7: ([0.348611, -0.159788], [6, 5], [2.039734, 0.735003]),
        1000: ([0.023613, -0.065127], [288, 736], [3.105238, 3.657202]),
    },
}
CATT_VECTORS = {
    Graft(16, "add"): [0.274703, -0.245814],
    Graft(16, "concat"): [0.274703, -0.245814],
    Graft(16, "sub"): [-0.227477, 0.115560],
    Graft(16, "add", "mean"): [0.312680, -0.244848],
    Graft(16, "add", "critical"): [0.367692, -1.344560],
    Graft(16, "add", shared=True): [0.079756, -0.278716],
}
GRAFTS = [None] + [
    Graft(5, *choice)
    for choice in itertools.product(("concat", "add", "sub"), ("host", "mean", "critical"), (False, True))
]


def bag(tiles, width=512):
    return np.random.default_rng(0).standard_normal((tiles, width)).astype(np.float32)


def published(data, name, graft=None):
    weights = torch.load(data / f"checkpoints/{name}_aggregator.pth", "cpu", weights_only=True)
    state = {
        f"{ours}.{part}": weights[f"{theirs}.{part}"]
        for ours, theirs in PUBLISHED_NAMES.items()
        for part in ("weight", "bias")
    }
    copies = 2 if graft and graft.combine == "concat" else 1
    state["classifier.weight"] = state["classifier.weight"].repeat(1, 1, copies).flatten(1)
    if graft:
        rng = np.random.default_rng(2)
        state["catt.dictionary"] = torch.tensor(rng.standard_normal((16, 512)))
        for matrix in () if graft.shared else ("w_q", "w_k", "w_v"):
            state[f"catt.{matrix}"] = torch.tensor(rng.standard_normal((512, 512)) / 512**0.5)
    head = Head(HeadSpec("dsmil", 512, len(state["instance.bias"]), graft, link="sigmoid"))
    head.members[0].load_state_dict(state)
    return head.eval().requires_grad_(False)


def exported(head):
    return open_backend("cpu", "cpu", 1).load(head_graph(head).SerializeToString())


def random_head(graft, outputs=3):
    torch.manual_seed(0)
    head = Head(HeadSpec("dsmil", 24, outputs, graft, members=2, average=True)).eval().requires_grad_(False)
    head.mean, head.std = torch.randn(24), torch.rand(24) + 0.5
    for member in head.members if graft else ():
        member.catt.dictionary.normal_()
    return head


@pytest.mark.parametrize("name", DSMIL_VECTORS)
def test_dsmil_vectors(data, name):
    head = published(data, name)
    graph = exported(head)
    for tiles, (logits, critical, strongest) in DSMIL_VECTORS[name].items():
        (found,), outputs = head.member_logits(torch.tensor(bag(tiles))), graph(bag(tiles))
        assert found.bag[0].tolist() == pytest.approx(logits, abs=1e-5)
        assert found.instance[0].tolist() == pytest.approx(strongest, abs=1e-5)
        assert outputs["logits"][0] == pytest.approx(logits, abs=1e-5)
        assert outputs["critical"][0].tolist() == critical
        assert outputs["probabilities"][-1] == pytest.approx(1 / (1 + np.exp(-logits[-1])), abs=1e-5)


@pytest.mark.parametrize("graft", CATT_VECTORS, ids=str)
def test_catt_vectors(data, graft):
    head, expected = published(data, "tcga", graft), pytest.approx(CATT_VECTORS[graft], abs=1e-5)
    assert head.member_logits(torch.tensor(bag(1000)))[0].bag[0].tolist() == expected
    assert exported(head)(bag(1000))["logits"][0] == expected


@pytest.mark.parametrize("graft", GRAFTS, ids=str)
def test_folding_keeps_the_scores_and_evidence_adds_up_to_them(graft):
    head, features = random_head(graft), torch.tensor(bag(9, 24))
    outputs = FoldedHead(head)(features)
    torch.testing.assert_close(outputs["probabilities"], head(features))
    logits = torch.cat(
        [found.bag - m.classifier.bias for found, m in zip(head.member_logits(features), head.members, strict=True)]
    )
    torch.testing.assert_close(outputs["evidence"].sum(0), logits.mean(0) - logits.mean())
    if graft:
        torch.testing.assert_close(outputs["dictionary"].sum(1), torch.ones(3))


@pytest.mark.parametrize("graft", GRAFTS, ids=str)
def test_padding_changes_nothing(graft):
    member, features = random_head(graft).members[0], torch.tensor(bag(9, 24))[None]
    padded = torch.cat([features[:, :4], 50 * features[:, 4:]], 1)
    torch.testing.assert_close(member(padded, torch.arange(9)[None] >= 4), member(features[:, :4]))


def test_the_graph_holds_neither_the_dictionary_nor_a_path_of_this_machine():
    graph = head_graph(random_head(Graft(5)))
    assert [24, 24] not in [list(tensor.dims) for tensor in graph.graph.initializer]
    assert b"dsmil.py" not in graph.SerializeToString()


def test_the_weights_hash_follows_the_tensors_and_not_the_file(weights, tmp_path):
    first = load_extractor("timm:test_resnet", 64, weights)
    state = {f"module.{name}": tensor for name, tensor in first.network.state_dict().items()}
    torch.save({"state_dict": state | {"module.fc.weight": torch.ones(3)}}, tmp_path / "same.pth")
    assert load_extractor("timm:test_resnet", 64, tmp_path / "same.pth").weights_sha256() == first.weights_sha256()
    changed = copy.deepcopy(first)
    next(changed.parameters()).view(-1)[0] += 1e-3
    assert changed.weights_sha256() != first.weights_sha256()


def test_an_extractor_normalises_as_its_network_expects(weights):
    extractor, tiles = (
        load_extractor("timm:test_resnet", 64, weights),
        torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8),
    )
    config = timm.get_pretrained_cfg("test_resnet")
    images = (tiles / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)
    torch.testing.assert_close(extractor(tiles), extractor.network(images.permute(0, 3, 1, 2)))


def test_wrong_names_and_weights_are_refused(weights, tmp_path):
    torch.save({"weight": print}, tmp_path / "code.pth")
    for name, file, cause in (
        ("resnet19", None, "no extractor"),
        ("timm:nothing", None, "no extractor"),
        ("resnet18", weights, "does not fit"),
        ("resnet18", tmp_path / "code.pth", "plain weights"),
    ):
        with pytest.raises(CattctlError, match=cause):
            load_extractor(name, 64, file)
