"""Surveying the whole job for deadlock and long waits.

Any process that has waited a while may survey on behalf of all. It asks everyone for their status,
which also tells them to hold back their own surveys. If it falls silent, another takes over, so
surveys depend on no single process.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from rolemaker.errors import StallError
from rolemaker.health import control, deadlock, overlay, reports
from rolemaker.health.probes import Probe, Prober
from rolemaker.health.status import Snapshot, WaitStatus, absentees, culprits
from rolemaker.health.work import Work
from rolemaker.roles.roster import Roster
from rolemaker.transport.messenger import Messenger

FIRST_SURVEY_AFTER = 1.5  # seconds that a wait has lasted before its first survey
STAGGER_SECONDS = 0.3  # seconds over which the surveys that fall due together are spread
ANSWER_TIMEOUT = 1.0  # seconds to wait for the answers
CONFIRM_AFTER = 0.3  # seconds before a second survey confirms what the first found
INTERVAL = 4.0  # seconds between other surveys; more past 64 ranks, as one reads all answers
DOUBT = 5.0  # seconds after which a probable deadlock is logged

_PURPOSE, _LONG_WAIT, _PROBABLE_DEADLOCK = "survey", "long wait", "probable deadlock"


class _Deadlocked(NamedTuple):
    report: str
    missing: dict[float, list[int]]  # by the start of each of the receiver's waits


class _Warning(NamedTuple):
    started: float  # identifies the wait that is to log the text
    kind: str
    text: str


class Surveyor:
    def __init__(
        self, messenger: Messenger, prober: Prober, roster: Roster, warn_after: float
    ) -> None:
        self.count = 0  # of the surveys that this process has made
        self._rank, self._size = messenger.rank, messenger.size
        self._prober, self._roster, self._warn_after = prober, roster, warn_after
        self._topic = control.Topic(messenger, control.STALLS, self._handle)
        self._probe: Probe | None = None
        self._began = self._judged = -math.inf  # this process's latest survey
        self._next = 0.0
        self._previous: Snapshot = {}
        self._unheard: set[int] = set()  # did not answer the survey before

    def advance(self, work: Work) -> None:
        """Start a survey if one is due for ``work``, or judge one that is over."""
        now = time.monotonic()
        if self._probe is None:
            if now >= self._due(work):
                self._probe = self._prober.ask(range(self._size), ANSWER_TIMEOUT, _PURPOSE)
                self._began, self.count = now, self.count + 1
        elif self._prober.is_over(self._probe):
            probe, self._probe = self._probe, None
            is_stale = self._began < work.started and now > probe.closes + ANSWER_TIMEOUT
            self._judged, self._next = now, now + (0 if is_stale else self._judge(probe.answers))

    def _interval(self) -> float:
        return INTERVAL * max(1, self._size / 64)

    def _due(self, work: Work) -> float:
        first = min(FIRST_SURVEY_AFTER, self._warn_after)
        asked_at = self._prober.asked_at.get(_PURPOSE, -math.inf)
        turn = STAGGER_SECONDS * overlay.turn(self._rank, self._size)
        # The last survey was too early to cover this wait.
        if max(asked_at, self._began) < work.started + first / 2:
            return work.started + first + turn
        if asked_at > self._judged:
            return asked_at + self._interval() + ANSWER_TIMEOUT + turn
        return self._next

    def _judge(self, snapshot: Snapshot) -> float:
        """Report what the snapshot shows. Returns the seconds until the next is due."""
        previous, self._previous = self._previous, snapshot
        unheard, self._unheard = self._unheard, set(range(self._size)) - snapshot.keys()
        if deadlock.stuck(snapshot):
            if stuck := deadlock.stuck_in_both(previous, snapshot):
                self._declare_deadlock(stuck, snapshot)
            return CONFIRM_AFTER
        delays = [*self._warn_of_long_waits(snapshot, unheard), *self._suspect(previous, snapshot)]
        return min([self._interval(), *delays])

    def _declare_deadlock(self, stuck: set[int], snapshot: Snapshot) -> None:
        report = reports.deadlock(self._roster, stuck, snapshot)
        absent: dict[object, list[int]] = {}
        for rank in stuck:
            missing = {}
            for wait in snapshot[rank].waits:
                if wait.subject not in absent:
                    absent[wait.subject] = absentees(wait, snapshot)
                missing[wait.started] = [p for p in absent[wait.subject] if p != rank] or [rank]
            self._topic.tell([rank], _Deadlocked(report, missing))

    def _suspect(self, previous: Snapshot, snapshot: Snapshot) -> Iterator[float]:
        """Log a deadlock that only some other thread could still break."""
        before, now = deadlock.by_main_threads(previous), deadlock.by_main_threads(snapshot)
        waits = [(rank, wait) for rank in sorted(deadlock.stuck(now)) for wait in now[rank].waits]
        if not waits or any(_PROBABLE_DEADLOCK in wait.warnings for _, wait in waits):
            return
        stuck = deadlock.stuck_in_both(before, now)
        youngest = min(wait.waited for _, wait in waits)
        if youngest < DOUBT:
            yield DOUBT - youngest + CONFIRM_AFTER
        elif stuck:
            text = reports.probable_deadlock(self._roster, stuck, snapshot)
            started = snapshot[min(stuck)].waits[0].started
            self._topic.tell([min(stuck)], _Warning(started, _PROBABLE_DEADLOCK, text))

    def _warn_of_long_waits(self, snapshot: Snapshot, unheard: set[int]) -> Iterator[float]:
        """Have each long wait logged once, by the lowest rank among those that share it."""
        by_subject: dict[object, list[tuple[int, WaitStatus]]] = {}
        for rank in sorted(snapshot):
            for wait in snapshot[rank].waits:
                by_subject.setdefault(wait.subject, []).append((rank, wait))
        for waits in by_subject.values():
            rank, longest = max(waits, key=lambda each: each[1].waited)
            if any(_LONG_WAIT in wait.warnings for _, wait in waits):
                continue
            if longest.waited < self._warn_after:
                yield self._warn_after - longest.waited
                continue
            missing = culprits(rank, longest, snapshot)
            idle = [snapshot[peer].idle if peer in snapshot else math.inf for peer in missing]
            # A collective needs all of its absentees; a receive needs only one.
            due_in = self._warn_after - (max if longest.number else min)(idle or [0.0])
            if not missing - snapshot.keys() <= unheard:  # on a busy host one answer may be late
                yield CONFIRM_AFTER
            elif due_in > 0 or not missing:
                yield due_in + CONFIRM_AFTER
            else:
                speaker, its_wait = waits[0]
                text = reports.long_wait(self._roster, longest, missing, snapshot)
                self._topic.tell([speaker], _Warning(its_wait.started, _LONG_WAIT, text))

    def _handle(self, source: int, news: object) -> None:
        for work in self._prober.waits():
            match news:
                case _Deadlocked(report, missing) if work.started in missing:
                    work.verdict = StallError(report, missing[work.started])
                case _Warning(work.started, kind, text) if kind not in work.warnings:
                    work.warnings |= {kind}
                    reports.warn(text)
