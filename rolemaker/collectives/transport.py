"""A group's three primitives (arrive, reduce, move), each over shared memory, MPI or both."""

import mmap
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.host import Host, Read
from rolemaker.collectives.mesh import Mesh
from rolemaker.collectives.payload import Array
from rolemaker.control import shared_memory
from rolemaker.control.link import Link
from rolemaker.control.mailbox import Bytes
from rolemaker.control.state import Channel, Wait
from rolemaker.mpi import runtime

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Route(NamedTuple):
    """One piece of a move. Every member knows every route."""

    source: int
    dest: int | None  # None: everyone else
    length: int
    data: Bytes | None  # the bytes at the source, the room at a destination


def by_host(link: Link, members: Sequence[int], is_shared: bool) -> list[list[int]]:
    """Group ranks by the memory they can share. With none, each is a host of its own."""
    hosts: dict[object, list[int]] = {}
    for index, rank in enumerate(members):
        hosts.setdefault(link.places[rank].host if is_shared else rank, []).append(index)
    return list(hosts.values())


def path_name(hosts: Sequence[Sequence[int]]) -> str:
    paths = ["shm"] * any(len(host) > 1 for host in hosts) + ["mpi"] * (len(hosts) > 1)
    return "+".join(paths) or "local"


class Transport:
    """Making one is a collective, and passes an arrival round before any blocking MPI call."""

    arrive: Callable[[Wait, bytes], list[bytes]]
    """Show a record of at most ``inline_bytes + RECORD_OVERHEAD``, and get every member's."""

    def __init__(self, link: Link, channel: Channel, wait: Wait) -> None:
        members = channel.members
        self.size, self.rank = len(members), members.index(link.rank)
        self.inline_bytes = tuning.inline_bytes(self.size)
        self._everyone = everyone = Mesh(link, channel.key, members)
        everyone.tags = everyone.all_gather(wait, link.mailbox.new_tag(lasting=True))
        self.comm: Intracomm | None = link.new_comm(
            members, zlib.crc32(channel.key.encode()) & 0x7FFF
        )

        self._hosts = by_host(link, members, link.has_shared_memory)
        local = next(host for host in self._hosts if self.rank in host)
        memory = None
        if len(self._hosts) < self.size:
            memory = shared_memory.share(
                Host.segment_bytes(len(local), self.size),
                local[0],
                self.rank == local[0],
                lambda item: everyone.all_gather(wait, item),
            )
        if memory is None:
            self._hosts, local = by_host(link, members, False), [self.rank]
            memory = mmap.mmap(-1, Host.segment_bytes(1, self.size), mmap.MAP_PRIVATE)
        self.name = path_name(self._hosts)
        ranks = [members[index] for index in local]
        self._host = Host(link.watch, memory, ranks, local.index(self.rank), self.size, link.cores)

        self._leaders = everyone
        if self.rank == local[0] and len(self._hosts) < self.size:
            self._leaders = Mesh(link, channel.key, [members[host[0]] for host in self._hosts])
            self._leaders.tags = [everyone.tags[host[0]] for host in self._hosts]
        if len(self._hosts) == 1:
            self.arrive = self._host.arrive
        else:
            self.arrive = everyone.all_gather if self.name == "mpi" else self._arrive_by_leaders

    def close(self) -> None:
        del self.arrive  # a cycle would keep the memory mapped until the next collection
        if self.comm and runtime.is_running():
            self.comm.Free()

    def _arrive_by_leaders(self, wait: Wait, record: bytes) -> list[bytes]:
        local = self._host.arrive(wait, record)
        records = [b""] * self.size
        if self._host.index == 0:
            wait.arrived = None
            for host, theirs in zip(
                self._hosts, self._leaders.all_gather(wait, local), strict=True
            ):
                for index, their in zip(host, theirs, strict=True):
                    records[index] = their
        return self._host.from_leader(wait, records)

    def reduce(
        self,
        wait: Wait,
        source: Array,
        combine: np.ufunc,
        dtype: np.dtype,
        deliver: Callable[[Array, int], None],
    ) -> None:
        """Combine flat arrays in ``dtype``: within each host, then between hosts."""

        def across_hosts(block: Array) -> None:
            wait.arrived = None
            self._leaders.reduce(wait, block, combine)

        between = across_hosts if len(self._hosts) > 1 else None
        self._host.reduce(wait, source, combine, dtype, between, deliver)

    def move(self, wait: Wait, routes: Sequence[Route]) -> None:
        """Carry bytes between members. Routes are in the same order on all, none empty."""
        if len(self._hosts) == 1:
            self._move_on_host(wait, routes)
        else:
            self._move_over_mpi(wait, routes)

    @property
    def may_fill_out(self) -> bool:
        """Whether ``move`` may target the user's memory: a request that is given up writes on."""
        return len(self._hosts) == 1

    def _move_on_host(self, wait: Wait, routes: Sequence[Route]) -> None:
        lengths, stream, reads = [0] * self.size, [], []
        for source, _, length, data in routes:
            if data is not None:
                if source == self.rank:
                    stream.append(data)
                else:
                    reads.append(Read(source, lengths[source], data))
            lengths[source] += length
        self._host.move(wait, lengths, stream, reads)

    def _move_over_mpi(self, wait: Wait, routes: Sequence[Route]) -> None:
        wait.arrived = None
        first = routes[0]
        if len(routes) == 1 and first.dest is None and first.data is not None:
            self._everyone.broadcast(wait, first.data, first.source)
        else:
            others = [(self.rank + distance) % self.size for distance in range(1, self.size)]
            sends, receives = [], []
            for source, dest, _, data in routes:
                if data is not None and source == self.rank:
                    sends += [(peer, data) for peer in (others if dest is None else [dest])]
                elif data is not None:
                    receives.append((source, data))
            self._everyone.transfer(wait, sends, receives)
        # A sender that gave up may since have changed its array. It would miss this round.
        self.arrive(wait, b"")
