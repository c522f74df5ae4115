"""Wall time of 8 ranks from start, through a barrier, to exit: python benchmarks/startup.py"""

import compileall
import os
import statistics
import subprocess
import sys
import time

import rolemaker
from rolemaker.mpi import launcher

MPIRUN = [launcher.find_mpirun(), "-n", "8", sys.executable, "-c"]
COMMANDS = {
    "mpirun, bare mpi4py": [
        *MPIRUN,
        "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
    ],
    "mpirun, rolemaker": [*MPIRUN, "import rolemaker; rolemaker.init('symmetric').barrier()"],
}

compileall.compile_dir(os.path.dirname(rolemaker.__file__), quiet=1)  # as pip does for NumPy
times = {name: [] for name in COMMANDS}
for _ in range(8):
    for name, command in COMMANDS.items():
        start = time.perf_counter()
        subprocess.run(command, env=launcher.environment(os.environ), check=True)
        times[name].append(time.perf_counter() - start)
medians = {name: statistics.median(kept[1:]) for name, kept in times.items()}
for name, median in medians.items():
    print(f"{name:24} {median:6.2f} s {median / medians['mpirun, bare mpi4py']:6.2f}x")
