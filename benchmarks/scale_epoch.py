"""One side of `benchmarks.scale`: run `cattctl train` until its first epoch ends, and print that epoch's figures.

It is run by its path, so that PYTHONPATH decides which checkout trains.
"""

import json
import os
import re
import time
from pathlib import Path

import cattctl
from cattctl.cli import main

MEMBERS = 5
RELEASED_BAGS = 48  # those of its epoch that are timed: three batches


class Meter:
    """Counts the uses of bags and the reads of their files, and times the epoch."""

    def __init__(self):
        self.started = time.perf_counter()
        self.calls = {"uses": [], "reads": []}  # lists, since several threads add to them

    def count(self, owner, name, *kinds):
        original = getattr(owner, name)

        def counted(*arguments):
            for kind in kinds:
                self.calls[kind].append(name)
            return original(*arguments)

        setattr(owner, name, counted)

    def now(self):
        disk = re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)
        return {
            "seconds": time.perf_counter(),
            "cpu_seconds": time.process_time(),
            "uses_a_bag": len(self.calls["uses"]),
            "reads_a_bag": len(self.calls["reads"]),
            "disk_gb": int(disk[1]) / 1e9,
        }

    def report(self, epoch, bags, share):
        """Run this share of an epoch, print the whole epoch's figures, and end the process."""
        before = self.now()
        epoch()
        figures = {name: (value - before[name]) / share for name, value in self.now().items()}
        figures["uses_a_bag"] /= bags
        figures["reads_a_bag"] /= bags
        figures["check_seconds"] = before["seconds"] - self.started
        print(json.dumps(figures), flush=True)
        os._exit(0)


def watch_this_checkout(meter):
    from cattctl.training.bags import epochs, stored

    meter.count(stored.Held, "read", "uses")
    meter.count(stored._InFile, "read", "uses", "reads")
    run_epoch = epochs.EpochLoop._run_epoch

    def timed(loop, training, rng):
        assert len(loop._members) == MEMBERS
        meter.report(lambda: run_epoch(loop, training, rng), len(training), share=1)

    epochs.EpochLoop._run_epoch = timed


def watch_the_release(meter):
    from cattctl.train import dataset, optimise, recipe

    meter.count(dataset.Sample, "features", "uses")
    meter.count(dataset, "_read", "reads")
    run_epoch = optimise._run_epoch
    # A part of an epoch would otherwise be taken for a small cohort, and get smaller batches.
    recipe.Recipe.steps_an_epoch = lambda settings, slides: slides // settings.batch

    def timed(member, objective, optimiser, training, rng, state):
        assert objective.spec.members == MEMBERS
        # Evenly spread, so that it holds the usual share of them in memory.
        some = training[[number * len(training) // RELEASED_BAGS for number in range(RELEASED_BAGS)]]
        share = len(some) / len(training) / MEMBERS
        meter.report(lambda: run_epoch(member, objective, optimiser, some, rng, state), len(training), share)

    optimise._run_epoch = timed


if __name__ == "__main__":
    is_the_release = Path(cattctl.__file__).with_name("train").is_dir()
    watch = watch_the_release if is_the_release else watch_this_checkout
    watch(Meter())
    main()
