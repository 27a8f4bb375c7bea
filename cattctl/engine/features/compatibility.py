"""Whether stored features were made as a model's training features were."""

import math
import re

from cattctl.engine.bundle.manifest import Claim, Fingerprint, Manifest, Tiling
from cattctl.engine.features.bag import Bag
from cattctl.engine.features.origin import Origin
from cattctl.engine.tiling.grid import MICRONS_AT_1X
from cattctl.errors import Rejected

# Two tiles' widths agree if they are this close. A scanner's "20x" is rarely exactly 0.5 mpp.
SIZE_TOLERANCE = 0.12
# The magnification that TRIDENT gives a slide whose mpp is below each limit.
MAGNIFICATIONS = {0.16: 80, 0.2: 60, 0.3: 40, 0.6: 20, 1.2: 10, 2.4: 5}

# What tools add to an encoder's name, or spell differently, and what takes its place. They apply in order.
SPELLINGS = {
    r"^stamp-extract-[\d._-]+": "",  # STAMP 1's version
    r"(-[0-9a-f]{8})+$": "",  # STAMP's hashes, of the weights and of its own code
    r"^timm:([^.]+).*": r"\1",
    r"[\W_]": "",
    r"^(prov|mahmood|xiyuewang)|12k$": "",
    "^(uni|conch|phikon)v1$": r"\1",
    "^(univ2|uni2h)$": "uni2",
    "^conchv15$": "conch15",
}
# What marks one form of an encoder. A tool that has only one form calls it by the bare name.
FORMS = r"^(clam|chief)|(cls|clsmean|full|unresized)$"
# A user's own file or repository may be called anything.
FREE_NAMES = re.compile(r"^timm:hf-hub:|\.onnx$", re.IGNORECASE)

OTHER_VERSION = "Another version of {tool} made the model's features, which may have read or encoded tiles otherwise."
OTHER_TOOL = "Another tool made the model's features, and a name does not show that two encoders are the same."
UNKNOWN_ENCODER = "The model does not know which encoder made its training features, so these could not be checked."


def require_match(bag: Bag, manifest: Manifest) -> None:
    """Reject stored features that another encoder made, or that are of another tile size."""
    difference = _describe_difference(bag, manifest)
    width = bag.features.shape[1]
    if not difference and width != manifest.width:
        difference = f"width is {width}, not {manifest.width}"
    if difference:
        raise Rejected("feature_mismatch", f"These features are not the model's: {difference}. Extract them again.")


def find_problem(bag: Bag, manifest: Manifest) -> str | None:
    """Return why a score of these stored features cannot be relied on, or None if it can."""
    if manifest.order and not manifest.keeps_stored_order and bag.coordinates is None:
        problem: str | None = (
            "The model depends on the order of the tiles, and the file has no coordinates to order them by."
        )
    elif bag.origin:
        problem = _problem_of_own_file(bag.origin, manifest)
    else:
        problem = _problem_of_foreign_file(bag.claim, manifest)
    if problem is None:
        return None
    return f"{problem} Confirm that these features were made as the training features were."


def nominal_mpp(mpp: float) -> float:
    """Return the mpp that other tools take a slide to have, since they go by its magnification: 0.5 for 0.44."""
    for limit, magnification in MAGNIFICATIONS.items():
        if mpp < limit:
            return MICRONS_AT_1X / magnification
    return mpp


def fits_tiles(claim: Claim, tiling: Tiling) -> bool:
    """Tell whether the claimed features may be of these tiles. TRIDENT states only a nominal width."""
    if not claim.microns:
        return True
    widths = [tiling.size * tiling.mpp]
    if claim.tool == "TRIDENT":
        widths.append(tiling.size * nominal_mpp(tiling.mpp))
    return any(math.isclose(claim.microns, width, rel_tol=SIZE_TOLERANCE) for width in widths)


def _problem_of_own_file(origin: Origin, manifest: Manifest) -> str | None:
    if origin.precision != "fp32":
        return f"These are {origin.precision} features, and how far they move this model's score is unknown."
    if manifest.fingerprint and origin.tissue != manifest.tissue:
        return "Another tissue rule than the model's chose these tiles."
    if manifest.knows_its_encoder:
        return None
    return OTHER_TOOL if manifest.claim else UNKNOWN_ENCODER


def _problem_of_foreign_file(claim: Claim | None, manifest: Manifest) -> str | None:
    if _says_what_training_files_said(claim, manifest):
        if manifest.references or (claim and claim.encoder):
            return None
        return (
            "The file does not say which encoder made it, and the model has no reference to compare its features with."
        )
    if not claim:
        return "The file does not say which encoder made it, so it could not be checked against the model."
    if manifest.claim and manifest.claim.tool == claim.tool:
        return OTHER_VERSION.format(tool=claim.tool)
    if manifest.knows_its_encoder or manifest.claim:
        return OTHER_TOOL
    return UNKNOWN_ENCODER


def _says_what_training_files_said(claim: Claim | None, manifest: Manifest) -> bool:
    if claim or manifest.claim:
        return claim == manifest.claim
    # The file says nothing. The model has no claim either if it was imported, or learned from cattctl's own features.
    trained_on_ours = manifest.knows_its_encoder and not manifest.check
    return not (manifest.imported or trained_on_ours)


def _describe_difference(bag: Bag, manifest: Manifest) -> str:
    """Say how the features' encoder or tiles differ from the model's, as far as both are known. It is "" if not."""
    if bag.origin and manifest.fingerprint:
        return bag.origin.fingerprint.differences(manifest.fingerprint)
    if bag.claim and manifest.fingerprint and manifest.fingerprint.tiling.normalised:
        return f"they are {bag.claim}, and the model takes tiles with the stain normalised"
    if bag.origin and bag.origin.fingerprint.tiling.normalised and manifest.claim:
        return f"they are of tiles with the stain normalised, not {manifest.claim}"
    given = bag.origin.fingerprint if bag.origin else bag.claim
    expected = manifest.claim or manifest.fingerprint
    if not (given and expected):
        return ""
    if _tiles_conflict(given, expected) or _names_conflict(_as_claim(given), _as_claim(expected)):
        return f"they are {_as_claim(given)}, not {_as_claim(expected)}"
    return ""


def _as_claim(known: Claim | Fingerprint) -> Claim:
    if isinstance(known, Claim):
        return known
    return Claim("cattctl", known.extractor, known.tiling.size * known.tiling.mpp)


def _tiles_conflict(one: Claim | Fingerprint, other: Claim | Fingerprint) -> bool:
    if isinstance(one, Fingerprint):
        return not fits_tiles(_as_claim(other), one.tiling)
    if isinstance(other, Fingerprint):
        return not fits_tiles(one, other.tiling)
    if not (one.microns and other.microns):
        return False
    return not math.isclose(one.microns, other.microns, rel_tol=SIZE_TOLERANCE)


def _names_conflict(one: Claim, other: Claim) -> bool:
    """Tell whether the two names cannot be of the same encoder."""
    if not all(claim.encoder and not FREE_NAMES.search(claim.encoder) for claim in (one, other)):
        return False
    names = {_plain_name(one.encoder), _plain_name(other.encoder)}
    if one.tool != other.tool:
        names = {re.sub(FORMS, "", name) for name in names}
    return len(names) > 1


def _plain_name(encoder: str) -> str:
    """Return the encoder's name in a spelling that all tools share."""
    name = encoder.casefold()
    for pattern, replacement in SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
