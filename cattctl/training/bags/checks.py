"""The options that cannot be used for a slide model. They are refused before any file is read."""

from cattctl.errors import UsageError
from cattctl.training.bags.recipe import ARCHITECTURES, DEFAULT_ARCHITECTURE, PRESETS, unused_options
from cattctl.training.options import FOR_IMAGES, Options, named

FOR_ENCODING = ("extractor", "weights", "tile_size", "mpp", "icc", "mean", "std", "cache", "precision")


def check_bag_options(options: Options) -> None:
    """Raise `UsageError` for an option that would be ignored, or that cannot be met."""
    options.refuse(FOR_IMAGES, "without --images")
    architecture = options.arch or DEFAULT_ARCHITECTURE
    if architecture not in ARCHITECTURES:
        raise UsageError(
            f"{architecture} is not an architecture for slides. Use {', '.join(ARCHITECTURES)}, "
            f"or give {named('images')} for a multi-label one."
        )
    if options.preset not in (None, *PRESETS):
        raise UsageError(
            f"{options.preset} is not a preset for slides. Use {' or '.join(PRESETS)}, "
            f"or give {named('images')} for the preset paper."
        )
    if options.task != "classification":
        options.refuse(["classes", "preset"], f"for {options.task}")
    if options.features:
        options.refuse(FOR_ENCODING, "with --features, which are already made")
    options.refuse(sorted(unused_options(architecture)), f"with {architecture}")
    if options.parameters == "shared" and architecture == "abmil-catt":
        raise UsageError("abmil-catt cannot share parameters: ABMIL has no query or key maps for CATT to share.")
    if options.pool == "critical" and architecture != "dsmil-catt":
        raise UsageError(f"{architecture} cannot pool by the critical tile: only DSMIL has one.")
    if options.features and "stain" in (options.deconfound or ""):
        raise UsageError(f"Normalising the stain needs {named('slides')}, because it is done before tiles are encoded.")
