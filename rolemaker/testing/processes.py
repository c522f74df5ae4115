"""Running a launcher so that nothing it started outlives it."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

# Launchers put ranks in new sessions, and orphans lose their parent; the environment stays.
_MARK = "ROLEMAKER_TEST_RUN"
_TIME_TO_END = 2.0


class Outcome(NamedTuple):
    status: int | None  # None: stopped at the time limit
    stdout: str
    stderr: str
    leftovers: int  # processes that outlived a launcher which ended by itself


def run_to_end(command: Sequence[str], env: Mapping[str, str], timeout: float) -> Outcome:
    mark = os.urandom(8).hex()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        launcher = subprocess.Popen(
            command, env={**env, _MARK: mark}, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = launcher.wait(timeout)
        finally:
            if status is None:
                launcher.terminate()  # lets it remove its files
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(_TIME_TO_END)
            leftovers = _end_marked(mark, patience=0 if status is None else _TIME_TO_END)
            launcher.wait()
        out.seek(0)
        err.seek(0)
        stdout, stderr = (file.read().decode(errors="replace") for file in (out, err))
    return Outcome(status, stdout, stderr, leftovers)


def _end_marked(mark: str, patience: float) -> int:
    """Kill what carries the mark and is still there after ``patience``, and count it."""
    deadline = time.monotonic() + patience
    killed: set[int] = set()
    while processes := _marked(mark):
        for process in processes if time.monotonic() >= deadline else ():
            killed.add(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    return len(killed)


def _marked(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                found.append(process)
    return found
