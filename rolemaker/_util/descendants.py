"""Finding and ending all that a process started.

A descendant may leave its process group and lose its parent, but it keeps its environment. So each
child is given a mark there, added to the marks of any outer launcher.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping

import psutil

_MARKS = "ROLEMAKER_MARKS"


def new_mark() -> str:
    return os.urandom(6).hex()


def with_mark(env: Mapping[str, str], mark: str) -> dict[str, str]:
    return {**env, _MARKS: f"{env.get(_MARKS, '')} {mark}".strip()}


def keep_exit_statuses() -> None:
    """Stop ignoring SIGCHLD. Call this before starting a child.

    A parent may have left the signal ignored. The kernel then discards every child's exit status,
    and Python reports 0.
    """
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        import ctypes

        ctypes.pythonapi.PyOS_setsig(signal.SIGCHLD, None)  # signal.signal needs the main thread


def find(marks: Collection[str], sessions: Collection[int] = ()) -> set[psutil.Process]:
    """The live processes that carry one of ``marks`` or are in one of ``sessions``, with their
    children."""
    found, children = set(), dict[int, list[psutil.Process]]()
    for process in map(_live, psutil.pids()):
        if process is None or process.pid == os.getpid():
            continue
        with contextlib.suppress(psutil.Error, OSError):
            children.setdefault(process.ppid(), []).append(process)
            if os.getsid(process.pid) in sessions or any(
                mark in marks for mark in process.environ().get(_MARKS, "").split()
            ):
                found.add(process)
    pending = list(found)
    while pending:
        offspring = children.pop(pending.pop().pid, [])
        found.update(offspring)
        pending += offspring
    return found


def _live(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # A process whose main thread has ended looks like a zombie while others still run.
        if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            return process
    return None


def _birth(process: psutil.Process) -> tuple[float, int]:
    """Sorts parents first, since a shell that outlived its child would run its next command."""
    with contextlib.suppress(psutil.Error):
        return process.create_time(), process.pid
    return 0.0, process.pid


def send(processes: Collection[psutil.Process], numbers: Collection[int]) -> None:
    for process in sorted(processes, key=_birth):
        for number in numbers:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


@contextlib.contextmanager
def suspended(marks: Collection[str]) -> Iterator[None]:
    """Stop the marked processes for the length of the block.

    This uses SIGSTOP, since the kernel discards SIGTSTP for a session that has no terminal.
    """
    stopped: set[psutil.Process] = set()
    try:
        while running := find(marks) - stopped:  # again, for any that were started meanwhile
            stopped |= running
            send(running, [signal.SIGSTOP])
        yield
    finally:
        send(stopped, [signal.SIGCONT])


def end(
    find_running: Callable[[], set[psutil.Process]],
    grace: float,
    is_urgent: Callable[[], bool] | None = None,
    first_signals: Collection[int] = (signal.SIGTERM, signal.SIGCONT),
) -> int:
    """Send ``first_signals``, wait up to ``grace`` seconds, and kill what still runs.

    The wait is cut short once ``is_urgent()`` is true. Returns how many processes were killed.
    """
    known, deadline = find_running(), time.monotonic() + grace
    send(known, first_signals if grace else ())
    killed: set[psutil.Process] = set()
    unkillable_at = deadline + 10  # a process may be stuck in the kernel, or another user's
    while known and time.monotonic() < unkillable_at:
        if time.monotonic() >= deadline or (is_urgent and is_urgent()):
            killed |= known
            for process in sorted(known, key=_birth):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        time.sleep(0.01)
        known = {process for process in known if _live(process.pid) == process}
        if not known:  # search again, for any that were started meanwhile
            known = find_running()
    return len(killed)
