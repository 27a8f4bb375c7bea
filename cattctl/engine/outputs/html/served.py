"""A stored report as a server shows it: with a viewer that zooms to the cells, or as a small picture.

All that users wrote in a report is escaped, so only our own markup can match the patterns here.
"""

import base64
import io
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cattctl.aliases import PathLike
from cattctl.engine.outputs.html import render
from cattctl.engine.outputs.html.scripts import policy_hash, script_of

OWN_POLICY = re.compile(r'<meta http-equiv="Content-Security-Policy"[^>]*>')
OWN_SCRIPT = re.compile(r"<script>.*</script>", re.DOTALL)
FIRST_PICTURE = re.compile(r'<(?:img src|image href)="data:image/jpeg;base64,([^"]*)"')
HEAT = re.compile(r'<image id="heat" href="data:image/png;base64,([^"]*)"')
HAS_MAP = '<svg id="map"'
HAS_LAYOUT = re.compile(r'<svg id="map"[^>]* data-layout=')
HEADER = "<header>"

POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# A page that keeps its own script keeps its own policy too. Release 0.1.0 closes a dialog with a form.
SANDBOX = "sandbox allow-scripts allow-forms allow-top-navigation-by-user-activation; frame-ancestors 'none'"
HEAT_OPACITY = 0.6  # in a thumbnail


class ServedReport(NamedTuple):
    """A page, and the Content-Security-Policy header that it must be sent with."""

    html: str
    policy: str


def served_report(report: PathLike, *, back: str | None = None, accession: str | None = None) -> ServedReport:
    """Return a stored report.html as a page that zooms to the cells, if it is that of a scored slide.

    The page asks for two relative addresses. `slide` must give `DeepZoom.describe()` as JSON, or the status 202 or 503
    if the page should ask again. Any answer but 200 has a `detail` that the page shows.
    `tiles/LEVEL/COLUMN_ROW.jpg` must give `DeepZoom.tile`, or 422 for a damaged tile, or 409 or 503 to
    send the page back to `slide`.

    Args:
        report: The file. One that release 0.1.0 wrote keeps its own viewer, and says so.
        back: The address of a list of reports, for a link at the top.
        accession: The case's accession number, which is shown there too.
    """
    page = Path(report).read_text("utf-8", errors="replace")
    can_zoom = bool(HAS_LAYOUT.search(page))
    top = render("served_top.html", back=back, accession=accession, is_too_old=HAS_MAP in page and not can_zoom)
    page = page.replace(HEADER, top + HEADER, 1)
    if not can_zoom and OWN_SCRIPT.search(page):
        return ServedReport(page, SANDBOX)
    if not can_zoom:
        return ServedReport(page, f"{POLICY}; img-src data:")
    viewer, policy = _zooming_viewer()
    page = OWN_POLICY.sub("", page, count=1)
    return ServedReport(OWN_SCRIPT.sub(lambda _: viewer, page, count=1), policy)


def report_thumbnail(report: PathLike, side: int = 240) -> bytes | None:
    """Return a stored report's first picture as a JPEG of at most `side` pixels, or None if it has no picture.

    A slide's has its heatmap on it. A report never holds a slide's label.
    """
    with suppress(OSError, ValueError):  # the file has gone, or is damaged
        page = Path(report).read_text("utf-8", errors="replace")
        if found := FIRST_PICTURE.search(page):
            picture = _small_picture(found[1], side)
            if found := HEAT.search(page):
                heat = _small_picture(found[1], side).resize(picture.size)
                picture.paste(heat, mask=heat.getchannel("A").point(lambda alpha: round(alpha * HEAT_OPACITY)))
            content = io.BytesIO()
            picture.save(content, "JPEG", quality=85)
            return content.getvalue()
    return None


def _small_picture(encoded: str, side: int) -> Image.Image:
    picture = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["JPEG", "PNG"])
    picture.thumbnail((side, side), Image.Resampling.BOX)
    return picture


@cache
def _zooming_viewer() -> tuple[str, str]:
    """Return the markup that takes the place of a report's script, and the policy under which it runs."""
    scripts = [script_of("openseadragon/openseadragon.min.js"), script_of("ruler.js", "overlay.js", "zoom.js")]
    hashes = " ".join(f"'{policy_hash(script)}'" for script in scripts)
    policy = f"{POLICY}; img-src 'self' data:; connect-src 'self'; script-src {hashes}"
    return render("zoom.html", scripts=scripts), policy
