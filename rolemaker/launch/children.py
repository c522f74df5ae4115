"""One generation's processes on this node."""

import functools
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rolemaker.errors import LaunchError
from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.console import Console, relay_input
from rolemaker.launch.logs import ChildLog
from rolemaker.launch.process import ChildProcess, terminate_all
from rolemaker.launch.routes import Route, Router
from rolemaker.mpi import exit_note, lifecycle

MPIRUN = "mpirun"  # the name of the only child, where that starts the ranks
_MOST_LINES_REPEATED = 30
_MEMORY_HINT = " Running out of memory is a common cause: see dmesg, or the job's memory limit."


class Failure(NamedTuple):
    status: int  # as a shell would give it
    report: str
    is_consequence: bool = False  # of a peer's leaving, so that peer's own failure comes first
    rank: int = -1
    loss: str = ""  # what became of it, if the job can go on without it


class Child(NamedTuple):
    name: str
    rank: int
    process: ChildProcess
    log: ChildLog
    note: Path  # where it says that it fails only because a peer has left


class Children:
    def __init__(
        self,
        config: LaunchConfig,
        console: Console,
        router: Router,
        env: Mapping[str, str],
        folder: str,
    ) -> None:
        self._config, self._console, self._env, self._folder = config, console, env, folder
        self._router = router
        self.started: list[Child] = []
        self._children: list[Child] = []  # those that have not been stopped
        self._ended: queue.SimpleQueue[Child | None] = queue.SimpleQueue()
        self.running = 0

    def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        rank: int,
        name: str,
        label: str,
        attempt: int = 0,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """``label`` is such as "worker 2", or "rank 5" if only the script knows the role."""
        note = Path(self._folder, f"exit_note.{os.urandom(4).hex()}")
        routes_for = functools.partial(
            self._router.routes, rank, len(self.started), attempt=attempt
        )
        reads_terminal = self._config.stdin is not None and (
            name == MPIRUN or rank == self._config.stdin
        )

        def reroute() -> dict[int, Route] | None:
            return routes_for(role) if (role := exit_note.read_role(note)) else None

        try:
            log = ChildLog(
                self._console,
                routes_for(label),
                f"{label}, attempt {attempt}",
                reroute if label.startswith("rank ") else None,
                self._router.depends_on_role(rank),
                reads_terminal,
            )
        except OSError as error:
            raise LaunchError(f"The output of {name} cannot be kept: {error}.") from None
        stdin: int | None = None if reads_terminal else subprocess.DEVNULL
        if reads_terminal and name == MPIRUN:  # which, in a session of its own, shuns a terminal
            stdin = relay_input()
        process = ChildProcess(
            command,
            {**self._env, exit_note.VARIABLE: str(note)},
            variables=variables,
            rank=rank,
            backup_dir=self._folder,
            stdout=log.write_ends[0],
            stderr=log.write_ends[1],
            pass_fds=pass_fds,
            stdin=stdin,
        )
        child = Child(name, rank, process, log, note)
        self._children.append(child)
        process.start()
        self.started.append(child)
        log.release_write_ends()
        self.running += 1
        threading.Thread(target=functools.partial(self._await, child), daemon=True).start()

    def _await(self, child: Child) -> None:
        child.process.wait()
        self._ended.put(child)

    def wake(self) -> None:
        """End the current ``next_failure``. Safe in a signal handler."""
        self._ended.put(None)

    @property
    def has_news(self) -> bool:
        return not self._ended.empty()

    def next_failure(self, timeout: float) -> Failure | None:
        """Wait for a child to end. None if none did, or if it ended well."""
        try:
            child = self._ended.get(timeout=timeout)
        except queue.Empty:
            return None
        if child is None:
            return None
        self.running -= 1
        if child.process.exit_code():
            return _failure_of(child)
        if exit_note.read_roles(child.note) and not exit_note.has_left(child.note):
            if child.name == MPIRUN:  # which takes no killed rank for a failure
                return Failure(1, "every process died.")
            return Failure(0, "", rank=child.rank, loss="exited without leaving the job.")
        return None

    def roles(self) -> list[str]:
        """By rank, once the children have said that the job continues past a failure."""
        return next(filter(None, (exit_note.read_roles(each.note) for each in self.started)), [])

    def running_ranks(self) -> list[int]:
        return [child.rank for child in self._children if child.process.alive()]

    def send_signal(self, number: int) -> None:
        for child in self._children:
            child.process.send_signal(number)

    def stop(
        self, is_urgent: Callable[[], bool], is_impatient: Callable[[], bool], first_signal: int
    ) -> None:
        """``is_urgent`` cuts the grace period short. Once ``is_impatient``, a slow console gets
        one more such period."""
        if not self._children:
            return
        processes = [child.process for child in self._children]
        for process in filter(ChildProcess.alive, processes):
            lifecycle.unlink_mpich_files(process.pid)
        is_mpirun = self._children[0].name == MPIRUN
        terminate_all(processes, self._config.grace, is_urgent, first_signal, is_mpirun)
        until = time.monotonic() + self._config.grace

        def is_out_of_time() -> bool:
            return is_urgent() or (is_impatient() and time.monotonic() > until)

        children, self._children = self._children, []
        if not all([child.log.close(is_out_of_time) for child in children]):  # noqa: C419 (close all)
            self._console.say("the console is too slow, so its output is cut short", patience=1.0)


def _failure_of(child: Child) -> Failure:
    code = child.process.exit_code() or 0
    child.log.await_end(0.3)
    is_exception = code in (1, 130, -signal.SIGINT)  # otherwise a traceback is an old one
    tail = child.log.tail(prefers_errors=is_exception or code < 0)
    start = tail.rfind("Traceback (most recent call last):") if is_exception else -1
    lines = tail[max(0, start) :].splitlines()[-(_MOST_LINES_REPEATED if start >= 0 else 5) :]
    how = f"exited with status {code}" if code > 0 else f"was killed by {signal_name(-code)}"
    is_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # a shell or mpirun gives 137
    ending = f"{how}.{_MEMORY_HINT if is_killed else ''}"
    name, role = child.name, exit_note.read_role(child.note)
    if role and name.startswith("rank "):  # "rank 5 (host a)" becomes "worker 2 (rank 5, host a)"
        name = f"{role} ({name.replace(' (', ', ', 1)}"
    parts = [f"{name} {ending}"]
    parts += [f"  | {line[:500]}" for line in lines]
    peer_error = exit_note.read(child.note).splitlines()[:_MOST_LINES_REPEATED]
    if not set(peer_error) <= set(lines):  # it was wrapped in another exception
        parts += ["  That came from:", *(f"  | {line[:500]}" for line in peer_error)]
    parts += [f"  log: {path}" for path in child.log.paths]
    cause = exit_note.read_cause(child.note)
    loss = (
        (f"{cause.rstrip('.')}." if cause else ending) if exit_note.read_roles(child.note) else ""
    )
    status = code if code > 0 else 128 - code
    return Failure(status, "\n".join(parts), bool(peer_error), child.rank, loss)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
