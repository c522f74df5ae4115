"""A client's requests on their way to the servers, or to an engine in its own process.

A request is one message to each server: its id and its ops, with their arrays. Each sends one
reply, which carries that id.
"""

import functools
import itertools
import pickle
import time
from collections.abc import Callable

from rolemaker._util import interrupts
from rolemaker.collectives.point_to_point import Work
from rolemaker.collectives.requests import Waiter
from rolemaker.ps import packing
from rolemaker.ps.engine import Engine
from rolemaker.ps.memory import Pool
from rolemaker.ps.request import Reply, Request
from rolemaker.ps.session import LONGEST_SLEEP, Session
from rolemaker.ps.stats import ClientStats
from rolemaker.transport.message import EAGER_BYTES, Message, Outgoing

WINDOW = 16  # unanswered requests, past which a client waits: it cannot flood a slow server

_ADVICE = "Each server must be in ps.serve, and answers once no slower worker holds it up."
_NOT_SENT = f"{_ADVICE} Nothing of this call was sent, so it may be made again."
_SENT = f"{_ADVICE} This call was sent, and will still take effect: do not push its values again."

_Packet = tuple[int, bytes, bytes]  # a message with no payload: to whom, its header and its block


class Remote:
    def __init__(self, session: Session) -> None:
        self.count = len(session.servers)
        self.steps = 0
        self.stats = ClientStats(0.0, *([0] * self.count for _ in range(3)))
        self.pool = Pool()
        self._session, self._peers, self._ranks = session, session.peers, session.servers
        self._messenger = session.peers.messenger
        self._indexes = {rank: server for server, rank in enumerate(session.servers)}
        self._ids = itertools.count()
        self._unanswered: dict[int, Request] = {}
        self._began = time.monotonic()
        self._messenger.subscribe(session.replies, self._handle_reply)

    def work(self, call: str, timeout: float | None) -> Work:
        """One deadline for all the waits of a call."""
        self._peers.check_usable(call)
        work = self._peers.work(f"ps.{call}", timeout, True)
        work.advice = _ADVICE
        return work

    def make_room(self, work: Work, request: Request) -> None:
        """Wait until another request may be sent."""
        if self._unanswered:
            work.advice = _NOT_SENT if request.is_change else _ADVICE
            self._forget_answered()
            while len(self._unanswered) >= WINDOW:
                for oldest in list(self._unanswered.values())[:1]:
                    self.wait(work, oldest)
                self._forget_answered()
        work.advice = _SENT if request.is_change else _ADVICE

    def _forget_answered(self) -> None:
        """They hold the caller's arrays, or copies."""
        for request in list(self._unanswered.values()):
            if request.is_done():
                self._unanswered.pop(request.id, None)

    def start(self, request: Request) -> None:
        """Send it to all of its servers or, if interrupted early enough, to none."""
        number, stats, packets = next(self._ids), self.stats, list[_Packet]()
        computing = time.monotonic() - self._began - stats.waited
        for server in request.servers:
            layout, block, large = packing.pack([shares[server] for shares in request.arrays])
            header = pickle.dumps((number, computing, request.ops, layout))
            if large or len(block) > EAGER_BYTES:
                rank, address = self._ranks[server], self._session.requests
                message = packing.outgoing(rank, address, header, block, large)
                request.sends.append(_lent_or_copied(message, request) if large else message)
            else:
                packets.append((self._ranks[server], header, block))
            stats.requests[server] += 1
            stats.bytes_sent[server] += layout[2]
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

    def _handle_reply(self, message: Message) -> None:
        number, step, results, layout = pickle.loads(message.header)
        request, server = self._unanswered.get(number), self._indexes[message.source]
        if request is None or not request.is_wanted:
            self._messenger.drop(message)
            if request:
                request.replies.setdefault(server, Reply(step, results, [], message, []))
            return
        if server not in request.replies:  # after an interrupt, a message is handled again
            rooms = [shares[server] for shares in request.rooms] if message.payload else ()
            arrays, buffers = packing.unpack(message, layout, self.pool, rooms)
            request.has_payloads |= bool(buffers)
            request.replies[server] = Reply(step, results, arrays, message, buffers)
            self.stats.bytes_received[server] += layout[2]
        if message.payload:
            self._messenger.receive_into(message, request.replies[server].buffers)

    def wait_until_sent(self, work: Work, request: Request) -> None:
        began = time.monotonic()
        try:
            for message in request.sends:
                self._peers.await_sent(work, message)
        finally:
            self.stats.waited += time.monotonic() - began

    def wait(self, work: Work, request: Request) -> None:
        """After a timeout this may be tried again."""
        began, peers, replies = time.monotonic(), self._peers, request.replies
        try:
            for server in request.servers:
                if server not in replies:
                    is_answered = functools.partial(replies.__contains__, server)
                    rank = self._ranks[server]
                    peers.wait(work, is_answered, (rank,), False, None, LONGEST_SLEEP)
            for reply in list(replies.values()) if request.has_payloads else ():
                peers.await_received(work, reply.message)
            self._unanswered.pop(request.id, None)
        finally:
            self.stats.waited += time.monotonic() - began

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
                self._peers.raise_if_left(lambda: self.work("test", 0), rank)
        return request.is_done()

    def leave_to_monitor(self) -> None:
        """The caller will not wait for its request."""
        if self._messenger.has_sends_pending():
            self._peers.wake_monitor()

    def abandon(self, work: Work, request: Request) -> None:
        """With an exception on its way out: the request goes on, without the caller's arrays."""
        request.is_wanted = False
        self._peers.give_back(request.sends)
        if request.has_lent_out:
            nbytes = sum(room.nbytes for shares in request.rooms for room in shares)
            self._peers.see_through(work, request.has_all_payloads, nbytes)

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


class Local:
    """The same calls on tables in this process. A request is done as soon as it is started."""

    count = 1

    def __init__(self, engine: Engine, session: Session) -> None:
        self.steps = 0
        self.stats = ClientStats(0.0, [0], [0], [0])
        self.pool = engine.shards.pool
        self._engine, self._peers = engine, session.peers
        self._began = time.monotonic()

    def work(self, call: str, timeout: float | None) -> Work:
        return self._peers.work(call, timeout)

    def start(self, request: Request) -> None:
        engine, rank, results = self._engine, self._peers.rank, []
        arrays = [shares[0].copy() for shares in request.arrays]
        engine.computing[rank] = time.monotonic() - self._began - engine.busy()
        for op in request.ops:
            results.append(engine.perform(rank, op, arrays))
        if request.pulls:
            engine.shards.settle()
            for (room,), pulled in zip(request.rooms, results.pop(), strict=True):
                room[...] = pulled
        request.replies[0] = Reply(engine.step, results, [], _NO_MESSAGE, [])
        self.stats.bytes_sent[0] += sum(array.nbytes for array in arrays)
        self.stats.bytes_received[0] += sum(room.nbytes for (room,) in request.rooms)
        self.stats.requests[0] += 1
        self.steps += request.ends_step

    def test(self, request: Request) -> bool:
        return True

    def _nothing_to_do(self, *_: object) -> None:
        pass

    make_room = wait_until_sent = wait = watch = _nothing_to_do
    leave_to_monitor = abandon = disconnect = unsubscribe = _nothing_to_do


_NO_MESSAGE = Message(0, b"", bytearray(), None)
