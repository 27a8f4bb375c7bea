"""The model card: what a bundle says about its model, for programs and for people."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from cattctl.aliases import MEASURED_PRECISIONS, PathLike
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.calibration import Calibration
from cattctl.engine.bundle.manifest import Graph, Manifest, TrainingSummary
from cattctl.engine.bundle.rules import RiskRule, ValueRule, number_text
from cattctl.engine.bundle.tasks import MultiLabel, Survival, task_of
from cattctl.engine.bundle.validation import describe_estimate, describe_metric

Lines = list[tuple[str, str]]  # a title and a text each

NON_COMMERCIAL = re.compile(r"\bNC\b|non.?commercial|research", re.IGNORECASE)
HEADLINE_METRICS = ("auc", "accuracy", "balanced_accuracy", "f1", "map", "cf1", "of1")
NUMERIC_METRICS = ("pearson", "r2", "mae", "coverage", "c_index")
WHAT_EACH_KIND_DOES = {
    "slide": "scores slides",
    "features": "scores feature files only",
    "encoder": "makes features only",
    "image": "scores images",
}


class ModelCard:
    """What a model is, what it learned from, and how well it did. It names no slide, image, patient or site.

    Attributes:
        name: The model's name in results.
        kind: "slide", "features", "encoder" or "image".
        unit: "patient" if it learned from each patient's slides as one bag, and otherwise "slide".
        sha256: The hash of the bundle, which each result carries too.
        task: "classification", "multilabel", "regression" or "survival". An encoder has none.
        classes: The classes or labels, in order. An encoder has none, and nor has a regression or survival model.
        thresholds: Each class's threshold, on the scale of a result's probabilities.
        architecture: The head's, such as "dsmil-catt".
        encoder: The name of the encoder, or of an image model's backbone.
        metrics: The `mean` and `std` of each held-out figure over the folds. It is empty if none was measured.
        warnings: What a reader of those figures, or a user of the bundle, should know.
        licences: The licence of each part that others made.
        note: The notice that its maker added.
        intended_use: What its maker says that it is for. It is None if they did not say.

    Example:
        card = ModelCard.read("model.catt")
        print(card)
        auc = card.metrics["auc"]["mean"]
    """

    def __init__(self, manifest: Manifest, sha256: str) -> None:
        summary = manifest.card
        self._manifest = manifest
        self.name = manifest.name
        self.kind = manifest.kind
        self.unit = manifest.unit
        self.sha256 = sha256
        self.task = _task_name(manifest)
        self.classes = manifest.decision.classes if manifest.decision else ()
        self.thresholds = manifest.thresholds if manifest.decision else {}
        self.architecture = manifest.architecture
        self.encoder = manifest.fingerprint.extractor if manifest.fingerprint else manifest.backbone
        self.metrics = summary.metrics if summary else {}
        self.warnings = [*(summary.warnings if summary else ()), *_licence_warnings(manifest)]
        self.licences = manifest.licences
        self.note = manifest.note
        self.intended_use = manifest.intended_use

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Return the card of a bundle, or raise CattctlError if the file is damaged or not a bundle."""
        with Bundle(Path(path)) as bundle:
            return cls(bundle.manifest, bundle.sha256)

    def to_dict(self) -> dict[str, Any]:
        """Return what `cattctl info --json` prints: the whole manifest, and the bundle's hash."""
        as_json: dict[str, Any] = json.loads(json.dumps(asdict(self._manifest)))  # which turns tuples into lists
        return as_json | {"sha256": self.sha256}

    def lines(self) -> Lines:
        """Return the title and the text of each line that `cattctl info` prints."""
        manifest = self._manifest
        lines = [("Model", f"{self.name}, which {WHAT_EACH_KIND_DOES[self.kind]}")]
        if self.kind != "encoder" or self.intended_use:
            lines.append(("Intended use", self.intended_use or "not stated. `export --intended-use` states one"))
        lines += _head_lines(manifest)
        lines += _operating_point_lines(manifest)
        lines += _unit_lines(manifest)
        lines += _encoder_lines(manifest)
        lines += _training_lines(manifest)
        lines += _reliability_lines(manifest)
        lines += _early_stop_lines(manifest)
        lines += [(_graph_title(graph), _describe_graph(graph, manifest.numeric_rule)) for graph in manifest.graphs]
        lines += [("Licence", f"{part}: {licence}") for part, licence in self.licences.items()]
        lines += [("Warning", warning) for warning in _licence_warnings(manifest)]
        if self.note:
            lines.append(("Note", self.note))
        lines.append(("SHA-256", self.sha256))
        return lines

    def __str__(self) -> str:
        lines = self.lines()
        width = max(len(title) for title, _ in lines)
        return "\n".join(f"{title:{width}}  {text}" for title, text in lines)

    def __repr__(self) -> str:
        return f"ModelCard(name={self.name!r}, kind={self.kind!r}, classes={self.classes!r})"


def _licence_warnings(manifest: Manifest) -> list[str]:
    return [
        f"The {part} is not for commercial use, and nor is this bundle, which holds it."
        for part, licence in manifest.licences.items()
        if NON_COMMERCIAL.search(licence)
    ]


def _task_name(manifest: Manifest) -> str | None:
    return None if manifest.kind == "encoder" else type(task_of(manifest)).__name__.lower()


def _head_lines(manifest: Manifest) -> Lines:
    if rule := manifest.numeric_rule:
        lines = _value_lines(rule) if isinstance(rule, ValueRule) else _risk_lines(rule)
        return [*lines, ("Head", f"{manifest.architecture}, on {manifest.width} features")]
    if not manifest.decision:
        return []
    classes = ", ".join(f"{name} (threshold {value:.3g})" for name, value in manifest.thresholds.items())
    reads = f"{manifest.backbone} at {manifest.image.size} px" if manifest.image else f"{manifest.width} features"
    return [("Classes", classes), ("Head", f"{manifest.architecture}, {manifest.decision.link}, on {reads}")]


def _value_lines(rule: ValueRule) -> Lines:
    interval = "none, so every result is `review`: training held out too few patients"
    if rule.errors:
        below, above = (number_text(abs(error), 3) for error in rule.errors)
        interval = f"{100 * rule.coverage:g}%, from {below} below the value to {above} above it"
    return [("Predicts", f"{rule.name}, which was {rule.range_text} in training"), ("Interval", interval)]


def _risk_lines(rule: RiskRule) -> Lines:
    groups = [f"{name} up to {cut:.3g}" for name, cut in zip(rule.groups, rule.cuts, strict=False)]
    uncertain = f"a risk within {Survival(rule).band:.3g} of a cut is uncertain"
    return [
        ("Predicts", f"a risk, and a survival curve up to {rule.name} {number_text(rule.times[-1])}"),
        ("Risk groups", f"{', '.join(groups)}, then {rule.groups[-1]}; {uncertain}"),
    ]


def _operating_point_lines(manifest: Manifest) -> Lines:
    point = manifest.operating_point
    if not point:
        return []
    origin = "local" if manifest.calibration and manifest.calibration.local else "out-of-fold"
    patients = f"{point.positives:,} {origin} patients with it and {point.negatives:,} without"
    return [
        ("Operating point", f"set for {point.goal}, on {patients}"),
        ("Sensitivity", describe_estimate(point.sensitivity)),
        ("Specificity", describe_estimate(point.specificity)),
    ]


def _unit_lines(manifest: Manifest) -> Lines:
    if manifest.kind not in ("slide", "features"):
        return []
    if manifest.unit == "slide":
        return [("Unit", "one slide")]
    pooled = f"{manifest.pooled_share:.0%} had several slides"
    return [("Unit", f"a patient, with all their slides as one bag ({pooled}). Score with `infer --cases`")]


def _encoder_lines(manifest: Manifest) -> Lines:
    """Say what makes the features, and how far it has been shown to be right."""
    lines = []
    if manifest.fingerprint:
        encoder = f"{manifest.fingerprint.extractor}, tiles of {manifest.fingerprint.tiling}"
        if not manifest.knows_its_encoder:
            encoder += "; not shown to have made the training features, so `review` until --check-slides"
        lines.append(("Encoder", encoder))
    if not manifest.classes_checked:
        remedy = "--check-predictions has a p_<class> column for each class, and slides that tell them apart"
        lines.append(("Class order", f"not checked, so `review` until {remedy}"))
    if manifest.claim:
        lines.append(("Features", str(manifest.claim)))
    if manifest.check:
        figures = [f"{name.replace('_', ' ')} {value:.2g}" for name, value in manifest.check.items()]
        lines.append(("Checked", ", ".join(figures)))
    return lines


def _training_lines(manifest: Manifest) -> Lines:
    summary = manifest.card
    if not summary:
        return []
    held_out = _describe_metrics(summary)
    if manifest.calibration and manifest.calibration.local:
        held_out += " (before recalibration)"
    elif manifest.operating_point:
        held_out += " (at the thresholds of training)"
    case = "image" if manifest.kind == "image" else "slide"
    lines = [("Data", _describe_data(summary, case)), ("Held out", held_out)]
    if summary.sites_held_out_auc or summary.site_alone_auc is not None:
        lines.append(("Sites held out", _describe_sites(summary)))
    return lines + [("Warning", warning) for warning in summary.warnings]


def _describe_data(summary: TrainingSummary, case: str) -> str:
    totals = {case: summary.cases, "patient": summary.patients, "site": summary.sites, "event": summary.events}
    parts = [
        ", ".join(_counted(count, thing) for thing, count in totals.items() if count),
        ", ".join(f"{count:,} {name}" for name, count in summary.by_class.items()),
    ]
    if summary.test_cases:
        parts.append(_counted(summary.test_cases, f"other {case}") + " kept out of training")
    return "; ".join(part for part in parts if part)


def _counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def _describe_metrics(summary: TrainingSummary) -> str:
    names = [name for name in summary.metrics if name in HEADLINE_METRICS + NUMERIC_METRICS]
    shown = [f"{name} {describe_metric(summary, name)}" for name in names]
    return ", ".join(shown) or "not measured: the run had no folds"


def _describe_sites(summary: TrainingSummary) -> str:
    estimate = summary.sites_held_out_auc
    text = f"auc {describe_estimate(estimate)}" if estimate else "not measured"
    if summary.site_alone_auc is not None:
        text += f"; the site alone, without the slide, gives auc {summary.site_alone_auc:.3f}"
    return text


def _reliability_lines(manifest: Manifest) -> Lines:
    """Say how a model knows when to ask for review."""
    if manifest.kind == "encoder":
        return []
    if isinstance(task := task_of(manifest), MultiLabel):
        return _label_lines(task, has_reference=bool(manifest.references))
    lines = (
        _calibration_lines(manifest.calibration, manifest.decision.classes, manifest.unit) if manifest.decision else []
    )
    if (rule := manifest.numeric_rule) and not rule.learned:
        cause = "it was not measured" if rule.learned is None else "it did no better than chance"
        lines.append(("Not learned", f"{cause} on held-out patients, so every result is `review`"))
    if manifest.references:
        lines.append(("Reference", "it flags slides unlike those that it has seen"))
    else:
        lines.append(("Reference", "none, so it scores any tissue"))
    return lines


def _label_lines(task: MultiLabel, *, has_reference: bool) -> Lines:
    labels = task.decision.classes
    calibrations = {name: each for name, each in zip(labels, task.calibrations, strict=False) if each}
    calibrated = "none"
    if calibrations:
        calibrated = f"on {max(each.slides for each in calibrations.values()):,} held-out images"
        if others := [name for name in labels if name not in calibrations]:
            calibrated += f", which were too few for {', '.join(others)}"
    bands = ", ".join(f"{name} {low:.3f} to {high:.3f}" for name, (low, high) in task.bands.items())
    reference = "it flags images unlike those that it has seen" if has_reference else "none, so it scores any picture"
    lines = [("Calibration", calibrated), ("Uncertain", bands), ("Reference", reference)]
    if task.unlearned:
        lines.append(("Not learned", f"{', '.join(task.unlearned)}, so every result is `review`"))
    return lines


def _calibration_lines(calibration: Calibration | None, classes: Sequence[str], unit: str) -> Lines:
    if not calibration:
        return [("Calibration", "none; odds under two to one are uncertain. `evaluate --recalibrate` adds one")]
    origin = "local" if calibration.local else "out-of-fold"
    text = f"on {calibration.slides} {origin} {unit}s"
    figures = calibration.figures
    if {"ece", "ece_before", "uncertain"} <= figures.keys():
        text += f": error {figures['ece']:.3f}, from {figures['ece_before']:.3f}"
        text += f"; {figures['uncertain']:.0%} of them uncertain"
    lines = [("Calibration", text)]
    if calibration.prevalence:
        lines.append(("Prevalence", calibration.prevalence_text(classes)))
    bands = [
        f"{name} up to {edge:.3f}" if edge < 1 else f"{name} at any probability"
        for name, edge in zip(classes, calibration.reliable_above, strict=True)
    ]
    lines.append(("Uncertain", ", ".join(bands)))
    return lines


def _early_stop_lines(manifest: Manifest) -> Lines:
    """Say what `--early-stop` would save and what it changed, or why the bundle refuses it."""
    if manifest.kind != "slide":
        return []
    rule = manifest.stop_rule
    if not rule:
        return [("Early stop", f"refused: {manifest.why_no_stop_rule}")]
    check = rule.check
    by_class = ", ".join(f"{name} {share:.0%}" for name, share in check.share_by_class.items())
    return [
        (
            "Early stop",
            f"encoded {check.share_scored:.0%} of the tiles ({by_class}), and changed {check.changed} of "
            f"{check.predictions} predictions, in replays of {check.slides} held-out slides; "
            f"it applies to slides of {rule.fewest_tiles:,} to {rule.most_tiles:,} tiles",
        )
    ]


def _graph_title(graph: Graph) -> str:
    title = f"{graph.precision} {graph.role}"
    return title if graph.target == "cpu" else f"{title}, {graph.target}"


def _describe_graph(graph: Graph, rule: ValueRule | RiskRule | None) -> str:
    parity = graph.parity
    if graph.doubt:
        return f"not used by `auto`: {graph.doubt}"
    if rule and graph.precision in MEASURED_PRECISIONS:
        measured_on = f"{parity['slides']:.0f} slides" if "slides" in parity else "single tiles"
        return f"moves a {rule.gives} by up to {graph.score_error * rule.scale:.3g}, as measured on {measured_on}"
    if {"slides", "auc", "auc_float"} <= parity.keys():
        return (
            f"AUC {parity['auc']:.3f} (fp32 {parity['auc_float']:.3f}) on {parity['slides']:.0f} slides; "
            f"`auto` scores again within {graph.score_error:.3g} of the threshold"
        )
    if {"images", "map", "map_float", "close_calls"} <= parity.keys():
        return (
            f"mAP {parity['map']:.3f} (fp32 {parity['map_float']:.3f}) on {parity['images']:.0f} images, "
            f"mostly learned; `auto` scores about {parity['close_calls']:.0%} of images again, as close calls"
        )
    errors = [f"{name.removesuffix('_error')} {value:.1e}" for name, value in parity.items() if name.endswith("_error")]
    text = f"error against PyTorch: {', '.join(errors)}"
    if graph.precision == "bf16" and graph.score_error:
        text += f"; `auto` scores again within {graph.score_error:.3g} of the threshold"
    return text
