"""How a process leaves its jobs: at exit, on an uncaught exception, or in a forked child."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from rolemaker.control import aborting, reports, waiting
from rolemaker.control.link import Link
from rolemaker.mpi import LEFT, runtime
from rolemaker.roster import Roster
from rolemaker.settings import COORDINATOR, Settings, variable

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from rolemaker.mpi.lifeline import Lifeline
    from rolemaker.mpi.ticket import Ticket

STALL_GRACE = 3.0  # for the absentees of a timed-out collective to leave by themselves

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_links: list[Link] = []
_is_installed = False
_lifeline: "Lifeline | None" = None  # only in a world that rolemaker formed


def open_link(settings: Settings, comm: "Intracomm", key: int) -> Link:
    """Make a link that will be ended properly, and free those that everyone has closed."""
    _install()
    if _lifeline is None and (ticket := variable(COORDINATOR)):
        _join_launcher(ticket, settings)
    alike = [link for link in _links if link.spans(comm)]

    def check_nobody_has_ended() -> None:
        for old in alike:
            old.mailbox.pump()
            if exited := set(old.peers.exited):
                raise reports.ended_before_joining(old.roster, exited)

    for old in [link for link in _links if link.refusal]:
        old.peers.retire()
        if old.is_drained():
            old.free()
            _links.remove(old)
    with contextlib.ExitStack() as stack:
        for old in alike:
            if not old.refusal:
                stack.enter_context(old.peers.connecting_anew())
        _links.append(Link(settings, comm, key, check_nobody_has_ended))
    _links[-1].peers.may_exit_early = _lifeline is not None
    return _links[-1]


def _join_launcher(ticket: str, settings: Settings) -> None:
    """Under ``rolemaker launch`` a process exits as soon as it ends, so its status is seen."""
    from mpi4py import MPI

    from rolemaker.mpi.ticket import Ticket

    runtime.mark_as_formed()
    world = MPI.COMM_WORLD
    hold_lifeline(Ticket.parse(ticket.encode()), world.rank, world.size, None, settings)


def hold_lifeline(
    ticket: "Ticket", rank: int, size: int, roster: Roster | None, settings: Settings
) -> None:
    """Hear of the others' ends. With a ``roster`` no launcher watches, so a death ends this one."""
    global _lifeline
    from rolemaker.mpi.lifeline import Lifeline

    def on_end(other: int, fate: str) -> None:
        links = [link for link in _links if other in link.world_ranks]
        if fate == LEFT:
            for link in links:
                if link.peers.is_retired:  # its last letter is lost if it crossed ours
                    link.peers.gone.add(link.world_ranks.index(other))
        elif roster and links:
            who, own = (
                links[-1].roster.name(links[-1].world_ranks.index(r)) for r in (other, rank)
            )
            aborting.on_death(who, fate, own)
        elif roster:
            aborting.on_death(roster.name(other), fate, roster.name(rank))

    _lifeline = Lifeline(ticket, rank, size, settings.host_timeout, on_end)


def lone_comm(settings: Settings) -> "Intracomm":
    """A communicator for a process that has so far done without MPI."""
    runtime.start(settings.join_timeout)
    _install()
    from mpi4py import MPI

    return MPI.COMM_SELF.Dup()


def _install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    from mpi4py import MPI

    atexit.register(_at_exit)
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, _at_exit, exitpriority=-100)  # its forked children skip atexit
    os.register_at_fork(after_in_child=_disown)
    # MPI runs this first if the program calls Finalize itself.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave_all()), None)
    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = _ending_the_job(sys.excepthook)
        with contextlib.suppress(AttributeError, ValueError, OSError):
            # An abort would lose whatever other ranks still hold in their buffers.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _disown() -> None:
    global _lifeline
    _lifeline = None
    for link in _links:
        link.refusal = "this is a forked child of a rank. Make the call in the parent"
    _links.clear()
    runtime.disown()


def _at_exit() -> None:
    if runtime.is_running():
        _leave_all()
        runtime.finalize()
    if _lifeline:
        _lifeline.end(LEFT)


def _leave_all() -> None:
    """Announce the exit, then sleep until all have left: Finalize would spin or hang."""
    aborting.flush()
    for link in _links:
        link.leave("ended")
        link.peers.retire(is_exiting=True)
    began = time.monotonic()

    def check() -> None:
        for link in _links:
            _check_stragglers(link, time.monotonic() - began)

    try:
        waiting.wait_until(
            lambda: all([link.is_drained() for link in _links]),  # noqa: C419 (each must be driven)
            check,
            _links[-1].mailbox.bells.get(_links[-1].rank) if _links else None,
        )
    except KeyboardInterrupt:
        aborting.abort(130, "was interrupted", _lifeline)
    while _links:
        _links.pop().free()


def _check_stragglers(link: Link, waited: float) -> None:
    """Others may work on for hours. Only those that a wait has given up on are a concern."""
    peers = link.peers
    staying = peers.others - peers.departures.keys()
    if (absent := peers.absentees & staying) and waited > STALL_GRACE:
        if min(peers.gone, default=link.size) < link.rank:
            time.sleep(aborting.SILENT_TIME)  # the lowest rank that has ended speaks
        aborting.say(
            "rolemaker: ending the job. A collective failed for want of "
            f"{link.roster.name(*absent)}, still running {STALL_GRACE:g} s after this rank ended."
        )
        aborting.abort(1, f"gave up on {link.roster.name(*absent)}", _lifeline)
    if (overdue := peers.overdue & staying) and waited > link.settings.warn_after:
        peers.overdue.clear()
        reports.warn(
            f"{link.roster.name(link.rank)} has ended, and the job has since waited {waited:.0f} s "
            f"for {link.roster.name(*overdue)}, who missed a message's deadline."
        )


def _ending_the_job(show: _Hook) -> _Hook:
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if runtime.is_running():
            link = next((link for link in reversed(_links) if not link.peers.is_retired), None)
            aborting.on_uncaught(error, lambda: show(kind, error, trace), link, _lifeline)
        else:
            show(kind, error, trace)

    return hook
