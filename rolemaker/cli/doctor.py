"""``rolemaker doctor``."""

import argparse
import functools
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable

from rolemaker import cluster
from rolemaker._util import compiled
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.mpi import launcher
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.settings import LAYOUT
from rolemaker.testing.processes import run_to_end
from rolemaker.transport import shared_memory

_SMALL_SHM = 256 << 20
_TRIAL = [sys.executable, "-m", "rolemaker.cli.trial"]


class _Note(Exception):
    """A check's warning: jobs will run, but more slowly, or not under every launcher or host."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(options: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "MPI library": _library,
        "mpirun": _mpirun,
        "environment": _environment,
        "compiled core": _compiled_core,
        "shared memory": _shared_memory,
        "addresses": _addresses,
        "all-reduce": _trial,
    }
    status = 0
    for name, check in checks.items():
        try:
            verdict, finding = "ok", check()
        except _Note as note:
            verdict, finding = "note", str(note)
        except RoleMakerError as error:
            verdict, finding, status = "FAIL", str(error), 1
        print(f"{verdict:5}{name:15}" + finding.replace("\n", "\n" + " " * 20), flush=True)
    return status


@functools.cache
def _library_name() -> str:
    return _run_trial([*_TRIAL, "load"], "Loading MPI")


def _library() -> str:
    name = _library_name()
    if name.startswith("Open MPI"):
        raise _Note(
            f"{name}. It works under mpirun; for torchrun, Paddle's launcher or starting by hand, "
            "use MPICH: 'pip install mpich'."
        )
    return name


def _mpirun() -> str:
    path, name = launcher.find_mpirun(), _library_name()
    if launcher.is_open_mpi(path) != name.startswith("Open MPI"):
        raise ConfigError(
            f"{path} does not belong to {name}, so each process would run alone. "
            "Use that library's mpirun, or point MPI4PY_LIBMPI at this one's library."
        )
    typed = shutil.which("mpirun")
    if not (typed and os.path.samefile(typed, path)):
        raise _Note(f"{path}, but typing mpirun gives {typed or 'nothing'}. Put it first on PATH.")
    return path


def _environment() -> str:
    info = cluster.detect(os.environ)
    return f"the variables of {info.source}; see 'rolemaker explain'" if info else "no launcher"


def _compiled_core() -> str:
    if compiled.core:
        return "in use"
    if compiled.is_switched_off:
        raise _Note(f"switched off by {compiled.SWITCH}, so calls are slower. Unset that.")
    raise _Note(
        f"missing ({compiled.absence}), so NumPy does its work, with the same results but slower. "
        "Install a C compiler and Python's headers (on Debian: gcc and python3-dev), then install "
        "rolemaker again with pip's --force-reinstall --no-cache-dir."
    )


def _shared_memory() -> str:
    if shared_memory.share(8 << 20, 0, True, lambda item: [item]) is None:
        raise _Note(
            "none, so collectives go over MPI, which is slower. It needs Linux, memfd_create or "
            "room in /dev/shm, and on any processor but x86-64 the compiled core."
        )
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free < _SMALL_SHM:
        raise _Note(
            f"works, but /dev/shm has only {free >> 20} MiB free, and MPI takes about 5 for each "
            "rank. In a container, raise --shm-size."
        )
    return f"works; /dev/shm has {free >> 20} MiB free"


def _addresses() -> str:
    try:
        network.listen(Endpoint(network.LOOPBACK, 0))[0].close()
    except OSError as error:
        raise ConfigError(f"loopback is unusable ({error}). Run 'ip link set lo up'.") from None
    address = network.own_address(shared_with_other_hosts=True)
    if Endpoint(address).is_loopback:
        raise _Note(
            "only loopback, which is enough for one host. For more, set ROLEMAKER_INTERFACE or "
            "ROLEMAKER_ADDRESS."
        )
    return f"{socket.gethostname()} publishes {address} to other hosts"


def _trial() -> str:
    command = [launcher.find_mpirun(), "-n", "2", *_TRIAL, "reduce"]
    result = _run_trial(command, "The job of 2 ranks")
    if not result.startswith("sum 2 "):
        raise ConfigError(f"2 ranks gave {result}, so each ran alone. Mend the failures above.")
    return f"2 ranks: {result}"


def _run_trial(command: list[str], what: str) -> str:
    outcome = run_to_end(command, launcher.environment(os.environ) | {LAYOUT: ""}, timeout=60)
    said = dict(re.findall(r"^(result|error|crash): (.*)", outcome.stdout, re.MULTILINE))
    if outcome.status == 0 and "result" in said:
        return str(said["result"])
    if "error" in said:
        raise ConfigError(said["error"])
    if "crash" in said:
        raise ConfigError(
            f"The MPI library crashed: {said['crash']}. Your script is not the cause. Try another "
            "library, such as that of 'pip install mpich', and unset any LD_PRELOAD."
        )
    ending = "hung" if outcome.status is None else f"ended with status {outcome.status}"
    tail = "\n".join((outcome.stderr or outcome.stdout).strip().splitlines()[-8:])
    raise ConfigError(f"{what} {ending}. Mend the failures above, or this:\n{tail}")
