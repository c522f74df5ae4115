"""Under Open MPI's fault tolerance, what ``rolemaker launch`` would otherwise do for the job."""

import contextlib
import os
import signal
import threading
from typing import NoReturn

from rolemaker.health import control
from rolemaker.health.membership import PeerState
from rolemaker.mpi import ulfm
from rolemaker.roles.plan import Role
from rolemaker.runtime import abort
from rolemaker.runtime.context import Context

# Seconds for all to hear that the job ends, or they would log the first exit as a loss.
_TIME_TO_HEAR = 0.25


class UlfmWatch:
    """Stands in for the coordinator's death watch, using MPI's reports and this host's exits."""

    def __init__(self, context: Context) -> None:
        self.context, self._messenger = context, context.messenger
        self._end_status: int | None = None  # set once the whole job is ending
        self._exit_lock = threading.RLock()
        self._stops = control.Topic(context.messenger, control.STOPS, self._stop_self)
        context.messenger.on_fault = self._ask_mpi
        facts, host = context.connection.facts, context.places[context.rank].host
        local = {rank: fact.pid for rank, fact in enumerate(facts) if fact.place.host == host}
        del local[context.rank]
        self._local = ulfm.LocalRanks(local)
        if context.allows_threads:
            self._local.watch_exits(self._note_exit)

    @property
    def _is_ending(self) -> bool:
        """If so, deaths are no longer losses."""
        return self._end_status is not None

    def _ask_mpi(self) -> None:
        for rank in self.context.connection.acknowledge_failures():
            self._note_exit(rank, may_poll=False)

    def _note_exit(self, rank: int, may_poll: bool = True) -> None:
        """Record a death. A process that had already left in good order does not count as lost."""
        with self._messenger.lock:
            if not (self._is_ending or rank in self.context.membership.ranks_in(PeerState.DEAD)):
                self.context.note_death(rank, "died", may_poll)

    # Ending. Open MPI reports a process that is killed, and gives the job the status of the last
    # one to exit with a failure. Its MPI_Abort may leave the others running, or give status 0.

    def end_job(self, status: int) -> NoReturn:
        """Tell the others to stop, and exit. If the job is already ending, its status stands."""
        self._claim_exit()
        try:
            abort.flush()
            with self._messenger.lock:
                if not self._is_ending:
                    self._end_status = status
                    self._stops.tell(set(range(self.context.size)) - {self.context.rank}, status)
                    with contextlib.suppress(OSError):  # the failure may be a lack of descriptors
                        self._local.kill_after(ulfm.GRACE)  # they may be stopped, or stuck
            abort.listen_for(self.context, 2 * _TIME_TO_HEAR)
        finally:
            os._exit(self._end_status or status)

    def _stop_self(self, source: int, status: object) -> None:
        """End this process, with SIGTERM first as a launcher would, so that servers may save."""
        assert isinstance(status, int)
        if self._is_ending:
            return
        self._end_status = status
        for delay, number in ((_TIME_TO_HEAR, signal.SIGTERM), (ulfm.GRACE, signal.SIGKILL)):
            timer = threading.Timer(delay, os.kill, (os.getpid(), number))
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread as it exits
                timer.start()

    def _claim_exit(self) -> None:
        """The first thread to call this decides how the process ends. Any other waits for good."""
        self._exit_lock.acquire()

    def end_as_lost(self, status: int) -> None:
        self._claim_exit()
        if self.context.membership.has_left_in_good_order:  # the others would then ignore its death
            os._exit(self._end_status or status)
        if self._fatal_loss({self.context.rank}):
            self.end_job(status)
        os.kill(os.getpid(), signal.SIGKILL)

    def are_others_at_work(self) -> bool:
        """Whether this process must stay for others, so that somebody is left to judge the job."""
        self._messenger.progress()
        if not self._is_ending:
            return bool(self.context.membership.others_at_work())
        for rank in self._local.exited() - self.context.membership.ranks_in(PeerState.DEAD):
            self.context.note_death(rank, "was stopped")  # or the goodbye would wait for it
        return False

    def judge_job(self, is_status_hidden: bool) -> None:
        """List the losses, and exit with 1 if the job could not do without them."""
        self._claim_exit()
        if self._end_status and is_status_hidden:  # which could replace the job's
            abort.flush()
            os._exit(self._end_status)
        if self._is_ending:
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
