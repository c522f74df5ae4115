"""Starting real jobs from tests. Every one has a time limit."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rolemaker.mpi import launcher
from rolemaker.testing.processes import run_to_end

ROOT = Path(__file__).parent.parent
IN_CI = os.environ.get("ROLEMAKER_TESTS") == "all"


def need(is_present, what):
    """Skip where something is absent, unless all tests are required."""
    if not is_present:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


@functools.cache
def is_mpich():
    version = subprocess.run([launcher.find_mpirun(), "--version"], capture_output=True, timeout=30)
    return b"HYDRA" in version.stdout


def execute(command, env=None, timeout=60):
    """Run a command that must end by itself and leave no process."""
    variables = launcher.environment(os.environ) | {"PYTHONUNBUFFERED": ""} | (env or {})
    outcome = run_to_end(list(map(str, command)), variables, timeout)
    assert outcome.status is not None, f"hung:\n{outcome.stdout}\n{outcome.stderr}"
    assert outcome.leftovers == 0
    return outcome


def mpirun(n, *arguments, env=None, timeout=60):
    program = launcher.find_mpirun(os.environ | (env or {}))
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
