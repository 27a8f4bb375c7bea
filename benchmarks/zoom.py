"""The CPU time and the memory that zooming from a served report costs the server. Linux only.

    python -m benchmarks.zoom [--slide S.svs] [--model MODEL.catt] [--tiles 60]

Without a slide it draws one at 40x. The default model is a tiny one, since the model costs a tile nothing.
"""

import argparse
import io
import os
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import openslide
from openslide.deepzoom import DeepZoomGenerator

from benchmarks.material import draw_slide
from benchmarks.service import Server, until
from cattctl.engine.slides.deep_zoom import OVERLAP, QUALITY, TILE

TINY_MODEL = Path(__file__).parents[1] / "tests/stored/bundle-5/slide.catt"
ACROSS = 6  # tiles in a row, as on a wide screen
REPEATS = 10  # of the page and of its thumbnail


def cpu_seconds(server):
    """Return the CPU time that the server and its decoders have used."""
    processes = {str(server.process.pid)}
    for children in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
        with suppress(OSError):  # threads come and go
            processes.update(children.read_text().split())
    stats = [Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split() for process in processes]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def served_milliseconds(server, urls):
    before = cpu_seconds(server)
    for url in urls:
        server.http.get(url).raise_for_status()
    return 1000 * (cpu_seconds(server) - before) / len(urls)


def openslide_milliseconds(generator, level, cells):
    before = time.process_time()
    for cell in cells:
        generator.get_tile(level, cell).save(io.BytesIO(), "JPEG", quality=QUALITY, subsampling="4:4:4")
    return 1000 * (time.process_time() - before) / len(cells)


def middle_cells(columns, rows, count):
    """Return the columns and rows of about `count` tiles in the middle of a level, row by row."""
    across = min(columns, ACROSS)
    down = min(rows, max(1, count // across))
    left, top = (columns - across) // 2, (rows - down) // 2
    return [(column, row) for row, column in product(range(top, top + down), range(left, left + across))]


def measure(server, slide, count):
    job = server.ended(server.ask("POST", "/v1/jobs", json={"path": slide.name}), pause=0.5)
    base = f"{server.url}/reports/{job['id']}/-"
    megabytes = server.megabytes()
    before = cpu_seconds(server)
    layout = until(lambda: (answer := server.http.get(f"{base}/slide")).status_code != 202 and answer)
    levels = layout.raise_for_status().json()["levels"]
    print(f"Opening the slide: {1000 * (cpu_seconds(server) - before):.0f} ms")
    for name in ("report", "thumbnail"):
        print(f"The {name}: {served_milliseconds(server, [f'{base}/{name}'] * REPEATS):.0f} ms")

    generator = DeepZoomGenerator(openslide.OpenSlide(slide), TILE, OVERLAP, limit_bounds=True)
    print("\n| Shrunk by | Tiles | The server, ms a tile | OpenSlide, ms a tile | Ratio |\n|---|---|---|---|---|")
    most = megabytes
    for level in reversed(levels[-4:]):
        cells = middle_cells(*generator.level_tiles[level], count)
        ours = served_milliseconds(server, [f"{base}/tiles/{level}/{column}_{row}.jpg" for column, row in cells])
        theirs = openslide_milliseconds(generator, level, cells)
        most = max(most, server.megabytes())
        print(f"| {2 ** (levels[-1] - level)} | {len(cells)} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")
    print(f"\nThe open slide added at most {most - megabytes:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slide", type=Path)
    parser.add_argument("--model", type=Path, default=TINY_MODEL)
    parser.add_argument("--tiles", type=int, default=60, help="of each level")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        slide = (options.slide or draw_slide(work / "slide.svs")).resolve()
        with Server(work, "--model", options.model, "--root", slide.parent, "--threads", 1) as server:
            measure(server, slide, options.tiles)


if __name__ == "__main__":
    main()
