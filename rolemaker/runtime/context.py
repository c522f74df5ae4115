"""The connection between the processes of one role maker, from joining to freeing."""

import functools
import socket
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rolemaker._util import cpus
from rolemaker.errors import ConfigError
from rolemaker.health import frames, reports
from rolemaker.health.membership import Membership
from rolemaker.health.stalls import StallDetector
from rolemaker.health.state import Work
from rolemaker.mpi import lifecycle
from rolemaker.roles.layout import Place
from rolemaker.roles.roster import Roster
from rolemaker.settings import Settings
from rolemaker.transport import backoff, shared_memory
from rolemaker.transport.doorbell import Doorbell

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

TICK = 0.1  # how soon a process that computes or sleeps answers its peers
BUSY_TICK = 0.005  # while it has sends pending, and no wait drives them
_CACHE_LINE = 64


class _Facts(NamedTuple):
    world_rank: int
    parent_rank: int
    place: Place
    host_name: str
    allowance: cpus.Allowance
    allows_shared_memory: bool


class Context:
    """The library's own communicators, and a thread that answers for this process."""

    def __init__(
        self,
        settings: Settings,
        comm: "Intracomm | None" = None,
        key: int = 0,
        check_peers: Callable[[], object] = bool,
    ) -> None:
        """Join all processes of ``comm``, ranked by ``key``; with none, stand alone without MPI.

        ``check_peers`` raises if one is known never to come.
        """
        self.settings = settings
        self.refusal: str | None = None  # why the groups can no longer be used
        self._parent: Intracomm | None = None
        self._mail: Intracomm | None = None
        self._stopping = threading.Event()
        self._monitor: threading.Thread | None = None
        facts = [_Facts(0, 0, Place(), socket.gethostname(), cpus.Allowance(), False)]
        bells: dict[int, Doorbell] = {}
        if comm is not None:
            facts, bells = self._join(comm, key, check_peers)
        self.peers = Membership(self._mail, bells)
        self.mailbox = self.peers.mailbox
        self.rank, self.size = self.peers.rank, len(facts)
        self.world_ranks = [fact.world_rank for fact in facts]
        self._parent_ranks = [fact.parent_rank for fact in facts]
        self.places = [fact.place for fact in facts]
        self.roster = Roster([fact.host_name for fact in facts])
        self.has_shared_memory = all(fact.allows_shared_memory for fact in facts)
        local = [fact for fact in facts if fact.place.host == self.places[self.rank].host]
        self.cores = cpus.count([fact.allowance for fact in local])
        self.watch = StallDetector(
            self.peers, self.roster, settings.warn_after, len(local) > self.cores
        )
        if self.size > 1:
            self._start_monitor()

    def _join(
        self, comm: "Intracomm", key: int, check_peers: Callable[[], object]
    ) -> tuple[list[_Facts], dict[int, Doorbell]]:
        from mpi4py import MPI

        limit = self.settings.join_timeout
        deadline = time.monotonic() + limit

        def check() -> None:
            check_peers()
            if time.monotonic() > deadline:
                raise reports.join_timed_out(limit)

        check_peers()
        self._parent, request = comm.Idup()
        backoff.wait_until(request.Test, check, awake=backoff.AWAKE_IN_TRANSFER)
        self._parent.Set_errhandler(MPI.ERRORS_RETURN)
        # Everyone has come, so the calls below, which cannot be given a deadline, are brief.
        with lifecycle.watchdog(limit):
            mail = self._mail = MPI.Intracomm(self._parent.Split(0, key))
            node = mail.Split_type(MPI.COMM_TYPE_SHARED)
            neighbours = node.allgather(mail.rank)
            memory = None
            if all(node.allgather(self.settings.transport != "mpi")):
                size = _CACHE_LINE * node.size
                memory = shared_memory.share(size, 0, node.rank == 0, node.allgather)
            node.Free()
            place = Place(neighbours[0], MPI.COMM_WORLD.Get_attr(MPI.APPNUM) or 0)
            allowance = cpus.Allowance.own()
            ranks = MPI.COMM_WORLD.rank, self._parent.rank
            facts = mail.allgather(
                _Facts(*ranks, place, socket.gethostname(), allowance, memory is not None)
            )
        lifecycle.unlink_mpich_files()
        if memory is None:
            return facts, {}
        return facts, {r: Doorbell(memory, _CACHE_LINE * at) for at, r in enumerate(neighbours)}

    def new_comm(self, members: Sequence[int], tag: int) -> "Intracomm | None":
        """A communicator for the user. It spins with no deadline, so all must have arrived."""
        if not self._parent:
            return None
        from mpi4py import MPI

        # MPICH before 5.0 crashes unless the group comes from the communicator that is divided.
        everyone = self._parent.Get_group()
        chosen = everyone.Incl([self._parent_ranks[rank] for rank in members])
        try:
            return self._parent.Create_group(chosen, tag)
        except MPI.Exception as error:
            raise ConfigError(
                f"MPI made no communicator for a new group ({str(error).splitlines()[-1]}). "
                "It has only so many: close the groups from split() that are no longer needed."
            ) from None
        finally:
            chosen.Free()
            everyone.Free()

    def spans(self, comm: "Intracomm") -> bool:
        """Whether ``comm`` has exactly this link's processes."""
        from mpi4py import MPI

        return self._mail is not None and self._mail.Compare(comm) != MPI.UNEQUAL

    def next_letter(
        self,
        wait: Work,
        address: Hashable,
        sources: Collection[int],
        nap: float = backoff.SHORT_NAP,
    ) -> tuple[int, Any]:
        """Wait for a letter from any of ``sources``, and return its sender and content.

        ``nap`` applies where no bell will ring.
        """
        mailbox = self.mailbox

        def has_come() -> bool:
            mailbox.pump()
            return mailbox.find(address, sources) is not None

        while (letter := mailbox.take(address, sources)) is None:
            will_ring = mailbox.bells.keys() >= set(sources)  # not for letters from other hosts
            bell = mailbox.bells.get(self.rank)
            self.watch.wait(wait, has_come, bell, longest_nap=None if will_ring else nap)
        return letter

    def finish(self, wait: Work, requests: "Sequence[Request]") -> None:
        """Wait for transfers whose other ends have been started."""
        for request in requests:
            is_done = functools.partial(self.mailbox.is_done, request)
            if not is_done():
                self.watch.wait(wait, is_done, awake=backoff.AWAKE_IN_TRANSFER)

    def _start_monitor(self) -> None:
        from mpi4py import MPI

        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            name = frames.OWN_THREAD_PREFIX + "monitor"
            self._monitor = threading.Thread(target=self._answer_peers, name=name, daemon=True)
            self._monitor.start()

    def _answer_peers(self) -> None:
        while not self._stopping.wait(
            TICK if self.mailbox.is_idle() or self.peers.waits else BUSY_TICK
        ):
            self.mailbox.pump()
            self.peers.idle_time()

    def leave(self, how: str) -> None:
        """Tell the others not to wait for this process. Waits for nobody."""
        if self.refusal is None:
            self.refusal = "its role maker is closed. Make the call before close()"
            self.peers.leave(None, how)
            self.mailbox.discard_from_now()

    def is_drained(self) -> bool:
        """Whether nothing more can arrive, so that no stray message outlives the communicator."""
        self.mailbox.pump()
        return (
            self.peers.is_retired
            and self.peers.gone == self.peers.others
            and self.mailbox.is_idle()
        )

    def free(self) -> None:
        self._stopping.set()
        if self._monitor:
            self._monitor.join()
        self.mailbox.detach()
        for comm in (self._mail, self._parent):
            if comm:
                comm.Free()
