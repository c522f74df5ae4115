"""send, isend, and the sending half of sendrecv."""

import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Spec, Unusable, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.credits import UNRECEIVED_BYTES, Account, Credits
from rolemaker.collectives.point_to_point import PointToPoint, Work, check_tag
from rolemaker.collectives.requests import Request, Waiter
from rolemaker.collectives.staging import MOVED_AS_THEY_ARE, stage
from rolemaker.errors import MismatchError
from rolemaker.profiling.sizes import payload_bytes
from rolemaker.transport import backoff
from rolemaker.transport.message import EAGER_BYTES, Address, Outgoing

_MOST_BACKLOG = 1024  # packets that MPI has not taken, past which a sender waits for its peer
_DEFERRED_BYTES = 1 << 20  # beside which one more round trip counts for little

Receive = Callable[[Callable[[Work], None] | None, tuple[float, int]], Any]
"""Takes a wait to make before it returns, and when the send began and how many bytes it has."""


class SendRequest(Request[None]):
    """The request of an ``isend``. After a timeout, its message is still on its way."""

    def __init__(self, peers: PointToPoint, dest: int, message: Outgoing | None) -> None:
        self._peers, self._dest, self._message = peers, dest, message

    def test(self) -> bool:
        """Whether the message is out of this process's hands. Never waits."""
        self._peers.messenger.progress()
        has_left = self._dest in self._peers.departures()  # first, since its receipt came before
        is_cut_short = self._dest in self._peers.messenger.dead and not self._is_out()
        if has_left and self._message and (is_cut_short or not self._message.is_taken):
            self._peers.raise_if_left(lambda: self._peers.work("send", 0), self._dest)
        return self._is_out()

    def _work(self, timeout: float | None, started: float) -> Work:
        return self._peers.work("send", timeout, started=started)

    def _watch(self, waiter: Waiter) -> None:
        is_moving = self._message is None or bool(self._message.is_taken)
        self._peers.watch(waiter, self, self._work, self._is_out, (self._dest,), is_moving)

    def _record_wait(self, began: float) -> None:
        self._peers.record_wait_any(self._dest, began)

    def _finish(self, timeout: float | None, started: float) -> None:
        if not self._is_out():
            peers, began = self._peers, self._peers.begin()
            peers.check_usable("send")
            work = self._work(timeout, started)
            try:
                if self._message:
                    peers.await_sent(work, self._message)
                else:
                    peers.wait(work, self._is_out, (self._dest,), is_moving_data=True)
            finally:
                peers.record(peers.kinds["isend.wait", self._dest], began, 0)

    def _is_out(self) -> bool:
        if self._message:
            return bool(self._message.is_taken and self._message.is_done)
        return not self._peers.messenger.backlog(self._dest)


class _Route(NamedTuple):
    peer: int
    address: Address
    header: bytes
    has_payload: bool
    account: Account
    kind: int  # under which a blocking send is recorded


class Sender:
    def __init__(self, comm: Communicator, peers: PointToPoint, credits: Credits) -> None:
        self._comm, self._peers, self._credits = comm, peers, credits
        self._messenger, self._post = peers.messenger, peers.messenger.post
        self._polls = comm.context.message_polls
        self._begin, self._record = peers.begin, peers.record
        self._left_job, self._left_group = comm.context.membership.departures, comm.group.departures

    def send(self, x: Any, dest: int, tag: int | str, timeout: float | None) -> None:
        if timeout is not None:
            self._peers.time_limit(timeout)
        began = self._begin()
        route, data = self._prepare(x, dest, tag)
        try:
            if route.has_payload:
                self._send_payload(route, data, timeout)
            else:
                data = data if type(data) is bytes else data.tobytes()
                is_out = self._post(route.peer, route.address, route.header, data, self._polls)
                route.account.note_sent(len(data))
                if not (is_out or self._peers.flushes_soon(route.peer)):
                    self._await_out(route.peer, timeout)
            if not route.account.may_send():
                self._await_credit(route, timeout)
        finally:
            self._record(route.kind, began, len(data) if type(data) is bytes else data.nbytes)

    def _send_payload(self, route: _Route, data: Any, timeout: float | None) -> None:
        peers, is_borrowed = self._peers, type(data) is not bytes  # a pickle is ours already
        payload = [buffers.flat(data)]
        message = Outgoing(route.peer, route.address, route.header, payload, is_borrowed)
        try:
            self._messenger.start(message)
            peers.await_sent(peers.work("send", timeout), message)
        except BaseException:
            peers.give_back([message])
            raise

    def _await_out(self, peer: int, timeout: float | None) -> None:
        """A peer that is listening gets the packet now. For any other, the monitor carries on."""
        request, until = SendRequest(self._peers, peer, None), time.monotonic() + backoff.AWAKE
        backoff.wait_until(lambda: request.test() or time.monotonic() > until)
        if self._messenger.backlog(peer) >= _MOST_BACKLOG:
            request.wait(timeout)
        elif self._messenger.backlog(peer):
            self._peers.wake_monitor()

    def _await_credit(self, route: _Route, timeout: float | None) -> None:
        work = self._peers.work("send", timeout)
        work.advice = (
            f"It has not received {UNRECEIVED_BYTES >> 20} MiB of earlier messages. Receive "
            "those, or use isend, which has no limit."
        )
        self._peers.wait(work, route.account.may_send, (route.peer,))

    def isend(self, x: Any, dest: int, tag: int | str) -> SendRequest:
        began, message = self._begin(), None
        route, data = self._prepare(x, dest, tag)
        if route.has_payload:
            message = Outgoing(route.peer, route.address, route.header, [buffers.flat(data)])
            if type(data) is not bytes:
                message.copy_payload()
            # Over TCP, MPI_Isend itself writes for as long as the socket takes data.
            is_large = sum(map(len, message.payload)) > _DEFERRED_BYTES
            message.is_deferred = is_large and route.peer not in self._messenger.bells
            self._messenger.start(message)
        else:
            eager = data if type(data) is bytes else data.tobytes()
            self._post(route.peer, route.address, route.header, eager)
            route.account.note_sent(len(eager))
        if self._messenger.has_sends_pending():
            self._peers.wake_monitor()
        self._record(self._peers.kinds["isend", route.peer], began, payload_bytes(data))
        return SendRequest(self._peers, route.peer, message)

    def send_while(self, receive: Receive, x: Any, dest: int, tag: int | str, out: Any) -> Any:
        """For sendrecv: start to send, and have ``receive`` see that through before it returns."""
        began = self._begin()
        route, data = self._prepare(x, dest, tag)
        peers, peer = self._peers, route.peer
        sent = began, len(data) if type(data) is bytes else data.nbytes
        if not route.has_payload:
            eager = data if type(data) is bytes else data.tobytes()
            is_out = self._post(peer, route.address, route.header, eager)
            route.account.note_sent(len(eager))
            try:
                if route.account.may_send():
                    return receive(None, sent)
                return receive(lambda work: peers.wait(work, route.account.may_send, (peer,)), sent)
            finally:
                if not (is_out or peers.flushes_soon(peer)):
                    peers.wake_monitor()
        is_ours = type(data) is bytes
        is_overwritten = not is_ours and out is not None and np.may_share_memory(data, out)
        is_borrowed = not (is_ours or is_overwritten)
        message = Outgoing(peer, route.address, route.header, [buffers.flat(data)], is_borrowed)
        if is_overwritten:
            message.copy_payload()
        try:
            self._messenger.start(message)
            return receive(lambda work: peers.await_sent(work, message), sent)
        except BaseException:
            peers.give_back([message])
            raise

    def _prepare(self, x: Any, dest: int, tag: int | str) -> tuple[_Route, Any]:
        comm = self._comm
        comm.check_usable("send", False)
        if type(dest) is not int or type(tag) is not int:  # whole numbers are checked when prepared
            dest = check_rank("dest", dest, comm.size)
            check_tag(tag)
        route, data = None, x
        if type(x) is np.ndarray:
            route = comm.prepared[self._small_array_route, dest, tag, x.dtype, x.shape]
        if route is None:
            try:
                if type(x) not in MOVED_AS_THEY_ARE and (staged := stage("send", x)):
                    x = staged.x
                spec, data = buffers.pack(x, EAGER_BYTES)
            except Unusable as error:
                raise MismatchError(f"{comm.group.name}.send was given {error}.") from None
            route = comm.prepared[self._route, dest, tag, spec]
        if self._left_job or self._left_group:
            self._check_has_not_left(route.peer)
        return route, data

    def _check_has_not_left(self, peer: int) -> None:
        if peer in self._left_job or peer in self._left_group:
            self._peers.raise_if_left(lambda: self._peers.work("send", 0), peer)

    def _small_array_route(
        self, comm: Communicator, dest: int, tag: int | str, dtype: Any, shape: tuple[int, ...]
    ) -> _Route | None:
        """None unless it is small and numeric. Such an array needs no packing."""
        spec = (buffers.ARRAY, dtype, shape)
        if dtype.kind in "biufc" and buffers.nbytes(spec) <= EAGER_BYTES:
            return self._route(comm, dest, tag, spec)
        return None

    def _route(self, comm: Communicator, dest: int, tag: int | str, spec: Spec) -> _Route:
        peer = self._peers.members[check_rank("dest", dest, comm.size)]
        self._peers.follow([peer])
        header = pickle.dumps(buffers.portable(spec), pickle.HIGHEST_PROTOCOL)
        has_payload = buffers.nbytes(spec) > EAGER_BYTES and dest != comm.rank
        address = self._peers.address_of_tag(tag)
        kind = self._peers.kinds["send", peer]
        return _Route(peer, address, header, has_payload, self._credits[peer], kind)
