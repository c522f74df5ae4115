"""The ways in which drill.py starts a job. Each gives (command, variables) pairs, and any hosts."""

import contextlib
import itertools
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from rolemaker.mpi import launcher, ulfm
from rolemaker.testing.processes import ProcessSet

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import namespaces

IS_OPEN_MPI = launcher.is_open_mpi(launcher.find_mpirun())
LAUNCH = [sys.executable, "-m", "rolemaker", "launch"]
# How survivors can be started, and where their data then goes. "plain" is without shared memory.
PATHS = ["shm", "plain"] if IS_OPEN_MPI else ["shm", "plain", "tcp", "tcp plain", "by hand"]
PLAIN = {"ROLEMAKER_TRANSPORT": "mpi"}
_ports = itertools.count(20_000 + os.getpid() % 50 * 200)  # below those that the kernel hands out


@contextlib.contextmanager
def mpirun(ranks, job, path, continues=False):
    with contextlib.ExitStack() as stack:
        env = {"plain": PLAIN, "cliques": {"MPIR_CVAR_NUM_CLIQUES": "2"}}.get(path, {})
        if path.startswith("tcp"):
            hosts = stack.enter_context(namespaces.make_hosts(2))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            env = hosts.mpirun_env(folder, launcher.find_mpirun()) | _plain_if(path)
        program = launcher.find_mpirun(os.environ | env)
        options = ulfm.OPTIONS if continues else ()
        yield [([program, "-n", ranks, *options, sys.executable, *job], env)], None


@contextlib.contextmanager
def launch(ranks, job, path):
    """Over TCP, five ranks have three nodes, and fewer have two."""
    if not path.startswith("tcp"):
        yield [([*LAUNCH, "-n", ranks, *job], _plain_if(path))], None
        return
    counts = [ranks - 3, 1, 2] if ranks > 4 else [ranks - ranks // 2, ranks // 2]
    with namespaces.make_hosts(len(counts)) as hosts:
        options = ["--nnodes", len(counts), "--master-addr", hosts.address(0)]
        options += ["--rdzv-conf", "keep_alive_interval=0.5"]
        env = hosts.tcp_only | _plain_if(path) | {"ROLEMAKER_HOST_TIMEOUT": "3"}
        yield (
            [
                ([*hosts.on(node), *LAUNCH, *options, "--node-rank", node, "-n", count, *job], env)
                for node, count in enumerate(counts)
            ],
            hosts,
        )


@contextlib.contextmanager
def by_hand(ranks, job):
    shared = {"ROLEMAKER_SIZE": ranks, "ROLEMAKER_RENDEZVOUS": f"127.0.0.1:{next(_ports)}"}
    yield [([sys.executable, *job], shared | {"ROLEMAKER_RANK": at}) for at in range(ranks)], None


def for_survivors(ranks, job, path):
    """One that leaves the survivors running."""
    if IS_OPEN_MPI:
        return mpirun(ranks, job, path, continues=True)
    return by_hand(ranks, job) if path == "by hand" else launch(ranks, job, path)


def run_all(commands, limit, meanwhile=None):
    """Their outcomes, and how many processes were left. ``meanwhile`` gets the started ones."""
    with tempfile.TemporaryDirectory() as folder, ProcessSet() as processes:
        base = launcher.environment(os.environ) | {"TMPDIR": folder}  # a killed launcher's files
        started = [
            processes.start(list(map(str, command)), base | {name: str(env[name]) for name in env})
            for command, env in commands
        ]
        if meanwhile:
            meanwhile(started)
        deadline = time.monotonic() + limit
        outcomes = [each.outcome(max(0, deadline - time.monotonic())) for each in started]
    return outcomes, processes.leftovers


def remove_files_left(maps):
    """Those in /dev/shm that still exist, of the files that the ranks had mapped."""
    files = set(filter(os.path.exists, re.findall(r"/dev/shm/\S+", "".join(maps))))
    for file in files:
        os.unlink(file)
    return files


def _plain_if(path):
    return PLAIN if path.endswith("plain") else {}
