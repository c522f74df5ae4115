"""Open MPI's fault tolerance (ULFM), under which its mpirun leaves the survivors running."""

import os
import select
import threading
from collections.abc import Callable, Mapping

from rolemaker.settings import variable

OPTIONS = ("--with-ft", "ulfm")


def is_on() -> bool:
    """Whether mpirun was given ``OPTIONS``."""
    return (variable("OMPI_MCA_mpi_ft_enable") or "").lower() in ("1", "true")


def watch_exits(pids: Mapping[int, int], on_exit: Callable[[int], None]) -> None:
    """Call ``on_exit`` from a thread, with the rank, as each of these local processes exits.

    Open MPI 5.0 tells nobody of a process that exits with a status other than 0.
    """
    ranks, poller = {os.pidfd_open(pid): rank for rank, pid in pids.items()}, select.poll()
    for descriptor in ranks:
        poller.register(descriptor, select.POLLIN)

    def watch() -> None:
        while ranks:
            for descriptor, _ in poller.poll():
                poller.unregister(descriptor)
                os.close(descriptor)
                on_exit(ranks.pop(descriptor))

    threading.Thread(target=watch, name="rolemaker-exit-watch", daemon=True).start()
