"""The CPU time and the memory that zooming from a served report costs the server. Linux only.

    python -m benchmarks.zoom [--slide S.svs] [--model MODEL.catt] [--tiles 60]
    python -m benchmarks.zoom --panning --model MODEL.catt [--slide S.svs] [--rounds 3]

Without a slide it draws one at 40x. The default model is a tiny one, since the model costs a tile nothing.
`--panning` measures how much longer a slide takes to score, on every core, while one person pans at full power.
"""

import argparse
import io
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path

import openslide
from openslide.deepzoom import DeepZoomGenerator

from benchmarks.material import draw_slide
from benchmarks.service import Server, until
from cattctl.engine.slides.deep_zoom import OVERLAP, QUALITY, TILE

TINY_MODEL = Path(__file__).parents[1] / "tests/stored/bundle-5/slide.catt"
ACROSS = 6  # tiles in a row, as on a wide screen
REPEATS = 10  # of the page and of its thumbnail
PANNED = 12  # tiles a second, which is a new full screen of 1920 by 1080 pixels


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


def score(server, slide):
    """Score the slide, and return the address under which its report lies."""
    job = server.ended(server.ask("POST", "/v1/jobs", json={"path": slide.name}), pause=0.1)
    return f"{server.url}/reports/{job['id']}/-"


def opened(server, base):
    """Open a report's slide, and return its layout."""
    answer = until(lambda: (answer := server.http.get(f"{base}/slide")).status_code != 202 and answer)
    return answer.raise_for_status().json()


def pan(server, urls, stop):
    """Ask for a screen of tiles each second until told to stop, and return how many came."""
    count = 0
    started = time.monotonic()
    for url in cycle(urls):
        if stop.wait(started + count // PANNED - time.monotonic()):
            break
        server.http.get(url).raise_for_status()
        count += 1
    return count


def timed_score(server, slide):
    """Return the seconds that scoring takes, by the clock and of CPU time."""
    started, before = time.monotonic(), cpu_seconds(server)
    score(server, slide)
    return time.monotonic() - started, cpu_seconds(server) - before


def measure_panning(server, slide, rounds):
    base = score(server, slide)
    layout = opened(server, base)
    cells = product(range(layout["height"] // TILE), range(layout["width"] // TILE))
    urls = [f"{base}/tiles/{layout['levels'][-1]}/{column}_{row}.jpg" for row, column in cells]
    alone, beside, tiles = [], [], 0
    for _ in range(rounds):
        alone.append(timed_score(server, slide))
        stop = threading.Event()
        with ThreadPoolExecutor(1) as person:
            panning = person.submit(pan, server, urls, stop)
            try:
                beside.append(timed_score(server, slide))
            finally:
                stop.set()
        tiles += panning.result()
    print(f"The person got {tiles / sum(seconds for seconds, _ in beside):.1f} tiles a second.\n")
    print("| Scoring a slide | Alone | While one person pans | Ratio |\n|---|---|---|---|")
    for column, name in enumerate(("Seconds", "CPU seconds")):
        quiet, panned = (statistics.median(each[column] for each in side) for side in (alone, beside))
        print(f"| {name} | {quiet:.2f} | {panned:.2f} | {panned / quiet:.2f} |")


def measure(server, slide, count):
    base = score(server, slide)
    megabytes = server.megabytes()
    before = cpu_seconds(server)
    levels = opened(server, base)["levels"]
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
    parser.add_argument("--panning", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of --panning")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        slide = (options.slide or draw_slide(work / "slide.svs")).resolve()
        threads = [] if options.panning else ["--threads", 1]
        with Server(work, "--model", options.model, "--root", slide.parent, *threads) as server:
            if options.panning:
                measure_panning(server, slide, options.rounds)
            else:
                measure(server, slide, options.tiles)


if __name__ == "__main__":
    main()
