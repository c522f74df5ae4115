"""A server's loop. It never waits for one client while another could be served."""

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.errors import ConfigError, PeerError
from rolemaker.health import reports
from rolemaker.health.membership import FAILURE_GRACE
from rolemaker.health.state import Work
from rolemaker.makers.base import GroupSpec, RoleMakerBase
from rolemaker.ps.engine import Engine, Op, ServerStats
from rolemaker.ps.session import NAP, Session
from rolemaker.ps.shards import DenseShard
from rolemaker.ps.tables import Dense, Sparse
from rolemaker.transport import backoff
from rolemaker.transport.messenger import PIECE

_TIME_TO_READ = 0.05


def serve(
    job: RoleMakerBase,
    tables: Mapping[str, Dense | Sparse],
    staleness: int | None = 0,
    *,
    combine: str = "sum",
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
    limit = session.rounds.time_limit(timeout)
    among_servers = functools.partial(session.gather_among_servers, timeout=limit)
    session.begin()
    try:
        engine = Engine(tables, session.clients, place, staleness, combine, restore, among_servers)
    except ConfigError:
        session.cancel()
        raise
    _Server(session, engine).run(limit)
    return engine.final_stats()


@dataclass
class _Request:
    ops: Sequence[Op]
    wants_receipt: bool = False
    arrays: list[list[Array]] | None = None  # by op, once they are being received
    transfers: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    held_since: float = 0.0


class _Server:
    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._engine = session, engine
        self._mailbox = session.context.mailbox
        self._queues: dict[int, deque[_Request]] = {}  # of the clients that have requests
        self._tags: dict[int, int] = {}
        self._left: set[int] = set()
        self._may_warn = session.context.rank == session.servers[0]  # once, and on one server
        self._pulled_at: dict[int, float] = {}
        self._read_at: dict[str, float] = {}
        self._deferred: set[str] = set()  # tables with a push that waits for a pull

    def run(self, timeout: float) -> None:
        session, mailbox = self._session, self._mailbox
        while self._engine.open:
            if self._work():
                continue
            self._engine.settle()
            wait = Work(session.channel, "ps.serve", timeout)
            wait.advice = (
                "Each must connect and step, connect with readonly=True, or be left out of group=."
            )
            wait.peers, is_moving = self._awaited(), not mailbox.is_idle()
            if not self._deferred and not any(
                queue[0].transfers for queue in self._queues.values()
            ):
                wait.address = session.requests
            with contextlib.suppress(PeerError):  # a client that leaves is simply done
                session.context.watch.wait(
                    wait,
                    self._has_news,
                    mailbox.bells.get(mailbox.rank),
                    backoff.AWAKE_IN_TRANSFER if is_moving else backoff.AWAKE,
                    None if mailbox.bells.keys() >= self._engine.open and not is_moving else NAP,
                )

    def _awaited(self) -> set[int]:
        """The clients whose next move could let the server go on."""
        moving = {client for client, queue in self._queues.items() if queue[0].transfers}
        return moving or self._engine.open - self._queues.keys() or self._engine.open

    def _has_news(self) -> bool:
        mailbox, session = self._mailbox, self._session
        mailbox.pump()
        return (
            mailbox.find(session.requests, self._engine.open) is not None
            or any(self._has_arrived(q[0]) for q in self._queues.values() if q[0].transfers)
            or not all(map(self._is_being_read, self._deferred))
            or bool(self._newly_left())
        )

    def _newly_left(self) -> set[int]:
        return (
            self._session.context.peers.left(self._session.channel).keys() & self._engine.open
        ) - self._left

    def _has_arrived(self, request: _Request) -> bool:
        return all(map(self._mailbox.is_done, request.transfers))

    def _work(self) -> bool:
        """Take one turn with each client. False if nothing could be done."""
        mailbox, engine = self._mailbox, self._engine
        with mailbox.lock:  # so that a departure is seen only after all that came before it
            mailbox.pump()
            while letter := mailbox.take(self._session.requests, engine.open):
                self._queues.setdefault(letter[0], deque()).append(_Request(*letter[1]))
                engine.stats.requests += 1
            for client in self._newly_left():
                self._left.add(client)
                departure = self._session.context.peers.left(self._session.channel)[client]
                close = Op("close", detail=departure.how if departure.is_failure else "")
                self._queues.setdefault(client, deque()).append(_Request([close]))
        has_worked = False
        self._deferred.clear()
        for client, queue in list(self._queues.items()):
            has_worked |= self._advance(client, queue[0])
            if len(queue[0].results) == len(queue[0].ops):
                self._post(client, self._session.replies, queue.popleft().results)
            if not queue or client not in engine.open:
                del self._queues[client]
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
            if request.transfers and self._has_arrived(request):
                request.transfers = []
            if op.kind == "push" and self._is_being_read(op.table):
                self._deferred.add(op.table)
                break
            if request.arrays is None:  # only now, so that waiting requests take no memory here
                request.arrays = [self._receive(client, each, request) for each in request.ops]
                if request.wants_receipt:
                    self._post(client, self._session.receipts, None)
            if not self._has_arrived(request):
                break
            request.transfers = []
            request.results.append(self._perform(client, op, request.arrays[at]))
        return len(request.results) > done

    def _hold(self, client: int, request: _Request, op: Op) -> None:
        """Leave a request for later, unless it waits for a worker that has failed."""
        engine, context = self._engine, self._session.context
        request.held_since = request.held_since or time.monotonic()
        if engine.failures and (failed := engine.holding_up(client, op) & engine.failures.keys()):
            time.sleep(FAILURE_GRACE)  # for that worker to show its traceback and end the job
            rows = context.roster.table({rank: engine.failures[rank] for rank in failed})
            raise PeerError(
                f"ps.serve cannot go on, since {context.roster.name(client)} waits for\n{rows}\n"
                "To train on without a worker, have it catch the exception and call close().",
                failed,
            )
        held_for = time.monotonic() - request.held_since
        if self._may_warn and held_for > context.settings.warn_after:
            # The watch reports a worker that is idle, but one that pulls looks busy to it.
            since = request.held_since + context.settings.warn_after
            busy = [r for r in engine.holding_up(client, op) if self._pulled_at.get(r, 0) > since]
            if busy:
                self._may_warn = False
                reports.warn(
                    f"{context.roster.name(*busy)} went on pulling, but held up the others for "
                    f"{held_for:.0f} s. Call step() there, or connect with readonly=True."
                )

    def _is_being_read(self, table: str) -> bool:
        """An update would have to copy the table, so it first gives a pull a moment to finish."""
        shard = self._engine.shards[table]
        return (
            isinstance(shard, DenseShard)
            and not all(map(self._mailbox.is_done, shard.readers))
            and time.monotonic() < self._read_at[table] + _TIME_TO_READ
        )

    def _receive(self, client: int, op: Op, request: _Request) -> list[Array]:
        rooms = (
            self._engine.shards[op.table].rooms(op.kind == "push", op.detail) if op.table else []
        )
        for room in rooms:
            request.transfers += self._mailbox.receive_body(
                as_bytes(room), client, self._tags[client]
            )
            self._engine.stats.bytes_received += room.nbytes
        return rooms

    def _perform(self, client: int, op: Op, arrays: Sequence[Array]) -> Any:
        result = self._engine.perform(client, op, arrays)
        if op.kind == "hello":
            self._tags[client] = op.detail["tag"]
            return result | {"tag": self._session.tag}
        if op.kind != "pull":
            return result
        self._pulled_at[client] = time.monotonic()
        for piece in result:
            self._send(client, op.table, piece)
        return None

    def _send(self, client: int, table: str, values: Array) -> None:
        with self._mailbox.lock:
            if not self._is_listening(client):
                return
            transfers = self._mailbox.send_body(as_bytes(values), client, self._session.tag)
        if values.nbytes >= PIECE and (bell := self._mailbox.bells.get(client)):
            bell.ring()  # so that it takes this piece while the next is updated
        self._engine.stats.bytes_sent += values.nbytes
        if isinstance(shard := self._engine.shards[table], DenseShard):
            shard.readers = [*filter(None, shard.readers), *transfers]
            self._read_at[table] = time.monotonic()

    def _is_listening(self, client: int) -> bool:
        return client not in self._session.context.peers.departures

    def _post(self, client: int, address: Any, content: object) -> None:
        with self._mailbox.lock:
            if self._is_listening(client):
                self._mailbox.post(client, address, content)
