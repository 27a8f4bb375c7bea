"""One image's report, for the endoscopist."""

from collections.abc import Mapping

from PIL import Image

from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.outputs.html import render
from cattctl.engine.outputs.html.pictures import data_url
from cattctl.engine.outputs.label_answers import label_answers, was_judged
from cattctl.results import Result
from cattctl.version import VERSION


def image_report(
    result: Result, manifest: Manifest, picture: Image.Image | None, overlays: Mapping[str, Image.Image]
) -> str:
    """Return the page. An image that was not scored has no `picture`, and no `overlays` of its labels' maps."""
    return render(
        "image.html",
        result=result,
        manifest=manifest,
        answers=label_answers(result),
        was_judged=was_judged(result),
        picture_url=data_url(picture) if picture else None,
        map_urls={label: data_url(overlay) for label, overlay in overlays.items()},
        version=VERSION,
    )
