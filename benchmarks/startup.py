"""Wall time of 8 ranks from start, through a barrier, to exit: python benchmarks/startup.py

--torch adds torchrun, which listens on every interface: run it in a network namespace.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time

import rolemaker
from rolemaker.mpi import launcher, library
from rolemaker.net import network

ENV = launcher.environment(os.environ)
MPIRUN = [launcher.find_mpirun(), "-n", "8"]
BARE = [sys.executable, "-c", "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"]
OURS = [sys.executable, "-c", "import rolemaker; rolemaker.init('symmetric').barrier()"]
LAUNCH = [sys.executable, "-m", "rolemaker", "launch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "8"]
TORCHRUN += ["--local-addr", "127.0.0.1", "--no-python", sys.executable, "-c"]
GLOO = [
    "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    "d.destroy_process_group()"
]


def by_hand():
    with network.hold_port("127.0.0.1") as holder:
        meeting = f"127.0.0.1:{holder.getsockname()[1]}"
    env = ENV | {"ROLEMAKER_SIZE": "8", "ROLEMAKER_RENDEZVOUS": meeting}
    return [subprocess.Popen(OURS, env=env | {"ROLEMAKER_RANK": str(rank)}) for rank in range(8)]


ways = {
    "mpirun, bare mpi4py": lambda: [subprocess.Popen(MPIRUN + BARE, env=ENV)],
    "mpirun, rolemaker": lambda: [subprocess.Popen(MPIRUN + OURS, env=ENV)],
}
library.load()
if not library.is_open_mpi():
    ways["by hand, rolemaker"] = by_hand
ways["rolemaker launch"] = lambda: [subprocess.Popen([*LAUNCH, "-n", "8", "--no-python", *OURS])]
if "--torch" in sys.argv:
    ways["torchrun, Gloo"] = lambda: [
        subprocess.Popen([*TORCHRUN, *GLOO], stderr=subprocess.DEVNULL)
    ]

compileall.compile_dir(os.path.dirname(rolemaker.__file__), quiet=1)  # as pip does for NumPy
times = {name: [] for name in ways}
for turn in range(12):
    for name, start in ways.items():
        if "torch" in name and turn % 3:  # it is slow, and varies little
            continue
        began = time.perf_counter()
        assert not any([process.wait() for process in start()])  # noqa: C419 (wait for all)
        times[name].append(time.perf_counter() - began)
medians = {name: statistics.median(kept[1:]) for name, kept in times.items()}
for name, median in medians.items():
    print(f"{name:24} {median:6.2f} s {median / medians['mpirun, bare mpi4py']:6.2f}x")
