"""Making each wait end in a result or a report."""

import copy
import math
import time

from rolemaker.errors import RoleMakerError
from rolemaker.health import overlay, reports, survey
from rolemaker.health.membership import Membership
from rolemaker.health.probes import Prober
from rolemaker.health.status import culprits
from rolemaker.health.work import Work
from rolemaker.profiling.recorder import Recorder
from rolemaker.roles.roster import Roster
from rolemaker.transport.messenger import Messenger

ROLL_CALL_PATIENCE = 0.6  # a StallError is due within a second of the deadline
ROLL_CALL_TURNS = 0.3  # in a large group, over which members with one deadline spread out
FAULT_PATIENCE = 5.0  # beyond the host timeout, for the news of a death that explains an MPI error


class StallDetector:
    """Checks the waits of one process for deadlines, departures, silence and deadlock."""

    def __init__(
        self,
        messenger: Messenger,
        membership: Membership,
        roster: Roster,
        recorder: Recorder,
        warn_after: float,
        host_timeout: float = math.inf,
    ) -> None:
        self._recorder = recorder
        self._fault_patience = host_timeout + FAULT_PATIENCE
        self.prober = Prober(messenger, membership, recorder)
        self.surveyor = survey.Surveyor(messenger, self.prober, roster, warn_after)
        self._messenger, self._membership, self._roster = messenger, membership, roster

    def check(self, work: Work) -> None:
        """Raise if ``work`` will never be ready, or is out of time."""
        membership, group = self._membership, work.group
        with self._messenger.lock:
            self.prober.show(work)
            self._messenger.progress()
            now = time.monotonic()
            if work.is_ready() or now < work.committed_until:
                return
            if group.is_closed:
                raise RoleMakerError(
                    f"{work.label} was waiting when this process closed the group."
                )
            if membership.has_left:  # a daemon thread at exit, which nobody wants to hear from
                return
            if work.verdict:
                raise work.verdict
            if self._messenger.broken:
                self._check_faults(work, now)
            membership.follow(group, work.peers)
            if (revocation := group.revocation) and revocation.number <= work.number:
                if now >= revocation.takes_effect:
                    raise copy.copy(revocation.error)
            elif departures := membership.ruinous_departures(work):
                if now >= max(departure.takes_effect for departure in departures.values()):
                    raise reports.departed(self._roster, work, departures, membership.continues)
            elif now < work.started + work.timeout:
                if work.is_awaited:
                    self.surveyor.advance(work)
                if work.silence_limit < math.inf:
                    self._ping(work, now)
            elif work.number:
                self._call_the_roll(work, now)
            else:
                senders = set(work.peers) - membership.left(group).keys() - {membership.rank}
                membership.overdue.update(senders)
                history = self._recorder.history()
                raise reports.message_timed_out(self._roster, work, senders or work.peers, history)

    def _check_faults(self, work: Work, now: float) -> None:
        """A transfer that failed with no death behind it would leave its wait hanging."""
        for peers, (since, error) in list(self._messenger.broken.items()):
            if not self._membership.departures.keys().isdisjoint(peers):
                del self._messenger.broken[peers]
            elif now > since + self._fault_patience:
                others = set(peers) - {self._membership.rank}
                raise reports.broken_link(self._roster, work, others, error)

    def _call_the_roll(self, work: Work, now: float) -> None:
        """Ask who is here, and name the rest. The call may still succeed meanwhile."""
        members, rank = work.group.members, self._membership.rank
        if work.probe is None:
            purpose, due = work.group.key, work.started + work.timeout
            if not overlay.is_small(len(members)):
                # One that is asking will revoke the group, unless it gets stuck itself.
                due = max(due, self.prober.asked_at.get(purpose, 0.0) + 3 * ROLL_CALL_PATIENCE)
                due += ROLL_CALL_TURNS * overlay.turn(members.index(rank), len(members))
            if now >= due:
                work.probe = self.prober.ask(members, ROLL_CALL_PATIENCE, purpose)
        elif self.prober.is_over(work.probe):
            missing = culprits(rank, self.prober.describe(work), work.probe.answers)
            if missing or now >= work.probe.closes:
                raise reports.timed_out(self._roster, work, missing, work.probe.answers)

    def _ping(self, work: Work, now: float) -> None:
        if work.probe is None:
            if now >= max(
                work.pinged_at + survey.INTERVAL, work.started + survey.FIRST_SURVEY_AFTER
            ):
                work.probe = self.prober.ask(work.peers, survey.ANSWER_TIMEOUT)
        elif self.prober.is_over(work.probe):
            silent = self.prober.silent(work.probe)
            if silent and work.pinged_at:
                work.silence += min(now - work.pinged_at, survey.INTERVAL + survey.ANSWER_TIMEOUT)
            else:
                work.silence = 0.0
            work.probe, work.pinged_at = None, now
            if work.silence > work.silence_limit:
                self._membership.overdue.update(silent)
                raise reports.silent(self._roster, work, silent)
