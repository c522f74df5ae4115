"""Who has left, and which groups have failed.

A process that leaves tells its neighbours and its *followers*. A process that waits for long
follows the peers that it needs. So it hears of their departure directly, after all their earlier
messages.
"""

import enum
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rolemaker.errors import RoleMakerError, StallError
from rolemaker.health import control, overlay
from rolemaker.health.exit_reason import passing_failure
from rolemaker.health.work import Departure, GroupState, Revocation, Work
from rolemaker.transport.messenger import Messenger

# A peer that leaves with an exception gets this long to show it and end the job.
FAILURE_GRACE = 1.2
_MOST_FAILURES_RELAYED = 4  # distinct failures; past this many, a traceback may be shown twice


class PeerState(enum.Enum):
    """A peer that has none of these is alive."""

    LEFT = enum.auto()  # makes no more calls, but still answers
    FINALIZED = enum.auto()  # has said goodbye
    DEAD = enum.auto()  # is gone without a word


class _Follow(NamedTuple):
    key: str


class _Revoked(NamedTuple):
    key: str
    number: int
    error: RoleMakerError
    grace: float
    failed: dict[int, str]  # so that whoever raises the error also knows of the losses behind it


class _Left(NamedTuple):
    key: str | None  # the key of the group that was closed, or None on leaving the job
    finished: dict[str, int]
    how: str
    is_failure: bool
    grace: float
    # Without these, a process that gave up a call would be blamed for leaving it.
    revoked: list[_Revoked]


class _Failed(NamedTuple):
    rank: int
    summary: str


class Membership:
    """One process's knowledge of the others. The messenger's lock guards all of it."""

    def __init__(
        self, messenger: Messenger, may_exit_early: bool = False, continues: bool = False
    ) -> None:
        """If the job ``continues`` after a failure, waits raise at once, with no grace period."""
        self.rank, self.size = messenger.rank, messenger.size
        self.continues, self.grace = continues, 0.0 if continues else FAILURE_GRACE
        # The cause, by rank; some are known only through other peers.
        self.failed: dict[int, str] = {}
        self.on_departure: Callable[[], None] | None = None
        self.groups: dict[str, GroupState] = {}
        self.departures: dict[int, Departure] = {}  # those who have left the job
        self.absentees: set[int] = set()  # were missing from a collective that timed out
        self.overdue: set[int] = set()  # missed a message's deadline, and have sent nothing since
        self.failures: dict[int, str] = {}  # by rank, a summary of its uncaught exception
        # A process that exits cannot answer a follower later, so it has to tell everyone.
        everyone = range(self.size)
        self.neighbours = overlay.neighbours(everyone, self.rank)
        if may_exit_early:
            self.neighbours = set(everyone) - {self.rank}
        self._messenger = messenger
        self._topic = control.Topic(messenger, control.MEMBERSHIP, self._handle)
        self._states: dict[int, PeerState] = {}
        # This process's own, by group key; None for the job.
        self._farewells: dict[str | None, _Left] = {}

    def ranks_in(self, state: PeerState) -> set[int]:
        return {rank for rank, its in list(self._states.items()) if its is state}

    def group(self, key: str) -> GroupState:
        return self.groups.get(key) or self.groups.setdefault(key, GroupState(key))

    def follow(self, group: GroupState, ranks: Iterable[int]) -> None:
        """Ask ``ranks`` to report when they leave or revoke ``group``, or at once if they have."""
        if not overlay.is_small(self.size) and (new := set(ranks) - group.followed):
            self._topic.tell(new - {self.rank}, _Follow(group.key))
            group.followed |= new

    def note_message_from(self, rank: int) -> None:
        self.overdue.discard(rank)

    def follow_absentees(self) -> None:
        """Follow a few absentees: any one that stays is reason enough to end the job."""
        self.follow(self.group("absentees"), sorted(self.absentees)[: overlay.FANOUT])

    def staying_absentees(self) -> set[int]:
        """The absentees that have not left, among those whose departure would be reported here."""
        heard = self.neighbours | self.group("absentees").followed
        return (self.absentees & heard) - self.departures.keys()

    def _handle(self, source: int, news: object) -> None:
        match news:
            case _Follow(key) if key in self._farewells:
                self._topic.tell([source], self._farewells[key])
            case _Left(key) | _Revoked(key) if (
                key and key in self._farewells and key not in self.groups
            ):
                pass  # about a large group that this process has closed
            case _Follow(key):
                self._welcome_follower(source, self.group(key))
            case _Left():
                self._note_departure(source, news)
            case _Revoked():
                self._note_revocation(news, is_ours=False)
            case _Failed(rank, summary):
                self._note_failure(rank, summary)

    def _welcome_follower(self, source: int, group: GroupState) -> None:
        group.followers.add(source)
        if revocation := group.revocation:
            self._topic.tell([source], _Revoked(group.key, *revocation[:2], 0.0, self.failed))
        if farewell := self._farewells.get(None):
            self._topic.tell([source], farewell)

    # Leaving

    @property
    def has_left(self) -> bool:
        return None in self._farewells

    @property
    def has_left_in_good_order(self) -> bool:
        return self.has_left and not self._farewells[None].is_failure

    def leave(self, group: GroupState | None, how: str, failure: str = "") -> None:
        """Announce that this process is done with one group, or with the job if that is None.

        ``how`` is replaced by ``failure``, or else by any exception that is propagating.
        """
        failure = failure or passing_failure()
        grace = self.grace if failure else 0.0
        with self._messenger.lock:
            if self.has_left:
                return
            groups = [group] if group else list(self.groups.values())
            finished = {each.key: each.finished for each in groups}
            now = time.monotonic()
            revoked = [
                _Revoked(each.key, *its[:2], max(grace, its.takes_effect - now), self.failed)
                for each in groups
                if (its := each.revocation)
            ]
            for closed in () if group else self._farewells.values():
                finished |= closed.finished
                revoked += closed.revoked
            key = group.key if group else None
            farewell = _Left(key, finished, failure or how, bool(failure), grace, revoked)
            ranks = overlay.neighbours(group.members, self.rank) if group else self.neighbours
            self._topic.tell(ranks.union(*(each.followers for each in groups)), farewell)
            self._farewells[key] = farewell
            if group:
                self._note_departure(self.rank, farewell)
            if group and not overlay.is_small(len(group.members)):
                del self.groups[group.key]  # this process would never hear that all have closed it

    def repeat_farewell(self, rank: int) -> None:
        """Tell ``rank``, which has asked too late, that this process has left."""
        self._topic.tell([rank], self._farewells[None])

    def _note_departure(self, source: int, news: _Left) -> None:
        for revoked in news.revoked:
            if revoked.key in self.groups:
                self._note_revocation(revoked, is_ours=False)
        takes_effect = time.monotonic() + news.grace
        departure = Departure(news.finished, news.how, news.is_failure, takes_effect)
        if news.key is None:
            self._states.setdefault(source, PeerState.LEFT)
            self._note_gone(source, departure)
            return
        group = self.group(news.key)
        group.departures.setdefault(source, departure)
        if len(group.departures) == len(group.members):
            self._messenger.forget_group(group.id)
            self._farewells.pop(news.key, None)
            del self.groups[news.key]

    def _note_gone(self, rank: int, departure: Departure) -> None:
        first = self.departures.get(rank, departure)
        if first.is_failure:
            self.failed = {rank: first.how} | self.failed
        self.departures[rank] = first
        if self.on_departure:
            self.on_departure()

    def note_finalized(self, rank: int) -> None:
        self._states[rank] = PeerState.FINALIZED

    def note_death(self, rank: int, how: str) -> None:
        """Count a death as a failure, since the exit status is not known here.

        The grace period lets a launcher report it first.
        """
        with self._messenger.lock:
            self._states[rank] = PeerState.DEAD
            self._messenger.abandon(rank)
            self._note_gone(rank, Departure({}, how, True, time.monotonic() + self.grace))

    def others_at_work(self) -> set[int]:
        """Those who are not known to have left the job."""
        return set(range(self.size)) - {self.rank} - self.departures.keys()

    def left(self, group: GroupState) -> dict[int, Departure]:
        """Those who are known to have left the job or closed this group."""
        return self.departures | group.departures

    def ruinous_departures(self, work: Work) -> dict[int, Departure]:
        """The departures that keep ``work``, which is not ready, from ever ending."""
        group = work.group
        if not (self.departures or group.departures):
            return {}
        left = self.left(group)
        if work.number:
            return {
                rank: left[rank]
                for rank in left.keys() & group.members
                if left[rank].finished.get(group.key, 0) < work.number
            }
        senders = set(work.peers) - {self.rank}
        if work.is_moving_data:  # a peer that has merely left still completes its transfers
            left = {rank: left[rank] for rank in self.ranks_in(PeerState.DEAD)}
        elif work.needs_every_peer:
            senders &= left.keys()
        return {rank: left[rank] for rank in senders} if senders <= left.keys() else {}

    # Failing

    def revoke(self, group: GroupState, number: int, error: RoleMakerError, grace: float) -> None:
        """Give up a collective for every member, unless another has done so."""
        with self._messenger.lock:
            news = _Revoked(group.key, number, error, grace, self.failed)
            self._note_revocation(news, is_ours=True)

    def _note_revocation(self, news: _Revoked, is_ours: bool) -> None:
        group, self.failed = self.group(news.key), news.failed | self.failed
        if isinstance(news.error, StallError):
            self.absentees.update(news.error.missing)
        if group.revocation and group.revocation.number <= news.number:
            return
        if (is_ours or not overlay.is_small(len(group.members))) and not self.has_left:
            ranks = overlay.neighbours(group.members, self.rank) | group.followers
            self._topic.tell(ranks - self.left(group).keys(), news)
        takes_effect = 0.0 if is_ours else time.monotonic() + news.grace
        group.revocation = Revocation(news.number, news.error, takes_effect)

    def claim_delay(self) -> float:
        """How long to wait before claiming a failure: up to a second in a large job.

        If many ranks fail at once, most then hear of another's claim first.
        """
        return 0.0 if overlay.is_small(self.size) else overlay.turn(self.rank, self.size)

    def claim_failure(self, summary: str) -> None:
        """Say that this process has an exception to show, so that higher ranks need not."""
        self._topic.tell(
            overlay.neighbours(range(self.size), self.rank), _Failed(self.rank, summary)
        )

    def _note_failure(self, rank: int, summary: str) -> None:
        if rank == self.rank or any(r <= rank and s == summary for r, s in self.failures.items()):
            return
        kinds = {summary, *self.failures.values()}
        if not overlay.is_small(self.size) and len(kinds) <= _MOST_FAILURES_RELAYED:
            self._topic.tell(
                overlay.neighbours(range(self.size), self.rank), _Failed(rank, summary)
            )
        self.failures[rank] = summary
