"""A client's requests on their way to the servers, or to an engine in its own process."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.errors import RoleMakerError, StallError
from rolemaker.health.state import Work
from rolemaker.ps.engine import Engine, Op
from rolemaker.ps.session import NAP, Session

WINDOW = 16  # unanswered requests, past which a client waits: it cannot flood a slow server


class Part(NamedTuple):
    """What one server gets of one op."""

    op: Op
    arrays: Sequence[Array] = ()
    room: Array | None = None  # for a pull's answer


@dataclass
class ClientStats:
    """What one client did. The lists are by server."""

    waited: float = 0.0
    """Seconds spent waiting for servers."""
    requests: list[int] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)
    bytes_received: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Flight:
    """One request to several servers."""

    transfers: dict[int, list[Any]] = field(default_factory=dict)  # by server, until it has landed
    unsent: dict[int, list[Any]] = field(default_factory=dict)  # of those, the large sends
    receipts: set[int] = field(default_factory=set)
    results: dict[int, list[Any]] = field(default_factory=dict)


class Remote:
    def __init__(self, session: Session) -> None:
        self.count = len(session.servers)
        self.stats = ClientStats(0.0, *([0] * self.count for _ in range(3)))
        self.tags: Sequence[int] = ()
        self.tag = session.tag
        self._session = session
        self._mailbox = session.context.mailbox
        self._flights: deque[Flight] = deque()
        self._failure: BaseException | None = None

    def new_wait(self, call: str, timeout: float | None) -> Work:
        """One deadline for all the waits of a call."""
        self._session.rounds.check_usable(call, needs_everyone=False)
        if self._failure:
            raise RoleMakerError(f"ps.{call} is refused, since a push failed: {self._failure}")
        wait = Work(self._session.channel, f"ps.{call}", self._session.rounds.time_limit(timeout))
        wait.silence_limit = self._session.context.settings.host_timeout
        return wait

    def send(
        self,
        wait: Work,
        parts: dict[int, list[Part]],
        may_borrow: bool = False,
        is_urgent: bool = False,
    ) -> Flight:
        """Start a request. If ``may_borrow``, large arrays are sent uncopied, and waited for."""
        if len(self._flights) >= WINDOW and not is_urgent:
            self.land(wait, self._flights[0])
        session, mailbox, flight = self._session, self._mailbox, Flight()
        # A push that is given up is still applied, so it must not read an array that may change.
        may_borrow = may_borrow and wait.timeout == math.inf
        with mailbox.lock:
            left = session.context.peers.departures
            for server, its in parts.items():
                rank, transfers = session.servers[server], list[Any]()
                flight.transfers[server] = transfers
                if rank in left:
                    continue  # landing will name it
                arrays = [as_bytes(array) for part in its for array in part.arrays]
                size = sum(array.size for array in arrays)
                is_large = size > tuning.LETTER_BYTES
                for array in arrays:
                    body = array if is_large and may_borrow else array.copy()
                    transfers += mailbox.send_body(body, rank, self.tag)
                if is_large:
                    flight.unsent[server] = list(transfers)
                for room in (part.room for part in its if part.room is not None):
                    transfers += mailbox.receive_body(as_bytes(room), rank, self.tags[server])
                    self.stats.bytes_received[server] += room.nbytes
                mailbox.post(rank, session.requests, ([part.op for part in its], is_large))
                self.stats.requests[server] += 1
                self.stats.bytes_sent[server] += size
        self._flights.append(flight)
        if may_borrow and flight.unsent:
            try:
                for each in self._flights:
                    self._see_off(wait, each)
            except BaseException as error:
                self._failure = error
                raise
        return flight

    def _see_off(self, wait: Work, flight: Flight) -> None:
        """Sleep until each server is ready for the large arrays, then drive them across."""
        for server, transfers in list(flight.unsent.items()):
            if server not in flight.receipts:
                self._await(wait, server, self._session.receipts, ())
                flight.receipts.add(server)
            self._await(wait, server, None, transfers)
            del flight.unsent[server]

    def land(self, wait: Work, flight: Flight) -> None:
        """Wait for a request and all before it. After a timeout this may be tried again."""
        while flight in self._flights:
            first = self._flights[0]
            self._see_off(wait, first)
            for server, transfers in list(first.transfers.items()):
                if server not in first.results:
                    first.results[server] = self._await(wait, server, self._session.replies, ())
                self._await(wait, server, None, transfers)
                del first.transfers[server]
            self._flights.popleft()

    def has_landed(self, flight: Flight) -> bool:
        self._mailbox.pump()
        overdue = self._session.context.peers.overdue
        before = set(overdue)
        try:
            self.land(self.new_wait("test", 0), flight)
        except StallError:
            overdue &= before  # a look is no missed deadline
            return False
        return True

    def _await(self, wait: Work, server: int, address: Any, transfers: Sequence[Any]) -> Any:
        """A server's letter at ``address``, if any, and then the transfers."""
        context, began, content = self._session.context, time.monotonic(), None
        wait.peers, wait.address = (self._session.servers[server],), address
        wait.advice = (
            "Each server must be in ps.serve, and answers once no slower worker holds it up."
        )
        try:
            if address:
                content = context.next_letter(wait, address, wait.peers, NAP)[1]
            wait.address = None
            context.finish(wait, transfers)
        finally:
            self.stats.waited += time.monotonic() - began
        return content


class Local:
    """The same calls on tables in this process."""

    count, tag = 1, 0

    def __init__(self, engine: Engine, session: Session) -> None:
        self.stats = ClientStats(0.0, [0], [0], [0])
        self.tags: Sequence[int] = ()
        self._engine, self._session = engine, session

    def new_wait(self, call: str, timeout: float | None) -> Work:
        return Work(self._session.channel, call, self._session.rounds.time_limit(timeout))

    def send(
        self,
        wait: Work,
        parts: dict[int, list[Part]],
        may_borrow: bool = False,
        is_urgent: bool = False,
    ) -> Flight:
        results = []
        for op, arrays, room in parts.get(0, ()):
            results.append(
                self._engine.perform(self._session.context.rank, op, [a.copy() for a in arrays])
            )
            self.stats.bytes_sent[0] += sum(array.nbytes for array in arrays)
            if room is not None:
                np.concatenate(list(results[-1]), out=room)
                self.stats.bytes_received[0] += room.nbytes
        self.stats.requests[0] += 1
        return Flight(results={0: results})

    def land(self, wait: Work, flight: Flight) -> None:
        """It has."""

    def has_landed(self, flight: Flight) -> bool:
        return True
