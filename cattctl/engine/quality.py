"""When the state of a slide calls for a look, and when it rules out a score."""

from cattctl.engine.layout import Layout
from cattctl.engine.manifest import TissueRule
from cattctl.engine.result import Quality, Reason
from cattctl.errors import Rejected

MOST_DAMAGED = 0.05
BLURRED_FOR_REVIEW, BLURRED_FOR_REFUSAL = 0.25, 0.95
INK_FOR_REVIEW = 0.5
MICRONS_AT_1X, MAGNIFICATION_TOLERANCE = 10, 1.5  # scanners' "20x" is 0.44 to 0.55 mpp


def require_intact(damaged: int, tiles: int, cause: Exception | None = None) -> None:
    if damaged > MOST_DAMAGED * tiles:
        message = f"Over {MOST_DAMAGED:.0%} of its tiles are damaged. Copy the file again, or rescan the slide."
        raise Rejected("unreadable", message) from cause


def require_sharp(quality: Quality) -> None:
    if quality.blurred_share >= BLURRED_FOR_REFUSAL:
        raise Rejected("blurred", f"The focus check fails {quality.blurred_share:.0%} of the tissue. Rescan it.")


def slide_doubts(layout: Layout | None, rule: TissueRule) -> list[Reason]:
    if not (layout and layout.reader):  # another tool's rows may be whole regions, so their number says nothing
        return []
    doubts, quality = {}, layout.quality
    if (tiles := len(layout.coords)) < rule.min_tiles:
        doubts["little_tissue"] = f"Tiles with tissue: only {tiles}. Check that the sample is adequate."
    if quality and quality.blurred_share > BLURRED_FOR_REVIEW:
        doubts["blurred"] = f"{quality.blurred_share:.0%} of the tissue is out of focus. Look at it, or rescan it."
    if quality and quality.ink_share > INK_FOR_REVIEW:
        doubts["ink"] = f"Pen ink covers {quality.ink_mm2:.1f} mm², more than the tissue. Check what lies under it."
    if quality and quality.damaged_tiles:
        doubts["damaged_tiles"] = f"Damaged tiles left out: {quality.damaged_tiles}. Copy the file again, or rescan it."
    if quality and layout.mpp and (power := quality.stated_magnification) and _disagree(power, layout.mpp):
        doubts["mpp_mismatch"] = (
            f"The file states {layout.mpp:g} mpp, which was used, but also {power:g}x. Confirm it with --slide-mpp."
        )
    return [Reason(*doubt) for doubt in doubts.items()]


def describe_quality(quality: Quality) -> str:
    return f"tissue {quality.tissue_mm2:.3g} mm², ink {quality.ink_share:.0%}, blurred {quality.blurred_share:.0%}"


def _disagree(magnification: float, mpp: float) -> bool:
    return not 1 / MAGNIFICATION_TOLERANCE <= magnification * mpp / MICRONS_AT_1X <= MAGNIFICATION_TOLERANCE
