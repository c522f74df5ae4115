"""From a SIGKILL to the survivors' next correct all-reduce: python benchmarks/recovery.py

Four workers on one host reduce 4 KiB without pause, and a random one is killed. The time ends when
the last survivor has its result. The baseline, on MPICH, is the launcher's restart of all four.
"""

import argparse
import os
import random
import re
import signal
import statistics
import sys
import threading
import time

import numpy as np

import rolemaker
from rolemaker.mpi import launcher
from rolemaker.testing.processes import run_to_end

RANKS = 4


def work(seed):
    def die():
        print("killed", time.monotonic(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    job, choice = rolemaker.init(), random.Random(seed)
    group, x = job.workers, np.ones(1024, np.float32)
    if job.rank == choice.randrange(RANKS) and not job.restart_count:
        threading.Timer(choice.uniform(0.2, 0.3), die).start()
    try:
        while not job.restart_count:
            group.all_reduce(x)
    except rolemaker.PeerError:
        group = group.shrink()
    assert (group.all_reduce(x) == (RANKS if job.restart_count else RANKS - 1)).all()
    print("reduced", time.monotonic(), flush=True)
    time.sleep(0.2)  # or this one's exit would take a core from the others


def milliseconds(options, seed):
    launch = [sys.executable, "-m", "rolemaker", "launch", "-n", str(RANKS), *options]
    command = [*launch, __file__, "--work", str(seed)]
    outcome = run_to_end(command, launcher.environment(os.environ), 60)
    assert outcome.status == 0, outcome.stderr
    killed, reduced = (
        max(map(float, re.findall(rf"{word} (\S+)", outcome.stdout)))
        for word in ("killed", "reduced")
    )
    return 1000 * (reduced - killed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--work", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work is not None:
        work(options.work)
        return
    ways = {"continue": ["--on-failure", "continue"]}
    if not launcher.is_open_mpi(launcher.find_mpirun()):
        ways["restart"] = ["--max-restarts", "1"]
    rows = [[milliseconds(way, seed) for way in ways.values()] for seed in range(options.runs)]
    for name, times in zip(ways, zip(*rows, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    main()
