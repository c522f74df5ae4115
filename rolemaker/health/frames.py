"""Finding where the user's threads are."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

OWN_THREAD_PREFIX = "rolemaker-"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def user_threads() -> dict[int, FrameType]:
    """The current frame of each thread that could still run the user's code."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        # A main thread that has ended only waits for the others.
        if thread.name.startswith(OWN_THREAD_PREFIX) or not thread.is_alive():
            frames.pop(thread.ident or 0, None)
    return frames


def user_line(frame: FrameType | None) -> str:
    """``job.py:12``: the innermost line outside libraries, or else outside rolemaker."""
    fallback = ""
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE):
            line = f"{os.path.basename(path)}:{frame.f_lineno}"
            if not path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path:
                return line
            fallback = fallback or line
        frame = frame.f_back
    return fallback


def raising_line(error: BaseException) -> str:
    """The innermost line of the traceback that is outside rolemaker."""
    line, trace = "?", error.__traceback__
    while trace:
        path = trace.tb_frame.f_code.co_filename
        if not path.startswith(_PACKAGE):
            line = f"{os.path.basename(path)}:{trace.tb_lineno}"
        trace = trace.tb_next
    return line


def cut_at_library(trace: TracebackType | None) -> None:
    """End a traceback at the last call into rolemaker: our own frames tell the user nothing."""
    last = None
    while trace:
        if not trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            last = trace
        trace = trace.tb_next
    if last and last.tb_next:
        last.tb_next.tb_next = None


def count_calls_of(function: Callable[..., object]) -> int:
    """How often this thread is inside ``function``. More than once means a signal handler."""
    stack = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code is function.__code__ for frame, _ in stack)
