"""A server's loop. It never waits for one client while another could be served."""

import functools
import os
import pickle
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.collectives.point_to_point import FAILURE_GRACE, warn
from rolemaker.errors import ConfigError, PeerError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec
from rolemaker.ps.engine import Engine, Op, ServerStats
from rolemaker.ps.session import LONGEST_SLEEP, Session
from rolemaker.ps.shards import DenseShard
from rolemaker.ps.tables import Dense, Sparse
from rolemaker.transport.message import PIECE, Message, Outgoing
from rolemaker.transport.wire import Bytes

_TIME_TO_READ = 0.05


def serve(
    job: RoleMakerBase,
    tables: Mapping[str, Dense | Sparse],
    staleness: int | None = 0,
    *,
    combine: Literal["sum", "mean"] = "sum",
    restore: str | os.PathLike[str] | None = None,
    group: GroupSpec = "all",
    timeout: float | None = None,
) -> ServerStats:
    """Serve this process's part of ``tables`` until every client has closed or left.

    ``staleness`` is 0 for synchronous steps, k to let a worker be k steps ahead of the slowest, or
    None for no limit. ``combine="mean"`` divides each push by the number of workers. ``restore``
    is a folder that ``Client.save`` wrote. Every process of ``group`` that is not a server is
    expected to connect. ``timeout`` limits how long nothing may happen. Raises ``PeerError`` if
    others need a worker that has left with an exception.
    """
    session = Session(job, group, "serve")
    if not job.is_server():
        raise ConfigError(f"{job.role} {job.role_rank} called serve. Guard it with is_server().")
    place = (session.servers.index(job.rank), len(session.servers))
    limit = session.peers.time_limit(timeout)
    among_servers = functools.partial(session.gather_among_servers, timeout=limit)
    session.begin()
    try:
        engine = Engine(tables, session.clients, place, staleness, combine, restore, among_servers)
    except BaseException:
        session.cancel()
        raise
    _Server(session, engine).run(limit)
    return engine.final_stats()


@dataclass
class _Request:
    id: int
    ops: Sequence[Op]
    message: Message | None = None  # None for the close of a client that left without one
    arrays: list[list[Array]] | None = None  # by op, once they are being received
    results: list[Any] = field(default_factory=list)
    pulled: list[tuple[int, Bytes]] = field(default_factory=list)  # by op, and not yet sent
    held_since: float = 0.0

    @property
    def is_arriving(self) -> bool:
        payload = self.message and self.message.payload
        return bool(payload and self.arrays is not None and not payload.is_done)


class _Server:
    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._engine = session, engine
        self._peers, self._messenger = session.peers, session.peers.messenger
        self._queues: dict[int, deque[_Request]] = {}  # of the clients that have requests
        self._left: set[int] = set()
        self._may_warn = session.peers.rank == session.servers[0]  # once, and on one server
        self._pulled_at: dict[int, float] = {}
        self._read_at: dict[str, float] = {}
        self._deferred: set[str] = set()  # tables with a push that waits for a pull
        self._arriving: dict[int, _Request] = {}  # by client

    def run(self, timeout: float) -> None:
        self._peers.follow(self._engine.open)
        try:
            while self._engine.open:
                if not self._work():
                    self._engine.settle()
                    self._wait(timeout)
        finally:
            for client in list(self._queues):
                self._drop_requests(client)

    def _drop_requests(self, client: int) -> None:
        """Its sends would otherwise stay pending, and it could never end."""
        for request in self._queues.pop(client):
            if request.message:
                self._messenger.drop(request.message)

    def _wait(self, timeout: float) -> None:
        engine, work = self._engine, self._peers.work("ps.serve", timeout)
        work.advice = (
            "Each must connect and step, connect with readonly=True, or be left out of group=."
        )
        # The clients whose next move could let the server go on.
        awaited = set(self._arriving) or engine.open - self._queues.keys() or set(engine.open)
        is_moving_data = bool(self._arriving or self._deferred)
        try:
            self._peers.wait(work, self._has_news, awaited, is_moving_data, None, LONGEST_SLEEP)
        except PeerError as error:  # a client that leaves is done, and a dead one's push is lost
            for client in self._arriving.keys() & error.missing:
                self._queues[client].popleft()

    def _has_news(self) -> bool:
        return (
            self._messenger.peek(self._session.requests, self._engine.open) is not None
            or not all(request.is_arriving for request in self._arriving.values())
            or not all(map(self._is_being_read, self._deferred))
            or bool(self._newly_left())
        )

    def _newly_left(self) -> set[int]:
        departures = self._peers.departures()
        return (departures.keys() & self._engine.open) - self._left if departures else set()

    def _work(self) -> bool:
        """Take one turn with each client. False if nothing could be done."""
        engine, taken = self._engine, list[Message]()
        if self._queues:  # otherwise the wait that comes next does this
            self._messenger.progress()
        newly_left = self._newly_left()  # first, so that all they sent is taken below
        while self._messenger.take(self._session.requests, engine.open, taken):
            number, ops = pickle.loads(taken[-1].header)
            request = _Request(number, list(map(Op._make, ops)), taken[-1])
            self._queues.setdefault(taken[-1].source, deque()).append(request)
            engine.stats.requests += 1
        for client in newly_left:
            self._left.add(client)
            departure = self._peers.departures()[client]
            close = Op("close", detail=departure.how if departure.is_failure else "")
            self._queues.setdefault(client, deque()).append(_Request(-1, [close]))
        has_worked = False
        self._deferred, self._arriving = set(), {}
        for client, queue in list(self._queues.items()):
            request = queue[0]
            has_worked |= self._advance(client, request)
            is_done = len(request.results) == len(request.ops)
            if is_done or request.pulled:
                self._reply(client, request)
            if is_done:
                queue.popleft()
            if not queue or client not in engine.open:
                self._drop_requests(client)
        return has_worked

    def _advance(self, client: int, request: _Request) -> bool:
        engine, done = self._engine, len(request.results)
        for at, op in enumerate(request.ops[done:], done):
            if not engine.allows(client, op):
                self._hold(client, request, op)
                break
            if request.held_since:
                engine.stats.waited[client] += time.monotonic() - request.held_since
                request.held_since = 0.0
            if op.kind == "push" and self._is_being_read(op.table):
                self._deferred.add(op.table)
                break
            if request.arrays is None:  # only now, so that waiting requests take no memory here
                request.arrays = self._receive(request)
            if at == done and request.is_arriving:
                self._arriving[client] = request
                break
            result = engine.perform(client, op, request.arrays[at])
            if op.kind == "pull":
                self._send_pulled(client, request, at, result)
            request.results.append(None if op.kind == "pull" else result)
        return len(request.results) > done

    def _hold(self, client: int, request: _Request, op: Op) -> None:
        """Leave a request for later, unless it waits for a worker that has failed."""
        engine, peers = self._engine, self._peers
        request.held_since = request.held_since or time.monotonic()
        if engine.failures and (failed := engine.holding_up(client, op) & engine.failures.keys()):
            time.sleep(FAILURE_GRACE)  # for that worker to show its traceback and end the job
            rows = peers.roster.table({rank: engine.failures[rank] for rank in failed})
            raise PeerError(
                f"ps.serve cannot go on, since {peers.roster.name(client)} waits for\n{rows}\n"
                "To train on without a worker, have it catch the exception and call close().",
                failed,
            )
        held_for = time.monotonic() - request.held_since
        if self._may_warn and held_for > peers.warn_after:
            # The stall detector reports a worker that is idle, but one that pulls looks busy to it.
            since = request.held_since + peers.warn_after
            busy = [r for r in engine.holding_up(client, op) if self._pulled_at.get(r, 0) > since]
            if busy:
                self._may_warn = False
                warn(
                    f"{peers.roster.name(*busy)} went on pulling, but held up the others for "
                    f"{held_for:.0f} s. Call step() there, or connect with readonly=True."
                )

    def _is_being_read(self, table: str) -> bool:
        """An update would have to copy the table, so it first gives a pull a moment to finish."""
        shard = self._engine.shards[table]
        return (
            isinstance(shard, DenseShard)
            and shard.is_being_read()
            and time.monotonic() < self._read_at[table] + _TIME_TO_READ
        )

    def _receive(self, request: _Request) -> list[list[Array]]:
        shards = self._engine.shards
        arrays = [
            shards[op.table].rooms(op.kind == "push", op.detail) if op.table else []
            for op in request.ops
        ]
        rooms = [as_bytes(room) for its in arrays for room in its]
        if rooms and request.message:
            self._messenger.receive_into(request.message, rooms)
            self._engine.stats.bytes_received += sum(map(len, rooms))
        return arrays

    def _send_pulled(
        self, client: int, request: _Request, at: int, pieces: Iterable[Array]
    ) -> None:
        """A large dense table leaves at once: each piece travels while the next is updated."""
        shard = self._engine.shards[request.ops[at].table]
        self._pulled_at[client] = time.monotonic()
        if isinstance(shard, DenseShard) and shard.values.nbytes > PIECE:
            values = as_bytes(shard.values)
            if request.pulled:
                self._reply(client, request)
            request.pulled.append((at, values))
            message = self._reply(client, request, is_paced=True)
            for _ in pieces:
                self._messenger.send_piece(message)
        else:
            (values,) = map(as_bytes, pieces)
            request.pulled.append((at, values))
        self._engine.stats.bytes_sent += values.size

    def _reply(self, client: int, request: _Request, is_paced: bool = False) -> Outgoing:
        pulled, request.pulled = dict(request.pulled), []
        results = request.results if len(request.results) == len(request.ops) else None
        header = pickle.dumps((request.id, list(pulled), results))
        message = Outgoing(client, self._session.replies, header, list(pulled.values()))
        if client not in self._left:
            self._messenger.start(message, is_paced)
        if message.payload and message.is_started:
            for table in {request.ops[at].table for at in pulled}:
                if isinstance(shard := self._engine.shards[table], DenseShard):
                    shard.add_reader(message)
                    self._read_at[table] = time.monotonic()
        return message
