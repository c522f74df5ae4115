"""What collectives cost besides time: python benchmarks/resources.py [--tcp]

--tcp (as root) adds an all-reduce across two network namespaces.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rolemaker.bench import sweep
from rolemaker.mpi import launcher
from rolemaker.testing import run


def compute(job):
    """The workers' seconds for fixed work: alone (the servers asleep), and while those wait."""
    ways = {
        "asleep": None,
        "rolemaker": job.world.barrier,
        "mpi4py": lambda: job.world.comm.Barrier(),
    }
    times = {name: [] for name in ways}
    for name in ["asleep", "rolemaker"] * 5 + ["mpi4py"]:
        job.barrier()
        start = time.perf_counter()
        if job.is_worker():
            sum(number * number for number in range(10_000_000))
        seconds = time.perf_counter() - start
        ways[name]() if ways[name] else time.sleep(max(0, 2 - seconds))
        times[name].append(job.all_reduce(seconds, "max"))
    return {name: statistics.median(kept) for name, kept in times.items()}


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def memory(job):
    x = np.ones(1 << 28, np.float32)
    before = peak_bytes()
    assert job.world.all_reduce(x, out=x)[-1] == job.size
    return peak_bytes() - before


def across_hosts(job):
    def sent():
        job.barrier()
        count = int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())
        return job.all_reduce(count * (job.local_rank == 0))

    rows = []
    for size in (1 << 20, 16 << 20, 64 << 20):
        row = sweep.measure(job.world, "all_reduce", size, "float32", "sum", 0.5)
        x, out = np.zeros((2, size // 4), np.float32)
        counts = [sent()]
        for call in (job.world.all_reduce, job.world.comm.Allreduce):
            for _ in range(3):
                call(x, out=out) if len(counts) == 1 else call(x, out)
            counts.append(sent())
        ours, raw = np.diff(counts)
        rows.append(
            f"{size >> 20} MiB {row['mpi4py_ratio']:.2f}x as fast, {ours / raw:.3f}x the bytes"
        )
    return rows


times = run(compute, 8, "symmetric", timeout=300)[0]
speeds = ", ".join(
    f"{name} {times['asleep'] / times[name]:.0%}" for name in ("rolemaker", "mpi4py")
)
print(f"4 workers' speed while 4 servers wait: {speeds}")
print(f"a 1 GiB all-reduce in place takes {max(run(memory, 4, timeout=300)) / 2**20:.1f} MiB more")
if "--tcp" in sys.argv:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import namespaces

    with namespaces.make_hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
        env = hosts.mpirun_env(folder, launcher.find_mpirun())
        print("2 namespaces of 4:", "; ".join(run(across_hosts, 8, timeout=600, env=env)[0]))
