"""What collectives cost besides time: python benchmarks/resources.py"""

import functools
import statistics
import threading
import time

import numpy as np

from rolemaker.bench.timing import interleaved
from rolemaker.testing import run


def compute(job):
    """The workers' speed while the servers wait, over that in the round before, when they slept."""
    ways = {
        "asleep": None,
        "rolemaker": job.world.barrier,
        "mpi4py": lambda: job.world.comm.Barrier(),
    }
    speeds = {"rolemaker": [], "mpi4py": []}
    for name in ["asleep", "rolemaker"] * 25 + ["asleep", "mpi4py"] * 5:
        time.sleep(0.2)  # so that each round finds the scheduler in the same state
        job.barrier()
        start = time.perf_counter()
        if job.is_worker():
            sum(number * number for number in range(4_000_000))
        seconds = time.perf_counter() - start
        ways[name]() if ways[name] else time.sleep(max(0, 1 - seconds))
        total = job.all_reduce(seconds if job.is_worker() else 0)
        if name == "asleep":
            alone = total
        else:
            speeds[name].append(alone / total)
    return {name: statistics.median(kept) for name, kept in speeds.items()}


def watching(job):
    """What a deadline costs a call that succeeds, and the monitor thread's share of a core."""
    monitor = next(thread for thread in threading.enumerate() if thread.name.endswith("monitor"))
    clock = time.pthread_getcpuclockid(monitor.ident)
    start, used, costs = time.monotonic(), time.clock_gettime(clock), []
    for size in (8, 64 << 10, 1 << 20):
        x = np.zeros(size // 4, np.float32)
        calls = {
            str(limit): functools.partial(job.world.all_reduce, x, out=x, timeout=limit)
            for limit in (60.0, None)
        }
        timed, untimed = interleaved(job.world, calls, 1.0).values()
        costs.append(f"{timed.typical / untimed.typical - 1:+.1%} at {size} B")
    share = (time.clock_gettime(clock) - used) / (time.monotonic() - start)
    return f"a deadline costs {', '.join(costs)}; the monitor uses {share:.2%} of a core"


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def memory(job):
    x = np.ones(1 << 28, np.float32)
    before = peak_bytes()
    assert job.world.all_reduce(x, out=x)[-1] == job.size
    return peak_bytes() - before


print(run(watching, 2)[0])
by_way = run(compute, 8, "symmetric", timeout=300)[0]
speeds = ", ".join(f"{name} {speed:.0%}" for name, speed in by_way.items())
print(f"4 workers' speed while 4 servers wait: {speeds}")
print(f"a 1 GiB all-reduce in place takes {max(run(memory, 4, timeout=300)) / 2**20:.1f} MiB more")
