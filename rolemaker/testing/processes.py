"""Running a launcher so that nothing it started outlives it."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

# Launchers put ranks in new sessions, and orphans lose their parent; the environment stays.
_MARK = "ROLEMAKER_TEST_RUN"
_TIME_TO_END = 2.0


class Outcome(NamedTuple):
    status: int | None  # None: still running at the time limit
    stdout: str
    stderr: str
    leftovers: int = 0  # processes that outlived a launcher which ended by itself


class Started:
    """A process of a ``Crew``."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: str) -> None:
        self._paths = [Path(folder, os.urandom(4).hex()) for _ in range(2)]
        with self._paths[0].open("wb") as out, self._paths[1].open("wb") as err:
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def outcome(self, timeout: float) -> Outcome:
        """What it has printed once it ends, or after ``timeout`` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        stdout, stderr = (path.read_bytes().decode(errors="replace") for path in self._paths)
        return Outcome(self.process.returncode, stdout, stderr)


class Crew:
    """Starts processes and, at the end of its ``with``, ends them and all that they started."""

    def __init__(self) -> None:
        self.leftovers = 0  # outlived processes that had all ended by themselves
        self._mark = os.urandom(8).hex()
        self._folder = tempfile.TemporaryDirectory(prefix="rolemaker-")
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> Started:
        started = Started(command, {**env, _MARK: self._mark}, self._folder.name)
        self._started.append(started.process)
        return started

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        running = [process for process in self._started if process.poll() is None]
        for process in running:
            process.terminate()  # lets a launcher remove its files
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIME_TO_END)
        self.leftovers = _end_marked(self._mark, patience=0 if running else _TIME_TO_END)
        for process in running:
            process.wait()
        self._folder.cleanup()


def run_to_end(command: Sequence[str], env: Mapping[str, str], timeout: float) -> Outcome:
    with Crew() as crew:
        outcome = crew.start(command, env).outcome(timeout)
    return outcome._replace(leftovers=crew.leftovers)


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
