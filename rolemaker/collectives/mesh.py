"""The path over MPI. It uses point-to-point messages only, since a pending MPI collective
names nobody and cannot be given up."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rolemaker.collectives.buffers import Array, as_bytes, share_bounds
from rolemaker.health.state import Work
from rolemaker.runtime.context import Context
from rolemaker.transport.messenger import Bytes

if TYPE_CHECKING:
    from mpi4py.MPI import Request

Transfer = tuple[int, Bytes]  # the peer's index, and the bytes to send or the room to fill


class Mesh:
    """Messages among some of a group's members: all of them, or one leader for each host."""

    def __init__(self, context: Context, key: str, ranks: Sequence[int]) -> None:
        self.count = len(ranks)
        self.index = ranks.index(context.rank)
        self.tags: Sequence[int] = ()  # under which each of them sends bodies
        self._context = context
        self._address = (key, "round")
        self._ranks = ranks
        self._scratch = np.empty(0, np.uint8)

    def all_gather(self, wait: Work, item: Any) -> list[Any]:
        """Every member's item, in log2(count) rounds (Bruck's method)."""
        context, count, index = self._context, self.count, self.index
        items, requests = [item], []
        while len(items) < count:
            distance = len(items)
            dest = self._ranks[index - distance]
            requests += context.mailbox.post(dest, self._address, items[: count - distance])
            source = self._ranks[(index + distance) % count]
            items += context.next_letter(wait, self._address, (source,))[1]
        context.finish(wait, requests)
        return items[-index:] + items[:-index] if index else items

    def reduce(self, wait: Work, block: Array, combine: np.ufunc) -> None:
        """Combine blocks in place: each member combines one share, then hands it round."""
        count, index = self.count, self.index
        shares = [block[slice(*share_bounds(block.size, count, at))] for at in range(count)]
        own = shares[index]
        others = [(index + distance) % count for distance in range(1, count)]
        if self._scratch.size < own.nbytes * len(others):
            self._scratch = np.empty(own.nbytes * len(others), np.uint8)
        rooms = self._scratch[: own.nbytes * len(others)].reshape(len(others), own.nbytes)
        theirs = [(other, as_bytes(shares[other])) for other in others]
        self.transfer(wait, theirs, list(zip(others, rooms, strict=True)))
        for room in rooms:
            combine(own, room.view(block.dtype), out=own)
        self.transfer(wait, list(zip(others, itertools.repeat(as_bytes(own)))), theirs)

    def broadcast(self, wait: Work, data: Bytes, root: int) -> None:
        """Fill ``data`` from the root's, down a binomial tree."""
        place = (self.index - root) % self.count
        reach = place & -place or 1 << self.count.bit_length()
        if place:
            self.transfer(wait, [], [((self.index - reach) % self.count, data)])
        distances = (1 << bit for bit in reversed(range(reach.bit_length() - 1)))
        children = [self.index + far for far in distances if place + far < self.count]
        self.transfer(wait, [(child % self.count, data) for child in children], [])

    def transfer(self, wait: Work, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        mailbox = self._context.mailbox
        requests: list[Request] = []
        for source, room in receives:
            requests += mailbox.receive_body(room, self._ranks[source], self.tags[source])
        for dest, data in sends:
            requests += mailbox.send_body(data, self._ranks[dest], self.tags[self.index])
        self._context.finish(wait, requests)
