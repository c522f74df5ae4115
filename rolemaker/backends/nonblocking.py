"""MPI's own non-blocking collectives on a private communicator, a window of bytes at a time.

They cannot be cancelled, so one that is given up goes on using its buffers. The messenger keeps
those buffers alive, and drives the requests from every wait.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rolemaker.backends.base import Array, Member, Rule, as_bytes
from rolemaker.transport.message import Transfer
from rolemaker.transport.wire import Bytes

if TYPE_CHECKING:
    from mpi4py.MPI import Datatype, Intracomm

MOST_COUNTED = 2**31 - 1  # bytes that an MPI without large counts can address in one buffer
_NO_BYTES = bytearray(2)

Call = Callable[[], Any]  # starts a request
# Calls its argument from C, so that no interrupt falls between starting a request and storing it.
# See ``_util/interrupts.py``.
make = operator.methodcaller("__call__")


class Step(Transfer):
    """MPI calls that are described, but not yet made."""

    def __init__(
        self, calls: Sequence[Call], buffers: Sequence[object], datatypes: "Sequence[Datatype]" = ()
    ) -> None:
        super().__init__(buffers)
        self.calls, self.datatypes = calls, list(datatypes)


class Incomplete(NamedTuple):
    """A window of a reduction whose inputs are on their way to the members that combine them."""

    step: Step
    own: Array
    theirs: Array  # a row for each of the others


class Nonblocking:
    """Collectives among ``ranks``, which must all make the same calls in the same order."""

    def __init__(self, member: Member, ranks: Sequence[int], comm: "Intracomm") -> None:
        from mpi4py import MPI

        self.count, self.index = len(ranks), ranks.index(member.context.rank)
        self._mpi, self._comm, self._member = MPI, comm, member
        self._messenger = member.context.messenger
        self._predecessor = (ranks[self.index - 1],)
        self._scratch = [np.empty(0, np.uint8)] * 2  # two windows are in flight

    def free(self) -> None:
        self._comm.Free()

    # Describing calls

    def any_of(self, flag: Bytes) -> Step:
        mpi = self._mpi
        return Step([partial(self._comm.Iallreduce, mpi.IN_PLACE, flag, mpi.MAX)], [flag])

    def broadcast(self, data: Bytes, root: int) -> Step:
        return Step([partial(self._comm.Ibcast, data, root)], [data])

    def all_gather(self, whole: Bytes, lengths: Sequence[int]) -> Step:
        """In place: each member's bytes lie in ``whole``, one after another."""
        senders = [member for member, length in enumerate(lengths) if length]
        if len(senders) == 1:
            return self.broadcast(whole, senders[0])
        return self._all_gather(whole, lengths)

    def _all_gather(self, whole: Bytes, lengths: Sequence[int]) -> Step:
        call = partial(self._comm.Iallgatherv, self._mpi.IN_PLACE, [whole, list(lengths)])
        return Step([call], [whole])

    def all_to_all(self, sends: Mapping[int, Bytes], recvbufs: Mapping[int, Bytes]) -> Step:
        """Both mappings are by member. The buffers may lie anywhere, so none is packed first."""
        made: list[Datatype] = []
        arguments = self._describe(sends, 0, made), self._describe(recvbufs, 1, made)
        return Step([partial(self._comm.Ialltoallw, *arguments)], [sends, recvbufs], made)

    def _describe(
        self, buffers: Mapping[int, Bytes], side: int, made: "list[Datatype]"
    ) -> list[object]:
        mpi, count = self._mpi, self.count
        counts, offsets, datatypes = [0] * count, [0] * count, [mpi.BYTE] * count
        addresses = {at: mpi.Get_address(buffer) for at, buffer in buffers.items() if buffer.size}
        # MPI refuses one address for both sides, even if nothing is there.
        base = min(addresses.values()) if addresses else mpi.Get_address(_NO_BYTES) + side
        for member, address in addresses.items():
            size, offset = buffers[member].size, address - base
            if offset <= MOST_COUNTED:
                counts[member], offsets[member] = size, offset
            else:  # a derived datatype is the last resort, since MPICH then copies twice
                made.append(mpi.BYTE.Create_hindexed([size], [offset]).Commit())
                counts[member], datatypes[member] = 1, made[-1]
        return [mpi.buffer.fromaddress(base, 1), counts, offsets, datatypes]

    # Making the calls

    def start(self, step: Step) -> Step:
        """Make the step's MPI calls, unless they have been made."""
        step.peers = self._member.group.members
        self._messenger.start_requests(step, map(make, step.calls), step.buffers)
        return step

    def wait(self, step: Step) -> None:
        context = self._member.context
        self._messenger.poll_transfer(step, context.quick_polls)
        if not step.is_done:
            work = self._member.work()
            context.wait(work, lambda: step.is_done, self._predecessor, is_moving_data=True)
        while step.datatypes:
            step.datatypes.pop().Free()

    def advance(self, steps: Sequence[Step]) -> Step | None:
        """Keep two of ``steps`` in flight. Returns the first that is not done."""
        pending = list(itertools.islice((step for step in steps if not step.is_done), 2))
        for step in pending:
            self.start(step)
        return pending[0] if pending else None

    def run(self, steps: Sequence[Step]) -> None:
        for at, step in enumerate(steps):
            for ahead in steps[at : at + 2]:
                self.start(ahead)
            self.wait(step)

    # Reducing. MPI's reductions promise neither equal bits on all members nor NumPy's rule for NaN,
    # so MPI only brings each share's parts to one member, which combines them itself.

    def start_reduction(self, rule: Rule, values: Array, cuts: Sequence[slice]) -> Incomplete:
        """Send each member its slice of ``values``, as ``cuts`` gives it, to be combined there."""
        own = values[cuts[self.index]]
        others = [member for member in range(self.count) if member != self.index]
        nbytes = own.size * rule.work.itemsize * len(others)
        self._scratch.reverse()
        if self._scratch[0].size < nbytes:
            self._scratch[0] = np.empty(nbytes, np.uint8)
        rows = self._scratch[0][:nbytes].reshape(len(others), nbytes // len(others))
        sends = {other: as_bytes(np.asarray(values[cuts[other]], rule.work)) for other in others}
        step = self.all_to_all(sends, dict(zip(others, rows, strict=True)))
        return Incomplete(self.start(step), own, rows.view(rule.work))

    def finish_reduction(self, rule: Rule, window: Incomplete, into: Array | None = None) -> Array:
        """Wait for a window, and combine it.

        Without ``into``, the totals are valid only until the next window starts.
        """
        self.wait(window.step)
        totals = window.theirs[0] if into is None else into
        rule.combine(window.own, window.theirs[0], out=totals, dtype=rule.work, casting="unsafe")
        for row in window.theirs[1:]:
            rule.combine(totals, row, out=totals)
        return totals
