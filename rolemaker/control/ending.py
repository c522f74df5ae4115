"""How a process leaves its jobs: at exit, on an uncaught exception, or in a forked child."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from rolemaker.control import frames, reports, waiting
from rolemaker.control.link import Link
from rolemaker.errors import RoleMakerError
from rolemaker.mpi import runtime
from rolemaker.roster import Roster
from rolemaker.settings import Settings, variable

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from rolemaker.mpi.bootstrap import Lifeline, Ticket

STALL_GRACE = 3.0  # for the absentees of a timed-out collective to leave by themselves
CLAIM_TIME = 0.25  # to hear of ranks that fail at the same moment
FORWARD_TIME = 0.2  # for the launcher to forward what was printed before it kills everyone
_LEFT = "left"  # the fate of a process that ended in good order
SILENT_TIME = 3.0  # for the rank that shows the error to end the job

_links: list[Link] = []
_is_installed = False
_lifeline: "Lifeline | None" = None  # only in a world that rolemaker formed


def open_link(settings: Settings, comm: "Intracomm", key: int) -> Link:
    """Make a link that will be ended properly, and free those that everyone has closed."""
    _install()
    if _lifeline is None and (ticket := variable("ROLEMAKER_COORDINATOR")):
        _join_launcher(ticket, settings)
    for old in [link for link in _links if link.refusal]:
        old.peers.retire()
        if old.is_drained():
            old.free()
            _links.remove(old)
    with contextlib.ExitStack() as stack:
        for old in _links:
            if not old.refusal and old.spans(comm):
                stack.enter_context(old.peers.connecting_anew())
        _links.append(Link(settings, comm, key))
    _links[-1].peers.may_exit_early = _lifeline is not None
    return _links[-1]


def _join_launcher(ticket: str, settings: Settings) -> None:
    """Under ``rolemaker launch`` a process exits as soon as it ends, so its status is seen."""
    from mpi4py import MPI

    from rolemaker.mpi.bootstrap import Ticket

    runtime.mark_as_formed()
    hold_lifeline(Ticket.parse(ticket.encode()), MPI.COMM_WORLD.rank, None, settings)


def hold_lifeline(ticket: "Ticket", rank: int, roster: Roster | None, settings: Settings) -> None:
    """Hear of the others' ends. With a ``roster`` no launcher watches, so a death ends this one."""
    global _lifeline
    from rolemaker.mpi.bootstrap import Lifeline

    def on_end(other: int, fate: str) -> None:
        links = [link for link in _links if other in link.world_ranks]
        if fate == _LEFT:
            for link in links:  # its last letter is lost if it crossed ours
                link.peers.gone |= (
                    {link.world_ranks.index(other)} if link.peers.is_retired else set()
                )
        if fate == _LEFT or roster is None:
            return
        names = [roster.name(each) for each in (other, rank)]
        if links:
            names = [
                links[-1].roster.name(links[-1].world_ranks.index(each)) for each in (other, rank)
            ]
        try:
            _say(f"rolemaker.PeerError: {names[0]} {fate}, so {names[1]} ends too.")
            _flush()
            runtime.unlink_mpich_files()
        finally:
            os._exit(1)

    _lifeline = Lifeline(ticket, rank, settings.host_timeout, on_end)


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
        _lifeline.announce(_LEFT)


def _leave_all() -> None:
    """Announce the exit, then sleep until all have left: Finalize would spin or hang."""
    _flush()
    for link in _links:
        link.leave("ended")
        link.peers.retire()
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
        _abort(130, "was interrupted")
    while _links:
        _links.pop().free()


def _check_stragglers(link: Link, waited: float) -> None:
    """Others may work on for hours. Only those that a wait has given up on are a concern."""
    peers = link.peers
    staying = peers.others - peers.departures.keys()
    if (absent := peers.absentees & staying) and waited > STALL_GRACE:
        if min(peers.gone, default=link.size) < link.rank:
            time.sleep(SILENT_TIME)  # the lowest rank that has ended speaks
        _say(
            "rolemaker: ending the job. A collective failed for want of "
            f"{link.roster.name(*absent)}, still running {STALL_GRACE:g} s after this rank ended."
        )
        _abort(1, f"gave up on {link.roster.name(*absent)}")
    if (overdue := peers.overdue & staying) and waited > link.settings.warn_after:
        peers.overdue.clear()
        reports.warn(
            f"{link.roster.name(link.rank)} has ended, and the job has since waited {waited:.0f} s "
            f"for {link.roster.name(*overdue)}, who missed a message's deadline."
        )


_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


def _ending_the_job(show: _Hook) -> _Hook:
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not runtime.is_running():
            show(kind, error, trace)
            return
        try:
            _flush()
            link = next((link for link in reversed(_links) if not link.peers.is_retired), None)
            if link:
                _await_turn(link, error)
                _say(f"rolemaker: {link.roster.name(link.rank)} failed, so the job ends:")
            if isinstance(error, RoleMakerError):
                frames.cut_at_library(trace)
            show(kind, error, trace)
        finally:
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
            _abort(status, f"failed with {kind.__name__}: {error}".partition("\n")[0].rstrip(": "))

    return hook


def _await_turn(link: Link, error: BaseException) -> None:
    """Of the ranks that fail alike, return on one. The rest expect to be ended by it."""
    peers = link.peers
    # Errors of this library on several ranks are views of one event, and second to any other.
    is_ours = isinstance(error, RoleMakerError)
    summary = "" if is_ours else f"{type(error).__name__}: {error!s:.200}"
    link.mailbox.pump()
    is_late = any(is_ours or other == summary for other in peers.failures.values())
    if not is_late:
        peers.tell(peers.others - peers.gone, "failure", summary)
        _pump_for(link, CLAIM_TIME)
    with link.mailbox.lock:
        is_second = any(
            rank < link.rank if other == summary else is_ours
            for rank, other in peers.failures.items()
        )
    if is_late or is_second:
        _pump_for(link, SILENT_TIME)


def _pump_for(link: Link, seconds: float) -> None:
    until = time.monotonic() + seconds
    waiting.wait_until(lambda: time.monotonic() > until, link.mailbox.pump)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def _abort(status: int, fate: str) -> None:
    try:
        _flush()
        if _lifeline:
            _lifeline.announce(fate)
            os._exit(status)  # the others end when they hear of it
        time.sleep(FORWARD_TIME)
    finally:
        runtime.abort(status)
