"""Other tools' names and tile widths, against what a model knows of its own features."""

from dataclasses import replace
from pathlib import Path

import pytest

from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.manifest import Claim, Tiling
from cattctl.engine.features.bag import Bag
from cattctl.engine.features.compatibility import find_problem, fits_tiles, require_match
from cattctl.engine.features.origin import Origin
from cattctl.errors import Rejected
from tests.helpers import random_bag


@pytest.fixture(scope="module")
def manifest():
    with Bundle(Path(__file__).parents[2] / "stored/bundle-5/slide.catt") as bundle:
        return bundle.manifest


def verdict(claim, manifest):
    bag = Bag(random_bag(2, manifest.width), claim=claim)
    try:
        require_match(bag, manifest)
    except Rejected:
        return "rejected"
    return "review" if find_problem(bag, manifest) else "ok"


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ("mahmood-uni-77ffbca1-0a1b2c3d", "uni", "review"),
        ("xiyuewang-ctranspath-7c998680-0a1b2c3d", "ctranspath", "review"),
        ("STAMP-extract-001_01-10-2023_xiyuewang-ctranspath-7c998680", "ctranspath", "review"),
        ("STAMP-extract-1.0.3_15-04-2024_mahmood-uni-56ef09b4", "uni", "review"),
        ("chief-ctranspath", "ctranspath", "review"),
        ("mahmood-conch1_5", "conch-1.5", "review"),
        ("conch_v15", "conch-1.5", "review"),
        ("conch_v1", "conch", "review"),
        ("resnet50", "timm:resnet50.tv_in1k", "review"),
        ("uni", "mine.onnx", "review"),
        ("conch_v15", "conch", "rejected"),
        ("phikon_v2", "phikon", "rejected"),
        ("mahmood-uni-77ffbca1-0a1b2c3d", "uni2-h", "rejected"),
    ],
)
def test_a_name_is_rejected_only_if_it_is_another_encoder_s(manifest, theirs, ours, expected):
    named = replace(manifest, fingerprint=replace(manifest.fingerprint, extractor=ours))
    assert verdict(Claim("STAMP", theirs), named) == expected


def test_another_tool_s_features_and_normalised_ones_never_pass_for_each_other(manifest):
    as_scanned = manifest.fingerprint
    normalised = replace(as_scanned, tiling=replace(as_scanned.tiling, normalised=True))
    claim = Claim("STAMP", as_scanned.extractor)
    assert verdict(claim, manifest) == "review"
    assert verdict(claim, replace(manifest, fingerprint=normalised)) == "rejected"
    assert verdict(None, replace(manifest, fingerprint=normalised)) == "review"

    ours = Bag(random_bag(2, manifest.width), origin=Origin(normalised, manifest.tissue, "fp32", ""))
    with pytest.raises(Rejected, match="stain normalised"):
        require_match(ours, replace(manifest, fingerprint=None, kind="features", claim=claim))


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [("ctranspath", "ok"), ("xiyuewang-ctranspath-7c998680-0a1b2c3d", "review"), ("chief-ctranspath", "rejected")],
)
def test_another_version_of_the_same_tool_needs_review(manifest, theirs, expected):
    from_stamp = replace(manifest, fingerprint=None, kind="features", claim=Claim("STAMP", "ctranspath"))
    assert verdict(Claim("STAMP", theirs), from_stamp) == expected


def test_only_trident_s_width_is_nominal():
    assert fits_tiles(Claim("TRIDENT", "uni_v1", 128), Tiling(256, 0.35))
    assert not fits_tiles(Claim("STAMP", "uni", 128), Tiling(256, 0.35))
    assert not fits_tiles(Claim("TRIDENT", "uni_v1", 128), Tiling(224, 0.5))
    assert not fits_tiles(Claim("TRIDENT", "uni_v1", 128), Tiling(256, 0.25))
