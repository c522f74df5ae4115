"""What on_failure="continue" costs while nobody dies: python benchmarks/survival_cost.py

Each process joins the job twice, once in each mode, and the two take turns. A figure is the median,
over the turns, of the time with "continue" divided by that with "abort". TCP needs root.
"""

import argparse
import functools
import itertools
import re
import statistics
import sys

import drill_starts
import numpy as np
from against_commit import batch, count_for
from between_hosts import calls_for

import rolemaker
from rolemaker import ps

SIZES = {"64 B": 64, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
TURNS = 15


def push_pull_seconds(job, size):
    x = np.zeros(size // 4, np.float32)
    if job.is_server():
        ps.serve(job, {"w": ps.Dense(x.size)})
        return 1.0
    with ps.connect(job) as client:
        call = functools.partial(client.push_pull, "w", x, step=True, out=x)
        return batch(job.workers, call, count_for(job.workers, call))


def measure():
    jobs = [rolemaker.init("symmetric", on_failure=mode) for mode in ("continue", "abort")]
    world, ratios = jobs[0].world, {}
    for size in SIZES.values():
        pairs = zip(*(calls_for(job.world, size).items() for job in jobs), strict=True)
        for (name, (ours, *_)), (_, (default, *_)) in pairs:
            default()
            count = count_for(world, ours)
            times = [batch(world, call, count) for call in [ours, default] * TURNS]
            ratios.setdefault(name, []).append(np.median(np.divide(times[::2], times[1::2])))
        times = [push_pull_seconds(job, size) for job in jobs * TURNS]
        ratios.setdefault("push_pull", []).append(np.median(np.divide(times[::2], times[1::2])))
    if jobs[0].is_first_worker():
        print(f"{'':15}", *(f"{label:>7}" for label in SIZES))
        for name, row in ratios.items():
            print(f"{name:15}", *(f"{ratio:7.2f}" for ratio in row))
        means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
        print(f"{'geometric mean':15}", *(f"{mean:7.2f}" for mean in means))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    paths = [path for path in ("shm", "tcp") if path in drill_starts.PATHS]
    parser.add_argument("--paths", nargs="+", default=paths, choices=drill_starts.PATHS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4], choices=[2, 4])
    options = parser.parse_args()
    for path, ranks in itertools.product(options.paths, options.ranks):
        with drill_starts.for_survivors(ranks, [__file__, "--measure"], path) as (commands, _):
            outcomes, _ = drill_starts.run_all(commands, 900)
        output = "".join(each.stdout + each.stderr for each in outcomes)
        print(f"{path}, {ranks} ranks", re.sub(r"(?m)^\[.*?\] ", "", output), sep="\n", flush=True)


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["--measure"] else main()
