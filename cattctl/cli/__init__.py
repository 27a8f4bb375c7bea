"""The `cattctl` command. Each command parses, calls and prints; PyTorch is imported only by those that need it."""

import logging
from typing import Any

import click

from cattctl.cli import console, options
from cattctl.cli.compare import compare
from cattctl.cli.demo import demo
from cattctl.cli.doctor import doctor
from cattctl.cli.evaluate import evaluate
from cattctl.cli.export import export
from cattctl.cli.importing import import_
from cattctl.cli.infer import extract, infer
from cattctl.cli.info import info
from cattctl.cli.serve import serve
from cattctl.cli.train import train
from cattctl.cli.verify import verify
from cattctl.cli.watch import watch
from cattctl.errors import CattctlError
from cattctl.version import VERSION

TRAIN_EXTRA = {
    "torch",
    "torchvision",
    "timm",
    "onnx",
    "onnxscript",
    "safetensors",
    "huggingface_hub",
}


class _Group(click.Group):
    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(context, arguments)
        if command and not context.resilient_parsing:
            options.check_repeats(command, rest, context)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if context.meta.get("debug"):
                raise
            raise click.ClickException(" ".join(_explain(error).split())) from error


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in TRAIN_EXTRA:
        return f'This command needs the train extra ({error.name} is missing). From the source: pip install ".[train]"'
    if isinstance(error, ModuleNotFoundError) and error.name == "ray":
        return '--ray needs the ray extra. From the source: pip install ".[ray]"'
    if isinstance(error, CattctlError | OSError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {error}. Run again with --debug for the traceback."


def _set_debug(context: click.Context, _: click.Parameter, debug: bool) -> None:
    context.meta["debug"] = debug = debug or context.meta.get("debug", False)
    console.show_notices(logging.DEBUG if debug else logging.INFO)


_debug = click.option("--debug", is_flag=True, expose_value=False, callback=_set_debug, help="Show tracebacks.")


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(VERSION, prog_name="cattctl")
@_debug
def main() -> None:
    """Train a pathology model, seal it in one file, and score slides with it.

    Research software, not a cleared medical device.
    """


for _command in (demo, train, compare, import_, export, infer, extract, evaluate, serve, watch, info, verify, doctor):
    main.add_command(_debug(_command))
