"""The launcher's restart time and idle cost: python benchmarks/launcher.py"""

import itertools
import statistics
import subprocess
import sys
import time

import psutil

LAUNCH = [sys.executable, "-m", "rolemaker", "launch", "--workers", "8", "--no-python"]
CRASHING = """
import os, time, rolemaker
job = rolemaker.init()
job.barrier()
job.rank or print(time.time())
job.barrier()
if job.restart_count < 5:
    job.rank or os.kill(os.getpid(), 9)
    job.barrier()
"""

command = [*LAUNCH, "--max-restarts", "5", sys.executable, "-c", CRASHING]
output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
moments = [float(line.split()[-1]) for line in output.splitlines()]
gaps = [later - earlier for earlier, later in itertools.pairwise(moments)]
print(f"crash to next collective: median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s")

for name, options in (
    ("one node", []),
    ("polling for other nodes", ["--nnodes", "1:2", "--rdzv-endpoint", "127.0.0.1:0"]),
):
    options += ["--rdzv-conf", "last_call_timeout=0"]
    launcher = psutil.Popen([*LAUNCH, *options, "sleep", "14"])
    time.sleep(2)
    before = sum(launcher.cpu_times()[:2])
    time.sleep(10)
    print(f"idle, {name}: {(sum(launcher.cpu_times()[:2]) - before) / 10:.2%} of a core")
    launcher.wait()
