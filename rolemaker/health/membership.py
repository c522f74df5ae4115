"""The notices that processes exchange: where they are, what broke, and who has left."""

import contextlib
import itertools
import math
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rolemaker.errors import RoleMakerError, StallError
from rolemaker.health import frames
from rolemaker.health.exit_reason import failure_of
from rolemaker.health.state import (
    Departure,
    GroupState,
    Probe,
    Revocation,
    Status,
    WaitStatus,
    Work,
)
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.messenger import Messenger

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# A peer that leaves with an exception gets this long to show it and end the job.
FAILURE_GRACE = 1.2


class Membership:
    """One process's knowledge of the others. The mailbox's lock guards all of it."""

    def __init__(self, comm: "Intracomm | None", bells: Mapping[int, Doorbell]) -> None:
        self.mailbox = Messenger(comm, bells, self._on_notice)
        self.rank = self.mailbox.rank
        self.others = frozenset(range(comm.size if comm else 1)) - {self.rank}
        self.channels: dict[str, GroupState] = {}
        self.waits: dict[int, Work] = {}  # by thread; only those past their first moments
        self.departures: dict[int, Departure] = {}
        self.gone: set[int] = set()  # have sent their last letter
        self.exited: set[int] = set()  # of those, the ones that are at their end
        self.absentees: set[int] = set()  # were missing from a collective that timed out
        self.overdue: set[int] = set()  # missed a message's deadline, and have sent nothing since
        self.failures: dict[int, str] = {}  # have an uncaught exception to show
        self.has_left = False
        self.is_retired = False  # has sent its last letter to all
        self.may_exit_early = False  # in a world that rolemaker formed, nobody waits to finalise
        self._inquiries: weakref.WeakValueDictionary[int, Probe] = weakref.WeakValueDictionary()
        self._inquiry_serials = itertools.count()
        self._activity = (0, time.monotonic())

    def channel(self, key: str) -> GroupState:
        with self.mailbox.lock:
            if key not in self.channels:
                self.channels[key] = GroupState(key)
            return self.channels[key]

    def tell(self, ranks: Iterable[int], kind: str, *details: object) -> None:
        """Have each of ``ranks`` run its ``_on_<kind>``."""
        for rank in ranks:
            if not (self.may_exit_early and rank in self.gone):
                self.mailbox.post(rank, None, (kind, details))

    def _on_notice(self, source: int, notice: tuple[str, tuple[Any, ...]]) -> None:
        kind, details = notice
        getattr(self, f"_on_{kind}")(source, *details)

    # Where is everybody?

    def ask(self, ranks: Iterable[int], patience: float) -> Probe:
        serial = next(self._inquiry_serials)
        inquiry = Probe(set(ranks) - self.departures.keys(), time.monotonic() + patience)
        self._inquiries[serial] = inquiry
        self.tell(inquiry.asked, "question", serial)
        return inquiry

    def _on_question(self, source: int, serial: int) -> None:
        if not self.has_left:
            self.tell([source], "answer", serial, self._status())

    def _on_answer(self, source: int, serial: int, status: Status) -> None:
        if inquiry := self._inquiries.get(serial):
            inquiry.answers[source] = status

    def idle_time(self) -> float:
        """Seconds since this process was last seen to do something. Sampled, to cost calls nil."""
        with self.mailbox.lock:
            count = sum(c.entered for c in self.channels.values()) + self.mailbox.handled
            if count != self._activity[0]:
                self._activity = (count, time.monotonic())
            return time.monotonic() - self._activity[1]

    def _status(self) -> Status:
        threads = frames.user_threads()
        waits, main = dict(self.waits), threading.main_thread().ident or 0
        # Another thread's heartbeats are no progress while the main one sits in a single wait.
        main_waited = time.monotonic() - waits[main].started if main in waits else 0.0
        return Status(
            waits=tuple(map(self.describe, waits.values())),
            is_all_waiting=bool(waits) and threads.keys() <= waits.keys(),
            entered={key: channel.entered for key, channel in self.channels.items()},
            sent=dict(self.mailbox.sent),
            received=dict(self.mailbox.received),
            idle=max(self.idle_time(), main_waited),
            line=frames.user_line(threads.get(main)),
        )

    def describe(self, wait: Work) -> WaitStatus:
        left = self.left(wait.channel)
        peers = wait.channel.members if wait.number else wait.peers
        may_end_alone = (
            wait.timeout < math.inf
            or bool(self.ruinous_departures(wait))
            or (wait.channel.breakdown is not None if wait.number else self.is_answered(wait))
            or not (wait.number or wait.address)
        )
        return WaitStatus(
            started=wait.started,
            waited=time.monotonic() - wait.started,
            key=wait.channel.key,
            label=wait.label,
            number=wait.number,
            peer_bits=sum(1 << peer for peer in peers if peer not in left),
            may_end_alone=may_end_alone,
            has_warned=wait.has_warned,
            line=wait.line,
        )

    @contextlib.contextmanager
    def connecting_anew(self) -> Iterator[None]:
        """Show peers that this thread waits for all of them in another role maker's connect.

        Those that wait for it here then report a deadlock, as when one rank skips to the next test.
        """
        channel = self.channel("connect")
        channel.name, channel.members = "maker", (self.rank, *self.others)
        channel.entered += 1
        wait = Work(channel, "connect", math.inf, channel.entered)
        wait.line = frames.user_line(sys._getframe(2))
        self.waits[threading.get_ident()] = wait
        try:
            yield
        finally:
            del self.waits[threading.get_ident()]

    def is_answered(self, wait: Work) -> bool:
        return self.mailbox.find(wait.address, wait.peers) is not None

    # What broke?

    def abandon(self, wait: Work, error: RoleMakerError, grace: float = 0.0) -> None:
        """Give up a collective for every member, unless another has done so."""
        channel = wait.channel
        with self.mailbox.lock:
            if channel.breakdown is None or channel.breakdown.number > wait.number:
                self._on_breakdown(self.rank, channel.key, wait.number, error, 0.0)
                others = self.others.intersection(channel.members) - self.left(channel).keys()
                self.tell(others, "breakdown", channel.key, wait.number, error, grace)

    def _on_breakdown(
        self, source: int, key: str, number: int, error: RoleMakerError, grace: float
    ) -> None:
        channel = self.channel(key)
        if channel.breakdown is None or channel.breakdown.number > number:
            channel.breakdown = Revocation(number, error, time.monotonic() + grace)
        if isinstance(error, StallError):
            self.absentees.update(error.missing)

    def _on_deadlock(self, source: int, report: str, missing: dict[float, list[int]]) -> None:
        for wait in list(self.waits.values()):
            if wait.started in missing:
                wait.verdict = StallError(report, missing[wait.started])

    def _on_failure(self, source: int, summary: str) -> None:
        self.failures[source] = summary

    # Who has left?

    def leave(self, channel: GroupState | None, how: str) -> None:
        """Announce that this process is done with one group, or with all.

        A failure that is passing through replaces ``how``.
        """
        error = sys.exc_info()[1]
        failure = failure_of(error)
        grace = FAILURE_GRACE if failure and not isinstance(error, SystemExit) else 0.0
        with self.mailbox.lock:
            if self.has_left:
                return
            channels = [channel] if channel else self.channels.values()
            finished = {each.key: each.finished for each in channels}
            ranks = channel.members if channel else self.others
            departure = Departure(finished, failure or how, bool(failure), grace)
            self.tell(ranks, "departure", channel and channel.key, departure)
            self.has_left = channel is None

    def _on_departure(self, source: int, key: str | None, departure: Departure) -> None:
        departure = departure._replace(takes_effect=time.monotonic() + departure.takes_effect)
        if key is None:
            self.departures.setdefault(source, departure)
            for inquiry in self._inquiries.values():
                inquiry.asked.discard(source)
            return
        channel = self.channel(key)
        channel.departures[source] = departure
        if len(channel.departures) == len(channel.members):
            del self.channels[key]

    def retire(self, is_exiting: bool = False) -> None:
        """Send the last letter. Until then a process that has left can still report a failure."""
        with self.mailbox.lock:
            if not self.is_retired:
                self.is_retired = True
                self.tell(self.others, "gone", is_exiting)

    def _on_gone(self, source: int, is_exiting: bool) -> None:
        if is_exiting:
            self.exited.add(source)
        if self.may_exit_early and not self.is_retired:
            self.tell([source], "gone", False)  # our last letter to it, after which it may exit
        self.gone.add(source)

    def left(self, channel: GroupState) -> dict[int, Departure]:
        """Those who have left the job or closed this group."""
        return self.departures | channel.departures

    def ruinous_departures(self, wait: Work) -> dict[int, Departure]:
        """The departures that keep ``wait`` from ever ending."""
        channel = wait.channel
        if not (self.departures or channel.departures):
            return {}
        left = self.left(channel)
        if wait.number:
            return {
                rank: left[rank]
                for rank in left.keys() & channel.members
                if left[rank].finished.get(channel.key, 0) < wait.number
            }
        senders = set(wait.peers) - {self.rank}
        if wait.address and senders <= left.keys() and not self.is_answered(wait):
            return {rank: left[rank] for rank in senders}
        return {}
