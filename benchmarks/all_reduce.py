"""float32 all-reduce against mpi4py's Allreduce, interleaved: python benchmarks/all_reduce.py"""

import statistics
import time

import numpy as np

from rolemaker.testing import run

SIZES = [64 << 10, 1 << 20, 16 << 20, 64 << 20]


def measure(job):
    world, comm, rows = job.world, job.world.comm, []
    for size in SIZES:
        x = np.ones(size // 4, np.float32)
        out = np.zeros_like(x)
        calls = [lambda: world.all_reduce(x, out=out), lambda: comm.Allreduce(x, out)]  # noqa: B023
        repeats, times = max(1, (8 << 20) // size), [[], []]
        for _ in range(6):
            for call, kept in zip(calls, times, strict=True):
                world.barrier()
                start = time.perf_counter()
                for _ in range(repeats):
                    call()
                kept.append(world.all_reduce((time.perf_counter() - start) / repeats, "max"))
                assert out[-1] == job.size
        rows.append([statistics.median(kept[1:]) * 1e6 for kept in times])
    return rows


ratios = []
for n in (2, 4, 8):
    for size, (ours, raw) in zip(SIZES, run(measure, n, timeout=300)[0], strict=True):
        ratios.append(raw / ours)
        print(f"{n} ranks {size >> 10:6} KiB {ours:9.0f} µs, raw {raw:9.0f} µs: {ratios[-1]:.2f}x")
print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")
