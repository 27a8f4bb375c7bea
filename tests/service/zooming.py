"""A slide with marks at known places, and measuring from a browser's pixels where the heatmap lies on it.

Nothing here asks the page where it thinks it is. The marks on the screen give the place of the slide, and
tiles.geojson gives the place of the heat on the slide.
"""

import io
import json
import zlib

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

from tests.helpers import glass, tissue

# The slide is awkward: its bounds start away from 0, no level divides it, and its pixels are not square.
WIDTH, HEIGHT, SIDE = 4099, 1403, 128
BOUNDS = (384, 256)
DOWNSAMPLES = (1, 2, 5)
MPP = (0.245, 0.255)
PATCH = (400, 280)
PATCHES = {"near": (700, 520), "far": (3450, 900)}
MARK = 40
# The top left corner of each mark, by its colour. Two lie beside each patch.
MARKS = {(0, 0, 255): (620, 450), (0, 255, 255): (1140, 820), (255, 0, 0): (3370, 830), (0, 255, 0): (3890, 1200)}
TOLERANCE = 2  # pixels of the screen. Rounding an edge to whole pixels takes up one


def write_marked_slide(path):
    pixels = glass(WIDTH, HEIGHT)
    for x, y in PATCHES.values():
        pixels[y : y + PATCH[1], x : x + PATCH[0]] = tissue(*PATCH)
    for colour, (x, y) in MARKS.items():
        pixels[y : y + MARK, x : x + MARK] = colour
    with tifffile.TiffWriter(path) as tiff:
        for down in DOWNSAMPLES:
            level = np.asarray(Image.fromarray(pixels).reduce(down))[: HEIGHT // down, : WIDTH // down]
            tiff.write(
                _stored_tiles(level, BOUNDS if down == 1 else (0, 0)),
                shape=level.shape,
                dtype=np.uint8,
                tile=(SIDE, SIDE),
                compression="zlib",
                photometric="rgb",
                resolution=[1e4 / mpp / down for mpp in MPP],
                resolutionunit="centimeter",
                subfiletype=int(down > 1),
                metadata=None,
            )
    return path


def _stored_tiles(level, start):
    padded = np.pad(level, ((0, SIDE), (0, SIDE), (0, 0)))
    for y in range(0, level.shape[0], SIDE):
        for x in range(0, level.shape[1], SIDE):
            is_scanned = x >= start[0] and y >= start[1]
            yield zlib.compress(padded[y : y + SIDE, x : x + SIDE].tobytes(), 1) if is_scanned else b""


def scored_squares(geojson):
    """Return the left, top, right and bottom of each tile of the marked slide, in level-0 pixels."""
    outlines = np.array([tile["geometry"]["coordinates"][0] for tile in json.loads(geojson)["features"]]) + BOUNDS
    return np.hstack([outlines.min(1), outlines.max(1)])


def settle(page):
    """Wait until the view is still, and each tile in it has been drawn."""
    still = """() => cells?.getFullyLoaded() && !viewer.world.needsDraw()
        && viewport.getBounds(true).equals(viewport.getBounds())"""
    page.evaluate(f"""async () => {{
        const frame = () => new Promise(requestAnimationFrame);
        const deadline = performance.now() + 60000;
        for (let calm = 0; calm < 3; calm = ({still})() ? calm + 1 : 0) {{
            if (performance.now() > deadline) throw new Error(document.querySelector("#zoom-notice").textContent);
            await frame();
        }}
    }}""")


def on_screen(page, opacity):
    page.fill("#opacity", str(opacity))
    return np.asarray(Image.open(io.BytesIO(page.locator("#deep").screenshot())).convert("RGB"), int)


def place_of_slide(pixels):
    """Return the scale and the offset that take level-0 pixels to the screen's, from the marks that are in view."""
    on_slide, seen = [], []
    for colour, corner in MARKS.items():
        # A pixel on a mark's edge counts by how much of it the mark covers.
        distance = np.abs(pixels - colour).max(2)
        if (distance < 60).any():
            weights = ndimage.binary_dilation(distance < 60, iterations=2) * (1 - distance / 235).clip(0)
            seen.append(np.add(ndimage.center_of_mass(weights)[::-1], 0.5))
            on_slide.append(np.add(corner, MARK / 2))
    assert len(seen) >= 2
    scale = np.linalg.norm(seen[-1] - seen[0]) / np.linalg.norm(on_slide[-1] - on_slide[0])
    offsets = np.array(seen) - scale * np.array(on_slide)
    assert np.ptp(offsets, axis=0).max() < 1
    return scale, offsets.mean(0)


def measure_register(page, squares):
    """Return how far the heat strays from its tiles in pixels of the screen, and the place of the slide."""
    settle(page)
    page.evaluate("() => marks.forEach((mark) => (mark.isLit = false))")  # An outline lies half outside its tile.
    bare, heated = on_screen(page, 0), on_screen(page, 1)
    scale, offset = place_of_slide(bare)
    wanted = np.zeros(bare.shape[:2], bool)
    for left, top, right, bottom in np.rint(squares * scale + np.tile(offset, 2)).astype(int).clip(0):
        wanted[top:bottom, left:right] = True
    shown = ndimage.binary_fill_holes(np.abs(heated - bare).max(2) > 8)  # a pixel may happen to have its tile's colour
    wanted = ndimage.binary_fill_holes(wanted)
    assert wanted.any() and shown.any()
    beyond = ndimage.distance_transform_cdt(~wanted)[shown].max()
    short = ndimage.distance_transform_cdt(~shown)[wanted].max()
    return max(beyond, short), (scale, offset)


def drag_to_middle(page, patch, place):
    scale, offset = place
    box = page.locator("#deep").bounding_box()
    x, y = np.add(PATCHES[patch], np.divide(PATCH, 2)) * scale + offset
    page.mouse.move(box["x"] + x, box["y"] + y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
    page.mouse.up()


def zoom_to_full_power(page, geojson, patch="far"):
    """Go from the whole of the marked slide to full power, and assert the register at both.

    `geojson` is the job's tiles.geojson. The page should be about 1280 by 900 pixels.
    """
    squares = scored_squares(geojson)
    page.click("#fit")
    stray, place = measure_register(page, squares)
    assert stray <= TOLERANCE and place[0] < 0.3
    drag_to_middle(page, patch, place)
    page.click("#full")
    stray, place = measure_register(page, squares)
    assert stray <= TOLERANCE and abs(place[0] - 1) < 0.002
    return place
