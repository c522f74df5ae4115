"""The collectives' targets on one host: python benchmarks/collectives.py [options]

Each figure is raw mpi4py's time divided by rolemaker's, in the same run, for float32 sums with
out=. Prints a Markdown table for each call, and then whether each target is met.
"""

import argparse
import collections
import statistics
import sys
import time
from typing import NamedTuple

from rolemaker.bench import machine, noise, sizes
from rolemaker.bench.options import COLLECTIVES, Options
from rolemaker.bench.sweep import Sweep
from rolemaker.testing import run

K, M = 1 << 10, 1 << 20
SIZES = (8, 96, 1120, 4 * K, 21 * K, 64 * K, 300 * K, M, 5 * M, 16 * M)
LARGE = (*(size for size in SIZES if size >= 64 * K), 64 * M)
SHARED = "all_reduce in place, on `group.empty`"
CALLS = dict.fromkeys(COLLECTIVES, SIZES)
CALLS |= {"barrier": (0,), "all_reduce": (*SIZES, 64 * M), "shared": LARGE, "round_trip": (8, 1120)}


class Point(NamedTuple):
    call: str
    size: int
    ranks: int
    ours: float  # µs
    raw: float

    @property
    def ratio(self):
        return self.raw / self.ours

    def __str__(self):
        size = f" of {sizes.name(self.size)}" if self.size else ""
        return f"{self.call}{size} at {self.ranks} ranks"


def measure(job, args):
    world, points, rows = job.world, [], []
    facts, meter = machine.describe(job, world), noise.LoadMeter(world)
    usual = Options(arrays=args.arrays, out=args.out, seconds=args.seconds, percentiles=False)
    cases = [
        (size, call)
        for call in args.collectives
        for size in (CALLS[call] if call == "barrier" else args.sizes or CALLS[call])
    ]
    # Small sizes first, and after a pause: the kernel stays busy for a while with freed memory.
    time.sleep(2)
    for size, call in sorted(cases):
        name, options, scale = call, usual, 1
        if call == "shared":
            name, options = "all_reduce", usual._replace(arrays="shared", out="in-place")
        elif call == "round_trip":
            name, scale = "latency", 2
        # Equal shares, so that MPI can use its faster form.
        share = 4 * world.size if name == "reduce_scatter" else 1
        row = Sweep(world, options).measure(name, max(share, size - size % share))
        assert row["wrong"] == 0, row
        times = row["time_us"] * scale, row["mpi4py_us"] * scale
        points.append(Point(call, size, world.size, *times))
        rows.append(row)
    return facts, points, noise.warning(rows, meter.read())


def show_table(call, points, ranks):
    print(f"\n| {SHARED if call == 'shared' else call} |", *(f"{n} ranks |" for n in ranks))
    print("|---" * (1 + len(ranks)) + "|")
    for size in dict.fromkeys(point.size for point in points):
        cells = (
            f"{p.ours:.{2 if p.ours < 10 else 1 if p.ours < 100 else 0}f} µs, {p.ratio:.2f}x |"
            for p in points
            if p.size == size
        )
        print(f"| {sizes.name(size) if size else 'no data'} |", *cells)


def mean_ratio(points):
    return statistics.geometric_mean(point.ratio for point in points)


def verdict(what, figure, target, is_met):
    print(f"| {what} | {figure} | {target} | {'met' if is_met else 'MISSED'} |")


def judge_mean(what, points, target):
    if points:
        by_ranks = (
            f"{mean_ratio(p for p in points if p.ranks == n):.2f}"
            for n in dict.fromkeys(point.ranks for point in points)
        )
        mean = mean_ratio(points)
        figure = f"{mean:.2f}x (by ranks: {', '.join(by_ranks)})"
        verdict(f"{what}: geometric mean", figure, f"{target}x", mean >= target)


def judge_worst(what, points, target):
    if points:
        worst = min(points, key=lambda point: point.ratio)
        under = sum(point.ratio < target for point in points)
        figure = f"{worst.ratio:.2f}x ({worst}); {under} of {len(points)} under"
        verdict(f"{what}: worst point", figure, f"{target}x", not under)


def show_verdicts(points):
    def of(calls, smallest=0, largest=64 * M):
        return [p for p in points if p.call in calls and smallest <= p.size <= largest]

    print("\n| what | measured | target | verdict |\n|---|---|---|---|")
    judge_worst("barrier, and all-reduce to 4 KiB", of(["barrier", "all_reduce"], 0, 4 * K), 1.5)
    judge_mean("all-reduce, 64 KiB to 64 MiB", of(["all_reduce"], 64 * K), 3)
    judge_mean("the same on `group.empty`", of(["shared"], 64 * K), 8)
    every = of(COLLECTIVES, 0, 16 * M)
    judge_mean("all collectives, 8 B to 16 MiB", every, 2)
    judge_worst("all collectives, 8 B to 16 MiB", every, 0.8)
    if trips := of(["round_trip"], 0, 4 * K):
        worst = max(trips, key=lambda point: point.ours - point.raw)
        extra = worst.ours - worst.raw
        verdict("a small round trip, minus raw", f"{extra:+.1f} µs ({worst})", "15 µs", extra <= 15)
    if every:
        calls = dict.fromkeys(point.call for point in every)
        means = (f"{call} {mean_ratio(of([call], 0, 16 * M)):.2f}" for call in calls)
        print(f"\nGeometric means to 16 MiB: {', '.join(means)}.\n\nThe worst points:")
        for point in sorted(every, key=lambda point: point.ratio)[:10]:
            print(f"- {point.ratio:.2f}x: {point}, {point.ours:.1f} µs against {point.raw:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", nargs="+", type=int, default=[2, 4, 8])
    add("--collectives", nargs="+", choices=CALLS, default=list(CALLS), help=f"shared: {SHARED}")
    add("--sizes", type=sizes.parse, help="in place of the targets' sizes, such as 8:1M:x4")
    add("--arrays", choices=("numpy", "shared", "torch"), default="numpy")
    add("--out", choices=("separate", "in-place", "none"), default="separate")
    add("--seconds", type=float, default=0.1, help="for each side of each measurement")
    add("--runs", type=int, default=1, help="jobs for each count of ranks; a point is their median")
    args, runs = parser.parse_args(), collections.defaultdict(list)
    if min(args.ranks) < 2:
        parser.error("--ranks must be 2 or more")
    for n in args.ranks * args.runs:
        facts, measured, warning = run(lambda job: measure(job, args), n, timeout=900)[0]
        for point in measured:
            runs[point[:3]].append(point)
        core = "compiled core" if facts["compiled_core"] else "no compiled core"
        print(f"{facts['library']}, {facts['placement']}, {facts['cpu']}, {core}", flush=True)
        if warning:
            print(f"noisy at {n} ranks: {warning}", file=sys.stderr)
    points = [sorted(each, key=lambda p: p.ratio)[(len(each) - 1) // 2] for each in runs.values()]
    for call in args.collectives:
        show_table(call, [point for point in points if point.call == call], args.ranks)
    show_verdicts(points)


if __name__ == "__main__":
    main()
