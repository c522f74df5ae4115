"""Running a launcher so that nothing it started outlives it."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rolemaker._util import descendants

_TIME_TO_END = 2.0


class Outcome(NamedTuple):
    status: int | None  # None: still running at the time limit
    stdout: str
    stderr: str
    leftovers: int = 0  # processes that outlived a launcher which ended by itself


class Started:
    """A process that a ``ProcessSet`` has started. Its output goes to files."""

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


class ProcessSet:
    """Starts processes and, at the end of its ``with``, ends them and all that they started."""

    def __init__(self) -> None:
        self.leftovers = 0  # after the ``with``: how many processes had to be killed
        self._mark = descendants.new_mark()
        self._folder = tempfile.TemporaryDirectory(prefix="rolemaker-")
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> Started:
        descendants.keep_exit_statuses()
        started = Started(command, descendants.with_mark(env, self._mark), self._folder.name)
        self._started.append(started.process)
        return started

    def alive(self) -> set[Any]:
        """The processes that were started here, or by those, and still run."""
        return descendants.find([self._mark])

    def __enter__(self) -> "ProcessSet":
        return self

    def __exit__(self, *_: object) -> None:
        running = [process for process in self._started if process.poll() is None]
        for process in running:
            process.terminate()  # lets a launcher remove its files
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIME_TO_END)
        patience = 0 if running else _TIME_TO_END
        self.leftovers = descendants.end(self.alive, patience, first_signals=())
        for process in running:
            process.wait()
        self._folder.cleanup()


def run_to_end(command: Sequence[str], env: Mapping[str, str], timeout: float) -> Outcome:
    with ProcessSet() as processes:
        outcome = processes.start(command, env).outcome(timeout)
    return outcome._replace(leftovers=processes.leftovers)
