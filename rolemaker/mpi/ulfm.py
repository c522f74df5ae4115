"""Open MPI's fault tolerance (ULFM), under which its mpirun leaves the survivors running."""

import contextlib
import functools
import os
import select
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from rolemaker.settings import variable

if TYPE_CHECKING:
    import psutil

OPTIONS = ("--with-ft", "ulfm")
GRACE = 10.0  # seconds between SIGTERM and SIGKILL, as by default in rolemaker launch
# Seconds that a failing rank waits to be stopped along with its wrapper. If it died alone, the
# wrapper would exit with 137.
_TIME_TO_BE_STOPPED = 1.0

_held: list[int] = []  # other ranks' stderr
_stop_lock = threading.RLock()


def is_on() -> bool:
    """Whether mpirun was given ``OPTIONS``."""
    return (variable("OMPI_MCA_mpi_ft_enable") or "").lower() in ("1", "true")


def stop_others() -> bool:
    """End the job's other processes, and wait for that. Returns False if it cannot reach them.

    This stands in for MPI_Abort, which leaves them running, and often hangs mpirun if two ranks
    call it. Of ranks that fail together only the first returns, to give the job its status.
    """
    size = variable("OMPI_COMM_WORLD_SIZE")
    if not size or size != variable("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return False
    _stop_lock.acquire()  # any other thread waits here for good
    try:
        if not _is_first_to_stop():
            time.sleep(_TIME_TO_BE_STOPPED)
            os.kill(os.getpid(), signal.SIGKILL)  # mpirun takes no status from a killed process
        import psutil

        from rolemaker._util import descendants

        own = [psutil.Process(), *psutil.Process().parents()]
        mpirun = next(process for process in own if process.name().endswith("prterun"))
        ranks = [child for child in mpirun.children() if child not in own and _is_rank(child)]
        for rank in ranks:
            _hold_stderr(rank.pid)
        roots = ranks + own[0].children()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # other threads would report the deaths
        descendants.end(lambda: descendants.trees_of(roots), GRACE)
    except Exception:  # as when descriptors have run out, or mpirun is on another host
        return False
    return True


@functools.cache
def _is_first_to_stop() -> bool:
    """Elects one rank. Two could stop each other, and mpirun would then give status 0."""
    folder = os.environ["PMIX_SERVER_TMPDIR"]  # which mpirun removes
    try:
        os.mkdir(os.path.join(folder, f"rolemaker-stop.{variable('PMIX_NAMESPACE')}"))
    except FileExistsError:
        return False
    return True


def _is_rank(child: "psutil.Process") -> bool:
    """Whether a child of mpirun is a rank or its wrapper, and not the ssh to an idle host."""
    import psutil

    with contextlib.suppress(psutil.Error):
        names = child.environ()
        return "PMIX_NAMESPACE" in names or "PATH" not in names  # setproctitle blanks them all
    return True


class LocalRanks:
    """The other ranks of this host, as processes. A pidfd stays right if a pid is used again."""

    def __init__(self, pids: Mapping[int, int]) -> None:
        self._ranks = {_pidfd(pid): rank for rank, pid in pids.items()}
        for pid in pids.values():
            _hold_stderr(pid)

    def exited(self) -> set[int]:
        return {self._ranks[pidfd] for pidfd, _ in self._poller().poll(0)}

    def kill_after(self, seconds: float) -> None:
        """Start a process that kills those still running by then. It outlives this one."""
        import subprocess

        reaper = os.path.join(os.path.dirname(__file__), "reaper.py")
        command = [sys.executable, "-I", "-S", reaper, str(seconds), *map(str, self._ranks)]
        self._reaper = subprocess.Popen(command, pass_fds=list(self._ranks))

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
