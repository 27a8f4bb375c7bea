"""A bag that is given as an array, and the embedding that comes back."""

import numpy as np
import pytest
import torch

from cattctl import Engine, Panel, Request
from cattctl.models.head import FoldedHead, HeadModule, HeadSpec
from tests.helpers import codes, random_bag, renamed


@pytest.fixture(scope="module")
def of_slide(engine, slide):
    return engine.infer(slide, arrays=True)


def test_an_array_is_scored_as_its_file_is(engine, of_slide, tmp_path):
    features = of_slide.arrays.features
    np.save(tmp_path / "bag.npy", features)
    sources = [tmp_path / "bag.npy", features, torch.tensor(features)[None], Request(features[::-1], name="back")]
    sources.append(Request(torch.tensor(features), name="tensor"))
    results = list(engine.infer_many(sources, output=tmp_path / "out", arrays=True))
    assert [result.slide for result in results] == ["bag", "bag (2)", "bag (3)", "back", "tensor"]
    for result in results:
        assert codes(result) == ["unverified_features"]
        assert result.probabilities == pytest.approx(of_slide.probabilities, abs=1e-5)
        np.testing.assert_allclose(result.arrays.embedding, of_slide.arrays.embedding, atol=1e-5)
        assert (tmp_path / "out" / result.slide / "result.json").is_file()


def test_each_model_of_a_panel_scores_an_array(bundle, of_slide, tmp_path):
    with Panel(renamed(bundle, tmp_path, "one", "two"), precision="fp32") as panel:
        results = panel.infer(of_slide.arrays.features)
    assert [result.prediction for result in results.values()] == [of_slide.prediction] * 2


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda bag: bag[:, 1:], "feature_mismatch"),
        (lambda bag: bag * np.nan, "not_finite"),
        (lambda bag: bag[:0], "no_tissue"),
        (lambda bag: bag[0], "wrong_input"),
        (lambda bag: np.stack([bag, bag]), "wrong_input"),
        (lambda bag: bag.astype(int), "wrong_input"),
    ],
)
def test_an_array_that_is_no_bag_is_rejected(engine, of_slide, change, code):
    result = engine.infer(change(of_slide.arrays.features))
    assert (result.status, codes(result)) == ("rejected", [code])


def test_the_embedding_weighs_the_features_by_attention(of_slide):
    arrays = of_slide.arrays
    assert arrays.attention.min() > 0 and arrays.attention.max() > 1.05 * arrays.attention.min()
    np.testing.assert_allclose(arrays.embedding, np.average(arrays.features, 0, arrays.attention), atol=1e-5)


@pytest.mark.parametrize("host", ["mean", "dsmil"])
def test_the_embedding_is_what_the_members_pool(host):
    head = HeadModule(HeadSpec(host, 12, 3, members=2))
    bag = torch.tensor(random_bag(9, 12))
    pooled = torch.cat([logits.pooled[0] for logits in head.member_logits(bag)])
    torch.testing.assert_close(FoldedHead(head)(bag)["attention"] @ bag, pooled.mean(0))


def test_a_bundle_of_the_last_release_has_no_embedding(request):
    stored = request.config.rootpath / "tests/stored"
    with Engine(stored / "bundle-4/features.catt") as engine:
        arrays = engine.infer(np.load(stored / "inputs/bag.npy"), arrays=True).arrays
    assert (arrays.attention, arrays.embedding) == (None, None)
