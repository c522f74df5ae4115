"""Whether the right straggler is named: python benchmarks/stragglers.py [--runs 5]

In each seeded run four workers take 50 steps of 10 ms, each step varied by up to a fifth. In half
of the runs a random worker is 20% slower. Two hosts are network namespaces, which need root.
"""

import argparse
import functools
import itertools
import json
import random
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from placements import options_for

from rolemaker import ps
from rolemaker.testing import run

STEPS, STEP_SECONDS, JITTER, SLOWDOWN = 50, 0.01, 0.2, 1.2


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def all_reduce(job, steps):
    x = np.zeros(1 << 16, "f4")
    for _ in steps:
        job.workers.all_reduce(x, out=x)


def overlapped(job, steps):
    x, request = np.zeros(1 << 16, "f4"), job.workers.ibarrier()
    for _ in steps:
        request.wait()
        request = job.workers.iall_reduce(x)
    request.wait()


def stencil(job, steps):
    group, edge = job.workers, np.zeros(1000)
    for _ in steps:
        for way in (1, -1):
            group.sendrecv(edge, (group.rank + way) % group.size, (group.rank - way) % group.size)


def parameter_server(job, steps):
    if job.is_server():
        ps.serve(job, {"w": ps.Dense(1 << 14)})
        return
    with ps.connect(job) as client:
        for _ in steps:
            client.push_pull("w", np.zeros(1 << 14, "f4"), step=True)


def work(job, pattern, compute, seed, slow):
    def steps():
        noise = random.Random(f"{seed} {job.rank}")
        for _ in range(STEPS):
            factor = noise.uniform(1 - JITTER, 1 + JITTER) * (
                SLOWDOWN if job.role_rank == slow else 1
            )
            compute(STEP_SECONDS * factor)
            yield

    pattern(job, steps())


def named(pattern, compute, workers, seed, slow, options):
    servers = 2 * (pattern is parameter_server)
    task = functools.partial(work, pattern=pattern, compute=compute, seed=seed, slow=slow)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        env = options.get("env", {}) | {"ROLEMAKER_TRACE": str(path)}
        run(task, servers + workers, f"worker:{workers},server:{servers}", env=env)
        summary = json.loads(path.read_text())["otherData"]["summary"]
    return re.findall(r"(?m)^straggler: (\w+ \d+)", summary), summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="for each case, even and uneven")
    parser.add_argument("--placements", nargs="+", default=["shm", "tcp"])
    options = parser.parse_args()
    cases = [(each, time.sleep, 4) for each in (all_reduce, overlapped, stencil, parameter_server)]
    cases += [(all_reduce, spin, 2), (all_reduce, spin, 4), (stencil, spin, 4)]
    for placement, (pattern, compute, workers) in itertools.product(options.placements, cases):
        right = {"uneven": 0, "even": 0}
        with options_for(placement) as keywords:
            for seed, kind in itertools.product(range(options.runs), right):
                slow = random.Random(seed).randrange(workers) if kind == "uneven" else None
                found, summary = named(pattern, compute, workers, seed, slow, keywords)
                if found == ([] if slow is None else [f"worker {slow}"]):
                    right[kind] += 1
                else:
                    print(f"wrong, with seed {seed} and slow worker {slow}:\n{summary}")
        case = f"{placement} {pattern.__name__}, {workers} workers that {compute.__name__}"
        print(f"{case:50} right of {options.runs}: {right}", flush=True)


if __name__ == "__main__":
    main()
