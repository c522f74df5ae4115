"""``on_failure="continue"``: where it is possible, and how a process hears of losses and is one."""

import os
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from rolemaker.cluster import torch
from rolemaker.errors import ConfigError
from rolemaker.health import control
from rolemaker.health.losses import LossLog
from rolemaker.health.membership import PeerState
from rolemaker.mpi import exit_note, library, lifecycle, ulfm
from rolemaker.roles.plan import Role
from rolemaker.runtime import abort
from rolemaker.runtime.context import Context
from rolemaker.settings import COORDINATOR, variable
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from rolemaker.mpi.death_watch import DeathWatch

_TIME_TO_SAY_GOODBYE = 0.5  # in which what a failing process has sent can still arrive
_USE_OUR_LAUNCHER = "Start the job with 'rolemaker launch', which leaves them running."


def check_launcher(is_formed: bool) -> None:
    """Raise if the launcher would kill the survivors."""
    if is_formed and variable(COORDINATOR):
        return
    if is_formed and torch.TORCHRUN.was_run(os.environ):
        launcher, fix = "torchrun", _USE_OUR_LAUNCHER
    elif is_formed and variable("SLURM_KILL_BAD_EXIT") not in (None, "0"):
        launcher, fix = "srun --kill-on-bad-exit", _USE_OUR_LAUNCHER
    elif is_formed or (library.is_open_mpi() and ulfm.is_on()):
        return
    elif library.is_open_mpi():
        launcher = "this launcher"
        fix = (
            "With Open MPI 5, start the job with 'mpirun --with-ft ulfm', or with "
            "'rolemaker launch --on-failure continue'."
        )
    else:
        launcher, fix = f"the launcher of {library.name()}", _USE_OUR_LAUNCHER
    raise ConfigError(
        f"on_failure is 'continue', but {launcher} kills every process when one dies. {fix}"
    )


def check_all_agree(context: Context) -> None:
    choices = [fact.continues for fact in context.connection.facts]
    if len(set(choices)) > 1:
        facts = {rank: "continue" if each else "abort" for rank, each in enumerate(choices)}
        raise ConfigError(
            f"The processes disagree on on_failure:\n{context.roster.table(facts)}\n"
            "Give all the same, as an argument or in ROLEMAKER_ON_FAILURE."
        )


def log_losses(context: Context) -> None:
    """For a job whose launcher does not."""
    log, messenger = (
        LossLog(context.messenger, context.membership, context.roster),
        context.messenger,
    )

    def review_soon() -> None:
        messenger.chores.append(log.review)  # the thread that hears of a death may not call MPI
        context.wake_monitor()

    context.membership.on_departure = review_soon


class UlfmWatch:
    """In place of a coordinator's death watch: MPI's own news, and that of this host's exits."""

    def __init__(self, context: Context) -> None:
        self._context, self._messenger = context, context.messenger
        self._topic = control.Topic(context.messenger, control.EXITS, self._handle)
        context.messenger.on_fault = self._ask_mpi
        facts, host = context.connection.facts, context.places[context.rank].host
        local = {rank: fact.pid for rank, fact in enumerate(facts) if fact.place.host == host}
        self._elsewhere = set(range(context.size)) - local.keys()
        del local[context.rank]
        if context.allows_threads:
            ulfm.watch_exits(local, self._on_local_exit)

    def _ask_mpi(self) -> None:
        for rank in self._context.connection.acknowledge_failures():
            self._note_exit(rank, may_poll=False)

    def _on_local_exit(self, rank: int) -> None:
        with self._messenger.lock:
            if self._note_exit(rank, may_poll=True):
                self._topic.tell(self._elsewhere, rank)

    def _handle(self, source: int, rank: object) -> None:
        assert isinstance(rank, int)
        self._note_exit(rank, may_poll=False)

    def _note_exit(self, rank: int, may_poll: bool) -> bool:
        """True if that is news. One that had left in good order stays so."""
        is_news = rank not in self._context.membership.ranks_in(PeerState.DEAD)
        if is_news:
            self._context.note_death(rank, "died", may_poll)
        return is_news


def fail_alone(
    status: int, reason: str, contexts: list[Context], death_watch: "DeathWatch | None"
) -> NoReturn:
    """End this process, and leave the job to go on."""
    try:
        abort.flush()
        if death_watch:
            exit_note.write_cause(reason)
            death_watch.note_failure(reason)
        for context in contexts:
            context.leave(reason, failure=reason)
            context.shutdown.begin(is_exiting=True)
        until = time.monotonic() + _TIME_TO_SAY_GOODBYE
        for context in contexts:
            backoff.wait_until(lambda: context.is_drained() or time.monotonic() > until)  # noqa: B023
        if not death_watch:
            _end_under_ulfm(status, contexts)
    finally:
        os._exit(status)


def _end_under_ulfm(status: int, contexts: list[Context]) -> None:
    """Open MPI reports a process that is killed, and gives the job the status of one that exits."""
    for context in contexts:
        lost, plan = {context.rank, *context.membership.failed}, context.roster.plan
        needed = (plan and plan.ranks(Role.WORKER)) or range(context.size)
        if lost.issuperset(needed) or (plan and plan.roles[context.rank] == Role.SERVER):
            time.sleep(abort.FORWARD_TIME)
            lifecycle.abort(status)
    os.kill(os.getpid(), signal.SIGKILL)
