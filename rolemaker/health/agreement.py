"""Agreeing on which members of a group survive, even if more are lost meanwhile.

The leader is the first member that has not gone. Each member joins its leader, which decides once
all that remain have joined. A member takes a decision only from the leader that it joined last.

A leader may die after telling only some members. So each new leader asks everyone, and adopts any
decision that comes back. This needs no majority, since a process that is reported lost is never
listened to again.
"""

from typing import NamedTuple

from rolemaker.health import control
from rolemaker.health.membership import Membership
from rolemaker.health.work import GroupState
from rolemaker.transport.messenger import Messenger

_Key = tuple[str, int]  # a group's key, and how many agreements it has had before


class _Join(NamedTuple):
    key: _Key
    failed: dict[int, str]


class _Ask(NamedTuple):
    key: _Key


class _Decision(NamedTuple):
    key: _Key
    members: tuple[int, ...]
    failed: dict[int, str]


_News = _Join | _Ask | _Decision


class Agreement:
    """Guarded by the messenger's lock. Every step is safe to repeat after an interrupt."""

    def __init__(self, messenger: Messenger, membership: Membership) -> None:
        self._lock, self._membership, self._rank = messenger.lock, membership, messenger.rank
        self._topic = control.Topic(messenger, control.AGREEMENT, self._handle)
        self._heard: dict[_Key, dict[int, _News]] = {}  # each peer's latest news, until decided
        self._leaders: dict[_Key, int] = {}
        self._decisions: dict[_Key, _Decision] = {}
        self._count = 0  # messages heard

    def state(self, group: GroupState) -> object:
        """A value that changes whenever ``advance`` may have something to do."""
        return self._count, len(self._membership.departures), len(group.departures)

    def survivors(self, group: GroupState) -> tuple[int, ...]:
        """The members agreed on. Valid once ``advance`` has returned an empty set."""
        return self._decisions[group.key, group.shrinks].members

    def advance(self, group: GroupState) -> set[int]:
        """Do this member's part. Returns the ranks that it waits for: none once all is decided."""
        key = group.key, group.shrinks
        with self._lock:
            if key in self._decisions:
                return set()
            heard, gone = self._heard.setdefault(key, {}), self._membership.left(group)
            if isinstance(decision := heard.get(self._leaders.get(key, -1)), _Decision):
                return self._decide(decision)
            remaining = [rank for rank in group.members if rank not in gone]
            leader, others = remaining[0], set(remaining) - {self._rank}
            if self._leaders.get(key) != leader:
                if leader == self._rank:
                    self._topic.tell(others, _Ask(key))
                else:
                    self._topic.tell([leader], _Join(key, self._membership.failed))
                self._leaders[key] = leader
                return self.advance(group)  # a leader that had decided may have said so already
            if leader != self._rank:
                return {leader}
            return (others - heard.keys()) or self._decide(self._choose(key, remaining))

    def _choose(self, key: _Key, remaining: list[int]) -> _Decision:
        failed = self._membership.failed
        for source, news in self._heard[key].items():
            if isinstance(news, _Decision) and source not in self._membership.failed:
                return news
            if isinstance(news, _Join):
                failed = news.failed | failed
        return _Decision(key, tuple(rank for rank in remaining if rank not in failed), failed)

    def _decide(self, decision: _Decision) -> set[int]:
        key, membership = decision.key, self._membership
        waiting = [rank for rank, news in self._heard[key].items() if type(news) is not _Decision]
        self._topic.tell(waiting, decision)
        membership.failed = decision.failed | membership.failed
        self._decisions[key] = decision
        del self._heard[key], self._leaders[key]
        return set()

    def pass_on(self, group: GroupState) -> None:
        """Send everyone the last decision before closing ``group``.

        A later leader would not wait for this member's answer, and so might decide otherwise.
        """
        with self._lock:
            if decision := self._decisions.get((group.key, group.shrinks - 1)):
                self._topic.tell(set(decision.members) - {self._rank}, decision)

    def _handle(self, source: int, news: object) -> None:
        assert isinstance(news, _News)
        if decision := self._decisions.get(news.key):
            if not isinstance(news, _Decision):
                self._topic.tell([source], decision)
        else:
            self._heard.setdefault(news.key, {})[source] = news
            self._count += 1
