"""One job of drill.py: checked all-reduces, and then one rank ends in an unusual way."""

import atexit
import concurrent.futures
import ctypes
import io
import math
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import rolemaker
from rolemaker import ps


def swap_stderr_in_hook():
    """As torch.distributed.init_process_group does."""

    def hook(*arguments, inner=sys.excepthook):
        real, sys.stderr = sys.stderr, io.StringIO()
        inner(*arguments)
        text, sys.stderr = sys.stderr.getvalue(), real
        real.write(text)

    sys.excepthook = hook


def hook(job, culprit):
    swap_stderr_in_hook()
    assert job.rank != culprit, "injected"
    job.barrier()


def exit_in_with(job, culprit):
    with job:
        sys.exit(7) if job.rank == culprit else time.sleep(600)


def os_exit(job, culprit):
    os._exit(0) if job.rank == culprit else job.barrier()


def idle_pool(job, culprit):
    concurrent.futures.ThreadPoolExecutor().submit(int).result()
    (job.workers if job.rank == culprit else job.world).barrier()


def left_with_task(job, culprit):
    if job.rank != culprit:
        job.world.recv_any()


def wrapped(job, culprit):
    if job.rank == culprit:
        job.close()
        time.sleep(0.3)
        os._exit(5)
    try:
        job.barrier()
    except rolemaker.PeerError:
        raise RuntimeError("wrapped") from None


def at_exit(job, culprit):
    at_exit.call = lambda: print("at exit", job.all_reduce(5))


def close_in_except(job, culprit):
    try:
        next(iter(())) if job.rank == culprit else job.barrier()
    except StopIteration:
        job.close()


def holds_the_gil(job, culprit):
    other = rolemaker.init(lambda rank, size: "server" if rank == culprit else "worker")
    if other.is_server():
        ps.serve(other, {"w": ps.Dense(1, ps.SGD(lambda _: ctypes.PyDLL(None).sleep(7) + 1))})
        return
    with ps.connect(other) as client:
        print("pulled", client.push_pull("w", [1], step=True, timeout=math.inf))


def half_line(job, culprit):
    if job.rank == culprit:
        print("loading...", end="")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


ENDINGS = {
    "a hook swaps stderr": hook,
    "exit in with": exit_in_with,
    "os._exit(0)": os_exit,
    "deadlock, idle pool": idle_pool,
    "leaves with a task": left_with_task,
    "wrapped PeerError": wrapped,
    "collective at exit": at_exit,
    "close in except": close_in_except,
    "holds the GIL": holds_the_gil,
    "half a line": half_line,
}
OF_THE_LAUNCHER = ("os._exit(0)", "wrapped PeerError", "half a line")


def main(fault, culprit, seed, folder):
    def note(kind, text=None):
        Path(folder, f"{os.getpid()}.{kind}").write_text(text or str(time.time()))

    at_exit.call = bool
    atexit.register(lambda: at_exit.call())
    os.environ["ROLEMAKER_HOST_TIMEOUT"] = "1" if fault == "holds the GIL" else "30"
    job, shared = rolemaker.init(), random.Random(seed + 1)
    note("maps", Path("/proc/self/maps").read_text())
    for step in range(1 + shared.randrange(30)):
        x = np.full(shared.choice([8, 2000, 100_000, 1_500_000]), job.rank + step, np.float32)
        if not (job.all_reduce(x) == sum(range(job.size)) + job.size * step).all():
            note("wrong")
    job.barrier()
    if job.rank == culprit:
        note("fault")
    ENDINGS[fault](job, culprit)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
