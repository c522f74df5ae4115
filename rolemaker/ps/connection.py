"""A client's requests on their way to the servers, and their replies.

A request is one message to each server: its id and its ops, with their arrays. Each sends one
reply, which carries that id.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable

from rolemaker._util import interrupts
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.point_to_point import Work
from rolemaker.collectives.requests import Waiter
from rolemaker.ps import arena, packing
from rolemaker.ps.memory import Pool
from rolemaker.ps.packing import REPLY_HEAD, REQUEST_HEAD
from rolemaker.ps.request import Reply, Request
from rolemaker.ps.session import LONGEST_SLEEP, Session
from rolemaker.ps.stats import ClientStats
from rolemaker.transport.message import EAGER_BYTES, Message, Outgoing

WINDOW = 16  # unanswered requests, past which a client waits: it cannot flood a slow server

_ADVICE = "Each server must be in ps.serve, and answers once no slower worker holds it up."
_NOT_SENT = f"{_ADVICE} Nothing of this call was sent, so it may be made again."
_SENT = f"{_ADVICE} This call was sent, and will still take effect: do not push its values again."

_NO_ARRAYS: dict[int, Array] = {}
_Packet = tuple[int, bytes, bytes]  # a message with no payload: to whom, its header and its block


class Remote:
    def __init__(self, session: Session) -> None:
        self.count = len(session.servers)
        self.steps = 0
        self.stats = ClientStats(0.0, *([0] * self.count for _ in range(3)))
        self.pool = Pool()
        self.maps_arena = [False] * self.count  # by server
        self.time_limit, self.check_usable = session.peers.time_limit, session.peers.check_usable
        self._session, self._peers, self._ranks = session, session.peers, session.servers
        self._messenger = session.peers.messenger
        self._indexes = {rank: server for server, rank in enumerate(session.servers)}
        self._ids = itertools.count()
        self._unanswered: dict[int, Request] = {}
        # By server and request: arrays in the arena, for as long as that server may use them.
        self._lent: list[dict[int, tuple[Array, ...]]] = [{} for _ in session.servers]
        self._began = time.monotonic()
        self._messenger.subscribe(session.replies, self._handle_reply)

    def offer_arena(self, until_mapped: contextlib.ExitStack) -> tuple[str, str] | None:
        """For the servers that share memory with this process, if there are any."""
        is_any_near = not self._messenger.bells.keys().isdisjoint(self._ranks)
        self.pool, offer = (is_any_near and arena.offered(until_mapped)) or (self.pool, None)
        return offer

    def new_work(self, call: str, timeout: float | None) -> Work:
        work = self._peers.work(f"ps.{call}", timeout, is_watchful=True)
        work.advice, work.sleeps_early = _ADVICE, True
        return work

    def _work(self, request: Request) -> Work:
        """One deadline for all the waits of a call."""
        work = request.work = request.work or self.new_work(request.call, request.timeout)
        if request.is_change:
            work.advice = _NOT_SENT if request.id < 0 else _SENT
        return work

    # Sending

    def await_window(self, request: Request) -> None:
        """Wait until another request may be sent."""
        while self._unanswered and self._count_unanswered() >= WINDOW:
            for oldest in list(self._unanswered.values())[:1]:
                self.wait(oldest, self._work(request))

    def _count_unanswered(self) -> int:
        """Forget the others, since they hold the caller's arrays, or copies."""
        for request in list(self._unanswered.values()):
            if request.is_done():
                self._unanswered.pop(request.id, None)
        return len(self._unanswered)

    def start(self, request: Request) -> None:
        """Send it to all of its servers or, if interrupted early enough, to none."""
        number, stats = next(self._ids), self.stats
        computing = time.monotonic() - self._began - stats.waited
        packets: list[_Packet] = []
        head = REQUEST_HEAD.pack(number, self.steps, computing, request.is_prepared)
        for server in request.servers:
            body, block, large, nbytes = request.packed(server)
            header, rank = head + body, self._ranks[server]
            if large or len(block) > EAGER_BYTES:
                message = packing.outgoing(rank, self._session.requests, header, block, large)
                request.sends += (_lent_or_copied(message, request) if large else message,)
            else:
                packets.append((rank, header, block))
            if request.in_arena and self.maps_arena[server]:
                self._lent[server][number] = request.in_arena
            stats.requests[server] += 1
            stats.bytes_sent[server] += nbytes
            request.nbytes += nbytes
        steps = self.steps + request.ends_step
        try:
            self._unanswered[number], request.id, self.steps = request, number, steps
            self._send(request, packets)
        except BaseException:
            if request.id == number:
                interrupts.shielded(lambda: self._send(request, packets))
            raise

    def _send(self, request: Request, packets: list[_Packet]) -> None:
        """An interrupt may make it post one packet twice, and the server then ignores one."""
        for message in request.sends:
            self._messenger.start(message)
        while packets:
            rank, header, block = packets[0]
            self._messenger.post(rank, self._session.requests, header, block)
            del packets[0]

    def wait_until_sent(self, request: Request) -> None:
        began = time.monotonic()
        try:
            for message in request.sends:
                self._peers.await_sent(self._work(request), message)
        finally:
            self.stats.waited += time.monotonic() - began

    def leave_to_monitor(self) -> None:
        """The caller will not wait for its request."""
        if self._messenger.has_sends_pending():
            self._peers.wake_monitor()

    # Receiving

    def _handle_reply(self, message: Message) -> None:
        """After an interrupt, a message may be handled a second time."""
        number, step = REPLY_HEAD.unpack_from(message.header)
        request, server = self._unanswered.get(number), self._indexes[message.source]
        if request is not None and server not in request.replies:
            reply = Reply(message, step)
            if request.is_prepared and message.payload is None:
                self.stats.bytes_received[server] += len(message.eager)
                request.nbytes += len(message.eager)
            else:
                self._read_body(request, server, reply)
            request.replies[server] = reply
        if message.payload is None:
            return
        if request is not None and request.is_wanted:
            self._messenger.receive_into(message, request.replies[server].buffers)
        else:
            self._messenger.drop(message)

    def _read_body(self, request: Request, server: int, reply: Reply) -> None:
        message, lent, large = reply.message, self._lent[server], _NO_ARRAYS
        reply.answer, layout, in_use = packing.decode(message.header[REPLY_HEAD.size :])
        for number in list(lent) if in_use is not None else ():
            if number <= request.id and number not in in_use:
                lent.pop(number, None)
        self.stats.bytes_received[server] += layout[2]
        request.nbytes += layout[2]
        if not request.is_wanted:
            return
        if message.payload:
            recvbufs = {at: shares[server] for at, shares in request.recvbufs.items()}
            reply.buffers, large = packing.recvbufs_for_payload(layout, self.pool, recvbufs)
            reply.block, request.incoming = reply.buffers[0], (*request.incoming, message.payload)
        if not request.is_prepared:
            reply.arrays = packing.unpack(layout[0], reply.block, large)

    def wait(self, request: Request, work: Work | None = None) -> None:
        """After a timeout this may be tried again. ``work`` is for another call than its own."""
        began, peers, replies = time.monotonic(), self._peers, request.replies
        try:
            if not (request.sends or (request.in_arena and peers.is_oversubscribed)):
                self._poll(request)
                peers.recorder.note_wait(began)
            for server in () if request.is_answered() else request.servers:
                if server not in replies:
                    work, ranks = work or self._work(request), (self._ranks[server],)
                    is_answered = functools.partial(replies.__contains__, server)
                    peers.wait(work, is_answered, ranks, longest_sleep=LONGEST_SLEEP)
            for reply in list(replies.values()) if request.incoming else ():
                if reply.buffers:
                    peers.await_received(work or self._work(request), reply.message)
            self._unanswered.pop(request.id, None)
        finally:
            self.stats.waited += time.monotonic() - began

    def _poll(self, request: Request) -> None:
        """Most replies come soon enough to need no wait."""
        taken: list[Message] = []
        address, replies, peers = self._session.replies, request.replies, self._peers
        try:
            for server in request.servers:
                rank = self._ranks[server]
                while server not in replies:
                    if not self._messenger.poll(address, rank, taken, peers.message_polls):
                        is_in = functools.partial(replies.__contains__, server)
                        if not peers.take_soon(address, (rank,), taken, is_in):
                            return
                    self._handle_taken(taken)
        except BaseException:
            interrupts.shielded(lambda: self._handle_taken(taken))
            raise

    def _handle_taken(self, taken: list[Message]) -> None:
        if taken:
            self._handle_reply(taken[0])
            if len(self._unanswered) > 1:  # it may be for another thread, which is asleep
                self._messenger.ring(self._peers.rank)
            del taken[0]

    def _silent(self, request: Request) -> list[int]:
        return [self._ranks[server] for server in request.servers if server not in request.replies]

    def watch(self, waiter: Waiter, request: Request, new_work: Callable[..., Work]) -> None:
        silent = self._silent(request)
        peers = silent[:1] or [self._ranks[server] for server in request.servers]
        self._peers.watch(waiter, request, new_work, request.is_done, peers, not silent)

    def test(self, request: Request) -> bool:
        self._messenger.progress()
        left = set(self._peers.departures())  # first, since their replies came before
        for rank in self._silent(request):
            self._peers.follow([rank])
            if rank in left:
                self._peers.raise_if_left(lambda: self.new_work("test", 0), rank)
        return request.is_done()

    # Ending

    def abandon(self, request: Request) -> None:
        """With an exception on its way out: the request goes on, without the caller's arrays."""
        request.is_wanted = False
        self._peers.give_back(request.sends)
        if request.has_lent_out:
            nbytes = sum(
                recvbuf.nbytes for shares in request.recvbufs.values() for recvbuf in shares
            )
            self._peers.see_through(self._work(request), request.has_all_payloads, nbytes)

    def disconnect(self) -> None:
        self._session.disconnect()

    def unsubscribe(self) -> None:
        """Once every request has been answered."""
        self._messenger.unsubscribe(self._session.replies)


def _lent_or_copied(message: Outgoing, request: Request) -> Outgoing:
    if request.has_callers_memory and request.is_borrowed:
        message.needs_seal = True
    elif request.has_callers_memory:
        message.copy_payload()
    return message
