"""Open MPI's fault tolerance (ULFM), under which its mpirun leaves the survivors running."""

import contextlib
import functools
import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from rolemaker.settings import variable

if TYPE_CHECKING:
    import psutil

OPTIONS = ("--with-ft", "ulfm")
GRACE = 10.0  # seconds between SIGTERM and SIGKILL, as by default in rolemaker launch
# Seconds before the others get SIGTERM. Ranks that fail together need this time to exit with their
# status: if all died of the signal, mpirun would give status 0.
_TIME_TO_EXIT = 1.0

_held: list[int] = []  # other ranks' stderr
_reapers: list[object] = []  # Python warns if the handle of a running child is dropped


def is_on() -> bool:
    """Whether mpirun was given ``OPTIONS``."""
    return (variable("OMPI_MCA_mpi_ft_enable") or "").lower() in ("1", "true")


def stop_others() -> bool:
    """Start a reaper for the job's other processes. Returns False if it cannot reach them all.

    This stands in for MPI_Abort, after which mpirun often hangs or gives status 0.
    """
    import psutil

    size = variable("OMPI_COMM_WORLD_SIZE")
    if not size or size != variable("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return False
    try:
        own = [psutil.Process(), *psutil.Process().parents()]  # this process and its wrappers
        mpirun = next(process for process in own[1:] if not _is_of_this_job(process))
        pidfds = []
        for process in mpirun.children(recursive=True):
            if process not in own and _is_of_this_job(process):
                with contextlib.suppress(ProcessLookupError):
                    pidfds.append(_pidfd(process.pid))
        _start_reaper(pidfds, _TIME_TO_EXIT, _TIME_TO_EXIT + GRACE)
    except (OSError, StopIteration, psutil.Error):
        return False
    return True


def _is_of_this_job(process: "psutil.Process") -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return process.environ().get("PMIX_NAMESPACE", "") == variable("PMIX_NAMESPACE")
    return False


def _start_reaper(pidfds: Collection[int], term_after: float, kill_after: float) -> None:
    """Start a process that signals those still running at these times. It outlives this one."""
    import subprocess

    program = os.path.join(os.path.dirname(__file__), "reaper.py")
    arguments = map(str, (term_after, kill_after, *pidfds))
    command = [sys.executable, "-I", "-S", program, *arguments]
    _reapers.append(subprocess.Popen(command, pass_fds=list(pidfds)))


class LocalRanks:
    """The other ranks of this host, as processes. A pidfd stays right if a pid is used again."""

    def __init__(self, pids: Mapping[int, int]) -> None:
        self._ranks = {_pidfd(pid): rank for rank, pid in pids.items()}
        for pid in pids.values():
            _hold_stderr(pid)

    def exited(self) -> set[int]:
        return {self._ranks[pidfd] for pidfd, _ in self._poller().poll(0)}

    def kill_after(self, seconds: float) -> None:
        """Start a reaper that kills those still running by then."""
        _start_reaper(self._ranks, seconds, seconds)

    def watch_exits(self, on_exit: Callable[[int], None]) -> None:
        """Call ``on_exit`` from a thread, with the rank, as each process exits.

        Open MPI 5.0 tells nobody of a process that exits with a status other than 0.
        """
        ranks, poller = dict(self._ranks), self._poller()

        def watch() -> None:
            while ranks:
                for pidfd, _ in poller.poll():
                    poller.unregister(pidfd)
                    on_exit(ranks.pop(pidfd))

        threading.Thread(target=watch, name="rolemaker-exit-watch", daemon=True).start()

    def _poller(self) -> "select.poll":
        poller = select.poll()
        for pidfd in self._ranks:
            poller.register(pidfd, select.POLLIN)
        return poller


@functools.cache  # later role makers share it
def _pidfd(pid: int) -> int:
    return os.pidfd_open(pid)


@functools.cache
def _hold_stderr(pid: int) -> None:
    """Keep a rank's pipe to mpirun open for as long as this process lives.

    mpirun counts a rank that exits with a status other than 0 twice: at the exit, and when its
    output closes. Once the count reaches the job's size, it kills those who are still at work.
    """
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        started = psutil.Process(pid)  # climb to mpirun's own child, which may be a wrapper
        while (mpirun := started.ppid()) not in _ancestors():
            started = psutil.Process(mpirun)
        # pytest moves that pipe to another descriptor. And descriptor 2 may be a pipe to tee,
        # which must close for the wrapper to end.
        written = _pipes_of(started.pid, stat.S_IWUSR)
        for pipe in written.keys() & _pipes_of(mpirun, stat.S_IRUSR).keys():
            _held.append(os.open(written[pipe], os.O_WRONLY | os.O_NONBLOCK))


def disown() -> None:
    """In a forked child, which mpirun would wait for if it held the pipes too."""
    while _held:
        os.close(_held.pop())


@functools.cache
def _ancestors() -> set[int]:
    import psutil

    return {parent.pid for parent in psutil.Process().parents()}


@functools.cache
def _pipes_of(pid: int, mode: int) -> dict[str, str]:
    """The pipes that a process has open in this mode, each with a path to it."""
    paths = {}
    for link in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            if os.lstat(link).st_mode & mode:
                paths[os.readlink(link)] = link.path
    return {target: path for target, path in paths.items() if target.startswith("pipe:")}
