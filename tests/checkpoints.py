"""Checkpoints in their authors' layouts, with the seeded weights of the test vectors."""

import numpy as np
import torch


def seeded(path, shapes, bare=()):
    """Each layer has a weight and a bias, except those in `bare`, which are tensors by that name."""
    shapes = {
        key: shape[:1] if key.endswith("bias") else shape
        for name, shape in shapes.items()
        for key in ([name] if name in bare else [f"{name}.weight", f"{name}.bias"])
    }
    rng, state = np.random.default_rng(1), {}
    for key, shape in sorted(shapes.items()):
        x = rng.standard_normal(shape)
        scaled = x / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1 * x + key.endswith("weight")
        state[key] = torch.tensor(scaled, dtype=torch.float32)
    torch.save(state, path)
    return path


def clam(path, width=1024, rows=1, hidden=256, net="attention_net.3", ungated=None):
    gated = {"attention_a.0": (hidden, 512), "attention_b.0": (hidden, 512), "attention_c": (rows, hidden)}
    attention = {"module.0": (hidden, 512), f"module.{ungated}": (rows, hidden)} if ungated else gated
    classifiers = {f"classifiers.{row}": (1, 512) for row in range(rows)} if rows > 1 else {"classifiers": (2, 512)}
    return seeded(
        path, {"attention_net.0": (512, width), **{f"{net}.{k}": v for k, v in attention.items()}, **classifiers}
    )


def transmil(path, width=1024):
    bare = {"cls_token": (1, 1, 512)}
    layers = {"_fc1.0": (512, width), "_fc2": (2, 512), "norm": (512,)}
    layers |= {f"pos_layer.proj{name}": (512, 1, size, size) for name, size in (("", 7), (1, 5), (2, 3))}
    for layer in ("layer1", "layer2"):
        layers |= {f"{layer}.norm": (512,), f"{layer}.attn.to_out.0": (512, 512)}
        bare |= {f"{layer}.attn.to_qkv.weight": (1536, 512), f"{layer}.attn.res_conv.weight": (8, 1, 33, 1)}
    return seeded(path, layers | bare, bare)


def dsmil(path, width, *layers):
    shapes = {"q": (128, width), "q.0": (128, width), "q.2": (128, 128), "lin.0": (width, width), "v.1": (width, width)}
    chosen = {f"b_classifier.{name}": shapes[name] for name in layers}
    return seeded(path, {"i_classifier.fc.0": (2, width), "b_classifier.fcc": (2, 2, width), **chosen})
