"""Ending the whole job at once, and having one rank say why."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from rolemaker.errors import RoleMakerError
from rolemaker.health import frames
from rolemaker.health.exit_reason import peer_error_behind
from rolemaker.mpi import ABORTED, exit_note, lifecycle
from rolemaker.runtime.context import Context
from rolemaker.settings import COORDINATOR, variable
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from rolemaker.mpi.death_watch import DeathWatch

CLAIM_TIME = 0.25  # to hear of ranks that fail at the same moment
FORWARD_TIME = 0.2  # for the launcher to forward what was printed before it kills everyone
SILENT_TIME = 3.0  # for the rank that shows the error to end the job

End = Callable[[int, str], None]  # ends this process, with a status and a reason


def on_uncaught(
    error: BaseException,
    show: Callable[[], object],
    context: Context | None,
    write_profiles: Callable[[], None],
    end: End,
) -> None:
    """``show`` the error, and ``end``. With a ``context``, another rank may show it instead."""
    try:
        # An outer hook, such as torch's, may collect the output to print it once we return.
        if isinstance(sys.stderr, io.StringIO):
            sys.stderr = sys.__stderr__
        flush()
        tell_launcher(error)
        if context:
            _await_turn(context, error)
            write_profiles()  # first, so that the error comes last
            say(f"rolemaker: {context.roster.name(context.rank)} failed, so the job ends:")
        if isinstance(error, RoleMakerError):
            frames.cut_at_library(error.__traceback__)
        show()
    finally:
        reason = f"failed with {type(error).__name__}: {error}".partition("\n")[0].rstrip(": ")
        end(130 if isinstance(error, KeyboardInterrupt) else 1, reason)


def on_exit(
    status: int,
    error: SystemExit,
    context: Context | None,
    write_profiles: Callable[[], None],
    end: End,
) -> None:
    """``end`` with the status of a ``SystemExit`` that nobody caught."""
    reason = f"called sys.exit({error.code!r:.80})"
    try:
        flush()
        tell_launcher(error)
        if context:
            write_profiles()
        if context and not variable(COORDINATOR):  # rolemaker launch names the rank itself
            _await_turn(context, error)
            say(f"rolemaker: {context.roster.name(context.rank)} {reason}, so the job ends.")
        if not isinstance(error.code, int):
            say(str(error.code))  # Python would print this only after we return
    finally:
        end(status, reason)


def tell_launcher(error: BaseException | None) -> None:
    """Keep ``rolemaker launch`` from blaming this rank, if it fails because a peer has left."""
    if cause := peer_error_behind(error):
        exit_note.write(f"rolemaker.PeerError: {cause}")


def on_death(who: str, reason: str, own_name: str) -> None:
    """With no launcher to do it, each process ends itself when another has died."""
    try:
        say(f"rolemaker.PeerError: {who} {reason.rstrip('.')}, so {own_name} ends too.")
        flush()
        exit_note.write_cause(f"ended itself, since {who} {reason}")
        lifecycle.unlink_mpich_files()
    finally:
        os._exit(1)


def _await_turn(context: Context, error: BaseException) -> None:
    """Of the ranks that fail alike, return on one. The rest expect to be ended by it."""
    membership = context.membership
    # Errors of this library on several ranks are views of one event, and second to any other.
    cause = _users_exception(error)
    is_ours = cause is None or peer_error_behind(cause) is not None
    summary = "" if is_ours else f"{type(cause).__name__}: {cause!s:.200}"
    listen_for(context, membership.claim_delay())
    is_late = any(is_ours or other == summary for other in membership.failures.values())
    if not is_late:
        membership.claim_failure(summary)
        listen_for(context, CLAIM_TIME)
    with context.messenger.lock:
        is_second = any(
            rank < context.rank if other == summary else is_ours
            for rank, other in membership.failures.items()
        )
    if is_late or is_second:
        listen_for(context, SILENT_TIME)
        if context.collector and context.collector.await_other_writer():
            listen_for(context, SILENT_TIME)


def _users_exception(error: BaseException | None) -> BaseException | None:
    """The error, or else the one that it hides, as when a barrier in ``finally`` fails."""
    while error is not None and type(error).__module__.partition(".")[0] == "rolemaker":
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return error


def listen_for(context: Context, seconds: float) -> None:
    until = time.monotonic() + seconds
    backoff.wait_until(lambda: time.monotonic() > until, messenger=context.messenger)


def say(message: str) -> None:
    print(message, file=sys.stderr)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def abort(
    status: int, reason: str, death_watch: "DeathWatch | None", overrules: bool = False
) -> NoReturn:
    """End the job. It ``overrules`` a choice to continue, if that is set."""
    try:
        flush()
        if overrules:
            exit_note.write_roles([])
            reason = f"{ABORTED} ({reason})"
        if death_watch:
            death_watch.end(reason, patience=1.0)
            os._exit(status)  # the others end when they hear of it
        time.sleep(FORWARD_TIME)
    finally:
        lifecycle.abort(status)
