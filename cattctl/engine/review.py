"""Step 4: the reasons why a result is not `ok`.

`CHECKS` lists the reasons for `review`. To add one, write a function from `Findings` to a message and give it a row.
An image's own faults come before them, from frame_quality.py, because a video needs those before it scores a frame.
A rejection is raised where it is found, and `explain_failure` turns it, or any other exception, into a reason.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from cattctl.aliases import Pixels
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.bundle.tasks import MultiLabel
from cattctl.engine.features import compatibility
from cattctl.engine.features.bag import Bag
from cattctl.engine.frame_quality import find_faults
from cattctl.engine.head import Score
from cattctl.engine.tiling.grid import MICRONS_AT_1X
from cattctl.engine.tiling.positions import TilePositions
from cattctl.errors import Cancelled, DecoderFailed, GpuError, Rejected, StoreError, listed
from cattctl.results import Quality, Reason, Status

log = logging.getLogger(__name__)

# The shares of a slide's tissue above which a person should look.
MOST_BLURRED = 0.25
MOST_INK = 0.5
MOST_UNSCORED = 0.2

# If more of a model's training patients than this had several slides, it is not a model of single slides.
MOST_POOLED = 0.1

MAGNIFICATION_TOLERANCE = 1.5  # a factor. Scanners' "20x" is anything from 0.44 to 0.55 mpp


@dataclass(frozen=True)
class Findings:
    """What the checks look at. Features that are only extracted, or are trained on, have no score."""

    bag: Bag
    score: Score | None = None
    manifest: Manifest | None = None  # it is there whenever `score` is
    image: Pixels | None = None  # what an image model saw
    case_slides: int | None = None  # how many slides the score is of, if the bag is one of a case's

    @property
    def positions(self) -> TilePositions | None:
        """The slide's tiles, if cattctl chose them. Another tool's are not checked, as each may be a large region."""
        positions = self.bag.positions
        return positions if positions and positions.reader else None

    @property
    def quality(self) -> Quality | None:
        """What was seen of the slide itself."""
        return self.positions.quality if self.positions else None

    @property
    def is_stored(self) -> bool:
        """Whether the features were read from a file."""
        return self.bag.numbers is None


@dataclass(frozen=True)
class Check:
    """One reason for `review`. `find` returns its message, or None if all is well."""

    code: str
    find: Callable[[Findings], str | None]
    needs_score: bool


def review(findings: Findings) -> list[Reason]:
    """Return the reasons for a person to look. With none, the result is `ok`."""
    reasons = [] if findings.image is None else find_faults(findings.image)
    for check in CHECKS:
        if check.needs_score and findings.score is None:
            continue
        if message := check.find(findings):
            reasons.append(Reason(check.code, message))
    return reasons


def find_unverified_features(findings: Findings) -> str | None:
    """Report stored features that may not have been made as the model's training features were."""
    assert findings.manifest
    if not findings.is_stored:
        return None
    return compatibility.find_problem(findings.bag, findings.manifest)


def find_unverified_model(findings: Findings) -> str | None:
    """Report a model whose encoder, or whose order of classes, was stated by the user and never checked."""
    manifest = findings.manifest
    assert manifest
    if manifest.kind == "image" or find_unverified_features(findings):
        return None
    if not (findings.is_stored or manifest.knows_its_encoder):
        return (
            "Nothing shows that this encoder made the model's training features. "
            "Export the model with slides to check it on (check_slides, or --check-slides)."
        )
    if not manifest.classes_checked:
        return (
            "Nothing shows that this imported model's classes are in the right order, so the prediction may be the "
            "reverse. Export it with slides and with predictions that name the classes (check_slides and "
            "check_predictions, or --check-slides and --check-predictions), or recalibrate it on labelled slides."
        )
    return None


def find_graph_in_doubt(findings: Findings) -> str | None:
    """Report a graph that failed its checks at export, and was used only because the caller named its precision."""
    assert findings.score
    for graph in findings.score.graphs:
        if graph.doubt:
            return f"The {graph.precision} {graph.role} is in doubt: {graph.doubt}. Use fp32."
    return None


def find_lone_slide(findings: Findings) -> str | None:
    """Report a slide that was scored alone, by a model whose bags often held several."""
    assert findings.manifest
    if findings.case_slides is not None or findings.manifest.pooled_share <= MOST_POOLED:
        return None
    return (
        "The model learned from all of a patient's slides together, and this score is of one slide alone. "
        "Score the whole case (infer_cases, or --cases)."
    )


def find_pooled_slides(findings: Findings) -> str | None:
    """Report a case of several slides, if the model has never seen slides pooled."""
    assert findings.manifest
    if (findings.case_slides or 1) == 1 or findings.manifest.pooled_share > 0:
        return None
    return (
        f"The model learned from single slides, and pooling {findings.case_slides} can hide a finding on one of them. "
        "Score each slide alone as well, or train on patients (unit, or --unit)."
    )


def find_uncertain_prediction(findings: Findings) -> str | None:
    """Report a prediction that rounding may have changed, or that the model is not sure enough of."""
    score = findings.score
    assert score
    # A graph that failed its checks gets its own reason, and its measured error cannot be trusted.
    if score.is_close_call and not find_graph_in_doubt(findings):
        rounding = "Rounding" if score.numbers else "The score is so near the threshold that rounding"
        return (
            f"{rounding} in {score.graphs[0].precision} may have changed the prediction. "
            'Score it again with precision="auto" (--precision auto).'
        )
    is_image = isinstance(score.task, MultiLabel)
    if uncertainty := score.task.describe_uncertainty(score.raw):
        return f"{uncertainty} Have a person look at the {'image' if is_image else 'slide'}."
    return None


def find_unlearned_labels(findings: Findings) -> str | None:
    """Report an image model that only guesses some of its labels."""
    assert findings.score
    task = findings.score.task
    if not (isinstance(task, MultiLabel) and task.unlearned):
        return None
    return (
        f"Held-out images did not show that the model has learned {listed(task.unlearned)}. "
        "Do not rely on that. Train it again, with more images or epochs."
    )


def find_unlearned_number(findings: Findings) -> str | None:
    """Report a regression or survival model that is not known to do better than chance."""
    assert findings.manifest
    rule = findings.manifest.numeric_rule
    if rule is None or rule.learned:
        return None
    if rule.learned is None:
        return f"No held-out patients measured this model, so do not rely on its {rule.gives}. Train it with folds."
    return f"This model did no better than chance on held-out patients, so do not rely on its {rule.gives}."


def find_unlike_training(findings: Findings) -> str | None:
    """Report a slide or an image whose pooled features lie outside those of the training data."""
    assert findings.score
    if findings.score.novelty is None or findings.score.novelty <= 1:
        return None
    if isinstance(findings.score.task, MultiLabel):
        return "It does not look like the images that the model learned from. Check what it shows, and the scope."
    return "It does not look like the slides that the model learned from. Check its organ, stain and scanner."


def find_little_tissue(findings: Findings) -> str | None:
    """Report a slide with fewer tiles than the tissue rule asks for."""
    rule_holder = findings.manifest or findings.bag.origin
    if not (findings.positions and rule_holder):
        return None
    tiles = findings.positions.tissue_tiles
    if tiles >= rule_holder.tissue.min_tiles:
        return None
    return f"Tiles with tissue: only {tiles}. Check that the sample is adequate."


def find_blur(findings: Findings) -> str | None:
    """Report a slide of which much is out of focus."""
    quality = findings.quality
    if not quality or quality.blurred_share <= MOST_BLURRED:
        return None
    return f"{quality.blurred_share:.0%} of the tissue is out of focus. Look at it, or rescan it."


def find_ink(findings: Findings) -> str | None:
    """Report a slide with more pen ink than tissue."""
    quality = findings.quality
    if not quality or quality.ink_share <= MOST_INK:
        return None
    return f"Pen ink covers {quality.ink_mm2:.1f} mm², more than the tissue. Check what lies under it."


def find_damaged_tiles(findings: Findings) -> str | None:
    """Report tiles that could not be decoded."""
    quality = findings.quality
    if not quality or not quality.damaged_tiles:
        return None
    return f"Damaged tiles left out: {quality.damaged_tiles}. Copy the file again, or rescan it."


def find_unscored_tissue(findings: Findings) -> str | None:
    """Report a slide if much of its tissue did not count toward the score, unless blur already explains that."""
    quality = findings.quality
    if not quality or quality.unscored_share <= MOST_UNSCORED or find_blur(findings):
        return None
    return (
        f"{quality.unscored_share:.0%} of the section did not count toward the score, because it is under ink, "
        "too pale, blurred, damaged or in scraps smaller than a tile. Look at the slide, or draw what was "
        "left out with the command `cattctl info SLIDE -o FOLDER`."
    )


def find_mpp_mismatch(findings: Findings) -> str | None:
    """Report a file whose resolution and magnification contradict each other."""
    if not (findings.positions and findings.quality):
        return None
    mpp = findings.positions.mpp
    magnification = findings.quality.stated_magnification
    if not (mpp and magnification):
        return None
    if 1 / MAGNIFICATION_TOLERANCE <= magnification * mpp / MICRONS_AT_1X <= MAGNIFICATION_TOLERANCE:
        return None
    return (
        f"The file states {mpp:g} mpp, which was used, but also {magnification:g}x. "
        "Confirm the slide's resolution by giving it (slide_mpp, or --slide-mpp)."
    )


# A result lists its reasons in this order.
CHECKS = [
    Check("unverified_features", find_unverified_features, needs_score=True),
    Check("unverified_model", find_unverified_model, needs_score=True),
    Check("unverified_model", find_graph_in_doubt, needs_score=True),
    Check("not_learned", find_unlearned_labels, needs_score=True),
    Check("not_learned", find_unlearned_number, needs_score=True),
    Check("lone_slide", find_lone_slide, needs_score=True),
    Check("pooled_slides", find_pooled_slides, needs_score=True),
    Check("uncertain", find_uncertain_prediction, needs_score=True),
    Check("unlike_training", find_unlike_training, needs_score=True),
    Check("little_tissue", find_little_tissue, needs_score=False),
    Check("blurred", find_blur, needs_score=False),
    Check("ink", find_ink, needs_score=False),
    Check("damaged_tiles", find_damaged_tiles, needs_score=False),
    Check("unscored_tissue", find_unscored_tissue, needs_score=False),
    Check("mpp_mismatch", find_mpp_mismatch, needs_score=False),
]


def explain_failure(error: Exception) -> tuple[Status, Reason]:
    """Return the status and the reason that an exception gives its input. `Cancelled` is raised again."""
    if isinstance(error, Cancelled):
        raise error
    if isinstance(error, StoreError):
        return "error" if error.may_pass else "rejected", Reason(error.code, error.message)
    if not isinstance(error, Rejected):
        log.debug("An input failed.", exc_info=error)
    _drop_tracebacks(error)
    if isinstance(error, Rejected):
        return "rejected", Reason(error.code, error.message)
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, DecoderFailed):
        return "error", Reason("decoder_failed", f"{cause}. Check the storage, then try again or rescan the slide.")
    if isinstance(error, GpuError):
        return "error", Reason("system", f"{cause}. Check the GPU with the command `cattctl doctor`, then try again.")
    if isinstance(error, OSError | MemoryError):
        return "error", Reason("system", f"{cause}. Check the disk and memory, then try again.")
    advice = "Try again with the `cattctl` logger at DEBUG (--debug), and report it if it recurs."
    return "error", Reason("internal", f"{cause}. {advice}")


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free the input's buffers now. A traceback's frames hold them, in a cycle that is collected only much later."""
    while error:
        error = error.with_traceback(None).__context__
