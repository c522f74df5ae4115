"""The same steps as ``nonblocking``, from sends and receives, for a job that outlives a process.

MPI's own collectives need a communicator for each group, and making one hangs for good if a member
dies meanwhile. Here all groups share one communicator. Each member receives under tags of its own
choice, which no other group has, so a message from a broken call never matches a later one.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from rolemaker.backends.base import Member
from rolemaker.backends.nonblocking import Call, Nonblocking, Step, make
from rolemaker.transport.wire import Bytes

_TAGS = 16  # for each group. Its steps take them in turn, and two are in flight at a time.
_MOST_SENT_WHOLE = 1 << 20  # bytes that a broadcast's root sends in all; past that, it scatters


class Pairwise(Nonblocking):
    def __init__(self, member: Member, ranks: Sequence[int], serials: Mapping[int, int]) -> None:
        """``serials`` has, by rank, a number that the process has given no other ``Pairwise``."""
        connection = member.context.connection
        comm, comm_ranks = connection.bulk_comm()
        super().__init__(member, ranks, comm)
        blocks = connection.wire.tag_limit // _TAGS
        self._places = [(comm_ranks[rank], serials[rank] % blocks * _TAGS) for rank in ranks]
        # Each begins with its neighbour, or all would send to the first member at once.
        self._others = [(self.index + far) % self.count for far in range(1, self.count)]
        self._turns = itertools.cycle(range(_TAGS))

    def free(self) -> None:
        """The communicator is the context's."""

    def all_to_all(self, sends: Mapping[int, Bytes], rooms: Mapping[int, Bytes]) -> Step:
        return Step(self._calls(sends, rooms, next(self._turns)), [sends, rooms])

    def _all_gather(self, whole: Bytes, lengths: Sequence[int]) -> Step:
        ends = list(itertools.accumulate(lengths))
        parts = {at: whole[end - lengths[at] : end] for at, end in enumerate(ends)}
        return self.all_to_all(dict.fromkeys(self._others, parts[self.index]), parts)

    def broadcast(self, data: Bytes, root: int) -> Step:
        """A large one goes out in shares, and each receiver passes its share to the rest."""
        is_root, receivers = root == self.index, [at for at in range(self.count) if at != root]
        if len(receivers) < 3 or data.size * len(receivers) <= _MOST_SENT_WHOLE:
            if is_root:
                return self.all_to_all(dict.fromkeys(receivers, data), {})
            return self.all_to_all({}, {root: data})
        shares = dict(zip(receivers, np.array_split(data, len(receivers)), strict=True))
        turn = next(self._turns)
        if is_root:
            return Step(self._calls(shares, {}, turn), [data])
        own = shares[self.index]
        step = Step(self._calls({}, {root: own}, turn), [data])
        step.later = map(make, self._calls(dict.fromkeys(receivers, own), shares, turn))
        return step

    def _calls(
        self, sends: Mapping[int, Bytes], rooms: Mapping[int, Bytes], turn: int
    ) -> list[Call]:
        """Empty buffers, and those for this member itself, are left out."""
        comm, places, calls = self._comm, self._places, list[Call]()
        for at in reversed(self._others):
            if at in rooms and rooms[at].size:
                tag = places[self.index][1] + turn
                calls.append(partial(comm.Irecv, rooms[at], places[at][0], tag))
        for at in self._others:
            if at in sends and sends[at].size:
                calls.append(partial(comm.Isend, sends[at], places[at][0], places[at][1] + turn))
        return calls
