"""Staying consistent when a signal handler runs, or raises, in the middle of our code.

Python runs a handler only after a call, on entering a function, or at a loop's jump. So one
assignment statement with no call left in it happens whole or not at all. The core builds on that:

    requests[END], is_started = map(isend, buffers), True

Storing the lazy ``map`` makes the calls, in C, so no request can be started and then lost.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from rolemaker.errors import RoleMakerError

END = slice(sys.maxsize, None)  # assigning to this slice appends

_MOST_TRIES = 10_000  # so that a step which fails by itself cannot loop for ever
_Result = TypeVar("_Result")


def shielded(step: Callable[[], object]) -> None:
    """While an exception is being handled, run ``step`` to its end, whatever else is raised.

    The step must be safe to repeat, and must end by itself.
    """
    for _ in range(_MOST_TRIES):
        try:
            step()
            return
        except BaseException:
            continue


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Put off Python's signal handlers to the end of the block. Too slow for a hot path."""
    is_main = threading.current_thread() is threading.main_thread()  # no other runs handlers
    numbers = range(1, signal.NSIG) if is_main else ()
    handlers = {number: its for number in numbers if callable(its := signal.getsignal(number))}
    pending: dict[int, FrameType | None] = {}
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            pending[number] = frame
        else:  # the block is over, but an interrupt struck before this handler was restored
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        is_holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)


def is_repeatable(error: Exception, function: Callable[..., _Result], *arguments: Any) -> bool:
    """Whether calling ``function`` again raises the same type of error.

    That tells the function's own error from one that a signal handler raised in the middle of it.
    """
    try:
        function(*arguments)
    except Exception as again:
        return type(again) is type(error)
    return False


def refusal(what: str) -> RoleMakerError:
    return RoleMakerError(
        f"{what} was called from a signal handler, in the middle of another call. Have the handler "
        "set a flag, and make the call when the program sees that flag."
    )


class Section:
    """Code that threads run in turn, and that a signal handler must not enter a second time.

    Use it as ``with section.lock, section.entry(name):``. The flag that marks the section as
    entered is a lock too, because no interrupt can keep ``with`` from releasing a built-in lock.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._flag = threading.Lock()

    def entry(self, what: str) -> threading.Lock:
        if self._flag.locked():
            raise refusal(what)
        return self._flag
