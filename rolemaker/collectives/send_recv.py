"""send and recv between two members of a group."""

import functools
import pickle
import time
from collections import defaultdict
from collections.abc import Collection
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import interrupts
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Array, Spec, Unusable, as_bytes, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.point_to_point import PointToPoint, Work
from rolemaker.errors import ConfigError, MismatchError, PeerError
from rolemaker.health import threads
from rolemaker.transport import backoff
from rolemaker.transport.message import EAGER_BYTES, Address, Message, Outgoing

UNRECEIVED_BYTES = 64 << 20  # of small messages from one sender on one group, past which it waits
_CREDIT_STEP = UNRECEIVED_BYTES // 8  # a receiver reports each time that it has taken this much
_MESSAGE_COST = 256  # bytes that one takes at its receiver, besides its value
_MOST_BACKLOG = 1024  # packets that MPI has not taken, past which a sender waits for its peer


class SendRequest:
    """A message on its way, as ``Group.isend`` returns it."""

    def __init__(self, peers: PointToPoint, dest: int, message: Outgoing | None) -> None:
        self._peers, self._dest, self._message = peers, dest, message

    def test(self) -> bool:
        """Whether the message is out of this process's hands. Never waits."""
        self._peers.messenger.progress()
        has_left = self._dest in self._peers.departures()  # first, since its receipt came before
        if self._message and not self._message.is_taken:
            self._peers.follow([self._dest])
            if has_left:
                self._peers.raise_if_left(lambda: self._peers.work("send", 0), self._dest)
        return self._is_out()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until ``test()`` holds. After a timeout the message is still on its way."""
        if not self._is_out():
            self._peers.check_usable("send")
            work = self._peers.work("send", timeout)
            if self._message:
                self._peers.await_sent(work, self._message)
            else:
                self._peers.wait(work, self._is_out, (self._dest,), is_moving_data=True)

    def _is_out(self) -> bool:
        if self._message:
            return bool(self._message.is_taken and self._message.is_done)
        return not self._peers.messenger.backlog(self._dest)


class _Route(NamedTuple):
    peer: int
    address: Address
    header: bytes
    has_payload: bool


class _Inbox(NamedTuple):
    address: Address
    senders: Collection[int]
    label: str


class Messages:
    def __init__(self, comm: Communicator) -> None:
        self.peers = peers = PointToPoint(comm)
        self._comm, self._messenger = comm, peers.messenger
        self._indexes = {rank: index for index, rank in enumerate(peers.members)}
        # By peer, running totals of the bytes of small messages.
        self._sent, self._credit = defaultdict[int, int](int), defaultdict[int, int](int)
        self._taken, self._reported = defaultdict[int, int](int), defaultdict[int, int](int)
        self._left_job, self._left_group = comm.context.membership.departures, comm.group.departures
        self._credits = peers.address("credit")
        self._messenger.subscribe(self._credits, self._note_credit)

    def _address(self, tag: int | str) -> Address:
        """An enum's member or a NumPy scalar counts as the plain value that it equals."""
        return self.peers.address("message", str.__str__(tag) if isinstance(tag, str) else int(tag))

    def _route(self, comm: Communicator, dest: int, tag: int | str, spec: Spec) -> _Route:
        self.peers.follow([self.peers.members[check_rank("dest", dest, comm.size)]])
        header = pickle.dumps(buffers.portable(spec), pickle.HIGHEST_PROTOCOL)
        has_payload = buffers.nbytes(spec) > EAGER_BYTES and dest != comm.rank
        return _Route(self.peers.members[dest], self._address(tag), header, has_payload)

    def _inbox(self, comm: Communicator, source: int | None, tag: int | str) -> _Inbox:
        call = "recv_any" if source is None else "recv"
        senders = self._indexes.keys() if source is None else (self.peers.members[source],)
        label = call if tag == 0 else f"{comm.group.name}.{call}(tag={tag!r:.40})"
        return _Inbox(self._address(tag), senders, label)

    # Sending

    def send(self, x: Any, dest: int, tag: int | str, timeout: float | None) -> None:
        peers = self.peers
        if timeout is not None:
            peers.time_limit(timeout)
        route, data = self._prepare(x, dest, tag)
        peer = route.peer
        if route.has_payload:
            message = Outgoing(
                *route[:3], [buffers.flat(data)], is_borrowed=type(data) is not bytes
            )
            try:
                self._messenger.start(message)
                peers.await_sent(peers.work("send", timeout), message)
            except BaseException:
                peers.give_back([message])
                raise
        elif not self._post(route, data):
            # A peer that is listening gets it now. For any other, the monitor carries on.
            request, until = SendRequest(peers, peer, None), time.monotonic() + backoff.AWAKE
            backoff.wait_until(lambda: request.test() or time.monotonic() > until)
            if self._messenger.backlog(peer) >= _MOST_BACKLOG:
                request.wait(timeout)
            elif self._messenger.backlog(peer):
                peers.wake_monitor()
        if not self._has_credit(peer):
            work = peers.work("send", timeout)
            work.advice = (
                f"It has not received {UNRECEIVED_BYTES >> 20} MiB of earlier messages. Receive "
                "those, or use isend, which has no limit."
            )
            peers.wait(work, functools.partial(self._has_credit, peer), (peer,))

    def isend(self, x: Any, dest: int, tag: int | str) -> SendRequest:
        route, data = self._prepare(x, dest, tag)
        message = None
        if route.has_payload:
            message = Outgoing(*route[:3], [buffers.flat(data)])
            if type(data) is not bytes:
                message.copy_payload()
            self._messenger.start(message)
        else:
            self._post(route, data)
        if self._messenger.has_sends_pending():
            self.peers.wake_monitor()
        return SendRequest(self.peers, route.peer, message)

    def _prepare(self, x: Any, dest: int, tag: int | str) -> tuple[_Route, Any]:
        comm = self._comm
        comm.check_usable("send", False)
        if type(dest) is not int or type(tag) is not int:  # whole numbers are checked when prepared
            dest = check_rank("dest", dest, comm.size)
            _check_tag(tag)
        try:
            spec, data = buffers.pack(x, EAGER_BYTES)
        except Unusable as error:
            raise MismatchError(f"{comm.group.name}.send was given {error}.") from None
        route = comm.prepared[self._route, dest, tag, spec]
        if route.peer in self._left_job or route.peer in self._left_group:
            self.peers.raise_if_left(lambda: self.peers.work("send", 0), route.peer)
        return route, data

    def _post(self, route: _Route, data: Any) -> bool:
        peer, address, header, _ = route
        data = data if type(data) is bytes else data.tobytes()
        is_out = self._messenger.post(peer, address, header, data)
        if peer != self.peers.rank:
            self._sent[peer] += len(data) + _MESSAGE_COST
        return is_out

    def _has_credit(self, peer: int) -> bool:
        return self._sent[peer] - self._credit[peer] <= UNRECEIVED_BYTES + _CREDIT_STEP

    def _note_credit(self, message: Message) -> None:
        self._credit[message.source] = int(message.header)

    # Receiving

    def receive(
        self, source: int | None, tag: int | str, timeout: float | None, out: Any
    ) -> tuple[Any, int]:
        """The next value from ``source`` (None: anyone), and its sender's rank in the group.

        Whatever is raised, the message is left for the next call, unless it cannot be unpickled.
        """
        comm, peers = self._comm, self.peers
        comm.check_usable("recv_any" if source is None else "recv", False)
        if type(tag) is not int:
            _check_tag(tag)
        address, senders, label = comm.prepared[self._inbox, source, tag]
        if timeout is not None:
            peers.time_limit(timeout)
        target = None if out is None else self._target(label, out)
        if comm.size == 1 and source is None:
            self._check_not_hopeless(label, address)
        taken: list[Message] = []
        work: list[Work] = []

        def get_work() -> Work:
            work[:] = work or [peers.work(label, timeout)]
            return work[0]

        try:
            peers.take_message(address, senders, taken, get_work)
            message = taken[0]
            spec, fits = comm.prepared[_decode, message.header, target and target[1]]
            if target and not fits:
                raise self._misfit(get_work(), message, spec, target[1])
            if message.payload:
                content: Any = self._receive_payload(
                    get_work(), message, spec, target and target[0]
                )
            else:
                content = message.eager
                self._give_credit(message)
            peers.heard_from(message.source)
            if target is None:
                out = self._unpack(get_work, taken, spec, content)
            elif content is not target[0]:
                target[0][...] = np.ndarray(spec[2], spec[1], content)
            return out, self._indexes[message.source]
        except BaseException:
            if taken and target and taken[0].result is target[0]:
                self._take_back(get_work(), taken[0], target[0])
            interrupts.shielded(lambda: self._messenger.put_back(address, taken))
            raise

    def _receive_payload(
        self, work: Work, message: Message, spec: Spec, target: Array | None
    ) -> object:
        assert message.payload
        if not message.payload.is_started:  # else an earlier call began it
            may_lend = (
                target is not None and target.flags.c_contiguous and self.peers.may_lend(work)
            )
            room = message.result = (
                target if may_lend and target is not None else buffers.allocate(spec)
            )
            self._messenger.receive_into(message, [as_bytes(room)])
        self.peers.await_received(work, message)
        return message.result

    def _take_back(self, work: Work, message: Message, target: Array) -> None:
        """The value must be kept for the next call, and the caller may change ``out`` till then."""
        payload = message.payload
        if payload and payload.is_started:
            self.peers.see_through(work, lambda: payload.is_done, target.nbytes)
            if payload.is_done:
                interrupts.shielded(lambda: _keep_copy(message, target))

    def _give_credit(self, message: Message) -> None:
        source = message.source
        self._taken[source] = total = self._taken[source] + len(message.eager) + _MESSAGE_COST
        if total - self._reported[source] >= _CREDIT_STEP:
            self._messenger.post(source, self._credits, b"%d" % total)
            self._reported[source] = total

    def _unpack(self, get_work: Any, taken: list[Message], spec: Spec, content: Any) -> Any:
        try:
            return buffers.unpack(spec, content)
        except Exception as error:
            if not interrupts.is_repeatable(error, buffers.unpack, spec, content):
                raise
            sender = self.peers.roster.name(taken.pop().source)
            raise buffers.unreadable(get_work().label, sender, error) from error

    def _target(self, label: str, out: Any) -> tuple[Array, Spec]:
        try:
            target, form = buffers.writable(out)
        except Unusable as error:
            raise MismatchError(f"{self.peers.work(label, 0).label}: {error}.") from None
        return target, (form, target.dtype, target.shape)

    def _misfit(self, work: Work, message: Message, spec: Spec, out_spec: Spec) -> MismatchError:
        return MismatchError(
            f"{work.label}: {self.peers.roster.name(message.source)} sent "
            f"{buffers.describe(spec)}, but out is {buffers.describe(out_spec)}. The message is "
            "still there: receive it with an out that fits, or with none."
        )

    def _check_not_hopeless(self, label: str, address: Address) -> None:
        has_come = functools.partial(self._messenger.peek, address, self._indexes)
        # Look again last, since a thread may send just before it ends.
        if not has_come() and len(threads.active_threads()) == 1 and not has_come():
            shown = self.peers.work(label, 0).label
            raise PeerError(f"{shown} has nobody to hear from. Start more processes.")


def _check_tag(tag: object) -> None:
    if not isinstance(tag, str | Integral):
        raise ConfigError(f"tag is {tag!r}. Give a whole number or a string.")


def _decode(comm: Communicator, header: bytes, out_spec: Spec | None) -> tuple[Spec, bool]:
    """What a message holds, and whether that fits ``out``."""
    form, dtype, shape = pickle.loads(header)
    spec = (form, np.dtype(dtype), shape)
    return spec, out_spec is not None and buffers.layout(spec) == buffers.layout(out_spec)


def _keep_copy(message: Message, target: Array) -> None:
    if message.result is target:
        (message.result,) = map(np.copy, (target,))  # in one step, as ``interrupts`` explains
