"""`cattctl info`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from cattctl.cli import options
from cattctl.cli.console import print_fields
from cattctl.engine import slides
from cattctl.engine.bundle import Bundle
from cattctl.engine.grid import resolve_mpp
from cattctl.engine.manifest import Graph, Manifest
from cattctl.errors import CattctlError, Rejected

KINDS = {
    "slide": "scores slides",
    "features": "scores feature files only",
    "encoder": "makes features only",
    "image": "scores images",
}


@click.command()
@click.argument("path", type=options.FILE, metavar="BUNDLE|SLIDE")
@options.as_json
def info(path: Path, as_json: bool) -> None:
    """Describe a bundle or a slide."""
    with path.open("rb") as file:
        is_bundle = path.suffix.lower() == ".catt" or file.read(2) == b"PK"
    if is_bundle:
        with Bundle(path) as bundle:
            facts = {**asdict(bundle.manifest), "sha256": bundle.sha256}
            fields = [*manifest_fields(bundle.manifest), ("SHA-256", bundle.sha256)]
    else:
        facts, fields = _describe_slide(path)
    if as_json:
        click.echo(json.dumps(facts))
    else:
        print_fields(fields)


def manifest_fields(manifest: Manifest) -> list[tuple[str, str]]:
    fields = [("Model", f"{manifest.name}, which {KINDS[manifest.kind]}")]
    if decision := manifest.decision:
        thresholds = zip(decision.classes, decision.thresholds, strict=True)
        fields.append(("Classes", ", ".join(f"{name} (threshold {value:.3g})" for name, value in thresholds)))
        image = manifest.image
        source = f"{manifest.backbone} at {image.size} px" if image else f"{manifest.width} features"
        fields.append(("Head", f"{manifest.architecture}, {decision.link}, on {source}"))
    if fingerprint := manifest.fingerprint:
        unverified = (
            ""
            if manifest.verified
            else "; not shown to have made the training features, so `review` until --check-slides"
        )
        fields.append(("Encoder", f"{fingerprint.extractor}, tiles of {fingerprint.tiling}{unverified}"))
    if manifest.claim:
        fields.append(("Features", str(manifest.claim)))
    if manifest.check:
        figures = (f"{name.replace('_', ' ')} {value:.2g}" for name, value in manifest.check.items())
        fields.append(("Checked", ", ".join(figures)))
    fields += [(graph_title(graph), _describe_graph(graph)) for graph in manifest.graphs]
    fields += [("Licence", f"{part}: {licence}") for part, licence in manifest.licences.items()]
    return [*fields, *([("Note", manifest.note)] if manifest.note else [])]


def graph_title(graph: Graph) -> str:
    return f"{graph.precision} {graph.role}" + f", {graph.target}" * (graph.target != "cpu")


def _describe_graph(graph: Graph) -> str:
    parity = graph.parity
    if graph.doubt:
        return f"not used by `auto`: {graph.doubt}"
    if {"slides", "auc", "auc_float"} <= parity.keys():
        return (
            f"AUC {parity['auc']:.3f} (fp32 {parity['auc_float']:.3f}) on {parity['slides']:.0f} slides; "
            f"`auto` scores again within {graph.score_error:.3f} of the threshold"
        )
    if {"images", "map", "map_float", "close_calls"} <= parity.keys():
        return (
            f"mAP {parity['map']:.3f} (fp32 {parity['map_float']:.3f}) on {parity['images']:.0f} images, "
            f"mostly learned; {parity['close_calls']:.0%} were close calls, which `auto` scores again"
        )
    errors = (f"{name.removesuffix('_error')} {value:.1e}" for name, value in parity.items() if name.endswith("_error"))
    return f"error against PyTorch: {', '.join(errors)}"


def _describe_slide(path: Path) -> tuple[dict[str, object], list[tuple[str, str]]]:
    try:
        slide = slides.open_slide(path)
    except Rejected as error:
        raise CattctlError(f"{path}: {error}") from error
    with slide:
        try:
            mpp, problem = resolve_mpp(slide, None), None
        except Rejected as error:
            mpp, problem = None, error.message
    levels = [asdict(level) for level in slide.levels]
    fields = [("Reader", slide.reader), ("mpp", problem or f"{mpp:g}")]
    fields += [
        (f"Level {i}", "{width} x {height}, downsample {downsample:g}".format(**level))
        for i, level in enumerate(levels)
    ]
    fields.append(("Bounds", "{width} x {height} at ({x}, {y})".format(**slide.bounds._asdict())))
    return {"reader": slide.reader, "mpp": mpp, "levels": levels, "bounds": slide.bounds._asdict()}, fields
