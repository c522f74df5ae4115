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

_held: list[int] = []  # ranks' stderr
_reapers: list[object] = []  # Python warns if the handle of a running child is dropped


def is_on() -> bool:
    """Whether mpirun was given ``OPTIONS``."""
    return (variable("OMPI_MCA_mpi_ft_enable") or "").lower() in ("1", "true")


def first_status(status: int) -> int:
    """The status of this host's first rank to end the job. mpirun would keep the last one's."""
    with contextlib.suppress(KeyError, OSError):
        folder, job = os.environ["PMIX_SERVER_TMPDIR"], os.environ["PMIX_NAMESPACE"]
        link = os.path.join(folder, f"rolemaker-status.{job}")  # mpirun removes its folder
        with contextlib.suppress(FileExistsError):
            os.symlink(str(status), link)  # atomic, and needs no descriptor
        return int(os.readlink(link))
    return status


def stop_others() -> bool:
    """Start a reaper for the job's other processes. Returns False if it cannot reach them all.

    This stands in for MPI_Abort, which leaves them running, and after which mpirun often hangs or
    gives status 0.
    """
    size = variable("OMPI_COMM_WORLD_SIZE")
    if not size or size != variable("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return False
    try:
        import psutil

        own = [psutil.Process(), *psutil.Process().parents()]  # this process and its wrappers
        at = next(at for at, process in enumerate(own) if process.name().endswith("prterun"))
        ranks = {child.pid for child in own[at].children() if _is_rank(child)}
        pidfds = []
        for process in set(psutil.process_iter()).difference(own):
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                # An orphan is known by its process group, which has its rank's id.
                above = (os.getpgid(process.pid), *(parent.pid for parent in process.parents()))
                if ranks.intersection((process.pid, *above)):
                    pidfds.append(_pidfd(process.pid))
        _hold_stderr(own[at - 1].pid)  # the reaper goes on holding it
        _start_reaper(pidfds, _TIME_TO_EXIT, _TIME_TO_EXIT + GRACE)
    except Exception:  # as when descriptors have run out, or mpirun is on another host
        return False
    return True


def _is_rank(child: "psutil.Process") -> bool:
    """Whether a child of mpirun is a rank or its wrapper, and not the ssh to an idle host."""
    import psutil

    with contextlib.suppress(psutil.Error):
        names = child.environ()
        return "PMIX_NAMESPACE" in names or "PATH" not in names  # setproctitle blanks them all
    return True


def _start_reaper(pidfds: Collection[int], term_after: float, kill_after: float) -> None:
    """Start a process that signals those still running at these times. It outlives this one."""
    import subprocess

    program = os.path.join(os.path.dirname(__file__), "reaper.py")
    arguments = map(str, (term_after, kill_after, *pidfds))
    command = [sys.executable, "-I", "-S", program, *arguments]
    null = subprocess.DEVNULL  # so that a filter on this rank's output ends, and writes it out
    _reapers.append(subprocess.Popen(command, pass_fds=[*pidfds, *_held], stdout=null, stderr=null))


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
