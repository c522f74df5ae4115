"""One child process."""

import contextlib
import json
import os
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from rolemaker._util import descendants
from rolemaker._util.text import is_count
from rolemaker.cluster.backup import LISTS, PATH_VARIABLE
from rolemaker.errors import ConfigError, LaunchError
from rolemaker.settings import seconds, variable

Stream = int | IO[Any] | None


class ProcessContext:
    """A child in a process group and session of its own, which is ended with all its descendants.

    ``env`` is what it inherits (by default this process's), and ``variables`` are added. An
    endpoint list among those that reaches ``PADDLE_ENV_LIMIT_LEN`` characters moves to
    ``backup_env.<rank>.json`` in ``backup_dir`` (by default a temporary one).
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        variables: Mapping[str, str] | None = None,
        rank: int = 0,
        backup_dir: str | os.PathLike[str] | None = None,
        stdout: Stream = None,
        stderr: Stream = None,
        pass_fds: Sequence[int] = (),
        grace: float = 10.0,
    ) -> None:
        self.command = list(command)
        self.grace = seconds(grace, "grace")
        self._env = dict(os.environ if env is None else env)
        self._variables = dict(variables or {})
        self._rank, self._backup_dir = rank, backup_dir
        self._streams, self._pass_fds = (stdout, stderr), pass_fds
        self._mark = descendants.new_mark()
        self._cleanup = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        weakref.finalize(self, self._cleanup.close)

    def start(self) -> None:
        """Start the child. Raises ``LaunchError`` if it cannot be."""
        if self._process:
            raise LaunchError("This process has been started. Make a new ProcessContext.")
        descendants.keep_exit_statuses()
        try:
            self._process = subprocess.Popen(
                self.command,
                env=descendants.with_mark(self._environment(), self._mark),
                stdin=subprocess.DEVNULL,
                stdout=self._streams[0],
                stderr=self._streams[1],
                pass_fds=self._pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(f"{self.command[0]} could not be started: {error}.") from None

    @property
    def pid(self) -> int | None:
        """The child's process id, once started."""
        return self._process.pid if self._process else None

    def alive(self) -> bool:
        """Whether the child has started and not ended."""
        return self._process is not None and self._process.poll() is None

    def exit_code(self) -> int | None:
        """The child's status, or minus the signal that ended it; None until it ends."""
        return self._process.poll() if self._process else None

    def wait(self, timeout: float | None = None) -> int | None:
        """The ``exit_code()`` once the child ends, or None after ``timeout`` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout) if self._process else None
        return None

    def send_signal(self, number: int) -> None:
        """Signal the child alone, if it is alive."""
        if self._process:
            self._process.send_signal(number)

    def terminate(self, force: bool = False) -> None:
        """SIGTERM to the child and its descendants, and SIGKILL after ``grace`` seconds (with
        ``force``, at once). Returns when they are gone."""
        _end([self], {self._mark}, 0.0 if force else self.grace)
        self._cleanup.close()

    def _environment(self) -> dict[str, str]:
        env = self._env | self._variables
        limit = variable("PADDLE_ENV_LIMIT_LEN", env) or "48000"
        if not is_count(limit):
            raise ConfigError(f"PADDLE_ENV_LIMIT_LEN is {limit!r}. Give a number of characters.")
        moved = [name for name in LISTS if len(self._variables.get(name, "")) >= max(1, int(limit))]
        if moved:
            folder = self._backup_dir or self._cleanup.enter_context(tempfile.TemporaryDirectory())
            path = Path(folder, f"backup_env.{self._rank}.json").absolute()
            path.unlink(missing_ok=True)  # an older one may have other permissions
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                json.dump(self._variables, file)
            self._cleanup.callback(path.unlink, missing_ok=True)
            env[PATH_VARIABLE] = str(path)
        return {name: value for name, value in env.items() if name not in moved}


class ChildProcess(ProcessContext):
    """One of a launcher's children, which are ended together."""

    @property
    def mark(self) -> str:
        return self._mark

    def remove_files(self) -> None:
        self._cleanup.close()


def terminate_all(
    children: Sequence[ChildProcess], grace: float, is_urgent: Callable[[], bool]
) -> None:
    """``terminate`` several children within one grace period."""
    _end(children, {child.mark for child in children}, grace, is_urgent)
    for child in children:
        child.remove_files()


def _end(
    contexts: Sequence[ProcessContext],
    marks: set[str],
    grace: float,
    is_urgent: Callable[[], bool] = bool,
) -> None:
    # An ended child's session lives on in its orphans, unless its id has gone to a stranger.
    started = [(context.pid, context.alive()) for context in contexts if context.pid]
    sessions = {
        pid for pid, is_alive in started if pid and (is_alive or not psutil.pid_exists(pid))
    }
    descendants.end(lambda: descendants.find(marks, sessions), grace, is_urgent)
    for context in contexts:
        context.wait(timeout=1)
