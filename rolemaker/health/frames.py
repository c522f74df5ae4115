"""Finding where the user's threads are."""

import itertools
import os
import threading
import traceback
from collections.abc import Mapping
from types import FrameType, TracebackType

OWN_THREAD_PREFIX = "rolemaker-"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def stack(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers, from the innermost."""
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def entry_point(top: FrameType) -> FrameType:
    """The frame by which a thread came into our code. ``top`` itself, if that is not ours."""
    ours = list(itertools.takewhile(_is_ours, stack(top)))
    return ours[-1] if ours else top


def is_in_rolemaker(top: FrameType) -> bool:
    """Whether a thread runs our code, or the standard library's for us."""
    for frame in stack(top):
        path = frame.f_code.co_filename
        if not path.startswith(_STANDARD_LIBRARY) or "-packages" in path:
            return path.startswith(_PACKAGE)
    return False


def is_reentered(top: FrameType) -> bool:
    """Whether our code was called by other code that ran within ours, as a signal handler does."""
    return [ours for ours, _ in itertools.groupby(stack(top), _is_ours)].count(True) > 1


def user_line(frame: FrameType | None) -> str:
    """``job.py:12``: the innermost line outside libraries, or else outside rolemaker."""
    fallback = ""
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE):
            line = f"{os.path.basename(path)}:{frame.f_lineno}"
            is_generated = path.startswith("<") and frame.f_globals.get("__name__") != "__main__"
            if not (is_generated or path.startswith(_STANDARD_LIBRARY) or "-packages" in path):
                return line
            fallback = fallback or line
        frame = frame.f_back
    return fallback


def format_stacks(tops: Mapping[int, FrameType]) -> str:
    """Each thread's stack as in a traceback, ending at its last call into rolemaker."""
    names, parts = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for ident, top in sorted(tops.items(), key=lambda item: names.get(item[0]) != "MainThread"):
        entries = traceback.extract_stack(top)
        while len(entries) > 1 and entries[-2].filename.startswith(_PACKAGE):
            entries.pop()
        parts += [f"{names.get(ident, 'a thread')}:\n", *entries.format()]
    return "".join(parts).rstrip()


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
        if not _is_ours(trace.tb_frame):
            last = trace
        trace = trace.tb_next
    if last and last.tb_next:
        last.tb_next.tb_next = None
