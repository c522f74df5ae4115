"""``on_failure="continue"``: checking that it is possible, logging losses, and failing alone."""

import os
import time
from typing import TYPE_CHECKING, NoReturn

from rolemaker._util import compiled
from rolemaker.cluster import torch
from rolemaker.errors import ConfigError
from rolemaker.health.losses import LossLog
from rolemaker.mpi import exit_note, library, lifecycle, ulfm
from rolemaker.runtime import abort
from rolemaker.runtime.context import Context
from rolemaker.runtime.ulfm_watch import UlfmWatch
from rolemaker.settings import COORDINATOR, continues, variable
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from rolemaker.mpi.death_watch import DeathWatch

_TIME_TO_SAY_GOODBYE = 0.5  # seconds for a failing process's last messages to arrive
_USE_OUR_LAUNCHER = "Start the job with 'rolemaker launch', which leaves them running."


def check_library() -> None:
    """Refuse MPICH before 4.3: 3.4 hung and 4.0 crashed when a peer died in mid-transfer."""
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    if vendor == "MPICH" and version < (4, 3):
        raise ConfigError(
            f"on_failure is 'continue', but {library.name()} cannot be relied on once a process "
            "has died. Use MPICH 4.3 or newer ('pip install mpich')."
        )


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


def check_spans_world(size: int) -> None:
    """Under ULFM a role maker ends the job itself, and it can reach only its own members."""
    if size < (world := lifecycle.running_size()):
        raise ConfigError(
            f"on_failure is 'continue', but comm has only {size} of the job's {world} processes, "
            "and under Open MPI a failure could not end the rest. Make one role maker for all, "
            "and use job.world.split()."
        )


def check_abort_is_possible() -> None:
    if ulfm.is_on() and continues(None):
        raise ConfigError(
            "on_failure is 'abort' in the script, but the job was started with 'continue', and "
            "Open MPI cannot then end it when a process dies. Drop one of the two."
        )


def check_all_agree(context: Context) -> None:
    choices = [fact.continues for fact in context.connection.facts]
    if len(set(choices)) > 1:
        facts = {rank: "continue" if each else "abort" for rank, each in enumerate(choices)}
        raise ConfigError(
            f"The processes disagree on on_failure:\n{context.roster.table(facts)}\n"
            "Give all the same, as an argument or in ROLEMAKER_ON_FAILURE."
        )


def check_finalize_is_skipped() -> None:
    """MPI_Finalize can hang after a loss, and mpi4py settles at import whether it calls that."""
    from mpi4py import rc

    if rc.initialize if rc.finalize is None else rc.finalize:
        raise ConfigError(
            "on_failure is 'continue', but mpi4py would call MPI_Finalize at exit, where Open MPI "
            "can hang after a loss. Import mpi4py.MPI only after rolemaker.init(), or set "
            "MPI4PY_RC_FINALIZE=0."
        )


def check_hosts_under_ulfm(context: Context) -> None:
    """Over TCP, Open MPI 5.0 can hang after a death, or report living processes as dead."""
    if len({place.host for place in context.places}) > 1:
        raise ConfigError(
            "on_failure is 'continue', but Open MPI can outlive a process only on one host. "
            "Use MPICH ('pip install mpich'), and start each node with 'rolemaker launch'."
        )


def guard_failed_sends() -> None:
    """Keep MPICH from crashing in a send to a dead process; see ``csrc/mpich_guard.c``."""
    if compiled.core:
        compiled.core.guard_failed_sends()


def log_losses(context: Context) -> None:
    """Log each lost process, in a job whose launcher does not."""
    messenger = context.messenger
    log = LossLog(messenger, context.membership, context.roster)

    def review_soon() -> None:
        messenger.chores.append(log.review)  # the thread that hears of a death may not call MPI
        context.wake_monitor()

    context.membership.on_departure = review_soon


def fail_alone(
    status: int, reason: str, contexts: list[Context], watch: "DeathWatch | UlfmWatch"
) -> NoReturn:
    """End this process, and leave the job to go on."""
    try:
        abort.flush()
        if not isinstance(watch, UlfmWatch):
            exit_note.write_cause(reason)
            watch.note_failure(reason)
        for context in contexts:
            context.leave(reason, failure=reason)
            if context.collector:
                context.collector.hand_over()
            context.shutdown.begin(is_exiting=True)
        until = time.monotonic() + _TIME_TO_SAY_GOODBYE
        for context in contexts:
            backoff.wait_until(lambda: context.is_drained() or time.monotonic() > until)  # noqa: B023
        if isinstance(watch, UlfmWatch):
            watch.end_as_lost(status)
    finally:
        os._exit(status)
