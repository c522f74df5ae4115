"""recv and recv_any."""

import functools
import pickle
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import interrupts
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Array, Spec, Unusable, as_bytes, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.credits import Credits
from rolemaker.collectives.point_to_point import PointToPoint, Work, check_tag
from rolemaker.errors import MismatchError, PeerError
from rolemaker.health import threads
from rolemaker.transport.message import Address, Message


class _Inbox(NamedTuple):
    address: Address
    senders: Collection[int]
    label: str


class Receiver:
    def __init__(self, comm: Communicator, peers: PointToPoint, credits: Credits) -> None:
        self._comm, self._peers, self._credits = comm, peers, credits
        self._messenger = peers.messenger
        self._indexes = {rank: index for index, rank in enumerate(peers.members)}

    def receive(
        self, source: int | None, tag: int | str, timeout: float | None, out: Any
    ) -> tuple[Any, int]:
        """The next value from ``source`` (None: anyone), and its sender's rank in the group.

        Whatever is raised, the message is left for the next call, unless it cannot be unpickled.
        """
        comm, peers = self._comm, self._peers
        comm.check_usable("recv_any" if source is None else "recv", False)
        if type(tag) is not int:
            check_tag(tag)
        inbox: _Inbox = comm.prepared[self._inbox, source, tag]
        if timeout is not None:
            peers.time_limit(timeout)
        target, out_spec = (None, None) if out is None else self._target(inbox.label, out)
        if source is None and comm.size == 1:
            self._check_not_hopeless(inbox.label, inbox.address)
        taken: list[Message] = []
        work: list[Work] = []

        def get_work() -> Work:
            work[:] = work or [peers.work(inbox.label, timeout)]
            return work[0]

        try:
            peers.take_message(inbox.address, inbox.senders, taken, get_work)
            message = taken[0]
            spec, fits = comm.prepared[_decode, message.header, out_spec]
            if out_spec and not fits:
                raise self._misfit(get_work(), message, spec, out_spec)
            if message.payload:
                data: Any = self._receive_payload(get_work(), message, spec, target)
            else:
                data = message.eager
                self._credits[message.source].note_taken(len(data))
            peers.heard_from(message.source)
            if target is None:
                try:
                    out = buffers.unpack(spec, data)
                except Exception as error:
                    self._check_is_readable(get_work, taken, spec, data, error)
                    raise
            elif data is not target:
                target[...] = np.ndarray(spec[2], spec[1], data)
            return out, self._indexes[message.source]
        except BaseException:
            interrupts.shielded(lambda: self._put_back(get_work(), inbox.address, taken, target))
            raise

    def _inbox(self, comm: Communicator, source: int | None, tag: int | str) -> _Inbox:
        call = "recv_any" if source is None else "recv"
        senders: Collection[int] = self._indexes.keys()
        if source is not None:
            senders = (self._peers.members[check_rank("source", source, comm.size)],)
        label = call if tag == 0 else f"{comm.group.name}.{call}(tag={tag!r:.40})"
        return _Inbox(self._peers.address_of_tag(tag), senders, label)

    def _receive_payload(
        self, work: Work, message: Message, spec: Spec, target: Array | None
    ) -> object:
        assert message.payload
        if not message.payload.is_started:  # else an earlier call began it
            room = target
            if room is None or not (room.flags.c_contiguous and self._peers.may_lend(work)):
                room = buffers.allocate(spec)
            message.result = room
            self._messenger.receive_into(message, [as_bytes(room)])
        self._peers.await_received(work, message)
        return message.result

    def _put_back(
        self, work: Work, address: Address, taken: list[Message], target: Array | None
    ) -> None:
        """A value that is in ``out`` must be copied, since the caller may change that now."""
        payload = taken[0].payload if taken else None
        if payload and payload.is_started and target is not None and taken[0].result is target:
            self._peers.see_through(work, lambda: payload.is_done, target.nbytes)
            if payload.is_done:
                (taken[0].result,) = map(np.copy, (target,))  # in one step; see ``interrupts``
        self._messenger.put_back(address, taken)

    def _check_is_readable(
        self,
        get_work: Callable[[], Work],
        taken: list[Message],
        spec: Spec,
        data: Any,
        error: Exception,
    ) -> None:
        """Unless ``error`` was an interrupt, drop the message and say who sent it."""
        if interrupts.is_repeatable(error, buffers.unpack, spec, data):
            sender = self._peers.roster.name(taken.pop().source)
            raise buffers.unreadable(get_work().label, sender, error) from error

    def _target(self, label: str, out: Any) -> tuple[Array, Spec]:
        try:
            target, form = buffers.writable(out)
        except Unusable as error:
            raise MismatchError(f"{self._peers.work(label, 0).label}: {error}.") from None
        return target, (form, target.dtype, target.shape)

    def _misfit(self, work: Work, message: Message, spec: Spec, out_spec: Spec) -> MismatchError:
        return MismatchError(
            f"{work.label}: {self._peers.roster.name(message.source)} sent "
            f"{buffers.describe(spec)}, but out is {buffers.describe(out_spec)}. The message is "
            "still there: receive it with an out that fits, or with none."
        )

    def _check_not_hopeless(self, label: str, address: Address) -> None:
        has_come = functools.partial(self._messenger.peek, address, self._indexes)
        # Look again last, since a thread may send just before it ends.
        if not has_come() and len(threads.active_threads()) == 1 and not has_come():
            shown = self._peers.work(label, 0).label
            raise PeerError(f"{shown} has nobody to hear from. Start more processes.")


def _decode(comm: Communicator, header: bytes, out_spec: Spec | None) -> tuple[Spec, bool]:
    """What a message holds, and whether that fits ``out``."""
    form, dtype, shape = pickle.loads(header)
    spec = (form, np.dtype(dtype), shape)
    return spec, out_spec is not None and buffers.layout(spec) == buffers.layout(out_spec)
