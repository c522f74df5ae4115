"""A server's loop. It never waits for one client while another could be served."""

import functools
import marshal
import os
import pickle
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.point_to_point import FAILURE_GRACE, warn
from rolemaker.errors import ConfigError, PeerError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec
from rolemaker.ps import arena, packing
from rolemaker.ps.dense import DenseShard
from rolemaker.ps.engine import Engine, Op
from rolemaker.ps.quorum import Decision, QuorumEngine
from rolemaker.ps.session import LONGEST_SLEEP, Session
from rolemaker.ps.start import Options, start
from rolemaker.ps.stats import ServerStats
from rolemaker.ps.tables import Dense, Sparse
from rolemaker.transport.message import EAGER_BYTES, Message, Outgoing, pieces_of

_NO_OP: Op = ("", None)


def serve(
    job: RoleMakerBase,
    tables: Mapping[str, Dense | Sparse],
    staleness: int | None = 0,
    *,
    combine: Literal["sum", "mean"] = "sum",
    restore: str | os.PathLike[str] | None = None,
    group: GroupSpec = "all",
    timeout: float | None = None,
    warm_start: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    quorum: int | None = None,
) -> ServerStats:
    """Serve this process's part of ``tables`` until every client has closed or left.

    ``staleness`` is 0 for synchronous steps, k to let a worker be k steps ahead of the slowest, or
    None for no limit. With a ``quorum``, a synchronous step closes once so many workers have ended
    it. ``combine="mean"`` divides each push by the number of workers, or by the quorum.

    ``restore`` is a folder that ``Client.save`` wrote. Without it, ``warm_start`` gives the values
    of the tables that match by name: such a folder, or a dict of arrays and ``(ids, rows)``.

    Every process of ``group`` that is not a server is expected to connect. ``timeout`` limits how
    long nothing may happen. Raises ``PeerError`` if others need a worker that has left with an
    exception.
    """
    session = Session(job, group, "serve")
    if not job.is_server():
        raise ConfigError(f"{job.role} {job.role_rank} called serve. Guard it with is_server().")
    place = (session.servers.index(job.rank), len(session.servers))
    limit = session.peers.time_limit(timeout)
    among_servers = functools.partial(session.gather_among_servers, timeout=limit)
    options = Options(staleness, combine, restore, warm_start, quorum)
    session.begin()
    try:
        begun = start(tables, options, place, among_servers)
        if quorum and quorum > len(session.clients):
            raise ConfigError(
                f"quorum is {quorum}, but at most {len(session.clients)} can connect. Lower it, "
                "or start more workers."
            )
    except BaseException:
        session.cancel()
        raise
    engine = (QuorumEngine if quorum else Engine)(begun, options, session.clients)
    _Server(session, engine).run(limit)
    return engine.snapshot()


class _Request:
    arrays: list[Array] | None = None  # once they are being received
    done = 0  # of its ops
    result: Any = None  # of the latest
    held_since = busy_when_held = 0.0

    def __init__(
        self,
        message: Message,
        number: int,
        ops: Sequence[Op],
        layout: packing.Layout,
        rooms: Mapping[int, packing.Spec] | None,
    ) -> None:
        """``rooms`` are in the arena, by the pulled arrays' places. None if it uses no arena."""
        self.message, self.id, self.ops, self.layout, self.rooms = (
            message,
            number,
            ops,
            layout,
            rooms,
        )

    @property
    def is_arriving(self) -> bool:
        return not (self.message.payload is None or self.message.payload.is_done)


class _Server:
    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._engine, self._pool = session, engine, engine.shards.pool
        self._peers, self._messenger = session.peers, session.peers.messenger
        self._queues: dict[int, deque[_Request]] = {}  # of the clients that have requests
        self._latest: dict[int, int] = {}  # by client, the id of its last request
        self._arenas: dict[int, arena.MappedArena] = {}  # by client
        self._left: set[int] = set()
        self._is_first = session.peers.rank == session.servers[0]
        self._may_warn = self._is_first  # once, and on one server
        self._pulled_at: dict[int, float] = {}
        self._arriving: dict[int, _Request] = {}  # by client
        self._quorum = engine if isinstance(engine, QuorumEngine) else None
        # With a quorum, the first server is heard too, until it says that it has done.
        self._leader = set(session.servers[:1] if self._quorum and not self._is_first else ())
        self._senders = engine.open | self._leader

    def run(self, timeout: float) -> None:
        peers, address, senders = self._peers, self._session.requests, self._senders
        peers.follow(senders)
        try:
            while senders:
                taken: list[Message] = []
                if self._arriving or not peers.take_soon(address, senders, taken):
                    self._engine.shards.settle()
                    self._wait(timeout)
                    self._take_all(taken)
                for message in taken:
                    self._accept(message)
                if self._queues or self._leader:
                    self._work()
                if peers.departures():
                    self._close_for_those_that_left()
            if self._quorum and self._is_first:
                self._tell_followers(None)
        finally:
            for client in list(self._queues):
                self._drop_requests(client)

    # Taking requests

    def _take_all(self, taken: list[Message]) -> list[Message]:
        while self._messenger.take(self._session.requests, self._senders, taken):
            pass
        return taken

    def _accept(self, message: Message) -> None:
        sender, content = message.source, marshal.loads(message.header)
        if sender in self._leader:
            assert self._quorum
            if content is None:
                self._leader.clear()
                self._senders.remove(sender)
            else:
                self._quorum.decisions.append(Decision(*content))
            return
        number, self._engine.computing[sender], ops, layout, rooms = content
        if self._latest.get(sender) != number:  # an interrupted client may send one twice
            self._latest[sender] = number
            self._engine.stats.requests += 1
            self._take_up(_Request(message, number, ops, layout, rooms))

    def _take_up(self, request: _Request) -> None:
        client = request.message.source
        if client in self._queues:
            self._queues[client].append(request)
        elif not self._advance(client, request):
            self._queues[client] = deque((request,))

    def _newly_left(self) -> set[int]:
        departures = self._peers.departures()
        return (departures.keys() & self._engine.open) - self._left if departures else set()

    def _close_for_those_that_left(self) -> None:
        newly_left = self._newly_left()  # first, so that all they sent is taken below
        self._left |= newly_left
        for message in self._take_all([]):
            self._accept(message)
        for client in newly_left:
            departure = self._peers.departures()[client]
            close = ("close", departure.how if departure.is_failure else None)
            if client in self._engine.open:
                nothing = Message(client, b"", bytearray(), None)
                self._take_up(_Request(nothing, -1, [close], ([], 0, 0), None))
        self._work()

    def _drop_requests(self, client: int) -> None:
        """Its sends would otherwise stay pending, and it could never end."""
        for request in self._queues.pop(client):
            self._messenger.drop(request.message)

    def _wait(self, timeout: float) -> None:
        engine, work = self._engine, self._peers.work("ps.serve", timeout)
        work.sleeps_early = True
        work.advice = (
            "Each must connect and step, connect with readonly=True, or be left out of group=."
        )
        # Those whose next move could let the server go on.
        awaited = set(self._arriving) or self._senders - self._queues.keys() or set(engine.open)
        is_moving_data = bool(self._arriving)
        try:
            self._peers.wait(work, self._has_news, awaited, is_moving_data, None, LONGEST_SLEEP)
        except PeerError as error:  # a client that leaves is done, and a dead one's push is lost
            if self._leader.intersection(error.missing):
                raise
            for client in self._arriving.keys() & error.missing:
                del self._arriving[client]
                self._queues[client].popleft()
                if not self._queues[client]:
                    del self._queues[client]

    def _has_news(self) -> bool:
        return (
            self._messenger.peek(self._session.requests, self._senders) is not None
            or not all(request.is_arriving for request in self._arriving.values())
            or bool(self._newly_left())
        )

    # Performing them

    def _work(self) -> None:
        """Give the clients turns until none can go on."""
        has_worked = True
        while has_worked:
            has_worked = bool(self._quorum and self._leader and self._quorum.follow())
            for client, queue in list(self._queues.items()):
                request, done = queue[0], queue[0].done
                if self._advance(client, request):
                    queue.popleft()
                    if not queue or client not in self._engine.open:
                        self._drop_requests(client)
                has_worked |= request.done > done or not request.ops

    def _advance(self, client: int, request: _Request) -> bool:
        """Perform the ops that are allowed. After the last, reply and return True."""
        engine = self._engine
        for op in request.ops[request.done :]:
            if not engine.allows(client, op):
                self._hold(client, request, op[0])
                return False
            if request.held_since:
                held = time.monotonic() - request.held_since
                engine.stats.waited[client] += max(0, held + request.busy_when_held - engine.busy())
                request.held_since = 0.0
            if not request.done and not self._has_arrays(client, request):
                return False
            request.result = engine.perform(client, op, request.arrays or ())
            request.done += 1
            if self._quorum and self._is_first:
                while self._quorum.decisions:
                    self._tell_followers(tuple(self._quorum.decisions.popleft()))
        if client not in self._left:
            self._reply(client, request)
        if client not in engine.open:
            self._senders.remove(client)
            self._arenas.pop(client, None)
        return True

    def _has_arrays(self, client: int, request: _Request) -> bool:
        """They are asked for only now, so that requests which wait take no memory here."""
        message, layout = request.message, request.layout
        if request.arrays is None:
            self._engine.stats.bytes_received += layout[2]
            shared = None
            if request.rooms is not None and client in self._arenas:
                shared = self._arenas[client].view(request.id)
            if request.rooms:
                rooms = packing.unpack(list(request.rooms.values()), None, shared)
                request.ops[-1][1][2] = dict(zip(request.rooms, rooms, strict=True))
            if message.payload is None:
                request.arrays = packing.unpack(layout[0], message.eager, shared)
                return True
            request.arrays, buffers = packing.unpack_payload(layout, self._pool, {}, shared)
            self._messenger.receive_into(message, buffers)
        if request.is_arriving:
            self._arriving[client] = request
            return False
        self._arriving.pop(client, None)
        return True

    def _hold(self, client: int, request: _Request, kind: str) -> None:
        """Leave a request for later, unless it waits for a worker that has failed."""
        engine, peers, now = self._engine, self._peers, time.monotonic()
        self._arriving.pop(client, None)
        if not request.held_since:
            request.held_since, request.busy_when_held = now, engine.busy()
        if engine.failures and (failed := engine.holding_up(client, kind) & engine.failures.keys()):
            time.sleep(FAILURE_GRACE)  # for that worker to show its traceback and end the job
            rows = peers.roster.table({rank: engine.failures[rank] for rank in failed})
            raise PeerError(
                f"ps.serve cannot go on, since {peers.roster.name(client)} waits for\n{rows}\n"
                "To train on without a worker, have it catch the exception and call close().",
                failed,
            )
        if self._may_warn and now > (since := request.held_since + peers.warn_after):
            # The stall detector reports a worker that is idle, but one that pulls looks busy to it.
            busy = [r for r in engine.holding_up(client, kind) if self._pulled_at.get(r, 0) > since]
            if busy:
                self._may_warn = False
                warn(
                    f"{peers.roster.name(*busy)} went on pulling, but held up the others for "
                    f"{now - request.held_since:.0f} s. Call step() there, or connect with "
                    "readonly=True."
                )

    # Sending

    def _tell_followers(self, decision: Any) -> None:
        header = marshal.dumps(decision, packing.MARSHAL_VERSION)
        for server in self._session.servers[1:]:
            self._messenger.post(server, self._session.requests, header)

    def _reply(self, client: int, request: _Request) -> None:
        engine, address = self._engine, self._session.replies
        kind, detail = request.ops[-1] if request.ops else _NO_OP
        result: Any = request.result
        pulled: list[Any] = []
        if kind == "pull":  # always the last op
            result, pulled = None, result
        elif kind == "hello":
            result |= {"maps_arena": self._map_arena(client, detail["arena"])}
        if request.rooms is not None:  # let go of the arena's arrays, so that they are free at once
            request.arrays = request.result = None
            for place, spec in request.rooms.items():
                pulled[place], detail[2] = spec, None
        in_use = self._arenas[client].requests_in_use() if client in self._arenas else ()
        layout, block, large = packing.pack(pulled)
        answer = None if result is None else pickle.dumps(result)
        content = (request.id, engine.step, answer, layout, in_use)
        header = marshal.dumps(content, packing.MARSHAL_VERSION)
        if large or len(block) > EAGER_BYTES:
            message = packing.outgoing(client, address, header, block, large)
            shards = (engine.shards.by_name[name] for name, _, _ in detail[0])
            dense = {id(each.values): each for each in shards if isinstance(each, DenseShard)}
            self._send_payload(message, [dense.get(id(array)) for array in large])
        else:
            self._messenger.post(client, address, header, block, self._peers.message_polls)
        if pulled:
            engine.stats.bytes_sent += layout[2]
            self._pulled_at[client] = time.monotonic()

    def _map_arena(self, client: int, offer: tuple[str, str] | None) -> bool:
        if offer and client in self._messenger.bells and (mapped := arena.mapped(offer)):
            self._arenas[client] = mapped
        return client in self._arenas

    def _send_payload(self, message: Outgoing, owners: list[DenseShard | None]) -> None:
        """``owners`` has, for each large array, the shard whose own values it is, if any.

        Each piece of those travels while the next is being updated.
        """
        is_paced = any(shard and shard.due for shard in owners)
        self._messenger.start(message, is_paced)
        if not message.is_started:
            return
        owners[:0] = [None] * (len(message.payload) - len(owners))  # the block may be payload too
        for buffer, shard in zip(message.payload, owners, strict=True):
            if is_paced:
                for _ in shard.updated_pieces() if shard else pieces_of([buffer]):
                    self._messenger.send_piece(message)
            if shard:
                shard.add_reader(message)
