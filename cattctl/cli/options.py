"""The options that several commands share, and the kinds of value that options take."""

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from cattctl.aliases import Icc
from cattctl.engine.backends import backend_names
from cattctl.engine.backends.devices import SPELLING
from cattctl.engine.backends.graphs import PRECISIONS
from cattctl.engine.slides.isolation import TIME_LIMIT
from cattctl.limits import MAX_SPAN

# The options that name where inputs are. A user who repeats one expects both to be read.
INPUT_OPTIONS = {"slides", "features", "images", "roi", "check_slides", "check_features", "check_predictions"}

Command = TypeVar("Command", bound=Callable[..., Any])


class _Positive(click.FloatRange):
    """A finite number above zero. `name` stands for it in the help."""

    def __init__(self, name: str) -> None:
        super().__init__(min=0, min_open=True)
        self.name = name

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        number = super().convert(value, parameter, context)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", parameter, context)
        return number


class _WholePath(click.Path):
    """For a repeatable option, whose environment variable still names one path, even if it holds a colon."""

    def split_envvar_value(self, value: str) -> list[str]:
        return [value]


ANY_PATH = click.Path(path_type=Path, readable=False)
BUNDLES = _WholePath(path_type=Path, readable=False)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
OUTPUT_FOLDER = click.Path(file_okay=False, writable=True, path_type=Path)
COUNT = click.IntRange(min=1)
MICRONS = _Positive("microns")
POSITIVE = _Positive("number")


def _check_device(_context: click.Context, _parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(SPELLING, value):
        raise click.BadParameter("use auto, cpu, cuda, cuda:N, cuda:N,M or cuda:all.")
    return value


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Return one decorator that adds these options to a command, in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


model = click.option(
    "--model",
    "-m",
    type=ANY_PATH,
    required=True,
    envvar="CATTCTL_MODEL",
    show_envvar=True,
    help="The bundle: a .catt file that `cattctl export` wrote.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for another program to read.")
slide_mpp = click.option(
    "--slide-mpp", type=MICRONS, help="The slides' microns per pixel, in place of what their files state."
)
threads = click.option("--threads", type=COUNT, help="How many CPU cores to use.  [default: all]")
device = click.option(
    "--device",
    default="auto",
    callback=_check_device,
    help="Where to compute: auto, cpu, cuda (the first GPU), cuda:N, cuda:N,M or cuda:all.",
)
runtime = together(
    click.option(
        "--backend",
        type=click.Choice(backend_names()),
        default="auto",
        help="The library that runs the model. auto takes the fastest that passes its checks on this machine.",
    ),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="auto",
        help="The kind of number that the encoder computes in. Fewer bits are faster, and a little less exact.",
    ),
    click.option("--batch-size", type=COUNT, help="How many tiles to encode at a time.  [default: suits the device]"),
    threads,
    device,
)
early_stop = click.option(
    "--early-stop",
    is_flag=True,
    help="Encode a slide's tiles in rounds, and stop once its prediction is settled. It can miss a small lesion.",
)
roi = click.option(
    "--roi",
    type=FILE_OR_FOLDER,
    help="Use only a region of the slide. Give a GeoJSON file from QuPath, or a folder of <slide>.geojson files.",
)
time_limit = click.option(
    "--time-limit",
    type=float,
    default=TIME_LIMIT,
    help="Stop a separate process that decodes an input once it has given no answer for this many seconds.",
)
isolation = together(
    click.option(
        "--isolate/--no-isolate",
        default=None,
        help="Decode inputs in separate processes, so that a crash costs only one input.  "
        "[default: on for a folder or several inputs]",
    ),
    time_limit,
)
profile = click.option("--profile", is_flag=True, help="Print the time spent in each stage, and name the slowest.")
images = click.option("--images", type=FOLDER, help="A folder of images, for a multi-label model.")
slides = click.option("--slides", type=FOLDER, help="A folder of slides.")
inputs = together(
    slides,
    click.option(
        "--features", type=FILE_OR_FOLDER, help="A folder with a feature file for each slide, or one .npz of them all."
    ),
)
tiles = together(
    click.option(
        "--tile-size", type=click.IntRange(16, MAX_SPAN), help="A tile's side, in pixels.  [default: the encoder's]"
    ),
    click.option("--mpp", type=MICRONS, help="A tile's microns per pixel.  [default: the encoder's]"),
    click.option(
        "--icc",
        type=click.Choice(get_args(Icc)),
        help="Ignore each slide's colour profile, or use it to convert the tiles to sRGB.  [default: ignore]",
    ),
    click.option(
        "--mean",
        metavar="R,G,B",
        help="What to subtract from each colour, on a scale of 0 to 1. An ONNX file needs it.  "
        "[default: the encoder's]",
    ),
    click.option("--std", metavar="R,G,B", help="What to divide each colour by, after --mean is subtracted."),
)
extractor = together(
    click.option(
        "--extractor",
        metavar="NAME",
        help="The encoder, which turns tiles into features: resnet18, uni, virchow2, conch and others, timm:NAME, "
        "timm:hf-hub:OWNER/NAME, or your own FILE.onnx.",
    ),
    click.option("--weights", type=FILE, help="A file with the encoder's weights, in place of a download."),
    tiles,
)


def check_repeats(command: click.Command, arguments: list[str], parent: click.Context) -> None:
    """Refuse a second --model, and say when an input is overruled, since click keeps only the last in silence."""
    context = click.Context(command, parent, resilient_parsing=True, ignore_unknown_options=True)
    values, _, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count == 1 or option.multiple:
            continue
        notice = f"`{command.name}` takes one {option.opts[0]}, and was given {count}."
        if option.name == "model":
            raise click.UsageError(f"{notice} Run it once for each.")
        if option.name in INPUT_OPTIONS:
            click.echo(f"{notice} It uses only the last, {click.format_filename(values[option.name])}.", err=True)
