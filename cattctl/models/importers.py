"""Other tools' checkpoints as heads. Sizes and variants follow from the tensors' names and shapes."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cattctl.errors import CattctlError, listed
from cattctl.models.aggregators.nystrom import Keep
from cattctl.models.head import HeadModule, HeadSpec
from cattctl.models.weights import State, layer_of, misfit, read_weights

Names = dict[str, str]  # our name for each of their layers

TRANSMIL_NAMES: Names = {
    "_fc1.0": "embed.0",
    "_fc2": "classifier",
    "norm": "norm",
    "cls_token": "trunk.token",
    "pos_layer.proj": "trunk.position.0",
    "pos_layer.proj1": "trunk.position.1",
    "pos_layer.proj2": "trunk.position.2",
    "layer1.norm": "trunk.first.norm",
    "layer1.attn.to_qkv": "trunk.first.qkv",
    "layer1.attn.res_conv": "trunk.first.residual",
    "layer1.attn.to_out.0": "trunk.first.out",
    "layer2.norm": "trunk.second.norm",
    "layer2.attn.to_qkv": "trunk.second.qkv",
    "layer2.attn.res_conv": "trunk.second.residual",
    "layer2.attn.to_out.0": "trunk.second.out",
}


@dataclass(frozen=True)
class Unstated:
    """The settings that a checkpoint does not reveal, which the user must give."""

    keep: Keep | None = None
    value_relu: bool = False
    average: bool = False


def import_head(path: Path, unstated: Unstated) -> HeadModule:
    """Read a DSMIL, CLAM, MIL-Lab ABMIL or TransMIL checkpoint as a head with one member.

    Raises:
        CattctlError: The file is none of those, or a setting is missing or does not apply to it.
    """
    state = read_weights(path)
    roots = {key.split(".")[0] for key in state}
    # The functions below raise ValueError with words that complete the sentence "The file is ...".
    try:
        if roots & {"i_classifier", "b_classifier"}:
            return _import_dsmil(state, unstated)
        if "attention_net" in roots:
            return _import_clam(state, unstated)
        if roots >= {"patch_embed", "global_attn"}:
            return _import_mil_lab(state, unstated)
        if roots & {"pos_layer", "_fc1"}:
            return _import_transmil(state, unstated)
    except ValueError as error:
        raise CattctlError(f"{path} is {error}.") from error
    held = listed(sorted(roots)) or "no weights"
    raise CattctlError(f"{path} is not a DSMIL, CLAM, MIL-Lab ABMIL or TransMIL checkpoint: it holds {held}.")


def _import_dsmil(state: State, unstated: Unstated) -> HeadModule:
    _refuse("DSMIL", keep=unstated.keep)
    instance = _first_present(state, "i_classifier.fc.0", "i_classifier.fc")
    _require_layers(state, "DSMIL", instance, "b_classifier.fcc")
    outputs, width = _sizes(state, instance)
    names = {instance: "instance", "b_classifier.fcc": "classifier"}

    embedded = "b_classifier.lin.0.weight" in state
    if embedded:
        query = "tanh"
        names |= {"b_classifier.lin.0": "embed.0", "b_classifier.q.0": "query.0"}
    elif "b_classifier.q.weight" in state:
        query = "linear"
        names |= {"b_classifier.q": "query.0"}
    else:
        query = "mlp"
        names |= {"b_classifier.q.0": "query.0", "b_classifier.q.2": "query.2"}

    value = "identity"
    if "b_classifier.v.1.weight" in state:
        has_relu = query == "mlp" or (query == "linear" and unstated.value_relu)
        value = "relu" if has_relu else "linear"
        names["b_classifier.v.1"] = "value.0"
    if (query, value) != ("linear", "relu"):  # only that form was released both with and without the ReLU
        _refuse("DSMIL of this form", value_relu=unstated.value_relu)

    # Their classifier is a convolution that spans the whole pooled matrix, which is a linear layer.
    state["b_classifier.fcc.weight"] = state["b_classifier.fcc.weight"].flatten(1)
    variant = {"embedded": embedded, "query": query, "value": value}
    spec = HeadSpec("dsmil", width, outputs, link="sigmoid", average=unstated.average, variant=variant)
    return _load(spec, "DSMIL", state, names)


def _import_clam(state: State, unstated: Unstated) -> HeadModule:
    _refuse("CLAM", keep=unstated.keep, value_relu=unstated.value_relu, average=unstated.average)
    training_only = ("instance_class", "instance_loss_fn")
    state = {key: value for key, value in state.items() if not key.startswith(training_only)}

    # A model with dropout has each layer one place later.
    net = "attention_net.2" if _has_part(state, "attention_net.2") else "attention_net.3"
    names = {"attention_net.0": "embed.0", "classifiers": "classifier"}
    gated = not _has_part(state, f"{net}.0")
    if gated:
        score = f"{net}.attention_c"
        names[f"{net}.attention_a.0"] = "attention.content.0"
        names[f"{net}.attention_b.0"] = "attention.gate.0"
    else:
        score = _first_present(state, f"{net}.3", f"{net}.2")
        names[f"{net}.0"] = "attention.content.0"
    names[score] = "attention.score"

    _require_layers(state, "CLAM", "attention_net.0", score)
    embedding, width = _sizes(state, "attention_net.0")
    rows, hidden = _sizes(state, score)
    if rows > 1:
        _merge_clam_classifiers(state, rows)
    _require_layers(state, "CLAM", "classifiers")
    outputs, _ = _sizes(state, "classifiers")
    variant = {"embedding": embedding, "hidden": hidden, "gated": gated, "rows": rows}
    return _load(HeadSpec("abmil", width, outputs, variant=variant), "CLAM", state, names)


def _merge_clam_classifiers(state: State, rows: int) -> None:
    """Replace CLAM-MB's classifiers with one layer, in which each class reads its own row and no other."""
    layers = [f"classifiers.{row}" for row in range(rows)]
    _require_layers(state, "CLAM", *layers)
    weights = [state.pop(f"{layer}.weight") for layer in layers]
    biases = [state.pop(f"{layer}.bias", torch.zeros(0)) for layer in layers]
    state["classifiers.weight"] = torch.block_diag(*weights)
    state["classifiers.bias"] = torch.cat(biases)


def _import_mil_lab(state: State, unstated: Unstated) -> HeadModule:
    model = "MIL-Lab ABMIL"
    _refuse(model, keep=unstated.keep, value_relu=unstated.value_relu, average=unstated.average)
    if not _has_part(state, "classifier"):
        raise ValueError(f"a {model} model with no classifier, as FEATHER is published. Fine-tune it in MIL-Lab first")

    # Each of the embedding's linear layers is followed by a ReLU and a dropout, as ours are.
    depth = sum(key.startswith("patch_embed.") and key.endswith(".weight") for key in state)
    names = {f"patch_embed.{3 * layer}": f"embed.{3 * layer}" for layer in range(depth)}
    names["classifier"] = "classifier"
    gated = not _has_part(state, "global_attn.0")
    if gated:
        score = "global_attn.attention_c"
        names["global_attn.attention_a.0"] = "attention.content.0"
        names["global_attn.attention_b.0"] = "attention.gate.0"
    else:
        score = "global_attn.3"
        names["global_attn.0"] = "attention.content.0"
    names[score] = "attention.score"

    _require_layers(state, model, "patch_embed.0", score, "classifier")
    embedding, width = _sizes(state, "patch_embed.0")
    rows, hidden = _sizes(state, score)
    outputs, _ = _sizes(state, "classifier")
    variant = {"embedding": embedding, "hidden": hidden, "gated": gated, "rows": rows, "depth": depth}
    return _load(HeadSpec("abmil", width, outputs, variant=variant), model, state, names)


def _import_transmil(state: State, unstated: Unstated) -> HeadModule:
    _refuse("TransMIL", value_relu=unstated.value_relu, average=unstated.average)
    _require_layers(state, "TransMIL", "_fc1.0", "_fc2")
    _, width = _sizes(state, "_fc1.0")
    outputs, _ = _sizes(state, "_fc2")
    if not unstated.keep:
        raise ValueError(
            "a TransMIL model, whose scores depend on the version of nystrom-attention that trained it. "
            'Give keep="first" or --keep first for 0.0.9, which the TransMIL repository pins. '
            'Give keep="last" or --keep last for 0.0.10 and later'
        )
    if "cls_token" in state:
        state["cls_token"] = state["cls_token"].reshape(1, -1)
    spec = HeadSpec("transmil", width, outputs, variant={"keep": unstated.keep})
    return _load(spec, "TransMIL", state, TRANSMIL_NAMES)


def _has_part(state: State, name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in state)


def _first_present(state: State, preferred: str, otherwise: str) -> str:
    """Return the preferred layer's name if the file has that layer, and otherwise the other."""
    return preferred if f"{preferred}.weight" in state else otherwise


def _require_layers(state: State, model: str, *layers: str) -> None:
    """Raise ValueError unless the file has a weight matrix for each of these layers."""
    missing = [layer for layer in layers if f"{layer}.weight" not in state or state[f"{layer}.weight"].ndim < 2]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise ValueError(f"not a trained {model} model: {' and '.join(missing)} {verb} missing")


def _sizes(state: State, layer: str) -> tuple[int, int]:
    """Return the number of a layer's outputs and of its inputs."""
    shape = state[f"{layer}.weight"].shape
    return shape[0], shape[1]


def _refuse(model: str, **settings: object) -> None:
    """Raise ValueError if any of these settings was given."""
    for name, value in settings.items():
        if value:
            flag = name.replace("_", "-")
            raise ValueError(f"a {model} model, to which {name} (--{flag}) does not apply")


def _load(spec: HeadSpec, model: str, state: State, names: Names) -> HeadModule:
    """Return a head of this shape with the file's weights, all of which must fit."""
    if spec.outputs == 1 and spec.link == "softmax":
        raise ValueError(f"a {model} model with one output, which classifies nothing")
    member = spec.new_member()
    their_layers = {ours: theirs for theirs, ours in names.items()}
    their_keys = {}
    for key in member.state_dict():
        layer = layer_of(key)
        their_keys[key] = their_layers[layer] + key.removeprefix(layer)
    wanted = {their_keys[key]: tensor for key, tensor in member.state_dict().items()}
    if problem := misfit(state, wanted):
        raise ValueError(f"not a {model} model of a known form ({problem})")
    member.load_state_dict({ours: state[theirs] for ours, theirs in their_keys.items()})
    return HeadModule(spec, [member])
