"""A served report in Chromium: the heatmap's register, the controls, and what it says when it cannot zoom."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service import zooming
from tests.service.parts import serving
from tests.service.zooming import measure_register, on_screen, scored_squares, settle, zoom_to_full_power

# It cuts off a part of each patch, and counts from the corner of the bounds.
REGION = [[480, 0], [3380, 0], [3380, 1100], [480, 1100], [480, 0]]
TIMES = "\N{MULTIPLICATION SIGN}"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def served(smallest, tmp_path_factory):
    """A client, the job of the marked slide, and the folder that holds the slide and the server's state."""
    folder = tmp_path_factory.mktemp("marked")
    zooming.write_marked_slide(folder / "marked.tiff")
    with serving({"m": smallest}, folder / "state", [folder]) as client:
        job = client.ended(client.submit("marked.tiff", roi={"type": "Polygon", "coordinates": [REGION]}))
        assert job["result"]["quality"]["in_roi"]
        yield client, job, folder


@pytest.fixture
def page(browser, served):
    """The test fails if the page's script fails, its policy blocks anything, or it asks another server."""
    client, _, _ = served
    with browser.new_context(viewport={"width": 1280, "height": 900}, reduced_motion="reduce") as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda x: x.url.startswith((f"{client.base_url}/", "data:")) or faults.append(x.url))
        yield page
    assert not faults


def open_report(page, client, job):
    page.goto(f"{client.base_url}/reports/{job['id']}/-/report")


def test_the_heatmap_is_in_register_from_the_whole_slide_to_full_power(page, served):
    client, job, _ = served
    open_report(page, client, job)
    geojson = client.get(f"/v1/jobs/{job['id']}/files/tiles.geojson").text
    scale, offset = zoom_to_full_power(page, geojson)

    # The cells are the slide's own, in full detail: no shift by a pixel fits them as well.
    left, top = np.rint(np.multiply(zooming.PATCHES["far"], scale) + offset).astype(int)
    shown = on_screen(page, 0)[top : top + zooming.PATCH[1], left : left + zooming.PATCH[0]]
    cells = zooming.tissue(*zooming.PATCH)
    assert np.abs(shown - cells).mean() < min(np.abs(shown - np.roll(cells, 2, axis)).mean() for axis in (0, 1)) / 2
    assert page.inner_text("#power") == f"41{TIMES}"
    assert page.inner_text("#ruler") == "20 µm"
    assert page.locator("#ruler").bounding_box()["width"] == pytest.approx(20 / zooming.MPP[0], abs=0.2)

    # The measure would notice a shift of four pixels, in any direction.
    for shift in ((4, 0), (0, -4)):
        assert measure_register(page, scored_squares(geojson) + np.tile(shift, 2))[0] > zooming.TOLERANCE


def test_the_keys_and_the_top_tiles_move_the_view_until_the_slide_is_replaced(page, served):
    def middle():
        settle(page)
        return list(page.evaluate("() => ({...viewport.getCenter(true)})").values())

    client, job, folder = served
    open_report(page, client, job)
    settle(page)
    assert page.locator("#full").bounding_box()["y"] < page.locator("#deep").bounding_box()["y"]
    tiles = page.locator(".tiles button")
    tiles.nth(1).click()
    corner = [int(number) for number in re.findall(r"[xy] (\d+)", tiles.nth(1).inner_text())]
    assert middle() == pytest.approx(np.add(corner, job["result"]["top_tiles"][0]["size"] / 2), abs=1)
    assert page.inner_text("#power") == f"41{TIMES}" and not page.is_visible("dialog")
    before = middle()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("r")  # which would turn the slide under the heatmap
    assert middle()[1] < before[1] and page.evaluate("() => viewport.getRotation()") == 0
    page.keyboard.press("n")
    expect(tiles.nth(2)).to_have_class("chosen")
    page.keyboard.press("h")
    assert not page.is_checked("#heat-on") and page.evaluate("() => overlay.opacity") == 0
    page.keyboard.press("-")
    expect(page.locator("#power")).to_have_text(f"20{TIMES}")

    slide = folder / "marked.tiff"
    content = slide.read_bytes()
    open_report(page, client, job)
    settle(page)
    slide.write_bytes(content + b"another scan")
    try:
        page.keyboard.press("f")
        expect(page.locator("#zoom-notice")).to_contain_text("has changed since it was scored")
        assert page.is_disabled("#full")
        tiles.first.click()
        assert page.is_visible("dialog")
        page.click("dialog button")
        assert not page.is_visible("dialog")
    finally:
        slide.write_bytes(content)
