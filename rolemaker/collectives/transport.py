"""A group's data paths: shared memory, MPI or both, as its members are placed."""

import mmap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.host import Host, Read
from rolemaker.collectives.mesh import Mesh
from rolemaker.health.state import GroupState, Work
from rolemaker.runtime.context import Context
from rolemaker.transport import shared_memory
from rolemaker.transport.messenger import Bytes


class Route(NamedTuple):
    """One piece of a move. Every member knows every route."""

    source: int
    dest: int | None  # None: everyone else
    length: int
    data: Bytes | None  # the bytes at the source, the room at a destination


def by_host(context: Context, members: Sequence[int], is_shared: bool) -> list[list[int]]:
    """Group ranks by the memory they can share. With none, each is a host of its own."""
    hosts: dict[object, list[int]] = {}
    for index, rank in enumerate(members):
        hosts.setdefault(context.places[rank].host if is_shared else rank, []).append(index)
    return list(hosts.values())


def path_name(hosts: Sequence[Sequence[int]]) -> str:
    paths = ["shm"] * any(len(host) > 1 for host in hosts) + ["mpi"] * (len(hosts) > 1)
    return "+".join(paths) or "local"


class Transport:
    """Making one is a collective. It happens at a group's first call, so idle groups cost nil."""

    arrive: Callable[[Work, int, bytes], list[bytes] | None]
    """Show a digest and up to ``slot_bytes``; get every member's, or None if digests differ."""

    def __init__(self, context: Context, channel: GroupState, wait: Work) -> None:
        members = channel.members
        self.size, self.rank = len(members), members.index(context.rank)
        self._everyone = everyone = Mesh(context, channel.key, members)
        everyone.tags = everyone.all_gather(wait, context.mailbox.new_tag(lasting=True))
        self._hosts = by_host(context, members, context.has_shared_memory)
        local = next(host for host in self._hosts if self.rank in host)
        self.slot_bytes = tuning.slot_bytes(self.size, len(self._hosts) == 1)
        memory = None
        if len(self._hosts) < self.size:
            memory = shared_memory.share(
                Host.segment_bytes(len(local), self.slot_bytes),
                local[0],
                self.rank == local[0],
                lambda item: everyone.all_gather(wait, item),
            )
        if memory is None:
            self._hosts, local = by_host(context, members, False), [self.rank]
            self.slot_bytes = tuning.slot_bytes(self.size, self.size == 1)
            memory = mmap.mmap(-1, Host.segment_bytes(1, self.slot_bytes), mmap.MAP_PRIVATE)
        self.name = path_name(self._hosts)
        ranks = [members[index] for index in local]
        self.host = Host(
            context.watch, memory, ranks, local.index(self.rank), self.slot_bytes, context.cores
        )

        self._leaders = everyone
        if self.rank == local[0] and len(self._hosts) < self.size:
            self._leaders = Mesh(context, channel.key, [members[host[0]] for host in self._hosts])
            self._leaders.tags = [everyone.tags[host[0]] for host in self._hosts]
        self.is_on_one_host = len(self._hosts) == 1
        self.arrive = self.host.arrive if self.is_on_one_host else self._arrive_by_leaders

    def close(self) -> None:
        del self.arrive  # a cycle would keep the memory mapped until the next collection

    def _arrive_by_leaders(self, wait: Work, digest: int, data: bytes) -> list[bytes] | None:
        host = self.host
        local = host.arrive(wait, digest, data) if host.count > 1 else [data]
        records = None
        if host.index == 0:
            wait.arrived = None
            gathered = self._leaders.all_gather(wait, (digest, local))
            if all(theirs and their_digest == digest for their_digest, theirs in gathered):
                records = [b""] * self.size
                for indexes, (_, theirs) in zip(self._hosts, gathered, strict=True):
                    for index, their in zip(indexes, theirs, strict=True):
                        records[index] = their
        return host.from_leader(wait, records) if host.count > 1 else records

    def across_hosts(self, wait: Work, block: Array, combine: np.ufunc) -> None:
        """On each host's leader: combine the hosts' blocks in place."""
        wait.arrived = None
        self._leaders.reduce(wait, block, combine)

    def move(self, wait: Work, routes: Sequence[Route]) -> None:
        """Carry bytes between members. Routes are in the same order on all, none empty."""
        if self.is_on_one_host:
            self._move_on_host(wait, routes)
        else:
            self._move_over_mpi(wait, routes)

    def _move_on_host(self, wait: Work, routes: Sequence[Route]) -> None:
        lengths, stream, reads = [0] * self.size, [], []
        for source, _, length, data in routes:
            if data is not None:
                if source == self.rank:
                    stream.append(data)
                else:
                    reads.append(Read(source, lengths[source], data))
            lengths[source] += length
        self.host.move(wait, lengths, stream, reads)

    def _move_over_mpi(self, wait: Work, routes: Sequence[Route]) -> None:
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
        self.arrive(wait, 0, b"")
