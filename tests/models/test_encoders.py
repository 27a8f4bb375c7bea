"""Named encoders in their authors' layouts. Only DINOv2's and ResNet-18's real weights are downloaded."""

import copy
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed

from cattctl import CattctlError
from cattctl.models import portable
from cattctl.models.encoders import encoder as extractors
from cattctl.models.encoders import hub
from cattctl.models.encoders.catalogue import ENCODERS, IMAGENET, find_encoder
from cattctl.models.encoders.encoder import EncoderModule, build_network, load_encoder
from cattctl.models.encoders.names import choose_entry
from cattctl.models.multilabel.backbone import find_backbone
from tests.helpers import tissue

# Features, and millions of parameters as their makers count them.
SIZES = {
    "resnet18": (512, 11),
    "ctranspath": (768, 28),
    "moco-vit-s": (384, 22),
    "dinov2-small": (384, 22),
    "uni": (1024, 303),
    "uni2-h": (1536, 681),
    "virchow": (2560, 631),
    "virchow-cls": (1280, 631),
    "virchow2": (2560, 631),
    "virchow2-cls": (1280, 631),
    "h-optimus-0": (1536, 1135),
    "h-optimus-1": (1536, 1135),
    "h0-mini": (768, 86),
    "h0-mini-cls-mean": (1536, 86),
    "conch": (512, 88),  # of the 90 in its image model, the rest serve only its text model
    "conch-1.5": (768, 307),
    "hibou-b": (768, 86),
    "hibou-l": (1024, 304),
    "gpfm": (1024, 303),
    "phikon": (768, 86),
    "openmidnight": (1536, 1135),
    "prov-gigapath": (1536, 1135),
    "phikon-v2": (1024, 303),
    "midnight": (1536, 1135),
    "midnight-cls-mean": (3072, 1135),
    "kaiko-vits8": (384, 22),
    "kaiko-vits16": (384, 22),
    "kaiko-vitb8": (768, 86),
    "kaiko-vitb16": (768, 86),
    "kaiko-vitl14": (1024, 303),
    "lunit-vits8": (384, 22),
    "lunit-vits16": (384, 22),
    "clam-resnet50": (1024, 9),
    "clam-resnet50-unresized": (1024, 9),
}


def tiles(size=224):
    return torch.tensor(np.stack([tissue(size, size, seed) for seed in (0, 1)]))


def normalised(pixels, norm=IMAGENET):
    return ((pixels / 255 - torch.tensor(norm[0])) / torch.tensor(norm[1])).permute(0, 3, 1, 2)


def shrunk(monkeypatch, name, **arguments):
    small = {"embed_dim": 48, "depth": 2, "num_heads": 3, **arguments}
    monkeypatch.setitem(ENCODERS, name, replace(ENCODERS[name], arguments=ENCODERS[name].arguments | small))
    return ENCODERS[name]


@pytest.mark.parametrize("name", ENCODERS)
def test_each_named_encoder_has_its_published_size(name):
    encoder = ENCODERS[name]
    with torch.device("meta"):
        module = EncoderModule(name, encoder, build_network(encoder), encoder.tile_size, encoder.mpp)
    assert (module.width, round(sum(weight.numel() for weight in module.parameters()) / 1e6)) == SIZES[name]


def test_ctranspath_loads_from_its_authors_old_layout(tmp_path):
    network = build_network(ENCODERS["ctranspath"]).eval()
    old = {
        re.sub(r"layers\.(\d)\.downsample", lambda stage: f"layers.{int(stage[1]) - 1}.downsample", key): tensor
        for key, tensor in network.state_dict().items()
    }
    old |= {
        f"layers.0.blocks.1.{table}": torch.zeros(49, 49) for table in ("attn_mask", "attn.relative_position_index")
    }
    assert {key.split(".")[2] for key in old if key.startswith("patch_embed.proj")} == set("01346")
    torch.save({"model": old}, tmp_path / "ctranspath.pth")
    module = load_encoder("ctranspath", 224, tmp_path / "ctranspath.pth")
    torch.testing.assert_close(module(tiles()), network(normalised(tiles())), atol=1e-4, rtol=0)


def test_moco_takes_the_base_encoder_and_twelve_heads(tmp_path):
    right, wrong = (timm.create_model("vit_small_patch16_224", num_classes=0, num_heads=n).eval() for n in (12, 6))
    state = {f"module.base_encoder.{k}": v for k, v in (right.state_dict() | {"head.0.weight": torch.ones(1)}).items()}
    state |= {f"module.momentum_encoder.{k}": v.clone() for k, v in wrong.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": state}, tmp_path / "vit_small.pth.tar")
    found = load_encoder("moco-vit-s", weights=tmp_path / "vit_small.pth.tar")(tiles())
    torch.testing.assert_close(found, right(normalised(tiles())), atol=1e-4, rtol=0)
    wrong.load_state_dict(right.state_dict())
    assert not torch.allclose(found, wrong(normalised(tiles())), atol=1e-2)


def test_dinov2_gives_what_the_transformers_library_does():
    from transformers import AutoModel

    expected = AutoModel.from_pretrained("facebook/dinov2-small")(normalised(tiles())).last_hidden_state[:, 0]
    torch.testing.assert_close(load_encoder("facebook/dinov2-small")(tiles()), expected, atol=5e-4, rtol=0)


def test_midnight_s_gated_layers_and_pooling_match_the_transformers_library(tmp_path, monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    config = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.2}
    theirs = Dinov2Model(Dinov2Config(**config, use_swiglu_ffn=True, image_size=518)).eval()
    theirs.save_pretrained(tmp_path)
    encoder = shrunk(monkeypatch, "midnight-cls-mean")
    tokens = theirs(normalised(tiles(), encoder.norm)).last_hidden_state
    found = load_encoder("midnight-cls-mean", weights=tmp_path / "model.safetensors")(tiles())
    torch.testing.assert_close(found, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=5e-4, rtol=0)


def as_dinov2_names_them(state):
    """Return the weights of a transformers model with registers under the names of DINOv2's own code."""
    renamed = {name: state[f"embeddings.{name}"] for name in ("cls_token", "mask_token", "register_tokens")}
    renamed["pos_embed"] = state["embeddings.position_embeddings"]
    in_block = {"norm1": "norm1", "norm2": "norm2", "attn.proj": "attention.output.dense"}
    in_block |= {"mlp.w12": "mlp.weights_in", "mlp.w3": "mlp.weights_out"}
    for kind in ("weight", "bias"):
        renamed[f"patch_embed.proj.{kind}"] = state[f"embeddings.patch_embeddings.projection.{kind}"]
        renamed[f"norm.{kind}"] = state[f"layernorm.{kind}"]
        for block in (0, 1):
            layer = f"encoder.layer.{block}"
            renamed |= {f"blocks.{block}.{new}.{kind}": state[f"{layer}.{old}.{kind}"] for new, old in in_block.items()}
            parts = [state[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            renamed[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat(parts)
            renamed |= {f"blocks.{block}.ls{n}.gamma": state[f"{layer}.layer_scale{n}.lambda1"] for n in (1, 2)}
    return renamed


@pytest.mark.parametrize(("name", "rename"), [("hibou-b", dict), ("openmidnight", as_dinov2_names_them)])
def test_a_dinov2_with_registers_matches_the_transformers_library(tmp_path, monkeypatch, name, rename):
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    config = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.2}
    theirs = Dinov2WithRegistersModel(Dinov2WithRegistersConfig(**config, use_swiglu_ffn=True, patch_size=14)).eval()
    theirs.embeddings.register_tokens.data.normal_()
    theirs.save_pretrained(tmp_path)
    torch.save(rename(load_file(tmp_path / "model.safetensors")), tmp_path / "w.pt")
    expected = theirs(normalised(tiles(), shrunk(monkeypatch, name).norm)).pooler_output
    torch.testing.assert_close(load_encoder(name, weights=tmp_path / "w.pt")(tiles()), expected, atol=5e-4, rtol=0)


def test_phikon_matches_the_transformers_library(tmp_path, monkeypatch):
    from transformers import ViTConfig, ViTModel

    config = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.2}
    theirs = ViTModel(ViTConfig(**config, intermediate_size=192)).eval()
    theirs.save_pretrained(tmp_path)
    shrunk(monkeypatch, "phikon")
    found = load_encoder("phikon", weights=tmp_path / "model.safetensors")(tiles())
    torch.testing.assert_close(found, theirs(normalised(tiles())).last_hidden_state[:, 0], atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["conch", "conch-1.5"])
def test_conch_pools_as_pytorch_s_attention_does(tmp_path, monkeypatch, name):
    entry = shrunk(monkeypatch, name, depth=1)
    width, has_bias = entry.attention_pool.values()
    trunk = timm.create_model(entry.architecture, num_classes=0, img_size=448, **entry.arguments)
    attention = torch.nn.MultiheadAttention(width, 8, bias=has_bias, kdim=48, vdim=48, batch_first=True)
    norms = {"ln_q": torch.nn.LayerNorm(width), "ln_k": torch.nn.LayerNorm(48)}
    pool = torch.nn.ModuleDict({"attn": attention, **norms})
    pool.query = torch.nn.Parameter(torch.empty(1, width))
    tower = torch.nn.ModuleDict({"trunk": trunk, "attn_pool_contrast": pool, "ln_contrast": torch.nn.LayerNorm(width)})
    for weight in tower.eval().requires_grad_(False).parameters():
        weight.add_(0.1 * torch.randn_like(weight)) if weight is not pool.query else weight.normal_()
    small_table = torch.randn(1, 197, 48)  # as if it was stored for 224 px
    trunk.pos_embed.copy_(resample_abs_pos_embed(small_table, (28, 28), interpolation="bilinear", antialias=False))
    state = tower.state_dict() | {"trunk.pos_embed": small_table}
    if name == "conch":
        state = {f"visual.{key}": tensor for key, tensor in state.items()}
        unused = "logit_scale", "text.cls_emb", "text_decoder.ln_final.bias", "visual.proj_contrast"
        state |= dict.fromkeys([*unused, "visual.attn_pool_caption.query", "visual.ln_caption.bias"], torch.ones(1))
    else:
        parts = "q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight"
        query, key, value, out = (state.pop(f"attn_pool_contrast.attn.{part}") for part in parts)
        layers = {"to_q": query, "to_kv": torch.cat([key, value]), "to_out": out}
        state |= {f"attn_pool_contrast.{layer}.weight": weight for layer, weight in layers.items()}
    torch.save(state, tmp_path / "w.bin")

    tokens = pool.ln_k(trunk.forward_features(normalised(tiles(448), entry.norm)))
    pooled, _ = attention(pool.ln_q(pool.query).expand(2, 1, -1), tokens, tokens)
    encoder = load_encoder(name, 448, tmp_path / "w.bin")
    torch.testing.assert_close(encoder(tiles(448)), tower.ln_contrast(pooled[:, 0]), atol=5e-4, rtol=0)
    save_file(encoder.network.state_dict(), tmp_path / "kept.safetensors")
    assert load_encoder(name, 448, tmp_path / "kept.safetensors").weights_sha256() == encoder.weights_sha256()


def test_the_names_that_other_tools_use_are_known():
    known = {
        "uni_v1": "uni",
        "uni_v2": "uni2-h",
        "uni2": "uni2-h",
        "gigapath": "prov-gigapath",
        "hibou_l": "hibou-l",
        "hoptimus0": "h-optimus-0",
        "resnet50": "clam-resnet50",
        "conch_v1": "conch",
        "conch_v15": "conch-1.5",
        "conch1_5": "conch-1.5",
        "phikon_v2": "phikon-v2",
        "midnight12k": "midnight",
        "H0_mini": "h0-mini",
        "timm:hf-hub:paige-ai/Virchow2": "virchow2",
        "hf_hub:MahmoodLab/uni": "uni",
    }
    assert {name: choose_entry(name)[0] for name in known} == known
    assert find_backbone("resnet50")[0] == "timm:resnet50"


def hub_copy(folder, **changes):
    """Write a small timm repository, with a setting that the weights' shapes do not show, and return its model."""
    arguments = {"embed_dim": 48, "depth": 1, "num_heads": 4}
    pixels = {"mean": [0.6, 0.5, 0.7], "std": [0.2] * 3, "input_size": [3, 32, 32], "fixed_input_size": True}
    config = {"architecture": "vit_small_patch16_224", "model_args": arguments, "pretrained_cfg": pixels}
    (folder / "config.json").write_text(json.dumps(config | changes))
    network = timm.create_model(config["architecture"], num_classes=5, img_size=32, **arguments).eval()
    network.blocks[0].attn.qkv.weight.data.normal_()
    save_file(network.state_dict(), folder / "model.safetensors")
    return network


def test_a_hub_model_is_built_from_its_settings_and_again_without_them(tmp_path, monkeypatch):
    network = hub_copy(tmp_path)
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    encoder = load_encoder("timm:hf-hub:lab/vit@v2", 32)
    images = normalised(tiles(32), ([0.6, 0.5, 0.7], [0.2] * 3))
    expected = network.forward_head(network.forward_features(images), pre_logits=True)
    torch.testing.assert_close(encoder(tiles(32)), expected, atol=1e-4, rtol=0)

    rebuilt = portable.unpack(portable.describe(encoder), portable.pack_weights(encoder))
    beside = load_encoder("timm:hf-hub:lab/vit", 32, tmp_path / "model.safetensors")
    assert torch.equal(rebuilt(tiles(32)), encoder(tiles(32))) and torch.equal(beside(tiles(32)), encoder(tiles(32)))
    assert asked == [("lab/vit", "config.json", "v2"), ("lab/vit", "model.safetensors", "v2")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "hf-hub:other/model"}, "no architecture.*runs no code"),
        ({"pretrained_cfg": {}}, "has no 'mean'"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "it sets checkpoint_path"),
        ({"model_args": {"wings": 2}}, "cannot build"),
    ],
)
def test_a_hub_model_that_is_not_plain_timm_is_refused(tmp_path, changes, cause):
    hub_copy(tmp_path, **changes)
    with pytest.raises(CattctlError, match=cause):
        load_encoder("timm:hf-hub:lab/vit", weights=tmp_path / "model.safetensors")


def test_a_real_hub_model_gives_what_timm_does():
    theirs = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    ours = load_encoder("timm:hf-hub:timm/resnet18.a1_in1k@main", 64)
    assert ours.entry.is_described
    torch.testing.assert_close(ours(tiles(64)), theirs(normalised(tiles(64))), atol=1e-4, rtol=0)


def test_virchow2_leaves_its_registers_out_of_the_mean(tmp_path, monkeypatch):
    encoder = shrunk(monkeypatch, "virchow2", mlp_ratio=4)
    theirs = timm.create_model(encoder.architecture, num_classes=0, global_pool="", **encoder.arguments).eval()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    tokens, ours = (
        theirs(normalised(tiles())),
        load_encoder("paige-ai/Virchow2", weights=tmp_path / "pytorch_model.bin"),
    )
    torch.testing.assert_close(ours(tiles()), torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1), atol=1e-4, rtol=0)


def test_a_vit_stored_at_518_px_gives_what_timm_does_at_224(tmp_path, monkeypatch):
    encoder = shrunk(monkeypatch, "kaiko-vitl14")
    theirs = timm.create_model(encoder.architecture, num_classes=0, dynamic_img_size=True, **encoder.arguments).eval()
    for name, weight in theirs.state_dict().items():
        weight.normal_() if name.endswith(("gamma", "pos_embed")) else None
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    found = load_encoder("kaiko-vitl14", 224, tmp_path / "w.safetensors")(tiles())
    torch.testing.assert_close(found, theirs(normalised(tiles(), encoder.norm)), atol=1e-4, rtol=0)


def test_clam_s_resnet_stops_after_its_third_stage(tmp_path):
    whole = timm.create_model("resnet50", zero_init_last=False).eval()
    save_file(whole.state_dict(), tmp_path / "w.safetensors")
    expected = whole.forward_intermediates(normalised(tiles(64)), indices=[3], intermediates_only=True)[0].mean((2, 3))
    found = load_encoder("clam-resnet50-unresized", 64, tmp_path / "w.safetensors")(tiles(64))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "size", "theirs"),
    [
        ("bilinear", 256, lambda image: image.resize((224, 224), Image.Resampling.BILINEAR)),
        ("bicubic", 96, lambda image: image.resize((224, 224), Image.Resampling.BICUBIC)),
        (
            "bicubic-crop",
            512,
            lambda image: image.resize((256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240)),
        ),
    ],
)
def test_resizing_is_pillow_s(method, size, theirs):
    plane, matrix = tissue(size, size)[..., 1].astype(np.float32), extractors._resizer(size, 224, method).numpy()
    np.testing.assert_allclose(matrix @ plane @ matrix.T, theirs(Image.fromarray(plane)), atol=0.01)


def test_the_weights_hash_follows_the_tensors_and_not_the_file(weights, tmp_path):
    first = load_encoder("timm:test_resnet", 64, weights)
    state = {f"module.{name}": tensor for name, tensor in first.network.state_dict().items()}
    torch.save({"state_dict": state | {"module.fc.weight": torch.ones(3)}}, tmp_path / "same.pth")
    assert load_encoder("timm:test_resnet", 64, tmp_path / "same.pth").weights_sha256() == first.weights_sha256()
    changed = copy.deepcopy(first)
    next(changed.parameters()).view(-1)[0] += 1e-3
    assert changed.weights_sha256() != first.weights_sha256()


def test_a_timm_model_is_normalised_as_it_expects(weights):
    module, config = load_encoder("timm:test_resnet", 64, weights), timm.get_pretrained_cfg("test_resnet")
    torch.testing.assert_close(module(tiles(64)), module.network(normalised(tiles(64), (config.mean, config.std))))


def test_what_cannot_be_loaded_says_what_to_do(weights, tmp_path, monkeypatch):
    def refused(*_, **__):
        raise OSError("403")

    monkeypatch.setattr(hub, "hf_hub_download", refused)
    torch.save({"weight": print}, tmp_path / "code.pth")
    for name, file, cause in (
        ("resnet19", None, "no encoder.*uni2-h"),
        ("timm:resnet18.nothing", None, "no encoder"),
        ("resnet18", weights, "does not fit resnet18 .missing: "),
        ("resnet18", tmp_path / "code.pth", "plain weights"),
        ("UNI", None, "gated: ask for access at https://huggingface.co/MahmoodLab/UNI.*HF_TOKEN.*--weights"),
        ("timm:hf-hub:owner/name", None, "Check the name.*huggingface.co/owner/name,.*config.json"),
        ("ctranspath", None, "TransPath.*non-commercial.*--weights"),
    ):
        with pytest.raises(CattctlError, match=cause):
            load_encoder(name, 64, file)
    assert find_encoder("MahmoodLab/UNI2-h")[0] == "uni2-h"
