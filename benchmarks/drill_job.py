"""One job of drill.py: checked all-reduces of mixed sizes, until one rank misbehaves."""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

RANKS, TIMEOUT = 4, 1.5
SIGNALS = {"sigstop": signal.SIGSTOP, "sigkill": signal.SIGKILL, "sigint": signal.SIGINT}
FAULTS = ["raise", "exit", "return", "mismatch", "sleep", "deadlock", "slow", "pytest", *SIGNALS]


def with_rolemaker(fault):
    import rolemaker

    job = rolemaker.init(timeout=TIMEOUT if fault in ("sleep", "sigstop") else None, warn_after=3)
    return job.rank, job.world.all_reduce, job.workers.barrier, rolemaker.RoleMakerError


def with_mpi4py(fault):
    from mpi4py import MPI

    world, workers = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()

    def all_reduce(x, op="sum"):
        out = np.empty_like(x)
        world.Allreduce(x, out, getattr(MPI, op.upper()))
        return out

    return world.rank, all_reduce, workers.Barrier, MPI.Exception


def main(library, fault, culprit, seed, folder):
    def note(kind, text=None):
        Path(folder, f"{os.getpid()}.{kind}").write_text(text or str(time.time()))

    def send_signal():
        note("fault")
        os.kill(os.getpid(), SIGNALS[fault])

    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = with_rolemaker if library == "rolemaker" else with_mpi4py
    rank, all_reduce, other_barrier, library_error = start(fault)
    note("maps", Path("/proc/self/maps").read_text())
    all_reduce(np.ones(1))
    shared = random.Random(seed + 1)
    moment, delay, kind = shared.randrange(30), shared.uniform(0, 0.3), shared.randrange(4)
    if fault in SIGNALS and rank == culprit:  # these strike anywhere, in mid-transfer too
        threading.Timer(delay, send_signal).start()
    for step in range(10**9 if fault in SIGNALS else 40):
        x = np.full(shared.choice([8, 2000, 100_000, 1_500_000]), rank + step, np.float32)
        op = "sum"
        if step == moment and rank == culprit and fault not in SIGNALS:
            note("fault")
            if fault == "raise":
                raise RuntimeError("injected")
            if fault == "exit":
                sys.exit(7)
            if fault == "return":
                return
            assert fault != "pytest", "injected"
            if fault in ("sleep", "slow"):
                time.sleep(600 if fault == "sleep" else 5)
            if fault == "deadlock":
                other_barrier()
            if fault == "mismatch":
                x, op = [(x[:-1], op), (x.reshape(2, -1), op), (x.astype("i4"), op), (x, "max")][
                    kind
                ]
        try:
            total = all_reduce(x, op)
        except library_error:
            note("error")
            raise
        if not (total == sum(range(RANKS)) + RANKS * step).all():
            note("wrong")


def test_job():
    main(*sys.argv[1:3], *map(int, sys.argv[3:5]), sys.argv[5])


if __name__ == "__main__":
    if sys.argv[2] == "pytest":
        import pytest

        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", __file__]))
    test_job()
