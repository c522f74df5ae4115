"""Collectives among members that share no memory. MPI moves the bulk, straight between arrays."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from rolemaker.backends import reducing, scanning, tuning
from rolemaker.backends.arrival import Arrival
from rolemaker.backends.base import (
    Array,
    Member,
    Move,
    Read,
    ReduceKernel,
    Rule,
    Shares,
    as_bytes,
    share_bounds,
)
from rolemaker.backends.nonblocking import MOST_COUNTED, Incomplete, Nonblocking, Step
from rolemaker.errors import RoleMakerError
from rolemaker.runtime.context import loan_patience
from rolemaker.transport.wire import Bytes


class MpiBackend:
    name = "mpi"

    def __init__(self, member: Member, bulk: Nonblocking) -> None:
        ranks = member.group.members
        self.record_bytes = tuning.slot_bytes(len(ranks), is_on_one_host=False)
        arrival = Arrival(member, ranks)
        self.barrier, self.check_in = arrival.barrier, arrival.check_in
        self._member, self._mpi = member, bulk

    def close(self) -> None:
        self._mpi.free()

    # Moving

    def all_gather(self, move: Move) -> None:
        mpi, lengths = self._mpi, move.lengths
        senders = [member for member, length in enumerate(lengths) if length]
        total, whole = sum(lengths), move.whole
        if len(senders) > 1 and whole is None and total < len(senders) * tuning.OWN_BROADCAST_BYTES:
            whole = np.empty(total, np.uint8)
            self._gather_in_place(move._replace(whole=whole, is_lent=False))
            starts = [0, *itertools.accumulate(lengths)]
            for source, _, into in move.reads:
                into[:] = whole[starts[source] : starts[source + 1]]
        elif len(senders) > 1 and whole is not None and total <= MOST_COUNTED:
            self._gather_in_place(move)
        else:

            def broadcasts(recvbufs: Sequence[Bytes]) -> list[Step]:
                buffers = dict(zip((read.source for read in move.reads), recvbufs, strict=True))
                buffers.update((mpi.index, data) for _, data in move.sends)
                return [
                    mpi.broadcast(buffers[sender][at : at + tuning.MPI_MOVE_BYTES], sender)
                    for sender in senders
                    for at in range(0, lengths[sender], tuning.MPI_MOVE_BYTES)
                ]

            self._transfer(move, [read.into for read in move.reads], broadcasts)

    def _gather_in_place(self, move: Move) -> None:
        def steps(recvbufs: Sequence[Bytes]) -> list[Step]:
            start = sum(move.lengths[: self._mpi.index])
            for _, data in move.sends:
                recvbufs[0][start : start + data.size] = data  # free if it lies there already
            return [self._mpi.all_gather(recvbufs[0], move.lengths)]

        assert move.whole is not None
        self._transfer(move, [move.whole], steps)

    def all_to_all(self, move: Move) -> None:
        def steps(recvbufs: Sequence[Bytes]) -> list[Step]:
            receives = list(zip((read.source for read in move.reads), recvbufs, strict=True))
            return [
                self._mpi.all_to_all(
                    {dest: data[at : at + tuning.MPI_MOVE_BYTES] for dest, data in move.sends},
                    {
                        source: recvbuf[at : at + tuning.MPI_MOVE_BYTES]
                        for source, recvbuf in receives
                    },
                )
                for at in range(0, move.longest, tuning.MPI_MOVE_BYTES)
            ]

        self._transfer(move, [read.into for read in move.reads], steps)

    def _transfer(
        self, move: Move, recvbufs: Sequence[Bytes], plan: Callable[[Sequence[Bytes]], list[Step]]
    ) -> None:
        """Run the steps that ``plan`` gives for filling the receive buffers.

        MPI may write to the caller's array only if the transfer will not be given up. So the
        members first vote on whether any has a deadline. If none has, each voter is bound to
        finish, even if interrupted. Otherwise MPI fills private memory, which is then copied.
        """
        mpi, work, steps = self._mpi, self._member.work(), list[Step]()
        has_deadline = np.array([work.timeout < math.inf], np.uint8)
        vote, nbytes = mpi.any_of(has_deadline), sum(move.lengths)

        def is_promise_kept() -> bool:
            if not vote.is_done:
                return work.group.revocation is not None  # then some member never voted
            if not (steps or has_deadline[0]):
                steps[:] = plan(recvbufs)
            return mpi.advance(steps) is None

        try:
            mpi.run([vote])
            if not has_deadline[0]:
                work.committed_until = time.monotonic() + loan_patience(nbytes)
                steps[:] = plan(recvbufs)
                mpi.run(steps)
                work.committed_until = 0.0
                return
        except BaseException as error:
            has_promised = vote.is_started and work.timeout == math.inf
            if steps or (has_promised and not isinstance(error, RoleMakerError)):
                self._member.context.see_through(work, is_promise_kept, nbytes)
            raise
        private = [np.empty_like(recvbuf) for recvbuf in recvbufs] if move.is_lent else recvbufs
        mpi.run(plan(private))
        self._confirm()
        for recvbuf, data in zip(recvbufs, private, strict=True):
            recvbuf[:] = data

    def _confirm(self) -> None:
        """Check that no member gave up: it may have changed its array while MPI was sending."""
        self.barrier(0)

    # Reducing

    def prepare_reduction(self, rule: Rule, shape: tuple[int, ...], shares: Shares) -> ReduceKernel:
        size, count, index = math.prod(shape), self._mpi.count, self._mpi.index
        if size * rule.work.itemsize <= self.record_bytes:
            return reducing.in_records(self, rule, shape, reducing.own_start(shares, index))
        # In a reduce of two members, the root combines everything. With more, its link would be the
        # bottleneck, so all combine a share.
        root = shares[0].member if shares and len(shares) == 1 and count > 2 else None
        if shares is None or root is not None:
            bounds = [share_bounds(size, count, member) for member in range(count)]
        else:
            kept = {member: (start, stop) for member, start, stop in shares}
            bounds = [kept.get(member, (0, 0)) for member in range(count)]
        start, stop = bounds[index]
        lengths = [(high - low) * rule.result.itemsize for low, high in bounds]

        def kernel(fingerprint: int, x: Array, recvbuf: Array, divisor: float) -> bool:
            is_direct = recvbuf.dtype == rule.result
            target = (
                reducing.piecewise_target(x, recvbuf)
                if is_direct
                else np.empty(recvbuf.shape, rule.result)
            )
            if not self.barrier(fingerprint):
                return False
            result, is_lent = target.ravel(), target is recvbuf
            own = result[start:stop] if result.size == size else result
            if root is not None and root != index:
                own = np.empty(stop - start, rule.result)
            self._reduce_scatter(rule, x.ravel(), bounds, own, divisor)
            if shares is None:
                sends = [(index, as_bytes(own))]
                reads = _reads(result, bounds, index)
                self.all_gather(
                    Move(lengths, max(lengths), sends, reads, is_lent, as_bytes(result))
                )
            elif root == index:
                self.all_to_all(
                    Move(lengths, max(lengths), [], _reads(result, bounds, index), is_lent)
                )
            elif root is not None:
                self.all_to_all(Move(lengths, max(lengths), [(root, as_bytes(own))], []))
            else:
                self._confirm()
            if target is not recvbuf:
                recvbuf[...] = target
            return True

        return kernel

    def prepare_scan(self, rule: Rule, shape: tuple[int, ...], is_exclusive: bool) -> ReduceKernel:
        return scanning.prepare(self, self._mpi.count, self._mpi.index, rule, shape, is_exclusive)

    def _reduce_scatter(
        self, rule: Rule, x: Array, bounds: Sequence[tuple[int, int]], own: Array, divisor: float
    ) -> None:
        """Combine this member's share into ``own``.

        Each window travels while the one before is combined.
        """
        mpi = self._mpi
        length = tuning.mpi_reduction_bytes(mpi.count) // rule.work.itemsize
        is_final = rule.op != "mean" and rule.work == rule.result

        def finish(at: int, window: Incomplete) -> None:
            part = own[at : at + length]
            totals = mpi.finish_reduction(rule, window, part if is_final else None)
            if not is_final:
                reducing.deliver(rule, totals, part, divisor)

        last = None
        with np.errstate(all="ignore"):  # an overflow that raised would strand the others
            for at in range(0, max(stop - start for start, stop in bounds), length):
                cuts = [slice(start + at, min(start + at + length, stop)) for start, stop in bounds]
                window = mpi.start_reduction(rule, x, cuts)
                if last:
                    finish(*last)
                last = at, window
            if last:
                finish(*last)


def _reads(result: Array, bounds: Sequence[tuple[int, int]], index: int) -> list[Read]:
    return [
        Read(member, 0, as_bytes(result[start:stop]))
        for member, (start, stop) in enumerate(bounds)
        if member != index and start < stop
    ]
