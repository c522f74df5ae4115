"""A job of any size in one process: the real messenger and failure detector, on a simulated clock.

Each rank acts once in a tick, so a message takes up to a tick to be read, as by a rank that sleeps.
"""

import contextlib
import math
import random
import time
from unittest import mock

from rolemaker.errors import RoleMakerError
from rolemaker.health import reports, threads
from rolemaker.health.membership import Membership
from rolemaker.health.shutdown import Shutdown
from rolemaker.health.stalls import StallDetector
from rolemaker.health.work import Work
from rolemaker.profiling.recorder import Recorder
from rolemaker.roles.roster import Roster
from rolemaker.transport.messenger import Messenger
from rolemaker.transport.wire import MemoryNetwork

TICK = 0.05
_RECORDER = Recorder()  # these ranks record no calls, so one serves all


class Rank:
    def __init__(self, wire, everyone, warn_after):
        self.rank, self.is_stopped = wire.rank, False
        self.messenger = Messenger(wire, {})
        self.membership = Membership(self.messenger)
        self.shutdown = Shutdown(self.messenger, self.membership, may_exit_early=False)
        self.stalls = StallDetector(
            self.messenger, self.membership, Roster(()), _RECORDER, warn_after
        )
        self.work = self.error = None
        self._everyone = everyone

    def group(self, name):
        group = self.membership.group(name)
        group.name, group.members = name, self._everyone
        return group

    def enter_barrier(self, name="world", timeout=math.inf):
        """Of a barrier that never ends, only the wait for the next rank is simulated."""
        group = self.group(name)
        group.entered += 1
        self._wait(
            Work(group, "barrier", timeout, group.entered), (self.rank + 1) % len(group.members)
        )

    def receive(self, source):
        self._wait(Work(self.group("world"), "recv", math.inf), source)

    def leave(self):
        self.membership.leave(None, "ended")
        self.shutdown.begin(is_exiting=True)

    def _wait(self, work, peer):
        work.is_ready, work.peers, work.is_waiting, work.line = bool, (peer,), True, "job.py:1"
        self.work = work

    def act(self):
        self.messenger.progress()
        if work := self.work:
            try:
                self.stalls.check(work)
            except RoleMakerError as error:
                self.work, self.error, work.is_waiting = None, error, False
                if work.number:
                    self.membership.revoke(work.group, work.number, error, 0.0)


class Job:
    def __init__(self, size, warn_after):
        self.now, self.warnings = 1000.0, []
        self.network = MemoryNetwork(size)
        self._size, self._warn_after, self._random = size, warn_after, random.Random(0)

    def start(self):
        everyone = tuple(range(self._size))
        self.ranks = [Rank(wire, everyone, self._warn_after) for wire in self.network.wires]

    def run(self, seconds, until=bool):
        """Returns the seconds that passed."""
        began, order = self.now, list(self.ranks)
        while self.now < began + seconds and not until():
            self._random.shuffle(order)
            for rank in order:
                self.now += TICK / len(order)
                if not rank.is_stopped:
                    rank.act()
        return self.now - began


@contextlib.contextmanager
def job(size, warn_after=60.0):
    made = Job(size, warn_after)
    with (
        mock.patch.object(time, "monotonic", lambda: made.now),
        mock.patch.object(threads, "active_threads", dict),  # so a rank that waits does only that
        mock.patch.object(threads, "user_threads", dict),
        mock.patch.object(reports, "warn", made.warnings.append),
    ):
        made.start()
        yield made


# Each of these checks the outcome, and gives the messages sent and the seconds taken.


def one_late_rank(size):
    """For 10 s, with a warning due after 3."""
    with job(size, warn_after=3.0) as simulated:
        for rank in simulated.ranks[1:]:
            rank.enter_barrier()
        seconds = simulated.run(10, until=lambda: simulated.warnings)
        simulated.run(10 - seconds)
    (warning,) = simulated.warnings
    assert "s for\n  rank 0  running" in warning
    return simulated.network.packets, seconds


def deadline_with_a_stopped_rank(size):
    with job(size) as simulated:
        stopped, *others = simulated.ranks
        stopped.is_stopped = True
        for rank in others:
            rank.enter_barrier(timeout=1.0)
        seconds = simulated.run(10, until=lambda: all(rank.error for rank in others))
    assert {tuple(rank.error.missing) for rank in others} == {(0,)}
    return simulated.network.packets, seconds


def deadlock(size):
    with job(size) as simulated:
        odd = size // 3
        for rank in simulated.ranks:
            rank.enter_barrier("other" if rank.rank == odd else "world")
        seconds = simulated.run(10, until=lambda: all(rank.error for rank in simulated.ranks))
    for rank in simulated.ranks:
        assert str(rank.error).startswith(
            f"deadlock: these processes wait for each other\n  rank {odd} "
        )
        assert rank.rank == odd or rank.error.missing == [odd]
    assert len(simulated.ranks[odd].error.missing) == size - 1
    return simulated.network.packets, seconds


def one_leaves_a_barrier(size):
    with job(size) as simulated:
        first, *others = simulated.ranks
        first.leave()
        for rank in others:
            rank.enter_barrier()
        seconds = simulated.run(10, until=lambda: all(rank.error for rank in others))
    assert {tuple(rank.error.missing) for rank in others} == {(0,)}
    return simulated.network.packets, seconds


def all_leave(size):
    """A sixteenth of them in each tick."""
    with job(size) as simulated:
        ranks = simulated.ranks
        for turn in range(16):
            assert not any(rank.shutdown.is_complete() for rank in ranks)
            for rank in ranks[turn::16]:
                rank.leave()
            simulated.run(TICK / 2 * (turn < 15))
        seconds = simulated.run(10, until=lambda: all(r.shutdown.is_complete() for r in ranks))
        packets = simulated.network.packets
        assert all(rank.shutdown.is_complete() for rank in ranks)
        assert not any(wire.unmatched for wire in simulated.network.wires)
        simulated.run(TICK)
    assert simulated.network.packets == packets
    return packets, seconds


def all_fail_alike(size):
    with job(size) as simulated:
        began, undecided, claimants = simulated.now, set(simulated.ranks), []
        while undecided:
            for rank in [
                r for r in undecided if simulated.now >= began + r.membership.claim_delay()
            ]:
                undecided.remove(rank)
                if not rank.membership.failures:
                    rank.membership.claim_failure("ZeroDivisionError")
                    claimants.append(rank)
            simulated.run(TICK / 2)
        seconds = simulated.now - began
    speakers = [r for r in claimants if min(r.membership.failures, default=size) > r.rank]
    assert len(speakers) == 1
    return simulated.network.packets, seconds


SCENARIOS = [
    one_late_rank,
    deadline_with_a_stopped_rank,
    deadlock,
    one_leaves_a_barrier,
    all_leave,
    all_fail_alike,
]
