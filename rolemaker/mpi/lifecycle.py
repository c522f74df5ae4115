"""The life of the MPI library in this process."""

import contextlib
import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from rolemaker.errors import ConfigError
from rolemaker.mpi import environment, library, lineage, ulfm

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_is_ours = False  # rolemaker, not the caller, started MPI
_is_formed = False
_is_inherited = False  # this is a forked child, whose copy of MPI belongs to its parent


def is_running() -> bool:
    """Whether this process has a live MPI. Loads nothing."""
    mpi = None if _is_inherited else sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def running_size() -> int:
    """The size of the world, or 0 if MPI is not running."""
    return sys.modules["mpi4py.MPI"].COMM_WORLD.size if is_running() else 0


def disown() -> None:
    """In a forked child: never touch MPI again."""
    global _is_inherited
    _is_inherited = True


def belongs_to_parent() -> bool:
    """Whether this process is a rank's child, which must not pass for that rank."""
    return _is_inherited or lineage.is_child_of_rank()


def refuse_child() -> None:
    if belongs_to_parent():
        raise ConfigError(
            "This is a child of a process that uses MPI, so it cannot. Do this in the parent, or "
            "start the child afresh (multiprocessing's 'spawn') with variables of its own."
        )


def start(join_timeout: float) -> "Intracomm":
    """Start MPI unless the caller has, and return the world."""
    global _is_ours
    refuse_child()
    library.load()
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise ConfigError("MPI has been finalised and cannot restart. Remove the MPI.Finalize().")
    if not MPI.Is_initialized():
        if lineage.has_lost_pmi_socket():
            raise ConfigError(
                "This process has an MPI launcher's variables, but not its connection (PMI_FD). "
                "Start it with exec or close_fds=False, or set ROLEMAKER_LAUNCHER=none."
            )
        level, provided = library.thread_level(), ctypes.c_int()
        with environment.replaced_by(environment.usable()), watchdog(join_timeout):
            # mpi4py's Init_thread holds the GIL, which would keep the watchdog from running.
            status = library.function("MPI_Init_thread")(None, None, level, ctypes.byref(provided))
        if status != MPI.SUCCESS:
            raise ConfigError(
                f"{library.name()} did not start (MPI_Init_thread gave {status}). "
                "Run 'rolemaker doctor'."
            )
        _is_ours = True
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            comm.Set_errhandler(MPI.ERRORS_RETURN)
    lineage.mark_as_rank()
    return MPI.COMM_WORLD


@contextlib.contextmanager
def watchdog(join_timeout: float) -> Iterator[None]:
    """End the process if MPI calls that cannot be interrupted outlast the time to join."""

    def give_up() -> None:
        print(
            f"rolemaker: not every process joined within {join_timeout:g} s, and MPI cannot tell "
            "which. Check that each one starts and reaches rolemaker.init(), or raise "
            "join_timeout.",
            file=sys.stderr,
            flush=True,
        )
        import signal

        unlink_mpich_files()
        if ulfm.is_on():  # under ULFM, a killed process leaves the job's status at 0
            os._exit(1)
        os.kill(os.getpid(), signal.SIGKILL)  # Hydra ignores a mere exit before MPI has started

    timer = threading.Timer(join_timeout, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def unlink_mpich_files(pid: int | None = None) -> None:
    """Unlink MPICH's files that a process has mapped; it leaks them when a job aborts."""
    with contextlib.suppress(OSError), open(f"/proc/{pid or 'self'}/maps", "rb") as maps:
        for path in set(re.findall(rb"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE)):
            with contextlib.suppress(OSError):
                os.unlink(path)


def mark_as_formed() -> None:
    """Note that rolemaker formed this world: no launcher describes it, and nobody finalises it."""
    global _is_formed
    _is_formed = True


def skip_finalize() -> None:
    """Make ``finalize`` do nothing. Under ULFM, MPI_Finalize can hang once a rank was killed."""
    global _is_ours
    _is_ours = False


def is_formed() -> bool:
    return _is_formed


def finalize() -> None:
    """End MPI if rolemaker started it."""
    if _is_ours and not _is_formed and is_running():
        sys.modules["mpi4py.MPI"].Finalize()


def abort(status: int) -> NoReturn:
    """End every process of the job."""
    try:
        if is_running():
            if ulfm.is_on():
                status = ulfm.first_status(status)
                if ulfm.stop_others():
                    os._exit(status)
            sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(status)
    finally:
        os._exit(status)
