"""One context's own MPI communicators, and what each process learnt in making them."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rolemaker._util import cpus
from rolemaker.errors import ConfigError
from rolemaker.health import reports
from rolemaker.mpi import lifecycle, ulfm
from rolemaker.roles.layout import Place
from rolemaker.settings import Profile, Settings
from rolemaker.transport import backoff, shared_memory
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.wire import MemoryNetwork, MpiWire, Wire

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_CACHE_LINE = 64
_AWAKE = 0.25  # MPI makes a communicator only while it is called


class Facts(NamedTuple):
    world_rank: int
    parent_rank: int
    place: Place
    host_name: str
    allowance: cpus.Allowance
    allows_shared_memory: bool
    continues: bool = False
    pid: int = 0
    profile: Profile = Profile()
    token: str = ""  # random. The first process's tells this job from others on a host.


class Connection:
    """As made, that of a process which is alone."""

    def __init__(self, may_exit_early: bool = False) -> None:
        self.may_exit_early = may_exit_early  # a process may be gone while the others go on
        self.wire: Wire = MemoryNetwork(1).wires[0]
        self.facts = [Facts(0, 0, Place(), socket.gethostname(), cpus.Allowance(), False)]
        self.bells: dict[int, Doorbell] = {}
        self.allows_threads = False
        self._parent: Intracomm | None = None  # of the groups' communicators
        self._own: Intracomm | None = None  # the messenger's

    def join(
        self, settings: Settings, comm: "Intracomm", key: int, check_peers: Callable[[], object]
    ) -> "Connection":
        """Join all processes of ``comm``, ranked by ``key``.

        ``check_peers`` raises if one is known never to come.
        """
        from mpi4py import MPI

        limit = settings.join_timeout
        deadline = time.monotonic() + limit

        def check() -> None:
            check_peers()
            if time.monotonic() > deadline:
                raise reports.join_timed_out(limit)

        check_peers()
        self._parent, request = comm.Idup()
        backoff.wait_until(request.Test, check, awake=_AWAKE)
        self._parent.Set_errhandler(MPI.ERRORS_RETURN)
        # Everyone has come, so the calls below, which cannot be given a deadline, are brief.
        with lifecycle.watchdog(limit):
            own = self._own = MPI.Intracomm(self._parent.Split(0, key))
            node = own.Split_type(MPI.COMM_TYPE_SHARED)
            neighbours = node.allgather(own.rank)
            memory = None
            if all(node.allgather(settings.transport != "mpi")):
                size = _CACHE_LINE * node.size
                memory = shared_memory.share(size, 0, node.rank == 0, node.allgather)
            node.Free()
            place = Place(neighbours[0], MPI.COMM_WORLD.Get_attr(MPI.APPNUM) or 0)
            facts = Facts(
                MPI.COMM_WORLD.rank,
                self._parent.rank,
                place,
                socket.gethostname(),
                cpus.Allowance.own(),
                memory is not None,
                settings.continues,
                os.getpid(),
                settings.profile,
                os.urandom(8).hex(),
            )
            self.facts = own.allgather(facts)
        lifecycle.unlink_mpich_files()
        if memory is not None:
            self.bells = {r: Doorbell(memory, _CACHE_LINE * at) for at, r in enumerate(neighbours)}
        self.wire = MpiWire(own, self.may_exit_early)
        self.allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        return self

    def bulk_comm(self) -> "tuple[Intracomm, list[int]]":
        """A communicator whose tags nothing else uses, and each process's rank in it."""
        assert self._parent
        return self._parent, [fact.parent_rank for fact in self.facts]

    def acknowledge_failures(self) -> list[int]:
        """Under ULFM, the ranks that MPI knows to have exited. Probes fail until this is called."""
        assert self._own
        self._own.Ack_failed()
        failed, everyone = self._own.Get_failed(), self._own.Get_group()
        try:
            return failed.Translate_ranks(None, everyone)
        finally:
            failed.Free()
            everyone.Free()

    def new_comm(self, members: Sequence[int], tag: int) -> "Intracomm | None":
        if not self._parent:
            return None
        from mpi4py import MPI

        # MPICH before 5.0 crashes unless the group comes from the communicator that is divided.
        everyone = self._parent.Get_group()
        chosen = everyone.Incl([self.facts[rank].parent_rank for rank in members])
        try:
            return self._parent.Create_group(chosen, tag)
        except MPI.Exception as error:
            raise ConfigError(
                f"MPI made no communicator for a new group ({str(error).splitlines()[-1]}). "
                + (
                    "Once a process has exited, Open MPI makes none: use the group's own calls."
                    if ulfm.is_on() and self.acknowledge_failures()
                    else "It has only so many: close the groups from split() that are no longer "
                    "needed."
                )
            ) from None
        finally:
            chosen.Free()
            everyone.Free()

    def spans(self, comm: "Intracomm") -> bool:
        from mpi4py import MPI

        return self._own is not None and self._own.Compare(comm) != MPI.UNEQUAL

    def free(self) -> None:
        self.bells.clear()
        for comm in (self._own, self._parent):
            if comm:
                comm.Free()
