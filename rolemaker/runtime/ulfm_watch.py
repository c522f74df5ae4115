"""Under Open MPI's fault tolerance, what ``rolemaker launch`` would otherwise do for the job."""

import os
import signal
import threading
import time
from typing import NoReturn

from rolemaker.health import control
from rolemaker.health.membership import PeerState
from rolemaker.mpi import ulfm
from rolemaker.roles.plan import Role
from rolemaker.runtime import abort
from rolemaker.runtime.context import Context
from rolemaker.transport import backoff

# Seconds for all to hear that the job ends, or they would log the first exit as a loss.
_TIME_TO_HEAR = 0.25
_GRACE = 10.0  # between SIGTERM and SIGKILL, as by default in rolemaker launch


class UlfmWatch:
    """Stands in for the coordinator's death watch, using MPI's reports and this host's exits."""

    def __init__(self, context: Context) -> None:
        self.context, self._messenger = context, context.messenger
        self._enders: set[int] = set()  # once a rank ends the job, deaths are no longer losses
        self._verdict = threading.RLock()  # keeps other threads from exiting while one ends the job
        self._stops = control.Topic(
            context.messenger, control.STOPS, lambda source, _: self._enders.add(source)
        )
        context.messenger.on_fault = self._ask_mpi
        facts, host = context.connection.facts, context.places[context.rank].host
        local = {rank: fact.pid for rank, fact in enumerate(facts) if fact.place.host == host}
        del local[context.rank]
        self._local = ulfm.LocalRanks(local)
        if context.allows_threads:
            self._local.watch_exits(self._note_exit)

    def _ask_mpi(self) -> None:
        for rank in self.context.connection.acknowledge_failures():
            self._note_exit(rank, may_poll=False)

    def _note_exit(self, rank: int, may_poll: bool = True) -> None:
        """Record a death. A process that had already left in good order does not count as lost."""
        with self._messenger.lock:
            if not (self._enders or rank in self.context.membership.ranks_in(PeerState.DEAD)):
                self.context.note_death(rank, "died", may_poll)

    # Ending. Open MPI reports a process that is killed, and gives the job the status of one that
    # exits. Its MPI_Abort may leave the others running, or give the job status 0.

    def end_job(self, status: int) -> NoReturn:
        """Stop the others, and exit last. Of those that ask at once, the lowest rank does so."""
        context, rank = self.context, self.context.rank
        with self._verdict:
            try:
                abort.flush()
                with self._messenger.lock:
                    self._messenger.progress()
                    if self._enders:
                        os._exit(status)
                    self._enders.add(rank)
                    self._stops.tell(set(range(context.size)) - {rank}, None)
                abort.listen_for(context, _TIME_TO_HEAR)
                if rank == min(self._enders):
                    self._stop_others()
            finally:
                os._exit(status)

    def _stop_others(self) -> None:
        """SIGTERM comes first, as from a launcher, so that servers may save."""

        def remaining() -> set[int]:
            return self._local.running() - self._enders

        for number in (signal.SIGTERM, signal.SIGCONT):
            self._local.send_signal(remaining(), number)
        until = time.monotonic() + _GRACE
        try:
            backoff.wait_until(
                lambda: not remaining() or time.monotonic() > until, messenger=self._messenger
            )
        finally:
            self._local.send_signal(remaining(), signal.SIGKILL)

    def end_as_lost(self, status: int) -> None:
        self._verdict.acquire()
        if self.context.membership.has_left_in_good_order:  # the others would then ignore its death
            os._exit(status)
        if self._fatal_loss({self.context.rank}):
            self.end_job(status)
        os.kill(os.getpid(), signal.SIGKILL)

    def are_others_at_work(self) -> bool:
        """Whether this process must stay for others, so that somebody is left to judge the job."""
        self._messenger.progress()
        if not self._enders:
            return bool(self.context.membership.others_at_work())
        for rank in self._local.exited() - self.context.membership.ranks_in(PeerState.DEAD):
            self.context.note_death(rank, "was stopped")  # or the goodbye would wait for it
        return False

    def judge_job(self) -> None:
        """List the losses, and exit with 1 if the job could not do without them."""
        self._verdict.acquire()
        if self._enders:
            return
        context, loss = self.context, self._fatal_loss(set())
        failed = context.membership.failed
        if failed and context.rank == min(set(range(context.size)) - failed.keys(), default=None):
            verdict = f"failed, since {loss}" if loss else "finished without"
            abort.say(f"rolemaker: the job {verdict}:\n{context.roster.table(failed)}")
        if loss:
            abort.flush()
            os._exit(1)

    def _fatal_loss(self, also_lost: set[int]) -> str:
        roster, lost = self.context.roster, also_lost.union(self.context.failed())
        if roster.plan and (servers := lost.intersection(roster.plan.ranks(Role.SERVER))):
            return f"it lost {roster.name(*servers)}"
        needed = (roster.plan and roster.plan.ranks(Role.WORKER)) or range(self.context.size)
        return "no worker is left" if lost.issuperset(needed) else ""
