"""Starting real jobs from tests. Every one has a time limit."""

import contextlib
import filecmp
import functools
import itertools
import os
import re
import socket
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from rolemaker.mpi import launcher
from rolemaker.testing.processes import ProcessSet

ROOT = Path(__file__).parent.parent
RELEASE = ROOT / "tests/data/release-0.1"
LAUNCH = [sys.executable, "-m", "rolemaker", "launch"]
IN_CI = os.environ.get("ROLEMAKER_TESTS") == "all"


def need(is_present, what):
    """Skip where something is absent, unless all tests are required."""
    if not is_present:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


@functools.cache
def is_mpich():
    return not launcher.is_open_mpi(launcher.find_mpirun())


def environment(env=None):
    given = {name: str(value) for name, value in (env or {}).items()}
    return launcher.environment(os.environ) | {"PYTHONUNBUFFERED": ""} | given


def _xfail_if_only_open_mpi_is_left(crew):
    """Its launcher can stay after an abort across hosts: see docs/errors.md. No rank may."""
    names = {process.name() for process in crew.alive()}
    if "prterun" in names and names <= {"prterun", "prted", "sh"}:
        pytest.xfail("Open MPI's mpirun did not exit, though every rank has ended")


def _without_launcher_noise(outcome):
    """Open MPI's mpirun and its ssh child both set the child's process group. If the child has
    already called exec, the parent's call fails harmlessly, and mpirun prints a warning."""
    noise = r"(?m)^\[\S+\] plm:ssh: Warning: setpgid\(\d+,\d+\) failed in parent .*\n"
    return outcome._replace(stderr=re.sub(noise, "", outcome.stderr))


def execute_all(commands, timeout=60):
    """Run (command, variables) pairs side by side. Each must end by itself and leave no process."""
    with ProcessSet() as crew:
        started = [
            crew.start(list(map(str, command)), environment(env)) for command, env in commands
        ]
        deadline = time.monotonic() + timeout
        outcomes = [each.outcome(max(0, deadline - time.monotonic())) for each in started]
        if any(each.status is None and "MPI_ABORT was invoked" in each.stderr for each in outcomes):
            _xfail_if_only_open_mpi_is_left(crew)
    assert all(outcome.status is not None for outcome in outcomes), f"hung: {outcomes}"
    assert crew.leftovers == 0
    return list(map(_without_launcher_noise, outcomes))


def execute(command, env=None, timeout=60):
    return execute_all([(command, env)], timeout)[0]


def free_port(_handed_out=itertools.count()):  # noqa: B008
    """From a range of this test worker's own, below the ports that the kernel hands out."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 10_000 + 1000 * worker + (os.getpid() + next(_handed_out)) % 1000
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def by_hand(size, url=None, **extra):
    """The variables of each process of a job that no launcher starts."""
    shared = {"ROLEMAKER_SIZE": size, "ROLEMAKER_RENDEZVOUS": url or f"127.0.0.1:{free_port()}"}
    return [shared | {"ROLEMAKER_RANK": rank} | extra for rank in range(size)]


def versions(example):
    """Parameters for the first release's copy of an example, and for today's if that differs."""
    released, today = RELEASE / "examples", ROOT / "examples"
    is_same = all(filecmp.cmp(released / name, today / name) for name in (example, "digits.py"))
    folders = {"released": released} | ({} if is_same else {"today": today})
    return [
        pytest.param(folder / example, id=f"{example}, {age}") for age, folder in folders.items()
    ]


def serial_count(files):
    """What examples/job.py must print last."""
    contents = [path.read_bytes() for path in files]
    lines = sum(content.count(b"\n") for content in contents)
    return f"{len(files)} files, {sum(map(len, contents))} bytes, {lines} lines"


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def mpirun(n, *arguments, env=None, timeout=60):
    program = launcher.find_mpirun(environment(env))
    return execute([program, "-n", n, sys.executable, *arguments], env, timeout)


def write_script(folder, source, name="job.py"):
    path = folder / name
    path.write_text("import os, sys, time\nimport rolemaker\n" + textwrap.dedent(source))
    return path


def succeeded(outcome):
    """The standard output of a run that must have ended well."""
    assert outcome.status == 0, f"status {outcome.status}:\n{outcome.stdout}\n{outcome.stderr}"
    return outcome.stdout


def assert_quiet(outcome):
    assert succeeded(outcome) + outcome.stderr == "", outcome.stdout + outcome.stderr


def caught(call, *arguments, **keywords):
    """What a call raised on a rank, to be checked back in the test."""
    try:
        call(*arguments, **keywords)
    except Exception as error:
        return error
    return None


# A line for a script: it records the files in /dev/shm that its process has mapped.
NOTE_MAPPED_FILES = (
    "open(f'{__file__}.{os.getpid()}.maps', 'w').write(open('/proc/self/maps').read())"
)


def files_left_by(script):
    maps = [path.read_text() for path in script.parent.glob(f"{script.name}.*.maps")]
    assert maps
    return set(filter(os.path.exists, re.findall(r"/dev/shm/\S+", "".join(maps))))
