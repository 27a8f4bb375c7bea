"""`cattctl train`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cattctl.cli import options
from cattctl.cli.console import ProgressBar, print_fields
from cattctl.engine.engine import Engine
from cattctl.engine.manifest import Tiling
from cattctl.train.cohort import Cohort, find_features, find_slides
from cattctl.train.labels import read_labels
from cattctl.train.recipe import ARCHITECTURES, PRESETS, choose_recipe

if TYPE_CHECKING:
    from cattctl.models.extractors import Extractor


@click.command()
@click.argument("labels", type=options.FILE)
@options.inputs
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, required=True, help="The run folder.")
@click.option("--arch", type=click.Choice(ARCHITECTURES), default=ARCHITECTURES[0])
@click.option("--folds", type=click.IntRange(min=0), default=5, help="0 fits only the final model.")
@click.option("--group-by", metavar="COLUMN", help="Keep its groups whole in the folds.  [default: patient_id]")
@click.option("--classes", metavar="A,B", help="The classes in order, the positive one last.  [default: sorted]")
@click.option("--epochs", type=options.COUNT, help="[default: 15 to 30, by the cohort's size]")
@click.option("--members", type=options.COUNT, help="Models that the head averages.  [default: 5]")
@click.option("--dictionary-size", type=options.COUNT, help="[default: 32, or fewer for a small cohort]")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="The CATT paper's recipe for that data set.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0)
@options.extractor
@click.option("--cache", type=options.OUTPUT_FOLDER, help="Where features are kept.  [default: RUN/features]")
@options.slide_mpp
@options.runtime
def train(
    labels: Path,
    slides: Path | None,
    features: Path | None,
    output: Path,
    arch: str,
    folds: int,
    group_by: str | None,
    classes: str | None,
    epochs: int | None,
    members: int | None,
    dictionary_size: int | None,
    preset: str | None,
    seed: int,
    extractor: str | None,
    weights: Path | None,
    tile_size: int | None,
    mpp: float | None,
    cache: Path | None,
    slide_mpp: float | None,
    **runtime: Any,
) -> None:
    """Cross-validate and fit a model on a table with slide_id and label columns."""
    options.require_one_input(slides, features)
    if folds == 1:
        raise click.UsageError("--folds must be 0, or at least 2.")
    if features:
        making = {"extractor": extractor, "weights": weights, "tile_size": tile_size, "mpp": mpp, "cache": cache}
        options.refuse(
            "with --features, which are already made", **making, slide_mpp=slide_mpp, precision=runtime["precision"]
        )
    if not arch.endswith("-catt"):
        options.refuse(f"with {arch}, which has no dictionary", dictionary_size=dictionary_size)
    import torch

    from cattctl.models.extractors import load_extractor
    from cattctl.train import training

    if runtime["threads"]:
        torch.set_num_threads(runtime["threads"])
    recipe = choose_recipe(arch, preset, epochs=epochs, members=members, dictionary_size=dictionary_size)
    order = tuple(name.strip() for name in classes.split(",")) if classes else None
    study = training.Study(arch, recipe, folds, seed, order)
    cases = [replace(case, mpp=case.mpp or slide_mpp) for case in read_labels(labels, group_by)]
    cohort = find_slides(cases, slides) if slides else find_features(cases, features or Path())
    study.partition(list(cohort.sources))
    output.mkdir(parents=True, exist_ok=True)

    with ProgressBar() as bar:
        if slides:
            network = load_extractor(extractor or "resnet18", tile_size or Tiling.size, weights)
            stored = _make_features(cohort, network, mpp or Tiling.mpp, cache or output / "features", runtime, bar)
            summary = training.train(study, stored, output, cohort, network, bar)
        else:
            summary = training.train(study, stored := cohort, output, progress=bar)

    click.echo(f"Trained {arch} on {len(stored.sources)} slides. The report is {output / 'report.html'}")
    print_fields(
        (f"  {name}", f"{figure['mean']:.3f} (deviation {figure['std']:.3f})") for name, figure in summary.items()
    )
    if stored.left_out:
        raise click.ClickException(
            f"The run is complete, but {len(stored.left_out)} of the table's slides were left out."
        )


def _make_features(
    slides: Cohort, extractor: "Extractor", mpp: float, cache: Path, runtime: dict[str, Any], bar: ProgressBar
) -> Cohort:
    """Through a sealed encoder and the engine, so that training sees the very pixels that deployment will."""
    from cattctl.export.calibration import sample_slides
    from cattctl.export.seal import Options, export_encoder
    from cattctl.train.dataset import extract_features

    runtime = options.float_unless_named(runtime)
    calibrate = sample_slides(list(slides.sources.values())) if runtime["precision"] == "int8" else []
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "encoder.catt")
        export_encoder(extractor, mpp, bundle, Options(extractor.name, calibrate=tuple(calibrate), progress=bar))
        with Engine(bundle, **runtime) as engine:
            return extract_features(engine, slides, cache, bar)
