"""What a trace adds to a call: python benchmarks/tracing.py

Each process joins the job twice, once with a trace, and the two take turns. A figure is the median
difference, on the slowest rank.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
from against_commit import batch, count_for
from survival_cost import push_pull_seconds

import rolemaker
from rolemaker.testing import run

TURNS = 101


def calls_of(job):
    group, x = job.world, np.zeros(16, "f4")
    partner = 1 - group.rank

    def span():
        with job.span("step"):
            pass

    return {
        "barrier": group.barrier,
        "all_reduce of 64 B": lambda: group.all_reduce(x, out=x),
        "all_gather of a dict": lambda: group.all_gather({"loss": 0.5}),
        "sendrecv of 64 B": lambda: group.sendrecv(x, partner, partner),
        "an empty span": span,
    }


def measure(plain, transport, path):
    traced, times = rolemaker.init("symmetric", transport=transport, trace=path), {}
    for (name, off), on in zip(calls_of(plain).items(), calls_of(traced).values(), strict=True):
        on()
        count = count_for(plain.world, off)
        times[name] = [batch(plain.world, call, count) for call in [off, on] * TURNS]
    times["push_pull of 64 B"] = [push_pull_seconds(job, 64) for job in [plain, traced] * TURNS]
    return {name: np.reshape(each, (TURNS, 2)).T * 1e6 for name, each in times.items()}


def main():
    for transport in ("auto", "mpi"):
        with tempfile.TemporaryDirectory() as folder:
            task = functools.partial(measure, transport=transport, path=Path(folder, "trace.json"))
            results = run(task, 2, "symmetric", timeout=600, transport=transport)[1]
        for name, (off, on) in results.items():
            print(f"{transport:5} {name:22} {np.median(off):7.2f} µs {np.median(on - off):+6.2f}")


if __name__ == "__main__":
    main()
