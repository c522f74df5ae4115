"""One child process."""

import contextlib
import os
import signal
import subprocess
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import psutil

from rolemaker._util import descendants
from rolemaker._util.keywords import also_named
from rolemaker.errors import LaunchError
from rolemaker.launch import backup_file
from rolemaker.settings import seconds

Stream = int | IO[Any] | None

_RETRY_PAUSE = 0.2  # as in Paddle


class ProcessContext:
    """A child in a process group and session of its own, which is ended with all its descendants.

    ``command`` (Paddle's ``cmd``) is a program and its arguments, or just a program. Only with
    ``shell=True`` does a shell read it. ``out`` and ``err`` are Paddle's names for ``stdout`` and
    ``stderr``. With ``group=False`` the child stays in this process's group, and is ended alone.
    A ``preexec_fn`` runs in the child in place of making a session. ``stdin=None`` gives it this
    process's standard input; by default it has none.

    ``env`` is what it inherits (by default this process's), and ``variables`` are added. An
    endpoint list that reaches ``PADDLE_ENV_LIMIT_LEN`` characters moves to
    ``backup_env.<rank>.json`` in ``backup_dir``, else in ``PADDLE_LOG_DIR`` or a temporary folder.
    """

    @also_named(cmd="command")
    def __init__(
        self,
        command: Sequence[str] | str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        out: Stream = None,
        err: Stream = None,
        group: bool = True,
        preexec_fn: Callable[[], object] | None = None,
        shell: bool = False,
        *,
        variables: Mapping[str, str] | None = None,
        rank: int = 0,
        backup_dir: str | os.PathLike[str] | None = None,
        stdout: Stream = None,
        stderr: Stream = None,
        pass_fds: Sequence[int] = (),
        grace: float = 10.0,
        stdin: Stream = subprocess.DEVNULL,
    ) -> None:
        is_one_word = isinstance(command, str | bytes | os.PathLike)
        self.command = [os.fsdecode(command)] if is_one_word else list(command)  # type: ignore[arg-type]
        self.grace = seconds(grace, "grace")
        self._env = dict(os.environ if env is None else env)
        self._variables = dict(variables or {})
        self._rank, self._backup_dir, self._is_group = rank, backup_dir, group
        self._options: dict[str, Any] = {
            "stdin": stdin,
            "stdout": out if stdout is None else stdout,
            "stderr": err if stderr is None else stderr,
            "pass_fds": pass_fds,
            "start_new_session": group and preexec_fn is None,
            "preexec_fn": preexec_fn,
            "shell": shell,
        }
        self._mark = descendants.new_mark()
        self._cleanup = contextlib.ExitStack()
        self._proc: subprocess.Popen[bytes] | None = None
        weakref.finalize(self, self._cleanup.close)

    def start(self) -> None:
        """Start the child, or start it again after its end. Raises ``LaunchError`` if it cannot."""
        if self.alive():
            raise LaunchError("This process has been started. Make a new ProcessContext.")
        descendants.keep_exit_statuses()
        try:
            env = backup_file.shortened(
                self._env, self._variables, self._rank, self._backup_dir, self._cleanup
            )
            self._proc = subprocess.Popen(
                self.command,
                env=descendants.with_mark(env, self._mark),
                **self._options,
            )
        except OSError as error:
            raise LaunchError(f"{self.command[0]} could not be started: {error}.") from None

    @property
    def pid(self) -> int | None:
        """The child's process id, once started."""
        return self._proc.pid if self._proc else None

    def alive(self) -> bool:
        """Whether the child has started and not ended."""
        return self._proc is not None and self._proc.poll() is None

    def exit_code(self) -> int | None:
        """The child's status, or minus the signal that ended it; None until it ends."""
        return self._proc.poll() if self._proc else None

    def wait(self, timeout: float | None = None) -> int | None:
        """The ``exit_code()`` once the child ends, or None after ``timeout`` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._proc.wait(timeout) if self._proc else None
        return None

    def send_signal(self, number: int) -> None:
        """Signal the child alone, if it is alive."""
        if self._proc:
            self._proc.send_signal(number)

    def terminate(self, force: bool = False, max_retry: int | None = None) -> bool:
        """SIGTERM to the child and its descendants, and SIGKILL after ``grace`` seconds (with
        ``force``, at once). Returns ``alive()``, once they are gone.

        With ``max_retry``, as in Paddle: SIGTERM up to so many times, 0.2 s apart, and then
        SIGKILL only with ``force``.
        """
        for _ in range(max_retry or 0):
            descendants.send(self._family(), [signal.SIGTERM])
            if self.wait(_RETRY_PAUSE) is not None:
                break
        if force or max_retry is None:
            descendants.end(self._family, 0.0 if force else self.grace)
            self.wait(timeout=1)
        if not self.alive():
            self._cleanup.close()
        return self.alive()

    def _family(self) -> set[psutil.Process]:
        family = _families([self], {self._mark})
        return family if self._is_group else {each for each in family if each.pid == self.pid}


class ChildProcess(ProcessContext):
    """One of a launcher's children, which are ended together."""

    @property
    def mark(self) -> str:
        return self._mark

    @property
    def popen(self) -> "subprocess.Popen[bytes]":
        assert self._proc
        return self._proc

    def remove_files(self) -> None:
        self._cleanup.close()


def terminate_all(
    children: Sequence[ChildProcess],
    grace: float,
    is_urgent: Callable[[], bool] | None = None,
    first_signal: int = signal.SIGTERM,
    is_mpirun: bool = False,
) -> None:
    """``terminate`` several children within one grace period.

    Open MPI's mpirun comes after its ranks, which it would kill after a quarter of a second.
    """
    marks, signals = {child.mark for child in children}, (first_signal, signal.SIGCONT)

    def ranks() -> set[psutil.Process]:
        own = {child.pid for child in children}
        return {process for process in _families(children, marks) if process.pid not in own}

    if is_mpirun:
        descendants.end(ranks, grace, is_urgent, signals)
    descendants.end(lambda: _families(children, marks), grace, is_urgent, signals)
    for child in children:
        child.wait(timeout=1)
        child.remove_files()


def _families(contexts: Sequence[ProcessContext], marks: set[str]) -> set[psutil.Process]:
    # An ended child's session lives on in its orphans, unless its id has gone to a stranger.
    started = [(context.pid, context.alive()) for context in contexts if context.pid]
    sessions = {
        pid for pid, is_alive in started if pid and (is_alive or not psutil.pid_exists(pid))
    }
    return descendants.find(marks, sessions)
