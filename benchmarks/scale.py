"""Time an epoch of five members on a cohort that does not fit in memory, against release 0.1.0.

    python -m benchmarks.scale WORK/ --released CHECKOUT/
    python -m benchmarks.scale WORK/ --bags 50 100 200

Run it under a memory limit, such as that of `docker run --memory 4g`. It writes random bags to WORK, or uses those that
are there, and drops them from the page cache before each side starts. The release is slow, so only some batches of its
first member are timed, and its figures are scaled up to the epoch. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from cattctl.limits import usable_cores
from cattctl.training.bags.memory import usable_memory

HERE = Path(__file__).resolve().parent
TILES = 15_000
WIDTH = 1024
GRID_WIDTH = 128  # tiles
COLUMNS = {
    "check_seconds": "checking, s",
    "seconds": "epoch, s",
    "cpu_seconds": "epoch, CPU s",
    "uses_a_bag": "uses of a bag",
    "reads_a_bag": "reads of a file",
    "disk_gb": "from disk, GB",
}


def write_bags(folder, count, chunked):
    """Write the bags that the folder lacks. Drawing every number anew would take longer than the benchmark."""
    folder.mkdir(parents=True, exist_ok=True)
    pool = np.random.default_rng(0).standard_normal((2 * TILES, WIDTH), np.float32)
    rows, columns = np.divmod(np.arange(TILES), GRID_WIDTH)
    paths = [folder / f"s{number}.h5" for number in range(count)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        rng = np.random.default_rng([1, number])
        features = pool[rng.permutation(len(pool))[:TILES]]
        features *= rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)
        partial = path.with_suffix(".partial")
        with h5py.File(partial, "w") as file:
            file.create_dataset("features", data=features, chunks=(1, WIDTH) if chunked else None)
            file["coords"] = np.stack([columns, rows], axis=1) * 256
        partial.rename(path)
    return paths


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(checkout, paths, flags):
    """Return the figures of one epoch, which that checkout's `cattctl train` runs in a process of its own."""
    drop_from_page_cache(paths)
    with tempfile.TemporaryDirectory() as temporary:
        table = Path(temporary, "labels.csv")
        rows = [f"{path.stem},{'ab'[number % 2]},{path.stem}" for number, path in enumerate(paths)]
        table.write_text("\n".join(["slide_id,label,patient_id", *rows]))
        command = [sys.executable, HERE / "scale_epoch.py", "train", table, "--features", paths[0].parent, *flags]
        command += ["--folds", "0", "--epochs", "1", "--device", "cpu", "-o", Path(temporary, "run")]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"Training in {checkout} ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def show(name, bags, figures):
    print(f"{name:10}{bags:6}" + "".join(f"{figures[key]:17.2f}" for key in COLUMNS), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--released", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("--bags", type=int, nargs="+", default=[200])
    parser.add_argument("--chunked", action="store_true", help="store each tile apart, as CLAM does")
    parser.add_argument("--whole", action="store_true", help="give this checkout --sample-tiles 0")
    options = parser.parse_args()

    paths = write_bags(
        options.work.resolve() / ("chunked" if options.chunked else "plain"), max(options.bags), options.chunked
    )
    size = sum(path.stat().st_size for path in paths)
    print(f"{size / 1e9:.1f} GB of features, {usable_memory() / 1e9:.1f} GB of memory, {usable_cores()} cores")
    print(f"{'':10}{'bags':>6}" + "".join(f"{heading:>17}" for heading in COLUMNS.values()))
    for count in options.bags:
        ours = measure(HERE.parent, paths[:count], ["--sample-tiles", "0"] if options.whole else [])
        show("this one", count, ours)
        if options.released:
            released = measure(options.released.resolve(), paths[:count], [])
            show("released", count, released)
            by_clock, by_cpu = (released[key] / ours[key] for key in ("seconds", "cpu_seconds"))
            print(f"The epoch is {by_clock:.1f} times as fast by the clock, and {by_cpu:.1f} times by CPU time.")


if __name__ == "__main__":
    main()
