"""`cattctl infer`, and the printing of results, which `cattctl extract` shares."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from cattctl.cli import machines, options, stores
from cattctl.cli.cases import case_options, cases_to_score
from cattctl.cli.console import ProgressBar
from cattctl.cli.video_lines import describe_video
from cattctl.cluster import shards
from cattctl.engine.engine import Engine
from cattctl.engine.outputs.index import index_in, write_index
from cattctl.engine.outputs.label_answers import was_judged, word_labels
from cattctl.engine.outputs.wording import few_points, percent, time_text, word_numbers
from cattctl.engine.panel import Panel
from cattctl.engine.search import names_a_folder, requests_for
from cattctl.engine.video.sampling import DEFAULT_FPS
from cattctl.errors import refuse_settings
from cattctl.results import Quality, Result

if TYPE_CHECKING:
    from cattctl.cluster.runner import Cluster

log = logging.getLogger(__name__)

COLOURS = {"ok": "green", "review": "yellow", "rejected": "red", "error": "red"}
REMEDIES = {
    "open": "That is finding tissue, or reading feature files. Try faster storage, or slides with a pyramid.",
    "read": "Decoding tiles cannot keep up. Try more cores (--threads), or faster storage.",
    "encode": "Try a GPU, more of them (--device), or fewer bits (--precision).",
    "score": "That is the head. On a GPU, the triton extra makes it faster.",
    "write": "That is drawing and saving the output. Try faster storage.",
}


@click.command()
@click.argument("inputs", nargs=-1, type=stores.PATH_OR_URL, metavar="INPUT...")
@click.option(
    "--model",
    "-m",
    "models",
    type=options.BUNDLES,
    multiple=True,
    required=True,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The bundle: a .catt file that `cattctl export` wrote. Repeat it for several, whose results then go in "
    "OUTPUT/<slide>/<model>/. Those with the same encoder share one pass over each slide.",
)
@click.option("--output", "-o", type=options.OUTPUT_FOLDER, help="Write a folder for each input here.")
@click.option("--overwrite", is_flag=True, help="Score an input again even if the output folder holds its result.")
@case_options
@options.as_json
@options.slide_mpp
@options.roi
@options.runtime
@options.early_stop
@click.option("--fps", type=float, help=f"How many frames a second of a video to score.  [default: {DEFAULT_FPS:g}]")
@options.isolation
@stores.download_options
@options.profile
@machines.options
@click.option(
    "--class-code",
    nargs=4,
    multiple=True,
    metavar="CLASS VALUE SCHEME MEANING",
    help="A class's code in DICOM reports. Repeat it for each class. With several models, give CLASS as MODEL/CLASS.",
)
def infer(
    inputs: tuple[Path | str, ...],
    models: tuple[Path, ...],
    output: Path | None,
    overwrite: bool,
    cases: Path | None,
    id_column: str | None,
    case_column: str | None,
    as_json: bool,
    slide_mpp: float | None,
    roi: Path | None,
    isolate: bool | None,
    profile: bool,
    ray: str | None,
    shard: machines.Shard | None,
    class_code: tuple[tuple[str, ...], ...],
    **runtime: Any,
) -> None:
    """Score slides, feature files, images, videos, or folders of them.

    A slide or a folder may also be an s3:// URL, or the URL of a DICOMweb series, study or archive.
    """
    runtime["stores"] = stores.take_stores(runtime)
    are_several = len(models) > 1
    if cases:
        refuse_settings("with --cases", ray=ray, early_stop=runtime["early_stop"] or None, class_code=class_code)
        if are_several:
            raise click.UsageError("--cases takes one bundle. Run `infer` once for each.")
    case_requests = cases_to_score(cases, inputs, id_column, case_column, shard)
    runtime["isolate"] = bool(cases or is_batch(inputs)) if isolate is None else isolate
    codes = {name: code for name, *code in class_code}
    runtime["class_codes"] = _codes_by_model(codes) if are_several else codes
    with start_engine(models, runtime, ray=ray, profile=profile) as (engine, stdout), ProgressBar() as bar:
        if case_requests is not None:
            assert isinstance(engine, Engine)
            scored = engine.infer_cases(
                case_requests, slide_mpp=slide_mpp, roi=roi, output=output, resume=not overwrite, progress=bar
            )
            print_results(_then_write_index(scored, output) if output else scored, bar, stdout, as_json=as_json)
            return
        if isinstance(engine, Engine) and engine.card.unit == "patient":
            log.warning("The model learned from patients, and each result is of one slide. --cases pools a patient's.")
        images = _scores_images(engine)
        if images:
            refuse_settings("with a bundle for images", slide_mpp=slide_mpp, roi=roi)
        requests = requests_for(
            inputs, features=True, images=images, slide_mpp=slide_mpp, roi=roi, stores=runtime["stores"]
        )
        if shard:
            requests = shards.shard(requests, *shard)
        results = _one_by_one(engine.infer_many(requests, output=output, resume=not overwrite, progress=bar))
        if output and (are_several or is_batch(inputs) or len(requests) > 1 or index_in(output)):
            results = _then_write_index(results, output)
        print_results(results, bar, stdout, as_json=as_json)


def is_batch(inputs: tuple[Path | str, ...]) -> bool:
    """Tell whether the user named a folder, or several inputs."""
    first = inputs[0]
    is_folder = names_a_folder(first) if isinstance(first, str) else first.is_dir()
    return len(inputs) > 1 or is_folder


@contextmanager
def start_engine(
    models: Sequence[Path], runtime: dict[str, Any], *, ray: str | None, profile: bool
) -> Iterator[tuple["Engine | Panel | Cluster", TextIO | None]]:
    """Give an engine, a panel or a Ray cluster, and the stream to print results on if it is not the usual one."""
    if ray is None:
        with Panel(models, **runtime) if len(models) > 1 else Engine(models[0], **runtime) as engine:
            try:
                yield engine, None
            finally:
                if profile:
                    _print_profile(engine)
        return
    refuse_settings("with --ray", profile=profile or None)
    # Ray prints the death of a worker on standard output, which is for results alone.
    stdout = sys.stdout
    with redirect_stdout(sys.stderr), machines.join_cluster(ray, models, runtime) as cluster:
        yield cluster, stdout


def print_results(results: Iterable[Result], bar: ProgressBar, stdout: TextIO | None, *, as_json: bool) -> None:
    """Print each result as it comes, and exit with status 1 if any input was not scored."""
    any_failed = False
    for result in results:
        bar.clear()
        click.echo(json.dumps(result.to_dict()) if as_json else _describe(result), stdout)
        if not result.succeeded or any(not slide.tiles for slide in result.slides or ()):
            any_failed = True
    if any_failed:
        raise click.exceptions.Exit(1)


def _codes_by_model(codes: dict[str, list[str]]) -> dict[str, dict[str, list[str]]]:
    """Sort the codes by their models. One model's `positive` seldom means what another's does."""
    by_model: dict[str, dict[str, list[str]]] = {}
    for named, code in codes.items():
        model, _, name = named.partition("/")
        if not name:
            raise click.UsageError(f"With several models, --class-code must say whose class it is: MODEL/{named}.")
        by_model.setdefault(model, {})[name] = code
    return by_model


def _scores_images(engine: "Engine | Panel | Cluster") -> bool:
    if isinstance(engine, Engine):
        return engine.kind == "image"
    if "image" in engine.kinds and len(engine.kinds) > 1:
        raise click.UsageError("Some of the bundles score images, and some do not. Run `infer` once for each kind.")
    return "image" in engine.kinds


def _one_by_one(answers: Iterable[Result | dict[str, Result]]) -> Iterator[Result]:
    """Yield each input's result, or its results if there are several models."""
    for answer in answers:
        yield from [answer] if isinstance(answer, Result) else answer.values()


def _then_write_index(results: Iterable[Result], output: Path) -> Iterator[Result]:
    """Pass the results on, and write the index once they end or the user interrupts them."""
    errors = []  # such a result may have left no file, and must still be listed
    try:
        for result in results:
            if result.status == "error":
                errors.append(result)
            yield result
    except KeyboardInterrupt:
        write_index(output, errors)
        raise
    log.info("The batch's index is %s", write_index(output, errors))


def _print_profile(engine: Engine | Panel) -> None:
    stages = engine.profile()
    lines = [f"{'stage':8}{'seconds':>9}{'threads':>9}{'busy':>7}"]
    for name, stage in stages.items():
        lines.append(f"{name:8}{stage.seconds:9.2f}{stage.threads:9}{stage.busy:7.0%}")
    busiest = max(stages, key=lambda name: stages[name].busy)
    lines.append(f"Bottleneck: {busiest}. {REMEDIES[busiest]}")
    click.echo("\n".join(lines), err=True)


def _describe(result: Result) -> str:
    lines = [_headline(result)]
    if wording := word_numbers(result):
        lines.append(wording.detail)
    if result.survival:
        points = [f"{time_text(time)}: {percent(share)}" for time, share in few_points(result.survival)]
        lines.append(f"no event by {result.target} {', '.join(points)}")
    if result.probabilities:
        lines.append(_describe_probabilities(result.probabilities, result.thresholds or {}))
    if result.uncertainty and was_judged(result):
        chances = ", ".join(f"{name} {value:.3f}" for name, value in result.uncertainty.items())
        lines.append(f"uncertainty (the chance of a mistake): {chances}")
    lines += describe_video(result)
    if result.succeeded:
        lines.append(_describe_runtime(result))
    if result.succeeded and result.slides:
        lines.append("slides: " + ", ".join(f"{slide.slide} ({slide.tiles:,} tiles)" for slide in result.slides))
    if result.stopped_early:
        lines.append(f"stopped early: the other {result.tiles - result.tiles_scored:,} tiles were not looked at")
    if result.succeeded and result.why_whole:
        lines.append(f"did not stop early: {result.why_whole}")
    if result.succeeded and result.quality:
        lines.append(_describe_quality(result.quality))
    lines += [f"{reason.code}: {reason.message}" for reason in result.reasons]
    return "\n  ".join(lines)


def _headline(result: Result) -> str:
    name = click.format_filename(result.slide)
    status = click.style(result.status, COLOURS[result.status])
    wording = word_numbers(result)
    prediction = wording.answer if wording else result.prediction
    if isinstance(prediction, list):
        prediction = word_labels(result)
    if not prediction:
        return f"{name}: {status}"
    return f"{name}: {click.style(prediction, bold=True)}, {status}"


def _describe_probabilities(probabilities: dict[str, float], thresholds: dict[str, float]) -> str:
    figures = []
    for name, probability in probabilities.items():
        threshold = f" (threshold {thresholds[name]:.3f})" if name in thresholds else ""
        figures.append(f"{name} {probability:.3f}{threshold}")
    return ", ".join(figures)


def _describe_runtime(result: Result) -> str:
    runtime = result.runtime
    where = "" if result.device == "cpu" else f" on {result.device}"
    details = [f"{runtime.backend} {runtime.precision}{where}"]
    if runtime.rescored:
        details.append("a close call, settled in fp32")
    if runtime.reader:
        details.append(f"{runtime.reader} reader")
    took = f"{result.tiles:,} tiles in {result.seconds.total:.1f} s " if result.tiles else ""
    if result.stopped_early:
        took = f"{result.tiles_scored:,} of {took}"
    return f"{took}({', '.join(details)})"


def _describe_quality(quality: Quality) -> str:
    shares = f"ink {quality.ink_share:.0%}, blurred {quality.blurred_share:.0%}, unscored {quality.unscored_share:.0%}"
    return f"tissue {quality.tissue_mm2:.3g} mm², {shares}"
