"""What the caller asks for, with each default and each check, for Python and the command line alike.

The command line reads its choices and ranges here as it starts, so this module and the recipes need no PyTorch.
"""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, get_args

from cattctl.aliases import PathLike, TaskName, Unit
from cattctl.cohort.rows import Layout
from cattctl.cohort.split_column import NO_COLUMN
from cattctl.engine.backends import find_backend
from cattctl.engine.backends.selection import Options as EngineOptions
from cattctl.errors import UsageError, refuse_settings

DEFAULT_FOLDS = 5

CHOICES = {
    "task": get_args(TaskName),
    "unit": get_args(Unit),
    "combine": ("concat", "add", "sub"),
    "pool": ("host", "mean", "critical"),
    "parameters": ("separate", "shared"),
    "deconfound": ("none", "site", "stain", "site,stain", "stain,site"),
    "mode": ("paper", "released"),
    "class_tokens": ("each", "single"),
    "keep": ("first", "last"),
}
# The lowest and the highest value of each whole number. None is no limit.
RANGES: dict[str, tuple[int, int | None]] = {
    "folds": (0, None),
    "site_folds": (0, None),
    "epochs": (1, None),
    "members": (1, None),
    "dictionary_size": (1, None),
    "sample_tiles": (0, None),
    "seed": (0, 2**31),
    "seeds": (1, None),
    "fine_tune_epochs": (1, None),
    "image_size": (32, 1024),
    "levels": (1, None),
    "start_depth": (0, None),
    "batch_size": (1, None),
    "threads": (1, None),
}
RATES = ("learning_rate", "fine_tune_rate")
LESS_THAN = {"dropout": 1, "weight_decay": 1000}  # Each may also be 0.
TRUE_OR_FALSE = ("overwrite", "freeze_backbone", "fine_tune", "sample", "attention", "modulate", "heavy")
LISTS = ("classes", "event_value", "clinical")
INPUT_FILES = ("labels", "slide_table", "weights")
INPUT_FOLDERS = ("slides", "images")
OUTPUT_FOLDERS = ("output", "cache")

# The options that only one of the image architectures has.
SWITCHES = {
    "multilevel": ("mode", "sample", "attention", "modulate", "class_tokens", "levels"),
    "ts-former": ("start_depth",),
    "ida": ("heavy",),
}
# The options that only one kind of model has.
FOR_IMAGES = (
    *("backbone", "image_size"),
    *("freeze_backbone", "fine_tune", "fine_tune_epochs", "fine_tune_rate"),
    *chain.from_iterable(SWITCHES.values()),
)
FOR_BAGS = (
    *("task", "unit", "label_column", "site_column", "slide_table", "site_folds"),
    *("time_column", "event_column", "event_value", "clinical"),
    *("members", "dictionary_size", "combine", "pool", "parameters", "deconfound"),
    *("weight_decay", "dropout", "sample_tiles"),
    *("extractor", "tile_size", "mpp", "icc", "mean", "std", "slide_mpp", "backend", "precision"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `train`, which are the flags of `cattctl train`. None leaves the choice to cattctl."""

    labels: Path
    output: Path
    slides: Path | None = None
    features: Path | None = None
    images: Path | None = None
    overwrite: bool = False
    cache: Path | None = None

    # The table
    task: TaskName = "classification"
    unit: Unit | None = None
    id_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    site_column: str | None = None
    slide_table: Path | None = None
    classes: tuple[str, ...] = ()
    time_column: str | None = None
    event_column: str | None = None
    event_value: tuple[str, ...] = ()
    clinical: tuple[str, ...] = ()

    # The folds
    folds: int | None = None
    site_folds: int | None = None
    group_by: str | None = None
    splits: tuple[Path, ...] = ()
    split_column: str | None = None

    # Either kind of model
    arch: str | None = None
    preset: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    weights: Path | None = None

    # A slide model's head
    members: int | None = None
    dictionary_size: int | None = None
    combine: str | None = None
    pool: str | None = None
    parameters: str | None = None
    deconfound: str | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    sample_tiles: int | None = None

    # A slide model's encoder
    extractor: PathLike | None = None
    tile_size: int | None = None
    mpp: float | None = None
    icc: str | None = None
    mean: str | float | Sequence[float] | None = None
    std: str | float | Sequence[float] | None = None
    slide_mpp: float | None = None

    # An image model
    backbone: str | None = None
    image_size: int | None = None
    freeze_backbone: bool = False
    fine_tune: bool = False
    fine_tune_epochs: int | None = None
    fine_tune_rate: float | None = None
    mode: str | None = None
    sample: bool | None = None
    attention: bool | None = None
    modulate: bool | None = None
    class_tokens: str | None = None
    levels: int | None = None
    start_depth: int | None = None
    heavy: bool = False

    # The machine
    device: str = "auto"
    backend: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    threads: int | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Return the options that a caller's keywords stand for. Raise `UsageError` if one of them is wrong.

        A keyword of None is not given.
        """
        known = {field.name for field in fields(cls)}
        if unknown := sorted(keywords.keys() - known):
            raise UsageError(f"Training has no option named {', '.join(unknown)}.")
        given = {name: _read(name, value) for name, value in keywords.items() if value is not None}
        options = cls(**given)
        options._check_together()
        return options

    @property
    def layout(self) -> Layout:
        """Where the table differs from the usual one. Given splits take the place of the table's own."""
        return Layout(
            id_column=self.id_column,
            label_column=self.label_column,
            patient_column=self.patient_column,
            site_column=self.site_column,
            slide_table=self.slide_table,
            split_column=NO_COLUMN if self.splits else self.split_column,
            time_column=self.time_column,
            event_column=self.event_column,
            event_value=self.event_value,
            clinical=self.clinical,
        )

    @property
    def fold_count(self) -> int:
        """The number of folds to draw, where no split takes their place."""
        return DEFAULT_FOLDS if self.folds is None else self.folds

    @property
    def feature_precision(self) -> str:
        """The precision in which slides are encoded. It is float unless another is named."""
        return "fp32" if self.precision == "auto" else self.precision

    @property
    def encodes_on_cpu(self) -> bool:
        """Whether the CPU encodes the slides, whatever device trains. By default it does in INT8 and in bf16."""
        if self.backend == "auto":
            return self.precision in ("int8", "bf16")
        return "cuda" not in find_backend(self.backend).devices

    def refuse(self, names: Iterable[str], when: str) -> None:
        """Raise `UsageError` if any of these options was given, since it would be ignored."""
        defaults = {field.name: field.default for field in fields(self)}
        given = {name: getattr(self, name) for name in names if getattr(self, name) != defaults[name]}
        refuse_settings(when, **given)

    def _check_together(self) -> None:
        """Refuse the options that contradict each other for either kind of model."""
        inputs = [path for path in (self.slides, self.features, self.images) if path]
        if len(inputs) != 1:
            raise UsageError(f"Give one kind of input: {named('slides')}, {named('features')} or {named('images')}.")
        if self.splits:
            self.refuse(["folds", "group_by", "split_column"], "with --splits")
        # The engine's own checks, which would otherwise come only after the encoder's export, or not at all.
        threads = 1 if self.threads is None else self.threads
        EngineOptions(self.backend, self.device, self.precision, self.batch_size, threads)


def named(name: str) -> str:
    """Return an option's name as a message gives it, so that a Python caller and a command's user both know it."""
    return f"{name} (--{name.replace('_', '-')})"


def one_or_several(value: Any) -> list[Any]:
    """Return the values of an option that may be repeated."""
    if value is None:
        return []
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def read_list(value: object) -> tuple[str, ...]:
    """Return the items of a list as text. It may be given as on the command line, with commas between them."""
    if isinstance(value, set | frozenset):
        raise UsageError(f"Give a list in place of the set {value}, since the order matters.")
    if isinstance(value, str):
        value = value.split(",") if value else []
    return tuple(str(item).strip() for item in one_or_several(value))


def read_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{named(name)} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def read_whole_number(name: str, value: object) -> int:
    """Return `value` if it is a whole number within the option's range."""
    lowest, highest = RANGES[name]
    limits = f"{lowest} or more" if highest is None else f"from {lowest} to {highest}"
    if not isinstance(value, Integral) or not lowest <= int(value) <= (highest or math.inf):
        raise UsageError(f"{named(name)} must be a whole number, {limits}, not {value!r}.")
    if value == 1 and name in ("folds", "site_folds"):
        raise UsageError(f"{named(name)} must be 0, or at least 2.")
    return int(value)


def read_true_or_false(name: str, value: object) -> bool:
    """Return `value` as a bool. Text is refused, since even "no" would count as true."""
    if value not in (True, False):
        raise UsageError(f"{named(name)} must be True or False, not {value!r}.")
    return bool(value)


def read_input_file(value: PathLike) -> Path:
    """Return the path of a file that must exist."""
    path = _existing(value)
    if path.is_dir():
        raise UsageError(f"{path} is a folder, and a file is needed.")
    return path


def read_output_folder(value: PathLike) -> Path:
    """Return the path of a folder to write in, which need not exist yet."""
    path = Path(value)
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, and a folder is needed.")
    return path


def _read(name: str, value: Any) -> Any:
    """Return one option's value in the form that `Options` holds, once it has passed that option's own check."""
    if name in CHOICES:
        return read_choice(name, value, CHOICES[name])
    if name in RANGES:
        return read_whole_number(name, value)
    if name in RATES or name in LESS_THAN:
        return _read_rate(name, value) if name in RATES else _read_from_zero(name, value)
    if name in TRUE_OR_FALSE:
        return read_true_or_false(name, value)
    if name in LISTS:
        return read_list(value)
    return _read_path(name, value)


def _read_path(name: str, value: Any) -> object:
    """Return the value of an option that names files or folders as paths, and that of any other as it is."""
    if name in INPUT_FILES:
        return read_input_file(value)
    if name in INPUT_FOLDERS:
        return read_output_folder(_existing(value))
    if name in OUTPUT_FOLDERS:
        return read_output_folder(value)
    if name == "features":
        return _existing(value)
    if name == "splits":
        return tuple(_existing(path) for path in one_or_several(value))
    return value


def _read_rate(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise UsageError(f"{named(name)} must be above 0 and at most 1, not {value!r}.")
    return float(value)


def _read_from_zero(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < LESS_THAN[name]:
        raise UsageError(f"{named(name)} must be 0 or more, and less than {LESS_THAN[name]}, not {value!r}.")
    return float(value)


def _existing(value: PathLike) -> Path:
    path = Path(value)
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    return path
