"""The collectives' targets at 2, 4 and 8 ranks: python benchmarks/collectives.py [--gloo]

Each figure is a baseline's time divided by rolemaker's, in the same run.
"""

import statistics
import sys

import numpy as np

from rolemaker.bench import sweep
from rolemaker.bench.timing import interleaved
from rolemaker.testing import run

K, M = 1 << 10, 1 << 20
SECONDS = 0.25
WITH_GLOO = "--gloo" in sys.argv
POINTS = [
    ("barrier", 0),
    *(("all_reduce", size) for size in (8, 4 * K, 64 * K, M, 16 * M, 64 * M)),
    *((name, size) for name in ("all_gather", "broadcast") for size in (64 * K, M, 16 * M)),
]


def measure(job):
    world, comm, results = job.world, job.world.comm, {}
    with sweep.gloo_over(job, world, WITH_GLOO) as gloo:
        for name, size in POINTS:
            against = gloo if name in ("barrier", "all_reduce") else None
            row = sweep.measure(world, name, size, "float32", "sum", SECONDS, against)
            assert row["wrong"] == 0
            results[name, size] = (row["time_us"], row["mpi4py_us"], row["gloo_us"])
    item = {"rank": job.rank, "loss": 0.5, "name": "worker"}
    xs, outs = ([np.ones(K, np.float32) for _ in range(100)] for _ in range(2))

    def raw_loop():
        for x, out in zip(xs, outs, strict=True):
            comm.Allreduce(x, out)

    pairs = {
        "all_gather of an object": (lambda: world.all_gather(item), lambda: comm.allgather(item)),
        "all_reduce_many": (lambda: world.all_reduce_many(xs, out=outs), raw_loop),
    }
    for name, calls in pairs.items():
        timings = interleaved(world, dict(zip("ab", calls, strict=True)), SECONDS)
        results[name, 0] = (timings["a"].typical * 1e6, timings["b"].typical * 1e6, None)
    return results


by_ranks = [run(measure, n, timeout=600)[0] for n in (2, 4, 8)]
for key in by_ranks[0]:
    cells = (
        f"{ours:9.1f} µs {raw / ours:5.2f}x" + (f" (Gloo {gloo / ours:5.1f}x)" if gloo else "")
        for ours, raw, gloo in (results[key] for results in by_ranks)
    )
    print(f"{key[0]:24}{key[1] or '':>9}", *cells)
for name in ("all_reduce", "all_gather", "broadcast"):
    large = [r[key] for r in by_ranks for key in r if key[0] == name and key[1] >= 64 * K]
    mean = statistics.geometric_mean(raw / ours for ours, raw, _ in large)
    print(f"{name} from 64 KiB: geometric mean {mean:.2f}x")
