"""Making each wait end in a result or a report."""

import copy
import math
import sys
import threading
import time
from collections.abc import Callable, Mapping

from rolemaker.errors import RoleMakerError
from rolemaker.health import deadlock, frames, reports
from rolemaker.health.membership import Membership
from rolemaker.health.state import Status, Work
from rolemaker.roles.roster import Roster
from rolemaker.transport import backoff
from rolemaker.transport.doorbell import Doorbell

ROLL_CALL_PATIENCE = 0.6  # a StallError is due within a second of the deadline
LOOK_PATIENCE = 1.0
FIRST_LOOK = 1.5
SECOND_LOOK = 0.3
LOOK_INTERVAL = 4.0  # a look asks everyone, so jobs past 64 ranks look less often
WARN_MARGIN = 2.0  # longer than a look, so two waiters cannot both think it is their turn


class StallDetector:
    """Runs the waits of one process, checking for deadlines, departures and deadlock."""

    def __init__(
        self, peers: Membership, roster: Roster, warn_after: float, is_crowded: bool
    ) -> None:
        self._peers = peers
        self._roster = roster
        self._warn_after = warn_after
        self.is_crowded = is_crowded  # processes share cores, so spinning would hold up a peer
        self.drives_users_mpi = False  # the user may have sends pending, which move only then
        self._spin = 0.0 if is_crowded else backoff.SPIN

    def wait(
        self,
        wait: Work,
        ready: Callable[[], object],
        bell: Doorbell | None = None,
        awake: float = backoff.AWAKE,
        longest_nap: float | None = None,
    ) -> None:
        """Return once ``ready()`` is true, or raise an error that says why it will not be.

        ``longest_nap`` is for a wait whose end may ring no bell.
        """
        nap = longest_nap or (backoff.SHORT_NAP if self.drives_users_mpi else backoff.LONG_NAP)
        try:
            backoff.wait_until(
                ready,
                lambda: self._check(wait),
                bell,
                spin=self._spin,
                awake=awake,
                longest_nap=nap,
                checks_each_nap=self.drives_users_mpi,
                will_ring=longest_nap is None,
            )
        finally:
            if wait.line:
                self._peers.waits.pop(threading.get_ident(), None)

    def _check(self, wait: Work) -> None:
        peers = self._peers
        wait.line = wait.line or frames.user_line(sys._getframe()) or "?"
        with peers.mailbox.lock:
            peers.waits[threading.get_ident()] = wait
            peers.mailbox.pump()
            now = time.monotonic()
            if wait.address and peers.is_answered(wait):
                return
            if wait.channel.is_closed:
                raise RoleMakerError(
                    f"{wait.label} was waiting when this process closed the group."
                )
            if peers.has_left:  # a daemon thread at exit, which nobody wants to hear from
                return
            if wait.verdict:
                raise wait.verdict
            breakdown = wait.channel.breakdown
            if breakdown and breakdown.number <= wait.number:
                if now >= breakdown.takes_effect:
                    raise copy.copy(breakdown.error)
            elif departures := peers.ruinous_departures(wait):
                if now >= max(departure.takes_effect for departure in departures.values()):
                    raise reports.departed(self._roster, wait, departures)
            elif now >= wait.started + wait.timeout:
                self._time_out(wait)
            elif now >= (wait.next_look or wait.started + min(FIRST_LOOK, self._warn_after)):
                self._look_around(wait)

    def _time_out(self, wait: Work) -> None:
        """Ask who is here, and name the rest. The call may still succeed meanwhile."""
        peers = self._peers
        if not wait.number:
            senders = set(wait.peers) - peers.left(wait.channel).keys() - {peers.rank}
            peers.overdue.update(senders)
            raise reports.message_timed_out(self._roster, wait, senders or wait.peers)
        if wait.roll_call is None:
            wait.roll_call = peers.ask(wait.channel.members, ROLL_CALL_PATIENCE)
        if wait.roll_call.is_over:
            missing = self._missing(wait, wait.roll_call.answers)
            if missing or time.monotonic() >= wait.roll_call.closes:
                raise reports.timed_out(self._roster, wait, missing, wait.roll_call.answers)

    def _missing(self, wait: Work, look: Mapping[int, Status]) -> set[int]:
        missing = set(reports.absentees(self._peers.describe(wait), look))
        missing.difference_update(wait.arrived() if wait.arrived else (), [self._peers.rank])
        # A member that is held up in the call before is a victim too.
        behind = {
            rank
            for rank in missing & look.keys()
            if any(other.number and other.key == wait.channel.key for other in look[rank].waits)
        }
        return missing - behind if wait.number else missing

    def _look_around(self, wait: Work) -> None:
        peers = self._peers
        if wait.look is None:
            wait.look = peers.ask({peers.rank, *peers.others}, LOOK_PATIENCE)
        if not wait.look.is_over:
            return
        look, wait.look = wait.look.answers, None
        now = time.monotonic()
        interval = LOOK_INTERVAL * max(1, len(peers.others) / 64)
        if look.keys() & wait.peers or not wait.looked_at:
            wait.silence = 0.0
        else:
            wait.silence += min(now - wait.looked_at, interval + LOOK_PATIENCE)
        wait.looked_at, wait.next_look = now, now + interval
        if wait.silence > wait.silence_limit:
            peers.overdue.update(wait.peers)
            raise reports.silent(self._roster, wait)
        last_look, wait.last_look = wait.last_look, None
        if peers.rank in deadlock.stuck(look):
            stuck = deadlock.stuck_in_both(last_look or {}, look)
            if peers.rank in stuck:
                self._declare_deadlock(stuck, look)
            else:
                wait.last_look, wait.next_look = look, now + SECOND_LOOK
        elif now < wait.started + self._warn_after:
            wait.next_look = min(wait.next_look, wait.started + self._warn_after)
        elif not wait.has_warned:
            self._warn_if_due(wait, look)

    def _declare_deadlock(self, stuck: set[int], look: Mapping[int, Status]) -> None:
        report = reports.deadlock(self._roster, stuck, look)
        for rank in stuck:
            missing = {
                wait.started: [p for p in reports.absentees(wait, look) if p != rank] or [rank]
                for wait in look[rank].waits
            }
            self._peers.tell([rank], "deadlock", report, missing)

    def _warn_if_due(self, wait: Work, look: Mapping[int, Status]) -> None:
        """Of the processes that wait for the same thing, the lowest rank speaks, once."""
        own = self._peers.describe(wait)
        for rank, status in look.items():
            for other in status.waits:
                is_due = other.waited >= self._warn_after - WARN_MARGIN
                is_before = rank < self._peers.rank and is_due
                if other.subject == own.subject and (other.has_warned or is_before):
                    return
        missing = self._missing(wait, look)
        unheard = missing - look.keys()
        if not unheard <= wait.unheard:  # on a crowded host one answer may just be late
            wait.unheard, wait.next_look = unheard, time.monotonic() + SECOND_LOOK
            return
        idle = [look[rank].idle if rank in look else math.inf for rank in missing]
        # A collective needs all of its absentees; a receive needs only one.
        due_in = self._warn_after - (max if wait.number else min)(idle or [0.0])
        if due_in > 0 or not missing:
            wait.next_look = min(wait.next_look, time.monotonic() + due_in + SECOND_LOOK)
        else:
            wait.has_warned = True
            reports.warn(reports.long_wait(self._roster, own, missing, look))
