"""The steps of ``nonblocking``, built from sends and receives, for a job that survives a death.

MPI's own collectives need a communicator for each group, and making one hangs for good if a member
dies meanwhile. Here all groups share one communicator. Each member receives under tags that it uses
for no other group, so a message from a broken call never matches a later one.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Member, Move
from rolemaker.backends.mpi import MpiBackend
from rolemaker.backends.nonblocking import Call, Nonblocking, Step, make
from rolemaker.transport.wire import Bytes

_TAGS = 16  # tags for each group; its steps use them in turn, with two steps in flight
_MOST_SENT_WHOLE = 1 << 20  # a broadcast scatters if its root would send more bytes than this

_Buffers = Mapping[int, Bytes]  # by member


class Pairwise(Nonblocking):
    def __init__(self, member: Member, ranks: Sequence[int], serials: Mapping[int, int]) -> None:
        """``serials`` maps each rank to a number that it has given to no other ``Pairwise``."""
        connection = member.context.connection
        comm, comm_ranks = connection.bulk_comm()
        super().__init__(member, ranks, comm)
        blocks = connection.wire.tag_limit // _TAGS
        self._places = [(comm_ranks[rank], serials[rank] % blocks * _TAGS) for rank in ranks]
        # Each member starts at its neighbour, or all would send to the first member at once.
        self._others = [(self.index + far) % self.count for far in range(1, self.count)]
        self._turns = itertools.cycle(range(_TAGS))

    def free(self) -> None:
        """Nothing to free: the communicator belongs to the context."""

    def all_to_all(self, sends: Mapping[int, Bytes], recvbufs: Mapping[int, Bytes]) -> Step:
        return Step(self._calls(sends, recvbufs, next(self._turns)), [sends, recvbufs])

    def _all_gather(self, whole: Bytes, lengths: Sequence[int]) -> Step:
        ends = list(itertools.accumulate(lengths))
        parts = {at: whole[end - lengths[at] : end] for at, end in enumerate(ends)}
        return self.all_to_all(dict.fromkeys(self._others, parts[self.index]), parts)

    def broadcast(self, data: Bytes, root: int) -> Step:
        """A large buffer is scattered, and each receiver passes its share on to the others."""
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
        self, sends: Mapping[int, Bytes], recvbufs: Mapping[int, Bytes], turn: int
    ) -> list[Call]:
        """Empty buffers, and those for this member itself, are left out."""
        comm, places, calls = self._comm, self._places, list[Call]()
        for at in reversed(self._others):
            if at in recvbufs and recvbufs[at].size:
                tag = places[self.index][1] + turn
                calls.append(partial(comm.Irecv, recvbufs[at], places[at][0], tag))
        for at in self._others:
            if at in sends and sends[at].size:
                calls.append(partial(comm.Isend, sends[at], places[at][0], places[at][1] + turn))
        return calls


class PairwiseBackend(MpiBackend):
    """Never lets MPI write to the caller's array, since data from a lost process can arrive long
    after the call has raised.

    MPI fills private windows instead, and each is copied out while the next travels.
    """

    def __init__(self, member: Member, bulk: Nonblocking) -> None:
        super().__init__(member, bulk)
        self._window = tuning.staged_move_bytes(bulk.count)
        self._staging = np.empty((2, bulk.count, self._window), np.uint8)  # touched only if used

    def all_gather(self, move: Move) -> None:
        mpi, senders = self._mpi, [at for at, length in enumerate(move.lengths) if length]
        sends = {dest: data for _, data in move.sends for dest in range(mpi.count)}

        def broadcast(pieces: _Buffers, recvbufs: _Buffers) -> Step:
            (root,) = senders
            return mpi.broadcast((pieces if root == mpi.index else recvbufs)[root], root)

        self._stage(move, sends, broadcast if len(senders) == 1 else mpi.all_to_all)

    def all_to_all(self, move: Move) -> None:
        self._stage(move, dict(move.sends), self._mpi.all_to_all)

    def _stage(
        self, move: Move, sends: _Buffers, describe: Callable[[_Buffers, _Buffers], Step]
    ) -> None:
        def start(turn: int) -> tuple[Step, _Buffers, _Buffers]:
            cut = slice(turn * self._window, (turn + 1) * self._window)
            recvbufs = staged = {read.source: read.into[cut] for read in move.reads}
            if move.is_lent:
                windows = self._staging[turn % 2]
                staged = {
                    source: windows[source, : recvbuf.size] for source, recvbuf in recvbufs.items()
                }
            step = describe({dest: data[cut] for dest, data in sends.items()}, staged)
            return self._mpi.start(step), recvbufs, staged

        turns = -(-move.longest // self._window)
        pending = list(map(start, range(min(2, turns))))
        for turn in range(turns):
            step, recvbufs, staged = pending.pop(0)
            self._mpi.wait(step)
            for source, recvbuf in recvbufs.items():
                recvbuf[:] = staged[source]
            if turn + 2 < turns:
                pending.append(start(turn + 2))
        self._confirm()
