"""Describing, for the other processes, the exception that makes this one leave."""

import sys
import traceback

from rolemaker.errors import PeerError
from rolemaker.health import bytecode, exit_status, frames


def passing_failure() -> str:
    """Describe the exception that is propagating through the caller; empty if there is none, or it
    is being handled."""
    error = sys.exc_info()[1]
    if error is None or _is_handled(error):
        return ""
    if isinstance(error, SystemExit):
        exit_status.follow(error)
    return failure_of(error)


def _is_handled(error: BaseException) -> bool:
    """``sys.exc_info`` is the same in ``except`` as in ``finally``, so ask the handling frame."""
    running = frames.stack(sys._getframe())
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame in running:
            return bytecode.may_swallow(frame)
    return False


def peer_error_behind(error: BaseException | None) -> PeerError | None:
    """The ``PeerError`` that this error is or came from, even if ``from None`` hides it."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if isinstance(error, PeerError):
            return error
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__context__, error.__cause__]
    return None


def failure_of(error: BaseException | None) -> str:
    """What peers are told of an exception that ends this process; empty if it is no failure."""
    if isinstance(error, SystemExit):
        return f"left by sys.exit({error.code!r:.80})" if error.code else ""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    what = f"{type(error).__name__}: {error!s:.200}".partition("\n")[0].rstrip(": ")
    return f"left because of {what} ({frames.raising_line(error)})"
