"""A server's loop. It never waits for one client while another could be served."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from rolemaker.collectives.point_to_point import FAILURE_GRACE, Category, Kind, warn
from rolemaker.errors import ConfigError, PeerError, StallError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec
from rolemaker.ps import last_save, packing
from rolemaker.ps.engine import Engine
from rolemaker.ps.inbox import Inbox, Received
from rolemaker.ps.quorum import Decision, QuorumEngine
from rolemaker.ps.session import LONGEST_SLEEP, Session
from rolemaker.ps.start import Options, start
from rolemaker.ps.stats import ServerStats
from rolemaker.ps.stop_signal import StopSignal
from rolemaker.ps.tables import Dense, Sparse
from rolemaker.roles.plan import Role
from rolemaker.roles.roster import Roster
from rolemaker.transport.message import Message

_CATCH_UP_PATIENCE = 1.0  # on stopping, for a request that another server has had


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
    save_on_stop: str | os.PathLike[str] | None = None,
) -> ServerStats:
    """Serve this process's part of ``tables`` until every client has closed or left.

    ``staleness`` is 0 for synchronous steps, k to let a worker be k steps ahead of the slowest, or
    None for no limit. With a ``quorum``, a synchronous step closes once so many workers have ended
    it. ``combine="mean"`` divides each push by the number of workers, or by the quorum.

    ``restore`` is a folder that ``Client.save`` wrote. Without it, ``warm_start`` gives the values
    of the tables that match by name: such a folder, or a dict of arrays and ``(ids, rows)``.
    ``save_on_stop`` is a folder for a checkpoint, which SIGTERM waits for.

    Every process of ``group`` that is not a server is expected to connect. ``timeout`` limits how
    long nothing may happen. Raises ``PeerError`` if others need a worker that has left with an
    exception, unless the job has ``on_failure="continue"``.
    """
    session = Session(job, group, "serve")
    if not job.is_server():
        raise ConfigError(f"{job.role} {job.role_rank} called serve. Guard it with is_server().")
    place = (session.servers.index(job.rank), len(session.servers))
    limit = session.peers.time_limit(timeout)
    among_servers = functools.partial(session.gather_among_servers, timeout=limit)
    options = Options(staleness, combine, restore, warm_start, quorum, save_on_stop)
    folder = None if save_on_stop is None else last_save.checked_folder(save_on_stop)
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
    expendable = session.clients if session.peers.continues else ()
    are_workers = {client: job.plan.roles[client] == Role.WORKER for client in expendable}
    engine = (QuorumEngine if quorum else Engine)(begun, options, session.clients, are_workers)
    _Server(session, engine).run(limit, folder)
    return engine.snapshot()


def _kind_of_ops(roster: Roster, key: tuple[int, str, str, int]) -> Kind:
    """For the ops of one request that were performed together, such as "push+step+pull"."""
    client, first, last, count = key
    middle = "step" if (first, last) == ("push", "pull") else "..."
    call = "+".join([first, *[middle] * (count > 2), *[last] * (count > 1)])
    return Kind(Category.WORK, "ps", call, peer_name=roster.roles([client]))


class _Server:
    def __init__(self, session: Session, engine: Engine) -> None:
        self._session, self._engine, self._inbox = session, engine, Inbox(session, engine)
        self._peers, self._messenger = session.peers, session.peers.messenger
        self._taken: list[Message] = []  # until they are performed or queued
        self._queues: dict[int, deque[Received]] = {}  # of the clients whose requests must wait
        self._arriving: dict[int, Received] = {}  # by client
        self._left: set[int] = set()
        self._stop = StopSignal(session)
        # Whether the latest request was large. The next is then too far off to poll for.
        self._was_large = False
        self._may_warn = session.peers.rank == session.servers[0]  # once, and on one server
        self._record, recorder = session.peers.record, session.peers.recorder
        self._idle = recorder.index(Kind(Category.MESSAGE, "ps", "wait"))
        # A bound method would form a cycle, and keep the tables in memory after ``serve`` returns.
        self._kinds = recorder.indexes(functools.partial(_kind_of_ops, session.peers.roster))
        self._pulled_at: dict[int, float] = {}
        self._quorum_engine = quorum = engine if isinstance(engine, QuorumEngine) else None
        # A follower hears its leader too, until that says that it has done.
        self._leader = session.servers[0] if quorum and not quorum.is_leader else None
        self._senders = engine.open | ({self._leader} if self._leader is not None else set())

    def run(self, timeout: float, save_on_stop: Path | None) -> None:
        self._peers.follow(self._senders)
        try:
            if save_on_stop is None:
                self._serve(timeout)
            else:
                while not self._serve_and_save(timeout, save_on_stop):
                    pass  # the program's own handler has taken the signal
        finally:
            for client in list(self._queues):
                self._drop_requests(client)
            for message in self._taken:
                self._messenger.drop(message)

    def _serve(self, timeout: float) -> None:
        while self._senders and not self._stop.is_set:
            self._turn(timeout)

    def _turn(self, timeout: float) -> None:
        peers, engine, senders = self._peers, self._engine, self._senders
        may_poll = not (self._arriving or (self._was_large and peers.is_oversubscribed))
        has_come = False
        if may_poll:
            began = peers.begin()
            has_come = peers.take_soon(self._session.requests, senders, self._taken)
            self._record(self._idle, began, 0, math.inf)  # all of it was waiting
        if not has_come:
            engine.shards.settle()
            began = peers.begin()
            self._wait(timeout)
            self._record(self._idle, began, 0)
            self._take_all()
        self._accept_taken()
        if engine.has_changed or self._arriving or self._leader is not None:
            self._retry()
        if self._may_warn and self._queues:
            self._warn_if_held_up()
        if peers.departures():
            self._close_for_those_that_left()
        engine.shards.pool.trim()

    # Stopping

    def _serve_and_save(self, timeout: float, folder: Path) -> bool:
        """True once every server has done. One that has stays, since the rest may yet save."""
        session, engine, self._stop.is_set = self._session, self._engine, False
        with self._stop as stop:
            self._serve(timeout)
            if stop.is_set:
                stop.announce()
            own = stop.is_set, engine.has_lost_every_worker, not self._senders
            stopped, bereft, done = zip(*session.gather_among_servers(own, math.inf), strict=True)
            if any(stopped) or any(bereft):  # the launcher is then about to stop the job
                last_save.save(session, engine, folder, self._catch_up)
                stop.release_clients()
        self._retry()
        return all(done)

    def _catch_up(self, cut: Mapping[int, int], closings: int) -> None:
        """As far as it can: a failed client's request may never come."""
        engine, seen, deadline = self._engine, None, math.inf
        self._retry()
        while self._senders and not engine.has_reached(cut, closings):
            if engine.marks() != seen or self._messenger.is_transferring():
                seen, deadline = engine.marks(), time.monotonic() + _CATCH_UP_PATIENCE
            elif time.monotonic() > deadline:
                return
            with contextlib.suppress(StallError):
                self._turn(_CATCH_UP_PATIENCE)

    # Taking requests

    def _take_all(self) -> None:
        while self._messenger.take(self._session.requests, self._senders, self._taken):
            pass

    def _accept_taken(self) -> None:
        for message in self._taken:
            if message.source == self._leader:
                self._note_decision(message)
            elif message.source not in self._engine.open:
                self._messenger.drop(message)
            elif request := self._inbox.read(message):
                self._was_large = request.body.recvbufs is not None
                self._take_up(message.source, request)
        self._taken.clear()

    def _take_up(self, client: int, request: Received) -> None:
        if client in self._queues:
            self._queues[client].append(request)
        elif not self._perform(client, request):
            self._queues[client] = deque((request,))

    def _newly_left(self) -> set[int]:
        departures = self._peers.departures()
        return (departures.keys() & self._engine.open) - self._left if departures else set()

    def _close_for_those_that_left(self) -> None:
        if not (newly_left := self._newly_left()):  # first, so that all they sent is taken below
            return
        self._left |= newly_left
        self._take_all()
        self._accept_taken()
        for client in newly_left & self._engine.open:
            self._drop_lost_requests(client)
            departure = self._peers.departures()[client]
            failure = departure.how if departure.is_failure else None
            self._take_up(client, Received.close_for(client, failure))
        self._retry()

    def _drop_lost_requests(self, client: int) -> None:
        """Those that a dead client had not sent in full, and any after them."""
        queue, is_lost = self._queues.get(client, deque()), self._messenger.is_lost
        whole = deque(itertools.takewhile(lambda each: not is_lost(each.message), queue))
        if whole:
            self._queues[client] = whole
        elif queue:
            del self._queues[client]
            self._arriving.pop(client, None)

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
            if self._leader in error.missing:
                raise
            for client in self._arriving.keys() & error.missing:
                del self._arriving[client]
                self._pop_request(client)
                engine.has_changed = True

    def _has_news(self) -> bool:
        return (
            self._messenger.peek(self._session.requests, self._senders) is not None
            or not all(request.is_arriving for request in self._arriving.values())
            or bool(self._newly_left())
            or (self._stop.is_set and not self._engine.stop_cut)
        )

    # Performing them

    def _retry(self) -> None:
        """Give the waiting clients turns, until none can go on."""
        engine, goes_on = self._engine, True
        while goes_on:
            if self._quorum_engine and not self._quorum_engine.is_leader:
                self._quorum_engine.follow()
            engine.has_changed = goes_on = False
            for client, queue in list(self._queues.items()):
                request, remaining = queue[0], len(queue[0].ops)
                if self._perform(client, request):
                    self._pop_request(client)
                    goes_on |= client in self._queues or self._leader is not None
                goes_on |= len(request.ops) < remaining
            goes_on |= engine.has_changed

    def _pop_request(self, client: int) -> None:
        queue = self._queues[client]
        queue.popleft()
        if not queue or client not in self._engine.open:
            self._drop_requests(client)

    def _perform(self, client: int, request: Received) -> bool:
        """Perform the ops that are allowed. After the last, reply and return True."""
        engine, ops = self._engine, request.ops
        if self._quorum_engine:
            self._quorum_engine.jump(client, request.step)
        if request.blocked_at:
            if not engine.allows(client, ops[0]):
                self._block(client, request)
                return False
            engine.stats.waited[client] += max(
                0, time.monotonic() - engine.busy() - request.idle_clock_when_blocked
            )
            request.blocked_at = 0.0
        if request.message.payload and not self._has_payload(client, request):
            return False
        began, sent = time.monotonic(), engine.stats.bytes_sent
        done, result = engine.perform(client, ops, request.arrays)
        while (
            self._quorum_engine and self._quorum_engine.is_leader and self._quorum_engine.decisions
        ):
            self._tell_followers(tuple(self._quorum_engine.decisions.popleft()))
        if done == len(ops) and client not in self._left:
            self._inbox.reply(request, result)
        if done:
            received = request.body.layout[2] if ops is request.body.ops else 0
            kind = self._kinds[client, ops[0][0], ops[done - 1][0], done]
            self._record(kind, began, received + engine.stats.bytes_sent - sent)
        if done < len(ops):
            request.ops = ops[done:] if done else ops
            self._block(client, request)
            return False
        if request.body.last_kind == "pull":
            self._pulled_at[client] = time.monotonic()
        elif client not in engine.open:
            self._senders.remove(client)
            self._inbox.forget(client)
            if not self._senders and self._quorum_engine and self._quorum_engine.is_leader:
                self._tell_followers(None)
        return True

    def _has_payload(self, client: int, request: Received) -> bool:
        if not request.is_fetched:
            if not self._engine.allows(client, request.ops[0]):
                self._block(client, request)
                return False
            self._inbox.fetch(request)
        if request.is_arriving:
            self._arriving[client] = request
            return False
        self._arriving.pop(client, None)
        return True

    def _block(self, client: int, request: Received) -> None:
        """Leave a request for later, unless it waits for a worker that has failed."""
        engine, peers = self._engine, self._peers
        if not request.blocked_at:
            request.blocked_at = time.monotonic()
            request.idle_clock_when_blocked = request.blocked_at - engine.busy()
        if engine.failures and (failed := self._holding_up(request) & engine.failures.keys()):
            deadline = time.monotonic() + FAILURE_GRACE
            while not self._stop.is_set and time.monotonic() < deadline:
                time.sleep(0.01)  # for that worker to show its traceback and end the job
            if self._stop.is_set:
                return
            rows = peers.roster.table({rank: engine.failures[rank] for rank in failed})
            raise PeerError(
                f"ps.serve cannot go on, since {peers.roster.name(client)} waits for\n{rows}\n"
                "To train on without a worker, use on_failure='continue', or have it catch the "
                "exception and call close().",
                failed,
            )

    def _holding_up(self, request: Received) -> set[int]:
        return self._engine.holding_up(request.message.source, request.ops[0][0])

    def _warn_if_held_up(self) -> None:
        """The stall detector reports a worker that is idle, but one that pulls looks busy to it."""
        request, now = next(iter(self._queues.values()))[0], time.monotonic()
        if request.blocked_at and now > (since := request.blocked_at + self._peers.warn_after):
            busy = [r for r in self._holding_up(request) if self._pulled_at.get(r, 0) > since]
            if busy:
                self._may_warn = False
                warn(
                    f"{self._peers.roster.name(*busy)} went on pulling, but held up the others "
                    f"for {now - request.blocked_at:.0f} s. Call step() there, or connect with "
                    "readonly=True."
                )

    # The quorum's decisions. None is the last.

    def _tell_followers(self, decision: object) -> None:
        header = packing.encode(decision)
        for server in self._session.servers[1:]:
            self._messenger.post(server, self._session.requests, header)

    def _note_decision(self, message: Message) -> None:
        assert self._quorum_engine
        if (decision := packing.decode(message.header)) is None:
            self._senders.remove(message.source)
        else:
            self._quorum_engine.decisions.append(Decision(*decision))
