"""How a process leaves its jobs: at exit, on an uncaught exception, or in a forked child."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from rolemaker.errors import ConfigError
from rolemaker.health import exit_status, reports
from rolemaker.health.membership import PeerState
from rolemaker.health.work import Work
from rolemaker.mpi import ABORTED, LEFT, exit_note, lifecycle, ulfm
from rolemaker.roles.roster import Roster
from rolemaker.runtime import abort, last_at_exit, survival
from rolemaker.runtime.connection import Connection
from rolemaker.runtime.context import Context
from rolemaker.runtime.ulfm_watch import UlfmWatch
from rolemaker.settings import COORDINATOR, Settings, variable
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from rolemaker.mpi.death_watch import DeathWatch
    from rolemaker.mpi.ticket import Ticket

STALL_GRACE = 3.0  # for the absentees of a timed-out collective to leave by themselves

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_contexts: list[Context] = []
_lone_contexts: list[Context] = []  # without MPI, and with a profile to write
_is_installed = False
_death_watch: "DeathWatch | None" = None  # only in a world that rolemaker formed
_ulfm_watch: UlfmWatch | None = None  # its stand-in under Open MPI, of the latest context
# Whether this process outlives others, and whether they outlive it. Both begin at connecting.
_outlives = _is_expendable = False


def open_context(settings: Settings, comm: "Intracomm", key: int) -> Context:
    """Make a context that will be ended properly, and free those that everyone has closed."""
    global _ulfm_watch
    _install()
    if _death_watch is None and (ticket := variable(COORDINATOR)):
        _join_launcher(ticket, settings)
    if continues := settings.continues and comm.size > 1:
        survival.check_launcher(_death_watch is not None)
        survival.check_library()
        if not _death_watch:
            survival.check_spans_world(comm.size)
    elif comm.size > 1:
        survival.check_abort_is_possible()
    alike = [context for context in _contexts if context.spans(comm)]

    def check_nobody_has_ended() -> None:
        for old in alike:
            old.messenger.progress()
            if exited := old.shutdown.exited | (old.messenger.dead if old.continues else set()):
                raise reports.ended_before_joining(old.roster, exited)

    for old in [context for context in _contexts if context.refusal]:
        if old.collector and not old.collector.advance():
            continue
        old.shutdown.begin(is_exiting=False)
        if old.is_drained():
            old.free()
            _contexts.remove(old)
    with contextlib.ExitStack() as stack:
        for old in alike:
            if not old.refusal:
                stack.enter_context(old.connecting_anew())
        connection = Connection(may_exit_early=continues or _death_watch is not None)
        connection.join(settings, comm, key, check_nobody_has_ended)
    _contexts.append(context := Context(settings, connection))
    try:
        if continues and _death_watch:
            survival.guard_failed_sends()
        elif continues:
            _ulfm_watch = UlfmWatch(context)
            survival.check_hosts_under_ulfm(context)
            survival.check_finalize_is_skipped()
        survival.check_all_agree(context)
    except ConfigError:
        context.leave("could not connect")
        raise
    return context


def prepare_profile(context: Context, gather: Callable[[Any], list[Any]]) -> None:
    """If a table or a trace is wanted at the end. A collective, for which ``gather`` serves."""
    if context.profile.is_wanted:
        from rolemaker.runtime.collector import Collector  # most jobs need none of its imports

        context.collector = Collector(context, gather)
        if context not in _contexts:
            _watch_lone_contexts()
            _lone_contexts[:] = [*(each for each in _lone_contexts if not each.refusal), context]


@functools.cache
def _watch_lone_contexts() -> None:
    """A process that runs alone has no MPI to end, but may have a profile to write."""

    def leave() -> None:
        for context in _lone_contexts:
            context.leave("ended")

    def disown() -> None:
        while _lone_contexts:
            _lone_contexts[-1].recorder.close()
            _lone_contexts.pop().collector = None

    last_at_exit.register(leave)
    os.register_at_fork(after_in_child=disown)


def note_connected(context: Context) -> None:
    """From now on a failure ends the job unless every open role maker chose to continue."""
    global _outlives, _is_expendable
    if context.size == 1:
        return
    _outlives = all(each.continues for each in _open() if each.size > 1)
    if context.continues:
        if not (variable(COORDINATOR) or any(each.membership.on_departure for each in _open())):
            survival.log_losses(context)
        if not _death_watch:
            lifecycle.skip_finalize()
        # Nobody may go on, and perhaps die, while another is in an MPI call that would then hang.
        group = context.membership.group("connected")
        group.name, group.members = "job", tuple(range(context.size))
        context.agree_on_survivors(Work(group, "connect", context.settings.join_timeout))
    if _outlives or _is_expendable:
        assert context.roster.plan
        roles = dict(zip(context.world_ranks, context.roster.plan.roles, strict=True))
        by_world_rank = [roles.get(rank, "other") for rank in range(lifecycle.running_size())]
        exit_note.write_roles(by_world_rank if _outlives else [])
    _is_expendable = _outlives


def _open() -> list[Context]:
    return [context for context in _contexts if not context.refusal]


def _join_launcher(ticket: str, settings: Settings) -> None:
    """Under ``rolemaker launch`` a process exits as soon as it ends, so its status is seen."""
    from mpi4py import MPI

    from rolemaker.mpi.ticket import Ticket

    lifecycle.mark_as_formed()
    world = MPI.COMM_WORLD
    watch_for_deaths(Ticket.parse(ticket.encode()), world.rank, world.size, None, settings)


def watch_for_deaths(
    ticket: "Ticket", rank: int, size: int, roster: Roster | None, settings: Settings
) -> None:
    """Hear of the others' ends. With a ``roster`` no launcher watches, so this process must end
    itself if the job is over."""
    global _death_watch
    from rolemaker.mpi.death_watch import DeathWatch

    def name(world_rank: int) -> str:
        for context in reversed(_contexts):
            if world_rank in context.world_ranks:
                return context.roster.name(context.world_ranks.index(world_rank))
        return (roster or Roster(())).name(world_rank)

    def on_end(other: int, reason: str) -> None:
        is_aborted = reason.startswith(ABORTED)
        if roster and reason != LEFT and (is_aborted or not _outlives):
            abort.on_death(name(other), reason, name(rank))
        for context in [each for each in _contexts if other in each.world_ranks]:
            index = context.world_ranks.index(other)
            if reason == LEFT:
                context.shutdown.note_exit(index)
            elif not context.continues:
                context.note_death(index, "exited without leaving the job", may_poll=False)
            elif not is_aborted:  # then the launcher is about to stop this process
                context.note_death(index, reason)

    def on_cut_off(owner: int, reason: str, had_ended: bool) -> None:
        if _outlives:  # the others may be going on without this process
            who = f"the job's coordinator, on the host of {name(owner)},"
            abort.on_death(who, "is out of reach" if reason == "died" else reason, name(rank))
        elif not (had_ended and reason == "died"):  # a platform may clear up after the owner
            on_end(owner, reason)

    _death_watch = DeathWatch(ticket, rank, size, settings.host_timeout, on_end, on_cut_off)


def lone_comm(settings: Settings) -> "Intracomm":
    """A communicator for a process that has so far done without MPI."""
    lifecycle.start(settings.join_timeout)
    _install()
    from mpi4py import MPI

    return MPI.COMM_SELF.Dup()


def _install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    from mpi4py import MPI

    last_at_exit.register(_at_exit)  # the program's own handlers may still make calls
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, _at_exit, exitpriority=-100)  # its forked children skip atexit
    os.register_at_fork(after_in_child=_disown)
    # MPI runs this first if the program calls Finalize itself.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave_all()), None)
    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = _ending_the_job(sys.excepthook)
        exit_status.watch(_on_failing_exit)
        # An abort would lose whatever other ranks still hold in their buffers. Half a line is
        # held back, or mpirun would mix it with others; rolemaker launch keeps them apart.
        keeps_half_lines = bool(variable(COORDINATOR))
        with contextlib.suppress(AttributeError, ValueError, OSError):
            sys.stdout.reconfigure(line_buffering=True, write_through=keeps_half_lines)  # type: ignore[union-attr]


def _disown() -> None:
    global _death_watch, _ulfm_watch, _outlives, _is_expendable
    _death_watch, _ulfm_watch, _outlives, _is_expendable = None, None, False, False
    for context in _contexts:
        context.disown()
    _contexts.clear()
    lifecycle.disown()
    ulfm.disown()


def _at_exit() -> None:
    is_status_hidden = exit_status.finish()
    if lifecycle.is_running():
        abort.tell_launcher(getattr(sys, "last_value", None))  # if another hook replaced ours
        _leave_all(is_status_hidden and not (_death_watch or _outlives))
        if _ulfm_watch:
            _ulfm_watch.judge_job(is_status_hidden)
        lifecycle.finalize()
    if _death_watch:
        _death_watch.end(LEFT)


def _leave_all(is_status_hidden: bool = False) -> None:
    """Announce the exit, then sleep until all have left: Finalize would spin or hang."""
    abort.flush()
    try:
        for context in _contexts:
            context.finish_requests()
    except KeyboardInterrupt:
        _end(130, "was interrupted")
    for context in _contexts:
        context.leave("ended")
        context.membership.follow_absentees()
    began, messenger = time.monotonic(), _contexts[-1].messenger if _contexts else None

    def is_over() -> bool:
        if _ulfm_watch and _ulfm_watch.context in _contexts and _ulfm_watch.are_others_at_work():
            return False
        collectors = [context.collector for context in _contexts if context.collector]
        if not all([each.advance() for each in collectors]):  # noqa: C419 (advance each)
            return False
        for context in _contexts:
            context.shutdown.begin(is_exiting=True)
        return all([context.is_drained() for context in _contexts])  # noqa: C419 (each must be driven)

    def check() -> None:
        nonlocal is_status_hidden
        waited = time.monotonic() - began
        for context in _contexts:
            _check_absentees(context, waited)
            if is_status_hidden and waited > context.settings.warn_after:
                is_status_hidden = not _warn_of_hidden_status(context, waited)

    try:
        backoff.wait_until(
            is_over,
            check,
            messenger,
            bell=messenger.bells.get(messenger.rank) if messenger else None,
            will_ring=False,
        )
    except KeyboardInterrupt:
        _end(130, "was interrupted")
    while _contexts:
        _contexts.pop().free()


def _check_absentees(context: Context, waited: float) -> None:
    """Others may work on for hours. Only those that a wait has given up on are a concern."""
    membership = context.membership
    if (absent := membership.staying_absentees()) and waited > STALL_GRACE:
        if min(membership.ranks_in(PeerState.FINALIZED), default=context.size) < context.rank:
            time.sleep(abort.SILENT_TIME)  # the lowest rank that has ended speaks
        abort.say(
            "rolemaker: ending the job. A collective failed for want of "
            f"{context.roster.name(*absent)}, still running {STALL_GRACE:g} s after this rank "
            "ended."
        )
        _abort(1, f"gave up on {context.roster.name(*absent)}", _outlives)
    overdue = membership.overdue - membership.departures.keys()
    if overdue and waited > context.settings.warn_after:
        membership.overdue.clear()
        reports.warn(
            f"{context.roster.name(context.rank)} has ended, and the job has since waited "
            f"{waited:.0f} s for {context.roster.name(*overdue)}, who missed a message's "
            "deadline."
        )


def _warn_of_hidden_status(context: Context, waited: float) -> bool:
    """If this rank has failed, the others may be waiting for it in a call that is not ours."""
    running = context.membership.others_at_work()
    if running:
        is_known = running <= context.membership.neighbours  # only those say when they end
        reports.warn(
            f"{context.roster.name(context.rank)} has ended with a status that Python does not "
            f"reveal, and has waited {waited:.0f} s for "
            f"{context.roster.name(*running) if is_known else 'the others'} to end. "
            "To have a failure end the job, write 'status = main()' and then 'sys.exit(status)'."
        )
    return bool(running)


def _live_context() -> Context | None:
    """Through which to agree on who reports the job's end. None if the job goes on."""
    live = (context for context in reversed(_contexts) if not context.shutdown.has_begun)
    return None if _is_expendable else next(live, None)


def _write_profiles() -> None:
    """The job is about to be aborted, and nothing may keep it from that."""
    for context in [*_contexts, *_lone_contexts]:
        if context.collector:
            with contextlib.suppress(BaseException):
                context.collector.write()


def _end(status: int, reason: str) -> NoReturn:
    """This process has failed."""
    if _is_expendable and (watch := _death_watch or _ulfm_watch):
        survival.fail_alone(status, reason, _contexts, watch)
    _abort(status, reason, _outlives)


def _abort(status: int, reason: str, overrules: bool) -> NoReturn:
    _write_profiles()
    if _ulfm_watch and _ulfm_watch.context in _contexts:
        _ulfm_watch.end_job(status)
    abort.abort(status, reason, _death_watch, overrules)


def abort_job(context: Context | None, message: str, status: int) -> NoReturn:
    try:
        abort.flush()
        _write_profiles()
        who = context.roster.name(context.rank) if context else "this process"
        abort.say(f"rolemaker: {who} {ABORTED}: {message}")
    finally:
        _abort(status, message, overrules=True)


def _on_failing_exit(status: int, error: SystemExit) -> None:
    if lifecycle.is_running():
        abort.on_exit(status, error, _live_context(), _write_profiles, _end)


def _ending_the_job(show: _Hook) -> _Hook:
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if lifecycle.is_running():
            show_error = functools.partial(show, kind, error, trace)
            abort.on_uncaught(error, show_error, _live_context(), _write_profiles, _end)
        else:
            show(kind, error, trace)

    return hook
